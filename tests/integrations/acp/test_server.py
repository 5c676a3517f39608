"""`serve_acp`, in this process."""

import base64
import sys
from datetime import timedelta

import jsonschema
import pytest
import trio
import trio.testing

from bareloop import (
    BareLoop,
    ConfigError,
    Image,
    Limits,
    SlidingWindow,
    StreamHandler,
    Suspend,
    ToolContext,
    TurnEnded,
    agent_tool,
    open_store,
    tool,
)
from bareloop.integrations.acp import rpc, serve_acp
from bareloop.testing import Call, Reset, Say, ScriptedClient, Stall, Status
from tests.integrations.acp.editor import Editor, open_editor, prompt
from tests.integrations.acp.schema import check
from tests.integrations.bridge.helpers import Flood
from tests.outside import ROOT

GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"
ENCODED = base64.b64encode(GIF).decode()


@tool
async def echo(text: str) -> str:
    """Say it back."""
    return text


@tool
async def hang() -> str:
    """Never ends."""
    await trio.sleep_forever()


@pytest.mark.parametrize("result", ['{"stopReason": "error"}', '{"stopReason": "refusal", "x": 1}'])
def test_the_schema_check_can_fail(result):
    with pytest.raises(jsonschema.ValidationError):
        check(f'{{"jsonrpc": "2.0", "id": 1, "result": {result}}}'.encode(), {1: "session/prompt"})


async def test_a_turn_with_thoughts_and_tools(tmp_path):
    calls = Call("echo", {"text": "a\n```\n# b"}), Call("absent")
    client = ScriptedClient(Say("Let ", "me.", *calls, reasoning="Hm"), "Done\u2028.")
    seen = []
    async with open_editor(client, tmp_path, tools=[echo], on_event=seen.append) as editor:
        assert (await editor.prompt(await editor.new(), "Go"))["stopReason"] == "end_turn"
    assert (editor.text("agent_thought_chunk"), editor.text()) == ("Hm", "Let me.Done\u2028.")
    first, second = [each for each in editor.updates if each["sessionUpdate"] == "tool_call"]
    assert (first["title"], first["rawInput"]) == (r"echo a\n```\n# b", {"text": "a\n```\n# b"})
    ours = [each for each in editor.updates if each.get("toolCallId") == first["toolCallId"]]
    assert [each["status"] for each in ours] == ["pending", "in_progress", "completed"]
    assert ours[-1]["content"][0]["content"]["text"] == "````\na\n```\n# b\n````"
    other = [u["status"] for u in editor.updates if u.get("toolCallId") == second["toolCallId"]]
    assert other == ["pending", "failed"]
    assert isinstance(seen[-1], TurnEnded)  # The loop's own callback still runs.


async def test_a_surrogate_pair_split_between_deltas(tmp_path):
    client = Flood(0)
    client.pieces = ["a\ud83d", "\ude00", "\udc00"]
    async with open_editor(client, tmp_path) as editor:
        await editor.prompt(await editor.new(), "Go")
    assert editor.text() == "a\U0001f600\ufffd"


async def test_every_kind_of_content_reaches_the_model(tmp_path):
    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///p/x", **fields}}

    client = ScriptedClient("Seen.")
    async with open_editor(client, tmp_path) as editor:
        await editor.prompt(
            await editor.new(),
            "Compare ",
            {"type": "resource_link", "name": "a.py", "uri": "file:///p/a.py"},
            {"type": "image", "data": ENCODED, "mimeType": "image/png"},
            resource(text="x = 1"),
            resource(blob=ENCODED),
            resource(blob=base64.b64encode(b"y = 2").decode()),
            resource(blob=base64.b64encode(b"\0\1\2").decode()),
        )
    (message,) = client.requests[0].messages
    assert [part for part in message.parts if isinstance(part, Image)] == [Image(GIF)] * 2
    for text in "Compare [a.py](file:///p/a.py)", "/p/x]\n```\nx = 1\n```", "y = 2", "3 bytes of":
        assert text in message.text


