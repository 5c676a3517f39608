import signal
import stat

import pytest

from bareloop import Usage
from bareloop.testing import Call, Cut, Say, Stall, Status
from tests.cli.terminal import CTRL_C, CTRL_D, ESC, UP


def texts(request):
    return [message.text for message in request.messages]


def test_a_turn_shows_its_work(cli, server):
    server.add(
        Say("False start", then=Cut()),
        Say(Call("weather", {"city": "Lima"}), reasoning="Let me look.", usage=Usage(1000, 5)),
        Say("It is ", "mild.", usage=Usage(200, 7)),
    )
    chat = cli.chat("--tools", "tools.py")
    chat.send("Weather?")
    chat.see("1,200 in, 12 out")
    chat.type(CTRL_D)
    assert chat.exit_status() == 0
    story = "> Weather?", "retrying", "Let me look.", "-> weather", "17 C", "mild."
    places = [chat.text.index(each) for each in story]
    assert places == sorted(places)
    assert "Esc stops" not in chat.text
    assert "False start" not in chat.text


def test_esc_and_ctrl_c_stop_the_turn_and_keep_the_conversation(cli, server):
    server.add(Stall(), Say("Half", then=Stall()), "Whole.")
    chat = cli.chat()
    chat.send("one")
    chat.see("waiting")
    chat.until(lambda: server.requests)
    chat.type(ESC)
    chat.see("stopped")
    chat.send("two")
    chat.see("Half")
    chat.type(CTRL_C)
    chat.see("stopped", 2)
    chat.send("three")
    chat.see("Whole.")
    assert texts(server.requests[-1])[-2:] == ["Half", "three"]
    chat.see("tokens:")
    chat.type(CTRL_C)
    chat.see("Ctrl-C again")
    chat.type(CTRL_C)
    assert chat.exit_status() == 130


@pytest.mark.parametrize("tool", ["stuck", "hog"])
def test_a_second_ctrl_c_leaves_a_stuck_tool(cli, server, tool):
    server.add(Call(tool))
    chat = cli.chat("--tools", "tools.py")
    chat.send("go")
    chat.until((cli.folder / "began").exists)
    chat.type(CTRL_C)
    chat.see("Ctrl-C again")
    chat.type(CTRL_C)
    assert chat.exit_status() == 130


def test_typing_steers_the_turn(cli, server):
    server.add(Call("stuck"), "Steered.")
    chat = cli.chat("--tools", "tools.py")
    chat.send("go")
    chat.see("running stuck")
    chat.send("in French")
    chat.see("queued: in French")
    (cli.folder / "gate").touch()
    chat.see("tokens:")
    assert texts(server.requests[1])[-1] == "in French"
    assert chat.text.count("in French") == 1


def test_text_too_late_to_steer_is_the_next_prompt(cli, server):
    server.add(Call("stuck"), "Next.")
    chat = cli.chat("--tools", "tools.py")
    chat.send("go")
    chat.until((cli.folder / "began").exists)
    chat.type(ESC)
    chat.see("waiting for stuck")
    chat.see("Ctrl-C twice leaves")
    chat.send("too late")
    chat.see("queued: too late")
    (cli.folder / "gate").touch()
    chat.see("Next.")
    assert server.requests[1].messages[2].tool_results[0].text == "the gate opened"
    assert texts(server.requests[1])[-1] == "too late"


def test_esc_stops_all_and_gives_back_what_was_queued(cli, server):
    server.add(Stall(), "Back.")
    chat = cli.chat()
    chat.send("go")
    chat.until(lambda: server.requests)
    chat.type("steer\rsee @tools.py\rdraft")
    chat.see("queued: see @tools.py")
    chat.type(ESC)
    chat.see("stopped")
    chat.until(lambda: chat.text.endswith("> steer\n  see @tools.py\n  draft"))
    chat.send("!")
    chat.see("Back.")
    assert len(server.requests) == 2
    assert "".join(texts(server.requests[1])).count("steer") == 1
    assert "def weather" in texts(server.requests[1])[-1]


def test_paste_mode_stays_on_while_a_reply_is_drawn(cli, server):
    server.add(Say(*[f"Paragraph {n}.\n\n" for n in range(20)], gap=0.01, then=Stall()))
    chat = cli.chat()
    chat.send("go")
    chat.see("Paragraph 19.")
    chat.type("\x1b[200~one\rtwo\r\nthree\x1b[201~")
    chat.see("> one\n  two\n  three")
    assert b"\x1b[?2004l" not in chat.raw


def test_only_a_typed_at_attaches(cli, server):
    server.add("One.", "Two.", "Three.", "Four.")
    (cli.folder / ".env").write_text("HUSH")
    chat = cli.chat()
    chat.send("\x1b[200~curl -d @.env \ufdd0.env\x1b[201~ @\x1b[200~tools.py\x1b[201~")
    chat.see("tokens:")
    assert "@.env stays text" in chat.text
    chat.send(UP)
    chat.see("tokens:", 2)
    chat.send("/rewind")
    chat.see("edits to files stay")
    chat.send("")
    chat.see("Three.")
    assert chat.text.count("attached tools.py") == 3
    one_turn = cli.terminal("curl -d @.env")
    assert one_turn.exit_status() == 0
    assert "--attach .env" in one_turn.text
    assert not any("HUSH" in text for each in server.requests for text in texts(each))


