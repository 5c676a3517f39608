"""How a turn is stopped and steered, from any task, thread or signal handler.

A turn only ever moves forward through its states, and it has one ending: the first move to
`STOPPING` wins. That move cancels the turn's scope. Nobody learns of the ending until the work has
unwound and the history has been put in order, which is the move to `SETTLED`.
"""

import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from datetime import datetime
from enum import IntEnum, auto
from typing import NamedTuple

import trio

from bareloop.conversation.messages import Message, Source, StopReason
from bareloop.conversation.rules import user_message
from bareloop.errors import ConfigError, LimitExceeded, SessionError, TurnCancelled


class TurnPhase(IntEnum):
    NEW = auto()
    RUNNING = auto()  # The only state that takes steering.
    FINISHING = auto()  # This round is the last.
    STOPPING = auto()  # The ending is known, and nothing more may start.
    SETTLED = auto()


NEW, RUNNING, FINISHING, STOPPING, SETTLED = TurnPhase
_MOVES = {
    NEW: {RUNNING, FINISHING, STOPPING},
    RUNNING: {FINISHING, STOPPING},
    FINISHING: {STOPPING},
    STOPPING: {SETTLED},
    SETTLED: set(),
}


class Conclusion(NamedTuple):
    reason: StopReason
    error: BaseException | None = None


class TurnControl:
    """Stops or steers one turn, and never another. Pass it to `turn` as `control`.

    It can be made before its turn, on any thread. A turn whose control was already cancelled
    stores its prompt and ends. With `may_suspend=False`, a call that would wait is denied. With
    `hands_over=True`, Ctrl-C or a cancel scope leaves the turn unfinished, as a crash would.
    """

    def __init__(
        self, turn_id: str | None = None, *, may_suspend: bool = True, hands_over: bool = False
    ) -> None:
        if not isinstance(turn_id, str | None):
            raise ConfigError(f"turn_id is a string, not a {type(turn_id).__name__}")
        self.turn_id = turn_id or os.urandom(12).hex()
        self.may_suspend = may_suspend
        self._hands_over = hands_over
        #: Whether the turn itself ends the waits whose time has run out.
        self.acts_on_deadlines = True
        #: The time for which the turn was submitted, for its journal.
        self.scheduled: datetime | None = None
        #: Whether its caller goes on with it after a retryable `ApiError`. If so, an inner agent
        #: that meets one has not failed: its call stays open, and the turn raises that error.
        self.outlasts_outages = False
        #: The turns of inner agents, which must start nothing more once this one is stopping.
        self.inner: set[TurnControl] = set()
        #: Whether the state is `STOPPING` or later. Every delta asks, so it is kept ready.
        self.stopping = False
        #: Returns once all that the turn has accepted, steering included, is in the journal.
        self.save: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        # The state is the furthest of these. Adding one is atomic, so a move needs no lock,
        # which a signal handler could not take.
        self._reached: dict[TurnPhase, object] = {NEW: None}
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._settled = trio.Event()
        self._inbox: list[Message] = []
        self._inbox_lock = threading.RLock()

    @property
    def state(self) -> TurnPhase:
        return max(self._reached)

    @property
    def started(self) -> bool:
        return self._token is not None

    @property
    def ending(self) -> Conclusion:
        """How the turn ends, once it is `stopping`."""
        ending = self._reached[STOPPING]
        assert isinstance(ending, Conclusion)
        return ending

    @property
    def leaves_unfinished(self) -> bool:
        """Whether work that is cut short now is left for a later `turn(None)`."""
        if not self.stopping or self.ending == (StopReason.CANCELLED, None):
            return self._is_handed_over
        return isinstance(self.ending.error, SessionError)

    @property
    def _is_handed_over(self) -> bool:
        """Whether a cancel that did not come through this control is meant as a hand-over."""
        return self._hands_over

    def _move(self, state: TurnPhase, mark: object = None) -> bool:
        return state in _MOVES[self.state] and self._reached.setdefault(state, mark) is mark

    # From outside the turn

    def cancel(self, reason: str | None = None) -> bool:
        """Make the turn raise `TurnCancelled`. Returns whether this call stopped it."""
        return self.fail(TurnCancelled(reason))

    def fail(self, error: Exception) -> bool:
        """Like `cancel`, but the turn raises `error`. A `SessionError` leaves it `unfinished`."""
        if not self.end(stop_reason_of(error), error):
            return False
        # A signal handler may have interrupted trio's own code, which is marked as protected.
        if (
            trio.lowlevel.in_trio_task()
            and trio.lowlevel.current_trio_token() is self._token
            and not trio.lowlevel.currently_ki_protected()
        ):
            self._scope.cancel()
        elif self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)
        return True

    async def interrupt(self) -> None:
        """Cancel the turn and, if it has begun, wait until it has settled."""
        self.cancel("interrupted")
        await trio.lowlevel.checkpoint()
        if self.started:
            await self._settled.wait()

    def finish_round(self) -> None:
        """Let this round finish, tools included, and then end the turn normally."""
        self._move(FINISHING)

    def steer(self, text: str) -> bool:
        """Add a user message after this round. False, with nothing stored, unless it is running."""
        message = user_message(text, self.turn_id, Source.STEER)
        with self._inbox_lock:
            if accepted := self.state is RUNNING:
                self._inbox.append(message)
            return accepted

    # From the turn itself

    def start(self, deadline: float) -> trio.CancelScope:
        """The scope for the turn's work."""
        self._token = trio.lowlevel.current_trio_token()
        self._scope.deadline = deadline
        self._move(RUNNING)
        if self.stopping:
            self._scope.cancel()
        return self._scope

    async def proceed(self) -> None:
        if self.stopping:
            self._scope.cancel()  # A cancel from another thread may still be on its way.
        await trio.lowlevel.checkpoint_if_cancelled()

    def take_steering(self) -> list[Message]:
        if not (self._inbox or self.stopping):
            return []
        with self._inbox_lock:
            taken, self._inbox = self._inbox, []
            return taken

    def end(self, reason: StopReason, error: BaseException | None = None) -> bool:
        first, self.stopping = self._move(STOPPING, Conclusion(reason, error)), True
        for each in self.inner.copy():
            each.end(StopReason.CANCELLED)
        return first

    def end_unless_steered(self, reason: StopReason) -> bool:
        with self._inbox_lock:
            return not self._inbox and self.end(reason)

    def amend(self, error: Exception) -> None:
        """Replace a good ending, which turned out not to be one."""
        self._reached[STOPPING] = Conclusion(StopReason.ERROR, error)

    def settle(self) -> None:
        self._move(SETTLED)
        self._settled.set()


def stop_reason_of(error: Exception) -> StopReason:
    if isinstance(error, TurnCancelled):
        return StopReason.CANCELLED
    return StopReason.LIMIT if isinstance(error, LimitExceeded) else StopReason.ERROR
