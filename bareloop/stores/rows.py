"""Records and session ids as every database keeps them: ASCII text that no encoding can spoil."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bareloop.conversation.past import Rewind
from bareloop.conversation.records import Record
from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.serial import from_dict, to_dict

FORMAT = 3
MAX_WRITE_BYTES = 500_000_000  # Both databases stop at a gigabyte.
HEAD_LENGTH = 200  # How much of an id is in the indexes, whose entries must be short.
#: SQL for a conversation that exists, and was not merely opened. The indexes hold only these.
KNOWN = "(length <> 0 OR metadata <> '{}')"

#: These read the same on both databases.
INDEXES_OF_FORMAT_3 = (
    "CREATE INDEX bareloop_inbox ON bareloop_conversations (moment, key, head) WHERE waiting = 1",
    "CREATE INDEX bareloop_deadlines ON bareloop_conversations (deadline) "
    "WHERE deadline IS NOT NULL",
    "CREATE INDEX bareloop_unindexed ON bareloop_conversations (id) WHERE indexed_to <> length",
    "CREATE INDEX bareloop_due ON bareloop_submissions (due, arrival) "
    "WHERE ending IS NULL AND held IS NULL",
    "CREATE INDEX bareloop_held ON bareloop_submissions (conversation) "
    "WHERE ending IS NULL AND held IS NOT NULL",
    "CREATE INDEX bareloop_turns_by_number ON bareloop_turns (conversation, number, position)",
    "CREATE INDEX bareloop_turns_by_id ON bareloop_turns (conversation, turn_key, position)",
)

_FIELDS_OF_FORMAT_2 = ('"citations":', '"usage":', '"model":', '"before":')


class Row(NamedTuple):
    """A record, at its position in its conversation."""

    position: int
    checksum: int
    data: str


def store_error(message: str) -> SessionError:
    return SessionError(message, kind=SessionErrorKind.STORE)


class Damaged(SessionError):
    """Stored data is not as it was written, so trying again will not help."""


def damaged(what: str, how: object) -> Damaged:
    message = f"{what} is damaged ({how}) and was left as it is; restore a backup"
    return Damaged(message, kind=SessionErrorKind.STORE)


def check_format(where: str, version: object) -> int:
    if isinstance(version, int) and version > FORMAT:
        raise store_error(
            f"{where} has the newer format {version}, and this bareloop reads format {FORMAT}; "
            "upgrade bareloop"
        )
    if not isinstance(version, int) or version < 1:
        raise damaged(where, f"its format version is {version!r}")
    return version


def encode_id(name: str, what: str = "a session id") -> str:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{what} is a string that is not empty, not {name!r}")
    return name.encode("unicode_escape").decode()


def decode_id(name: str) -> str:
    return name.encode().decode("unicode_escape")


def key_of(name: str, what: str = "a session id") -> str:
    """What an id is indexed by, since it may be longer than an index allows."""
    return hashlib.sha256(encode_id(name, what).encode()).hexdigest()


def encode_json(value: object, what: str, limit: int) -> str:
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as exc:
        raise ConfigError(f"{what} must be JSON data: {exc}") from exc
    if len(text) > limit:
        raise ConfigError(f"{what} may be {limit:,} bytes of JSON, not {len(text):,}")
    return text


def decode_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError) as exc:
        raise damaged(what, "it is not JSON") from exc


def _to_dict(record: Record | Rewind) -> dict[str, Any]:
    if isinstance(record, Rewind):
        before = {} if record.before is None else {"before": record.before}
        waited = {"waited": record.waited} if record.waited else {}
        return {"type": "rewind", "kept": record.kept, **before, **waited}
    if not isinstance(record, Record):
        raise ConfigError(f"a journal stores records, not a {type(record).__name__}")
    return to_dict(record)


def _from_dict(data: Any) -> object:
    match data:
        case [dict(record)]:
            return _from_dict(record)
        case {"type": "rewind", "kept": int(kept)}:
            return Rewind(kept, data.get("before"), data.get("waited", {}))
    return from_dict(data)


def _to_text(record: Record | Rewind) -> str:
    text = json.dumps(_to_dict(record), separators=(",", ":"))
    # A process of format 1 that is still running would drop fields that it does not know. A list
    # it refuses, and says to upgrade.
    return f"[{text}]" if any(name in text for name in _FIELDS_OF_FORMAT_2) else text


def encode(records: Sequence[Record | Rewind], first: int) -> list[Row]:
    try:
        texts = [_to_text(record) for record in records]
    except (TypeError, ValueError, RecursionError) as exc:
        raise store_error(f"a record cannot be stored, since it is not JSON data: {exc}") from exc
    if sum(map(len, texts)) > MAX_WRITE_BYTES:
        raise store_error(f"one write may hold {MAX_WRITE_BYTES:,} bytes; use a smaller history")
    return [Row(at, zlib.crc32(text.encode()), text) for at, text in enumerate(texts, first)]


def decode(rows: Iterable[Sequence[Any]], first: int, what: str) -> Iterator[Record | Rewind]:
    """One at a time: records that are dropped at once never bring on the garbage collector."""
    for expected, (position, checksum, data) in enumerate(rows, first):
        if position != expected:
            raise damaged(what, f"record {expected} is missing")
        if not isinstance(data, str) or zlib.crc32(data.encode()) != checksum:
            raise damaged(what, f"record {position} does not match its checksum")
        try:
            record = _from_dict(json.loads(data))
        except (ValueError, RecursionError, ConfigError):
            record = None
        if not isinstance(record, Record | Rewind):  # Yet it is just as its writer left it.
            raise store_error(f"record {position} of {what} has a newer format; upgrade bareloop")
        yield record
