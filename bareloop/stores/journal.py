"""The journal of an open conversation, and how its records become a write.

Each write also carries what its records add to the index of turns, so the two never disagree.

A rewind reaches a journal as a `Snapshot` of the whole history. Stored like that, asking again
after each turn would grow a store with the square of its length. So a rewind is stored as the
number of messages that it keeps, and opening replays from the last whole snapshot. Once that replay
would be long for what is left, the rewind is stored whole instead.
"""

import contextlib
from collections.abc import Sequence
from functools import partial

import trio
from attrs import evolve

from bareloop import clock
from bareloop.conversation.history import History
from bareloop.conversation.past import LiveRecords, PastTurn, Rewind, Totals, TurnIndex
from bareloop.conversation.records import Record, Snapshot
from bareloop.errors import ConfigError
from bareloop.protocols import RunningTurn
from bareloop.stores.backend import Claim, IndexUpdate, Write
from bareloop.stores.committer import Committer
from bareloop.stores.encoding import BATCH_BYTES, batches, encode, is_large
from bareloop.stores.reader import Entry, Reader
from bareloop.stores.rows import Damaged

_RECORDS_PER_MESSAGE = 2  # The longest replay that a rewind may leave behind.


class Appender:
    """Appends to a conversation that stands as `entry` says, and whose live records are `live`.

    Records that do not fit together are stored all the same, but end the indexing.
    """

    def __init__(
        self, claim: Claim, entry: Entry, live: list[Record], committer: Committer, reader: Reader
    ) -> None:
        self.claim = claim
        self.entry = entry
        self.live = live
        self._committer = committer
        self._reader = reader
        self._followed: LiveRecords | None = None  # Follows `live`, once a write has needed it.
        self._totals: Totals | None = None  # After the write that was last prepared.

    @classmethod
    async def load(cls, claim: Claim, committer: Committer, reader: Reader) -> "Appender":
        entry = Entry(claim.session_id, claim.row, claim.start, claim.length)
        live = await reader.live(entry, is_final=True)
        if not entry.length:
            entry = entry._replace(totals=Totals())
        else:
            with contextlib.suppress(Damaged):  # Damage before the live records does not stop it.
                entry = await reader.find_indexed(claim.session_id)
        return cls(claim, entry, live, committer, reader)

    async def append(self, records: Sequence[Record]) -> None:
        try:
            write = await self._send_large_texts(await self.prepare(records))
            await self._committer.commit(write)
        except BaseException:
            self._followed = None  # It has run ahead of what is stored.
            raise
        for record in records:
            if isinstance(record, Snapshot):
                self.live.clear()
            self.live.append(record)
        self.claim.start, self.claim.length = write.start, self.claim.length + len(records)
        self.entry = self.entry._replace(
            start=write.start, length=self.claim.length, totals=self._totals
        )

    async def prepare(self, records: Sequence[Record]) -> Write:
        stored: Sequence[Record | Rewind] = records
        update = self._totals = None
        if self.entry.totals is not None:
            with contextlib.suppress(ValueError):
                stored, update = await self._index(self.entry.totals, records)
        job = partial(encode, stored, first := self.entry.length)
        rows, pieces = await self._reader.in_thread(job) if is_large(stored) else job()
        snapshots = [at for at, each in enumerate(stored, first) if isinstance(each, Snapshot)]
        start = max(snapshots, default=self.entry.start)
        return Write(self.claim, rows, start, list(pieces.values()), update)

    async def _index(
        self, totals: Totals, records: Sequence[Record]
    ) -> tuple[list[Record | Rewind], IndexUpdate]:
        """What to store for the records, and what they add to the index."""
        self._followed = self._followed or LiveRecords(self.live)
        index, stored = TurnIndex(totals, self._followed), []
        for position, given in enumerate(records, self.entry.length):
            stored.append(record := _abbreviate(given, position, index))
            while index.needs_earlier_runs(record):
                first = max(2 * index.known_from - totals.turns - 1, 0)  # Twice as many each time.
                index.runs[:0] = (await self._reader.runs(self.entry, first, index.known_from)).runs
                index.known_from = first
            index.apply(position, record)
        update = IndexUpdate.of(index, self.entry.length + len(records))
        self._totals = index.totals
        return stored, update

    async def _send_large_texts(self, write: Write) -> Write:
        """Store them first, a batch to a commit, so that other conversations write in between."""
        if write.size < BATCH_BYTES:
            return write
        pieces = {piece.digest: piece for piece in write.pieces}
        for batch in batches(pieces):
            known = await self._reader.texts(self.entry, batch, "position")
            if new := [pieces[digest] for digest in batch if digest not in known]:
                await self._committer.commit(Write(self.claim, (), self.entry.start, new))
        return write._replace(pieces=())


def stamped(records: Sequence[Record]) -> list[Record]:
    """The records, each with a time."""
    for record in records:
        if not isinstance(record, Record):
            raise ConfigError(f"a journal stores records, not a {type(record).__name__}")
    return [record if record.at else evolve(record, at=clock.now()) for record in records]


def _abbreviate(record: Record, position: int, index: TurnIndex) -> Record | Rewind:
    if isinstance(record, Snapshot) and record.reason == "rewound":
        kept, replayed = len(record.messages), position + 1 - index.totals.start
        if replayed <= _RECORDS_PER_MESSAGE * kept and index.live.begin_with(record.messages):
            return index.live.abbreviate(record)
    return record


class StoredJournal:
    """A `SharedJournal`. It holds the live records, and forgets them at each snapshot."""

    def __init__(self, appender: Appender, reader: Reader) -> None:
        self._appender = appender
        self._claim = appender.claim
        self._reader = reader
        self._appending = trio.Lock()

    def __repr__(self) -> str:
        return f"<journal of {self.session_id!r}>"

    @property
    def session_id(self) -> str:
        return self._claim.session_id

    @property
    def position(self) -> int:
        """How many records the conversation holds in all."""
        return self._claim.length

    def load(self) -> Sequence[Record]:
        self._claim.check()
        return tuple(self._appender.live)

    async def append(self, records: Sequence[Record], /) -> None:
        records = stamped(records)
        async with self._appending:
            self._claim.check()
            await self._appender.append(records)

    async def before(self, turn_id: str) -> History:
        """The live history as it stood before that turn, even if a summary has replaced it since.

        An unknown or rewound turn is a `ConfigError`.
        """
        earlier, more = await self._reader.before(await self._indexed(), turn_id)
        live = await self._reader.live(earlier)
        return await self._reader.history(earlier, [*live, *more])

    async def turns(self, before: int | None = None, limit: int | None = 20) -> list[PastTurn]:
        """The last turns with a number below `before`, the oldest first, compacted or not."""
        return await self._reader.turns(await self._indexed(), before, limit)

    def attach(self, turn: RunningTurn | None, /) -> None:
        self._claim.attach(turn)

    async def _indexed(self) -> Entry:
        self._claim.check()
        return await self._reader.indexed(self._appender.entry)
