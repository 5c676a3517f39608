"""The past of a conversation as a list of turns: compaction undone, and rewinds applied.

A journal only grows, so the turns that still count lie scattered among those that were rewound.
Reading them takes two steps, so that a store can do the first as it writes, and the second for
one page at a time.

1. `TurnIndex` notes where each *run* begins. A run is a stretch of records under one turn id. A
   turn's first run begins with its prompt, and it gets another when it goes on under a new id or
   after a rewind. The index also counts the messages that have been said, and a rewind sets that
   count back. It never changes a run, since `standing_runs` can tell from later ones which count.
2. `TurnFold` makes `PastTurn`s of some runs and their records, and needs nothing from before them.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from attrs import define, evolve, frozen

from bareloop.conversation.history import History, Located
from bareloop.conversation.messages import Message, Role, Source, ToolCall, ToolResult, Usage
from bareloop.conversation.records import (
    AgentRecord,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    EarlierState,
    Forked,
    MessageAdded,
    OpenCall,
    Record,
    Snapshot,
    TurnClosed,
    TurnConfigured,
    TurnResumed,
    WaitEnded,
    usage_of,
)
from bareloop.conversation.rules import is_prompt
from bareloop.conversation.waits import PendingCall

# The live records


@frozen
class Rewind:
    """Short for a rewound `Snapshot`, of which `rest` lacks the messages and the earlier states.

    It keeps this many of the live messages. Its earlier states are the first `kept_states` of the
    last snapshot's or rewind's, and then `new_states`.
    """

    kept: int
    rest: Snapshot
    kept_states: int = 0
    new_states: tuple[EarlierState, ...] = ()


class LiveRecords:
    """The records from the last snapshot or rewind on. One that does not fit is a `ValueError`.

    A rewind costs only what it drops, however many messages it keeps.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        #: The messages that the first record kept, if that was a `Rewind`. `history` lacks them.
        self.kept: list[Message] = []
        #: Those of the first record.
        self.earlier_states: list[EarlierState] = []
        self._records: list[Record] = []
        self._history = History()
        self._applied = 0
        for record in records:
            self.apply(record)

    def apply(self, record: Record | Rewind) -> None:
        if isinstance(record, Rewind):
            self.kept += self.history.messages
            if not 0 < record.kept <= len(self.kept):
                raise ValueError("a rewind keeps more messages than there are")
            del self.kept[record.kept :]
            self.earlier_states[record.kept_states :] = record.new_states
            self._records, self._applied = [record.rest], 0
        elif isinstance(record, Snapshot):
            self.kept, self._records, self._applied = [], [record], 0
            self.earlier_states = list(record.earlier_states)
        else:
            self._records.append(record)

    @property
    def history(self) -> History:
        """What the records lead to, without the messages in `kept`."""
        for record in self._records[self._applied :]:
            self._history.apply(record)
            self._applied += 1
        return self._history

    def messages_from(self, count: int) -> list[Message]:
        return [*self.kept[count:], *self.history.messages[max(count - len(self.kept), 0) :]]

    def begin_with(self, messages: Sequence[Message]) -> bool:
        live = self.messages_from(0)
        return len(messages) <= len(live) and all(map(_is_same, live, messages))

    def abbreviate(self, rewound: Snapshot) -> Rewind:
        """The short form of a snapshot that the live messages `begin_with`."""
        pairs = enumerate(zip(self.earlier_states, rewound.earlier_states, strict=False))
        shared = min(len(self.earlier_states), len(rewound.earlier_states))
        shared = next((at for at, (old, new) in pairs if old is not new and old != new), shared)
        rest = evolve(rewound, messages=(), earlier_states=())
        return Rewind(len(rewound.messages), rest, shared, rewound.earlier_states[shared:])

    def records(self) -> list[Record]:
        """As `Journal.load` gives them."""
        match self._records:
            case [Snapshot() as rest, *later] if self.kept:
                states = tuple(self.earlier_states)
                return [evolve(rest, messages=tuple(self.kept), earlier_states=states), *later]
        return list(self._records)


def _is_same(one: Message, other: Message) -> bool:
    return one is other or (one.turn_id == other.turn_id and one == other)


# The index


class Totals(NamedTuple):
    """What the records up to some position add up to."""

    turns: int = 0
    #: How many messages the turns hold. A reply with calls counts for its results as well.
    said: int = 0
    #: The position of the last whole snapshot.
    start: int = 0
    #: The position of the last prompt, snapshot or rewind. The records from there give the status.
    tail: int = 0
    #: The `turn_key` of the run that is going on, or "" if the next message begins one.
    key: str = ""
    #: All that was spent, also on turns that were rewound.
    usage: Usage = Usage()


