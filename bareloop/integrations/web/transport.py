"""Bytes in and out: a request's JSON, a stream of server-sent events, and asyncio servers."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio
from attrs import frozen
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bareloop import LoopError
from bareloop.conversation.text import parse_json
from bareloop.integrations.bridge import Bridge
from bareloop.integrations.web.content import Json, logger
from bareloop.support import open_plain_nursery, run_in_thread_if_large

T = TypeVar("T")
SendFrames = Callable[[Iterable[Json]], Awaitable[None]]
#: Writes the whole of one stream.
Writer = Callable[[SendFrames], Awaitable[None]]

_HEARTBEAT = 15
_AHEAD = 8  # The messages that may be on their way to asyncio before the sender waits.
_LARGE_BODY = 200_000
_HISTORY_FACTOR = 32  # With the history that is dropped, a body may be this many times its limit.
_MESSAGES_KEPT = 200
_MAX_BRACKETS = 4_000_000
_MESSAGES = re.compile(rb'"messages"\s{0,99}:\s{0,99}\[')
_NEXT_BRACKET = re.compile(rb"""(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{}])""", re.S)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
]

encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def read_json(request: Request, limit: int) -> Json:
    """Clients post a chat's whole history each time, so its older messages are not kept."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as JSON, with content-type: application/json.")
    too_large = HTTPException(413, f"The message is larger than the limit of {limit:,} bytes.")
    with contextlib.suppress(ValueError):
        if int(request.headers.get("content-length", "")) > _HISTORY_FACTOR * limit:
            raise too_large
    data, size = bytearray(), 0
    async with contextlib.aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            data += chunk
            size += len(chunk)
            # A browser that is cut off while it sends shows no answer, so read past the limit.
            if len(data) > 2 * limit:
                await run_in_thread_if_large(_drop_history, data, limit)
            if len(data) > 2 * limit or size > _HISTORY_FACTOR * limit:
                raise too_large
    is_large = len(data) > min(limit, _LARGE_BODY)
    if is_large:
        await run_in_thread_if_large(_drop_history, data, limit)
    if len(data) > limit:
        raise too_large
    try:
        body = await run_in_thread_if_large(
            lambda: parse_json(data.decode("utf-8-sig")), large=is_large
        )
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise HTTPException(400, "The body must be a JSON object.")
    return body


def _drop_history(data: bytearray, limit: int) -> None:
    """Delete the oldest `messages` from the start of a JSON body, until it is within the limit."""
    # A huge file that is still arriving is cut to just over the limit. Its message is then either
    # dropped as history, once the next one begins, or refused.
    del data[max(data.rfind(b'"'), data.rfind(b"\\")) + limit + 8 :]
    if not (opening := _MESSAGES.search(data)):
        return
    starts, depth, at = [], 0, opening.end()
    for _ in range(_MAX_BRACKETS):
        if depth < 0 or not (bracket := _NEXT_BRACKET.match(data, at)):
            break
        at, opens = bracket.end(), bracket[1] in b"[{"
        if opens and depth == 0:
            starts.append(at - 1)
        depth += 1 if opens else -1
    if starts:
        latest = starts[-_MESSAGES_KEPT:]
        kept = next((each for each in latest if len(data) - each + starts[0] <= limit), starts[-1])
        del data[starts[0] : kept]


@frozen
class SseResponse:
    """A response that lasts until `write` returns or its reader leaves. Then it calls `release`.

    If it is cut off, the last frame is `failure`: to a client, a stream that merely ends looks like
    a whole answer, and behind a middleware even one that breaks off ends cleanly.
    """

    write: Writer
    release: Callable[[], None]
    failure: Json
    is_ai_sdk: bool

    async def __call__(self, _: Scope, receive: Receive, send: Send) -> None:
        async def send_text(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def send_frames(frames: Iterable[Json]) -> None:
            if text := "".join([f"data: {encode_json(each)}\n\n" for each in frames]):
                await send_text(text)

        async def beat() -> None:
            while True:
                await trio.sleep(_HEARTBEAT)
                await send_text(": \n\n")

        async def notice_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        mark = [(b"x-vercel-ai-ui-message-stream", b"v1")] if self.is_ai_sdk else []
        start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + mark}
        try:
            await send(start)
            async with open_plain_nursery() as nursery:
                nursery.start_soon(notice_leaving)
                nursery.start_soon(beat)
                await send_text(": \n\n")  # Some servers and proxies hold the headers until then.
                try:
                    await self.write(send_frames)
                    if self.is_ai_sdk:
                        await send_text("data: [DONE]\n\n")
                except OSError:
                    raise
                except Exception as error:
                    is_bug = not isinstance(error, LoopError)
                    logger.warning("a stream was cut off: %s", error, exc_info=is_bug)
                    await send_frames([self.failure])
                nursery.cancel_scope.cancel()
            await send({"type": "http.response.body", "body": b""})
        except trio.Cancelled:  # The server, or the bridge, is closing.
            with trio.move_on_after(1, shield=True), contextlib.suppress(OSError):
                await send_frames([self.failure])
            raise
        except OSError:  # What ASGI 2.4 raises for a reader who has left.
            pass
        finally:
            self.release()


async def run_on_bridge(
    bridge: Bridge, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Serve a request of an asyncio server on the bridge's trio thread.

    A send is only queued: to wait for each would take a second change of threads per delta.
    """
    loop, outbox = asyncio.get_running_loop(), asyncio.Queue[Message]()
    queued = written = 0

    async def write() -> None:
        nonlocal written
        while True:
            message = await outbox.get()
            with contextlib.suppress(OSError):  # The reader has left, as `receive` will say.
                await send(message)
            written += 1
            outbox.task_done()

    async def enqueue(message: Message) -> None:
        nonlocal queued
        queued += 1
        loop.call_soon_threadsafe(outbox.put_nowait, message)
        if queued - written > _AHEAD:
            await _on_loop(loop, outbox.join)

    async def flush() -> None:
        await asyncio.sleep(0)  # For the messages that trio has not yet got into the queue.
        await outbox.join()

    async with asyncio.TaskGroup() as tasks:
        writer = tasks.create_task(write())
        try:
            await bridge.run(app, scope, lambda: _on_loop(loop, receive), enqueue)
        except Exception:  # The bridge has closed, and a stream has yet to say so.
            await flush()
            raise
        await flush()
        writer.cancel()


async def _on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], Awaitable[T]]) -> T:
    """Unlike `on_asyncio`, it costs nothing while it waits, which `receive` does for long."""

    async def call() -> T:
        return await function()

    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    future = asyncio.run_coroutine_threadsafe(call(), loop)
    future.add_done_callback(lambda _: token.run_sync_soon(done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
