"""Compaction. `ScriptedClient` is strict, so each request also checks the cut."""

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    Compacted,
    ConfigError,
    Limits,
    Message,
    SlidingWindow,
    StreamHandler,
    Summarizer,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
    estimate_tokens,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, Stall, Status

OVERFLOW = "prompt is too long"


@tool
async def read(size: int = 400):
    return "x" * size


def within(window, step):
    """A model that refuses a request larger than its window."""

    def answer(request):
        if estimate_tokens(request.messages) > window:
            return ApiError(OVERFLOW, kind="context_overflow", status=400)
        return step

    return answer


def make(kind, window, real_window=None):
    if kind is SlidingWindow:
        return SlidingWindow(context_window=window)
    client = ScriptedClient(default=within(real_window or window, "The gist."))
    return Summarizer(context_window=window, client=client)


def chat(turns, size=400):
    return [
        Message(role, f"{role} {n} ".ljust(size, "."))
        for n in range(turns)
        for role in ("user", "assistant")
    ]


def compactions(output):
    return [event for event in output.events if isinstance(event, Compacted)]


async def test_every_budget_cuts_between_whole_rounds():
    history = [*chat(2, 40), Message("user", "the task")]
    for n in range(3):
        ids = [f"c{n}{k}" for k in range(3)]
        history.append(Message("assistant", [ToolCall(id, "read") for id in ids]))
        history.append(Message("tool", [ToolResult(id, "x" * 40) for id in ids]))
    lengths = set()
    for budget in range(1, estimate_tokens(history) + 1):
        kept = await SlidingWindow(context_window=1000).compact(history, budget, None)
        await BareLoop(ScriptedClient("ok"), history=kept).turn(None)
        assert history[4] in kept and kept[-2:] == history[-2:]
        assert len(kept) <= 4 or estimate_tokens(kept) <= budget
        lengths.add(len(kept))
    assert len(lengths) > 4 and kept == history


@pytest.mark.parametrize("kind", [SlidingWindow, Summarizer])
@pytest.mark.parametrize("stated", [3000, 1_000_000])
async def test_one_prompt_then_200_rounds(kind, stated):
    rounds = iter(range(200))

    def model(request):
        assert request.messages[0].text == "the task"
        if isinstance(step := within(3000, None)(request), ApiError):
            overflows.append(1)
            return step
        return "done" if next(rounds, None) is None else Say(Call("read", {}))

    overflows = []
    loop = BareLoop(
        ScriptedClient(default=model),
        tools=[read],
        limits=Limits(rounds=None),
        compactor=make(kind, stated, 3000),
    )
    output = await loop.turn("the task")
    assert (output.text, len(output.tool_results)) == ("done", 200)
    assert len(overflows) == (stated > 3000)  # A wrong window is learned from one overflow.
    assert 5 < len(compactions(output)) < 40
    assert all(c.tokens_after < c.tokens_before for c in compactions(output))


@pytest.mark.parametrize("keep_first", [True, False])
async def test_earlier_turns_go_whole(keep_first):
    compactor = SlidingWindow(context_window=2000, keep_first=keep_first)
    loop = BareLoop(ScriptedClient("ok"), history=chat(20), compactor=compactor)
    await loop.turn("now")
    assert loop.history[0].text.startswith("user 0") is keep_first
    assert [m.role for m in loop.history[keep_first:]][:2] == ["user", "assistant"]


async def test_a_summary_sees_all_the_past_is_retried_and_counts_in_usage(autojump_clock):
    gist = within(2000, Say("The gist.", usage=Usage(100, 10)))
    writer = ScriptedClient(Status(429), default=gist)
    loop = BareLoop(
        ScriptedClient(Say("ok", usage=Usage(1, 1))),
        history=chat(20),
        stream_handler=StreamHandler(),
        compactor=Summarizer(context_window=2000, client=writer),
    )
    output = await loop.turn("now")
    asked = [request.messages[0].text for request in writer.requests[1:]]
    everything = "".join(asked) + "".join(m.text for m in loop.history)
    assert all(f"assistant {n} " in everything for n in range(20))
    assert len(asked) > 1 and "The gist." in asked[-1]
    assert output.usage.input_tokens == 1 + 100 * len(asked)
    assert [e.text for e in output.events if isinstance(e, TextDelta)] == ["ok"]
    assert [m.source for m in loop.history].count("summary") == 1


