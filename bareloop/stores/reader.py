"""Stored records, read without owning them. They are never changed, so no read needs a lock."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import trio
from attrs import field, frozen

from bareloop.conversation.history import History, Status
from bareloop.conversation.messages import Message, StopReason, ToolCall, ToolResult, Usage
from bareloop.conversation.past import Past, Replay, Rewind, turn_start
from bareloop.conversation.records import (
    CallFinished,
    CallResolved,
    MessageAdded,
    Record,
    Snapshot,
    TurnClosed,
)
from bareloop.errors import ConfigError
from bareloop.stores.backend import Backend, Claim
from bareloop.stores.rewinds import Expansion
from bareloop.stores.rows import KNOWN, damaged, decode, decode_json, key_of

T = TypeVar("T")

_PAGE = 500  # Records per read, so that a long conversation lets other work through.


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
    pending: tuple[ToolCall, ...]
    results: tuple[ToolResult, ...] = field(repr=False)
    ending: TurnClosed | None = field(repr=False)
    usage: Usage
    metadata: dict[str, Any] = field(hash=False)


class Entry(NamedTuple):
    """A conversation at one instant: its row, its last whole snapshot, and its record count."""

    session_id: str
    row: int
    start: int
    length: int
    metadata: str = "{}"

    @classmethod
    def of(cls, claim: Claim) -> "Entry":
        return cls(claim.session_id, claim.row, claim.start, claim.length)


class Reader:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._decoding = trio.CapacityLimiter(1)

    def describe(self, session_id: str) -> str:
        return f"conversation {session_id!r} in {self._backend.where}"

    def unknown(self, session_id: str) -> ConfigError:
        return ConfigError(f"there is no {self.describe(session_id)}; list() shows what there is")

    async def find(self, session_id: str) -> Entry:
        rows = await self._backend.read(
            "SELECT id, start, length, metadata, EXISTS (SELECT 1 FROM bareloop_records "
            "WHERE conversation = id AND position = length) "
            f"FROM bareloop_conversations WHERE key = ? AND ({KNOWN} OR EXISTS "
            "(SELECT 1 FROM bareloop_submissions WHERE conversation = bareloop_conversations.id))",
            key_of(session_id),
        )
        if not rows:
            raise self.unknown(session_id)
        [(row, start, length, metadata, has_more)] = rows
        if not isinstance(start, int) or not isinstance(length, int) or has_more:
            raise damaged(self.describe(session_id), "its entry does not match its records")
        return Entry(session_id, row, start, length, metadata)

    async def live(self, entry: Entry, *, is_final: bool = False) -> list[Record]:
        """The records from the last snapshot or rewind on. If `is_final`, no others may follow."""
        replay, is_first = Replay(), entry.start != 0

        def apply(record: Record | Rewind) -> None:
            nonlocal is_first
            if is_first and not isinstance(record, Snapshot):
                raise ValueError(f"record {entry.start} should be a snapshot")
            is_first = False
            replay.apply(record)

        await self._fold(entry, entry.start, apply, is_final=is_final)
        if is_first:
            raise damaged(self.describe(entry.session_id), f"record {entry.start} is missing")
        return replay.records()

    async def export(self, entry: Entry) -> list[Record]:
        expansion = Expansion()
        await self._fold(entry, 0, expansion.apply)
        return expansion.records

    async def transcript(self, session_id: str) -> Transcript:
        entry, running = await self._find_with_turn(session_id)
        past = Past()
        await self._fold(entry, 0, past.apply)
        history = await self._work(entry, lambda: History(past.live.records()))
        running = running and (self._backend.sees_endings or _is_in_a_turn(history))
        lasts = (call.last for call in history.calls.values())
        return Transcript(
            session_id=session_id,
            messages=tuple(past.messages),
            status=Status.RUNNING if running else history.status,
            pending=history.pending,
            results=tuple(last.result for last in lasts if isinstance(last, CallFinished)),
            ending=None if running else history.ending,
            usage=past.usage,
            metadata=decode_json(entry.metadata, f"the metadata of {self.describe(session_id)}"),
        )

    async def _find_with_turn(self, session_id: str) -> tuple[Entry, bool]:
        # A turn that begins or ends between two looks must not pass for one that crashed.
        entry = await self.find(session_id)
        while not await self._backend.in_turn(entry.row):
            earlier, entry = entry, await self.find(session_id)
            if (entry.row, entry.length) == (earlier.row, earlier.length):
                return entry, False
        return entry, True

    async def before(self, entry: Entry, turn_id: str) -> tuple[Entry, list[Record]]:
        """The conversation as it stood before a turn: some of its records, and more to follow."""
        if not isinstance(turn_id, str):
            raise ConfigError(f"a turn id is a string, not a {type(turn_id).__name__}")
        past, snapshots = Past(), [0]

        def apply(record: Record | Rewind) -> None:
            if isinstance(record, Snapshot):
                snapshots.append(past.length)
            past.apply(record)

        await self._fold(entry, 0, apply)
        if (index := turn_start(past.messages, turn_id)) is None:
            raise ConfigError(
                f"{self.describe(entry.session_id)} has no turn {turn_id!r}, or it was rewound; "
                "use the turn_id of one of the messages that store.read gives"
            )
        if not (length := past.positions[index]):
            seed = Snapshot("seeded", tuple(past.messages[:index]))
            return entry._replace(start=0, length=0), [seed]
        start = snapshots[bisect_left(snapshots, length) - 1]
        return entry._replace(start=start, length=length), []

    async def history(self, entry: Entry, more: list[Record]) -> History:
        records = await self.live(entry)
        return await self._work(entry, lambda: History([*records, *more]))

    async def to_fork(self, entry: Entry, before: str | None) -> tuple[Entry, list[Record]]:
        """The records that a fork copies, and those that it then adds."""
        if before is not None:
            entry, more = await self.before(entry, before)
            history = await self.history(entry, more)
            if history.queued:  # This steering was for the turn that is dropped.
                more.append(Snapshot("rewound", tuple(history.messages)))
            elif history.status is not Status.IDLE:
                more.append(TurnClosed(None, StopReason.STOPPED))  # Idle, as after a rewind.
            return entry, more
        records: list[Record] = []  # From the last message on, which may have open calls.

        def apply(record: Record | Rewind) -> None:
            if isinstance(record, MessageAdded | Snapshot | Rewind):
                records.clear()
            if not isinstance(record, Rewind):
                records.append(record)

        await self._fold(entry, entry.start, apply)
        history = await self._work(entry, History, records)
        # An approval is for one run, so in the copy those calls wait for their own.
        lasts = (call.last for call in history.calls.values())
        unused = {id(last) for last in lasts if isinstance(last, CallResolved) and not last.result}
        first = next((at for at, each in enumerate(records) if id(each) in unused), len(records))
        more = [each for each in records[first:] if id(each) not in unused]
        return entry._replace(length=entry.length - len(records) + first), more

    async def _fold(
        self,
        entry: Entry,
        at: int,
        apply: Callable[[Record | Rewind], None],
        *,
        is_final: bool = False,
    ) -> None:
        query = (
            "SELECT position, checksum, data FROM bareloop_records "
            "WHERE conversation = ? AND position >= ? AND position < ? ORDER BY position"
        )
        what = self.describe(entry.session_id)

        def take(page: list[Any], first: int) -> None:
            for record in decode(page, first, what):
                apply(record)

        bound = entry.length + is_final  # One further, to see a record that should not be there.
        while at < bound:
            end = min(at + _PAGE, bound)
            if page := await self._backend.read(query, entry.row, at, end):
                await self._work(entry, take, page, at)
            if (found := at + len(page)) > entry.length:
                raise damaged(what, "its entry does not match its records")
            if found < min(end, entry.length):
                if (await self.find(entry.session_id)).row != entry.row:
                    raise self.unknown(entry.session_id)  # It was deleted meanwhile.
                raise damaged(what, f"record {found} is missing")
            at = end

    async def _work(self, entry: Entry, job: Callable[..., T], *arguments: object) -> T:
        try:
            return await trio.to_thread.run_sync(job, *arguments, limiter=self._decoding)
        except ValueError as exc:
            raise damaged(self.describe(entry.session_id), exc) from None


def _is_in_a_turn(history: History) -> bool:
    """Whether the records show a turn that has begun and not ended."""
    return history.ending is None or bool(history.queued)
