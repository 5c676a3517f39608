"""The result of a turn."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, Generic, _SpecialForm

from attrs import field, frozen
from typing_extensions import TypeVar

from bareloop.conversation.messages import Message, StopReason, ToolCall, ToolResult, Usage
from bareloop.conversation.waits import PendingCall
from bareloop.events import Event

T = TypeVar("T", default=Any)
T_co = TypeVar("T_co", covariant=True)

#: A class, any other type hint, or a JSON schema.
OutputType = type[T] | UnionType | _SpecialForm | Mapping[str, Any] | None


@frozen(kw_only=True)
class TurnOutput(Generic[T_co]):
    """Everything a turn produced, however it ended.

    `text` is that of the last reply, and `value` is set when an `output_type` was asked for and
    given. `usage` counts from the prompt, with all attempts, summaries and inner agents.
    `pending` holds the calls that wait, if the turn was suspended, and `metadata` is the turn's.

    `messages` and `events` cover this call of `turn` only. The first is what it added to the
    history, a prompt included. In the second, deltas are merged and discarded ones are dropped.
    """

    text: str
    stop_reason: StopReason
    usage: Usage
    value: T_co | None = None
    pending: tuple[PendingCall, ...] = field(default=(), repr=False)
    metadata: Mapping[str, Any] = field(factory=dict, repr=False, hash=False)
    reasoning: str = field(default="", repr=False)
    messages: tuple[Message, ...] = field(default=(), repr=False)
    events: tuple[Event, ...] = field(default=(), repr=False)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(call for message in self.messages for call in message.tool_calls)

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple(result for message in self.messages for result in message.tool_results)
