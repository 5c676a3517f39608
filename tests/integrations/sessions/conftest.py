"""Each kind of session is opened once, so every test also shows that the last left it usable."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from bareloop import BareLoop
from bareloop.integrations.acp import open_acp_agent
from bareloop.integrations.bridge import on_trio, open_sync_bridge
from bareloop.integrations.workspace import workspace_tools
from bareloop.testing import ScriptedClient, fault_server_in_thread
from tests.integrations.acp.schema import check_tap, definitions, tapped
from tests.integrations.sessions import model
from tests.integrations.sessions.adapters import through_asyncio_bridge, through_sync_bridge

HERE = Path(__file__).parent
BRIDGES = {"asyncio": through_asyncio_bridge, "sync": through_sync_bridge}


@on_trio
async def approve(call):
    return call.name != "write_file"


@pytest.fixture(scope="module")
def host():
    """A trio thread that outlasts a test."""
    with open_sync_bridge() as host:
        yield host


@pytest.fixture(scope="module", params=["loop", "acp-bareloop", "acp-sdk", "asyncio", "sync"])
def opened(request, host, tmp_path_factory):
    kind, folder, seen = request.param, tmp_path_factory.mktemp("session"), []
    options = {"approve": approve, "on_event": seen.append}
    with ExitStack() as stack:
        if kind.startswith("acp"):
            definitions()
            command = [sys.executable, HERE / "sdk_agent.py"]
            if kind == "acp-bareloop":
                server = stack.enter_context(fault_server_in_thread(default=model.step))
                command = [sys.executable, "-m", "bareloop", "acp", "--tools", HERE / "model.py"]
                command += ["--model", "openai-chat:test", "--base-url", server.base_url()]
                command += ["--store", folder / "sessions.db"]
                stack.callback(check_tap, folder, "agent")
            stack.callback(check_tap, folder, "client")
            agent = open_acp_agent(
                tapped(command, folder), cwd=folder, cancel_timeout=60, **options
            )
            session = stack.enter_context(host.open(agent))
        else:
            tools = [model.weather, model.hang, *workspace_tools(folder)]
            session = BareLoop(ScriptedClient(default=model.step), tools=tools, **options)
            if kind in BRIDGES:
                session = stack.enter_context(BRIDGES[kind](session))
        yield session, seen
