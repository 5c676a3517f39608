import os
import shlex
import signal
import sys
import tracemalloc

import pytest
import trio

from bareloop import ConfigError, TurnCancelled
from bareloop.clients.presets import PRESETS
from bareloop.integrations.workspace import READ_ONLY_TOOLS, workspace_tools
from bareloop.testing import Call
from tests.integrations.workspace.helpers import assert_gone, call, loop_for, pids_in, runs, until

STUBBORN = "trap '' TERM; sleep 300 & echo $$ $! > pids; wait"


async def run(root, command, *, timeout=None, **options):
    tools = workspace_tools(root, **options)
    return await call(tools, "run_command", command=command, timeout=timeout)


async def test_both_outputs_in_order_from_the_root_without_stdin(tmp_path):
    result = await run(tmp_path, r"pwd; echo two >&2; cat; printf 'caf\351'")
    assert (result.outcome, result.text) == ("ok", f"{tmp_path.resolve()}\ntwo\ncaf\ufffd")


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("echo no; exit 3", "no\n[Ended with exit code 3.]"),
        ("kill -9 $$", "[Ended with signal 9 (Killed"),
        ("echo \0", "The command could not start: embedded null"),
        pytest.param("#" * 3_000_000, "The command could not start", id="too long"),
    ],
)
async def test_failures_are_error_results(tmp_path, command, text):
    result = await run(tmp_path, command)
    assert result.outcome == "error"
    assert result.text.startswith(text)


@pytest.mark.parametrize(("asked", "allowed"), [(0.2, 300), (300, 0.2), (None, 0.2), (-1, 0.2)])
async def test_timeout(tmp_path, asked, allowed):
    result = await run(tmp_path, "sleep 300", timeout=asked, command_timeout=allowed)
    assert (result.outcome, result.text) == ("error", "[Timed out after 0.2 s and was stopped.]")


async def test_200_mb_are_capped_while_reading(tmp_path):
    await run(tmp_path, "true")  # Imports are not what is measured.
    tracemalloc.start()
    try:
        result = await run(tmp_path, "echo first; yes | head -c 200000000; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size, rest = result.text.split("\n", 1)
    assert "wrote 200,000,011 bytes" in size
    assert rest.startswith("first\ny\n") and rest.endswith("y\nlast\n")
    assert len(result.text) < 30_500
    assert peak < 20_000_000


async def test_endless_output_leaves_other_turns_running(tmp_path):
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": "echo $$ >p; yes"}))
    async with loop.turn_stream("Go."):
        pids = await pids_in(tmp_path / "p")
        assert (await run(tmp_path, "echo other")).text == "other\n"
    assert_gone(*pids)


async def test_returns_on_exit_and_ends_a_background_child_that_holds_the_pipe(tmp_path):
    result = await run(tmp_path, "trap '' TERM; sleep 300 & echo $$ $!")
    assert result.outcome == "ok"
    assert_gone(*map(int, result.text.split()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a session's processes")
@pytest.mark.parametrize(
    "command",
    [
        "timeout 300 sh -c 'echo $PPID $$ > pids; exec sleep 300' | cat",
        "set -m; sleep 300 & echo $! > pids; wait",
    ],
)
async def test_a_cancel_reaches_the_groups_that_a_command_starts(tmp_path, command):
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": command}))
    async with loop.turn_stream("Go."):
        pids = await pids_in(tmp_path / "pids")
    assert not any(map(runs, pids))


async def test_a_daemon_that_left_the_session_does_not_hold_up_the_result(tmp_path):
    code = "import subprocess as s; print(s.Popen(['sleep', '300'], start_new_session=True).pid)"
    result = await run(tmp_path, shlex.join([sys.executable, "-c", code]))
    os.kill(int(result.text), signal.SIGKILL)
    assert result.outcome == "ok"


@pytest.mark.parametrize("how", ["cancel", "scope", "leave"])
async def test_the_group_is_gone_when_the_turn_ends(tmp_path, how):
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": STUBBORN}))
    with trio.CancelScope() as scope:
        async with loop.turn_stream("Go.") as events:
            pids = await pids_in(tmp_path / "pids")
            if how == "cancel":
                loop.cancel()
                with pytest.raises(TurnCancelled):
                    await events.collect()
            elif how == "scope":
                scope.cancel()
                await trio.sleep_forever()
    assert_gone(*pids)
    assert [result.outcome for result in events.output.tool_results] == ["interrupted"]
    assert (await loop.turn("Again.")).text == "Done."


async def test_term_comes_before_kill(tmp_path):
    command = "trap ': > cleaned; exit' TERM; : > ready; sleep 300 & wait"
    loop = loop_for(workspace_tools(tmp_path), Call("run_command", {"command": command}))
    async with loop.turn_stream("Go."):
        await until((tmp_path / "ready").exists)
    assert (tmp_path / "cleaned").exists()


async def test_a_cancel_at_any_step_of_starting_leaves_no_process_or_descriptor(
    tmp_path, monkeypatch
):
    started, open_process = [], trio.lowlevel.open_process

    async def spy(*args, **kwargs):
        started.append(await open_process(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(trio.lowlevel, "open_process", spy)
    tools, descriptors, steps = workspace_tools(tmp_path), len(os.listdir("/dev/fd")), 0
    while len(started) < 12:
        steps += 1 + steps // 30
        async with loop_for(tools, Call("run_command", {"command": "sleep 300"})).turn_stream("Go"):
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
        assert all(process.returncode is not None for process in started)
    assert len(os.listdir("/dev/fd")) == descriptors


async def test_secrets_stay_out_of_the_environment_unless_given(tmp_path, monkeypatch):
    names = {name for preset in PRESETS.values() for name in preset.key_variables}
    names |= {"GH_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "MYSQL_PWD", "my_api_key_2"}
    for name in names:
        monkeypatch.setenv(name, "dummy-hush")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:dummy-hush@localhost/db")
    harmless = ["TOKENIZERS_PARALLELISM", "GIT_CONFIG_KEY_0", "KEYBOARD", "SSH_AUTH_SOCK"]
    for name in harmless:
        monkeypatch.setenv(name, "dummy-kept")
    result = await run(tmp_path, "env | grep dummy-", env={"GH_TOKEN": "dummy-given"})
    expected = {"GH_TOKEN=dummy-given", *(f"{name}=dummy-kept" for name in harmless)}
    assert set(result.text.split()) == expected
    assert "dummy-given" not in repr(workspace_tools(tmp_path, env={"GH_TOKEN": "dummy-given"}))


async def test_changes_in_one_round_happen_in_order(tmp_path):
    loop = loop_for(
        workspace_tools(tmp_path),
        Call("write_file", {"path": "a", "content": "1\n"}),
        Call("run_command", {"command": "sleep 0.1; echo 2 >> a"}),
        Call("edit_file", {"path": "a", "old_text": "2", "new_text": "3"}),
        Call("read_file", {"path": "a"}),
    )
    assert (await loop.turn("Go.")).tool_results[-1].text == "1\n3\n"


def test_read_only(tmp_path):
    names = [tool.name for tool in workspace_tools(tmp_path)]
    assert names == ["run_command", "read_file", "write_file", "edit_file", "list_files"]
    assert {tool.name for tool in workspace_tools(tmp_path, read_only=True)} == READ_ONLY_TOOLS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "no/such/folder"}, "is not a folder"),
        ({"root": None}, "path of a folder"),
        ({"env": {"A": 1}}, "strings"),
        ({"command_timeout": 0}, "command_timeout"),
        ({"max_output": "many"}, "max_output"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        workspace_tools(**{"root": ".", **options})
