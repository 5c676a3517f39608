"""Workloads for CPU and memory. They use anyio, because the peers run on asyncio."""

import itertools
import time
from statistics import median

import anyio

from benchmarks.bench import Agent, Bench, Figures
from benchmarks.gauges import resident_kib
from benchmarks.orders import Order, Reader
from benchmarks.replies import TEXT

#: A round's cost is the median of this many rounds on either side of it.
_AROUND = 10


async def burst(bench: Bench) -> Figures:
    count = bench.sizes.burst
    async with bench.open() as agent:
        spent = await agent.run(Order(count))
    size = sum(len(event) for events in TEXT[bench.subject.wire](count) for event in events)
    return {"µs per delta": spent / count * 1e6, "ns per byte": spent / size * 1e9}


async def paced(bench: Bench) -> Figures:
    """Times the middle half of the deltas, when no stream is starting or ending."""
    streams, order = bench.sizes.paced_streams, Order(bench.sizes.paced_deltas, gap_ms=20)
    quarter = streams * order.deltas // 4
    marks: list[float] = []
    seen = 0

    def on_delta(_: Reader) -> None:
        nonlocal seen
        seen += 1
        if seen % quarter == 0:
            marks.append(time.process_time())

    async with bench.open() as agent, anyio.create_task_group() as tasks:
        for _ in range(streams):
            tasks.start_soon(agent.run, order, Reader(on_delta))
    return {"µs per delta": (marks[2] - marks[0]) / (2 * quarter) * 1e6}


def _round(agent: Agent, number: int, calls: int = 1) -> tuple[float, float]:
    """Milliseconds of CPU and of wall time, from one round's first call to the next round's."""
    marks = agent.calls[::calls][max(number - _AROUND - 1, 0) : number + _AROUND]
    steps = [(b[1] - a[1], b[2] - a[2]) for a, b in itertools.pairwise(marks)]
    return median(cpu for cpu, _ in steps) * 1e3, median(wall for _, wall in steps) * 1e3


async def rounds(bench: Bench) -> Figures:
    async with bench.open() as agent:
        await agent.run(Order(rounds=bench.sizes.round + _AROUND))
    cpu, wall = _round(agent, bench.sizes.round)
    return {"ms": cpu, "wall ms": wall, "ms in the first rounds": _round(agent, 1)[0]}


async def _memory(bench: Bench, count: int) -> Figures:
    async with bench.open() as agent, anyio.create_task_group() as tasks:
        before = resident_kib()
        await agent.hold(tasks, count)
        after = resident_kib()
        await bench.release()
    return {"KiB per stream": (after - before) / count}


async def memory(bench: Bench) -> Figures:
    return await _memory(bench, bench.sizes.streams)


async def memory_tenfold(bench: Bench) -> Figures:
    return await _memory(bench, 10 * bench.sizes.streams)


async def more_deltas(bench: Bench) -> Figures:
    count = bench.sizes.burst
    async with bench.open() as agent:
        few = median([await agent.run(Order(count)) for _ in range(3)])
        many = await agent.run(Order(10 * count))
    return {"µs at 1x": few / count * 1e6, "µs at 10x": many / count * 1e5}


async def more_history(bench: Bench) -> Figures:
    number = bench.sizes.history
    async with bench.open() as agent:
        await agent.run(Order(rounds=10 * number + _AROUND))
    return {"ms at 1x": _round(agent, number)[0], "ms at 10x": _round(agent, 10 * number)[0]}


async def more_tools(bench: Bench) -> Figures:
    figures = {}
    for times in (1, 10):
        async with bench.open(tools=times * bench.sizes.tools) as agent:
            await agent.run(Order(rounds=3 * _AROUND))
        figures[f"ms at {times}x"] = _round(agent, 2 * _AROUND)[0]
    return figures


async def more_calls(bench: Bench) -> Figures:
    figures = {}
    async with bench.open() as agent:
        for times in (1, 10):
            calls = times * bench.sizes.calls
            await agent.run(Order(rounds=_AROUND, calls=calls))
            figures[f"µs at {times}x"] = _round(agent, 1, calls)[0] / calls * 1e3
    return figures


async def more_turns(bench: Bench) -> Figures:
    """Turns that are all open at once, each on a new connection."""
    figures = {}
    for times in (1, 10):
        count = times * bench.sizes.turns
        async with bench.open() as agent:
            start = time.process_time()
            async with anyio.create_task_group() as tasks:
                await agent.hold(tasks, count)
                await bench.release()
            figures[f"ms at {times}x"] = (time.process_time() - start) / count * 1e3
    return figures
