"""What a turn reports as it runs."""

from typing import Any, Literal, TypeVar

from attrs import evolve, field, fields, frozen

from bareloop.conversation.messages import (
    Citation,
    Message,
    StopReason,
    ToolCall,
    ToolResult,
    Usage,
)
from bareloop.conversation.waits import PendingCall

E = TypeVar("E", bound="Event")


def _comparable(error: BaseException | None) -> str | None:
    # Exceptions compare by identity, which would not survive `to_dict` and `from_dict`.
    return None if error is None else str(error)


@frozen
class Event:
    """The base of all events. The turn fills in `turn_id` and `round`; rounds count from 1.

    Ignore those that you don't know, since more may be added. A reply that is not streamed gives
    the same events, with each delta whole. An event that tells of a record in a journal comes once
    that is durable, and has the record's `position`.
    """

    turn_id: str = field(default="", kw_only=True, repr=False)
    round: int = field(default=0, kw_only=True, repr=False)
    position: int | None = field(default=None, kw_only=True, repr=False, eq=False)


_new = object.__new__
_set_turn_id, _set_round, _set_position = (
    vars(Event)[name].__set__ for name in ("turn_id", "round", "position")
)
_slots: dict[type, list[Any]] = {}


def stamped(event: E, turn_id: str, round: int, position: int | None = None) -> E:
    """A copy with these three fields set. It avoids `evolve`, whose cost every delta would pay."""
    cls = type(event)
    if (slots := _slots.get(cls)) is None:
        if cls.__module__ != __name__:
            return evolve(event, turn_id=turn_id, round=round, position=position)
        names = [each.name for each in fields(cls) if not each.inherited]
        slots = _slots[cls] = [(name, vars(cls)[name].__set__) for name in names]
    copy = _new(cls)
    for name, put in slots:
        put(copy, getattr(event, name))
    _set_turn_id(copy, turn_id)
    _set_round(copy, round)
    _set_position(copy, position)
    return copy


@frozen
class TurnStarted(Event):
    """The first event of every turn. If it goes on after a wait, `usage` is what it had spent."""

    usage: Usage = field(default=Usage(), kw_only=True, repr=False, eq=False)


@frozen
class TextDelta(Event):
    """A piece of the reply's text."""

    text: str


@frozen
class ReasoningDelta(Event):
    """A piece of the model's reasoning."""

    text: str


@frozen
class ToolCallStarted(Event):
    """The model has begun to write a call."""

    call_id: str
    name: str


@frozen
class ToolCallDelta(Event):
    """A piece of a call's JSON arguments."""

    call_id: str
    text: str


@frozen
class Cited(Event):
    """A source for text that has streamed. Its offsets count from the start of the reply's text."""

    citation: Citation


@frozen
class ServerToolStarted(Event):
    """The provider has begun to run a tool of its own, such as a web search."""

    call_id: str
    name: str


@frozen
class ServerToolFinished(Event):
    """The provider's own tool is done."""

    call_id: str
    name: str


@frozen
class AttemptDiscarded(Event):
    """Forget the deltas since the last completed message: `next` comes after `delay` seconds.

    `error` is None if the reply had not failed, but a handler, a hook or a review set it aside.
    """

    error: BaseException | None = field(eq=_comparable)
    next: Literal["retry", "fallback"] = "retry"
    delay: float = 0.0


@frozen
class MessageCompleted(Event):
    """A whole reply, as the model gave it, with the usage of the attempt that produced it."""

    message: Message
    usage: Usage
    stop_reason: StopReason


@frozen
class ToolStarted(Event):
    """A tool is entered, with the arguments that it really gets: again after a wait or a crash."""

    call: ToolCall


@frozen
class ToolProgress(Event):
    """What a running tool gave to `context.report`. It is not stored."""

    call_id: str
    text: str


@frozen
class ToolSuspended(Event):
    """A call waits for `resolve`. `call.id` is the id of the wait."""

    call: PendingCall


@frozen
class ToolFinished(Event):
    """A call has its result, even one that never started.

    A call that a new prompt withdraws gets no event.
    """

    result: ToolResult


@frozen
class AgentEvent(Event):
    """An event of the inner agent that works for the call `call_id`. The output does not keep it.

    For an agent inside that one, `event` is an `AgentEvent` again.
    """

    call_id: str
    event: Event


@frozen
class Steered(Event):
    """The text given to `steer()` has entered the history."""

    text: str


@frozen
class Compacted(Event):
    """The history was shortened. The token counts are estimates."""

    messages_before: int
    messages_after: int
    tokens_before: int
    tokens_after: int


@frozen
class TurnEnded(Event):
    """The last event, once the history is settled. `on_event` gets it however the turn ends."""

    stop_reason: StopReason
    usage: Usage
    error: BaseException | None = field(default=None, eq=_comparable)
