"""What an answer about a call means, whether it comes from `approve`, a hook or `resolve`."""

from collections.abc import Mapping

from attrs import evolve

from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.history import History
from bareloop.conversation.messages import Outcome, ToolCall, ToolResult
from bareloop.conversation.records import CallResolved, CallSuspended
from bareloop.conversation.rules import storable_result
from bareloop.errors import ConfigError
from bareloop.secrets import get_logger
from bareloop.tools.context import Deny
from bareloop.tools.definition import Tool

logger = get_logger()


def edited(call: ToolCall, answer: ToolCall) -> ToolCall:
    if answer.name != call.name or not isinstance(answer.arguments, str):
        raise ConfigError(
            f"an edited call keeps the name {call.name!r} and has its arguments as JSON text: "
            "use attrs.evolve(call, arguments=json.dumps({...}))"
        )
    return call if answer.arguments == call.arguments else evolve(call, arguments=answer.arguments)


def result_of(call: ToolCall, answer: object) -> ToolResult:
    """Anything but a result is a denial, so a callback that forgets to answer lets nothing run."""
    if isinstance(answer, ToolResult):
        return answer if answer.call_id == call.id else evolve(answer, call_id=call.id)
    if answer is None:
        logger.warning(
            "%s was denied: approve or a hook gave None; return True to run it", call.name
        )
    reason = (answer if isinstance(answer, Deny) else Deny()).reason
    return ToolResult(call.id, f"Denied: {reason}", Outcome.DENIED)


def resolution(
    history: History, call_id: str, answer: object, tools: Mapping[str, Tool], max_chars: int | None
) -> CallResolved | None:
    """The record of the answer to a pending call, or None if the call has one already."""
    if not isinstance(call_id, str) or not history.knows(call_id):
        waiting = [call.id for call in history.pending]
        raise ConfigError(f"there is no call {call_id!r}; the pending ones are {waiting}")
    entry = history.calls.get(call_id)
    if entry and entry.last is None:
        raise ConfigError(f"the call {call_id!r} has not been suspended; see `pending`")
    if entry is None or not isinstance(entry.last, CallSuspended):
        return None
    call, tool = entry.call, tools.get(entry.call.name)
    if answer is False or isinstance(answer, Deny | ToolResult):
        return CallResolved(call, storable_result(result_of(call, answer), max_chars))
    if not (answer is True or isinstance(answer, ToolCall)):
        raise ConfigError(
            "answer a call with True, False, Deny(...), a ToolCall with edited arguments "
            f"or a ToolResult, not a {type(answer).__name__}"
        )
    if tool is None or tool.function is None:
        raise ConfigError(
            f"this loop has no function to run for {call.name!r}; "
            "give it that tool, or answer with a ToolResult or Deny(...)"
        )
    if isinstance(answer, ToolCall):
        call = edited(call, answer)
        try:
            tool.bind(parse_arguments(call.arguments), None)
        except ValueError as exc:
            raise ConfigError(f"the edited arguments do not fit {call.name}: {exc}") from None
    return CallResolved(call)
