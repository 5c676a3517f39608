"""Turns that get a hostile reply. Their cost must grow no faster than the reply."""

import math
import time
from typing import Any

from bareloop import ApiError, BareLoop, StreamHandler, TurnCancelled
from benchmarks.bench import Bench, Figures
from benchmarks.hostile import HOSTILE
from benchmarks.orders import Order, expect
from benchmarks.subjects.bareloop import connect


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


async def hostile(bench: Bench) -> Figures:
    """Milliseconds of CPU for each hostile reply, at a tenth of its size and at all of it."""
    full = bench.sizes.hostility
    figures: Figures = {}
    async with connect(f"{bench.url}/openai-chat/v1") as client:
        for name in HOSTILE:
            for size, percent in ("a tenth", math.ceil(full / 10)), ("full", full):
                start = time.process_time()
                await suffer(hostile_loop(client), name, percent)
                figures[f"{name}, {size}"] = (time.process_time() - start) * 1e3
    return figures
