"""An httpx transport for HTTP/1.1, on trio's streams and the parser of httptools.

httpx's own transport can lose a pool slot or leave a socket open when a request is cancelled, and
the cost of its pool is quadratic. This one keeps to these rules:

- A connection carries one `_HttpExchange` at a time. It is kept for the next only if nothing is
  left to send, the response was read to its end, and nothing followed it.
- Otherwise its socket is closed. That takes no checkpoint, so a cancel cannot prevent it.
- A request is sent by a task of its own while the response is read, because a server may refuse a
  request without reading the rest. Only reading reports that a connection has failed.
- A server may close an idle connection just as we send on it. That is the one case in which a
  request is sent again.
"""

import socket
import ssl
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import httptools
import httpx
import trio

from bareloop.clients.environment import port_of, system_context

CONNECT_TIMEOUT = 30.0
IDLE_TIMEOUT = 60.0
#: A connection that breaks later than this was not closed while idle: the server was at work.
RACE_WINDOW = 10.0

# The most that a server may send with no byte of a body in it, as in a head that never ends.
_LONGEST_HEAD = 100 * 1024
_PIECE = 64 * 1024
# Probe after 30 s of silence, and give up a minute later. macOS has its own name for the first.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
_GONE = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)

_Fields = list[tuple[bytes, bytes]]


