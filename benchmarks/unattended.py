"""What a runner costs as its store grows: `python -m benchmarks.unattended [--quick] [PART ...]`.

It uses SQLite files with their default settings. Costs are this process's CPU time.
"""

import argparse
import contextlib
import hashlib
import os
import resource
import sqlite3
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import trio

from bareloop import (
    BareLoop,
    Compacted,
    Emit,
    File,
    Journal,
    Message,
    Record,
    Reply,
    Request,
    Role,
    Runner,
    SlidingWindow,
    StopReason,
    Suspend,
    ToolContext,
    Usage,
    open_runner,
    open_store,
    tool,
)
from bareloop.testing import Call, ScriptedClient, Stall
from bareloop.testing.steps import Step
from benchmarks.gauges import open_files, resident_kib
from benchmarks.orders import Order, expect, words
from benchmarks.runner import open_server
from benchmarks.subjects.bareloop import connect
from benchmarks.tables import number, table

Rows = list[Sequence[str]]
TEXT = "Tell me more about the order that I placed last week, and when it will come. " * 3


@tool
async def rest(context: ToolContext) -> str | Suspend:
    """Rest for a month."""
    return "rested" if context.wake else Suspend(until=timedelta(days=30))


class Canned:
    """A client that costs next to nothing, where a scripted one checks the whole history."""

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        return Reply(Message(Role.ASSISTANT, TEXT), StopReason.END_TURN, Usage())


def maker(reply: Step | None = None) -> Callable[[Journal], BareLoop]:
    def make_loop(journal: Journal) -> BareLoop:
        client = Canned() if reply is None else ScriptedClient(default=reply)
        compactor = SlidingWindow(context_window=8000)
        return BareLoop(client, journal=journal, compactor=compactor, tools=[rest])

    return make_loop


class Buffer:
    """A journal in memory, so that a long past can be stored in a few large writes."""

    session_id = "buffer"

    def __init__(self) -> None:
        self.records: list[Record] = []

    def load(self) -> Sequence[Record]:
        return ()

    async def append(self, records: Sequence[Record], /) -> None:
        self.records += records


async def fill(path: Path, turns: int, first: File | None = None) -> None:
    loop = maker()(buffer := Buffer())
    for n in range(turns):
        await loop.turn([TEXT, first] if first and not n else TEXT, turn_id=str(n))
    async with open_store(path) as store, store.open("chat") as journal:
        for at in range(0, len(buffer.records), 500):
            await journal.append(buffer.records[at : at + 500])
        async with trio.open_nursery() as nursery:
            for n in range(turns):
                nursery.start_soon(partial(store.submissions.add, "chat", str(n), {}, ending={}))


async def cpu_ms(work: Awaitable[object]) -> float:
    began = time.process_time()
    await work
    return (time.process_time() - began) * 1000


async def _watch(turn: Any) -> list[object]:
    async with turn.watch() as events:
        return [event async for event in events]