class Run(NamedTuple):
    """Where a run of the turn `number` begins, after `said` messages and with the totals `before`.

    The runs of a seeded history all have the position of their snapshot.
    """

    position: int
    number: int
    said: int
    is_first: bool
    key: str
    before: Totals


def turn_key(turn_id: str | None) -> str:
    """What a turn id is indexed by, since it may be of any length."""
    return hashlib.sha256(ascii(turn_id).encode()).hexdigest()[:24]


class TurnIndex:
    """Follows records, and notes their runs in `added`. A misfit is a `ValueError`.

    It can take up from any `totals`. It then lacks the runs of the turns below `known_from`, and
    its caller must put those in front of `runs` for as long as `needs_earlier_runs` says so.
    """

    def __init__(self, totals: Totals, live: LiveRecords) -> None:
        self.totals = totals
        self.live = live
        self.added: list[Run] = []
        #: The runs that still count.
        self.runs: list[Run] = []
        self.known_from = totals.turns

    def apply(self, position: int, record: Record | Rewind) -> None:
        if isinstance(record, Snapshot | Rewind):
            self._apply_snapshot(position, record)
        else:
            if isinstance(record, MessageAdded):
                self._add_message(position, record.message)
            elif isinstance(record, TurnResumed) and self.totals.turns:
                self._begin_run(position, record.turn_id, is_first=False)
            self.totals = self.totals._replace(usage=self.totals.usage + usage_of(record))
        self.live.apply(record)

    def needs_earlier_runs(self, record: Record | Rewind) -> bool:
        return _is_rewind(record) and self.known_from > 0 and self._said_after(record) is None

    def _add_message(self, position: int, message: Message) -> None:
        is_first = is_prompt(message) or not self.totals.turns
        self._begin_run(position, message.turn_id, is_first=is_first)
        self.totals = self.totals._replace(said=self.totals.said + _count(message))

    def _begin_run(self, position: int, turn_id: str | None, *, is_first: bool) -> None:
        totals, key = self.totals, turn_key(turn_id)
        if is_first or key != totals.key:
            turns, tail = totals.turns + is_first, position if is_first else totals.tail
            self.runs.append(run := Run(position, turns - 1, totals.said, is_first, key, totals))
            self.added.append(run)
            self.totals = totals._replace(turns=turns, tail=tail, key=key)

    def _apply_snapshot(self, position: int, record: Snapshot | Rewind) -> None:
        if _is_rewind(record) and (said := self._said_after(record)) is not None:
            self._drop_from(said)
        elif isinstance(record, Snapshot) and _replaces_turns(record):
            self._seed(position, record)
        start = position if isinstance(record, Snapshot) else self.totals.start
        self.totals = self.totals._replace(start=start, tail=position)

    def _drop_from(self, said: int) -> None:
        turns = self.totals.turns
        while self.runs and self.runs[-1].said >= said:
            turns -= self.runs.pop().is_first
        self.totals = self.totals._replace(turns=turns, said=said, key="")

    def _seed(self, position: int, snapshot: Snapshot) -> None:
        usage = self.totals.usage
        self.runs, self.known_from = [], 0
        self.totals = self.totals._replace(turns=0, said=0)
        for message in snapshot.messages:
            if message.role is not Role.TOOL:
                self._add_message(position, message)
            if message.usage and snapshot.reason == "seeded":
                usage += message.usage
        self.totals = self.totals._replace(key="", usage=usage)

    def _said_after(self, rewind: Record | Rewind) -> int | None:
        """How many messages of the past a rewind leaves, or None if `runs` do not tell."""
        assert isinstance(rewind, Snapshot | Rewind)
        if isinstance(rewind, Rewind):
            named, kept = rewind.rest.before, rewind.kept
        else:
            named, kept = rewind.before, len(rewind.messages)
        if named is not None:
            said = self._said_before(named)
            if said is not None or self.known_from:  # An earlier run may still have that id.
                return said
        if isinstance(rewind, Snapshot) and not self.live.begin_with(rewind.messages):
            return None
        # The live messages may be a compactor's, so only their prompts lead back to the past.
        dropped = self.live.messages_from(kept)
        if not (prompts := [message for message in dropped if is_prompt(message)]):
            replies = (message for message in dropped if message.source is not Source.SUMMARY)
            said = self.totals.said - sum(map(_count, replies))
            is_known = not dropped or not self.known_from or self.known_from < self.totals.turns
            return max(said, 0) if is_known else None
        if prompts[0].turn_id is not None:
            return self._said_before(prompts[0].turn_id)
        number = self.totals.turns - len(prompts) if kept else 0
        return next((run.said for run in self.runs if run.number == number and run.is_first), None)

    def _said_before(self, turn_id: str) -> int | None:
        run = find_run(self.runs, self.totals.said, turn_id)
        return run.said if run else None


