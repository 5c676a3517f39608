"""Connections that survive cancellation. All that we do to work around httpx is in this file.

- Its pool loses a slot when a request is cancelled, and its cost is quadratic. So each of our
  transports holds one connection, and the idle ones wait on a stack.
- It leaves the socket open if the TLS handshake is cancelled, and sets no socket options behind a
  proxy. So we take hold of the socket through the `trace` extension.
- Its generators do not close one another. So a request body is a plain iterator, and a response
  body is always run to its end, if need be in a cancelled scope.

httpcore promises nothing about its trace events or its streams. If they change, we fall back on
what it does promise, and warn.
"""

import socket
import ssl
import warnings
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from types import ModuleType
from typing import Any, Protocol

import httpx
import trio

from bareloop.clients.compression import decompressed
from bareloop.clients.environment import Verify, proxy_for, tls_context
from bareloop.errors import ConfigError
from bareloop.support import open_plain_nursery

CONNECT_TIMEOUT = 30.0
IDLE_TIMEOUT = 60.0
DRAIN_TIMEOUT = 0.1
#: A connection that breaks later than this was not closed while idle: the server was at work.
RACE_WINDOW = 10.0

# Probe after 30 s of silence, and give up a minute later. macOS has its own name for the first.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
# More than one read can hold. A mock transport may never end, and never notice a cancel either.
_MOST_BUFFERED_CHUNKS = 1 << 14
_WAY_OUT = "upgrade bareloop, or run: pip install httpcore==1.0.9"
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_TIMEOUT)


class Connections(Protocol):
    @property
    def library(self) -> ModuleType:
        """httpx or httpx2, whichever's exceptions are raised."""

    @property
    def proxy(self) -> httpx.URL | None: ...

    @property
    def closed(self) -> bool: ...

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> "Response":
        """Send a request and wait for the head of its response, which the caller must close."""


class Response:
    def __init__(self, response: httpx.Response, connection: "_Connection | None" = None) -> None:
        self.status = response.status_code
        self.headers = dict(response.headers.items())  # In lower case, and quicker to search.
        self._response = response
        self._connection = connection
        # A borrowed client's hook or mock transport may have read and decoded the body already.
        stream = Once(response.content) if response.is_stream_consumed else response.stream
        assert isinstance(stream, AsyncIterable)
        self._raw = aiter(stream)

    def chunks(self) -> AsyncIterator[bytes]:
        if self._response.is_stream_consumed:
            return self._raw
        return decompressed(self._raw, self.headers.get("content-encoding", ""))

    async def aclose(self, *, drain: bool) -> None:
        """Only a body that is read to its end leaves the connection fit for another request."""
        ended = False
        if not drain and self._connection and getattr(self._raw, "ag_frame", True) is None:
            self._connection.release(keep=False)  # The generators have unwound, as after a cancel.
            return
        try:
            scope = trio.CancelScope(relative_deadline=DRAIN_TIMEOUT * drain, shield=not drain)
            with scope, suppress(Exception):
                for _ in range(_MOST_BUFFERED_CHUNKS):
                    if await anext(self._raw, None) is None:
                        ended = drain
                        break
        finally:
            if not (ended and self._response.is_closed):
                with trio.CancelScope(shield=True), suppress(Exception):
                    if isinstance(self._raw, AsyncGenerator):
                        await self._raw.aclose()
                    await self._response.aclose()
            if self._connection:
                self._connection.release(keep=ended)


