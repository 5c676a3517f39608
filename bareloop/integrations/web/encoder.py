"""Streaming one turn to one browser, in whichever protocol.

The runner gives the turn's events, stored and live alike, and a subclass encodes each. How the turn
stands at the end is read from the store, so a stream ends as a reload would show it.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator

import trio
from attrs import evolve

from bareloop import (
    AttemptDiscarded,
    Event,
    MessageCompleted,
    StopReason,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolStarted,
    TurnEnded,
)
from bareloop.conversation.past import PastTurn, Step
from bareloop.eventlog import unwrap
from bareloop.events import AgentEvent
from bareloop.integrations.web.chat import ChatCall, WebChat, id_of, replies_of
from bareloop.integrations.web.content import Json, explain
from bareloop.integrations.web.transport import SendFrames
from bareloop.stores.reader import events_in


class StreamEncoder(ABC):
    """Encodes the answer to one prompt, and knows what the browser has of it."""

    def __init__(self, chat: WebChat, turn_id: str) -> None:
        self.chat = chat
        self.turn_id = turn_id
        #: The number of replies that the browser has, and whether the last one has calls.
        self.replies = 0
        self.ends_in_calls = True
        #: The calls that the browser has without their results, by the id of their `ChatCall`.
        self.open: dict[str, ToolCall] = {}
        self._position: int | None = None

    @abstractmethod
    async def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def encode(self, event: Event) -> Iterable[Json]: ...

    @abstractmethod
    def encode_inner(self, call_id: str, event: Event, position: int | None) -> Iterable[Json]:
        """An event of the agent that works for that call."""

    @abstractmethod
    async def take_back(self) -> Iterable[Json]:
        """Undo what was sent of the reply that is not complete."""

    @abstractmethod
    async def end(self, status: str, error: str | None, calls: list[ChatCall]) -> Iterable[Json]:
        """`calls` are those under the last reply, if the turn waits."""

    def resume(self, turn: PastTurn, step: Step, has_result: Container[str]) -> None:
        """Note that the browser has the answer up to this reply, and some of its results."""
        self.turn_id = id_of(turn)
        self.replies = 1 + [each is step for each in replies_of(turn)].index(True)
        self.open = {it.call.id: it.asked for it in step.calls if it.call.id not in has_result}
        self._position = step.position

    async def write(self, send: SendFrames) -> None:
        await send(await self.begin())
        while True:
            ending = await self._follow(send)
            state = await self.chat.read()
            last = [each for each in state.turns if each.turn_id == self.turn_id]
            turn = last[0] if last else await self.chat.turn(self.turn_id)
            if ending.stop_reason is not StopReason.SUSPENDED:
                state = evolve(state, line=[])  # It may linger there for a moment.
            status = state.status_of(turn) if turn else "stopped"
            if status != "running" or not state.line:
                break
            await trio.sleep(0.02)  # It was answered just as it began to wait.
        error, calls = state.error_of(turn) if turn else None, []
        if status != "error" and ending.stop_reason is StopReason.ERROR:  # It could not begin.
            status, error = "error", explain(ending.error)
        if ending.stop_reason is StopReason.ERROR:  # The journal keeps nothing of that reply.
            await send(await self.take_back())
        for call in self.chat.calls_of(turn) if turn else ():
            if turn and status == "waiting" and call.step is turn.steps[-1]:
                calls.append(call)
            # A call that a new prompt withdrew has had no event.
            if turn and call.step is replies_of(turn)[-1] and call.past.result:
                await self._send(ToolFinished(call.result), send)
        await send(await self.end(status, error, calls))

    async def _follow(self, send: SendFrames) -> TurnEnded:
        turn = self.chat.runner.find(self.chat.id, self.turn_id)
        async with turn.watch(after=self._position, whole=True) as events:
            while not isinstance(event := await anext(events), TurnEnded):
                await self._send(event, send)
        return event

    async def _send(self, event: Event, send: SendFrames) -> None:
        if type(event) is TextDelta:
            return await send(self.encode(event))
        if event.position is not None:
            self._position = event.position
        match event:
            case AgentEvent():
                return await send(self.encode_inner(*agent_and_event(event), event.position))
            case AttemptDiscarded():
                await send(await self.take_back())
            case ToolStarted(call) if self.open.get(call.id, call).arguments == call.arguments:
                return  # Only a call that has been edited is news.
            case ToolStarted(call):
                self.open[call.id] = call
            case ToolFinished(result) if self.open.pop(result.call_id, None) is None:
                return
        await send(self.encode(event))
        if isinstance(event, MessageCompleted) and event.position is not None:
            calls = event.message.tool_calls
            self.replies, self.ends_in_calls = self.replies + 1, bool(calls)
            self.open = {call.id: call for call in calls}


def agent_and_event(event: Event) -> tuple[str, Event]:
    """The id of the `ChatCall` whose agent an event is from, or else "", and the event itself."""
    path, inner = unwrap(event)
    return "/".join(path), inner


def inner_events(call: ChatCall) -> Iterator[tuple[str, Event, int | None]]:
    """The stored events of the agents under a call, as `encode_inner` gets them."""
    for event in (each for turn in call.past.agent for each in events_in(turn)):
        yield *agent_and_event(AgentEvent(call.id, event)), event.position
