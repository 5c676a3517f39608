"""A history is a fold over records."""

from collections.abc import Container, Iterable, Sequence

from attrs import evolve

from bareloop.conversation.messages import (
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from bareloop.conversation.records import (
    CallFinished,
    CallStarted,
    MessageAdded,
    Record,
    Snapshot,
    SteerQueued,
)
from bareloop.conversation.rules import as_reply, unfinished
from bareloop.conversation.text import valid_unicode


class History:
    """The state that a sequence of records leads to."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._reset((), ())
        for record in records:
            self.apply(record)

    def _reset(self, messages: Sequence[Message], queued: Sequence[Message]) -> None:
        self.messages = list(messages)
        self.queued = list(queued)
        self._ids = {call.id for message in messages for call in message.tool_calls}
        self._open: dict[str, ToolResult | None] = {}
        self._started: set[str] = set()

    def apply(self, record: Record) -> None:
        """Make one change. A record that does not fit is a `ValueError`."""
        match record:
            case Snapshot(_, messages, queued):
                self._reset(messages, queued)
            case SteerQueued(message):
                self.queued.append(message)
            case MessageAdded(message) if not self._open:
                if self.queued and message == self.queued[0]:
                    del self.queued[0]
                self.messages.append(message)
                self._open = {call.id: None for call in message.tool_calls}
                self._ids.update(self._open)
            case CallStarted(call_id) if self._awaits(call_id):
                self._started.add(call_id)
            case CallFinished(result) if self._awaits(result.call_id):
                self._open[result.call_id] = result
                if all(self._open.values()):
                    results = filter(None, self._open.values())
                    turn_id = self.messages[-1].turn_id
                    self.messages.append(Message(Role.TOOL, results, turn_id=turn_id))
                    self._open, self._started = {}, set()
            case _:
                raise ValueError(f"a {type(record).__name__} record is out of place")

    def _awaits(self, call_id: str) -> bool:
        return call_id in self._open and self._open[call_id] is None

    def closing(self) -> list[Record]:
        """The records that answer every open call and then let queued steering in."""
        answers = [
            CallFinished(unfinished(call_id, began=call_id in self._started))
            for call_id, result in self._open.items()
            if result is None
        ]
        return [*answers, *map(MessageAdded, self.queued)]

    def without_last_turn(self) -> tuple[Message, ...]:
        return tuple(self.messages[: last_prompt(self.messages)])

    def fresh_id(self, call_id: str, taken: Container[str]) -> str:
        """`call_id`, or a variant if it is blank or in use: some servers count from 0 each time."""
        stem = fresh = valid_unicode(call_id).strip()
        n = len(self._ids)
        while not fresh or fresh in self._ids or fresh in taken:
            fresh, n = f"{stem or 'call'}_{n}", n + 1
        return fresh

    def identify(self, reply: Message) -> Message:
        """The reply as the reader gets it: with valid text and usable call ids."""
        parts: list[Part] = []
        taken: set[str] = set()
        for part in reply.parts:
            if isinstance(part, ToolCall):
                if (fresh := self.fresh_id(part.id, taken)) != part.id:
                    part = evolve(part, id=fresh)
                taken.add(part.id)
            elif isinstance(part, Text | Reasoning) and not part.text.isascii():
                part = evolve(part, text=valid_unicode(part.text))
            parts.append(part)
        return as_reply(reply, parts)


def last_prompt(messages: Sequence[Message]) -> int | None:
    """Where the last turn starts."""
    for index in reversed(range(len(messages))):
        if messages[index].role is Role.USER and messages[index].source is None:
            return index
    return None
