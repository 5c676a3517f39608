"""A runner's queue: the turns that were asked for, and how each of them ended.

No call here needs to own the conversation, so any process can submit or cancel. A change is
durable when it returns, and one that is cancelled may still be made. Beside its request and its
ending, which are the runner's JSON, a row has these columns:

- `due` is the time before which it must not run, or 0.
- `tries` counts how often it has begun. `begin` and `finish(unless_begun=True)` change the same
  row, so of a start and a cancel that race, exactly one wins.
- `held` is the length of the journal at which it was found to be behind calls that wait.
- `cancel` and `notes` are for whoever runs it next, and `outline` is for listing the line.

Every query is served by an index of the rows without an ending, so neither the past nor a sleeping
conversation adds to its cost. `Store.delete` erases a conversation's submissions.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import trio
from attrs import field, frozen

from bareloop.errors import ConfigError, SessionError
from bareloop.stores.backend import Backend, Statements
from bareloop.stores.committer import Committer
from bareloop.stores.rows import (
    MAX_WRITE_BYTES,
    damaged,
    decode_id,
    decode_json,
    encode_id,
    encode_json,
    key_of,
)

Json = Mapping[str, Any]
State = Literal["begun", "ready", "held", "scheduled"]

_OF = "conversation = (SELECT id FROM bareloop_conversations WHERE key = ?)"
_ONE = f"{_OF} AND turn_key = ?"
_OPEN = "FROM bareloop_submissions WHERE conversation = c.id AND ending IS NULL"
#: The id of a row that is never in line, and says where a conversation runs. A fork inherits it.
HOME = "bareloop-home"
_BATCH = 500
POLL_EVERY = 0.25
_NEVER = float(2**62)


@frozen
class SubmissionRow:
    """A turn that was asked for. `ending` is None until it has one."""

    turn_id: str
    data: dict[str, Any] = field(repr=False, hash=False)
    ending: dict[str, Any] | None = field(repr=False, hash=False)
    cancel: dict[str, Any] | None = field(repr=False, hash=False)
    notes: dict[str, Any] = field(repr=False, hash=False)


class Waiting(NamedTuple):
    """A turn without an ending. Its outline is empty if that is damaged."""

    turn_id: str
    state: State
    due: float
    outline: dict[str, Any]


class Submissions:
    """Each conversation's submitted turns: `store.submissions`."""

    def __init__(
        self, backend: Backend, committer: Committer, check_open: Callable[[], None]
    ) -> None:
        self._backend = backend
        self._committer = committer
        self._check_open = check_open
        self.changes = Changes(self._fingerprints)

    # One turn

    async def add(
        self,
        session_id: str,
        turn_id: str,
        data: Json,
        *,
        outline: Json | None = None,
        due: float = 0,
        ending: Json | None = None,
        most: int = 2**31,
    ) -> bool:
        """Put a turn in line. One that comes with an `ending` is only kept.

        False, with nothing changed, if the conversation has that id, or if it has `most` turns in
        line. A timer counts only once it has begun.
        """
        key, turn_key = _keys(session_id, turn_id)
        now = self._backend.now
        conversation = (
            "INSERT INTO bareloop_conversations (key, name, created, updated) "
            f"SELECT ?, ?, {now}, {now} "
            "WHERE NOT EXISTS (SELECT 1 FROM bareloop_conversations WHERE key = ?) "
            "ON CONFLICT DO NOTHING",
            (key, encode_id(session_id), key),
        )
        has_room = f"(SELECT count(*) {_OPEN} AND (due = 0 OR tries > 0)) < ?"
        texts = _encode(data), _encode(outline), _encode(ending)
        submission = (
            "INSERT INTO bareloop_submissions "
            "(conversation, turn_key, turn_id, submission, outline, ending, due) "
            "SELECT id, ?, ?, ?, ?, ?, ? FROM bareloop_conversations AS c "
            f"WHERE key = ? AND {has_room} {self._backend.hold} ON CONFLICT DO NOTHING",
            (turn_key, encode_id(turn_id), *texts, float(due), key, most),
        )
        is_refused = (
            f"SELECT 1 FROM bareloop_conversations AS c WHERE key = ? AND (NOT {has_room} OR "
            "EXISTS (SELECT 1 FROM bareloop_submissions "
            "WHERE conversation = c.id AND turn_key = ?))"
        )
        while not await self._change(conversation, submission):
            if await self._read(is_refused, key, most, turn_key):
                return False  # Otherwise a delete or an ending came in between.
        return True

    async def get(
        self, session_id: str, turn_id: str, *, whole: bool = True
    ) -> SubmissionRow | None:
        """The turn with that id. Unless it is wanted `whole`, its data may be only its outline."""
        data = "submission" if whole else "coalesce(outline, submission)"
        query = f"SELECT {data}, ending, cancel, notes FROM bareloop_submissions WHERE {_ONE}"
        if not (rows := await self._read(query, *_keys(session_id, turn_id))):
            return None
        data, ending, cancel, notes = (self._decode(text) for text in rows[0])
        return SubmissionRow(turn_id, data, ending, cancel, notes or {})

    async def status(
        self, session_id: str, turn_id: str
    ) -> tuple[Literal["unknown", "open", "ended"], dict[str, Any] | None]:
        """Whether there is such a turn, and its ending. This works even if its data is damaged."""
        query = f"SELECT ending FROM bareloop_submissions WHERE {_ONE}"
        if not (rows := await self._read(query, *_keys(session_id, turn_id))):
            return "unknown", None
        ending = self._decode(rows[0][0])
        return "open" if ending is None else "ended", ending

    async def begin(self, session_id: str, turn_id: str, notes: Json) -> bool:
        """Count a try. False if the turn is unknown, or has an ending that is not empty."""
        change = "tries = tries + 1, held = NULL, due = 0, notes = ?"
        where = "coalesce(ending, '{}') = '{}'"
        return await self._update(session_id, turn_id, change, where, _encode(notes))

    async def postpone(
        self, session_id: str, turn_id: str, *, notes: Json, until: float | None = None
    ) -> None:
        """Leave a turn that has begun for a later try, which a cancel brings forward."""
        change = "notes = ?, due = CASE WHEN cancel IS NULL THEN ? ELSE 0 END"
        await self._update(session_id, turn_id, change, "TRUE", _encode(notes), float(until or 0))

    async def hold(self, session_id: str, turn_id: str, position: int) -> None:
        """Hold a turn, and those held earlier, for as long as the journal has this length."""
        update = (
            f"UPDATE bareloop_submissions SET held = ? WHERE {_OF} AND ending IS NULL "
            "AND (turn_key = ? OR held IS NOT NULL)"
        )
        await self._change((update, (position, *_keys(session_id, turn_id))))

    async def request_cancel(self, session_id: str, turn_id: str, cancel: Json) -> bool:
        """Keep the first cancel for whoever runs the turn. False if it has ended or is unknown."""
        change = "cancel = coalesce(cancel, ?), due = 0, held = NULL"
        return await self._update(session_id, turn_id, change, "ending IS NULL", _encode(cancel))

    async def finish(
        self,
        session_id: str,
        turn_id: str,
        ending: Json,
        *,
        data: Json | None = None,
        unless_begun: bool = False,
    ) -> bool:
        """Give a turn its ending, and perhaps less `data` to keep.

        False, with nothing changed, if it has an ending or is unknown.
        """
        change = "ending = ?, submission = coalesce(?, submission), outline = NULL, notes = NULL"
        where = "ending IS NULL AND tries = 0" if unless_begun else "ending IS NULL"
        values = _encode(ending), _encode(data)
        return await self._update(session_id, turn_id, change, where, *values)

    # One conversation

    async def position(self, session_id: str) -> int:
        """How many records its journal holds."""
        query = "SELECT length FROM bareloop_conversations WHERE key = ?"
        rows = await self._read(query, key_of(session_id))
        return int(rows[0][0]) if rows else 0

    async def is_left_at(self, session_id: str, position: int) -> bool:
        """Whether its journal holds this many records, and nobody has it open."""
        query = (
            "SELECT 1 FROM bareloop_conversations AS c WHERE key = ? "
            f"AND CASE WHEN length = ? THEN NOT {self._backend.is_owned('c')} ELSE false END"
        )
        return bool(await self._read(query, key_of(session_id), position))

    async def line(self, session_id: str, now: float, *, scheduled: bool = True) -> list[Waiting]:
        """The turns without an ending, in the order in which they would run."""
        rows = await self._read(
            "SELECT turn_id, due, tries, held = length, coalesce(outline, submission) "
            "FROM bareloop_submissions JOIN bareloop_conversations ON id = conversation "
            "WHERE key = ? AND ending IS NULL AND (due <= ? OR tries > 0) ORDER BY arrival",
            key_of(session_id),
            _NEVER if scheduled else now,
        )
        line = []
        for name, due, tries, is_held, text in rows:
            state: State = "held" if is_held else "scheduled" if due > now else "ready"
            outline = {}
            with contextlib.suppress(SessionError):
                outline = self._decode(text)
            line.append(Waiting(decode_id(name), "begun" if tries else state, due, outline))
        # Timers take the places of their arrivals, but among themselves they go by their times.
        timers = iter(sorted((each for each in line if each.due), key=lambda each: each.due))
        line = [next(timers) if each.due else each for each in line]
        return sorted(line, key=lambda each: ("begun", "ready", "held", "scheduled").index(each[1]))

    async def clear_deadline(self, session_id: str, position: int) -> None:
        """Leave it out of `overdue` until its journal changes, since its wake is in line."""
        update = "UPDATE bareloop_conversations SET deadline = NULL WHERE key = ? AND length = ?"
        await self._change((update, (key_of(session_id), position)))

    # All conversations

    async def overdue(self, now: float) -> list[tuple[str, int]]:
        """Some unowned conversations with a wait whose time is up, and their positions."""
        rows = await self._read(
            "SELECT name, length FROM bareloop_conversations AS c WHERE deadline <= ? "
            f"AND NOT {self._backend.is_owned('c')} ORDER BY deadline LIMIT {_BATCH}",
            now,
        )
        return [(decode_id(name), length) for name, length in rows]

    async def ready(self, now: float) -> list[str]:
        """The unowned conversations with a turn that can run, the longest waiting first."""
        # The inner ORDER BY and LIMIT make both databases use the index by time, and skip timers.
        rows = await self._read(
            "SELECT name FROM (SELECT conversation AS row_id, min(arrival) AS since FROM "
            "(SELECT conversation, arrival FROM bareloop_submissions WHERE ending IS NULL "
            "AND held IS NULL AND due <= ? ORDER BY due LIMIT 2000000000) AS turns "
            "GROUP BY conversation) AS lines JOIN bareloop_conversations AS c ON c.id = row_id "
            f"WHERE NOT EXISTS (SELECT 1 {_OPEN} AND tries > 0 AND due > ?) "
            f"AND NOT {self._backend.is_owned('c')} ORDER BY since",
            now,
            now,
        )
        return [decode_id(name) for (name,) in rows]

    async def released(self) -> list[str]:
        """The conversations whose journal has changed since a turn was held. It reads all held."""
        rows = await self._read(
            "SELECT DISTINCT name FROM bareloop_submissions JOIN bareloop_conversations AS c "
            "ON c.id = conversation WHERE ending IS NULL AND held IS NOT NULL AND held <> length"
        )
        return [decode_id(name) for (name,) in rows]

    async def _fingerprints(self, session_ids: list[str]) -> dict[str, object]:
        """For each conversation that exists, a value that changes with its journal and its line."""
        found: dict[str, object] = {}
        for at in range(0, len(session_ids), _BATCH):
            keys = [key_of(each) for each in session_ids[at : at + _BATCH]]
            rows = await self._read(
                f"SELECT name, id, length, (SELECT sum(arrival + tries) {_OPEN}) "
                f"FROM bareloop_conversations AS c WHERE key IN ({', '.join('?' * len(keys))})",
                *keys,
            )
            found |= {decode_id(name): rest for name, *rest in rows}
        return found

    async def _update(
        self, session_id: str, turn_id: str, change: str, where: str, *values: object
    ) -> bool:
        update = f"UPDATE bareloop_submissions SET {change} WHERE {_ONE} AND {where}"
        return await self._change((update, (*values, *_keys(session_id, turn_id))))

    async def _read(self, query: str, *values: object) -> list[Any]:
        self._check_open()
        return await self._backend.read(query, *values)

    async def _change(self, *statements: tuple[str, tuple[object, ...]]) -> bool:
        self._check_open()
        return bool(await self._committer.change(Statements(statements)))

    def _decode(self, text: str | None) -> Any:
        if text is None:
            return None
        what = f"a submission in {self._backend.where}"
        if not isinstance(value := decode_json(text, what), dict):
            raise damaged(what, "it is not a JSON object")
        return value


