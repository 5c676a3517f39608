import io
import json
import os
import select
import signal
import sys

import pytest
import trio

from bareloop import TurnEnded, from_dict
from bareloop.cli import prompts
from bareloop.cli.console import DISCARDED
from bareloop.testing import Call, Cut, Say, Stall, Status
from tests.cli.terminal import CTRL_C, PATIENCE, wait_for
from tests.outside import ROOT


def read_until(pipe, text):
    seen = b""
    while text not in seen:
        assert select.select([pipe], [], [], PATIENCE)[0], seen
        seen += (data := os.read(pipe.fileno(), 1))
        assert data, seen
    return seen.decode()


def one_line(done, status):
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("bareloop: ")
    assert done.stderr.count("\n") == 1
    return done.stderr


def test_the_answer_goes_to_stdout_and_all_else_to_stderr(cli, server):
    calls = Call("weather", {"city": "Lima"}), Call("noisy")
    server.add(Say("One moment.", *calls, reasoning="Let me look."), Say("Broken", then=Cut()))
    server.add(Say("It is ", "17 C."))
    done = cli.run("--tools", "tools.py", "Weather", "in Lima?")
    assert (done.returncode, done.stdout) == (0, "It is 17 C.\n")
    for told in (
        "Let me look.\n",
        "One moment.\n",
        "17 C in Lima",
        "printed \\x1b[2J",
        "from a child",
    ):
        assert told in done.stderr
    assert "\x1b" not in done.stderr
    assert server.requests[0].messages[0].text == "Weather in Lima?"


def test_flags_reach_the_request_and_stdin_joins_the_prompt(cli, server):
    server.add("Fine.")
    flags = "--system", "Be brief.", "--max-tokens", "77", "--reasoning", "low", "--no-stream"
    env = {"BARELOOP_MODEL": "openai-chat:from-env"}
    done = cli.run(*cli.model[2:], *flags, "Review", input=b"a diff\n", model=False, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Fine.\n", "")
    [request] = server.requests
    assert request.messages[0].text == "Review\n\na diff\n"
    assert (request.model, request.system, request.stream) == ("from-env", "Be brief.", False)
    assert 77 in request.json.values()
    assert request.json["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("data", "prompt"), [("café".encode("utf-16"), "café"), (b"\xef\xbb\xbfcaf\xe9", "caf\ufffd")]
)
def test_odd_encodings(cli, server, data, prompt):
    server.add("Snow: ☃")
    done = cli.run(input=data, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "Snow: \\u2603\n")
    assert server.requests[0].messages[0].text == prompt
    assert ("replaced" in done.stderr) == ("\ufffd" in prompt)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "latin-1"), ("café", "utf-8"), ("café", "utf-32"), (".\0./ab\0a", "ascii")],
)
def test_stdin_in_another_locale(monkeypatch, text, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    monkeypatch.setattr(prompts, "_read_stdin", lambda: text.encode(encoding))
    assert prompts.read_prompt([]) == text


def test_a_reply_that_is_no_stream_names_nothing_of_the_library(cli, server):
    server.add(Status(200, body="<html>"), "Fine.")
    assert cli.run("hi").stderr.endswith("ended before the reply did; try again\n")


def test_a_pipe_gets_escapes_and_a_file_gets_the_exact_text(cli, server):
    reply = Say("a\x1b", "[2Jb\r", "\nc\rd\x9be\u202e\n")
    server.add(reply, reply)
    assert cli.run("hi").stdout == "a\\x1b[2Jb\r\nc\\rd\\x9be\\u202e\n"
    with open(cli.folder / "answer", "wb") as file:
        cli.run("hi", stdout=file)
    assert (cli.folder / "answer").read_bytes().decode() == "".join(reply.pieces)


def test_with_stream_a_retry_is_written_once_or_set_apart(cli, server):
    call = Call("weather", {"city": "Lima"})
    server.add(Say("One ", "tw", then=Cut()), Say("On", then=Cut()), Say("O", "ne two.", call))
    server.add(Say("Three four", then=Cut()), Say("Three ", "five", call))
    server.add(Say("Six seven", then=Cut()), Say("Six"))
    done = cli.run("--stream", "--tools", "tools.py", "hi")
    assert done.stdout.splitlines() == [
        "One two.",
        *("Three four", DISCARDED, "Three five"),
        *("Six seven", DISCARDED, "Six"),
    ]
    assert done.stderr.count("retrying") == done.stderr.count("attempt discarded") == 4


@pytest.mark.parametrize(("reason", "note"), [("max_tokens", "cut off"), ("refusal", "refused")])
def test_a_cut_answer_has_a_status_of_its_own(cli, server, reason, note):
    server.add(Say("Well", stop_reason=reason))
    done = cli.run("--model", "anthropic:test", "--base-url", server.url, "hi")
    assert (done.returncode, done.stdout) == (3, "Well\n")
    assert note in done.stderr


def test_a_failed_turn_leaves_stdout_empty(cli, server):
    server.add(Say("Half", then=Cut()), Status(400))
    done = cli.run("hi")
    assert (done.returncode, done.stdout) == (1, "")


def test_an_api_error_is_one_escaped_line(cli, server):
    server.add(Status(400, body={"error": {"message": "no\nsuch \x1b[2Jmodel"}}))
    line = one_line(cli.run("hi"), 1)
    assert "model" in line
    assert "\x1b" not in line


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([" "], "prompt is empty"),
        (["--max-tokens", "0", "hi"], "--max-tokens"),
        (["--model", "nope:x", "hi"], "nope"),
        (["--store", "x.db", "hi"], "--session"),
        (["sessions", "list"], "before the options"),
    ],
)
def test_bad_usage(run_here, server, args, cause):
    done = run_here("--model", "openai-chat:test", "--base-url", server.base_url(), *args)
    assert cause in one_line(done, 2)
    assert not server.requests


