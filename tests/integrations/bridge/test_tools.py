import asyncio
import contextvars
import functools
import gc

import pytest
import trio
import trio.lowlevel

from bareloop import BareLoop, Deny, ToolContext, TurnCancelled, Usage, agent_tool, tool
from bareloop.integrations.bridge import on_asyncio, on_trio, open_bridge
from bareloop.integrations.workspace import workspace_tools
from bareloop.testing import Call, Say, ScriptedClient
from tests.integrations.bridge.helpers import outcomes, until, with_bridge

user = contextvars.ContextVar("user")


async def whoami() -> str:
    await asyncio.sleep(0)
    return f"{user.get()} on {id(asyncio.get_running_loop())}"


def me():
    return f"{user.get()} on {id(asyncio.get_running_loop())}"


def texts(output):
    return [result.text for result in output.tool_results]


@with_bridge
async def test_asyncio_trio_and_sync_tools_share_a_round(bridge, tmp_path):
    (tmp_path / "note.txt").write_text("from the workspace")
    asked = []

    @on_trio
    async def mine() -> str:
        await trio.lowlevel.checkpoint()
        return f"{user.get()} on trio"

    def blocking() -> str:
        return f"{user.get()} in a thread"

    @functools.wraps(whoami)
    def decorated():
        return whoami()

    async def approve(call):
        asked.append(await whoami())
        return call.name != "list_files" or Deny("no")

    calls = [Call(name) for name in ("whoami", "decorated", "mine", "blocking", "list_files")]
    client = ScriptedClient(Say(*calls, Call("read_file", {"path": "note.txt"})), "done")
    tools = [whoami, tool(decorated, name="decorated"), mine, blocking, *workspace_tools(tmp_path)]
    session = bridge.wrap(BareLoop(client, tools=tools, approve=approve))
    names = [each.name for each in session.tools]
    user.set("ann")
    *results, note = texts(await session.turn("go"))
    assert results == [me(), me(), "ann on trio", "ann in a thread", "Denied: no"]
    assert "from the workspace" in note and asked == [me()] * 6
    assert [spec.name for spec in client.requests[0].tools] == names


@with_bridge
async def test_each_turn_uses_the_loop_and_context_of_its_own_caller(bridge):
    client = ScriptedClient(*[Call("whoami"), "done"] * 2)
    session = bridge.wrap(BareLoop(client, tools=[whoami]))

    async def ask(name):
        user.set(name)
        assert texts(await session.turn("go")) == [me()]

    await ask("ann")
    await asyncio.to_thread(asyncio.run, ask("bob"))


@with_bridge
async def test_a_tool_added_in_mid_turn_and_a_nested_loops_tool_run_on_asyncio(bridge):
    async def unlock() -> None:
        session.tools.add(whoami)
        session.tools.remove("unlock")

    inner = BareLoop(ScriptedClient(Call("whoami"), "inner"), tools=[on_asyncio(whoami)])
    helper = agent_tool(inner, name="helper", description="Helps.")
    client = ScriptedClient(Call("unlock"), Call("whoami"), Call("helper", {"prompt": "x"}), "done")
    session = bridge.wrap(BareLoop(client, tools=[unlock, helper]))
    user.set("ann")
    assert texts(await session.turn("go")) == ["(no output)", me(), "inner"]
    assert inner.history[2].tool_results[0].text == me()
    assert "whoami" in session.tools and len(session.tools) == 2


@with_bridge
async def test_an_approve_assigned_in_mid_turn_runs_on_asyncio(bridge):
    async def approve(call):
        return Deny(await whoami())

    async def lock() -> None:
        session.approve = approve

    client = ScriptedClient(Call("lock"), Call("lock"), "done")
    session = bridge.wrap(BareLoop(client, tools=[lock]))
    user.set("ann")
    assert me() in texts(await session.turn("go"))[1]


@pytest.mark.parametrize("finishes", [False, True])
@with_bridge
async def test_a_cancel_reaches_the_tool_and_waits_for_it(bridge, finishes):
    log = []

    async def work(context: ToolContext) -> str:
        context.add_usage(Usage(1_000_000))
        log.append("began")
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            await asyncio.sleep(0.02)
            log.append(f"tidied, cancelled={context.cancelled}")
            if not finishes:
                raise
        return "finished anyway"

    session = bridge.wrap(BareLoop(ScriptedClient(Call("work")), tools=[work]))
    turn = asyncio.create_task(session.turn("go"))
    await until(lambda: log or turn.done())
    assert session.cancel("stop")
    with pytest.raises(TurnCancelled) as caught:
        await turn
    assert log[-1] == "tidied, cancelled=True" and caught.value.reason == "stop"
    assert outcomes(session) == ["ok" if finishes else "interrupted"]
    assert caught.value.output.usage.input_tokens >= 1_000_000


@with_bridge
async def test_a_cancel_reaches_approve(bridge):
    asked = []

    async def approve(call):
        asked.append(asyncio.current_task())
        await asyncio.Future()

    session = bridge.wrap(BareLoop(ScriptedClient(Call("whoami")), tools=[whoami], approve=approve))
    turn = asyncio.create_task(session.turn("go"))
    await until(lambda: asked)
    turn.cancel()
    await asyncio.wait([turn])
    assert asked[0].cancelled() and outcomes(session) == ["not_started"]


@with_bridge
async def test_a_tool_that_fails_in_any_way_gives_an_error_result(bridge):
    @tool(timeout=0.01)
    async def slow() -> None:
        await asyncio.Future()

    async def broken() -> None:
        raise ValueError("no such city")

    async def cancelled() -> None:
        raise asyncio.CancelledError

    client = ScriptedClient(Say(Call("slow"), Call("broken"), Call("cancelled")), "done")
    session = bridge.wrap(BareLoop(client, tools=[slow, broken, cancelled]))
    first, second, third = texts(await session.turn("go"))
    assert "timed out" in first and second == "ValueError: no such city" and "cancelled" in third
    assert outcomes(session) == ["error"] * 3


@with_bridge
async def test_a_tool_can_interrupt_its_own_turn(bridge):
    async def give_up() -> None:
        await session.interrupt()

    session = bridge.wrap(BareLoop(ScriptedClient(Call("give_up")), tools=[give_up]))
    with pytest.raises(TurnCancelled):
        await session.turn("go")
    assert outcomes(session) == ["interrupted"]


def test_an_event_loop_that_closes_under_a_tool_does_not_hold_the_bridge_open():
    began = []

    async def forever() -> None:
        began.append(True)
        await asyncio.Future()

    def careless(session):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        began.append(loop.create_task(session.turn("go")))
        loop.run_until_complete(until(lambda: True in began))
        loop.close()

    async def main():
        async with open_bridge() as bridge:
            client = ScriptedClient(Call("forever"), "done")
            session = bridge.wrap(BareLoop(client, tools=[forever]))
            await asyncio.to_thread(careless, session)
        assert outcomes(session) in (["interrupted"], ["error"])

    asyncio.run(main())
    began.clear()
    gc.collect()
