"""What the journal says about one turn."""

from collections.abc import Sequence

from bareloop import Journal, Message, MessageAdded, Record, Role, Snapshot, StopReason, Store
from bareloop.adapters import History

_REFUSED = (StopReason.REFUSAL, StopReason.CONTENT_FILTER)


async def stored_since(
    store: Store, journal: Journal, turn_id: str, *, tried: bool
) -> list[Message]:
    """`since_prompt` for the owner, who reads the whole past only if it may hide the prompt."""
    live = journal.load()
    messages = since_prompt(live, turn_id)
    if messages or not (live and isinstance(live[0], Snapshot)):
        return messages
    # A first attempt can come late, after a pause, so `tried` is not enough.
    added = [each.message for each in live if isinstance(each, MessageAdded)]
    if tried or not added or added[-1].turn_id == turn_id:
        return since_prompt(await store.export(journal.session_id), turn_id)
    return []


def since_prompt(records: Sequence[Record], turn_id: str, *, closed: bool = True) -> list[Message]:
    """Every message from a turn's prompt on, uncompacted. `closed` answers the open calls."""
    for at in reversed(range(len(records))):
        match records[at]:
            case MessageAdded(Message(Role.USER, source=None) as said) if said.turn_id == turn_id:
                history = History(each for each in records[at:] if not isinstance(each, Snapshot))
                for record in history.closing() if closed else ():
                    history.apply(record)
                return history.messages
    return []


def final_reply(turn: Sequence[Message]) -> Message | None:
    """The reply that finished a turn, if its messages show one."""
    match turn:
        case [*_, Message(Role.ASSISTANT, partial=False) as reply]:
            return None if reply.stop_reason == StopReason.PAUSE else reply
        case [*_, reply, Message(Role.TOOL)] if reply.stop_reason in _REFUSED:
            return reply
    return None


def last_text(turn: Sequence[Message]) -> str:
    return next((each.text for each in reversed(turn) if each.role is Role.ASSISTANT), "")
