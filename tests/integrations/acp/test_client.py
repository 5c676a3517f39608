"""`open_acp_agent`, against an agent that does what the SDK would not."""

import itertools
import json
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

from bareloop import (
    ApiError,
    ConfigError,
    Deny,
    File,
    Image,
    LimitExceeded,
    SessionError,
    TextDelta,
    ToolFinished,
    ToolProgress,
    TurnCancelled,
    Usage,
)
from bareloop.integrations.acp import exchange, open_acp_agent, rpc
from bareloop.support import open_plain_nursery
from tests.cli.terminal import wait_for
from tests.integrations.acp.schema import check_tap
from tests.integrations.workspace.helpers import PDF, runs, until

END, RECEIVE, HANG = ["end"], ["receive"], ["hang"]


def steps(*steps):
    return json.dumps(steps)


def call(name, /, **fields):
    return {"sessionUpdate": "tool_call", "toolCallId": name, "title": name, **fields}


def progress(name, status, text=None, **fields):
    if text:
        fields["content"] = [{"type": "content", "content": {"type": "text", "text": text}}]
    return {"sessionUpdate": "tool_call_update", "toolCallId": name, "status": status, **fields}


def chunk(text, message_id):
    content = {"type": "text", "text": text}
    return {"sessionUpdate": "agent_message_chunk", "content": content, "messageId": message_id}


def is_running(pid_file):
    return runs(int(pid_file.read_text()))


def outcomes(output):
    return [result.outcome for result in output.tool_results]


async def read_until(events, kind):
    while not isinstance(await anext(events), kind):
        pass


@pytest.fixture
def odd(tmp_path):
    """Whatever a test does, the agent is gone after its block, and all we sent fits the schema."""

    @asynccontextmanager
    async def odd(*habits, **options):
        command = [sys.executable, "-SI", Path(__file__).with_name("odd_agent.py"), tmp_path]
        options.setdefault("cancel_timeout", 60)
        try:
            async with open_acp_agent([*command, *habits], **options) as session:
                yield session
        finally:
            assert not (tmp_path / "pid").exists() or not is_running(tmp_path / "pid")
            if (tmp_path / "to_agent").exists() and (tmp_path / "to_agent").stat().st_size:
                odd.sent = check_tap(tmp_path, "client")

    return odd


def chosen(odd):
    answers = [each["result"]["outcome"] for each in odd.sent if "result" in each]
    return [each.get("optionId", each["outcome"]) for each in answers]


async def test_calls_in_every_style(odd):
    diff = {"type": "diff", "path": "/p/a", "newText": "new"}
    async with odd() as session:
        output = await session.turn(
            steps(
                "First.",
                call("a", kind="read"),
                call("b", name="grep", rawInput={}),
                progress("a", "in_progress", rawInput={"path": "x"}),
                progress("b", "completed", rawInput={"for": "y"}, rawOutput={"hits": 2}),
                progress("a", "failed", "no such file"),
                progress("a", "completed", "twice"),
                progress("unannounced", "completed", content=[diff]),
                call("a", status="pending"),
                progress("a", "completed", "the same id"),
                call("forgotten"),
                chunk("Second.", "m1"),
                chunk("Third \ud83d", "m2"),
                chunk("\ude00", "m2"),
                END,
            )
        )
    assert [(each.name, each.arguments) for each in output.tool_calls[:2]] == [
        ("read", '{"path": "x"}'),
        ("grep", '{"for": "y"}'),
    ]
    assert output.tool_calls[0].native["title"] == "a"
    assert outcomes(output) == ["error", "ok", "ok", "ok", "interrupted"]
    texts = ["no such file", '{"hits": 2}', "[New text in /p/a]\nnew", "the same id"]
    assert [result.text for result in output.tool_results[:4]] == texts
    ids = [each.id for each in output.tool_calls]
    assert [result.call_id for result in output.tool_results] == ids == list(dict.fromkeys(ids))
    assert [m.text for m in output.messages[1:] if m.text] == ["First.", "Second.", output.text]
    assert (output.text, output.usage.complete) == ("Third \U0001f600", False)


