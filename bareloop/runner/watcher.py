"""One reader's events, spliced from as many sources as it takes.

A source is the live log of a job, or else the journal. Each tells a part of a turn from its start,
and a watcher changes source whenever the turn changes hands. Two rules keep the reader from missing
or repeating anything:

- A stored event has a position, so the new source is skipped up to the last position that was told.
- Deltas have none. A reply that was half told is taken back with `AttemptDiscarded`, and the new
  source tells it again.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import trio
from attrs import evolve

from bareloop.conversation.messages import StopReason
from bareloop.errors import LoopError
from bareloop.eventlog import AgentPath, EventLog, Streamed, unwrap
from bareloop.events import (
    AgentEvent,
    AttemptDiscarded,
    Event,
    MessageCompleted,
    TextDelta,
    ToolFinished,
    ToolProgress,
    TurnEnded,
    TurnStarted,
)
from bareloop.runner.engine import Engine, Tune
from bareloop.runner.requests import last_event
from bareloop.runner.stored import StoredTurn, find_stored, outlast_outage
from bareloop.support import require_trio


class Watcher:
    """A task runs `tell_part` or `tell_whole`, and the reader iterates over this."""

    def __init__(self, engine: Engine, session_id: str, turn_id: str, after: int | None) -> None:
        self._engine = engine
        self._session_id = session_id
        self._turn_id = turn_id
        self._unread = EventLog()
        self._taken = deque[Event]()
        self._error: LoopError | None = None
        #: The position of the last stored event that was told, and the part that it is from.
        self._position = -1 if after is None else after
        self._part_id = None if after is None else turn_id
        self._round = 0
        self._has_started = False
        self._ended: TurnEnded | None = None
        #: The agents whose reply is half told.
        self._drafts: set[AgentPath] = set()
        #: How far the source is to be skipped, and its deltas that may lie beyond that.
        self._skip_to = -1
        self._undecided: list[Event] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._taken:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            require_trio()
            self._taken += await self._unread.read()
        if not self._taken:
            raise self._error or StopAsyncIteration
        return self._taken.popleft()

    # Finding the sources

    async def tell_part(self, tune: Tune) -> None:
        await self._tell_until_end(lambda: self._follow_part(self._turn_id, tune))

    async def tell_whole(self, stored: StoredTurn, events: list[Event]) -> None:
        await self._tell_until_end(lambda: self._follow_whole(stored, events))

    async def _tell_until_end(self, follow: Callable[[], Awaitable[TurnEnded]]) -> None:
        try:
            ended = await follow()
            self._take(TurnStarted(turn_id=self._turn_id))
            self._unread.append(evolve(ended, round=max(ended.round, self._round)))
        except LoopError as error:
            self._error = error
        finally:
            self._unread.close()

    async def _follow_part(self, part_id: str, tune: Tune) -> TurnEnded:
        store, stored, self._ended = self._engine.store, None, None
        while True:
            if isinstance(found := await tune(), EventLog):
                stored = None
                self._change_source(has_told_some=self._part_id == part_id)
                with found.forward(self._take):
                    await found.wait_closed()
                if self._ended is not None:
                    return self._ended
                continue
            if stored is None:
                stored = await find_stored(self._engine, self._session_id, part_id)
                self._change_source(has_told_some=True)
            self._take_stored(await outlast_outage(store, stored.catch_up))
            if found is not None:
                return last_event(found, part_id)

    async def _follow_whole(self, stored: StoredTurn, events: list[Event]) -> TurnEnded:
        engine, session_id, store = self._engine, self._session_id, self._engine.store
        self._change_source(has_told_some=True)
        self._take_stored(events)
        with store.submissions.changes.listen(session_id) as changed:
            while True:
                # The line is read first, or a part that ends in between would be missed.
                line = await outlast_outage(store, lambda: engine.line(session_id))
                self._take_stored(await outlast_outage(store, stored.catch_up))
                if part_id := stored.next_part(line):
                    async with engine.listen(session_id, part_id) as tune:
                        ended = await self._follow_part(part_id, tune)
                    events = await outlast_outage(store, stored.catch_up)
                    is_last = ended.stop_reason is not StopReason.SUSPENDED
                    if not stored.began or (is_last and stored.part_id == part_id):
                        return ended
                    self._change_source(has_told_some=True)
                    self._take_stored(events)
                elif stored.ending or await stored.is_abandoned(engine):
                    return last_event(stored.as_ending(), stored.part_id or "")
                else:
                    with trio.move_on_after(1):  # A plain loop that dies changes nothing.
                        await changed()

    # Splicing them

    def _change_source(self, *, has_told_some: bool) -> None:
        for path in sorted(self._drafts):
            event: Event = AttemptDiscarded(None, turn_id=self._turn_id, round=self._round)
            for call_id in reversed(path):
                event = AgentEvent(call_id, event, turn_id=self._turn_id, round=self._round)
            self._unread.append(event)
        self._drafts.clear()
        self._skip_to = self._position
        self._undecided = [] if has_told_some and self._position >= 0 else None

    def _take_stored(self, events: list[Event]) -> None:
        for event in events:
            self._take(event)
        self._stop_skipping()

    def _take(self, event: Event) -> None:
        if type(event) is TextDelta and self._undecided is None:  # The common case, kept short.
            self._drafts.add(())
            self._unread.append(event)
        elif isinstance(event, TurnStarted):
            if not self._has_started:
                self._unread.append(event)
            self._has_started = True
        elif isinstance(event, TurnEnded):
            self._stop_skipping()
            self._ended = event
        elif event.position is not None:
            self._take_positioned(event, event.position)
        elif self._undecided is not None:
            self._undecided.append(event)
        else:
            self._tell(event)

    def _take_positioned(self, event: Event, position: int) -> None:
        self._part_id, self._round = event.turn_id, event.round
        if position <= self._skip_to and self._undecided:
            self._undecided = [each for each in self._undecided if not _outdates(event, each)]
        if position >= self._skip_to:
            self._stop_skipping()
        if position > self._skip_to:
            self._position = max(self._position, position)
            self._tell(event)

    def _stop_skipping(self) -> None:
        undecided, self._undecided = self._undecided, None
        for event in undecided or ():
            self._tell(event)

    def _tell(self, event: Event) -> None:
        path, inner = unwrap(event)
        if isinstance(inner, Streamed):
            self._drafts.add(path)
        elif isinstance(inner, MessageCompleted | AttemptDiscarded):
            self._drafts.discard(path)
        elif isinstance(inner, ToolFinished):
            under = (*path, inner.result.call_id)
            self._drafts = {each for each in self._drafts if each[: len(under)] != under}
        self._unread.append(event)


def _outdates(stored: Event, earlier: Event) -> bool:
    """Whether a reader who has a stored event has no more use for one that came before it."""
    (path, stored), (earlier_path, earlier) = unwrap(stored), unwrap(earlier)
    if isinstance(earlier, ToolProgress):
        earlier_path = (*earlier_path, earlier.call_id)
    if isinstance(stored, ToolFinished):
        under = (*path, stored.result.call_id)
        return earlier_path == path or earlier_path[: len(under)] == under
    return earlier_path == path
