"""The `ApiClient` that carries a wire over HTTP."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx
import trio
from attrs import evolve, fields_dict

from bareloop.clients.addresses import is_vendors
from bareloop.clients.connections import Connections, Response
from bareloop.clients.credentials import Credentials
from bareloop.clients.faults import is_out_of_files, name_proxy, transport_error
from bareloop.clients.limits import ReplyLimits, too_large
from bareloop.clients.presets import PRESETS
from bareloop.clients.routes import needs_chat, sibling
from bareloop.clients.sse import Failure, SseDecoder
from bareloop.clients.wires import Decoder, Settings, make_wire
from bareloop.clients.wires.errors import request_id_of
from bareloop.conversation.messages import Message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError
from bareloop.protocols import Delta, Emit, Progress, Reply, Request
from bareloop.support import require_trio

ERROR_BODY_TIMEOUT = 5.0
_MAX_REDIRECTS = 5
_PADDING = b" \t\r\n" + BOM_UTF8

# Compressing a stream makes proxies hold it back, and costs 40 KiB for as long as it is open.
_STREAMED = {"accept": "text/event-stream, application/json", "accept-encoding": "identity"}
_WHOLE = {"accept": "application/json", "accept-encoding": "gzip"}


class HttpClient:
    """`ModelClient` documents it."""

    def __init__(
        self,
        provider: str,
        model: str,
        settings: Settings,
        credentials: Credentials,
        connections: Connections,
        limits: ReplyLimits,
    ) -> None:
        route, url = provider, credentials.url
        at_openai = provider == "openai" and is_vendors(provider, url)
        if at_openai and not needs_chat(model, settings):
            # The name goes into each reply's origin, so neither wire replays the other's data.
            route = "openai-responses"
        self._provider = provider
        self._settings = settings
        self._wire = make_wire(route, PRESETS[route], model, settings, base_url=str(url))
        self._credentials = credentials
        self._connections = connections
        self._limits = limits
        self._urls: dict[str, httpx.URL] = {}

    @property
    def provider(self) -> str:
        return self._provider

    @property
    def model(self) -> str:
        return self._wire.model

    @property
    def context_window(self) -> int | None:
        return self._wire.profile.context_window

    def check(self, message: Message, /) -> None:
        self._wire.check(message)

    def using(self, model: str | None = None, **settings: Any) -> "HttpClient":
        if unknown := settings.keys() - (known := fields_dict(Settings)):
            raise ConfigError(
                f"using() changes the model and {', '.join(known)}, "
                f"not {' or '.join(sorted(unknown))}; open another client for anything else"
            )
        name = self.model if model is None else sibling(self._provider, model)
        if name != self.model:
            settings.setdefault("profile", None)  # It described the other model.
        changed = evolve(self._settings, **settings)
        return HttpClient(
            self._provider, name, changed, self._credentials, self._connections, self._limits
        )

    def __repr__(self) -> str:
        return f"<client for {self.provider}:{self.model} at {_origin(self._credentials.url)}>"

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        require_trio()
        key = await self._credentials.key()
        response = None
        try:
            try:
                response = await self._post(request, key)
                return await self._receive(request, response, emit)
            except Exception as error:
                # A first request loads modules and CAs, which takes a file descriptor too.
                broken = isinstance(error, self._connections.library.HTTPError)
                if not (broken or is_out_of_files(error)):
                    raise
                answered, url = response is not None, self._credentials.url
                raise transport_error(error, url, self._connections, answered=answered) from None
        except ApiError as error:
            if response is not None:
                error.status = response.status
                error.request_id = request_id_of(response.headers) or error.request_id
            if self._connections.closed:
                error.args = (f"the client was closed during the request ({error})",)
                error.retryable = False
            self._credentials.scrub(error, key)
            raise

    @trio.lowlevel.enable_ki_protection
    async def _post(self, request: Request, key: str) -> Response:
        if self._connections.closed:
            raise ConfigError(
                "this client is closed; use it inside its `async with open_client(...)` block, "
                "and keep any http_client open for as long"
            )
        url, body = self._url(self._wire.path(request)), self._wire.encode(request)
        accept = _STREAMED if request.stream else _WHOLE
        headers = accept | self._wire.headers(self._credentials.headers(key))
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._connections.post(url, headers, body)
            if not 300 <= response.status < 400:
                return response
            await response.aclose(drain=True)
            target = _location(url, response)
            # Neither the key nor the conversation goes anywhere that the user did not name.
            if not target or response.status < 307 or _origin(target) != _origin(url):
                break
            url = target
        where = f"{_origin(target)}{target.raw_path.decode().split('?')[0]}" if target else "?"
        raise ApiError(
            f"the server answered {response.status}, a redirect to {where[:300]}, which was not "
            "followed; if you trust that address, correct base_url to match",
            kind=ApiErrorKind.BAD_REQUEST,
            status=response.status,
        )

    def _url(self, path: str) -> httpx.URL:
        if path not in self._urls:
            base = self._credentials.url
            route, _, query = path.encode().partition(b"?")
            route = base.raw_path.partition(b"?")[0].rstrip(b"/") + route
            query = b"&".join(filter(None, (base.query, query)))
            self._urls[path] = base.copy_with(raw_path=route + b"?" + query if query else route)
        return self._urls[path]

    @trio.lowlevel.enable_ki_protection
    async def _receive(self, request: Request, response: Response, emit: Emit) -> Reply:
        drain = False
        try:
            request_id = request_id_of(response.headers)
            await emit(Progress(status=response.status, request_id=request_id))
            if not 200 <= response.status < 300:
                error, drain = await self._refusal(response)
                raise error

            decoder = self._wire.decoder(request, max_depth=self._limits.json_depth)
            chunks, body = response.chunks(), bytearray()
            # Servers ignore `stream` and mislabel what they send, so go by how the body begins.
            async for chunk in chunks:
                self._extend(body, chunk)
                if chunk.strip(_PADDING):
                    break
            if _is_stream(body, response):
                await self._stream(body, chunks, decoder, emit if request.stream else _discard)
                reply = decoder.finish()
            else:
                async for chunk in chunks:
                    self._extend(body, chunk)
                reply = decoder.whole(_text(body))
            drain = True
            return reply
        finally:
            await response.aclose(drain=drain)

    async def _stream(
        self, start: bytearray, chunks: AsyncIterator[bytes], decoder: Decoder, emit: Emit
    ) -> None:
        sse = SseDecoder(self._limits.event_bytes)
        room = self._limits.reply_bytes - len(start)
        events, ended = sse.feed(bytes(start)), False
        start.clear()
        while True:
            for event in events:
                if type(event) is str:
                    for delta in decoder.feed(event):
                        await emit(delta)
                    if decoder.done:
                        ended = True
                        break
                elif isinstance(event, Failure):
                    decoder.fail(event)
                else:
                    decoder.stray(event)
            if ended:
                break
            events.clear()
            try:
                chunk = await chunks.__anext__()
            except StopAsyncIteration:
                events, ended = sse.finish(), True
            else:
                if (room := room - len(chunk)) < 0:
                    raise self._too_large()
                events = sse.feed(chunk)
        for delta in decoder.flush():
            await emit(delta)

    async def _refusal(self, response: Response) -> tuple[ApiError, bool]:
        """The error, and whether its body was read. The status counts even if the body fails."""
        limit, body, whole = self._limits.error_bytes, bytearray(), False
        broken = self._connections.library.HTTPError
        with trio.move_on_after(ERROR_BODY_TIMEOUT), suppress(broken, ApiError):
            async for chunk in response.chunks():
                body += chunk
                if len(body) > limit:
                    break
            else:
                whole = True
        text = _text(body[:limit])
        error = self._wire.error(response.status, response.headers, text)
        name_proxy(error, text, self._credentials.url, self._connections.proxy)
        if len(body) > limit:
            error.args = (f"{error}; {too_large('its body', 'error_bytes', limit)}",)
            error.retryable = False
        return error, whole

    def _extend(self, body: bytearray, chunk: bytes) -> None:
        body += chunk
        if len(body) > self._limits.reply_bytes:
            body.clear()  # The traceback keeps this frame.
            raise self._too_large()

    def _too_large(self) -> ApiError:
        return too_large("the reply", "reply_bytes", self._limits.reply_bytes)


def _text(body: bytearray) -> str:
    # "utf-8-sig" is loaded on first use, which takes a file descriptor that may not be free.
    return body.decode(errors="replace").removeprefix("\ufeff")


def _is_stream(start: bytearray, response: Response) -> bool:
    first = bytes(start.lstrip(_PADDING)[:1])
    if "text/event-stream" in response.headers.get("content-type", "").lower():
        return first not in (b"{", b"[")
    return first in b"deir:"  # data, event, id, retry, a comment, or nothing at all.


async def _discard(delta: Delta) -> None:
    """A reply that was asked for whole is shown whole, however it comes."""


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _location(url: httpx.URL, response: Response) -> httpx.URL | None:
    try:
        return url.join(response.headers["location"])
    except (KeyError, ValueError, httpx.InvalidURL):
        return None
