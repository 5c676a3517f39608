"""Calls that wait for an answer, and what a conversation's status is, also after a restart."""

import json
from contextlib import suppress

import pytest
import trio
from attrs import evolve

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Deny,
    Limits,
    LoopError,
    Message,
    Reply,
    SessionError,
    SlidingWindow,
    Summarizer,
    Suspend,
    Tool,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolSuspended,
    TurnCancelled,
    TurnClosed,
    TurnControl,
    Usage,
    open_store,
    tool,
)
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall, Status, cancel_sweep
from tests.loop.helpers import JsonJournal, Slow, outcomes, plugin, results

REFUND, LOOK, SHIP = Call("refund", {"order": 7}), Call("look"), Call("ship")


class Shop:
    """Each `loop()` is a restart on the same journal."""

    def __init__(self, *calls, lines=(), **options):
        self.ran, self.asked = [], []
        self.journal = JsonJournal(lines)
        self.client = ScriptedClient(*[Say(*calls)] if calls else [], default="Done.")
        self.options = options

    def loop(self):
        async def refund(order: int) -> str:
            self.ran.append(f"refund {order}")
            await trio.lowlevel.checkpoint()
            return "refunded"

        async def look(closely: bool = False) -> str:
            self.ran.append("look")
            return "seen"

        @tool(alone=True)
        async def ship(fast: bool = False) -> str:
            self.ran.append("ship")
            return "shipped"

        async def approve(call):
            self.asked.append(call.name)
            return Suspend() if call.name == "refund" else True

        self.journal = JsonJournal(self.journal.lines)
        tools = [refund, look, ship, Tool.from_schema("locate", "", {"required": ["who"]}, None)]
        options = {"journal": self.journal, "approve": approve} | self.options
        return BareLoop(self.client, tools=tools, **options)


@pytest.mark.parametrize("restart", [True, False])
async def test_suspend_resolve_resume(restart):
    shop = Shop(REFUND, LOOK, SHIP, LOOK, **{} if restart else {"journal": None})
    loop = shop.loop()
    again = shop.loop if restart else lambda: loop
    output = await loop.turn("Refund order 7")
    [call] = output.pending
    assert (output.stop_reason, call.name, shop.ran) == ("suspended", "refund", ["look"])
    assert [e.call for e in output.events if isinstance(e, ToolSuspended)] == [call]

    assert (again().status, again().pending) == ("suspended", (call,))
    assert (await again().turn(None)).pending == (call,)
    assert (len(shop.client.requests), shop.ran) == (1, ["look"])

    assert await again().resolve(call.id, True)
    assert not await again().resolve(call.id, Deny())
    assert (again().status, again().pending) == ("unfinished", ())
    output = await again().turn(None)
    assert (output.text, outcomes(output.messages)) == ("Done.", ["ok"] * 4)
    assert shop.ran == ["look", "refund 7", "ship", "look"]
    assert shop.asked == ["refund", "look", "ship", "look"]
    assert not await again().resolve(call.id, True)
    assert again().status == "idle"


@pytest.mark.parametrize(
    ("answer", "ran", "outcome", "text"),
    [
        (lambda call: False, [], "denied", "Denied"),
        (lambda call: Deny("Too late."), [], "denied", "Too late."),
        (lambda call: ToolResult("", "Paid by hand."), [], "ok", "Paid by hand."),
        (lambda call: evolve(call, arguments='{"order": 8}'), ["refund 8"], "ok", '{"order": 8}'),
    ],
)
async def test_each_kind_of_answer(answer, ran, outcome, text):
    shop = Shop(REFUND)
    [call] = (await shop.loop().turn("Go")).pending
    assert await shop.loop().resolve(call.id, answer(call))
    output = await shop.loop().turn(None)
    [result] = [event.result for event in output.events if isinstance(event, ToolFinished)]
    assert (shop.ran, result.outcome, result.call_id) == (ran, outcome, call.id)
    assert text in result.text
    assert shop.loop().history[1].tool_calls == (call,)


