"""The app under FastAPI, behind a middleware that makes every stream end cleanly."""

import asyncio
import contextlib
import socket

import httpx
import uvicorn
from fastapi import FastAPI

from bareloop import open_runner, open_store
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.web import create_app
from bareloop.testing import Say, ScriptedClient, Stall
from tests.integrations.web.site import Agent, Browser, user


def test_half_an_answer_ends_in_an_error_when_the_bridge_closes(tmp_path):
    agent, app = Agent(ScriptedClient(Say("Half", then=Stall()))), FastAPI()
    app.middleware("http")(lambda request, inner: inner(request))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))

    async def main(listener):
        serving, lines = asyncio.create_task(server.serve([listener])), []
        async with (
            Browser(f"http://127.0.0.1:{listener.getsockname()[1]}") as web,
            contextlib.AsyncExitStack() as stack,
        ):
            stack.push_async_callback(asyncio.wait, [serving])
            stack.callback(setattr, server, "should_exit", True)
            closing = await stack.enter_async_context(contextlib.AsyncExitStack())
            bridge = await closing.enter_async_context(open_bridge())
            store = await bridge.enter(open_store(tmp_path / "a.db"))
            runner = await bridge.enter(open_runner(store, agent.make_loop, grace=0))
            app.mount("/", create_app(runner, bridge=bridge))
            async with web.stream(
                "POST", "api/chat", json={"id": "c", "message": user("hi")}
            ) as it:
                with contextlib.suppress(httpx.RemoteProtocolError):
                    async for line in it.aiter_lines():
                        lines += [line] if line.startswith("data") else []
                        if "text-delta" in line:
                            await closing.aclose()
        return lines

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert '"type":"error"' in asyncio.run(main(listener))[-1]
