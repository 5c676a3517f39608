"""The ASGI app: its options, and what comes before and after each route."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import trio
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from bareloop import ConfigError, Runner, SessionError
from bareloop.adapters import require_number
from bareloop.integrations.bridge import Bridge
from bareloop.integrations.web.crossing import cross
from bareloop.integrations.web.guard import Guard
from bareloop.integrations.web.routes import Routes
from bareloop.integrations.web.wording import Refused, explain, logger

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
    authorize: Callable[[Request, str | None], bool | Awaitable[bool]] | None = None,
    hosts: Iterable[str] | None = None,
    origins: Iterable[str] = (),
    ai_sdk: Literal[6, 7] = 7,
    allow_edits: bool = True,
    show_tool_errors: bool = False,
    max_body: int = 32 * 1024 * 1024,
    max_watchers: int = 2000,
) -> ASGIApp:
    """An ASGI app with a chat page, the AI SDK's stream and AG-UI. It can be mounted anywhere.

    It runs on trio. For an asyncio server, pass the `bridge` on which the runner was entered.

    By default it serves only this machine, under a loopback name. With a `token` or `authorize`
    it serves anyone who passes them, under any name or those in `hosts`. Every request goes to
    `authorize(request, session_id)`, which may be async and allows it by returning True. The id is
    None for the page and the list, which then asks about each chat. Pages from elsewhere are
    refused, except those of `origins`, such as "http://localhost:3000".

    `ai_sdk` is the major version of the pages' `ai` package. `allow_edits` lets whoever approves a
    call change its arguments. `show_tool_errors` passes on what a failed tool said, which may hold
    a path or a secret. A body has at most `max_body` bytes, and at most `max_watchers` streams are
    open at once.
    """
    if not isinstance(runner, Runner):
        raise ConfigError("runner is the result of `async with open_runner(...)` or open_temporal")
    if bridge is None and not trio.lowlevel.in_trio_run():
        raise ConfigError("outside trio, pass bridge=, the bridge on which the runner was entered")
    if ai_sdk not in (6, 7):
        raise ConfigError(f"ai_sdk is 6 or 7, not {ai_sdk!r}")
    if authorize is not None and not callable(authorize):
        raise ConfigError("authorize is a function of a request and a session id")
    require_number("max_body", max_body, least=1, whole=True)
    require_number("max_watchers", max_watchers, least=1, whole=True)
    guard = Guard(token=token, has_authorize=authorize is not None, hosts=hosts, origins=origins)
    routes = Routes(
        runner, authorize, ai_sdk, allow_edits, show_tool_errors, max_body, max_watchers
    )
    app: ASGIApp = Router(
        [
            Route(path, _Endpoint(guard, handler, bridge), methods=[method])
            for method, path, handler in (
                ("GET", "/", routes.file),
                ("GET", "/static/{name}", routes.file),
                ("GET", "/api/chat", routes.chats),
                ("POST", "/api/chat", routes.chat),
                ("POST", "/api/agui", routes.agui),
                ("GET", "/api/chat/{id:path}/messages", routes.messages),
                ("GET", "/api/chat/{id:path}/stream", routes.stream),
                ("POST", "/api/chat/{id:path}/stop", routes.stop),
                ("DELETE", "/api/chat/{id:path}", routes.delete),
            )
        ],
        redirect_slashes=False,
    )
    if guard.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_credentials": True}
        app = CORSMiddleware(app, guard.origins, **everything)  # type: ignore[arg-type]
    return app


class _Endpoint:
    """Runs a route on trio, behind the guard."""

    def __init__(
        self,
        guard: Guard,
        handler: Callable[[Request], Awaitable[ASGIApp]],
        bridge: Bridge | None,
    ) -> None:
        self._guard = guard
        self._handler = handler
        self._bridge = bridge

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._bridge is None:
            await self._respond(scope, receive, send)
        else:
            await cross(self._bridge, self._respond, scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = self._guard.check(request) or await self._handler(request)
        except Refused as refusal:
            challenge = {"www-authenticate": "Bearer"} if refusal.status == 401 else None
            response = PlainTextResponse(str(refusal), refusal.status, challenge)
        except ClientDisconnect:
            response = Response(status_code=400)
        except HTTPException as error:  # From `authorize`.
            response = PlainTextResponse(str(error.detail), error.status_code, error.headers)
        except SessionError as error:
            logger.warning("a request failed: %s", error)
            response = PlainTextResponse(explain(error), 503)
        except Exception:
            logger.exception("a request failed")
            response = PlainTextResponse(explain(None), 500)
        if isinstance(response, Response):
            response.headers.update(_HEADERS)
        await response(scope, receive, send)
