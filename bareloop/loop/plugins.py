"""The one seam for policy, and the hooks of a turn's plugins in the order in which they run."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import trio
from attrs import evolve, frozen

from bareloop.conversation.messages import ToolCall, ToolResult
from bareloop.errors import ConfigError
from bareloop.events import Event
from bareloop.output import TurnOutput
from bareloop.protocols import ApiClient, Ask, Reply, Request
from bareloop.support import call_user, require_attribute, require_result
from bareloop.tools.context import Answer, ToolContext

F = TypeVar("F", bound=Callable[..., Any])


class Plugin:
    """Subclass this and override any hook. One that is not overridden costs nothing.

    The first plugin in a list is the outermost. An exception from an async hook settles the
    history and is raised from the turn as it is.
    """

    #: Whether the inner turn of an `agent_tool(inherit=True)` runs under this plugin too.
    inheritable = True

    async def model(self, request: Request, ask: Ask) -> Reply:
        """Runs around a round's reply, with all its attempts, and around a compactor's requests.

        It may pass `ask` another request or client, answer without asking, or return another
        reply. A changed request does not change the history.
        """
        return await ask(request)

    async def admit(self, call: ToolCall, context: ToolContext) -> Answer:
        """Answers as `approve` does, and before it, for each call that has valid arguments."""
        return True

    async def call(
        self, call: ToolCall, context: ToolContext, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        """Runs around a tool. If it does not return, the tool's result is not stored."""
        return await run()

    async def review(self, output: TurnOutput[Any]) -> str | None:
        """Sees a final answer. A text sends it back to the model, up to `Limits.output_retries`."""
        return None

    def event(self, event: Event) -> None:
        """Sees every event, and must not block. An exception is logged."""

    def wrap(self, function: F) -> F:
        """Gives what the turn calls in place of a `Tool`, `approve` or an async hook.

        It is for adapters, such as the bridge that runs these on asyncio.
        """
        return function


def checked(plugins: Iterable[Plugin]) -> list[Plugin]:
    if not isinstance(plugins, Iterable):
        raise ConfigError(f"plugins is a list of Plugin, not {plugins!r}")
    for plugin in (plugins := list(plugins)):
        if not isinstance(plugin, Plugin):
            raise ConfigError(f"a plugin is an instance of a subclass of Plugin, not {plugin!r}")
        for name in ("model", "admit", "call", "review", "event", "wrap"):
            wanted = name not in ("event", "wrap")
            hook = getattr(plugin, name)
            if wanted != any(map(inspect.iscoroutinefunction, (hook, inspect.unwrap(hook)))):
                keyword = "async def" if wanted else "def"
                raise ConfigError(f"{type(plugin).__name__}.{name} is a hook: use `{keyword}`")
    return plugins


def hooks(plugins: Iterable[Plugin], name: str) -> list[Any]:
    default = getattr(Plugin, name)
    found = [getattr(plugin, name) for plugin in plugins]
    return [hook for hook in found if getattr(hook, "__func__", None) is not default]


@frozen
class Asking:
    """The `ask` that a `model` hook is given: the hooks after it, and then the model."""

    _hooks: Sequence[Callable[[Request, Ask], Awaitable[Reply]]]
    _send: Callable[[Request, ApiClient], Awaitable[Reply]]
    client: ApiClient
    _aside: bool = False

    @trio.lowlevel.enable_ki_protection
    async def __call__(self, request: Request, client: ApiClient | None = None, /) -> Reply:
        if not isinstance(request, Request):
            raise ConfigError(f"ask takes a Request, not a {type(request).__name__}")
        if client is None:
            client = self.client
        else:
            require_attribute("ask's client", client, "send", "the result of open_client")
        if self._aside and not request.aside:
            request = evolve(request, aside=True)
        if not self._hooks:
            return await self._send(request, client)
        rest = Asking(self._hooks[1:], self._send, client, request.aside)
        return require_result(self._hooks[0], await call_user(self._hooks[0], request, rest), Reply)
