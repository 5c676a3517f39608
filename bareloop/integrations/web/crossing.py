"""Serving a request on the bridge's trio thread, for a server that runs on asyncio."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bareloop.integrations.bridge import Bridge

T = TypeVar("T")

_AHEAD = 8  # The messages that may be on their way before the sender waits for the reader.


async def cross(bridge: Bridge, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """A send is only queued: to wait for each would take a second change of threads per delta."""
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
            await _on(loop, outbox.join)

    async def respond() -> None:
        await app(scope, lambda: _on(loop, receive), enqueue)
        await _on(loop, outbox.join)

    async with asyncio.TaskGroup() as tasks:
        writer = tasks.create_task(write())
        await bridge.run(respond)
        writer.cancel()


async def _on(loop: asyncio.AbstractEventLoop, function: Callable[[], Awaitable[T]]) -> T:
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
