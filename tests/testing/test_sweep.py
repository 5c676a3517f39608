"""The loop keeps its five promises at every checkpoint."""

import itertools
import sys
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from bareloop import (
    ApiError,
    AttemptDiscarded,
    BareLoop,
    Compacted,
    ConfigError,
    Deny,
    Limits,
    Message,
    StreamHandler,
    Summarizer,
    ToolContext,
    agent_tool,
    open_store,
    tool,
)
from bareloop.testing import Call, Cut, Pings, Say, ScriptedClient, Stall, Status, cancel_sweep
from tests.testing.agent import HANDLER, WAYS, add, broken, script, weather


def without_threads(on_event=None):
    client = ScriptedClient(*script(Call("broken"), Call("weather", {"city": "Rome"})))
    return BareLoop(client, tools=[weather, broken], stream_handler=HANDLER, on_event=on_event)


@pytest.mark.parametrize(("read", "ways"), [(True, WAYS), (False, WAYS[:3])])
async def test_rounds_with_parallel_tools_a_retry_and_a_fallback(read, ways):
    events = []

    def scenario():
        client = ScriptedClient(*script(Call("add", {"a": 1, "b": 2}), Call("broken")))
        tools = [weather, add, broken]
        return BareLoop(client, tools=tools, stream_handler=HANDLER, on_event=events.append)

    report = await cancel_sweep(scenario, "Weather?", read=read, ways=ways)
    assert list(report.cancels) == ways
    assert all(len(landed) > 30 for landed in report.cancels.values())
    assert {e.next for e in events if isinstance(e, AttemptDiscarded)} == {"retry", "fallback"}


async def test_every_way_lands_on_every_checkpoint(autojump_clock):
    report = await cancel_sweep(without_threads, "Weather?", patience=0, seed=1)
    for landed in report.cancels.values():
        assert len(landed) > 50
        assert landed == tuple(range(1, len(landed) + 1))
    assert report.runs > sum(map(len, report.cancels.values()))


async def test_a_run_can_be_repeated_exactly(autojump_clock):
    async def trace(seed):
        events = []
        options = {"ways": ["scope"], "checkpoints": range(20, 50), "seed": seed}
        await cancel_sweep(lambda: without_threads(events.append), "Hi", **options)
        return [(type(event), getattr(event, "result", None)) for event in events]

    assert await trace(0) == await trace(0) != await trace(1)


async def test_timeouts_waits_approval_steering_and_nested_loops(autojump_clock):
    @tool(on_cancel="shield", grace=2)
    async def commit(seconds: int) -> str:
        await trio.sleep(seconds)
        return "committed"

    @tool(timeout=1, alone=True)
    async def slow() -> None:
        await trio.sleep_forever()

    def scenario():
        async def approve(call):
            await trio.sleep(1)
            loop.steer(f"Careful with {call.name}.")
            return Deny() if call.name == "weather" else True

        inner = BareLoop(ScriptedClient(Call("weather", {"city": "Lima"}), "Fog."), tools=[weather])
        client = ScriptedClient(
            Say("Hel", then=Stall()),
            Status(429, {"retry-after": "3"}),
            Pings(every=100),
            Say(
                *(Call("commit", {"seconds": seconds}) for seconds in (1, 9)),
                Call("ask", {"prompt": "Lima?"}),
                Call("weather", {"city": "Oslo"}),
                Call("unknown"),
                Call("slow"),
                gap=1,
            ),
            Say("Cut off", Call("commit", '{"sec'), stop_reason="max_tokens"),
            "Done.",
        )
        loop = BareLoop(
            client,
            tools=[commit, slow, weather, agent_tool(inner, name="ask", description="")],
            stream_handler=StreamHandler(),
            approve=approve,
            limits=Limits(parallel_tools=2),
        )
        return loop

    assert (await cancel_sweep(scenario, "Go", ways=["cancel", "scope"], patience=0)).runs > 150


async def test_sync_tools_that_are_waited_for_or_abandoned():
    @asynccontextmanager
    async def scenario():
        released = threading.Event()

        @tool
        def poll(context: ToolContext) -> str:
            while not (context.cancelled or released.wait(0.001)):
                pass
            return "stopped"

        @tool(on_cancel="abandon")
        def block() -> None:
            released.wait()

        @tool
        async def release() -> None:
            for _ in range(5):
                await trio.lowlevel.checkpoint()
            released.set()

        client = ScriptedClient(Say(Call("poll"), Call("block"), Call("release")), "Done.")
        try:
            yield BareLoop(client, tools=[poll, block, release])
        finally:
            released.set()

    assert (await cancel_sweep(scenario, "Go")).runs > 100


async def test_a_journal_and_a_summarizer(tmp_path):
    events, ids = [], itertools.count()
    past = [Message(role, f"{role} {n} " * 60) for n in range(3) for role in ("user", "assistant")]

    async with open_store(tmp_path / "agent.db") as store:

        @asynccontextmanager
        async def scenario():
            summaries = ScriptedClient(Say("They", then=Cut()), default=Say("They ", "talked."))
            calls = Call("weather", {"city": "Lima"}), Call("add", {"a": 1, "b": 2})
            async with store.open(f"run-{next(ids)}") as journal:
                yield BareLoop(
                    ScriptedClient(Say("Looking.", *calls, reasoning="Hm."), Say("Fo", "g.")),
                    tools=[weather, add],
                    history=past,
                    journal=journal,
                    compactor=Summarizer(context_window=900, client=summaries),
                    stream_handler=HANDLER,
                    on_event=events.append,
                )

        report = await cancel_sweep(scenario, "Weather?", checkpoints=range(1, 999, 4))
    assert all(len(landed) > 12 for landed in report.cancels.values())
    assert any(isinstance(event, Compacted) for event in events)


async def test_a_turn_that_fails_is_swept_only_on_request():
    async def scenario():
        return BareLoop(ScriptedClient(Say("Hel", "lo", then=Cut())))

    with pytest.raises(ApiError, match="pass raises="):
        await cancel_sweep(scenario, "Hi")
    assert (await cancel_sweep(scenario, "Hi", raises=ApiError)).runs > 20


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"scenario": without_threads()}, "a function that makes"),
        ({"scenario": ScriptedClient}, "not a BareLoop"),
        ({"prompt": " "}, "prompt is empty"),
        ({"ways": ["kill"]}, "ways must be"),
        ({"checkpoints": [0]}, "at least 1"),
        ({"checkpoints": [10_000]}, "nothing was cancelled"),
        ({"raises": ApiError}, "ended normally"),
        ({"scenario": lambda: BareLoop(ScriptedClient(Stall())), "timeout": 0.05}, "end by itself"),
    ],
)
async def test_mistakes_are_explained(changes, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await cancel_sweep(**{"scenario": without_threads, "prompt": "Hi", **changes})


async def test_a_trio_whose_scheduler_has_changed_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="scheduler of trio"):
        patch.delitem(sys.modules, "trio._core._run")
        await cancel_sweep(lambda: BareLoop(ScriptedClient("Hi")), "Go")
