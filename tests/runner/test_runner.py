"""What holds on every engine. tests/integrations/temporal runs these again."""

import asyncio
import dataclasses

import pytest
import trio

from bareloop import (
    ApiError,
    ConfigError,
    Deny,
    File,
    LimitExceeded,
    LoopError,
    SessionError,
    ToolCall,
    ToolResult,
    ToolSpec,
    ToolSuspended,
    TurnCancelled,
)
from bareloop.testing import Call, Say, Stall, Status
from tests.runner.chats import milestones, read_until, shown, until, watched

STALL = Say("Let me", then=Stall())
CHARGE = Call("charge", {"wait": True})
LOCATE = ToolSpec("locate", "Where the user is.", {"type": "object", "properties": {}})


@dataclasses.dataclass
class Total:
    euros: int


def refund(amount, id):
    return Call("refund", {"amount": amount}, id)


async def text_of(turn):
    return (await (await turn).output()).text


async def test_watching_in_line_live_late_and_after_the_end(chats, runner):
    chat = chats(Say("One ", "moment.", CHARGE), Say("It is ", "paid.", gap=0.02))
    assert await runner.current(chat.name) is None
    turn, second = await chat.submit("Pay", turn_id="é 1"), await chat.submit("Next")
    async with turn.watch() as early, second.watch() as waiting:
        seen = await read_until(early, "One moment.|")
        assert await runner.current(chat.name) == turn
        assert (await runner.store.read(chat.name)).status == "running"
        async with turn.watch() as leaver:
            await read_until(leaver, "One moment.|")
        async with runner.find(chat.name, "é 1").watch() as late:
            assert await turn.steer("By card")
            chat.release()
            views = [seen + [e async for e in early], [e async for e in late]]
        assert shown([event async for event in waiting]) == "Re: Next|"

    for events in [*views, await watched(turn)]:
        assert shown(events) == "One moment.|It is paid.|"
        assert milestones(events) == [
            *("TurnStarted", "MessageCompleted", "ToolStarted", "ToolFinished"),
            *("Steered", "MessageCompleted", "TurnEnded"),
        ]
        assert {event.turn_id for event in events} == {"é 1"}
        assert (events[-1].round, events[-1].usage) == (2, (await turn.output()).usage)
    assert await runner.current(chat.name) is None


async def test_a_watcher_that_does_not_read_holds_nothing_up(chats):
    words = [f"{n} " for n in range(1000)]
    turn = await chats(Say(*words)).submit("Count")
    async with turn.watch() as events:
        first = await anext(events)
        await turn.output()
        rest = [event async for event in events]
    assert shown([first, *rest]) == "".join(words) + "|"
    assert len(rest) < 10


async def test_cancels_reach_only_their_own_turn(chats, runner):
    chat = chats(STALL)
    first, dropped, last = [await chat.submit(text) for text in ("One", "Two", "Three")]
    async with first.watch() as events:
        seen = await read_until(events, "Let me")
        assert await runner.line(chat.name) == [first, dropped, last]
        assert not await dropped.cancel("not needed")
        assert (await watched(dropped))[-1].error.reason == "not needed"
        assert await runner.line(chat.name) == [first, last]
        turns = first, dropped, last, runner.find(chat.name, "unknown")
        assert [await each.has_ended() for each in turns] == [False, True, False, False]
        assert await first.cancel("stop")
        seen += [event async for event in events]
    for view in (seen, await watched(first)):
        assert (shown(view), milestones(view)) == ("Let me", ["TurnStarted", "TurnEnded"])
    with pytest.raises(TurnCancelled, match="stop") as caught:
        await first.output()
    assert caught.value.output.text == "Let me"
    await last.output()
    assert not await last.cancel()
    assert await chat.history() == ["One", "Let me...", "Three", "Re: Three"]


async def test_no_cancel_is_lost_however_early(chats):
    async def race(delay):
        turn = await chats(STALL).submit("Hello")
        await trio.sleep(delay)
        await turn.cancel()
        with pytest.raises(TurnCancelled):
            await turn.output()

    async with trio.open_nursery() as nursery:
        for step in range(8):
            nursery.start_soon(race, 0.0005 * (2**step - 1))


async def test_an_id_is_one_turn(chats):
    chat, prompt = chats(), ["Read this", File(b"Some notes.", "notes.txt")]
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(lambda: text_of(chat.submit(prompt, turn_id="m1")))
    with pytest.raises(ConfigError, match="another prompt"):
        await chat.submit("Read this", turn_id="m1")
    turn = await chat.submit(prompt, turn_id="m1")
    assert (await turn.messages())[0].parts[1] == prompt[1]
    assert len(chat.requests) == 1


