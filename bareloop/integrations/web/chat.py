"""A stored conversation as a page sees it: prompts, each with one answer.

An answer may span several turns, since every approval begins a new one. A prompt's turn has the
id of its message. An edited message keeps its id, so its turn adds a version: `ID~VERSION`.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from attrs import Factory, define

from bareloop import (
    CallResolved,
    CallSuspended,
    ConfigError,
    Message,
    MessageAdded,
    Record,
    Role,
    Runner,
    Source,
    StopReason,
    Store,
    SubmittedTurn,
    ToolCall,
    ToolResult,
    Transcript,
    TurnClosed,
    TurnResumed,
    from_dict,
)

_Ended = Literal["done", "stopped", "cut", "filtered", "empty", "error"]
State = Literal["queued", "running", "waiting", "unfinished"] | _Ended

_VERSION = re.compile(r"~[0-9a-f]{16}\Z")
_STATES: dict[StopReason | None, State] = {
    StopReason.CANCELLED: "stopped",
    StopReason.STOPPED: "stopped",
    StopReason.MAX_TOKENS: "cut",
    StopReason.REFUSAL: "filtered",
    StopReason.CONTENT_FILTER: "filtered",
    StopReason.LIMIT: "error",
    StopReason.ERROR: "error",
    StopReason.SUSPENDED: "stopped",  # Its calls no longer wait.
}


def digest(*texts: str | None) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


def message_id(turn_id: str) -> str:
    return _VERSION.sub("", turn_id)


def answer_id(turn_id: str) -> str:
    return f"answer-{digest(turn_id)}"


def approval_id(reply: Message, call: ToolCall) -> str:
    """A call's own id may come again after a rewind, and an old yes must not fit the new call."""
    return f"approval-{digest(reply.turn_id, call.id)}"


def state_of(reason: StopReason | None, last: Message | None) -> State:
    """How an answer ended, given the last reply of it that says anything."""
    return _STATES.get(reason, "empty" if last is None or last.tool_calls else "done")


@define
class Call:
    """A call, with all that has become of it. An `external` one is for the page to run."""

    call: ToolCall
    reply: Message
    result: ToolResult | None = None
    pending: bool = False
    external: bool = False

    @property
    def approval_id(self) -> str:
        return approval_id(self.reply, self.call)


@define
class Exchange:
    """A prompt and its answer, whose `entries` are the model's replies and any steering.

    `rounds` has the calls of each entry. After a compaction an id may come again, and `calls` has
    only the latest with each.
    """

    turn_id: str
    prompt: Message
    entries: list[Message] = Factory(list)
    rounds: list[dict[str, Call]] = Factory(list)
    state: State = "done"
    error: BaseException | None = None

    @property
    def calls(self) -> dict[str, Call]:
        return {id: call for calls in self.rounds for id, call in calls.items()}

    @property
    def steps(self) -> Iterator[tuple[Message, dict[str, Call]]]:
        return zip(self.entries, self.rounds, strict=True)

    @property
    def replies(self) -> list[Message]:
        return [each for each in self.entries if each.role is Role.ASSISTANT]


@define
class Chat:
    """`turns` has the id of each turn that has begun, and `current` is the first in line."""

    exchanges: list[Exchange]
    turns: set[str | None]
    current: SubmittedTurn | None = None

    def find(self, turn_id: str) -> Exchange | None:
        return next((each for each in reversed(self.exchanges) if each.turn_id == turn_id), None)

    @property
    def running(self) -> Exchange | None:
        has_begun = self.current is not None and self.current.turn_id in self.turns
        return self.exchanges[-1] if has_begun and self.exchanges else None


async def read_transcript(store: Store, session_id: str) -> Transcript | None:
    try:
        return await store.read(session_id)
    except ConfigError:  # A chat exists from its first prompt on.
        return None


async def read_chat(runner: Runner, session_id: str) -> Chat:
    """Only the `current` turn can have added anything since, so all others are whole."""
    current = await runner.current(session_id)
    while True:
        try:
            records = await runner.store.export(session_id)
        except ConfigError:
            records = []
        transcript = await read_transcript(runner.store, session_id)
        earlier, current = current, await runner.current(session_id)
        if current == earlier:
            break
    chat = _fold(transcript, records) if transcript else Chat([], set())
    chat.current = current
    if running := chat.running:
        running.state, running.error = "running", None
    return chat


async def read_queued(store: Store, session_id: str) -> list[Exchange]:
    """The new prompts that the store has in line. Some of them may have begun."""
    return [
        Exchange(each.turn_id, from_dict(found.data["prompt"]), state="queued")
        for each in await store.submissions.line(session_id, 0)
        if (found := await store.submissions.get(session_id, each.turn_id))
        and found.data.get("prompt")
        and not (found.cancel or "rewind_to" in found.data)
    ]


def exchanges_of(transcript: Transcript) -> list[Exchange]:
    """The messages and results. How each ended, and what was edited, is not among them."""
    exchanges: list[Exchange] = []
    calls: dict[str, Call] = {}
    for at, message in enumerate(transcript.messages):
        if not exchanges or (message.role is Role.USER and message.source is None):
            exchanges.append(Exchange(message.turn_id or f"message-{at}", message))
        elif message.role is Role.ASSISTANT or message.source is Source.STEER:
            calls = {call.id: Call(call, message) for call in message.tool_calls}
            exchanges[-1].entries.append(message)
            exchanges[-1].rounds.append(calls)
        for result in message.tool_results:
            calls[result.call_id].result = result
    for result in transcript.results:
        calls[result.call_id].result = result
    for call in transcript.pending:
        calls[call.id].call, calls[call.id].pending = call, True
    return exchanges


def _fold(transcript: Transcript, records: Iterable[Record]) -> Chat:
    chat = Chat(exchanges_of(transcript), set())
    by_turn = {each.turn_id: each for each in chat.exchanges}
    endings: dict[str, TurnClosed | None] = {}
    calls: dict[str, Call] = {}
    rounds: Iterator[dict[str, Call]] = iter(())
    root = ""
    for record in records:  # Those of a turn that was rewound find no exchange.
        match record:
            case MessageAdded(Message(Role.USER, source=None, turn_id=turn_id)):
                root = turn_id or ""
                rounds = filter(None, by_turn[root].rounds if root in by_turn else [])
                chat.turns.add(turn_id)
            case MessageAdded(reply) if reply.tool_calls:
                calls = next(rounds, {})
            case TurnResumed(turn_id):
                chat.turns.add(turn_id)
                endings[root] = None
            case TurnClosed():
                endings[root] = record
            case CallSuspended(call) | CallResolved(call) if call.id in calls:
                calls[call.id].call = call
                calls[call.id].external |= isinstance(record, CallSuspended) and record.external
    for exchange in chat.exchanges:
        last = next(reversed(exchange.replies), None)
        ending = endings.get(exchange.turn_id)
        if exchange is chat.exchanges[-1]:
            # The ending of a rewind belongs to no turn.
            ending = (
                transcript.ending if transcript.ending and transcript.ending.turn_id else ending
            )
            if transcript.pending or (ending is None and transcript.status != "idle"):
                exchange.state = "waiting" if transcript.pending else "unfinished"
                continue
        reason = ending.stop_reason if ending else last.stop_reason if last else None
        is_open = ending is None and (last is None or reason is StopReason.TOOL_CALL)
        exchange.state = "stopped" if is_open else state_of(reason, last)
        exchange.error = ending.error if ending and exchange.state == "error" else None
    return chat
