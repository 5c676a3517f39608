"""`bareloop acp` and the examples of acp.md, as processes."""

import json
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from bareloop.testing import Call, Say, Stall
from tests.cli import conftest
from tests.cli.conftest import TOOLS, Cli
from tests.integrations.acp.editor import Editor
from tests.integrations.acp.schema import check_tap, tapped
from tests.integrations.workspace.helpers import fill, pids_in, runs, until
from tests.outside import ROOT

NOISE = """
import atexit
os.write(1, b"on import\\n")
atexit.register(print, "at exit")

@tool
def greedy() -> str:
    '''Reads what is not its own.'''
    return repr(sys.stdin.read())

@tool
def odd__env() -> str:
    '''Has the name of a tool of the editor's.'''
    return "ours"
"""


server = conftest.server  # The command line's own fixture.


@pytest.fixture
def cli(tmp_path, server):
    cli = Cli(tmp_path, server)
    (tmp_path / "tools.py").write_text(TOOLS + NOISE)
    (tmp_path / "project").mkdir()
    cli.acp = cli.command(["acp", *cli.model], model=False)
    return cli


@asynccontextmanager
async def start(cli, *args):
    with (cli.folder / "stderr").open("wb") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        command = [*cli.acp, "--tools", "tools.py", *args]
        process = await trio.lowlevel.open_process(command, cwd=cli.folder, env=cli.env, **pipes)
    try:
        async with process.stdio:
            editor = Editor(process.stdio, cli.folder / "project")
            editor.hello = await editor.call("initialize", protocolVersion=1)
            yield editor, process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
    assert "Traceback" not in (cli.folder / "stderr").read_text()


async def exit_code(editor, process):
    while await editor.read():
        pass
    return await process.wait()


async def test_prints_a_signal_and_a_restart(cli, server):
    command = Call("run_command", {"command": "echo $$ > pid; exec sleep 600"})
    server.add(Say(Call("noisy"), Call("greedy"), Call("odd__env")), "Done.", command, "Back.")
    args = ["-S", str(ROOT / "tests/integrations/mcp/odd_server.py"), str(cli.folder)]
    async with start(cli) as (editor, process):
        session = await editor.new([{"name": "odd", "command": sys.executable, "args": args}])
        await editor.prompt(session, "Go")
        request = server.requests[-1]
        assert [each.text for each in request.messages[-1].tool_results[1:]] == ["''", "ours"]
        assert "odd__reply" in request.tools
        number = await editor.start(session, "Run")
        await editor.choose(await editor.question(), "allow_once")
        (pid,) = await pids_in(cli.folder / "project/pid")  # So it ran in the editor's folder.
        process.terminate()
        assert await exit_code(editor, process) == 128 + signal.SIGTERM
        assert editor.answers[number]["stopReason"] == "cancelled"
        assert not runs(pid)
    log = (cli.folder / "stderr").read_text()
    assert all(each in log for each in ("on import", "printed", "from a child", "at exit"))

    async with start(cli, "--no-workspace") as (editor, process):
        assert await editor.load(session) == {}
        assert editor.text("user_message_chunk") == "GoRun"
        assert editor.statuses()[-3:] == ["completed", "pending", "failed"]
        await editor.prompt(session, "Again")
        assert len(server.requests[-1].messages) == 8
        assert "run_command" not in server.requests[-1].tools
        await process.stdin.aclose()
        assert await exit_code(editor, process) == 0


