"""Servers as processes of their own, which a test can kill."""

import contextlib
import functools
import os
import re
import subprocess
import sys

import trio

from bareloop import open_client
from tests.integrations.web.site import Agent, Browser
from tests.outside import ROOT


@contextlib.asynccontextmanager
async def factory():
    """The tools of `Agent`, over the fault server at $MODEL_URL."""
    url = os.environ["MODEL_URL"]
    async with open_client("openai-chat:test", base_url=url, api_key="dummy") as client:
        yield Agent(client).make_loop


FACTORY = f"{__name__}:factory"


class Server:
    """`log` is what it has written to stderr."""

    def __init__(self, process):
        self.process, self.log = process, ""

    async def read_until(self, pattern):
        while not (found := re.search(pattern, self.log)):
            self.log += (more := await self.process.stderr.receive_some()).decode()
            assert more, self.log
        return found

    async def end(self, signal):
        self.process.send_signal(signal)
        async for more in self.process.stderr:
            self.log += more.decode()
        return await self.process.wait()


@contextlib.asynccontextmanager
async def open_process(*arguments, home, **environment):
    """Python with these arguments, once it names its address. It has a `url` and a `browser`."""
    folders = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"], str(home))
    path = f"{ROOT}{os.pathsep}{ROOT}/tests/cli/startup"
    process = await trio.lowlevel.open_process(
        [sys.executable, *arguments],
        cwd=home,
        env={**os.environ, **folders, "PYTHONPATH": path, **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    try:
        server = Server(process)
        found = await server.read_until(r"on (http://127\.0\.0\.1:\d+)(/\?token=(\S+))?(/?\s)")
        server.url, server.token = found[1] + "/", found[3]
        server.link = found[1] + (found[2] or "/")
        login = {"authorization": f"Bearer {server.token}"} if server.token else {}
        async with Browser(server.url, headers=login) as server.browser:
            yield server
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stderr.aclose()


#: `bareloop serve` on a free port, unless the arguments name one.
open_serve = functools.partial(open_process, "-m", "bareloop", "serve", "--port", "0")
