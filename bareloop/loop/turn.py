"""The life of one turn, whatever it does: how it reports, how it is stopped, how it ends.

A turn has one ending, and the first to be recorded wins. Recording one sets `stopping` at once
and cancels the turn's scope. When the work has unwound, `settle` runs under a shield, `TurnEnded`
is published, and only then does anyone learn of the ending.

Ctrl-C is held back until a checkpoint, where it unwinds like a cancel. The exception is users'
code (a client, a tool, `approve`, `on_event`), which may block and so runs unprotected.
"""

import contextlib
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

import trio
from attrs import evolve

from bareloop.conversation.messages import Message, StopReason, Usage
from bareloop.errors import (
    LimitExceeded,
    LimitKind,
    LoopError,
    SessionError,
    SessionErrorKind,
    TurnCancelled,
)
from bareloop.events import (
    Event,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    TurnEnded,
    TurnStarted,
)
from bareloop.loop.transcript import Transcript
from bareloop.output import TurnOutput
from bareloop.support import Protected, open_plain_nursery, require_number, require_trio, seconds

logger = logging.getLogger("bareloop")

BUFFERED_EVENTS = 256
SNAPSHOT_BYTES = 256 * 1024
_SNAPSHOT_MARKER = "\n[... truncated]"

T_co = TypeVar("T_co", covariant=True)
Play = Callable[[], Awaitable[StopReason]]
Settle = Callable[[StopReason], Awaitable[None]]


