import asyncio
import random
import threading
from contextlib import asynccontextmanager
from typing import TypedDict

import anyio
import pytest
import trio
import trio.testing

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Session,
    SessionError,
    TextDelta,
    TurnCancelled,
    TurnEnded,
    tool,
)
from bareloop.integrations.bridge import open_bridge
from bareloop.support import open_plain_nursery
from bareloop.testing import Call, Reset, Say, ScriptedClient, Stall, open_fault_server
from tests.integrations.bridge.helpers import (
    Flood,
    bridge_threads,
    outcomes,
    resource,
    until,
    with_bridge,
)


class Answer(TypedDict):
    answer: int


def gated_loop(bridge):
    """A session whose sync tool, which cannot be cancelled, runs until the gate is set."""
    began, gate = threading.Event(), threading.Event()

    @tool
    def slow() -> str:
        began.set()
        gate.wait(60)
        return "real result"

    return bridge.wrap(BareLoop(ScriptedClient(Call("slow"), "next"), tools=[slow])), began, gate


async def collect(session, prompt):
    async with session.turn_stream(prompt) as events:
        return await events.collect()


BOTH_WAYS = pytest.mark.parametrize("turn", [lambda session, text: session.turn(text), collect])


@with_bridge
async def test_the_loops_own_methods_and_attributes_come_through(bridge):
    loop = BareLoop(ScriptedClient('{"answer": 1}', "unused"))
    session = bridge.wrap(loop)
    assert isinstance(session, Session) and session.session_id == loop.session_id
    session.system = "Be brief."
    output = await session.turn("hi", output_type=Answer, turn_id="mine")
    assert output.value == {"answer": 1} and output.events[0].turn_id == "mine"
    assert session.client.requests[0].system == "Be brief."
    assert len(session.history) == 2 and not session.steer("idle") and not session.cancel()
    await session.rewind()
    assert session.history == ()


@BOTH_WAYS
@with_bridge
async def test_a_task_cancelled_again_and_again_waits_for_the_turn_to_settle(bridge, turn):
    session, began, gate = gated_loop(bridge)
    task = asyncio.create_task(turn(session, "go"))
    await until(began.is_set)
    for _ in range(20):
        task.cancel()
        await asyncio.sleep(0)
    await bridge.run(trio.lowlevel.checkpoint)
    assert not task.done()
    gate.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert session.history[-1].tool_results[0].text == "real result"
    assert (await session.turn("again")).text == "next"


@with_bridge
async def test_an_anyio_scope_does_not_spin_while_the_turn_settles(bridge):
    session, began, gate = gated_loop(bridge)
    scope = anyio.CancelScope()

    async def request():
        with scope:
            await session.turn("go")

    task = asyncio.create_task(request())
    await until(began.is_set)
    scope.cancel()
    for _ in range(100):
        await asyncio.sleep(0)
    cancels = task.cancelling()
    gate.set()
    await task
    assert cancels < 5 and scope.cancelled_caught and outcomes(session) == ["ok"]


@with_bridge
async def test_asyncio_timeout_closes_the_socket_and_keeps_the_text(bridge):
    server = await bridge.enter(open_fault_server(Say("Half", then=Stall()), "Whole"))
    session = bridge.wrap(BareLoop(await bridge.enter(server.client())))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as clock, session.turn_stream("go") as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    assert events.snapshot() == "Half"
                    clock.reschedule(0)
    assert events.output.stop_reason == "cancelled"
    assert session.history[-1].partial and session.history[-1].text == "Half"
    await bridge.run(server.wait_until_closed)
    assert (await session.turn("again")).text == "Whole" and not server.violations


@with_bridge
async def test_a_read_that_times_out_leaves_the_turn_running(bridge):
    session, began, gate = gated_loop(bridge)
    async with session.turn_stream("go") as events:
        await until(began.is_set)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(events.collect(), 0.01)
        gate.set()
        assert (await events.collect()).text == "next"


