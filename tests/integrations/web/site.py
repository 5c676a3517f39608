"""The app on a loopback port, over a scripted model and a few tools."""

import base64
import contextlib
import functools
import itertools
import json
import tempfile
import threading
from datetime import UTC, datetime
from pathlib import Path

import httpx
import hypercorn
import hypercorn.trio
import trio
from starlette.routing import Mount, Router

from bareloop import (
    BareLoop,
    StreamHandler,
    Suspend,
    Tool,
    ToolContext,
    agent_tool,
    open_runner,
    open_store,
    tool,
)
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.web import create_app, serve
from bareloop.testing import ScriptedClient

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
DEADLINE = datetime(2099, 6, 15, 12, tzinfo=UTC)
_ids = itertools.count()


class Agent:
    """`ran` lists the calls that have run, as (name, *arguments)."""

    def __init__(self, model=None, **loop_options):
        self.model = model or ScriptedClient()
        self.helper = ScriptedClient()  # The model of the agent behind `delegate`.
        self.ran = []
        self.loop_options = loop_options
        self._released = threading.Event()

    def release(self):
        """Let `slow` return. Any thread may call this."""
        self._released.set()

    def make_loop(self, journal):
        @tool
        async def add(a: int, b: int) -> int:
            """Add two numbers."""
            self.ran.append(("add", a, b))
            return a + b

        @tool
        async def refund(order: int) -> str:
            """Refund an order."""
            self.ran.append(("refund", order))
            return f"Refunded order {order}"

        @tool
        async def slow(context: ToolContext) -> str:
            """Take a while."""
            self.ran.append(("slow",))
            context.report("Halfway there")
            while not self._released.is_set():  # noqa: ASYNC110 (another thread may set it)
                await trio.sleep(0.01)
            return "Finished"

        @tool
        async def broken() -> str:
            """Fail."""
            raise FileNotFoundError("/srv/private/sk-secret.txt")

        @tool
        async def consult(question: str, context: ToolContext):
            """Ask the user, or with no question sleep."""
            if context.wake is None:
                return Suspend(question=question or None, until=DEADLINE)
            return f"They said {context.wake.answer}"

        def make_helper():
            return BareLoop(self.helper, tools=[add, refund, slow, consult])

        async def approve(call):
            return Suspend() if call.name == "refund" else True

        locate = Tool.from_schema("locate", "Where the user is.", {"type": "object"}, None)
        delegate = agent_tool(make_helper, name="delegate", description="Hand a task over.")
        options = {
            "tools": [add, refund, slow, broken, locate, consult, delegate],
            "approve": approve,
            "stream_handler": StreamHandler(backoff=0.01),
            **self.loop_options,
        }
        return BareLoop(self.model, journal=journal, **options)


@contextlib.asynccontextmanager
async def open_site(*, prefix="", model=None, loop=None, max_waiting=100, **options):
    """An `Agent` that also has a `url`, which ends in a slash, a `runner` and a `browser`."""
    site = Agent(model, **loop or {})
    options.setdefault("page_tools", ["locate"])
    with tempfile.TemporaryDirectory() as folder:
        async with (
            open_store(Path(folder, "chats.db")) as store,
            open_runner(store, site.make_loop, max_waiting=max_waiting, grace=0) as site.runner,
            open_plain_nursery() as nursery,
        ):
            if prefix:
                config = hypercorn.Config()
                config.bind, config.errorlog = ["127.0.0.1:0"], None
                app = Router([Mount(prefix, create_app(site.runner, **options))])
                [root] = await nursery.start(hypercorn.trio.serve, app, config)
                site.url = f"{root}{prefix}/"
            else:
                site.url = await nursery.start(
                    functools.partial(serve, site.runner, port=0, **options)
                )
            async with Browser(site.url) as site.browser:
                yield site
            nursery.cancel_scope.cancel()


def user(text, *more, id=None):
    parts = [{"type": "text", "text": text}, *more]
    return {"id": id or f"u{next(_ids)}", "role": "user", "parts": parts}


def responded(message, approved=True, **more):
    """A stored assistant message, with the same answer to each approval that it asks for."""
    parts = [
        part | {"state": "approval-responded", "approval": part["approval"] | more}
        if part.get("state") == "approval-requested" and (more := {"approved": approved, **more})
        else part
        for part in message["parts"]
    ]
    return message | {"parts": parts}


def text_of(frames):
    """The text that a client is left with."""
    kept, step = "", ""
    for frame in frames:
        if frame["type"] == "text-delta":
            step += frame["delta"]
        elif frame["type"] in ("start-step", "reset-step"):
            kept, step = kept + step * (frame["type"] == "start-step"), ""
    return kept + step


class Frames:
    """The events of a stream. `seen` has all that were read."""

    def __init__(self, response):
        self.response, self.seen = response, []
        self.lines = response.aiter_lines()

    async def until(self, kind):
        async for line in self.lines:
            if line.startswith("data: {"):
                self.seen.append(json.loads(line[6:]))
                if self.seen[-1]["type"] == kind:
                    return self.seen
        assert kind is None, f"no {kind} in {self.seen}"
        return self.seen

    async def rest(self):
        return await self.until(None)


class Browser(httpx.AsyncClient):
    """The AI SDK's requests, made by hand."""

    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=60, verify=False, trust_env=False, **options)

    @contextlib.asynccontextmanager
    async def frames(self, method, path, **options):
        async with self.stream(method, path, **options) as response:
            assert response.status_code == 200, await response.aread()
            frames = Frames(response)
            try:
                yield frames
            finally:
                with trio.move_on_after(0), contextlib.suppress(httpx.HTTPError):
                    await frames.rest()  # Unwinds httpx's generators, which would else warn.

    def begin(self, message, chat="c", **body):
        message = user(message) if isinstance(message, str) else message
        return self.frames("POST", "api/chat", json={"id": chat, "messages": [message], **body})

    def attach(self, chat="c"):
        return self.frames("GET", f"api/chat/{chat}/stream")

    async def say(self, message, chat="c", **body):
        async with self.begin(message, chat, **body) as frames:
            return await frames.rest()

    async def offer(self, message, chat="c", **body):
        """The response to a message that may be refused."""
        return await self.post("api/chat", json={"id": chat, "messages": [message], **body})

    async def messages(self, chat="c"):
        return (await self.get(f"api/chat/{chat}/messages")).raise_for_status().json()

    async def stop(self, chat="c"):
        return (await self.post(f"api/chat/{chat}/stop")).raise_for_status().json()["stopped"]