async def test_bad_requests_get_errors_and_the_session_goes_on(tmp_path):
    client = ScriptedClient("Fine.")
    async with open_editor(client, tmp_path) as editor:
        session = await editor.new()
        image = {"type": "image", "mimeType": "image/png"}
        for method, params, code, words in [
            ("session/prompt", prompt(session, " "), -32602, "empty"),
            ("session/prompt", prompt(session, {"type": "audio"}), -32602, "'audio'"),
            ("session/prompt", prompt(session, {"type": "text"}), -32602, "lacks"),
            ("session/prompt", prompt(session, image | {"data": "AAAA"}), -32602, "PNG"),
            ("session/prompt", prompt(session, image | {"data": "é"}), -32602, "base64"),
            ("session/prompt", prompt("other", "Hi"), -32002, "not open"),
            ("session/prompt", {"sessionId": []}, -32602, "sessionId"),
            ("session/new", {"cwd": "."}, -32602, "absolute"),
            ("session/new", {"cwd": str(tmp_path / "no\0ne")}, -32602, "folder"),
            ("session/load", {"sessionId": session}, -32601, "not supported"),
        ]:
            error = await editor.call(method, **params)
            assert (error["code"], words in error["message"]) == (code, True), error
        for junk, code in (
            (b"{oops", -32700),
            (b"\xff", -32700),
            (b"[" * 9999, -32700),
            (b"[]", -32600),
        ):
            await editor.stream.send_all(b"\r\n" + junk + b"\n")
            assert (await editor.answer(None))["code"] == code
        for head, number in (
            (b'"id": "a:1", "method": "x", "params"', "a:1"),
            (b'"method": "x", "id": -3, "params"', -3),
            (b'"id": 7.5, "method": "x", "params"', None),
            (b'"id": 2, "result"', None),  # Its id is one of ours, and not the editor's.
        ):
            await editor.stream.send_all(b"{" + head + b': {"text": "\xff"}}\n')
            await editor.read()
            assert editor.answers.pop(number)["code"] == -32700
        await editor.cancel("other")
        await editor.cancel(session)
        await editor.reply({"id": 99}, result={})
        assert (await editor.prompt(session, "Hi"))["stopReason"] == "end_turn"
    assert editor.answers == {}
    assert [message.text for message in client.requests[0].messages] == ["Hi"]
    assert editor.hello["agentCapabilities"]["loadSession"] is False


async def test_an_oversized_message_is_refused_under_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_LINE_BYTES", 5000)
    async with open_editor(ScriptedClient("Fine."), tmp_path) as editor:
        session = await editor.new()
        line = editor.line("session/prompt", **prompt(session, "x" * 50_000))
        for at in range(0, len(line), 3000):
            await editor.stream.send_all(line[at : at + 3000])
            await trio.testing.wait_all_tasks_blocked()
        assert "over 5,000 bytes" in (await editor.answer(editor.last_id))["message"]
        assert (await editor.prompt(session, "Hi"))["stopReason"] == "end_turn"
    assert editor.answers == {}


async def test_a_discarded_attempt_is_marked_and_its_calls_never_show(tmp_path):
    broken = Say("Hel", Call("echo", '{"te'), then=Reset())
    client = ScriptedClient(Status(500), broken, "Hello")
    async with open_editor(client, tmp_path, stream_handler=StreamHandler(backoff=0)) as editor:
        await editor.prompt(await editor.new(), "Hi")
    failed, lost, notice, kept = editor.updates
    assert failed["sessionUpdate"] == "agent_thought_chunk"
    assert "discarded" in notice["content"]["text"]
    assert lost["messageId"] == notice["messageId"] != kept["messageId"]
    assert kept["content"]["text"] == "Hello"


async def test_endings(tmp_path):
    client = ScriptedClient(
        Say("Too lo", stop_reason="max_tokens"),
        Say("No.", stop_reason="refusal"),
        Call("echo", {"text": "a"}),
        Status(401),
        RuntimeError("a bug"),
    )
    async with open_editor(client, tmp_path, tools=[echo], limits=Limits(rounds=1)) as editor:
        session = await editor.new()
        answers = [await editor.prompt(session, word) for word in "abcde"]
    reasons = [each["stopReason"] for each in answers[:3]]
    assert reasons == ["max_tokens", "refusal", "max_turn_requests"]
    # ACP says that a refused prompt is no part of the next request.
    assert [message.text for message in client.requests[2].messages] == ["a", "Too lo", "c"]
    assert (answers[3]["code"], answers[3]["data"]["bareloop"]["kind"]) == (-32603, "auth")
    assert answers[4]["message"] == "RuntimeError: a bug"


