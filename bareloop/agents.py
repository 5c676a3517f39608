"""A session as a tool of another loop.

A `BareLoop` that a function makes for the call, and that has no journal, is *embedded*: its records
go into its parent's history, under that call. So it can wait, and after a crash the function makes
it again and it goes on from its last record. Any other session keeps a history of its own, which
the parent cannot store. It cannot wait, and a crash interrupts its call.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Annotated, Any, Unpack

import trio
from attrs import define, evolve

from bareloop.conversation.history import History, Status
from bareloop.conversation.messages import Role, StopReason, ToolResult
from bareloop.conversation.records import Snapshot, TurnClosed
from bareloop.conversation.rules import unfinished, user_message
from bareloop.conversation.thinking import without_reasoning
from bareloop.conversation.waits import Suspend
from bareloop.errors import ApiError, ConfigError, LoopError, SessionError, TurnCancelled
from bareloop.events import AgentEvent, Event, TurnEnded
from bareloop.loop.core import AgentControl, BareLoop
from bareloop.loop.feed import notify
from bareloop.loop.session import Session
from bareloop.plugins import Plugin
from bareloop.support import require_attribute
from bareloop.tools.context import ToolContext
from bareloop.tools.definition import Tool, ToolOptions, tool
from bareloop.tools.execution import CallContext
from bareloop.tools.threads import root_session_id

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
    inherit: bool | None = None,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A tool that hands a prompt to another agent and returns its answer.

    A function gives each call a fresh agent, whose records live in the outer conversation: it can
    wait, and survives a crash. A ready-made session keeps its history, takes calls in turn, and
    cannot wait. A cancel reaches the inner turn, and its usage counts toward the outer one.

    An inner `BareLoop` runs under the outer turn's `approve` and its `admit` and `call` hooks.
    `inherit=True` adds all other hooks, and `inherit=False` leaves out all. The outer turn gets
    each inner event as an `AgentEvent`, and `on_event` gets it with the context of its call.

    Agents that wait for each other, or nest over 32 deep, get an error. So does a call of this tool
    from inside itself, after 1,000 such calls in one outermost round.
    """
    is_ready_made = isinstance(session, Session)
    if not is_ready_made:
        require_attribute("session", session, "__call__", "a Session or a function that makes one")
    elif inherit:
        _require_loop(session)
    one_at_a_time = trio.Lock()

    async def call(
        prompt: Annotated[str, "The whole task. The agent sees nothing of this conversation."],
        context: ToolContext,
    ) -> str | ToolResult | Suspend:
        if not isinstance(context, CallContext):
            raise ConfigError(f"{name} runs only inside a turn; test its agent by itself")
        user_message(prompt, "")  # A blank one is the model's mistake, and not the program's.
        family = _family_for(name, context)
        inner = session if isinstance(session, Session) else session()
        delegation = _Delegation(inner, context, inherit, on_event, is_new=not is_ready_made)
        with _waiting_for(inner, name, context, family):
            async with one_at_a_time if is_ready_made else contextlib.nullcontext():
                return await delegation.run(prompt)

    if is_ready_made:
        return tool(call, name=name, description=description, **options)
    options.setdefault("on_crash", "retry")
    made: Any = tool(call, name=name, description=description, **options)
    return evolve(made, make_agent=session)  # type: ignore[no-any-return]


