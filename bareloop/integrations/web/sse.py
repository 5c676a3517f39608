"""A response of server-sent events that lasts until its story ends or its reader leaves."""

import json
from collections.abc import Awaitable, Callable, Iterable

import trio
from starlette import types

from bareloop import LoopError
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.web.content import Json
from bareloop.integrations.web.telling import Send
from bareloop.integrations.web.wording import logger

_HEARTBEAT = 15
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class EventStream:
    """`release` is called once, however it ends."""

    def __init__(
        self, tell: Callable[[Send], Awaitable[None]], release: Callable[[], None], *, ai_sdk: bool
    ) -> None:
        self._tell = tell
        self._release = release
        self._ai_sdk = ai_sdk

    async def __call__(self, _: types.Scope, receive: types.Receive, send: types.Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def send_frames(frames: Iterable[Json]) -> None:
            if text := "".join([f"data: {_encode(each)}\n\n" for each in frames]):
                await write(text)

        async def beat() -> None:
            while True:
                await trio.sleep(_HEARTBEAT)
                await write(": \n\n")

        async def notice_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        last = b""
        try:
            mark = [(b"x-vercel-ai-ui-message-stream", b"v1")] if self._ai_sdk else []
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS + mark})
            async with open_plain_nursery() as nursery:
                nursery.start_soon(notice_leaving)
                nursery.start_soon(beat)
                await write(": \n\n")  # Some servers and proxies hold the headers until then.
                try:
                    await self._tell(send_frames)
                    last = b"data: [DONE]\n\n" if self._ai_sdk else b""
                except LoopError as error:
                    # The turn has not failed, and goes on elsewhere or later. To a client, a
                    # stream that merely ends looks like a whole answer, so this one breaks off.
                    logger.warning("a stream was cut off: %s", error)
                    return nursery.cancel_scope.cancel()
                nursery.cancel_scope.cancel()
            await send({"type": "http.response.body", "body": last})
        except OSError:  # What ASGI 2.4 raises for a reader who has left.
            pass
        finally:
            self._release()
