"""Running async tools and `approve` on the event loop that they were written for."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar, cast

import trio
from attrs import evolve

from bareloop import BareLoop, Tool, tool
from bareloop.integrations.bridge.callers import call_soon, caller_loop

F = TypeVar("F", bound=Callable[..., Any])

# An event loop gives no notice when it is closed with tasks still pending.
_CLOSED_CHECK = 0.25


def on_asyncio(function: F, /) -> F:
    """Make a tool or async function run on the event loop of the task that called the bridge.

    It is cancelled with its trio caller, which waits for it. `Bridge.wrap` does this for a loop's
    own tools and `approve`. Without an asyncio caller, it runs where it is awaited.
    """
    if isinstance(function, Tool):
        adapt = on_asyncio if function.is_async else _result_on_asyncio
        return cast(F, evolve(function, function=adapt(function.function)))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _on_caller_loop(functools.partial(function, *args, **kwargs))

    return _placed(wrapper, function)


def on_trio(function: F, /) -> F:
    """Keep a tool or `approve` of your own that is written for trio on the trio thread."""
    if isinstance(function, Tool):
        if not function.is_async:
            return function
        return cast(F, evolve(function, function=on_trio(function.function)))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    return _placed(wrapper, function)


def _result_on_asyncio(function: F) -> F:
    """A sync function may be a decorator's wrapper around an async one."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        return _on_caller_loop(lambda: value) if inspect.isawaitable(value) else value

    return _placed(wrapper, function)


def _placed(wrapper: Callable[..., Any], function: F) -> F:
    functools.update_wrapper(wrapper, function)
    wrapper.__module__ = __name__
    return cast(F, wrapper)


def place(function: F) -> F:
    """What bareloop defines, the wrappers above included, is awaited on trio. The rest is not."""
    inner: object = function.function if isinstance(function, Tool) else function
    while isinstance(inner, functools.partial):
        inner = inner.func
    is_ours = (getattr(inner, "__module__", None) or "").startswith("bareloop.")
    return function if is_ours else on_asyncio(function)


def place_all(loop: BareLoop) -> None:
    if loop.approve is not None:
        loop.approve = place(loop.approve)
    tools = list(loop.tools)
    if (placed := [place(each) for each in tools]) != tools:
        for each in placed:  # All of them, to keep their order.
            loop.tools.remove(each.name)
            loop.tools.add(each)


class PlacedTools:
    """`BareLoop.tools`, placing what is added in the middle of a turn."""

    def __init__(self, loop: BareLoop) -> None:
        self._tools = loop.tools

    def add(self, new: Tool | Callable[..., Any], /) -> None:
        self._tools.add(place(new if isinstance(new, Tool) else tool(new)))

    def remove(self, name: str, /) -> None:
        self._tools.remove(name)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)


async def _on_caller_loop(function: Callable[[], Awaitable[Any]]) -> Any:
    loop = caller_loop.get()
    if loop is None or not trio.lowlevel.in_trio_task():
        return await function()
    await trio.lowlevel.checkpoint_if_cancelled()
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    task: asyncio.Task[Any]

    async def call() -> Any:
        return await function()

    def begin() -> None:
        nonlocal task
        task = loop.create_task(call())
        task.add_done_callback(lambda _: token.run_sync_soon(ended.set))

    async def wait() -> None:
        while not ended.is_set() and not loop.is_closed():
            with trio.move_on_after(_CLOSED_CHECK):
                await ended.wait()

    call_soon(loop, begin)  # This carries our context along.
    try:
        await wait()
    except trio.Cancelled:
        call_soon(loop, lambda: task.cancel())
        with trio.CancelScope(shield=True):
            await wait()
        if not ended.is_set() or task.cancelled():
            raise
        # It finished all the same, and the history must say so.
    if not ended.is_set() or task.cancelled():
        raise RuntimeError("the asyncio task was cancelled, or its event loop was closed")
    return task.result()
