"""The fault server's end of a connection: the bytes for each step, and the ways to break them."""

import contextlib
import math
import socket
import ssl
import struct
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import h11
import trio
from attrs import evolve, field, frozen

from bareloop.testing.dialects.base import STATUS_OF_KIND, Dialect, OutputEvent, Received, encode
from bareloop.testing.script import Speech
from bareloop.testing.steps import Fault, Raw, Reset, Stall, Status, StreamError

_JSON = "application/json"
_SSE = "text/event-stream; charset=utf-8"


@frozen
class ResponsePlan:
    """What to write for one step, and when. It is made without I/O."""

    #: None sends not even a status line.
    status: int | None
    #: Each with the seconds to wait after it.
    writes: Sequence[tuple[bytes, float]] = ()
    then: Fault | None = None
    headers: Mapping[str, str] = field(factory=dict)
    delay: float = 0
    ping: bytes = b""


def plan_reply(
    step: Speech | Fault | Status | Raw, request: Received, dialect: Dialect, number: int
) -> ResponsePlan:
    headers = {"content-type": _SSE if request.stream else _JSON}
    if dialect.request_id_header:
        headers[dialect.request_id_header] = f"req_{number}"
    if isinstance(step, Status):
        body = dialect.error(step.status, "a scripted error") if step.body is None else step.body
        body = body if isinstance(body, bytes | str) else encode(body)
        step = Raw(body, status=step.status, headers=step.headers)

    if isinstance(step, Raw):
        if step.body.lstrip().startswith((b"{", b"[")):
            headers["content-type"] = _JSON
        else:
            headers["content-type"] = _SSE if step.status == 200 else "text/plain"
        headers |= {name.lower(): value for name, value in step.headers.items()}
        plan = ResponsePlan(step.status, [(step.body, 0)], step.then)
    elif isinstance(step, Speech):
        plan = (_streamed if request.stream else _whole)(step, request, dialect)
    else:
        plan = ResponsePlan(None if isinstance(step, Stall | Reset) else 200, then=step)

    if isinstance(fault := plan.then, StreamError):
        error = dialect.error(STATUS_OF_KIND[fault.kind], fault.message or "a scripted error")
        if fault.kind == "context_overflow":
            error = dialect.overflow(200_001, 200_000)
        writes = [*plan.writes, (dialect.error_event(error), 0)]
        plan = evolve(plan, writes=writes if request.stream else [(encode(error), 0)])
    return evolve(plan, headers=headers, ping=dialect.ping if request.stream else b" ")


def _streamed(speech: Speech, request: Received, dialect: Dialect) -> ResponsePlan:
    say, events = speech.say, list(dialect.events(speech, request))
    if say.then is not None:
        last = max((n for n, data in enumerate(events) if isinstance(data, OutputEvent)), default=0)
        del events[last + 1 :]
    return ResponsePlan(
        200, [(e, say.gap if isinstance(e, OutputEvent) else 0) for e in events], say.then
    )


def _whole(speech: Speech, request: Received, dialect: Dialect) -> ResponsePlan:
    """It takes as long as its stream would, and a fault comes halfway through the JSON."""
    say, body = speech.say, encode(dialect.whole(speech, request))
    delay = sum(gap for _, gap in _streamed(speech, request, dialect).writes) if say.gap else 0
    return ResponsePlan(
        200, [(body[: len(body) // 2] if say.then else body, 0)], say.then, delay=delay
    )


class ServerConnection:
    """One HTTP/1.1 connection, which may be kept alive, or be reset at any point."""

    def __init__(
        self, tcp: trio.SocketStream, tls: ssl.SSLContext | None, split: int | None
    ) -> None:
        self._tcp = tcp
        self._stream: trio.abc.Stream = tcp
        if tls is not None:
            self._stream = trio.SSLStream(tcp, tls, server_side=True, https_compatible=True)
        self._split = split
        self._http = h11.Connection(h11.SERVER)
        self._arrive, self._arrived = trio.open_memory_channel[bytes](math.inf)

    async def read_until_closed(self) -> None:
        """Runs beside the replies, so that a client that hangs up is noticed at once."""
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in self._stream:
                self._arrive.send_nowait(bytes(data))

    async def next_request(self) -> Received:
        head, body = None, bytearray()
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Request):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
            elif self._http.they_are_waiting_for_100_continue:
                await self._send(h11.InformationalResponse(status_code=100, headers=[]))
            else:
                self._http.receive_data(await self._arrived.receive())
        assert head is not None
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Received(path=head.target.decode("latin-1"), headers=headers, body=bytes(body))

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        reason = next((each.phrase for each in HTTPStatus if each == status), "")
        fields = [(name.encode(), str(value).encode("latin-1")) for name, value in headers.items()]
        await self._send(h11.Response(status_code=status, reason=reason, headers=fields))

    async def write(self, data: bytes) -> None:
        size = self._split or 256 * 1024
        for start in range(0, len(data), size):
            await self._send(h11.Data(data=data[start : start + size]))

    async def end(self) -> None:
        # A body shorter than its Content-Length is a fault that a script may ask for.
        with contextlib.suppress(h11.LocalProtocolError):
            await self._send(h11.EndOfMessage())

    def reuse(self) -> bool:
        """Get ready for another request, if the last one left the connection fit for it."""
        if reusable := self._http.our_state is self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        return reusable

    def reset(self) -> None:
        self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self) -> None:
        self._tcp.socket.close()

    async def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self._stream.send_all(data)
