"""The trio thread, and the jobs that other threads give it.

A job is one trio task. Its fields are written on the trio thread, which then calls the job's
`notify`. Other threads only read them, and act through `TrioThread.soon`. Every job that was
started becomes `done`.
"""

import atexit
import concurrent.futures
import contextlib
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from bareloop import ConfigError
from bareloop.secrets import get_logger

logger = get_logger()

EXIT_WAIT = 10.0
_LONGEST_DELAY = 0.002


class TrioJob:
    """Runs a trio function."""

    def __init__(self, thread: "TrioThread", function: Callable[[], Awaitable[Any]]) -> None:
        self.thread = thread
        self.started = self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        #: Called on the trio thread when something has changed.
        self.listeners: set[Callable[[], object]] = set()
        self._function = function
        self._scope = trio.CancelScope()
        self.ended = trio.Event()

    def cancel(self) -> None:
        self.thread.soon(self._cancel)

    def _cancel(self) -> None:
        self._scope.cancel()
        if not self.started:  # Ctrl-C came before it was handed over, so it never will be.
            self.finish()

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def notify(self) -> None:
        for listener in self.listeners.copy():
            listener()

    def shut_down(self) -> None:
        """The bridge is closing."""
        self._scope.cancel()

    async def run(self) -> None:
        try:
            with self._scope:
                self.value = await self._function()
            if self._scope.cancelled_caught and self.thread.closing:
                self.error = ConfigError("the bridge was closed during this call; close it later")
        except BaseException as error:
            self.error = error
        self.finish()

    def finish(self) -> None:
        self.done = True
        self.ended.set()
        self.notify()


class HeldContext(TrioJob):
    """Stays inside a trio context manager, which must be entered and left by one task."""

    def __init__(
        self, thread: "TrioThread", manager: contextlib.AbstractAsyncContextManager[Any]
    ) -> None:
        if not isinstance(manager, contextlib.AbstractAsyncContextManager):
            raise ConfigError(
                "the bridge enters an async context manager, such as open_client(...), "
                f"not a {type(manager).__name__}"
            )
        super().__init__(thread, self._hold)
        self.entered = False
        self.resource: Any = None
        self._manager = manager
        self._released = trio.Event()
        self._block_error: Exception | None = None

    def release(self, block_error: Exception | None = None) -> None:
        self._block_error = block_error
        self.thread.soon(self._released.set)

    def shut_down(self) -> None:
        if self.entered:
            self._released.set()
        else:
            super().shut_down()

    def finish(self) -> None:
        if self.entered and self.error is not None and not self._released.is_set():
            # It is raised when the resource is closed, which in a server may be days away.
            logger.error("a resource on the bridge failed while open", exc_info=self.error)
        super().finish()

    async def _hold(self) -> bool:
        """Returns whether the manager swallowed the block's exception."""
        async with self._manager as self.resource:
            self.entered = True
            self.thread.holds[self] = None
            self.notify()
            try:
                await self._released.wait()
            finally:
                del self.thread.holds[self]
            if self._block_error is not None:
                raise self._block_error
            return False
        return self._block_error is not None


class Waker(trio.abc.Instrument):
    """Notifies jobs when trio is about to sleep, or after 2 ms if it stays busy.

    Waking another thread for every event would cost more than the event, since both need the GIL.
    """

    def __init__(self) -> None:
        self._due: set[TrioJob] = set()
        self._deadline = 0.0

    def notify_soon(self, job: TrioJob) -> None:
        if not self._due:
            self._deadline = time.monotonic() + _LONGEST_DELAY
        self._due.add(job)

    def before_io_wait(self, timeout: float) -> None:
        if self._due and (timeout or time.monotonic() >= self._deadline):
            while self._due:
                self._due.pop().notify()


class TrioThread:
    """Runs jobs until it is closed. It then stops them, and leaves its contexts in reverse."""

    def __init__(self) -> None:
        self.closing = False
        self.waker = Waker()
        #: The context managers that are open, in the order of their entry.
        self.holds: dict[HeldContext, None] = {}
        #: Done when the thread has nothing left to do but return.
        self.life = TrioJob(self, trio.sleep_forever)
        self.life.started = True
        self._jobs: set[TrioJob] = set()
        self._close = trio.Event()
        started = concurrent.futures.Future[None]()
        # A daemon, because Python joins other threads before it runs the exit hook.
        self._thread = threading.Thread(
            target=self._main, args=[started], name="bareloop bridge", daemon=True
        )
        self._thread.start()
        started.result()
        atexit.register(self._close_at_exit)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def soon(self, function: Callable[..., object], *args: Any) -> bool:
        try:
            self._token.run_sync_soon(function, *args)
        except trio.RunFinishedError:
            return False
        return True

    def start(self, job: TrioJob, context: contextvars.Context) -> None:
        if not self.closing and not self.is_alive:
            job.error = ConfigError("a bridge does not survive fork(); open one in each process")
            job.done = True
        elif self.closing or not self.soon(context.run, self._spawn, job):
            self._refuse(job)

    def close(self) -> None:
        self.closing = True
        self.soon(self._close.set)

    def join(self) -> None:
        self._thread.join()
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        self.close()
        self._thread.join(EXIT_WAIT)
        if self.is_alive:
            logger.warning("exiting with a bridge that did not close in %g s", EXIT_WAIT)

    def _refuse(self, job: TrioJob) -> None:
        job.error = ConfigError("the bridge is closed; use it inside its block, or open another")
        job.finish()

    def _spawn(self, job: TrioJob) -> None:
        if self.closing:
            self._refuse(job)
        else:
            job.started = True
            self._jobs.add(job)
            self._nursery.start_soon(self._run, job)

    async def _run(self, job: TrioJob) -> None:
        await job.run()
        self._jobs.remove(job)

    def _main(self, started: concurrent.futures.Future[None]) -> None:
        try:
            trio.run(self._serve, started, instruments=[self.waker])
        except BaseException as error:
            self.life.error = error
            if not started.done():
                started.set_exception(error)
        finally:
            self.closing = True
            self.life.finish()

    async def _serve(self, started: concurrent.futures.Future[None]) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._nursery:
            started.set_result(None)
            await self._close.wait()
            # Turns settle first, while their clients and journals are still open.
            await self._shut_down(list(self._jobs.difference(self.holds)))
            while self.holds:
                await self._shut_down([next(reversed(self.holds))])

    @staticmethod
    async def _shut_down(jobs: list[TrioJob]) -> None:
        for job in jobs:
            job.shut_down()
        for job in jobs:
            await job.ended.wait()
