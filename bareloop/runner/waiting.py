"""Calls that wait: the ids of the turns that answer them, and the cancel that withdraws them."""

import trio

from bareloop.conversation.history import History
from bareloop.conversation.messages import StopReason
from bareloop.conversation.records import TurnClosed
from bareloop.errors import ConfigError, SessionError, TurnCancelled
from bareloop.runner.orders import digest
from bareloop.stores.reader import Transcript
from bareloop.stores.store import Store

ANSWER = "answer-"

_PATIENCE = 2  # With a turn that has yet to let go of its conversation.


def answer_stem(asked_in: str | None, call_id: str) -> str:
    """How the id of each turn that answers this call begins."""
    return ANSWER + digest([asked_in, call_id])[:24]


async def withdraw(store: Store, session_id: str, turn_id: str, reason: str | None) -> bool:
    """Answer a suspended turn's calls as `not_started`. Returns whether it had any pending.

    It needs no loop, and so no worker.
    """
    deadline = trio.current_time() + _PATIENCE
    while True:
        try:
            if not _has_pending(await store.read(session_id), turn_id):
                return False
            async with store.open(session_id) as journal:
                if not _has_pending(history := History(journal.load()), turn_id):
                    return False
                ending = TurnClosed(turn_id, StopReason.CANCELLED, TurnCancelled(reason))
                await journal.append([*history.closing(), ending])
                return True
        except ConfigError:  # Nothing is stored.
            return False
        except SessionError as error:
            if error.kind != "owned":
                raise
        if trio.current_time() >= deadline:  # Another turn has gone on with them.
            return False
        await trio.sleep(0.02)


def _has_pending(state: History | Transcript, turn_id: str) -> bool:
    """Whether calls wait that this turn made, left waiting, or was to answer."""
    if not state.pending:
        return False
    asked_in = state.messages[-1].turn_id
    answers = tuple(answer_stem(asked_in, call.id) for call in state.messages[-1].tool_calls)
    left_by = state.ending and state.ending.turn_id
    return turn_id in (asked_in, left_by) or turn_id.startswith(answers)
