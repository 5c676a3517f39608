"""The events that a record stands for. Live turns use this too, so a replay looks like one."""

from collections.abc import Iterator

from attrs import evolve

from bareloop.conversation.history import History, Located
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
    AgentRecord,
    AnswerRefused,
    CallFinished,
    CallStarted,
    CallSuspended,
    MessageAdded,
    Record,
    Snapshot,
)
from bareloop.events import (
    AgentEvent,
    AttemptDiscarded,
    Cited,
    Compacted,
    Event,
    MessageCompleted,
    ReasoningDelta,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolStarted,
    ToolSuspended,
)


def events_of(record: Record, history: History, *, deltas: bool = False) -> list[Event]:
    """The events of a record that is about to be applied to `history`, not yet stamped.

    With `deltas`, a reply's own come first, for a reader that did not see it stream.
    """
    match record:
        case MessageAdded(Message(Role.ASSISTANT) as reply):
            events = list(deltas_of(reply)) if deltas else []
            if not reply.partial:
                usage = reply.usage or Usage(complete=False)
                events += [MessageCompleted(reply, usage, reply.stop_reason or StopReason.END_TURN)]
            return events
        case MessageAdded(Message(source=Source.STEER) as said):
            return [Steered(said.text)]
        case AnswerRefused():
            return [AttemptDiscarded(None)]
        case CallStarted(call_id) if call_id in history.calls:
            return [ToolStarted(history.calls[call_id].call)]
        case CallSuspended(call) if call.id in history.calls:
            waiting = evolve(history.calls[call.id], call=call, wait=record)
            return [ToolSuspended(Located((), waiting).as_pending())]
        case CallFinished(result):
            return [ToolFinished(result)]
        case Snapshot("compacted", messages):
            return [Compacted(*record.sizes or (len(history.messages), len(messages), 0, 0))]
        case AgentRecord(call_id, inner):
            told = events_of(inner, history.agents.get(call_id) or History(), deltas=deltas)
            return [AgentEvent(call_id, each) for each in told]
    return []


def deltas_of(reply: Message) -> Iterator[Event]:
    """A whole reply as if it had streamed, with one delta for each part."""
    offset = 0
    for part in reply.parts:
        match part:
            case Text(text) if text:
                yield TextDelta(text)
                for each in part.citations:
                    yield Cited(evolve(each, start=offset + each.start, end=offset + each.end))
                offset += len(text)
            case Reasoning(text) if text:
                yield ReasoningDelta(text)
            case ToolCall(call_id, name, arguments):
                yield ToolCallStarted(call_id, name)
                if arguments:
                    yield ToolCallDelta(call_id, arguments)
