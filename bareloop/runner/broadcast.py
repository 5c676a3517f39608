"""A turn's events for any number of readers, none of which can hold the turn up.

The events are kept once, and a reader is only a position in them. So one that lags costs nothing,
and gets all that it missed of a text as one delta.
"""

from collections import deque
from collections.abc import Iterable

import trio
from attrs import evolve

from bareloop.events import (
    AttemptDiscarded,
    Cited,
    Event,
    MessageCompleted,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolProgress,
)

Piece = TextDelta | ReasoningDelta | ToolCallDelta

_KEPT_REPORTS = 100


class _Pieces:
    """Adjacent deltas of one text."""

    __slots__ = ("count", "last", "texts")

    def __init__(self, first: Piece) -> None:
        self.last, self.texts, self.count = first, [first.text], 1

    def take(self, event: Event) -> bool:
        last = self.last
        if type(event) is not type(last) or (
            type(last) is ToolCallDelta and last.call_id != event.call_id  # type: ignore[union-attr]
        ):
            return False
        self.last = event
        self.texts.append(event.text)
        self.count += 1
        return True

    def since(self, seen: int) -> Iterable[Event]:
        if seen == self.count - 1:
            return (self.last,)
        return (evolve(self.last, text="".join(self.texts[seen:])),)


class _Reports:
    """Adjacent progress, of which only the latest is kept: a tool may report without end."""

    __slots__ = ("count", "latest")

    def __init__(self, first: Event) -> None:
        self.latest, self.count = deque([first], _KEPT_REPORTS), 1

    def take(self, event: Event) -> bool:
        if fits := type(event) is ToolProgress:
            self.latest.append(event)
            self.count += 1
        return fits

    def since(self, seen: int) -> Iterable[Event]:
        return list(self.latest)[seen - self.count :]


class Broadcast:
    """One turn's events from its start, as one process has them."""

    def __init__(self, events: Iterable[Event] = (), *, stored: bool = False) -> None:
        #: It is all that the journal had, and so is closed from the start.
        self.stored = stored
        #: No more will come, whether or not the turn has ended.
        self.closed = stored
        self._entries: list[Event | _Pieces | _Reports | None] = []
        self._run: _Pieces | _Reports | None = None
        self._attempt = 0  # Where the entries of the current attempt begin.
        self._readers = trio.lowlevel.ParkingLot()
        for event in events:
            self.publish(event)

    def publish(self, event: Event) -> None:
        """Add an event, and wake the readers."""
        if self._run is None or not self._run.take(event):
            self._add(event)
        if self._readers:
            self._readers.unpark_all()

    def _add(self, event: Event) -> None:
        entries, self._run = self._entries, None
        if isinstance(event, Piece):
            self._run = _Pieces(event)
        elif isinstance(event, ToolProgress):
            self._run = _Reports(event)
        elif isinstance(event, AttemptDiscarded):
            for at in range(self._attempt, len(entries)):
                if isinstance(entries[at], _Pieces | ToolCallStarted | Cited):
                    entries[at] = None
        entries.append(self._run or event)
        if isinstance(event, AttemptDiscarded | MessageCompleted):
            self._attempt = len(entries)

    def close(self) -> None:
        """Tell the readers that no more will come."""
        self.closed = True
        self._readers.unpark_all()

    async def read(self, place: list[int]) -> list[Event]:
        """Wait for the events after `place`, and move it on. Gives none once closed.

        A reader starts at `[0, 0]`: an entry, and how much of it was seen.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        while not (events := self._take(place)) and not self.closed:
            await self._readers.park()
        return events

    def _take(self, place: list[int]) -> list[Event]:
        events: list[Event] = []
        for at in range(place[0], len(self._entries)):
            entry, seen = self._entries[at], place[1] if at == place[0] else 0
            if isinstance(entry, Event) or entry is None:
                count = 1
                if entry is not None and not seen:
                    events.append(entry)
            elif (count := entry.count) > seen:
                events += entry.since(seen)
            place[:] = at, count
        return events
