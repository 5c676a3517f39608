"""The bridge, as sync code sees it: the asyncio one, with a caller that blocks."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, Unpack, cast

from bareloop import Compacted, Event, Prompt, Session, TurnOutput
from bareloop.integrations.bridge.aio import AsyncSession, Bridge
from bareloop.integrations.bridge.callers import SyncCaller
from bareloop.integrations.bridge.thread import TrioThread
from bareloop.integrations.bridge.turns import (
    CompactKeywords,
    EventsBase,
    ResolveKeywords,
    SessionBase,
    TurnJob,
    TurnKeywords,
)
from bareloop.output import OutputType, T

P = ParamSpec("P")


def open_sync_bridge() -> "SyncBridge":
    """Start the trio thread. It ends with a `with` block, with `close()`, or when Python exits."""
    return SyncBridge()


class SyncBridge:
    """One trio thread, for any number of sessions and calling threads."""

    def __init__(self) -> None:
        self._thread = TrioThread()
        self._bridge = Bridge(SyncCaller(), self._thread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kw: P.kwargs) -> T:
        """Call a trio function. Ctrl-C cancels it, and is raised here once it has ended."""
        return _now(self._bridge.run(function, *args, **kw))

    def enter(self, manager: AbstractAsyncContextManager[T], /) -> T:
        """Enter a trio context manager until the bridge closes. The last entered is left first."""
        return _now(self._bridge.enter(manager))

    def open(self, manager: AbstractAsyncContextManager[T], /) -> AbstractContextManager[T]:
        """Enter a trio context manager for the length of a block."""
        return _Blocking(self._bridge.open(manager))

    def wrap(self, session: Session, /) -> "SyncSession":
        """The same session, with methods that block."""
        turns = set[TurnJob]()
        inner = AsyncSession(session, self._bridge.run, self._thread, SyncCaller(), turns)
        return SyncSession(session, self.run, inner, turns)

    def close(self) -> None:
        """End the running turns, close what was entered, and join the thread."""
        _now(self._bridge.aclose())


class SyncEvents(EventsBase[T]):
    """An `EventStream` for sync code."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := _now(self.job.read(self.caller))) is None:
            raise StopIteration
        return event

    def collect(self) -> TurnOutput[T]:
        """Read to the end, and return the output."""
        for _ in self:
            pass
        return self.output


class SyncSession(SessionBase):
    """A `Session` whose methods block, with whatever else the session that it wraps has."""

    _async: AsyncSession

    def __init__(
        self, session: Session, run: Callable[..., Any], inner: AsyncSession, turns: set[TurnJob]
    ) -> None:
        super().__init__(session, run, turns)
        vars(self).update(_async=inner)

    def turn(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        **options: Unpack[TurnKeywords],
    ) -> TurnOutput[T]:
        """Run a turn to its end."""
        return _now(self._async.turn(prompt, output_type=output_type, timeout=timeout, **options))

    @contextmanager
    def turn_stream(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        **options: Unpack[TurnKeywords],
    ) -> Iterator[SyncEvents[T]]:
        """Run a turn whose events the block reads. Leaving it cancels."""
        with _Blocking(
            self._async.turn_stream(prompt, output_type=output_type, timeout=timeout, **options)
        ) as events:
            yield SyncEvents(events.job, events.caller)

    def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
        _now(self._async.interrupt())

    if TYPE_CHECKING:

        def resolve(
            self, call_id: str, answer: object, **options: Unpack[ResolveKeywords]
        ) -> bool: ...

        def rewind(self, to: str | None = None, *, with_next_write: bool = False) -> None: ...

        def compact(
            self, *, timeout: float | None = None, **options: Unpack[CompactKeywords]
        ) -> Compacted | None: ...


class _Blocking(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return _now(self._manager.__aenter__())

    def __exit__(self, *exception: Any) -> bool | None:
        return _now(self._manager.__aexit__(*exception))


def _now(awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as returned:
        return cast(T, returned.value)
    raise AssertionError("a SyncCaller never suspends")
