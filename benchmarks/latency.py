"""Workloads for how soon things happen, for the subjects that run on trio."""

import gc
import time
from contextlib import AsyncExitStack
from statistics import median, quantiles

import trio

from benchmarks.bench import Agent, Bench, Figures, start_in_waves
from benchmarks.gauges import Collector, open_files
from benchmarks.orders import Order, Reader, expect, words

_STALLED = Order(then="hold")
_SLOW = Order(deltas=3600, gap_ms=1000)


async def _cancel_one(agent: Agent) -> float:
    """Milliseconds from `cancel()` in another task until the reader has left the turn."""

    async def cancel() -> None:
        await stalled.wait()
        await trio.sleep(0.001)  # So that the turn is parked on its socket.
        asked.append(time.perf_counter())
        reader.cancel()

    stalled = trio.Event()
    asked: list[float] = []
    reader = Reader(lambda reader: stalled.set() if reader.deltas == _STALLED.deltas else None)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        text = await agent.turn(_STALLED.prompt, reader)
        waited = time.perf_counter() - asked[0]
    reader.check(_STALLED.deltas, text)
    return waited * 1e3


async def cancel(bench: Bench) -> Figures:
    async def stream_slowly(reader: Reader) -> None:
        text = await agent.turn(_SLOW.prompt, reader)
        # A cancel drops the deltas that were still unread, but the text has them.
        expect("the text so far", text[: reader.characters], "".join(words(reader.deltas)))

    async with bench.open() as agent, trio.open_nursery() as nursery:
        idle = [await _cancel_one(agent) for _ in range(bench.sizes.cancels)]
        others = await start_in_waves(
            bench.sizes.streams, 1, lambda reader: nursery.start_soon(stream_slowly, reader)
        )
        busy = [await _cancel_one(agent) for _ in range(bench.sizes.cancels)]
        expect("turns still streaming", len(nursery.child_tasks), bench.sizes.streams)
        for reader in others:
            reader.cancel()
    return {
        "median ms": median(idle),
        "busy median ms": median(busy),
        "busy p99 ms": quantiles(busy, n=100, method="inclusive")[-1],
    }


async def cancel_all(bench: Bench) -> Figures:
    async def stall(reader: Reader) -> None:
        texts[reader] = await agent.turn(_STALLED.prompt, reader)

    texts: dict[Reader, str] = {}
    async with bench.open() as agent, AsyncExitStack() as stack:
        files = open_files()
        async with trio.open_nursery() as nursery:
            readers = await start_in_waves(
                bench.sizes.streams, _STALLED.deltas, lambda r: nursery.start_soon(stall, r)
            )
            gc.collect()  # Or the cancel may pay for a collection that the setting up made due.
            bench.ready()
            collector, start = stack.enter_context(Collector()), time.process_time()
            for reader in readers:
                reader.cancel()
        spent = time.process_time() - start
        expect("sockets left open", max(open_files() - files, 0), 0)
    for reader in readers:
        reader.check(_STALLED.deltas, texts[reader])
    return {"ms": spent * 1e3, "ms in the collector": collector.seconds * 1e3}


async def fairness(bench: Bench) -> Figures:
    """The most CPU time that a burst takes while another task is ready to run."""

    longest, order, reader = 0.0, Order(bench.sizes.burst), Reader()

    async def bystander() -> None:
        nonlocal longest
        while True:
            start = time.process_time()
            await trio.lowlevel.checkpoint()
            longest = max(longest, time.process_time() - start)

    async with bench.open() as agent, trio.open_nursery() as nursery:
        nursery.start_soon(bystander)
        text = await agent.turn(order.prompt, reader)
        await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    reader.check(order.deltas, text)
    return {"longest wait ms": longest * 1e3}
