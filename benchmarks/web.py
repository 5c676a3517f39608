"""What the web app costs: `python -m benchmarks.web`, or with `--quick` just to try it.

The model is the mock provider, over HTTP, and the store is a SQLite file. Every watcher checks
that it got the whole text.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median, quantiles
from typing import Any

import httpx
import trio

from bareloop import (
    BareLoop,
    Emit,
    Journal,
    Message,
    Reply,
    Request,
    SlidingWindow,
    StopReason,
    Usage,
    open_runner,
    open_store,
)
from bareloop.integrations.web import serve
from benchmarks.orders import Order, expect, words
from benchmarks.tables import number, table

_chats = itertools.count()


@contextlib.contextmanager
def _child(module: str, *arguments: str) -> Iterator[int]:
    """Gives the port that it prints."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.kill()


async def _request(
    port: int, line: str, body: object = None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body)
    head = "host: localhost\r\ncontent-type: application/json\r\nconnection: close"
    writer.write(f"{line} HTTP/1.1\r\n{head}\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode())
    expect("the status", (await reader.readuntil(b"\r\n\r\n"))[9:12], b"200")
    return reader, writer


async def _gauges(port: int) -> Any:
    reader, writer = await _request(port, "GET /gauges")
    with contextlib.closing(writer):
        return json.loads(await reader.read())


async def _watch(port: int, order: Order, still_open: contextlib.ExitStack) -> int:
    """Ask in a new chat, and count the events in which the text comes."""
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": order.prompt}]}
    body = {"id": str(next(_chats)), "messages": [message]}
    reader, writer = await _request(port, "POST /api/chat", body)
    still_open.callback(writer.close)
    whole, text, events = "".join(words(order.deltas)), "", 0
    async for line in reader:
        if line.startswith(b"data: {") and (event := json.loads(line[6:]))["type"] == "text-delta":
            text, events = text + event["delta"], events + 1
        if order.then == "hold" and text == whole:
            break
    expect("the text", text, whole)
    return events


async def _load(port: int, order: Order, chats: int) -> tuple[float, float, int]:
    """The seconds of CPU, the KiB that are held at the end, and the events."""
    with contextlib.ExitStack() as still_open:
        before = await _gauges(port)
        events = await asyncio.gather(*(_watch(port, order, still_open) for _ in range(chats)))
        after = await _gauges(port)
    return after["cpu_before"] - before["cpu_after"], after["kib"] - before["kib"], sum(events)


async def _measure(port: int, quick: bool) -> tuple[float, float, float]:
    await _load(port, Order(), 5)
    # Paced as a model is, since deltas that come faster than they can be sent are merged.
    chats, deltas = (10, 100) if quick else (20, 400)
    cpu, _, events = await _load(port, Order(deltas, gap_ms=20), chats)
    held = 50 if quick else 1000
    _, kib, _ = await _load(port, Order(100, then="hold"), held)
    return cpu / (chats * deltas) * 1e6, events / (chats * deltas), kib / held


class _Stopwatch:
    """A model that notes when it is asked."""

    asked = 0.0

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        self.asked = time.perf_counter()
        return Reply(Message("assistant", "Yes."), StopReason.END_TURN, Usage())


async def _submit_delays(path: str, count: int) -> list[float]:
    model, delays = _Stopwatch(), []
    async with (
        open_store(path) as store,
        open_runner(store, lambda journal: BareLoop(model, journal=journal)) as runner,
    ):
        for n in range(count):
            began = time.perf_counter()
            await (await runner.submit(f"chat-{n // 10}", "Is it?")).output()
            delays.append((model.asked - began) * 1000)
    return delays


async def _long_chat(path: str, turns: int, samples: int) -> tuple[float, float, float]:
    """The ms to send a message and to load the page, and the longest stall of other tasks."""
    model, sends, loads, stalls = _Stopwatch(), [], [], [0.0]

    def make_loop(journal: Journal) -> BareLoop:
        return BareLoop(model, journal=journal, compactor=SlidingWindow(context_window=1500))

    async def notice_stalls() -> None:
        while True:
            began = time.perf_counter()
            await trio.sleep(0.001)
            stalls.append(time.perf_counter() - began)

    async with open_store(path) as store, open_runner(store, make_loop) as runner:
        async with store.open("c") as journal:
            loop = make_loop(journal)
            for n in range(turns):
                await loop.turn(f"Question {n}: is it so, as you said that it would be?")
        async with trio.open_nursery() as nursery:
            url = await nursery.start(functools.partial(serve, runner, port=0))
            async with httpx.AsyncClient(base_url=url, trust_env=False) as browser:
                for n in range(samples):
                    message = {
                        "id": f"m{n}",
                        "role": "user",
                        "parts": [{"type": "text", "text": "?"}],
                    }
                    began = time.perf_counter()
                    answer = await browser.post("api/chat", json={"id": "c", "message": message})
                    sends.append(time.perf_counter() - began)
                    expect("a whole answer", '"finishReason":"stop"' in answer.text, True)
                await browser.get("api/page/c/view")  # The first one imports and builds a parser.
                nursery.start_soon(notice_stalls)
                for _ in range(samples):
                    began = time.perf_counter()
                    view = await browser.get("api/page/c/view")
                    loads.append(time.perf_counter() - began)
                    expect("the last turn", view.json()["turns"][-1]["number"], turns + samples - 1)
            nursery.cancel_scope.cancel()
    return median(sends) * 1000, median(loads) * 1000, max(stalls) * 1000


def long_chats(quick: bool) -> None:
    sizes, samples = ((20, 60), 3) if quick else ((100, 10_000), 50)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (trio.run(_long_chat, f"{folder}/{n}.db", n, samples) for n in sizes)
    names = "Send a message", "Load the page", "Longest stall during a load"
    rows = [
        [name, f"{number(one)} ms", f"{number(other)} ms", f"{other / one:.2f}x"]
        for name, one, other in zip(names, short, long, strict=True)
    ]
    print(table(["", *(f"At {n:,} turns" for n in sizes), "Ratio (target 2x)"], rows))


def main(quick: bool) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard % 2**63)), hard))
    rows = []
    with tempfile.TemporaryDirectory() as folder, _child("server") as provider:
        base_url = f"http://127.0.0.1:{provider}/openai-chat"
        for server in "hypercorn", "uvicorn":
            least = None
            for subject in "relay", "bareloop":
                path = f"{folder}/{server}-{subject}.db"
                with _child("web_server", server, subject, base_url, path) as port:
                    micros, unmerged, kib = asyncio.run(_measure(port, quick))
                least = least or micros
                cpu = f"{number(micros)} µs", f"{micros / least:.2f}x", f"{unmerged:.0%}"
                rows.append([server, subject, *cpu, f"{number(kib)} KiB"])
        delays = trio.run(_submit_delays, f"{folder}/submit.db", 20 if quick else 500)
    head = ["Server", "App", "CPU per delta", "To the relay (target 2x)", "Events per delta"]
    print(table([*head, "Memory per watched chat (target 150)"], rows), end="\n\n")
    usual, worst = number(median(delays)), number(quantiles(delays, n=100, method="inclusive")[-1])
    print(f"From submit to the model's request (target 20 ms): median {usual} ms, p99 {worst} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.web", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="sizes too small to mean anything")
    parser.add_argument("--long-chats", action="store_true", help="only the cost of a long past")
    args = parser.parse_args()
    if not args.long_chats:
        main(args.quick)
        print()
    long_chats(args.quick)
