"""Each way to cancel, in each phase of a turn, against a strict server on real sockets."""

import gc
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from bareloop import (
    BareLoop,
    TextDelta,
    ToolCallDelta,
    TurnCancelled,
    TurnEnded,
    open_client,
    tool,
)
from bareloop.testing import Call, Say, Stall, open_fault_server

WAYS = ["cancel", "interrupt", "scope", "leave", "raise"]


class Boom(Exception):
    pass


async def stop_turn(loop, way, reached):
    """Start a turn, stop it once `reached()` returns, and check how the ending arrives."""
    seen = []
    loop.on_event = seen.append
    raised = None
    with trio.CancelScope() as outer:
        try:
            async with loop.turn_stream("go") as events:
                await reached(seen)
                if way == "raise":
                    raise Boom
                if way != "leave":
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(press, loop, way)
                    if way == "scope":
                        outer.cancel()
                    await events.collect()
        except BaseException as exc:
            raised = type(exc)
            if raised is trio.Cancelled:
                raise
    expected = {"scope": trio.Cancelled, "leave": None, "raise": Boom}
    assert raised is expected.get(way, TurnCancelled)
    assert events.output.stop_reason == "cancelled"
    assert [e for e in seen if isinstance(e, TurnEnded)] == seen[-1:]
    assert no_turn_task()
    gc.collect()
    return events.output


def no_turn_task():
    nurseries = trio.lowlevel.current_task().child_nurseries
    return all("bareloop turn" not in task.name for n in nurseries for task in n.child_tasks)


async def press(loop, way):
    if way == "cancel":
        assert loop.cancel()
    elif way == "interrupt":
        await loop.interrupt()


def event(kind):
    async def reached(seen):
        while not any(isinstance(e, kind) for e in seen):  # noqa: ASYNC110
            await trio.sleep(0.001)

    return reached


@asynccontextmanager
async def served(*steps, **options):
    """A loop whose next turn, after the block, must be accepted by the server."""
    async with open_fault_server(*steps, default="next") as server, server.client() as client:
        loop = BareLoop(client, **options)
        yield server, loop
        loop.client = client
        assert (await loop.turn("again")).text == "next"
        assert not server.violations


@pytest.mark.parametrize("way", WAYS)
async def test_connecting(way):
    # A listener that accepts and never answers the TLS handshake.
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"https://127.0.0.1:{listener.socket.getsockname()[1]}/v1"
    accepted = []

    async def reached(_):
        accepted.append(await listener.accept())
        await accepted[0].receive_some()

    async with (
        listener,
        served() as (_, loop),
        open_client("openai-chat:m", base_url=url, api_key="dummy") as silent,
    ):
        loop.client = silent
        await stop_turn(loop, way, reached)
        async with accepted[0]:
            assert await accepted[0].receive_some() == b""
        assert [m.text for m in loop.history] == ["go"]


@pytest.mark.parametrize("way", WAYS)
async def test_waiting(way):
    async with served(Stall()) as (server, loop):
        await stop_turn(loop, way, lambda _: server.wait_until_stalled())
        await server.wait_until_closed()
        assert [m.text for m in loop.history] == ["go"]


@pytest.mark.parametrize("way", WAYS)
async def test_mid_text(way):
    async with served(Say("Half", reasoning="hm", then=Stall())) as (server, loop):
        output = await stop_turn(loop, way, event(TextDelta))
        await server.wait_until_closed()
        last = loop.history[-1]
        assert (output.text, last.text, last.partial, last.reasoning) == ("Half", "Half", True, "")
        assert not output.usage.complete


@pytest.mark.parametrize("way", WAYS)
async def test_mid_arguments(way):
    @tool
    async def write(path: str):
        pytest.fail("a half-streamed call ran")

    step = Say("Writing.", Call("write", '{"path": "a'), then=Stall())
    async with served(step, tools=[write]) as (server, loop):
        await stop_turn(loop, way, event(ToolCallDelta))
        await server.wait_until_closed()
        assert [(m.text, m.tool_calls) for m in loop.history] == [("go", ()), ("Writing.", ())]


@pytest.mark.parametrize("way", WAYS)
async def test_awaiting_approval(way):
    asked = trio.Event()

    @tool
    async def write():
        pytest.fail("an unapproved call ran")

    async def approve(call):
        asked.set()
        await trio.sleep_forever()

    step = Say(Call("write", {}), Call("write", {}))
    async with served(step, tools=[write], approve=approve) as (_, loop):
        output = await stop_turn(loop, way, lambda _: asked.wait())
        assert [r.outcome for r in output.tool_results] == ["not_started"] * 2


@pytest.mark.parametrize("done", [0, 1, 3])
@pytest.mark.parametrize("way", WAYS)
async def test_tools_running(way, done):
    running, stuck = set(), []

    @tool
    async def work(n: int):
        running.add(n)
        try:
            if n < 3 - done:
                stuck.append(n)
                await trio.sleep_forever()
            return f"result {n}"
        finally:
            running.remove(n)

    async def reached(seen):
        if done == 3:
            await server.wait_until_stalled()
        while len(stuck) < 3 - done:  # noqa: ASYNC110
            await trio.sleep(0.001)
        await trio.testing.wait_all_tasks_blocked()

    steps = [Say(*(Call("work", {"n": n}) for n in range(3)))] + [Stall()] * (done == 3)
    async with served(*steps, tools=[work]) as (server, loop):
        await stop_turn(loop, way, reached)
        calls, results = loop.history[1].tool_calls, loop.history[2].tool_results
        assert not running
        assert [r.call_id for r in results] == [c.id for c in calls]
        assert [r.outcome for r in results] == ["interrupted"] * (3 - done) + ["ok"] * done
        assert [r.text for r in results[3 - done :]] == [f"result {n}" for n in range(3 - done, 3)]
