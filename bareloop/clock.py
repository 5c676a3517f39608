"""Wall time, for deadlines and for the times of records."""

import math
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

import trio

# What the wall clock showed when a mock clock read zero.
_mock_epoch = trio.lowlevel.RunVar[datetime | None]("bareloop mock epoch", default=None)
#: `bareloop.testing` stops the time with this, to skip to a deadline or go back to a stored turn.
stopped_at: ContextVar[datetime | None] = ContextVar("bareloop stopped clock", default=None)


def now() -> datetime:
    """The time, in UTC. Under trio's `MockClock` it moves with that, so a test can skip a month."""
    if stopped := stopped_at.get():
        return stopped
    if not trio.lowlevel.in_trio_run() or not hasattr(trio.lowlevel.current_clock(), "jump"):
        return datetime.now(UTC)
    passed = timedelta(seconds=trio.current_time())
    if (epoch := _mock_epoch.get()) is None:
        _mock_epoch.set(epoch := datetime.now(UTC) - passed)
    return epoch + passed


def seconds_until(deadline: datetime | None) -> float:
    """Never below zero, and infinite if there is no deadline."""
    return math.inf if deadline is None else max((deadline - now()).total_seconds(), 0)


async def sleep_until(deadline: datetime | None) -> None:
    """trio's clock stands still while the computer sleeps, so this keeps looking at the time."""
    await trio.lowlevel.checkpoint()
    while left := seconds_until(deadline):  # noqa: ASYNC110
        await trio.sleep(min(left, 60))


def instant(when: datetime | timedelta) -> datetime:
    """An aware time, or a span from now, in UTC. It stops at the ends of the calendar."""
    try:
        return now() + when if isinstance(when, timedelta) else when.astimezone(UTC)
    except OverflowError:
        is_past = when < timedelta(0) if isinstance(when, timedelta) else when < now()
        return datetime(1, 1, 2, tzinfo=UTC) if is_past else datetime(9999, 12, 30, tzinfo=UTC)
