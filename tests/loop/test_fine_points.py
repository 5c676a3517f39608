"""Boundaries and orders that a small change to the loop would get wrong unnoticed."""

import pytest

from bareloop import (
    BareLoop,
    Compacted,
    LimitExceeded,
    Limits,
    Message,
    MessageCompleted,
    SlidingWindow,
    Summarizer,
    TextDelta,
    Usage,
)
from bareloop.testing import Call, Say, ScriptedClient
from tests.loop.helpers import JsonJournal, plugin

LONG = [Message(role, "word " * 200) for role in ["user", "assistant"] * 4]


async def act() -> str:
    return "done"


async def test_a_paused_reply_is_sent_back_before_any_steering():
    def on_event(event):
        if event == TextDelta("Searching", turn_id=event.turn_id, round=1):
            loop.steer("Also this.")

    client = ScriptedClient(Say("Searching", stop_reason="pause"), "Found.", "And that.")
    loop = BareLoop(client, on_event=on_event)
    await loop.turn("Go")
    assert [r.messages[-1].text for r in client.requests] == ["Go", "Searching", "Also this."]


async def test_steering_that_is_queued_survives_a_compaction():
    class Steering(SlidingWindow):
        async def compact(self, messages, budget, ask):
            loop.steer("Also this.")
            return await super().compact(messages, budget, ask)

    journal = JsonJournal()
    client, compactor = ScriptedClient(default="Yes"), Steering(context_window=2000)
    loop = BareLoop(client, history=LONG, compactor=compactor, journal=journal)
    async with loop.turn_stream("Go") as events:
        loop.steer("First this.")
        await events.collect()
    steering = [m.text for m in loop.history if m.source == "steer"]
    assert steering == ["First this.", "Also this."]
    assert BareLoop(client, journal=JsonJournal(journal.lines)).history == loop.history


@pytest.mark.parametrize("stream", [True, False])
async def test_a_summary_streams_only_if_the_loop_does(stream):
    client, compactor = ScriptedClient(default="Yes"), Summarizer(context_window=2000)
    await BareLoop(client, history=LONG, compactor=compactor, stream=stream).turn("Go")
    assert {(r.aside, r.stream) for r in client.requests} == {(True, stream), (False, stream)}


async def test_the_window_is_counted_anew_after_a_compaction():
    steps = Say(Call("act"), usage=Usage(9500, 1)), Say(Call("act"), usage=Usage(0, 1))
    client = ScriptedClient(*steps, Say("End", usage=Usage(0, 1)))
    loop = BareLoop(
        client, history=LONG, tools=[act], compactor=SlidingWindow(context_window=10_000)
    )
    [event] = [e for e in (await loop.turn("Go")).events if isinstance(e, Compacted)]
    assert event.tokens_before > 9500
    assert event.tokens_after < 1500


@pytest.mark.parametrize(("limit", "rounds"), [(19, 2), (20, 2), (21, 3)])
async def test_the_token_limit_stops_a_turn_once_it_is_reached(limit, rounds):
    client = ScriptedClient(default=Say(Call("act"), usage=Usage(6, 4)))
    with pytest.raises(LimitExceeded) as caught:
        await BareLoop(client, tools=[act], limits=Limits(tokens=limit)).turn("Go")
    assert len(client.requests) == caught.value.output.events[-1].round == rounds


async def test_a_reply_is_stored_with_its_usage_and_model():
    client, seen = ScriptedClient(Say("Hi", usage=Usage(3, 4))), []
    client.model = "small-1"
    journal = JsonJournal()
    await BareLoop(client, journal=journal, plugins=[plugin(event=seen.append)]).turn("Go")
    reply = BareLoop(client, journal=JsonJournal(journal.lines)).history[-1]
    assert (reply.usage, reply.model) == (Usage(3, 4), "small-1")
    assert [e.message.model for e in seen if isinstance(e, MessageCompleted)] == ["small-1"]
