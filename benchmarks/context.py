"""Whether a long conversation's context stays small, cached and searchable, on every wire.

Run it with `python -m benchmarks.context`. The model is a script on the strict fault server, and
the vendors' SDKs check the requests. Only the cost of a search is timed.
"""

# The SDKs' checks come from the tests, which are not typed.
# mypy: allow-untyped-calls

import gc
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import trio

from bareloop import BareLoop, Recall, Summarizer, Usage, open_store
from bareloop.testing import Call, Received, Say, ScriptedClient, Step, open_fault_server
from benchmarks.bench import Figures
from benchmarks.caching import PrefixCache
from benchmarks.catalogue import FRESH_NEEDS, NEEDS, catalogue
from benchmarks.orders import TOOL, expect, words
from benchmarks.subjects import WIRES
from benchmarks.tables import number, table
from tests.clients.wires import sdks

_ROUNDS_A_TURN = 10


class ContextSizes(NamedTuple):
    #: How many are tried of the first needs, and of the fresh ones.
    needs: int = 30
    rounds: int = 1_000
    result_chars: int = 10_000
    window: int = 128_000
    facts: int = 50
    #: The cost of a search is set against that in a tenth as many.
    turns: int = 10_000


def _check(request: Received) -> None:
    """Raises unless the vendor's own SDK would have let this request be written."""
    is_chat = request.wire == "openai-chat"
    sdks.validate(request.wire, sdks.without_extensions(request.json) if is_chat else request.json)


