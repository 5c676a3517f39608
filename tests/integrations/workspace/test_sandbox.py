"""Commands in the real bubblewrap. Every file, socket and server here is the test's own."""

import os
import shlex
import socket
import subprocess
import sys

import pytest
import trio

from bareloop import ConfigError, open_store
from bareloop.integrations.workspace import Permissions, Workspace
from bareloop.testing import Call
from tests.integrations.workspace.helpers import call, fill, git, loop_for, until
from tests.outside import program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(program('bwrap'))}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


async def run(workspace, command):
    return await call(workspace.tools, "run_command", command=command)


def python(code):
    return shlex.join([sys.executable, "-Sc", code])


async def test_it_writes_only_in_the_folder(root):
    git(root, "init")
    git(root, "init", "lib/inner")
    fill(root, {"conf/tools.py": "mine", "../outside": "mine"})
    workspace = Workspace(root, sandbox=True, protected=[root / "conf/tools.py", root / "new/a"])
    works = "echo x > a && mkdir b && mv a b && touch conf/c /tmp/d && git status -s b && exit 3"
    assert (await run(workspace, works)).text == "?? b/\n[Ended with exit code 3.]"
    for command in [
        *(f"echo x > {x}" for x in (".git/hooks/a", "lib/inner/.git/a", "conf/tools.py")),
        *(f"mv {x} moved" for x in (".git", "conf", "lib")),
        "mkdir -p new && echo x > new/a",
        "echo x > ../outside",
    ]:
        assert (await run(workspace, command)).outcome == "error", command
    assert sorted(os.listdir(root)) == [".git", "b", "conf", "lib"]
    assert (root / "../outside").read_text() == (root / "conf/tools.py").read_text() == "mine"


async def test_no_repository_can_be_planted_and_nothing_stray_stays(root):
    assert (await run(Workspace(root, sandbox=True), "git init -q")).outcome == "error"
    assert os.listdir(root) == []


@pytest.mark.parametrize("at_home", [False, True])
async def test_it_sees_no_secret_or_store(root, at_home):
    git(root, "init")
    git(root, "remote", "add", "origin", "https://me:dummy-hush@example.com/a")
    git(root, "remote", "add", "other", "https://dummy-hush@example.com/a")
    for key in "github.token", "sendemail.smtpPass", "http.extraHeader":
        git(root, "config", key, "dummy-hush")
    git(root, "config", "remote.other.proxy", "me:dummy-hush@example.com")
    names = ".env app/.env.local .ssh/id mine ../.netrc ../.ssh/id ../other/.env"
    fill(root, dict.fromkeys(names.split(), "dummy-hush") | {"open": "dummy-open"})
    workspace = Workspace(
        root.parent if at_home else root, sandbox=True, secret_paths=[root / "mine"]
    )
    async with open_store(root / "chats") as store, store.open("dummy-hush"):
        (root / "alias").hardlink_to(root / "chats-wal")
        seen = await run(workspace, f"cd {root}; grep -rha dummy- ~; cat {names} chats* alias")
    assert ("dummy-open" in seen.text, "dummy-hush" in seen.text) == (True, False)
    assert "example.com" in (await run(workspace, f"git -C {root} remote -v")).text


async def test_it_sees_no_other_project(root, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(program('bwrap'))}:/usr/bin:/bin")
    result = await run(Workspace(root, sandbox=True), f"test -e {__file__}")
    assert result.outcome == "error" or __file__.startswith(("/opt/", "/usr/"))


async def test_a_secret_is_not_replaced_unasked(root):
    fill(root, {".env": "mine"})
    result = await call(Workspace(root, sandbox=True).tools, "write_file", path=".env", content="")
    assert (result.outcome, (root / ".env").read_text()) == ("error", "mine")


async def test_a_secret_that_is_saved_beside_a_background_command(root):
    (root / ".bash_history").symlink_to(os.devnull)
    async with Workspace(root, sandbox=True).open() as workspace:
        await call(workspace.tools, "run_command", command="sleep 300", background=True)
        fill(root, {"app/.env": "dummy-hush"})
        assert (await run(workspace, "cat app/.env 2>/dev/null; echo $?")).text == "1\n"
        assert (await run(workspace, "echo > /dev/null && ! touch .git/a")).outcome == "ok"
    assert sorted(os.listdir(root)) == [".bash_history", "app"]


async def test_git_works_in_a_worktree_and_beside_a_tracked_secret(root):
    fill(root, {"app/a": "old\n", "app/test.pem": "dummy-hush\n"})
    fill(root.parent, {".gitconfig": "[user]\nname = a\nemail = a@example.com\n"})
    git(root, "init")
    git(root, "add", ".")
    git(root, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "First")
    git(root, "worktree", "add", "../tree")
    for folder in root, root / "../tree":
        workspace = Workspace(folder / "app", sandbox=True)
        result = await run(workspace, "echo new > a; git config user.name; git diff; git status -s")
        assert (result.text[:2], "+new" in result.text) == ("a\n", True), result.text
        assert result.text.endswith("+new\n M a\n")
        assert (await run(workspace, "git commit -am Second")).outcome == "error"