@pytest.mark.parametrize("stop", ["cancel", "interrupt", "finish_round"])
@with_bridge
async def test_a_stop_reaches_a_turn_that_trio_has_not_begun_yet(bridge, stop):
    client = ScriptedClient(Call("nothing") if stop == "finish_round" else Stall())
    session, began, gate = bridge.wrap(BareLoop(client)), threading.Event(), threading.Event()

    async def hog():
        began.set()
        gate.wait(60)

    hogging = asyncio.create_task(bridge.run(hog))
    await until(began.is_set)
    turn = asyncio.create_task(session.turn("go"))
    await asyncio.sleep(0)
    stopping = getattr(session, stop)()
    if stop == "interrupt":
        stopping = asyncio.create_task(stopping)
        await asyncio.sleep(0)
    gate.set()
    await hogging
    if stop == "finish_round":
        assert (await turn).stop_reason == "stopped"
        return
    with pytest.raises(TurnCancelled):
        await turn
    assert not client.requests and (stopping is True or await stopping is None)


@with_bridge
async def test_a_slow_reader_holds_the_client_back_and_loses_nothing(bridge):
    client = Flood(5000)
    async with bridge.wrap(BareLoop(client)).turn_stream("go") as events:
        await bridge.run(trio.testing.wait_all_tasks_blocked)
        assert 256 <= client.sent <= 512
        texts = [event.text async for event in events if isinstance(event, TextDelta)]
    assert texts == client.pieces


@with_bridge
async def test_a_burst_shares_its_thread_hops(bridge, monkeypatch):
    class Awaited(Flood):
        async def send(self, request, emit):
            # A reader that lagged from the start would never need waking.
            await trio.to_thread.run_sync(reader_waits.wait, 60)
            return await super().send(request, emit)

    loop, hops, reader_waits = asyncio.get_running_loop(), [], threading.Event()
    hop = loop.call_soon_threadsafe
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *args: hops.append(hop(*args)))
    async with bridge.wrap(BareLoop(Awaited(10_000))).turn_stream("go") as events:
        loop.call_soon(reader_waits.set)
        await events.collect()
    assert 0 < len(hops) < 1000


@pytest.mark.parametrize("stop", ["loop", "session", "events", "interrupt"])
@with_bridge
async def test_after_a_cancel_the_next_read_raises_however_full_the_buffer(bridge, stop):
    loop = BareLoop(Flood(5000))
    session = bridge.wrap(loop)
    async with session.turn_stream("go") as events:
        await bridge.run(trio.testing.wait_all_tasks_blocked)
        if stop == "interrupt":
            await session.interrupt()
        else:
            assert {"loop": loop, "session": session, "events": events}[stop].cancel("enough")
        with pytest.raises(TurnCancelled) as caught:
            await anext(events)
        assert caught.value.output.text == loop.history[-1].text


@with_bridge
async def test_a_failure_comes_after_the_buffered_events_or_at_the_exit(bridge):
    client = ScriptedClient(default=Say("a", "b", then=Reset()))
    session, seen = bridge.wrap(BareLoop(client)), []
    with pytest.raises(ApiError):
        async with session.turn_stream("go") as events:
            await bridge.run(trio.testing.wait_all_tasks_blocked)
            async for event in events:
                seen.append(event)
    assert [event.text for event in seen[1:3]] == ["a", "b"] and isinstance(seen[-1], TurnEnded)
    with pytest.raises(ApiError):
        async with session.turn_stream(None):
            await bridge.run(trio.testing.wait_all_tasks_blocked)


@with_bridge
async def test_leaving_early_is_silent_and_the_blocks_own_error_wins(bridge):
    session = bridge.wrap(BareLoop(Flood(5000)))
    async with session.turn_stream("go") as events:
        with pytest.raises(SessionError, match="already running"):
            await session.turn("second")
    assert events.output.stop_reason == "cancelled"
    session, began, gate = gated_loop(bridge)
    with pytest.raises(KeyError):
        async with session.turn_stream("go") as events:
            await until(began.is_set)
            asyncio.get_running_loop().call_soon(gate.set)
            session.cancel()
            asyncio.current_task().cancel()
            raise KeyError
    asyncio.current_task().uncancel()
    assert events.output.stop_reason == "cancelled"


