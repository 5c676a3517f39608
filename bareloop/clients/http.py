"""The `ApiClient` that carries a wire over HTTP."""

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
from bareloop.clients.reading import LONG_TEXT, ReplyReader
from bareloop.clients.routes import needs_chat, sibling
from bareloop.clients.wires import Settings, make_wire
from bareloop.clients.wires.errors import request_id_of
from bareloop.conversation.messages import Message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError
from bareloop.protocols import Emit, Progress, Reply, Request
from bareloop.support import aside, require_trio

ERROR_BODY_TIMEOUT = 5.0
_MAX_REDIRECTS = 5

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
            # A turn keeps its errors, and their frames would keep all that each attempt had read.
            error.__traceback__ = None
            del reader, response
            raise

    @trio.lowlevel.enable_ki_protection
    async def _post(self, request: Request, key: str, body: bytes) -> Response:
        if self._connections.closed:
            raise ConfigError(
                "this client is closed; use it inside its `async with open_client(...)` block, "
                "and keep any http_client open for as long"
            )
        url = self._url(self._wire.path(request))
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
    async def _receive(self, response: Response, reader: ReplyReader, emit: Emit) -> Reply | None:
        drain = False
        try:
            request_id = request_id_of(response.headers)
            await emit(Progress(status=response.status, request_id=request_id))
            if not 200 <= response.status < 300:
                error, drain = await self._refusal(response)
                raise error
            reply = await reader.read(response.chunks(), response.headers.get("content-type", ""))
            drain = True
            return reply
        finally:
            await response.aclose(drain=drain)

    async def _refusal(self, response: Response) -> tuple[ApiError, bool]:
        """The error, and whether its body was read. The status counts even if the body fails."""
        limit, body, whole = self._limits.error_bytes, bytearray(), False
        broken = self._connections.library.HTTPError
        with trio.move_on_after(ERROR_BODY_TIMEOUT), suppress(broken, ApiError):
            async for chunk in response.chunks():
                body += chunk
                if len(body) > limit:
                    break
                await trio.lowlevel.checkpoint()  # One read can hold thousands of chunks.
            else:
                whole = True
        # Not "utf-8-sig", which is loaded on first use, when no file descriptor may be free.
        text = body[:limit].decode(errors="replace").removeprefix("\ufeff")
        large = len(text) > LONG_TEXT
        error = await aside(self._wire.error, response.status, response.headers, text, large=large)
        name_proxy(error, text, self._credentials.url, self._connections.proxy)
        if len(body) > limit:
            error.args = (f"{error}; {too_large('its body', 'error_bytes', limit)}",)
            error.retryable = False
        return error, whole


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _location(url: httpx.URL, response: Response) -> httpx.URL | None:
    try:
        return url.join(response.headers["location"])
    except (KeyError, ValueError, httpx.InvalidURL):
        return None
