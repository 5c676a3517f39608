"""Turns that nobody cancels: events, output, steering, limits and structured answers."""

import asyncio
import dataclasses
import json
import pickle
from typing import TypedDict

import attrs
import pytest
import trio
import trio.testing

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Image,
    LimitExceeded,
    Limits,
    Message,
    Reply,
    Session,
    Steered,
    StreamHandler,
    TextDelta,
    ToolCall,
    ToolCallStarted,
    ToolResult,
    TurnCancelled,
    Usage,
    agent_tool,
    from_dict,
    to_dict,
    tool,
)
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall, open_fault_server

PING = Say(Call("ping", {}))


@tool
async def ping():
    return "pong"


def during_ping(action, *steps, **options):
    """A loop whose first round calls a tool that does `action(loop)` in a thread."""
    client = ScriptedClient(PING, *steps)
    loop = BareLoop(client, tools=[tool(lambda: action(loop), name="ping")], **options)
    return loop, client


def names(events):
    return [type(event).__name__ for event in events]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_tool_turn(stream):
    steps = (
        Say("Let ", "me.", Call("ping", {}), reasoning="Hm.", usage=Usage(10, 2)),
        Say("It ", "works.", usage=Usage(20, 3)),
    )
    async with open_fault_server(*steps) as server, server.client() as client:
        loop = BareLoop(client, tools=[ping], stream=stream)
        output = await loop.turn("Ping it.")
    assert isinstance(loop, Session)
    assert (output.text, output.reasoning, output.stop_reason) == ("It works.", "Hm.", "end_turn")
    assert output.usage == Usage(30, 5)
    assert [r.text for r in output.tool_results] == ["pong"]
    assert output.messages == loop.history
    assert [m.role for m in loop.history] == ["user", "assistant", "tool", "assistant"]
    assert names(output.events) == [
        *["TurnStarted", "ReasoningDelta", "TextDelta", "ToolCallStarted", "ToolCallDelta"],
        *["MessageCompleted", "ToolStarted", "ToolFinished"],
        *["TextDelta", "MessageCompleted", "TurnEnded"],
    ]
    assert [e.round for e in output.events] == [0] + [1] * 7 + [2] * 3
    assert len({e.turn_id for e in output.events}) == 1


async def test_events_messages_and_errors_round_trip(autojump_clock):
    client = ScriptedClient(Say("x", Call("ping", {}), reasoning="r"), default=Say("y", then=Cut()))
    seen = []
    loop = BareLoop(client, tools=[ping], stream_handler=StreamHandler(), on_event=seen.append)
    with pytest.raises(ApiError) as caught:
        await loop.turn(["Look:", Image(b"GIF89a\x01\x00\x01\x00")])
    for value in (*seen, *loop.history):
        copy = from_dict(json.loads(json.dumps(to_dict(value))))
        assert copy == value
        assert getattr(copy, "stop_reason", None) is getattr(value, "stop_reason", None)
    for copy in (from_dict(to_dict(seen[-1])).error, pickle.loads(pickle.dumps(caught.value))):
        assert (copy.kind, copy.phase, len(copy.earlier)) == (caught.value.kind, "fallback", 4)


@pytest.mark.parametrize(
    "data",
    [
        *(None, {}, {"type": []}, {"type": "text_delta"}, {"type": "text_delta", "text": 1}),
        {"type": "message", "role": "user", "parts": [], "partial": "false"},
        {"type": "message", "role": "user", "parts": [{"type": "usage"}]},
    ],
)
def test_from_dict_refuses_junk(data):
    with pytest.raises(ConfigError):
        from_dict(data)


async def test_an_on_event_that_raises_is_logged(caplog):
    loop = BareLoop(ScriptedClient("ok"), on_event=lambda _: 1 / 0)
    assert (await loop.turn("hi")).text == "ok"
    assert "ZeroDivisionError" in caplog.text


async def test_snapshot_is_cut_on_a_character_and_the_final_text_is_not():
    text = "é€" * 100_000
    async with BareLoop(ScriptedClient(Say(text, then=Stall()))).turn_stream("hi") as events:
        assert events.snapshot() == ""
        await trio.testing.wait_all_tasks_blocked()
        kept, marker = events.snapshot().split("\n")
    assert text.startswith(kept) and "truncated" in marker
    assert 256 * 1024 - 3 <= len(f"{kept}\n{marker}".encode()) <= 256 * 1024
    assert events.output.text == text


async def test_a_client_that_never_blocks_does_not_starve_other_tasks():
    class Flood:
        async def send(self, request, emit):
            while True:
                await emit(TextDelta(""))

    loop = BareLoop(Flood())

    async def stop():
        await trio.lowlevel.checkpoint()
        loop.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        with pytest.raises(TurnCancelled):
            await loop.turn("hi")


