"""Turns on Temporal: `python -m benchmarks.cluster` prints what they cost.

PostgreSQL, a Temporal dev server and the workers are real processes on loopback, with their
default settings. The client and the model, which answers at once, are in this one. Linux only.
"""

# The servers come from the tests, which are not typed.
# mypy: allow-untyped-calls

import itertools
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from bareloop import Runner, SubmittedTurn, TextDelta, TurnCancelled, open_store
from bareloop.integrations.temporal import open_temporal
from bareloop.testing import FaultServer, Say, Stall, open_fault_server
from benchmarks.tables import number, table
from tests.integrations.temporal.servers import Workers, run_temporal
from tests.postgres import run_postgres, sql

CANCELS = 25
CONVERSATIONS, SECONDS = 8, 10
OPEN_TURNS = 60

_PROMPT, _REPLY = "word " * 40, Say(*["word "] * 200)


class Bench:
    def __init__(
        self, temporal: Runner, model: FaultServer, workers: Any, url: str, server: int
    ) -> None:
        self._temporal, self._model, self._workers = temporal, model, workers
        self._url, self._server = url, server
        self._names: Iterator[str] = (f"chat-{n}" for n in itertools.count())
        self.rows: list[Sequence[str]] = []

    async def run(self) -> None:
        await self._keep(1)
        await self._one_at_a_time()
        await self._first_request()
        await self._deltas()
        await self._open_turns()  # Early, or they would fit in memory that other turns have freed.
        await self._throughput("one worker")
        await self._keep(2)
        await self._throughput("two workers")
        await self._cancels()
        await self._takeover(signal.SIGKILL)
        await self._takeover(signal.SIGSTOP)

    async def _turn(self, name: str) -> None:
        await (await self._temporal.submit(name, _PROMPT)).output()

    async def _stalled_turn(self) -> SubmittedTurn:
        self._model.add(Say("Let me", then=Stall()))
        turn = await self._temporal.submit(next(self._names), _PROMPT)
        await self._model.wait_until_stalled()
        return turn

    async def _one_at_a_time(self) -> None:
        times = [await _timed(self._turn, next(self._names)) for _ in range(13)]
        self._report("A turn, from `submit` to `output`, with nothing else running", times[3:])
        [(size,)] = sql(self._url, "SELECT sum(octet_length(data)) FROM bareloop_records")
        self.rows.append(("Journal records for a turn", f"{size / len(times):,.0f} bytes"))

    async def _first_request(self) -> None:
        times = []
        for _ in range(15):
            count, start = len(self._model.requests), time.perf_counter()
            turn = await self._temporal.submit(next(self._names), _PROMPT)
            await self._model.wait_for_requests(count + 1)
            times.append(time.perf_counter() - start)
            await turn.output()
            await trio.sleep(0.2)
        self._report("From `submit` to the model's request", times)

    async def _deltas(self) -> None:
        """The worker's loop notes the time of each delta, on the clock that processes share."""
        name, seen = f"timed-{next(self._names)}", list[float]()
        self._model.add(Say(*["x"] * 100, gap=0.03))
        turn = await self._temporal.submit(name, _PROMPT)
        async with turn.watch() as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    seen += [time.monotonic()] * len(event.text)
        made = map(float, (self._workers.folder / f"{name}.notes").read_text().split())
        times = [there - here for here, there in zip(made, seen, strict=True)]
        self._report("A delta, from the worker's loop to a watcher in another process", times)

    async def _throughput(self, workers: str) -> None:
        count = 0

        async def converse(until: float) -> None:
            nonlocal count
            name = next(self._names)
            while time.monotonic() < until:
                await self._turn(name)
                count += 1

        cpu, start = self._cpu(), time.monotonic()
        async with trio.open_nursery() as nursery:
            for _ in range(CONVERSATIONS):
                nursery.start_soon(converse, start + SECONDS)
        rate = count / (time.monotonic() - start)
        self.rows.append((f"Turns per second, {workers}", number(rate)))
        if workers == "one worker":
            self._report_cpu("CPU for a turn", cpu, count)
        self._model.requests.clear()

    async def _open_turns(self) -> None:
        [worker] = self._workers.alive
        before = _resident_kib(worker.pid)
        self._model.add(*[Say("Let me", then=Stall())] * OPEN_TURNS)
        turns = [await self._temporal.submit(next(self._names), _PROMPT) for _ in range(OPEN_TURNS)]
        await self._model.wait_until_stalled(OPEN_TURNS)
        await trio.sleep(1)
        cpu = self._cpu()
        await trio.sleep(5)
        self._report_cpu("CPU for each second that a turn waits for its model", cpu, OPEN_TURNS * 5)
        each = (_resident_kib(worker.pid) - before) / OPEN_TURNS
        self.rows.append((f"Worker memory for each of {OPEN_TURNS} open turns", f"{each:.0f} KiB"))
        for turn in turns:
            await turn.cancel()
        for turn in turns:
            with suppress(TurnCancelled):
                await turn.output()

    async def _cancels(self) -> None:
        closed, returned = [], []

        async def watch() -> None:
            closed.append(await _timed(self._model.wait_until_idle))

        for _ in range(CANCELS):
            turn = await self._stalled_turn()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                returned.append(await _timed(turn.cancel))
            with suppress(TurnCancelled):
                await turn.output()
        self._report("Remote cancel, until the model sees its connection close", closed)
        self._report("Remote cancel, until `cancel` returns", returned)

    async def _takeover(self, how: signal.Signals) -> None:
        await self._keep(2)
        turn = await self._stalled_turn()
        await trio.sleep(1)  # Until its first heartbeat is in.
        requests = self._model.requests
        owner = self._workers.by_pid(int((requests[-1].system or "").split()[0]))
        owner.process.send_signal(how)
        took = await _timed(self._model.wait_for_requests, len(requests) + 1)
        await turn.output()
        owner.kill()
        what = f"Takeover, from {how.name} to the next worker's request, once"
        self.rows.append((what, f"{took:.1f} s"))

    async def _keep(self, count: int) -> None:
        await trio.to_thread.run_sync(self._workers.keep, count)

    def _cpu(self) -> dict[str, dict[int, float]]:
        backends = sql(self._url, "SELECT pid FROM pg_stat_activity WHERE pid != pg_backend_pid()")
        groups = {
            "worker": [each.pid for each in self._workers.alive],
            "Temporal": [self._server],
            "PostgreSQL": [pid for (pid,) in backends],
        }
        return {name: {pid: _cpu_seconds(pid) for pid in pids} for name, pids in groups.items()}

    def _report_cpu(self, what: str, before: dict[str, dict[int, float]], count: int) -> None:
        parts = []
        for name, after in self._cpu().items():
            spent = sum(max(now - before[name].get(pid, 0), 0) for pid, now in after.items())
            parts.append(f"{name} {number(spent * 1000 / count)} ms")
        self.rows.append((what, ", ".join(parts)))

    def _report(self, what: str, times: list[float]) -> None:
        middle, worst = (number(1000 * pick(times)) for pick in (statistics.median, max))
        self.rows.append((what, f"median {middle} ms, worst {worst} ms of {len(times)}"))