async def test_bad_answers_change_nothing():
    shop = Shop(REFUND, SHIP)
    loop = shop.loop()
    [call] = (await loop.turn("Go")).pending
    lines, behind = list(shop.journal.lines), loop.history[1].tool_calls[1]
    for call_id, answer, cause in [
        ("nope", True, "no call 'nope'"),
        (behind.id, True, "does not wait"),
        (call.id, evolve(call, arguments='{"order": "x"}'), "do not fit"),
        (call.id, evolve(call, arguments="{"), "do not fit"),
        (call.id, evolve(call, arguments={"order": 1}), "JSON text"),
        (call.id, evolve(call, name="ship"), "keeps the name"),
        (call.id, "yes", "not a str"),
        (call.id, Suspend(), "not a Suspend"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await loop.resolve(call_id, answer)
    assert (shop.journal.lines, loop.pending) == (lines, (call,))


async def test_a_double_click_is_one_answer(autojump_clock):
    shop, answers = Shop(REFUND), []
    loop = shop.loop()
    [call] = (await loop.turn("Go")).pending
    shop.journal.delay = 1

    async def click():
        answers.append(
            (await loop.resolve(call.id, True), "call_resolved" in shop.journal.lines[-1])
        )

    async with trio.open_nursery() as nursery:
        nursery.start_soon(click)
        nursery.start_soon(click)
    assert sorted(answers) == [(False, True), (True, True)]


async def test_approved_calls_run_while_others_still_wait():
    shop = Shop(REFUND, Call("refund", {"order": 8}), SHIP)
    first, second = (await shop.loop().turn("Go")).pending
    await shop.loop().resolve(second.id, True)
    assert (await shop.loop().turn(None)).pending == (first,)
    assert (shop.ran, len(shop.client.requests)) == (["refund 8"], 1)
    await shop.loop().resolve(first.id, False)
    await shop.loop().turn(None)
    assert shop.ran == ["refund 8", "ship"]


async def test_broken_calls_never_wait_and_never_run_later():
    shop = Shop(Call("refund", {"order": "x"}), REFUND, Call("ship", '{"fast": tr'), Call("locate"))
    [call] = (await shop.loop().turn("Go")).pending
    await shop.loop().resolve(call.id, True)
    output = await shop.loop().turn(None)
    assert (shop.ran, outcomes(output.messages)) == (
        ["refund 7"],
        ["error", "ok", "error", "error"],
    )


async def test_a_tool_that_someone_else_runs():
    shop = Shop(Call("locate", {"who": "me"}), approve=None)
    [call] = (await shop.loop().turn("Go")).pending
    with pytest.raises(ConfigError, match="ToolResult"):
        await shop.loop().resolve(call.id, True)
    await shop.loop().resolve(call.id, ToolResult(call.id, "Lima " * 50_000))
    [(outcome, text)] = results((await shop.loop().turn(None)).messages)
    assert (outcome, len(text)) == ("ok", Limits().result_chars)


async def test_a_new_prompt_answers_what_has_not_run():
    shop = Shop(REFUND, REFUND, REFUND, LOOK, SHIP)
    _, approved, denied = (await shop.loop().turn("Go")).pending
    await shop.loop().resolve(approved.id, True)
    await shop.loop().resolve(denied.id, False)
    with pytest.raises(ConfigError):
        await shop.loop().turn(" ")
    assert shop.loop().status == "suspended"
    assert (await shop.loop().turn("Never mind")).text == "Done."
    expected = ["not_started", "not_started", "denied", "ok", "not_started"]
    assert (outcomes(shop.loop().history), shop.ran) == (expected, ["look"])
    assert not await shop.loop().resolve(approved.id, True)


async def test_a_cancel_answers_what_has_not_run():
    def on_event(event):
        if isinstance(event, ToolSuspended):
            loop.cancel()

    shop = Shop(REFUND, SHIP, on_event=on_event)
    loop = shop.loop()
    with pytest.raises(TurnCancelled):
        await loop.turn("Go")
    assert (shop.loop().status, outcomes(loop.history)) == ("idle", ["not_started"] * 2)


async def test_an_answer_during_the_turn_and_steering_across_the_wait(autojump_clock):
    shop = Shop(REFUND, Call("refund", {"order": 8}), LOOK, plugins=[Slow()])
    loop = shop.loop()
    async with loop.turn_stream("Go") as events:
        async for event in events:
            if isinstance(event, ToolSuspended) and "7" in event.call.arguments:
                assert loop.status == "running"
                assert loop.steer("And be quick.")
                assert await loop.resolve(event.call.id, True)
    assert sorted(shop.ran) == ["look", "refund 7"]
    await shop.loop().resolve(events.output.pending[0].id, False)
    await shop.loop().turn(None)
    assert [m.source or m.role for m in shop.client.requests[-1].messages[-2:]] == ["tool", "steer"]


async def test_a_crash_after_any_write_runs_nothing_twice_or_unapproved():
    async def finish(shop):
        while (loop := shop.loop()).status != "idle":
            for call in loop.pending:
                edited = evolve(call, arguments='{"order": 70}')
                await loop.resolve(call.id, edited if "7" in call.arguments else Deny())
            await loop.turn(None)

    whole = Shop(REFUND, Call("refund", {"order": 8}), LOOK, SHIP)
    await whole.loop().turn("Go")
    await finish(whole)
    assert whole.ran == ["look", "refund 70", "ship"]
    lines = whole.journal.lines
    names = dict(
        zip(
            [c.id for c in whole.loop().history[1].tool_calls],
            ["refund 70", "", "look", "ship"],
            strict=True,
        )
    )
    for count in range(2, len(lines)):
        records = [json.loads(line) for line in lines[:count]]
        began = [names[each["call_id"]] for each in records if each["type"] == "call_started"]
        shop = Shop(lines=lines[:count])
        await finish(shop)
        assert sorted(began + shop.ran) == (whole.ran if count > 2 else [])


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_cancel_at_every_point_of_waiting(autojump_clock, resumed):
    shops = []

    async def scenario():
        shops.append(
            shop := Shop(REFUND, Call("refund", {"order": 8}), LOOK, SHIP, plugins=[Slow()])
        )
        loop = shop.loop()
        if resumed:
            first, second = (await loop.turn("Go")).pending
            await loop.resolve(first.id, evolve(first, arguments='{"order": 70}'))
            await loop.resolve(second.id, False)
        return loop

    await cancel_sweep(scenario, None if resumed else "Go", ways=["cancel", "scope", "leave"])
    for shop in shops:
        with suppress(ConfigError):
            await shop.loop().turn(None)
    refunds = {tuple(each for each in shop.ran if "refund" in each) for shop in shops}
    assert refunds == ({(), ("refund 70",)} if resumed else {()})


@pytest.mark.parametrize(
    ("step", "options", "status"),
    [
        ("Hi", {}, "idle"),
        ("", {}, "idle"),
        (Say("Hi", stop_reason="max_tokens"), {}, "idle"),
        (Say(LOOK, stop_reason="refusal"), {}, "idle"),
        (Say(stop_reason="refusal"), {}, "idle"),
        (Say(LOOK), {"limits": Limits(rounds=1)}, "idle"),
        (Stall(), {}, "idle"),
        (Status(500), {}, "unfinished"),
        (Say("Hi", then=Cut()), {}, "unfinished"),
    ],
)
async def test_the_status_is_the_same_after_a_restart(autojump_clock, step, options, status):
    shop = Shop(**options)
    shop.client = ScriptedClient(step, default="Done.")
    loop = shop.loop()
    assert loop.status == "idle"
    with suppress(LoopError):
        await loop.turn("Go", timeout=5)
    assert loop.status == shop.loop().status == status
    await shop.loop().turn("Next")
    await shop.loop().rewind()
    assert shop.loop().status == "idle"


async def test_a_hand_over_leaves_the_turn_unfinished_and_its_calls_pending():
    def on_event(event):
        if isinstance(event, ToolSuspended):
            control.fail(SessionError("moving", kind="process"))

    shop, control = Shop(REFUND, LOOK, on_event=on_event), TurnControl()
    with pytest.raises(SessionError):
        await shop.loop().turn("Go", control=control)
    assert len((await shop.loop().turn(None)).pending) == 1
    assert shop.ran == ["look"]


async def test_the_records_add_up_to_the_usage():
    journal, spent = JsonJournal(), Usage()
    client = ScriptedClient("Hi", Say("Hi", then=Cut()), "", "Hi")
    loop = BareLoop(client, journal=journal)
    for _ in range(4):
        try:
            spent += (await loop.turn("Go")).usage
        except ApiError as error:
            spent += error.output.usage
    records = journal.load()
    stored = [getattr(getattr(r, "message", r), "usage", None) for r in records]
    assert sum(filter(None, stored), Usage()) == spent
    closed = [record.stop_reason for record in records if isinstance(record, TurnClosed)]
    assert closed == ["error", "end_turn"]  # The two plain answers need no such record.


async def test_rewinding_to_a_turn():
    loop = BareLoop(ScriptedClient(default="Yes"))
    for name in "abc":
        await loop.turn(name, turn_id=name)
    with pytest.raises(ConfigError, match="no turn 'x'"):
        await loop.rewind(to="x")
    await loop.rewind(to="b")
    assert [message.text for message in loop.history] == ["a", "Yes"]


@pytest.mark.parametrize("kind", [Summarizer, SlidingWindow])
async def test_compacting_between_turns_keeps_the_status(autojump_clock, kind):
    shop = Shop(compactor=kind(context_window=100_000))
    assert await shop.loop().compact() is None
    for _ in range(8):
        await shop.loop().turn("word " * 200)
    shop.client = ScriptedClient(Stall(), default="Sum.")
    with suppress(LoopError):
        await shop.loop().turn("Withdrawn", timeout=1)
    event = await shop.loop().compact()
    assert event.tokens_after < 0.6 * event.tokens_before
    assert (shop.loop().status, len(shop.loop().history)) == ("idle", event.messages_after)


@pytest.mark.parametrize("guard", [Deny(), True])
async def test_a_call_cannot_wait_its_way_past_a_later_guard(guard):
    async def admit(call, context):
        return Suspend()

    shop = Shop(LOOK, plugins=[plugin(admit=admit)], approve=lambda call: guard)
    output = await shop.loop().turn("Go")
    assert (output.stop_reason, shop.ran) == ("suspended" if guard is True else "end_turn", [])


async def test_an_answer_that_could_not_be_stored_decides_nothing():
    shop = Shop(REFUND)
    loop = shop.loop()
    [call] = (await loop.turn("Go")).pending
    append = shop.journal.append

    async def full(records):
        raise SessionError("the disk is full", kind="store")

    shop.journal.append = full
    with pytest.raises(SessionError):
        await loop.resolve(call.id, True)
    shop.journal.append = append
    assert await loop.resolve(call.id, Deny())
    await shop.loop().turn(None)
    assert shop.ran == []


@pytest.mark.parametrize("forget", ["rewind", "compact"])
async def test_a_late_answer_never_reaches_another_call_with_the_same_id(tmp_path, forget):
    class Counting:
        """It counts its calls from 0 in every reply."""

        async def send(self, request, emit):
            asked = request.messages[-1].text == "Refund"
            parts = [ToolCall("call_0", "refund", '{"order": 7}')] if asked else "word " * 200
            return Reply(Message("assistant", parts))

    async def restarted(action):
        async with store.open("chat") as journal:
            shop.options["journal"] = journal
            return await action(shop.loop())

    shop = Shop(compactor=SlidingWindow(context_window=100_000))
    shop.client = Counting()
    async with open_store(tmp_path / "chats.db") as store:
        for prompt in ["Hi"] * 8 + ["Refund"]:
            await restarted(lambda loop, prompt=prompt: loop.turn(prompt))
        assert await restarted(lambda loop: loop.resolve("call_0", False))
        for prompt in [None] + ["Hi"] * 12 * (forget == "compact"):
            await restarted(lambda loop, prompt=prompt: loop.turn(prompt))
        await restarted(lambda loop: getattr(loop, forget)())
        [call] = (await restarted(lambda loop: loop.turn("Refund"))).pending
        assert not await restarted(lambda loop: loop.resolve("call_0", True))
        assert (await store.read("chat")).pending == (call,)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


async def test_a_wrapped_journal_has_one_writer_and_can_be_cancelled(tmp_path):
    async with open_store(tmp_path / "chats.db") as store, store.open("chat") as journal:
        old, new = (BareLoop(ScriptedClient(Stall()), journal=Wrapper(journal)) for _ in range(2))
        with pytest.raises(SessionError, match="newer loop"):
            await old.turn("Go")
        with pytest.raises(TurnCancelled, match="from afar"):
            async with new.turn_stream("Go") as events:
                assert await store.cancel("chat", "from afar")
                await events.collect()


async def test_no_loop_takes_over_in_the_middle_of_an_answer(autojump_clock):
    shop = Shop(REFUND)
    loop = shop.loop()
    [call] = (await loop.turn("Go")).pending
    shop.journal.delay = 2
    async with trio.open_nursery() as nursery:
        nursery.start_soon(loop.resolve, call.id, True)
        await trio.sleep(1)
        with pytest.raises(SessionError, match="another loop"):
            BareLoop(shop.client, journal=shop.journal)
