"""Small things that every layer needs."""

import importlib.util
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio

from bareloop.errors import ConfigError

T = TypeVar("T")

_PACE = 0.0003


def require_trio() -> None:
    """Raise a `ConfigError` that points to the bridge, unless this is a trio task."""
    if not trio.lowlevel.in_trio_task():
        raise ConfigError(
            "bareloop runs on trio: start your program with trio.run(main), "
            "or use bareloop.integrations.bridge from asyncio or sync code"
        )


def require_extra(extra: str, *modules: str) -> None:
    """Raise a `ConfigError` that says how to install `extra`, unless these modules are there."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"this needs {module}, from bareloop's {extra!r} extra; "
                f"in a checkout of bareloop, run: pip install '.[{extra}]'"
            )


def require_number(
    name: str, value: object, *, least: float = 0, whole: bool = False, optional: bool = False
) -> None:
    """Raise a `ConfigError` about the option `name`, unless its value is such a number."""
    if value is None and optional:
        return
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and isinstance(value, int | float) and value >= least):
        kind = "a whole number" if whole else "a number"
        also = ", or None" if optional else ""
        raise ConfigError(f"{name} must be {kind} of at least {least:g}{also}, not {value!r}")


def require_attribute(name: str, value: object, attribute: str, example: str) -> None:
    if isinstance(value, type) or not hasattr(value, attribute):
        given = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ConfigError(f"{name} should be {example}, not {given}")


def require_result(function: object, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        name = getattr(function, "__qualname__", function)
        raise ConfigError(f"{name} must return a {kind.__name__}, not {type(value).__name__}")
    return value


@trio.lowlevel.disable_ki_protection
async def call_user(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Users' code may block, so Ctrl-C must be able to reach it."""
    return await function(*args)


async def run_in_thread_if_large(work: Callable[..., T], *args: object, large: bool = True) -> T:
    """Do `large` work in a thread, from which Python switches back every few milliseconds.

    A cancel abandons it, so it must change nothing that others use.
    """
    if not large:
        return work(*args)
    limiter = trio.CapacityLimiter(1)  # Hung calls may hold every place in the default one.
    return await trio.to_thread.run_sync(work, *args, abandon_on_cancel=True, limiter=limiter)


def paced(items: Iterable[T]) -> Iterator[T]:
    """For a long loop in such a thread, to offer the interpreter to trio's thread often.

    That thread would otherwise wait 5 ms for it after each system call, which adds up in a crowd.
    """
    began = time.perf_counter()
    for item in items:
        if time.perf_counter() - began > _PACE and not trio.lowlevel.in_trio_run():
            time.sleep(0)
            began = time.perf_counter()
        yield item


def seconds(timeout: float | None) -> float:
    """A timeout as trio takes it, with infinity for None."""
    return math.inf if timeout is None else timeout


class Protected(Generic[T]):
    """Makes a context manager on entry, and keeps Ctrl-C out of its entry and its exit."""

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._make = make

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T:
        self._manager = self._make()
        return await self._manager.__aenter__()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)

    if not TYPE_CHECKING:  # Type checkers find this mistake by themselves.

        def __aiter__(self):
            raise ConfigError(
                "enter it first: `async with loop.turn_stream(...) as events:`, "
                "and then `async for event in events:`"
            )


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises one exception as itself: the first that is not a `trio.Cancelled`."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        first, *others = sorted(group.exceptions, key=is_cancellation)
    for other in others:
        if not is_cancellation(other):
            first.add_note(f"At the same time: {other!r}")
    while isinstance(first, BaseExceptionGroup) and is_cancellation(first):
        first = first.exceptions[0]
    # Raising sets __context__ to whatever is being handled here, so put the real one back.
    context = first.__context__
    try:
        raise first
    finally:
        first.__context__ = context
        del first, context


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)
