"""How a turn ends: who can stop it, what wins a race, and what is raised."""

import gc
import os
import signal
import threading

import pytest
import trio
import trio.testing

from bareloop import (
    ApiError,
    BareLoop,
    LimitExceeded,
    Limits,
    MessageCompleted,
    SessionError,
    TextDelta,
    ToolStarted,
    TurnCancelled,
    TurnEnded,
    Usage,
    tool,
)
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall

idle = trio.testing.wait_all_tasks_blocked


def stalled(**options):
    return BareLoop(ScriptedClient(Say("a", "b", then=Stall()), default="next"), **options)


async def test_cancel_when_idle_touches_no_later_turn():
    loop = BareLoop(ScriptedClient(default="ok"))
    assert loop.cancel() is False
    await loop.interrupt()
    async with loop.turn_stream("one") as first:
        await first.collect()
    async with loop.turn_stream("two") as second:
        assert first.cancel() is False
        assert (await second.collect()).text == "ok"


async def test_cancel_before_the_turn_runs_sends_nothing():
    client = ScriptedClient()
    loop = BareLoop(client)
    with pytest.raises(TurnCancelled) as caught:
        async with loop.turn_stream("hi"):
            assert loop.cancel("first")
            assert not loop.cancel("second")
    assert caught.value.reason == "first"
    assert not client.requests
    assert [m.text for m in loop.history] == ["hi"]


async def test_cancel_spares_the_block_and_the_next_read_raises(autojump_clock):
    loop = stalled()
    async with loop.turn_stream("hi") as events:
        await idle()
        loop.cancel()
        await trio.sleep(5)
        with pytest.raises(TurnCancelled) as caught:
            await anext(events)
        assert (await loop.turn("inside the block")).text == "next"
    assert caught.value.output is events.output
    assert events.output.text == "ab"


async def test_cancel_from_a_thread():
    loop = stalled()
    with pytest.raises(TurnCancelled, match="from afar"):
        async with loop.turn_stream("hi") as events:
            await idle()
            thread = threading.Thread(target=loop.cancel, args=["from afar"])
            thread.start()
            await events.collect()
    thread.join()


@pytest.mark.skipif(os.name != "posix", reason="uses an interval timer")
@pytest.mark.parametrize("busy", [False, True])
async def test_cancel_from_a_signal_handler(busy):
    loop = stalled()
    previous = signal.signal(signal.SIGUSR1, lambda *_: loop.cancel("signal"))
    timer = threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        with pytest.raises(TurnCancelled, match="signal"):
            async with loop.turn_stream("hi") as events:
                signal.raise_signal(signal.SIGUSR1) if busy else timer.start()
                await events.collect()
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("trigger", [MessageCompleted, ToolStarted])
@pytest.mark.parametrize("threaded", [False, True])
async def test_no_tool_starts_once_the_turn_is_marked(trigger, threaded):
    @tool
    def act():
        pytest.fail("ran after the cancel")

    def on_event(event):
        if isinstance(event, trigger) and threaded:
            thread = threading.Thread(target=loop.cancel)
            thread.start()
            thread.join()
        elif isinstance(event, trigger):
            loop.cancel()

    loop = BareLoop(ScriptedClient(Say(Call("act", {}))), tools=[act], on_event=on_event)
    with pytest.raises(TurnCancelled) as caught:
        await loop.turn("go")
    assert [r.outcome for r in caught.value.output.tool_results] == ["not_started"]


async def test_a_begun_call_is_interrupted_and_a_queued_one_not_started():
    @tool
    async def act():
        await loop.interrupt()  # From inside its own turn, this must not deadlock.

    client = ScriptedClient(Say(Call("act", {}), Call("act", {})))
    loop = BareLoop(client, tools=[act], limits=Limits(parallel_tools=1))
    with pytest.raises(TurnCancelled):
        await loop.turn("go")
    assert [r.outcome for r in loop.history[-1].tool_results] == ["interrupted", "not_started"]


async def test_interrupt_does_not_wait_for_a_reader_that_has_stopped():
    loop = BareLoop(ScriptedClient(Say(*["x"] * 5000)))
    with pytest.raises(TurnCancelled):
        async with loop.turn_stream("hi"):
            await idle()
            await loop.interrupt()
            assert loop.history[-1].partial
    assert 0 < len(loop.history[-1].text) <= 256


