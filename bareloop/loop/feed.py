"""A turn's events, on their way to its listeners, its reader and its output."""

from collections import deque
from collections.abc import Callable, Sequence

import trio

from bareloop.conversation.text import valid_unicode
from bareloop.eventlog import EventLog, unwrap
from bareloop.events import (
    AgentEvent,
    AttemptDiscarded,
    Event,
    MessageCompleted,
    TextDelta,
    ToolProgress,
    stamped,
)
from bareloop.secrets import get_logger

logger = get_logger()

BUFFERED_EVENTS = 256
# A tool cannot be made to wait for the reader, so past this backlog its progress is dropped.
_MAX_BACKLOG = 10_000
SNAPSHOT_BYTES = 256 * 1024
_SNAPSHOT_MARKER = "\n[... truncated]"

Listener = Callable[[Event], object]


class Feed:
    """Stamps each event and hands it on at once. It is `backed_up` while its reader lags."""

    def __init__(self, turn_id: str, listeners: Sequence[Listener]) -> None:
        self.round = 0
        self.backed_up = False
        #: What the output keeps, which leaves out progress and the events of inner agents.
        self.log = EventLog()
        self.reply = ReplyText()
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
        if kind is not ToolProgress and kind is not AgentEvent:
            self.log.append(event)
            if type(event) is TextDelta:
                self.reply.pieces.append(event.text)
            elif kind is MessageCompleted or kind is AttemptDiscarded:
                self.reply.end(event)
        elif len(self.unread or ()) >= _MAX_BACKLOG and type(unwrap(event)[1]) is ToolProgress:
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


class ReplyText:
    """The text of the reply that is streaming, and of the last whole one. Any thread may read."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.last = ""
        self._last_round = -1
        # Which list of pieces was last previewed, how many of them, and their text.
        self._previewed: tuple[list[str], int, str] = [], 0, ""

    def end(self, event: Event) -> None:
        if isinstance(event, MessageCompleted):
            self.last, self._last_round = event.message.text, event.round
        self.pieces = []

    @property
    def live(self) -> str:
        return valid_unicode("".join(self.pieces))

    def preview(self, round: int, limit: int) -> str:
        """The start of this round's reply, whether still coming or complete."""
        pieces, count, text = self._previewed
        if pieces is not self.pieces:
            pieces, count, text = self.pieces, 0, ""
        if len(text) < limit:
            new = pieces[count:]
            text += "".join(new)
            self._previewed = pieces, count + len(new), text
        if not text and self._last_round == round:
            text = self.last
        return valid_unicode(text[:limit])

    def snapshot(self, round: int) -> str:
        text = self.preview(round, SNAPSHOT_BYTES + 1)
        data = text.encode()
        if len(data) <= SNAPSHOT_BYTES:
            return text
        kept = data[: SNAPSHOT_BYTES - len(_SNAPSHOT_MARKER)]
        return kept.decode(errors="ignore") + _SNAPSHOT_MARKER


@trio.lowlevel.disable_ki_protection
def notify(listener: Listener, event: Event) -> None:
    try:
        listener(event)
    except Exception:
        logger.exception("on_event raised on %s", type(event).__name__)
