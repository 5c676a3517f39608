"""The ASGI app: its options, its routes, and serving it on trio."""

import contextlib
import functools
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import trio
from attrs import define, field
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from bareloop import ConfigError, Conversation, LoopError, Runner, SessionError
from bareloop.adapters import open_plain_nursery, require_extra, require_number
from bareloop.integrations.bridge import Bridge
from bareloop.integrations.web import agui, ai_sdk, page
from bareloop.integrations.web.access import Authorize, Guard, Identify, Visitor, is_loopback
from bareloop.integrations.web.chat import Policy, WebChat, title_of
from bareloop.integrations.web.content import Json, checked_id, explain, logger
from bareloop.integrations.web.transport import (
    SseResponse,
    Writer,
    encode_json,
    read_json,
    run_on_bridge,
)
from bareloop.support import run_in_thread_if_large

MAX_LISTED = 200

_MAX_LOOKED_AT = 2000
_BACKLOG = 2048
_DEAF_FOR_MS = 30_000
_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)
_CUT_OFF = "The connection to this answer was lost. It may still go on: reload the chat."
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def create_app(
    runner: Runner,
    *,
    bridge: Bridge | None = None,
    token: str | None = None,
    user: Identify | None = None,
    authorize: Authorize | None = None,
    hosts: Iterable[str] | None = None,
    origins: Iterable[str] = (),
    ai_sdk: Literal[6, 7] = 7,
    allow_edits: bool = True,
    page_tools: Iterable[str] = (),
    show_tool_errors: bool = False,
    max_body: int = 32 * 1024 * 1024,
    max_watchers: int = 2000,
) -> ASGIApp:
    """An ASGI app with a chat page, the AI SDK's stream and AG-UI. It can be mounted anywhere.

    It runs on trio. For an asyncio server, pass the `bridge` on which the runner was entered.

    By default it serves only this machine, under a loopback name. With a `token`, `user` or
    `authorize` it serves anyone who passes them, under any name or those in `hosts`. Pages from
    elsewhere are refused, except those of `origins`, such as "http://localhost:3000".

    `user(request)` names who is signed in, or gives None. The name is stored with each answer to a
    call, and each user has only the chats whose metadata has them as `owner`. For another rule,
    `authorize(request, session_id)` allows a request by returning True. The id is None for the
    page and the list, which then asks about each chat. Both functions may be async.

    `ai_sdk` is the major version of the pages' `ai` package. `allow_edits` lets whoever approves a
    call change its arguments. `page_tools` names the agent's tools without a function whose results
    a page may supply. `show_tool_errors` passes on what a failed tool said, which may hold a path
    or a secret. A message may have `max_body` bytes, and `max_watchers` streams may be open.
    """
    if not isinstance(runner, Runner):
        raise ConfigError("runner is the result of `async with open_runner(...)` or open_temporal")
    if bridge is None and not trio.lowlevel.in_trio_run():
        raise ConfigError("outside trio, pass bridge=, the bridge on which the runner was entered")
    if ai_sdk not in (6, 7):
        raise ConfigError(f"ai_sdk is 6 or 7, not {ai_sdk!r}")
    if authorize is not None and not callable(authorize):
        raise ConfigError("authorize is a function of a request and a session id")
    if user is not None and not callable(user):
        raise ConfigError("user is a function from a request to a name")
    if isinstance(page_tools, str):
        raise ConfigError("page_tools is a list of names, not one string")
    require_number("max_body", max_body, least=1, whole=True)
    require_number("max_watchers", max_watchers, least=1, whole=True)
    guard = Guard(token=token, has_users=bool(user or authorize), hosts=hosts, origins=origins)
    policy = Policy(ai_sdk, allow_edits, frozenset(page_tools), show_tool_errors)
    routes = _Routes(runner, guard, user, authorize, policy, max_body, max_watchers)
    app: ASGIApp = Router(
        [
            Route(path, _Endpoint(routes, handler, bridge), methods=[method])
            for method, path, handler in (
                ("GET", "/", routes.file),
                ("GET", "/static/{name}", routes.file),
                ("GET", "/api/chat", routes.list_chats),
                ("POST", "/api/chat", routes.post_ai_sdk),
                ("POST", "/api/agui", routes.post_agui),
                ("GET", "/api/chat/{id:path}/messages", routes.messages),
                ("GET", "/api/chat/{id:path}/stream", routes.reattach),
                ("POST", "/api/chat/{id:path}/stop", routes.stop),
                ("PATCH", "/api/chat/{id:path}", routes.rename),
                ("DELETE", "/api/chat/{id:path}", routes.delete),
                ("GET", "/api/page/{id:path}/view", routes.page_view),
                ("GET", "/api/page/{id:path}/live", routes.page_live),
                ("POST", "/api/page/{id:path}/ask", routes.page_ask),
                ("POST", "/api/page/{id:path}/answer", routes.page_answer),
            )
        ],
        redirect_slashes=False,
    )
    if guard.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_credentials": True}
        app = CORSMiddleware(app, guard.origins, **everything)  # type: ignore[arg-type]
    return app


