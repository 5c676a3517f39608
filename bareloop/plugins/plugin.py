"""The one seam for policy."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from bareloop.conversation.messages import ToolCall, ToolResult
from bareloop.errors import ConfigError
from bareloop.events import Event
from bareloop.output import TurnOutput
from bareloop.protocols import Ask, Reply, Request
from bareloop.tools.context import Decision, ToolContext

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

    async def admit(self, call: ToolCall, context: ToolContext) -> Decision:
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


#: The plugins that a turn needs on behalf of whoever called the current task. The bridge sets it.
caller_plugins: ContextVar[tuple[Plugin, ...]] = ContextVar("caller_plugins", default=())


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
