"""One loop with a journal and a `Summarizer`, through many turns with faults and cancels."""

import logging
import sys
import tempfile
import time
from collections import Counter

import trio

from bareloop import (
    AttemptDiscarded,
    BareLoop,
    Compacted,
    EventStream,
    StreamHandler,
    Summarizer,
    TextDelta,
    TurnCancelled,
    open_client,
    open_store,
)
from benchmarks.bench import Bench, Figures
from benchmarks.gauges import open_files, resident_kib
from benchmarks.orders import KEY, MODEL, RESULT, Order, Reader, expect
from benchmarks.runner import open_server

_FAULTS = ("reset", "cut", "throttled")
_CYCLE = ("text", "tool", "cancel-text", "tool", "cancel-tool", "text", *_FAULTS, "tool")
_DELTAS = Order().deltas
_WINDOW = 4000


async def _turn(loop: BareLoop, kind: str, number: int, seen: Counter[str]) -> None:
    reader, retries, cancelled = Reader(), 0, False
    events: EventStream[None]
    try:
        async with loop.turn_stream(f"{kind} {number}") as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    reader.read(event.text)
                    if kind == "cancel-text" and reader.deltas == _DELTAS:
                        loop.cancel()
                elif isinstance(event, AttemptDiscarded):
                    reader, retries = Reader(), retries + 1
                elif isinstance(event, Compacted):
                    seen["compactions"] += 1
    except TurnCancelled:
        cancelled = True
    outcomes = {"tool": ["ok"], "cancel-tool": ["interrupted"]}.get(kind, [])
    expect("tool results", [each.outcome for each in events.output.tool_results], outcomes)
    expect("a cancel", cancelled, kind.startswith("cancel"))
    expect("retries", retries, int(kind in _FAULTS))
    reader.check(0 if kind == "cancel-tool" else _DELTAS, events.output.text)
    seen.update(faults=retries, cancels=cancelled)


def _yardstick() -> float:
    """The CPU time of fixed work, which shows how far the machine's own speed drifts."""
    start = time.process_time()
    sorted(map(str, range(500)))
    return time.process_time() - start


async def soak(bench: Bench) -> Figures:
    async def lookup(n: int) -> str:
        """Look up the record with this number."""
        if n:
            loop.cancel()
            await trio.sleep_forever()
        return RESULT

    logging.getLogger("bareloop.retries").setLevel(logging.ERROR)
    count, seen, figures = bench.sizes.soak // 10, Counter[str](), {}
    with open_server("soak_server") as url, tempfile.TemporaryDirectory() as folder:
        async with (
            open_client(f"openai-chat:{MODEL}", base_url=f"{url}/v1", api_key=KEY) as client,
            open_store(f"{folder}/soak.db") as store,
            store.open("soak") as journal,
        ):
            loop = BareLoop(
                client,
                tools=[lookup],
                stream_handler=StreamHandler(backoff=0),
                compactor=Summarizer(context_window=_WINDOW),
                journal=journal,
            )
            for tenth in range(1, 11):
                bench.ready()
                start, yardstick = time.process_time(), 0.0
                for number in range((tenth - 1) * count, tenth * count):
                    await _turn(loop, _CYCLE[number % len(_CYCLE)], number, seen)
                    yardstick += _yardstick()
                spent = time.process_time() - start - yardstick
                if tenth in (2, 10):
                    figures[f"ms in tenth {tenth}"] = spent / count * 1e3
                    figures[f"yardstick µs in tenth {tenth}"] = yardstick / count * 1e6
                    figures[f"MiB in tenth {tenth}"] = resident_kib() / 1024
                    figures[f"files in tenth {tenth}"] = open_files()
                if count >= 100:
                    print(f"  soak: {tenth * count:,} turns", file=sys.stderr)
    expect("any compaction", seen["compactions"] > 0, True)
    return figures | seen
