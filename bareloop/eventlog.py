"""The events of a turn, kept in the least room that still tells what happened.

A turn's output, a runner's watchers and the relay between processes all read from an `EventLog`.
Its rules apply to each agent of the turn apart, since the events of inner agents are interleaved:

- Deltas of one text that follow each other become one delta, in the place of the first.
- `AttemptDiscarded` removes what had streamed of the reply.
- Only the latest progress of each call is kept, because a tool may report without end.
- Only the latest rounds of an inner agent are kept, because it may run without end.

A cursor is itself a log, which starts as a copy and is emptied by each read. So a reader that keeps
up gets every delta as it comes, one that lags gets them merged, and none can hold the turn up.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import trio
from attrs import evolve

from bareloop.conversation.text import valid_unicode
from bareloop.events import (
    AgentEvent,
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

Delta = TextDelta | ReasoningDelta | ToolCallDelta
#: The events that `AttemptDiscarded` takes back.
Streamed = Delta | ToolCallStarted | Cited
#: The ids of the calls that lead to an agent, outermost first. The turn's own agent has none.
AgentPath = tuple[str, ...]

_KEPT_REPORTS = 100
_KEPT_INNER_ROUNDS = 100  # As many as an agent may take by default.


def unwrap(event: Event) -> tuple[AgentPath, Event]:
    """Which agent an event is from, and the event as that agent published it."""
    path: AgentPath = ()
    while isinstance(event, AgentEvent):
        path, event = (*path, event.call_id), event.event
    return path, event


class _Deltas:
    """Deltas of one text, not yet joined. `first` may be wrapped, and `delta` is what it holds."""

    __slots__ = ("delta", "first", "texts")

    def __init__(self, first: Event, delta: Delta) -> None:
        self.first, self.delta, self.texts = first, delta, [delta.text]

    def takes(self, event: Event) -> bool:
        if type(event) is ToolCallDelta:
            return type(self.delta) is ToolCallDelta and self.delta.call_id == event.call_id
        return type(event) is type(self.delta)

    def joined(self) -> Event:
        if len(self.texts) == 1 and self.delta.text.isascii():
            return self.first
        return _with_text(self.first, valid_unicode("".join(self.texts)))


def _with_text(event: Event, text: str) -> Event:
    if isinstance(event, AgentEvent):
        return evolve(event, event=_with_text(event.event, text))
    assert isinstance(event, Delta)
    return evolve(event, text=text)


class _AgentEntries:
    """Where one agent's entries are in the log."""

    __slots__ = ("reports", "rounds", "run", "streamed")

    def __init__(self) -> None:
        self.run: _Deltas | None = None
        self.streamed: list[int] = []
        self.reports: dict[str, list[int]] = {}
        #: The round and the key of each entry but the reports. Only an inner agent has them.
        self.rounds: list[tuple[int, int]] = []


class EventLog:
    """One turn's events from its start, as one process has them. Only for trio's thread."""

    def __init__(self) -> None:
        #: No more will come, whether or not the turn has ended.
        self.closed = False
        self._entries: dict[int, Event | _Deltas] = {}
        self._keys = itertools.count()
        self._agents = defaultdict[AgentPath, _AgentEntries](_AgentEntries)
        self._sinks: list[Callable[[Event], None]] = []
        self._cursors: list[EventLog] = []
        # Every turn has a log and few have readers, so these are made by the first who waits.
        self._news: trio.Event | None = None
        self._closing: trio.Event | None = None

    def append(self, event: Event) -> None:
        path, inner = unwrap(event) if type(event) is AgentEvent else ((), event)
        agent = self._agents[path]
        if (run := agent.run) is not None and run.takes(inner):
            run.texts.append(inner.text)  # type: ignore[attr-defined]
        else:
            self._add(agent, event, inner)
        for sink in self._sinks:
            sink(event)

    def _add(self, agent: _AgentEntries, event: Event, inner: Event) -> None:
        key = next(self._keys)
        agent.run = _Deltas(event, inner) if isinstance(inner, Delta) else None
        self._entries[key] = agent.run or event
        if isinstance(inner, Streamed):
            agent.streamed.append(key)
        elif isinstance(inner, AttemptDiscarded | MessageCompleted):
            for each in agent.streamed if isinstance(inner, AttemptDiscarded) else ():
                self._entries.pop(each, None)
            agent.streamed.clear()
        if isinstance(inner, ToolProgress):
            (reports := agent.reports.setdefault(inner.call_id, [])).append(key)
            if len(reports) > _KEPT_REPORTS:
                self._entries.pop(reports.pop(0), None)
        elif inner is not event:
            agent.rounds.append((inner.round, key))
            while agent.rounds[0][0] <= inner.round - _KEPT_INNER_ROUNDS:
                self._entries.pop(agent.rounds.pop(0)[1], None)
        if self._news is not None:
            self._news.set()

    @property
    def events(self) -> list[Event]:
        entries = self._entries.values()
        return [each.joined() if isinstance(each, _Deltas) else each for each in entries]

    def forget(self, round: int) -> None:
        """Drop the events up to this round. Call it between rounds."""
        kept = [each for each in self.events if each.round > round]
        self._entries = dict(zip(self._keys, kept, strict=False))
        self._agents.clear()

    async def wait_closed(self) -> None:
        if self._closing is None:
            self._closing = trio.Event()
        if self.closed:
            self._closing.set()
        await self._closing.wait()

    def close(self) -> None:
        self.closed = True
        for event in self._news, self._closing:
            if event is not None:
                event.set()
        for cursor in self._cursors:
            cursor.close()

    @contextlib.contextmanager
    def forward(self, sink: Callable[[Event], None]) -> Iterator[None]:
        """Call `sink` with all that is in this log, and with all that comes during the block."""
        for event in self.events:
            sink(event)
        self._sinks.append(sink)
        try:
            yield
        finally:
            self._sinks.remove(sink)

    @contextlib.contextmanager
    def follow(self) -> Iterator["EventLog"]:
        """A cursor, from which to `read` all that is in this log and all that comes."""
        self._cursors.append(cursor := EventLog())
        if self.closed:
            cursor.close()
        try:
            with self.forward(cursor.append):
                yield cursor
        finally:
            self._cursors.remove(cursor)

    async def read(self) -> list[Event]:
        """Wait for events, and take them all out of this cursor. Gives none once it is closed."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._entries and not self.closed:
            if self._news is None or self._news.is_set():
                self._news = trio.Event()
            await self._news.wait()
        events = self.events
        self._entries.clear()
        self._agents.clear()
        return events
