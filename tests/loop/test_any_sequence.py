"""Any sequence of turns, faults, cancels and steers leaves a valid history."""

from contextlib import suppress

import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    SlidingWindow,
    StreamHandler,
    TurnCancelled,
    TurnEnded,
    tool,
)
from bareloop.testing import Call, Cut, Reset, Say, ScriptedClient, Stall, Status


@tool
async def nap(seconds: int = 1):
    await trio.sleep(seconds)


class MemoryJournal:
    session_id = "memory"

    def __init__(self):
        self.records = []

    def load(self):
        return self.records

    async def append(self, records):
        await trio.sleep(0.3)
        self.records += records


calls = st.builds(
    Call,
    st.sampled_from(["nap", "unknown"]),
    st.sampled_from(["{}", '{"seconds": 3}', "", "[", '{"x": "\\ud800"}']),
)
replies = st.builds(
    lambda pieces, **options: Say(*pieces, gap=0.5, **options),
    st.lists(st.sampled_from(["text " * 20, " ", "é"]) | calls, max_size=4),
    reasoning=st.none() | st.just("hm"),
    stop_reason=st.sampled_from([None, None, "max_tokens", "pause", "refusal"]),
    then=st.sampled_from([None, None, None, Cut(), Reset(), Stall()]),
)
steps = st.lists(replies | st.sampled_from([Status(429), Status(500), Status(400)]), max_size=12)
actions = st.tuples(
    st.sampled_from([0, 0.3, 0.5, 1, 2.2]),
    st.sampled_from(["cancel", "interrupt", "steer", "steer", "finish", "scope", "leave"]),
)
turns = st.lists(
    st.tuples(st.sampled_from(["prompt", "prompt", None, "rewind"]), st.lists(actions, max_size=3)),
    max_size=5,
)


async def one_turn(loop, prompt, plan):
    accepted = []
    with trio.CancelScope() as scope, suppress(TurnCancelled, ApiError):
        async with loop.turn_stream(prompt) as events:
            for delay, action in plan:
                await trio.sleep(delay)
                if action == "leave":
                    break
                if action == "interrupt":
                    await loop.interrupt()
                elif action == "steer":
                    accepted.append(loop.steer("steer"))
                else:
                    {"cancel": loop.cancel, "finish": loop.finish_round, "scope": scope.cancel}[
                        action
                    ]()
            else:
                await events.collect()
    assert [m.source for m in events.output.messages].count("steer") == sum(accepted)
    assert [isinstance(e, TurnEnded) for e in events.output.events].count(True) == 1


@settings(max_examples=300)
@given(steps, turns, st.booleans())
def test_the_history_stays_valid_and_the_journal_agrees(steps, turns, resilient):
    async def main():
        journal = MemoryJournal()
        loop = BareLoop(
            ScriptedClient(*steps, default="done"),
            tools=[nap],
            journal=journal,
            stream_handler=StreamHandler(retries=1, backoff=0) if resilient else None,
            compactor=SlidingWindow(context_window=250),
        )
        for prompt, plan in turns:
            if prompt == "rewind":
                await loop.rewind()
                continue
            try:
                await one_turn(loop, prompt, plan)
            except ConfigError as error:
                assert "no unfinished turn" in str(error)
            await BareLoop(ScriptedClient("ok"), history=loop.history).turn("next")
        assert BareLoop(ScriptedClient(), journal=journal).history == loop.history

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
