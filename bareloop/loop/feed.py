"""A turn's events, on their way to its listeners, its reader and its output."""

import logging
from collections import deque
from collections.abc import Callable, Sequence

import trio
from attrs import evolve

from bareloop.digest import Digest
from bareloop.events import Event, ReasoningDelta, TextDelta, ToolCallDelta, ToolProgress

logger = logging.getLogger("bareloop")

BUFFERED_EVENTS = 256
# A tool cannot be made to wait for the reader, so past this backlog its progress is dropped.
_MAX_BACKLOG = 10_000

Listener = Callable[[Event], object]


class Feed:
    def __init__(self, turn_id: str, listeners: Sequence[Listener]) -> None:
        self.round = 0
        self.backed_up = False
        self.digest = Digest()
        #: Set to a deque by whoever reads.
        self.unread: deque[Event] | None = None
        self.readers = trio.lowlevel.ParkingLot()
        self._room = trio.lowlevel.ParkingLot()
        self._turn_id = turn_id
        self._listeners = listeners

    def publish(self, event: Event) -> None:
        # Deltas are the hot path, and `evolve` is several times slower than a constructor.
        if type(event) is TextDelta or type(event) is ReasoningDelta:
            event = type(event)(event.text, turn_id=self._turn_id, round=self.round)
            self.digest.add_piece(event)
        elif type(event) is ToolCallDelta:
            event = ToolCallDelta(
                event.call_id, event.text, turn_id=self._turn_id, round=self.round
            )
            self.digest.add_piece(event)
        else:
            event = evolve(event, turn_id=self._turn_id, round=self.round)
            if type(event) is not ToolProgress:
                self.digest.add(event)
            elif len(self.unread or ()) >= _MAX_BACKLOG:
                return
        if (unread := self.unread) is not None:
            if not unread:
                self.readers.unpark_all()
            unread.append(event)
            if len(unread) >= BUFFERED_EVENTS:
                self.backed_up = True
        for listener in self._listeners:
            notify(listener, event)

    def make_room(self) -> None:
        if len(self.unread or ()) <= BUFFERED_EVENTS // 2:
            self.backed_up = False
            self._room.unpark_all()

    async def wait_for_reader(self) -> None:
        while self.backed_up:
            await self._room.park()


@trio.lowlevel.disable_ki_protection
def notify(listener: Listener, event: Event) -> None:
    try:
        listener(event)
    except Exception:
        logger.exception("on_event raised on %s", type(event).__name__)
