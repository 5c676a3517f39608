"""A conversation's live state, as a fold over its records. It does no I/O.

A fresh turn, one that was suspended and one that a crash cut off all ask the same fold what is
left to do, which is why a restart changes nothing. These are its rules:

- The messages are valid, as `rules` defines that, except while a round is open: the last reply has
  calls, and not all of them have a result. The last `CallFinished` adds the tool message.
- A call's records follow the table `_FOLLOWS`. A call starts again only after its tool has waited,
  or if its last start allowed a retry. One that someone else runs never starts: it may wait for an
  approval, and then waits for its result.
- A call may have an inner agent, which is a `History` of its own that `AgentRecord`s are passed to.
  It lives until the call has its result. When one of its calls waits, so does the outer call.
- `turn` counts what the latest turn has used since its prompt, across waits and restarts.

`closing` leads from any state back to valid messages, as a cancel needs. `repairs` answers only
the calls that a crash cut off and that may not be entered again.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from attrs import evolve

from bareloop.conversation import account
from bareloop.conversation.arguments import repair_arguments
from bareloop.conversation.messages import (
    Message,
    Part,
    Reasoning,
    Role,
    Source,
    StopReason,
    Text,
    ToolCall,
    ToolResult,
)
from bareloop.conversation.records import (
    AgentRecord,
    AnswerRefused,
    AttemptFailed,
    CallFinished,
    CallRecord,
    CallResolved,
    CallStarted,
    CallSuspended,
    Forked,
    MessageAdded,
    OpenCall,
    Record,
    SetupChanged,
    Snapshot,
    StateChanged,
    SteerQueued,
    TurnAccount,
    TurnClosed,
    TurnConfigured,
    TurnResumed,
    UsageSpent,
    WaitEnded,
    innermost,
)
from bareloop.conversation.rules import (
    RESULT_CHARS,
    as_reply,
    is_prompt,
    storable_result,
    user_message,
)
from bareloop.conversation.states import States
from bareloop.conversation.text import valid_unicode
from bareloop.conversation.waits import PendingCall
from bareloop.conversation.withdrawal import result_of_withdrawn
from bareloop.errors import ApiError, ConfigError

REFUSALS = (StopReason.REFUSAL, StopReason.CONTENT_FILTER)
CUT_SHORT = (StopReason.MAX_TOKENS, *REFUSALS)
_WAITS_IN_A_SNAPSHOT = 100
_WAITS_IN_MEMORY = 10_000
_GO_ON = "Your last reply was cut off. Go on from where it stopped."

# What may follow each record of a call.
_FOLLOWS: dict[type, tuple[type, ...]] = {
    type(None): (CallSuspended, CallResolved, CallStarted, CallFinished),
    CallSuspended: (CallResolved, WaitEnded, CallFinished),
    CallResolved: (CallStarted, CallSuspended, CallFinished),
    CallStarted: (CallStarted, CallSuspended, WaitEnded, CallFinished),
    WaitEnded: (CallStarted, CallFinished),
    CallFinished: (),
}


class Status(StrEnum):
    """Where a conversation stands. It is the same after a restart.

    `suspended` means that a call waits for `resolve` or for its deadline. `unfinished` means that
    `turn(None)` is due: a crash or an `ApiError` left the turn open, or its last pending call has
    been answered.
    """

    IDLE = "idle"
    RUNNING = "running"
    SUSPENDED = "suspended"
    UNFINISHED = "unfinished"


class Located(NamedTuple):
    """An open call, and the calls of the agents that it runs inside, outermost first."""

    inside: tuple[ToolCall, ...]
    entry: OpenCall

    def wrapped(self, record: Record) -> Record:
        """A record about this call, as the outermost conversation stores it."""
        for call in reversed(self.inside):
            record = AgentRecord(call.id, record)
        return record

    def as_pending(self) -> PendingCall:
        call, wait = self.entry.call, self.entry.wait
        assert wait is not None
        return PendingCall(
            wait.wait_id or call.id,
            call.name,
            call.arguments,
            native=call.native,
            kind="tool" if self.entry.start else "external" if wait.external else "approval",
            question=wait.question,
            until=wait.until,
            agent=tuple([each.name for each in self.inside]),
            path=(*[each.id for each in self.inside], call.id),
        )


class History:
    """The state that a sequence of records leads to."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._reset(Snapshot("seeded", ()))
        for record in records:
            self.apply(record)

    def _reset(self, snapshot: Snapshot) -> None:
        self.messages = list(snapshot.messages)
        #: Steering that waits for the end of the round.
        self.queued = list(snapshot.queued)
        #: The calls of the open round, and the agents that work for them, by call id.
        self.calls = {each.call.id: each for each in snapshot.calls}
        self.agents = {key: History([each]) for key, each in snapshot.agents.items()}
        self.turn = account.copy(snapshot.turn or TurnAccount(repeats_to=len(self.messages)))
        self.setup = dict(snapshot.setup)
        #: How the last turn ended, unless there is more to do in it.
        self.ending = snapshot.ending
        if snapshot.reason == "rewound" or not self.messages:
            self.ending = TurnClosed(None, StopReason.STOPPED)
        elif snapshot.reason == "seeded":
            self.ending = _implied_ending(self.messages)
        self._states = States(snapshot.states, snapshot.earlier_states)
        self._ids = {call.id for message in self.messages for call in message.tool_calls}
        self._waited = dict(snapshot.waited)
        self._earlier_options = dict(snapshot.earlier_options)
        self._unanswered = sum([not isinstance(c.last, CallFinished) for c in snapshot.calls])

    # The fold

    def apply(self, record: Record) -> None:
        """Make one change. A record that does not fit is a `ValueError`."""
        match record:
            case MessageAdded(message) if not self.calls:
                self._add(message)
            case CallStarted(call_id) | CallFinished(ToolResult(call_id)) | WaitEnded(call_id):
                self._advance(call_id, record)
            case CallSuspended(call) | CallResolved(call):
                self._advance(call.id, record)
            case AgentRecord(call_id, inner) if self._is_running(call_id):
                self.agent_of(call_id).apply(inner)
                if isinstance(wait := innermost(inner), CallSuspended) and wait.wait_id:
                    self._note_wait(wait.wait_id, answered=True)
            case StateChanged(name, value) if self.messages:
                self._states.change(name, value, self.messages)
            case SteerQueued(message):
                self.queued.append(message)
            case AnswerRefused() if not self.calls:
                self.ending = None
            case TurnResumed():
                self.turn, self.ending = self.to_resume(), None
            case TurnClosed():
                self.ending = record
            case SetupChanged(changes):
                self.setup.update({name: fingerprint(each) for name, each in changes.items()})
            case Forked():
                self._fork()
            case Snapshot():
                return self._reset(record)
            case TurnConfigured() | UsageSpent() | AttemptFailed():
                pass  # They only count.
            case _:
                raise _out_of_place(record)
        account.count(self.turn, record, len(self.messages))

    def _add(self, message: Message) -> None:
        if self.queued and message == self.queued[0]:
            del self.queued[0]
        if is_prompt(message):
            self._earlier_options |= self._options_if_cut_short()
            self.turn = TurnAccount(message.turn_id, repeats_to=len(self.messages))
        self.messages.append(message)
        self.calls = {call.id: OpenCall(call, call) for call in message.tool_calls}
        self._unanswered = len(self.calls)
        self._ids.update(self.calls)
        self.ending = _implied_ending(self.messages)

    def _options_if_cut_short(self) -> dict[str, TurnConfigured]:
        """The latest turn's, by its id, if it has any and `turn(None)` could go on with it."""
        if self.turn.turn_id is None or self.turn.options == TurnConfigured() or not self.messages:
            return {}
        is_answered = self.messages[-1].stop_reason is StopReason.END_TURN
        return {} if is_answered else {self.turn.turn_id: self.turn.options}

    def _advance(self, call_id: str, record: CallRecord) -> None:
        entry = self.calls.get(call_id)
        if entry is None or not isinstance(record, _FOLLOWS[type(entry.last)]):
            raise _out_of_place(record)
        match record:
            case CallStarted():
                if self.is_cut_off(call_id) and not (entry.start and entry.start.retry):
                    raise _out_of_place(record)
                entry = evolve(entry, last=record, start=record)
            case CallSuspended(call) if entry.start is None:
                if entry.last is not None and not record.external:
                    raise _out_of_place(record)
                entry = evolve(entry, last=record, call=call, wait=record, approval=entry.wait)
            case CallSuspended():
                early, sleeps = entry.early, entry.sleeps + 1
                last = early or record
                entry = evolve(
                    entry, last=last, wait=record, sleeps=sleeps, answer=early, early=None
                )
            case CallResolved(call) if entry.start is None:
                entry = evolve(entry, last=record, call=call)
            case WaitEnded() if entry.start and isinstance(entry.last, CallStarted):
                entry = evolve(entry, early=record)
            case WaitEnded() if entry.start:
                entry = evolve(entry, last=record, answer=record)
            case CallFinished():
                entry = evolve(entry, last=record)
                self.agents.pop(call_id, None)
                self._unanswered -= 1
            case _:
                raise _out_of_place(record)
        self.calls[call_id] = entry
        if wait := entry.wait:
            self._note_wait(wait.wait_id or call_id, answered=entry.last is not wait)
        if not self._unanswered:
            lasts = (each.last for each in self.calls.values())
            results = [last.result for last in lasts if isinstance(last, CallFinished)]
            self._add(Message(Role.TOOL, results, turn_id=self.messages[-1].turn_id))

    def _note_wait(self, wait_id: str, *, answered: bool) -> None:
        self._waited[wait_id] = answered
        if len(self._waited) > _WAITS_IN_MEMORY:
            del self._waited[next(iter(self._waited))]

    def _fork(self) -> None:
        """An approval is for one run, and a call that has begun goes on in the source alone."""
        for call_id, entry in self.calls.items():
            if isinstance(entry.last, CallFinished):
                continue
            if (agent := self.agents.get(call_id)) and agent.messages:
                agent._fork()  # noqa: SLF001
            elif entry.start:
                start = evolve(entry.start, retry=False)
                self.calls[call_id] = evolve(entry, last=start, start=start)
            elif isinstance(entry.last, CallResolved) and entry.last.result:
                continue
            elif first := entry.approval or entry.wait:
                self.calls[call_id] = OpenCall(entry.asked, first.call, last=first, wait=first)
        self.turn.has_news = True

    def _is_running(self, call_id: str) -> bool:
        return call_id in self.calls and isinstance(self.calls[call_id].last, CallStarted)

    def agent_of(self, call_id: str) -> "History":
        """The inner agent of a running call, which starts out empty."""
        if call_id not in self.agents:
            self.agents[call_id] = History()
        return self.agents[call_id]

    # Where things stand

    @property
    def states(self) -> dict[str, Any]:
        """The JSON data of each `State`, by the name of its class."""
        return self._states.values

    @property
    def status(self) -> Status:
        """Where the conversation stands, if no turn is running."""
        if next(self.waits(), None):
            return Status.SUSPENDED
        if self.calls or self.queued or self.ending is None:
            return Status.UNFINISHED
        failed = isinstance(self.ending.error, ApiError) and not _implied_ending(self.messages)
        return Status.UNFINISHED if failed else Status.IDLE

    def open_calls(self, inside: tuple[ToolCall, ...] = ()) -> Iterator[Located]:
        """The calls of the whole tree's open rounds, each agent's right after its own call."""
        for call_id, entry in self.calls.items():
            yield Located(inside, entry)
            if call_id in self.agents:
                yield from self.agents[call_id].open_calls((*inside, entry.call))

    def waits(self) -> Iterator[Located]:
        return (each for each in self.open_calls() if isinstance(each.entry.last, CallSuspended))

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for an answer, at any depth."""
        return tuple([each.as_pending() for each in self.waits()])

    @property
    def deadline(self) -> datetime | None:
        """When the first of the waits runs out."""
        return min([each.until for each in self.pending if each.until], default=None)

    def find_wait(self, wait_id: str) -> Located | None:
        """The call that this id would answer now. Its tool may still be on its way to the wait."""
        for each in self.open_calls():
            match entry := each.entry:
                case OpenCall(last=CallSuspended() as wait):
                    if wait_id == (wait.wait_id or entry.call.id):
                        return each
                case OpenCall(last=CallStarted(key=str(key)), early=None):
                    if wait_id == next_wait_id(key, entry.sleeps):
                        return each
        return None

    def has_answered(self, wait_id: str) -> bool:
        """Whether this is the id of a call or a wait that needs no answer any more."""
        if wait_id in self.calls and isinstance(self.calls[wait_id].last, CallSuspended | None):
            return self._waited.get(wait_id, False)  # Its approval, if it now waits again.
        if wait_id in self._ids or self._waited.get(wait_id, False):
            return True
        return any(c.entry.early and c.entry.early.wait_id == wait_id for c in self.open_calls())

    def is_ready(self, call_id: str) -> bool:
        """Whether a turn could get further with this call now."""
        if (entry := self.calls.get(call_id)) is None:
            return False
        if self._agent_waits(call_id):
            return self.agents[call_id].turn.has_news
        return not isinstance(entry.last, CallSuspended | CallFinished)

    def is_cut_off(self, call_id: str) -> bool:
        """Whether the call has started and not come back. Ask only while it is not running."""
        return self._is_running(call_id) and not self._agent_waits(call_id)

    def _agent_waits(self, call_id: str) -> bool:
        agent = self.agents.get(call_id)
        return bool(agent and agent.ending and agent.ending.stop_reason is StopReason.SUSPENDED)

    def to_send(self) -> tuple[Message, ...]:
        """The messages for a request: the history, with this turn's refused answers in place."""
        messages = self.messages
        for refusal in reversed(self.turn.refusals):
            both = filter(None, [refusal.record.message, refusal.record.correction])
            messages = [*messages[: refusal.index], *both, *messages[refusal.index :]]
        return tuple(messages)

    # The records that lead on from here

    def to_resume(self) -> TurnAccount:
        """What the last turn has used if it goes on. After a limit, it counts afresh."""
        if self.ending and self.ending.stop_reason is StopReason.LIMIT:
            return account.afresh(self.turn, len(self.messages))
        return self.turn

    def opening(self, prompt: Message | None, turn_id: str) -> list[Record]:
        """The records with which a turn begins, or goes on if there is no prompt."""
        if prompt is not None:
            return [MessageAdded(prompt)]
        last = self.messages[-1] if self.messages else None
        if last and (self.calls or self.queued or self.turn.refusals):
            return [TurnResumed(turn_id)]
        if last and (last.role is not Role.ASSISTANT or last.stop_reason is StopReason.PAUSE):
            return [TurnResumed(turn_id)]
        if last and (last.partial or last.stop_reason is StopReason.MAX_TOKENS):
            # Many models refuse a request that ends in their own text.
            return [TurnResumed(turn_id), MessageAdded(user_message(_GO_ON, turn_id, Source.LOOP))]
        raise ConfigError("there is no unfinished turn to go on with; give a prompt, not None")

    def closing(
        self, *, may_quote: bool = False, max_chars: int | None = RESULT_CHARS
    ) -> list[Record]:
        """The records that answer every open call, and then let queued steering in.

        No `call` hook will see these results, so they quote nothing unless `may_quote` says that
        there is no such hook.
        """
        results = [
            result_of_withdrawn(entry, self.agents.get(call_id), may_quote=may_quote)
            for call_id, entry in self.calls.items()
            if not isinstance(entry.last, CallFinished)
        ]
        answers = [CallFinished(storable_result(each, max_chars)) for each in results]
        return [*answers, *map(MessageAdded, self.queued)]

    def repairs(self) -> list[Record]:
        """The records that answer the calls which were cut off for good, at any depth."""
        records: list[Record] = []
        lost = 0
        for call_id, entry in self.calls.items():
            agent = self.agents.get(call_id)
            if self.is_cut_off(call_id) and not (entry.start and entry.start.retry):
                result = result_of_withdrawn(entry, agent, may_quote=False)
                records.append(CallFinished(storable_result(result, RESULT_CHARS)))
                lost += 1
            elif agent is not None:
                records += [AgentRecord(call_id, each) for each in agent.repairs()]
        return self.closing() if lost == self._unanswered else records

    def forking(self) -> list[Record]:
        """The records that a copy of this conversation must begin with."""
        if not self.calls:
            return []
        return [Forked(), *History([self.snapshot(), Forked()]).repairs()]

    def snapshot(self) -> Snapshot:
        """A checkpoint: one record that leads to this same state."""
        account.count_repeats(self.turn, self.messages)
        return Snapshot(
            "checkpoint",
            tuple(self.messages),
            tuple(self.queued),
            waited=self.waited,
            states=dict(self.states),
            earlier_states=tuple(self._states.earlier),
            earlier_options=_of_turns_in(self.messages, self._earlier_options),
            setup=dict(self.setup),
            turn=account.copy(self.turn),
            ending=self.ending,
            calls=tuple(self.calls.values()),
            agents={key: each.snapshot() for key, each in self.agents.items()},
        )

    def compacted(self, shorter: tuple[Message, ...]) -> Snapshot:
        """The record that replaces the messages, between two rounds, and changes nothing else."""
        whole = self.snapshot()
        return evolve(
            whole,
            reason="compacted",
            messages=shorter,
            earlier_states=self._states.after_compaction(self.messages, shorter),
            turn=account.after_compaction(self.turn, len(shorter)),
        )

    def rewound(self, count: int, before: str | None = None) -> Snapshot:
        """The record that keeps `count` messages, with the states and options as they were then."""
        kept, states = tuple(self.messages[:count]), self._states.before(count)
        earlier = _of_turns_in(kept, self._earlier_options | self._options_if_cut_short())
        at, turn = last_prompt(kept), None
        if at is not None and (options := earlier.get(kept[at].turn_id or "")):
            turn = account.afresh(TurnAccount(kept[at].turn_id, options), count)
        return Snapshot(
            "rewound",
            kept,
            turn=turn,
            earlier_options=earlier,
            before=before,
            waited=self.waited,
            states=states.values,
            earlier_states=tuple(states.earlier),
        )

    @property
    def waited(self) -> dict[str, bool]:
        """The ids of the latest waits and whether each was answered, for the next `Snapshot`."""
        return dict([*self._waited.items()][-_WAITS_IN_A_SNAPSHOT:])

    def size(self) -> int:
        """How many parts the tree's messages have, which is about what a snapshot costs."""
        own = sum([len(message.parts) for message in self.messages])
        return own + sum([agent.size() for agent in self.agents.values()])

    # Call ids

    def fresh_id(self, call_id: str, taken: Collection[str]) -> str:
        """`call_id`, or a variant if it is blank or in use: some servers count from 0 each time."""
        stem = fresh = valid_unicode(call_id).strip()
        n = len(self._ids) + len(taken)
        while not fresh or fresh in self._ids or fresh in self._waited or fresh in taken:
            fresh, n = f"{stem or 'call'}_{n}", n + 1
        return fresh

    def identify(self, reply: Message) -> Message:
        """The reply as the reader gets it: with valid text, usable call ids and plain arguments."""
        parts: list[Part] = []
        taken: set[str] = set()
        for part in reply.parts:
            if isinstance(part, ToolCall):
                fresh, arguments = self.fresh_id(part.id, taken), repair_arguments(part.arguments)
                if fresh != part.id or arguments is not part.arguments:
                    part = evolve(part, id=fresh, arguments=arguments)
                taken.add(part.id)
            elif isinstance(part, Text | Reasoning) and not part.text.isascii():
                part = evolve(part, text=valid_unicode(part.text))
            parts.append(part)
        return as_reply(reply, parts)