class Once(httpx.AsyncByteStream):
    """A body of one piece, which can be sent again until `content` is dropped."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._sent = False

    def __aiter__(self) -> "Once":
        self._sent = False
        return self

    async def __anext__(self) -> bytes:
        if self._sent:
            raise StopAsyncIteration
        self._sent = True
        return self.content


class _Connection:
    def __init__(self, pool: "_Pool", transport: httpx.AsyncHTTPTransport) -> None:
        self.expires = 0.0
        #: The request went out on a kept-alive connection, and not a byte has come back.
        self.stale = False
        self.closed = False
        self._pool = pool
        self._transport = transport
        self._socket: trio.socket.SocketType | None = None
        self._stream: Any = None
        self._awaits_read = False

    async def send(self, url: httpx.URL, headers: Mapping[str, str], content: bytes) -> Response:
        self.stale = self._awaits_read = self._socket is not None
        body = Once(content)
        defaults = {"host": url.netloc.decode(), "user-agent": "bareloop"}
        request = httpx.Request(
            "POST",
            url,
            headers={**defaults, **headers, "content-length": str(len(content))},
            stream=body,
            extensions={"trace": self._trace, "timeout": {"connect": CONNECT_TIMEOUT}},
        )
        response = await self._transport.handle_async_request(request)
        body.content = b""  # httpcore keeps the request for as long as the reply streams.
        if self._socket is None:
            await self._find_socket(response)
        elif self._awaits_read:
            _warn("a request that meets a closing connection may fail")
        return Response(response, self)

    async def _find_socket(self, response: httpx.Response) -> None:
        self._hold(response.extensions.get("network_stream"))
        if self._socket is None:
            await self._transport.aclose()
            raise ConfigError(f"bareloop cannot close this httpcore's connections; {_WAY_OUT}")
        _warn("a cancel before the reply begins may leave a socket open")

    def _hold(self, stream: object) -> None:
        self._stream, self._socket = stream, socket_of(stream)
        if self._socket is not None:
            _keep_alive(self._socket)
        if self.closed:
            self.close()

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.started"):
            self.stale = self._awaits_read = False
        elif event.endswith("connect_tcp.complete"):
            self._hold(info.get("return_value"))
        elif event.endswith("start_tls.complete"):
            self._stream = info.get("return_value")
        elif self.stale and event.endswith("send_request_headers.started"):
            # httpcore fails in the same way for half of a head as for none, so watch one read.
            self.stale = False  # Until that read shows otherwise.
            with suppress(AttributeError, KeyError):
                self._stream.read = self._first_read
                del info["request"].extensions["trace"]  # Eight more events, of no use to us.

    async def _first_read(self, *args: Any, **options: Any) -> bytes:
        del self._stream.read
        self.stale, self._awaits_read = True, False
        data: bytes = await self._stream.read(*args, **options)
        self.stale = not data
        return data

    def close(self) -> None:
        """The socket is all that a transport holds, and closing that takes no checkpoint."""
        self.closed = True
        if self._socket is not None:
            self._socket.close()

    def release(self, *, keep: bool) -> None:
        if not keep:
            self.close()
        self._pool.release(self)


def socket_of(stream: Any) -> trio.socket.SocketType | None:
    """The socket under one of httpcore's streams."""
    sock = stream.get_extra_info("socket") if hasattr(stream, "get_extra_info") else None
    return sock if isinstance(sock, trio.socket.SocketType) else None


def _warn(effect: str) -> None:
    text = f"this httpcore is not one that bareloop knows, so {effect}; {_WAY_OUT}"
    warnings.warn(text, RuntimeWarning, stacklevel=1)


def _keep_alive(sock: Any) -> None:
    with suppress(OSError):  # Old systems name options that they do not have.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _Pool:
    """Any number of connections to one origin."""

    library = httpx

    def __init__(self, origin: httpx.URL, verify: Verify) -> None:
        # Given a transport, httpx no longer reads the proxy variables.
        self._proxy = proxy_for(origin)
        self.proxy = self._proxy.url if self._proxy else None
        has_tls = any(url and url.scheme == "https" for url in (origin, self.proxy))
        # Without a context, httpx would load its CAs for each connection, even a plain one.
        self._tls = tls_context(verify if has_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self.closed = False
        self._busy: set[_Connection] = set()
        self._idle: deque[_Connection] = deque()
        self._some_idle = trio.Event()

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> Response:
        connection = self._idle.pop() if self._idle else self._connection()
        too_late = trio.current_time() + RACE_WINDOW
        while True:
            self._busy.add(connection)
            connection.closed = self.closed
            try:
                return await connection.send(url, headers, body)
            except BaseException as error:
                dropped = isinstance(error, httpx.TransportError) and not connection.closed
                connection.release(keep=False)
                if not (dropped and connection.stale and trio.current_time() < too_late):
                    raise
            # The server closed it as we sent. The other idle ones are older still.
            connection = self._connection()

    def _connection(self) -> _Connection:
        tls = self._tls()
        if self._proxy and self._proxy.url.scheme == "https":
            self._proxy.ssl_context = tls
        transport = httpx.AsyncHTTPTransport(verify=tls, proxy=self._proxy, limits=_ONE)
        return _Connection(self, transport)

    def release(self, connection: _Connection) -> None:
        self._busy.discard(connection)
        if not connection.closed:
            connection.expires = trio.current_time() + IDLE_TIMEOUT
            self._idle.append(connection)
            self._some_idle.set()

    async def expire_idle(self) -> None:
        while True:
            if not self._idle:
                self._some_idle = trio.Event()
                await self._some_idle.wait()
            elif self._idle[0].expires <= trio.current_time():
                self._idle.popleft().close()
            else:
                await trio.sleep_until(self._idle[0].expires)

    def close(self) -> None:
        self.closed = True
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()


@asynccontextmanager
async def open_pool(origin: httpx.URL, verify: Verify) -> AsyncIterator[Connections]:
    pool = _Pool(origin, verify)
    async with open_plain_nursery() as nursery:
        nursery.start_soon(pool.expire_idle)
        try:
            yield pool
        finally:
            pool.close()
            nursery.cancel_scope.cancel()
