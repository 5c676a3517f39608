"""Running a round's calls: order, approval, failures, timeouts and cancel policies."""

import threading

import pytest
import trio
import trio.testing

from bareloop import (
    BareLoop,
    Deny,
    Image,
    LimitExceeded,
    Limits,
    Text,
    ToolContext,
    ToolResult,
    TurnCancelled,
    Usage,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, open_fault_server

GIF = b"GIF89a\x01\x00\x01\x00"


def loop_for(tools, *calls, **options):
    calls = calls or [Call(tools[0].name, {})]
    return BareLoop(ScriptedClient(Say(*calls), default="done"), tools=tools, **options)


@pytest.mark.parametrize(
    ("cap", "starts"), [(None, [0, 0, 0, 3, 4]), (2, [0, 0, 2, 3, 4]), (1, [0, 3, 5, 6, 7])]
)
async def test_calls_run_together_up_to_the_cap_and_keep_their_order(autojump_clock, cap, starts):
    async def nap(seconds: int):
        began = trio.current_time()
        await trio.sleep(seconds)
        return round(began)

    tools = [tool(nap), tool(nap, name="solo", alone=True)]
    plan = [("nap", 3), ("nap", 2), ("nap", 1), ("solo", 1), ("nap", 1)]
    calls = [Call(name, {"seconds": seconds}) for name, seconds in plan]
    output = await loop_for(tools, *calls, limits=Limits(parallel_tools=cap)).turn("go")
    assert [int(result.text) for result in output.tool_results] == starts


async def test_failures_become_results_and_the_turn_goes_on(autojump_clock):
    @tool(timeout=2)
    async def act(how: str):
        if how == "slow":
            await trio.sleep_forever()
        async with trio.open_nursery():
            raise OSError("disk on fire")

    calls = {
        "OSError: disk on fire": Call("act", {"how": "raise"}),
        "timed out after 2 s": Call("act", {"how": "slow"}),
        "Unknown tool 'other'. The tools are: ['act']": Call("other", {}),
        "missing: ['how']": Call("act", {}),
        'You sent: {"how": ': Call("act", '{"how": '),
        "nested more than 200": Call("act", '{"how":' + "[" * 100_000),
    }
    output = await loop_for([act], *calls.values()).turn("go")
    assert output.text == "done"
    for text, result in zip(calls, output.tool_results, strict=True):
        assert text in result.text and result.outcome == "error"


@pytest.mark.parametrize("wire", ["openai-chat", "anthropic", "openai-responses"])
@pytest.mark.parametrize("arguments", ['{"text": "half', "", "{}"])
async def test_a_call_cut_by_the_token_limit_never_runs(wire, arguments):
    @tool
    async def write(text: str = ""):
        pytest.fail("a cut call ran")

    cut = Say(Call("write", arguments), stop_reason="max_tokens")
    async with open_fault_server(cut, "done") as server, server.client(wire) as client:
        output = await BareLoop(client, tools=[write]).turn("go")
    assert "token limit" in output.tool_results[0].text
    assert (output.text, server.violations) == ("done", [])


async def test_approval_is_asked_in_order_and_outside_the_timeout(autojump_clock):
    @tool(timeout=1)
    async def act(n: int):
        await trio.sleep(0.5)

    answers, asked = [True, Deny("not that one"), None, True], []

    async def approve(call):
        asked.append(call.id)
        await trio.sleep(60)
        return answers[len(asked) - 1]

    calls = [Call("act", {"n": n}) for n in range(4)]
    output = await loop_for([act], *calls, approve=approve).turn("go")
    assert asked == [call.id for call in output.tool_calls]
    assert [r.outcome for r in output.tool_results] == ["ok", "denied", "denied", "ok"]
    assert "not that one" in output.tool_results[1].text


@pytest.mark.parametrize(
    ("value", "text", "images"),
    [
        (None, "(no output)", 0),
        (" ", "(no output)", 0),
        ("\udc80", "\ufffd", 0),
        ({"é": (1, Usage(2))}, '{"é": [1, {"input_tokens": 2, ', 0),
        (["See:", Image(GIF)], "See:", 1),
        ([Image(GIF)] * 21, "[Only the first 20 of 21", 20),
        (Image(GIF + bytes(6_000_000)), "[An image was left out: it has 6,000,010 bytes", 0),
    ],
    ids=range(7),
)
async def test_results_are_cleaned_on_entry(value, text, images):
    (result,) = (await loop_for([tool(lambda: value, name="give")]).turn("go")).tool_results
    assert result.text.startswith(text)
    assert sum(isinstance(part, Image) for part in result.parts) == images


async def test_a_long_result_keeps_both_ends():
    give = tool(lambda: "start" + "x" * 5_000_000 + "end", name="give")
    text = (await loop_for([give]).turn("go")).tool_results[0].text
    assert (text[:5], text[-3:], len(text)) == ("start", "end", 100_000)
    assert "5,000,008 characters" in text


async def test_sync_tools_do_not_take_trios_own_threads():
    @tool
    def spend(context: ToolContext):
        context.add_usage(Usage(1_000_000))
        return context.session_id

    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    loop = loop_for([spend])
    async with limiter:
        output = await loop.turn("go")
    assert output.tool_results[0].text == loop.session_id
    assert output.usage.input_tokens >= 1_000_000


@pytest.mark.parametrize("way", ["cancel", "scope", "timeout"])
async def test_a_sync_tool_is_waited_for_and_its_real_result_kept(way):
    @tool(timeout=0.2 if way == "timeout" else None)
    def work(context: ToolContext):
        if way == "cancel":
            loop.cancel()
        elif way == "scope":
            trio.from_thread.run_sync(scope.cancel)
        while not context.cancelled:
            threading.Event().wait(0.001)
        return "the real result"

    loop = loop_for([work])
    with trio.CancelScope() as scope:
        try:
            await loop.turn("go")
        except TurnCancelled:
            assert way == "cancel"
    (result,) = loop.history[2].tool_results
    assert result.text.endswith("the real result")
    assert result.outcome == ("error" if way == "timeout" else "ok")


@pytest.mark.parametrize("on_cancel", ["abandon", "shield"])
async def test_a_sync_tool_can_be_abandoned(on_cancel):
    release = threading.Event()

    @tool(on_cancel=on_cancel, grace=0.01)
    def stuck():
        loop.cancel()
        release.wait()

    loop = loop_for([stuck])
    with pytest.raises(TurnCancelled):
        await loop.turn("go")
    release.set()
    assert loop.history[-1].tool_results[0].outcome == "interrupted"


@pytest.mark.parametrize(("needs", "ends", "outcome"), [(12, 12, "ok"), (99, 15, "interrupted")])
async def test_a_shielded_tool_gets_its_grace_from_the_cancel(autojump_clock, needs, ends, outcome):
    @tool(on_cancel="shield", grace=5)
    async def commit():
        await trio.sleep(needs)

    loop = loop_for([commit])
    with pytest.raises(LimitExceeded):
        await loop.turn("go", timeout=10)
    assert (trio.current_time(), loop.history[-1].tool_results[0].outcome) == (ends, outcome)


async def test_a_cancel_inside_a_tools_own_nursery_stays_plain():
    @tool
    async def fan_out():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel()

    with trio.CancelScope() as scope, pytest.raises(trio.Cancelled):
        await loop_for([fan_out]).turn("go")


async def fan_out():
    async def worker():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("close failed")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(worker)
        nursery.start_soon(trio.sleep_forever)


async def test_a_tools_nursery_that_fails_as_it_is_cancelled(autojump_clock, caplog):
    output = await loop_for([tool(fan_out, timeout=1)]).turn("go")
    assert "timed out" in output.tool_results[0].text
    with pytest.raises(LimitExceeded):
        await loop_for([tool(fan_out)]).turn("go", timeout=1)
    with trio.move_on_after(1) as scope:
        await loop_for([tool(fan_out)]).turn("go")
    assert scope.cancelled_caught
    assert caplog.text.count("OSError: close failed") == 3


class Unspeakable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    ("value", "outcome", "text"),
    [
        (Text(5), "ok", "5"),
        (ToolResult("", [{"a": 1}]), "ok", '{"a": 1}'),
        (Image(url=5), "ok", "left out"),
        (Unspeakable(), "error", "Unspeakable"),
        (SystemExit(2), "error", "sys.exit(2)"),
    ],
    ids=range(5),
)
async def test_odd_results_do_not_end_the_turn(value, outcome, text):
    @tool
    def odd():
        if isinstance(value, BaseException):
            raise value
        return value

    [result] = (await loop_for([odd], approve=lambda _: True).turn("go")).tool_results
    assert result.outcome == outcome and text in result.text
