"""A stored conversation runs again with no provider, and a change is noticed."""

import json
from contextlib import suppress
from datetime import timedelta

import attrs
import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Deny,
    LimitExceeded,
    Limits,
    StreamHandler,
    Summarizer,
    Suspend,
    ToolContext,
    TurnCancelled,
    agent_tool,
    to_dict,
    tool,
)
from bareloop.testing import (
    Call,
    Cut,
    ReplayMismatch,
    Say,
    ScriptedClient,
    Stall,
    Status,
    replay,
)
from tests import tree
from tests.loop.helpers import JsonJournal, ledger_tool, plugin, suspend, with_amount

PAY = Call("pay", {"amount": 5})


def offline(**options):
    """A loop whose client fails if it is asked."""
    return BareLoop(ScriptedClient(), **options)


async def recorded(*steps, **options):
    journal = JsonJournal()
    await BareLoop(ScriptedClient(*steps), journal=journal, **options).turn("Go")
    return journal.load()


async def settled_tree():
    journal = JsonJournal()
    loop = tree.make_loop(journal, lambda *entry: None, compactor=tree.compactor())
    await loop.turn("Chat")
    await loop.turn("Chat on")
    pay, _ = (await loop.turn(tree.PROMPT)).pending
    await loop.resolve(pay.id, True)
    await loop.turn(None)
    await trio.sleep(7200)
    await loop.turn(None)
    return journal


@pytest.mark.parametrize(
    ("run_tools", "effects"), [(False, []), (["pay"], ["pay 5"]), (True, tree.EFFECTS)]
)
async def test_a_tree_with_waits_and_a_compaction(autojump_clock, run_tools, effects):
    journal, done = await settled_tree(), []

    def make_loop(journal):
        return tree.make_loop(journal, lambda kind, key, what: done.append(what))

    outputs = await replay(map(json.loads, journal.lines), make_loop, run_tools=run_tools)
    assert [each.stop_reason for each in outputs[2:]] == ["suspended", "suspended", "end_turn"]
    assert (outputs[-1].text, outputs[-1].usage) == (tree.ANSWER, tree.USAGE)
    assert sorted(done) == effects  # And so no model was asked.


async def test_a_tree_that_was_cut_off_at_any_write(autojump_clock):
    journal, done = await settled_tree(), []
    for count in journal.writes[4::2]:
        records = journal.load()[:count]
        await replay(records, lambda journal: tree.make_loop(journal, done.append))
    assert not done


async def test_failed_attempts_a_summary_and_steering(autojump_clock):
    async def look() -> str:
        loop.steer("Be brief.")
        return "seen " * 200

    def late(request):
        loop.steer("And one more thing.")
        return "Done."

    steps = Say("Hm", then=Cut()), Status(429, {"retry-after": "50"}), Call("look"), late, "Yes."
    summaries = ScriptedClient(Say("They", then=Cut()), default="They talked.")
    options = {
        "tools": [look],
        "stream_handler": StreamHandler(),
        "compactor": Summarizer(context_window=800, client=summaries),
    }
    client = ScriptedClient("Long. " * 300, "Long. " * 150, *steps)
    loop = BareLoop(client, journal=(journal := JsonJournal()), **options)
    for prompt in "One", "Two", "Go":
        await loop.turn(prompt)
    asked, began = len(summaries.requests), trio.current_time()
    outputs = await replay(journal.load(), offline(**options))
    assert (outputs[-1].text, trio.current_time()) == ("Yes.", began)
    assert len(summaries.requests) == asked > 1


async def test_turns_that_were_cancelled_failed_limited_resumed_and_rewound(autojump_clock):
    async def slow() -> None:
        await trio.sleep(100)

    options = {"tools": [slow, ledger_tool([])], "limits": Limits(rounds=2)}
    steps = Say("Hel", then=Stall()), "lo.", Call("slow"), Status(500), "Back.", PAY, PAY, "Paid."
    client = ScriptedClient(*steps, "", Call("pay", '{"amo'), "Oh.")
    loop = BareLoop(client, journal=(journal := JsonJournal()), **options)
    for prompt in "Hi", None, "Slowly", "Fail", None, "Pay", None, "Blank":
        with trio.move_on_after(10), suppress(ApiError, LimitExceeded, TurnCancelled):
            await loop.turn(prompt)
    await loop.rewind()
    await loop.turn("Broken")
    outputs = await replay(journal.load(), offline(**options))
    assert [each.text for each in outputs] == ["lo.", "Back.", "Paid.", "", "Oh."]


async def test_answers_that_came_while_the_turn_ran(autojump_clock):
    async def nap(context: ToolContext):
        return "woke" if context.wake else Suspend(until=timedelta(seconds=1))

    async def answer() -> None:
        await trio.sleep(5)
        await loop.resolve(pay := loop.pending[0].id, with_amount(loop.pending[0], 3))
        assert pay == "call_1"

    async def approve(call):
        return call.name != "pay" or Suspend()

    options = {"tools": [ledger_tool([]), nap, answer], "approve": approve}
    client = ScriptedClient(Say(PAY, Call("nap"), Call("answer")), "Done.")
    loop = BareLoop(client, journal=(journal := JsonJournal()), **options)
    assert (await loop.turn("Go")).text == "Done."
    assert [each.text for each in await replay(journal.load(), offline(**options))] == ["Done."]