async def past(folder: Path, scale: int) -> Rows:
    """Submitting, running and watching a turn, early in a conversation and late."""
    sizes, costs = (100, 10_000 // scale), list[dict[str, list[float]]]()
    for size in sizes:
        await fill(path := folder / f"past-{size}.db", size)
        costs.append(cost := defaultdict[str, list[float]](list))
        async with open_store(path) as store, open_runner(store, None) as desk:
            was_compacted = False
            for n in range(120):
                cost["submit"].append(await cpu_ms(desk.submit("chat", TEXT, turn_id=f"new {n}")))
                async with open_runner(store, maker()) as runner:
                    spent = await cpu_ms(runner.find("chat", f"new {n}").output())
                cost["run after a compaction" if was_compacted else "run"].append(spent)
                cost["watch"].append(await cpu_ms(_watch(turn := desk.find("chat", f"new {n}"))))
                was_compacted = any(isinstance(each, Compacted) for each in await _watch(turn))
    rows: Rows = []
    for name in costs[0]:
        few, many = (median(cost[name]) for cost in costs)
        what = f"{name}, at {sizes[1]:,} turns against {sizes[0]}"
        rows.append([what, f"{many / few:.2f}x ({number(many)} ms)"])
    return rows


async def size(folder: Path, scale: int) -> Rows:
    """How the file grows with the turns, and with a PDF that every compaction keeps."""
    turns, pdf = 2000 // scale, File(b"%PDF-1.4\n" + os.urandom(1_000_000), "a.pdf")
    sizes = []
    for n, (count, first) in enumerate([(turns // 4, None), (turns, None), (turns, pdf)]):
        await fill(path := folder / f"size-{n}.db", count, first)
        sizes.append(path.stat().st_size)
    growth, said = sizes[1] / sizes[0] / 4, sizes[1] / (2 * turns * len(TEXT))
    return [
        [f"bytes a turn, at {turns:,} turns against {turns // 4:,}", f"{growth:.2f}x"],
        ["bytes stored for each byte said, in short messages", number(said)],
        ["bytes stored for each byte of a PDF", number((sizes[2] - sizes[1]) / len(pdf.data))],
    ]


async def idle_share(seconds: float) -> str:
    began = time.process_time()
    await trio.sleep(seconds)
    return f"{(time.process_time() - began) / seconds:.2%} of a core"


async def sleeping(folder: Path, scale: int) -> Rows:
    """Conversations that each have a deadline and a timer. One is real, and its rows are copied."""
    count, path = 100_000 // scale, folder / "sleeping.db"
    async with open_store(path) as store, open_runner(store, maker(Call("rest"))) as runner:
        await (await runner.submit("0", "Rest")).output()
        await runner.submit("0", "Later", at=datetime.now(UTC) + timedelta(days=30))
        await _lateness(runner, "warm-up")
        memory = resident_kib()
    await trio.to_thread.run_sync(_copy_rows, path, count)
    async with open_store(path) as store, open_runner(store, maker(Call("rest"))) as runner:
        share = await idle_share(10 / scale)
        late = [await _lateness(runner, f"timer {n}") for n in range(max(20 // scale, 1))]
        each = (resident_kib() - memory) * 1024 / count
    return [
        [f"a runner with {count:,} sleeping conversations", share],
        ["memory for each, SQLite's cache included", f"{number(each)} bytes"],
        [f"the latest start of {len(late)} timers among them", f"{max(late):.2f} s"],
    ]


def _copy_rows(path: Path, count: int) -> None:
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.executemany(
            "INSERT INTO bareloop_conversations (key, name, created, updated, length, deadline) "
            "SELECT ?, ?, created, updated, length, deadline FROM bareloop_conversations "
            "WHERE id = 1",
            ((hashlib.sha256(b"%d" % n).hexdigest(), str(n)) for n in range(1, count)),
        )
        db.execute(
            "INSERT INTO bareloop_submissions (conversation, turn_key, turn_id, submission, due) "
            "SELECT id, turn_key, turn_id, submission, due FROM bareloop_submissions, "
            "bareloop_conversations WHERE conversation = 1 AND ending IS NULL AND id > 2"
        )


async def _lateness(runner: Runner, name: str) -> float:
    at = datetime.now(UTC) + timedelta(seconds=0.1 + os.urandom(1)[0] / 1000)
    await (await runner.submit(name, "Now", at=at)).output()
    began = (await runner.store.export(name))[0].at
    assert began is not None
    return (began - at).total_seconds()


async def elsewhere(folder: Path, scale: int) -> Rows:
    """A second runner, with nothing to do, beside one whose turns all wait for their model."""
    count, path = 300 // scale, folder / "elsewhere.db"
    async with (
        open_store(path) as store,
        open_runner(store, maker(Stall()), max_running=count, grace=0) as busy,
    ):
        for n in range(count):
            async with (await busy.submit(str(n), "Hello")).watch() as events:
                await anext(events)
        await trio.sleep(1 / scale)
        async with open_store(path) as other, open_runner(other, maker()):
            return [[f"two runners, while one holds {count} turns", await idle_share(5 / scale)]]


async def backlog(folder: Path, scale: int) -> Rows:
    """Turns that all wait when the runner opens, and each make a request over a real socket."""
    count, order, most = 5000 // scale, Order(deltas=5, gap_ms=400 // scale), 0
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with open_store(folder / "backlog.db") as store:
        async with open_runner(store, None) as desk, trio.open_nursery() as nursery:
            for n in range(count):
                nursery.start_soon(partial(desk.submit, str(n), order.prompt, turn_id="1"))
        with open_server() as url, contextlib.ExitStack() as stack:
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            async with (
                connect(f"{url}/openai-chat/v1") as client,
                open_runner(store, lambda journal: BareLoop(client, journal=journal)) as runner,
            ):
                for n in range(count):
                    output = await runner.find(str(n), "1").output()
                    expect("the reply", output.text, "".join(words(order.deltas)))
                    most = max(most, open_files())
    return [[f"a backlog of {count:,}, with 1,024 descriptors", f"all finished, with {most} open"]]


PARTS = {part.__name__: part for part in (past, size, sleeping, elsewhere, backlog)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unattended", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, just to try it")
    args, rows = parser.parse_args(), list[Sequence[str]]()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(PARTS)}")
    for name in args.parts or PARTS:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            rows += trio.run(PARTS[name], Path(folder), 50 if args.quick else 1)
    print(table(["Work", "Measured"], rows))


if __name__ == "__main__":
    main()
