"""The built-in plugins behind `approve`, `output_type` and `compactor`."""

import inspect
from collections.abc import Callable
from typing import Any

import trio
from attrs import evolve, frozen

from bareloop.compaction.window import Window
from bareloop.conversation.messages import ToolCall
from bareloop.conversation.records import Snapshot
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.events import Compacted
from bareloop.loop.log import Log
from bareloop.loop.plugins import Plugin
from bareloop.loop.turn import Turn
from bareloop.output import TurnOutput
from bareloop.protocols import ApiClient, Ask, Compactor, Reply, Request
from bareloop.tools.answers import answer_schema, parse_answer
from bareloop.tools.context import Answer, Approve, ToolContext

_MAX_OVERFLOWS = 8


@frozen
class Approval(Plugin):
    """It runs after every other `admit`, so that what it approves is what runs."""

    _current: Callable[[], Approve | None]

    async def admit(self, call: ToolCall, context: ToolContext) -> Answer:
        answer: Any = (approve := self._current()) is None or approve(call)
        return await answer if inspect.isawaitable(answer) else answer  # type: ignore[no-any-return]


class TypedAnswer(Plugin):
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._schema = answer_schema(turn.output_type)

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(evolve(request, output_schema=self._schema))

    async def review(self, output: TurnOutput[Any]) -> str | None:
        try:
            self._turn.value = parse_answer(output.text, self._turn.output_type)
        except ValueError as problem:
            return f"Your answer is invalid: {problem}\nAnswer again, with only the JSON object."
        return None


@frozen
class Compaction(Plugin):
    """It runs outside users' plugins, which so see both its requests and its results."""

    _current: Callable[[], Compactor | None]
    _window: Window
    _log: Log

    @trio.lowlevel.enable_ki_protection
    async def model(self, request: Request, ask: Ask) -> Reply:
        compactor, window, history = self._current(), self._window, self._log.history
        window.before_request(request, ask.client)
        if compactor is not None and window.is_full(compactor):
            await self.compact(request, ask)
            request = evolve(request, messages=tuple(history.messages))
        overflows = 0
        while True:
            try:
                reply = await ask(request)
            except ApiError as error:
                if compactor is None or error.kind is not ApiErrorKind.CONTEXT_OVERFLOW:
                    raise
                overflows, size = overflows + 1, window.tokens
                if overflows > _MAX_OVERFLOWS or not await self.compact(request, ask, size):
                    error.args = (
                        f"the history cannot be compacted any further ({error}); rewind() and "
                        "send a shorter prompt, or use a model with a larger window",
                    )
                    raise
                window.overflowed_at(size)
                request = evolve(request, messages=tuple(history.messages))
            else:
                window.after_reply(reply.usage)
                return reply

    async def compact(
        self, request: Request, ask: Ask, size: int | None = None
    ) -> Compacted | None:
        """Shorten the history, as if the window held `size` tokens at most."""
        compactor, history, turn = self._current(), self._log.history, self._log.turn
        assert compactor is not None and turn is not None
        count, tokens = len(history.messages), self._window.tokens
        shorter = await self._window.shorter(compactor, _Aside(ask, request.stream), size)
        if shorter is None:
            return None
        # Between turns, the snapshot must not make the last one look unfinished.
        ending = [evolve(history.ending, extra_usage=turn.usage)] if history.ending else []
        await self._log.commit(Snapshot("compacted", shorter, tuple(history.queued)), *ending)
        turn.publish(event := Compacted(count, len(shorter), tokens, self._window.tokens))
        return event


@frozen
class _Aside:
    _ask: Ask
    _stream: bool

    @property
    def client(self) -> ApiClient:
        return self._ask.client

    async def __call__(self, request: Request, client: ApiClient | None = None, /) -> Reply:
        aside = evolve(request, aside=True, stream=request.stream and self._stream)
        return await self._ask(aside, client)
