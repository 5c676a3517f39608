"""Records and session ids as every database keeps them: ASCII text that no encoding can spoil."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bareloop.conversation.records import Record
from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.serial import from_dict, to_dict
from bareloop.stores.rewinds import Rewind

FORMAT = 1
MAX_WRITE_BYTES = 500_000_000  # Both databases stop at a gigabyte.


class Row(NamedTuple):
    """A record, at its position in its conversation."""

    position: int
    checksum: int
    data: str


def store_error(message: str) -> SessionError:
    return SessionError(message, kind=SessionErrorKind.STORE)


def damaged(what: str, how: object) -> SessionError:
    return store_error(f"{what} is damaged ({how}) and was left as it is; restore a backup")


def check_format(where: str, version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise store_error(
            f"{where} has the newer format {version}, and this bareloop reads format {FORMAT}; "
            "upgrade bareloop"
        )
    if version != FORMAT:
        raise damaged(where, f"its format version is {version!r}")


def encode_id(session_id: str) -> str:
    if not isinstance(session_id, str) or not session_id:
        raise ConfigError(f"a session id is a string that is not empty, not {session_id!r}")
    return session_id.encode("unicode_escape").decode()


def decode_id(name: str) -> str:
    return name.encode().decode("unicode_escape")


def key_of(session_id: str) -> str:
    """What a conversation is indexed by, since an id may be longer than an index allows."""
    return hashlib.sha256(encode_id(session_id).encode()).hexdigest()


def _to_dict(record: Record | Rewind) -> dict[str, Any]:
    if isinstance(record, Rewind):
        return {"type": "rewind", "kept": record.kept}
    if not isinstance(record, Record):
        raise ConfigError(f"a journal stores records, not a {type(record).__name__}")
    return to_dict(record)


def _from_dict(data: Any) -> object:
    match data:
        case {"type": "rewind", "kept": int(kept)}:
            return Rewind(kept)
    return from_dict(data)


def encode(records: Sequence[Record | Rewind], first: int) -> list[Row]:
    try:
        texts = [json.dumps(_to_dict(record), separators=(",", ":")) for record in records]
    except (TypeError, ValueError, RecursionError) as exc:
        raise store_error(f"a record cannot be stored, since it is not JSON data: {exc}") from exc
    if sum(map(len, texts)) > MAX_WRITE_BYTES:
        raise store_error(f"one write may hold {MAX_WRITE_BYTES:,} bytes; use a smaller history")
    return [Row(at, zlib.crc32(text.encode()), text) for at, text in enumerate(texts, first)]


def decode(rows: Iterable[Sequence[Any]], first: int, what: str) -> list[Record | Rewind]:
    records: list[Record | Rewind] = []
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
        records.append(record)
    return records
