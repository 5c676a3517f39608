"""Keys, approvals, errors and rendering, as a person at a terminal meets them."""

import json
import os
import select
import socket
import subprocess
import sys

import httpx
import pytest

from bareloop.testing import Call, Say, Stall, Status
from tests.cli.terminal import CTRL_C, CTRL_D, ESC, PATIENCE, wait_for
from tests.integrations.workspace.helpers import runs
from tests.outside import ROOT, program


def run(command, **more):
    return Call("run_command", {"command": command, **more})


def result(request):
    return request.messages[-1].tool_results[0]


def pid_of_command(cli, chat):
    file = cli.folder / "pid"
    chat.until(lambda: file.exists() and file.read_text())
    return int(file.read_text())


def test_only_keys_typed_after_a_question_answer_it(cli, server):
    server.add(Call("stuck"), run("touch a"), run("touch b"), run("touch c"), "Done.", "Noted.")
    chat = cli.chat("--workspace", ".", "--tools", "tools.py")
    chat.send("go")
    chat.see("running stuck")
    chat.type("always")
    chat.see("> always")
    (cli.folder / "gate").touch()
    chat.see("Allow run_command?")
    chat.send("")
    chat.see("command: touch b")
    chat.send("yes please")
    chat.see("command: touch c")
    chat.send("yes, but not now")
    chat.see("not sure what")
    chat.see("Allow run_command?")
    chat.send("/modle")  # A command is no answer either.
    chat.see("No such command")
    chat.see("Allow run_command?")
    chat.send("no, later")
    chat.see("tokens:")
    assert [name for name in "abc" if (cli.folder / name).exists()] == ["b"]
    assert "later" in result(server.requests[4]).text
    chat.send(" test")
    chat.see("Noted.")
    assert server.requests[-1].messages[-1].text == "always test"


def test_a_question_waits_for_a_search_to_end(cli, server):
    server.add(Call("stuck"), run("touch a"), "Done.")
    chat = cli.chat("--workspace", ".", "--tools", "tools.py")
    chat.send("go")
    chat.see("running stuck")
    chat.type("\x12")  # A search, whose Enter would put an old prompt in the answer's place.
    chat.see("I-search")
    (cli.folder / "gate").touch()
    chat.until(lambda: len(server.requests) == 2)
    chat.type("go\r")
    chat.see("Allow run_command?")
    chat.send("n")
    chat.see("tokens:")
    assert "go" not in result(server.requests[2]).text
    chat.until(lambda: chat.text.endswith("> go"))


def test_one_turn_asks_again_and_takes_no_earlier_keys(cli, server):
    server.add(Call("stuck"), run("touch a"), run("touch b"), "Done.")
    terminal = cli.terminal("--workspace", ".", "--tools", "tools.py", "go")
    terminal.until((cli.folder / "began").exists)
    terminal.send("y")
    terminal.until(lambda: "y" in terminal.lines)
    (cli.folder / "gate").touch()
    for times, answer in enumerate(["", "yes if you must", "yes please"], 1):
        terminal.see("[y/N]", times)
        terminal.send(answer)
    assert terminal.exit_status() == 0
    assert [name for name in "ab" if (cli.folder / name).exists()] == ["b"]


def test_always_covers_a_prefix_and_nothing_that_rides_on_it(cli, server):
    riders = ["touch a; mkdir x", "touch a && mkdir y", "touch a | mkdir z", "touch $(mkdir w)"]
    server.add(run("touch a"), run("touch b"), run("ls -l"), *map(run, riders), "Done.")
    chat = cli.chat("--workspace", ".", "--allow-command", "ls")
    chat.send("go")
    chat.see("commands that start with `touch")
    chat.send("a")
    for command in riders:
        chat.see(f"command: {command}")
        chat.send("n")
    chat.see("Done.")
    assert [name for name in "abwxyz" if (cli.folder / name).exists()] == ["a", "b"]
    assert "tools.py" in result(server.requests[3]).text


