"""The `ApiClient` that carries a wire over HTTP, and its words for what goes wrong on the way."""

import errno
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, cast

import httpx
import trio
from attrs import evolve, fields_dict
from httpx import Response

from bareloop.clients.borrowed import Borrowed
from bareloop.clients.connections import HttpPool, reserve_dns_threads
from bareloop.clients.credentials import Credentials, is_providers_host
from bareloop.clients.environment import Verify, chosen_context, proxy_for
from bareloop.clients.limits import ReplyLimits, too_large
from bareloop.clients.presets import PRESETS
from bareloop.clients.reading import ReplyReader, decompressed
from bareloop.clients.routes import needs_chat, sibling_model
from bareloop.clients.wires import ClientSettings, make_wire
from bareloop.clients.wires.errors import request_id_of, tidy
from bareloop.conversation.messages import Message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError, advised
from bareloop.protocols import Emit, Progress, Reply, Request
from bareloop.support import open_plain_nursery, require_trio

#: How long the rest of a body gets after the reply has ended, so that its connection can be kept.
DRAIN_TIMEOUT = 0.1
ERROR_BODY_TIMEOUT = 5.0
_MOST_DRAINED_CHUNKS = 1000
_MAX_REDIRECTS = 5

# Compressing a stream makes proxies hold it back, and costs 40 KiB for as long as it is open.
_STREAMED = {"accept": "text/event-stream, application/json", "accept-encoding": "identity"}
_WHOLE = {"accept": "application/json", "accept-encoding": "gzip"}


#: Each has `post`, whose response must be closed, and `library`, whose exceptions it raises.
Transport = HttpPool | Borrowed


@asynccontextmanager
async def open_transport(
    url: httpx.URL, http_client: object, verify: Verify
) -> AsyncIterator[Transport]:
    reserve_dns_threads()
    if http_client is not None:
        with closing(Borrowed(http_client)) as borrowed:
            yield borrowed
        return
    proxy = proxy_for(url)
    has_tls = url.scheme == "https" or (proxy and proxy.url.scheme == "https")
    tls = chosen_context(verify) if has_tls else None
    async with open_plain_nursery() as nursery, HttpPool(nursery, proxy, tls) as pool:
        yield pool


