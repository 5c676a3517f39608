"""Telling one answer to one browser: what is stored of it, and then what happens.

Stored replies are turned into the events that they once were, so a protocol has only one job.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping

import trio

from bareloop import (
    AttemptDiscarded,
    Event,
    LoopError,
    Message,
    MessageCompleted,
    Reasoning,
    ReasoningDelta,
    Role,
    Runner,
    Steered,
    StopReason,
    SubmittedTurn,
    Text,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolStarted,
    TurnEnded,
    Usage,
)
from bareloop.integrations.web.chat import Call, Chat, Exchange, State, read_chat, state_of
from bareloop.integrations.web.content import Json
from bareloop.integrations.web.wording import explain

Send = Callable[[Iterable[Json]], Awaitable[None]]

_LONGEST_PAUSE = 0.5


class Teller(ABC):
    """Words the answer to the prompt of `turn_id` in a protocol, and knows what was said."""

    def __init__(self, runner: Runner, session_id: str) -> None:
        self.runner = runner
        self.session_id = session_id
        self.turn_id = ""
        #: The turns that the browser has, the number of their replies, and the last of those.
        self.told: set[str | None] = set()
        self.steps = 0
        self.last: Message | None = None
        #: The calls that the browser has, without their results.
        self.open: dict[str, ToolCall] = {}

    @abstractmethod
    async def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def word(self, event: Event) -> Iterable[Json]: ...

    @abstractmethod
    async def take_back(self) -> Iterable[Json]:
        """Undo what was said of the reply that is not complete."""

    @abstractmethod
    async def end(self, state: State, error: str | None, calls: list[Call]) -> Iterable[Json]:
        """`calls` are all those of a reply that still waits for some of them."""

    async def tell_turn(self, turn: SubmittedTurn, send: Send) -> None:
        """The answer to a prompt that has just been submitted."""
        self.turn_id = turn.turn_id
        await send(await self.begin())
        if not await self._watch(turn, send):
            await self._follow(send, {})

    async def tell_running(self, send: Send) -> None:
        """The last answer, from its start, once the turn that is first in line has begun."""
        chat = await self._read_once_begun()
        if chat.exchanges:
            self.turn_id = chat.exchanges[-1].turn_id
            await send(await self.begin())
        following = self._follow(send, {}, chat)
        del chat  # It may be large, and the answer long.
        await following

    def resume(self, exchange: Exchange, reply: Message, has_results: Iterable[object]) -> None:
        """Note that the browser has the answer up to this reply, and some of the results."""
        self.turn_id, self.last = exchange.turn_id, reply
        self.steps = 1 + next(at for at, each in enumerate(exchange.replies) if each is reply)
        self.told = {each.turn_id for each in exchange.replies[: self.steps]}
        known = list(has_results)
        self.open = {call.id: call for call in reply.tool_calls if call.id not in known}

    async def tell_rest(self, answers: Mapping[str, SubmittedTurn], send: Send) -> None:
        """What follows `resume`, now that these calls have been answered."""
        await send(await self.begin())
        await self._follow(send, answers)

    async def _follow(
        self, send: Send, answers: Mapping[str, SubmittedTurn], chat: Chat | None = None
    ) -> None:
        while True:
            chat = chat or await self._read_once_begun()
            if (exchange := chat.find(self.turn_id)) is None:  # It was rewound or deleted.
                return await send(await self.end("stopped", None, []))
            turn = chat.current if exchange is chat.running else None
            for event in self._missed(exchange, turn):
                await self._tell(event, send)
            if turn is None:
                break
            chat = exchange = None
            if await self._watch(turn, send):
                return
        calls = list(exchange.rounds[-1].values()) if exchange.state == "waiting" else []
        state, error = exchange.state, exchange.error
        for each in calls:
            if each.pending and (failed := answers.get(each.call.id)):
                try:
                    await failed.output()
                except LoopError as raised:
                    state, error = "error", raised
        await send(await self.end(state, explain(error) if state == "error" else None, calls))

    async def _read_once_begun(self) -> Chat:
        """Until a turn has begun, the journal does not say which answer it belongs to."""
        pause = 0.005
        while True:
            chat = await read_chat(self.runner, self.session_id)
            turn = chat.current
            if turn is None or turn.turn_id in chat.turns - self.told:
                return chat
            while await self.runner.current(self.session_id) == turn:
                await trio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                if turn.turn_id not in self.told:
                    break

    def _missed(self, exchange: Exchange, running: SubmittedTurn | None) -> Iterator[Event]:
        yield from _outcomes([call for id, call in exchange.calls.items() if id in self.open])
        skipped = {*self.told, running.turn_id} if running else {*self.told}
        for entry, calls in exchange.steps:
            if entry.turn_id not in skipped:
                self.told.add(entry.turn_id)
                yield from _as_events(entry)
                yield from _outcomes(calls.values())

    async def _watch(self, turn: SubmittedTurn, send: Send) -> bool:
        """Returns whether the answer has ended with this turn."""
        self.told.add(turn.turn_id)
        async with turn.watch() as events:
            async for event in events:
                if isinstance(event, TurnEnded):
                    break
                await self._tell(event, send)
        assert isinstance(event, TurnEnded)
        if event.stop_reason is StopReason.SUSPENDED:
            return False
        state, error = state_of(event.stop_reason, self.last), None
        if state == "error":
            error = explain(event.error)
            if event.stop_reason is StopReason.ERROR:  # The journal keeps nothing of that reply.
                await send(await self.take_back())
        await send(await self.end(state, error, []))
        return True

    async def _tell(self, event: Event, send: Send) -> None:
        if type(event) is TextDelta:
            return await send(self.word(event))
        match event:
            case AttemptDiscarded():
                await send(await self.take_back())
            case ToolStarted(call) if self.open.get(call.id, call).arguments == call.arguments:
                return  # Only a call that has been edited is news.
            case ToolStarted(call):
                self.open[call.id] = call
            case ToolFinished(result) if self.open.pop(result.call_id, None) is None:
                return
        await send(self.word(event))
        if isinstance(event, MessageCompleted) and _is_stored(reply := event.message):
            self.steps, self.last = self.steps + 1, reply
            self.open = {call.id: call for call in reply.tool_calls}


def _is_stored(reply: Message) -> bool:
    said = (each for each in reply.parts if not isinstance(each, Reasoning))
    return any(not isinstance(each, Text) or each.text.strip() for each in said)


def _outcomes(calls: Iterable[Call]) -> Iterator[Event]:
    for each in calls:
        yield ToolStarted(each.call)
        if each.result is not None:
            yield ToolFinished(each.result)


def _as_events(entry: Message) -> Iterator[Event]:
    if entry.role is Role.USER:
        yield Steered(entry.text)
        return
    for part in entry.parts:
        if isinstance(part, Text | Reasoning) and part.text:
            yield TextDelta(part.text) if isinstance(part, Text) else ReasoningDelta(part.text)
    yield MessageCompleted(entry, Usage(), entry.stop_reason or StopReason.END_TURN)
