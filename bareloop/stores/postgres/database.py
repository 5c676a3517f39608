"""The PostgreSQL `Backend`: one lease at a time, and a new one when that has ended."""

from collections.abc import Sequence
from typing import Any

import trio

from bareloop.errors import SessionError
from bareloop.stores.backend import Claim, Command, Spawn, Write
from bareloop.stores.postgres import schema
from bareloop.stores.postgres.commands import Commands
from bareloop.stores.postgres.connection import Address
from bareloop.stores.postgres.lease import Lease
from bareloop.stores.rows import encode_id, store_error

# Before each try at owning. The server takes a moment to notice that a process has died.
_PAUSES = (0, 0.05, 0.15)


class Postgres:
    def __init__(self, url: str, takeover_after: float, spawn: Spawn) -> None:
        self._address = Address(url)
        self.where = self._address.name
        self._takeover_after = takeover_after
        self._spawn = spawn
        self._commands = Commands(spawn)
        self._lease: Lease | None = None
        self._lease_of: dict[Claim, Lease] = {}
        self._connecting = trio.Lock()
        self._acquiring = trio.Lock()  # So that a write never waits for a thousand opens.
        self._failure: SessionError | None = None
        self._closed = False

    async def connect(self) -> None:
        await self._live_lease()

    async def aclose(self) -> None:
        self._closed = True
        if self._lease is not None:
            self._lease.end("the store was closed")  # Its `keep` task closes the connections.

    async def _live_lease(self) -> Lease:
        earlier_failure = self._failure
        async with self._connecting:
            if self._lease is not None and self._lease.holds():
                return self._lease
            if self._failure is not earlier_failure:  # All who waited share one try.
                raise store_error(str(self._failure))
            lease = Lease(self._address, self._takeover_after, self._commands.on_notice)
            try:
                await lease.begin()
                if self._closed:
                    raise store_error("the store was closed when its `async with` block ended")
            except BaseException as error:
                if isinstance(error, SessionError):
                    self._failure = error
                await lease.aclose()
                raise
            self._lease = lease
            self._spawn(lease.keep)
            return lease

    async def read(self, query: str, *values: object) -> list[Any]:
        lease = await self._live_lease()
        return await lease.bulk.query(query.replace("?", "%s"), values)

    async def acquire(self, claim: Claim) -> bool:
        lease = self._lease_of[claim] = await self._live_lease()
        values = {"key": claim.key, "name": encode_id(claim.session_id), "me": lease.id}
        for pause in _PAUSES:
            await trio.sleep(pause)
            async with self._acquiring:
                rows = await lease.quick.query(schema.ACQUIRE, values)
            if rows:
                lease.check()
                [(claim.row, claim.start, claim.length)] = rows
                lease.claims[claim.row] = claim
                return True
        del self._lease_of[claim]
        return False

    async def release(self, claim: Claim) -> None:
        lease = self._lease_of.pop(claim, None)
        if lease is not None:
            await lease.release(claim)

    async def write(self, writes: Sequence[Write]) -> set[int]:
        lease = self._lease  # Any claim of an earlier one is lost, and does not get here.
        assert lease is not None
        rows = [(write.claim.row, row) for write in writes for row in write.rows]
        values = {
            "me": lease.id,
            "ids": [write.claim.row for write in writes],
            "lengths": [write.claim.length for write in writes],
            "added": [len(write.rows) for write in writes],
            "starts": [write.start for write in writes],
            "marks": [write.claim.turn_mark for write in writes],
            "conversations": [conversation for conversation, _ in rows],
            "positions": [row.position for _, row in rows],
            "checksums": [row.checksum for _, row in rows],
            "data": [row.data for _, row in rows],
        }
        stored = await lease.quick.query(schema.WRITE, values)
        lease.check()  # A tool may start on this answer, which a freeze could have made stale.
        return {row for (row,) in stored}

    async def erase(self, claim: Claim) -> None:
        lease = self._lease_of[claim]
        if not await lease.bulk.query(schema.ERASE, {"row": claim.row, "me": lease.id}):
            raise store_error(f"{claim.session_id!r} was taken over before it could be deleted")

    async def send(self, session_id: str, command: Command) -> bool:
        return await self._commands.send(await self._live_lease(), session_id, command)