async def test_a_turns_options_and_a_refused_answer():
    @attrs.define
    class Count:
        n: int

    journal = JsonJournal()
    loop = BareLoop(ScriptedClient("many", '{"n": 3}'), journal=journal)
    await loop.turn("Count", output_type=Count, metadata={"a": 1}, tool_choice="none")
    [output] = await replay(journal.load(), offline(), output_type=Count)
    assert (output.value, output.metadata) == (Count(3), {"a": 1})


async def test_a_stored_result_does_not_pass_the_hooks_twice():
    async def call(call, context, run):
        result = await run()
        return attrs.evolve(result, parts=f"[{result.text}]")

    options = {"tools": [ledger_tool([])], "plugins": [plugin(call=call)]}
    records = await recorded(PAY, "Paid.", **options)
    for run_tools in False, True:
        [output] = await replay(records, offline(**options), run_tools=run_tools)
        assert output.tool_results[0].text == "[paid 5]"


async def test_a_deferred_tool_is_found_again():
    options = {"tools": [ledger_tool([], defer=True)]}
    records = await recorded(Call("find_tools", {"query": "pay"}), PAY, "Paid.", **options)
    assert (await replay(records, offline(**options)))[0].text == "Paid."


async def deny(call):
    return Deny()


async def refuse(output):
    return "Again."


async def date(request, ask):
    return await ask(attrs.evolve(request, system="Be kind.\nIt is Monday."))


@tool(name="pay")
async def other_result(amount: int) -> str:
    return "declined"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (
            {"system": "Be rude."},
            r"(?s)turn 1, .* round 1 has another system.*-Be kind.\n\+Be rude",
        ),
        ({"plugins": [plugin(model=date)]}, r"\+It is Monday"),
        ({"tools": [ledger_tool([], description="Pay now.")]}, r"(?s)other tools.*\+.*Pay now"),
        ({"tools": [other_result]}, r"(?s)another result.*-ok: paid 5\n\+ok: declined"),
        ({"approve": deny}, r"\+denied: Denied"),
        ({"approve": suspend}, "now stops before the result of call_1"),
        ({"plugins": [plugin(review=refuse)]}, "asked once more, after 'user: Again.'"),
        ({"limits": Limits(rounds=1)}, "now raises LimitExceeded"),
    ],
)
async def test_a_change_is_noticed(changes, complaint):
    options = {"system": "Be kind.", "tools": [ledger_tool([])]}
    records = await recorded(PAY, "Paid.", **options)
    await replay(records, offline(**options), run_tools=True)
    with pytest.raises(ReplayMismatch, match=complaint):
        await replay(records, offline(**options | changes), run_tools=True)


@pytest.mark.parametrize("approve", [deny, suspend])
async def test_a_guard_that_is_gone_is_noticed_and_its_call_is_not_run(approve):
    paid = []
    records = await recorded(PAY, "Not paid.", tools=[ledger_tool(paid)], approve=approve)
    with pytest.raises(ReplayMismatch, match=r"pay \(call_1\) is now let run"):
        await replay(records, offline(tools=[ledger_tool(paid)]), run_tools=True)
    assert not paid


async def test_a_change_in_an_inner_agent_is_noticed():
    def helper(system):
        def make():
            return BareLoop(ScriptedClient("Helped."), system=system)

        return [agent_tool(make, name="helper", description="", inherit=False)]

    records = await recorded(Call("helper", {"prompt": "Help"}), "Done.", tools=helper("Old."))
    await replay(records, offline(tools=helper("Old.")))
    with pytest.raises(ReplayMismatch, match=r"(?s)in helper, the request.*\+New"):
        await replay(records, offline(tools=helper("New.")))


async def test_an_agent_with_its_own_history_is_never_let_ask_its_provider():
    client = ScriptedClient(default="Helped.")
    tools = [agent_tool(BareLoop(client), name="helper", description="")]
    records = await recorded(Call("helper", {"prompt": "Help"}), "Done.", tools=tools)
    await replay(records, offline(tools=tools))
    with pytest.raises(ReplayMismatch, match="in helper, the model is now asked"):
        await replay(records, offline(tools=tools), run_tools=True)
    assert len(client.requests) == 1


async def test_the_loop_that_is_given_and_its_journal_stay_as_they_were():
    loop = BareLoop(ScriptedClient("Hello."), journal=(journal := JsonJournal()))
    await loop.turn("Hi")
    before = list(journal.lines), loop.history, loop.stream_handler
    await replay(journal.load(), loop)
    assert (journal.lines, loop.history, loop.stream_handler) == before


async def test_mistakes_are_explained():
    records = await recorded(PAY, "Paid.", tools=[ledger_tool([])])
    for given, complaint in (
        ([], "hold no turn"),
        ("chat", "not a str"),
        ([to_dict(records[0].message)], "not a Message"),
        (records[3:], "does not follow"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            await replay(given, offline())
    with pytest.raises(ConfigError, match="a BareLoop or a function"):
        await replay(records, None)
