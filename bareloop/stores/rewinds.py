"""How a rewind is stored. Everywhere else it is a `Snapshot`, which holds the whole history.

Stored like that, asking again after each turn would grow a file with the square of its length. So
a rewind is stored as the number of messages that it keeps, and opening replays from the last whole
snapshot. Once that replay would be long for what is left, the rewind is stored whole instead.
"""

import contextlib
from collections.abc import Iterable, Sequence

from attrs import frozen

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message
from bareloop.conversation.records import Record, Snapshot

_RECORDS_PER_MESSAGE = 2  # The longest replay that a rewind may leave behind.


@frozen
class Rewind:
    kept: int


def abbreviate(
    records: Sequence[Record], live: Sequence[Record], replayed: int
) -> Sequence[Record | Rewind]:
    """What to store for `records`, which follow `live`. Opening now reads `replayed` records."""
    match records:
        case [*before, Snapshot("rewound", kept, ())] if replayed + len(
            records
        ) <= _RECORDS_PER_MESSAGE * len(kept):
            with contextlib.suppress(ValueError):  # Not a loop's records, so keep them as they are.
                if _messages([*live, *before])[: len(kept)] == kept:
                    return [*before, Rewind(len(kept))]
    return records


def expand(stored: Iterable[Record | Rewind]) -> list[Record]:
    """The reverse of `abbreviate`, or a `ValueError`."""
    records: list[Record] = []
    for each in stored:
        if not isinstance(each, Rewind):
            records.append(each)
        elif 0 < each.kept <= len(messages := _messages(records)):
            records.append(Snapshot("rewound", messages[: each.kept]))
        else:
            raise ValueError("a rewind keeps more messages than there are")
    return records


def last_snapshot(records: Sequence[object]) -> int | None:
    places = reversed(range(len(records)))
    return next((at for at in places if isinstance(records[at], Snapshot)), None)


def _messages(records: Sequence[Record]) -> tuple[Message, ...]:
    # `History` would go through the snapshot's messages, once for every rewind.
    match records[last_snapshot(records) :]:
        case [Snapshot(_, messages), *rest]:
            return (*messages, *History(rest).messages)
    return tuple(History(records).messages)
