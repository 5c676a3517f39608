"""How each kind of caller waits for a job.

The bridge is written once, as coroutines. Those of a `SyncCaller` block and never suspend, so
sync code can run them without an event loop.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import trio

from bareloop import ConfigError
from bareloop.adapters import caller_plugins
from bareloop.integrations.bridge.asyncio_calls import call_soon, caller_loop
from bareloop.integrations.bridge.placement import Placement
from bareloop.integrations.bridge.thread import TrioJob

# On Windows, Ctrl-C is only noticed between waits.
_SIGNAL_CHECK = 0.2


class Caller(ABC):
    """The side of the bridge that starts jobs and waits for them."""

    @abstractmethod
    def event_loop(self) -> asyncio.AbstractEventLoop | None:
        """Raises `ConfigError` where this kind of caller cannot wait."""

    @abstractmethod
    async def wait(self, job: TrioJob, ready: Callable[[], object] = bool) -> None:
        """Wait until the job is ready or done. An interruption leaves it running."""

    @abstractmethod
    async def wait_until_stopped(self, job: TrioJob) -> None:
        """Wait for a job that was told to stop, while an exception is on its way out."""

    @abstractmethod
    async def let_others_run(self) -> None: ...

    async def start(self, job: TrioJob, ready: Callable[[], object] = bool) -> None:
        """Start a job, and wait until it is ready or done. An interruption cancels it."""
        context = contextvars.copy_context()
        context.run(caller_loop.set, loop := self.event_loop())
        context.run(caller_plugins.set, () if loop is None else (Placement(),))
        try:
            job.thread.start(job, context)
            await self.wait(job, ready)
        except BaseException as interruption:
            await self.abort(job, interruption)
            raise

    async def join(self, job: TrioJob) -> None:
        """Wait until the job is done. An interruption cancels it."""
        try:
            await self.wait(job)
        except BaseException as interruption:
            await self.abort(job, interruption)
            raise

    async def abort(self, job: TrioJob, reason: BaseException) -> None:
        job.cancel()
        await self.wait_until_stopped(job)
        if job.error is not None and job.error is not reason:
            reason.add_note(f"At the same time: {job.error!r}")


class AsyncioCaller(Caller):
    def event_loop(self) -> asyncio.AbstractEventLoop:
        if (loop := _running_loop()) is None:
            raise ConfigError(
                "this bridge is for asyncio tasks; on trio use the session itself, "
                "and in sync code use open_sync_bridge()"
            )
        return loop

    async def wait(self, job: TrioJob, ready: Callable[[], object] = bool) -> None:
        loop, rung = self.event_loop(), asyncio.Event()
        with _listening(job, functools.partial(call_soon, loop, rung.set)):
            while not (job.done or ready()):
                await rung.wait()
                rung.clear()

    async def wait_until_stopped(self, job: TrioJob) -> None:
        if _running_loop() is None:  # The task was dropped with its loop, and is being collected.
            return
        # anyio, and so Starlette, repeats a cancel on every pass of the loop unless shielded.
        anyio = sys.modules.get("anyio")
        with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
            while not job.done:
                with contextlib.suppress(asyncio.CancelledError):
                    await self.wait(job)

    async def let_others_run(self) -> None:
        await asyncio.sleep(0)


class SyncCaller(Caller):
    def event_loop(self) -> None:
        if _running_loop() is not None or trio.lowlevel.in_trio_run():
            raise ConfigError(
                "this call would block a running event loop; make it from another thread, "
                "or on asyncio use open_bridge()"
            )

    async def wait(self, job: TrioJob, ready: Callable[[], object] = bool) -> None:
        self.event_loop()
        self._block(job, ready)

    async def wait_until_stopped(self, job: TrioJob) -> None:
        # A second Ctrl-C passes through, as the way out from a tool that is stuck.
        if not job.thread.is_current and not sys.is_finalizing():
            self._block(job, bool)

    async def let_others_run(self) -> None:
        pass

    @staticmethod
    def _block(job: TrioJob, ready: Callable[[], object]) -> None:
        rung = queue.SimpleQueue[None]()  # Unlike an Event, it survives Ctrl-C at any instant.
        with _listening(job, lambda: rung.put(None)):
            while not (job.done or ready()) and job.thread.is_alive:
                with contextlib.suppress(queue.Empty):
                    rung.get(timeout=_SIGNAL_CHECK)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextlib.contextmanager
def _listening(job: TrioJob, listener: Callable[[], object]) -> Iterator[None]:
    job.listeners.add(listener)
    try:
        yield
    finally:
        job.listeners.discard(listener)
