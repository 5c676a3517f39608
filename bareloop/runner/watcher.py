"""One reader's events, spliced from as many broadcasts as it takes.

When a turn moves to another process, or can only be read from its journal, a new broadcast tells
it again from its start. What the reader already has is then left out.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Self

import trio
from attrs import evolve

from bareloop.events import (
    AttemptDiscarded,
    Cited,
    Event,
    MessageCompleted,
    ServerToolFinished,
    ServerToolStarted,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolStarted,
    ToolSuspended,
    TurnEnded,
)
from bareloop.runner.broadcast import Broadcast, Piece
from bareloop.runner.engine import Tune
from bareloop.support import require_trio

_OfReply = Piece | ToolCallStarted | Cited | ServerToolStarted | ServerToolFinished


class Watcher:
    def __init__(self, tune: Tune) -> None:
        self._tune = tune
        self._broadcast: Broadcast | None = None
        self._place = [0, 0]
        #: The start of the broadcast, until it has caught up with what the journal has told.
        self._retold: list[Event] | None = None
        self._stored = Counter[object]()
        self._ready = deque[Event]()
        self._ended = False
        self._shown = Counter[object]()
        #: What was shown of the reply that is not complete yet.
        self._open = defaultdict[object, list[str]](list)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._ready or self._ended:
            await trio.lowlevel.checkpoint_if_cancelled()
        while not self._ready:
            if self._ended:
                raise StopAsyncIteration
            await self._read()
        self._note(event := self._ready.popleft())
        return event

    async def _read(self) -> None:
        if self._broadcast is None:
            require_trio()
            self._broadcast, self._place, self._retold = await self._tune(), [0, 0], []
        if not (events := await self._broadcast.read(self._place)):
            self._broadcast = None
        elif self._retold is None:
            self._ready += events
        else:
            self._retold += events
            told = Counter(_identity(e) for e in self._retold if not isinstance(e, _OfReply))
            if self._broadcast.stored:
                self._stored = told
            # What happens is stored first, so the journal may be a moment ahead of a live turn.
            if told >= self._stored or told[TurnEnded]:
                self._ready += self._unseen(self._retold)
                self._retold = None

    def _note(self, event: Event) -> None:
        if type(event) is TextDelta:  # The hot path.
            self._open[TextDelta].append(event.text)
            return
        if isinstance(event, _OfReply):
            self._open[_strand(event)].append(_text(event))
            return
        if isinstance(event, AttemptDiscarded | MessageCompleted):
            self._open.clear()
        self._shown[_identity(event)] += 1
        self._ended = isinstance(event, TurnEnded)

    def _unseen(self, events: list[Event]) -> Iterator[Event]:
        if not self._shown:
            yield from events
            return
        shown, is_open = self._shown.copy(), bool(self._open)
        reply: list[Event] = []
        for event in [*events, None]:
            if isinstance(event, _OfReply):
                reply.append(event)
            elif event is not None and _is_repeat(event, shown):
                reply.clear()
            else:
                yield from self._rest_of(reply, events[0].turn_id) if is_open else reply
                yield from filter(None, [event])
                reply, is_open = [], False

    def _rest_of(self, reply: list[Event], turn_id: str) -> list[Event]:
        """What is missing of the open reply, or else a fresh start if this is another one."""
        due = {strand: "".join(texts) for strand, texts in self._open.items()}
        rest = []
        for event in reply:
            text, known = _text(event), due.get(strand := _strand(event), "")
            if text.startswith(known):
                due.pop(strand, None)
                if text != known:
                    rest.append(evolve(event, text=text[len(known) :]) if known else event)  # type: ignore[call-arg]
            elif known.startswith(text):
                due[strand] = known[len(text) :]
            else:
                break
        return [AttemptDiscarded(None, turn_id=turn_id), *reply] if any(due.values()) else rest


def _is_repeat(event: Event, shown: Counter[object]) -> bool:
    shown[key := _identity(event)] -= 1
    return shown[key] >= 0 or isinstance(event, AttemptDiscarded)


def _strand(event: Event) -> object:
    if isinstance(event, ToolCallDelta | ToolCallStarted | ServerToolStarted | ServerToolFinished):
        return type(event), event.call_id
    return event.citation if isinstance(event, Cited) else type(event)


def _text(event: Event) -> str:
    return event.text if isinstance(event, Piece) else "."


def _identity(event: Event) -> object:
    """The same for an event as it happened and as the journal tells it."""
    match event:
        case MessageCompleted(message):  # The journal drops blank parts.
            return hash("".join(message.text.split())), *(call.id for call in message.tool_calls)
        case ToolStarted(call) | ToolSuspended(call):
            return type(event), call.id
        case ToolFinished(result):
            return type(event), result.call_id
    return type(event)
