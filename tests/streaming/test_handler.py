"""`StreamHandler`, on the mock clock."""

import pytest
import trio

from bareloop import (
    ApiError,
    AttemptDiscarded,
    BareLoop,
    Message,
    Progress,
    Reply,
    StreamHandler,
    TextDelta,
    TurnCancelled,
    Usage,
    tool,
)
from bareloop.testing import Call, Cut, Pings, Reset, Say, ScriptedClient, Stall, Status


def handled(*steps, default=None, tools=(), stream=True, **settings):
    client = ScriptedClient(*steps, default=default)
    handler = StreamHandler(**{"backoff": 0, **settings})
    return BareLoop(client, tools=tools, stream=stream, stream_handler=handler), client


def discards(output):
    return [event for event in output.events if isinstance(event, AttemptDiscarded)]


async def failure(loop):
    with pytest.raises(ApiError) as caught:
        await loop.turn("hi")
    return caught.value


async def test_nothing_of_a_failed_attempt_remains(autojump_clock, caplog):
    dropped = Say("Wrong", Call("act", '{"a'), reasoning="old", then=Reset())
    loop, client = handled(dropped, "Right")
    output = await loop.turn("hi")
    assert (output.text, output.reasoning, output.tool_calls) == ("Right", "", ())
    assert [type(e).__name__ for e in output.events[1:3]] == ["AttemptDiscarded", "TextDelta"]
    assert (discards(output)[0].error.kind, discards(output)[0].next) == ("network", "retry")
    assert client.requests[0].messages == client.requests[1].messages
    assert "retrying" in caplog.text


async def test_a_tool_runs_once_and_its_time_is_not_the_providers(autojump_clock):
    runs = []

    @tool
    async def act():
        await trio.sleep(3)
        runs.append(1)

    loop, _ = handled(Say(Call("act", {})), Status(500), "done", tools=[act], chunk_timeout=1)
    output = await loop.turn("hi")
    assert (runs, [d.error.kind for d in discards(output)]) == ([1], ["server"])


@pytest.mark.parametrize(
    ("step", "after", "phase"),
    [
        (Stall(), 300, "init"),
        (Pings(every=1), 300, "init"),
        (Say("a", then=Stall()), 180, "stream"),
        (Say("a", then=Pings(every=1)), 180, "stream"),
    ],
)
async def test_timeouts_count_only_real_output(autojump_clock, step, after, phase):
    error = await failure(handled(step, retries=0, fallback=False)[0])
    assert (error.kind, error.phase, trio.current_time()) == ("timeout", phase, after)


async def test_unseen_activity_resets_the_clock_and_usage_reports_do_not(autojump_clock):
    class Busy:
        async def send(self, request, emit):
            await emit(Progress(status=200, request_id="r1"))
            for n in range(1000):
                await emit(Progress(active=n <= 10, usage=Usage(7, n)))
                await emit(TextDelta(""))
                await trio.sleep(70)

    error = await failure(BareLoop(Busy()))
    assert (trio.current_time(), error.status, error.request_id) == (700 + 600, 200, "r1")
    assert error.output.usage == Usage(7, 18, complete=False)


async def test_the_total_timeout_leads_to_the_fallback(autojump_clock):
    loop, client = handled(Say(*"x" * 99, gap=3), "whole", total_timeout=10)
    output = await loop.turn("hi")
    assert (output.text, trio.current_time()) == ("whole", 10)
    assert [request.stream for request in client.requests] == [True, False]
    assert [d.next for d in discards(output)] == ["fallback"]
    assert [e.text for e in output.events if isinstance(e, TextDelta)] == ["whole"]


async def test_a_failed_fallback_names_both_failures_and_has_its_own_deadline(autojump_clock):
    error = await failure(handled(*[Say("a", then=Cut())] * 4, Stall())[0])
    assert (error.kind, error.phase, trio.current_time()) == ("timeout", "fallback", 600)
    assert [each.kind for each in error.earlier] == ["truncated"] * 4
    assert str(error.earlier[-1]) in str(error) and "600 s" in str(error)


async def test_without_streaming_there_are_retries_and_no_fallback(autojump_clock):
    loop, client = handled(default=Stall(), stream=False, retries=1)
    error = await failure(loop)
    assert (error.phase, len(client.requests), trio.current_time()) == ("init", 2, 1200)


async def test_backoff_doubles_with_jitter_up_to_its_cap(autojump_clock):
    loop, _ = handled(*[Status(500)] * 5, "ok", retries=5, backoff=1, max_backoff=4)
    delays = [d.delay for d in discards(await loop.turn("hi"))]
    assert all(top / 2 <= d <= top for d, top in zip(delays, [1, 2, 4, 4, 4], strict=True))
    assert len(set(delays)) == 5
    assert trio.current_time() == pytest.approx(sum(delays))


async def test_rate_limits_have_their_own_budget_and_never_fall_back(autojump_clock):
    limited = ApiError("slow down", kind="rate_limit", retry_after=7)
    loop, client = handled(*[Status(500)] * 3, default=limited)
    assert (await failure(loop)).kind == "rate_limit"
    assert ([r.stream for r in client.requests], trio.current_time()) == ([True] * 9, 35)


@pytest.mark.parametrize(
    "error",
    [ApiError("no", kind=kind) for kind in ("auth", "bad_request", "context_overflow", "quota")]
    + [ApiError("later", kind="rate_limit", retry_after=61)],
    ids=lambda error: error.kind,
)
async def test_some_errors_are_raised_at_once(autojump_clock, error):
    loop, client = handled(error)
    assert (await failure(loop)).kind == error.kind
    assert (len(client.requests), trio.current_time()) == (1, 0)


async def test_a_cancel_at_the_instant_of_a_timeout_is_a_cancel(autojump_clock):
    class Racing:
        requests = 0

        async def send(self, request, emit):
            self.requests += 1
            await emit(TextDelta("live"))
            try:
                await trio.sleep_forever()
            finally:
                loop.cancel()

    loop = BareLoop(Racing(), stream_handler=StreamHandler())
    with pytest.raises(TurnCancelled) as caught:
        await loop.turn("hi")
    assert (loop.client.requests, discards(caught.value.output)) == (1, [])
    assert loop.history[-1].text == "live"


async def test_a_cancel_during_the_wait_keeps_none_of_the_failed_attempt(autojump_clock):
    loop, _ = handled(Say("dead", then=Cut()), backoff=10)
    with trio.move_on_after(1):
        await loop.turn("hi")
    assert [m.text for m in loop.history] == ["hi"]


async def test_a_slow_reader_stops_the_clocks_and_bounds_the_buffer(autojump_clock):
    produced = []
    loop, client = handled(Say(*"x" * 1000), chunk_timeout=1, total_timeout=2)
    loop.on_event = produced.append
    read = 0
    async with loop.turn_stream("hi") as events:
        async for _ in events:
            read += 1
            assert len(produced) - read <= 258
            await trio.sleep(5)
    assert (len(events.output.text), len(client.requests)) == (1000, 1)


async def test_a_handler_may_set_replies_aside_and_usage_is_summed(autojump_clock):
    class Picky:
        async def run(self, round):
            await round.attempt()
            await round.attempt()
            return Reply(Message("assistant", "my own"))

    client = ScriptedClient(default=Say("theirs", usage=Usage(5, 1)))
    output = await BareLoop(client, stream_handler=Picky()).turn("hi")
    assert [e.text for e in output.events if isinstance(e, TextDelta)] == ["my own"]
    assert (output.usage, [d.error for d in discards(output)]) == (Usage(10, 2), [None, None])
