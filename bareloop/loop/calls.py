"""The tools' half of a round: calls are admitted in order, and then run together.

A call is entered only once its `CallStarted` is durable, so after a crash the journal knows of
every call that may have acted. It is entered once, unless its tool waits or allows a retry. It
comes back in one of four ways:

- With a result, which passes the `call` hooks, is capped, and is stored with the tool's states.
- With a `Suspend`, which is stored with the tool's states. The answer makes it ready again.
- Cut short by a cancel or a failure, which gives it the result that is true of it.
- Cut short by a hand-over to another process, which leaves it open if it allows a retry.

A tool that runs `alone` divides the calls into batches, and no batch starts before the last has
all of its results. Within a batch, calls that take the same `State` run one after another.
"""

import copy
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import trio
from attrs import evolve

from bareloop import clock
from bareloop.conversation.arguments import arguments_problem
from bareloop.conversation.history import REFUSALS
from bareloop.conversation.messages import Message, Outcome, Part, StopReason, ToolCall, ToolResult
from bareloop.conversation.records import (
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    OpenCall,
    Record,
    StateChanged,
)
from bareloop.conversation.rules import storable_result
from bareloop.conversation.text import excerpt, shorten, valid_unicode
from bareloop.conversation.waits import Deny, Suspend, Wake
from bareloop.conversation.withdrawal import (
    result_of_withdrawn,
    with_edit_noted,
    with_work_of,
    without_text,
)
from bareloop.errors import ConfigError
from bareloop.loop.decisions import (
    MAX_WHOLE_CHARS,
    Admission,
    InvalidArguments,
    overdue,
    result_of,
)
from bareloop.secrets import hide_credentials
from bareloop.support import call_user, open_plain_nursery, require_result
from bareloop.tools.context import ToolContext
from bareloop.tools.definition import Tool
from bareloop.tools.execution import CallContext, Execution
from bareloop.tools.results import without_read_ahead
from bareloop.tools.state import dump_state

if TYPE_CHECKING:
    from bareloop.loop.rounds import Rounds

_CUT_OFF = (
    "Not run: your reply was cut off at the output token limit, so the arguments may be "
    "incomplete. Try again with less in one reply."
)
_CANNOT_WAIT = (
    "This call would have to wait for an answer from outside, and this agent cannot wait."
)
# Checking this many characters of arguments, or 500 parts, can take 10 ms.
_LARGE = 100_000


async def run_calls(rounds: "Rounds") -> None:
    """Take the open calls as far as they can go. If this is cut short, `settle` does the rest."""
    history = rounds.history

    def batch_of(call_id: str) -> str | None:
        tool = rounds.tools.get(history.calls[call_id].call.name)
        return call_id if tool and tool.alone else None

    def is_open(call_id: str) -> bool:
        return call_id in history.calls and not isinstance(
            history.calls[call_id].last, CallFinished
        )

    def is_any_due() -> bool:
        return rounds.turn.control.acts_on_deadlines and bool(overdue(history))

    if is_any_due():  # First, so that a wait which has run out need not outlast other calls.
        await rounds.writer.decide(lambda: overdue(history))
    batches = [list(ids) for _, ids in itertools.groupby(filter(is_open, history.calls), batch_of)]
    for batch in batches:
        while any(map(is_open, batch)):
            if ready := [id for id in batch if history.is_ready(id) and id not in rounds.stalled]:
                await _Batch(rounds).run(ready)
            elif is_any_due():
                await rounds.writer.decide(lambda: overdue(history))
            else:
                return


class _Batch:
    """Calls that may run together."""

    def __init__(self, rounds: "Rounds") -> None:
        self._rounds = rounds
        self._turn = rounds.turn
        self._history = rounds.history
        self._writer = rounds.writer
        #: For each state, the end of the latest call that takes it.
        self._state_users: dict[type, trio.Event] = {}

    async def run(self, call_ids: Sequence[str]) -> None:
        slots = trio.Semaphore(self._rounds.limits.parallel_tools or len(call_ids))
        async with open_plain_nursery() as nursery:
            # The turn must know why it ends before the calls that are running are cancelled.
            with self._rounds.hooks.ending_the_turn():
                for call_id in call_ids:
                    await self._turn.proceed()
                    if execution := await self._admit(self._history.calls[call_id]):
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                        self._start(nursery, execution, slots)
                    else:
                        await trio.lowlevel.checkpoint()  # There may be thousands, and none blocks.

    # Before the tool

    async def _admit(self, entry: OpenCall) -> Execution | None:
        """The call, ready to run. Otherwise this stores its result, or that it waits."""
        context, last = self._context_of(entry), entry.last
        match await self._judge(entry, context):
            case Execution() as execution:
                return execution
            case CallSuspended() as wait:
                await self._writer.commit(wait)
            case ToolResult() as result:
                if not (isinstance(last, CallResolved) and last.result and last.screened):
                    result = await screen(self._rounds.hooks.calls, context, result)
                await self._writer.commit(self._finished(context, result))
        return None

    async def _judge(
        self, entry: OpenCall, context: CallContext
    ) -> Execution | CallSuspended | ToolResult:
        """Whether the call runs, waits, or gets a result in its tool's place.

        A call that someone else runs waits for its result only once it has every approval.
        """
        rounds, last = self._rounds, entry.last
        if isinstance(last, CallResolved) and last.result is not None:
            return last.result
        if entry.start and not self._may_enter_again(entry, context.tool):
            return self._lost(entry)
        if (tool := context.tool) is None:
            return _unknown(entry.call, rounds.tools)
        tool = tool if tool.function is None else rounds.hooks.wrap(tool)

        admission, refusal = Admission(tool, context, large=is_large([entry.call])), None
        try:
            await admission.bind()
            if last is None:
                refusal = await admission.ask_everyone()
            elif isinstance(last, CallResolved) and entry.wait and entry.wait.call != last.call:
                refusal = await admission.ask_about_edit()
        except InvalidArguments as problem:
            return self._lost(entry) if entry.start else _invalid(context.call, problem)
        if refusal is not None:
            return refusal
        if not admission.waits and tool.function is not None:
            return Execution(tool, admission.function, context, self._chars_to_read(tool))
        if not self._turn.control.may_suspend:
            return result_of(entry.call, Deny(_CANNOT_WAIT))
        # A wait's id is unique in the whole tree, so only the first wait of an outermost call can
        # go by the call's own.
        is_first = rounds.outer is None and entry.wait is None
        wait_id = None if is_first else "wait_" + os.urandom(12).hex()
        if admission.waits:
            return _suspension(context.call, admission.waits, wait_id)
        return CallSuspended(context.call, external=True, wait_id=wait_id)

    def _context_of(self, entry: OpenCall) -> CallContext:
        context = CallContext(entry.call, self._rounds)
        context.tool, context.sleeps = self._rounds.tools.get(entry.call.name), entry.sleeps
        context.agent = self._history.agents.get(entry.call.id)
        if entry.start is not None:
            context.is_reentry, context.key = True, entry.start.key or context.key
        if entry.wait is not None and entry.answer is not None:
            # Copies, so that a tool which changes them is retried with what was stored.
            context.wake = copy.deepcopy(Wake(entry.wait.note, entry.answer.answer))
        elif entry.wait is not None:
            context.approved, context.suspension = True, entry.wait
        return context

    def _may_enter_again(self, entry: OpenCall, tool: Tool | None) -> bool:
        if tool is None or tool.function is None:
            return False
        if entry.call.id in self._history.agents and tool.make_agent is None:
            return False
        if not self._history.is_cut_off(entry.call.id):
            return True
        return entry.start is not None and entry.start.retry and tool.on_crash == "retry"

    def _lost(self, entry: OpenCall) -> ToolResult:
        return result_of_withdrawn(entry, self._history.agents.get(entry.call.id), may_quote=True)

    def _finished(self, context: CallContext, result: ToolResult) -> CallFinished:
        cap = self._rounds.result_chars(context.tool)
        result = without_read_ahead(result, self._chars_to_read(context.tool))
        if not (self._rounds.hooks.keep_the_past and cap and len(result.text) > cap):
            return CallFinished(storable_result(result, cap))
        whole = valid_unicode(shorten(result.text, MAX_WHOLE_CHARS))
        how = f"[This is only a part. For the rest, call read_past with place {result.call_id!r}.]"
        preview = storable_result(result, max(cap - len(how) - 1, 1))
        parts = f"{preview.text}\n{how}", *preview.parts[1:]
        return CallFinished(evolve(preview, parts=parts), whole=whole)

    def _chars_to_read(self, tool: Tool | None) -> int | None:
        """How much of a result that comes as an iterator is of any use."""
        return (
            MAX_WHOLE_CHARS if self._rounds.hooks.keep_the_past else self._rounds.result_chars(tool)
        )

    # The tool

    def _start(self, nursery: trio.Nursery, execution: Execution, slots: trio.Semaphore) -> None:
        states, done = execution.tool.states, trio.Event()
        earlier = [self._state_users[cls] for cls in states if cls in self._state_users]
        self._state_users.update(dict.fromkeys(states, done))

        @trio.lowlevel.enable_ki_protection
        async def run_in_order() -> None:
            for each in earlier:
                await each.wait()
            with self._rounds.hooks.ending_the_turn():
                await self._run(execution)
            done.set()
            slots.release()

        nursery.start_soon(run_in_order, name=f"tool {execution.tool.name}")

    async def _run(self, execution: Execution) -> None:
        await self._turn.proceed()
        context, writer, result = execution.context, self._writer, None
        call = context.call
        if call is not self._history.calls[call.id].call:
            writer.record(CallResolved(call))
        retry = execution.tool.on_crash == "retry"
        started = writer.record(CallStarted(call.id, key=context.key, retry=retry))
        try:
            # Here too, so that a hook's error wins over a failure of the write below.
            with self._rounds.hooks.ending_the_turn():
                await writer.save()
                await self._turn.proceed()
                writer.publish(started)
                with trio.CancelScope() as waiting:
                    enter = functools.partial(self._enter, execution, waiting)
                    result = await _through(self._rounds.hooks.calls, context, enter)
        finally:
            context.answered = True
            await writer.commit(*self._records_after(execution, result))

    @trio.lowlevel.enable_ki_protection
    async def _enter(self, execution: Execution, waiting: trio.CancelScope) -> ToolResult:
        """What the innermost `call` hook runs."""
        outcome = await execution.run()
        if isinstance(outcome, Suspend):
            if self._turn.control.may_suspend:
                waiting.cancel()  # There is no result, so the hooks unwind as at a cancel.
                await trio.sleep_forever()
            outcome = ToolResult(execution.context.call.id, _CANNOT_WAIT, Outcome.INTERRUPTED)
            execution.returned = outcome
        return self._explained(execution.context, outcome, may_quote=True)

    def _explained(
        self, context: CallContext, result: ToolResult, *, may_quote: bool
    ) -> ToolResult:
        if context.agent is not None and result.outcome is not Outcome.OK:
            result = with_work_of(context.agent, result, may_quote=may_quote)
        return (
            with_edit_noted(self._history.calls[context.call.id], result) if may_quote else result
        )

    def _records_after(self, execution: Execution, result: ToolResult | None) -> list[Record]:
        """What to store for a call, which has no `result` if it waits or was cut short."""
        context, outcome = execution.context, execution.outcome
        is_hooked = bool(self._rounds.hooks.calls)
        if isinstance(outcome, Suspend):
            if context.call.id in self._history.agents:
                return []  # Its agent's own records say what it waits for.
            return self._with_states(context, _suspension(context.call, [outcome], context.wait_id))
        has_nothing = execution.returned is None and self._turn.stopping
        is_cut_short = has_nothing or (result is None and (is_hooked or not execution.returned))
        if (
            is_cut_short
            and self._turn.control.leaves_unfinished
            and execution.tool.on_crash == "retry"
        ):
            return []
        if result is None:
            if is_hooked and execution.returned:  # A hook may have been about to redact it.
                outcome = without_text(evolve(outcome, outcome=Outcome.OK))
            result = self._explained(context, outcome, may_quote=not is_hooked)
        record = self._finished(context, result)
        is_ok = outcome.outcome is Outcome.OK and result.outcome is Outcome.OK
        return self._with_states(context, record) if is_ok else [record]

    def _with_states(self, context: CallContext, record: Record) -> list[Record]:
        try:
            values = {
                cls.__name__: dump_state(each, cls) for cls, each in context.own_states.items()
            }
        except ConfigError as error:
            self._turn.fail(error)  # The tool has acted, so its result is kept all the same.
            return [record]
        stored = self._history.states
        changed = [StateChanged(k, v) for k, v in values.items() if repr(v) != repr(stored.get(k))]
        return [*changed, record]


@trio.lowlevel.enable_ki_protection
async def _through(
    hooks: Sequence[Any], context: ToolContext, innermost: Callable[[], Awaitable[ToolResult]]
) -> ToolResult:
    if not hooks:
        return await innermost()
    run = functools.partial(_through, hooks[1:], context, innermost)
    result = await call_user(hooks[0], context.call, context, run)
    return result_of(context.call, require_result(hooks[0], result, ToolResult))


async def screen(hooks: Sequence[Any], context: ToolContext, supplied: ToolResult) -> ToolResult:
    """Pass a result that takes a tool's place through the `call` hooks.

    They may reword a refusal, but not overturn it: a cache must not answer a call that was denied.
    """
    context.supplied, was_read = supplied, False

    async def read() -> ToolResult:
        nonlocal was_read
        was_read = True
        return supplied

    result = await _through(hooks, context, read)
    if supplied.outcome is Outcome.OK:
        return result
    return evolve(result, outcome=supplied.outcome) if was_read else without_text(supplied)


def _suspension(call: ToolCall, waits: Sequence[Suspend], wait_id: str | None) -> CallSuspended:
    """One wait for all who asked for it: with every question, and the earliest deadline."""
    questions = dict.fromkeys([each.question for each in waits if each.question])
    return CallSuspended(
        call,
        wait_id=wait_id,
        question="\n\n".join(questions) or None,
        note=next((each.note for each in reversed(waits) if each.note is not None), None),
        until=min(
            [clock.instant(each.until) for each in waits if each.until is not None], default=None
        ),
    )


