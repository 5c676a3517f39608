"""A history, kept in step with its journal and with the turn that is changing it."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterable

import trio
from attrs import evolve

from bareloop.conversation.failures import storable_error
from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, Source, StopReason, Usage
from bareloop.conversation.records import (
    CallFinished,
    CallSuspended,
    MessageAdded,
    Record,
    Snapshot,
    SteerQueued,
    TurnClosed,
    TurnResumed,
)
from bareloop.conversation.rules import check
from bareloop.errors import ConfigError, SessionError
from bareloop.events import Steered, ToolFinished, ToolSuspended
from bareloop.loop.turn import Turn
from bareloop.protocols import Journal, SharedJournal, journals_loaded

WRITE_DEADLINE = 10.0

# Two loops that wrote to one journal would weave two histories into it, so the newest wins.
_writers: "weakref.WeakValueDictionary[int, Log]" = weakref.WeakValueDictionary()


class Log:
    """`record` changes the history at once, and `save` makes all changes so far durable."""

    def __init__(self, seed: Iterable[Message], journal: Journal | None) -> None:
        if isinstance(seed, str) or not isinstance(seed, Iterable):
            raise ConfigError(f"history is a sequence of Message, not a {type(seed).__name__}")
        check(seed := tuple(seed))
        self.journal = journal
        self.turn: Turn | None = None
        self._shared: SharedJournal | None = None
        self._stored_usage = Usage()  # How much of the turn's usage its records show.
        self._unsaved: list[Record] = []
        self._saved = 0
        self._lock = trio.Lock()
        self.history = History() if journal is None else self._load(journal)
        if seed and self.history.messages:
            raise ConfigError("the journal already has a history; pass history= or journal=")
        self.record(*[Snapshot("seeded", seed)] if seed else self.history.repairs())
        if journal is not None:
            if (writer := _writers.get(key := id(self._shared or journal))) and writer.busy:
                message = "another loop is at work on this journal; interrupt that one first"
                raise SessionError(message, kind="owned")
            _writers[key] = self

    @property
    def busy(self) -> bool:
        return self.turn is not None or self._lock.locked()

    def _load(self, journal: Journal) -> History:
        token = journals_loaded.set(
            found := [journal] if isinstance(journal, SharedJournal) else []
        )
        try:
            return History(journal.load())
        except ValueError as exc:
            message = f"the journal of {journal.session_id!r} is damaged: {exc}; restore a backup"
            raise SessionError(message, kind="store") from exc
        finally:
            journals_loaded.reset(token)
            self._shared = found[0] if found else None

    def check_free(self, *, even_in_a_turn: bool = False) -> None:
        if self.turn and not even_in_a_turn:
            message = "a turn is already running; wait for it, steer() it or interrupt() it"
            raise SessionError(message, kind="busy")
        if self.journal is not None and _writers.get(id(self._shared or self.journal)) is not self:
            message = "a newer loop has taken over this journal; use that one"
            raise SessionError(message, kind="owned")

    def attach(self, turn: Turn | None) -> None:
        if turn is not None:
            turn.control.save = self.save
        if self._shared is not None:
            self._shared.attach(turn.control if turn else None)
        self.turn, self._stored_usage = turn, Usage()

    def record(self, *records: Record) -> None:
        before = len(self.history.messages)
        for record in records:
            self.history.apply(record)
            if self.journal is not None:
                self._unsaved.append(record)
        if self.turn and (added := self.history.messages[before:]):
            self.turn.messages += added
            self._stored_usage = sum((m.usage for m in added if m.usage), self._stored_usage)

    def record_steering(self) -> None:
        if self.turn and (taken := self.turn.control.take_steering()):
            self.record(*map(SteerQueued, taken))

    def record_ending(self, reason: StopReason, error: BaseException | None = None) -> None:
        assert self.turn is not None
        extra, self._stored_usage = self.turn.usage - self._stored_usage, self.turn.usage
        ending = TurnClosed(self.turn.id, reason, error and storable_error(error), extra)
        known = self.history.ending
        if error or known is None or ending != evolve(known, extra_usage=Usage()):
            self.record(ending)

    async def commit(self, *records: Record) -> None:
        """Record, save, and only then report."""
        self.record(*records)
        await self.save()
        self.report(records)

    def report(self, records: Iterable[Record]) -> None:
        assert self.turn is not None
        for record in records:
            match record:
                case CallFinished(result):
                    self.turn.publish(ToolFinished(result))
                case CallSuspended(call):
                    self.turn.publish(ToolSuspended(call))
                case MessageAdded(message) if message.source is Source.STEER:
                    self.turn.publish(Steered(message.text))

    async def decide(self, decision: Callable[[], Record | None]) -> bool:
        """Store a record first and apply it then, so that a failed write decides nothing."""
        async with self._writing():
            if record := decision():
                await self._append(record)
                with contextlib.suppress(ValueError):  # A cancel has answered the call meanwhile.
                    self.history.apply(record)
        return record is not None

    async def save(self) -> None:
        self.record_steering()
        if self._unsaved:
            needed = self._saved + len(self._unsaved)
            async with self._writing():
                if self._saved < needed:  # Or else the write before this one took these along.
                    await self._append()

    async def _append(self, *more: Record) -> None:
        if self.journal is not None:
            count = len(self._unsaved)
            await append(self.journal, (*self._unsaved, *more))
            del self._unsaved[:count]
            self._saved += count

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        """Shielded, so that a cancel never leaves it unknown what was written."""
        with trio.move_on_after(WRITE_DEADLINE, shield=True) as clock:
            async with self._lock:
                clock.relative_deadline = WRITE_DEADLINE
                yield
            return
        raise SessionError(
            f"the journal did not finish a write in {WRITE_DEADLINE:g} s; "
            "check its store, then open the conversation again",
            kind="store",
        )


async def append(journal: Journal, records: tuple[Record, ...]) -> None:
    try:
        await journal.append(records)
    except (LookupError, TypeError, ValueError, AssertionError, NotImplementedError):
        # It may know only the records of format 1. Without these, it loses only `status`.
        plain = tuple([each for each in records if not isinstance(each, TurnClosed | TurnResumed)])
        if len(plain) == len(records):
            raise
        if plain:
            await journal.append(plain)