class Turn:
    """What a `Session` builds on, to keep the cancellation promises and give an `EventStream`.

    `play` does the work: it publishes events, and adds to `round`, `usage`, `messages` and
    `value`. `settle` tidies up after any ending. It is shielded, so it must bound its own waits.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        on_event: Callable[[Event], object] | None = None,
        turn_id: str | None = None,
    ) -> None:
        require_trio()
        require_number("timeout", timeout, optional=True)
        self.id = turn_id or os.urandom(12).hex()
        self.round = 0
        self.usage = Usage()
        self.messages: list[Message] = []
        self.value: Any = None
        #: An ending is recorded, so nothing more may start.
        self.stopping = False
        #: The reader is far behind: await `wait_for_reader` before publishing more deltas.
        self.backed_up = False
        self._timeout = timeout
        self._on_event = on_event
        self._token = trio.lowlevel.current_trio_token()
        self._scope = trio.CancelScope(deadline=trio.current_time() + seconds(timeout))
        self._ending: dict[None, tuple[StopReason, BaseException | None]] = {}
        self._transcript = Transcript()
        self._unread: deque[Event] | None = None
        self._readers = trio.lowlevel.ParkingLot()
        self._room = trio.lowlevel.ParkingLot()
        self._settled = trio.Event()
        self._output: TurnOutput[Any] | None = None

    # Stopping

    def cancel(self, reason: str | None = None) -> bool:
        """Whether this call stopped the turn. Safe from any task, thread or signal handler."""
        return self._stop(StopReason.CANCELLED, TurnCancelled(reason))

    def fail(self, error: Exception) -> bool:
        """Like `cancel`, but the turn raises `error`."""
        return self._stop(_stop_reason(error), error)

    async def interrupt(self) -> None:
        """Cancel, and wait until the turn has settled."""
        self.cancel("interrupted")
        await self._settled.wait()

    async def proceed(self) -> None:
        """Call before starting anything. Raises `trio.Cancelled` if the turn is ending."""
        if self.stopping:
            self._scope.cancel()  # A cancel from another thread may still be on its way.
        await trio.lowlevel.checkpoint_if_cancelled()

    def _record(self, reason: StopReason, error: BaseException | None = None) -> bool:
        ending = reason, error
        first = self._ending.setdefault(None, ending) is ending  # Atomic, and needs no lock.
        self.stopping = True
        return first

    def _stop(self, reason: StopReason, error: BaseException | None = None) -> bool:
        if not self._record(reason, error):
            return False
        # A signal handler may have interrupted trio's own code, which is marked as protected.
        if (
            trio.lowlevel.in_trio_task()
            and trio.lowlevel.current_trio_token() is self._token
            and not trio.lowlevel.currently_ki_protected()
        ):
            self._scope.cancel()
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)
        return True

    # Reporting

    def publish(self, event: Event) -> None:
        """Stamp an event and hand it to the output, the reader and `on_event`. Never blocks."""
        # Deltas are the hot path, and `evolve` is several times slower than a constructor.
        if type(event) is TextDelta or type(event) is ReasoningDelta:
            event = type(event)(event.text, turn_id=self.id, round=self.round)
            self._transcript.add_piece(event)
        elif type(event) is ToolCallDelta:
            event = ToolCallDelta(event.call_id, event.text, turn_id=self.id, round=self.round)
            self._transcript.add_piece(event)
        else:
            event = evolve(event, turn_id=self.id, round=self.round)
            self._transcript.add(event)
        if (unread := self._unread) is not None:
            if not unread:
                self._readers.unpark_all()
            unread.append(event)
            if len(unread) >= BUFFERED_EVENTS:
                self.backed_up = True
        if self._on_event is not None:
            notify(self._on_event, event)

    async def wait_for_reader(self) -> None:
        while self.backed_up:
            await self._room.park()

    @property
    def live_text(self) -> str:
        """The text published since the last completed message, less what was discarded."""
        return self._transcript.live_text

    # Running

    @trio.lowlevel.enable_ki_protection
    async def run(self, play: Play, settle: Settle) -> TurnOutput[Any]:
        """Run the turn in this task."""
        await self._drive(play, settle)
        return await self._conclude()

    def stream(self, play: Play, settle: Settle) -> AbstractAsyncContextManager["EventStream[Any]"]:
        """Run the turn in a child task, for as long as the block lasts."""
        return Protected(lambda: self._stream(play, settle))

    @contextlib.asynccontextmanager
    async def _stream(self, play: Play, settle: Settle) -> AsyncIterator["EventStream[Any]"]:
        self._unread = deque()
        events = EventStream[Any](self)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._drive, play, settle, name="bareloop turn")
            try:
                yield events
            except TurnCancelled as error:
                if not (events._concluded and error is self._ending[None][1]):
                    raise
                events._concluded = False  # It is raised below, which spares it a nursery's group.
            finally:
                if self._record(StopReason.CANCELLED):
                    self._scope.cancel()
        if not events._concluded:
            await self._conclude()

    @trio.lowlevel.enable_ki_protection
    async def _drive(self, play: Play, settle: Settle) -> None:
        try:
            self.publish(TurnStarted())
            with self._scope:
                self._record(await play())
            if not self.stopping:
                message = f"the turn took over {self._timeout:g} s; raise its timeout to allow more"
                self._record(StopReason.LIMIT, LimitExceeded(message, limit=LimitKind.TIME))
        except Exception as error:
            if not self._record(_stop_reason(error), error):
                logger.warning("the turn raised while it was already ending", exc_info=True)
        finally:
            self._record(StopReason.CANCELLED)  # By an outer scope, or KeyboardInterrupt.
            try:
                with trio.CancelScope(shield=True):
                    await settle(self._ending[None][0])
            except Exception as error:
                self._settling_failed(error)
            finally:
                self._finish()

    def _settling_failed(self, error: Exception) -> None:
        reason, first = self._ending[None]
        if first is None and reason is not StopReason.CANCELLED:
            self._ending[None] = StopReason.ERROR, error
        elif str(error) != str(first):
            logger.error("the turn could not be settled", exc_info=error)
            if first is not None:
                first.add_note(f"Settling the turn failed too: {error}")

    def _finish(self) -> None:
        reason, error = self._ending[None]
        try:
            self.publish(TurnEnded(reason, self.usage, error))
        finally:
            self._output = TurnOutput(
                text=self.live_text or self._transcript.last_reply,
                stop_reason=reason,
                usage=self.usage,
                value=self.value,
                reasoning=self._transcript.reasoning,
                messages=tuple(self.messages),
                events=self._transcript.events,
            )
            if isinstance(error, LoopError):
                error.output = self._output
            self._settled.set()
            self._readers.unpark_all()

    async def _conclude(self) -> TurnOutput[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()  # An outer cancel beats the turn's ending.
        if (error := self._ending[None][1]) is not None:
            raise error
        assert self._output is not None
        return self._output


@trio.lowlevel.disable_ki_protection
def notify(on_event: Callable[[Event], object], event: Event) -> None:
    try:
        on_event(event)
    except Exception:
        logger.exception("on_event raised on %s", type(event).__name__)


def _stop_reason(error: Exception) -> StopReason:
    if isinstance(error, TurnCancelled):
        return StopReason.CANCELLED
    return StopReason.LIMIT if isinstance(error, LimitExceeded) else StopReason.ERROR


class EventStream(Generic[T_co]):
    """The reader's end of a turn.

    After a cancel the next read raises. After a failure, what was already produced comes first.
    """

    def __init__(self, turn: Turn) -> None:
        assert turn._unread is not None
        self._turn = turn
        self._unread = turn._unread
        self._concluded = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        # No schedule point while events are waiting: the buffer's bound keeps this task fair.
        await trio.lowlevel.checkpoint_if_cancelled()
        turn, unread = self._turn, self._unread
        while True:
            if turn.stopping and self.cancelled:
                unread.clear()
            if unread:
                if turn.backed_up and len(unread) <= BUFFERED_EVENTS // 2:
                    turn.backed_up = False
                    turn._room.unpark_all()
                return unread.popleft()
            if turn._output is not None:
                await trio.lowlevel.checkpoint_if_cancelled()
                self._concluded = True
                await turn._conclude()
                raise StopAsyncIteration
            await turn._readers.park()

    async def collect(self) -> TurnOutput[T_co]:
        """Read to the end, and return the output."""
        async for _ in self:
            pass
        return self.output

    @property
    def output(self) -> TurnOutput[T_co]:
        """What the turn produced, once it has ended in any way."""
        if self._turn._output is None:
            message = "the turn is still running: await collect(), or read output after the block"
            raise SessionError(message, kind=SessionErrorKind.BUSY)
        return self._turn._output

    @property
    def cancelled(self) -> bool:
        """Whether the turn was cancelled, even if it has not settled yet."""
        return self._turn.stopping and self._turn._ending[None][0] is StopReason.CANCELLED

    def cancel(self, reason: str | None = None) -> bool:
        """Cancel this turn, and never a later one. Safe from any task, thread or signal handler."""
        return self._turn.cancel(reason)

    def snapshot(self) -> str:
        """The current reply's text so far, for a preview: at most 256 KiB. Safe from any thread."""
        text = self._turn._transcript.preview(self._turn.round, SNAPSHOT_BYTES + 1)
        data = text.encode()
        if len(data) <= SNAPSHOT_BYTES:
            return text
        kept = data[: SNAPSHOT_BYTES - len(_SNAPSHOT_MARKER)]
        return kept.decode(errors="ignore") + _SNAPSHOT_MARKER