async def test_it_has_no_network_but_its_own(root, monkeypatch):
    monkeypatch.chdir(root)
    workspace = Workspace(root, sandbox=True)
    with socket.create_server(("127.0.0.1", 0)) as ours, socket.socket(socket.AF_UNIX) as local:
        local.bind("socket")
        local.listen()
        for code in f"create_connection({ours.getsockname()})", "socket(1).connect('socket')":
            result = await run(workspace, python(f"import socket; socket.{code}"))
            assert "ConnectionRefused" in result.text or "PermissionError" in result.text
    own = "import socket as s; x = s.create_server(('127.0.0.1', 0))"
    own += "; s.create_connection(x.getsockname())"
    assert (await run(workspace, python(own))).outcome == "ok"


HOLDS_A_LOCK = "setsid flock lock sh -c ': > ready; sleep 300' &"
UNTIL_READY = "until [ -e ready ]; do sleep 0.02; done"


def is_free(root):
    return subprocess.run(["flock", "-n", root / "lock", "true"]).returncode == 0


async def test_a_daemon_ends_with_its_command(root):
    result = await run(Workspace(root, sandbox=True), f"{HOLDS_A_LOCK} {UNTIL_READY}")
    assert (result.outcome, is_free(root)) == ("ok", True)


async def test_a_cancelled_command_can_clean_up(root):
    command = "trap ': > cleaned; exit' TERM; : > ready; sleep 300 & wait"
    loop = loop_for(Workspace(root, sandbox=True).tools, Call("run_command", {"command": command}))
    async with loop.turn_stream("Go."):
        await until((root / "ready").exists)
    assert sorted(os.listdir(root)) == ["cleaned", "ready"]


async def test_the_sandbox_dies_with_the_program(root):
    code = f"""
import trio
from bareloop.integrations.workspace import Workspace
[run] = [x for x in Workspace({str(root)!r}, sandbox=True).tools if x.name == "run_command"]
trio.run(run.function, {f"{HOLDS_A_LOCK} sleep 300"!r})
"""
    process = await trio.lowlevel.open_process([sys.executable, "-c", code])
    try:
        await until((root / "ready").exists)
        assert not is_free(root)
    finally:
        process.kill()
        await process.wait()
    await until(lambda: is_free(root))


async def test_what_needs_approval(root):
    asked = []

    async def ask(question):
        asked.append(question.warning)
        return True

    workspace = Workspace(root, sandbox=True)
    calls = [
        Call("write_file", {"path": "a", "content": ""}),
        Call("run_command", {"command": "touch b"}),
        Call("write_file", {"path": ".git/a", "content": ""}),
        Call("run_outside_sandbox", {"command": "touch ../c"}),
    ]
    for approve, outcomes in [
        (None, "ok ok error denied"),
        (Permissions(workspace).approve, "ok ok denied denied"),
        (Permissions(workspace, ask=ask).approve, "ok ok ok ok"),
    ]:
        assert not (root / "../c").exists()
        output = await loop_for(workspace.tools, *calls, approve=approve).turn("Go.")
        assert [result.outcome for result in output.tool_results] == outcomes.split()
    assert (len(asked), all(asked), (root / "../c").exists()) == (2, True, True)

    approve = Permissions(workspace, protected=[root / "a"]).approve
    for tools in workspace.tools, Workspace(root).tools:  # The second has no sandbox.
        loop = loop_for(tools, Call("run_command", {"command": "rm a"}), approve=approve)
        assert (await loop.turn("Go.")).tool_results[0].outcome != "ok"


async def test_a_guarded_tool_is_asked_about_whatever_ran_before_it(root):
    workspace = Workspace(root, sandbox=True)
    write = Call("write_file", {"path": "a", "content": "x"})
    edit = Call("edit_file", {"path": "a", "old_text": "x", "new_text": "y"})
    approve = Permissions(workspace, guarded=["edit_file"]).approve
    output = await loop_for(workspace.tools, write, edit, approve=approve).turn("Go.")
    assert [result.outcome for result in output.tool_results] == ["ok", "denied"]


def test_where_it_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="install the package bubblewrap"):
        Workspace(tmp_path, sandbox=True)
    fill(tmp_path, {"bwrap": "#!/bin/sh\necho setting up uid map: denied >&2; exit 1"})
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match=r"uid map: denied.*AppArmor"):
        Workspace(tmp_path, sandbox=True)
