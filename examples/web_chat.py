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

from bareloop import BareLoop, StreamHandler, Suspend, open_client, open_runner, open_store, tool
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.web import create_app


@tool
async def refund(order: int) -> str:
    """Refund an order."""
    await asyncio.sleep(0)  # Tools run on FastAPI's event loop, so any asyncio library works.
    return f"Order {order} was refunded."


async def approve(call):
    return Suspend() if call.name == "refund" else True


@asynccontextmanager
async def lifespan(app):
    def make_loop(journal):
        return BareLoop(
            client, tools=[refund], approve=approve, stream_handler=StreamHandler(), journal=journal
        )

    model, base_url = os.getenv("BARELOOP_MODEL") or "local:", os.getenv("BARELOOP_BASE_URL")
    async with open_bridge() as bridge:
        client = await bridge.enter(open_client(model, base_url=base_url or None))
        store = await bridge.enter(open_store("web_chat.db"))
        runner = await bridge.enter(open_runner(store, make_loop))
        app.mount("/", create_app(runner, bridge=bridge))
        yield


app = FastAPI(lifespan=lifespan)

if __name__ == "__main__":
    # Without the timeout, Ctrl-C would wait for every answer that a page is watching.
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000, timeout_graceful_shutdown=1)