class _Delegation(Plugin):
    """One entry into an agent's call. As the inner turn's plugin, it passes the events on."""

    inheritable = is_guard = False

    def __init__(
        self,
        inner: Session,
        context: CallContext,
        inherit: bool | None,
        on_event: Callable[[ToolContext, Event], object] | None,
        *,
        is_new: bool,
    ) -> None:
        self._inner = inner
        self._context = context
        self._outer = context.rounds
        self._inherit = inherit
        self._on_event = on_event
        self._embedded = is_new and isinstance(inner, BareLoop) and inner.journal is None

    def event(self, event: Event) -> None:
        position = event.position if self._embedded else None
        self._outer.turn.feed.publish(AgentEvent(self._context.call.id, event), position)
        if (on_event := self._on_event) is not None:
            notify(lambda event: on_event(self._context, event), event)

    async def run(self, prompt: str) -> str | ToolResult | Suspend:
        context, inner = self._context, self._inner
        if context.is_reentry and not self._embedded:
            return unfinished(context.call.id, began=True)  # Its history did not last.
        try:
            if isinstance(inner, BareLoop):
                return await self._run_loop(inner, prompt)
            if self._inherit:
                _require_loop(inner)
            return await self._run_session(prompt)
        except Exception as error:
            if self._can_outlast(error) or self._was_refused_its_start(error):
                self._outer.stalled[context.call.id] = error
                return Suspend()  # The call stays open, and the outer turn raises the error.
            if self._is_for_the_caller(error):
                context.fail(error)
            await self._outer.turn.proceed()
            raise

    def _can_outlast(self, error: BaseException | None) -> bool:
        """Whether this is an outage after which the outer turn's caller will try again."""
        tool, control = self._context.tool, self._outer.turn.control
        may_retry = self._embedded and tool is not None and tool.on_crash == "retry"
        is_outage = isinstance(error, ApiError) and error.retryable
        return may_retry and is_outage and control.outlasts_outages

    def _was_refused_its_start(self, error: Exception) -> bool:
        """Whether a mistake in the program, which a deploy can mend, kept it from going on."""
        agent = self._context.agent if self._context.is_reentry else None
        is_unfinished = agent is not None and agent.status is not Status.IDLE
        return is_unfinished and isinstance(error, ConfigError)

    def _is_for_the_caller(self, error: Exception) -> bool:
        """Whether an error ends the outer turn too. Any other is the model's to deal with."""
        if isinstance(error, SessionError):
            return self._embedded and error.kind in ("store", "owned")
        if isinstance(error, ConfigError):
            return isinstance(self._inner, BareLoop) or bool(self._inherit)
        if isinstance(error, AssertionError):  # As from a test's script, which must not pass.
            return True
        return bool(self._inherit) and not isinstance(error, LoopError)

    async def _run_loop(self, inner: BareLoop, prompt: str) -> str | Suspend:
        context, outer = self._context, self._outer
        if self._embedded:
            context.agent = outer.history.agent_of(context.call.id)
        agent = context.agent if context.is_reentry else None
        if agent is not None and agent.turn.turn_id is None:
            agent = None  # The crash came before its prompt was stored.
        ending = agent.ending if agent and not (agent.queued or agent.calls) else None
        is_over = ending and ending.stop_reason is not StopReason.SUSPENDED
        if agent and ending and is_over and not self._can_outlast(ending.error):
            return _stored_answer(agent, ending)

        control = AgentControl(
            context, agent.turn.turn_id if agent else None, embedded=self._embedded
        )
        plugins: list[Plugin] = [self]
        if self._inherit is not False:
            plugins += outer.hooks.for_inner_agent(guards_only=not self._inherit)
        plugins += filter(
            None, [p.for_agent(inner, context.call.name) for p in outer.hooks.plugins]
        )
        if context.tool is None or context.tool.on_cancel != "shield":
            outer.turn.control.inner.add(control)
            await outer.turn.proceed()
        try:
            output = await inner.turn(None if agent else prompt, plugins=plugins, control=control)
        finally:
            outer.turn.control.inner.discard(control)
            if not self._embedded and control.started:
                context.agent = History([Snapshot("seeded", inner.history)])
        if output.stop_reason is StopReason.CANCELLED:
            raise TurnCancelled
        if output.stop_reason is StopReason.SUSPENDED:
            return Suspend()
        return _answer(output.text, output.stop_reason)

    async def _run_session(self, prompt: str) -> str:
        """A session that is no `BareLoop` tells its usage only when it ends."""
        events = None
        try:
            async with self._inner.turn_stream(prompt) as events:
                async for event in events:
                    if not isinstance(event, TurnEnded):
                        self.event(event)
                    await self._outer.turn.wait_for_reader()
        finally:
            if events is not None:
                self._context.add_usage(events.output.usage)
                self.event(events.output.events[-1])  # TurnEnded, which a cancel leaves unread.
                self._context.agent = History([Snapshot("seeded", events.output.messages)])
        return _answer(events.output.text, events.output.stop_reason)


def _stored_answer(agent: History, ending: TurnClosed) -> str:
    """The answer of an agent that ended just before a crash. If it failed, that is raised."""
    if ending.error is not None or ending.stop_reason is StopReason.CANCELLED:
        raise ending.error or TurnCancelled()
    replies = (each for each in reversed(agent.messages) if each.role is Role.ASSISTANT)
    texts = (each.text for each in replies if each.turn_id == agent.turn.turn_id)
    return _answer(next(texts, ""), ending.stop_reason)


def _answer(text: str, reason: StopReason) -> str:
    text = without_reasoning(text)
    if reason in (StopReason.END_TURN, StopReason.STOP_SEQUENCE):
        return text
    return f"{text}\n[The agent's answer may be incomplete: it ended in {reason}.]"


# Bounds on agents that call agents


@contextlib.contextmanager
def _waiting_for(
    inner: Session, name: str, context: ToolContext, family: _Family
) -> Iterator[None]:
    """Note that this task works inside `inner`, unless that is already waiting for its caller."""
    caller = _inside.get()[-1][0] if _inside.get() else None
    if caller is not None and (path := _path(inner, caller, set())) is not None:
        cycle = " -> ".join([name, *path, name])
        raise RecursionError(f"these agents would wait for each other in a cycle: {cycle}")
    key = id(context if caller is None else caller)
    waits = _waits.setdefault(key, {})
    waits[wait := object()] = inner, name
    inside = _inside.set((*_inside.get(), (inner, name, family)))
    root = root_session_id.set(root_session_id.get() or context.session_id)
    try:
        yield
    finally:
        root_session_id.reset(root)
        _inside.reset(inside)
        del waits[wait]
        if not waits:
            del _waits[key]


def _family_for(name: str, context: ToolContext) -> _Family:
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


def _require_loop(session: object) -> None:
    if not isinstance(session, BareLoop):
        raise ConfigError(f"inherit=True needs a BareLoop, not a {type(session).__name__}")
