"""The journal of an open conversation, and the task that commits for all of a store's journals."""

from collections import deque
from collections.abc import Sequence

import trio

from bareloop.conversation.records import Record
from bareloop.errors import SessionError, SessionErrorKind
from bareloop.protocols import TurnControl
from bareloop.stores.backend import Backend, Claim, Write
from bareloop.stores.rewinds import abbreviate, last_snapshot
from bareloop.stores.rows import encode

_COMMIT_BYTES = 4_000_000  # A commit takes no further write once it is this large.


class _Pending:
    def __init__(self, write: Write) -> None:
        self.write = write
        self.done = trio.Event()
        self.error: SessionError | None = None


class Committer:
    """Writes that arrive during one commit share the next, and so its round trip and its sync."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queue: deque[_Pending] = deque()
        self._idle = trio.lowlevel.ParkingLot()

    async def commit(self, write: Write) -> None:
        pending = _Pending(write)
        self._queue.append(pending)
        self._idle.unpark()
        try:
            await pending.done.wait()
        except BaseException:
            write.claim.lose(f"a write to {self._backend.where} took too long, or was cancelled")
            raise
        write.claim.check()
        if pending.error is not None:  # A copy, because each turn puts its output on the error.
            raise SessionError(str(pending.error), kind=pending.error.kind) from pending.error

    async def run(self) -> None:
        group: list[_Pending] = []
        try:
            while True:
                if not self._queue:
                    await self._idle.park()
                size = 0
                while self._queue and size < _COMMIT_BYTES:
                    group.append(self._queue.popleft())
                    size += sum(len(row.data) for row in group[-1].write.rows)
                await self._write([each for each in group if not each.write.claim.lost])
                while group:
                    group.pop().done.set()
        finally:
            for pending in (*group, *self._queue):
                pending.write.claim.lose("the store was closed during a write")
                pending.done.set()

    async def _write(self, group: list[_Pending]) -> None:
        try:
            stored = await self._backend.write([each.write for each in group]) if group else set()
        except SessionError as error:
            for pending in group:
                pending.error = error
        else:
            for claim in (each.write.claim for each in group):
                if claim.row not in stored:
                    claim.lose("this journal has lost its lock", SessionErrorKind.OWNED)


class StoredJournal:
    """A `SharedJournal`. It holds the live records, and forgets them at each snapshot."""

    def __init__(self, claim: Claim, live: list[Record], committer: Committer) -> None:
        self._claim = claim
        self._live = live
        self._committer = committer
        self._appending = trio.Lock()

    def __repr__(self) -> str:
        return f"<journal of {self.session_id!r}>"

    @property
    def session_id(self) -> str:
        return self._claim.session_id

    def load(self) -> Sequence[Record]:
        self._claim.check()
        return tuple(self._live)

    async def append(self, records: Sequence[Record], /) -> None:
        claim, records = self._claim, tuple(records)
        async with self._appending:
            claim.check()
            stored = abbreviate(records, self._live, claim.length - claim.start)
            rows = encode(stored, claim.length)
            start = claim.start if (at := last_snapshot(stored)) is None else claim.length + at
            await self._committer.commit(Write(claim, rows, start))
            if (at := last_snapshot(records)) is not None:
                self._live.clear()
            self._live += records[at:]
            claim.start, claim.length = start, claim.length + len(rows)

    def attach(self, turn: TurnControl | None, /) -> None:
        self._claim.attach(turn)