def test_two_tools_with_one_name(cli):
    assert "two tools" in one_line(cli.run("--tools", "tools.py", "--tools", "tools.py", "hi"), 2)


def test_a_tools_files_own_logging_is_escaped_and_shown_once(cli, server):
    (cli.folder / "logs.py").write_text(
        "import bareloop, logging, sys\nlogging.basicConfig()\nkept = sys.stdout\n"
        "@bareloop.tool\ndef logs():\n"
        "    logging.warning('logged \\x1b[2J')\n    print('kept \\x1b[2J', file=kept)"
    )
    server.add(Call("logs"), "Done.")
    done = cli.run("--tools", "logs.py", "hi")
    assert done.stdout == "Done.\n"
    assert "\x1b" not in done.stderr
    assert done.stderr.count("logged") == done.stderr.count("kept") == 1


def test_a_tool_that_crashes_is_named_in_one_line_without_its_secret(cli, server):
    source = "from bareloop import *\n@tool\ndef f(): 1 / 0\n@tool\ndef g(): int('token=hu' + 'sh')"
    (cli.folder / "bad.py").write_text(source)
    server.add(Call("f"), Call("g"), "Oh.")
    done = cli.run("--tools", "bad.py", "hi")
    assert (
        "the tool f raised: ZeroDivisionError: division by zero (bad.py, line 3)\n" in done.stderr
    )
    assert (done.stdout, "hush" in done.stderr) == ("Oh.\n", False)


def test_a_tool_that_exits_fails_only_its_call(cli, server):
    (cli.folder / "quits.py").write_text("from bareloop import *\n@tool\nasync def f(): exit(7)")
    server.add(Call("f"), "Oh.")
    done = cli.run("--tools", "quits.py", "hi")
    assert (done.returncode, done.stdout) == (0, "Oh.\n")
    assert "<- f error" in done.stderr


def test_the_default_model_is_the_embedded_one_even_with_a_key(run_here, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url())
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    assert "'local' extra" in one_line(run_here("hi"), 2)


def test_only_the_chat_needs_the_extra(cli, server):
    code = "import sys; sys.modules['prompt_toolkit'] = None; import bareloop.__main__"
    cli.command = lambda args, model=True: [sys.executable, "-c", code, *cli.model, *args]
    server.add("Fine.")
    terminal = cli.terminal()
    assert cli.run("hi").stdout == "Fine.\n"
    assert terminal.exit_status() == 2
    assert "'cli' extra" in terminal.text


def test_help_and_version(run_here):
    text = run_here("--help").stdout
    assert all(word in text for word in ("sessions", "acp", "worker", "--workspace"))
    assert run_here("--version").stdout.startswith("bareloop 0.")


def test_ctrl_c_cancels_the_stream_and_keeps_the_text(cli, server):
    server.add(Say("Half", then=Stall()), "Again.")
    process = cli.start("--stream", "--session", "s", "hi")
    read_until(process.stdout, b"Half")
    process.send_signal(signal.SIGINT)
    assert cli.finish(process).returncode == 130
    cli.run("--session", "s", "more")
    assert [message.text for message in server.requests[1].messages] == ["hi", "Half", "more"]


def test_ctrl_c_while_a_tools_file_loads(cli):
    # Short sleeps, since Python does not notice a signal that comes just as a sleep begins.
    source = "import time\nprint('loading', flush=True)\nwhile True: time.sleep(0.01)"
    (cli.folder / "slow.py").write_text(source)
    process = cli.start("--tools", "slow.py", "hi")
    read_until(process.stderr, b"loading")
    process.send_signal(signal.SIGINT)
    assert cli.finish(process).returncode == 130


