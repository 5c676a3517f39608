"""What a store asks of a database, and the rules of ownership.

A conversation has at most one `Claim`, across all processes, and the claim dies with its process.
A write is fenced: it lands only while its claim holds, and only at the position that its owner
expects. So two owners never interleave, and records that are offered twice are stored once.
A claim that is lost stays lost.
"""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import trio

from bareloop.errors import SessionError, SessionErrorKind
from bareloop.protocols import TurnControl
from bareloop.stores.rows import Row, key_of

#: How long a write waits for a busy database: less than the loop waits for the write, so that
#: the failure is a certain one, after which the journal can go on.
BUSY_TIMEOUT = 8

#: Starts a task that may run for as long as the store is open.
Spawn = Callable[[Callable[[], Awaitable[None]]], None]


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
        self.trio_token = trio.lowlevel.current_trio_token()
        #: The conversation's row, the position of its last whole snapshot, and its record count.
        self.row = self.start = self.length = 0
        #: Tells the latest turn from all others, which its id cannot: callers may reuse one.
        self.turn_mark = 0
        self._turn: TurnControl | None = None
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

    def attach(self, turn: TurnControl | None) -> None:
        self._turn = turn
        if turn is not None:
            self.turn_mark = random_id()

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


class Write(NamedTuple):
    """Rows to follow the claim's last, and the position of the last snapshot once they do."""

    claim: Claim
    rows: list[Row]
    start: int


class Backend(Protocol):
    """A database. Its failures are `SessionError`s."""

    @property
    def where(self) -> str:
        """Its name in messages, without any secret."""

    async def connect(self) -> None:
        """Check the format, or create the tables."""

    async def aclose(self) -> None:
        """Give up everything, however far `connect` came. Shielded, with a deadline."""

    async def read(self, query: str, *values: object) -> list[Any]:
        """The rows of a query in the SQL that both databases speak, with `?` for each value."""

    async def acquire(self, claim: Claim) -> bool:
        """Own a conversation, new or not, and fill in the claim. False if it has an owner."""

    async def release(self, claim: Claim) -> None:
        """Undo however much `acquire` did. Shielded, with a deadline; it never fails."""

    async def write(self, writes: Sequence[Write]) -> set[int]:
        """Make one durable commit. Returns the conversation rows whose writes passed the fence."""

    async def erase(self, claim: Claim) -> None: ...

    async def send(self, session_id: str, command: Command) -> bool:
        """Have the owner `obey`, when that is not this store."""


def random_id() -> int:
    """Positive, and fit for a 64-bit column."""
    return int.from_bytes(os.urandom(8)) >> 1 | 1
