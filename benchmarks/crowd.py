"""One hostile conversation among many ordinary ones."""

import time
from typing import Any

import trio

from bareloop import ApiError, BareLoop, StreamHandler, TurnCancelled
from benchmarks.bench import Bench, Figures, start_in_waves
from benchmarks.gauges import Collector
from benchmarks.hostile import HOSTILE
from benchmarks.orders import Order, Reader, expect, words
from benchmarks.subjects.bareloop import connect

_ORDINARY = Order(deltas=36_000, gap_ms=100)


def hostile_loop(client: Any) -> BareLoop:
    async def lookup(n: int) -> str:
        """Look up the record with this number."""
        return "found"

    async def stop() -> None:
        """Cancel the turn."""
        loop.cancel()

    async def save(text: str = "", rows: list[list[int]] | None = None) -> None:
        """Save a text or a table."""

    async def export(count: int) -> list[dict[str, object]]:
        """Give this many rows."""
        return [{"id": 7, "name": "A row"}] * count

    loop = BareLoop(client, tools=[lookup, stop, save, export], stream_handler=StreamHandler())
    return loop


async def suffer(loop: BareLoop, name: str, percent: int) -> None:
    """Run a turn that begins with this reply, and check how it ends."""
    try:
        output = await loop.turn(Order(percent, then=name).prompt)
        endings = {str(each.outcome) for each in output.tool_results} or {output.stop_reason}
    except TurnCancelled:
        endings = {"cancelled"}
    except ApiError as error:
        endings = {str(error.code)}
    expect(f"the ending of {name}", endings, {HOSTILE[name].leads_to})


async def crowd(bench: Bench) -> Figures:
    """For each hostile reply, the most CPU time that passes while another task is due to run."""

    async def stream(reader: Reader) -> None:
        text = await agent.turn(_ORDINARY.prompt, reader)
        expect("the text so far", text[: reader.characters], "".join(words(reader.deltas)))

    async def bystander(name: str) -> None:
        with Collector() as collector:
            while True:
                start, collected = time.process_time(), collector.seconds
                await trio.sleep(0.001)
                wait = time.process_time() - start
                own = wait - (collector.seconds - collected)
                for figure, seconds in (name, wait), (f"{name} less gc", own):
                    figures[figure] = max(figures.get(figure, 0), seconds * 1e3)

    figures: Figures = {}
    async with (
        bench.open() as agent,
        connect(f"{bench.url}/openai-chat/v1") as client,
        trio.open_nursery() as ordinary,
    ):
        readers = await start_in_waves(
            bench.sizes.crowd, 1, lambda reader: ordinary.start_soon(stream, reader)
        )
        for name in HOSTILE:
            loop = hostile_loop(client)
            async with trio.open_nursery() as watch:
                watch.start_soon(bystander, name)
                await suffer(loop, name, bench.sizes.hostility)
                await trio.sleep(0.005)  # So that a stall at the very end counts too.
                watch.cancel_scope.cancel()
        expect("turns still streaming", len(ordinary.child_tasks), len(readers))
        for reader in readers:
            reader.cancel()
    return figures
