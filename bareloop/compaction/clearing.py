"""The first step of a compaction, which needs no model: old tool results give way to a note."""

from collections.abc import Sequence

from attrs import evolve

from bareloop.compaction.estimate import estimate_tokens
from bareloop.conversation.messages import Message, Role, ToolResult

_CLEARED = "[The rest of this old result was cleared to save space.]"
_KEPT_CHARS = 80
_SMALL_TOKENS = 60  # A result this small takes little more than the note would.
# Of the budget, for the newest results. Clearing spoils the prompt cache from the first cleared
# result on, so it takes nearly all at once, and is then not needed again for a long time.
_FRESH_SHARE = 0.2


def cleared(messages: Sequence[Message], budget: int) -> list[Message] | None:
    """The history without its old results, if that is enough to fit the budget."""
    shorter, fresh, is_read = list(messages), 0, False
    for at in reversed(range(len(messages))):
        is_read |= messages[at].role is Role.ASSISTANT  # The model has read all before its reply.
        if (message := messages[at]).role is Role.TOOL:
            fresh += estimate_tokens([message])
            results = tuple(map(_cleared, message.tool_results))
            if fresh > _FRESH_SHARE * budget and is_read and results != message.parts:
                shorter[at] = evolve(message, parts=results)
    return shorter if estimate_tokens(shorter) <= budget else None


def _cleared(result: ToolResult) -> ToolResult:
    if result.text.endswith(_CLEARED):
        return result
    if estimate_tokens([Message(Role.TOOL, [result])]) <= _SMALL_TOKENS:
        return result
    return evolve(result, parts=f"{result.text[:_KEPT_CHARS]}\n{_CLEARED}")
