"""Waits, states and inner agents through both bridges."""

import asyncio

import attrs

from bareloop import BareLoop, Plugin, State, Suspend, ToolContext, ToolResult, agent_tool
from bareloop.integrations.bridge import on_asyncio, open_sync_bridge
from bareloop.testing import Call, Say, ScriptedClient
from tests.integrations.bridge.helpers import outcomes, until, with_bridge
from tests.loop.helpers import JsonJournal, suspend


@attrs.define
class Naps:
    count: int = 0


def nap(naps: State[Naps], context: ToolContext):
    naps.count += 1
    return f"{naps.count} {context.wake.answer}" if context.wake else Suspend("Wake?")


def tree(journal, inner_tool=nap, **options):
    def reply(request):
        last = request.messages[-1]
        if last.tool_results:
            return last.tool_results[0].text
        name = request.tools[0].name
        return Call(name, {"prompt": "Go"} if name == "helper" else {})

    client = ScriptedClient(default=reply)
    helper = agent_tool(lambda: BareLoop(client, tools=[inner_tool]), name="helper", description="")
    return BareLoop(client, tools=[helper], journal=journal, **options)


class Shout(Plugin):
    async def call(self, call, context, run):
        await asyncio.sleep(0)
        result = await run()
        return attrs.evolve(result, parts=result.text.upper())


@with_bridge
async def test_an_inner_tool_waits_under_asyncio_hooks(bridge):
    @on_asyncio
    async def sleepy(naps: State[Naps], context: ToolContext):
        await asyncio.sleep(0)
        return nap(naps, context)

    async def approve(call):
        await asyncio.sleep(0)
        return call.name == "helper" or Suspend()

    def restart():
        return bridge.wrap(tree(journal, sleepy, approve=approve, plugins=[Shout()]))

    journal = JsonJournal()
    output = await restart().turn("Go")
    for answer in True, "morning":
        assert await restart().resolve(output.pending[0].id, answer, by="ann")
        output = await restart().turn(None)
    assert output.text == "2 MORNING"


@with_bridge
async def test_a_supplied_result_passes_an_asyncio_hook(bridge):
    loop = bridge.wrap(tree(JsonJournal(), approve=suspend, plugins=[Shout()]))
    [call] = (await loop.turn("Go")).pending
    await loop.resolve(call.id, ToolResult(call.id, "by hand"))
    assert (await loop.turn(None)).text == "BY HAND"


def test_an_inner_tool_waits_under_the_sync_bridge():
    journal = JsonJournal()
    with open_sync_bridge() as bridge:
        [call] = bridge.wrap(tree(journal)).turn("Go").pending
        assert bridge.wrap(tree(journal)).resolve(call.id, "morning")
        assert bridge.wrap(tree(journal)).turn(None).text == "2 morning"


@with_bridge
async def test_a_tool_whose_asyncio_task_is_cancelled_is_interrupted(bridge):
    tasks = []

    async def pay() -> None:
        tasks.append(asyncio.current_task())
        await asyncio.Event().wait()

    loop = bridge.wrap(BareLoop(ScriptedClient(Say(Call("pay")), "Hm."), tools=[pay]))
    turn = asyncio.create_task(loop.turn("Go"))
    await until(lambda: tasks)
    tasks[0].cancel()
    await turn
    assert outcomes(loop) == ["interrupted"]