class HttpClient:
    """The `ModelClient` for a model behind HTTP.

    Its wire encodes a request, its transport carries it, and a `ReplyReader` reads the response.
    Every failure leaves `send` as an `ApiError` with the credentials taken out.
    """

    def __init__(
        self,
        provider: str,
        model: str,
        settings: ClientSettings,
        credentials: Credentials,
        transport: Transport,
        limits: ReplyLimits,
    ) -> None:
        route, url = provider, credentials.url
        at_openai = provider == "openai" and is_providers_host(provider, url)
        if at_openai and not needs_chat(model, settings):
            # The name goes into each reply's origin, so neither wire replays the other's data.
            route = "openai-responses"
        self.provider = provider
        self._settings = settings
        self._wire = make_wire(route, PRESETS[route], model, settings, base_url=str(url))
        self._credentials = credentials
        self._transport = transport
        self._limits = limits
        self._urls: dict[str, httpx.URL] = {}

    @property
    def model(self) -> str:
        return self._wire.model

    @property
    def context_window(self) -> int | None:
        return self._wire.profile.context_window

    def check(self, message: Message, /) -> None:
        self._wire.check(message)

    def using(self, model: str | None = None, **settings: Any) -> "HttpClient":
        if unknown := settings.keys() - (known := fields_dict(ClientSettings)):
            raise ConfigError(
                f"using() changes the model and {', '.join(known)}, "
                f"not {' or '.join(sorted(unknown))}; open another client for anything else"
            )
        name = self.model if model is None else sibling_model(self.provider, model)
        if name != self.model:
            settings.setdefault("profile", None)  # It described the other model.
        changed = evolve(self._settings, **settings)
        return HttpClient(
            self.provider, name, changed, self._credentials, self._transport, self._limits
        )

    def __repr__(self) -> str:
        return f"<client for {self.provider}:{self.model} at {_origin(self._credentials.url)}>"

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        require_trio()
        key = await self._credentials.key()
        for _ in self._wire.prepare(request):
            await trio.lowlevel.checkpoint()
        reader = ReplyReader(self._wire, request, self._limits, emit)
        response = None
        try:
            try:
                # No name holds the body, so that it is freed while the reply streams.
                response = await self._post(request, key, self._wire.encode(request))
                while (reply := await self._receive(response, reader, emit)) is None:
                    response = None
                    rest = reader.continued(self._wire.encode(request))
                    response = await self._post(request, key, rest)
                return reply
            except self._transport.library.HTTPError as error:
                answered, url = response is not None, self._credentials.url
                raise _network_error(error, url, self._transport, answered=answered) from None
        except ApiError as error:
            if response is not None:
                error.status = response.status_code
                error.request_id = request_id_of(response.headers) or error.request_id
            if self._transport.closed:
                error.args = (f"the client was closed during the request ({error})",)
                error.retryable = False
            self._credentials.scrub(error, key, self._transport.proxy)
            # A turn keeps its errors, and their frames would keep all that each attempt had read.
            error.__traceback__ = None
            del reader, response
            raise

    @trio.lowlevel.enable_ki_protection
    async def _post(self, request: Request, key: str, body: bytes) -> Response:
        if self._transport.closed:
            raise ConfigError(
                "this client is closed; use it inside its `async with open_client(...)` block, "
                "and keep any http_client open for as long"
            )
        url = self._url(self._wire.path(request))
        accept = _STREAMED if request.stream else _WHOLE
        headers = accept | self._wire.headers(self._credentials.headers(key))
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._transport.post(url, headers, body)
            if not 300 <= (status := response.status_code) < 400:
                return response
            await _close(response, _raw_chunks(response))
            target = _location(url, response)
            # Neither the key nor the conversation goes anywhere that the user did not name.
            if not target or status < 307 or _origin(target) != _origin(url):
                break
            url = target
        where = f"{_origin(target)}{target.raw_path.decode().split('?')[0]}" if target else "?"
        error = ApiError(
            f"the server answered {status}, a redirect to {where[:300]}, which was not followed",
            kind=ApiErrorKind.BAD_REQUEST,
            status=status,
        )
        raise advised(error, "base_url", "if you trust that address, correct base_url to match")

    def _url(self, path: str) -> httpx.URL:
        if path not in self._urls:
            base = self._credentials.url
            route, _, query = path.encode().partition(b"?")
            route = base.raw_path.partition(b"?")[0].rstrip(b"/") + route
            query = b"&".join(filter(None, (base.query, query)))
            self._urls[path] = base.copy_with(raw_path=route + b"?" + query if query else route)
        return self._urls[path]

    @trio.lowlevel.enable_ki_protection
    async def _receive(self, response: Response, reader: ReplyReader, emit: Emit) -> Reply | None:
        status, headers = response.status_code, response.headers
        raw, rest = _raw_chunks(response), None
        try:
            await emit(Progress(status=status, request_id=request_id_of(headers)))
            if not 200 <= status < 300:
                raise await self._refusal(response, raw)
            reply = await reader.read(decompressed(raw, headers), headers.get("content-type", ""))
            rest = raw
            return reply
        finally:
            await _close(response, rest)

    async def _refusal(self, response: Response, raw: AsyncIterator[bytes]) -> ApiError:
        """The error for a status. The status counts even if its body fails."""
        limit, body = self._limits.error_bytes, bytearray()
        broken = self._transport.library.HTTPError
        with trio.move_on_after(ERROR_BODY_TIMEOUT), suppress(broken, ApiError):
            async for chunk in decompressed(raw, response.headers):
                body += chunk
                if len(body) > limit:
                    break
        # Not "utf-8-sig", which is loaded on first use, when no file descriptor may be free.
        text = body[:limit].decode(errors="replace").removeprefix("\ufeff")
        error = self._wire.error(response.status_code, response.headers, text)
        _mention_proxy(error, text, self._credentials.url, self._transport.proxy)
        if len(body) > limit:
            error.args = (f"{error}; {too_large('its body', 'error_bytes', limit)}",)
            error.retryable = False
        return error


