"""What a store asks of a database, and the rules of ownership.

A conversation has at most one `Claim`, across all processes, and the claim dies with its process.
A write is fenced: it lands only while its claim holds, and only at the position that its owner
expects. So two owners never interleave, and records that are offered twice are stored once.
A claim that is lost stays lost.
"""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import trio

from bareloop.conversation.past import TurnIndex
from bareloop.errors import SessionError, SessionErrorKind
from bareloop.protocols import RunningTurn
from bareloop.stores.encoding import Piece, RecordRow, encode_totals
from bareloop.stores.mail import Mail
from bareloop.stores.rows import key_of, store_error

T = TypeVar("T")

#: How long a write waits for a busy database: less than the loop waits for the write, so that
#: the failure is a certain one, after which the journal can go on.
BUSY_TIMEOUT = 8

#: How long a cancel or a steer waits for an owner that is alive and does not answer.
COMMAND_TIMEOUT = 60

#: In place of a count of rows, when the answer of the database was lost.
UNKNOWN = -1

#: Starts a task that may run for as long as the store is open.
Spawn = Callable[[Callable[[], Awaitable[None]]], None]


class Busy(SessionError):
    """A lock is in the way, and nothing was done. `for_all` means a lock on the whole database."""

    def __init__(self, where: str, *, for_all: bool = False) -> None:
        super().__init__(
            f"cannot use the store {where}: it was busy, or another program kept it locked, "
            f"for {BUSY_TIMEOUT} s; try again",
            kind=SessionErrorKind.STORE,
        )
        self.for_all = for_all


class Uncertain(SessionError):
    """The connection broke during a statement, which may or may not have had its effect."""


async def retry_while_busy(attempt: Callable[[], Awaitable[T]]) -> T:
    """Wait out `Busy` between attempts, so that the connection serves others meanwhile."""
    began = trio.current_time()
    while True:
        try:
            return await attempt()
        except Busy as error:
            if trio.current_time() >= began + BUSY_TIMEOUT:
                raise store_error(str(error)) from None
        await pause(since=began)


async def pause(*, since: float) -> None:
    """Short at first, since most locks last for one commit."""
    await trio.sleep(min(0.001 + (trio.current_time() - since) / 10, 0.1))


class Command(NamedTuple):
    """A cancel with its reason, or a steer with its text."""

    action: Literal["cancel", "steer"]
    text: str | None
    turn_id: str | None


class Claim:
    """The ownership of one conversation, and the way to its running turn."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.key = key_of(session_id)
        #: Until then, the conversation may well have another owner.
        self.acquired = False
        #: The conversation's row, the position of its last whole snapshot, and its record count.
        self.row = self.start = self.length = 0
        #: It still has rows of a fork or a delete that was cut short.
        self.is_unsettled = False
        #: Tells the running turn from all others, which its id cannot: callers may reuse one.
        self.turn_mark = 0
        #: Lets the backend show other processes whether a turn is running.
        self.on_turn: Callable[[bool], None] | None = None
        self._turn: RunningTurn | None = None
        self._lost: tuple[str, SessionErrorKind] | None = None

    @property
    def lost(self) -> bool:
        return self._lost is not None

    def lose(self, why: str, kind: SessionErrorKind = SessionErrorKind.STORE) -> None:
        """Refuse all later writes, and end the running turn."""
        if self._lost is None:
            self._lost = f"{why}; open the conversation {self.session_id!r} again", kind
            if self._turn is not None:
                self._turn.fail(SessionError(self._lost[0], kind=kind))

    def check(self) -> None:
        if self._lost is not None:
            raise SessionError(self._lost[0], kind=self._lost[1])

    def attach(self, turn: RunningTurn | None) -> None:
        if turn is self._turn:  # A runner attaches it early, and its commands stay good.
            return
        self._turn = turn
        self.turn_mark = 0 if turn is None else random_id()
        if self.on_turn is not None:
            self.on_turn(turn is not None)

    async def obey(self, command: Command) -> bool:
        """Whether the running turn took the command."""
        turn = self._turn
        if turn is None or self.lost or command.turn_id not in (None, turn.turn_id):
            return False
        if command.action == "cancel":
            return turn.cancel(command.text)
        if taken := turn.steer(command.text or ""):
            await turn.save()
        return taken

    async def answer(self, mark: int, command: Command) -> str:
        """Obey another store's command, if the turn with that mark still runs, and say so."""
        try:
            return "yes" if mark == self.turn_mark and await self.obey(command) else "no"
        except SessionError:
            return "failed"


