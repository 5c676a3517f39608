"""Records as rows, and back.

A row of format 3 is the JSON object `{"format": 3, "record": ..., "texts": ...}`, in ASCII. It has
no `type`, so every earlier release refuses it, and cannot drop a field that it does not know.
Earlier formats stored the record itself, or a list with only the record in it.

A long string, such as a file in base64, is kept once for each conversation, in `bareloop_texts`.
The record has null in its place, and `texts` pairs the path to that place with the digests of the
string's pieces. So a snapshot repeats no long text, and no single row holds a large file.
"""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from bareloop.conversation.messages import Usage
from bareloop.conversation.past import Rewind, Totals
from bareloop.conversation.records import Record, Snapshot
from bareloop.errors import ConfigError, SessionErrorKind
from bareloop.serial import from_dict, to_dict
from bareloop.stores.rows import FORMAT, MAX_WRITE_BYTES, Damaged, damaged, store_error

#: About how much one statement moves, so that other conversations get their turn in between.
BATCH_BYTES = 1_000_000
#: Less than this is quicker to convert at once than in a thread.
SMALL_BYTES = 100_000

_LONG_TEXT = 1000
_PIECE = 500_000
_REPEATED = {"messages", "states", "earlier_states", "turn", "calls", "agents"}
_EMPTY_REWIND = {"type": "snapshot", "reason": "rewound", "messages": []}

Path = tuple[str | int, ...]


class RecordRow(NamedTuple):
    """A record, at its position in its conversation."""

    position: int
    checksum: int
    data: str


class Piece(NamedTuple):
    """A piece of a long string, with the position of the first record that has it."""

    digest: str
    position: int
    data: bytes


def digest_of(data: bytes) -> str:
    """It ends with the size, by which a reader can plan its queries."""
    return f"{hashlib.sha256(data).hexdigest()[:40]}-{len(data)}"


def batches(digests: Iterable[str]) -> Iterator[list[str]]:
    """Groups of pieces that are small enough for one statement."""
    batch, size = [], 0
    for digest in digests:
        batch.append(digest)
        size += int(digest.partition("-")[2])
        if size >= BATCH_BYTES or len(batch) == 500:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def is_large(records: Iterable[object]) -> bool:
    """A rough measure, which itself looks at no more than a thousand values."""
    size, values = 0, list(records)
    while values and size < SMALL_BYTES:
        value = values.pop()
        size += 100
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif attrs.has(type(value)):
            values += attrs.astuple(value, recurse=False)  # type: ignore[arg-type]
    return size >= SMALL_BYTES


def encode(
    records: Sequence[Record | Rewind], first: int
) -> tuple[list[RecordRow], dict[str, Piece]]:
    rows, pieces = [], dict[str, Piece]()
    for position, record in enumerate(records, first):
        try:
            text = _encode_record(record, position, pieces)
        except (TypeError, ValueError, RecursionError) as exc:
            message = f"a record cannot be stored, since it is not JSON data: {exc}"
            raise store_error(message) from exc
        rows.append(RecordRow(position, zlib.crc32(text.encode()), text))
    size = sum(len(row.data) for row in rows) + sum(len(each.data) for each in pieces.values())
    if size > MAX_WRITE_BYTES:
        raise store_error(f"one write may hold {MAX_WRITE_BYTES:,} bytes; use a smaller history")
    return rows, pieces


def _encode_record(record: Record | Rewind, position: int, pieces: dict[str, Piece]) -> str:
    texts: list[tuple[Path, list[str]]] = []

    def set_aside(text: str) -> Iterator[str]:
        for at in range(0, len(text), _PIECE):
            data = text[at : at + _PIECE].encode(errors="surrogatepass")
            pieces.setdefault(digest := digest_of(data), Piece(digest, position, data))
            yield digest

    def shortened(value: Any, path: Path) -> Any:
        if isinstance(value, str) and len(value) >= _LONG_TEXT:
            texts.append((path, list(set_aside(value))))
            return None
        if isinstance(value, list):
            return [shortened(each, (*path, at)) for at, each in enumerate(value)]
        # JSON would turn any other key into a string, which the path would not find.
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: shortened(each, (*path, key)) for key, each in value.items()}
        return value

    if isinstance(record, Rewind):
        data = to_dict(attrs.evolve(record.rest, earlier_states=record.new_states))
        data |= {"type": "rewind", "kept": record.kept, "kept_states": record.kept_states}
    else:
        data = to_dict(record)
    row = {"format": FORMAT, "record": shortened(data, ())}
    return json.dumps({**row, "texts": texts} if texts else row, separators=(",", ":"))


class ParsedRow(NamedTuple):
    """A row that was checked, and whose long strings are still to be fetched."""

    position: int
    record: dict[str, Any]
    texts: list[tuple[Path, list[str]]]


def parse(
    rows: Iterable[Sequence[Any]], what: str, whole: Collection[int] | None
) -> list[ParsedRow]:
    """If `whole` is given, the snapshots at all other positions lose what they repeat."""
    parsed = []
    for position, checksum, data in rows:
        if not isinstance(data, str) or zlib.crc32(data.encode()) != checksum:
            raise damaged(what, f"record {position} does not match its checksum")
        match json.loads(data):
            case {"format": 3, "record": dict(record)} as row:
                texts = row.get("texts", [])
            case [dict(record)] | ({"type": _} as record):
                texts = []
            case _:
                raise _newer_format(position, what)
        if whole is not None and position not in whole and record.get("type") == "snapshot":
            record = {key: record[key] for key in record.keys() - _REPEATED} | {"messages": []}
            texts = [(path, digests) for path, digests in texts if path[0] not in _REPEATED]
        parsed.append(ParsedRow(position, record, texts))
    return parsed


def decode(row: ParsedRow, pieces: Mapping[str, bytes], what: str) -> Record | Rewind:
    data = row.record
    for (*parents, last), digests in row.texts:
        for digest in digests:
            if not isinstance(piece := pieces.get(digest), bytes) or digest_of(piece) != digest:
                raise damaged(what, f"a text of record {row.position} does not match its digest")
        place: Any = data
        for key in parents:
            place = place[key]
        place[last] = "".join(pieces[each].decode(errors="surrogatepass") for each in digests)
    try:
        match data:
            case {"type": "rewind", "kept": int(kept)}:
                rest: Snapshot = from_dict({**data, **_EMPTY_REWIND})
                bare = attrs.evolve(rest, earlier_states=())
                return Rewind(kept, bare, data.get("kept_states", 0), rest.earlier_states)
        if isinstance(record := from_dict(data), Record):
            return record
    except ConfigError:
        pass
    raise _newer_format(row.position, what)  # It is not damaged, since its checksum is right.


def _newer_format(position: int, what: str) -> Damaged:
    message = f"record {position} of {what} has a newer format; upgrade bareloop"
    return Damaged(message, kind=SessionErrorKind.STORE)


def encode_totals(totals: Totals) -> str:
    return json.dumps([*totals[:-1], attrs.astuple(totals.usage)], separators=(",", ":"))


def decode_totals(text: str, what: str) -> Totals:
    """It passes over any further positions that come after `tail`."""
    try:
        turns, said, start, tail, *_, key, usage = json.loads(text)
        return Totals(int(turns), int(said), int(start), int(tail), key, Usage(*usage))
    except (TypeError, ValueError) as exc:
        raise damaged(what, "its index is unreadable") from exc
