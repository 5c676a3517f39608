"""The values of a conversation's `State`s, and the earlier ones that a rewind goes back to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve

from bareloop.conversation.messages import Message
from bareloop.conversation.records import EarlierState


class States:
    """`values` holds JSON data by name. `earlier` has one entry for each turn that changed one."""

    def __init__(self, values: Mapping[str, Any], earlier: Iterable[EarlierState]) -> None:
        self.values = dict(values)
        self.earlier = list(earlier)

    def change(self, name: str, value: object, messages: Sequence[Message]) -> None:
        """Store a value, which belongs to the turn of the last message."""
        last = next((each for each in reversed(self.earlier) if each.name == name), None)
        if last is None or messages[last.index].turn_id != messages[-1].turn_id:
            self.earlier.append(EarlierState(len(messages) - 1, name, self.values.get(name)))
        self.values[name] = value

    def before(self, index: int) -> "States":
        """The states as they were when the history had this many messages."""
        states = States(self.values, self.earlier)
        while states.earlier and states.earlier[-1].index >= index:
            undone = states.earlier.pop()
            states.values[undone.name] = undone.value
            if undone.value is None:
                del states.values[undone.name]
        return states

    def after_compaction(
        self, old: Sequence[Message], new: Sequence[Message]
    ) -> tuple[EarlierState, ...]:
        """`earlier` for the shorter history. A dropped turn's changes join the last turn kept."""
        last_of_turn = {message.turn_id: at for at, message in enumerate(new) if message.turn_id}
        moved, latest = [], None  # The new index for each old one, if a rewind can reach it.
        for message in old:
            latest = last_of_turn.get(message.turn_id or "", latest)
            moved.append(latest)
        kept: dict[tuple[int, str], EarlierState] = {}
        for each in self.earlier:
            if (index := moved[each.index]) is not None:
                kept.setdefault((index, each.name), evolve(each, index=index))
        return tuple(kept.values())
