"""What the journal says about a submitted turn. It alone knows what was already done."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import trio

from bareloop import clock
from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, Outcome, Role, StopReason
from bareloop.conversation.past import Rewind
from bareloop.conversation.records import (
    CallFinished,
    CallResolved,
    MessageAdded,
    Record,
    Snapshot,
    TurnClosed,
    TurnResumed,
    innermost,
)
from bareloop.conversation.rules import is_prompt
from bareloop.errors import ApiError, ConfigError, LoopError, SessionError, TurnCancelled
from bareloop.eventlog import Streamed, unwrap
from bareloop.events import AgentEvent, Event, TurnStarted, stamped
from bareloop.loop.decisions import answer_record
from bareloop.output import TurnOutput
from bareloop.protocols import Journal
from bareloop.replay import events_of
from bareloop.runner.engine import Engine, InLine
from bareloop.runner.requests import Ending, Resolution, decode_answer, encode_ending
from bareloop.stores.rows import Damaged
from bareloop.stores.store import Store

T = TypeVar("T")

WITHDRAWN = "a later prompt withdrew its calls"
ABANDONED = "the turn is unfinished, and nobody is running it; submit None to go on"
_LONGEST_PAUSE = 1


class StoredTurn:
    """Follows the records of the part `turn_id`, or with `whole` of all the parts of its turn.

    Records before the position `since` are not that part's, whatever their id: they came from the
    source of a fork, or from a plain loop. Each `catch_up` costs only what is new.
    """

    def __init__(
        self, store: Store, session_id: str, turn_id: str, since: int = 0, *, whole: bool = False
    ) -> None:
        #: The id of the latest part that was followed, or None while there is none.
        self.part_id: str | None = None
        #: The conversation has gone on to something else.
        self.left_behind = False
        self.history = History()
        self.position = 0
        self.messages: list[Message] = []
        #: How many calls, at any depth, ran to their end.
        self.finished_calls = 0
        #: When it ended in an `ApiError`, for each time since the last reply of any of its agents.
        self.failures: list[datetime] = []
        self._store = store
        self._session_id = session_id
        self._turn_id = turn_id
        self._since = since
        self._whole = whole
        self._is_complete = False  # No later record belongs to it.

    @property
    def began(self) -> bool:
        return self.part_id is not None

    @property
    def ending(self) -> TurnClosed | None:
        """None while there is more to do. An ending may be a suspension."""
        ending, history = self.history.ending, self.history
        if not self.began or (ending and history.queued and not history.calls):
            return None
        is_waiting = ending is not None and ending.stop_reason is StopReason.SUSPENDED
        if self._whole and self.left_behind and (ending is None or is_waiting):
            return TurnClosed(self.part_id, StopReason.CANCELLED, TurnCancelled(WITHDRAWN))
        return ending

    @property
    def is_over(self) -> bool:
        return self.ending is not None and self.ending.stop_reason is not StopReason.SUSPENDED

    @property
    def has_api_error(self) -> bool:
        """Whether it ends in one. If its request is still in line, it has been put aside."""
        return self.ending is not None and isinstance(self.ending.error, ApiError)

    @property
    def text(self) -> str:
        replies = (each for each in reversed(self.messages) if each.role is Role.ASSISTANT)
        return next((each.text for each in replies), "")

    def as_ending(self, error: BaseException | None = None) -> Ending:
        """Its `ending`, or else one that has this error, by default that it was abandoned."""
        error = error or SessionError(ABANDONED, kind="process")
        ending = self.ending or TurnClosed(None, StopReason.ERROR, error)
        error = ending.error or (TurnCancelled() if ending.stop_reason == "cancelled" else None)
        usage = self.history.turn.usage
        output = TurnOutput[Any](text=self.text, stop_reason=ending.stop_reason, usage=usage)
        return encode_ending(output, error)

    def next_part(self, line: Sequence[InLine]) -> str | None:
        """The id of the request that begins this turn or goes on with it, if there is one."""
        if not self.began:
            return self._turn_id
        for each in line:
            has_prompt = each.outline.get("prompt") or "rewind_to" in each.outline
            may_go_on = not (has_prompt or self.left_behind or each.state == "scheduled")
            if each.turn_id == self.part_id or may_go_on:
                return each.turn_id
        return None

    async def is_abandoned(self, engine: Engine) -> bool:
        """Whether nobody will add to what was read, as in a fork or after a plain loop died."""

        async def look() -> bool:
            if self.next_part(await engine.line(self._session_id)):
                return False
            return await self._store.submissions.is_left_at(self._session_id, self.position)

        return await outlast_outage(self._store, look)

    async def catch_up(self) -> list[Event]:
        """Read what is new, and give its events, with one delta for each text."""
        if self._is_complete:
            return []
        if self.began:
            records = await self._store.reader.records(self._session_id, self.position)
            return [event for each in records for event in self._apply(*each)]
        length = await self._store.submissions.position(self._session_id)
        if length <= self._since:
            return []
        past = await self._store.reader.turn(self._session_id, self._turn_id)
        starts = (at for at, each in past.records if _begins(each) == self._turn_id) if past else ()
        if not past or (start := next((at for at in starts if at >= self._since), None)) is None:
            return []
        events: list[Event] = [TurnStarted(turn_id=self._turn_id)]
        for position, record in past.records:
            if position == start or self._whole:
                self.part_id = self.part_id or _begins(record) or self._turn_id
            events += self._apply(position, record)
        if self.position < length:
            self.left_behind = self._is_complete = True
        return events

    def _apply(self, position: int, record: Record | Rewind) -> list[Event]:
        if self._is_complete:
            return []
        if isinstance(record, Rewind) or (self.began and self._is_foreign(record)):
            self.left_behind = self._is_complete = True
            return []
        history, known, self.position = self.history, len(self.history.messages), position + 1
        events = events_of(record, history, deltas=True) if self.began else []
        if not isinstance(record, Snapshot):  # It changes nothing that one turn's account needs.
            history.apply(record)
        if not self.began:
            return []
        self.messages += history.messages[known:]
        match record:
            case TurnResumed(turn_id):
                self.part_id = turn_id
            case TurnClosed(error=ApiError()):
                self.failures.append(record.at or clock.now())
            case TurnClosed(stop_reason=StopReason.SUSPENDED):
                self._is_complete = not self._whole  # A later part will answer its calls.
        match innermost(record):
            case MessageAdded(Message(Role.ASSISTANT)):
                self.failures.clear()
            case CallFinished(result):
                self.finished_calls += has_run(result.outcome)
        return [_stamped(each, history, self.part_id or "", position) for each in events]

    def _is_foreign(self, record: Record) -> bool:
        if isinstance(record, TurnResumed):
            return not self._whole and record.turn_id != self._turn_id
        if isinstance(record, Snapshot):
            return record.reason in ("seeded", "rewound")
        return _begins(record) is not None and bool(self.history.messages)


async def find_stored(
    engine: Engine, session_id: str, turn_id: str, *, whole: bool = False
) -> StoredTurn:
    """One that has read nothing yet. With `whole`, an answer leads to the turn that it is for."""
    request = await outlast_outage(engine.store, lambda: engine.request(session_id, turn_id))
    since = request.get("position", 0) if request else 0
    if whole and request and "resolution" in request and request["resolution"]["asked_in"]:
        turn_id, since = request["resolution"]["asked_in"] or "", 0
    return StoredTurn(engine.store, session_id, turn_id, since, whole=whole)


def has_run(outcome: Outcome) -> bool:
    return outcome not in (Outcome.INTERRUPTED, Outcome.NOT_STARTED)


def _begins(record: Record) -> str | None:
    """The id of the part that this record begins or resumes, if it does."""
    if isinstance(record, MessageAdded) and is_prompt(record.message):
        return record.message.turn_id or ""
    return record.turn_id if isinstance(record, TurnResumed) else None


def _stamped(event: Event, history: History, turn_id: str, position: int) -> Event:
    if isinstance(event, AgentEvent):
        agent = history.agents.get(event.call_id) or History()
        inner = _stamped(event.event, agent, agent.turn.turn_id or "", position)
        event = AgentEvent(event.call_id, inner)
    is_streamed = isinstance(unwrap(event)[1], Streamed)
    return stamped(event, turn_id, history.turn.rounds, None if is_streamed else position)


def last_turn(records: Sequence[Record]) -> History:
    """What a journal's records lead to, as far as its last turn goes."""
    for at in reversed(range(len(records))):
        if isinstance(record := records[at], MessageAdded) and is_prompt(record.message):
            return History(records[at:])
    return History(records)


async def close_turn(
    journal: Journal, turn_id: str | None, error: LoopError, answers: Iterable[Resolution] = ()
) -> None:
    """End a journal's last turn and answer its open calls, which needs no loop.

    Of the `answers`, denials and results are stored first, so that the history stays true.
    """
    history, records = last_turn(journal.load()), list[Record]()
    for given in answers:
        with suppress(ConfigError):
            if (found := history.find_wait(given["call_id"])) is None:
                continue
            record = answer_record(found, given["call_id"], decode_answer(given), given.get("by"))
            if isinstance(record, CallResolved) and record.result is not None:
                records.append(found.wrapped(record))
                history.apply(records[-1])
    reason = StopReason.CANCELLED if isinstance(error, TurnCancelled) else StopReason.ERROR
    await journal.append([*records, *history.closing(), TurnClosed(turn_id, reason, error)])


async def outlast_outage(store: Store, read: Callable[[], Awaitable[T]]) -> T:
    """Read, and wait for as long as the store is down."""
    pause = 0.0
    while True:
        try:
            return await read()
        except SessionError as error:
            if error.kind != "store" or isinstance(error, Damaged) or store.closed:
                raise
        await trio.sleep(pause := min(2 * pause + 0.05, _LONGEST_PAUSE))