async def test_junk_is_skipped(odd):
    junk = 'banner\n\n[1]\n{"id": [], "result": 1}\n{"id": 99, "result": 1}\n' + "[" * 9999 + "\n"
    async with odd() as session:
        output = await session.turn(
            steps(
                "a",
                ["raw", junk],
                ["update", None],
                ["update", "of another session", "other"],
                {"sessionUpdate": "plan", "entries": []},
                {"sessionUpdate": ["new"]},
                {"sessionUpdate": "agent_message_chunk", "content": 5, "_meta": {"bareloop": 1}},
                {"sessionUpdate": "tool_call", "toolCallId": {}},
                ["message", {"method": "$/cancel_request", "params": {"requestId": []}}],
                ["message", {"id": 5, "method": "fs/read_text_file", "params": {}}],
                RECEIVE,
                "b",
                ["end", ["unheard of"]],
            )
        )
    assert (output.text, output.stop_reason, output.tool_calls) == ("ab", "other", ())
    assert odd.sent[-1]["error"]["code"] == -32601


async def test_errors_leave_the_session_usable(odd):
    async with odd(env={"MY_KEY": "dummy-secret"}) as session:
        with pytest.raises(ApiError, match=r"Internal error.*bad key \[hidden\]") as failed:
            await session.turn(
                steps("Half", ["fail", -32603, "Internal error", "bad key dummy-secret"])
            )
        assert (failed.value.kind, failed.value.output.text) == ("server", "Half")
        with pytest.raises(ApiError) as failed:
            await session.turn(steps(["fail", -32000, "Log in"]))
        assert failed.value.kind == "auth"
        exact = {"bareloop": {"type": "config_error", "message": "bad dummy-secret"}}
        with pytest.raises(ConfigError, match=r"^bad \[hidden\]$"):
            await session.turn(steps(["fail", -32602, "", exact]))
        with pytest.raises(LimitExceeded):
            await session.turn(steps(["end", "max_turn_requests"]))
        with pytest.raises(TurnCancelled, match="by the agent"):
            await session.turn(steps(["end", "cancelled"]))
        with pytest.raises(ConfigError, match="no images"):
            await session.turn(["Look", Image(b"GIF89a\x01\x00\x01\x00")])
        with pytest.raises(ConfigError, match="give a prompt"):
            await session.turn(None)
        assert (await session.turn(steps("Fine", END))).text == "Fine"
    with pytest.raises(ConfigError, match="closed"):
        await session.turn("Hi")


@pytest.mark.parametrize(
    ("answer", "kinds", "option", "outcome"),
    [
        (True, None, "allow_once!", "error"),
        (Deny("no"), None, "reject_once!", "denied"),
        ("yes", None, "reject_once!", "denied"),
        (None, None, "reject_once!", "denied"),  # No callback.
        (True, ["allow_always", "reject_always"], "reject_always!", "denied"),
        (False, ["allow_once"], "cancelled", "denied"),
    ],
)
async def test_permission(odd, answer, kinds, option, outcome):
    seen = []

    async def approve(call):
        seen.append((call.name, call.arguments))
        return answer

    ask = ["ask", {"toolCallId": "a", "rawInput": {"command": "ls"}}, *([kinds] if kinds else [])]
    async with odd(approve=None if answer is None else approve) as session:
        script = steps(call("a", kind="execute"), ask, RECEIVE, progress("a", "failed"), END)
        assert outcomes(await session.turn(script)) == [outcome]
    assert chosen(odd) == [option]
    assert seen == ([] if answer is None else [("execute", '{"command": "ls"}')])


async def test_a_call_that_runs_though_it_was_denied_is_not_called_denied(odd):
    ask = ["ask", {"toolCallId": "a"}]
    async with odd(approve=lambda call: False) as session:  # Sync, as a loop also allows.
        output = await session.turn(steps(ask, RECEIVE, progress("a", "in_progress"), END))
    assert (chosen(odd), outcomes(output)) == (["reject_once!"], ["interrupted"])


async def test_a_cancel_answers_open_and_later_questions(odd):
    async def approve(call):
        session.cancel()
        return True

    one, two, three = (["ask", {"toolCallId": n}, ["allow_once"], n] for n in "abc")
    script = steps(one, two, RECEIVE, RECEIVE, RECEIVE, three, RECEIVE, ["end", "cancelled"])
    async with odd(approve=approve) as session:
        with pytest.raises(TurnCancelled) as stopped:
            await session.turn(script)
    assert outcomes(stopped.value.output) == ["not_started"] * 3
    assert chosen(odd) == ["cancelled"] * 3


async def test_an_exception_in_approve_cancels_the_agent_and_passes_bare(odd):
    async def approve(call):
        raise KeyError("mine")

    async with odd(approve=approve) as session:
        with pytest.raises(KeyError, match="mine"):
            await session.turn(steps(["ask", {"toolCallId": "a"}], RECEIVE, RECEIVE, END))
        assert (await session.turn(steps("Fine", END))).text == "Fine"
    assert "session/cancel" in [each.get("method") for each in odd.sent]


