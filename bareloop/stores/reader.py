"""Stored conversations, read without owning them.

Records, texts and the runs of the index are only ever added. So a read needs no lock: it takes a
conversation's `Entry` once, and ignores whatever lies beyond that entry's length.

An earlier release stored no index. Whoever first needs it for such a conversation builds it from
all the records and stores it, which any number of processes may do at once.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import trio
from attrs import evolve, field, frozen

from bareloop.conversation.history import History, Status
from bareloop.conversation.messages import Message, StopReason, ToolResult, Usage
from bareloop.conversation.past import (
    LiveRecords,
    PastTurn,
    Rewind,
    Run,
    Totals,
    TurnFold,
    TurnIndex,
    find_run,
    standing_runs,
    turn_key,
)
from bareloop.conversation.records import (
    CallFinished,
    MessageAdded,
    Record,
    Snapshot,
    TurnClosed,
)
from bareloop.conversation.waits import PendingCall
from bareloop.errors import ConfigError
from bareloop.events import Event
from bareloop.replay import events_of
from bareloop.stores.backend import Backend, IndexUpdate, Statements
from bareloop.stores.committer import Committer
from bareloop.stores.encoding import ParsedRow, batches, decode, decode_totals, parse
from bareloop.stores.export import Export
from bareloop.stores.rows import KNOWN, UNSETTLED, damaged, decode_json, key_of
from bareloop.support import require_number
from bareloop.tools.context import read_state

T = TypeVar("T")
Apply = Callable[[int, Record | Rewind], None]

_PAGE = 500  # Rows for each statement, so that a long conversation lets other work through.
_QUICK_BYTES = 10_000  # Less is quicker to decode at once than in a thread.

_FIND = f"""
SELECT id, start, length, metadata, indexed_to, totals,
    EXISTS (SELECT 1 FROM bareloop_records WHERE conversation = c.id AND position = length)
FROM bareloop_conversations AS c
WHERE key = ? AND ({KNOWN} OR EXISTS (SELECT 1 FROM bareloop_submissions WHERE conversation = c.id))
"""
_RECORDS = """
SELECT position, checksum, data FROM bareloop_records
WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position
"""
# Adding zero keeps a database on the index that the other condition is for.
_RUNS = """
SELECT position, number, said, is_first, turn_key, totals, (
    SELECT min(position) FROM bareloop_turns
    WHERE conversation = run.conversation AND position > run.position
)
FROM bareloop_turns AS run
WHERE conversation = ? AND number >= ? AND number <= ? AND position + 0 < ?
"""
_RUNS_WITH_ID = """
SELECT number, position FROM bareloop_turns
WHERE conversation = ? AND turn_key = ? AND position < ? ORDER BY position DESC LIMIT ?
"""
_ADD_RUN = """
INSERT INTO bareloop_turns SELECT id, ?, ?, ?, ?, ?, ? FROM bareloop_conversations WHERE id = ?
ON CONFLICT DO NOTHING
"""
_SET_TOTALS = """
UPDATE bareloop_conversations SET indexed_to = ?, totals = ?, waiting = ?, deadline = ?
WHERE id = ? AND indexed_to < ? AND length >= ?
"""


@frozen(kw_only=True)
class Transcript:
    """A conversation as `Store.read` found it.

    `messages` is all that was said, with compaction undone and rewinds applied. A reply that is
    still streaming is not among them. `status` and `pending` are as on a loop. While the last reply
    has unanswered calls, `results` has those of its other calls. `ending` says how the last turn
    ended, if it has. `usage` is all that was spent, also on turns that were rewound.
    """

    session_id: str
    messages: tuple[Message, ...] = field(repr=lambda messages: f"<{len(messages)} messages>")
    status: Status
    pending: tuple[PendingCall, ...]
    results: tuple[ToolResult, ...] = field(repr=False)
    ending: TurnClosed | None = field(repr=False)
    usage: Usage
    metadata: dict[str, Any] = field(hash=False)
    _states: dict[str, Any] = field(factory=dict, hash=False, repr=False)

    def state(self, cls: type[T], /) -> T:
        """A copy of the conversation's `State` of this class."""
        return read_state(cls, self._states)


