"""Ending a command: the first Ctrl-C cancels and waits, the second leaves a stuck tool behind."""

import contextlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, TypeVar

import trio

from bareloop import LoopError
from bareloop.adapters import open_plain_nursery
from bareloop.adapters.processes import kill_children

T = TypeVar("T")

INTERRUPTED = 128 + signal.SIGINT
HUNG_UP = 129  # What a shell reports for SIGHUP.
# Seconds, after the second Ctrl-C: for work that is not stuck to end, and for trio to respond.
_LAST_CHANCE = 0.3
_UNRESPONSIVE = 1.5


class Interrupts:
    """Runs a command's work, and turns signals into its exit status.

    `stop` cancels the work and waits for it. `force` closes the resources without waiting, and then
    exits the process. Both are safe from any thread or signal handler.
    """

    def __init__(self) -> None:
        #: Runs at once in `stop`, even while a tool is blocking trio.
        self.on_stop: Callable[[], object] = lambda: None
        #: Runs before the process exits without unwinding.
        self.on_exit: Callable[[], object] = lambda: None
        self._status: int | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._scope = trio.CancelScope()
        self._release = trio.Event()
        self._forced = self._closing = self._done = False

    def run(
        self, resources: AbstractAsyncContextManager[T], work: Callable[[T], Awaitable[int | None]]
    ) -> int:
        """Do the work with the resources open, and give the exit status, which it may return."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self._on_signal)
        try:
            status = trio.run(self._supervise, resources, work)
        except SystemExit as error:  # Its status, perhaps 0, must not pass for ours.
            raise LoopError(f"a tool called sys.exit({error.code!r}); it should raise") from error
        finally:
            self._token = None
        return self._status or status or 0

    @property
    def stopping(self) -> bool:
        return self._status is not None

    def stop(self, status: int) -> None:
        self._status = self._status or status
        self.on_stop()
        self.soon(self._scope.cancel)

    def force(self) -> None:
        self._forced = True
        self.stop(INTERRUPTED)
        call_later(_LAST_CHANCE, lambda: self.soon(self._release.set))
        call_later(_UNRESPONSIVE, lambda: self._closing or self._exit())

    def _on_signal(self, number: int, _: object) -> None:
        if self._token is None or self._forced:
            self._status = self._status or 128 + number
            self._exit()
        elif not self.stopping:
            self.stop(128 + number)
        else:
            self.force()

    async def _supervise(
        self, resources: AbstractAsyncContextManager[T], work: Callable[[T], Awaitable[int | None]]
    ) -> int | None:
        # A task of their own holds the resources, so they can be closed while the work is stuck.
        async def hold(task_status: trio.TaskStatus[T]) -> None:
            try:
                async with resources as opened:
                    task_status.started(opened)
                    await self._release.wait()
                    self._closing = True
            finally:
                if self._closing and not self._done:
                    self._exit()

        self._token = trio.lowlevel.current_trio_token()
        async with open_plain_nursery() as nursery:
            try:
                with self._scope:
                    return await work(await nursery.start(hold))
            finally:
                self._done = True
                self._release.set()
        return None

    def soon(self, function: Callable[..., object], *args: object) -> None:
        """Call it on trio's thread, from any other, unless trio has ended."""
        if (token := self._token) is not None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(function, *args)

    def _exit(self) -> NoReturn:
        try:
            kill_children()
            self.on_exit()
        finally:
            os._exit(self._status or INTERRUPTED)


def call_later(delay: float, function: Callable[[], object]) -> threading.Timer:
    """In a thread, so that it works while a tool blocks trio. It does not hold up an exit."""
    timer = threading.Timer(delay, function)
    timer.daemon = True
    timer.start()
    return timer
