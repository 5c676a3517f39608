"""A session as a tool of another loop."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any, Unpack

import trio
from attrs import define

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
from bareloop.tools.threads import principal

MAX_DEPTH = 32
#: Depth alone is no bound: an agent that calls itself twice makes 2**32 agents.
MAX_RECURSIONS = 1000


@define
class _Family:
    """All the agents that one round of the outermost conversation has set to work."""

    recursions: int = 0


_families = weakref.WeakValueDictionary[tuple[str, str, int], _Family]()
# The agents whose turns this task is inside, outermost first, each with the name of its tool.
_inside: ContextVar[tuple[tuple[Session, str, _Family], ...]] = ContextVar("agents", default=())
# The calls under way, as (callee, name), by the identity of the caller.
_waits: dict[int, dict[object, tuple[Session, str]]] = {}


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
    that would be suspended. Agents that wait for each other, or nest over 32 deep, get an error. So
    does a call of this tool from inside itself, after 1,000 such calls in one outermost round.
    """
    if not isinstance(session, Session):
        require_attribute("session", session, "__call__", "a Session or a function that makes one")
    elif inherit:
        _require_loop(session)
    one_at_a_time = trio.Lock()

    async def delegate(inner: Session, prompt: str, context: ToolContext, family: _Family) -> str:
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
        token = _inside.set((*_inside.get(), (inner, name, family)))
        on_behalf = principal.set(principal.get() or context.session_id)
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
            principal.reset(on_behalf)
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
        family = _admit(name, context)
        if not isinstance(session, Session):
            inner, lock = session(), trio.Lock()
        else:
            inner, lock = session, one_at_a_time
        caller = _inside.get()[-1][0] if _inside.get() else None
        if caller is not None and (path := _path(inner, caller, set())) is not None:
            cycle = " -> ".join([name, *path, name])
            raise RecursionError(f"these agents would wait for each other in a cycle: {cycle}")
        key = id(context if caller is None else caller)
        waits = _waits.setdefault(key, {})
        waits[wait := object()] = inner, name
        try:
            async with lock:
                return await delegate(inner, prompt, context, family)
        finally:
            del waits[wait]
            if not waits:
                del _waits[key]

    return tool(call, name=name, description=description, **options)


def _admit(name: str, context: ToolContext) -> _Family:
    """The family of a new agent, or an error if it is one too many."""
    if not (callers := _inside.get()):
        return _families.setdefault((context.session_id, context.turn_id, context.round), _Family())
    if len(callers) >= MAX_DEPTH:
        raise RecursionError(f"agents are nested {MAX_DEPTH} deep; do this task yourself")
    _, _, family = callers[0]
    if any(outer == name for _, outer, _ in callers):
        if family.recursions >= MAX_RECURSIONS:
            raise RecursionError(
                f"agents have called themselves {MAX_RECURSIONS:,} times; do this task yourself"
            )
        family.recursions += 1
    return family


def _path(start: Session, goal: Session, seen: set[int]) -> list[str] | None:
    """The tools through which `start` is waiting for `goal`, if it is."""
    if start is goal:
        return []
    seen.add(id(start))
    for callee, name in [*_waits.get(id(start), {}).values()]:
        if id(callee) not in seen and (rest := _path(callee, goal, seen)) is not None:
            return [name, *rest]
    return None


def _require_loop(session: Session) -> None:
    if not isinstance(session, BareLoop):
        raise ConfigError(f"inherit=True needs a BareLoop, not a {type(session).__name__}")