@pytest.mark.parametrize(
    "step", [Status(429), " ", Say("The gi", stop_reason="max_tokens"), Say("The", then=Stall())]
)
async def test_a_summary_that_fails_or_is_cancelled_changes_nothing(autojump_clock, step):
    loop = BareLoop(
        ScriptedClient(step), history=chat(20), compactor=Summarizer(context_window=2000)
    )
    with trio.move_on_after(5), pytest.raises(ApiError):
        await loop.turn("now")
    assert list(loop.history) == [*chat(20), Message("user", "now")]


async def test_reported_usage_triggers_one_compaction_and_is_then_dropped():
    unreported = Say("ok", usage=Usage(complete=False))
    client = ScriptedClient(Say("ok", usage=Usage(9500, 10)), default=unreported)
    loop = BareLoop(client, history=chat(10), compactor=SlidingWindow(context_window=10_000))
    counts = [len(compactions(await loop.turn("next"))) for _ in range(4)]
    assert counts == [0, 1, 0, 0]


@pytest.mark.parametrize("kind", [SlidingWindow, Summarizer])
@pytest.mark.parametrize("calls", [1, 8])
async def test_results_that_would_fill_the_window_are_capped(kind, calls):
    huge = Say(*[Call("read", {"size": 15_500})] * calls)
    client = ScriptedClient(*(within(4000, step) for step in [huge] * 5 + ["done"]))
    output = await BareLoop(client, tools=[read], compactor=make(kind, 4000)).turn("the task")
    assert output.text == "done" and compactions(output)
    assert max(len(result.text) for result in output.tool_results) == 4000


@pytest.mark.parametrize("kind", [SlidingWindow, Summarizer])
async def test_when_nothing_can_shrink_the_error_says_so(kind):
    loop = BareLoop(ScriptedClient(default=within(1000, "ok")), compactor=make(kind, 1000))
    with pytest.raises(ApiError, match=f"cannot be compacted.*{OVERFLOW}.*rewind") as caught:
        await loop.turn("x" * 9000)
    assert caught.value.kind == "context_overflow"
    await loop.rewind()
    assert (await loop.turn("short")).text == "ok"


@pytest.mark.parametrize("result", [chat(1)[1:], [], None])
async def test_a_compactors_invalid_history_is_refused(result):
    class Careless:
        context_window = 100

        async def compact(self, messages, budget, ask):
            return result

    loop = BareLoop(ScriptedClient(), history=chat(3), compactor=Careless())
    with pytest.raises(ConfigError, match="the compactor"):
        await loop.turn("now")
    assert len(loop.history) == 7


async def test_a_server_that_cuts_the_prompt_is_noticed(caplog):
    loop = BareLoop(ScriptedClient(*(Say("ok", usage=Usage(n, 1)) for n in (28_000, 2000))))
    await loop.turn("word " * 24_000)
    assert not caplog.text
    await loop.turn("again")
    assert "cutting the prompt" in caplog.text


@pytest.mark.parametrize("kind", [SlidingWindow, Summarizer])
async def test_steering_does_not_push_out_the_newest_round(kind):
    def on_event(event):
        if isinstance(event, TextDelta) and event.round == 1:
            loop.steer("be brief")

    client = ScriptedClient(Say("Paying", *[Call("read", {"size": 9000})] * 4), "done")
    loop = BareLoop(client, tools=[read], compactor=make(kind, 10_000), on_event=on_event)
    assert compactions(await loop.turn("pay them"))
    sent = client.requests[-1].messages
    assert [m.role for m in sent] == ["user", "assistant", "tool", "user"]
    assert estimate_tokens(sent) <= 5100


async def test_a_long_system_prompt_leaves_a_workable_budget():
    compactor = make(Summarizer, 12_800)
    loop = BareLoop(
        ScriptedClient("ok"), system="s" * 26_000, history=chat(30), compactor=compactor
    )
    await loop.turn("now")
    assert len(compactor.client.requests) == 1
    assert 1500 < estimate_tokens(loop.history) < 3200


async def test_a_long_prompt_does_not_cost_a_result_that_fits():
    client = ScriptedClient(*[Say(Call("read", {"size": 8000}))] * 3, "done")
    loop = BareLoop(client, tools=[read], compactor=SlidingWindow(context_window=10_000))
    assert compactions(await loop.turn("p" * 22_000))
    assert [len(r.messages[-1].tool_results[0].text) for r in client.requests[1:]] == [8000] * 3
