"""What the four wires share in reading a reply."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn

from bareloop.clients.wires.accumulator import Accumulator
from bareloop.clients.wires.data import Json
from bareloop.clients.wires.errors import error_in_reply, is_error, tidy
from bareloop.conversation.text import JsonTooDeep, parse_json
from bareloop.errors import ApiError, ApiErrorKind, advised
from bareloop.protocols import Delta, Progress, Reply

# Decoders read a payload as if it had the right shape. These are what any other shape leads to.
_JUNK = (TypeError, ValueError, AttributeError, LookupError, RecursionError)
#: What `feed` returns for a ping that shows the model to be at work.
PING: Sequence[Delta] = (Progress(active=True),)


class Decoder(ABC):
    """One attempt's reply. Its methods raise `ApiError` and nothing else.

    For a stream, `feed` each event until `done` or the end of the body. For a body that is one JSON
    text, `take` it. While there is a `continuation`, `resume` and read another response. Then
    `flush` and `finish`.
    """

    def __init__(self, reply: Accumulator, max_tokens: int | None, extra_body: Json) -> None:
        #: The last event has come.
        self.done = False
        #: The reply is whole if the body ends here, though usage or an error may yet follow.
        self.complete = False
        #: What to add to the request to get the rest of a reply that the server has interrupted.
        self.continuation: Json | None = None
        self._reply = reply
        #: The parts so far. The list stays the same object.
        self.blocks: Sequence[object] = self._reply.blocks
        self._max_depth = reply.limits.json_depth
        self._max_tokens = max_tokens
        self._extra_body = extra_body
        self._start()

    @property
    def calls(self) -> int:
        return len(self._reply.calls)

    def feed(self, data: str) -> Sequence[Delta]:
        """Take the data of one server-sent event."""
        deltas = self._reply.deltas = []
        try:
            event = parse_json(data, self._max_depth, None, True)
        except ValueError as exc:
            if data.strip() == "[DONE]":
                self._sentinel()
            elif data.strip():
                raise _malformed(exc, data) from None
            return deltas
        if event is None:  # Some gateways keep the line open with `data: null`.
            return deltas
        try:
            if event.get("error"):
                raise error_in_reply(event)
            self._event(event)
            if not deltas and event.get("type") in ("ping", "keepalive") and self._at_work():
                return PING
        except _JUNK as exc:
            raise _malformed(exc, data) from None
        return deltas

    def fail(self, data: str) -> NoReturn:
        """Take the data of an event whose name is `error`."""
        try:
            body = parse_json(data, self._max_depth, None)
        except ValueError:
            body = data
        raise error_in_reply(body)

    def stray(self, text: str) -> None:
        """Take the lines of a stream that were not part of any event: Gemini's errors come so."""
        try:
            body = parse_json(text, self._max_depth)
        except ValueError:
            return
        if is_error(body):
            raise error_in_reply(body)

    def flush(self) -> Sequence[Delta]:
        """The deltas that had to wait for the end of the stream."""
        if not self.complete:
            raise _truncated("stream")
        deltas = self._reply.deltas = []
        try:
            self._end()
            self._reply.close()
        except _JUNK as exc:
            raise _malformed(exc) from None
        return deltas

    def finish(self) -> Reply:
        if self._reply.result is None:
            self.flush()
        assert self._reply.result is not None
        return self._reply.result

    def take(self, text: str) -> Sequence[Delta]:
        """Take a body that is one JSON text."""
        deltas = self._reply.deltas = []
        try:
            body = parse_json(text, self._max_depth, None, True)
            if is_error(body):
                raise error_in_reply(body)
            self._body(body)
        except _JUNK as exc:
            raise (_truncated("body") if _stops_short(exc) else _malformed(exc, text)) from None
        self.done = self.complete = True
        return deltas

    def resume(self) -> Json:
        """Get ready for the next response of this reply, and give up the `continuation`."""
        fields, self.continuation = self.continuation or {}, None
        self.done = self.complete = False
        self._reply.carry_usage()
        return fields

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _event(self, event: Json) -> None: ...

    @abstractmethod
    def _body(self, body: Any) -> None: ...

    def _end(self) -> None:  # noqa: B027 (not every wire has anything to add)
        """Hand the accumulator whatever it still lacks."""

    def _at_work(self) -> bool:
        """Whether reasoning or a call is open. Models hide the one and buffer the other."""
        return False

    def _sentinel(self) -> None:
        self.done = True


def _stops_short(error: Exception) -> bool:
    """Whether parsing failed only for lack of the rest of an object or array."""
    if not isinstance(error, json.JSONDecodeError) or error.doc.lstrip()[:1] not in "{[":
        return False
    in_last_token = re.fullmatch(r"[\w.+\\-]{,9}", error.doc[error.pos :].rstrip())
    return error.msg.startswith("Unterminated") or (
        error.msg != "Extra data" and bool(in_last_token)
    )


def _truncated(what: str) -> ApiError:
    error = ApiError(f"the {what} ended before the reply did", kind=ApiErrorKind.TRUNCATED)
    return advised(error, "try_again", "try again, or use a StreamHandler to do so automatically")


def _malformed(cause: Exception, text: str | None = None) -> ApiError:
    problem = f"{cause} is missing" if isinstance(cause, KeyError) else str(cause)
    if isinstance(cause, JsonTooDeep):
        error = ApiError(f"the reply's {problem}", kind=ApiErrorKind.MALFORMED, retryable=False)
        return advised(error, "code", "if that is expected, raise ReplyLimits(json_depth=...)")
    sample = "" if text is None else f", in {tidy(text, 120)!r}"
    return ApiError(
        f"the server's reply is malformed ({problem[:200]}{sample}); try again, "
        "and check that the base URL leads to a server that speaks this wire",
        kind=ApiErrorKind.MALFORMED,
    )
