"""A store's presence in the database: its connections, and the lock that shows it is alive.

The server ends the session that holds the lock after `takeover_after` seconds without a word from
it. A heartbeat prevents that. The store counts the same time from when it *sent* the last
heartbeat that was answered, so it never believes in a lease for longer than the server does.
A lease ends as a whole, with all of its claims, when the connection with the lock breaks.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import psycopg
import trio

from bareloop.errors import SessionError
from bareloop.stores.backend import BUSY_TIMEOUT, Claim, random_id, retry_while_busy
from bareloop.stores.postgres import schema
from bareloop.stores.postgres.connection import Address, Database, PostgresConnection, catch_up
from bareloop.stores.rows import UNSETTLED, encode_id, store_error

_BEATS_PER_LEASE = 4
_RELEASE_PAUSES = (0, 0.01, 0.05, 0.25)  # Before each try, after which a task goes on trying.


class Lease:
    """Three connections, of which one holds the lock, and the claims that depend on that lock."""

    _listener: psycopg.pq.abc.PGconn

    def __init__(
        self, address: Address, duration: float, on_notice: Callable[["Lease", str], None]
    ) -> None:
        self.id = random_id()
        self._channel = f"bareloop_{os.urandom(16).hex()}"
        self.claims: dict[int, Claim] = {}
        self.ended: str | None = None
        milliseconds = round(duration * 1000)
        # This one covers a peer that vanishes while the server is busy sending to it.
        common = f"SET tcp_user_timeout = {milliseconds};"
        impatient = f"{common} SET lock_timeout = '100ms';"
        #: For short statements, in order. Reads, which may be long, go apart.
        self.quick = PostgresConnection(
            address, f"{impatient} SET statement_timeout = '{BUSY_TIMEOUT}s'"
        )
        self.bulk = PostgresConnection(address, impatient)
        # It carries only tiny messages: the server's timer stops while one is half received.
        self._holder = PostgresConnection(
            address, f"{common} SET idle_session_timeout = {milliseconds}"
        )
        self._where = address.name
        self._duration = duration
        self._on_notice = on_notice
        self._confirmed = 0.0
        self._beat_sent: float | None = None
        self._keeping = trio.CancelScope()
        self._unwanted: set[str] = set()
        self._releasing = trio.Lock()
        self._release_failed = trio.Event()
        self._acquiring = trio.Lock()  # So that a write never waits for a thousand opens.

    async def begin(self) -> None:
        def take_lock(db: Database) -> psycopg.pq.abc.PGconn:
            schema.prepare(db, self._where)
            db.execute(schema.ARRIVE.format(me=self.id, channel=self._channel))
            return db.pgconn

        for connection in (self.quick, self.bulk):
            await connection.run(lambda db: None)
        self._listener = await retry_while_busy(lambda: self._holder.run(take_lock))
        # From here on, that connection is used without a thread, and never blocks.
        self._confirmed = trio.current_time()
        self._beat()

    async def keep(self) -> None:
        """Beat and listen until the lease ends, and then close it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_releasing)
                await self._beat_and_listen()
                nursery.cancel_scope.cancel()
        finally:
            await self.aclose()

    async def _beat_and_listen(self) -> None:
        interval = self._duration / _BEATS_PER_LEASE
        with self._keeping:
            while self.holds():
                if self._beat_sent is None and trio.current_time() >= self._confirmed + interval:
                    self._beat()
                # The answer to a beat may go to another caller of `holds`, so never wait long.
                due = self._confirmed + (interval if self._beat_sent is None else self._duration)
                with trio.move_on_at(min(due, trio.current_time() + interval)):
                    await trio.lowlevel.wait_readable(self._holder.socket)

    def holds(self) -> bool:
        """Catch up with the server and the clock. `keep` is no help just after a freeze."""
        if self.ended is None:
            self._receive()
        if self.ended is None and self._expired:
            self._lapse()
        return self.ended is None

    def check(self) -> None:
        if not self.holds():
            raise store_error(f"{self.ended}; try again")

    async def acquire(self, claim: Claim) -> bool:
        values = {"key": claim.key, "name": encode_id(claim.session_id), "me": self.id}
        if claim.key in self._unwanted:
            async with self._releasing:  # A release that is on its way must come first.
                self._unwanted.discard(claim.key)

        async def attempt() -> list[Any]:
            async with self._acquiring:
                return await self.quick.attempt(schema.ACQUIRE, values)

        if rows := await retry_while_busy(attempt):
            self.check()
            [(claim.row, claim.start, claim.length, indexed_to)] = rows
            claim.is_unsettled = indexed_to == UNSETTLED and not claim.length
            self.claims[claim.row] = claim
        return bool(rows)

    async def release(self, claim: Claim) -> None:
        """Releases that arrive during one statement share the next."""
        self.claims.pop(claim.row, None)
        self._unwanted.add(claim.key)
        with trio.move_on_after(BUSY_TIMEOUT, shield=True):
            for pause in _RELEASE_PAUSES:
                await trio.sleep(pause)
                await self._release_unwanted(claim.key)
                if claim.key not in self._unwanted or self.ended is not None:
                    return
        self._release_failed.set()

    async def _keep_releasing(self) -> None:
        """Or a conversation whose release failed would be ours as long as this process lives."""
        while True:
            await self._release_failed.wait()
            self._release_failed = trio.Event()
            while self._unwanted:
                await trio.sleep(_RELEASE_PAUSES[-1])
                await self._release_unwanted()

    async def _release_unwanted(self, only_if: str | None = None) -> None:
        async with self._releasing:
            if self.ended is None and (only_if is None or only_if in self._unwanted):
                values = {"keys": (keys := list(self._unwanted)), "me": self.id}
                with contextlib.suppress(SessionError):
                    skipped = await self.quick.attempt(schema.RELEASE, values)
                    self._unwanted -= set(keys) - {key for (key,) in skipped}

    def end(self, why: str) -> None:
        if self.ended is None:
            self.ended = why
            self._keeping.cancel()
            self.quick.sever()
            self.bulk.sever()
            for claim in self.claims.values():
                claim.lose(why)

    async def aclose(self) -> None:
        self.end("the store was closed")
        for connection in (self._holder, self.quick, self.bulk):
            await connection.aclose()

    def _beat(self) -> None:
        self._beat_sent = trio.current_time()
        try:
            self._listener.send_query(b"")
        except psycopg.Error:
            self._lapse()

    def _receive(self) -> None:
        listener = self._listener
        try:
            catch_up(listener)
            while self._beat_sent is not None and not listener.is_busy():
                if listener.get_result() is None:
                    self._confirmed, self._beat_sent = self._beat_sent, None
            while notice := listener.notifies():
                self._on_notice(self, notice.extra.decode(errors="replace"))
        except psycopg.Error:
            self._lapse()

    @property
    def _expired(self) -> bool:
        return trio.current_time() >= self._confirmed + self._duration

    def _lapse(self) -> None:
        self.end(
            f"this process was frozen or cut off from {self._where} for longer than "
            f"takeover_after ({self._duration:g} s), and has lost its conversations"
            if self._expired
            else f"the connection to {self._where} was lost"
        )
