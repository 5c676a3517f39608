"""A history, kept in step with its journal and with the turn that is changing it.

Every change takes three steps, in this order: `record` applies it to the history, `save` makes it
durable, and `publish` gives its events to the turn. So no reader hears of what a crash could undo.
A save writes all that is recorded so far in one atomic append, and a cancel cannot cut it short.

An inner agent has a writer too, which wraps each record and hands it to its parent's. So a whole
tree of agents has one journal and one order of writes.
"""

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

import trio
from attrs import define

from bareloop import clock
from bareloop.conversation.failures import storable_error
from bareloop.conversation.history import History, fingerprint
from bareloop.conversation.messages import Message, StopReason, Usage
from bareloop.conversation.records import (
    NO_USAGE,
    AgentRecord,
    CallFinished,
    MessageAdded,
    Record,
    SetupChanged,
    Snapshot,
    SteerQueued,
    TurnClosed,
    TurnResumed,
    UsageSpent,
    usage_of,
)
from bareloop.conversation.rules import check
from bareloop.errors import ConfigError, SessionError
from bareloop.events import Event
from bareloop.loop.turn import Turn
from bareloop.protocols import Journal, Request
from bareloop.replay import events_of

WRITE_DEADLINE = 10.0
# A checkpoint is written once a resume would replay this many records, and this many more for each
# part of a live message. Finished agents and ended waits are what pile up.
_REPLAY_FLOOR, _REPLAY_PER_PART = 500, 8

# Two loops that wrote to one journal would weave two histories into it, so the newest wins.
_writers: "weakref.WeakValueDictionary[int, JournalWriter]" = weakref.WeakValueDictionary()
# An inner agent gets a new writer after each wait, so its `past` is kept with its history.
_agents_pasts: "weakref.WeakKeyDictionary[History, list[Record]]" = weakref.WeakKeyDictionary()


@define
class Recorded:
    """A record as the journal gets it, its events, and its position once it is saved."""

    record: Record
    events: Sequence[Event] = ()
    position: int | None = None


