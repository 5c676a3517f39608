"""The built-in plugin behind `compactor`."""

from collections.abc import Awaitable, Callable

import trio
from attrs import evolve, frozen

from bareloop.compaction.window import Window
from bareloop.conversation.records import Snapshot
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.events import Compacted
from bareloop.plugins.plugin import Plugin
from bareloop.protocols import ApiClient, Ask, Compactor, Reply, Request, TurnLink

_MAX_OVERFLOWS = 8


@frozen
class Compaction(Plugin):
    """It runs outside users' plugins, which so see both its requests and its results."""

    _current: Callable[[], Compactor | None]
    _window: Window
    _turn: TurnLink
    _commit: Callable[..., Awaitable[None]]

    @trio.lowlevel.enable_ki_protection
    async def model(self, request: Request, ask: Ask) -> Reply:
        compactor, window, history = self._current(), self._window, self._window.history
        window.before_request(request, ask.client)
        if compactor is not None and window.is_full(compactor):
            await self._compact(request, ask)
            request = evolve(request, messages=tuple(history.messages))
        overflows = 0
        while True:
            try:
                reply = await ask(request)
            except ApiError as error:
                if compactor is None or error.kind is not ApiErrorKind.CONTEXT_OVERFLOW:
                    raise
                overflows, size = overflows + 1, window.tokens
                if overflows > _MAX_OVERFLOWS or not await self._compact(request, ask, size):
                    error.args = (
                        f"the history cannot be compacted any further ({error}); rewind() and "
                        "send a shorter prompt, or use a model with a larger window",
                    )
                    raise
                window.overflowed_at(size)
                request = evolve(request, messages=tuple(history.messages))
            else:
                window.after_reply(reply)
                return reply

    async def halve(self, request: Request, ask: Ask) -> None:
        self._window.before_request(request, ask.client)
        if request.messages:
            await self._compact(request, ask, self._window.tokens)

    async def _compact(self, request: Request, ask: Ask, size: int | None = None) -> bool:
        """Shorten the history, as if the window held `size` tokens at most."""
        compactor, history, turn = self._current(), self._window.history, self._turn
        assert compactor is not None
        count, tokens = len(history.messages), self._window.tokens
        shorter = await self._window.shorter(compactor, _Aside(ask, request.stream), size)
        if shorter is None:
            return False
        # Between turns, the snapshot must not make the last one look unfinished.
        ending = [evolve(history.ending, extra_usage=turn.usage)] if history.ending else []
        snapshot = Snapshot("compacted", shorter, tuple(history.queued), waited=history.waited)
        await self._commit(snapshot, *ending)
        turn.publish(Compacted(count, len(shorter), tokens, self._window.tokens))
        return True


@frozen
class _Aside:
    _ask: Ask
    _stream: bool

    @property
    def client(self) -> ApiClient:
        return self._ask.client

    async def __call__(self, request: Request, client: ApiClient | None = None) -> Reply:
        aside = evolve(request, aside=True, stream=request.stream and self._stream)
        return await self._ask(aside, client)
