"""What a workload is given: one subject, with the means to run checked turns on it."""

import importlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import ByteStream, TaskGroup
from anyio.streams.tls import TLSStream

from benchmarks.orders import RESULT, TOOL, Order, Reader, expect
from benchmarks.sizes import Sizes
from benchmarks.subjects import Subject, Turn

Figures = dict[str, float]
_WAVE = 50


@dataclass
class Agent:
    turn: Turn = field(init=False)
    #: The argument, CPU time and wall time of each tool call in the latest turn that made any.
    calls: list[tuple[int, float, float]] = field(default_factory=list)

    def tool(self, name: str) -> Any:
        async def lookup(n: int) -> str:
            """Look up the record with this number."""
            self.calls.append((n, time.process_time(), time.perf_counter()))
            return RESULT

        lookup.__name__ = lookup.__qualname__ = name
        return lookup

    async def run(self, order: Order, reader: Reader | None = None) -> float:
        """Run a turn and check that all of it arrived. Returns its CPU time, less the check's."""
        reader = reader or Reader()
        if order.rounds:
            self.calls.clear()
        start = time.process_time()
        text = await self.turn(order.prompt, reader)
        spent = time.process_time() - start
        reader.check(order.deltas, text)
        if order.rounds:
            numbers = sorted(n for n, _, _ in self.calls)
            expect("tool calls", numbers, list(range(order.rounds * order.calls)))
        return spent

    async def hold(self, tasks: TaskGroup, count: int) -> list[Reader]:
        """Start turns, and wait until each has read some deltas and stalled."""
        order = Order(then="hold")
        return await start_in_waves(
            count, order.deltas, lambda reader: tasks.start_soon(self.run, order, reader)
        )


async def start_in_waves(
    count: int, deltas: int, start: Callable[[Reader], object]
) -> list[Reader]:
    """Wait until each reader has had `deltas`. Waves keep within the server's listen queue."""
    readers: list[Reader] = []
    arrived = anyio.Semaphore(0)

    def on_delta(reader: Reader) -> None:
        if reader.deltas == deltas:
            arrived.release()

    while wave := min(_WAVE, count - len(readers)):
        for _ in range(wave):
            readers.append(Reader(on_delta))
            start(readers[-1])
        for _ in range(wave):
            await arrived.acquire()
    return readers


@dataclass
class Bench:
    subject: Subject
    url: str
    sizes: Sizes
    #: Called when a workload has set itself up. A profile covers what follows the last call.
    ready: Callable[[], object] = lambda: None

    @asynccontextmanager
    async def open(self, tools: int = 1) -> AsyncIterator[Agent]:
        """The subject, warmed up: its lazy imports are done and a connection is open."""
        subject, agent = self.subject, Agent()
        module = importlib.import_module(f"benchmarks.subjects.{subject.module}")
        functions = [agent.tool(f"{TOOL}{number or ''}") for number in range(tools)]
        options = (subject.wire, subject.extra) if subject.module == "bareloop" else ()
        base_url = f"{self.url}/{subject.wire}/v1"
        async with module.open_agent(base_url, functions, *options) as agent.turn:
            for _ in range(2):
                await agent.run(Order(deltas=200, rounds=3 * (subject.wire == "openai-chat")))
            self.ready()
            yield agent

    async def release(self) -> None:
        """Let the stalled replies end. Not by way of the subject, whose pool may be full."""
        body, port = Order(then="release").prompt, int(self.url.rpartition(":")[2])
        stream: ByteStream = await anyio.connect_tcp("127.0.0.1", port)
        if self.url.startswith("https"):
            stream = await TLSStream.wrap(stream, hostname="127.0.0.1", standard_compatible=False)
        async with stream:
            await stream.send(
                f"POST / HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
            )
