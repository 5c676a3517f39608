"""A turn's events, on their way to its listeners, its reader and its output."""

from collections import deque
from collections.abc import Callable, Sequence

import trio

from bareloop.digest import Digest
from bareloop.events import (
    AgentEvent,
    Event,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolProgress,
    stamped,
)
from bareloop.secrets import get_logger

logger = get_logger()

BUFFERED_EVENTS = 256
# A tool cannot be made to wait for the reader, so past this backlog its progress is dropped.
_MAX_BACKLOG = 10_000

Listener = Callable[[Event], object]


class Feed:
    """Stamps each event and hands it on at once. It is `backed_up` while its reader lags."""

    def __init__(self, turn_id: str, listeners: Sequence[Listener]) -> None:
        self.round = 0
        self.backed_up = False
        self.digest = Digest()
        #: Set to a deque by whoever reads.
        self.unread: deque[Event] | None = None
        self.readers = trio.lowlevel.ParkingLot()
        self._room = trio.lowlevel.ParkingLot()
        #: For an inner agent, the feed that its events go on to, whose reader it also waits for.
        self.outer: Feed | None = None
        self._turn_id = turn_id
        self._listeners = listeners

    def publish(self, event: Event, position: int | None = None) -> None:
        event, kind = stamped(event, self._turn_id, self.round, position), type(event)
        if kind is TextDelta or kind is ReasoningDelta or kind is ToolCallDelta:
            self.digest.add_piece(event)  # type: ignore[arg-type]
        elif kind is not ToolProgress and kind is not AgentEvent:
            self.digest.add(event)
        elif len(self.unread or ()) >= _MAX_BACKLOG and _is_progress(event):
            return
        if (unread := self.unread) is not None:
            if not unread:
                self.readers.unpark_all()
            unread.append(event)
            if len(unread) >= BUFFERED_EVENTS:
                self.backed_up = True
        for listener in self._listeners:
            notify(listener, event)
        if self.outer is not None and self.outer.backed_up:
            self.backed_up = True

    def make_room(self) -> None:
        if len(self.unread or ()) <= BUFFERED_EVENTS // 2:
            self.backed_up = False
            self._room.unpark_all()

    async def wait_for_reader(self) -> None:
        if self.outer is not None:
            await self.outer.wait_for_reader()
            self.make_room()
        while self.backed_up:
            await self._room.park()


def _is_progress(event: Event) -> bool:
    return _is_progress(event.event) if type(event) is AgentEvent else type(event) is ToolProgress


@trio.lowlevel.disable_ki_protection
def notify(listener: Listener, event: Event) -> None:
    try:
        listener(event)
    except Exception:
        logger.exception("on_event raised on %s", type(event).__name__)