async def test_a_question_that_is_withdrawn_or_outlived(odd):
    async def approve(call):
        await trio.sleep_forever()

    withdraw = ["message", {"method": "$/cancel_request", "params": {"requestId": "a"}}]
    one, two = (["ask", {"toolCallId": n}, ["allow_once"], n] for n in "ab")
    async with odd(approve=approve) as session:
        await session.turn(steps(one, withdraw, RECEIVE, two, END))
        await session.turn(steps(END))
    assert chosen(odd) == ["cancelled"] * 2


async def test_late_updates_stay_out_of_the_next_turn(odd):
    first = steps(
        call("a"),
        call("b"),
        chunk("Half", "m1"),
        RECEIVE,
        progress("a", "completed", "just in time"),
        ["end", "cancelled"],
        *["too late"] * 30,
    )
    second = steps(chunk("later still", "m1"), progress("b", "completed"), chunk("New", "m2"), END)
    async with odd() as session:
        async with session.turn_stream(first) as events:
            await read_until(events, TextDelta)
        output = await session.turn(second)
    assert (events.output.text, outcomes(events.output)) == ("Half", ["ok", "interrupted"])
    assert [message.text for message in output.messages[1:]] == ["New"]
    assert not any(isinstance(event, ToolFinished) for event in output.events)


async def test_a_missed_cancel_is_sent_again(odd, tmp_path, mock_clock):
    mock_clock.rate = 1
    script = steps("Half", RECEIVE, ["mark", "missed"], RECEIVE, ["end", "cancelled"])
    async with odd(cancel_timeout=600) as session:
        with pytest.raises(TurnCancelled):
            async with session.turn_stream(script) as events:
                await read_until(events, TextDelta)
                events.cancel()
                await until((tmp_path / "missed").exists)
                mock_clock.jump(300)
        assert (await session.turn(steps("Fine", END))).text == "Fine"


async def test_an_agent_that_ignores_a_cancel_is_killed(odd, tmp_path):
    async with odd("stubborn", cancel_timeout=0.05) as session:
        with pytest.raises(TurnCancelled):
            async with session.turn_stream(steps("Half", HANG)) as events:
                await read_until(events, TextDelta)
                await session.interrupt()
                assert not is_running(tmp_path / "pid")
                assert not is_running(tmp_path / "child")
        with pytest.raises(SessionError, match=r"ignoring a cancel for 0\.05 s") as failed:
            await session.turn("Hi")
    assert (failed.value.exit_code, events.output.text) == (-9, "Half")


@pytest.mark.parametrize(("code", "words"), [(3, "exit code 3"), (0, "code 0"), (-9, "signal 9")])
async def test_death_in_a_turn(odd, code, words):
    die = ["die", code, "the key dummy-secret is bad\n"]
    async with odd(env={"MY_KEY": "dummy-secret"}) as session:
        seen = []
        with pytest.raises(SessionError, match=words) as failed:
            async with session.turn_stream(steps(call("a"), "Half", die)) as events:
                async for event in events:
                    seen.append(event)
        with pytest.raises(SessionError, match=words):
            await session.turn("Again")
        await session.interrupt()
    error = failed.value
    assert (error.kind, error.exit_code, error.output.text) == ("process", code, "Half")
    assert str(error).endswith("noise\nthe key [hidden] is bad")
    assert len(str(error)) < 2200
    assert outcomes(error.output) == ["interrupted"]
    assert seen[-1].error is error


async def test_an_answer_just_before_the_exit_counts(odd):
    async with odd() as session:
        assert (await session.turn(steps("Bye", END, ["die", 0]))).text == "Bye"


async def test_an_agent_that_closes_its_stdout(odd):
    async with odd() as session:
        with pytest.raises(SessionError, match="closed its stdout"):
            await session.turn(steps(["close", 1], HANG))


async def test_an_agent_that_closes_its_stdin(odd):
    async with odd() as session:
        await session.turn(steps(["close", 0], END, HANG))
        with pytest.raises(SessionError, match="closed its stdin"):
            await session.turn("Hi")


async def test_an_endless_line(odd):
    async with odd() as session:
        with pytest.raises(SessionError, match="a line of over 67,108,864 bytes"):
            await session.turn(steps(["raw", "x", rpc.MAX_LINE_BYTES + 1], HANG))