def next_wait_id(key: str, sleeps: int) -> str:
    """The id of a tool's next wait. It is given to outsiders, so it must not reveal the key."""
    return "wait_" + hashlib.sha256(f"{key} {sleeps}".encode()).hexdigest()[:24]


def fingerprint(data: object) -> tuple[str, int]:
    """A short hash of JSON data, and the length of its text."""
    text = json.dumps(data)
    return hashlib.sha256(text.encode()).hexdigest()[:16], len(text)


def true_reason(reply: Message, claimed: StopReason) -> StopReason:
    """Whether a reply ended in calls is told by its parts, whatever the server says."""
    if reply.tool_calls:
        return claimed if claimed in CUT_SHORT else StopReason.TOOL_CALL
    return StopReason.END_TURN if claimed is StopReason.TOOL_CALL else claimed


def _implied_ending(messages: Sequence[Message]) -> TurnClosed | None:
    """The ending that the last messages record: an answer, or a refusal whose calls are settled."""
    if not messages or (last := messages[-1]).role is Role.USER:
        return None
    if last.role is Role.TOOL:
        reason = messages[-2].stop_reason
        return TurnClosed(last.turn_id, reason) if reason in REFUSALS else None
    if last.tool_calls or last.stop_reason is StopReason.PAUSE:
        return None
    return TurnClosed(last.turn_id, last.stop_reason or StopReason.END_TURN)


def _of_turns_in(
    messages: Sequence[Message], options: dict[str, TurnConfigured]
) -> dict[str, TurnConfigured]:
    ids = {message.turn_id for message in messages} if options else ()
    return {turn_id: each for turn_id, each in options.items() if turn_id in ids}


def _out_of_place(record: object) -> ValueError:
    return ValueError(f"a {type(record).__name__} record is out of place")


def last_prompt(messages: Sequence[Message]) -> int | None:
    """Where the last turn starts."""
    return next((at for at in reversed(range(len(messages))) if is_prompt(messages[at])), None)