class JournalWriter:
    """The only thing that changes a loop's history. It works without a journal too."""

    def __init__(self, seed: Iterable[Message] = (), journal: Journal | None = None) -> None:
        if isinstance(seed, str) or not isinstance(seed, Iterable):
            raise ConfigError(f"history is a sequence of Message, not a {type(seed).__name__}")
        check(seed := tuple(seed))
        self.journal = journal
        self.is_durable = journal is not None
        self.turn: Turn | None = None
        #: Is told of all usage as it is recorded.
        self.on_usage: Callable[[Usage], object] | None = None
        #: The records of all that was said, if they are needed and no store has them.
        self.past: list[Record] | None = None
        self._recorded_usage = NO_USAGE  # How much of the turn's usage its records show.
        self._setup: Mapping[str, object] = {}  # That of the last request.
        self._unsaved: list[Recorded] = []
        self._saved = 0
        self._lock = trio.Lock()
        self._replayed, self._checkpoint_at = 0, _REPLAY_FLOOR
        self.history = History() if journal is None else self._load(journal)
        if seed and self.history.messages:
            raise ConfigError("the journal already has a history; pass history= or journal=")
        #: What a crash made necessary. The turn tells of it when it goes on.
        self.repairs = self.record(*[Snapshot("seeded", seed)] if seed else self.history.repairs())
        if journal is not None:
            if (writer := _writers.get(_identity(journal))) and writer.busy:
                message = "another loop is at work on this journal; interrupt that one first"
                raise SessionError(message, kind="owned")
            _writers[_identity(journal)] = self

    def _load(self, journal: Journal) -> History:
        try:
            records = journal.load()
            self._replayed = len(records)
            return History(records)
        except ValueError as exc:
            message = f"the journal of {journal.session_id!r} is damaged: {exc}; restore a backup"
            raise SessionError(message, kind="store") from exc

    @property
    def busy(self) -> bool:
        return self.turn is not None or self._lock.locked()

    def check_free(self, *, even_in_a_turn: bool = False) -> None:
        if self.turn and not even_in_a_turn:
            message = "a turn is already running; wait for it, steer() it or interrupt() it"
            raise SessionError(message, kind="busy")
        if self.journal is not None and _writers.get(_identity(self.journal)) is not self:
            message = "a newer loop has taken over this journal; use that one"
            raise SessionError(message, kind="owned")

    def attach(self, turn: Turn | None) -> None:
        if turn is not None:
            turn.control.save, self._recorded_usage = self.save, turn.usage
        if attach := getattr(self.journal, "attach", None):
            attach(turn.control if turn else None)
        self.turn = turn

    @property
    def has_store(self) -> bool:
        return hasattr(self.journal, "turns")

    def keep_past(self) -> None:
        """From now on, keep what was said in memory, unless a store can be asked for it."""
        if self.past is not None or self.has_store:
            return
        records: list[Record] = [self.history.snapshot()]
        if self.journal is not None:
            records = [*self.journal.load(), *[change.record for change in self._unsaved]]
        match records:
            case [Snapshot(messages=messages, calls=calls), *later]:  # The past begins here.
                finished = [each.last for each in calls if each.last is not None]
                records = [Snapshot("seeded", messages), *finished, *later]
        self.past = list(filter(_was_said, records))

    # The three steps

    def record(self, *records: Record) -> list[Recorded]:
        changes = []
        for record in records:
            events = events_of(record, self.history)
            change = self.apply(_timed(record))
            change.events = events
            changes.append(change)
        return changes

    async def save(self) -> None:
        self.record_steering()
        if self._unsaved:
            needed = self._saved + len(self._unsaved)
            async with self._writing():
                if self._saved < needed:  # Or else the write before this one took these along.
                    self._checkpoint_if_due()
                    await self._append()

    def publish(self, changes: Iterable[Recorded]) -> None:
        assert self.turn is not None
        for change in changes:
            for event in change.events:
                self.turn.feed.publish(event, change.position)

    async def commit(self, *records: Record) -> None:
        changes = self.record(*records)
        await self.save()
        self.publish(changes)

    async def decide(self, decision: Callable[[], Sequence[Record]]) -> bool:
        """Store records first and apply them then, so that a failed write decides nothing.

        Decisions are made one at a time, so of an answer and a deadline only one counts.
        """
        async with self._writing():
            if records := decision():
                await self._append(*[Recorded(_timed(record)) for record in records])
            for record in records:
                with contextlib.suppress(ValueError):  # A cancel has answered the call meanwhile.
                    self.history.apply(record)
        return bool(records)

    # Records that follow from the turn

    def record_steering(self) -> None:
        if self.turn and (taken := self.turn.control.take_steering()):
            self.record(*map(SteerQueued, taken))

    def record_usage(self) -> None:
        """Record what the turn has spent beyond what its records show."""
        if self.turn and (rest := self.turn.usage - self._recorded_usage) != NO_USAGE:
            self.record(UsageSpent(rest))

    def record_setup(self, request: Request, model: str | None) -> None:
        setup = {"model": model, "system": request.system, "tools": request.tools}
        if not self.is_durable or setup == self._setup:
            return
        self._setup, known = setup, self.history.setup
        data = setup | {"tools": [spec.as_json() for spec in request.tools]}
        if changes := {k: v for k, v in data.items() if fingerprint(v) != known.get(k)}:
            self.record(SetupChanged(changes))

    def record_ending(self, reason: StopReason, error: BaseException | None = None) -> None:
        assert self.turn is not None
        self.record_usage()
        ending = TurnClosed(self.turn.id, reason, error and storable_error(error))
        if error or ending != self.history.ending:
            self.record(ending)
        if reason is StopReason.SUSPENDED:  # Less may be live now, and a resume is sure to come.
            self._checkpoint_at = _REPLAY_FLOOR

    # Applying and writing

    def apply(self, record: Record) -> Recorded:
        known = len(self.history.messages)
        change = self._store(record)
        if self.past is not None and _was_said(record):
            self.past.append(record)
        if isinstance(record, Snapshot):
            self._setup = {}
        elif (turn := self.turn) is not None:
            turn.messages += self.history.messages[known:]
            if (spent := usage_of(record)) is not NO_USAGE:
                self._recorded_usage += spent
                if isinstance(record, AgentRecord):
                    turn.usage += spent
                if self.on_usage is not None:
                    self.on_usage(spent)
        return change

    def _store(self, record: Record) -> Recorded:
        self.history.apply(record)
        change = Recorded(record)
        if self.journal is not None:
            self._unsaved.append(change)
            self._replayed += 1
            if isinstance(record, Snapshot):
                self._replayed, self._checkpoint_at = 0, _REPLAY_FLOOR
        return change

    def _checkpoint_if_due(self) -> None:
        if self._replayed > self._checkpoint_at:
            self._checkpoint_at = _REPLAY_FLOOR + _REPLAY_PER_PART * self.history.size()
            if self._replayed > self._checkpoint_at:
                # The history already is what this says, and running agents hold parts of it.
                self._unsaved.append(Recorded(_timed(self.history.snapshot())))
                self._replayed = 0

    async def _append(self, *more: Recorded) -> None:
        if self.journal is None:
            return
        count = len(self._unsaved)
        changes, first = [*self._unsaved, *more], getattr(self.journal, "position", None)
        await self.journal.append(tuple([change.record for change in changes]))
        if first is not None:
            for position, change in enumerate(changes, first):
                change.position = position
        del self._unsaved[:count]
        self._saved += count

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        """Shielded, so that a cancel never leaves it unknown what was written."""
        with trio.move_on_after(WRITE_DEADLINE, shield=True) as scope:
            async with self._lock:
                scope.relative_deadline = WRITE_DEADLINE
                yield
            return
        raise SessionError(
            f"the journal did not finish a write in {WRITE_DEADLINE:g} s; "
            "check its store, then open the conversation again",
            kind="store",
        )


