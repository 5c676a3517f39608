"""A chat page on FastAPI, with a Stop button. Closing the tab cancels the turn too.

    pip install '.[local]' fastapi uvicorn
    python examples/web_chat.py [PORT]

BARELOOP_MODEL chooses the model (default `local:`), and BARELOOP_BASE_URL its server. There is no
login, so it listens on loopback only.
"""

import asyncio
import json
import os
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import FrameType
from typing import Annotated
from uuid import UUID

import uvicorn
from fastapi import Body, FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from bareloop import (
    AttemptDiscarded,
    BareLoop,
    Event,
    LoopError,
    MessageCompleted,
    StreamHandler,
    TextDelta,
    ToolStarted,
    TurnCancelled,
    open_client,
    tool,
)
from bareloop.integrations.bridge import AsyncSession, open_bridge

MAX_CHATS = 1000
chats = OrderedDict[UUID, AsyncSession]()


@tool
async def current_time() -> str:
    """The local date and time."""
    await asyncio.sleep(0)  # Your tools run on FastAPI's event loop, so any asyncio library works.
    return datetime.now().astimezone().isoformat(timespec="seconds")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    model = os.environ.get("BARELOOP_MODEL") or "local:"
    base_url = os.environ.get("BARELOOP_BASE_URL") or None
    async with open_bridge() as bridge:
        client = await bridge.enter(open_client(model, base_url=base_url))
        yield {"bridge": bridge, "client": client}


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.post("/chats/{chat}/turn")
async def turn(
    chat: UUID, prompt: Annotated[str, Body(embed=True)], request: Request
) -> StreamingResponse:
    if chat not in chats:
        loop = BareLoop(request.state.client, tools=[current_time], stream_handler=StreamHandler())
        chats[chat] = request.state.bridge.wrap(loop)
    chats.move_to_end(chat)
    if len(chats) > MAX_CHATS:
        chats.popitem(last=False)
    return ClosingResponse(lines(chats[chat], prompt), media_type="application/x-ndjson")


@app.post("/chats/{chat}/stop")
async def stop(chat: UUID) -> dict[str, bool]:
    return {"stopped": chat in chats and chats[chat].cancel("the user pressed Stop")}


async def lines(session: AsyncSession, prompt: str) -> AsyncIterator[str]:
    try:
        async with session.turn_stream(prompt) as events:
            async for event in events:
                if update := for_page(event):
                    yield json.dumps(update) + "\n"
        ending = {"type": "done"}
    except TurnCancelled:
        ending = {"type": "stopped"}
    except LoopError as error:
        ending = {"type": "error", "text": str(error)}
    yield json.dumps(ending) + "\n"


def for_page(event: Event) -> dict[str, str] | None:
    match event:
        case TextDelta(text):
            return {"type": "text", "text": text}
        case AttemptDiscarded():
            return {"type": "discard"}
        case MessageCompleted():
            return {"type": "keep"}
        case ToolStarted(call):
            return {"type": "tool", "text": call.name}
    return None


class ClosingResponse(StreamingResponse):
    """When the tab closes, Starlette cancels the response but may leave its generator open."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.body_iterator.aclose()


class Server(uvicorn.Server):
    """On Ctrl-C, uvicorn would wait for every running turn to end by itself."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        for session in chats.values():
            session.cancel("the server is shutting down")
        super().handle_exit(sig, frame)


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    with suppress(KeyboardInterrupt):
        Server(uvicorn.Config(app, host="127.0.0.1", port=port)).run()
