"""The task that commits for a whole store.

What arrives during one commit shares the next, and so its round trip and its sync. But no write
suffers for another: a group that fails is halved until the culprit is alone, and each write waits
for a locked database for its own `BUSY_TIMEOUT`, its time in line included.
"""

from collections import deque

import trio

from bareloop.errors import SessionError, SessionErrorKind
from bareloop.stores.backend import (
    BUSY_TIMEOUT,
    UNKNOWN,
    Backend,
    Busy,
    Statements,
    Uncertain,
    Write,
    pause,
)
from bareloop.stores.rows import Damaged, store_error

_COMMIT_BYTES = 4_000_000  # A commit takes no further write once it is this large.


class _Pending:
    def __init__(self, work: Write | Statements) -> None:
        self.work = work
        self.arrived = trio.current_time()
        self.sent = False
        self.done = trio.Event()
        self.count = 0
        self.error: SessionError | None = None

    def fail(self, error: SessionError) -> None:
        self.error = error
        self.done.set()


class Committer:
    """Callers queue their work with `commit` or `change`, and `run` hands it to the backend."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._fresh: deque[_Pending] = deque()
        self._suspects: deque[list[_Pending]] = deque()
        self._unfinished: set[_Pending] = set()
        self._idle = trio.lowlevel.ParkingLot()

    async def commit(self, write: Write) -> None:
        """Store the rows. After an error none are stored, or else the claim is lost."""
        claim = write.claim
        try:
            if not await self.change(write):
                claim.lose("this journal has lost its lock", SessionErrorKind.OWNED)
        except SessionError:
            claim.check()
            raise
        except BaseException:
            claim.lose(f"a write to {self._backend.where} took too long, or was cancelled")
            raise
        claim.check()

    async def change(self, work: Write | Statements) -> int:
        """Returns what `Backend.write` gives for it. If cancelled, it may still be made."""
        pending = _Pending(work)
        self._fresh.append(pending)
        self._unfinished.add(pending)
        self._idle.unpark()
        try:
            with trio.move_on_after(BUSY_TIMEOUT):
                await pending.done.wait()
            if pending.sent:
                await pending.done.wait()
            elif not pending.done.is_set():
                pending.fail(Busy(self._backend.where))
        finally:
            pending.done.set()
            self._unfinished.remove(pending)
        if (error := pending.error) is not None:  # A copy: each turn puts its output on the error.
            cls = Damaged if isinstance(error, Damaged) else SessionError
            raise cls(str(error), kind=error.kind) from error
        if pending.count == UNKNOWN:
            where = self._backend.where
            raise store_error(f"the connection to {where} broke during a write; try it again")
        return pending.count

    async def run(self) -> None:
        try:
            while True:
                if not self._fresh and not self._suspects:
                    await self._idle.park()
                await self._try(self._next_group())
                if self._suspects:
                    await self._try(self._suspects.popleft())
        finally:
            for pending in self._unfinished:
                if not pending.done.is_set():
                    pending.fail(store_error("the store was closed during a write"))

    def _next_group(self) -> list[_Pending]:
        group, size = [], 0
        while self._fresh and size < _COMMIT_BYTES:
            group.append(self._fresh.popleft())
            size += group[-1].work.size
        return group

    async def _try(self, group: list[_Pending]) -> None:
        for pending in group:
            if isinstance(pending.work, Write) and pending.work.claim.lost:
                pending.done.set()
        if not (group := [pending for pending in group if not pending.done.is_set()]):
            return
        for pending in group:
            pending.sent = True
        try:
            counts = await self._backend.write([pending.work for pending in group])
        except SessionError as error:
            self._after_failure(group, error)
            if isinstance(error, Busy) and error.for_all:
                await pause(since=max(pending.arrived for pending in group))
        else:
            for pending, count in zip(group, counts, strict=True):
                pending.count = count
                pending.done.set()

    def _after_failure(self, group: list[_Pending], error: SessionError) -> None:
        hopeless = isinstance(error, Uncertain) or (len(group) == 1 and not isinstance(error, Busy))
        for pending in group:
            pending.sent = False
            if isinstance(error, Uncertain) and isinstance(pending.work, Write):
                pending.work.claim.lose(str(error))
            if hopeless or trio.current_time() >= pending.arrived + BUSY_TIMEOUT:
                pending.fail(error)
        if isinstance(error, Busy) and error.for_all:
            self._fresh.extendleft(reversed(group))
        elif not hopeless:
            half = len(group) // 2
            self._suspects += filter(None, (group[:half], group[half:]))
