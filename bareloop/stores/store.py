"""What can be done with stored conversations, whichever database holds them."""

import builtins
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import trio
from attrs import frozen

from bareloop.conversation.records import Record, Snapshot
from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.protocols import Journal
from bareloop.stores.backend import Backend, Claim, Command
from bareloop.stores.journal import Committer, StoredJournal
from bareloop.stores.rewinds import Rewind, expand, last_snapshot
from bareloop.stores.rows import damaged, decode, decode_id, key_of, store_error
from bareloop.support import require_number

__all__ = ["Conversation", "Store"]

_PAGE = 500  # Records per read, so that a long export lets other work through.


@frozen
class Conversation:
    """An entry of `Store.list`. `records` counts the whole past."""

    session_id: str
    created: datetime
    updated: datetime
    records: int


class Store:
    """Many conversations in one database. Get one from `open_store`."""

    def __init__(self, backend: Backend, committer: Committer) -> None:
        self._backend = backend
        self._committer = committer
        self._claims: dict[str, Claim] = {}
        self._decoding = trio.CapacityLimiter(1)
        self._closed = False

    def __repr__(self) -> str:
        return f"<Store {self._backend.where}>"

    @asynccontextmanager
    async def open(self, session_id: str) -> AsyncIterator[Journal]:
        """Own a conversation, new or not, for as long as the block lasts."""
        async with self._own(session_id) as claim:
            # No name for the records here, or they would outlive the next snapshot.
            yield StoredJournal(claim, await self._live_records(claim), self._committer)

    async def list(self, *, limit: int | None = None) -> builtins.list[Conversation]:
        """The conversations that hold any record, the latest to change first."""
        require_number("limit", limit, whole=True, optional=True)
        self._check_open()
        rows = await self._backend.read(
            "SELECT name, created, updated, length FROM bareloop_conversations "
            "WHERE length > 0 ORDER BY updated DESC, id DESC LIMIT ?",
            2**62 if limit is None else min(limit, 2**62),
        )
        try:
            return [
                Conversation(decode_id(name), _time(created), _time(updated), length)
                for name, created, updated, length in rows
            ]
        except (AttributeError, TypeError, ValueError, OverflowError, OSError) as exc:
            raise damaged(self._backend.where, "its list of conversations is unreadable") from exc

    async def export(self, session_id: str) -> builtins.list[Record]:
        """Every record of a conversation, open or not, with all that was compacted or rewound."""
        if found := await self._find(session_id):
            row, length = found
            records = await self._records(session_id, row, 0)
            if isinstance(length, int) and len(records) >= length:
                return records
            if await self._find(session_id) == found:  # Or else it was deleted meanwhile.
                raise damaged(self._describe(session_id), f"record {len(records)} is missing")
        raise ConfigError(f"there is no {self._describe(session_id)}; list() shows what there is")

    async def delete(self, session_id: str) -> bool:
        """Erase a conversation that nobody has open. Returns whether there was one."""
        if not await self._find(session_id):
            return False
        async with self._own(session_id) as claim:
            await self._backend.erase(claim)
            return claim.length != 0

    async def cancel(
        self, session_id: str, reason: str | None = None, *, turn_id: str | None = None
    ) -> bool:
        """Cancel the turn that is running now, and never a later one. Returns whether this did."""
        if not isinstance(reason, str | None):
            raise ConfigError(f"reason is a string or None, not a {type(reason).__name__}")
        return await self._send(session_id, Command("cancel", reason, turn_id))

    async def steer(self, session_id: str, text: str, *, turn_id: str | None = None) -> bool:
        """Steer the turn that is running now. True means that the text is in the journal."""
        if not isinstance(text, str) or not text.strip():
            raise ConfigError("steering is a string that is not blank")
        return await self._send(session_id, Command("steer", text, turn_id))

    async def _send(self, session_id: str, command: Command) -> bool:
        if not isinstance(command.turn_id, str | None):
            raise ConfigError(f"turn_id is a string, not a {type(command.turn_id).__name__}")
        self._check_open()
        claim = self._claims.get(key_of(session_id))
        if claim is None or claim.lost:
            return await self._backend.send(session_id, command)
        # No schedule point, or a later turn could begin.
        await trio.lowlevel.checkpoint_if_cancelled()
        taken = await claim.obey(command)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return taken

    @asynccontextmanager
    async def _own(self, session_id: str) -> AsyncIterator[Claim]:
        self._check_open()
        claim = Claim(session_id)
        if self._claims.setdefault(claim.key, claim) is not claim:
            raise self._owned(session_id, "is already open in this store")
        try:
            if not await self._backend.acquire(claim):
                raise self._owned(session_id, "is open elsewhere")
            yield claim
        finally:
            claim.lose("this journal was closed when its `async with` block ended")
            try:
                await self._backend.release(claim)
            finally:
                del self._claims[claim.key]

    async def _find(self, session_id: str) -> tuple[int, int] | None:
        self._check_open()
        query = "SELECT id, length FROM bareloop_conversations WHERE key = ? AND length != 0"
        rows = await self._backend.read(query, key_of(session_id))
        return rows[0] if rows else None

    async def _live_records(self, claim: Claim) -> builtins.list[Record]:
        live = await self._records(claim.session_id, claim.row, claim.start)
        if (found := claim.start + len(live)) != claim.length:
            problem = f"it should have {claim.length} records, not {found}"
        elif claim.start and not (live and isinstance(live[0], Snapshot)):
            problem = f"record {claim.start} should be a snapshot"
        else:
            return live[last_snapshot(live) :]
        raise damaged(self._describe(claim.session_id), problem)

    async def _records(self, session_id: str, row: int, start: int) -> builtins.list[Record]:
        query = (
            "SELECT position, checksum, data FROM bareloop_records "
            f"WHERE conversation = ? AND position >= ? ORDER BY position LIMIT {_PAGE}"
        )
        what = self._describe(session_id)
        records: builtins.list[Record | Rewind] = []
        while page := await self._backend.read(query, row, first := start + len(records)):
            records += await trio.to_thread.run_sync(
                decode, page, first, what, limiter=self._decoding
            )
            if len(page) < _PAGE:
                break
        try:
            return expand(records)
        except ValueError as exc:
            raise damaged(what, exc) from None

    def _describe(self, session_id: str) -> str:
        return f"conversation {session_id!r} in {self._backend.where}"

    def _owned(self, session_id: str, how: str) -> SessionError:
        message = f"{self._describe(session_id)} {how}; close it there first, or use another id"
        return SessionError(message, kind=SessionErrorKind.OWNED)

    def _check_open(self) -> None:
        if self._closed:
            raise store_error("the store was closed when its `async with` block ended")

    def _close(self) -> None:
        self._closed = True
        for claim in self._claims.values():
            claim.lose("this journal was closed when its store's `async with` block ended")


def _time(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
