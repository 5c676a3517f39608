"""What a tool returned, as the model gets it.

The loop caps a result after the `call` hooks have seen it, so nothing is cut here but an iterator,
which may never end. It stops between two items, some way past the cap. A hook thus sees the whole
of anything that begins within the cap, such as a private key among the lines of a file.
"""

import inspect
import itertools
import json
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

import trio

from bareloop.conversation.messages import Content, File, Image, Text, ToolResult
from bareloop.support import paced, run_in_thread_if_large
from bareloop.tools.to_json import Declared, Writer, as_plain, no_json

#: How much is read from iterators when results have no limit.
MAX_ITERATED_CHARS = 10_000_000
_READ_AHEAD_CHARS = 10_000
_MANY_VALUES = 10_000
_encoder = json.JSONEncoder(ensure_ascii=False)
_CUT = "[... cut: there are more items than fit in a result]"


async def as_result(call_id: str, value: object, max_chars: int | None) -> ToolResult:
    """There is a checkpoint only if the value holds an iterator, so a cancel loses no other."""
    if type(value) is str:
        return ToolResult(call_id, value)
    bare = value.value if isinstance(value, Declared) else value
    if inspect.isroutine(bare):  # Its call was forgotten.
        raise no_json(bare)
    if isinstance(bare, ToolResult):
        return ToolResult(call_id, await _as_parts(bare.parts, max_chars), bare.outcome)
    if isinstance(bare, list | tuple) and any(isinstance(item, Content) for item in bare):
        return ToolResult(call_id, await _as_parts(bare, max_chars))
    return ToolResult(call_id, await _as_parts([] if bare is None else [value], max_chars))


def without_read_ahead(result: ToolResult, max_chars: int | None) -> ToolResult:
    """A result that the hooks have seen, less what was read from iterators only for their sake."""
    if max_chars is None or len(result.text) <= max_chars or _CUT not in result.text:
        return result

    def trimmed(text: str) -> Text:
        *cut_short, rest = text.split(_CUT)
        return Text(_CUT.join([*(piece[:-_READ_AHEAD_CHARS] for piece in cut_short), rest]))

    parts = [trimmed(part.text) if isinstance(part, Text) else part for part in result.parts]
    return ToolResult(result.call_id, parts, result.outcome)


async def _as_parts(values: Iterable[object], max_chars: int | None) -> list[str | Content]:
    parts: list[str | Content] = []
    for value in values:
        value = value.text if isinstance(value, Text) else value
        if isinstance(value, str | Image | File):
            parts.append(value)
        elif isinstance(value, bytes | bytearray):
            parts.append(as_plain(value))
        else:
            writer = _IteratingWriter(max_chars)
            large = _is_large(value.value if isinstance(value, Declared) else value)
            try:
                data = await writer.write_all(await _run_shielded(writer.write, value, large))
                is_text = isinstance(value, Declared) and isinstance(value.value, str)
                if is_text and isinstance(data, str):
                    text = data
                else:
                    encode = _in_pieces if large else _encoder.encode
                    text = await _run_shielded(encode, data, large)
            except RecursionError:
                raise ValueError(
                    "the tool ran, but its result holds itself or is nested too deeply"
                ) from None
            parts += [text, *writer.media]
    return parts


def _is_large(value: object) -> bool:
    """Whether the first few levels of its built-in containers hold many values."""
    level, count = [value], 0
    for _ in range(6):
        inner: list[Any] = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, (dict, list, tuple, set))
        ]
        count += sum(map(len, inner))
        if not inner or count > _MANY_VALUES:
            break
        level = list(itertools.chain.from_iterable(inner))
    return count > _MANY_VALUES


async def _run_shielded(work: Callable[[Any], Any], value: object, large: bool) -> Any:
    if not large:
        return work(value)
    with trio.CancelScope(shield=True):  # The tool has run, so a cancel must not lose its result.
        return await run_in_thread_if_large(work, value)


def _in_pieces(data: object) -> str:
    """`encode` is one call into C, during which no other thread runs."""
    return "".join(paced(_encoder.iterencode(data)))


class _IteratingWriter(Writer):
    """Reads iterators up to a size: sync ones in a thread that a cancel abandons."""

    def __init__(self, max_chars: int | None) -> None:
        super().__init__()
        self._max_size = MAX_ITERATED_CHARS if max_chars is None else max_chars + _READ_AHEAD_CHARS
        self._in_thread = False

    async def write_all(self, data: object) -> object:
        """Fill in the lists that `write` has left empty in its `data`."""
        try:
            while self.unread:
                iterable, items = self.unread.pop(0)
                if isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable):
                    await self._read_async(iterable, items)
                    continue
                self._in_thread = True
                await run_in_thread_if_large(self._read, iterable, items)
                self._in_thread = False
        finally:
            self._max_size = -1  # Stops an abandoned thread at its next item.
        return data

    def later(self, iterable: Any) -> list[object]:
        if not (self._in_thread and isinstance(iterable, Iterable)):
            return super().later(iterable)
        items: list[object] = []
        self._read(iterable, items)  # Now: a group of `groupby` is gone once its parent moves on.
        return items

    def _read(self, iterable: Iterable[object], items: list[object]) -> None:
        iterator = iter(iterable)
        try:
            for item in iterator:
                if not self._add(item, items):
                    break
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()

    async def _read_async(self, iterable: AsyncIterable[object], items: list[object]) -> None:
        iterator = aiter(iterable)
        try:
            async for item in iterator:
                if not self._add(item, items):
                    break
                if len(items) % 100 == 0:  # The iterator may have no checkpoint of its own.
                    await trio.lowlevel.checkpoint()
        finally:
            if inspect.isasyncgen(iterator):
                await iterator.aclose()

    def _add(self, item: object, items: list[object]) -> bool:
        fits = self.size <= self._max_size
        self.size += 2 if items else 0
        items.append(self.write(item) if fits else _CUT)
        return fits
