"""A history is a fold over records, and it alone says what a turn does next.

It is valid, as `rules` defines that, except while a round is open and its calls are still being
answered. `closing` leads from there back to a valid history, after a cancel and a crash alike.
"""

from collections.abc import Collection, Iterable, Sequence
from enum import Enum, StrEnum, auto

from attrs import define, evolve

from bareloop.conversation.arguments import repair_arguments
from bareloop.conversation.messages import (
    Message,
    Outcome,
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
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    MessageAdded,
    Record,
    Snapshot,
    SteerQueued,
    TurnClosed,
    TurnResumed,
)
from bareloop.conversation.rules import as_reply, storable_result, unfinished, user_message
from bareloop.conversation.text import shorten, valid_unicode
from bareloop.errors import ApiError, ConfigError

REFUSALS = (StopReason.REFUSAL, StopReason.CONTENT_FILTER)
CUT_SHORT = (StopReason.MAX_TOKENS, *REFUSALS)
_QUOTED_CHARS = 10_000
_REMEMBERED_IDS = 100
_GO_ON = "Your last reply was cut off. Go on from where it stopped."


class Status(StrEnum):
    """Where a conversation stands. It is the same after a restart.

    `suspended` means that a call waits for `resolve`. `unfinished` means that `turn(None)` is due:
    a crash or an `ApiError` left the turn open, or its last pending call has been answered.
    """

    IDLE = "idle"
    RUNNING = "running"
    SUSPENDED = "suspended"
    UNFINISHED = "unfinished"


class Step(Enum):
    ASK = auto()
    RUN = auto()
    STEER = auto()
    WAIT = auto()
    STOP = auto()


CallRecord = CallSuspended | CallResolved | CallStarted | CallFinished

# What may follow each record of a call. Nothing leads back, so no call can run twice.
_FOLLOWS: dict[type, tuple[type, ...]] = {
    type(None): (CallSuspended, CallResolved, CallStarted, CallFinished),
    CallSuspended: (CallResolved, CallFinished),
    CallResolved: (CallStarted, CallFinished),
    CallStarted: (CallFinished,),
    CallFinished: (),
}


@define
class OpenCall:
    """A call of the open round: as the model made it, as it is to run, and its latest record."""

    asked: ToolCall
    call: ToolCall
    last: CallRecord | None = None


