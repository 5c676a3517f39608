"""The life of one turn, whatever it does, and the reader's view of it.

Ctrl-C is held back until a checkpoint, where it unwinds like a cancel. The exception is users'
code (a client, a tool, a hook), which may block and so runs unprotected.
"""

import contextlib
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

import trio

from bareloop.conversation.messages import Message, StopReason, Usage
from bareloop.conversation.waits import PendingCall
from bareloop.errors import ConfigError, LimitExceeded, LoopError, SessionError, TurnCancelled
from bareloop.events import Event, ReasoningDelta, TurnEnded, TurnStarted
from bareloop.loop.control import TurnControl, stop_reason_of
from bareloop.loop.feed import Feed, Listener
from bareloop.output import TurnOutput
from bareloop.secrets import get_logger
from bareloop.support import Protected, open_plain_nursery, require_number, require_trio, seconds
from bareloop.tools.answers import PartialAnswer

logger = get_logger()

T_co = TypeVar("T_co", covariant=True)
Play = Callable[[], Awaitable[StopReason]]
Settle = Callable[[StopReason], Awaitable[None]]


class Turn:
    """What a `Session` builds on, to keep the cancellation promises and give an `EventStream`.

    `play` does the work. It calls `publish` with each event, awaits `proceed` before it starts
    anything and `wait_for_reader` while `backed_up`, and adds to `round`, `usage`, `messages` and
    `value`. `settle` tidies up after any ending. It is shielded, so it must bound its own waits.
    `cancel`, `fail` and `interrupt` are those of its `control`.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        on_event: Listener | Sequence[Listener] | None = None,
        turn_id: str | None = None,
        control: TurnControl | None = None,
    ) -> None:
        require_trio()
        require_number("timeout", timeout, optional=True)
        self.control = control = control or TurnControl(turn_id)
        self.id = control.turn_id
        self.feed = Feed(self.id, [on_event] if callable(on_event) else on_event or ())
        self.usage = Usage()
        self.messages: list[Message] = []
        self.pending: tuple[PendingCall, ...] = ()
        self.metadata: Mapping[str, Any] = {}
        self.output_type: Any = None
        self.value: Any = None
        self.output: TurnOutput[Any] | None = None
        self._timeout = timeout
        #: On trio's clock. It can be moved until the turn runs.
        self.deadline = trio.current_time() + seconds(timeout)
        if control.started:
            raise ConfigError("a TurnControl serves one turn; make a new one for each")

    def publish(self, event: Event) -> None:
        """Stamp an event and hand it to the output, the reader and `on_event`. Never blocks."""
        self.feed.publish(event)

    async def wait_for_reader(self) -> None:
        await self.feed.wait_for_reader()

    def proceed(self) -> Awaitable[None]:
        """Call before starting anything. Raises `trio.Cancelled` if the turn is ending."""
        return self.control.proceed()

    def cancel(self, reason: str | None = None) -> bool:
        return self.control.cancel(reason)

    def fail(self, error: Exception) -> bool:
        return self.control.fail(error)

    async def interrupt(self) -> None:
        await self.control.interrupt()

    @property
    def round(self) -> int:
        return self.feed.round

    @round.setter
    def round(self, number: int) -> None:
        self.feed.round = number

    @property
    def stopping(self) -> bool:
        """An ending is recorded, so nothing more may start."""
        return self.control.stopping

    @property
    def backed_up(self) -> bool:
        """The reader is far behind."""
        return self.feed.backed_up

    @property
    def live_text(self) -> str:
        """The text published since the last completed message, less what was discarded."""
        return self.feed.reply.live

    def output_so_far(self, reason: StopReason) -> TurnOutput[Any]:
        reply, events = self.feed.reply, self.feed.log.events
        thoughts: dict[int, list[str]] = {}
        for event in events:
            if isinstance(event, ReasoningDelta):
                thoughts.setdefault(event.round, []).append(event.text)
        return TurnOutput(
            text=reply.live or reply.last,
            stop_reason=reason,
            usage=self.usage,
            value=self.value,
            pending=self.pending,
            metadata=self.metadata,
            reasoning="\n\n".join(map("".join, thoughts.values())),
            messages=tuple(self.messages),
            events=tuple(events),
        )

    @trio.lowlevel.enable_ki_protection
    async def run(self, play: Play, settle: Settle) -> TurnOutput[Any]:
        """Run the turn in this task."""
        await self._drive(self.control.start(self.deadline), play, settle)
        return await self.conclude()

    def stream(self, play: Play, settle: Settle) -> AbstractAsyncContextManager["EventStream[Any]"]:
        """Run the turn in a child task, for as long as the block lasts."""
        return Protected(lambda: self._stream(play, settle))

    @contextlib.asynccontextmanager
    async def _stream(self, play: Play, settle: Settle) -> AsyncIterator["EventStream[Any]"]:
        events, scope = EventStream[Any](self), self.control.start(self.deadline)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._drive, scope, play, settle, name="bareloop turn")
            try:
                yield events
            except TurnCancelled as error:
                if not (events.exhausted and error is self.control.ending.error):
                    raise
                events.exhausted = False  # It is raised below, which spares it a nursery's group.
            finally:
                if self.control.end(StopReason.CANCELLED):
                    scope.cancel()
        if not events.exhausted:
            await self.conclude()

    @trio.lowlevel.enable_ki_protection
    async def _drive(self, scope: trio.CancelScope, play: Play, settle: Settle) -> None:
        control = self.control
        try:
            self.publish(TurnStarted(usage=self.usage))
            with scope:
                control.end(await play())
            if not control.stopping:
                message = f"the turn took over {self._timeout:g} s; raise its timeout to allow more"
                control.end(StopReason.LIMIT, LimitExceeded(message, limit="time"))
        except Exception as error:
            if not control.end(stop_reason_of(error), error) and error is not control.ending.error:
                logger.warning("the turn raised while it was already ending", exc_info=True)
        finally:
            control.end(StopReason.CANCELLED)  # By an outer scope, or KeyboardInterrupt.
            try:
                with trio.CancelScope(shield=True):
                    await settle(control.ending.reason)
            except Exception as error:
                self._settling_failed(error)
            finally:
                self._finish()

    def _settling_failed(self, error: Exception) -> None:
        reason, first = self.control.ending
        if first is None and reason is not StopReason.CANCELLED:
            self.control.amend(error)
        elif str(error) != str(first):
            logger.error("the turn could not be settled", exc_info=error)
            if first is not None:
                first.add_note(f"Settling the turn failed too: {error}")

    def _finish(self) -> None:
        reason, error = self.control.ending
        try:
            self.publish(TurnEnded(reason, self.usage, error))
        finally:
            self.output = self.output_so_far(reason)
            if isinstance(error, LoopError):
                error.output = self.output
            self.control.settle()
            self.feed.readers.unpark_all()

    async def conclude(self) -> TurnOutput[Any]:
        """Once the turn has settled, return its output or raise its error."""
        await trio.lowlevel.checkpoint_if_cancelled()  # An outer cancel beats the turn's ending.
        if (error := self.control.ending.error) is not None:
            raise error
        assert self.output is not None
        return self.output


class EventStream(Generic[T_co]):
    """The reader's end of a turn: iterate over it with `async for`.

    After a cancel the next read raises, and unread events are dropped. After a failure, what was
    already produced comes first. An error that you have not read is raised when the block ends.
    Once 256 events are unread, the model's stream is slowed and its timeouts pause.
    """

    def __init__(self, turn: Turn) -> None:
        #: The reader has been told how the turn ended.
        self.exhausted = False
        self._turn, self._partial = turn, PartialAnswer()
        self._unread = turn.feed.unread = deque[Event]()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        # No schedule point while events are waiting: the buffer's bound keeps this task fair.
        await trio.lowlevel.checkpoint_if_cancelled()
        turn, unread = self._turn, self._unread
        while True:
            if turn.control.stopping and self.cancelled:
                unread.clear()
            if unread:
                if turn.feed.backed_up:
                    turn.feed.make_room()
                return unread.popleft()
            if turn.output is not None:
                await trio.lowlevel.checkpoint_if_cancelled()
                self.exhausted = True
                await turn.conclude()
                raise StopAsyncIteration
            await turn.feed.readers.park()

    async def collect(self) -> TurnOutput[T_co]:
        """Read to the end, and return the output."""
        async for _ in self:
            pass
        return self.output

    @property
    def output(self) -> TurnOutput[T_co]:
        """What the turn produced, once it has ended in any way."""
        if self._turn.output is None:
            message = "the turn is still running: await collect(), or read output after the block"
            raise SessionError(message, kind="busy")
        return self._turn.output

    @property
    def cancelled(self) -> bool:
        """Whether the turn was cancelled, even if it has not settled yet."""
        return self._turn.stopping and self._turn.control.ending.reason is StopReason.CANCELLED

    def cancel(self, reason: str | None = None) -> bool:
        """Cancel this turn, and never a later one. Safe from any task, thread or signal handler."""
        return self._turn.cancel(reason)

    def snapshot(self) -> str:
        """The current reply's text so far, for a preview: at most 256 KiB. Safe from any thread."""
        return self._turn.feed.reply.snapshot(self._turn.round)

    def partial(self) -> Any:
        """The current reply's JSON so far, unvalidated, or None. Past 8 KB it may lag by 3%."""
        text = (reply := self._turn.feed.reply).preview(self._turn.round, sys.maxsize)
        return self._partial.of(text, self._turn.output_type, whole=text == reply.last)
