"""The server's end of one HTTP/1.1 connection, and the ways to break it."""

import contextlib
import math
import socket
import ssl
import struct
from collections.abc import Mapping
from http import HTTPStatus

import h11
import trio

from bareloop.testing.dialects.base import Received


class Connection:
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
