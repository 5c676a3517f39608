"""Running the calls of one round: checked and admitted in order, then together."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import trio
from attrs import define

from bareloop.conversation.arguments import arguments_problem, parse_arguments
from bareloop.conversation.history import REFUSALS, History, OpenCall
from bareloop.conversation.messages import Outcome, Part, StopReason, ToolCall, ToolResult
from bareloop.conversation.records import (
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    Record,
)
from bareloop.conversation.rules import storable_result
from bareloop.conversation.text import shorten
from bareloop.events import ToolStarted
from bareloop.protocols import ToolSpec, TurnLink
from bareloop.support import aside, call_user, open_plain_nursery, require_result
from bareloop.tools.context import Deny, Suspend, ToolContext
from bareloop.tools.decisions import edited, result_of
from bareloop.tools.definition import Tool
from bareloop.tools.execution import Execution
from bareloop.tools.toolset import ToolChoice

_CUT_OFF = (
    "Not run: your reply was cut off at the output token limit, so the arguments may be "
    "incomplete. Try again with less in one reply."
)
_CANNOT_WAIT = Deny(
    "This call would have to wait for an answer from outside, and an inner agent cannot wait."
)
# Checking this many characters of arguments, or 500 parts, can take 10 ms.
_LARGE = 100_000


class Hooks(Protocol):
    """A turn's plugins, their `admit` and `call` hooks, and their `wrap` hooks as one."""

    plugins: list[Any]
    admits: list[Any]
    calls: list[Any]

    def wrap(self, function: Tool) -> Tool: ...

    def is_guarded(self) -> bool: ...


@define(kw_only=True)
class Dispatch:
    turn: TurnLink
    history: History
    #: Applies records, makes them durable even when cancelled, and reports them.
    commit: Callable[..., Awaitable[None]]
    session_id: str
    tools: Mapping[str, Tool]
    hooks: Hooks
    may_suspend: bool
    parallel: int | None
    result_chars: int | None

    async def run(self) -> None:
        """If this is cut short, the calls it never reached are left for `History.closing`."""
        entries = self.history.runnable()
        slots = trio.Semaphore(self.parallel or len(entries))
        batches = [list(batch) for _, batch in itertools.groupby(entries, self._batch_key)]
        for batch, following in itertools.zip_longest(batches, batches[1:]):
            waits = False
            async with open_plain_nursery() as nursery:
                for entry in batch:
                    await self.turn.proceed()
                    verdict = await self._admit(entry)
                    if isinstance(verdict, Execution):
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                        nursery.start_soon(
                            self._run, verdict, slots, name=f"tool {entry.call.name}"
                        )
                        continue
                    if isinstance(verdict, ToolResult):
                        await self._finish(verdict)
                    else:
                        waits, holds = True, following[0].call.id if following else None
                        external = self.tools[verdict.name].function is None
                        await self.commit(CallSuspended(verdict, holds, external=external))
                    await trio.lowlevel.checkpoint()  # There may be thousands, and none blocks.
            if waits:
                return

    def _batch_key(self, entry: OpenCall) -> str | None:
        tool = self.tools.get(entry.call.name)
        return entry.call.id if tool and tool.alone else None

    async def _admit(self, entry: OpenCall) -> Execution | ToolResult | ToolCall:
        """The call ready to run, or the result that it gets instead, or the call that must wait."""
        call, resolved = entry.call, entry.last
        if isinstance(resolved, CallResolved) and resolved.result is not None:
            return resolved.result
        if (tool := self.tools.get(call.name)) is None:
            return _unknown(call, self.tools)
        tool = tool if tool.function is None else self.hooks.wrap(tool)
        context = ToolContext(call, self.session_id, self.turn, self.hooks.plugins)
        large, waits = is_large([call]), tool.function is None
        try:
            function = await aside(_bind, tool, context, large=large)
            # A policy must judge what the tool will get. None is asked about a resolved call.
            if not resolved and (waits or self.hooks.is_guarded()):
                context.call = await aside(tool.as_read, call, large=large)
            unedited = context.call
            # A Suspend does not end the asking, or a call could wait its way past a later guard.
            for admit in () if resolved else self.hooks.admits:
                await self.turn.proceed()
                answer = await call_user(admit, context.call, context)
                if isinstance(answer, ToolCall):
                    context.call = edited(context.call, answer)
                    function = _bind(tool, context)
                elif isinstance(answer, Suspend):
                    waits = True
                elif answer is not True:
                    return result_of(call, answer)
        except _Invalid as invalid:
            return _invalid(context.call, invalid)
        if waits:
            return (
                context.call if self.may_suspend and not resolved else result_of(call, _CANNOT_WAIT)
            )
        context.call = call if context.call is unedited else context.call
        return Execution(tool, function, context, self.result_chars)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, execution: Execution, slots: trio.Semaphore) -> None:
        await self.turn.proceed()
        call, hooks, result = execution.context.call, self.hooks.calls, None
        changed = [] if call is self.history.calls[call.id].call else [CallResolved(call)]
        try:
            await self.commit(*changed, CallStarted(call.id))
            await self.turn.proceed()
            self.turn.publish(ToolStarted(call))
            result = result_of(call, await self._through(hooks, execution))
        except Exception as error:
            self.turn.fail(error)  # So that it wins over a failure of the write below.
            raise
        finally:
            execution.context.answered = True
            # A hook that did not return may have been there to redact the result.
            await self._finish(result or (execution.withheld if hooks else execution.result))
        slots.release()

    @trio.lowlevel.enable_ki_protection
    async def _through(self, hooks: Sequence[Any], execution: Execution) -> ToolResult:
        if not hooks:
            return await execution.run()
        context, run = execution.context, functools.partial(self._through, hooks[1:], execution)
        result = await call_user(hooks[0], context.call, context, run)
        return require_result(hooks[0], result, ToolResult)

    async def _finish(self, result: ToolResult) -> None:
        await self.commit(self.history.answer(storable_result(result, self.result_chars)))


