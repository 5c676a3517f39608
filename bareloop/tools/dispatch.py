"""Running the calls of one round: checked and approved in order, then together."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence

import trio
from attrs import frozen

from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import Outcome, ToolCall, ToolResult
from bareloop.conversation.records import CallFinished, CallStarted, Record
from bareloop.conversation.rules import storable_result
from bareloop.conversation.text import shorten
from bareloop.events import ToolFinished, ToolStarted
from bareloop.protocols import TurnLink
from bareloop.support import open_plain_nursery
from bareloop.tools.call import Call
from bareloop.tools.context import Approve, Deny, ToolContext
from bareloop.tools.definition import Tool


@frozen(kw_only=True)
class Dispatch:
    turn: TurnLink
    session_id: str
    tools: Mapping[str, Tool]
    approve: Approve | None
    parallel: int | None
    result_chars: int | None
    #: Applies a record and makes it durable, even when cancelled.
    commit: Callable[[Record], Awaitable[None]]

    async def run(self, calls: Sequence[ToolCall]) -> None:
        """If this is cut short, the calls it never reached are left for `History.closing`."""
        slots = trio.Semaphore(self.parallel or len(calls))
        for _, batch in itertools.groupby(calls, self._batch_key):
            async with open_plain_nursery() as nursery:
                for call in batch:
                    await self.turn.proceed()
                    cleared = await self._clear(call)
                    if isinstance(cleared, ToolResult):
                        await self._finish(cleared)
                    else:
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                        nursery.start_soon(self._run, cleared, slots, name=f"tool {call.name}")

    async def refuse(self, calls: Sequence[ToolCall], why: str, outcome: Outcome) -> None:
        for call in calls:
            await self._finish(ToolResult(call.id, why, outcome))

    def _batch_key(self, call: ToolCall) -> str | None:
        return call.id if call.name in self.tools and self.tools[call.name].alone else None

    async def _clear(self, call: ToolCall) -> Call | ToolResult:
        """The call ready to run, or the result that says why it will not."""
        tool = self.tools.get(call.name)
        if tool is None:
            text = f"Unknown tool {call.name[:200]!r}. The tools are: {list(self.tools)}."
            return ToolResult(call.id, text, Outcome.ERROR)
        context = ToolContext(call, self.session_id, self.turn)
        try:
            given = "{}" if call.arguments.strip() in ("", "null") else call.arguments
            function = tool.bind(parse_arguments(given), context)
        except ValueError as exc:
            text = f"Invalid arguments for {tool.name}: {exc}\nYou sent: {shorten(given, 1000)}"
            return ToolResult(call.id, text, Outcome.ERROR)
        # Only True lets a call through, so a callback that forgets to answer denies.
        if (answer := await self._approval(call)) is not True:
            reason = (answer if isinstance(answer, Deny) else Deny()).reason
            return ToolResult(call.id, f"Denied: {reason}", Outcome.DENIED)
        return Call(tool, function, context)

    @trio.lowlevel.disable_ki_protection
    async def _approval(self, call: ToolCall) -> object:
        answer = self.approve is None or self.approve(call)
        return await answer if inspect.isawaitable(answer) else answer

    @trio.lowlevel.enable_ki_protection
    async def _run(self, call: Call, slots: trio.Semaphore) -> None:
        await self.turn.proceed()
        try:
            await self.commit(CallStarted(call.context.call.id))
            await self.turn.proceed()
            self.turn.publish(ToolStarted(call.context.call))
            await call.run()
        finally:
            await self._finish(call.result)
        slots.release()

    async def _finish(self, result: ToolResult) -> None:
        result = storable_result(result, self.result_chars)
        await self.commit(CallFinished(result))
        self.turn.publish(ToolFinished(result))
