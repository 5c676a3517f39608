"""A session as a tool of another loop."""

from collections.abc import Callable
from typing import Annotated, Unpack

import trio

from bareloop.conversation.messages import StopReason
from bareloop.events import Event, TurnEnded
from bareloop.loop.session import Session
from bareloop.loop.turn import notify
from bareloop.support import require_attribute
from bareloop.tools.context import ToolContext
from bareloop.tools.definition import Tool, ToolOptions, tool


def agent_tool(
    session: Session | Callable[[], Session],
    *,
    name: str,
    description: str,
    on_event: Callable[[ToolContext, Event], object] | None = None,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A tool that hands a prompt to another agent and returns its answer.

    One session keeps its history and takes calls in turn; a function gives each call a fresh one.
    A cancel reaches the inner turn, whose usage counts toward the outer turn however it ends.
    `on_event` sees each inner event, with the context of the call that it belongs to.
    """
    if not isinstance(session, Session):
        require_attribute("session", session, "__call__", "a Session or a function that makes one")
    one_at_a_time = trio.Lock()

    async def delegate(inner: Session, prompt: str, context: ToolContext) -> str:
        def watch(event: Event) -> None:
            if on_event is not None:
                on_event(context, event)

        events = None
        try:
            async with inner.turn_stream(prompt) as events:
                async for event in events:
                    if not isinstance(event, TurnEnded):
                        notify(watch, event)
        finally:
            if events is not None:
                context.add_usage(events.output.usage)
                notify(watch, events.output.events[-1])  # TurnEnded, which a cancel leaves unread.
        text, reason = events.output.text, events.output.stop_reason
        if reason in (StopReason.END_TURN, StopReason.STOP_SEQUENCE):
            return text
        return f"{text}\n[The agent's answer may be incomplete: it ended in {reason}.]"

    async def call(
        prompt: Annotated[str, "The whole task. The agent sees nothing of this conversation."],
        context: ToolContext,
    ) -> str:
        if not isinstance(session, Session):
            return await delegate(session(), prompt, context)
        async with one_at_a_time:
            return await delegate(session, prompt, context)

    return tool(call, name=name, description=description, **options)
