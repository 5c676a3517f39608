"""The hooks of a turn's plugins, built-in ones included, in the order in which they run."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

import trio
from attrs import evolve, frozen

from bareloop.compaction.window import Window
from bareloop.digest import Digest
from bareloop.errors import ConfigError
from bareloop.output import TurnOutput
from bareloop.plugins.answer import TypedAnswer
from bareloop.plugins.approval import Approval
from bareloop.plugins.compaction import Compaction
from bareloop.plugins.limits import Limits, Meter
from bareloop.plugins.plugin import Plugin, hooks
from bareloop.protocols import ApiClient, Ask, Compactor, Reply, Request, RoundHandler, TurnLink
from bareloop.support import call_user, require_attribute, require_result
from bareloop.tools.context import Approve
from bareloop.tools.toolset import ToolSet

Send = Callable[[Request, ApiClient], Awaitable[Reply]]


class Settings(Protocol):
    """What is read from the loop anew for each round."""

    client: ApiClient
    system: str | None
    stream: bool
    stream_handler: RoundHandler | None
    limits: Limits
    approve: Approve | None
    compactor: Compactor | None

    @property
    def tools(self) -> ToolSet: ...

    @property
    def session_id(self) -> str: ...


class Chain:
    def __init__(
        self,
        settings: Settings,
        plugins: Sequence[Plugin],
        turn: TurnLink,
        digest: Digest,
        window: Window,
        commit: Callable[..., Awaitable[None]],
    ) -> None:
        self._turn = turn
        self._settings = settings
        self._meter = Meter(settings.limits, turn, digest)
        self._compaction = Compaction(lambda: settings.compactor, window, turn, commit)
        self._wrappers = hooks(plugins, "wrap")[::-1]
        typed = [] if turn.output_type is None else [TypedAnswer(turn)]
        approval = Approval(lambda: settings.approve and self.wrap(settings.approve))
        # Approvals go last, and those that an inner turn inherits go after its own.
        self.plugins = sorted([approval, *plugins], key=lambda each: isinstance(each, Approval))
        self.admits, self.calls = self._hooks("admit"), self._hooks("call")
        self._models = [partial(_users_model, hook) for hook in self._hooks("model")]
        self._own_models = hooks([self._meter, *typed, self._compaction], "model")
        self._reviews = [*hooks(typed, "review"), *self._hooks("review")]

    def _hooks(self, name: str) -> list[Any]:
        return [self.wrap(hook) for hook in hooks(self.plugins, name)]

    def is_guarded(self) -> bool:
        return len(self.admits) > 1 or self._settings.approve is not None

    def wrap(self, function: Any) -> Any:
        for wrap in self._wrappers:
            function = wrap(function)
        return function

    def ask(self, request: Request, send: Send, client: ApiClient) -> Awaitable[Reply]:
        return Asking([*self._own_models, *self._models], send, client)(request)

    async def compact(self, request: Request, send: Send, client: ApiClient) -> None:
        await self._compaction.halve(request, Asking(self._models, send, client))

    async def review(self, output: Callable[[], TurnOutput[Any]]) -> str | None:
        """What to tell the model, if its answer will not do."""
        for review in self._reviews:
            await self._turn.proceed()
            text = await call_user(review, output())
            if text is not None and require_result(review, text, str).strip():
                self._turn.value = None
                self._meter.count_correction(text)
                return str(text)
        return None


@frozen
class Asking:
    """The `ask` that a `model` hook is given: the hooks after it, and then the model."""

    _hooks: Sequence[Callable[[Request, Ask], Awaitable[Reply]]]
    _send: Send
    client: ApiClient
    _aside: bool = False

    # Not async, since every wait of the client would resume through one more frame.
    def __call__(self, request: Request, client: ApiClient | None = None) -> Awaitable[Reply]:
        if not isinstance(request, Request):
            raise ConfigError(f"ask takes a Request, not a {type(request).__name__}")
        if client is None:
            client = self.client
        else:
            require_attribute("ask's client", client, "send", "the result of open_client")
        if self._aside and not request.aside:
            request = evolve(request, aside=True)
        if not self._hooks:
            return self._send(request, client)
        return self._hooks[0](request, Asking(self._hooks[1:], self._send, client, request.aside))


@trio.lowlevel.enable_ki_protection
async def _users_model(hook: Callable[..., Awaitable[Reply]], request: Request, ask: Ask) -> Reply:
    return require_result(hook, await call_user(hook, request, ask), Reply)
