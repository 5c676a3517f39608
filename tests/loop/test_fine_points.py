"""Boundaries and orders that a small change to the loop would get wrong unnoticed."""

from contextlib import nullcontext

import pytest
import trio

from bareloop import (
    BareLoop,
    Citation,
    Cited,
    Compacted,
    LimitExceeded,
    Limits,
    Message,
    MessageCompleted,
    Reply,
    SlidingWindow,
    Summarizer,
    Suspend,
    Text,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolContext,
    ToolProgress,
    Turn,
    TurnCancelled,
    TurnControl,
    Usage,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, Stall
from tests.loop.helpers import JsonJournal, outcomes, plugin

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


class Whole:
    """A client that emits nothing, so the loop makes the deltas."""

    def __init__(self, *replies):
        self.replies = iter(replies)

    async def send(self, request, emit):
        return Reply(Message("assistant", next(self.replies)))


async def test_a_whole_reply_gives_the_events_of_a_streamed_one():
    cited = [Text(text, citations=[Citation(start=1, end=2)]) for text in ("ab", "cde", "fg")]
    client = Whole([*cited, ToolCall("same", "act"), ToolCall("same", "act")], "End")
    output = await BareLoop(client, tools=[act]).turn("Go")
    spans = [(e.citation.start, e.citation.end) for e in output.events if isinstance(e, Cited)]
    assert spans == [(1, 2), (3, 4), (6, 7)]
    first, second = (call.id for call in output.tool_calls)
    assert first == "same" != second
    pieces = [e for e in output.events if isinstance(e, ToolCallStarted | ToolCallDelta)]
    assert [(e.call_id, getattr(e, "name", "")) for e in pieces] == [
        (first, "act"),
        (first, ""),
        (second, "act"),
        (second, ""),
    ]


@pytest.mark.parametrize(
    ("second", "repeats"), [('{"b": 2, "a": 1}', True), ('{"a": 1, "b": 3}', False)]
)
async def test_a_repeat_has_the_same_arguments_in_any_order(second, repeats):
    async def add(a: int, b: int) -> str:
        return "done"

    client = ScriptedClient(Say(Call("add", '{"a": 1, "b": 2}')), Say(Call("add", second)), "End")
    with pytest.raises(LimitExceeded) if repeats else nullcontext():
        assert (
            await BareLoop(client, tools=[add], limits=Limits(repeats=1)).turn("Go")
        ).text == "End"


async def test_no_retries_and_no_cap_can_be_asked_for():
    limits = Limits(output_retries=0, result_chars=None)
    loop = BareLoop(ScriptedClient(Say(Call("act")), "junk"), tools=[act], limits=limits)
    with pytest.raises(LimitExceeded) as caught:
        await loop.turn("Go", output_type=int)
    assert caught.value.output.stop_reason == "limit"


async def test_a_call_that_is_cut_off_is_an_error():
    client = ScriptedClient(Say(Call("act"), stop_reason="max_tokens"), "End")
    assert outcomes((await BareLoop(client, tools=[act]).turn("Go")).messages) == ["error"]


async def test_a_control_reaches_its_turn_at_once_and_interrupt_waits(autojump_clock):
    control, loop = TurnControl(), BareLoop(ScriptedClient(Stall()), journal=JsonJournal(delay=1))
    with pytest.raises(TurnCancelled, match="interrupted"):
        async with loop.turn_stream("Go", control=control) as events:
            await control.interrupt()
            assert (loop.status, events.output.stop_reason) == ("idle", "cancelled")


async def test_a_crash_in_an_approved_call_leaves_it_interrupted():
    journal, client = JsonJournal(), ScriptedClient(Say(Call("act")), "End")
    loop = BareLoop(client, tools=[act], approve=lambda call: Suspend(), journal=journal)
    await loop.resolve((await loop.turn("Go")).pending[0].id, True)
    await loop.turn(None)
    began = next(n for n, line in enumerate(journal.lines, 1) if "call_started" in line)
    restarted = BareLoop(client, journal=JsonJournal(journal.lines[:began]))
    assert (restarted.status, outcomes(restarted.history)) == ("unfinished", ["interrupted"])


async def test_a_tool_that_is_gone_by_the_time_its_call_is_resumed():
    client = ScriptedClient(Say(Call("act")), "End")
    loop = BareLoop(client, tools=[act], approve=lambda call: Suspend())
    await loop.resolve((await loop.turn("Go")).pending[0].id, True)
    loop.tools.remove("act")
    assert (await loop.turn(None)).tool_results[0].text.startswith("Unknown tool 'act'")


async def test_progress_after_a_calls_result_is_dropped():
    contexts, events = [], []

    async def admit(call, context):
        contexts.append(context)
        contexts[0].report(f"admitting {len(contexts)}")
        return True

    client = ScriptedClient(Say(Call("act")), Say(Call("act")), "End")
    await BareLoop(client, tools=[act], plugins=[plugin(admit=admit, event=events.append)]).turn(
        "Go"
    )
    assert [event.text for event in events if isinstance(event, ToolProgress)] == ["admitting 1"]


async def test_a_compaction_that_gains_nothing_is_not_recorded():
    class Useless:
        context_window = 2000

        async def compact(self, messages, budget, ask):
            return messages

    output = await BareLoop(ScriptedClient("Hi"), history=LONG, compactor=Useless()).turn("Go")
    assert not any(isinstance(event, Compacted) for event in output.events)


async def test_a_server_that_cuts_the_prompt_is_reported_once(caplog):
    client = ScriptedClient(default=Say("Hi", usage=Usage(100, 1)))
    loop = BareLoop(client, history=LONG * 4)
    for _ in range(2):
        await loop.turn("Go")
    assert len(caplog.records) == 1


async def test_partial_unwraps_an_answer_that_is_no_object():
    def answer(request):
        [key] = request.output_schema["properties"]
        return f'{{"{key}": [1, 2]}}'

    async with BareLoop(ScriptedClient(answer)).turn_stream("Go", output_type=list[int]) as events:
        await events.collect()
    assert events.partial() == [1, 2]


async def test_tools_take_room_in_the_window():
    for description, compacts in [("Acts.", False), ("word " * 2000, True)]:
        tools, compactor = [tool(act, description=description)], SlidingWindow(context_window=4000)
        loop = BareLoop(ScriptedClient("Hi"), history=LONG, tools=tools, compactor=compactor)
        assert any(isinstance(e, Compacted) for e in (await loop.turn("Go")).events) is compacts


@pytest.mark.parametrize("choice", ["required", "act"])
async def test_a_forced_call_holds_for_the_first_round_only(choice):
    client = ScriptedClient(Say(Call("act")), "End")
    await BareLoop(client, tools=[act]).turn("Go", tool_choice=choice)
    assert [getattr(r.tool_choice, "name", r.tool_choice) for r in client.requests] == [
        choice,
        "auto",
    ]


async def test_settling_is_shielded_from_an_outer_cancel(autojump_clock):
    settled = []

    async def settle(reason):
        await trio.sleep(1)
        settled.append(reason)

    with trio.move_on_after(1):
        await Turn().run(trio.sleep_forever, settle)
    assert settled == ["cancelled"]


async def test_a_handler_waits_for_its_delay_and_makes_one_attempt_at_a_time(autojump_clock):
    class Eager:
        async def run(self, round):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(round.attempt)
                await trio.sleep(0.5)
                with pytest.raises(RuntimeError, match="one attempt at a time"):
                    await round.attempt()
            before = round.elapsed
            reply = await round.attempt(delay=0.25)
            assert round.elapsed - before == pytest.approx(0.25)
            return reply

    client = ScriptedClient(Say("Sl", "ow", gap=1), "Hi")
    assert (await BareLoop(client, stream_handler=Eager()).turn("Go")).text == "Hi"


async def test_a_flood_of_progress_is_bounded_and_is_not_in_the_output():
    async def flood(context: ToolContext) -> None:
        for _ in range(12_000):
            context.report("more")

    loop = BareLoop(ScriptedClient(Say(Call("flood")), "End"), tools=[flood])
    async with loop.turn_stream("Go") as events:
        count = sum([isinstance(event, ToolProgress) async for event in events])
    assert 9_000 < count <= 10_000
    assert not any(isinstance(event, ToolProgress) for event in events.output.events)


@pytest.mark.parametrize(("count", "status"), [(1, "unfinished"), (2, "idle")])
def test_the_status_of_a_seeded_history(count, status):
    assert BareLoop(ScriptedClient(), history=LONG[:count]).status == status


async def test_every_message_has_the_id_of_its_turn():
    steps = "Hi", Say(Call("act")), Say("Hal", stop_reason="max_tokens"), "junk", "1"
    loop = BareLoop(ScriptedClient(*steps), tools=[act])
    await loop.turn("One", turn_id="a")
    await loop.turn("Two", turn_id="b")
    await loop.turn(None, turn_id="c", output_type=int)
    assert "".join(message.turn_id for message in loop.history) == "aabbbbcc"


async def test_a_paused_reply_can_be_resumed_as_it_is():
    client = ScriptedClient(Say("Searching", stop_reason="pause"), "Found.")
    loop = BareLoop(client, limits=Limits(rounds=1))
    with pytest.raises(LimitExceeded):
        await loop.turn("Go")
    await loop.turn(None)
    assert [message.text for message in loop.history] == ["Go", "Searching", "Found."]


async def test_wrap_hooks_reach_tools_and_approve_with_the_first_outermost():
    seen = []

    def wrapping(name):
        def wrap(function):
            seen.append((name, getattr(function, "name", None) or function.__name__))
            return function

        return plugin(wrap=wrap)

    async def approve(call):
        return True

    loop = BareLoop(ScriptedClient(Say(Call("act")), "End"), tools=[act], approve=approve)
    await loop.turn("Go", plugins=[wrapping("outer"), wrapping("inner")])
    assert seen[-4:] == [(name, what) for what in ("act", "approve") for name in ("inner", "outer")]


async def test_a_turn_of_your_own_reports_to_its_on_event():
    async def play():
        turn.publish(TextDelta("Hi"))
        return "end_turn"

    async def settle(reason):
        pass

    turn = Turn(on_event=(seen := []).append)
    assert list((await turn.run(play, settle)).events) == seen
    assert len(seen) == 3
