"""The mock provider. It prints its port, and serves until its stdin closes.

Given a file with a key and a certificate, it speaks TLS.

bareloop.testing's server parses and checks every request, which would make it the bottleneck.
This one only searches the request's bytes, and writes replies that it has encoded before.
"""

import asyncio
import functools
import itertools
import re
import ssl
import sys
from collections.abc import Iterable, Iterator
from typing import ClassVar

from benchmarks.hostile import HOSTILE
from benchmarks.orders import RESULT, Order
from benchmarks.replies import TEXT, chat_calls

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)
_RESULT = RESULT.encode()
_streams = itertools.count()


def _chunks(events: Iterable[bytes]) -> list[bytes]:
    """An HTTP chunk for each event, as from a server that flushes every token."""
    return [b"%x\r\n%b\r\n" % (len(event), event) for event in events]


@functools.cache
def _text(wire: str, count: int) -> tuple[bytes, list[bytes], bytes]:
    before, deltas, after = map(_chunks, TEXT[wire](count))
    return b"".join([_HEAD, *before]), deltas, b"".join([*after, _END])


def _calls_made(request: bytearray) -> int:
    """Going by the id of the last call in the history."""
    last = request.rfind(b'"call_0')
    return 0 if last < 0 else int(request[last + 6 : request.index(b'"', last + 1)]) + 1


class Provider(asyncio.Protocol):
    _held: ClassVar[dict["Provider", bytes]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._request = bytearray()

    def connection_lost(self, error: Exception | None) -> None:
        self._held.pop(self, None)

    def data_received(self, data: bytes) -> None:
        self._request += data
        head = self._request.find(b"\r\n\r\n")
        length = _LENGTH.search(self._request, 0, head)
        if length and len(self._request) >= head + 4 + int(length[1]):
            request, self._request = self._request, bytearray()
            self._answer(request)

    def _answer(self, request: bytearray) -> None:
        order = Order.find(request)
        if order.then == "release":
            while self._held:
                held, rest = self._held.popitem()
                held._transport.write(rest)
            return
        if order.then in HOSTILE and b'"role":"assistant"' not in request:
            self._transport.write(HOSTILE[order.then].response(order.deltas))
            return
        # A history that lost results ends the turn early, which the client's check then finds.
        results = request.count(_RESULT)
        if results == _calls_made(request) and results < order.rounds * order.calls:
            calls = _chunks(chat_calls(results, order.calls))
            self._transport.write(b"".join([_HEAD, *calls, _END]))
            return
        wire = request.split(b"/", 2)[1].decode()
        before, deltas, after = _text(wire, order.deltas)
        if order.gap_ms:
            self._transport.write(before + deltas[0])
            # Spread the streams evenly over the gap, however a subject bunched its requests.
            gap, now = order.gap_ms / 1000, asyncio.get_running_loop().time()
            start = (now // gap + 1 + next(_streams) * 0.618034 % 1) * gap
            self._pace(itertools.chain(itertools.islice(deltas, 1, None), [after]), start, gap)
        elif order.then == "hold":
            self._transport.write(b"".join([before, *deltas]))
            self._held[self] = after
        else:
            self._transport.write(b"".join([before, *deltas, after]))

    def _pace(self, pieces: Iterator[bytes], when: float, gap: float) -> None:
        def write(piece: bytes) -> None:
            if not self._transport.is_closing():
                self._transport.write(piece)
                self._pace(pieces, when + gap, gap)

        if piece := next(pieces, None):
            asyncio.get_running_loop().call_at(when, write, piece)


async def serve() -> None:
    tls = None
    if sys.argv[1:]:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(sys.argv[1])
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Provider, "127.0.0.1", 0, backlog=4096, ssl=tls)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve())
