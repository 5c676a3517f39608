"""What each route does."""

import contextlib
import inspect
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from weakref import WeakValueDictionary

import trio
from attrs import define, field
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from bareloop import Runner
from bareloop.adapters import parse_json
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.web import agui, ai_messages
from bareloop.integrations.web.actions import Actions
from bareloop.integrations.web.ai_stream import AiTeller
from bareloop.integrations.web.chat import read_chat, read_queued
from bareloop.integrations.web.content import Json, checked_id
from bareloop.integrations.web.listing import list_chats
from bareloop.integrations.web.sse import EventStream
from bareloop.integrations.web.telling import Send
from bareloop.integrations.web.wording import Refused

Authorize = Callable[[Request, str | None], bool | Awaitable[bool]]

_MEDIA_TYPES = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
    "png": "image/png",
}


def _read_files() -> dict[str, tuple[bytes, str]]:
    return {
        path.name: (path.read_bytes(), media_type)
        for suffix, media_type in _MEDIA_TYPES.items()
        for path in Path(__file__).with_name("static").glob(f"*.{suffix}")
    }


@define
class Routes:
    _runner: Runner
    _authorize: Authorize | None
    _ai_sdk: int
    _allow_edits: bool
    _tool_errors: bool
    _max_body: int
    _max_watchers: int
    _watchers: int = field(default=0, init=False)
    _locks: WeakValueDictionary[str, trio.Lock] = field(factory=WeakValueDictionary, init=False)
    _files: dict[str, tuple[bytes, str]] = field(factory=_read_files, init=False)

    async def file(self, request: Request) -> Response:
        await self._require(request, None)
        if (found := self._files.get(request.path_params.get("name", "index.html"))) is None:
            raise Refused(404, "There is no such file.")
        return Response(found[0], media_type=found[1])

    async def chats(self, request: Request) -> Response:
        await self._require(request, None)
        store, query = self._runner.store, request.query_params
        return _json(await list_chats(store, query, lambda id: self._allows(request, id)))

    async def chat(self, request: Request) -> ASGIApp:
        body = await self._body(request)
        actions = await self._actions(request, body.get("id"))
        teller = self._ai_teller(actions)
        return await self._stream(lambda: ai_messages.act(body, actions, teller), ai_sdk=True)

    async def agui(self, request: Request) -> ASGIApp:
        body = await self._body(request)
        actions = await self._actions(request, body.get("threadId"))
        teller = agui.AguiTeller(self._runner, actions.session_id, tool_errors=self._tool_errors)
        return await self._stream(lambda: agui.act(body, actions, teller), ai_sdk=False)

    async def messages(self, request: Request) -> Response:
        id = (await self._actions(request, request.path_params["id"])).session_id
        queued = await read_queued(self._runner.store, id)
        chat = await read_chat(self._runner, id)
        exchanges = [*chat.exchanges, *(each for each in queued if not chat.find(each.turn_id))]
        return _json(list(ai_messages.ui_messages(exchanges, tool_errors=self._tool_errors)))

    async def stream(self, request: Request) -> ASGIApp:
        actions = await self._actions(request, request.path_params["id"])
        if await self._runner.current(actions.session_id) is None:
            return Response(status_code=204)

        async def attach() -> Callable[[Send], Awaitable[None]]:
            return self._ai_teller(actions).tell_running

        return await self._stream(attach, ai_sdk=True)

    async def stop(self, request: Request) -> Response:
        actions = await self._actions(request, request.path_params["id"])
        return _json({"stopped": await actions.stop()})

    async def delete(self, request: Request) -> Response:
        await (await self._actions(request, request.path_params["id"])).delete()
        return Response(status_code=204)

    async def _actions(self, request: Request, id: object) -> Actions:
        await self._require(request, session_id := checked_id(id, "A chat's id"))
        lock = self._locks.setdefault(session_id, trio.Lock())
        return Actions(self._runner, session_id, lock, self._allow_edits)

    async def _require(self, request: Request, session_id: str | None) -> None:
        if not await self._allows(request, session_id):
            raise Refused(403, "You are not allowed to use this chat.")

    async def _allows(self, request: Request, session_id: str | None) -> bool:
        return self._authorize is None or await _ask(self._authorize, request, session_id)

    async def _body(self, request: Request) -> Json:
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise Refused(415, "Send the body as JSON, with content-type: application/json.")
        data = await _read(request, self._max_body)
        try:
            body = parse_json(data.decode("utf-8-sig"))
        except ValueError as error:
            raise Refused(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            raise Refused(400, "The body must be a JSON object.")
        return body

    def _ai_teller(self, actions: Actions) -> AiTeller:
        return AiTeller(
            self._runner, actions.session_id, version=self._ai_sdk, tool_errors=self._tool_errors
        )

    async def _stream(
        self, act: Callable[[], Awaitable[Callable[[Send], Awaitable[None]]]], *, ai_sdk: bool
    ) -> EventStream:
        """The watcher's place is taken first, so that a refusal leaves nothing behind."""
        if self._watchers >= self._max_watchers:
            raise Refused(429, "Too many chats are being watched. Try again in a moment.")
        self._watchers += 1
        try:
            return EventStream(await act(), self._release, ai_sdk=ai_sdk)
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        self._watchers -= 1


async def _read(request: Request, limit: int) -> bytearray:
    """A browser that is cut off while it sends shows no answer, so twice the limit is read."""
    refusal = Refused(413, f"The request is larger than the limit of {limit:,} bytes.")
    with contextlib.suppress(ValueError):
        if int(request.headers.get("content-length", "")) > 2 * limit:
            raise refusal
    data, size = bytearray(), 0
    async with contextlib.aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            if (size := size + len(chunk)) <= limit:
                data += chunk
            elif size > 2 * limit:
                break
    if size > limit:
        raise refusal
    return data


@on_asyncio
async def _ask(authorize: Authorize, request: Request, session_id: str | None) -> bool:
    answer = authorize(request, session_id)
    return (await answer if inspect.isawaitable(answer) else answer) is True


def _json(value: object) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")
