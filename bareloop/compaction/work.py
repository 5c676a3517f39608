"""The list of what was done, which follows each summary so that no finished work is done again.

It is made from the calls themselves, and not by the model. Each list takes over the one before it,
and its oldest lines become a count for each tool.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from bareloop.compaction.estimate import estimate_text
from bareloop.conversation.messages import Message, Outcome, Source, Text, ToolResult
from bareloop.conversation.rules import TIMED_OUT

HEADING = "\n\n[Calls so far that may have changed something. Do not make them again.]\n"
_COUNT = re.compile(r"- ([\w-]+): (\d+) earlier calls")
_ARGUMENT_CHARS, _RESULT_CHARS = 200, 100


def work_done(old: Sequence[Message], read_only: Collection[str], tokens: int) -> str:
    """The list for these messages, in about this many tokens, or nothing if it would be empty."""
    counts, lines = Counter[str](), list[str]()
    for line in _lines(old, read_only):
        if counted := _COUNT.fullmatch(line):
            counts[counted[1]] += int(counted[2])
        else:
            lines.append(line)
    first = len(lines)
    while first and (tokens := tokens - estimate_text(lines[first - 1]) - 1) >= 0:
        first -= 1
    counts.update([line.split()[1] for line in lines[:first]])
    lines[:first] = [f"- {name}: {count} earlier calls" for name, count in counts.items()]
    return HEADING + "\n".join(lines) if lines else ""


def _lines(messages: Sequence[Message], read_only: Collection[str]) -> Iterator[str]:
    for at, message in enumerate(messages):
        for part in message.parts[1:] if message.source is Source.SUMMARY else ():
            if isinstance(part, Text) and part.text.startswith(HEADING):
                yield from part.text.removeprefix(HEADING).split("\n")
        for call, result in zip(messages[at - 1].tool_calls, message.tool_results, strict=False):
            if call.name not in read_only and _may_have_acted(result):
                arguments = _one_line(call.arguments, _ARGUMENT_CHARS)
                told = _one_line(result.text, _RESULT_CHARS)
                yield f"- {call.name} {arguments} ({result.outcome}): {told}"


def _may_have_acted(result: ToolResult) -> bool:
    if result.outcome is Outcome.ERROR:
        return TIMED_OUT in result.text
    return result.outcome in (Outcome.OK, Outcome.INTERRUPTED)


def _one_line(text: str, limit: int) -> str:
    return " ".join(text[:limit].split()) + "..." * (len(text) > limit)
