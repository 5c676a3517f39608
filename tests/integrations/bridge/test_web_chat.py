"""The web app on asyncio: mounted in FastAPI, under uvicorn."""

import asyncio
import contextlib
import signal
import socket

import pytest
import trio
import uvicorn
from fastapi import FastAPI

from bareloop import BareLoop, ConfigError, Suspend, open_runner, open_store, tool
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.web import create_app
from bareloop.testing import Call, Say, ScriptedClient, Stall, open_fault_server
from tests.integrations.web.process import open_process
from tests.integrations.web.site import Browser, responded, text_of
from tests.outside import ROOT

EXAMPLE = ROOT / "examples" / "web_chat.py"


async def test_the_example_keeps_an_approval_over_a_restart(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    steps = Call("refund", {"order": 7}), "Done.", Say("Half", then=Stall())
    async with open_fault_server(*steps) as model:
        settings = {
            "BARELOOP_MODEL": "openai-chat:test",
            "BARELOOP_BASE_URL": model.base_url("openai-chat"),
            "OPENAI_API_KEY": "dummy",
        }
        async with open_process(EXAMPLE, "0", home=tmp_path, **settings) as server:
            assert (await server.browser.get("")).headers["content-type"].startswith("text/html")
            await server.browser.say("Refund order 7")
        async with open_process(EXAMPLE, "0", home=tmp_path, **settings) as server:
            web = server.browser
            frames = await web.say(responded((await web.messages())[1]))
            assert "Order 7 was refunded." in str(frames) and text_of(frames) == "Done."
            async with web.begin("More") as frames:
                await frames.until("text-delta")
                await server.end(signal.SIGTERM)
            assert "shutdown complete" in server.log, server.log


def test_the_users_own_functions_run_on_their_event_loop(tmp_path):
    model = ScriptedClient(Call("look"), Say("Half", then=Stall()))
    seen = {}

    @tool
    async def look() -> str:
        """Look."""
        seen["tool"] = asyncio.get_running_loop()
        return "Seen"

    async def approve(call):
        seen["approve"] = asyncio.get_running_loop()
        return Suspend()

    async def authorize(request, session_id):
        await asyncio.sleep(0)
        seen["authorize"] = asyncio.get_running_loop()
        return request.state.name == request.headers.get("who")

    def make_loop(journal):
        return BareLoop(model, tools=[look], approve=approve, journal=journal)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with open_bridge() as bridge:
            store = await bridge.enter(open_store(tmp_path / "a.db"))
            runner = await bridge.enter(open_runner(store, make_loop))
            with pytest.raises(ConfigError, match="bridge="):
                create_app(runner)
            app.mount("/chat", create_app(runner, bridge=bridge, authorize=authorize))
            yield {"name": "me"}

    async def browse(url):
        async with Browser(f"{url}/chat/") as web:
            assert (await web.get("api/chat")).status_code == 403
            web.headers["who"] = "me"
            assert (await web.get(f"{url}/chat")).headers["location"] == f"{url}/chat/"
            await web.say("hi")
            async with web.begin(responded((await web.messages())[1])) as frames:
                await frames.until("text-delta")
            async with web.attach() as frames:
                await frames.until("text-delta")
                assert await web.stop()
                assert text_of(await frames.until("abort")) == "Half"

    async def main():
        server = uvicorn.Server(uvicorn.Config(FastAPI(lifespan=lifespan), log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.to_thread(trio.run, browse, url)
            finally:
                server.should_exit = True
                await serving
        assert seen == dict.fromkeys(["authorize", "approve", "tool"], asyncio.get_running_loop())

    asyncio.run(main())