async def test_a_custom_clients_reply_is_made_valid():
    replies = [
        [" ", "a\ud800", " ", ToolCall("", "no such", "[1"), ToolCall("x", "ping", "null")],
        [ToolCall("x", "ping", '{"a": "\\ud800"}'), ToolCall("x", "ping", '{"a": 1e999}')],
        [""],
    ]

    class Sloppy:
        async def send(self, request, emit):
            return Reply(Message("assistant", replies.pop(0)))

    loop = BareLoop(Sloppy(), tools=[ping])
    output = await loop.turn("hi")
    assert [r.outcome for r in output.tool_results] == ["error", "ok", "error", "error"]
    started = [e.call_id for e in output.events if names([e]) == ["ToolCallStarted"]]
    assert started == [call.id for call in output.tool_calls]
    assert loop.history[1].text == "a\ufffd "
    assert (await BareLoop(ScriptedClient("ok"), history=loop.history).turn("next")).text == "ok"


async def test_steering_enters_after_the_rounds_results():
    loop, client = during_ping(lambda loop: loop.steer("faster"), "done")
    assert not loop.steer("idle")
    output = await loop.turn("go")
    assert output.tool_results[0].text == "true"
    assert [m.role for m in client.requests[1].messages] == ["user", "assistant", "tool", "user"]
    assert [e.text for e in output.events if isinstance(e, Steered)] == ["faster"]


async def test_steering_keeps_a_finishing_turn_going():
    loop = BareLoop(ScriptedClient("first", "second"))
    async with loop.turn_stream("go") as events:
        assert loop.steer("more")
        await events.collect()
    assert [m.text for m in loop.history] == ["go", "first", "more", "second"]


async def test_steering_survives_a_cancel():
    loop = BareLoop(ScriptedClient(Say("half", then=Stall())))
    with pytest.raises(TurnCancelled):
        async with loop.turn_stream("go"):
            await trio.testing.wait_all_tasks_blocked()
            assert loop.steer("kept")
            loop.finish_round()
            loop.cancel()
            assert not loop.steer("too late")
    assert [m.text for m in loop.history] == ["go", "half", "kept"]


async def test_finish_round_beats_steer_and_the_turn_can_go_on():
    loop, _ = during_ping(lambda loop: (loop.steer("kept"), loop.finish_round()), "done")
    output = await loop.turn("go")
    assert (output.stop_reason, output.tool_results[0].outcome) == ("stopped", "ok")
    assert loop.history[-1].text == "kept"
    assert (await loop.turn(None)).text == "done"


async def test_changes_take_effect_at_the_next_round():
    other = ScriptedClient("done")

    def change(loop):
        loop.tools.remove("ping")
        loop.tools.add(tool(lambda: 1, name="new"))
        loop.client, loop.system = other, "changed"

    loop, _ = during_ping(change)
    await loop.turn("go")
    assert [spec.name for spec in other.requests[0].tools] == ["new"]
    assert other.requests[0].system == "changed"


async def test_rewind_drops_one_turn_with_its_steering():
    loop, _ = during_ping(lambda loop: loop.steer("faster"), "done", "two")
    await loop.turn("one")
    first = loop.history
    await loop.turn("two")
    await loop.rewind()
    assert loop.history == first
    for _ in range(2):
        await loop.rewind()
        assert loop.history == ()


async def test_going_on_after_a_cut_reply_never_ends_a_request_with_the_models_text():
    client = ScriptedClient(Say("half", stop_reason="max_tokens"), "rest")
    loop = BareLoop(client)
    assert (await loop.turn("go")).stop_reason == "max_tokens"
    await loop.turn(None)
    assert client.requests[1].messages[-1].source == "loop"
    with pytest.raises(ConfigError, match="no unfinished turn"):
        await loop.turn(None)


async def test_pause_continues_and_refusal_returns():
    client = ScriptedClient(
        Say("wait", stop_reason="pause"), Say("no", Call("ping", {}), stop_reason="refusal")
    )
    output = await BareLoop(client, tools=[ping]).turn("go")
    assert (output.stop_reason, output.tool_results[0].outcome) == ("refusal", "not_started")


@pytest.mark.parametrize(
    ("limit", "value", "requests"), [("rounds", 3, 3), ("tokens", 25, 3), ("repeats", 2, 3)]
)
async def test_limits(limit, value, requests):
    client = ScriptedClient(default=Say(Call("ping", {}), usage=Usage(8, 2)))
    loop = BareLoop(client, tools=[ping], limits=Limits(**{limit: value}))
    with pytest.raises(LimitExceeded, match=f"Limits.{limit} is {value}") as caught:
        await loop.turn("go")
    assert (caught.value.limit, len(client.requests)) == (limit, requests)
    assert len(caught.value.output.tool_results) == requests
    client.add("done")
    assert (await loop.turn(None)).text == "done"