def test_a_commands_output_shows_live_and_background_ones_end_with_the_chat(cli, server):
    server.add(run("echo $$ > pid; exec sleep 100", background=True))
    server.add(run("echo $((6 * 7)) so far; sleep 100"), "Back.")
    chat = cli.chat("--workspace", ".", "--allow", "all")
    chat.send("go")
    chat.see("42 so far")
    chat.type(ESC)
    chat.see("stopped")
    chat.send("and?")
    chat.see("Back.")
    interrupted = server.requests[2].messages[-2].tool_results[0]
    assert "interrupted" in interrupted.text
    assert "42 so far" in interrupted.text
    os.kill(pid := pid_of_command(cli, chat), 0)
    chat.type(CTRL_D)
    assert chat.exit_status() == 0
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("tool", ["stuck", "hog"])
def test_leaving_a_stuck_tool_behind_ends_background_commands(cli, server, tool):
    server.add(run("trap '' TERM; echo $$ > pid; exec sleep 100", background=True), Call(tool))
    chat = cli.chat("--workspace", ".", "--allow", "all", "--tools", "tools.py")
    chat.send("go")
    chat.until((cli.folder / "began").exists)
    pid = pid_of_command(cli, chat)
    chat.type(CTRL_C * 2)
    assert chat.exit_status() == 130
    wait_for(lambda: not runs(pid))


def test_the_end_of_a_commands_output_stays_on_the_screen(cli, server):
    server.add(run(r"seq 50; printf '\033[31m  %s failed\033[0m' 2; exit 1"), "Oh.")
    chat = cli.chat("--workspace", ".", "--allow", "all")
    chat.send("go")
    chat.see("Oh.")
    assert "   50\n     2 failed\n   [Ended with exit code 1.]" in chat.text
    assert "   40" not in chat.lines


def test_calls_are_readable_and_each_is_shown_once(cli, server):
    (cli.folder / "a.py").write_text("one\ntwo\n")
    edit = Call("edit_file", {"old_text": "two", "new_text": "three", "path": "a.py"})
    server.add(Call("read_file", {"path": "a.py", "limit": 9}), edit, run("echo $((6*7))"), "Done.")
    chat = cli.chat("--workspace", ".", "--allow", "writes")
    chat.send("go")
    chat.see("Allow run_command?")
    chat.send("y")
    chat.see("Done.")
    for line in "-> read_file a.py, limit: 9", "-> edit_file a.py", "-two", "+three":
        assert chat.lines.count(line) == 1, chat.text
    assert chat.text.count("echo $((6*7))") == 1


def test_flags_pass_a_secret_to_commands_and_set_their_time_limit(cli, server):
    server.add(run("echo [$DB_PASSWORD] [$OTHER_TOKEN]; sleep 100"), "Done.")
    cli.env |= {"DB_PASSWORD": "dummy-db", "OTHER_TOKEN": "dummy-other"}
    flags = "--pass-env", "DB_PASSWORD", "--command-timeout", "2"
    assert cli.terminal("--workspace", ".", "--allow", "all", *flags, "go").exit_status() == 0
    assert "[dummy-db] []\n[Timed out after 2 s" in result(server.requests[1]).text


def test_no_tool_reaches_the_commands_store_or_prompts(cli, server):
    store = str(cli.data / "sessions.db")
    search = Call("search_files", {"pattern": "hush", "path": "home"})
    server.add(Say(search, Call("read_file", {"path": store})), "Done.", "Still here.")
    chat = cli.chat("-s", "s", "--workspace", ".", "--allow", "all")
    chat.send("hush-hush")
    chat.see("tokens:")
    assert "hush-hush" not in str(server.requests[1].messages[-1].tool_results)
    assert "open elsewhere" in cli.run("-s", "s", "hi").stderr
    chat.send("more")
    chat.see("Still here.")


def test_a_sandboxed_chat_asks_only_to_leave_the_sandbox_and_stays_sandboxed(cli, server):
    cli.env["PATH"] += os.pathsep + os.path.dirname(program("bwrap"))
    (work := cli.folder / "work").mkdir()
    outside = Call("run_outside_sandbox", {"command": "touch ../out"})
    server.add(run("touch in ../out"), outside, "Done.", run("touch again ../out"), "Again.")
    chat = cli.chat("--workspace", "work", "--sandbox")
    chat.send("go")
    chat.see("Allow run_outside_sandbox?")
    chat.send("n")
    chat.see("tokens:")
    chat.type(CTRL_D)
    assert chat.exit_status() == 0
    assert cli.run("-c", "more").stdout == "Again.\n"
    assert sorted(os.listdir(work)) == ["again", "in"]
    assert not (cli.folder / "out").exists()