def _count(message: Message) -> int:
    return 0 if message.role is Role.TOOL else 1 + bool(message.tool_calls)


def _is_rewind(record: Record | Rewind) -> bool:
    return isinstance(record, Rewind) or (
        isinstance(record, Snapshot) and record.reason == "rewound"
    )


def _replaces_turns(record: Record | Rewind) -> bool:
    return _is_rewind(record) or (isinstance(record, Snapshot) and record.reason == "seeded")


def find_run(runs: Sequence[Run], said: float, turn_id: str) -> Run | None:
    """The run with the first message of this id, in the latest turn that has such a message.

    `said` counts the messages at the end of `runs`. A run may have none: it may only have run
    calls, or have let in steering that carries an earlier id.
    """
    key, found = turn_key(turn_id), None
    for run in reversed(runs):
        if found and run.number != found.number:
            break
        if run.key == key and run.said < said:
            found = run
        said = run.said
    return found


def standing_runs(runs: Iterable[Run]) -> list[Run]:
    """Of all the runs that some consecutive turns ever had, those that no later one replaced."""
    standing: list[Run] = []
    for run in runs:
        highest = run.number - run.is_first
        while standing and (standing[-1].number > highest or standing[-1].said > run.said):
            standing.pop()
        standing.append(run)
    return standing


# The turns


@define
class PastWait:
    """One time that a call waited, and what ended the wait, unless it was withdrawn or goes on."""

    record: CallSuspended
    #: As its own agent's `pending` had it.
    pending: PendingCall
    answer: CallResolved | WaitEnded | None = None


class PastCall:
    """A call of a reply, and what has become of it."""

    def __init__(self, entry: OpenCall) -> None:
        self.waits: list[PastWait] = []
        self._entry = entry
        self._inner: list[tuple[int, Record]] = []
        self._agent: list[PastTurn] | None = None
        self._position = 0  # Of its latest record.

    @property
    def asked(self) -> ToolCall:
        """As the model made it."""
        return self._entry.asked

    @property
    def call(self) -> ToolCall:
        """As it ran, or is to run."""
        return self._entry.call

    @property
    def result(self) -> ToolResult | None:
        """One that was supplied, such as a denial, is here as soon as it is stored."""
        last = self._entry.last
        return last.result if isinstance(last, CallResolved | CallFinished) else None

    @property
    def state(self) -> Literal["queued", "waiting", "approved", "running", "finished"]:
        """A tool whose wait was answered is "approved", and a call waits while its agent does."""
        if self.result is not None:
            return "finished"
        match self._entry.last:
            case CallSuspended():
                return "waiting"
            case CallResolved() | WaitEnded():
                return "approved"
            case CallStarted():
                return "waiting" if self.agent and self.agent[-1].history.pending else "running"
        return "queued"

    @property
    def agent(self) -> "list[PastTurn]":
        """The turns of its inner agent, if it has one."""
        if self._agent is None:
            self._agent = _fold_whole(self._inner)
            # The result of a call also ends whatever its agent had left open.
            if self._agent and isinstance(self._entry.last, CallFinished):
                for record in self._agent[-1].history.closing():
                    self._agent[-1].apply(self._position, record)
        return self._agent

    def apply(self, position: int, record: Record, entry: OpenCall | None) -> None:
        """`entry` is the call after the record, or None if that has ended its round."""
        was_waiting = isinstance(self._entry.last, CallSuspended)
        self._position, self._agent = position, None
        if isinstance(record, CallFinished):
            self._entry = evolve(self._entry, last=record)
        elif entry is not None:
            self._entry = entry
        match record:
            case AgentRecord(_, inner):
                self._inner.append((position, inner))
            case CallSuspended():
                pending = Located((), self._entry).as_pending()
                self.waits.append(PastWait(record, pending, self._entry.answer))
            case CallResolved() | WaitEnded() if was_waiting:
                self.waits[-1].answer = record
            case Forked():
                self._inner.append((position, record))
                if isinstance(self._entry.last, CallSuspended):
                    self.waits[-1].answer = None


@define
class Step:
    """A reply with its calls, or else a message of steering."""

    position: int
    message: Message
    calls: list[PastCall]
    at: datetime | None


