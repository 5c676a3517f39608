"""The PostgreSQL `Backend`: one lease at a time, and a new one when that has ended."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import trio

from bareloop.errors import SessionError
from bareloop.stores.backend import (
    UNKNOWN,
    Claim,
    Command,
    Copy,
    Spawn,
    Statements,
    Uncertain,
    Write,
    retry_while_busy,
)
from bareloop.stores.postgres import schema
from bareloop.stores.postgres.commands import PostgresCommands
from bareloop.stores.postgres.connection import Address, Database
from bareloop.stores.postgres.lease import Lease
from bareloop.stores.postgres.mail import PostgresMail
from bareloop.stores.rows import store_error

# Before each try at owning. The server takes a moment to notice that a process has died.
_PAUSES = (0, 0.05, 0.15)


class Postgres:
    """A `Backend`. Each claim lives and dies with the lease under which it was acquired."""

    now = schema.NOW
    hold = "FOR KEY SHARE"
    sees_endings = False

    def __init__(self, url: str, takeover_after: float, spawn: Spawn) -> None:
        self._address = Address(url)
        self.where = self._address.name
        self._takeover_after = takeover_after
        self._spawn = spawn
        self._commands = PostgresCommands(spawn)
        self.mail = PostgresMail(self._live_lease, spawn)
        self._lease: Lease | None = None
        self._lease_of: dict[Claim, Lease] = {}
        self._connecting = trio.Lock()
        self._failure: SessionError | None = None
        self._closed = False

    def is_owned(self, alias: str) -> str:
        return f"(NOT {schema.gone(f'{alias}.owner')})"

    def fence(self, claim: Claim) -> str:
        # The row's lock makes a takeover wait for the commit.
        return f"AND owner = {self._lease_of[claim].id} FOR NO KEY UPDATE"

    async def connect(self) -> None:
        await self._live_lease()

    async def aclose(self) -> None:
        self._closed = self.mail.closed = True
        if self._lease is not None:
            self._lease.end("the store was closed")  # Its `keep` task closes the connections.

    async def _live_lease(self) -> Lease:
        earlier_failure = self._failure
        async with self._connecting:
            if self._lease is not None and self._lease.holds():
                return self._lease
            if self._failure is not earlier_failure:  # All who waited share one try.
                raise store_error(str(self._failure))
            lease = Lease(self._address, self._takeover_after, self._on_notice)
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

    def _on_notice(self, lease: Lease, notice: str) -> None:
        self.mail.on_notice(notice)  # Each of the two ignores what is not its own.
        self._commands.on_notice(lease, notice)

    async def read(self, query: str, *values: object) -> list[Any]:
        lease = await self._live_lease()
        return await lease.bulk.query(query.replace("?", "%s"), values)

    async def acquire(self, claim: Claim) -> bool:
        lease = self._lease_of[claim] = await self._live_lease()
        for pause in _PAUSES:
            await trio.sleep(pause)
            if await lease.acquire(claim):
                return True
        del self._lease_of[claim]
        return False

    async def release(self, claim: Claim) -> None:
        lease = self._lease_of.pop(claim, None)
        if lease is not None:
            await lease.release(claim)

    async def write(self, works: Sequence[Write | Statements]) -> list[int]:
        lease = self._lease  # Any claim of an earlier one is lost, and does not get here.
        assert lease is not None
        if all(isinstance(work, Statements) for work in works):
            lease = await self._live_lease()
        lease.check()
        try:
            counts = await lease.quick.run(partial(_write, works, lease.id))
        except Uncertain as error:
            counts = await _write_again(lease, works, error)
        lease.holds()  # Or else the claims are lost: a freeze may have made this answer stale.
        return counts

    async def finish_copy(self, copy: Copy) -> bool:
        claim = copy.write.claim
        lease = self._lease_of[claim]
        values = {"me": lease.id, "row": claim.row, "source": copy.source, "copied": copy.length}

        def commit(db: Database) -> bool:
            with db.pipeline():
                db.execute(schema.FINISH_COPY, values)
                fenced = db.execute(schema.WRITE, _arrays([copy.write], lease.id, copy.length))
            return bool(fenced.fetchall())

        return await retry_while_busy(partial(lease.bulk.run, commit))

    async def in_turn(self, row: int) -> bool:
        lease = await self._live_lease()
        return bool(await lease.bulk.query(schema.IN_TURN, {"row": row}))

    async def scrub(self) -> None:
        pass  # That is up to the server.

    async def send(self, session_id: str, command: Command) -> str:
        return await self._commands.send(await self._live_lease(), session_id, command)


def _write(works: Sequence[Write | Statements], me: int, db: Database) -> list[int]:
    writes = [work for work in works if isinstance(work, Write)]
    # A pipeline is one transaction, and one round trip.
    with db.pipeline() if len(writes) < len(works) else contextlib.nullcontext():
        fenced = db.execute(schema.WRITE, _arrays(writes, me)) if writes else ()
        cursors = [
            [db.execute(sql.replace("?", "%s"), values) for sql, values in work.statements][-1]
            for work in works
            if isinstance(work, Statements)
        ]
    stored, changed = {row for (row,) in fenced}, iter(cursors)
    return [
        work.claim.row in stored if isinstance(work, Write) else next(changed).rowcount
        for work in works
    ]


async def _write_again(
    lease: Lease, works: Sequence[Write | Statements], why: Uncertain
) -> list[int]:
    """Settle a commit whose answer was lost. The fence stores each write once, whichever came."""
    writes = [work for work in works if isinstance(work, Write)]
    try:
        await lease.quick.run(partial(_write, writes, lease.id))
        ids = [write.claim.row for write in writes]
        lengths = dict(await lease.quick.query(schema.LENGTHS, {"ids": ids, "me": lease.id}))
    except SessionError:
        raise why from None
    return [
        lengths.get(work.claim.row) == work.claim.length + len(work.rows)
        if isinstance(work, Write)
        else UNKNOWN
        for work in works
    ]


def _arrays(writes: Sequence[Write], me: int, copied: int = 0) -> dict[str, object]:
    """The values for `schema.WRITE`."""
    widths = {"writes": 9, "records": 4, "texts": 4, "turns": 7}
    tables: dict[str, list[Sequence[object]]] = {name: [] for name in widths}
    for claim, rows, start, pieces, update in writes:
        fence = claim.row, claim.length + copied, len(rows), start, claim.turn_mark
        tables["writes"].append((*fence, *(update[1:] if update else [None] * 4)))
        tables["records"] += [(claim.row, *row) for row in rows]
        tables["texts"] += [(claim.row, *piece) for piece in pieces]
        tables["turns"] += [(claim.row, *run) for run in (update.runs if update else ())]
    arrays = {
        f"{name}{column}": [row[column] for row in tables[name]]
        for name, width in widths.items()
        for column in range(width)
    }
    return {"me": me, **arrays}