class _Tcp(trio.abc.Stream):
    """A TCP stream that ignores a failure to send, after which TLS would refuse to read."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self.may_read = True

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with suppress(trio.BrokenResourceError):
            await self._stream.send_all(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self.may_read:
            raise trio.WouldBlock
        return await self._stream.socket.recv(max_bytes or _PIECE)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


class _HttpConnection:
    def __init__(self, tcp: trio.SocketStream) -> None:
        self.socket = tcp.socket
        self._tcp = _Tcp(tcp)
        self.stream: trio.abc.Stream = self._tcp
        self.idle_until = 0.0
        with suppress(OSError):  # Old systems name options that they do not have.
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    async def start_tls(self, context: ssl.SSLContext, url: httpx.URL) -> None:
        context.set_alpn_protocols(["http/1.1"])
        self.stream = tls = trio.SSLStream(
            self.stream, context, server_hostname=url.raw_host.decode(), https_compatible=True
        )
        await tls.do_handshake()

    async def has_leftovers(self) -> bool:
        """Whether TLS has taken more from the socket than it has handed on."""
        self._tcp.may_read = False
        try:
            with trio.CancelScope(shield=True), suppress(*_GONE):
                await self.stream.receive_some()
        except trio.WouldBlock:
            return False
        finally:
            self._tcp.may_read = True
        return True


class _HttpExchange(httpx.AsyncByteStream):
    """One request and its response. To iterate it gives the body, as much at a time as has come.

    The methods whose names begin with `on_` are the parser's callbacks.
    """

    def __init__(
        self, connection: _HttpConnection, release: Callable[[_HttpConnection, bool], None]
    ):
        self.status = 0
        self.fields: _Fields = []
        self.has_answer = False
        self._connection = connection
        self._release = release
        self._sent = trio.Event()
        self._pieces: list[bytes] = []
        self._bytes_without_body = 0
        self._complete = self._keep_alive = self._read_to_end = False
        self._failure = ""
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # These are dangerous in a proxy, which the next hop may read otherwise. We pass nothing on.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_version=True,
            lenient_keep_alive=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def on_message_begin(self) -> None:
        if self._complete:
            raise httpx.RemoteProtocolError("a second response came")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.fields.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.fields.clear()

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
        self._keep_alive = self._parser.should_keep_alive()

    @trio.lowlevel.enable_ki_protection
    async def send(self, data: bytes) -> None:
        stream = self._connection.stream
        # TLS keeps a buffer as large as its largest write for as long as the connection lasts.
        step = _PIECE if isinstance(stream, trio.SSLStream) else len(data)
        # Closing the socket is what stops this task, also for a turn that is shielded.
        with trio.CancelScope(shield=True), suppress(*_GONE):
            for start in range(0, len(data), step):
                await stream.send_all(data[start : start + step])
        self._sent.set()

    async def read_head(self) -> None:
        while not self.status:
            await self._read()

    def __aiter__(self) -> "_HttpExchange":
        return self

    async def __anext__(self) -> bytes:
        while not self._pieces:
            if self._complete:
                self._read_to_end = True
                raise StopAsyncIteration
            await self._read()
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._bytes_without_body = 0
        return data

    async def _read(self) -> None:
        if self._failure:
            raise httpx.RemoteProtocolError(f"it is not valid HTTP/1.1: {self._failure}")
        if self._bytes_without_body > _LONGEST_HEAD:
            raise httpx.RemoteProtocolError(f"its headers are over {_LONGEST_HEAD:,} bytes long")
        try:
            data = await self._connection.stream.receive_some()
        except _GONE as error:
            raise httpx.ReadError(str(error)) from error
        if not data:
            if not self.status or self._announces_its_end():
                raise httpx.RemoteProtocolError("the server closed the connection")
            self._complete, self._keep_alive = True, False
            return
        self.has_answer = True
        self._bytes_without_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            # What came before the fault is handed on first.
            self._failure = str(error) if self.status else f"{error} in {data[:200]!r}"

    def _announces_its_end(self) -> bool:
        fields = dict(self.fields)
        coding = fields.get(b"transfer-encoding", b"").lower()
        return b"content-length" in fields or coding.endswith(b"chunked")

    async def aclose(self) -> None:
        del self._parser  # It refers back to us, which would leave both to the garbage collector.
        keep = self._read_to_end and self._keep_alive and not self._failure
        if keep and not self._sent.is_set():
            await trio.lowlevel.cancel_shielded_checkpoint()  # The sender may be about to end.
        keep = keep and self._sent.is_set() and not await self._connection.has_leftovers()
        self._release(self._connection, keep)
        if not self._sent.is_set():
            with trio.CancelScope(shield=True):
                await self._sent.wait()


class HttpPool(httpx.AsyncBaseTransport):
    """Any number of connections to one origin, directly or through an HTTP or SOCKS proxy.

    Its tasks run in `nursery`, which it cancels when it is closed. Without `tls`, it trusts the
    system's CAs.
    """

    library = httpx

    def __init__(
        self, nursery: trio.Nursery, proxy: httpx.Proxy | None, tls: ssl.SSLContext | None
    ) -> None:
        self.proxy = proxy
        self._nursery = nursery
        self._tls = tls
        self.closed = False
        self._open: set[_HttpConnection] = set()
        self._idle: deque[_HttpConnection] = deque()  # The most recently used is last.
        self._some_idle = trio.Event()
        nursery.start_soon(self._expire_idle)
        self._is_socks = proxy is not None and proxy.url.scheme.startswith("socks")
        self._proxy_fields: _Fields = []
        if proxy and proxy.raw_auth:
            login = b64encode(b":".join(proxy.raw_auth))
            self._proxy_fields = [(b"proxy-authorization", b"Basic " + login)]

    async def post(self, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        headers = {"user-agent": "bareloop", **headers}
        request = httpx.Request("POST", url, headers=headers, content=body)
        return await self.handle_async_request(request)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, target, fields = request.url, request.url.raw_path, request.headers.raw
        if self.proxy and url.scheme == "http" and not self._is_socks:
            target, fields = b"http://" + url.netloc + target, fields + self._proxy_fields
        data = _head(request.method.encode(), target, fields) + request.content

        kept = self._take_idle()
        too_late = trio.current_time() + RACE_WINDOW
        while True:
            exchange = _HttpExchange(kept or await self._connect(url), self._release)
            self._nursery.start_soon(exchange.send, data)
            try:
                await exchange.read_head()
                return httpx.Response(exchange.status, headers=exchange.fields, stream=exchange)
            except BaseException as error:
                await exchange.aclose()
                broke = isinstance(error, httpx.TransportError) and not self.closed
                was_stale = kept and not exchange.has_answer and trio.current_time() < too_late
                if not (broke and was_stale):
                    raise
            kept = None  # The other idle connections are older still.

    async def _connect(self, url: httpx.URL) -> _HttpConnection:
        first_hop = self.proxy.url if self.proxy else url
        has_tls, connection = "https" in (url.scheme, first_hop.scheme), None
        try:
            # Loading the CAs takes a file descriptor, so it comes before the socket takes one.
            tls = (self._tls or system_context()) if has_tls else None
            with trio.fail_after(CONNECT_TIMEOUT):
                tcp = await trio.open_tcp_stream(first_hop.raw_host.decode(), port_of(first_hop))
                self._open.add(connection := _HttpConnection(tcp))
                if tls and self.proxy and first_hop.scheme == "https":
                    await connection.start_tls(tls, first_hop)
                if self.proxy and self._is_socks:
                    await _open_socks_tunnel(connection.stream, self.proxy, url)
                elif self.proxy and url.scheme == "https":
                    await self._open_tunnel(connection, url)
                if tls and url.scheme == "https":
                    await connection.start_tls(tls, url)
            if self.closed:
                raise trio.ClosedResourceError("the client is closed")
            return connection
        except BaseException as error:
            if connection:
                self._release(connection, False)
            if isinstance(error, trio.TooSlowError):
                raise httpx.ConnectTimeout("it took too long") from None
            if isinstance(error, _GONE):
                raise httpx.ConnectError(str(error)) from error
            raise

    async def _open_tunnel(self, connection: _HttpConnection, url: httpx.URL) -> None:
        server = url.netloc if url.port else b"%s:443" % url.netloc
        exchange = _HttpExchange(connection, self._release)
        await exchange.send(_head(b"CONNECT", server, [(b"host", server), *self._proxy_fields]))
        await exchange.read_head()
        if exchange.status >= 300:
            reason = httpx.codes.get_reason_phrase(exchange.status)
            raise httpx.ProxyError(f"{exchange.status} {reason}".strip())

    def _take_idle(self) -> _HttpConnection | None:
        while self._idle:
            if not (connection := self._idle.pop()).socket.is_readable():
                return connection
            self._release(connection, False)  # The server has closed it, or is about to.
        return None

    def _release(self, connection: _HttpConnection, keep: bool) -> None:
        if keep and not self.closed:
            connection.idle_until = trio.current_time() + IDLE_TIMEOUT
            self._idle.append(connection)
            self._some_idle.set()
        else:
            self._open.discard(connection)
            connection.socket.close()

    async def _expire_idle(self) -> None:
        while True:
            if not self._idle:
                self._some_idle = trio.Event()
                await self._some_idle.wait()
            elif self._idle[0].idle_until <= trio.current_time():
                self._release(self._idle.popleft(), False)
            else:
                await trio.sleep_until(self._idle[0].idle_until)

    async def aclose(self) -> None:
        self.closed = True
        self._idle.clear()
        while self._open:
            self._open.pop().socket.close()
        self._nursery.cancel_scope.cancel()


async def _open_socks_tunnel(stream: trio.abc.Stream, proxy: httpx.Proxy, url: httpx.URL) -> None:
    """The proxy looks up the server's name."""
    from socksio import SOCKSError, socks5

    protocol, methods = socks5.SOCKS5Connection(), socks5.SOCKS5AuthMethod

    async def ask(request: Any) -> Any:
        protocol.send(request)
        await stream.send_all(protocol.data_to_send())
        try:
            return protocol.receive_data(bytes(await stream.receive_some()))
        except (SOCKSError, ValueError):
            raise httpx.ProxyError("it hung up, or does not speak SOCKS5") from None

    login = proxy.raw_auth
    method = methods.USERNAME_PASSWORD if login else methods.NO_AUTH_REQUIRED
    if (await ask(socks5.SOCKS5AuthMethodsRequest([method]))).method != method:
        raise httpx.ProxyError("it wants another kind of login")
    if login and not (await ask(socks5.SOCKS5UsernamePasswordRequest(*login))).success:
        raise httpx.ProxyError("the user name or the password is wrong")
    server = url.raw_host.decode(), port_of(url)
    reply = await ask(
        socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, server)
    )
    if reply.reply_code is not socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise httpx.ProxyError(reply.reply_code.name.lower().replace("_", " "))


def _head(method: bytes, target: bytes, fields: Iterable[tuple[bytes, bytes]]) -> bytes:
    """httpx has quoted the target, and `Credentials` has refused a line break in any header."""
    lines = [b"%s %s HTTP/1.1" % (method, target), *map(b": ".join, fields)]
    return b"\r\n".join(lines) + b"\r\n\r\n"


class _Resolver(trio.abc.HostnameResolver):
    """Looks up names as trio does, but not in the default threads, which users' code may hold."""

    def __init__(self) -> None:
        limiter = trio.CapacityLimiter(40)
        self._run = partial(trio.to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await self._run(partial(socket.getaddrinfo, *args, **options))

    async def getnameinfo(self, *args: Any, **options: Any) -> Any:
        return await self._run(partial(socket.getnameinfo, *args, **options))


def reserve_dns_threads() -> None:
    """For the rest of this `trio.run`, unless the program has set a resolver of its own."""
    if earlier := trio.socket.set_custom_hostname_resolver(_Resolver()):
        trio.socket.set_custom_hostname_resolver(earlier)