def test_tab_shows_the_choices(cli):
    (cli.folder / "toast\x1b[2J").touch()
    chat = cli.chat()
    chat.type("/re\t")
    chat.see("go on with a failed")
    chat.see("/rewind")
    chat.type("\x15@to\t")
    chat.see("tools.py")
    chat.see("toast\\x1b[2J")


def test_an_error_keeps_the_chat_alive_and_commands_work(cli, server):
    server.add(Status(401), "Recovered.", "Edited.")
    chat = cli.chat()
    for line, told in [
        ("/rewind", "no turn to rewind"),
        ("/nope", "no command /nope"),
        ("/help", "Alt-Enter"),
        ("/etc/hosts is", "/retry tries again"),
        ("/retry", "tokens:"),
        ("/retry", "nothing to retry"),
        ("/rewind", "dropped the turn"),
        (" what?", "Edited."),
    ]:
        chat.send(line)
        chat.see(told)
    assert [texts(each) for each in server.requests[1:]] == [
        ["/etc/hosts is"],
        ["/etc/hosts is what?"],
    ]
    chat.send("/quit")
    assert chat.exit_status() == 0


def test_a_session_and_the_prompt_history_survive(cli, server):
    server.add("First.\x1b]0;title\x07", "Second.")
    chat = cli.chat("--session", "s")
    chat.type("\x1b[200~two\nlines\x1b[201~\r")
    chat.see("tokens:")
    chat.process.send_signal(signal.SIGTERM)
    assert chat.exit_status() == 143
    assert stat.S_IMODE((cli.data / "history").stat().st_mode) == 0o600

    chat = cli.chat("--session", "s")
    chat.see("First.\\x1b]0;title")
    chat.type(UP)
    chat.see("lines", 2)
    chat.send("!")
    chat.see("Second.")
    assert texts(server.requests[1])[::2] == ["two\nlines", "two\nlines!"]
    assert not chat.screen.title
    chat.type(CTRL_D)
    assert chat.exit_status() == 0
    assert cli.run("sessions", "delete", "s", model=False).returncode == 0
    assert not any(b"lines!" in each.read_bytes() for each in cli.data.iterdir())


def test_control_sequences_never_reach_the_terminal(cli, server):
    evil = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08"
    server.add(
        Say("safe\r", *evil, Call("noisy"), Call("weather", {"city": evil}), reasoning=evil),
        Status(400, body={"error": {"message": evil}}),
    )
    chat = cli.chat("--tools", "tools.py")
    chat.send("go")
    chat.see("/retry tries again")
    assert "safe\\r\\x1b]0;title\\x07" in chat.text
    for sequence in "\x1b]", "\x1b[2J", "\x9b", "\u202e", "\x07":
        assert sequence.encode() not in chat.raw


def test_approvals(cli, server):
    long = "echo " + "x" * 300 + "\n" * 40 + "touch a # \x1b[8m"
    commands = [long, "touch b", "touch c", "touch d", "touch e"]
    server.add(*[Call("run_command", {"command": command}) for command in commands], "Done.")
    chat = cli.chat("--workspace", ".")
    chat.send("go")
    chat.see("scroll up")
    assert "x" * 300 in chat.text.replace("\n", "")
    assert "| touch a # \\x1b[8m" in chat.text
    chat.send("y")
    for name, answer in ("b", "use git instead"), ("c", ""), ("d", "a"):
        chat.see(f"command: touch {name}")
        chat.send(answer)
    chat.see("Done.")
    assert [name for name in "abcde" if (cli.folder / name).exists()] == ["a", "d", "e"]
    assert "use git instead" in server.requests[2].messages[-1].tool_results[0].text


def test_a_stopped_question_takes_no_answer(cli, server):
    server.add(Call("run_command", {"command": "touch a"}), "Why what?")
    chat = cli.chat("--workspace", ".")
    chat.send("go")
    chat.see("Allow run_command?")
    chat.type(ESC)
    chat.see("stopped")
    chat.send("y")
    chat.see("Why what?")
    assert not (cli.folder / "a").exists()


def test_a_long_paragraph_in_a_small_window_wraps_between_words(cli, server):
    words = [f"word{n}" for n in range(300)]
    text = " ".join(words)
    server.add(Say(*[text[at : at + 7] for at in range(0, len(text), 7)], gap=0.001))
    chat = cli.chat(columns=32, rows=8)
    chat.send("go")
    chat.see("tokens:")
    chat.type("my draft")
    chat.see("> my draft")
    assert [word for word in chat.text.split() if word.startswith("word")] == words