class History:
    """The state that a sequence of records leads to."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._reset(Snapshot("seeded", ()))
        for record in records:
            self.apply(record)

    def _reset(self, snapshot: Snapshot) -> None:
        self.messages = list(snapshot.messages)
        self.queued = list(snapshot.queued)
        self.calls: dict[str, OpenCall] = {}
        #: How the last turn ended, unless there is more to do in it.
        self.ending = _implied_ending(self.messages) if snapshot.reason == "seeded" else None
        if snapshot.reason == "rewound" or not self.messages:
            self.ending = TurnClosed(None, StopReason.STOPPED)
        #: This turn has had a round, and the model is not in the middle of a paused reply.
        self.between_rounds = False
        self._ids = {call.id for message in self.messages for call in message.tool_calls}
        self._waited = dict(snapshot.waited)
        self._unanswered = 0
        self._has_waited = False

    def apply(self, record: Record) -> None:
        """Make one change. A record that does not fit is a `ValueError`."""
        match record:
            case MessageAdded(message) if not self.calls:
                self._add(message)
            case CallStarted(call_id) | CallFinished(ToolResult(call_id)):
                self._advance(call_id, record)
            case CallSuspended(call) | CallResolved(call):
                self._advance(call.id, record).call = call
            case SteerQueued(message):
                self.queued.append(message)
            case TurnResumed():
                self.ending, self.between_rounds = None, False
            case TurnClosed():
                self.ending, self.between_rounds = record, True
            case Snapshot():
                self._reset(record)
            case _:
                raise _out_of_place(record)

    def _add(self, message: Message) -> None:
        if self.queued and message == self.queued[0]:
            del self.queued[0]
        self.messages.append(message)
        self.calls = {call.id: OpenCall(call, call) for call in message.tool_calls}
        self._unanswered, self._has_waited = len(self.calls), False
        self._ids.update(self.calls)
        self.ending = _implied_ending(self.messages)
        if message.source is None:
            paused = message.stop_reason is StopReason.PAUSE
            self.between_rounds = message.role is not Role.USER and not paused

    def _advance(self, call_id: str, record: CallRecord) -> OpenCall:
        entry = self.calls.get(call_id)
        if entry is None or not isinstance(record, _FOLLOWS[type(entry.last)]):
            raise _out_of_place(record)
        entry.last = record
        if isinstance(record, CallSuspended) or call_id in self._waited:
            self._has_waited, self._waited[call_id] = True, not isinstance(record, CallSuspended)
        self._unanswered -= isinstance(record, CallFinished)
        if not self._unanswered:
            lasts = (each.last for each in self.calls.values())
            results = [last.result for last in lasts if isinstance(last, CallFinished)]
            self._add(Message(Role.TOOL, results, turn_id=self.messages[-1].turn_id))
        return entry

    # What comes next

    def opening(self, prompt: Message | None, turn_id: str) -> list[Record]:
        """The records with which a turn begins."""
        if prompt is not None:
            return [MessageAdded(prompt)]
        last = self.messages[-1] if self.messages else None
        paused = last is not None and last.stop_reason is StopReason.PAUSE
        if last and (self.calls or last.role is not Role.ASSISTANT or paused):
            return [TurnResumed(turn_id)]
        if last and (last.partial or last.stop_reason is StopReason.MAX_TOKENS):
            # Many models refuse a request that ends in their own text.
            return [TurnResumed(turn_id), MessageAdded(user_message(_GO_ON, turn_id, Source.LOOP))]
        raise ConfigError("there is no unfinished turn to go on with; give a prompt, not None")

    def next_step(self) -> Step:
        if self.calls:
            return Step.RUN if self.runnable() else Step.WAIT
        if self.queued and self.between_rounds:
            return Step.STEER
        return Step.ASK if self.ending is None else Step.STOP

    def runnable(self) -> list[OpenCall]:
        """The calls that have not begun, and wait neither for an answer nor behind another."""
        ready, held = [], set()
        for call_id, entry in self.calls.items():
            if call_id in held:
                break
            if isinstance(entry.last, CallSuspended):
                held.add(entry.last.holds)
            elif isinstance(entry.last, CallResolved | None):
                ready.append(entry)
        return ready

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for an answer."""
        entries = self.calls.values()
        return tuple([each.call for each in entries if isinstance(each.last, CallSuspended)])

    @property
    def status(self) -> Status:
        """Where the conversation stands, if no turn is running."""
        if self.pending:
            return Status.SUSPENDED
        if self.calls or self.queued or self.ending is None:
            return Status.UNFINISHED
        failed = isinstance(self.ending.error, ApiError) and not _implied_ending(self.messages)
        return Status.UNFINISHED if failed else Status.IDLE

    def closing(self) -> list[Record]:
        """The records that answer every open call and then let queued steering in."""
        answers: list[Record] = []
        for call_id, entry in self.calls.items():
            if isinstance(entry.last, CallResolved) and entry.last.result is not None:
                answers.append(CallFinished(entry.last.result))
            elif not isinstance(entry.last, CallFinished):
                began = isinstance(entry.last, CallStarted)
                answers.append(self.answer(unfinished(call_id, began=began)))
        return [*answers, *map(MessageAdded, self.queued)]

    def repairs(self) -> list[Record]:
        """Like `closing`, but a round that has waited keeps the calls that have not begun."""
        if not self._has_waited:
            return self.closing()
        begun = [key for key, each in self.calls.items() if isinstance(each.last, CallStarted)]
        return [self.answer(unfinished(call_id, began=True)) for call_id in begun]

    def answer(self, result: ToolResult) -> CallFinished:
        """The record of a result. The model is told if its call ran with other arguments."""
        entry = self.calls[result.call_id]
        ran = isinstance(entry.last, CallStarted) and result.outcome is not Outcome.NOT_STARTED
        if ran and entry.call.arguments != entry.asked.arguments:
            used = shorten(entry.call.arguments, _QUOTED_CHARS)
            note = Text(f"[The arguments were changed before the call ran. It used: {used}]")
            result = storable_result(evolve(result, parts=(note, *result.parts)), None)
        return CallFinished(result)

    # Call ids

    def knows(self, call_id: str) -> bool:
        return call_id in self._ids or self._waited.get(call_id, False)

    @property
    def waited(self) -> dict[str, bool]:
        """For the next `Snapshot`."""
        return dict([*self._waited.items()][-_REMEMBERED_IDS:])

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


def _out_of_place(record: object) -> ValueError:
    return ValueError(f"a {type(record).__name__} record is out of place")


def last_prompt(messages: Sequence[Message]) -> int | None:
    """Where the last turn starts."""
    for index in reversed(range(len(messages))):
        if messages[index].role is Role.USER and messages[index].source is None:
            return index
    return None
