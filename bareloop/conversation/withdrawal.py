"""What the model is told about a call that was stopped before it had its own result."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attrs import evolve

from bareloop.conversation.messages import Outcome, Role, Source, Text, ToolCall, ToolResult
from bareloop.conversation.records import CallFinished, CallResolved, OpenCall
from bareloop.conversation.rules import is_prompt, unfinished
from bareloop.conversation.text import excerpt
from bareloop.conversation.thinking import without_reasoning

if TYPE_CHECKING:
    from bareloop.conversation.history import History

_QUOTED_ARGUMENTS = 10_000
_QUOTED_PER_LINE = 500


def result_of_withdrawn(entry: OpenCall, agent: "History | None", *, may_quote: bool) -> ToolResult:
    """It has no cap yet. Without `may_quote`, it holds nothing that a `call` hook should see."""
    call_id = entry.call.id
    if isinstance(entry.last, CallResolved) and (given := entry.last.result):
        return given if entry.last.screened or may_quote else without_text(given)
    result = unfinished(call_id, began=entry.start is not None)
    if agent is not None:
        result = with_work_of(agent, result, may_quote=may_quote)
    return with_edit_noted(entry, result) if may_quote and entry.start else result


def without_text(result: ToolResult) -> ToolResult:
    """What stands in for a result that the `call` hooks did not pass."""
    if result.outcome is Outcome.OK:
        text = "The call ran to its end, but the turn was stopped before its result was ready."
        return ToolResult(result.call_id, text, Outcome.INTERRUPTED)
    if result.outcome in (Outcome.NOT_STARTED, Outcome.INTERRUPTED):
        return unfinished(result.call_id, began=result.outcome is Outcome.INTERRUPTED)
    text = "Denied." if result.outcome is Outcome.DENIED else "The call failed."
    return ToolResult(result.call_id, text, result.outcome)


def with_edit_noted(entry: OpenCall, result: ToolResult) -> ToolResult:
    """The model's own call stays in the history, so it is told if other arguments were used."""
    if entry.call.arguments == entry.asked.arguments or result.outcome is Outcome.NOT_STARTED:
        return result
    used = excerpt(entry.call.arguments, _QUOTED_ARGUMENTS)
    note = Text(f"[The arguments were changed before the call ran. It used: {used}]")
    return evolve(result, parts=(note, *result.parts))


def with_work_of(agent: "History", result: ToolResult, *, may_quote: bool) -> ToolResult:
    """Add what an agent that gave no answer had said and done, so that it is not done twice."""
    lines, may_have_acted = [], False
    for step in _steps_of(agent, may_quote):
        if isinstance(step, tuple):
            lines.append(_call_line(*step, may_quote))
            may_have_acted |= step[1].outcome not in (Outcome.DENIED, Outcome.NOT_STARTED)
        elif may_quote:
            lines.append(f"- It said: {excerpt(step, _QUOTED_PER_LINE * 4)}")
    if not lines:
        return result
    text = "\n".join([result.text, "Before that, the agent had done this:", *lines])
    return ToolResult(
        result.call_id, text, Outcome.INTERRUPTED if may_have_acted else result.outcome
    )


def _steps_of(agent: "History", may_quote: bool) -> Iterator[str | tuple[ToolCall, ToolResult]]:
    """The texts and the calls of its last turn."""
    messages = agent.messages
    prompts = (at for at, each in enumerate(messages) if is_prompt(each))
    for at in range(max(prompts, default=0), len(messages)):
        message = messages[at]
        is_its_own = message.role is Role.ASSISTANT or message.source is Source.SUMMARY
        if is_its_own and (said := without_reasoning(message.text).strip()):
            yield said
        yield from zip(messages[at - 1].tool_calls, message.tool_results, strict=False)
    for call_id, entry in agent.calls.items():
        if isinstance(entry.last, CallFinished):
            yield entry.call, entry.last.result
        else:  # The agent may have `call` hooks of its own, which have not seen this.
            inner = agent.agents.get(call_id)
            yield entry.call, result_of_withdrawn(entry, inner, may_quote=may_quote and bool(inner))


def _call_line(call: ToolCall, result: ToolResult, may_quote: bool) -> str:
    if not may_quote:
        return f"- It called {call.name} ({result.outcome})."
    arguments, text = (excerpt(each, _QUOTED_PER_LINE) for each in (call.arguments, result.text))
    return f"- It called {call.name} {arguments} ({result.outcome}): {text}"