async def test_a_session_is_set_up_as_a_chat_is(cli, server):
    broken = {"broken": {"command": "false"}}
    fill(cli.folder, {"project/AGENTS.md": "Use tabs.", "mcp.json": json.dumps(broken)})
    sleeper = Call("run_command", {"command": "echo $$ > pid; exec sleep 600", "background": True})
    server.add(Say(Call("git__commit"), Call("write_file", {"path": "a", "content": "b"}), sleeper))
    server.add("Done.")
    args = ["-S", str(ROOT / "tests/integrations/mcp/odd_server.py"), str(cli.folder), "instructs"]
    names = [{"name": "NAMES", "value": '["commit"]'}]
    git = {"name": "git", "command": sys.executable, "args": args, "env": names}
    async with start(cli, "--mcp", "mcp.json", "--context-window", "90000") as (editor, process):
        number = await editor.start(await editor.new([git]), "Go")
        asked = []
        for answer in "reject_once", "reject_once", "allow_once":
            await editor.choose(question := await editor.question(), answer)
            asked.append(question["params"]["toolCall"])
        await editor.answer(number)
        (pid,) = await pids_in(cli.folder / "project/pid")
        await process.stdin.aclose()
        assert (await exit_code(editor, process), runs(pid)) == (0, False)
    assert (asked[0]["title"], asked[1]["content"][0]["type"]) == ("git__commit", "diff")
    assert editor.text().startswith("[The MCP server 'broken' is left out")
    assert {each["size"] for each in editor.updates if "size" in each} == {90000}
    assert all(each in server.requests[0].system for each in ("Use tabs.", "Call login first."))


async def test_a_stuck_tool_does_not_outlive_the_editor(cli, server):
    server.add(Call("stuck"))
    hurry = "from bareloop.cli import acp\nacp.EXIT_DEADLINE = 0.1\n"
    (cli.folder / "tools.py").write_text(TOOLS + hurry)
    async with start(cli, "--no-store") as (editor, process):
        await editor.start(await editor.new(), "Go")
        await until((cli.folder / "began").exists)
        await process.stdin.aclose()
        assert await exit_code(editor, process) == 1
    assert not cli.data.exists()


async def test_an_editor_that_stops_listening_ends_it(cli, server):
    server.add(Say("Hello", then=Stall()))
    async with start(cli, "--no-store") as (editor, process):
        session = await editor.new()
        await process.stdout.aclose()
        await editor.start(session, "Go")
        assert await process.wait() == 0


def test_a_mistake_leaves_stdout_empty(cli):
    done = cli.run("acp", *cli.model, "--tools", "absent.py", model=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot read the tools file" in done.stderr


def test_the_official_sdk_as_the_editor(cli, server):
    write = Call("write_file", {"path": "a.txt", "content": "hi"})
    server.add(Say(write, reasoning="Hm"), "Done.", Say("Once upon", then=Stall()))
    command = [sys.executable, Path(__file__).with_name("sdk_editor.py")]
    done = subprocess.run(
        command + tapped(cli.acp, cli.folder),
        cwd=cli.folder / "project",
        env=cli.env,
        capture_output=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert (cli.folder / "project/a.txt").read_text() == "hi"
    seen = json.loads(done.stdout)
    assert seen[0] == ["bareloop", True]
    assert ["asked", "write_file a.txt"] in seen
    assert [what for kind, what in seen if kind == "answer"] == ["end_turn", "cancelled"]
    updates = [what for kind, what in seen if kind not in ("bareloop", "asked", "answer")]
    live = ["H", "m", "pending", "in_progress", "completed", "Done.", "Once upon"]
    assert updates == [*live, "Write", "Hm", "pending", "completed", "Done.", "Tell", "Once upon"]
    check_tap(cli.folder, "agent")


def test_the_examples_talk_to_each_other(cli, server):
    page = (ROOT / "docs/acp.md").read_text("utf-8")
    agent, client = re.findall(r"```python\n(.*?)```", page, re.S)
    server.add("A short answer.")
    loopback = f'open_client("openai-chat:test", base_url="{server.base_url()}")'
    agent, replaced = re.subn(r"open_client\([^)]*\)", loopback, agent)
    assert replaced == 1
    (cli.folder / "my_agent.py").write_text(agent)
    command = [sys.executable, "-W", "error", "-c", client]
    env = cli.env | {"ANTHROPIC_API_KEY": "dummy"}
    done = subprocess.run(command, cwd=cli.folder, env=env, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, b"A short answer."), done.stderr