class AgentWriter(JournalWriter):
    """The writer of an inner agent, whose history is part of its parent's."""

    def __init__(self, outer: JournalWriter, call_id: str) -> None:
        super().__init__()
        self.history = outer.history.agent_of(call_id)
        self.is_durable = outer.is_durable
        self.outer = outer
        self.call_id = call_id
        self.past = _agents_pasts.get(self.history)

    @property
    def has_store(self) -> bool:
        return self.outer.has_store

    def keep_past(self) -> None:
        super().keep_past()
        if self.past is not None:
            _agents_pasts[self.history] = self.past

    def _store(self, record: Record) -> Recorded:
        return self.outer.apply(AgentRecord(self.call_id, record, at=record.at))

    async def save(self) -> None:
        self.record_steering()
        await self.outer.save()

    async def decide(self, decision: Callable[[], Sequence[Record]]) -> bool:
        return await self.outer.decide(lambda: [AgentRecord(self.call_id, r) for r in decision()])

    def detached(self) -> JournalWriter:
        """A writer for the loop to keep, through which it can no longer change its parent."""
        writer = JournalWriter()
        writer.history = History([self.history.snapshot()]) if self.history.calls else self.history
        return writer


def _was_said(record: Record) -> bool:
    """Whether the turns of the past need this record to have the right messages."""
    if isinstance(record, Snapshot):
        return record.reason != "checkpoint"
    return isinstance(record, MessageAdded | CallFinished | TurnResumed)


def _identity(journal: Journal) -> int:
    """The same for a store's journal and for the wrappers that forward its `attach`."""
    return id(getattr(getattr(journal, "attach", None), "__self__", journal))


def _timed(record: Record) -> Record:
    """Give a record its time. It was only just made, so nobody can see it change."""
    if isinstance(record, AgentRecord):
        _timed(record.record)
    object.__setattr__(record, "at", clock.now())
    return record