async def test_an_endless_turn(odd, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_TURN_BYTES", 50_000)
    async with odd() as session:
        with pytest.raises(ApiError, match="over 50,000 bytes") as failed:
            await session.turn(steps(["flood", 200], RECEIVE, ["end", "cancelled"]))
        assert len(failed.value.output.text) < 50_000
        assert (await session.turn(steps("Fine", END))).text == "Fine"


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_slow_reader_slows_the_agent(odd, tmp_path, cancel):
    seen = []
    async with (
        odd(on_event=seen.append) as session,
        session.turn_stream(steps(["flood", 2000], END)) as events,
    ):
        await until(lambda: len(seen) >= 256)
        for _ in range(3000):
            await trio.lowlevel.checkpoint()
        assert len(seen) == 256
        assert not (tmp_path / "flooded").exists()
        if cancel:
            await session.interrupt()  # Though nobody reads.
            with pytest.raises(TurnCancelled):
                await events.collect()
        else:
            assert (await events.collect()).text.split() == [str(n) for n in range(2000)]


@pytest.mark.parametrize(
    ("habit", "words", "code"),
    [
        ("crash", r"(?s)exit code 7.*no such flag$", 7),
        ("future", "speaks ACP version 2", None),
        ("locked", "Authentication required.*log in", None),
    ],
)
async def test_an_agent_that_does_not_start(odd, habit, words, code):
    with pytest.raises(SessionError, match=words) as failed:
        async with odd(habit):
            pytest.fail("it started")
    assert failed.value.kind == "process"
    assert code in (None, failed.value.exit_code)


async def test_a_program_that_is_no_agent(odd, tmp_path, mock_clock):
    async def expire():
        await until((tmp_path / "mute").exists)
        mock_clock.jump(60)

    mock_clock.rate = 1
    with pytest.raises(SessionError, match=r"(?s)did not start a session in 60 s.*not an agent"):
        async with open_plain_nursery() as nursery:
            nursery.start_soon(expire)
            async with odd("mute"):
                pytest.fail("it started")


async def test_an_outer_cancel_at_the_start_and_in_a_turn(odd, tmp_path):
    async def cancel_when_up():
        await until((tmp_path / "mute").exists)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel_when_up)
        async with odd("mute"):
            pytest.fail("it started")
    with trio.CancelScope() as scope:
        async with odd(on_event=lambda e: isinstance(e, TextDelta) and scope.cancel()) as session:
            await session.turn(steps("Half", RECEIVE, ["end", "cancelled"]))
    assert scope.cancelled_caught
    assert odd.sent[-1]["method"] == "session/cancel"


async def test_leaving_the_block_ends_a_turn_of_another_task(odd):
    async def play(session):
        with pytest.raises(TurnCancelled):
            await session.turn(steps("Half", RECEIVE, ["end", "cancelled"]))

    seen = []
    async with trio.open_nursery() as nursery:
        with pytest.raises(KeyError):
            async with odd(on_event=seen.append) as session:
                nursery.start_soon(play, session)
                await until(lambda: len(seen) > 1)
                raise KeyError
    assert seen[-1].stop_reason == "cancelled"


