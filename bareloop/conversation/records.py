"""The changes that a conversation can undergo. A journal stores them, and `History` folds them."""

from datetime import datetime
from typing import Any, Literal, NewType

from attrs import Factory, define, field, frozen

from bareloop.conversation.messages import Message, StopReason, ToolCall, ToolResult, Usage

NO_USAGE = Usage()

#: What `resolve` gave a waiting tool: JSON data, a `Deny`, a `ToolCall` or a `ToolResult`.
Answer = NewType("Answer", object)


@frozen
class _Timed:
    #: When it was written. Records from before journal format 3 have None.
    at: datetime | None = field(default=None, kw_only=True, eq=False, repr=False)


# Messages


@frozen
class MessageAdded(_Timed):
    """A user or assistant message. Tool messages follow from `CallFinished`."""

    message: Message


@frozen
class SteerQueued(_Timed):
    """A steering message was accepted. It waits for its `MessageAdded`."""

    message: Message


@frozen
class AnswerRefused(_Timed):
    """A review sent an answer back with a `correction`. `message` is None if it was blank.

    Neither enters the history. The model sees both until it gives an answer that is accepted.
    """

    message: Message | None
    correction: Message


# Calls


@frozen
class CallSuspended(_Timed):
    """A call waits: for approval if it has not started, and otherwise because its tool asked to.

    An `external` call is to a tool that someone else runs. `wait_id` is what `resolve` takes; None
    stands for the call's own id.
    """

    call: ToolCall
    external: bool = field(default=False, kw_only=True)
    wait_id: str | None = field(default=None, kw_only=True)
    question: str | None = field(default=None, kw_only=True)
    note: Any = field(default=None, kw_only=True, hash=False, repr=False)
    until: datetime | None = field(default=None, kw_only=True)


@frozen
class CallResolved(_Timed):
    """A call is to run with exactly these arguments, or else to get `result` without running.

    `by` says who decided. Until the result is `screened`, the `call` hooks have yet to see it.
    """

    call: ToolCall
    result: ToolResult | None = None
    by: str | None = field(default=None, kw_only=True)
    screened: bool = field(default=True, kw_only=True, repr=False)


@frozen
class CallStarted(_Timed):
    """A tool is about to be entered. After a crash it is entered again only if `retry` is set."""

    call_id: str
    key: str | None = field(default=None, kw_only=True, eq=False)
    retry: bool = field(default=False, kw_only=True)


@frozen
class WaitEnded(_Timed):
    """The answer for a tool that waits, or None at its deadline. It may precede the wait."""

    call_id: str
    wait_id: str
    answer: Answer | None = field(default=None, hash=False)
    by: str | None = field(default=None, kw_only=True)


@frozen
class CallFinished(_Timed):
    """A call has its result. With `Recall`, `whole` is the text of one that was over its cap."""

    result: ToolResult
    whole: str | None = field(default=None, kw_only=True, repr=False)


@frozen
class StateChanged(_Timed):
    """The new value of a `State`, as JSON data, under the name of its class."""

    name: str
    value: Any = field(hash=False)


@frozen
class AgentRecord(_Timed):
    """A record of the inner agent that works for the call `call_id`."""

    call_id: str
    record: "Record"


@frozen
class Forked(_Timed):
    """A copy of the conversation begins here, and must not repeat what its source may do."""


# Turns


@frozen(kw_only=True)
class TurnConfigured(_Timed):
    """The options of a turn, which hold across its waits and restarts. Defaults are not stored.

    `tool_choice` is "auto", "none", "required" or "tool:" and a name. The last two hold in the
    round `choice_round` only. `guards` names the classes of the plugins that were given for this
    turn alone, without which it may not go on. `tools` are this turn's own `ToolSpec`s, as JSON.
    `scheduled` is the `at` that a runner was given.
    """

    timeout: float | None = None
    tool_choice: str = "auto"
    choice_round: int = 1
    output_schema: dict[str, Any] | None = field(default=None, hash=False)
    metadata: dict[str, Any] = field(factory=dict, hash=False)
    guards: tuple[str, ...] = ()
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    scheduled: datetime | None = None


@frozen
class TurnResumed(_Timed):
    """The last turn goes on, without a new prompt."""

    turn_id: str


@frozen
class TurnClosed(_Timed):
    """How a turn ended. It is left out where the turn's stored answer already says all of this.

    `extra_usage` is what the turn spent beyond what its other records show.
    """

    turn_id: str | None
    stop_reason: StopReason = field(converter=StopReason)
    error: BaseException | None = field(default=None, eq=str)
    extra_usage: Usage = field(default=NO_USAGE)


@frozen
class SetupChanged(_Timed):
    """Those of a request's "model", "system" and "tools" that differ from the last one's."""

    changes: dict[str, Any] = field(hash=False)


@frozen
class AttemptFailed(_Timed):
    """A request gave no usable reply."""

    error: BaseException = field(eq=str)
    usage: Usage = NO_USAGE


