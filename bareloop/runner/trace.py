"""What the journal says about one turn."""

from collections.abc import Iterator, Sequence

from attrs import evolve

from bareloop.conversation.history import History
from bareloop.conversation.messages import (
    Message,
    Reasoning,
    Role,
    Source,
    StopReason,
    Text,
    ToolCall,
    Usage,
)
from bareloop.conversation.records import (
    CallFinished,
    CallStarted,
    CallSuspended,
    MessageAdded,
    Record,
    Snapshot,
    TurnClosed,
    TurnResumed,
)
from bareloop.conversation.waits import PendingCall
from bareloop.errors import ConfigError
from bareloop.events import (
    Cited,
    Event,
    MessageCompleted,
    ReasoningDelta,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolStarted,
    TurnStarted,
)
from bareloop.replay import events_of
from bareloop.runner.broadcast import Broadcast
from bareloop.runner.orders import Ending, last_event
from bareloop.stores.store import Store


class Trace:
    """The stored part of a turn, which is empty if it has not begun."""

    def __init__(self, records: Sequence[Record], turn_id: str) -> None:
        self.turn_id = turn_id
        self.messages: list[Message] = []
        self.events: list[Event] = []
        self.rounds = 0
        #: How often it has ended in an error, after which an engine may try it again.
        self.failures = 0
        #: What it has spent since it was last tried again.
        self.usage = Usage()
        start, end = _span(records, turn_id)
        self.began = start < end
        #: The conversation has gone on to something else.
        self.left_behind = end < len(records)
        cuts = (at for at in reversed(range(start)) if isinstance(records[at], Snapshot))
        self._history = History(records[next(cuts, 0) : start] if self.began else ())
        for record in records[start:end]:
            self._apply(record)
            if isinstance(record, TurnClosed) and record.stop_reason is StopReason.SUSPENDED:
                break  # Its calls are answered by a later turn.

    @property
    def ending(self) -> TurnClosed | None:
        history = self._history
        is_over = self.began and (history.pending or not history.queued)
        return history.ending if is_over else None

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        return self._history.pending

    @property
    def text(self) -> str:
        replies = (each for each in reversed(self.messages) if each.role is Role.ASSISTANT)
        return next((each.text for each in replies), "")

    def _apply(self, record: Record) -> None:
        history, events = self._history, list[Event]()
        match record:
            case MessageAdded(Message(Role.ASSISTANT) as reply):
                self.rounds += 1
                self.usage += reply.usage or Usage()
                events += _as_streamed(reply)
            case MessageAdded(Message(source=Source.STEER) as said):
                events.append(Steered(said.text))
            case CallStarted(call_id):
                events.append(ToolStarted(history.calls[call_id].call))
            case CallSuspended():
                events += events_of(record, history)
            case CallFinished(result):
                events.append(ToolFinished(result))
            case TurnClosed(error=error, extra_usage=extra):
                self.failures += error is not None
                self.usage += extra
            case TurnResumed() if history.ending is not None:
                self.usage = Usage()
        if not self.events:
            events.insert(0, TurnStarted())
        self.events += (evolve(each, turn_id=self.turn_id, round=self.rounds) for each in events)
        known = len(history.messages)
        history.apply(record)
        if not isinstance(record, Snapshot):
            self.messages += history.messages[known:]


async def read_trace(store: Store, session_id: str, turn_id: str) -> Trace:
    """It reads the whole conversation."""
    try:
        records = await store.export(session_id)
    except ConfigError:  # Nothing has been stored yet.
        records = []
    return Trace(records, turn_id)


async def replay(store: Store, session_id: str, turn_id: str, ending: Ending | None) -> Broadcast:
    """A closed `Broadcast` of what is stored of a turn, and of its ending if it has one."""
    trace = await read_trace(store, session_id, turn_id)
    events = trace.events
    if ending is not None:
        last = evolve(last_event(ending, turn_id), round=trace.rounds)
        events = [*(events or [TurnStarted(turn_id=turn_id)]), last]
    return Broadcast(events, stored=True)


def begins(record: Record) -> str | None:
    """The id of the turn that this record begins or resumes, if it does."""
    match record:
        case MessageAdded(Message(Role.USER, source=None) as prompt):
            return prompt.turn_id or ""
        case TurnResumed(turn_id):
            return turn_id
    return None


def _span(records: Sequence[Record], turn_id: str) -> tuple[int, int]:
    """Where the latest turn with this id begins and ends."""
    start = end = len(records)
    for at in reversed(range(len(records))):
        record = records[at]
        if (whose := begins(record)) == turn_id:
            start = at
            if isinstance(record, MessageAdded):
                break
        elif whose is not None or (isinstance(record, Snapshot) and record.reason != "compacted"):
            if start < end:
                break
            start = end = at
    return (start, end) if start < end else (len(records), len(records))


def _as_streamed(reply: Message) -> Iterator[Event]:
    offset = 0
    for part in reply.parts:
        if isinstance(part, Text):
            yield TextDelta(part.text)
            for each in part.citations:
                yield Cited(evolve(each, start=each.start + offset, end=each.end + offset))
            offset += len(part.text)
        elif isinstance(part, Reasoning) and part.text:
            yield ReasoningDelta(part.text)
        elif isinstance(part, ToolCall):
            yield ToolCallStarted(part.id, part.name)
            yield ToolCallDelta(part.id, part.arguments)
    if not reply.partial:
        reason = reply.stop_reason or StopReason.END_TURN
        yield MessageCompleted(reply, reply.usage or Usage(complete=False), reason)
