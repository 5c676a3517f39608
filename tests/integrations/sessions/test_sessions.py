"""The `Session` contract, on every implementation."""

import itertools
import json

import pytest
import trio

from bareloop import (
    ApiError,
    ConfigError,
    LimitExceeded,
    MessageCompleted,
    Session,
    SessionError,
    TextDelta,
    ToolFinished,
    ToolStarted,
    TurnCancelled,
    TurnEnded,
    TurnStarted,
    from_dict,
    to_dict,
)
from bareloop.conversation.rules import check
from bareloop.support import open_plain_nursery
from tests.integrations.workspace.helpers import until


def contract(test):
    """Gives the test the session, and the list of what `on_event` sees."""

    async def checked(session, seen):
        seen.clear()
        session_id = session.session_id
        await test(session, seen)
        for _, turn in itertools.groupby(seen, lambda event: event.turn_id):
            kinds = [type(event) for event in turn]
            assert (kinds[0], kinds[-1], kinds.count(TurnEnded)) == (TurnStarted, TurnEnded, 1)
        after = await session.turn("hello")
        assert [message.text for message in after.messages] == ["hello", "Hello"]
        assert session.session_id == session_id

    def run(host, opened):
        host.run(checked, *opened)

    return run


def names(events):
    return [kind.__name__ for kind, _ in itertools.groupby(map(type, events))]


async def read_until(events, kind):
    while not isinstance(await anext(events), kind):
        pass


def assert_stopped_in_mid_reply(output, seen, reason="cancelled"):
    assert (output.text, output.stop_reason) == ("Once upon", reason)
    assert [(m.text, m.partial) for m in output.messages] == [("stall", False), ("Once upon", True)]
    assert seen[-1].stop_reason == reason


@contract
async def test_a_plain_turn(session, seen):
    assert isinstance(session, Session)
    async with session.turn_stream("hello") as events:
        read = [event async for event in events]
    output = events.output
    assert read == seen
    expected = ["TurnStarted", "ReasoningDelta", "TextDelta", "MessageCompleted", "TurnEnded"]
    assert names(read) == [type(event).__name__ for event in output.events] == expected
    assert [event.text for event in read if isinstance(event, TextDelta)] == ["Hel", "lo"]
    assert (output.text, output.reasoning, output.stop_reason) == ("Hello", "Hm", "end_turn")
    assert output.usage == read[-1].usage
    assert bool(output.usage.output_tokens) == output.usage.complete


@contract
async def test_the_conversation_goes_on(session, seen):
    assert (await session.turn("cut")).stop_reason == "max_tokens"
    await session.turn("hello")
    assert (await session.turn("recall")).text == "cut, hello, recall"


@contract
async def test_a_tool_call(session, seen):
    output = await session.turn("weather")
    assert names(seen)[1:-1] == [
        *("TextDelta", "ToolCallStarted", "ToolCallDelta", "MessageCompleted"),
        *("ToolStarted", "ToolFinished", "TextDelta", "MessageCompleted"),
    ]
    replies = [(e.round, e.stop_reason) for e in seen if isinstance(e, MessageCompleted)]
    assert replies == [(1, "tool_call"), (2, "end_turn")]
    (call,), (result,) = output.tool_calls, output.tool_results
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Lima"})
    assert (result.call_id, result.outcome, result.text) == (call.id, "ok", "17 C in Lima")
    assert output.text == "Done."
    check(output.messages)
    assert [from_dict(json.loads(json.dumps(to_dict(event)))) for event in seen] == seen


@contract
async def test_a_denied_call(session, seen):
    output = await session.turn("write")
    assert ([result.outcome for result in output.tool_results], output.text) == (
        ["denied"],
        "Done.",
    )
    assert "ToolStarted" not in names(seen)


@contract
async def test_a_reader_that_falls_behind_loses_nothing(session, seen):
    async with session.turn_stream("long") as events:
        await until(lambda: len(seen) >= 256)
        output = await events.collect()
    assert output.text.split() == [str(number) for number in range(600)]


@contract
async def test_interrupt_in_mid_reply(session, seen):
    await session.interrupt()  # Idle, so it does nothing.
    async with session.turn_stream("stall") as events:
        await read_until(events, TextDelta)
        assert events.snapshot() == "Once upon"
        await session.interrupt()
        assert isinstance(seen[-1], TurnEnded)
        with pytest.raises(TurnCancelled) as stopped:
            await anext(events)
    assert_stopped_in_mid_reply(stopped.value.output, seen)
    assert (await session.turn("recall")).text.endswith("stall, recall")


@contract
async def test_interrupt_in_a_tool_from_another_task(session, seen):
    async def interrupt():
        await until(lambda: any(isinstance(event, ToolStarted) for event in seen))
        await session.interrupt()

    async with open_plain_nursery() as nursery:
        nursery.start_soon(interrupt)
        with pytest.raises(TurnCancelled) as stopped:
            await session.turn("hang")
    assert [e.result.outcome for e in seen if isinstance(e, ToolFinished)] == ["interrupted"]
    check(stopped.value.output.messages)


@contract
async def test_a_streams_cancel_is_for_its_own_turn(session, seen):
    with pytest.raises(TurnCancelled) as stopped:
        async with session.turn_stream("stall") as old:
            await read_until(old, TextDelta)
            assert old.cancel("enough")
    assert stopped.value.reason == "enough"
    async with session.turn_stream("hello") as events:
        assert not old.cancel()
        assert (await events.collect()).text == "Hello"


@contract
async def test_leaving_early_raises_nothing(session, seen):
    async with session.turn_stream("stall") as events:
        await read_until(events, TextDelta)
    assert_stopped_in_mid_reply(events.output, seen)
    for _ in range(5):
        async with session.turn_stream("stall") as events:
            pass
        assert events.output.stop_reason == "cancelled"


@contract
async def test_the_blocks_exception_passes_bare(session, seen):
    with pytest.raises(KeyError):
        async with session.turn_stream("stall") as events:
            await read_until(events, TextDelta)
            raise KeyError
    assert_stopped_in_mid_reply(events.output, seen)


@contract
async def test_an_outer_cancel_passes_untouched(session, seen):
    with trio.CancelScope() as scope:
        async with session.turn_stream("stall") as events:
            await read_until(events, TextDelta)
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert_stopped_in_mid_reply(events.output, seen)


@contract
async def test_a_timeout(session, seen):
    with pytest.raises(LimitExceeded) as exceeded:
        await session.turn("stall", timeout=0.05)
    assert (exceeded.value.limit, exceeded.value.output.stop_reason) == ("time", "limit")


@contract
async def test_a_failure(session, seen):
    with pytest.raises(ApiError) as failed:
        await session.turn("fail")
    assert (failed.value.kind, failed.value.output.stop_reason) == ("bad_request", "error")
    assert [message.text for message in failed.value.output.messages] == ["fail"]


@contract
async def test_mistakes_touch_nothing(session, seen):
    async with session.turn_stream("stall") as events:
        await read_until(events, TextDelta)
        with pytest.raises(SessionError) as busy:
            await session.turn("hello")
        assert busy.value.kind == "busy"
    for prompt, timeout in (" ", None), (5, None), ("hello", -1):
        with pytest.raises(ConfigError):
            await session.turn(prompt, timeout=timeout)
    assert (await session.turn("recall")).text.endswith("stall, recall")