async def test_the_same_call_with_new_results_is_no_repeat():
    count = iter(range(9))
    loop, _ = during_ping(lambda _: next(count), PING, PING, "done", limits=Limits(repeats=1))
    assert (await loop.turn("go")).text == "done"


@attrs.frozen
class AttrsCity:
    name: str


@dataclasses.dataclass
class DataCity:
    name: str


class DictCity(TypedDict):
    name: str


@pytest.mark.parametrize("city", [AttrsCity, DataCity, DictCity])
async def test_structured_output_is_retried_with_the_reason(city):
    client = ScriptedClient(PING, "Lima!", '{"name": 3}', '```json\n{"name": "Lima"}\n```')
    output = await BareLoop(client, tools=[ping]).turn("go", output_type=city)
    assert output.value == city(name="Lima")
    assert client.requests[0].output_schema["required"] == ["name"]
    assert "name: expected a string, got 3" in client.requests[3].messages[-1].text


async def test_output_retries_run_out():
    client = ScriptedClient(default="no")
    with pytest.raises(LimitExceeded, match="not JSON") as caught:
        await BareLoop(client).turn("go", output_type=DictCity)
    assert (caught.value.limit, len(client.requests)) == ("output_retries", 3)


async def test_a_forced_call_holds_for_one_round_and_a_ban_for_all():
    client = ScriptedClient(PING, "done", PING, "done")
    loop = BareLoop(client, tools=[ping])
    await loop.turn("go", tool_choice="ping")
    banned = await loop.turn("go", tool_choice="none")
    assert [r.tool_choice for r in client.requests] == [ping.spec, "auto", "none", "none"]
    assert banned.tool_results[0].outcome == "denied"


async def test_a_nested_loop_is_cancelled_counted_and_watched():
    inner_client = ScriptedClient(
        Say(Call("ping", {}), usage=Usage(100, 10)), Say("deep", then=Stall())
    )
    inner = BareLoop(inner_client, tools=[ping])

    def watch(context, event):
        if isinstance(event, TextDelta):
            outer.cancel(context.call.name)

    helper = agent_tool(inner, name="helper", description="Helps.", on_event=watch)
    client = ScriptedClient(Say(Call("helper", {"prompt": "dig"}), usage=Usage(1, 1)))
    outer = BareLoop(client, tools=[helper])
    with pytest.raises(TurnCancelled, match="helper") as caught:
        await outer.turn("go")
    assert caught.value.output.usage.input_tokens >= 101
    assert caught.value.output.tool_results[0].outcome == "interrupted"
    assert (inner.history[-1].text, inner.history[-1].partial) == ("deep", True)


async def test_one_nested_session_takes_parallel_calls_in_turn(autojump_clock):
    inner = BareLoop(ScriptedClient(default=Say("o", "k", gap=1)))
    call = Call("helper", {"prompt": "dig"})
    helper = agent_tool(inner, name="helper", description="Helps.")
    output = await BareLoop(ScriptedClient(Say(call, call), "done"), tools=[helper]).turn("go")
    assert [r.text for r in output.tool_results] == ["ok", "ok"]


USER = Message("user", "hi")
ASKS = Message("assistant", [ToolCall("a", "ping")])
ANSWERS = Message("tool", [ToolResult("a", "pong")])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"history": [{"role": "user"}]}, "not a Message"),
        ({"history": "hi"}, "sequence of Message"),
        ({"history": [ASKS, ANSWERS]}, "first message"),
        ({"history": [USER, ASKS]}, "ends with the calls"),
        ({"history": [USER, ASKS, USER]}, r"history\[2\].*must answer each call"),
        ({"history": [USER, ANSWERS]}, "must answer each call"),
        ({"history": [USER, ASKS, ANSWERS, ASKS, ANSWERS]}, "used twice"),
        ({"history": [USER, Message("assistant", " ")]}, "blank"),
        ({"history": [Message("user", "\ud800")]}, "Unicode"),
        ({"history": [USER, Message("assistant", [ToolCall("a", "f", "[]")]), ANSWERS]}, "object"),
        ({"tools": [ping, ping]}, "two tools are named 'ping'"),
        ({"tools": ping}, "list of tools"),
        ({"stream_handler": StreamHandler}, r"StreamHandler\(\), not the class"),
        ({"on_event": ping.function}, "sync function"),
        ({"system": ["x"]}, "system is a string"),
    ],
)
def test_bad_loop_arguments(options, cause):
    with pytest.raises(ConfigError, match=cause):
        BareLoop(ScriptedClient(), **options)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (" \n", {}, "empty"),
        ([], {}, "empty"),
        (b"hi", {}, "a prompt is"),
        (None, {}, "no unfinished turn"),
        ([Image(b"not an image")], {}, "PNG, JPEG"),
        ([Image(b"GIF89a\xff\xff\x01\x00")], {}, "65535 by 1 pixels"),
        ([Image(url="file:///x.png")], {}, "http"),
        ("hi", {"timeout": -1}, "timeout"),
        ("hi", {"tool_choice": "absent"}, "absent"),
        ("hi", {"output_type": "json"}, "output_type"),
    ],
)
async def test_bad_turn_arguments_leave_the_loop_as_it_was(prompt, options, cause):
    loop = BareLoop(ScriptedClient("ok"))
    with pytest.raises(ConfigError, match=cause):
        await loop.turn(prompt, **options)
    assert loop.history == ()
    assert (await loop.turn("hi")).text == "ok"


