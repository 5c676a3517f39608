"""What the reader has seen of the coming reply, and what must be taken back."""

from typing import Literal

from attrs import evolve

from bareloop.conversation.messages import Message, Reasoning, Text, ToolCall
from bareloop.errors import ApiError
from bareloop.events import (
    AttemptDiscarded,
    Cited,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)
from bareloop.protocols import Reply, TurnLink
from bareloop.streaming.attempt import Attempt, FreshId


class Draft:
    def __init__(self, turn: TurnLink, fresh_id: FreshId) -> None:
        self.fresh_id = fresh_id
        #: A handler is at work on it. Whatever else is asked meanwhile is not shown.
        self.taken = False
        #: The attempt whose deltas the reader has, and the model that it asked.
        self.attempt: Attempt | None = None
        self.model: str | None = None
        self._turn = turn

    @property
    def live(self) -> bool:
        """Whether the deltas last shown belong to an attempt that has not failed."""
        return self.attempt is not None and not isinstance(self.attempt.outcome, ApiError)

    def discard(self, next: Literal["retry", "fallback"], delay: float) -> None:
        if self.attempt is not None:
            outcome, self.attempt = self.attempt.outcome, None
            error = outcome if isinstance(outcome, ApiError) else None
            self._turn.publish(AttemptDiscarded(error, next, delay))

    def accept(self, reply: Reply, message: Message) -> None:
        """See to it that the reader has the deltas of the chosen reply, and no others."""
        if self.attempt is not None and self.attempt.shown:
            shown = self.attempt.outcome
            if isinstance(shown, Reply) and shown.message.parts == reply.message.parts:
                self.attempt = None
                return
            self.discard("fallback", 0)
        self.attempt, offset = None, 0
        for part in message.parts:
            match part:
                case Text(text) if text:
                    self._turn.publish(TextDelta(text))
                    for each in part.citations:
                        moved = evolve(each, start=offset + each.start, end=offset + each.end)
                        self._turn.publish(Cited(moved))
                    offset += len(text)
                case Reasoning(text) if text:
                    self._turn.publish(ReasoningDelta(text))
                case ToolCall(call_id, name, arguments):
                    self._turn.publish(ToolCallStarted(call_id, name))
                    if arguments:
                        self._turn.publish(ToolCallDelta(call_id, arguments))
