"""bareloop with its StreamHandler on, read through `turn_stream`."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

from bareloop import (
    ApiClient,
    BareLoop,
    Limits,
    StreamHandler,
    TextDelta,
    TurnCancelled,
    open_client,
    tool,
)
from benchmarks.orders import KEY, MODEL, Reader
from benchmarks.subjects import Tools, Turn

#: Makes a new conversation, given any further keywords of `BareLoop`.
NewLoop = Callable[..., BareLoop]


def connect(base_url: str, wire: str = "openai-chat") -> AbstractAsyncContextManager[ApiClient]:
    return open_client(f"{wire}:{MODEL}", base_url=base_url, api_key=KEY)


def loops(client: ApiClient, tools: Any) -> NewLoop:
    defined, limits = [tool(each) for each in tools], Limits(rounds=None)
    return partial(BareLoop, client, tools=defined, stream_handler=StreamHandler(), limits=limits)


async def read_turn(loop: Any, prompt: str, reader: Reader) -> str:
    reader.cancel = loop.cancel
    with suppress(TurnCancelled):
        async with loop.turn_stream(prompt) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    reader.read(event.text)
    return str(events.output.text)


@asynccontextmanager
async def open_agent(
    base_url: str, tools: Tools, wire: str = "openai-chat", extra: str | None = None
) -> AsyncIterator[Turn]:
    async with connect(base_url, wire) as client:
        new_loop = loops(client, tools)
        if extra is None:
            yield lambda prompt, reader: read_turn(new_loop(), prompt, reader)
            return
        from benchmarks.subjects.extras import OPENERS  # It imports this module.

        async with OPENERS[extra](new_loop) as turn:
            yield turn
