"""`Plugin`, the one seam for users' policy, and the order in which a turn calls the hooks."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from bareloop.conversation.messages import ToolCall, ToolResult
from bareloop.errors import ConfigError
from bareloop.events import Event
from bareloop.output import TurnOutput
from bareloop.protocols import Ask, Reply, Request
from bareloop.tools.context import Approve, Decision, ToolContext
from bareloop.tools.definition import Tool

if TYPE_CHECKING:
    from bareloop.loop.core import BareLoop

F = TypeVar("F", bound=Callable[..., Any])


class Plugin:
    """Subclass this and override any hook. One that is not overridden costs nothing.

    The first plugin in a list is the outermost. An exception from an async hook settles the
    history and is raised from the turn as it is.
    """

    #: Whether inner agents run under this plugin too, as far as their `agent_tool` says.
    inheritable = True
    #: Whether a turn that was given this plugin refuses to go on without it, after a restart.
    is_guard = True
    #: Whether the loop keeps the whole past and whole results, which `Recall` needs.
    keeps_the_past = False

    def extra_tools(self) -> Iterable[Tool]:
        """Tools that the plugin brings along. It is asked when a turn begins."""
        return ()

    async def model(self, request: Request, ask: Ask) -> Reply:
        """Runs around a round's reply, with all its attempts, and around a compactor's requests.

        It may pass `ask` another request or client, answer without asking, or return another
        reply. A changed request does not change the history. A tool that it leaves out cannot be
        called in that round.
        """
        return await ask(request)

    async def admit(self, call: ToolCall, context: ToolContext) -> Decision:
        """Answers as `approve` does, and before it, for each call that has valid arguments.

        It is asked again whenever another hook or an approval edits the arguments.
        """
        return True

    async def call(
        self, call: ToolCall, context: ToolContext, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        """Runs around a tool, and sees every result. If it does not return, none is stored.

        Where a denial or a supplied result takes the tool's place, that is `context.supplied`, and
        `run` only returns it. If the tool waits, `run` is cancelled, and comes again at the wake.
        """
        return await run()

    async def review(self, output: TurnOutput[Any]) -> str | None:
        """Sees an answer before it is stored. A text refuses it, and is sent to the model."""
        return None

    def event(self, event: Event) -> None:
        """Sees every event, and must not block. An exception is logged."""

    def for_agent(self, agent: "BareLoop", name: str) -> "Plugin | None":
        """Another plugin, for one turn of the inner agent of the tool `name`. Tracing uses it."""
        return None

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


def overrides(plugin: Plugin, name: str) -> bool:
    return getattr(getattr(plugin, name), "__func__", None) is not getattr(Plugin, name)


def guard_names(plugins: Iterable[Plugin]) -> tuple[str, ...]:
    """The classes of those plugins without which a turn would not be the same turn."""
    deciding = ("model", "admit", "call", "review", "extra_tools")
    guards = [p for p in plugins if p.is_guard and any(overrides(p, name) for name in deciding)]
    return tuple(dict.fromkeys([type(plugin).__name__ for plugin in guards]))


class Approval(Plugin):
    """A loop's `approve`, as a plugin, which is how inner agents inherit it."""

    is_guard = False

    def __init__(self, current: Callable[[], Approve | None], hooks: "Hooks") -> None:
        self.current = current
        self._hooks = hooks

    async def admit(self, call: ToolCall, context: ToolContext) -> Decision:
        if (approve := self.current()) is None:
            return True
        with self._hooks.ending_the_turn():
            answer: Any = self._hooks.wrap(approve)(call)
            decision: Decision = await answer if inspect.isawaitable(answer) else answer
            return decision


class InheritedGuards(Plugin):
    """The `admit` and `call` hooks of an outer turn's plugin, and none of its others."""

    is_guard = False

    def __init__(self, origin: Plugin, hooks: "Hooks") -> None:
        self.origin = origin
        self._hooks = hooks
        for name in ("admit", "call"):
            if overrides(origin, name):
                setattr(self, name, functools.partial(self._run, hooks.wrap(getattr(origin, name))))

    async def _run(self, hook: Callable[..., Awaitable[object]], *args: object) -> object:
        with self._hooks.ending_the_turn():
            return await hook(*args)


class Hooks:
    """The hooks of one turn's plugins, outermost first.

    Approvals come after every `admit`, so that what is approved is what runs. Those that an inner
    agent inherits come after its own, and so have the last word.
    """

    def __init__(self, plugins: Sequence[Plugin], approve: Callable[[], Approve | None]) -> None:
        #: Ends the turn that these hooks belong to.
        self.fail: Callable[[Exception], object] = lambda error: None
        own = [id(each) for each in plugins]
        # An inner agent may have the same plugin as its parent, which then acts once.
        plugins = [p for p in plugins if not (type(p) is InheritedGuards and id(p.origin) in own)]
        self.approvals = [Approval(approve, self), *[p for p in plugins if type(p) is Approval]]
        others = [each for each in plugins if type(each) is not Approval]
        self.plugins = [*others, *self.approvals]
        self._wrappers = [each.wrap for each in reversed(others) if overrides(each, "wrap")]
        self.keep_the_past = any(each.keeps_the_past for each in others)
        self.listeners = [each.event for each in others if overrides(each, "event")]
        self.models, self.admits, self.calls, self.reviews = (
            [self.wrap(getattr(each, name)) for each in others if overrides(each, name)]
            for name in ("model", "admit", "call", "review")
        )

    def wrap(self, function: Any) -> Any:
        for wrap in self._wrappers:
            function = wrap(function)
        return function

    def for_inner_agent(self, *, guards_only: bool) -> list[Plugin]:
        plugins = [each for each in self.plugins if each.inheritable]
        if not guards_only:
            return plugins
        return [
            each if isinstance(each, Approval | InheritedGuards) else InheritedGuards(each, self)
            for each in plugins
        ]

    @contextlib.contextmanager
    def ending_the_turn(self) -> Iterator[None]:
        """A guard that fails inside an inner agent ends its own turn too, and tells no model."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise
