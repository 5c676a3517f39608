"""Whether a call may run: asking its guards, and what an answer to a waiting call means.

No call runs without every guard's consent to its exact arguments. The `admit` hooks are asked
first, and again whenever one of them edits the call, until all agree. Then each `approve` is asked
once. If that or `resolve` edits the call, the hooks see it again: they may refuse it, but their
`Suspend` now counts as consent, since whoever would be asked has just answered. Otherwise a
`Suspend` does not end the asking, or a call could wait its way past a later guard.
"""

import json
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from attrs import evolve

from bareloop import clock
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.history import History, Located
from bareloop.conversation.messages import Outcome, ToolCall, ToolResult
from bareloop.conversation.records import Answer, CallResolved, CallSuspended, Record, WaitEnded
from bareloop.conversation.rules import storable_result
from bareloop.conversation.waits import Deny, Suspend, json_copy
from bareloop.errors import ConfigError, ProgramError
from bareloop.secrets import get_logger
from bareloop.support import call_user, run_in_thread_if_large
from bareloop.tools.context import admitting
from bareloop.tools.definition import Tool
from bareloop.tools.execution import CallContext

logger = get_logger()

#: The cap on a result that is kept whole: for `Recall`, or until the `call` hooks have seen it.
MAX_WHOLE_CHARS = 10_000_000
_MAX_EDITS = 20
_NO_AGREEMENT = Deny("The guards kept changing the arguments, and agreed on none.")
_CHANGED_AGAIN = Deny("A guard would have changed the approved arguments.")
_TOO_LATE = Deny("Nobody approved this call in time.")


class InvalidArguments(ValueError):
    """Bad arguments, as distinct from a hook's own `ValueError`."""


class Admission:
    """The way of one call past its guards. Each method gives the result that it gets instead.

    They leave `context.call` as it is to run, `function` ready to call, and `waits` with the
    `Suspend` of each guard that wants an approval. Bad arguments raise `InvalidArguments`.
    """

    def __init__(self, tool: Tool, context: CallContext, *, large: bool) -> None:
        self.waits: list[Suspend] = []
        self.function: Callable[[], Any] = lambda: None
        self._tool = tool
        self._context = context
        self._hooks = context.rounds.hooks
        self._large = large

    async def bind(self) -> None:
        self.function = await run_in_thread_if_large(self._bind, large=self._large)

    def _bind(self) -> Callable[[], Any]:
        try:
            return self._tool.bind(parse_arguments(self._context.call.arguments), self._context)
        except ValueError as exc:
            raise InvalidArguments(exc) from None

    async def ask_everyone(self) -> ToolResult | None:
        context, asked = self._context, []
        approvals = [each for each in self._hooks.approvals if each.current()]
        is_external = self._tool.function is None
        if not (self._hooks.admits or approvals or is_external):
            return None
        made = context.call
        read = context.call = await self._as_read()
        if refusal := await self._ask_hooks():
            return refusal
        for approval in approvals:
            if approval.current() in asked:  # An inner agent may share its parent's.
                continue
            asked.append(approval.current())
            before = context.call
            if refusal := await self._ask(approval.admit):
                return refusal
            if context.call is not before and (refusal := await self.ask_about_edit()):
                return refusal
        context.approved = bool(approvals)
        if context.call is read and not (self.waits or is_external):
            context.call = made  # Another spelling of the same values is no edit.
        return None

    async def ask_about_edit(self) -> ToolResult | None:
        """Ask the `admit` hooks about arguments that an approval has edited."""
        context, waits = self._context, list(self.waits)
        given = context.call
        context.call = approved = await self._as_read()
        for admit in self._hooks.admits:
            if refusal := await self._ask(admit):
                return refusal
            if context.call is not approved:
                return result_of(given, _CHANGED_AGAIN)
        context.call, self.waits = given, waits
        return None

    async def _ask_hooks(self) -> ToolResult | None:
        admits, context = self._hooks.admits, self._context
        asked = agreed = edits = 0
        while agreed < len(admits):
            before = context.call
            if refusal := await self._ask(admits[asked % len(admits)]):
                return refusal
            asked, agreed = asked + 1, agreed + 1
            if context.call is not before:
                agreed, edits = 1, edits + 1
                self.waits.clear()  # They were about other arguments, and each hook is asked again.
                if edits > _MAX_EDITS:
                    return result_of(before, _NO_AGREEMENT)
        return None

    async def _ask(self, guard: Callable[..., Any]) -> ToolResult | None:
        context = self._context
        await context.rounds.turn.proceed()
        token = admitting.set(context)
        try:
            answer = await call_user(guard, context.call, context)
        finally:
            admitting.reset(token)
        if isinstance(answer, Suspend):
            self.waits.append(answer)
        elif isinstance(answer, ToolCall):
            before, context.call = context.call, edited(context.call, answer)
            if context.call is not before:
                await self.bind()
                context.call = await self._as_read()
        elif answer is not True:
            return result_of(context.call, answer)
        return None

    async def _as_read(self) -> ToolCall:
        """A guard must judge what the tool will get: 3, where the model wrote "3"."""
        call = self._context.call
        return await run_in_thread_if_large(self._tool.as_read, call, large=self._large)


def edited(call: ToolCall, answer: ToolCall) -> ToolCall:
    """The call with the answer's arguments, or that same object if they mean the same."""
    if answer.name != call.name or not isinstance(answer.arguments, str):
        raise ConfigError(
            f"an edited call keeps the name {call.name!r} and has its arguments as JSON text: "
            "use attrs.evolve(call, arguments=json.dumps({...}))"
        )
    if answer.arguments == call.arguments or _canonical(answer) == _canonical(call):
        return call
    return evolve(call, arguments=answer.arguments)


def _canonical(call: ToolCall) -> str:
    try:
        return json.dumps(parse_arguments(call.arguments), sort_keys=True)
    except ValueError:
        return call.arguments


def result_of(call: ToolCall, answer: object) -> ToolResult:
    """Anything but a result is a denial, so a callback that forgets to answer lets nothing run."""
    if isinstance(answer, ToolResult):
        return answer if answer.call_id == call.id else evolve(answer, call_id=call.id)
    if isinstance(answer, type):
        name = answer.__name__
        raise ProgramError(f"{call.name} was answered with the class {name}; write {name}()")
    if answer is not False and not isinstance(answer, Deny):
        logger.warning(
            "%s was denied: approve or a hook gave %s; return True to run it",
            call.name,
            None if answer is None else f"a {type(answer).__name__}",
        )
    reason = (answer if isinstance(answer, Deny) else Deny()).reason
    return ToolResult(call.id, f"Denied: {reason}", Outcome.DENIED)


# Answers to calls that wait


def find_open_wait(history: History, wait_id: str, at: datetime | None = None) -> Located | None:
    """The call that an answer given `at` that time is for, or None if it needs none any more."""
    if not isinstance(wait_id, str) or not (found := history.find_wait(wait_id)):
        if isinstance(wait_id, str) and history.has_answered(wait_id):
            return None
        if isinstance(wait_id, str) and wait_id in history.calls:
            raise ConfigError(f"the call {wait_id!r} does not wait under that id; see `pending`")
        waiting = [call.id for call in history.pending]
        raise ConfigError(f"there is no call {wait_id!r}; the pending ones are {waiting}")
    return None if is_overdue(found, at or clock.now()) else found


def is_overdue(found: Located, now: datetime) -> bool:
    wait = found.entry.last
    return isinstance(wait, CallSuspended) and wait.until is not None and wait.until <= now


def answer_record(
    found: Located, wait_id: str, answer: object, by: str | None = None
) -> CallResolved | WaitEnded:
    """What an answer means, as far as that can be told without the loop's tools and hooks."""
    call = found.entry.call
    if not isinstance(by, str | None):
        raise ConfigError(f"by is a string that says who answered, not a {type(by).__name__}")
    if found.entry.start is not None:
        return WaitEnded(call.id, wait_id, _for_tool(answer), by=by)
    if answer is False or isinstance(answer, Deny | ToolResult):
        result = storable_result(result_of(call, answer), MAX_WHOLE_CHARS)
        return CallResolved(call, result, by=by, screened=False)
    if answer is True or isinstance(answer, ToolCall):
        return CallResolved(call if answer is True else edited(call, answer), by=by)
    raise ConfigError(
        "answer a call with True, False, Deny(...), a ToolCall with edited arguments "
        f"or a ToolResult, not a {type(answer).__name__}"
    )


def _for_tool(answer: object) -> Answer:
    if answer is None:
        raise ConfigError("a tool gets None at its deadline, so answer it with another value")
    if isinstance(answer, ToolResult):
        answer = storable_result(answer, MAX_WHOLE_CHARS)
    elif not isinstance(answer, Deny | ToolCall):
        answer = json_copy(answer, "the answer to a tool")
    return Answer(answer)


def check_runnable(call: ToolCall, wait: CallSuspended, tool: Tool | None) -> None:
    """Raise a `ConfigError` unless a yes to this wait lets the call go on, with this tool."""
    if tool is None or (tool.function is None and wait.external):
        raise ConfigError(
            f"this loop has no function to run for {call.name!r}; "
            "give it that tool, or answer with a ToolResult or Deny(...)"
        )
    try:
        if call != wait.call:
            tool.bind(parse_arguments(call.arguments), None)
    except ValueError as exc:
        raise ConfigError(f"the edited arguments do not fit {call.name}: {exc}") from None


def overdue(history: History, spared: Collection[str] = ()) -> list[Record]:
    """The records that end the waits whose time has run out, at any depth, unless `spared`."""
    now, records = clock.now(), list[Record]()
    for found in history.waits():
        call, wait = found.entry.call, found.entry.wait
        if wait is None or not is_overdue(found, now) or (wait.wait_id or call.id) in spared:
            continue
        if found.entry.start is None:
            records.append(
                found.wrapped(CallResolved(call, result_of(call, _TOO_LATE), screened=False))
            )
        else:
            records.append(found.wrapped(WaitEnded(call.id, wait.wait_id or call.id)))
    return records
