"""A session as a tool of another loop."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any, Unpack

import trio

from bareloop.conversation.messages import StopReason
from bareloop.conversation.thinking import without_reasoning
from bareloop.errors import ConfigError, LoopError
from bareloop.events import Event, TurnEnded
from bareloop.loop.control import TurnControl
from bareloop.loop.core import BareLoop
from bareloop.loop.feed import notify
from bareloop.loop.session import Session
from bareloop.support import require_attribute
from bareloop.tools.context import ToolContext
from bareloop.tools.definition import Tool, ToolOptions, tool

MAX_DEPTH = 32

# The agents whose turns this task is inside, and the calls under way, as (caller, callee, name).
_inside: ContextVar[tuple[Session, ...]] = ContextVar("bareloop agents", default=())
_waits: dict[object, tuple[Session, Session, str]] = {}


def agent_tool(
    session: Session | Callable[[], Session],
    *,
    name: str,
    description: str,
    on_event: Callable[[ToolContext, Event], object] | None = None,
    inherit: bool = False,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A tool that hands a prompt to another agent and returns its answer.

    One session keeps its history and takes calls in turn; a function gives each call a fresh one.
    A cancel reaches the inner turn, whose usage counts toward the outer turn however it ends.
    `on_event` sees each inner event, with the context of the call that it belongs to. `inherit`
    puts an inner `BareLoop` under the outer turn's plugins and `approve`, and denies a call there
    that would be suspended. Agents that wait for each other, or nest over 32 deep, get an error.
    """
    if not isinstance(session, Session):
        require_attribute("session", session, "__call__", "a Session or a function that makes one")
    elif inherit:
        _require_loop(session)
    one_at_a_time = trio.Lock()

    async def delegate(inner: Session, prompt: str, context: ToolContext) -> str:
        def watch(event: Event) -> None:
            if on_event is not None:
                on_event(context, event)

        events, more = None, dict[str, Any]()
        if inherit:
            _require_loop(inner)
            plugins = [each for each in context.plugins if each.inheritable]
            more["plugins"] = plugins
        if inherit or type(inner) is BareLoop:
            more["control"] = TurnControl(may_suspend=False)
        token = _inside.set((*_inside.get(), inner))
        try:
            async with inner.turn_stream(prompt, **more) as events:
                async for event in events:
                    if not isinstance(event, TurnEnded):
                        notify(watch, event)
        except Exception as error:
            if inherit and (isinstance(error, ConfigError) or not isinstance(error, LoopError)):
                context.fail(error)  # It may be from an outer hook, and so is not for the model.
                await trio.sleep_forever()
            raise
        finally:
            _inside.reset(token)
            if events is not None:
                context.add_usage(events.output.usage)
                notify(watch, events.output.events[-1])  # TurnEnded, which a cancel leaves unread.
        text, reason = without_reasoning(events.output.text), events.output.stop_reason
        if reason in (StopReason.END_TURN, StopReason.STOP_SEQUENCE):
            return text
        return f"{text}\n[The agent's answer may be incomplete: it ended in {reason}.]"

    async def call(
        prompt: Annotated[str, "The whole task. The agent sees nothing of this conversation."],
        context: ToolContext,
    ) -> str:
        if len(callers := _inside.get()) >= MAX_DEPTH:
            raise RecursionError(f"agents are nested {MAX_DEPTH} deep; do this task yourself")
        if not isinstance(session, Session):
            inner, lock = session(), trio.Lock()
        else:
            inner, lock = session, one_at_a_time
        if callers and (path := _path(inner, callers[-1], set())) is not None:
            cycle = " -> ".join([name, *path, name])
            raise RecursionError(f"these agents would wait for each other in a cycle: {cycle}")
        if callers:
            _waits[context] = callers[-1], inner, name
        try:
            async with lock:
                return await delegate(inner, prompt, context)
        finally:
            _waits.pop(context, None)

    return tool(call, name=name, description=description, **options)


def _path(start: Session, goal: Session, seen: set[int]) -> list[str] | None:
    """The tools through which `start` is waiting for `goal`, if it is."""
    if start is goal:
        return []
    seen.add(id(start))
    for caller, callee, name in [*_waits.values()]:
        fresh = caller is start and id(callee) not in seen
        if fresh and (rest := _path(callee, goal, seen)) is not None:
            return [name, *rest]
    return None


def _require_loop(session: Session) -> None:
    if not isinstance(session, BareLoop):
        raise ConfigError(f"inherit=True needs a BareLoop, not a {type(session).__name__}")