def refuse_impossible(rounds: "Rounds", reply: Message, stored: Message) -> list[Record]:
    """Answers for the calls of a reply that can never run.

    They are stored with the reply, whose stored form no longer shows what was wrong with them.
    Only a tool that the request offered may be called, so a hook that withholds one is a guard.
    """
    records: list[Record] = []
    for call, stored_call in zip(reply.tool_calls, stored.tool_calls, strict=True):
        request = rounds.named_in.get(call.name, rounds.request)  # A hook may have asked twice.
        offered = [spec.name for spec in request.tools if spec.name in rounds.tools]
        if reply.stop_reason is StopReason.MAX_TOKENS:
            result = ToolResult(call.id, _CUT_OFF, Outcome.ERROR)
        elif reply.stop_reason in REFUSALS:
            text = f"Not run: the reply ended in {reply.stop_reason}."
            result = ToolResult(call.id, text, Outcome.NOT_STARTED)
        elif request.tool_choice == "none":
            result = result_of(call, Deny("answer without tools."))
        elif call.name not in offered:
            result = _unknown(call, offered)
        elif problem := arguments_problem(call.arguments):
            result = _invalid(call, problem)
        else:
            continue
        if rounds.hooks.calls:
            result = storable_result(result, MAX_WHOLE_CHARS)
            records.append(CallResolved(stored_call, result, screened=False))
        else:
            records.append(CallFinished(storable_result(result, rounds.result_chars())))
    return records


def _unknown(call: ToolCall, names: Collection[str]) -> ToolResult:
    text = f"Unknown tool {call.name[:200]!r}. The tools are: {list(names)}."
    return ToolResult(call.id, text, Outcome.ERROR)


def _invalid(call: ToolCall, problem: object) -> ToolResult:
    text = f"Invalid arguments for {call.name}: {hide_credentials(str(problem))}"
    return ToolResult(call.id, f"{text}\nYou sent: {excerpt(call.arguments, 1000)}", Outcome.ERROR)


def is_large(parts: Sequence[Part]) -> bool:
    """Whether to check them would hold up other tasks."""
    size = sum([len(part.arguments) for part in parts if isinstance(part, ToolCall)])
    return size + 200 * len(parts) > _LARGE
