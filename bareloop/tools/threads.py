"""Threads for sync tools, shared out so that one conversation cannot take them from the rest.

Python cannot stop a thread, so one that was abandoned keeps its place until its function returns.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import trio
from attrs import Factory, define

T = TypeVar("T")

#: In all. They are apart from trio's own, so that slow tools cannot hold up DNS look-ups.
MAX_THREADS = 2048
#: How many calls of one conversation run at once, and how many it may leave running.
SHARE = 256
#: How many seconds a call waits while all the threads are taken.
PATIENCE = 10.0

#: The outermost conversation. The agents that work for it take their threads from its share.
root_session_id: ContextVar[str | None] = ContextVar("bareloop root session", default=None)


class NoThread(Exception):
    """The function was not started. The message says why."""


@define
class _Share:
    """One conversation's threads. It lives for as long as a call or a thread holds it."""

    awaited: trio.CapacityLimiter = Factory(lambda: trio.CapacityLimiter(SHARE))
    abandoned: "set[ThreadSlot]" = Factory(set)


@define
class _Pool:
    threads: trio.CapacityLimiter = Factory(lambda: trio.CapacityLimiter(MAX_THREADS))
    shares: "weakref.WeakValueDictionary[str, _Share]" = Factory(weakref.WeakValueDictionary)


_pool = trio.lowlevel.RunVar[_Pool | None]("bareloop tool threads", default=None)


class ThreadSlot:
    """The right to one thread. Entering waits for it, or raises `NoThread`."""

    def __init__(self, session_id: str) -> None:
        if (pool := _pool.get()) is None:
            _pool.set(pool := _Pool())
        self._threads, session_id = pool.threads, root_session_id.get() or session_id
        self._share = pool.shares.get(session_id) or pool.shares.setdefault(session_id, _Share())
        self._in_thread = self._left = False

    async def __aenter__(self) -> "ThreadSlot":
        share = self._share
        await _take(share.awaited, self)
        try:
            if len(share.abandoned) >= SHARE:
                raise NoThread(
                    f"{len(share.abandoned)} earlier calls of this conversation were abandoned "
                    "and are still running"
                )
            with trio.move_on_after(PATIENCE):
                await _take(self._threads, self)
                return self
            raise NoThread(f"all {MAX_THREADS:,} are held by calls that have not returned")
        except BaseException:
            share.awaited.release_on_behalf_of(self)
            raise

    async def __aexit__(self, *_: object) -> None:
        self._left = True
        self._share.awaited.release_on_behalf_of(self)
        if self._in_thread:
            self._share.abandoned.add(self)
        else:
            self._threads.release_on_behalf_of(self)

    async def run(self, function: Callable[[], T], *, abandon: bool, name: str) -> T:
        return await trio.to_thread.run_sync(
            function,
            abandon_on_cancel=abandon,
            limiter=self,  # type: ignore[arg-type]
            thread_name=name,
        )

    # As the limiter of `to_thread`, it learns when the thread begins and ends.

    async def acquire_on_behalf_of(self, thread: object) -> None:
        self._in_thread = True

    def release_on_behalf_of(self, thread: object) -> None:
        self._in_thread = False
        if self._left:
            self._share.abandoned.remove(self)
            self._threads.release_on_behalf_of(self)


async def _take(limiter: trio.CapacityLimiter, slot: ThreadSlot) -> None:
    try:
        limiter.acquire_on_behalf_of_nowait(slot)
    except trio.WouldBlock:
        await limiter.acquire_on_behalf_of(slot)
