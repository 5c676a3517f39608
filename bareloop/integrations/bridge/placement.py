"""Running async tools, `approve` and hooks on the event loop that they were written for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from attrs import evolve, field, frozen

from bareloop import Plugin, Tool
from bareloop.integrations.bridge.asyncio_calls import on_caller_loop

F = TypeVar("F", bound=Callable[..., Any])


def on_asyncio(function: F, /) -> F:
    """Make a tool or async function run on the event loop of the task that called the bridge.

    It is cancelled with its trio caller, which waits for it. `Bridge.wrap` does this for a loop's
    own tools, `approve` and plugins. Without an asyncio caller, it runs where it is awaited.
    """
    if isinstance(function, Tool):
        if function.function is None:
            return function
        adapt = on_asyncio if function.is_async else _result_on_asyncio
        return cast(F, evolve(function, function=adapt(function.function)))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await on_caller_loop(function, *args, **kwargs)

    return _placed(wrapper, function)


def on_trio(function: F, /) -> F:
    """Keep a tool, `approve` or hook of your own that is written for trio on the trio thread."""
    if isinstance(function, Tool):
        if function.function is None or not function.is_async:
            return function
        return cast(F, evolve(function, function=on_trio(function.function)))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    return _placed(wrapper, function)


def _result_on_asyncio(function: F) -> F:
    """A sync function may be a decorator's wrapper around an async one."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        return on_caller_loop(lambda: value) if inspect.isawaitable(value) else value

    return _placed(wrapper, function)


def _placed(wrapper: Callable[..., Any], function: F) -> F:
    functools.update_wrapper(wrapper, function)
    wrapper.__module__ = __name__
    return cast(F, wrapper)


@frozen
class Placement(Plugin):
    """What bareloop defines, the wrappers above included, is awaited on trio. The rest is not."""

    is_guard = False

    # Each call asks for its tool again.
    _tools: dict[str, tuple[Tool, Any]] = field(factory=dict, init=False, eq=False, repr=False)

    def wrap(self, function: F) -> F:
        if not isinstance(function, Tool):
            return self._placed(function)
        if (known := self._tools.get(function.name)) is None or known[0] is not function:
            known = self._tools[function.name] = function, self._placed(function)
        return cast(F, known[1])

    @staticmethod
    def _placed(function: F) -> F:
        inner: object = function.function if isinstance(function, Tool) else function
        while isinstance(inner, functools.partial):
            inner = inner.func
        is_ours = (getattr(inner, "__module__", None) or "").startswith("bareloop.")
        return function if is_ours else on_asyncio(function)
