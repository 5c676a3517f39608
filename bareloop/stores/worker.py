"""A blocking database connection, used from trio."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from bareloop.stores.rows import store_error

C = TypeVar("C")
T = TypeVar("T")


class Worker(Generic[C]):
    """Runs jobs on one connection in a thread, one at a time and in the order they came.

    A job that has begun runs on when its caller is cancelled, and still comes before later ones.
    """

    def __init__(
        self,
        connect: Callable[[], C],
        close: Callable[[C], None],
        is_broken: Callable[[C], bool] = lambda connection: False,
    ) -> None:
        self._is_broken = is_broken
        self._connect = connect
        self._close = close
        self._connection: C | None = None
        self._closed = False
        self._limiter = trio.CapacityLimiter(1)
        self._in_use = threading.Lock()

    async def run(self, job: Callable[[C], T]) -> T:
        """A job opens the connection if there is none, or if it is broken."""

        def work() -> T:
            with self._in_use:
                if self._closed:
                    raise store_error("the connection to the store was closed; try again")
                if self._connection is not None and self._is_broken(self._connection):
                    self._disconnect()
                if self._connection is None:
                    self._connection = self._connect()
                return job(self._connection)

        return await trio.to_thread.run_sync(work, limiter=self._limiter, abandon_on_cancel=True)

    def stop(self) -> bool:
        """Begin no more jobs. Returns whether one is still running."""
        self._closed = True
        return self._in_use.locked()

    async def aclose(self, patience: float) -> None:
        """If a job outlasts `patience`, the connection closes as soon as that job ends."""

        def close() -> None:
            with self._in_use:
                self._disconnect()

        self.stop()
        closed = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def report(_: object) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(closed.set)

        # Unlike `to_thread`, this starts the thread even if the deadline has already passed.
        trio.lowlevel.start_thread_soon(close, report)
        with trio.move_on_after(patience, shield=True):
            await closed.wait()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._close(connection)