def _raw_chunks(response: Response) -> AsyncIterator[bytes]:
    """The body as the transport gives it. httpx's own iterators are not safe to cancel."""
    return aiter(cast(httpx.AsyncByteStream, response.stream))


async def _close(response: Response, rest: AsyncIterator[bytes] | None) -> None:
    """Close a response. Its connection is kept if `rest`, what is unread of it, ends soon."""
    try:
        if rest is not None:
            with trio.move_on_after(DRAIN_TIMEOUT), suppress(Exception):
                for _ in range(_MOST_DRAINED_CHUNKS):
                    await anext(rest)
    finally:
        await response.aclose()


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _location(url: httpx.URL, response: Response) -> httpx.URL | None:
    try:
        return url.join(response.headers["location"])
    except (KeyError, ValueError, httpx.InvalidURL):
        return None


def _network_error(
    error: Exception, url: httpx.URL, transport: Transport, *, answered: bool
) -> ApiError:
    """httpx often has no words for what went wrong, while the root cause does."""
    causes = _causes(error)
    detail = next(filter(None, map(str, reversed(causes))), type(error).__name__)[:300]
    library, proxy = transport.library, transport.proxy
    server = url.netloc.decode()
    route = f"{server} through {_proxy_name(proxy)}" if proxy else server
    advice = _proxy_advice(url) if proxy else "check the address and the network"

    kind, retryable = ApiErrorKind.NETWORK, True
    if any(getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE) for cause in causes):
        text = (
            f"could not connect to {server} (Too many open files); "
            "run fewer turns at once, or raise this program's limit on open files"
        )
    elif any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        retryable = False
        text = (
            f"the certificate of {route} is not trusted ({detail}); "
            "if a private CA issued it, name that CA's file in SSL_CERT_FILE or verify="
        )
    elif isinstance(causes[-1], ssl.SSLError) and re.search("ALERT.*(CERTIFICATE|_CA)", detail):
        retryable = False
        text = (
            f"{route} wants a client certificate that it trusts ({detail}); "
            "load one into an ssl.SSLContext, and pass that as verify="
        )
    elif isinstance(error, library.ProxyError):
        retryable = not detail.startswith(("403", "407"))
        text = f"{_proxy_name(proxy)} refused to connect to {server} ({detail}); {advice}"
    elif isinstance(error, library.ConnectError | library.ConnectTimeout):
        detail = "it took too long" if isinstance(error, library.ConnectTimeout) else detail
        text = f"could not connect to {route} ({detail}); {advice}"
    elif answered and isinstance(error, library.RemoteProtocolError):
        kind = ApiErrorKind.TRUNCATED
        text = f"the reply from {route} ended early ({detail}); try again"
    else:
        text = f"the connection to {route} broke ({detail}); try again"
    return ApiError(text, kind=kind, retryable=retryable)


def _mention_proxy(error: ApiError, body: str, url: httpx.URL, proxy: httpx.Proxy | None) -> None:
    """Without TLS, a proxy can answer in the server's place. A model's API answers in JSON."""
    if proxy is None or url.scheme == "https":
        return
    if body.lstrip().startswith(("{", "[")):
        error.args = (f"{error}; the request went through {_proxy_name(proxy)}",)
    else:
        error.args = (
            f"{_proxy_name(proxy)}, or {url.netloc.decode()} behind it, answered {error.status}: "
            f"{tidy(body, 300) or 'no reason given'} ({_proxy_advice(url)})",
        )


def _proxy_name(proxy: httpx.Proxy | None) -> str:
    return f"the proxy at {proxy.url.netloc.decode()}" if proxy else "the proxy"


def _proxy_advice(url: httpx.URL) -> str:
    return f"check the proxy, or add {url.host} to NO_PROXY"


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    for cause in causes:
        # httpx's own pool drops an error's cause, but leaves it as the first argument.
        inside = cause.exceptions if isinstance(cause, BaseExceptionGroup) else cause.args
        inner = next((e for e in (cause.__cause__, *inside) if isinstance(e, Exception)), None)
        if inner is not None and inner not in causes:
            causes.append(inner)
    return causes