async def test_permission(tmp_path):
    long = "x" * 500 + "\x1b[2J\u202e; rm"
    client = ScriptedClient(Say(*[Call("echo", {"text": long})] * 7), "Done.")
    async with open_editor(client, tmp_path, tools=[echo], ask=True) as editor:
        number = await editor.start(await editor.new(), "Go")
        question = await editor.question()
        call = question["params"]["toolCall"]
        assert call["toolCallId"] == editor.updates[0]["toolCallId"]  # Announced first.
        assert "x" * 500 + r"\x1b[2J\u202e; rm" in call["content"][0]["content"]["text"]
        await editor.choose(question, "allow_once")
        await editor.choose(await editor.question(), "reject_once")
        await editor.reply(await editor.question(), result={"outcome": {"outcome": "cancelled"}})
        await editor.reply(await editor.question(), error={"code": -32601, "message": "no"})
        await editor.reply(await editor.question(), result={"outcome": {"optionId": "allow_once"}})
        await editor.choose(await editor.question(), "allow_always")
        await editor.answer(number)
    outcomes = [result.outcome for result in editor.loops[0].history[2].tool_results]
    assert outcomes == ["ok", "denied", "denied", "denied", "denied", "ok", "ok"]


async def test_a_cancel_is_answered_after_the_last_updates(tmp_path):
    client = ScriptedClient(Say(Call("hang"), Call("echo", {"text": "a"})), "Next.")
    async with open_editor(client, tmp_path, tools=[hang, echo], ask=True) as editor:
        session = await editor.new()
        number = await editor.start(session, "Go")
        await editor.choose(await editor.question(), "allow_once")
        open_question = await editor.question()
        await editor.until(lambda: "in_progress" in editor.statuses())
        await editor.cancel(session)
        assert (await editor.answer(number))["stopReason"] == "cancelled"
        assert editor.statuses()[-2:] == ["failed", "failed"]
        await editor.choose(open_question, "allow_always")  # Too late to run anything.
        await editor.prompt(session, "And?")
        assert editor.kinds() == ["agent_message_chunk"]
    outcomes = [result.outcome for result in editor.loops[0].history[2].tool_results]
    assert outcomes == ["interrupted", "not_started"]


@pytest.mark.parametrize("withdraw", [False, True])
async def test_prompts_and_cancels_in_one_write(tmp_path, withdraw):
    def step(request):
        return "Yes." if request.messages[-1].text == "last" else Stall()

    async with open_editor(ScriptedClient(default=step), tmp_path) as editor:
        session = await editor.new()
        data, numbers = b"", []
        for word in "abcde":
            data += editor.line("session/prompt", **prompt(session, word))
            numbers.append(editor.last_id)
            if withdraw:
                data += editor.line("$/cancel_request", notify=True, requestId=editor.last_id)
            else:
                data += editor.line("session/cancel", notify=True, sessionId=session)
        await editor.stream.send_all(
            data + editor.line("session/prompt", **prompt(session, "last"))
        )
        assert (await editor.answer(editor.last_id))["stopReason"] == "end_turn"
        assert [editor.answers[n]["stopReason"] for n in numbers] == ["cancelled"] * 5
    assert [message.text for message in editor.loops[0].history] == [*"abcde", "last", "Yes."]


async def test_sessions_run_side_by_side_and_close(tmp_path):
    client = ScriptedClient(Say("One", then=Stall()), "Two")
    async with open_editor(client, tmp_path) as editor:
        one, two = await editor.new(), await editor.new()
        number = await editor.start(one, "a")
        await editor.until(editor.text)
        assert "already running" in (await editor.prompt(one, "again"))["message"]
        await editor.cancel(two)
        assert (await editor.prompt(two, "b"))["stopReason"] == "end_turn"
        assert [each["in"] for each in editor.updates] == [two]
        assert number not in editor.answers
        assert await editor.call("session/close", sessionId=one) == {}
        assert editor.answers[number]["stopReason"] == "cancelled"
        assert (await editor.prompt(one, "c"))["code"] == -32002
    assert [message.text for message in client.requests[1].messages] == ["b"]


