"""What a tree of agents costs, in CPU time: `python -m benchmarks.tree`.

Every agent makes a few rounds with one tool call each, on a SQLite store and a scripted model.
The best of three samples counts. The exit status is 1 if a target is missed.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio

from bareloop import BareLoop, Journal, Limits, Store, Suspend, Usage, agent_tool, open_store
from bareloop.testing import Call, Say, ScriptedClient

ROUNDS = 4
UNLIMITED = Limits(rounds=None, calls=None, repeats=None, parallel_tools=None)
_ids = map(str, itertools.count())


async def look() -> str:
    return "seen"


async def wait() -> Suspend:
    return Suspend()


def worker(journal: Journal | None = None, rounds: int = ROUNDS) -> BareLoop:
    steps: list[Say | str] = [*[Say(Call("look"), usage=Usage(9, 1))] * (rounds - 1), "Done."]
    return BareLoop(ScriptedClient(*steps), tools=[look], journal=journal, limits=UNLIMITED)


def root(journal: Journal, agents: int, *more: Call, rounds: int = ROUNDS) -> BareLoop:
    helper = agent_tool(partial(worker, rounds=rounds), name="worker", description="")
    client = ScriptedClient(Say(*[Call("worker", {"prompt": "Go"})] * agents, *more), "Done.")
    return BareLoop(client, tools=[helper, wait], journal=journal, limits=UNLIMITED)


async def flat(store: Store, count: int) -> None:
    async def converse() -> None:
        async with store.open(next(_ids)) as journal:
            await worker(journal).turn("Go")

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(converse)


async def tree(store: Store, count: int) -> None:
    async with store.open(next(_ids)) as journal:
        output = await root(journal, count).turn("Go")
    assert [result.text for result in output.tool_results] == ["Done."] * count


async def resume(store: Store, session_id: str) -> None:
    async with store.open(session_id) as journal:
        assert root(journal, 0).pending


async def cpu_time(work: Callable[[], Awaitable[None]]) -> float:
    samples = []
    for _ in range(3):
        began = time.process_time()
        await work()
        samples.append(time.process_time() - began)
    return min(samples)


async def resume_time(store: Store, rounds: int) -> float:
    """The live state is the same, 100 results and a wait, however long the agents worked."""
    async with store.open(session_id := next(_ids)) as journal:
        await root(journal, 100, Call("wait"), rounds=rounds).turn("Go")
    return await cpu_time(partial(resume, store, session_id))


async def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(Path(folder) / "tree.db") as store:
            apart = await cpu_time(partial(flat, store, 100)) / (100 * ROUNDS)
            small = await cpu_time(partial(tree, store, 100)) / (100 * ROUNDS)
            large = await cpu_time(partial(tree, store, 1000)) / (1000 * ROUNDS)
            short, long = await resume_time(store, ROUNDS), await resume_time(store, 10 * ROUNDS)
    figures = [
        ("A round, in a tree of 100 against 100 conversations", small, apart),
        ("A round, in a tree of 1,000 against one of 100", large, small),
        ("A resume, after ten times the past", long, short),
    ]
    for name, cost, base in figures:
        print(f"{name}: {cost * 1000:.2f} ms / {base * 1000:.2f} ms = {cost / base:.2f}x")
    return all(cost <= 1.5 * base for _, cost, base in figures)


if __name__ == "__main__":
    sys.exit(not trio.run(main))