@with_bridge
async def test_many_turns_cancelled_at_random_all_stay_valid(bridge):
    @tool
    async def work() -> str:
        await asyncio.sleep(0.001)
        return "done"

    def reply(request):
        calls = request.messages[-1].text == "go"
        return Say("a", Call("work"), Call("work")) if calls else Say("b", "c")

    async def conversation(seed):
        dice = random.Random(seed)
        session = bridge.wrap(BareLoop(ScriptedClient(default=reply), tools=[work]))
        for _ in range(8):
            task = asyncio.create_task(dice.choice([collect, type(session).turn])(session, "go"))
            await asyncio.sleep(dice.choice([0, dice.random() / 10]))
            dice.choice([task.cancel, session.cancel])()
            await asyncio.wait([task])
            assert task.cancelled() or isinstance(task.exception(), TurnCancelled | None)
        assert (await session.turn("last")).text == "bc"  # The client refuses a broken history.

    before = asyncio.all_tasks()
    await asyncio.gather(*map(conversation, range(30)))
    assert asyncio.all_tasks() == before and len(bridge_threads()) == 1


@with_bridge
async def test_run_gives_values_and_errors_and_waits_for_cleanup(bridge):
    log = []

    async def divide(a, b):
        await trio.lowlevel.checkpoint()
        return a / b

    async def tidy():
        try:
            log.append("began")
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.02)
            raise OSError("could not tidy")

    assert await bridge.run(divide, 1, 2) == 0.5
    with pytest.raises(ZeroDivisionError):
        await bridge.run(divide, 1, 0)
    task = asyncio.create_task(bridge.run(tidy))
    await until(lambda: log)
    task.cancel()
    with pytest.raises(asyncio.CancelledError, match="could not tidy"):
        await task


@with_bridge
async def test_open_lasts_for_its_block_and_sees_the_blocks_error(bridge):
    log = []
    async with bridge.open(resource("a", log)) as name:
        assert name == "a"
    with pytest.raises(ValueError, match="oops"):
        async with bridge.open(resource("b", log)):
            raise ValueError("oops")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as clock, bridge.open(resource("c", log)):
            clock.reschedule(0)
            await asyncio.Future()
    assert log == ["open a", "close a", "open b", "close b after oops", "open c", "close c"]


@with_bridge
async def test_a_resource_that_fails_while_open_is_logged_then_and_raised_later(bridge, caplog):
    async def crash():
        await trio.testing.wait_all_tasks_blocked()
        raise OSError("gone")

    @asynccontextmanager
    async def fragile():
        async with open_plain_nursery() as nursery:
            nursery.start_soon(crash)
            yield

    with pytest.raises(OSError, match="gone"):
        async with bridge.open(fragile()):
            await until(lambda: "failed while open" in caplog.text)


def test_closing_ends_the_turns_then_the_resources_in_reverse_then_the_thread():
    log = []

    async def main():
        with pytest.raises(OSError, match="disk"):
            async with open_bridge() as bridge:
                await bridge.enter(resource("store", log))
                await bridge.enter(resource("journal", log, OSError("disk")))
                client = ScriptedClient(Stall())
                session = bridge.wrap(BareLoop(client, on_event=lambda e: log.append(type(e))))
                turn = asyncio.create_task(session.turn("go"))
                call = asyncio.create_task(bridge.run(trio.sleep_forever))
                unread = bridge.wrap(BareLoop(Flood(5000))).turn_stream("go")
                await unread.__aenter__()
                await until(lambda: client.requests)
                await bridge.run(trio.testing.wait_all_tasks_blocked)
        assert log[-3:] == [TurnEnded, "close journal", "close store"] and not bridge_threads()
        for ended in (turn, unread.__aexit__(None, None, None)):
            with pytest.raises(TurnCancelled, match="the bridge was closed"):
                await ended
        with pytest.raises(ConfigError, match="closed during this call"):
            await call
        for late in (session.turn("x"), collect(session, "x"), bridge.enter(resource("x", log))):
            with pytest.raises(ConfigError, match="the bridge is closed"):
                await late

    asyncio.run(main())


@with_bridge
async def test_mistakes_get_clear_errors(bridge):
    session = bridge.wrap(BareLoop(ScriptedClient()))
    for wrong in (session, BareLoop, ScriptedClient()):
        with pytest.raises(ConfigError, match="takes a trio Session"):
            bridge.wrap(wrong)
    with pytest.raises(ConfigError, match="async context manager"):
        await bridge.enter("agent.db")
    with pytest.raises(ConfigError, match="on trio use the session itself"):
        await bridge.run(session.turn, "from trio")
    with pytest.raises(TypeError, match="colour"):
        await session.turn("go", colour="red")
