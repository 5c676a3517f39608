"""The system prompt, and commands that are watched, cancelled or left running."""

import contextlib
import subprocess
import sys

import pytest
import trio

from bareloop import ToolProgress
from bareloop.integrations.workspace import Workspace, commands, workspace_tools
from bareloop.testing import Call
from tests.integrations.workspace.helpers import assert_gone, call, fill, git, loop_for, pids_in

SERVER = "echo up; sleep 300 & echo $$ $! > pids; wait"


def test_the_system_prompt(tmp_path, caplog):
    fill(tmp_path, {"AGENTS.md": "Not ours.", "repo/AGENTS.md": "Use tabs.\r\né".encode("utf-16")})
    fill(tmp_path, {"repo/.git/HEAD": "", "repo/app/NOTES.md": "Run\rmake." + "x" * 100_000})
    (notes := tmp_path / "repo/app/AGENTS.md").symlink_to("NOTES.md")
    workspace = Workspace(notes.parent)
    prompt = workspace.system_prompt()
    places = [prompt.index(each) for each in (str(notes.parent), "Use tabs.\né", "Run\nmake")]
    assert places == sorted(places)
    assert (prompt.endswith("[The file goes on.]"), len(prompt) < 67_000) == (True, True)
    notes.unlink()
    notes.symlink_to(tmp_path / "AGENTS.md")
    assert "Not ours" not in prompt + workspace.system_prompt()
    assert "AGENTS.md is left out: it leads outside" in caplog.text


async def test_output_is_live_and_survives_a_cancel(tmp_path):
    command = r"printf 'caf\303'; until [ -e go ]; do sleep 0.02; done; printf '\251\n'; sleep 300"
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": command}))
    pieces = []
    async with loop.turn_stream("Go.") as events:
        async for event in events:
            if isinstance(event, ToolProgress):
                pieces.append(event.text)
                (tmp_path / "go").touch()
                if len(pieces) == 2:
                    break
    assert pieces == ["caf", "é\n"]
    await loop.turn("And?")
    [result] = loop.client.requests[-1].messages[2].tool_results
    assert (result.outcome, result.text.endswith("so far:\ncafé\n")) == ("interrupted", True)


async def test_an_outer_cancel_is_not_swallowed(tmp_path):
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": SERVER}))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(loop.turn, "Go.")
        await pids_in(tmp_path / "pids")
        nursery.cancel_scope.cancel()
    assert len(loop.client.requests) == 1
    assert loop.history[-1].tool_results[0].text.endswith("so far:\nup\n")


@pytest.mark.parametrize("command", ["commit --allow-empty", "tag -a v1", "rebase -i --root"])
async def test_no_editor_opens(tmp_path, monkeypatch, command):
    for name in "EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR":
        monkeypatch.setenv(name, "sleep 300 #")
    monkeypatch.setenv("HOME", str(tmp_path))
    editors = '[core]\neditor = "sleep 300 #"\n[sequence]\neditor = "sleep 300 #"\n'
    fill(tmp_path, {".gitconfig": editors + "[user]\nname = a\nemail = a@example.com\n"})
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "-m", "First")
    tools = workspace_tools(tmp_path, command_timeout=30)
    result = await call(tools, "run_command", command=f"git {command}")
    assert (result.outcome, "No editor can open" in result.text) == ("error", True)
    for start in "GIT_EDITOR=true git", "EDITOR=true git", "git -c core.editor=true":
        both = f"{start} commit --allow-empty --amend && {start} rebase -i --root"
        assert (await call(tools, "run_command", command=both)).outcome == "ok"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(commands, "_STARTING_SECONDS", 0)


async def start(workspace, command):
    result = await call(workspace.tools, "run_command", command=command, background=True)
    return result.text.rpartition("the id ")[2].rstrip(".]")


@pytest.mark.parametrize("how", ["leave", "raise", "cancel"])
async def test_background_commands_outlast_turns_and_end_with_the_block(tmp_path, quick, how):
    with trio.CancelScope() as scope, contextlib.suppress(KeyError):
        async with Workspace(tmp_path).open() as workspace:
            number = await start(workspace, SERVER)
            pids = await pids_in(tmp_path / "pids")
            assert "Running" in (await call(workspace.tools, "command_output", id=number)).text
            if how == "raise":
                raise KeyError
            if how == "cancel":
                scope.cancel()
    assert_gone(*pids)
    assert "workspace.open()" in await start(workspace, "true")


async def test_reading_and_stopping_background_commands(tmp_path, quick, monkeypatch):
    monkeypatch.setattr(commands, "MAX_BACKGROUND", 2)
    async with Workspace(tmp_path).open() as workspace:
        tools = workspace.tools
        server = await start(workspace, SERVER)
        short = await start(workspace, "until [ -e go ]; do sleep 0.02; done; echo no; exit 3")
        assert "2 run already" in await start(workspace, "true")
        (tmp_path / "go").touch()
        ended = await call(tools, "command_output", id=short, wait=60)
        assert (ended.outcome, ended.text) == ("error", "no\n[Ended with exit code 3.]")
        pids = await pids_in(tmp_path / "pids")
        assert (await call(tools, "stop_command", id=server)).text.endswith("[Stopped.]")
        assert_gone(*pids)
        assert "No background command" in (await call(tools, "stop_command", id=server)).text
        assert "could not start" in await start(workspace, "\0")


def test_on_windows_the_modules_load_and_say_what_they_need():
    code = """
import os, signal, trio, bareloop
del trio.lowlevel.FdStream, signal.SIGKILL, os.killpg, os.fwalk, os.O_NOFOLLOW
from bareloop.integrations import acp, mcp, workspace
import bareloop.integrations.mcp.links
os.name = "nt"
for make in acp.Stdio, lambda: workspace.Workspace("."):
    try:
        make()
    except bareloop.ConfigError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.count("on Windows, use WSL") == 2, done.stderr
