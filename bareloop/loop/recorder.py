"""A history, kept in step with its journal."""

import weakref
from collections.abc import Iterable

import trio

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message
from bareloop.conversation.records import Record, Snapshot
from bareloop.conversation.rules import check
from bareloop.errors import ConfigError, SessionError, SessionErrorKind
from bareloop.protocols import Journal

WRITE_DEADLINE = 10.0

# Two loops that wrote to one journal would weave two histories into it, so the newest wins.
_writers: "weakref.WeakValueDictionary[int, Recorder]" = weakref.WeakValueDictionary()


class Recorder:
    """`record` changes the history at once, and `save` makes all changes so far durable."""

    def __init__(self, seed: Iterable[Message], journal: Journal | None) -> None:
        if isinstance(seed, str) or not isinstance(seed, Iterable):
            raise ConfigError(f"history is a sequence of Message, not a {type(seed).__name__}")
        seed = tuple(seed)
        check(seed)
        self.journal = journal
        self.busy = False
        self._unsaved: list[Record] = []
        self._lock = trio.Lock()
        self.history = History() if journal is None else self._load(journal)
        if seed and self.history.messages:
            raise ConfigError("the journal already has a history; pass history= or journal=")
        for record in [Snapshot("seeded", seed)] if seed else self.history.closing():
            self.record(record)
        if journal is not None:
            _writers[id(journal)] = self

    @staticmethod
    def _load(journal: Journal) -> History:
        if (writer := _writers.get(id(journal))) is not None and writer.busy:
            message = "another loop is running a turn on this journal; interrupt that one first"
            raise SessionError(message, kind=SessionErrorKind.OWNED)
        try:
            return History(journal.load())
        except ValueError as exc:
            message = f"the journal of {journal.session_id!r} is damaged: {exc}; restore a backup"
            raise SessionError(message, kind=SessionErrorKind.STORE) from exc

    def claim(self) -> None:
        """Become busy, or raise with nothing touched."""
        if self.busy:
            message = "a turn is already running; wait for it, steer() it or interrupt() it"
            raise SessionError(message, kind=SessionErrorKind.BUSY)
        if self.journal is not None and _writers.get(id(self.journal)) is not self:
            message = "a newer loop has taken over this journal; use that one"
            raise SessionError(message, kind=SessionErrorKind.OWNED)
        self.busy = True

    def record(self, record: Record) -> None:
        self.history.apply(record)
        if self.journal is not None:
            self._unsaved.append(record)

    async def save(self, *, even_nothing: bool = False) -> None:
        """Shielded, so that a cancel never leaves it unknown what was written."""
        if self.journal is None or not (self._unsaved or even_nothing):
            return
        with trio.move_on_after(WRITE_DEADLINE, shield=True):
            async with self._lock:
                if (batch := tuple(self._unsaved)) or even_nothing:
                    await self.journal.append(batch)
                    del self._unsaved[: len(batch)]
            return
        raise SessionError(
            f"the journal did not finish a write in {WRITE_DEADLINE:g} s; "
            "check its store, then open the conversation again",
            kind=SessionErrorKind.STORE,
        )
