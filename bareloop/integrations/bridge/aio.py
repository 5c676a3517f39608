"""The bridge, as asyncio sees it."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, Self, Unpack, cast

from bareloop import Compacted, Event, Prompt, Session, TurnOutput
from bareloop.integrations.bridge.callers import AsyncioCaller, Caller
from bareloop.integrations.bridge.thread import HeldContext, TrioJob, TrioThread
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


@asynccontextmanager
async def open_bridge() -> AsyncIterator["Bridge"]:
    """Start the trio thread. Leaving ends its turns, closes what was entered, and joins it."""
    caller = AsyncioCaller()
    caller.event_loop()
    bridge = Bridge(caller, TrioThread())
    try:
        yield bridge
    finally:
        await bridge.aclose()


class Bridge:
    """One trio thread, for any number of sessions and asyncio tasks."""

    def __init__(self, caller: Caller, thread: TrioThread) -> None:
        self._caller = caller
        self._thread = thread
        self._entered: list[HeldContext] = []

    async def run(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kw: P.kwargs) -> T:
        """Await a trio function. A cancel reaches it, and is raised here once it has ended."""
        job = TrioJob(self._thread, functools.partial(function, *args, **kw))
        await self._caller.start(job)
        return cast(T, job.result())

    async def enter(self, manager: AbstractAsyncContextManager[T], /) -> T:
        """Enter a trio context manager until the bridge closes. The last entered is left first."""
        hold = await self._hold(manager)
        self._entered.append(hold)
        return cast(T, hold.resource)

    @asynccontextmanager
    async def open(self, manager: AbstractAsyncContextManager[T], /) -> AsyncIterator[T]:
        """Enter a trio context manager for the length of a block."""
        hold = await self._hold(manager)
        try:
            yield hold.resource
        except Exception as error:
            hold.release(error)
            await self._caller.join(hold)
            if not hold.result():
                raise
        except BaseException as interruption:
            await self._caller.abort(hold, interruption)
            raise
        else:
            hold.release()
            await self._caller.join(hold)
            hold.result()

    def wrap(self, session: Session, /) -> "AsyncSession":
        """The same session, for asyncio. Its async tools, `approve` and hooks run there too."""
        return AsyncSession(session, self.run, self._thread, self._caller, set())

    async def _hold(self, manager: AbstractAsyncContextManager[Any]) -> HeldContext:
        hold = HeldContext(self._thread, manager)
        await self._caller.start(hold, lambda: hold.entered)
        if not hold.entered:
            hold.result()
        return hold

    async def aclose(self) -> None:
        """End the running turns, close what was entered, and join the thread."""
        thread = self._thread
        thread.close()
        try:
            await self._caller.join(thread.life)
        finally:
            if thread.life.done:
                thread.join()
        jobs, self._entered = [*reversed(self._entered), thread.life], []
        if errors := [job.error for job in jobs if job.error is not None]:
            for other in errors[1:]:
                errors[0].add_note(f"At the same time: {other!r}")
            raise errors[0]


class AsyncEvents(EventsBase[T]):
    """An `EventStream` for asyncio."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await self.job.read(self.caller)) is None:
            raise StopAsyncIteration
        return event

    async def collect(self) -> TurnOutput[T]:
        """Read to the end, and return the output."""
        async for _ in self:
            pass
        return self.output


class AsyncSession(SessionBase):
    """A `Session` for asyncio, with whatever else the session that it wraps has."""

    _thread: TrioThread
    _caller: Caller

    def __init__(
        self,
        session: Session,
        run: Callable[..., Any],
        thread: TrioThread,
        caller: Caller,
        turns: set[TurnJob],
    ) -> None:
        super().__init__(session, run, turns)
        vars(self).update(_thread=thread, _caller=caller)

    async def turn(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        **options: Unpack[TurnKeywords],
    ) -> TurnOutput[T]:
        """Run a turn to its end."""
        with self._job(prompt, output_type, {"timeout": timeout, **options}, streamed=False) as job:
            await self._caller.start(job)
            return cast(TurnOutput[T], job.result())

    @asynccontextmanager
    async def turn_stream(
        self,
        prompt: Prompt | None,
        *,
        output_type: OutputType[T] = None,
        timeout: float | None = None,
        **options: Unpack[TurnKeywords],
    ) -> AsyncIterator[AsyncEvents[T]]:
        """Run a turn whose events the block reads. Leaving it cancels."""
        caller = self._caller
        with self._job(prompt, output_type, {"timeout": timeout, **options}, streamed=True) as job:
            await caller.start(job, job.has_started)
            if job.events is None:
                job.result()
            try:
                yield AsyncEvents(job, caller)
            except BaseException as error:
                await caller.abort(job, error)
                raise
            job.leave()
            await caller.join(job)
            if not job.concluded:
                job.result()

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
        caller = self._caller
        caller.event_loop()
        for job in self._turns.copy():
            job.once_started(lambda events: events.cancel("interrupted"))
            await caller.wait(job, job.has_started)
        await self._run(self._session.interrupt)

    @contextmanager
    def _job(
        self, prompt: Prompt | None, output_type: object, options: dict[str, Any], *, streamed: bool
    ) -> Iterator[TurnJob]:
        if output_type is not None:  # Not every session takes one.
            options["output_type"] = output_type
        job = TurnJob(self._thread, self._session, prompt, options, streamed=streamed)
        self._turns.add(job)
        try:
            yield job
        finally:
            self._turns.discard(job)

    if TYPE_CHECKING:

        async def resolve(
            self, call_id: str, answer: object, **options: Unpack[ResolveKeywords]
        ) -> bool: ...

        async def rewind(self, to: str | None = None, *, with_next_write: bool = False) -> None: ...

        async def compact(
            self, *, timeout: float | None = None, **options: Unpack[CompactKeywords]
        ) -> Compacted | None: ...