async def test_load(tmp_path):
    first = Say("Look.", Call("echo", {"text": "a"}), reasoning="Hm")
    client = ScriptedClient(first, "Done.", Say("Half", then=Stall()), "More.")
    async with open_store(tmp_path / "db") as store:
        async with open_editor(client, tmp_path, store=store, tools=[echo]) as editor:
            session = await editor.new()
            assert await editor.load(session) == {}  # Open, though nothing is stored yet.
            await editor.prompt(session, "Go", {"type": "image", "data": ENCODED})
            number = await editor.start(session, "Again")
            await editor.until(lambda: "Half" in editor.text())
        assert editor.answers[number]["stopReason"] == "cancelled"  # By the end of the input.
        async with open_editor(client, tmp_path, store=store, tools=[echo]) as editor:
            for _ in range(2):  # The second time, it is open already.
                assert await editor.load(session) == {}
                user, agent = "user_message_chunk", "agent_message_chunk"
                calls = ["tool_call", "tool_call_update"]
                assert editor.kinds() == [
                    user,
                    "agent_thought_chunk",
                    agent,
                    *calls,
                    agent,
                    user,
                    agent,
                ]
                assert (editor.text(user), editor.text()) == ("GoAgain", "Look.Done.Half")
                assert editor.updates[1]["content"]["data"] == ENCODED
            assert (await editor.load(session, "session/resume"), editor.updates) == ({}, [])
            await editor.prompt(session, "On")
            assert client.requests[-1].messages[0].text == "Go"
            assert (await editor.load("unknown"))["code"] == -32002
            async with store.open("taken"):
                assert "already open" in (await editor.load("taken"))["message"]
        assert [each.session_id for each in await store.list()] == [session]


