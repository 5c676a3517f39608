"""A FastAPI service with a chat page, a typed tool, and an approval that survives a restart.

    pip install '.[local,web]' fastapi uvicorn
    python examples/web_chat.py [PORT]

BARELOOP_MODEL chooses the model (default `local:`), and BARELOOP_BASE_URL its server.
"""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

import bareloop as bl
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.web import create_app


@bl.tool
async def refund(order: int) -> str:
    """Refund an order."""
    await asyncio.sleep(0)  # Tools run on FastAPI's event loop, so any asyncio library works.
    return f"Order {order} was refunded."


async def approve(call):
    return bl.Suspend() if call.name == "refund" else True


@asynccontextmanager
async def lifespan(app):
    def make_loop(journal):
        agent = {"tools": [refund], "approve": approve, "stream_handler": bl.StreamHandler()}
        compactor = bl.Summarizer(context_window=client.context_window or 100_000)
        return bl.BareLoop(client, journal=journal, compactor=compactor, **agent)

    model, base_url = os.getenv("BARELOOP_MODEL") or "local:", os.getenv("BARELOOP_BASE_URL")
    async with open_bridge() as bridge:
        client = await bridge.enter(bl.open_client(model, base_url=base_url or None))
        store = await bridge.enter(bl.open_store("web_chat.db"))
        runner = await bridge.enter(bl.open_runner(store, make_loop))
        app.mount("/", create_app(runner, bridge=bridge))
        yield


app = FastAPI(lifespan=lifespan)

if __name__ == "__main__":
    # Without the timeout, Ctrl-C would wait for every answer that a page is watching.
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000, timeout_graceful_shutdown=1)
