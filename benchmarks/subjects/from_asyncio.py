"""bareloop through the bridge. The reader and the tools run on asyncio."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bareloop.integrations.bridge import open_bridge
from benchmarks.subjects import Tools, Turn
from benchmarks.subjects.bareloop import connect, loops, read_turn


@asynccontextmanager
async def open_agent(base_url: str, tools: Tools) -> AsyncIterator[Turn]:
    async with open_bridge() as bridge:
        new_loop = loops(await bridge.enter(connect(base_url)), tools)
        yield lambda prompt, reader: read_turn(bridge.wrap(new_loop()), prompt, reader)