async def test_errors_end_one_turn_and_the_line_goes_on(chats):
    def answer(request):  # The timeout may come before its turn has asked.
        return STALL if request.messages[-1].text.endswith("Two") else "Re: Three"

    chat = chats(Status(401), answer, answer)
    refused, slow = await chat.submit("One"), await chat.submit("Two", timeout=0.3)
    assert await text_of(chat.submit("Three")) == "Re: Three"
    with pytest.raises(ApiError):
        await refused.output()
    with pytest.raises(LimitExceeded):
        await slow.output()
    assert (await watched(refused))[-1].error.kind == "auth"
    asked = sorted(each.messages[-1].text.split()[-1] for each in chat.requests)
    assert asked in (["One", "Three", "Two"], ["One", "Three"])
    with pytest.raises(LoopError, match="raised KeyError") as caught:
        await text_of(chats(name="buggy").submit("Hello"))
    assert "tenant" not in str(caught.value)  # An exception's text may hold anything.


async def test_output_type_and_tool_choice(chats, runner):
    chat = chats(Call("charge"), '{"euros": "many"}', '{"euros": 7}', '{"value": [1, 2]}')
    turn = await chat.submit("Pay", output_type=Total, tool_choice="charge")
    assert (await turn.output()).value == Total(7)
    assert (await runner.find(chat.name, turn.turn_id, output_type=Total).output()).value.euros == 7
    assert ["charge" in str(r.json.get("tool_choice")) for r in chat.requests[:2]] == [True, False]
    assert (await (await chat.submit("List", output_type=list[int])).output()).value == [1, 2]


