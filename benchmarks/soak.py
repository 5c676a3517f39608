"""Many turns with faults, cancels and suspensions: on one loop, and on runners that restart."""

import logging
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack

import trio

from bareloop import (
    ApiClient,
    AttemptDiscarded,
    BareLoop,
    Compacted,
    Event,
    EventStream,
    Journal,
    Runner,
    Store,
    StreamHandler,
    SubmittedTurn,
    Summarizer,
    Suspend,
    TextDelta,
    ToolCall,
    TurnCancelled,
    open_runner,
    open_store,
)
from benchmarks.bench import Bench, Figures
from benchmarks.gauges import open_files, resident_kib
from benchmarks.orders import RESULT, Order, Reader, expect
from benchmarks.runner import open_server
from benchmarks.subjects.bareloop import connect

_FAULTS = ("reset", "cut", "throttled")
_CYCLE = (
    *("text", "tool", "cancel-text", "tool", "cancel-tool", "text", *_FAULTS, "tool", "suspend"),
    *("runner tool", "runner reset", "runner suspend", "runner restart"),
)
_DELTAS = Order().deltas
_WINDOW = 4000
_TURNS_A_CONVERSATION = 150


class _Text(Reader):
    """What a reader of events is left with."""

    def take(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.read(event.text)
        elif isinstance(event, AttemptDiscarded):
            self.deltas = self.characters = 0


class _Soak:
    def __init__(self, client: ApiClient) -> None:
        self.seen = Counter[str]()
        self._client = client

    def new_loop(self, journal: Journal) -> BareLoop:
        async def lookup(n: int) -> str:
            """Look up the record with this number."""
            if n == 1:
                loop.cancel()
                await trio.sleep_forever()
            return RESULT

        async def approve(call: ToolCall) -> bool | Suspend:
            return Suspend() if "2" in call.arguments else True

        loop = BareLoop(
            self._client,
            tools=[lookup],
            approve=approve,
            stream_handler=StreamHandler(backoff=0),
            compactor=Summarizer(context_window=_WINDOW),
            journal=journal,
            on_event=self._count,
        )
        return loop

    def _count(self, event: Event) -> None:
        if isinstance(event, Compacted):
            self.seen["compactions"] += 1
        elif isinstance(event, AttemptDiscarded):
            self.seen["faults"] += 1

    async def on_loop(self, loop: BareLoop, kind: str, number: int) -> None:
        prompt: str | None = f"{kind} {number}"
        if kind == "suspend":
            [call] = (await loop.turn(prompt)).pending
            await loop.resolve(call.id, True)
            self.seen["suspensions"] += 1
            prompt = None
        reader, faults, cancelled = _Text(), self.seen["faults"], False
        events: EventStream[None]
        try:
            async with loop.turn_stream(prompt) as events:
                async for event in events:
                    reader.take(event)
                    if kind == "cancel-text" and reader.deltas == _DELTAS:
                        loop.cancel()
        except TurnCancelled:
            cancelled = True
        outcomes = {"tool": ["ok"], "suspend": ["ok"], "cancel-tool": ["interrupted"]}.get(kind, [])
        expect("tool results", [each.outcome for each in events.output.tool_results], outcomes)
        expect("a cancel", cancelled, kind.startswith("cancel"))
        expect("retries", self.seen["faults"] - faults, int(kind in _FAULTS))
        reader.check(0 if kind == "cancel-tool" else _DELTAS, events.output.text)
        self.seen["cancels"] += cancelled

    async def on_runner(self, runner: Runner, kind: str, number: int) -> None:
        name = f"chat-{number // _TURNS_A_CONVERSATION}"
        turn = await runner.submit(name, f"{kind} {number}")
        if kind == "suspend":
            [call] = (await turn.output()).pending
            turn = await runner.resolve(name, call.id, True)
            self.seen["suspensions"] += 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._glance, turn)
            await self._watch(turn)
        await self._watch(turn)  # One that comes too late is told from the journal.

    async def restart(self, store: Store, number: int) -> None:
        """Close a runner in the middle of a reply, and have the next one finish the turn."""
        name = f"chat-{number // _TURNS_A_CONVERSATION}"
        async with open_runner(store, self.new_loop) as runner:
            await self._glance(turn := await runner.submit(name, f"cancel-text {number}"))
        async with open_runner(store, self.new_loop) as runner:
            await self._watch(runner.find(name, turn.turn_id))
        self.seen["restarts"] += 1

    async def _glance(self, turn: SubmittedTurn) -> None:
        async with turn.watch() as events:
            while not isinstance(await anext(events), TextDelta):
                pass
        self.seen["watchers"] += 1

    async def _watch(self, turn: SubmittedTurn) -> None:
        reader = _Text()
        async with turn.watch() as events:
            async for event in events:
                reader.take(event)
        reader.deltas = _DELTAS  # A watcher may get them merged.
        reader.check(_DELTAS, (await turn.output()).text)
        self.seen["watchers"] += 1


def _yardstick() -> float:
    """The CPU time of fixed work, which shows how far the machine's own speed drifts."""
    start = time.process_time()
    sorted(map(str, range(500)))
    return time.process_time() - start


async def soak(bench: Bench) -> Figures:
    async def turn(number: int) -> None:
        match _CYCLE[number % len(_CYCLE)].split():
            case "runner", "restart":
                await work.restart(other_store, number)
            case "runner", kind:
                await work.on_runner(runner, kind, number)
            case [kind]:
                await work.on_loop(loop, kind, number)

    logging.getLogger("bareloop.retries").setLevel(logging.ERROR)
    count, figures = bench.sizes.soak // 10, {}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        url = stack.enter_context(open_server("soak_server"))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        work = _Soak(await enter(connect(f"{url}/v1")))
        store, other_store = [await enter(open_store(f"{folder}/{n}.db")) for n in (1, 2)]
        loop = work.new_loop(await enter(store.open("soak")))
        runner = await enter(open_runner(store, work.new_loop))
        for tenth in range(1, 11):
            bench.ready()
            start, yardstick = time.process_time(), 0.0
            for number in range((tenth - 1) * count, tenth * count):
                await turn(number)
                yardstick += _yardstick()
            spent = time.process_time() - start - yardstick
            if tenth in (2, 10):
                figures[f"ms in tenth {tenth}"] = spent / count * 1e3
                figures[f"yardstick µs in tenth {tenth}"] = yardstick / count * 1e6
                figures[f"MiB in tenth {tenth}"] = resident_kib() / 1024
                figures[f"files in tenth {tenth}"] = open_files()
            if count >= 100:
                print(f"  soak: {tenth * count:,} turns", file=sys.stderr)
    expect("any compaction", work.seen["compactions"] > 0, True)
    return figures | work.seen
