"""Turns that were asked for, kept until they have an ending and for as long after as is useful."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import field, frozen

from bareloop.errors import ConfigError
from bareloop.stores.backend import Backend, Change
from bareloop.stores.committer import Committer
from bareloop.stores.rows import (
    MAX_WRITE_BYTES,
    decode_id,
    decode_json,
    encode_id,
    encode_json,
    key_of,
)
from bareloop.support import require_number

_OF = "conversation = (SELECT id FROM bareloop_conversations WHERE key = ?)"
_ONE = f"{_OF} AND turn_key = ?"


@frozen
class Submission:
    """A turn that was asked for. `ending` is None until it has one."""

    turn_id: str
    data: dict[str, Any] = field(repr=False, hash=False)
    ending: dict[str, Any] | None = field(repr=False, hash=False)


class Submissions:
    """Each conversation's submitted turns, in order of arrival: `store.submissions`.

    No call needs to own the conversation, and a change is durable when it returns. One that is
    cancelled may still be made. `Store.delete` erases a conversation's submissions.
    """

    def __init__(
        self, backend: Backend, committer: Committer, check_open: Callable[[], None]
    ) -> None:
        self._backend = backend
        self._committer = committer
        self._check_open = check_open

    async def add(
        self,
        session_id: str,
        turn_id: str,
        data: Mapping[str, Any],
        *,
        ending: Mapping[str, Any] | None = None,
    ) -> bool:
        """Put a turn in line. False, with nothing changed, if the conversation has that id.

        One that comes with an `ending` is only kept, and is never in line.
        """
        end = None if ending is None else _encode(ending, "an ending")
        key, turn_key = _keys(session_id, turn_id)
        now = self._backend.now
        conversation = (
            "INSERT INTO bareloop_conversations (key, name, created, updated) "
            f"SELECT ?, ?, {now}, {now} "
            "WHERE NOT EXISTS (SELECT 1 FROM bareloop_conversations WHERE key = ?) "
            "ON CONFLICT DO NOTHING",
            (key, encode_id(session_id), key),
        )
        submission = (
            "INSERT INTO bareloop_submissions "
            "(conversation, turn_key, turn_id, submission, ending) "
            f"SELECT id, ?, ?, ?, ? FROM bareloop_conversations WHERE key = ? {self._backend.hold} "
            "ON CONFLICT DO NOTHING",
            (turn_key, encode_id(turn_id), _encode(data, "a submission"), end, key),
        )
        query = f"SELECT 1 FROM bareloop_submissions WHERE {_ONE}"
        while not await self._change(conversation, submission):
            if await self._read(query, key, turn_key):  # Or else a delete came in between.
                return False
        return True

    async def get(self, session_id: str, turn_id: str) -> Submission | None:
        """The turn with that id, with or without an ending."""
        found = await self._select(_ONE, *_keys(session_id, turn_id))
        return found[0] if found else None

    async def waiting(self, session_id: str, *, limit: int | None = None) -> list[Submission]:
        """The turns without an ending, the earliest first. One of them may be running."""
        require_number("limit", limit, whole=True, optional=True)
        where = f"{_OF} AND ending IS NULL ORDER BY arrival LIMIT ?"
        most = 2**62 if limit is None else min(limit, 2**62)
        return await self._select(where, key_of(session_id), most)

    async def count(self, session_id: str) -> int:
        """How many turns are without an ending."""
        query = f"SELECT count(*) FROM bareloop_submissions WHERE {_OF} AND ending IS NULL"
        return int((await self._read(query, key_of(session_id)))[0][0])

    async def sessions(self) -> list[str]:
        """The conversations that have a turn without an ending, the longest waiting first."""
        rows = await self._read(
            "SELECT (SELECT name FROM bareloop_conversations WHERE id = conversation) "
            "FROM bareloop_submissions WHERE ending IS NULL "
            "GROUP BY conversation ORDER BY min(arrival)"
        )
        return [decode_id(name) for (name,) in rows]

    async def amend(self, session_id: str, turn_id: str, data: Mapping[str, Any]) -> bool:
        """Replace a turn's data. False, with nothing changed, if it has ended or is unknown."""
        update = f"UPDATE bareloop_submissions SET submission = ? WHERE {_ONE} AND ending IS NULL"
        values = _encode(data, "a submission"), *_keys(session_id, turn_id)
        return await self._change((update, values))

    async def finish(
        self,
        session_id: str,
        turn_id: str,
        ending: Mapping[str, Any],
        *,
        data: Mapping[str, Any] | None = None,
    ) -> bool:
        """Give a turn its ending, and perhaps less `data` to keep.

        False, with nothing changed, if it has an ending or is unknown.
        """
        update = (
            "UPDATE bareloop_submissions SET ending = ?, submission = coalesce(?, submission) "
            f"WHERE {_ONE} AND ending IS NULL"
        )
        kept = None if data is None else _encode(data, "a submission")
        values = _encode(ending, "an ending"), kept, *_keys(session_id, turn_id)
        return await self._change((update, values))

    async def forget(self, session_id: str, turn_id: str) -> bool:
        """Remove a turn, so that its id is free again. Returns whether there was one."""
        delete = f"DELETE FROM bareloop_submissions WHERE {_ONE}"
        return await self._change((delete, _keys(session_id, turn_id)))

    async def _select(self, where: str, *values: object) -> list[Submission]:
        query = f"SELECT turn_id, submission, ending FROM bareloop_submissions WHERE {where}"
        what = f"a submission in {self._backend.where}"
        return [
            Submission(decode_id(name), decode_json(data, what), decode_json(end or "null", what))
            for name, data, end in await self._read(query, *values)
        ]

    async def _read(self, query: str, *values: object) -> list[Any]:
        self._check_open()
        return await self._backend.read(query, *values)

    async def _change(self, *statements: tuple[str, tuple[object, ...]]) -> bool:
        self._check_open()
        return bool(await self._committer.change(Change(statements)))


def _keys(session_id: str, turn_id: str) -> tuple[str, str]:
    return key_of(session_id), key_of(turn_id, "a turn id")


def _encode(data: Mapping[str, Any], what: str) -> str:
    if not isinstance(data, Mapping):
        raise ConfigError(f"{what} is a dict, not a {type(data).__name__}")
    return encode_json(dict(data), what, MAX_WRITE_BYTES)