class PastTurn:
    """A turn from its prompt on, with all the times that it was resumed.

    `records` has each record with its position, though a snapshot may lack its messages. `history`
    is what they lead to, as if the conversation had begun with this turn and was never compacted.
    """

    def __init__(self, number: int, position: int) -> None:
        #: Its place among the turns that were not rewound, counted from 0.
        self.number = number
        self.position = position
        self.rewound = False
        self.turn_ids: list[str] = []
        self.steps: list[Step] = []
        self.usage = Usage()
        self.records: list[tuple[int, Record]] = []
        self.history = History()
        self._open_calls: dict[str, PastCall] = {}

    def __repr__(self) -> str:
        return f"<turn {self.number}, {self.turn_id!r}>"

    @property
    def messages(self) -> list[Message]:
        return self.history.messages

    @property
    def prompt(self) -> Message:
        return self.messages[0]

    @property
    def turn_id(self) -> str | None:
        return self.prompt.turn_id

    @property
    def at(self) -> datetime | None:
        return self.records[0][1].at

    @property
    def options(self) -> TurnConfigured:
        return self.history.turn.options

    @property
    def calls(self) -> list[PastCall]:
        return [call for step in self.steps for call in step.calls]

    @property
    def ending(self) -> TurnClosed | None:
        """None while it goes on, and also if it was cut off and a later turn took its place."""
        return self.history.ending

    def apply(self, position: int, record: Record | Rewind) -> None:
        if isinstance(record, Rewind):
            return
        self.records.append((position, record))
        if isinstance(record, Snapshot):
            return
        self.history.apply(record)
        self.usage += usage_of(record)
        match record:
            case MessageAdded(message):
                self._add_id(message.turn_id)
                if message.role is Role.ASSISTANT or message.source is Source.STEER:
                    calls = [PastCall(entry) for entry in self.history.calls.values()]
                    self._open_calls = {each.asked.id: each for each in calls}
                    self.steps.append(Step(position, message, calls, record.at))
            case TurnResumed(turn_id):
                self._add_id(turn_id)
            case (
                CallStarted(call_id)
                | CallSuspended(ToolCall(call_id))
                | CallResolved(ToolCall(call_id))
                | WaitEnded(call_id)
                | AgentRecord(call_id)
                | CallFinished(ToolResult(call_id))
            ):
                self._open_calls[call_id].apply(position, record, self.history.calls.get(call_id))
            case Forked():
                for call_id, entry in self.history.calls.items():
                    self._open_calls[call_id].apply(position, record, entry)

    def _add_id(self, turn_id: str | None) -> None:
        if turn_id is not None and turn_id not in self.turn_ids:
            self.turn_ids.append(turn_id)


class TurnFold:
    """Makes `turns` of standing runs, which end once `said` messages have been said.

    It takes records in order, and passes over those that belong to none of the runs.
    """

    def __init__(self, runs: Iterable[Run], said: float) -> None:
        self.turns: list[PastTurn] = []
        self._ahead = deque(runs)
        self._said = said
        #: How many more messages the current run has, or None if it has ended.
        self._left: float | None = None

    def apply(self, position: int, record: Record | Rewind) -> None:
        while self._ahead and self._ahead[0].position == position:
            run = self._ahead.popleft()
            self._left = (self._ahead[0].said if self._ahead else self._said) - run.said
            if run.is_first:
                self.turns.append(PastTurn(run.number, position))
            if isinstance(record, Snapshot):
                for each in _records_of_turn(record.messages, run.said):
                    if not self._take(position, each):
                        break
        if _replaces_turns(record):
            self._left = None
        self._take(position, record)

    def _take(self, position: int, record: Record | Rewind) -> bool:
        if self._left is not None and isinstance(record, MessageAdded):
            left = self._left - _count(record.message)
            self._left = left if left >= 0 else None
        if self._left is not None:
            self.turns[-1].apply(position, record)
        return self._left is not None


def _records_of_turn(messages: Sequence[Message], first: int) -> Iterator[Record]:
    """The records that would have added a seeded history's messages, up to the next prompt."""
    for at in range(first, len(messages)):
        if at > first and is_prompt(messages[at]):
            break
        if messages[at].role is Role.TOOL:
            yield from map(CallFinished, messages[at].tool_results)
        else:
            yield MessageAdded(messages[at])


def turns_of(records: Sequence[Record]) -> list[PastTurn]:
    """The turns of a whole journal, such as `Store.export` gives."""
    return _fold_whole(list(enumerate(records)))


def _fold_whole(records: Sequence[tuple[int, Record]]) -> list[PastTurn]:
    index = TurnIndex(Totals(), LiveRecords())
    for position, record in records:
        index.apply(position, record)
    fold = TurnFold(index.runs, index.totals.said)
    for position, record in records:
        fold.apply(position, record)
    return fold.turns


def turn_start(messages: Sequence[Message], turn_id: str | None) -> int | None:
    """The latest prompt with this id or, for a turn that had none, its first message."""
    start = None
    for at in reversed(range(len(messages) if turn_id is not None else 0)):
        if (message := messages[at]).turn_id == turn_id:
            start = at
            if is_prompt(message):
                break
    return start
