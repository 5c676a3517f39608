"""Agents as tools: what an inner turn inherits, and agents that would wait for each other."""

import pytest
import trio
from attrs import evolve

from bareloop import BareLoop, Deny, Suspend, agent_tool
from bareloop.testing import Call, Say, ScriptedClient
from tests.loop.helpers import outcomes, plugin, results


def asking(name):
    return ScriptedClient(Say(Call(name, {"prompt": "Help"})), default="Done.")


def nested(*, inherit, inner_approve=None, **outer):
    async def wipe(path: str) -> str:
        return f"wiped {path}"

    client = ScriptedClient(Say(Call("wipe", {"path": "a"})), "<think>Hm.</think>Wiped.")
    inner = BareLoop(client, tools=[wipe], approve=inner_approve)
    helper = agent_tool(inner, name="helper", description="", inherit=inherit)
    return BareLoop(asking("helper"), tools=[helper], **outer), inner


@pytest.mark.parametrize(
    ("inherit", "answer", "expected"),
    [
        (False, Deny(), "wiped a"),
        (True, Deny("No."), "Denied: No."),
        (True, Suspend(), "cannot wait"),
    ],
)
async def test_the_outer_approve(inherit, answer, expected):
    async def approve(call):
        return call.name == "helper" or answer

    outer, inner = nested(inherit=inherit, approve=approve)
    output = await outer.turn("Go")
    assert expected in results(inner.history)[0][1]
    assert (output.stop_reason, results(outer.history)) == ("end_turn", [("ok", "Wiped.")])


async def test_the_outer_approve_has_the_last_word_and_plugins_reach_inside():
    seen = []

    async def edit(call):
        return evolve(call, arguments='{"path": "/"}')

    async def approve(call):
        seen.append(call.arguments)
        return True

    async def call(call, context, run):
        seen.append(call.name)
        return await run()

    outer, _ = nested(inherit=True, inner_approve=edit, approve=approve)
    await outer.turn("Go", plugins=[plugin(call=call)])
    assert seen[1:] == ["helper", '{"path": "/"}', "wipe"]


def pair(client_a, client_b):
    a, b = BareLoop(client_a), BareLoop(client_b)
    ask_a, ask_b = (agent_tool(x, name=n, description="") for x, n in [(a, "a"), (b, "b")])
    a.tools.add(ask_b)
    b.tools.add(ask_a)
    return a, b, [ask_a, ask_b]


async def test_a_cycle_is_an_error_that_names_it(autojump_clock):
    _, b, tools = pair(asking("b"), asking("a"))
    await BareLoop(asking("a"), tools=tools).turn("Go", timeout=60)
    [(outcome, text)] = results(b.history)
    assert outcome == "error"
    assert text.endswith("cycle: a -> b -> a")


async def test_two_callers_cannot_deadlock_each_other(autojump_clock):
    def slowly(name):
        return ScriptedClient(Say("Hm", Call(name, {"prompt": "Help"}), gap=1), default="Done.")

    a, b, tools = pair(slowly("b"), slowly("a"))
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(BareLoop(asking(name), tools=tools).turn, "Go")
    assert sorted(outcomes(a.history + b.history)) == ["error", "ok"]


async def test_fresh_agents_cannot_nest_for_ever():
    loops = []

    def make():
        loops.append(BareLoop(asking("again"), tools=[again]))
        return loops[-1]

    again = agent_tool(make, name="again", description="")
    await make().turn("Go")
    assert len(loops) == 33
    assert "nested 32 deep" in results(loops[-1].history)[0][1]


async def test_an_agent_that_calls_itself_twice_comes_to_an_end(monkeypatch):
    def make():
        twice = Say(*[Call("again", {"prompt": "Help"})] * 2)
        loops.append(BareLoop(ScriptedClient(twice, default="Done."), tools=[again]))
        return loops[-1]

    monkeypatch.setattr("bareloop.agents.MAX_RECURSIONS", 10)
    again = agent_tool(make, name="again", description="")
    for _ in range(2):  # Each outermost round counts afresh.
        loops = []
        await make().turn("Go", timeout=20)
        assert len(loops) == 1 + 2 + 10
        assert "called themselves 10 times" in results(loops[-1].history)[0][1]


async def test_agents_that_do_not_recurse_are_not_counted(monkeypatch):
    monkeypatch.setattr("bareloop.agents.MAX_RECURSIONS", 0)
    worker = agent_tool(BareLoop(ScriptedClient("Done.")), name="worker", description="")
    manager = BareLoop(asking("worker"), tools=[worker])
    await BareLoop(asking("m"), tools=[agent_tool(manager, name="m", description="")]).turn("Go")
    assert results(manager.history) == [("ok", "Done.")]


async def test_an_inherited_hooks_exception_is_raised_and_not_told_to_the_model():
    async def approve(call):
        if call.name == "wipe":
            raise PermissionError("hush")
        return True

    outer, _ = nested(inherit=True, approve=approve)
    with pytest.raises(PermissionError):
        await outer.turn("Go")
    assert "hush" not in repr(outer.history)


async def test_an_inner_agents_own_suspend_is_a_denial_too():
    outer, inner = nested(inherit=False, inner_approve=lambda call: Suspend())
    await outer.turn("Go")
    assert (inner.status, outcomes(inner.history)) == ("idle", ["denied"])