async def _timed(function: Callable[..., Awaitable[object]], *args: object) -> float:
    start = time.perf_counter()
    await function(*args)
    return time.perf_counter() - start


def _cpu_seconds(pid: int) -> float:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:  # One of PostgreSQL's short-lived helpers.
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _resident_kib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1024


async def _measure(folder: Path, url: str, server: Any) -> list[Sequence[str]]:
    async with (
        open_fault_server(default=_REPLY) as model,
        open_store(url) as store,
        open_temporal(store, address=server.address, namespace="default") as temporal,
    ):
        model_url = model.base_url("openai-chat")
        workers = Workers(folder, address=server.address, store=url, model_url=model_url)
        try:
            bench = Bench(temporal, model, workers, url, server.pid)
            with trio.fail_after(600):
                await bench.run()
            return bench.rows
        finally:
            workers.close()


def main() -> None:
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "PG"))]:
        del os.environ[name]
    load = os.getloadavg()[0]
    with (
        tempfile.TemporaryDirectory() as folder,
        run_postgres() as postgres,
        run_temporal() as server,
    ):
        rows = trio.run(_measure, Path(folder), postgres.new_database(), server)
    rows.append(("Machine", f"{os.cpu_count()} cores, load {load:.1f} at the start"))
    print(table(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