def test_ctrl_c_while_stdout_is_blocked(cli, server):
    server.add(Say(*["x" * 1000] * 2000, then=Stall()))
    unread, pipe = os.pipe()
    with open(unread, "rb"), open(pipe, "wb"):
        process = cli.start("--stream", "hi", stdout=pipe)
        wait_for(lambda: not select.select([], [pipe], [], 0)[1])
        process.send_signal(signal.SIGINT)
        assert cli.finish(process).returncode == 130


def test_a_closed_pipe_ends_it_quietly(cli, server):
    server.add(Say("words", then=Stall()))
    gone, pipe = os.pipe()
    os.close(gone)
    with open(pipe, "wb"):
        done = cli.run("--stream", "hi", stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error(cli, server):
    server.add("words")
    with open("/dev/full", "wb") as full:
        assert "No space" in one_line(cli.run("hi", stdout=full), 1)


@pytest.mark.parametrize(
    ("step", "status", "reason"),
    [
        ("Done\u2028\x9b", 0, "end_turn"),
        (Status(401), 1, "error"),
        (Say("Half", then=Stall()), 130, "cancelled"),
    ],
)
def test_json_always_ends_with_turn_ended(cli, server, step, status, reason):
    server.add(Call("noisy"), step)
    process = cli.start("--json", "--tools", "tools.py", "hi")
    if status == 130:
        trio.run(server.wait_until_stalled)
        process.send_signal(signal.SIGINT)
    done = cli.finish(process)
    assert done.returncode == status
    assert done.stdout.isascii()
    events = [from_dict(json.loads(line)) for line in done.stdout.splitlines()]
    assert [each for each in events if isinstance(each, TurnEnded)] == [events[-1]]
    assert events[-1].stop_reason == reason


@pytest.mark.parametrize(
    ("allow", "made"),
    [([], set()), (["--allow", "writes"], {"written"}), (["--allow", "all"], {"written", "ran"})],
)
def test_with_nobody_to_ask_only_what_is_allowed_runs(cli, server, allow, made):
    (work := cli.folder / "work").mkdir()
    (work / "notes").write_text("readable")
    write = Call("write_file", {"path": "written", "content": "x"})
    run = Call("run_command", {"command": "touch ran"})
    server.add(Say(Call("read_file", {"path": "notes"}), write, run), "Done.")
    done = cli.run("--workspace", "work", *allow, "hi", input=b"y\ny\n")
    assert set(os.listdir(work)) == {"notes", *made}
    assert "readable" in server.requests[1].messages[-1].tool_results[0].text
    assert ("--allow" in done.stderr) == (len(made) < 2)


def test_a_terminal_is_asked(cli, server):
    server.add(*[Call("run_command", {"command": f"touch {name}"}) for name in "abc"])
    terminal = cli.terminal("--workspace", ".", "hi")
    for times, keys in enumerate(["y\r", "\r", CTRL_C], 1):
        terminal.see("[y/N]", times)
        terminal.type(keys)
    assert terminal.exit_status() == 130
    assert [name for name in "abc" if (cli.folder / name).exists()] == ["a"]


def test_context_window_summarizes(cli, server):
    def reply(request):
        if not request.tools:
            return "The gist."
        if any("The gist." in message.text for message in request.messages):
            return "Short."
        return Call("weather", {"city": "Lima " * 100})

    server.add(*[reply] * 30)
    done = cli.run("--tools", "tools.py", "--context-window", "2000", "hi")
    assert done.stdout == "Short.\n"
    assert "compacted" in done.stderr


def test_a_second_ctrl_c_leaves_a_stuck_tool_and_stops_the_mcp_servers(cli, server):
    args = [str(ROOT / "tests/integrations/mcp/odd_server.py"), str(cli.folder)]
    served = {"command": sys.executable, "args": args}
    (cli.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"mine": served}}))
    server.add(Call("mine__env"), Call("stuck"), "Back.")
    process = cli.start("--mcp", "mcp.json", "--tools", "tools.py", "--session", "s", "hi")
    wait_for((cli.folder / "began").exists)
    assert server.requests[1].messages[-1].tool_results[0].outcome == "ok"
    pid = int((cli.folder / "pids").read_text().split()[0])
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, b"Ctrl-C again")
    process.send_signal(signal.SIGINT)
    assert cli.finish(process).returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert cli.run("--session", "s", "more").stdout == "Back.\n"
    assert "interrupted" in server.requests[2].messages[4].tool_results[0].text