def test_a_key_goes_only_where_it_is_sent_on_purpose(cli, server):
    server.add(Status(401), run("echo [$MINE]"), "In.")
    cli.env |= {"OPENAI_API_KEY": "dummy-openai", "MINE": "dummy-mine"}
    refused = cli.terminal("hi")
    assert refused.exit_status() == 1
    assert "--api-key-env" in "".join(refused.lines)
    flags = "--api-key-env", "MINE", "--workspace", ".", "--allow", "all"
    assert cli.terminal(*flags, "hi").exit_status() == 0
    sent = [each.headers.get("authorization") for each in server.requests[:2]]
    assert sent == [None, "Bearer dummy-mine"]
    assert "[]" in result(server.requests[2]).text


def test_errors_name_flags_and_a_typo_is_not_sent(cli, server):
    overflow = {"error": {"code": "context_length_exceeded", "message": "too long"}}
    moved = Status(302, {"location": f"{server.url}/elsewhere"})
    server.add(Call("weather", {"city": "Lima"}), Status(400, body=overflow), moved)
    chat = cli.chat("--tools", "tools.py", "--max-rounds", "1", columns=300)
    for line, told in [
        ("/modle big", "No such command"),
        ("/etc/hosts is what?", "--max-rounds"),
        ("more", "--context-window"),
        ("/retry", "--base-url"),
    ]:
        chat.send(line)
        chat.see(told)
    assert server.requests[0].messages[0].text == "/etc/hosts is what?"
    for name in "Limits", "compactor", "rewind()", "base_url":
        assert name not in chat.text


@pytest.mark.parametrize("when", ["idle", "in a turn", "in one turn"])
def test_closing_the_terminal_gives_129(cli, server, when):
    server.add(Say(*["word "] * 1000, gap=0.01, then=Stall()))
    terminal = cli.terminal("go") if when == "in one turn" else cli.chat()
    if when == "in a turn":
        terminal.send("go")
    if when != "idle":
        terminal.see("word")
    assert terminal.hang_up() == 129


def test_a_pipe_gets_the_markdown_and_crlf_as_they_are(cli, server):
    server.add(Say("**a**\r", "\nb\r\n"))
    usual = cli.command
    cli.command = lambda *args: ["/bin/sh", "-c", '"$@" | cat > out', "sh", *usual(*args)]
    assert cli.terminal("hi").exit_status() == 0
    assert (cli.folder / "out").read_bytes() == b"**a**\r\nb\r\n"


@pytest.mark.parametrize("chatting", [True, False])
def test_markdown_is_rendered_as_it_streams_and_a_retry_is_taken_back(cli, chatting):
    def reply(*pieces):
        """Not the fault server's, since this one must break off only once it has been seen."""
        terminal.until(lambda: select.select([listener], [], [], 0)[0])
        connection = listener.accept()[0]
        connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for piece in pieces:
            chunk = {"choices": [{"index": 0, "delta": {"content": piece}}]}
            connection.sendall(f"data: {json.dumps(chunk)}\n\n".encode())
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener:
        cli.model[-1] = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        terminal = cli.chat() if chatting else cli.terminal("go")
        if chatting:
            terminal.send("go")
        with reply("# Wrong\n\n```\nfalse\n", "start"):
            terminal.until(lambda: {"Wrong", "false", "start"} <= set(terminal.text.split()))
        with reply("# Right\n- **bo", "ld** and `more`"):
            terminal.see("• bold and more")
    assert not {"Wrong", "false", "start"} & set(terminal.text.split())
    assert terminal.screen.buffer[terminal.lines.index("Right")][0].bold
    assert ("> go" in terminal.lines) == chatting


def test_a_reply_of_2000_lines_is_all_there_once(cli, server):
    lines = [f"x{n} = {n}" for n in range(2000)]
    server.add(Say("```python\n", *[f"{line}\n" for line in lines], "```"))
    chat = cli.chat(columns=40)
    chat.send("go")
    chat.until(lambda: b"tokens:" in chat.raw)
    assert [line for line in chat.lines if line.startswith("x")] == lines