def refuse(
    calls: Sequence[ToolCall],
    reason: StopReason,
    choice: ToolChoice,
    tools: Mapping[str, Tool],
    max_chars: int | None,
) -> list[Record]:
    """Results for the calls of a reply that can never run.

    They are stored with the reply, whose stored form no longer shows what was wrong with them.
    """
    records: list[Record] = []
    for call in calls:
        if reason is StopReason.MAX_TOKENS:
            result = ToolResult(call.id, _CUT_OFF, Outcome.ERROR)
        elif reason in REFUSALS:
            text = f"Not run: the reply ended in {reason}."
            result = ToolResult(call.id, text, Outcome.NOT_STARTED)
        elif choice == "none":
            result = result_of(call, Deny("answer without tools."))
        elif call.name not in tools:
            result = _unknown(call, tools)
        elif problem := arguments_problem(call.arguments):
            result = _invalid(call, problem)
        else:
            continue
        records.append(CallFinished(storable_result(result, max_chars)))
    return records


def _unknown(call: ToolCall, tools: Mapping[str, Tool]) -> ToolResult:
    text = f"Unknown tool {call.name[:200]!r}. The tools are: {list(tools)}."
    return ToolResult(call.id, text, Outcome.ERROR)


def is_large(parts: Sequence[Part]) -> bool:
    """Whether to check them would hold up other tasks."""
    size = sum([len(part.arguments) for part in parts if isinstance(part, ToolCall)])
    return size + 200 * len(parts) > _LARGE


class _Invalid(ValueError):
    """Bad arguments, as distinct from a hook's own `ValueError`."""


def _bind(tool: Tool, context: ToolContext) -> Callable[[], Any]:
    try:
        return tool.bind(parse_arguments(context.call.arguments), context)
    except ValueError as exc:
        raise _Invalid(exc) from None


def _invalid(call: ToolCall, problem: object) -> ToolResult:
    text = (
        f"Invalid arguments for {call.name}: {problem}\nYou sent: {shorten(call.arguments, 1000)}"
    )
    return ToolResult(call.id, text, Outcome.ERROR)


def choice_in(round: int, choice: ToolChoice, specs: Sequence[ToolSpec]) -> ToolChoice:
    """A forced call holds for one round, or the model could never give its answer."""
    possible = specs if choice == "required" else choice in specs
    return choice if choice == "none" or (possible and round == 1) else "auto"