@frozen(kw_only=True, eq=False)
class Head:
    """Where a conversation stands, without its past. Most fields are as in a `Transcript`.

    `position` counts its records, and `turns` its turns. Of `history`, rely only on the open calls
    and on the last turn's options and ending.
    """

    position: int
    turns: int
    status: Status
    pending: tuple[PendingCall, ...]
    ending: TurnClosed | None
    usage: Usage
    metadata: dict[str, Any]
    history: History


class Page(NamedTuple):
    """Some consecutive turns, the oldest first, and their conversation at the same instant."""

    head: Head
    turns: list[PastTurn]


class Entry(NamedTuple):
    """A conversation at one instant. `totals` is None if the index does not cover its records."""

    session_id: str
    row: int
    #: The position of its last whole snapshot.
    start: int
    length: int
    metadata: str = "{}"
    totals: Totals | None = None


class Runs(NamedTuple):
    """Standing runs, the count of messages at their end, and where each one's records stop."""

    runs: list[Run]
    said: float
    stops: dict[int, int]


class Reader:
    """Reads turns, pages of them and whole conversations. An unknown id is a `ConfigError`."""

    def __init__(
        self, backend: Backend, committer: Committer, check_open: Callable[[], None]
    ) -> None:
        self._backend = backend
        self._committer = committer
        self._check_open = check_open
        # Under the GIL, more threads would only slow trio's down. Two let a short job pass a long.
        self._threads = trio.CapacityLimiter(2)

    # By the id of a conversation

    async def head(self, session_id: str) -> Head:
        """It costs what the last turn costs."""
        return await self._head(*await self._find_with_turn(session_id))

    async def page(
        self, session_id: str, before: int | None = None, limit: int | None = 20
    ) -> Page:
        """The last `limit` turns with a number below `before`. None means all, for either."""
        entry, is_running = await self._find_with_turn(session_id)
        return Page(await self._head(entry, is_running), await self.turns(entry, before, limit))

    async def turn(self, session_id: str, turn_id: str) -> PastTurn | None:
        """The latest turn that began or went on under this id, even if it was rewound since."""
        entry = await self.find_indexed(session_id)
        found = await self._backend.read(
            _RUNS_WITH_ID, entry.row, turn_key(turn_id), entry.length, 1
        )
        if not found:
            return None
        [(number, position)] = found
        runs = await self.runs(entry, number, number + 1)
        if rewound := all(run.position != position for run in runs.runs):
            then, stops = await self._read_runs(entry, number, number, position + 1)
            runs = Runs(then, math.inf, stops)
        [turn] = await self._fold_runs(entry, runs)
        turn.rewound = rewound
        return turn

    async def records(self, session_id: str, since: int) -> list[tuple[int, Record | Rewind]]:
        """The records from a position on, each with its own. Snapshots lack their messages."""
        entry, records = await self.find(session_id), list[tuple[int, Record | Rewind]]()
        await self._fold(entry, since, entry.length, lambda *each: records.append(each), whole=())
        return records

    async def transcript(self, session_id: str) -> Transcript:
        entry, is_running = await self._find_with_turn(session_id)
        head, messages, states = await self._head(entry, is_running), [], {}
        for first in range(0, head.turns, _PAGE):  # Only one page of turns is in memory at a time.
            for turn in await self._fold_runs(entry, await self.runs(entry, first, first + _PAGE)):
                messages += turn.messages
                states.update(turn.history.states)
        lasts = (call.last for call in head.history.calls.values())
        return Transcript(
            session_id=session_id,
            messages=tuple(messages),
            status=head.status,
            pending=head.pending,
            results=tuple(last.result for last in lasts if isinstance(last, CallFinished)),
            ending=head.ending,
            usage=head.usage,
            metadata=head.metadata,
            states=states,
        )

    async def export(self, session_id: str) -> list[Record]:
        entry, export = await self.find(session_id), Export()
        await self._fold(entry, 0, entry.length, export.apply)
        return export.records

    def describe(self, session_id: str) -> str:
        return f"conversation {session_id!r} in {self._backend.where}"

    def unknown(self, session_id: str) -> ConfigError:
        return ConfigError(f"there is no {self.describe(session_id)}; list() shows what there is")

    # Entries

    async def find(self, session_id: str) -> Entry:
        self._check_open()
        if not (rows := await self._backend.read(_FIND, key_of(session_id))):
            raise self.unknown(session_id)
        [(row, start, length, metadata, indexed_to, totals, has_more)] = rows
        what = self.describe(session_id)
        has_more = has_more and indexed_to != UNSETTLED
        if not isinstance(start, int) or not isinstance(length, int) or has_more:
            raise damaged(what, "its entry does not match its records")
        if length and indexed_to != length:
            return Entry(session_id, row, start, length, metadata)
        totals = decode_totals(totals, what) if length else Totals()
        return Entry(session_id, row, start, length, metadata, totals)

    async def find_indexed(self, session_id: str) -> Entry:
        return await self.indexed(await self.find(session_id))

    async def indexed(self, entry: Entry) -> Entry:
        """The entry with its totals, after building the index if that is missing."""
        if entry.totals is not None:
            return entry
        index = TurnIndex(Totals(), LiveRecords())
        await self._fold(entry, 0, entry.length, index.apply)
        update = await self._work(entry, True, IndexUpdate.of, index, entry.length)
        statements: list[tuple[str, Sequence[object]]] = [
            (_ADD_RUN, (*run, entry.row)) for run in update.runs
        ]
        statements.append((_SET_TOTALS, (*update[1:], entry.row, entry.length, entry.length)))
        for at in range(0, len(statements), _PAGE):
            await self._committer.change(Statements(statements[at : at + _PAGE]))
        return entry._replace(totals=index.totals)

    async def _find_with_turn(self, session_id: str) -> tuple[Entry, bool]:
        # A turn that begins or ends between two looks must not pass for one that crashed.
        entry = await self.find(session_id)
        while not (is_running := await self._backend.in_turn(entry.row)):
            earlier, entry = entry, await self.find(session_id)
            if (entry.row, entry.length) == (earlier.row, earlier.length):
                break
        return await self.indexed(entry), is_running

    async def _head(self, entry: Entry, is_running: bool) -> Head:
        totals, history = _totals(entry), (await self._tail(entry))[1]
        has_ended = history.ending is not None and not history.queued
        is_running = is_running and (self._backend.sees_endings or not has_ended)
        what = f"the metadata of {self.describe(entry.session_id)}"
        return Head(
            position=entry.length,
            turns=totals.turns,
            status=Status.RUNNING if is_running else history.status,
            pending=history.pending,
            ending=None if is_running else history.ending,
            usage=totals.usage,
            metadata=decode_json(entry.metadata, what),
            history=history,
        )

    async def _tail(self, entry: Entry) -> tuple[list[Record], History]:
        """The records from the last prompt, snapshot or rewind on, and what they lead to."""
        records, history = list[Record](), History()

        def apply(position: int, record: Record | Rewind) -> None:
            records.append(record.rest if isinstance(record, Rewind) else record)
            history.apply(records[-1])

        await self._fold(entry, _totals(entry).tail, entry.length, apply)
        return records, history

    # Turns

    async def turns(self, entry: Entry, before: int | None, limit: int | None) -> list[PastTurn]:
        require_number("before", before, whole=True, optional=True)
        require_number("limit", limit, whole=True, optional=True)
        count = _totals(entry).turns
        end = count if before is None else min(before, count)
        turns = []
        for first in range(0 if limit is None else max(end - limit, 0), end, _PAGE):
            runs = await self.runs(entry, first, min(first + _PAGE, end))
            turns += await self._fold_runs(entry, runs)
        return turns

    async def runs(self, entry: Entry, first: int, end: int) -> Runs:
        """Those of the turns that are numbered from `first` and below `end`."""
        totals = _totals(entry)
        runs, stops = await self._read_runs(entry, first, end, entry.length)
        runs = [run for run in runs if run.number < totals.turns and run.said <= totals.said]
        said = next((run.said for run in runs if run.number == end), totals.said)
        runs = [run for run in runs if run.number < end]
        if [run.number for run in runs if run.is_first] != [*range(first, min(end, totals.turns))]:
            raise await self._missing(entry, "its index lacks a turn")
        return Runs(runs, said, stops)

    async def _read_runs(
        self, entry: Entry, first: int, last: int, length: int
    ) -> tuple[list[Run], dict[int, int]]:
        """The runs of these turns as they stood after `length` records, and where they stop."""
        what, runs, stops = self.describe(entry.session_id), [], {}
        for row in await self._backend.read(_RUNS, entry.row, first, last, length):
            position, number, said, is_first, key, totals, stop = row
            if not all(isinstance(each, int) for each in (position, number, said, stop or 0)):
                raise damaged(what, "its index is unreadable")
            runs.append(
                Run(position, number, said, bool(is_first), key, decode_totals(totals, what))
            )
            stops[position] = min(stop or entry.length, entry.length)
        return standing_runs(sorted(runs, key=lambda run: run[:3])), stops

    async def _fold_runs(self, entry: Entry, runs: Runs) -> list[PastTurn]:
        spans: list[list[int]] = []
        for run in runs.runs:
            # To read a few records in vain is cheaper than another query.
            if not spans or run.position > spans[-1][1] + 10:
                spans.append([run.position, 0])
            spans[-1][1] = runs.stops[run.position]
        fold, beginnings = TurnFold(runs.runs, runs.said), {run.position for run in runs.runs}
        for start, stop in spans:
            await self._fold(entry, start, stop, fold.apply, whole=beginnings)
        return fold.turns

    # The live state, now or before a turn

    async def live(self, entry: Entry, *, is_final: bool = False) -> list[Record]:
        """The records from the last snapshot or rewind on. If `is_final`, no others may follow."""
        live = LiveRecords()

        def apply(position: int, record: Record | Rewind) -> None:
            if 0 < position == entry.start and not isinstance(record, Snapshot):
                raise ValueError(f"record {position} should be a snapshot")
            if position == entry.length:
                raise ValueError("its entry does not match its records")
            live.apply(record)

        if entry.start and entry.start >= entry.length:
            raise damaged(self.describe(entry.session_id), f"record {entry.start} is missing")
        await self._fold(entry, entry.start, entry.length + is_final, apply)
        return live.records()

    async def history(self, entry: Entry, records: Sequence[Record]) -> History:
        return await self._work(entry, True, History, records)

    async def before(self, entry: Entry, turn_id: str) -> tuple[Entry, list[Record]]:
        """The conversation as it stood before a turn: some of its records, and more to follow."""
        run, stop = await self._find_run(entry, turn_id)
        following: list[Record | Rewind] = []
        stop = run.position + 1 if run.is_first else stop
        await self._fold(entry, run.position, stop, lambda _, each: following.append(each))
        if isinstance(seed := following[0], Snapshot) or not run.position:
            messages = seed.messages[: run.said] if isinstance(seed, Snapshot) else ()
            nothing = entry._replace(start=0, length=0, totals=Totals())
            return nothing, [Snapshot("seeded", messages)]
        # A turn that only resumed another begins with its first message, after the calls it ran.
        more: list[Record] = []
        for record in following:
            if isinstance(record, Snapshot) and record.reason == "checkpoint":
                continue  # It may fall between two of those calls, and it changes nothing.
            if isinstance(record, MessageAdded | Snapshot | Rewind):
                break
            more.append(record)
        return entry._replace(start=run.before.start, length=run.position, totals=run.before), more

    async def _find_run(self, entry: Entry, turn_id: str) -> tuple[Run, int]:
        """The standing run with which a turn id begins, and where it stops."""
        if not isinstance(turn_id, str):
            raise ConfigError(f"a turn id is a string, not a {type(turn_id).__name__}")
        values = entry.row, turn_key(turn_id), entry.length, 2**62
        for number in dict.fromkeys(
            row[0] for row in await self._backend.read(_RUNS_WITH_ID, *values)
        ):
            runs = await self.runs(entry, number, number + 1)
            if run := find_run(runs.runs, runs.said, turn_id):
                return run, runs.stops[run.position]
        raise ConfigError(
            f"{self.describe(entry.session_id)} has no turn {turn_id!r}, or it was rewound; "
            "use the turn_id of one of the messages that store.read gives"
        )

    async def to_fork(
        self, entry: Entry, before: str | None
    ) -> tuple[Entry, list[Record], list[Record]]:
        """What a fork copies, enough of its last records to add more, and those that it adds."""
        more: list[Record] = []
        if before is not None:
            entry, more = await self.before(entry, before)
        live, history = await self._tail(entry)
        for record in more:
            history.apply(record)
        if before is None:
            more = history.forking()
        elif history.queued:  # This steering was for the turn that is dropped.
            live = await self.live(entry)
            history = await self.history(entry, [*live, *more])
            more.append(history.rewound(len(history.messages)))
        elif history.status is not Status.IDLE:
            more.append(TurnClosed(None, StopReason.STOPPED))  # Idle, as after a rewind.
        return entry, live, more

    # Rows

    async def _fold(
        self, entry: Entry, at: int, stop: int, apply: Apply, whole: Collection[int] | None = None
    ) -> None:
        """Apply the records from `at` and below `stop`. `whole` is as for `parse`."""
        what = self.describe(entry.session_id)

        def take(page: list[ParsedRow], pieces: dict[str, bytes]) -> None:
            for row in page:
                apply(row.position, decode(row, pieces, what))

        while at < stop:
            end = min(at + _PAGE, stop)
            rows = await self._backend.read(_RECORDS, entry.row, at, end)
            if absent := set(range(at, min(end, entry.length))) - {row[0] for row in rows}:
                raise await self._missing(entry, f"record {min(absent)} is missing")
            is_large = sum(len(str(data)) for _, _, data in rows) > _QUICK_BYTES
            page = await self._work(entry, is_large, parse, rows, what, whole)
            wanted = {
                digest: None for row in page for _, digests in row.texts for digest in digests
            }
            pieces: dict[str, bytes] = {}
            for batch in batches(wanted):
                pieces |= await self.texts(entry, batch, "data")
            if len(pieces) < len(wanted):
                raise await self._missing(entry, f"a text of the records from {at} on is missing")
            await self._work(entry, is_large or bool(pieces), take, page, pieces)
            at = end

    async def texts(self, entry: Entry, digests: Sequence[str], column: str) -> dict[str, Any]:
        """One column of the pieces that are stored under any of these digests."""
        query = (
            f"SELECT digest, {column} FROM bareloop_texts "
            f"WHERE conversation = ? AND digest IN ({', '.join('?' * len(digests))})"
        )
        return dict(await self._backend.read(query, entry.row, *digests))

    async def _missing(self, entry: Entry, how: str) -> Exception:
        now = await self.find(entry.session_id)
        if now.row != entry.row or not now.length:
            return self.unknown(entry.session_id)  # It was deleted meanwhile.
        return damaged(self.describe(entry.session_id), how)

    async def _work(
        self, entry: Entry, is_large: bool, job: Callable[..., T], *values: object
    ) -> T:
        try:
            return await self.in_thread(job, *values) if is_large else job(*values)
        except ValueError as exc:
            raise damaged(self.describe(entry.session_id), exc) from None

    async def in_thread(self, job: Callable[..., T], *values: object) -> T:
        return await trio.to_thread.run_sync(job, *values, limiter=self._threads)


def events_in(turn: PastTurn) -> Iterator[Event]:
    """The events of a turn's records, with each reply's deltas whole."""
    history, turn_id = History(), turn.turn_id or ""
    for position, record in turn.records:
        events = events_of(record, history, deltas=True)
        if not isinstance(record, Snapshot):
            history.apply(record)
        for event in events:
            yield evolve(event, turn_id=turn_id, round=history.turn.rounds, position=position)


def _totals(entry: Entry) -> Totals:
    assert entry.totals is not None
    return entry.totals
