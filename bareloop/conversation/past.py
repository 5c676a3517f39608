"""Folds over all of a conversation's records, whose cost is linear however often it was rewound."""

from collections.abc import Sequence

from attrs import field, frozen

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, Role, Usage
from bareloop.conversation.records import MessageAdded, Record, Snapshot, TurnClosed


@frozen
class Rewind:
    """Short for the rewound `Snapshot` that keeps this many of the live messages."""

    kept: int
    before: str | None = None
    waited: dict[str, bool] = field(factory=dict, hash=False)


class Replay:
    """The live records that stored ones lead to. A rewind that does not fit is a `ValueError`."""

    def __init__(self) -> None:
        self._cut: Snapshot | Rewind | None = None
        self._kept: list[Message] = []
        self._since: list[Record] = []

    def apply(self, record: Record | Rewind) -> None:
        if isinstance(record, Snapshot):
            self._kept = list(record.messages)
        elif isinstance(record, Rewind):
            self._kept += History(self._since).messages
            if not 0 < record.kept <= len(self._kept):
                raise ValueError("a rewind keeps more messages than there are")
            del self._kept[record.kept :]
        else:
            self._since.append(record)
            return
        self._cut, self._since = record, []

    @property
    def kept(self) -> Sequence[Message]:
        """The messages of the last snapshot or rewind. The next one changes them in place."""
        return self._kept

    def records(self) -> list[Record]:
        """From the last snapshot on, as `Journal.load` gives them."""
        cut = self._cut
        if isinstance(cut, Rewind):
            cut = Snapshot("rewound", tuple(self._kept), before=cut.before, waited=cut.waited)
        return [*self._since] if cut is None else [cut, *self._since]


class Past:
    """All that was said: compaction undone, rewinds applied. A misfit is a `ValueError`."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        #: The position of the record that added each message, or None if a snapshot did.
        self.positions: list[int | None] = []
        #: All that was spent, also on turns that were rewound.
        self.usage = Usage()
        self.live = Replay()
        self.length = 0
        self._recent = History()  # Only what follows the last snapshot or rewind.
        self._shared = 0  # How many of the last messages are also the last live ones.

    def apply(self, record: Record | Rewind) -> None:
        if isinstance(record, Snapshot | Rewind):
            self._cut(record)
            self._recent = History()
        else:
            self._add(record)
        self.live.apply(record)
        self.length += 1

    def _add(self, record: Record) -> None:
        known = len(self._recent.messages)
        self._recent.apply(record)
        for message in self._recent.messages[known:]:
            self.messages.append(message)
            self.positions.append(self.length)
            self._shared += 1
        match record:
            case MessageAdded(Message(usage=Usage() as usage)) | TurnClosed(extra_usage=usage):
                self.usage += usage

    def _cut(self, record: Snapshot | Rewind) -> None:
        if isinstance(record, Rewind):
            kept, recent = self.live.kept, self._recent.messages
            self._drop([*kept[record.kept :], *recent[max(record.kept - len(kept), 0) :]], record)
        elif record.reason == "compacted":
            self._shared = 0
        elif record.reason == "seeded":
            self._begin_with(record.messages)
            self.usage = sum((each.usage for each in record.messages if each.usage), self.usage)
        elif begins_with(live := [*self.live.kept, *self._recent.messages], record.messages):
            self._drop(live[len(record.messages) :], record)
        elif not self._keep(turn_start(self.messages, record.before)):
            self._begin_with(record.messages)

    def _drop(self, dropped: Sequence[Message], rewind: Snapshot | Rewind) -> None:
        """Cut where these last live messages begin, which may be ahead of a compaction."""
        first = dropped[0] if dropped else None
        if len(dropped) <= self._shared and rewind.before in (None, first and first.turn_id):
            shared = self._shared - len(dropped)
            self._keep(len(self.messages) - len(dropped))
            self._shared = shared
        elif not self._keep(turn_start(self.messages, rewind.before)) and first is not None:
            places = reversed(range(len(self.messages)))
            same = next((at for at in places if _same(self.messages[at], first)), None)
            # A compactor may have reworded it.
            self._keep(turn_start(self.messages, first.turn_id) if same is None else same)

    def _keep(self, count: int | None) -> bool:
        self._shared = 0
        if count is not None:
            del self.messages[count:], self.positions[count:]
        return count is not None

    def _begin_with(self, messages: Sequence[Message]) -> None:
        self.messages, self.positions = list(messages), [None] * len(messages)
        self._shared = len(messages)


def turn_start(messages: Sequence[Message], turn_id: str | None) -> int | None:
    """The latest prompt with this id or, for a turn that had none, its first message."""
    start = None
    for at in reversed(range(len(messages) if turn_id is not None else 0)):
        if (message := messages[at]).turn_id == turn_id:
            start = at
            if message.role is Role.USER and message.source is None:
                break
    return start


def begins_with(messages: Sequence[Message], first: Sequence[Message]) -> bool:
    return len(first) <= len(messages) and all(map(_same, messages, first))


def _same(one: Message, other: Message) -> bool:
    return one is other or (one.turn_id == other.turn_id and one == other)
