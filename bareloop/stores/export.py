"""Stored records as a journal was given them, with each `Rewind` a whole snapshot again.

A conversation with thousands of rewinds would then take the square of its length in memory, so
long snapshots share their messages.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import evolve

from bareloop.conversation.messages import Message
from bareloop.conversation.past import LiveRecords, Rewind
from bareloop.conversation.records import Record, Snapshot

_COPIED_MESSAGES = 250  # A rewind that keeps more shares them with the others.


class Export:
    """Collects `records`, from the first on. A misfit is a `ValueError`."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._live = LiveRecords()
        self._prefixes: list[_Prefix] = []  # One for each message that the last rewind kept.

    def apply(self, position: int, record: Record | Rewind) -> None:
        self._live.apply(record)
        if isinstance(record, Snapshot):
            self._prefixes = []
        elif isinstance(record, Rewind):
            kept, prefixes = self._live.kept, self._prefixes
            del prefixes[len(kept) :]
            for message in kept[len(prefixes) :]:
                prefixes.append(_Prefix(prefixes[-1] if prefixes else None, message))
            messages: Any = tuple(kept) if len(kept) <= _COPIED_MESSAGES else prefixes[-1]
            states = tuple(self._live.earlier_states)
            record = evolve(record.rest, messages=messages, earlier_states=states)
        self.records.append(record)


class _Prefix(Sequence[Message]):
    """Stands for a tuple of messages, and shares all but its last with a shorter one."""

    __slots__ = ("_length", "earlier", "last")

    def __init__(self, earlier: "_Prefix | None", last: Message) -> None:
        self.earlier, self.last = earlier, last
        self._length = len(earlier or ()) + 1

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[Message]:
        prefix: _Prefix | None = self
        while prefix is not None:
            yield prefix.last
            prefix = prefix.earlier

    def __iter__(self) -> Iterator[Message]:
        return reversed(list(reversed(self)))

    def __getitem__(self, index: Any) -> Any:
        return self.last if index == -1 else tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | _Prefix) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: tuple[Message, ...]) -> tuple[Message, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[Message, ...]) -> tuple[Message, ...]:
        return (*other, *self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)

    def __repr__(self) -> str:
        return repr(tuple(self))