async def serve(
    runner: Runner,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Serve `create_app(runner, **options)` until this is cancelled.

    A `host` that is not loopback needs a `token`, `user` or `authorize`. Port 0 takes any free one.
    `await nursery.start(serve, runner)` gives the page's address once it listens.
    """
    require_extra("web", "hypercorn")
    from hypercorn import Config
    from hypercorn.trio import serve as run

    app = create_app(runner, **options)
    if not (is_loopback(host) or any(map(options.get, ("token", "user", "authorize")))):
        raise ConfigError(
            f"on {host!r}, other machines could use this agent; give a user, token or authorize"
        )
    with _listen(host, port) as listener:
        port = listener.getsockname()[1]
        config = Config()
        config.bind, config.backlog = [f"fd://{listener.detach()}"], _BACKLOG
    config.errorlog = logging.getLogger("bareloop.web.server")
    config.include_server_header = False
    async with open_plain_nursery() as nursery:
        await nursery.start(run, app, config)
        task_status.started(f"http://{f'[{host}]' if ':' in host else host}:{port}/")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition(" (while")[0]
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}; use another") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Hypercorn's writes cannot be cancelled.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAF_FOR_MS)
    return listener


_Handler = Callable[[Request, Visitor], Awaitable[ASGIApp]]


@define
class _Endpoint:
    """Runs a route on trio."""

    routes: "_Routes"
    handler: _Handler
    bridge: Bridge | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = functools.partial(self.routes.respond, self.handler)
        if self.bridge is None:
            await app(scope, receive, send)
        else:
            await run_on_bridge(self.bridge, app, scope, receive, send)


def _read_files() -> dict[str, tuple[bytes, str]]:
    paths = Path(__file__).with_name("static").iterdir()
    known = (each for each in paths if each.suffix in _MEDIA_TYPES)
    return {each.name: (each.read_bytes(), _MEDIA_TYPES[each.suffix]) for each in known}


@define
class _Routes:
    """A method for each route. Each gets its chat from `_chat`, which checks access."""

    _runner: Runner
    _guard: Guard
    _user: Identify | None
    _authorize: Authorize | None
    _policy: Policy
    _max_body: int
    _max_watchers: int
    _watchers: int = field(default=0, init=False)
    _locks: WeakValueDictionary[str, trio.Lock] = field(factory=WeakValueDictionary, init=False)
    _files: dict[str, tuple[bytes, str]] = field(factory=_read_files, init=False)

    async def respond(self, handler: _Handler, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response: ASGIApp | None = self._guard.check(request)
            if response is None:
                visitor = await Visitor.of(request, self._user, self._authorize, self._runner.store)
                response = await handler(request, visitor)
        except HTTPException as refusal:
            text = str(refusal.detail).encode(errors="replace")
            response = PlainTextResponse(text, refusal.status_code, refusal.headers)
        except ClientDisconnect:
            response = Response(status_code=400)
        except SessionError as error:
            logger.warning("a request failed: %s", error)
            response = PlainTextResponse(explain(error), 503)
        except Exception:
            logger.exception("a request failed")
            response = PlainTextResponse(explain(None), 500)
        if isinstance(response, Response):
            response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def file(self, request: Request, visitor: Visitor) -> Response:
        await visitor.require(None)
        if (found := self._files.get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404, "There is no such file.")
        return Response(found[0], media_type=found[1])

    async def list_chats(self, request: Request, visitor: Visitor) -> Response:
        """A cursor is only a time, since the chat that it stands on may be another user's."""
        await visitor.require(None)
        store, query = self._runner.store, request.query_params
        try:
            limit = int(query.get("limit", "50"))
            before = _EPOCH + int(query["after"]) * _TICK if query.get("after") else None
        except (ValueError, OverflowError):
            limit = 0
        if not 1 <= limit <= MAX_LISTED:
            raise HTTPException(400, f"limit is 1 to {MAX_LISTED}, and after is a page's `next`.")
        words = query.get("search", "").casefold().split()
        chats: list[Json] = []
        last, looked_at = Conversation("-", before, before, 0) if before else None, 0
        while found := await store.list(prefix=query.get("prefix", ""), after=last, limit=200):
            for each in found:
                is_full = len(chats) >= limit or looked_at >= _MAX_LOOKED_AT
                if last and is_full and each.updated != last.updated:
                    return _json({"chats": chats, "next": str((last.updated - _EPOCH) // _TICK)})
                last, looked_at, id = each, looked_at + 1, each.session_id
                if each.updated == before or not await visitor.may_see(id, each.metadata):
                    continue
                title = ""
                with contextlib.suppress(LoopError):  # A chat that is damaged spoils no list.
                    title = await title_of(store, id, each.metadata)
                if all(word in title.casefold() for word in words):
                    state = {"updated": each.updated.isoformat(), "waiting": each.waiting}
                    chats.append({"id": id, "title": title, **state})
        return _json({"chats": chats, "next": None})

    async def post_ai_sdk(self, request: Request, visitor: Visitor) -> ASGIApp:
        body = await read_json(request, self._max_body)
        chat = await self._chat(visitor, body.get("id"))
        return await self._stream(lambda: ai_sdk.act(chat, body))

    async def post_agui(self, request: Request, visitor: Visitor) -> ASGIApp:
        body = await read_json(request, self._max_body)
        chat = await self._chat(visitor, body.get("threadId"))
        return await self._stream(lambda: agui.act(chat, body), is_ai_sdk=False)

    async def messages(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        state = await chat.read(limit=page.number_in(request.query_params, "limit"))
        return await run_in_thread_if_large(lambda: _json(list(ai_sdk.ui_messages(chat, state))))

    async def reattach(self, request: Request, visitor: Visitor) -> ASGIApp:
        chat = await self._chat(visitor, request.path_params["id"])
        if (turn_id := (await chat.read()).active) is None:
            return Response(status_code=204)
        return await self._stream(lambda: _ready(ai_sdk.AiSdkEncoder(chat, turn_id).write))

    async def stop(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        return _json({"stopped": await chat.stop(request.query_params.get("turn"))})

    async def rename(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        await chat.rename((await read_json(request, self._max_body)).get("title"))
        return Response(status_code=204)

    async def delete(self, request: Request, visitor: Visitor) -> Response:
        await (await self._chat(visitor, request.path_params["id"])).delete()
        return Response(status_code=204)

    async def page_view(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        view = await page.view(chat, request.query_params)
        return (
            Response(status_code=204) if view is None else await run_in_thread_if_large(_json, view)
        )

    async def page_live(self, request: Request, visitor: Visitor) -> ASGIApp:
        chat = await self._chat(visitor, request.path_params["id"])
        return await self._stream(lambda: page.live(chat, request.query_params), is_ai_sdk=False)

    async def page_ask(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        return _json(await page.ask(chat, await read_json(request, self._max_body)))

    async def page_answer(self, request: Request, visitor: Visitor) -> Response:
        chat = await self._chat(visitor, request.path_params["id"])
        return _json(await page.answer(chat, await read_json(request, self._max_body)))

    async def _chat(self, visitor: Visitor, id: object) -> WebChat:
        await visitor.require(session_id := checked_id(id, "A chat's id"))
        lock = self._locks.setdefault(session_id, trio.Lock())
        return WebChat(self._runner, session_id, visitor, self._policy, lock)

    async def _stream(
        self, act: Callable[[], Awaitable[Writer]], *, is_ai_sdk: bool = True
    ) -> SseResponse:
        """The watcher's place is taken first, so that a refusal leaves nothing behind."""
        if self._watchers >= self._max_watchers:
            raise HTTPException(429, "Too many chats are being watched. Try again in a moment.")
        failure = ai_sdk.error_frame(_CUT_OFF) if is_ai_sdk else agui.error_frame(_CUT_OFF)
        self._watchers += 1
        try:
            return SseResponse(await act(), self._release, failure, is_ai_sdk)
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        self._watchers -= 1


async def _ready(writer: Writer) -> Writer:
    return writer


def _json(value: object) -> Response:
    return Response(encode_json(value), media_type="application/json")
