"""How a rewind is stored. Everywhere else it is a `Snapshot`, which holds the whole history.

Stored like that, asking again after each turn would grow a file with the square of its length. So
a rewind is stored as the number of messages that it keeps, and opening replays from the last whole
snapshot. Once that replay would be long for what is left, the rewind is stored whole instead.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message
from bareloop.conversation.past import Replay, Rewind, begins_with
from bareloop.conversation.records import Record, Snapshot

_RECORDS_PER_MESSAGE = 2  # The longest replay that a rewind may leave behind.
_COPIED_MESSAGES = 250  # In an export, a rewind that keeps more shares them with the others.


def abbreviate(
    records: Sequence[Record], live: Sequence[Record], replayed: int
) -> Sequence[Record | Rewind]:
    """What to store for `records`, which follow `live`. Opening now reads `replayed` records."""
    match records:
        case [*earlier, Snapshot("rewound", kept, (), before=before, waited=waited)]:
            if replayed + len(records) <= _RECORDS_PER_MESSAGE * len(kept):
                with contextlib.suppress(ValueError):  # Not a loop's records, so they stay whole.
                    if begins_with(_messages([*live, *earlier]), kept):
                        return [*earlier, Rewind(len(kept), before, waited)]
    return records


def last_snapshot(records: Sequence[object]) -> int | None:
    places = reversed(range(len(records)))
    return next((at for at in places if isinstance(records[at], Snapshot)), None)


def _messages(records: Sequence[Record]) -> Sequence[Message]:
    # `History` would go through the snapshot's messages, once for every rewind.
    match records[last_snapshot(records) :]:
        case [Snapshot(_, messages), *rest]:
            return (*messages, *History(rest).messages)
    return History(records).messages


class Expansion:
    """The reverse of `abbreviate`, a record at a time. A misfit is a `ValueError`."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._replay = Replay()
        self._prefixes: list[_Prefix] = []  # One for each message that the last rewind kept.

    def apply(self, record: Record | Rewind) -> None:
        self._replay.apply(record)
        if isinstance(record, Snapshot):
            self._prefixes = []
        elif isinstance(record, Rewind):
            kept, prefixes = self._replay.kept, self._prefixes
            del prefixes[len(kept) :]
            for message in kept[len(prefixes) :]:
                prefixes.append(_Prefix(prefixes[-1] if prefixes else None, message))
            messages: Any = tuple(kept) if len(kept) <= _COPIED_MESSAGES else prefixes[-1]
            record = Snapshot("rewound", messages, before=record.before, waited=record.waited)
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
