"""What both sweeps do: check their options, open a scenario, and report a failure."""

import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import trio

from bareloop import BareLoop, ConfigError
from bareloop.support import require_number

Scenario = Callable[[], BareLoop | Awaitable[BareLoop] | AbstractAsyncContextManager[BareLoop]]
W = TypeVar("W", bound=str)


class BrokenPromise(AssertionError):
    """What a sweep found. After a crash, `checkpoint` is the number of the write.

    `way` and `checkpoint` are None if it took no cancel or crash.
    """

    promise: str
    way: str | None
    checkpoint: int | None


def broken(text: str, promise: str, way: str | None, checkpoint: int | None) -> BrokenPromise:
    error = BrokenPromise(text)
    error.promise, error.way, error.checkpoint = promise, way, checkpoint
    return error


def checked_ways(given: Iterable[W], known: tuple[W, ...]) -> tuple[W, ...]:
    ways = tuple([given] if isinstance(given, str) else given)
    if not ways or not set(ways) <= set(known):
        raise ConfigError(f"ways must be some of {known}, not {ways}")
    return ways  # type: ignore[return-value]


def checked_numbers(name: str, given: Iterable[int] | None) -> list[int] | None:
    numbers = None if given is None else list(given)
    for number in numbers or ():
        require_number(name, number, least=1, whole=True)
    return numbers and sorted(numbers)


def require_scenario(scenario: object) -> None:
    if not callable(scenario):
        raise ConfigError("the scenario must be a function that makes a fresh BareLoop each time")


def require_usual_ending(raised: BaseException | None, raises: type[Exception] | None) -> None:
    """The first run is left alone, and must end as the caller said that it would."""
    if raised is not None and not isinstance(raised, raises or ()):
        raised.add_note("The scenario fails when it is left alone. If it should, pass raises=.")
        raise raised
    if raised is None and raises is not None:
        raise ConfigError(f"the scenario should raise {raises.__name__}, but ended normally")


@contextlib.asynccontextmanager
async def open_loop(scenario: Scenario) -> AsyncIterator[BareLoop]:
    async with contextlib.AsyncExitStack() as stack:
        made: object = scenario()
        if isinstance(made, AbstractAsyncContextManager):
            made = await stack.enter_async_context(made)
        elif inspect.isawaitable(made):
            made = await made
        if not isinstance(made, BareLoop):
            raise ConfigError(
                f"the scenario gave a {type(made).__name__}, not a BareLoop; "
                "one that yields its loop needs @contextlib.asynccontextmanager"
            )
        yield made


@contextlib.contextmanager
def noting(rerun: str | None) -> Iterator[None]:
    """If the scenario's own assertions fail, say in which run."""
    try:
        yield
    except Exception as error:
        if rerun is not None:
            error.add_note(rerun)
        raise


@contextlib.contextmanager
def alarm(seconds: float, ring: Callable[[], None]) -> Iterator[None]:
    """It goes by the real clock, since a mock one would jump to any deadline of ours."""
    timer = threading.Timer(seconds, trio.lowlevel.current_trio_token().run_sync_soon, [ring])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
