"""Server-sent events: bytes in, the data of each event out. It does no I/O.

It follows the HTML standard, however the bytes are split, and departs from it only where dropping
something would hide a failure or lose a whole reply: errors that do not come as `data:` are passed
on, and the last event needs no blank line.
"""

import json
import re
from codecs import BOM_UTF8

from bareloop.clients.limits import too_large
from bareloop.conversation.text import parse_json
from bareloop.errors import ApiError, ApiErrorKind

_CR, _LF = b"\r\n"
# Nearly every chunk is one whole event with one line of data.
_usual = re.compile(rb"(?:event: (?!error)[\w.]*\n)?data: (.*)\n\n").fullmatch


class Failure(str):
    """The data of an event named `error`, or of llama.cpp's `error:` field."""


class Stray(str):
    """Lines from a `{` on that are no part of an event, as Gemini sends its errors."""


class SseDecoder:
    __slots__ = ("_after_cr", "_bare", "_data", "_first", "_is_error", "_limit", "_line")

    def __init__(self, limit: int) -> None:
        """`limit` bounds the bytes held for one event."""
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._bare = bytearray()
        self._is_error = self._after_cr = False
        self._first = True

    @property
    def held(self) -> int:
        """The bytes of an event that has not ended."""
        return len(self._line) + len(self._data) + len(self._bare)

    def feed(self, chunk: bytes) -> list[str]:
        if (
            not (self._line or self._data or self._bare or self._is_error)
            and (usual := _usual(chunk))
            and _CR not in chunk
            and len(chunk) <= self._limit
        ):
            self._first = self._after_cr = False
            return [usual[1].decode("utf-8", "replace")]

        events: list[str] = []
        data = self._data
        for line in self._lines(chunk):
            if not line:
                self._dispatch(events)
            elif len(data) + len(line) > self._limit:
                raise self._too_large()
            elif line[:6] == b"data: ":
                data += memoryview(line)[6:]
                data.append(_LF)
            else:
                self._field(line)
        if self._line and len(data) + len(self._line) > self._limit:
            raise self._too_large()
        return events

    def finish(self) -> list[str]:
        """What the end of the body leaves. Payloads are JSON, which shows whether one is whole."""
        cut_in_name = self._line and b"data".startswith(self._line)
        events = self.feed(b"\r\r")
        if cut_in_name or not all(map(_is_whole, events)):
            raise ApiError(
                "the stream ended in the middle of an event; try again",
                kind=ApiErrorKind.TRUNCATED,
            )
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        # Unlike the method of str, this splits at CR, LF and CRLF and nowhere else.
        lines = chunk.splitlines()
        if not lines:
            return lines
        if self._after_cr and chunk[0] == _LF:
            del lines[0]
        last = chunk[-1]
        self._after_cr = last == _CR
        rest = b"" if last in (_LF, _CR) else lines.pop()
        if lines and (self._line or self._first):
            lines[0] = b"".join((self._line, lines[0]))
            self._line.clear()
            if self._first:
                lines[0], self._first = lines[0].removeprefix(BOM_UTF8), False
        if rest:
            self._line += rest
        return lines

    def _field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"event":
            self._is_error = value == b"error"
        elif name == b"data":
            self._data += value + b"\n"
        elif name == b"error" and value.startswith(b"{"):
            self._data += value + b"\n"
            self._is_error = True
        elif name and (self._bare or line.startswith(b"{")):
            self._bare += line
            if len(self._bare) > self._limit:
                raise self._too_large()

    def _dispatch(self, events: list[str]) -> None:
        if data := self._data:
            del data[-1]
            text = data.decode("utf-8", "replace")
            data.clear()
            events.append(Failure(text) if self._is_error else text)
        if self._bare:
            events.append(Stray(self._bare.decode("utf-8", "replace")))
            self._bare.clear()
        self._is_error = False

    def _too_large(self) -> ApiError:
        return too_large("an event in the stream", "event_bytes", self._limit)


def _is_whole(text: str) -> bool:
    try:
        parse_json(text, allow_nan=True)
    except json.JSONDecodeError:
        return text.strip() == "[DONE]" or isinstance(text, Failure)
    except ValueError:
        pass  # It is over a limit, and the reader says which.
    return True
