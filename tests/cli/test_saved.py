"""Saved chats, their setup, and the commands that act on a conversation."""

import base64
import shutil
import subprocess
import sys

import pytest
import trio

from bareloop import BareLoop, File, Image, Suspend, Usage, open_store
from bareloop.integrations.workspace import Workspace
from bareloop.testing import Call, Say, ScriptedClient, Stall
from tests.cli.terminal import CTRL_D, ESC

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def texts(request):
    return [message.text for message in request.messages]


def talk(chat, *steps):
    """Send each line, and wait for one more of what it should show."""
    for line, told in steps:
        times = chat.text.count(told) + 1
        chat.send(line)
        chat.see(told, times)


def leave(chat):
    chat.type(CTRL_D)
    assert chat.exit_status() == 0


def test_the_setup_returns_and_flags_override_it(cli, server):
    touch = Call("run_command", {"command": "touch a"})
    server.add("Oui.", touch, "Non.", "Ja.")
    (cli.folder / "work").mkdir()
    cli.env["MINE"] = "dummy-mine"
    url = server.base_url().replace("//", "//me:dummy-password@") + "?key=dummy-query"
    flags = "--workspace", "work", "--system", "Answer in French.", "--tools", "tools.py"
    secrets = "--allow", "all", "--api-key-env", "MINE", "--base-url", url
    assert cli.terminal("-s", "s", *flags, *secrets, "go").exit_status() == 0
    assert not any(b"dummy" in each.read_bytes() for each in cli.data.glob("*.db*"))

    cli.env["BARELOOP_MODEL"] = "nope:x"
    chat = cli.chat("-s", "s", model=False)
    talk(chat, ("again", "Allow run_command?"), ("n", "Non."))
    leave(chat)
    again = "-c", "-m", "openai-chat:other", "--system", "German.", "--no-workspace", "more"
    assert cli.run(*again, model=False).stdout == "Ja.\n"

    first, second, _, last = server.requests
    assert (second.model, second.system, second.tools) == (first.model, first.system, first.tools)
    assert str(cli.folder / "work") in first.system
    assert first.system.endswith("Answer in French.")
    assert "authorization" not in second.headers
    assert (last.model, last.system, len(last.tools)) == ("other", "German.", 4)


def test_chats_are_saved_listed_and_cleared(cli, server):
    server.add("About cats.", "About dogs.", "More cats.")
    chat = cli.chat()
    talk(chat, ("Cats?", "tokens:"), ("/clear", "/help"), ("Dogs?", "tokens:"), ("/clear", "/help"))
    leave(chat)
    assert texts(server.requests[1]) == ["Dogs?"]
    listed = cli.run("sessions", model=False).stdout.splitlines()
    assert [line.split()[-1] for line in listed] == ["Dogs?", "Cats?"]

    chat = cli.terminal("--resume", model=False)
    chat.see("Resume which?")
    talk(chat, ("7", "Resume which?"), ("2", "About cats."), ("Go on", "More cats."))
    assert texts(server.requests[2]) == ["Cats?", "About cats.", "Go on"]


def test_a_turn_that_a_crash_left_open_goes_on(cli, server):
    server.add(Stall(), "Finished.")
    chat = cli.chat()
    chat.send("go")
    chat.until(lambda: server.requests)
    rival = cli.terminal("-c")
    assert (rival.exit_status(), "open elsewhere" in "".join(rival.lines)) == (1, True)
    chat.process.kill()
    chat.process.wait()
    chat = cli.chat("-c")
    chat.see("unfinished")
    chat.see("Finished.")


def test_opting_out_leaves_nothing(cli, server):
    server.add("Hush.")
    chat = cli.chat("--no-store")
    talk(chat, ("A secret", "tokens:"), ("/rewind", "dropped the turn"))
    assert not cli.data.exists()


def test_a_turn_that_never_began_leaves_no_session(cli):
    assert cli.run("-s", "s", "--tools", "tools.py", "--tools", "tools.py", "hi").returncode == 2
    assert cli.run("sessions", model=False).stdout == ""


def test_a_chat_that_cannot_be_saved_still_runs(cli, server):
    server.add("Hello.")
    (cli.folder / "home").touch()
    chat = cli.chat()
    talk(chat, ("hi", "Hello."))
    assert "will not be saved" in chat.text


def test_there_may_be_nothing_to_resume(run_here):
    for args, told in [
        (["-c", "hi"], "no chat was saved in this folder"),
        (["-r", "typo", "hi"], "no session 'typo'"),
        (["hi", "-r"], "no chat has been saved"),
        (["-c", "-s", "s", "hi"], "not allowed with"),
    ]:
        done = run_here(*args)
        assert (done.returncode, told in done.stderr) == (2, True)