@frozen
class UsageSpent(_Timed):
    """Tokens that no stored reply accounts for, such as those of a summary or of a tool."""

    usage: Usage


# The live state, as a snapshot holds it

CallRecord = CallSuspended | CallResolved | CallStarted | WaitEnded | CallFinished


@frozen
class OpenCall:
    """A call of the open round: as the model made it, as it is to run, and its latest record."""

    asked: ToolCall
    call: ToolCall
    last: CallRecord | None = None
    #: Its latest start, and its latest wait.
    start: CallStarted | None = None
    wait: CallSuspended | None = None
    #: How often its tool has waited, and the answer to the last of those waits.
    sleeps: int = 0
    answer: WaitEnded | None = None
    #: An answer that came before the wait that it is for.
    early: WaitEnded | None = None
    #: The wait for approval that an external call had before the one for its result.
    approval: CallSuspended | None = None


@frozen
class Refusal:
    """An `AnswerRefused`, and how many messages the history had at the time."""

    index: int
    record: AnswerRefused


@define
class TurnAccount:
    """What a turn was asked to do, and what it has used, from its prompt on."""

    turn_id: str | None = None
    options: TurnConfigured = field(default=TurnConfigured())
    rounds: int = 0
    corrections: int = 0
    usage: Usage = NO_USAGE
    #: The seconds that it has run, up to `counted_to`, which is None while it is not running.
    elapsed: float = 0
    counted_to: datetime | None = None
    #: How often each call had the same result, in the messages before the index `repeats_to`.
    repeats: dict[str, int] = Factory(dict)
    repeats_to: int = 0
    refusals: tuple[Refusal, ...] = ()
    #: It has had a round, and the model is not in the middle of a paused reply.
    between_rounds: bool = False
    #: A wait in it, at any depth, was answered since it last began to run.
    has_news: bool = False


@frozen
class EarlierState:
    """The value that a state had before the message at `index`. None means that it had none."""

    index: int
    name: str
    value: Any = field(hash=False)


@frozen
class Snapshot(_Timed):
    """The whole live state. Nothing before it is needed to resume.

    A "checkpoint" changes nothing, and only keeps a resume short. `before` is the id of the first
    turn that a rewind dropped, and `sizes` are the four numbers of a `Compacted` event.
    """

    reason: Literal["seeded", "compacted", "rewound", "checkpoint"]
    messages: tuple[Message, ...]
    queued: tuple[Message, ...] = ()
    before: str | None = field(default=None, kw_only=True, eq=False)
    sizes: tuple[int, ...] | None = field(default=None, kw_only=True, eq=False, repr=False)
    #: The ids of the latest waits, and whether each was answered. None is given out again, so
    #: that a late answer cannot reach another call.
    waited: dict[str, bool] = field(factory=dict, kw_only=True, eq=False, repr=False)
    states: dict[str, Any] = field(factory=dict, kw_only=True, hash=False, repr=False)
    earlier_states: tuple[EarlierState, ...] = field(default=(), kw_only=True, eq=False, repr=False)
    #: The options of turns that were cut short, by id. A rewind can make one the latest again.
    earlier_options: dict[str, TurnConfigured] = field(
        factory=dict, kw_only=True, eq=False, repr=False
    )
    #: The fingerprint and the length of each entry of `SetupChanged`.
    setup: dict[str, tuple[str, int]] = field(factory=dict, kw_only=True, eq=False, repr=False)
    turn: TurnAccount | None = field(default=None, kw_only=True, eq=False, repr=False)
    ending: TurnClosed | None = field(default=None, kw_only=True, eq=False, repr=False)
    calls: tuple[OpenCall, ...] = field(default=(), kw_only=True, eq=False, repr=False)
    agents: "dict[str, Snapshot]" = field(factory=dict, kw_only=True, eq=False, repr=False)


#: One change to a conversation, as a `Journal` stores it. Each has `at`, the time of writing.
Record = (
    MessageAdded
    | SteerQueued
    | AnswerRefused
    | CallSuspended
    | CallResolved
    | CallStarted
    | WaitEnded
    | CallFinished
    | StateChanged
    | AgentRecord
    | Forked
    | TurnConfigured
    | TurnResumed
    | TurnClosed
    | SetupChanged
    | AttemptFailed
    | UsageSpent
    | Snapshot
)


def innermost(record: Record) -> Record:
    """The record itself, or that of the inner agent which it wraps."""
    while isinstance(record, AgentRecord):
        record = record.record
    return record


def usage_of(record: Record) -> Usage:
    """What a record adds to all that was spent."""
    match innermost(record):
        case MessageAdded(Message(usage=Usage() as usage)):
            return usage
        case AnswerRefused(Message(usage=Usage() as usage)):
            return usage
        case UsageSpent(usage) | AttemptFailed(usage=usage) | TurnClosed(extra_usage=usage):
            return usage
    return NO_USAGE
