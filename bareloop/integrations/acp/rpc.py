"""JSON-RPC 2.0, one message a line.

Sending is sync and only queues, so messages keep their order and a cancel never tears one. An
answer is handed over in the reading task, so it keeps its place among the notifications.
"""

import itertools
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import trio

from bareloop.adapters import MAX_JSON_DEPTH, parse_json, valid_unicode

MAX_LINE_BYTES = 64 * 1024 * 1024
BACKLOG_BYTES = 1024 * 1024
_ENVELOPE_DEPTH = 10
_BODY = re.compile(rb',\s*"params"\s*:')

Json = dict[str, Any]


class Code(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    CANCELLED = -32800
    AUTH_REQUIRED = -32000
    NOT_FOUND = -32002


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data


RpcAnswer = Json | RpcError


class RpcRequest:
    """A request from the other side, or a notification, whose answer goes nowhere."""

    def __init__(self, peer: "Peer", message: Json) -> None:
        self.method: str = message["method"]
        self.params = as_object(message.get("params"))
        #: Cancelled if the other side withdraws the request.
        self.scope = trio.CancelScope()
        self.unanswered = "id" in message
        self.id = message.get("id")
        self._peer = peer

    def answer(self, answer: RpcAnswer) -> None:
        """Only the first answer counts."""
        if self.unanswered:
            self.unanswered = False
            self._peer.respond(self.id, answer)

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Whatever happens in the block, the request is answered by its end."""
        try:
            with self.scope:
                yield
        except RpcError as error:
            self.answer(error)
        finally:
            self.answer(RpcError(Code.CANCELLED, "the request was cancelled"))


class Peer:
    """One end of a connection, without its I/O: `take` gets each line, and `write` sends ours."""

    def __init__(self) -> None:
        self._unsent = bytearray()
        self._writing = 0
        self._filled = trio.lowlevel.ParkingLot()
        self._drained = trio.lowlevel.ParkingLot()
        self._ids = itertools.count(1)
        self._awaited: dict[object, Callable[[RpcAnswer], object]] = {}
        self._open_requests: dict[object, RpcRequest] = {}

    # Sending

    def notify(self, method: str, params: Json) -> None:
        self._queue({"method": method, "params": params})

    def request(self, method: str, params: Json, on_answer: Callable[[RpcAnswer], object]) -> int:
        number = next(self._ids)
        self._queue({"id": number, "method": method, "params": params})
        self._awaited[number] = on_answer
        return number

    async def call(self, method: str, params: Json) -> Json:
        """The result, or an `RpcError`. The caller must cancel this if the other side is gone."""
        send, receive = trio.open_memory_channel[RpcAnswer](1)
        number = self.request(method, params, send.send_nowait)
        try:
            answer = await receive.receive()
        finally:
            self._awaited.pop(number, None)
        if isinstance(answer, RpcError):
            raise answer
        return answer

    def reject(self, line: bytes, error: RpcError) -> None:
        """Answer a line that could not be read, under its id if that comes before its params."""
        try:
            head = as_object(parse_json(_BODY.split(line[:1000])[0].decode() + "}"))
        except ValueError:
            head = {}
        self._answer(head["id"] if type(head.get("id")) in (int, str) else None, error)

    def respond(self, number: object, answer: RpcAnswer) -> None:
        """Answer one of the other side's open requests."""
        self._open_requests.pop(number, None)
        self._answer(number, answer)

    def _answer(self, number: object, answer: RpcAnswer) -> None:
        if isinstance(answer, RpcError):
            data = {} if answer.data is None else {"data": answer.data}
            error = {"code": answer.code, "message": str(answer), **data}
            self._queue({"id": number, "error": error})
        else:
            self._queue({"id": number, "result": answer})

    def _queue(self, message: Json) -> None:
        text = valid_unicode(_encode({"jsonrpc": "2.0", **message}))
        # Some readers take these two for the end of a line.
        text = text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
        self._unsent += f"{text}\n".encode()
        self._filled.unpark_all()

    async def write(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Send what is queued, until cancelled or until `send` raises."""
        while True:
            while not self._unsent:
                await self._filled.park()
            data, self._unsent = bytes(self._unsent), bytearray()
            self._writing = len(data)
            await send(data)
            self._writing = 0
            self._drained.unpark_all()

    async def drain(self, down_to: int = BACKLOG_BYTES) -> None:
        while len(self._unsent) + self._writing > down_to:
            await self._drained.park()

    # Receiving

    def take(self, line: bytes) -> RpcRequest | None:
        """What a line asks for, if anything is left to do. Junk is an `RpcError`."""
        if not line.strip():
            return None
        try:
            message = parse_json(line.decode("utf-8-sig"), MAX_JSON_DEPTH + _ENVELOPE_DEPTH)
        except ValueError as error:
            raise RpcError(Code.PARSE_ERROR, f"the line is not JSON in UTF-8: {error}") from None
        if isinstance(message, dict) and type(message.get("id")) in (int, str, type(None)):
            if isinstance(message.get("method"), str):
                return self._take_request(RpcRequest(self, message))
            if "result" in message or "error" in message:
                if on_answer := self._awaited.pop(message.get("id"), None):
                    on_answer(_answer_in(message))
                return None
        raise RpcError(Code.INVALID_REQUEST, "the line is not a single JSON-RPC message")

    def _take_request(self, request: RpcRequest) -> RpcRequest | None:
        if request.unanswered:
            self._open_requests[request.id] = request
        elif request.method == "$/cancel_request":
            number = request.params.get("requestId")
            if isinstance(number, int | str) and number in self._open_requests:
                self._open_requests[number].scope.cancel()
            return None
        return request


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _answer_in(message: Json) -> RpcAnswer:
    if (error := message.get("error")) is None:
        return as_object(message.get("result"))
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    code = code if isinstance(code, int) else Code.INTERNAL_ERROR
    return RpcError(code, valid_unicode(str(fields.get("message"))), fields.get("data"))


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return valid_unicode(value) if isinstance(value, str) else ""
