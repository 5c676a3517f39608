import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from bareloop import BareLoop, Deny, Image, SessionError, ToolProgress, open_store
from bareloop.integrations.mcp import open_mcp
from bareloop.testing import Call, ScriptedClient
from tests.integrations.mcp.helpers import HERE, SDK_LEAVES_GENERATORS, cancel_a_call
from tests.integrations.workspace.helpers import PNG, call, loop_for, until
from tests.outside import TOOLS, missing, program

pytestmark = SDK_LEAVES_GENERATORS


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@contextmanager
def serving(folder, kind, listener):
    port, descriptor = listener.getsockname()[1], listener.fileno()
    command = [sys.executable, HERE / "sdk_server.py", folder, kind, str(descriptor)]
    with subprocess.Popen(command, pass_fds=[descriptor]) as process:
        try:
            url = f"http://127.0.0.1:{port}/mcp"
            yield {"url": url, "headers": {"Authorization": "Bearer\xa0dummy-token\n"}}
        finally:
            process.kill()


async def exercise(entry, folder):
    (folder / "dot.png").write_bytes(PNG)
    async with open_mcp({"mcpServers": {"sdk": entry}}) as tools:
        assert (tools[0].name, tools[0].spec.description) == ("sdk__add", "Add two numbers.")
        sums = loop_for(tools, *(Call("sdk__add", {"a": n, "b": 1}) for n in range(5)))
        assert [result.text for result in (await sums.turn("Go.")).tool_results] == list("12345")
        picture = await call(tools, "sdk__picture", padding=1_500_000)
        assert picture.parts == (Image(PNG + bytes(1_500_000)),)
        failed = await call(tools, "sdk__fail")
        assert (failed.outcome, "out of cheese" in failed.text) == ("error", True)
        assert (await call(tools, "sdk__add", a="x", b=1)).outcome == "error"
        await cancel_a_call(tools, "sdk__wait", folder)
        assert (await call(tools, "sdk__add", a=2, b=2)).text == "4"
        events = []
        loop = loop_for(tools, Call("sdk__grow"), on_event=events.append)
        await loop.turn("Go.")
        assert [e.text for e in events if isinstance(e, ToolProgress)] == ["Growing (1 of 2)\n"]
        await until(lambda: "sdk__new" in loop.tools)
        assert ("sdk__fail" in loop.tools, "sdk__new" in tools.changing) == (False, True)
        assert (await call(tools, "sdk__new")).text == "here"
        died = await call(tools, "sdk__die")
        assert (died.outcome, "was lost" in died.text) == ("error", True)


async def test_sdk_server_on_stdio(tmp_path):
    entry = {"command": sys.executable, "args": [HERE / "sdk_server.py", tmp_path]}
    await exercise(entry, tmp_path)


async def test_a_servers_questions_wait_across_a_restart(tmp_path):
    config = {"sdk": {"command": sys.executable, "args": [HERE / "sdk_server.py", tmp_path]}}
    client = ScriptedClient(Call("sdk__book"), "Booked.", Call("sdk__book"), "Not booked.")

    async def answer(loop, question, answer):
        [waiting] = loop.pending
        assert question in waiting.question
        await loop.resolve(waiting.id, answer)
        return await loop.turn(None)

    async with open_store(tmp_path / "chats") as store:
        async with open_mcp(config) as tools, store.open("a") as journal:
            loop = BareLoop(client, tools=tools, journal=journal)
            await loop.turn("Go.")
            await answer(loop, "'sdk' asks: How many?\n  count (integer)", "many")
            await answer(loop, "does not fit", "0")
            await answer(loop, "minimum", "2")
        async with open_mcp(config) as tools, store.open("a") as journal:
            loop = BareLoop(client, tools=tools, journal=journal)
            await answer(loop, "vegan (boolean, optional)", {"name": "Ada"})
            assert loop.history[2].tool_results[0].text == "2 for Ada"
            await loop.turn("Again.")
            await answer(loop, "How many?", Deny())
            await answer(loop, "For whom?", "no")
            assert loop.history[-2].tool_results[0].outcome == "error"


@pytest.mark.parametrize("kind", ["modern", "sessions", "sse"])
async def test_sdk_server_on_http(tmp_path, listener, kind):
    with serving(tmp_path, kind, listener) as entry:
        listener.close()  # So that the port dies with the server.
        wrong = {
            "url": entry["url"] + "?key=dummy-query",
            "headers": {"Authorization": "dummy-bad"},
        }
        with pytest.raises(SessionError, match=r"'sdk'.* answered 401; put a valid token") as info:
            async with open_mcp({"sdk": wrong}):
                pass
        assert "dummy" not in str(info.value)
        await exercise(entry, tmp_path)


async def test_a_restarted_server_gets_a_new_session(tmp_path, listener):
    with ExitStack() as first:
        entry = first.enter_context(serving(tmp_path, "sessions", listener))
        async with open_mcp({"sdk": entry}) as tools:
            first.close()
            with serving(tmp_path, "sessions", listener):
                assert (await call(tools, "sdk__add", a=2, b=2)).text == "4"
            listener.close()  # Or the goodbye would wait in its backlog.


@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_nobody_listens(kind):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(SessionError, match=f"the server at {host} is running") as info:
            async with open_mcp({"a": {"type": kind, "url": f"http://me:dummy-pass@{host}/mcp"}}):
                pass
    assert "dummy" not in str(info.value)


async def test_server_everything():
    async with open_mcp({"all": {"command": program("mcp-server-everything")}}) as tools:
        assert (await call(tools, "all__echo", message="héllo")).text == "Echo: héllo"
        assert "5" in (await call(tools, "all__get-sum", a=2, b=3)).text
        assert (await call(tools, "all__get-sum", a="x", b=3)).outcome == "error"
        assert (await call(tools, "all__get-tiny-image")).parts[-1].media_type == "image/png"
        weather = await call(tools, "all__get-structured-content", location="Chicago")
        assert weather.text.count("temperature") == 1
        links = await call(tools, "all__get-resource-links", count=2)
        assert links.text.count("[Resource ") == 2
        assert "[Resource " in (await call(tools, "all__get-resource-reference")).text


async def test_what_server_everything_says_about_itself_and_its_results():
    entry = {"command": program("mcp-server-everything"), "excludeTools": ["ecko"]}
    async with open_mcp({"all": entry}, skip_broken=True) as tools:
        events = []
        annotated = Call("all__get-annotated-message", {"messageType": "success"})
        output = await loop_for(tools, annotated, on_event=events.append).turn("Go.")
    [shown] = [event.text for event in events if isinstance(event, ToolProgress)]
    assert ("success" in shown, "success" in output.tool_results[0].text) == (True, False)
    assert "Everything" in tools.instructions
    task, misspelt = tools.problems
    assert ("'simulate-research-query'" in task, "only as a task" in task) == (True, True)
    assert "['ecko'], but its tools are ['echo'," in misspelt
    assert "all__toggle-simulated-logging" in tools.changing
    assert "all__echo" not in tools.changing


OLD_SERVER = """
from mcp.server.fastmcp import FastMCP
server = FastMCP("old")
server.tool(name="ping")(lambda: "pong")
server.run()
"""


async def test_an_sdk_that_dies_of_the_probe():
    if not (sdk := TOOLS / "mcp-1.9.3").exists():
        missing("mcp 1.9.3 is not installed; .ci/run installs it")
    entry = {"command": sys.executable, "args": ["-Sc", OLD_SERVER], "env": {"PYTHONPATH": sdk}}
    async with open_mcp({"old": entry}) as tools:
        assert (await call(tools, "old__ping")).text == "pong"