def test_ctrl_c_before_any_line_of_a_turn_leaves_the_session_usable(odd, monkeypatch):
    async def interrupt_at(session, line):
        script = steps("Hi", ["ask", {"toolCallId": str(line)}, [], line], RECEIVE, END)
        places = set()

        def trace(frame, event, _):
            if not frame.f_globals.get("__name__", "").startswith("bareloop.integrations.acp"):
                return None
            places.add((frame.f_code, frame.f_lineno))
            if len(places) == line:
                sys.settrace(None)
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            async with session.turn_stream(script) as events:
                await events.collect()
            sys.settrace(None)
            await trio.lowlevel.checkpoint()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        assert len(places) < line
        return False

    async def main():
        async with odd() as session:
            for line in itertools.count(1):
                if not await interrupt_at(session, line):
                    return line

    monkeypatch.setattr(exchange, "QUIET", 0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert trio.run(main) > 200
    finally:
        signal.signal(signal.SIGINT, previous)


async def test_loading(odd):
    with pytest.raises(ConfigError, match="cannot load"):
        async with odd(session_id="s"):
            pytest.fail("it started")
    async with odd("loads", session_id="s") as session:
        assert (session.session_id, (await session.turn(steps("New", END))).text) == ("s", "New")


async def test_the_agent_gets_only_the_secrets_that_it_is_given(odd, tmp_path, monkeypatch):
    monkeypatch.setenv("OURS_API_KEY", "dummy-1")
    monkeypatch.setenv("PLAIN", "dummy-2")
    async with odd(cwd=tmp_path, env={"ITS_API_KEY": "dummy-3"}) as session:
        cwd, env = json.loads((await session.turn(steps(["environment"], END))).text)
    assert (cwd, env) == (str(tmp_path.resolve()), {"PLAIN": "dummy-2", "ITS_API_KEY": "dummy-3"})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, SessionError, "could not be started.*installed"),
        ({"command": "agent --acp"}, ConfigError, "list of strings"),
        ({"command": []}, ConfigError, "list of strings"),
        ({"cwd": "/no/such/folder"}, ConfigError, "cwd"),
        ({"env": {"A": 1}}, ConfigError, "env"),
        ({"cancel_timeout": None}, ConfigError, "cancel_timeout"),
        ({"approve": True}, ConfigError, "approve"),
        ({"on_event": trio.sleep}, ConfigError, "on_event"),
    ],
)
async def test_mistakes(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        async with open_acp_agent(**{"command": [tmp_path / "absent"], **options}):
            pytest.fail("it started")


async def test_text_that_came_while_the_program_was_blocked_is_dropped(odd, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "QUIET", 0)
    async with odd() as session:
        for n in range(20):  # Trio runs its tasks in a random order.
            late = ["wait_for", f"go{n}"], *["too late"] * 60, ["flush"], ["mark", f"written{n}"]
            assert (await session.turn(steps("Mine", END, ["flush"], *late))).text == "Mine"
            (tmp_path / f"go{n}").touch()
            wait_for((tmp_path / f"written{n}").exists)  # Blocks trio, as `input()` would.


@pytest.mark.parametrize("ending", [END, ["end", "max_tokens"]])
async def test_text_after_any_answer_stays_out_of_later_turns(odd, tmp_path, mock_clock, ending):
    async def start_the_clock():
        """Until now, a pause of the machine cannot pass for the agent's silence."""
        await trio.to_thread.run_sync(wait_for, (tmp_path / "flooded").exists)
        mock_clock.rate = 1

    first = steps(call("a"), chunk("One", "m1"), ending, ["flood", 500])
    second = steps(progress("a", "completed"), chunk("late", "m1"), chunk("Two", "m2"), END)
    third = steps(chunk("Three", "m3"), chunk("later", "m1"), END)
    again = steps(chunk("Four", "m1"), END)  # No other text, so the id is used anew.
    async with odd() as session, open_plain_nursery() as nursery:
        nursery.start_soon(start_the_clock)
        outputs = [await session.turn(each) for each in (first, second, third, again)]
    said = [[message.text for message in each.messages[1:]] for each in outputs[1:]]
    assert said == [["Two"], ["Three"], ["Four"]]


async def test_progress(odd):
    growing = (progress("a", "in_progress", text) for text in ("one", "one two", "one two", "new"))
    events = []
    async with odd(on_event=events.append) as session:
        output = await session.turn(steps(*growing, progress("a", "completed", "all"), END))
    news = [event.text for event in events if isinstance(event, ToolProgress)]
    assert (news, output.tool_results[0].text) == (["one", " two", "new"], "all")


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ({"totalTokens": 15}, Usage(10, 5, 7, reasoning_tokens=2)),
        ({"totalTokens": 22}, Usage(17, 5, 7, reasoning_tokens=2)),
        ({"totalTokens": 24}, Usage(17, 7, 7, reasoning_tokens=2)),
        ({"totalTokens": "many"}, Usage(complete=False)),
    ],
)
async def test_usage(odd, counts, usage):
    counts |= {"inputTokens": 10, "outputTokens": 5, "cachedReadTokens": 7, "thoughtTokens": 2}
    async with odd() as session:
        assert (await session.turn(steps("Hi", ["end", "end_turn", counts]))).usage == usage


async def test_files_go_as_the_agent_can_take_them(odd):
    notes, pdf = File(b"Notes.", "a b.txt"), File(PDF, "c.pdf")
    async with odd() as session:
        await session.turn([steps(END), notes])
        with pytest.raises(ConfigError, match="no PDF"):
            await session.turn([steps(END), pdf])
    assert "[File a b.txt]\n```\nNotes." in odd.sent[-1]["params"]["prompt"][1]["text"]
    async with odd("embeds") as session:
        output = await session.turn([steps(["repeat"], END), notes, pdf])
    assert output.messages[-1].parts == (notes, pdf)