class IndexUpdate(NamedTuple):
    """What new records add to `bareloop_turns`, and make of their conversation's row."""

    #: The columns of each new run, after `conversation`.
    runs: list[tuple[int, int, int, int, str, str]]
    indexed_to: int
    totals: str
    waiting: int
    deadline: float | None

    @classmethod
    def of(cls, index: TurnIndex, length: int) -> "IndexUpdate":
        runs = [
            (position, number, said, int(is_first), key, encode_totals(before))
            for position, number, said, is_first, key, before in index.added
        ]
        history = index.live.history
        # A tool that only sleeps until its deadline asks nothing of anyone.
        asks = (c.kind != "tool" or c.question or not c.until for c in history.pending)
        deadline = history.deadline.timestamp() if history.deadline else None
        return cls(runs, length, encode_totals(index.totals), int(any(asks)), deadline)


class Write(NamedTuple):
    """Rows to follow the claim's last, and the position of the last snapshot once they do.

    A piece that the conversation already has is skipped. Without `update`, the index falls behind.
    """

    claim: Claim
    rows: Sequence[RecordRow]
    start: int
    pieces: Sequence[Piece] = ()
    update: IndexUpdate | None = None

    @property
    def size(self) -> int:
        return sum(len(row.data) for row in self.rows) + sum(len(p.data) for p in self.pieces)


class Statements(NamedTuple):
    """Statements that need no claim, each with its values, in the SQL of `Backend.read`."""

    statements: Sequence[tuple[str, Sequence[object]]]

    @property
    def size(self) -> int:
        return sum(len(str(value)) for _, values in self.statements for value in values)


class Copy(NamedTuple):
    """The metadata and first `length` records of the row `source`, and a write to follow them."""

    source: int
    length: int
    write: Write


class Backend(Protocol):
    """A database. Its failures are `SessionError`s."""

    #: SQL for the time, in seconds since 1970.
    now: str
    #: SQL that ends a SELECT, and keeps its rows from being deleted until the commit.
    hold: str
    #: Whether `in_turn` is false as soon as a turn ends, and not only from its owner's next write.
    sees_endings: bool

    @property
    def mail(self) -> Mail: ...

    @property
    def where(self) -> str:
        """Its name in messages, without any secret."""

    def is_owned(self, alias: str) -> str:
        """SQL for whether the row of `bareloop_conversations` with this alias has a live owner."""

    def fence(self, claim: Claim) -> str:
        """SQL that ends a SELECT of the claim's row, and finds nothing once the claim is lost."""

    async def connect(self) -> None:
        """Create or upgrade the tables, or refuse a format that is newer."""

    async def aclose(self) -> None:
        """Give up everything, however far `connect` came. Shielded, with a deadline."""

    async def read(self, query: str, *values: object) -> list[Any]:
        """The rows of a query in the SQL that both databases speak, with `?` for each value."""

    async def acquire(self, claim: Claim) -> bool:
        """Own a conversation, new or not, and fill in the claim. False if it has an owner."""

    async def release(self, claim: Claim) -> None:
        """Undo however much `acquire` did. Shielded, with a deadline; it never fails."""

    async def write(self, works: Sequence[Write | Statements]) -> list[int]:
        """Make one durable commit, or soon raise `Busy`.

        Gives 1 for a write that passed the fence and 0 for one that did not, and for a change the
        number of rows that its last statement touched, or `UNKNOWN`.
        """

    async def finish_copy(self, copy: Copy) -> bool:
        """Make a conversation of rows that were copied. False if the source or claim is gone."""

    async def in_turn(self, row: int) -> bool:
        """Whether the conversation has a live owner that is running a turn."""

    async def scrub(self) -> None:
        """Overwrite the database's own copies of deleted text, as far as that is possible."""

    async def send(self, session_id: str, command: Command) -> str:
        """Have an owner that is not this store `obey`.

        The answer is "yes", "no", "withdrawn" if the owner stayed silent and will never get the
        command, or "failed" if the owner took it and said no more.
        """


def random_id() -> int:
    """Positive, and fit for a 64-bit column."""
    return int.from_bytes(os.urandom(8)) >> 1 | 1