class Changes:
    """Tells tasks when a conversation's journal or line may have changed.

    A runner in this process says so with `tell`. What other processes do is found by polling: one
    of the waiting tasks polls for all of them, so a thousand waiters cost about as much as one.
    """

    def __init__(self, fingerprints: Callable[[list[str]], Awaitable[dict[str, object]]]) -> None:
        self._fingerprints = fingerprints
        self._seen: dict[str, object] = {}
        self._listeners: dict[str, set[_ChangeListener]] = {}
        self._polling = trio.Lock()
        self._next_poll = 0.0

    @contextlib.contextmanager
    def listen(self, session_id: str) -> Iterator[Callable[[], Awaitable[None]]]:
        """Gives a function that waits for a change since it last returned, or since now."""
        listener = _ChangeListener()

        async def wait() -> None:
            with trio.CancelScope() as listener.waiting:
                if not listener.is_told:
                    async with self._polling:
                        await self._poll()
            await trio.lowlevel.checkpoint_if_cancelled()
            listener.is_told, listener.waiting = False, None

        (listeners := self._listeners.setdefault(session_id, set())).add(listener)
        try:
            yield wait
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[session_id]

    def tell(self, session_id: str) -> None:
        for listener in self._listeners.get(session_id, ()):
            listener.is_told = True
            if listener.waiting is not None:
                listener.waiting.cancel()

    def tell_all(self) -> None:
        for session_id in self._listeners:
            self.tell(session_id)

    async def _poll(self) -> None:
        """Until it is cancelled."""
        while True:
            await trio.sleep_until(self._next_poll)
            began = trio.current_time()
            self._next_poll = began + POLL_EVERY
            session_ids = [
                session_id
                for session_id, listeners in self._listeners.items()
                if any(each.waiting for each in listeners)
            ]
            try:
                found = await self._fingerprints(session_ids)
            except SessionError:
                self.tell_all()  # Each decides for itself whether to go on waiting.
                continue
            self._next_poll = began + pause_after(began)
            seen, self._seen = self._seen, {each: found.get(each) for each in session_ids}
            for session_id, fingerprint in self._seen.items():
                if session_id not in seen or seen[session_id] != fingerprint:
                    self.tell(session_id)


class _ChangeListener:
    def __init__(self) -> None:
        self.is_told = False
        self.waiting: trio.CancelScope | None = None


def pause_after(began: float) -> float:
    """How long to pause after a poll, so that even a slow one takes a tenth of the time or less."""
    return min(max(POLL_EVERY, 10 * (trio.current_time() - began)), 5)


def _keys(session_id: str, turn_id: str) -> tuple[str, str]:
    return key_of(session_id), key_of(turn_id, "a turn id")


def _encode(data: Json | None) -> str | None:
    if data is not None and not isinstance(data, Mapping):
        raise ConfigError(f"a submission is a dict, not a {type(data).__name__}")
    return None if data is None else encode_json(dict(data), "a submission", MAX_WRITE_BYTES)
