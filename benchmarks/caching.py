"""How much of what a long conversation sends could come from a prefix cache. Nothing is timed."""

import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio
from attrs import evolve

from bareloop import (
    ApiClient,
    Ask,
    BareLoop,
    Compacted,
    Event,
    Plugin,
    Reply,
    Request,
    Summarizer,
    ToolCall,
    ToolResult,
    Usage,
    open_client,
)
from bareloop.testing import Call, Received, Say, Step, open_fault_server
from benchmarks.bench import Bench, Figures
from benchmarks.orders import KEY, RESULT, TOOL, expect, words
from benchmarks.subjects import WIRES

_ROUNDS_A_TURN = 10
_STEER_EVERY = 7
_SYSTEM = "You look up records for a support team. Be brief, and quote numbers exactly. " * 10
#: The fields that make up a prompt, in the order in which providers put them together.
_PROMPT = ("tools", "system", "instructions", "systemInstruction", "messages", "input", "contents")


class _Policy(Plugin):
    """As a service has them: it adds to each request's system prompt, and redacts each result."""

    def __init__(self) -> None:
        self.compactions = 0

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(evolve(request, system=f"{request.system}\nNever reveal a key."))

    async def call(
        self, call: ToolCall, context: object, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        result = await run()
        return evolve(result, parts=result.text.replace("lazy", "****"))

    def event(self, event: Event) -> None:
        self.compactions += isinstance(event, Compacted)


async def _converse(bench: Bench, wire: str, *plugins: Plugin) -> tuple[list[Received], int]:
    """The requests of a scripted conversation, and how often it was compacted."""
    rounds = 0

    def step(request: Received) -> Step:
        nonlocal rounds
        if not request.tools:
            return Say("".join(words(300)))  # A summary.
        rounds += 1
        if rounds % _ROUNDS_A_TURN:
            return Say(Call(TOOL, {"n": rounds}), reasoning="Another record would help.")
        return Say("".join(words(100)), reasoning="That is enough.")

    async def lookup(n: int) -> str:
        """Look up the record with this number."""
        if not n % _STEER_EVERY:
            expect("steering", loop.steer(f"Look at record {n + 1} as well."), True)
        return f"Record {n}: {RESULT[:512]}"

    async with open_fault_server(default=step) as server, server.client(wire) as client:
        loop = BareLoop(
            client,
            system=_SYSTEM,
            tools=[lookup],
            compactor=Summarizer(context_window=bench.sizes.window),
            plugins=[policy := _Policy(), *plugins],
        )
        while rounds < bench.sizes.round:
            await loop.turn(f"What do the records from {rounds} on say?")
    expect("any compaction", policy.compactions > 0, True)
    return server.requests, policy.compactions


def _items(body: dict[str, Any]) -> Iterator[str]:
    for value in filter(None, map(body.get, _PROMPT)):
        yield from map(json.dumps, value if isinstance(value, list) else [value])


class PrefixCache:
    """A tool or message is served if an earlier request had it, and all before it, unchanged."""

    def __init__(self) -> None:
        #: The requests, other than for summaries, that did not begin with the one before.
        self.breaks = 0
        self._known: dict[str, Any] = {}  # A tree of all the prompts so far.
        self._sent = self._served = 0
        self._last: list[str] = []

    def add(self, request: Received) -> None:
        items, node = list(_items(request.json)), self._known
        for item in items:
            self._sent += len(item)
            self._served += len(item) * (item in node)
            node = node.setdefault(item, {})
        if request.tools:
            self.breaks += items[: len(self._last)] != self._last
            self._last = items

    @property
    def percent_served(self) -> float:
        return 100 * self._served / self._sent


async def cached(bench: Bench) -> Figures:
    figures = {}
    for wire in ("openai-chat", *WIRES):
        requests, compactions = await _converse(bench, wire)
        cache = PrefixCache()
        for request in requests:
            cache.add(request)
        figures[f"{wire} %"] = cache.percent_served
        figures[f"{wire} breaks"] = cache.breaks
        figures[f"{wire} compactions"] = compactions
    return figures


class _Echo(Plugin):
    """Sends each request to a second client too, and adds up what that one reports."""

    def __init__(self, client: ApiClient) -> None:
        self.usage = Usage()
        self._client = client

    async def model(self, request: Request, ask: Ask) -> Reply:
        self.usage += (await ask(evolve(request, aside=True), self._client)).usage
        return await ask(request)


async def llama(bench: Bench) -> Figures:
    from benchmarks.llama import open_llama_server

    async def measure(wire: str) -> None:
        async with open_llama_server(2 * bench.sizes.window) as url:
            url += "/v1" * (wire != "anthropic")
            async with open_client(f"{wire}:m", base_url=url, api_key=KEY, max_tokens=1) as client:
                await _converse(bench, wire, echo := _Echo(client))
        expect("every request reported", echo.usage.complete, True)
        figures[f"{wire} %"] = 100 * echo.usage.cache_read_tokens / echo.usage.input_tokens
        figures[f"{wire} tokens"] = echo.usage.input_tokens

    figures: Figures = {}
    async with trio.open_nursery() as nursery:
        for wire in ("openai-chat", "openai-responses", "anthropic"):
            nursery.start_soon(measure, wire)
    return figures
