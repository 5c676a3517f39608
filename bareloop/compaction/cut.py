"""Where to cut a history: only between whole rounds, and never through the task."""

from collections.abc import Sequence

from attrs import evolve, frozen

from bareloop.compaction.estimate import BYTES_PER_TOKEN, estimate_text, estimate_tokens
from bareloop.conversation.history import last_prompt
from bareloop.conversation.media import is_text, label, left_out, text_of
from bareloop.conversation.messages import File, Image, Message, Role, Source, ToolResult
from bareloop.conversation.rules import storable_result

_LEAST_RESULT_CHARS = 200


@frozen
class Split:
    #: The conversation's first prompt, if it is kept though its turn is not.
    head: tuple[Message, ...]
    #: All that lies before the cut, in order, or nothing if all of that is kept anyway.
    old: tuple[Message, ...]
    #: The running turn's prompt and steering, and the newest rounds.
    tail: tuple[Message, ...]


def cut(messages: Sequence[Message], budget: int, *, keep_first: bool) -> Split:
    sizes = [estimate_tokens([message]) for message in messages]
    prompt = last_prompt(messages) or 0
    pinned = {prompt}
    # The first prompt and the steering are kept as well, while they leave room for the work.
    wanted = [0] if keep_first and _is_prompt(messages[0]) else []
    wanted += [n for n in range(len(sizes) - 1, prompt, -1) if messages[n].source is Source.STEER]
    spare = (budget - sizes[prompt]) // 3
    for index in wanted:
        if index not in pinned and sizes[index] <= spare:
            pinned.add(index)
            spare -= sizes[index]

    # Walk back from the end. In the running turn a cut may fall before any round. Earlier turns
    # go whole, so that no answer is left without its question.
    room = budget - sum(sizes[index] for index in pinned)
    start = len(messages)
    replies = (n for n in range(start - 1, prompt, -1) if messages[n].role is Role.ASSISTANT)
    newest = next(replies, start - 1)
    for index in reversed(range(len(messages))):
        room -= 0 if index in pinned else sizes[index]
        if room < 0 and start <= newest:
            break
        if messages[index].role is not Role.TOOL and (
            index >= prompt or index == 0 or _is_prompt(messages[index])
        ):
            start = index

    kept = [messages[index] for index in sorted(pinned) if index < start]
    head = kept[:1] if 0 in pinned and start > 0 else []
    tail = [*kept[len(head) :], *messages[start:]]
    excess = estimate_tokens([*head, *tail]) - budget
    if excess > 0:
        tail = _with_shorter_results(tail, excess)
    old = messages[:start] if len(kept) < start else ()
    return Split(tuple(head), tuple(old), tuple(tail))


def _is_prompt(message: Message) -> bool:
    return message.role is Role.USER and message.source is None


def _with_shorter_results(tail: list[Message], excess: int) -> list[Message]:
    """The last resort, when the newest round is too large by itself."""

    def shorter(message: Message) -> Message:
        share = (estimate_tokens([message]) - excess) // len(message.parts)
        return evolve(message, parts=[_within(each, share) for each in message.tool_results])

    return [shorter(message) if message.role is Role.TOOL else message for message in tail]


def _within(result: ToolResult, tokens: int) -> ToolResult:
    if estimate_tokens([Message(Role.TOOL, [result])]) <= tokens:
        return result
    text = result.text
    if any(isinstance(part, Image) for part in result.parts):
        text += "\n[Images were left out to save space.]"
    for file in result.parts:
        if isinstance(file, File) and is_text(file):
            text += f"\n[The text of {label(file)}:]\n{text_of(file)}"
        elif isinstance(file, File):
            text += "\n" + left_out(file, "it takes too much space")
    chars_per_token = min(len(text) / max(estimate_text(text), 1), BYTES_PER_TOKEN)
    chars = max(int((tokens - 8) * chars_per_token), _LEAST_RESULT_CHARS)
    return storable_result(ToolResult(result.call_id, text, result.outcome), chars)