def _filler(chars: int) -> str:
    return "".join(words(chars // 4))[:chars]


async def tools_on_demand(wire: str, sizes: ContextSizes) -> Figures:
    """The size of a request with 150 tools, and how often a search loads the one that is needed."""

    def greet(request: Received) -> Step:
        return Say("Hello.", usage=Usage(len(request.body) // 4, 2))  # The tools count too.

    deferred, found = catalogue(defer=True), set()
    async with open_fault_server(default=greet) as server, server.client(wire) as client:
        for tools in catalogue(defer=False), deferred:
            await BareLoop(client, tools=tools).turn("Hello")
        whole, before = (len(request.body) for request in server.requests)
        after = 0
        for need, name in [*NEEDS.items()][: sizes.needs] + [*FRESH_NEEDS.items()][: sizes.needs]:
            server.add(Call("find_tools", {"query": need}))
            await BareLoop(client, tools=deferred).turn(need)
            last = server.requests[-1]
            expect("at most five tools loaded", len(last.tools) <= 1 + 5, True)
            if name in last.tools:
                found.add(need)
            after = max(after, len(last.body))
    for request in server.requests:
        _check(request)
    return {
        "% of the size with all 150 tools": 100 * before / whole,
        "% of it after a search, at most": 100 * after / whole,
        f"First needs of {sizes.needs} whose tool was found": len(found & NEEDS.keys()),
        f"Fresh needs of {sizes.needs} whose tool was found": len(found & FRESH_NEEDS.keys()),
    }


async def _long_run(wire: str, sizes: ContextSizes) -> tuple[float, int]:
    """The percentage of the prompts that a cache can serve, and the requests for a summary."""
    cache, filler = PrefixCache(), _filler(sizes.result_chars)
    rounds = summaries = 0

    def step(request: Received) -> Step:
        nonlocal rounds, summaries
        server.requests.clear()  # Together they would take gigabytes.
        breaks = cache.breaks
        cache.add(request)
        if cache.breaks > breaks or not request.tools:  # The others only add one more round.
            _check(request)
        if not request.tools:
            summaries += 1
            return Say(_filler(sizes.window // 50))
        rounds += 1
        if rounds % _ROUNDS_A_TURN:
            return Say(Call(TOOL, {"n": rounds}), reasoning="Another record would help.")
        return Say(_filler(500), reasoning="That is enough.")

    async def lookup(n: int) -> str:
        """Look up the record with this number."""
        return f"Record {n}: {filler}"

    async with open_fault_server(default=step) as server, server.client(wire) as client:
        loop = BareLoop(client, tools=[lookup], compactor=Summarizer(context_window=sizes.window))
        while rounds < sizes.rounds:
            await loop.turn(f"What do the records from {rounds} on say?")
    expect("any compaction", cache.breaks > 0, True)
    return cache.percent_served, summaries


async def large_results(wire: str, sizes: ContextSizes) -> Figures:
    served, summaries = await _long_run(wire, sizes)
    with mock.patch("bareloop.compaction.compactors.cleared", return_value=None):
        served_without, summaries_without = await _long_run(wire, sizes)
    return {
        "% that a cache can serve": served,
        "The same without clearing": served_without,
        "Requests for a summary": summaries,
        "As many without clearing": summaries_without,
    }


async def planted_facts(wire: str, sizes: ContextSizes) -> Figures:
    """Each fact is in the middle of a result, and every fifth result is too large to be sent."""

    def fact(n: int) -> str:
        return f"The code of vault {n} is {n * 7919 + 100_003}."

    async def lookup(n: int) -> str:
        """Look up the record with this number."""
        half = _filler(2_000 if n % 5 else 200_000)
        return f"{half} {fact(n) if n < sizes.facts else ''} {half}"

    def step(request: Received) -> Step:
        _check(request)
        if not request.tools:
            return "Nothing happened."  # A summary.
        last = request.messages[-1]
        return "Done." if last.tool_results else Call(*json.loads(last.text.splitlines()[-1]))

    async def call(loop: BareLoop, name: str, **arguments: object) -> str:
        output = await loop.turn(f"Call this:\n{json.dumps([name, arguments])}")
        return output.tool_results[0].text

    async def count_found(loop: BareLoop) -> int:
        found = 0
        for n in range(sizes.facts):
            expect("a fact still in the context", fact(n) in repr(loop.history), False)
            found += fact(n) in await call(loop, "search_past", pattern=f"code of vault {n} ")
        return found

    figures: Figures = {}
    compactor = Summarizer(context_window=8_000)
    with tempfile.TemporaryDirectory() as folder:
        async with open_fault_server(default=step) as server, server.client(wire) as client:
            for when in "found", "found after a restart":
                async with open_store(Path(folder, "db")) as store, store.open("chat") as journal:
                    loop = BareLoop(
                        client,
                        tools=[lookup],
                        plugins=[Recall()],
                        compactor=compactor,
                        journal=journal,
                    )
                    # Later results push the earlier ones, and any hits, out of the context.
                    for n in range(sizes.facts if loop.history else 0, sizes.facts + 10):
                        await call(loop, TOOL, n=n)
                    figures[f"Facts of {sizes.facts} {when}"] = await count_found(loop)
    return figures


async def _timed_search(loop: BareLoop, client: ScriptedClient) -> tuple[float, float]:
    """The CPU seconds of a search that reads all, and the most that another task waited for."""
    longest = 0.0

    async def bystander() -> None:
        nonlocal longest
        while True:
            start = time.process_time()
            await trio.sleep(0.001)
            longest = max(longest, time.process_time() - start)

    client.add(Call("search_past", {"pattern": r"question 0\b"}))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bystander)
        start = time.process_time()
        output = await loop.turn("What did I ask first?")
        spent = time.process_time() - start
        nursery.cancel_scope.cancel()
    expect("the first turn found", "Question 0." in output.tool_results[0].text, True)
    return spent, longest


async def search_cost(sizes: ContextSizes, *, stored: bool) -> Figures:
    """No wire takes part in a search, so this is measured on a scripted client."""
    client, figures, done = ScriptedClient(default=_filler(500)), {}, 0
    compactor = Summarizer(context_window=8_000)
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(Path(folder, "db")) as store, store.open("chat") as journal:
            loop = BareLoop(
                client, plugins=[Recall()], compactor=compactor, journal=journal if stored else None
            )
            for turns in sizes.turns // 10, sizes.turns:
                for n in range(done, turns):
                    await loop.turn(f"Question {n}.")
                    client.requests.clear()
                done = turns
                samples = [await _timed_search(loop, client) for _ in range(3)]
                spent, waits = zip(*samples, strict=True)
                figures[f"µs of CPU per turn, at {turns:,}"] = 1e6 * sorted(spent)[1] / turns
            figures["Longest wait of another task, ms"] = 1e3 * sorted(waits)[1]
            gc.disable()  # Its pauses depend on all else that the process holds.
            try:
                _, wait = await _timed_search(loop, client)
            finally:
                gc.enable()
    return figures | {"The same without garbage collection": 1e3 * wait}


async def on_wire(wire: str, sizes: ContextSizes) -> Figures:
    return {
        **await tools_on_demand(wire, sizes),
        **await large_results(wire, sizes),
        **await planted_facts(wire, sizes),
    }


def _table(columns: dict[str, Figures]) -> str:
    names = next(iter(columns.values()))
    rows = [[name, *(number(each[name]) for each in columns.values())] for name in names]
    return table(["", *columns], rows)


async def main() -> None:
    sizes = ContextSizes()
    wires = "openai-chat", *WIRES
    print(_table({f"`{wire}`": await on_wire(wire, sizes) for wire in wires}), end="\n\n")
    places = {"In SQLite": True, "In memory": False}
    print(_table({name: await search_cost(sizes, stored=it) for name, it in places.items()}))


if __name__ == "__main__":
    trio.run(main)
