"""How a store's costs grow: `python -m benchmarks.stores`, or with `--quick` just to try it.

It uses a SQLite file and a real PostgreSQL on loopback, with their default settings.
"""

# The server comes from the tests, which are not typed.
# mypy: allow-untyped-calls

import argparse
import contextlib
import itertools
import os
import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from statistics import median

import psycopg
import trio

from bareloop import File, Message, MessageAdded, Record, Snapshot, Store, Usage, open_store
from bareloop.conversation.past import Totals
from bareloop.stores.encoding import encode_totals
from benchmarks.tables import number, table
from tests.postgres import run_postgres

PAGE = 50
WINDOW = 20  # Turns between compactions.
Rows = list[Sequence[str]]

# Conversation n belongs to one of 20 teams, and to a user who has 50. Only their entries
# are made, since a list reads no records.
_CONVERSATIONS = """
WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})
INSERT INTO bareloop_conversations
    (key, name, created, updated, length, metadata, indexed_to, totals)
SELECT n || '{padding}', 'team-' || (n % 20) || '/user-' || (n % {users}) || '/' || n,
    1.7e9 + n, 1.7e9 + n, 2, '{{"title":"A refund for order 7"}}', 2, '{totals}'
FROM numbers
"""


def _fill(location: str, count: int) -> None:
    users = count // PAGE
    totals = encode_totals(Totals(turns=1, said=2))
    _execute(
        location, _CONVERSATIONS.format(count=count, users=users, padding="f" * 59, totals=totals)
    )


def _execute(location: str, statement: str) -> None:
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


async def _converse(store: Store, session_id: str, turns: int, *files: File) -> None:
    """Each compaction keeps the first prompt, which has the files, and the last turn."""
    first = Message("user", ["word " * 40, *files], turn_id="0")
    async with store.open(session_id) as journal:
        for at in range(0, turns, WINDOW):
            messages = [each for n in range(at, at + WINDOW) for each in _turn(n)]
            records: list[Record] = [*map(MessageAdded, messages if at else [first, *messages[1:]])]
            if at:
                records.insert(2, Snapshot("compacted", (first, *messages[:2])))
            await journal.append(records)


def _turn(n: int) -> list[Message]:
    prompt = Message("user", f"{n:04} " * 40, turn_id=str(n))
    reply = Message("assistant", f"{n:04} " * 400, turn_id=str(n), usage=Usage(n, 400), model="m")
    return [prompt, reply]


async def _steps(name: str, location: str, sizes: Sequence[int]) -> Rows:
    """What must cost the same however long the past is, with the index of an upgraded store."""

    async def edit(turns: int) -> None:
        async with store.open(str(turns)) as journal:
            earlier = await journal.before(str(turns - 1))  # type: ignore[attr-defined]
            rewound = earlier.rewound(len(earlier.messages), str(turns - 1))
            await journal.append([rewound, *map(MessageAdded, _turn(turns - 1))])

    async def cut(turns: int) -> None:
        await store.reader.to_fork(await store.reader.find(str(turns)), str(turns // 2))

    works: dict[str, Callable[[int], Awaitable[object]]] = {
        "status and usage": lambda turns: store.reader.head(str(turns)),
        "the last 20 turns": lambda turns: store.reader.page(str(turns)),
        "20 turns in the middle": lambda turns: store.reader.page(str(turns), turns // 2),
        "one turn by its id": lambda turns: store.reader.turn(str(turns), str(turns // 2)),
        "finding a fork's cut": cut,
        "opening, and editing the last prompt": edit,
    }
    rows: Rows = []
    async with open_store(location) as store:
        for turns in sizes:
            await _converse(store, str(turns), turns)
        _execute(location, "DELETE FROM bareloop_turns")
        _execute(location, "UPDATE bareloop_conversations SET indexed_to = 0")
        once = [await _timed(partial(store.reader.head, str(turns))) for turns in sizes]
        rows.append((name, "indexing after an upgrade, once", *_compare(*once)))
        for what, work in works.items():
            samples = [[await _timed(partial(work, turns)) for turns in sizes] for _ in range(20)]
            rows.append((name, what, *_compare(*map(median, zip(*samples, strict=True)))))
    return rows


async def _large(name: str, location: str, turns: int, file: File) -> Rows:
    """What costs as much as it moves, and how long another conversation's write then waits."""
    works: dict[str, Callable[[], Awaitable[object]]] = {
        f"writing a file of {len(file.data) / 1e6:g} MB": lambda: _converse(
            store, "file", WINDOW, file
        ),
        "reading it": lambda: store.read("file"),
        "forking it": lambda: store.fork("file", "file's copy"),
        "deleting it": lambda: store.delete("file"),
        f"reading {turns:,} turns": lambda: store.read("long"),
        "forking them": lambda: store.fork("long", "copy"),
        "deleting them": lambda: store.delete("long"),
    }

    async def keep_writing() -> None:
        while is_working:
            waits.append(await _timed(partial(other.append, [MessageAdded(_turn(0)[0])])))
            await trio.sleep(0.002)

    rows: Rows = []
    async with open_store(location) as store, store.open("other") as other:
        await _converse(store, "long", turns)
        for what, work in works.items():
            waits, is_working = [0.0], True
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_writing)
                took, is_working = await _timed(work), False
            rows.append((name, what, *(f"{number(each * 1000)} ms" for each in (took, max(waits)))))
    return rows


async def _growth(paths: Callable[[], str], sizes: Sequence[int], file: File) -> Rows:
    rows: Rows = []
    for turns, files in itertools.product(sizes, ([], [file])):
        async with open_store(path := paths()) as store:
            await _converse(store, "chat", turns, *files)
        said = 2200 * turns + sum(len(each.data) for each in files)
        stored = os.path.getsize(path)  # noqa: ASYNC240
        both = (f"{number(each / 1e6)} MB" for each in (said, stored))
        rows.append((f"{turns:,}", "yes" if files else "no", *both, f"{stored / said:.1f}x"))
    return rows


async def _timed(work: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await work()
    return time.perf_counter() - start


def _compare(small: float, large: float) -> tuple[str, str, str]:
    return f"{number(small * 1000)} ms", f"{number(large * 1000)} ms", f"{large / small:.1f}x"


async def main(quick: bool) -> None:
    conversations = (1000, 2000) if quick else (1000, 100_000)
    turns = (40, 80) if quick else (100, 10_000)
    file = File(b"%PDF-" + os.urandom((100_000 if quick else 15_000_000) - 5))
    lists: Rows = []
    steps: Rows = []
    large: Rows = []
    with tempfile.TemporaryDirectory() as folder, run_postgres() as server:
        paths = (f"{folder}/{n}.db" for n in itertools.count())
        for name, fresh in ("SQLite", paths.__next__), ("PostgreSQL", server.new_database):
            lists += await _lists(name, fresh, conversations)
            steps += await _steps(name, fresh(), turns)
            large += await _large(name, fresh(), turns[-1], file)
        growth = await _growth(paths.__next__, (turns[0], min(turns[-1], 1000)), file)
    sizes = [f"{count:,} conversations" for count in conversations]
    print(table(["Store", f"A page of {PAGE}", *sizes, "Ratio"], lists), end="\n\n")
    sizes = [f"{count:,} turns" for count in turns]
    print(table(["Store", "Step", *sizes, "Ratio"], steps), end="\n\n")
    print(table(["Store", "Call", "Time", "Another's slowest write"], large), end="\n\n")
    print(table(["Turns", "With the file", "Said", "SQLite file", "Ratio"], growth))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stores", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="sizes too small to mean anything")
    trio.run(main, parser.parse_args().quick)
