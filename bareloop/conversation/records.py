"""The changes a history can undergo. A journal stores them, and `History.apply` replays them."""

from typing import Literal

from attrs import frozen

from bareloop.conversation.messages import Message, ToolResult


@frozen
class MessageAdded:
    """A user or assistant message. Tool messages follow from `CallFinished`."""

    message: Message


@frozen
class SteerQueued:
    """A steering message was accepted. It waits for its `MessageAdded`."""

    message: Message


@frozen
class CallStarted:
    call_id: str


@frozen
class CallFinished:
    result: ToolResult


@frozen
class Snapshot:
    """The whole live state. Nothing before it is needed to resume."""

    reason: Literal["seeded", "compacted", "rewound"]
    messages: tuple[Message, ...]
    queued: tuple[Message, ...] = ()


Record = MessageAdded | SteerQueued | CallStarted | CallFinished | Snapshot
