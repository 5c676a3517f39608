"""`Recall`: tools with which a model searches and reads its own conversation's whole past.

They read the turns that `conversation/past.py` folds. So they reach what compaction dropped, and
nothing that a rewind dropped, a review refused or a `call` hook took out. A store gives those turns
a page at a time. Without one, the loop keeps their records in memory.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from bareloop.conversation.media import is_text, text_of
from bareloop.conversation.messages import File, Message, Outcome, Text, ToolResult
from bareloop.conversation.past import PastTurn, turns_of
from bareloop.conversation.records import CallFinished
from bareloop.conversation.thinking import without_reasoning
from bareloop.loop.rounds import Rounds
from bareloop.loop.writer import AgentWriter, JournalWriter
from bareloop.plugins import Plugin
from bareloop.support import paced, run_in_thread_if_large
from bareloop.tools.definition import Tool, tool
from bareloop.tools.execution import CallContext
from bareloop.tools.patterns import compile_search

#: How long a search may spend matching. Reading the past does not count, and can be cancelled.
MATCH_SECONDS = 5.0
_HITS = 20
_HITS_IN_ONE = 3
_AROUND = 150
_PAGE_CHARS = 20_000
_PAGE_TURNS = 50


class Recall(Plugin):
    """Gives the model `search_past` and `read_past`, which reach all that was said before.

    That includes what compaction has dropped or cleared. A result over its cap is stored whole, up
    to 10 million characters, and the model gets a preview that says how to read the rest. Each
    agent reaches only its own conversation. Without a store's journal, the past is kept in memory,
    and after a restart it begins where the journal's `load` does.
    """

    is_guard = False
    keeps_the_past = True

    def extra_tools(self) -> Sequence[Tool]:
        return search_past, read_past


class _Passage(NamedTuple):
    """One text of the past. `place` is the number of its turn, a dot, and its number in that."""

    place: str
    what: str
    text: str
    call_id: str | None = None


@tool(effect="read", on_crash="retry")
async def search_past(
    pattern: Annotated[str, "A regular expression. Case does not matter."], context: CallContext
) -> str | ToolResult:
    """Search all that was said and returned in this conversation, the newest first.

    It also finds what is no longer in your context, because it was summarized, cleared or cut.
    """
    try:
        compiled = compile_search(pattern)
    except ValueError as problem:
        return ToolResult("", f"Bad pattern: {problem}", Outcome.ERROR)
    hits, spent = list[str](), 0.0

    def search(passage: _Passage) -> bool:
        nonlocal spent
        began, end, count = time.monotonic(), 0, 0
        while count < _HITS_IN_ONE and end <= len(passage.text):
            left = max(MATCH_SECONDS - spent - (time.monotonic() - began), 0.001)
            if not (match := compiled.search(passage.text, end, timeout=left, concurrent=True)):
                break
            start, end = max(match.start() - _AROUND, 0), match.start() + 2 * _AROUND
            hits.append(
                f"[{passage.place}, offset {start}] {passage.what}: {passage.text[start:end]}"
            )
            count += 1
        if (spent := spent + time.monotonic() - began) > MATCH_SECONDS:
            raise TimeoutError
        return len(hits) >= _HITS

    try:
        has_more = await _visit(context.rounds, search)
    except TimeoutError:
        text = f"The search took over {MATCH_SECONDS:g} s. Use a simpler pattern."
        return ToolResult("", "\n\n".join([text, *hits]), Outcome.ERROR)
    if not hits:
        return "Nothing matches."
    more = " There may be older ones, which a narrower pattern would reach." * has_more
    return "\n\n".join([f"To see more of a hit, give read_past its place and offset.{more}", *hits])


@tool(effect="read", on_crash="retry")
async def read_past(
    place: Annotated[str, "From search_past, such as '12.3', or from a result that was cut."],
    context: CallContext,
    offset: Annotated[int, "How many characters to skip."] = 0,
) -> str | ToolResult:
    """Read a text from earlier in this conversation, a page at a time."""
    found: list[_Passage] = []

    def look(passage: _Passage) -> bool:
        found.extend([passage] * (place in (passage.place, passage.call_id)))
        return bool(found)

    numbered = re.fullmatch(r"(\d{1,15})\.\d+", place)
    if not await _visit(context.rounds, look, int(numbered[1]) + 1 if numbered else None):
        return ToolResult("", f"There is no place {place!r}; use search_past.", Outcome.ERROR)
    [passage], start = found, max(offset, 0)
    room = (context.rounds.result_chars() or _PAGE_CHARS) - len(passage.what) - len(place) - 100
    end = min(start + max(min(room, _PAGE_CHARS), 100), size := len(passage.text))
    rest = f"; for more, use offset {end}" * (end < size)
    heading = f"[{passage.what}, characters {start} to {end} of {size}{rest}]"
    return f"{heading}\n{passage.text[start:end]}"


async def _visit(
    rounds: Rounds, until: Callable[[_Passage], bool], before: int | None = None
) -> bool:
    """Show `until` the passages in a thread, the newest first. Gives whether it said stop."""
    read = await _reader_of(rounds.writer)

    def visit(turns: Sequence[PastTurn]) -> bool:
        passages = (each for turn in paced(turns[::-1]) for each in [*_passages(turn)][::-1])
        return any(map(until, passages))

    while before != 0 and (turns := await read(before)):
        if await run_in_thread_if_large(visit, turns):
            return True
        before = turns[0].number
    return False


async def _reader_of(writer: JournalWriter) -> Callable[[int | None], Awaitable[list[PastTurn]]]:
    """A function that gives the last page of the turns below a number."""
    stored: Any = getattr(writer.journal, "turns", None)
    if stored is not None:
        return lambda before: stored(before, _PAGE_TURNS)
    if writer.past is not None:
        turns = await run_in_thread_if_large(turns_of, list(writer.past))
    else:
        assert isinstance(writer, AgentWriter)
        calls = (await (await _reader_of(writer.outer))(None))[-1].calls
        turns = next(each for each in reversed(calls) if each.asked.id == writer.call_id).agent

    async def read(before: int | None) -> list[PastTurn]:
        return turns[:before]

    return read


def _passages(turn: PastTurn) -> Iterator[_Passage]:
    whole = {
        id(record.result): record.whole
        for _, record in turn.records
        if isinstance(record, CallFinished) and record.whole
    }
    texts: list[tuple[str, str, str | None]] = []
    names: dict[str, str] = {}
    for message in turn.messages:
        texts.append((message.source or message.role, _text_of(message), None))
        for call in message.tool_calls:
            names[call.id] = call.name
            if call.name not in _OWN:
                texts.append((f"call of {call.name}", call.arguments, None))
        for result in message.tool_results:
            if (name := names.get(result.call_id)) not in _OWN:
                text = whole.get(id(result)) or _text_of(result)
                texts.append((f"result of {name}", text, result.call_id))
    for number, (what, text, call_id) in enumerate(texts):
        if text:
            yield _Passage(f"{turn.number}.{number}", what, text, call_id)


def _text_of(said: Message | ToolResult) -> str:
    is_reply = isinstance(said, Message) and said.role == "assistant"
    files = [text_of(part) for part in said.parts if isinstance(part, File) and is_text(part)]
    text = "\n".join([part.text for part in said.parts if isinstance(part, Text)] + files)
    return without_reasoning(said.text) if is_reply else text


# What they return is a copy of the past, and would only find itself again.
_OWN = search_past.name, read_past.name