@pytest.mark.parametrize(
    ("make_loop", "words"),
    [
        (lambda context: BareLoop(ScriptedClient()), "journal=context.journal"),
        (lambda context: None, "must return a BareLoop"),
        (lambda context: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_faulty_make_loop(tmp_path, make_loop, words):
    async with (
        open_store(tmp_path / "db") as store,
        open_editor(None, tmp_path, store=store, make_loop=make_loop) as editor,
    ):
        assert words in (await editor.call("session/new", cwd=str(tmp_path)))["message"]


async def test_a_path_is_no_store(tmp_path):
    ours, theirs = trio.testing.memory_stream_pair()
    await ours.send_eof()
    with pytest.raises(ConfigError, match="open_store"):
        await serve_acp(BareLoop, store=tmp_path / "db", stream=theirs)


async def test_the_editors_mcp_servers(tmp_path):
    args = ["-S", str(ROOT / "tests/integrations/mcp/odd_server.py"), str(tmp_path)]
    env = [{"name": "GIVEN", "value": "dummy-value"}]
    servers = [
        {"name": "broken", "command": str(tmp_path / "absent"), "args": [], "env": []},
        {"name": "odd", "command": sys.executable, "args": args, "env": env},
    ]
    client = ScriptedClient(Call("odd__env"), lambda r: r.messages[-1].tool_results[0].text)
    async with open_editor(client, tmp_path) as editor:
        await editor.prompt(await editor.new(servers), "Go")
    assert editor.text().startswith("[The MCP server 'broken' is left out")
    assert '"GIVEN": "dummy-value"' in editor.text()


async def test_an_editor_that_does_not_read_slows_the_model_and_can_still_cancel(tmp_path):
    client = Flood(0)
    client.pieces = ["x" * 10_000] * 1000
    async with open_editor(client, tmp_path, pair=trio.testing.lockstep_stream_pair()) as editor:
        session = await editor.new()
        await editor.start(session, "Go")
        await trio.testing.wait_all_tasks_blocked()
        assert 100 < client.sent < 700
        await editor.cancel(session)
        await trio.testing.wait_all_tasks_blocked()
        assert editor.loops[0].history[-1].partial
        assert (await editor.answer(editor.last_id))["stopReason"] == "cancelled"


async def test_a_cancel_of_the_server_is_bounded_if_nobody_reads(tmp_path, autojump_clock):
    ours, theirs = trio.testing.lockstep_stream_pair()
    loop = BareLoop(ScriptedClient(Call("hang")), tools=[hang])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: serve_acp(lambda context: loop, stream=theirs))
        editor = Editor(ours, tmp_path)
        await editor.start(await editor.new(), "Go")
        await trio.testing.wait_all_tasks_blocked()
        began = trio.current_time()
        nursery.cancel_scope.cancel()
    assert trio.current_time() - began == 2
    assert loop.history[-1].tool_results[0].outcome == "interrupted"


def announced(editor):
    return [each for each in editor.updates if each["sessionUpdate"] == "tool_call"]


async def test_a_load_replays_what_compaction_dropped_and_no_call_id_repeats(tmp_path):
    def reply(request):
        is_prompt = request.messages[-1].role == "user"
        return Call("echo", {"text": "a"}, id="same") if is_prompt else "Word " * 100

    client, seen = ScriptedClient(default=reply), []
    options = {"tools": [echo], "compactor": SlidingWindow(context_window=500, keep_first=False)}
    async with open_store(tmp_path / "db") as store:
        async with open_editor(client, tmp_path, store=store, **options) as editor:
            session = await editor.new()
            for n in range(12):
                await editor.prompt(session, f"<{n}>")
                seen += [each["toolCallId"] for each in announced(editor)]
        async with open_editor(client, tmp_path, store=store, **options) as editor:
            await editor.load(session)
            assert editor.text("user_message_chunk") == "".join(f"<{n}>" for n in range(12))
            assert [each["toolCallId"] for each in announced(editor)] == seen
            await editor.load(session, "session/resume")
            await editor.prompt(session, "More")
            seen += [each["toolCallId"] for each in announced(editor)]
    assert len(set(seen)) == 13


@pytest.mark.parametrize("waits", [False, True])
async def test_an_inner_agents_call_is_shown_and_answered(tmp_path, waits):
    def make_loop(context):
        async def approve(call):
            if call.name == "helper":
                return True
            return Suspend("Really?") if waits else await context.approve(call)

        inner = ScriptedClient(Say("Let me see.", Call("echo", {"text": "hi"})), "Echoed.")
        helper = agent_tool(lambda: BareLoop(inner, tools=[echo]), name="helper", description="")
        client = ScriptedClient(Call("helper", {"prompt": "Echo"}), "Done.")
        return BareLoop(client, tools=[helper], approve=approve)

    async with open_editor(None, tmp_path, make_loop=make_loop) as editor:
        number = await editor.start(await editor.new(), "Go")
        question = await editor.question()
        outer, inner = announced(editor)
        asked = question["params"]["toolCall"]
        assert (asked["toolCallId"], asked["title"]) == (inner["toolCallId"], "helper > echo hi")
        assert ("Really?" in str(asked), outer["toolCallId"] != inner["toolCallId"]) == (
            waits,
            True,
        )
        await editor.choose(question, "allow_once")
        assert (await editor.answer(number))["stopReason"] == "end_turn"
        assert (editor.text(), editor.statuses().count("completed")) == ("Done.", 2)
        assert "Let me see." in str(editor.updates[-2])


async def test_a_tool_sleeps_and_asks_and_the_next_message_answers_it(tmp_path, autojump_clock):
    async def plan(context: ToolContext):
        if context.wake is None:
            return Suspend(until=timedelta(hours=1))
        return f"Going to {context.wake.answer}." if context.wake.answer else Suspend("Where to?")

    client = ScriptedClient(Call("plan"), lambda request: request.messages[-1].tool_results[0].text)
    async with open_editor(client, tmp_path, tools=[plan]) as editor:
        await editor.prompt(session := await editor.new(), "Plan a trip")
        assert ("Where to?" in editor.text(), trio.current_time()) == (True, 3600)
        await editor.prompt(session, "Lima")
        assert editor.text() == "Going to Lima."


async def test_the_most_urgent_question_comes_first_and_each_gets_its_answer(tmp_path):
    async def ask(hours: int, context: ToolContext):
        if context.wake is None:
            return Suspend(f"Within {hours}?", until=timedelta(hours=hours))
        return context.wake.answer

    client = ScriptedClient(Say(Call("ask", {"hours": 9}), Call("ask", {"hours": 1})), "Done")
    async with open_editor(client, tmp_path, tools=[ask]) as editor:
        await editor.prompt(session := await editor.new(), "Go")
        assert "Within 1?" in editor.text()
        await editor.prompt(session, "Soon", {"type": "image", "data": ENCODED, "mimeType": ""})
        assert "attachments" in editor.text()
        assert "Within 9?" in editor.text()
        await editor.prompt(session, "Later")
    results = client.requests[-1].messages[-1].tool_results
    assert [each.text for each in results] == ["Later", "Soon"]


async def test_a_file_in_utf_16_is_read_and_an_error_hides_credentials(tmp_path):
    def fail(request):
        raise OSError("postgresql://app:hunter22@db")

    blob = base64.b64encode("Größe".encode("utf-16")).decode()
    async with open_editor(client := ScriptedClient(fail), tmp_path) as editor:
        block = {"type": "resource", "resource": {"uri": "file:///a.txt", "blob": blob}}
        failure = await editor.prompt(await editor.new(), block)
    assert "Größe" in client.requests[0].messages[0].text
    assert "postgresql://" in failure["message"]
    assert "hunter22" not in str(failure)