async def test_edit_and_regenerate_rewind_once_and_in_line(chats):
    chat = chats("A", CHARGE, "B", "C", "D")
    await chat.submit("First", turn_id="1")
    await chat.submit("Second", turn_id="2")
    again = await chat.submit(None, turn_id="3", rewind_to="2")
    chat.release()
    assert (await again.output()).text == "C"
    assert await chat.history() == ["First", "A", "Second", "C"]
    for _ in range(2):
        assert await text_of(chat.submit("Edited", turn_id="4", rewind_to="1")) == "D"
    for options, words in [
        ({"rewind_to": "2"}, "no turn '2'"),
        ({"rewind_to": "4", "tool_choice": "absent"}, "cannot be met"),
        ({"rewind_to": "4", "tools": [ToolSpec("charge", "Mine.", {})]}, "two tools"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await text_of(chat.submit("In vain", **options))
    assert await chat.history() == ["Edited", "D"]


async def test_calls_are_answered_one_by_one_and_once(chats, runner):
    chat = chats(Say(refund(1, "a"), refund(2, "b"), refund(3, "c")), "Done.")
    first = await chat.submit("Refund")
    output = await first.output()
    assert (output.stop_reason, [call.id for call in output.pending]) == ("suspended", [*"abc"])
    assert await runner.current(chat.name) is None

    tabs = []

    async def click():
        tabs.append(await chat.resolve("a", True))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(click)
        nursery.start_soon(click)
    assert [call.id for call in (await tabs[0].output()).pending] == [*"bc"]
    assert tabs[0] == tabs[1] == await chat.resolve("a", False)

    with pytest.raises(ConfigError, match="do not fit"):
        await chat.resolve("b", ToolCall("b", "refund", '{"amount": "all"}'))
    await chat.resolve("b", ToolCall("b", "refund", '{"amount": 20}'))
    last = await chat.resolve("c", Deny("Too much."))
    assert shown(await watched(last)) == "Done.|"
    assert await chat.resolve("c", True) == last
    assert chat.notes == ["refund:1", "refund:20"]
    assert await chat.history() == ["Refund", "refund() " * 2 + "refund()", "ok ok denied", "Done."]
    assert milestones(await watched(first))[-2:] == ["ToolSuspended", "TurnEnded"]
    assert (await first.output()).pending == output.pending


async def test_a_cancel_withdraws_the_calls_of_a_suspended_turn(chats, runner):
    chat = chats(Say(refund(1, "a"), refund(2, "b")), refund(3, "c"))
    first = await chat.submit("Refund")
    async with first.watch() as events:
        while not isinstance(await anext(events), ToolSuspended):
            pass
        assert await first.cancel("changed my mind")
    transcript = await runner.store.read(chat.name)
    while transcript.status == "running":  # The cancel came before it had quite ended.
        transcript = await runner.store.read(chat.name)
    assert (transcript.status, transcript.ending.error.reason) == ("idle", "changed my mind")
    with pytest.raises(ConfigError, match="does not wait"):
        await chat.resolve("a", True)

    second = await chat.submit("Again")
    assert (await second.output()).stop_reason == "suspended"
    assert not await first.cancel()
    assert await second.cancel()
    assert not await second.cancel()
    assert (await second.output()).stop_reason == "suspended"
    assert (await chat.history())[2:] == [
        *("not_started not_started", "Again", "refund()", "not_started")
    ]
    assert chat.notes == []


async def test_a_cancel_stops_a_make_loop_that_hangs(chats, runner):
    chat = chats(refund(1, "a"), name="slow_to_make")
    chat.release()
    await text_of(chat.submit("Refund"))
    chat.hold()
    turn = await chat.resolve("a", True)
    await until(lambda: len(chat.notes) == 2)
    assert await turn.cancel()
    with pytest.raises(TurnCancelled):
        await turn.output()
    assert await chat.history() == ["Refund", "refund()", "not_started"]


async def test_a_turn_can_be_steered_as_soon_as_it_is_submitted(chats):
    chat = chats(CHARGE)
    turn = await chat.submit("Pay")
    assert await turn.steer("By card")
    behind = await chat.submit("Next")
    assert not await behind.steer("Too early")
    chat.release()
    assert (await turn.output()).text == "Re: By card"
    await behind.output()
    assert not await turn.steer("Too late")


async def test_a_conversation_can_be_read_before_its_first_turn_begins(chats, runner):
    chat = chats()
    async with runner.store.open(chat.name):
        turn = await chat.submit("Hello")
        assert (await runner.store.read(chat.name)).messages == ()
    await turn.output()


async def test_none_goes_on_after_an_api_error(chats):
    chat = chats(Call("charge"), Status(401), "Paid.")
    with pytest.raises(ApiError):
        await text_of(chat.submit("Pay"))
    for _ in range(2):
        assert await text_of(chat.submit(None, turn_id="retry")) == "Paid."
    assert await chat.history() == ["Pay", "charge()", "ok", "Paid."]
    with pytest.raises(ConfigError, match="no unfinished turn"):
        await chat.submit(None)


async def test_a_late_answer_runs_nothing(chats):
    chat = chats(refund(1, "a"), refund(1000, "a"), "Never mind.", name="slow_to_make")
    chat.release()
    await text_of(chat.submit("Refund", turn_id="1"))
    chat.hold()
    again = await chat.submit(None, rewind_to="1")
    stale = await chat.resolve("a", True)
    chat.release()
    with pytest.raises(ConfigError, match="does not wait"):
        await stale.output()
    [other] = (await again.output()).pending
    await text_of(chat.submit("Forget it"))
    with pytest.raises(ConfigError, match="does not wait"):
        await chat.resolve(other.id, True)
    assert not any("refund" in note for note in chat.notes)


async def test_the_callers_tools_and_output_type_hold_after_an_answer(chats):
    chat = chats(Call("locate", id="a"), Call("locate", id="b"), "Many", '{"euros": 3}')
    await text_of(chat.submit("Fare?", tools=[LOCATE], output_type=Total))
    with pytest.raises(ConfigError, match="no function to run"):
        await text_of(chat.resolve("a", True))
    await text_of(chat.resolve("a", ToolResult("a", "Lyon")))
    turn = await chat.resolve("b", ToolResult("b", "Paris"), output_type=Total)
    assert (await turn.output()).value == Total(3)
    await text_of(chat.submit("Thanks"))
    offered = ["locate" in each.tools for each in chat.requests]
    assert offered == [True] * 4 + [False]


async def test_a_full_line_refuses_new_prompts_only(chats, open_another):
    chat = chats(CHARGE, "Paid.")
    await chat.submit("Pay")
    await until(lambda: chat.notes)
    async with open_another(max_waiting=2) as strict:
        second = await strict.submit(chat.name, "Two", turn_id="2")
        with pytest.raises(SessionError, match="max_waiting") as caught:
            await strict.submit(chat.name, "Three")
        assert caught.value.kind == "busy"
        assert await strict.submit(chat.name, "Two", turn_id="2") == second
        await second.cancel()
        await watched(second)
        third = await strict.submit(chat.name, "Three")
        chat.release()
        await third.output()
    assert await chat.history() == ["Pay", "charge()", "ok", "Paid.", "Three", "Re: Three"]


async def test_a_call_from_asyncio_points_to_the_bridge(chats, runner):
    async def forget_the_bridge():
        for call in (
            lambda: runner.store.read(chat.name),
            lambda: chat.submit("More"),
            lambda: runner.current(chat.name),
            lambda: turn.steer("More"),
            lambda: watched(turn),
            *(turn.output, turn.cancel, events.__anext__),
        ):
            with pytest.raises(ConfigError, match="bridge"):
                await call()

    chat = chats()
    turn = await chat.submit("Hello")
    async with turn.watch() as events:
        await trio.to_thread.run_sync(asyncio.run, forget_the_bridge())
    assert (await turn.output()).text == "Re: Hello"


async def test_mistakes_are_refused_at_once(chats, runner):
    chat = chats(refund(1, "a"))
    for options, words in [
        ({"turn_id": ""}, "turn_id is a string"),
        ({"timeout": -1}, "timeout must be"),
        ({"rewind_to": 3}, "rewind_to is a string"),
        ({"tool_choice": 3}, "tool_choice is a string"),
        ({"tools": [print]}, "list of ToolSpec"),
        ({"tools": [LOCATE, LOCATE]}, "two tools"),
        ({"tools": [ToolSpec("a b", "", {})]}, "name"),
        ({"output_type": "int"}, "output_type is a type"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await chat.submit("Hello", **options)
    unknown = runner.find(chat.name, "nothing")
    for call in (unknown.output, unknown.cancel, unknown.messages, lambda: watched(unknown)):
        with pytest.raises(ConfigError, match="never submitted"):
            await call()
    await text_of(chat.submit("Refund"))
    for call_id, answer, words in [("z", True, r"are \['a'\]"), ("a", "yes", "not a str")]:
        with pytest.raises(ConfigError, match=words):
            await chat.resolve(call_id, answer)
