"""Timers, waits and the prompts behind them, on every engine."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

from bareloop import (
    AgentEvent,
    CallResolved,
    ConfigError,
    Deny,
    File,
    MessageAdded,
    ToolCall,
    ToolResult,
    ToolSuspended,
    TurnCancelled,
)
from bareloop.testing import Call, Say
from tests.runner.chats import milestones, read_until, shown, until, watched
from tests.runner.test_runner import CHARGE, LOCATE, STALL, Total, refund, text_of


def soon(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


async def until_held(runner, turn):
    with trio.fail_after(60):
        while (turn.turn_id, "held") not in [  # noqa: ASYNC110
            (each.turn_id, each.state) for each in await runner.queued(turn.session_id)
        ]:
            await trio.sleep(0.01)


async def results(runner, name):
    messages = (await runner.store.read(name)).messages
    return [result.text for message in messages for result in message.tool_results]


async def test_a_timer_runs_at_its_time_and_holds_nothing_up(chats, runner):
    chat, at = chats(), soon(0.3)
    distant = await chat.submit(["Next year", File(b"Notes", "a.txt")], at=soon(3e7))
    assert await text_of(chat.submit("Now")) == "Re: Now"
    assert (await runner.current(chat.name), await runner.line(chat.name)) == (None, [distant])
    [queued] = await runner.queued(chat.name)
    assert (queued.state, queued.prompt.text) == ("scheduled", "Next year")
    assert queued.attachments == ("a.txt",)
    assert not await distant.steer("Too early")

    assert await text_of(chat.submit("Soon", at=at)) == "Re: Soon"
    added = [each for each in await runner.store.export(chat.name) if type(each) is MessageAdded]
    assert added[2].at >= at
    assert (await runner.store.reader.head(chat.name)).history.turn.options.scheduled == at
    await distant.cancel()
    with pytest.raises(TurnCancelled):
        await distant.output()
    assert await chat.history() == ["Now", "Re: Now", "Soon", "Re: Soon"]
    wrong_times = {"at": datetime(2040, 1, 1)}, {"at": 5}
    for options in *wrong_times, {"behind": "yes"}, {"metadata": [1]}, {"answers": [1]}:
        with pytest.raises(ConfigError, match=next(iter(options))):
            await chat.submit("Hello", **options)


async def test_a_deadline_wakes_its_turn_with_its_options(chats, runner):
    nap = Call("sleep", {"seconds": 0.05})
    chat = chats(nap, nap, '{"euros": 2}', name="sleepy")
    turn = await chat.submit("Rest", metadata={"tenant": "ann"}, output_type=Total)
    output = await turn.final_output()
    assert (output.value, output.stop_reason) == (Total(2), "end_turn")
    assert output.usage == (await runner.store.read(chat.name)).usage
    assert (await turn.output()).stop_reason == "suspended"
    assert await results(runner, chat.name) == ["woke to None for ann"] * 2


async def test_prompts_that_were_in_line_wait_behind_an_approval(chats, runner):
    chat = chats(Say(CHARGE, refund(1, "a")), "Refunded.")
    first, alert = await chat.submit("Refund"), await chat.submit("Alert")
    chat.release()
    await until_held(runner, alert)
    others = [await chat.submit("Timer", at=soon(0)), await chat.submit("Mine", behind=True)]
    for each in others:
        await until_held(runner, each)
    assert await runner.current(chat.name) is None
    assert [call.id for call in (await runner.store.read(chat.name)).pending] == ["a"]

    answer = await chat.resolve("a", True, by="ann")
    assert answer.is_new and not (await chat.resolve("a", False, by="bob")).is_new
    assert (await first.final_output()).text == "Refunded."
    await others[-1].output()
    assert (await chat.history())[3::2] == ["Refunded.", "Re: Alert", "Re: Timer", "Re: Mine"]
    records = await runner.store.export(chat.name)
    assert [each.by for each in records if type(each) is CallResolved and each.by] == ["ann"]


async def test_a_later_prompt_withdraws_an_approval_and_keeps_its_place(chats, runner):
    chat = chats(refund(1, "a"))
    first = await chat.submit("Refund")
    await first.output()
    await until_held(runner, await chat.submit("Alert", behind=True))
    assert await text_of(chat.submit("Never mind")) == "Re: Never mind"
    with pytest.raises(TurnCancelled, match="withdrew"):
        await first.final_output()
    assert (await chat.history())[2:5] == ["not_started", "Alert", "Re: Alert"]


async def test_a_prompt_waits_behind_a_sleeping_tool_unless_it_insists(chats, runner):
    chat = chats(Call("sleep"), Call("sleep", {"question": "Which?"}), name="sleepy")
    first = await chat.submit("Rest")
    await first.output()
    await until_held(runner, second := await chat.submit("Ask"))
    assert await first.cancel()
    assert [call.question for call in (await second.output()).pending] == ["Which?"]
    assert await text_of(chat.submit("Forget it")) == "Re: Forget it"

    chat = chats(Call("sleep"), name="sleepy")
    first = await chat.submit("Rest")
    assert await text_of(chat.submit("Wake up", behind=False)) == "Re: Wake up"
    with pytest.raises(TurnCancelled, match="withdrew"):
        await first.final_output()
    assert (await chat.history())[2] == "interrupted"


@pytest.mark.parametrize("answer", [{"type": "text", "data": [1]}, Deny("No."), False, "yes"])
async def test_an_answer_before_its_wait_beats_the_deadline(chats, runner, answer):
    chat = chats(Call("sleep", {"seconds": 0, "wait": True}), "Done.", name="sleepy")
    turn = await chat.submit("Rest")
    await until(lambda: chat.notes)
    await chat.resolve(chat.notes[0], answer)
    assert [each.answer for each in await runner.queued(chat.name)] == [None, answer]
    chat.release()
    assert (await turn.final_output()).text == "Done."
    assert await results(runner, chat.name) == [f"woke to {answer!r} for None"]


async def test_an_inner_agents_calls_are_answered_and_watched_from_outside(chats, runner):
    ask = Call("helper", {"prompt": "Refund"})
    chat = chats(
        Say("Asking.", ask), refund(1, "a"), Call("sleep"), "Inner.", "Outer.", name="sleepy"
    )
    turn = await chat.submit("Go")
    [approval] = (await turn.output()).pending
    assert approval.agent == ("helper",)
    edit = ToolCall(approval.id, "refund", '{"amount": 7}')
    [nap] = (await (await chat.resolve(approval.id, edit)).output()).pending
    async with runner.store.open(chat.name):  # So that the answer is still in line.
        last = await chat.resolve(nap.id, "up")
    async with turn.watch(whole=True) as events:
        live = [event async for event in events]
    async with last.watch(whole=True) as events:
        stored = [event async for event in events]
    assert chat.notes[0] == "refund:7"
    for view in live, stored:
        inner = [event.event for event in view if isinstance(event, AgentEvent)]
        assert (shown(view), shown(inner)) == ("Asking.|Outer.|", "||Inner.|")
        assert [milestones(view).count(name) for name in ("TurnStarted", "TurnEnded")] == [1, 1]
        assert sum(isinstance(event, ToolSuspended) for event in inner) == 2
        assert view[-1].stop_reason == "end_turn"
    positions = [[e.position for e in view if e.position is not None] for view in (live, stored)]
    assert positions[0] == positions[1] == sorted(set(positions[0]))


async def test_a_watcher_resumes_after_a_position(chats):
    chat = chats(Say("Same", Call("charge")), Say("Same", Call("charge")), STALL)
    turn = await chat.submit("Pay")
    async with turn.watch() as events:
        position = (await read_until(events, "Same|"))[-1].position
    async with turn.watch(after=position) as events:
        live = await read_until(events, "Same|Let me")
    await turn.cancel()
    async with turn.watch(after=position) as events:
        stored = [event async for event in events]
    assert shown(stored) == "Same|Let me"
    assert milestones(live) == milestones(stored)[:-1]
    assert milestones(live)[:3] == ["TurnStarted", "ToolStarted", "ToolFinished"]


async def test_the_prompts_handle_steers_and_stops_the_part_that_runs(chats):
    chat = chats(refund(1, "a"), STALL)
    first = await chat.submit("Refund")
    await first.output()
    async with (await chat.resolve("a", True)).watch() as events:
        await read_until(events, "Let me")
    assert await first.steer("Be brief")
    assert await first.cancel("enough")
    with pytest.raises(TurnCancelled, match="enough"):
        await first.final_output()
    assert not await first.steer("Too late")
    assert (await chat.history())[-1] == "Be brief"


async def test_a_cancel_waits_for_whoever_has_the_conversation(chats, runner):
    async def cancel():
        assert await first.cancel()

    chat = chats(Say(refund(1, "a"), refund(2, "b")))
    first = await chat.submit("Refund")
    await first.output()
    async with trio.open_nursery() as nursery, runner.store.open(chat.name):
        denial, approval = await chat.resolve("a", False), await chat.resolve("b", True)
        nursery.start_soon(cancel)
        for each in denial, approval:  # As if this cancel had been cut short.
            with trio.move_on_after(0.5):
                await each.cancel()
        assert nursery.child_tasks
    await watched(approval)
    assert (await chat.history(), chat.notes) == (
        ["Refund", "refund() refund()", "denied not_started"],
        [],
    )


async def test_nothing_is_lost_while_make_loop_fails(chats, runner):
    chat = chats(refund(1, "a"), "Denied.", name="flaky")
    chat.release()
    await text_of(chat.submit("Refund"))
    chat.hold()
    await chat.resolve("a", False)
    turns = [await chat.submit(text) for text in ("One", "Two", "Three")]
    await until(lambda: len(chat.notes) >= 3)
    chat.release()
    await turns[-1].output()
    history = await chat.history()
    assert history[2:4] + history[4::2] == ["denied", "Denied.", "One", "Two", "Three"]


async def test_a_deadline_outlasts_a_make_loop_that_fails(chats):
    chat = chats(Call("sleep", {"seconds": 0, "wait": True}), "Rested.", name="sleepy")
    turn = await chat.submit("Rest")
    await until(lambda: chat.notes)
    (failing := chat.folder / f"{chat.name}.failing").touch()
    chat.release()
    await until(lambda: len(chat.notes) >= 3)
    failing.unlink()
    assert (await turn.final_output()).text == "Rested."


async def test_a_result_that_comes_with_a_prompt_is_stored_first(chats, runner):
    chat = chats(Call("locate", id="a"))
    await text_of(chat.submit("Where?", tools=[LOCATE]))
    answers = {"a": ToolResult("a", "Lyon"), "long gone": True}
    assert await text_of(chat.submit("Thanks", answers=answers)) == "Re: Thanks"
    assert (await results(runner, chat.name), len(chat.requests)) == (["Lyon"], 2)


async def test_a_fork_is_whole_and_apart_from_its_source(chats, runner):
    source = chats(refund(1, "a"), Call("locate", id="b"), "In the source.")
    fork = chats(Call("locate", id="b"), "In the fork.")
    await text_of(source.submit("Refund", turn_id="1", tools=[LOCATE]))
    await runner.store.fork(source.name, fork.name)
    for chat in source, fork:
        await text_of(chat.resolve("a", True))
        assert (await text_of(chat.resolve("b", ToolResult("b", "Lyon")))).startswith("In the")
        assert chat.notes == ["refund:1"]
        assert "locate" in chat.requests[-1].tools
    again = await fork.submit("Something else", turn_id="1")
    assert (await again.output()).text == "Re: Something else"
    assert shown(await watched(again)) == "Re: Something else|"
