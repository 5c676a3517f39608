"""Inner agents, tools that ask or sleep, and the timeline that tells of them."""

import json
import re
import sys

import pytest

from bareloop import Usage
from bareloop.testing import Call, Cut, Say
from tests.cli.terminal import CTRL_D, ESC
from tests.outside import ROOT

TOOLS = """
import pathlib
from datetime import timedelta
from bareloop import BareLoop, Plugin, Suspend, ToolContext, agent_tool, tool
from bareloop.testing import Call, Say, ScriptedClient

@tool
def ask(context: ToolContext):
    return f"heard {context.wake.answer!r}" if context.wake else Suspend("Which city?\\x1b[2J")

@tool
def nap(seconds: float, context: ToolContext):
    return "rested" if context.wake else Suspend(until=timedelta(seconds=seconds))

@tool
def webhook():
    return Suspend()

@tool
def pay(amount: int):
    pathlib.Path(f"paid {amount}").touch()

class Careful(Plugin):
    async def admit(self, call, context):
        return Suspend("It is a large sum.", until=timedelta(hours=1))

def make_clerk():
    def reply(request):
        is_done = request.messages[-1].tool_results
        return "All settled." if is_done else Say("I will pay.", Call("pay", {"amount": 5}))
    return BareLoop(ScriptedClient(reply, reply), tools=[tool(pay.function)], plugins=[Careful()])

clerk = agent_tool(make_clerk, name="clerk", description="Pays.")
"""


@pytest.fixture
def flags(cli):
    (cli.folder / "waits.py").write_text(TOOLS)
    return "--tools", "waits.py"


def result(request):
    return request.messages[-1].tool_results[0].text


def test_the_question_that_runs_out_first_is_asked_first(cli, server, flags):
    server.add(Say(Call("ask"), Call("clerk", {"prompt": "Pay"})), "Done.")
    chat = cli.chat(*flags)
    chat.send("go")
    chat.see("Allow pay for clerk?")
    assert "Which city?" not in chat.text
    chat.send("y")
    chat.see("Your answer")
    chat.send("Lima")
    chat.see("Done.")


def test_an_inner_agents_call_is_shown_answered_after_a_restart_and_told_of(cli, server, flags):
    server.add(Say("Half", then=Cut()), Say(Call("clerk", {"prompt": "Pay"}), usage=Usage(70, 7)))
    server.add("Done.")
    cli.env["USER"] = "ann"
    chat = cli.chat("-s", "s", *flags)
    chat.send("go")
    chat.see("Allow pay for clerk?")
    chat.type(CTRL_D)
    assert chat.exit_status() == 0

    chat = cli.chat("-s", "s")
    chat.see("Allow pay for clerk?")
    for told in "   clerk | I will pay.", "  amount: 5", "It is a large sum.":
        assert told in chat.lines
    assert "It waits until" in chat.text
    chat.send("y")
    chat.see("tokens:")
    assert (cli.folder / "paid 5").exists()
    assert {"   clerk | <- pay: (no output)", "<- clerk: All settled."} <= set(chat.lines), (
        chat.text
    )

    text = cli.run("sessions", "show", "s", model=False).stdout
    story = [
        r"\d\d:\d\d:\d\d  > go",
        r"\[set-up: model .*test.*tools: ask, ",
        r"\[attempt failed: ",
        r"-> clerk Pay",
        r"clerk \| \[pay waits for approval until .*: It is a large sum",
        r"clerk \| \[pay approved by ann\]",
        r"<- clerk: All settled",
        r"idle · 1 turn · tokens: ",
    ]
    assert re.search("(?s:.*)".join(story), text), text
    assert "70 in, 7 out" in text
    shown = json.loads(cli.run("sessions", "show", "s", "--json", model=False).stdout)
    [answer] = [each for each in shown["timeline"] if each["record"]["type"] == "call_resolved"]
    assert (answer["agent"], answer["record"]["by"]) == (["clerk"], "ann")
    spent = [each["usage"]["input_tokens"] for each in shown["timeline"]]
    assert sum(spent) == shown["usage"]["input_tokens"]


@pytest.mark.parametrize("chatting", [True, False])
def test_a_tools_question_is_answered_and_a_sleeper_wakes(cli, server, flags, chatting):
    server.add(Call("ask"), Call("nap", {"seconds": 0.2}), "Done.")
    terminal = cli.chat(*flags) if chatting else cli.terminal(*flags, "go")
    if chatting:
        terminal.send("go")
    terminal.see("Your answer")
    assert "Which city?\\x1b[2J" in terminal.lines
    terminal.send("Lima")
    terminal.see("Done.")
    assert [result(each) for each in server.requests[1:]] == ["heard 'Lima'", "rested"]
    assert "nap waits until" in terminal.text
    assert "the time is up" in terminal.text


def test_an_mcp_servers_questions_are_asked(cli, server):
    args = [str(ROOT / "tests/integrations/mcp/sdk_server.py"), str(cli.folder)]
    (cli.folder / "mcp.json").write_text(
        json.dumps({"s": {"command": sys.executable, "args": args}})
    )
    server.add(Call("s__book"), "Booked.")
    chat = cli.chat("--mcp", "mcp.json", "--no-guard-mcp")
    chat.send("go")
    for question, answer in ("How many?", "2"), ("For whom?", '{"name": "Ann"}'):
        chat.see(question)
        chat.send(answer)
    chat.see("Booked.")
    assert result(server.requests[1]) == "2 for Ann", chat.text


def test_esc_leaves_a_long_sleep_and_a_prompt_withdraws_it(cli, server, flags):
    server.add(Call("nap", {"seconds": 9999}), "Awake.")
    chat = cli.chat(*flags)
    chat.send("go")
    chat.see("waiting until")
    chat.type(ESC)
    chat.see("a call still waits")
    chat.send("never mind")
    chat.see("Awake.")
    assert "interrupted" in server.requests[1].messages[2].tool_results[0].text


def test_a_script_declines_questions_and_leaves_what_only_others_can_answer(cli, server, flags):
    server.add(Call("ask"), Call("webhook"))
    done = cli.run(*flags, "go")
    assert (done.returncode, done.stdout) == (4, "")
    assert "nobody is there" in result(server.requests[1])
    assert "webhook waits for an answer from elsewhere" in done.stderr
