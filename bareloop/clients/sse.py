"""Server-sent events: bytes in, the data of each event out. It does no I/O.

It follows the HTML standard, however the bytes are split, and departs from it only where dropping
something would hide a failure or lose a whole reply: errors that do not come as `data:` are passed
on, and the last event needs no blank line. The caller takes off a byte order mark.
"""

import json

from bareloop.clients.limits import too_large
from bareloop.conversation.text import parse_json
from bareloop.errors import ApiError, ApiErrorKind


class ErrorEvent(str):
    """The data of an event named `error`, or of llama.cpp's `error:` field."""


class StrayLines(str):
    """Lines from a `{` on that are no part of an event, as Gemini sends its errors."""


class SseDecoder:
    """Holds the line and the event that have not ended yet, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._stray = bytearray()
        self._is_error = self._after_cr = False

    def feed(self, chunk: bytes) -> list[str]:
        """The events that this chunk completes."""
        events: list[str] = []
        for line in self._lines(chunk):
            if line:
                self._field(line)
            else:
                self._dispatch(events)
        self._check_room(len(self._line))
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
        """The lines that this chunk ends. A CRLF may be split between two chunks."""
        if not chunk:
            return []
        text = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = text.split(b"\n")
        if lines and self._line:
            lines[0] = b"".join((self._line, lines[0]))
            self._line.clear()
        self._line += rest
        return lines

    def _check_room(self, more: int = 0) -> None:
        if len(self._data) + len(self._stray) + more > self._limit:
            raise too_large("an event in the stream", "event_bytes", self._limit)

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
        elif name and (self._stray or line.startswith(b"{")):
            self._stray += line

    def _dispatch(self, events: list[str]) -> None:
        self._check_room()
        if data := self._data:
            del data[-1]
            text = data.decode("utf-8", "replace")
            data.clear()
            events.append(ErrorEvent(text) if self._is_error else text)
        if self._stray:
            events.append(StrayLines(self._stray.decode("utf-8", "replace")))
            self._stray.clear()
        self._is_error = False


def _is_whole(text: str) -> bool:
    try:
        parse_json(text, allow_nan=True)
    except json.JSONDecodeError:
        return text.strip() == "[DONE]" or isinstance(text, ErrorEvent)
    except ValueError:
        pass  # It is over a limit, and the reader says which.
    return True
