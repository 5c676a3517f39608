"""The attempts of one round: what the reader has seen of them, and what must be taken back."""

from collections.abc import Awaitable
from typing import Literal

import trio
from attrs import evolve

from bareloop.conversation.messages import Message, Reasoning, Text, ToolCall
from bareloop.errors import ApiError, Phase
from bareloop.events import (
    AttemptDiscarded,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)
from bareloop.protocols import ApiClient, Reply, Request, RoundHandler, TurnLink
from bareloop.streaming.attempt import Attempt, FreshId
from bareloop.support import seconds


class Attempts:
    """The `Round` that a handler is given. Without `fresh_id` it publishes no events."""

    def __init__(
        self,
        turn: TurnLink,
        client: ApiClient,
        request: Request,
        fresh_id: FreshId | None = None,
    ) -> None:
        self.request = request
        #: Whether the deltas last shown belong to an attempt that has not failed.
        self.live = False
        self._turn = turn
        self._client = client
        self._fresh_id = fresh_id
        self._began = trio.current_time()
        self._errors: list[ApiError] = []
        self._last: Attempt | None = None
        self._outcome: Reply | ApiError | None = None
        self._running = self._streamed = False

    @property
    def elapsed(self) -> float:
        return trio.current_time() - self._began

    def through(self, handler: RoundHandler | None) -> Awaitable[Reply]:
        self._began = trio.current_time()
        return self.attempt() if handler is None else handler.run(self)

    async def attempt(
        self,
        *,
        stream: bool | None = None,
        delay: float = 0,
        first_event_timeout: float | None = 600,
        chunk_timeout: float | None = 600,
        timeout: float | None = None,
    ) -> Reply:
        if self._running:
            raise RuntimeError("a round runs one attempt at a time")
        request = self.request if stream is None else evolve(self.request, stream=stream)
        fallback = self._streamed and not request.stream
        self._streamed |= request.stream
        await self._turn.proceed()
        if self._last is not None:
            self._discard("fallback" if fallback else "retry", delay)
        self._running = True
        try:
            if delay > 0:
                await trio.sleep(delay)
            await self._turn.proceed()
            self._last = attempt = Attempt(
                self._turn,
                fresh_id=self._fresh_id,
                first_event_timeout=seconds(first_event_timeout),
                chunk_timeout=seconds(chunk_timeout),
                timeout=max(seconds(timeout), 0),
            )
            self.live = True
            try:
                self._outcome = await attempt.run(self._client, request)
            finally:
                self._began += attempt.paused
            return self._outcome
        except ApiError as error:
            self._failed(error, fallback)
            raise
        finally:
            self._running = False

    def _failed(self, error: ApiError, fallback: bool) -> None:
        self.live = False
        self._outcome = error
        error.earlier = tuple(each for each in self._errors if each is not error)
        if fallback:
            error.phase = Phase.FALLBACK
            if error.earlier:
                error.args = (
                    f"streaming failed ({error.earlier[-1]}), "
                    f"and so did the request without streaming ({error})",
                )
        self._errors.append(error)

    def _discard(self, next: Literal["retry", "fallback"], delay: float) -> None:
        error = self._outcome if isinstance(self._outcome, ApiError) else None
        self.live, self._last, self._outcome = False, None, None
        if self._fresh_id:
            self._turn.publish(AttemptDiscarded(error, next, delay))

    def accept(self, reply: Reply, message: Message) -> None:
        """See to it that the reader has the deltas of the handler's chosen reply, and no others."""
        self.live = False
        if self._last is not None and self._last.shown:
            if reply is self._outcome:
                return
            self._discard("fallback", 0)
        for part in message.parts:
            match part:
                case Text(text) if text:
                    self._turn.publish(TextDelta(text))
                case Reasoning(text) if text:
                    self._turn.publish(ReasoningDelta(text))
                case ToolCall(call_id, name, arguments):
                    self._turn.publish(ToolCallStarted(call_id, name))
                    if arguments:
                        self._turn.publish(ToolCallDelta(call_id, arguments))