def test_model_usage_compact_and_rewind(cli, server):
    def reply(request):
        is_summary = "<record>" in request.messages[0].text
        return "The gist." if is_summary else Say("Word. " * 200, usage=Usage(1000, 20))

    server.add(*[reply] * 6)
    chat = cli.chat()
    talk(chat, ("/compact", "nothing to compact"), ("one", "tokens:"))
    talk(chat, ("/model nope:x", "unknown provider"), ("/model big", "model: openai-chat:big"))
    talk(chat, ("two", "tokens:"), ("three", "tokens:"), ("/usage", "conversation: 3,000 in, 60"))
    talk(chat, ("/compact", "history compacted"), ("four", "tokens:"))
    assert [each.model for each in server.requests[:3]] == ["test", "big", "big"]
    assert "The gist." in "".join(texts(server.requests[-1]))
    leave(chat)

    chat = cli.chat("--continue", model=False)
    talk(chat, ("/usage", "conversation: 4,"), ("/rewind 9", "from 1 to 4"))
    talk(chat, ("/rewind 3", "dropped the turn: two"), (" again", "tokens:"))
    assert texts(server.requests[-1])[::2] == ["one", "two again"]
    assert server.requests[-1].model == "big"


def test_a_known_window_turns_compaction_on(cli, server):
    server.add(Say("Word. " * 200, usage=Usage(390_000, 20)), "The gist.", "Short.")
    chat = cli.chat("-m", "openai-chat:gpt-5.1")
    talk(chat, ("/usage", "of a window of 400,000"), ("one", "tokens:"), ("two", "Short."))
    assert "history compacted" in chat.text


def test_a_mention_attaches_a_file_unless_a_script_makes_it(cli, server):
    server.add("Seen.", "Text.", "Flag.")
    files = {"notes.txt": b"caf\xc3\xa9", "dot.png": PNG, "paper.pdf": b"%PDF-1.4\n%%EOF\n"}
    for name, data in {**files, "blob": b"\xff\0\xfe"}.items():
        (cli.folder / name).write_bytes(data)
    model = "-m", "anthropic:test", "--base-url", server.url
    chat = cli.chat(*model)
    talk(chat, ("See @blob", "error:"))
    chat.see("> See @blob", 2)
    chat.type("\x15See @no\t")
    chat.see("> See @notes.txt")
    talk(chat, (", @dot.png and @paper.pdf", "Seen."))
    _, notes, image, paper = server.requests[0].messages[0].parts
    assert "café" in notes.text
    assert (image, type(paper), paper.data) == (Image(PNG), File, files["paper.pdf"])
    cli.run(*model, "See @dot.png")
    cli.run(*model, "--attach", "dot.png", "See")
    assert [len(each.messages[0].parts) for each in server.requests[1:]] == [1, 2]


def test_a_resumed_chat_asks_about_suspended_calls(cli, server):
    async def suspend(call):
        return Suspend()

    async def prepare():
        calls = [Call("write_file", {"path": name, "content": f"in {name}\n"}) for name in "ab"]
        async with open_store(cli.folder / "s.db") as store, store.open("s") as journal:
            tools = Workspace(cli.folder).tools
            client = ScriptedClient(Say(*calls))
            await BareLoop(client, tools=tools, approve=suspend, journal=journal).turn("go")

    trio.run(prepare)
    server.add("Done.")
    chat = cli.chat("--store", "s.db", "-s", "s", "--workspace", ".")
    chat.see("+in a")
    talk(chat, ("y", "+in b"), ("n", "Done."))
    assert [name for name in "ab" if (cli.folder / name).exists()] == ["a"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_model_finds_and_fixes_a_failing_test(cli, server):
    def git(*args):
        done = subprocess.run(
            ["git", *args], cwd=repo, env=cli.env, capture_output=True, check=True
        )
        return done.stdout.decode()

    def after(seen, step):
        """The model takes its next step only if the last one showed what it should."""
        return lambda request: (
            step if seen in request.messages[-1].tool_results[0].text else "Lost."
        )

    (repo := cli.folder / "repo").mkdir()
    (repo / "AGENTS.md").write_text("Commit with a short subject.\n")
    (repo / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    (repo / "test_sums.py").write_text(
        "import sums, sys\nsums.add(2, 2) == 4 or sys.exit('FAILED')\nprint('passed')\n"
    )
    git("init")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    git("add", ".")
    git("commit", "-m", "Add sums")
    test = Call("run_command", {"command": f"{sys.executable} -BS test_sums.py"})
    edit = Call("edit_file", {"path": "sums.py", "old_text": "a - b", "new_text": "a + b"})
    server.add(
        test,
        after("FAILED", Call("search_files", {"pattern": "def add"})),
        after("sums.py", Call("read_file", {"path": "sums.py"})),
        after("a - b", edit),
        test,
        after("passed", Say("It passes, so I will", then=Stall())),
        Call("run_command", {"command": "git commit -am 'Fix add'"}),
        after("1 file changed", "Committed."),
    )

    chat = cli.chat("--workspace", "repo")
    talk(chat, ("Fix the failing test", "Allow run_command?"), ("a", "Allow edit_file?"))
    assert {"-    return a - b", "+    return a + b"} <= set(chat.lines)
    assert "a - b" in (repo / "sums.py").read_text()
    talk(chat, ("y", "so I will"))
    chat.type(ESC)
    chat.see("stopped")
    leave(chat)

    chat = cli.chat("--continue", model=False)
    chat.see("[stopped]")
    talk(chat, ("Commit it", "command: git commit"), ("y", "Committed."))
    leave(chat)
    assert all("Commit with a short subject." in each.system for each in server.requests)
    assert git("log", "--format=%s").splitlines() == ["Fix add", "Add sums"]
    assert git("show", "HEAD:sums.py").endswith("a + b\n")
    assert not git("status", "--porcelain")
