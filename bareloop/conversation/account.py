"""How records add up to a `TurnAccount`, which is what `Limits` and a timeout are held against."""

import hashlib
import json
from collections.abc import Sequence

from attrs import evolve

from bareloop.conversation.messages import Message, Outcome, Role, StopReason, Text, ToolResult
from bareloop.conversation.records import (
    NO_USAGE,
    AnswerRefused,
    CallFinished,
    CallResolved,
    Forked,
    MessageAdded,
    Record,
    Refusal,
    TurnAccount,
    TurnClosed,
    TurnConfigured,
    TurnResumed,
    WaitEnded,
    innermost,
    usage_of,
)
from bareloop.conversation.rules import is_prompt

_COUNTED_CALLS = 10_000  # Different ones, so that an endless turn stays within bounds.


def count(turn: TurnAccount, record: Record, length: int) -> None:
    """Add a record, after which the history has `length` messages."""
    if (usage := usage_of(record)) is not NO_USAGE:
        turn.usage += usage
    if turn.counted_to and record.at and _is_work(record):
        turn.elapsed += max((record.at - turn.counted_to).total_seconds(), 0)
        turn.counted_to = record.at
    match record:
        case MessageAdded(Message(Role.ASSISTANT) as reply):
            turn.rounds += 1
            turn.between_rounds = reply.stop_reason is not StopReason.PAUSE
            if turn.between_rounds and not reply.tool_calls and not reply.partial:
                turn.refusals = ()
        case MessageAdded(message) if is_prompt(message):
            turn.counted_to = record.at
        case AnswerRefused():
            turn.rounds += 1
            turn.corrections += 1
            turn.between_rounds = True
            turn.refusals += (Refusal(length, record),)
        case CallFinished():
            turn.between_rounds = True
        case TurnConfigured():
            turn.options = record
        case TurnResumed():
            turn.counted_to, turn.between_rounds, turn.has_news = record.at, False, False
        case TurnClosed():
            turn.counted_to, turn.between_rounds = None, True
        case _ if isinstance(innermost(record), CallResolved | WaitEnded):
            turn.has_news = True


def _is_work(record: Record) -> bool:
    """Whether the turn was running at this record's time. Others may come long after a crash."""
    match innermost(record):
        case CallResolved() | WaitEnded() | Forked() | TurnResumed():
            return False
        case CallFinished(ToolResult(outcome=Outcome.INTERRUPTED)):
            return False
        case MessageAdded(Message(Role.USER)):
            return False
    return True


def count_repeats(turn: TurnAccount, messages: Sequence[Message]) -> int:
    """How often the most frequent call has had the same result.

    It hashes every result, so it is brought up to date only when a limit or a snapshot needs it.
    """
    for at in range(max(turn.repeats_to, 1), len(messages)):
        pairs = zip(messages[at - 1].tool_calls, messages[at].tool_results, strict=False)
        for call, result in pairs:
            arguments = json.dumps(json.loads(call.arguments), sort_keys=True)
            digest = hashlib.sha256(f"{call.name} {arguments} {result.outcome}".encode())
            for part in result.parts:
                if isinstance(part, Text):
                    digest.update(part.text.encode())
                else:
                    digest.update(part.url.encode() if part.url else part.data)
            key = digest.hexdigest()[:16]
            turn.repeats[key] = turn.repeats.pop(key, 0) + 1
            if len(turn.repeats) > _COUNTED_CALLS:
                del turn.repeats[next(iter(turn.repeats))]
    turn.repeats_to = len(messages)
    return max(turn.repeats.values(), default=0)


def copy(turn: TurnAccount) -> TurnAccount:
    return evolve(turn, repeats=dict(turn.repeats))


def afresh(turn: TurnAccount, length: int) -> TurnAccount:
    """The same turn with nothing counted, as it goes on after it has reached a limit."""
    options = evolve(turn.options, choice_round=0)
    return TurnAccount(turn.turn_id, options, repeats_to=length, refusals=turn.refusals)


def after_compaction(turn: TurnAccount, length: int) -> TurnAccount:
    """The same turn in a history that now has `length` messages."""
    refusals = tuple([Refusal(length, each.record) for each in turn.refusals])
    return evolve(copy(turn), repeats_to=length, refusals=refusals)