def test_bad_settings():
    for make in (lambda: Limits(rounds=0), lambda: StreamHandler(chunk_timeout=float("nan"))):
        with pytest.raises(ConfigError, match="must be"):
            make()


def test_use_outside_trio_says_so():
    with pytest.raises(ConfigError, match="runs on trio"):
        asyncio.run(BareLoop(ScriptedClient()).turn("hi"))


async def test_a_saved_reply_that_was_cut_off_can_be_continued():
    loop = BareLoop(ScriptedClient(Say("Once", stop_reason="max_tokens")))
    await loop.turn("Tell a story.")
    saved = json.loads(json.dumps([to_dict(message) for message in loop.history]))
    loop = BareLoop(ScriptedClient("upon a time"), history=map(from_dict, saved))
    assert (await loop.turn(None)).text == "upon a time"


async def test_finish_round_holds_while_the_turn_waits_for_its_reader():
    client = ScriptedClient(Say(*["x"] * 250, Call("ping", {}), Call("ping", {})))
    loop = BareLoop(client, tools=[ping])
    async with loop.turn_stream("go") as events:
        await trio.testing.wait_all_tasks_blocked()
        loop.finish_round()
        assert (await events.collect()).stop_reason == "stopped"
    assert len(client.requests) == 1


async def test_a_value_does_not_outlast_its_round():
    class Answer(TypedDict):
        n: int

    def on_event(event):
        if isinstance(event, TextDelta):
            loop.steer("again") if event.round == 1 else loop.finish_round()

    client = ScriptedClient('{"n": 1}', Say("Wait", Call("ping", {})))
    loop = BareLoop(client, tools=[ping], on_event=on_event)
    output = await loop.turn("go", output_type=Answer)
    assert (output.text, output.value) == ("Wait", None)


async def test_a_client_that_emits_from_two_tasks_to_a_slow_reader(autojump_clock):
    class Twofold:
        async def send(self, request, emit):
            async def talk(pause):
                for _ in range(400):
                    await emit(TextDelta("x"))
                    await trio.sleep(pause)

            async with trio.open_nursery() as nursery:
                nursery.start_soon(talk, 0)
                nursery.start_soon(talk, 0.03)
            return Reply(Message("assistant", "x" * 800))

    async with BareLoop(Twofold()).turn_stream("go") as events:
        async for _ in events:
            await trio.sleep(0.01)
    assert events.output.stop_reason == "end_turn"


async def test_streamed_calls_with_blank_ids_are_shown_as_the_history_has_them():
    class Blank:
        async def send(self, request, emit):
            if len(request.messages) > 1:
                return Reply(Message("assistant", "done"))
            for _ in range(2):
                await emit(ToolCallStarted("", "ping"))
            return Reply(Message("assistant", [ToolCall("", "ping")] * 2))

    output = await BareLoop(Blank(), tools=[ping]).turn("go")
    shown = [event.call_id for event in output.events if isinstance(event, ToolCallStarted)]
    assert shown == [call.id for call in output.tool_calls]


async def test_an_inner_agents_cut_answer_is_marked_and_its_watcher_can_do_no_harm(caplog):
    inner = BareLoop(ScriptedClient(Say("It was", stop_reason="max_tokens")))
    ask = agent_tool(inner, name="ask", description="Ask.", on_event=lambda *_: 1 / 0)
    client = ScriptedClient(Say(Call("ask", {"prompt": "When?"})), "done")
    [result] = (await BareLoop(client, tools=[ask]).turn("go")).tool_results
    assert result.text.startswith("It was") and "max_tokens" in result.text
    assert "on_event raised on TurnEnded" in caplog.text
