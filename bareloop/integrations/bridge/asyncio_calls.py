"""Awaiting an asyncio function from trio, while it may await trio functions in turn."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from bareloop import Request, ToolContext
from bareloop.adapters import open_plain_nursery
from bareloop.errors import CutOff

#: The event loop of the asyncio task that started the current job.
caller_loop = contextvars.ContextVar[asyncio.AbstractEventLoop | None]("caller_loop", default=None)

# An event loop gives no notice when it is closed with tasks still pending.
_CLOSED_CHECK = 0.25


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody is left to tell.
        loop.call_soon_threadsafe(function)


async def on_caller_loop(function: Callable[..., Awaitable[Any]], /, *args: Any, **kw: Any) -> Any:
    """Await a function as a task of the caller's event loop. A cancel stops that, and waits."""
    loop = caller_loop.get()
    if loop is None or not trio.lowlevel.in_trio_task():
        return await function(*args, **kw)
    await trio.lowlevel.checkpoint_if_cancelled()
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    task: asyncio.Task[Any]

    async def call() -> Any:
        return await function(*args, **kw)

    def begin() -> None:
        nonlocal task
        task = loop.create_task(call())
        task.add_done_callback(lambda _: token.run_sync_soon(ended.set))

    async def wait() -> None:
        while not ended.is_set() and not loop.is_closed():
            with trio.move_on_after(_CLOSED_CHECK):
                await ended.wait()

    try:
        match args:
            case (*first, Request() | ToolContext() as subject, inner) if callable(inner):
                async with open_plain_nursery() as nursery:
                    args = (
                        *first,
                        subject,
                        _TrioCallback(inner, nursery),
                    )  # A hook's `ask` or `run`.
                    call_soon(loop, begin)
                    await wait()
                    nursery.cancel_scope.cancel()
            case _:
                call_soon(loop, begin)  # This carries our context along.
                await wait()
    except trio.Cancelled:
        # One pass later, so that a hook first gets the result of a tool that has just finished.
        call_soon(loop, lambda: loop.call_soon(task.cancel))
        with trio.CancelScope(shield=True):
            await wait()
        if not ended.is_set() or task.cancelled():
            raise
        # It finished all the same, and the history must say so.
    if not ended.is_set() or (task.cancelled() and task.cancelling()):
        raise CutOff("the asyncio task was cancelled, or its event loop was closed")
    if task.cancelled():
        raise RuntimeError("something that it awaited was cancelled")
    return task.result()


class _TrioCallback:
    """A trio function for asyncio. It runs under the turn, and either side can cancel it."""

    def __init__(self, function: Callable[..., Awaitable[Any]], nursery: trio.Nursery) -> None:
        self._function = function
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    async def __call__(self, *args: Any, **kw: Any) -> Any:
        loop, done, scope = asyncio.get_running_loop(), asyncio.Event(), trio.CancelScope()
        value: Any = None
        error: BaseException | None = asyncio.CancelledError()

        async def run() -> None:
            nonlocal value, error
            try:
                with scope:
                    value, error = await self._function(*args, **kw), None
            except Exception as raised:
                error = raised
            finally:
                call_soon(loop, done.set)

        def start() -> None:
            try:
                self._nursery.start_soon(run)
            except RuntimeError:  # The nursery is closed: the turn has been cancelled.
                call_soon(loop, done.set)

        self._token.run_sync_soon(contextvars.copy_context().run, start)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self._token.run_sync_soon(scope.cancel)
            await done.wait()
            raise
        if error is not None:
            raise error
        return value
