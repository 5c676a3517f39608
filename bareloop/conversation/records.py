"""The changes a history can undergo. A journal stores them, and `History.apply` replays them."""

from typing import Literal

from attrs import field, frozen

from bareloop.conversation.messages import Message, StopReason, ToolCall, ToolResult, Usage


@frozen
class MessageAdded:
    """A user or assistant message. Tool messages follow from `CallFinished`."""

    message: Message


@frozen
class SteerQueued:
    """A steering message was accepted. It waits for its `MessageAdded`."""

    message: Message


@frozen
class CallSuspended:
    """A call waits for an answer. So do the round's calls from the id `holds` on, if any.

    An `external` call is to a tool that someone else runs.
    """

    call: ToolCall
    holds: str | None = None
    external: bool = field(default=False, kw_only=True)


@frozen
class CallResolved:
    """A call is to run with exactly these arguments, or else to get `result` without running."""

    call: ToolCall
    result: ToolResult | None = None


@frozen
class CallStarted:
    """A tool is about to run. Whatever happens next, this call never runs again."""

    call_id: str


@frozen
class CallFinished:
    """A call has its result."""

    result: ToolResult


@frozen
class TurnResumed:
    """A turn began without a prompt, to go on where the last one stopped."""

    turn_id: str


@frozen
class TurnClosed:
    """How a turn ended. It is left out where the turn's stored answer already says all of this.

    `extra_usage` is what the turn spent beyond its stored replies, as on retries and summaries.
    """

    turn_id: str | None
    stop_reason: StopReason = field(converter=StopReason)
    error: BaseException | None = field(default=None, eq=str)
    extra_usage: Usage = field(default=Usage())


@frozen
class Snapshot:
    """The whole live state. Nothing before it is needed to resume.

    `before` is the id of the first turn that a rewind dropped.
    """

    reason: Literal["seeded", "compacted", "rewound"]
    messages: tuple[Message, ...]
    queued: tuple[Message, ...] = ()
    before: str | None = field(default=None, kw_only=True, eq=False)
    #: The ids of the latest calls that have waited, and whether each was answered. None is given
    #: out again, so that a late answer cannot reach another call.
    waited: dict[str, bool] = field(factory=dict, kw_only=True, eq=False, repr=False)


#: One change to a conversation, as a `Journal` stores it.
Record = (
    MessageAdded
    | SteerQueued
    | CallSuspended
    | CallResolved
    | CallStarted
    | CallFinished
    | TurnResumed
    | TurnClosed
    | Snapshot
)
