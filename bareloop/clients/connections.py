"""Connections that survive cancellation. All that we do to work around httpx is in this file.

- Its pool loses a slot when a request is cancelled, and its cost is quadratic. So each of our
  transports holds one connection, and the idle ones wait on a stack.
- It leaves the socket open if the TLS handshake is cancelled, and sets no socket options behind a
  proxy. So we take hold of the socket through the `trace` extension.
- Its generators do not close one another. So a request body is a plain iterator, and a response
  body is always run to its end, if need be in a cancelled scope.
"""

import socket
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol

import httpx
import trio

from bareloop.clients.compression import decompressed
from bareloop.clients.environment import Verify, proxy_for, tls_context
from bareloop.errors import ApiError, ApiErrorKind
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
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_TIMEOUT)


class Connections(Protocol):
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
        stream = _Once(response.content) if response.is_stream_consumed else response.stream
        assert isinstance(stream, httpx.AsyncByteStream)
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
            with trio.CancelScope(shield=True), suppress(Exception):
                if isinstance(self._raw, AsyncGenerator):
                    await self._raw.aclose()
                await self._response.aclose()
            if self._connection:
                self._connection.release(keep=ended)


class _Once(httpx.AsyncByteStream):
    """A body of one piece, which can be sent again until `content` is dropped."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._sent = False

    def __aiter__(self) -> "_Once":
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

    async def send(self, url: httpx.URL, headers: Mapping[str, str], content: bytes) -> Response:
        self.stale = self._socket is not None
        body = _Once(content)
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
        return Response(response, self)

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.started"):
            self.stale = False
        elif event.endswith("connect_tcp.complete"):
            self._stream = info["return_value"]
            self._socket = self._stream.get_extra_info("socket")
            _keep_alive(self._socket)
            if self.closed:
                self.close()
        elif event.endswith("start_tls.complete"):
            self._stream = info["return_value"]
        elif self.stale and event.endswith("receive_response_headers.started"):
            # httpcore fails in the same way for half of a head as for none, so watch one read.
            self._stream.read = self._first_read

    async def _first_read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        del self._stream.read
        data: bytes = await self._stream.read(max_bytes, timeout)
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


def _keep_alive(sock: Any) -> None:
    with suppress(OSError):  # Old systems name options that they do not have.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _Pool:
    """Any number of connections to one origin."""

    def __init__(self, origin: httpx.URL, verify: Verify) -> None:
        # Given a transport, httpx no longer reads the proxy variables.
        self._proxy = proxy = proxy_for(origin)
        tls_to_proxy = proxy is not None and proxy.url.scheme == "https"
        if origin.scheme == "https" or tls_to_proxy:
            self._tls = tls_context(verify)
        else:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or httpx would load its CAs.
        if proxy and tls_to_proxy:
            proxy.ssl_context = self._tls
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
        transport = httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_ONE)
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


class _Borrowed:
    """The user's client, with its own pool, proxy, certificates, headers, auth and hooks."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._returned = False

    @property
    def closed(self) -> bool:
        return self._returned or self._client.is_closed

    def close(self) -> None:
        self._returned = True

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> Response:
        client, scope, sockets = self._client, trio.CancelScope(), []

        async def trace(event: str, info: dict[str, Any]) -> None:
            # A cancel between connecting and sending would cost the pool a slot for good.
            scope.shield = event.endswith(("connect_tcp.complete", "start_tls.complete"))
            if event.endswith("connect_tcp.complete"):
                sockets.append(info["return_value"].get_extra_info("socket"))
            elif event.endswith("start_tls.failed") and sockets:
                sockets.pop().close()

        request = client.build_request(
            "POST",
            url,
            params=url.params if client.params else None,  # Or the client's would replace ours.
            headers=headers,
            content=body,
            # How long a model may take is the turn's business.
            timeout=httpx.Timeout(None, connect=client.timeout.connect),
            extensions={"trace": trace},
        )
        request.stream = _Once(body)
        with scope:
            return Response(await client.send(request, stream=True, follow_redirects=False))
        raise AssertionError("nothing cancels this scope")


@asynccontextmanager
async def open_connections(
    origin: httpx.URL, verify: Verify, borrowed: httpx.AsyncClient | None
) -> AsyncIterator[Connections]:
    if borrowed is not None:
        with closing(_Borrowed(borrowed)) as connections:
            yield connections
        return
    pool = _Pool(origin, verify)
    async with open_plain_nursery() as nursery:
        nursery.start_soon(pool.expire_idle)
        try:
            yield pool
        finally:
            pool.close()
            nursery.cancel_scope.cancel()


def transport_error(error: Exception, url: httpx.URL, *, answered: bool) -> ApiError:
    """Say what went wrong. httpx often has no words for it, while the root cause does."""
    causes: list[BaseException] = [error]
    for cause in causes:
        inner = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
        if inner is None and type(cause).__module__.startswith("httpcore"):
            inner = cause.__context__  # Its pool raises "from None".
        if inner is not None and inner not in causes:
            causes.append(inner)
    detail = next(filter(None, map(str, reversed(causes))), type(error).__name__)[:300]
    server = url.netloc.decode()

    kind, retryable = ApiErrorKind.NETWORK, True
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        retryable = False
        text = (
            f"the certificate of {server} is not trusted ({detail}); "
            "if a private CA issued it, name that CA's file in SSL_CERT_FILE or verify="
        )
    elif isinstance(error, httpx.ProxyError):
        retryable = not detail.startswith(("403", "407"))
        text = f"the proxy refused to connect to {server} ({detail}); check its settings"
    elif isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        detail = "it took too long" if isinstance(error, httpx.ConnectTimeout) else detail
        text = f"could not connect to {server} ({detail}); check the address, network and proxy"
    elif answered and isinstance(error, httpx.RemoteProtocolError):
        kind = ApiErrorKind.TRUNCATED
        text = f"the reply from {server} ended early ({detail}); try again"
    else:
        text = f"the connection to {server} broke ({detail}); try again"
    return ApiError(text, kind=kind, retryable=retryable)
