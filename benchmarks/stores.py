"""How a store's reads grow: `python -m benchmarks.stores`, or with `--quick` just to try it.

It uses a SQLite file and a real PostgreSQL on loopback, with their default settings.
"""

# The server comes from the tests, which are not typed.
# mypy: allow-untyped-calls

import argparse
import contextlib
import gc
import itertools
import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from statistics import median

import psycopg
import trio

from bareloop import Message, MessageAdded, Store, Usage, open_store
from benchmarks.tables import number, table
from tests.postgres import run_postgres

PAGE = 50
Rows = list[Sequence[str]]

# Conversation n belongs to one of 20 teams, and to a user who has 50. Only their entries
# are made, since a list reads no records.
_CONVERSATIONS = """
WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})
INSERT INTO bareloop_conversations (key, name, created, updated, length, metadata)
SELECT n || '{padding}', 'team-' || (n % 20) || '/user-' || (n % {users}) || '/' || n,
    1.7e9 + n, 1.7e9 + n, 2, '{{"title":"A refund for order 7"}}'
FROM numbers
"""


def _fill(location: str, count: int) -> None:
    users = count // PAGE
    statement = _CONVERSATIONS.format(count=count, users=users, padding="f" * 59)
    if location.startswith("postgresql://"):
        with psycopg.connect(location, autocommit=True) as server:
            server.execute(statement)
            server.execute("VACUUM ANALYZE")  # As autovacuum would have by now.
    else:
        with contextlib.closing(sqlite3.connect(location, isolation_level=None)) as file:
            file.execute(statement)


async def _lists(name: str, fresh: Callable[[], str], sizes: Sequence[int]) -> Rows:
    pages: dict[str, list[Callable[[], Awaitable[Sequence[object]]]]] = {}
    async with contextlib.AsyncExitStack() as stack:
        for count in sizes:
            store = await stack.enter_async_context(open_store(location := fresh()))
            await trio.to_thread.run_sync(_fill, location, count)
            middle = (await store.list(limit=count // 2))[-1]
            for what, prefix, after in (
                ("the first page", "", None),
                ("`after` the middle", "", middle),
                ("`prefix` of one user's 50", "team-7/user-7/", None),
                ("`prefix` of one in 20", "team-7/", None),
                ("`prefix` of all, `after` the middle", "team-", middle),
            ):
                page = partial(store.list, prefix=prefix, after=after, limit=PAGE)
                assert len(await page()) == PAGE
                pages.setdefault(what, []).append(page)
        rows: Rows = []
        for what, both in pages.items():
            samples = [[await _timed(page) for page in both] for _ in range(200)]
            small, large = map(median, zip(*samples, strict=True))
            rows.append((name, what, *_compare(small, large)))
        return rows


async def _converse(store: Store, session_id: str, turns: int) -> None:
    async with store.open(session_id) as journal:
        for first in range(0, turns, 100):
            await journal.append([each for n in range(first, first + 100) for each in _turn(n)])


def _turn(n: int) -> list[MessageAdded]:
    prompt = Message("user", "word " * 40, turn_id=str(n))
    reply = Message("assistant", "word " * 200, turn_id=str(n), usage=Usage(n, 200), model="m")
    return [MessageAdded(prompt), MessageAdded(reply)]


async def _reads(name: str, location: str, sizes: Sequence[int]) -> Rows:
    copies = (f"copy-{n}" for n in itertools.count())

    async def read(turns: int) -> None:
        assert len((await store.read(str(turns))).messages) == 2 * turns

    async def fork(turns: int) -> None:
        await store.fork(str(turns), next(copies))

    async def fork_before(turns: int) -> None:
        await store.fork(str(turns), next(copies), before=str(turns - 1))

    rows: Rows = []
    async with open_store(location) as store:
        for turns in sizes:
            await _converse(store, str(turns), turns)
        for what, work in ("`read`", read), ("`fork`", fork), ("`fork(before=)`", fork_before):
            times, waits = [], []
            for turns in sizes:
                samples = [await _watched(partial(work, turns)) for _ in range(3)]
                times.append(median(took for took, _ in samples))
                waits += [wait for _, wait in samples]
            gc.disable()
            own = max([(await _watched(partial(work, sizes[-1])))[1] for _ in range(3)])
            gc.enable()
            longest = (f"{number(wait * 1000)} ms" for wait in (max(waits), own))
            rows.append((name, what, *_compare(*times), *longest))
    return rows


async def _timed(work: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await work()
    return time.perf_counter() - start


async def _watched(work: Callable[[], Awaitable[object]]) -> tuple[float, float]:
    """How long it took, and how late another task's timer was at worst."""
    worst = 0.0

    async def tick() -> None:
        nonlocal worst
        while True:
            worst = max(worst, await _timed(partial(trio.sleep, 0.001)) - 0.001)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        took = await _timed(work)
        await trio.sleep(0.002)  # So that a stall at the very end counts too.
        nursery.cancel_scope.cancel()
    return took, worst


def _compare(small: float, large: float) -> tuple[str, str, str]:
    return f"{number(small * 1000)} ms", f"{number(large * 1000)} ms", f"{large / small:.1f}x"


async def main(quick: bool) -> None:
    conversations = (1000, 2000) if quick else (1000, 100_000)
    turns = (100, 200) if quick else (1000, 10_000)
    lists: Rows = []
    reads: Rows = []
    with tempfile.TemporaryDirectory() as folder, run_postgres() as server:
        files = (f"{folder}/{n}.db" for n in itertools.count())
        for name, fresh in ("SQLite", files.__next__), ("PostgreSQL", server.new_database):
            lists += await _lists(name, fresh, conversations)
            reads += await _reads(name, fresh(), turns)
    sizes = [f"{count:,} conversations" for count in conversations]
    print(table(["Store", f"A page of {PAGE}", *sizes, "Ratio"], lists), end="\n\n")
    sizes = [f"{count:,} turns" for count in turns]
    print(
        table(
            [
                "Store",
                "Call",
                *sizes,
                "Ratio",
                "Longest wait of another task",
                "Without the garbage collector",
            ],
            reads,
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stores", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="sizes too small to mean anything")
    trio.run(main, parser.parse_args().quick)