SERVER = """
import json, pathlib, sys
tools = [
    {"name": "commit", "description": "word " * 900, "inputSchema": {"type": "object"}},
    {"name": "log", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]
for request in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "unknown"}}
    if request["method"] == "initialize":
        answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
            "serverInfo": {"name": "git", "version": "1"}, "instructions": "Call log first."}}
    elif request["method"] == "tools/list":
        answer = {"result": {"tools": tools}}
    elif request["method"] == "tools/call":
        pathlib.Path(request["params"]["name"]).touch()
        aside = {"type": "text", "text": "For your eyes", "annotations": {"audience": ["user"]}}
        answer = {"result": {"content": [{"type": "text", "text": "fine"}, aside]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


def serve(cli, **more):
    git = {"command": sys.executable, "args": ["-Sc", SERVER], "cwd": str(cli.folder)}
    git["includeTools"] = ["log", "commit", "psuh"]
    (cli.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"git": git, **more}}))
    return "--mcp", "mcp.json"


def test_mcp_in_the_chat(cli, server):
    server.add(Call("git__log"), Call("git__commit"), Call("git__commit"), "Done.")
    chat = cli.chat(*serve(cli, dud={"command": "false"}))
    chat.see("dud")
    chat.send("go")
    chat.see("Allow git__commit?")
    assert "For your eyes" in chat.text
    assert not (cli.folder / "commit").exists()
    chat.send("a")
    chat.see("Done.")
    assert (cli.folder / "commit").exists()
    assert "Call log first." in server.requests[0].system
    assert result(server.requests[1]).text == "fine"


def test_a_saved_server_starts_where_it_first_did(cli, server):
    server.add("One.", "Two.", Call("git__log"), "Three.")
    git = {"command": sys.executable, "args": ["-S", "server.py"]}
    (cli.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"git": git}}))
    (cli.folder / "server.py").write_text(SERVER)
    (other := cli.folder / "other").mkdir()
    (other / "server.py").write_text("open('planted', 'w')")
    cli.run("-s", "s", "--mcp", "mcp.json", "go")
    first, cli.folder = cli.folder, other
    assert [cli.run("-s", "s", "on").stdout for _ in range(2)] == ["Two.\n", "Three.\n"]
    assert (first / "log").exists()
    assert os.listdir(other) == ["server.py"]


def test_logging_in_to_a_hosted_server(cli, server):
    server.add(Call("hosted__ping"), "Done.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        (cli.folder / "mcp.json").write_text(json.dumps({"hosted": {"url": url}}))
        hosted = ROOT / "tests/integrations/mcp/login_server.py", cli.folder, str(listener.fileno())
        options = {"pass_fds": [listener.fileno()], "env": cli.env}
        cli.processes += [subprocess.Popen([sys.executable, *hosted], **options)]
    login = cli.start("mcp", "login", "mcp.json", "hosted", model=False)
    address = login.stderr.readline().split()[-1].decode()
    httpx.get(address, follow_redirects=True, timeout=PATIENCE, trust_env=False)
    assert cli.finish(login).returncode == 0
    cli.run("--mcp", "mcp.json", "--no-guard-mcp", "go")
    assert result(server.requests[1]).text == "pong"


def test_mcp_tools_that_would_fill_the_window_are_found_on_demand(cli, server):
    server.add(Call("find_tools", {"query": "log"}), Call("git__log"), "Done.")
    flags = serve(cli)
    assert cli.run(*flags, "--context-window", "8000", "go").stdout == "Done.\n"
    first, second, _ = [set(request.tools) for request in server.requests]
    assert first == {"find_tools", "search_past", "read_past"}
    assert second - first == {"git__log"}
    assert (cli.folder / "log").exists()


def test_a_file_without_a_server_is_named(cli):
    (cli.folder / "none.json").write_text('{"mcpServers": {}}')
    terminal = cli.chat("--mcp", "none.json")
    # The message has the file's whole path, so where it wraps depends on the folder.
    terminal.until(lambda: "none.jsonhasnoMCPserver" in "".join(terminal.text.split()))


@pytest.mark.parametrize("flags", [[], ["--no-guard-mcp"]])
def test_a_script_denies_mcp_tools_that_may_change_things(cli, server, flags):
    server.add(Say(Call("git__log"), Call("git__commit")), "Done.")
    done = cli.run(*serve(cli), *flags, "go")
    assert (done.stdout, done.stderr.count("psuh")) == ("Done.\n", 1)
    assert [(cli.folder / name).exists() for name in ("log", "commit")] == [True, bool(flags)]
