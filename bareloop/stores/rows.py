"""What both databases share: their limits, errors, and ids as text that no encoding can spoil."""

import hashlib
import json
from typing import Any

from bareloop.errors import ConfigError, SessionError, SessionErrorKind

FORMAT = 3
MAX_WRITE_BYTES = 500_000_000  # Both databases stop at a gigabyte.
HEAD_LENGTH = 200  # How much of an id is in the indexes, whose entries must be short.
#: SQL for a conversation that exists, and was not merely opened. The indexes hold only these.
KNOWN = "(length <> 0 OR metadata <> '{}')"
#: As `indexed_to`, it marks an empty conversation that has rows left of a fork or a delete.
UNSETTLED = -1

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


def store_error(message: str) -> SessionError:
    return SessionError(message, kind=SessionErrorKind.STORE)


class Damaged(SessionError):
    """Stored data is not as it was written, or is of a newer format, so no retry will help."""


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
