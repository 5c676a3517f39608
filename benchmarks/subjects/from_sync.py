"""bareloop through the sync bridge, with a reader that blocks and with sync tools."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import trio

from bareloop import TextDelta
from bareloop.integrations.bridge import open_sync_bridge
from benchmarks.orders import Reader
from benchmarks.subjects import Tools, Turn
from benchmarks.subjects.bareloop import connect, loops


def _sync(function: Callable[[int], Coroutine[Any, Any, str]]) -> Callable[[int], str]:
    def call(n: int) -> str:
        try:
            function(n).send(None)
        except StopIteration as returned:
            return str(returned.value)
        raise AssertionError("the benchmarks' tools never suspend")

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    return call


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    def turn(prompt: str, reader: Reader) -> str:
        with bridge.wrap(new_loop()).turn_stream(prompt) as events:
            for event in events:
                if isinstance(event, TextDelta):
                    reader.read(event.text)
        return events.output.text

    # The workload's own event loop sleeps while a thread does all this.
    bridge = await trio.to_thread.run_sync(open_sync_bridge)
    try:
        client = await trio.to_thread.run_sync(bridge.enter, connect(base_url))
        new_loop = loops(client, map(_sync, tools))
        yield lambda prompt, reader: trio.to_thread.run_sync(turn, prompt, reader)
    finally:
        await trio.to_thread.run_sync(bridge.close)
