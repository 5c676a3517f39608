"""bareloop with its StreamHandler on, read through `turn_stream`."""

import itertools
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bareloop import (
    BareLoop,
    EventStream,
    Journal,
    Limits,
    StreamHandler,
    TextDelta,
    TurnCancelled,
    open_client,
    open_store,
    tool,
)
from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn


@asynccontextmanager
async def open_agent(
    base_url: str, tools: Tools, wire: str = "openai-chat", journal: bool = False
) -> AsyncIterator[Turn]:
    defined, handler, limits = [tool(each) for each in tools], StreamHandler(), Limits(rounds=None)

    async def turn(prompt: str, reader: Reader, journal: Journal | None = None) -> str:
        loop = BareLoop(
            client, tools=defined, stream_handler=handler, limits=limits, journal=journal
        )
        reader.cancel = loop.cancel
        events: EventStream[None]
        try:
            async with loop.turn_stream(prompt) as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        reader.read(event.text)
        except TurnCancelled:
            pass
        return events.output.text

    async def journalled_turn(prompt: str, reader: Reader) -> str:
        async with store.open(str(next(sessions))) as conversation:
            return await turn(prompt, reader, conversation)

    async with open_client(f"{wire}:{MODEL}", base_url=base_url, api_key=KEY) as client:
        if not journal:
            yield turn
            return
        sessions = itertools.count()
        with tempfile.TemporaryDirectory() as folder:
            async with open_store(f"{folder}/journal.db") as store:
                yield journalled_turn
