"""A regenerate that gets no reply is undone, so that a failure does not cost a good answer.

A journal only grows, and the old turn has to be dropped before the model can be asked again. So
undoing is one more write: a rewind of the new turn, and a copy of the old turn's records.
"""

from typing import Any

from attrs import evolve

from bareloop.conversation.messages import Message, Usage
from bareloop.conversation.past import Rewind
from bareloop.conversation.records import (
    AgentRecord,
    AnswerRefused,
    AttemptFailed,
    MessageAdded,
    Record,
    Snapshot,
    TurnClosed,
    UsageSpent,
)
from bareloop.stores.reader import Reader


async def undo_if_unanswered(reader: Reader, journal: Any, turn_id: str) -> None:
    """Call it when a turn with `rewind_to` has ended. To call it again does nothing."""
    new = await reader.turn(journal.session_id, turn_id)
    if new is None or new.rewound or new.steps or new.records[-1][0] + 1 != journal.position:
        return
    _, record = (await reader.records(journal.session_id, max(new.position - 1, 0)))[0]
    rewind = record.rest if isinstance(record, Rewind) else record
    if not isinstance(rewind, Snapshot) or rewind.before is None:
        return
    old = await reader.turn(journal.session_id, rewind.before)
    if old is None or old.prompt.parts != new.prompt.parts:  # An edit is meant to replace it.
        return
    if old.steps and old.ending and not old.history.calls:
        earlier = await journal.before(turn_id)
        dropped = evolve(earlier.rewound(len(earlier.messages), turn_id), waited=rewind.waited)
        copied = [_unpaid(each) for _, each in old.records if not isinstance(each, Snapshot)]
        await journal.append([dropped, *copied])


async def standing_for(reader: Reader, session_id: str, turn_id: str) -> str:
    """The id to rewind to: that of the turn which came back if this one was undone."""
    turn = await reader.turn(session_id, turn_id)
    if turn and turn.rewound and not turn.steps:
        for each in (await reader.page(session_id, before=turn.number + 1, limit=1)).turns:
            if each.number == turn.number and each.prompt.parts == turn.prompt.parts:
                return each.turn_id or turn_id
    return turn_id


def _unpaid(record: Record) -> Record:
    """The original already counts in the conversation's usage."""
    match record:
        case AgentRecord():
            return evolve(record, record=_unpaid(record.record))
        case MessageAdded(Message() as message) | AnswerRefused(Message() as message):
            return evolve(record, message=evolve(message, usage=message.usage and Usage()))
        case UsageSpent() | AttemptFailed():
            return evolve(record, usage=Usage())
        case TurnClosed():
            return evolve(record, extra_usage=Usage())
    return record
