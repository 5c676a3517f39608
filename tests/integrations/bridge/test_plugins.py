"""Hooks, waiting calls and the sweep, from asyncio."""

import asyncio
import threading

import pytest
import trio
from attrs import evolve

from bareloop import (
    BareLoop,
    ConfigError,
    Message,
    Plugin,
    Suspend,
    TurnCancelled,
    open_store,
)
from bareloop.integrations.bridge import on_trio, open_sync_bridge
from bareloop.testing import Call, Say, ScriptedClient, Stall, cancel_sweep
from tests.integrations.bridge.helpers import until, with_bridge
from tests.loop.helpers import plugin, results


async def fetch() -> str:
    await asyncio.sleep(0)
    return "hush"


def fetching(**options):
    return BareLoop(ScriptedClient(Say(Call("fetch")), default="Done."), tools=[fetch], **options)


@with_bridge
async def test_hooks_run_on_asyncio_and_the_loop_is_left_alone(bridge):
    here, places = asyncio.get_running_loop(), {}

    class Everywhere(Plugin):
        async def model(self, request, ask):
            places["model"] = asyncio.get_running_loop()
            assert ask.client is loop.client
            return await ask(request)

        async def admit(self, call, context):
            places["admit"] = asyncio.get_running_loop()
            return True

        async def call(self, call, context, run):
            result = await run()
            places["call"] = asyncio.get_running_loop()
            return evolve(result, parts=result.text.upper())

        async def review(self, output):
            places["review"] = asyncio.get_running_loop()

    class Native(Plugin):
        @on_trio
        async def model(self, request, ask):
            await trio.lowlevel.checkpoint()
            return await ask(request)

    async def approve(call):
        return True

    loop = fetching(plugins=[Everywhere(), Native()], approve=approve)
    before = [*loop.tools], [*loop.plugins]
    await bridge.wrap(loop).turn("Go", plugins=[Everywhere()])
    assert places == dict.fromkeys(["model", "admit", "call", "review"], here)
    assert results(loop.history) == [("ok", "HUSH")]
    assert ([*loop.tools], loop.plugins, loop.approve) == (*before, approve)


@with_bridge
async def test_a_tool_added_to_the_loop_itself_in_mid_turn_runs_on_asyncio(bridge):
    def equip() -> None:
        loop.tools.add(fetch)

    loop = BareLoop(ScriptedClient(Say(Call("equip")), Say(Call("fetch")), "Done."), tools=[equip])
    await bridge.wrap(loop).turn("Go")
    assert results(loop.history)[-1] == ("ok", "hush")


@with_bridge
async def test_either_side_can_cancel_what_a_hook_awaits(bridge):
    backup, left = ScriptedClient(Say("Half", then=Stall())), []

    async def model(request, ask):
        try:
            async with asyncio.timeout(0.05):
                return await ask(request)
        except TimeoutError:
            try:
                return await ask(request, backup)
            finally:
                left.append(True)

    session = bridge.wrap(BareLoop(ScriptedClient(Stall()), plugins=[plugin(model=model)]))
    with pytest.raises(TurnCancelled):
        async with session.turn_stream("Go") as events:
            await until(events.snapshot)
            session.cancel()
    assert (left, session.history[-1]) == ([True], Message("assistant", "Half", partial=True))


@with_bridge
async def test_a_sync_tool_that_outlasts_a_cancel_passes_the_hook(bridge):
    def secret() -> str:
        session.cancel()
        threading.Event().wait(0.02)
        return "hush"

    async def call(call, context, run):
        return evolve(await run(), parts="***")

    client = ScriptedClient(Say(Call("secret")))
    session = bridge.wrap(BareLoop(client, tools=[secret], plugins=[plugin(call=call)]))
    with pytest.raises(TurnCancelled):
        await session.turn("Go")
    assert results(session.history) == [("ok", "***")]


@with_bridge
async def test_the_sweep_runs_asyncio_tools_on_asyncio(bridge):
    loops = []

    def scenario():
        loops.append(fetching())
        return loops[-1]

    await bridge.run(cancel_sweep, scenario, "Go", ways=["cancel"])
    assert results(loops[0].history) == [("ok", "hush")]
    assert loops[0].plugins == []


async def test_the_sweep_refuses_an_asyncio_tool_on_trio():
    with pytest.raises(ConfigError, match=r"fetch.*another event loop.*bridge"):
        await cancel_sweep(fetching, "Go")


def test_waiting_and_the_store_from_sync_code(tmp_path):
    def pay() -> str:
        return "paid"

    with open_sync_bridge() as bridge:
        store = bridge.enter(open_store(tmp_path / "chats.db"))
        with bridge.open(store.open("chat")) as journal:
            client = ScriptedClient(Say(Call("pay")), default="Done.")
            loop = BareLoop(client, tools=[pay], approve=lambda call: Suspend(), journal=journal)
            session = bridge.wrap(loop)
            session.turn("Pay", turn_id="t1")
            assert bridge.run(store.read, "chat").pending == session.pending
            assert session.resolve(session.pending[0].id, True)
            assert results(session.turn(None).messages) == [("ok", "paid")]
            session.turn("More", turn_id="t2")
            bridge.run(store.fork, "chat", "copy", before="t2")
            session.rewind(to="t2")
            assert bridge.run(store.read, "copy").messages == session.history
        assert [each.session_id for each in bridge.run(store.list, prefix="co")] == ["copy"]
