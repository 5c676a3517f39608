"""Running one call under its timeout and its cancel policy."""

import inspect
from collections.abc import Callable
from typing import Any

import trio

from bareloop.conversation.messages import Outcome, ToolResult
from bareloop.conversation.rules import unfinished
from bareloop.secrets import get_logger
from bareloop.support import open_plain_nursery
from bareloop.tools.context import ToolContext
from bareloop.tools.definition import Tool
from bareloop.tools.results import as_result
from bareloop.tools.threads import NoThread, Place

logger = get_logger()


class Execution:
    """`result` is true at every instant, so it can be read however `run` ends."""

    def __init__(
        self, tool: Tool, function: Callable[[], Any], context: ToolContext, max_chars: int | None
    ) -> None:
        self.context = context
        self._tool = tool
        self._function = function
        self._max_chars = max_chars
        self._id = context.call.id
        self._began = False
        self._result: ToolResult | None = None

    @property
    def result(self) -> ToolResult:
        return self._result or unfinished(self._id, began=self._began)

    @property
    def withheld(self) -> ToolResult:
        """What is true of the call, without anything that the tool gave."""
        if self._result is None:
            return self.result
        text = "The call ran to its end, but the turn was stopped before its result was ready."
        return ToolResult(self._id, text, Outcome.INTERRUPTED)

    async def run(self) -> ToolResult:
        """A hook may call this again, to retry."""
        self._result, self.context.error, self.context.stopped = None, None, False
        try:
            run = self._shielded if self._tool.on_cancel == "shield" else self._timed
            if self._tool.is_async:
                await run(None)
            else:
                async with Place(self.context.session_id) as place:  # Before the timeout starts.
                    await run(place)
        except NoThread as why:
            logger.warning("no thread for the tool %s: %s", self._tool.name, why)
            text = f"Not run: there is no thread for it, because {why}. It had no effect."
            self._result = ToolResult(self._id, text, Outcome.ERROR)
        except trio.Cancelled:
            # A tool that finished all the same keeps its result. The next checkpoint raises again.
            if self._result is None:
                raise
        finally:
            self.context.stopped = True
        return self.result

    async def _shielded(self, place: Place | None) -> None:
        shield = trio.CancelScope(shield=True)

        @trio.lowlevel.enable_ki_protection
        async def start_grace_on_cancel() -> None:
            try:
                await trio.sleep_forever()
            finally:
                self.context.stopped = True
                shield.deadline = trio.current_time() + self._tool.grace

        async with open_plain_nursery() as nursery:
            with shield:
                nursery.start_soon(start_grace_on_cancel)
                await self._timed(place)
            nursery.cancel_scope.cancel()

    async def _timed(self, place: Place | None) -> None:
        if (tool := self._tool).timeout is None:
            return await self._outcome(place)
        with trio.move_on_after(tool.timeout) as clock:
            await self._outcome(place)
        if clock.cancelled_caught or (clock.cancel_called and not tool.is_async):
            text = f"The call timed out after {tool.timeout:g} s."
            if self._result:
                text += f" It could not be stopped, and ended later with:\n{self._result.text}"
            self._result = ToolResult(self._id, text, Outcome.ERROR)

    async def _outcome(self, place: Place | None) -> None:
        name = self._tool.name
        try:
            self._result = await as_result(self._id, await self._invoke(place), self._max_chars)
        except _NotStarted:
            pass
        except Exception as exc:
            logger.warning("the tool %s raised", name, exc_info=True)
            self.context.error = exc
            self._result = ToolResult(self._id, _describe(exc), Outcome.ERROR)
        except BaseExceptionGroup as group:
            # A nursery of the tool's failed while it was being cancelled.
            errors, rest = group.split(Exception)
            if errors:
                logger.warning("the tool %s raised as it stopped", name, exc_info=errors)
            raise rest or group from None

    @trio.lowlevel.disable_ki_protection
    async def _invoke(self, place: Place | None) -> object:
        if place is None:
            value = self._begin()
        else:
            abandon, name = self._tool.on_cancel != "wait", f"bareloop tool {self._tool.name}"
            (value,) = await place.run(self._in_thread, abandon=abandon, name=name)
        # Also for an async function behind a sync wrapper.
        return await value if inspect.isawaitable(value) else value

    def _in_thread(self) -> tuple[object]:
        try:
            return (self._begin(),)  # Boxed, since trio refuses a coroutine from a thread.
        except SystemExit as stop:  # From argparse, say. In a thread it does not end the program.
            raise RuntimeError(f"the tool called sys.exit({stop.code!r})") from stop

    def _begin(self) -> object:
        # Set first, check second: a thread abandoned right here is then either seen to have
        # begun, or sees the cancel.
        began, self._began = self._began, True
        if self.context.cancelled:
            self._began = began
            raise _NotStarted
        return self._function()


class _NotStarted(Exception):
    pass


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(_describe, error.exceptions))
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