async def test_known_usage_is_kept_and_marked_incomplete():
    first = Say(Call("nothing", {}), usage=Usage(10, 5))
    loop = BareLoop(ScriptedClient(first, Say("a", "b", "c", then=Stall())))
    async with loop.turn_stream("hi") as events:
        await idle()
    usage = events.output.usage
    assert (usage.input_tokens >= 10, usage.output_tokens >= 5, usage.complete) == (
        True,
        True,
        False,
    )


async def test_blank_partial_text_is_not_stored():
    loop = BareLoop(ScriptedClient(Say(" \n", reasoning="hm", then=Stall())))
    async with loop.turn_stream("hi"):
        await idle()
    assert [m.role for m in loop.history] == ["user"]


async def test_the_blocks_exception_beats_an_outer_cancel_and_a_cancel():
    loop = stalled()
    group = ExceptionGroup("mine", [KeyError()])
    with pytest.raises(ExceptionGroup) as caught, trio.CancelScope() as scope:
        async with loop.turn_stream("hi"):
            await idle()
            loop.cancel()
            scope.cancel()
            raise group
    assert (caught.value.message, caught.value.exceptions) == ("mine", group.exceptions)
    assert group.__context__ is None


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_outer_cancel_beats_a_cancel(streamed):
    def on_event(event):
        if isinstance(event, TextDelta):
            loop.cancel()
            scope.cancel()

    loop = stalled(on_event=on_event)
    with trio.CancelScope() as scope:
        if streamed:
            async with loop.turn_stream("hi") as events:
                await events.collect()
        else:
            await loop.turn("hi")
    assert scope.cancelled_caught


async def test_after_a_failure_the_reader_first_gets_what_was_produced():
    loop = BareLoop(ScriptedClient(Say("a", "b", then=Cut()), "whole"))
    read = []
    with pytest.raises(ApiError) as caught:
        async with loop.turn_stream("hi") as events:
            await idle()
            assert not loop.cancel()
            async for event in events:
                read.append(event)
    assert [e.text for e in read if isinstance(e, TextDelta)] == ["a", "b"]
    assert read[-1].error is caught.value
    assert (caught.value.output.text, len(loop.history)) == ("ab", 1)
    assert (await loop.turn(None)).text == "whole"


async def test_timeout_keeps_the_partial_text(autojump_clock):
    loop = stalled()
    with pytest.raises(LimitExceeded) as caught:
        await loop.turn("hi", timeout=7)
    assert (caught.value.limit, caught.value.output.stop_reason) == ("time", "limit")
    assert (trio.current_time(), loop.history[-1].text) == (7, "ab")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("culprit", ["client", "approve", "handler"])
async def test_foreign_exceptions_settle_the_history_and_pass_bare(culprit, error, streamed):
    async def explode(*_):
        raise error

    class Broken:
        send = run = explode

    @tool
    async def act(): ...

    seen = []
    loop = BareLoop(
        Broken() if culprit == "client" else ScriptedClient(Say(Call("act", {}))),
        stream_handler=Broken() if culprit == "handler" else None,
        approve=explode,
        tools=[act],
        on_event=seen.append,
    )
    with pytest.raises(type(error)) as caught:
        if streamed:
            async with loop.turn_stream("hi") as events:
                await events.collect()
        else:
            await loop.turn("hi")
    assert caught.value is error
    assert sum(isinstance(e, TurnEnded) for e in seen) == 1
    loop.client, loop.stream_handler = ScriptedClient("next"), None
    assert (await loop.turn("again")).text == "next"


async def test_a_second_turn_is_refused_before_the_history_is_touched():
    loop = stalled()
    async with loop.turn_stream("hi") as events:
        for attempt in (lambda: loop.turn("second"), loop.rewind):
            with pytest.raises(SessionError) as caught:
                await attempt()
            assert caught.value.kind == "busy"
        with pytest.raises(SessionError, match="still running"):
            _ = events.output
        assert [m.text for m in loop.history if m.role == "user"] == ["hi"]
        assert loop.cancel()
        with pytest.raises(TurnCancelled):
            await events.collect()


async def test_breaking_after_one_delta_is_silent_and_final(autojump_clock):
    seen = []
    loop = BareLoop(ScriptedClient(Say(*"abcdef", gap=1)), on_event=seen.append)
    async with loop.turn_stream("hi") as events:
        async for event in events:
            if isinstance(event, TextDelta):
                break
    count = len(seen)
    gc.collect()
    await trio.sleep(100)
    assert (len(seen), events.output.text) == (count, "a")
