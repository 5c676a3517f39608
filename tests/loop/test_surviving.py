"""Retries, tools that wait, states, provided objects, and agents in their parent's journal."""

import json
from datetime import UTC, date, datetime, timedelta
from typing import TypedDict

import attrs
import pytest
import trio

from bareloop import (
    AgentEvent,
    BareLoop,
    ConfigError,
    Deny,
    Provided,
    SessionError,
    SlidingWindow,
    Snapshot,
    State,
    Suspend,
    TextDelta,
    Tool,
    ToolContext,
    ToolResult,
    ToolSuspended,
    TurnCancelled,
    TurnControl,
    Usage,
    Wake,
    agent_tool,
    from_dict,
    open_runner,
    open_store,
    to_dict,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, Stall, Status
from tests.loop.helpers import (
    JsonJournal,
    crashed,
    ledger_tool,
    outcomes,
    plugin,
    results,
    suspend,
    with_amount,
)

PAY = Call("pay", {"amount": 5})
HOUR = timedelta(hours=1)


def by_history(*first):
    """A model that makes these calls for each prompt, and then reports their results."""

    def reply(request):
        last = request.messages[-1]
        said = " | ".join(result.text for result in last.tool_results)
        return Say(*(first if last.role == "user" else [f"Got: {said}"]), usage=Usage(9, 1))

    return ScriptedClient(default=reply)


# Retries


@pytest.mark.parametrize(
    ("then", "now", "entered"),
    [("retry", "retry", 2), ("retry", "interrupt", 1), ("interrupt", "retry", 1)],
)
async def test_a_call_is_retried_only_if_its_start_and_todays_tool_say_so(then, now, entered):
    entries, asked, journal = [], [], JsonJournal()

    def pay(amount: int, context: ToolContext) -> None:
        entries.append((amount, context.key))

    async def approve(call):
        asked.append(call)
        return with_amount(call, 7)

    def make(on_crash, journal):
        tools = [tool(pay, on_crash=on_crash)]
        return BareLoop(by_history(PAY), tools=tools, approve=approve, journal=journal)

    await make(then, journal).turn("Go")
    loop = make(now, crashed(journal, "call_started"))
    await loop.turn(None)
    assert (len(entries), len(set(entries)), entries[0][0], len(asked)) == (entered, 1, 7, 1)
    assert outcomes(loop.history) == ["ok" if entered == 2 else "interrupted"]


async def test_a_call_that_had_not_begun_at_a_crash_is_admitted_and_run():
    paid, journal = [], JsonJournal()
    await BareLoop(by_history(PAY), tools=[ledger_tool([])], journal=journal).turn("Go")
    left = crashed(journal, "tool_call")
    loop = BareLoop(by_history(), tools=[ledger_tool(paid)], approve=suspend, journal=left)
    await loop.resolve((await loop.turn(None)).pending[0].id, True)
    await loop.turn(None)
    assert paid == [5]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("how", ["cancel", "deploy", "scope", "scope that hands over"])
async def test_a_retry_follows_a_hand_over_and_never_a_cancel(how, hooked):
    keys, journal = [], JsonJournal()
    control, scope = TurnControl(hands_over=how != "scope"), trio.CancelScope()

    @tool(on_crash="retry")
    async def pay(amount: int, context: ToolContext) -> None:
        keys.append(context.key)
        if len(keys) == 1:
            if how.startswith("scope"):
                scope.cancel()
            else:
                control.fail(
                    TurnCancelled() if how == "cancel" else SessionError("", kind="process")
                )
            await trio.sleep_forever()

    async def call(call, context, run):
        return await run()

    def make():
        helper = agent_tool(
            lambda: BareLoop(by_history(PAY), tools=[pay]), name="h", description=""
        )
        plugins = [plugin(call=call)] * hooked
        client = by_history(Call("h", {"prompt": "Pay"}))
        return BareLoop(client, tools=[helper], journal=journal, plugins=plugins)

    with scope, pytest.raises((TurnCancelled, SessionError, trio.Cancelled)):
        await make().turn("Go", control=control)
    await (loop := make()).turn(None)
    goes_on = how in ("deploy", "scope that hands over")
    assert (len(keys), len(set(keys))) == (1 + goes_on, 1)
    assert outcomes(loop.history) == ["ok" if goes_on else "interrupted"]


async def test_a_rewind_brings_the_same_id_but_another_key():
    keys = []

    def pay(context: ToolContext) -> None:
        keys.append((context.call.id, context.key))

    loop = BareLoop(by_history(Call("pay", id="same")), tools=[pay])
    await loop.turn("Go")
    await loop.rewind()
    await loop.turn("Go")
    assert ({id for id, _ in keys}, len(set(keys))) == ({"same"}, 2)


# Waits


def sleeper(entries, times=1, **wait):
    async def nap(context: ToolContext):
        entries.append((context.key, context.wait_id, context.wake))
        if len(entries) <= times:
            return Suspend(note={"nap": len(entries)}, **wait)
        return f"woke to {context.wake.answer!r}"

    return nap


@pytest.mark.parametrize(
    "answer", [{"ok": [1]}, False, "yes", Deny("No."), ToolResult("x", "Text")]
)
async def test_a_tool_waits_and_is_entered_again_with_the_answer(answer):
    entries, journal = [], JsonJournal()

    def make():
        tools = [sleeper(entries, 2, question="Well?")]
        return BareLoop(by_history(Call("nap")), tools=tools, journal=journal)

    output = await make().turn("Go")
    [first] = output.pending
    assert (first.id, first.kind, first.question) == (entries[0][1], "tool", "Well?")
    assert [event.call for event in output.events if isinstance(event, ToolSuspended)] == [first]
    assert from_dict(to_dict(first)).question == "Well?"
    assert await make().resolve(first.id, 1)
    [second] = (await make().turn(None)).pending
    assert not await make().resolve(first.id, 2)  # An answer counts for its own wait alone.
    assert await make().resolve(second.id, answer)
    await make().turn(None)
    assert [wake for *_, wake in entries] == [None, Wake({"nap": 1}, 1), Wake({"nap": 2}, answer)]
    assert len({key for key, *_ in entries}) == 1


async def test_an_answer_that_comes_before_the_wait_is_kept_for_it():
    async def build(context: ToolContext):
        if context.wake:
            return context.wake.answer
        assert await loop.resolve(context.wait_id, "built")
        assert not await loop.resolve(context.wait_id, "twice")
        return Suspend()

    loop = BareLoop(by_history(Call("build")), tools=[build], journal=JsonJournal())
    assert (await loop.turn("Go")).text == "Got: built"
    assert BareLoop(loop.client, journal=loop.journal).history == loop.history


async def test_a_deadline_wakes_a_tool_and_denies_an_approval(autojump_clock):
    entries, paid, journal = [], [], JsonJournal()

    async def approve(call):
        return call.name == "nap" or Suspend("Pay?", until=2 * HOUR)

    def make():
        tools = [sleeper(entries, until=HOUR), ledger_tool(paid)]
        return BareLoop(by_history(Call("nap"), PAY), tools=tools, approve=approve, journal=journal)

    nap, pay = (await make().turn("Go")).pending
    assert pay.until - nap.until == HOUR
    assert (await make().turn(None)).pending == (nap, pay)
    await trio.sleep(3600)
    assert (await make().turn(None)).pending == (pay,)
    await trio.sleep(3600)
    assert not await make().resolve(pay.id, True)
    output = await make().turn(None)
    assert output.text == "Got: woke to None | Denied: Nobody approved this call in time."
    assert paid == []


async def test_a_call_hook_sees_only_the_result_of_a_tool_that_waited():
    seen = []

    async def call(call, context, run):
        seen.append((result := await run()).text)
        return result

    loop = BareLoop(by_history(Call("nap")), tools=[sleeper([])], plugins=[plugin(call=call)])
    await loop.resolve((await loop.turn("Go")).pending[0].id, 1)
    await loop.turn(None)
    assert seen == ["woke to 1"]


async def test_a_waiting_tool_that_is_withdrawn_is_interrupted():
    loop = BareLoop(ScriptedClient(Call("nap"), "Fine."), tools=[sleeper([])])
    [call] = (await loop.turn("Go")).pending
    await loop.turn("Never mind")
    assert (outcomes(loop.history), await loop.resolve(call.id, 1)) == (["interrupted"], False)


@pytest.mark.parametrize(
    ("wait", "cause"),
    [
        ({"note": {1, 2}}, "no JSON form"),
        ({"note": "x" * 1_000_000}, "may be 1,000,000"),
        ({"until": datetime(2030, 1, 1)}, "naive"),
        ({"until": 5}, "datetime or a timedelta"),
        ({"question": 5}, "a question is a string"),
    ],
)
async def test_a_bad_suspend_is_raised_from_the_turn(wait, cause):
    def nap():
        return Suspend(**wait)

    loop = BareLoop(ScriptedClient(Call("nap")), tools=[nap])
    with pytest.raises(ConfigError, match=cause):
        await loop.turn("Go")
    assert outcomes(loop.history) == ["error"]


@pytest.mark.parametrize("until", [timedelta.max, datetime.max.replace(tzinfo=UTC)])
async def test_a_deadline_may_be_as_far_as_the_calendar_goes(until):
    loop = BareLoop(
        by_history(Call("nap")), tools=[sleeper([], until=until)], journal=JsonJournal()
    )
    assert (await loop.turn("Go")).pending[0].until.year == 9999


# States and provided objects


@attrs.define
class Todo:
    items: list[str] = attrs.Factory(list)


async def remember(item: str, todo: State[Todo]) -> int:
    await trio.sleep(0.005 / len(item))  # Later calls would finish first, if they could.
    todo.items.append(item)
    if item == "fail":
        raise ValueError
    return len(todo.items)


def remembering(**options):
    def reply(request):
        last = request.messages[-1]
        calls = [Call("remember", {"item": item}) for item in last.text.split()]
        return Say(*calls) if last.role == "user" else "Noted."

    return BareLoop(ScriptedClient(default=reply), tools=[remember], **options)


async def test_calls_change_a_state_in_order_and_only_when_they_succeed(autojump_clock):
    journal = JsonJournal()
    loop = remembering(journal=journal)
    await loop.turn("a fail bbbbbb")
    assert [text for _, text in results(loop.history)] == ["1", "ValueError: ", "2"]
    assert remembering(journal=journal).state(Todo) == Todo(["a", "bbbbbb"])
    for count in journal.writes:  # A state is never ahead of its result, nor behind.
        lines = "".join(journal.lines[:count])
        assert lines.count('"state_changed"') == lines.count('"outcome": "ok"')


@pytest.mark.parametrize("kept_in", ["memory", "journal", "store"])
async def test_a_state_survives_compaction_and_follows_a_rewind(kept_in, tmp_path):
    async with open_store(tmp_path / "chats.db") as store, store.open("chat") as stored:
        journal = {"memory": None, "journal": JsonJournal(), "store": stored}[kept_in]
        options = {"journal": journal, "compactor": SlidingWindow(context_window=200)}
        loop = remembering(**options)
        for n in range(12):
            await loop.turn(f"item{n}", turn_id=f"t{n}")
        loop = remembering(**options) if journal else loop
        assert (len(loop.state(Todo).items), len(loop.history) < 30) == (12, True)
        await loop.rewind()
        assert loop.state(Todo).items[-1] == "item10"
        loop = remembering(**options) if journal else loop
        await loop.rewind("t10")
        assert loop.state(Todo).items[-1] == "item9"
        await loop.rewind("t0")
        assert loop.state(Todo) == Todo()


async def test_a_call_that_wakes_gets_the_current_state(autojump_clock):
    def watch(todo: State[Todo], context: ToolContext):
        todo.items.append("woke" if context.wake else "slept")
        return todo.items if context.wake else Suspend()

    client = by_history(Call("watch"), Call("remember", {"item": "x"}))
    loop = BareLoop(client, tools=[watch, remember])
    await loop.resolve((await loop.turn("Go")).pending[0].id, True)
    await loop.turn(None)
    assert loop.state(Todo).items == ["slept", "x", "woke"]


async def test_a_state_that_cannot_be_stored_or_loaded_is_an_error_and_nothing_is_lost():
    journal = JsonJournal()

    def spoil(todo: State[Todo]) -> str:
        todo.items.append(object() if todo.items else "kept")
        return "acted"

    loop = BareLoop(by_history(Call("spoil")), tools=[spoil], journal=journal)
    await loop.turn("Go")
    with pytest.raises(ConfigError, match="Todo cannot be stored"):
        await loop.turn("Go")
    assert (results(loop.history)[-1], loop.state(Todo)) == (("ok", "acted"), Todo(["kept"]))

    other = attrs.make_class("Todo", {"items": attrs.field(type=int, default=0)})

    def count(todo: State[other]) -> None: ...

    lines = list(journal.lines)
    with pytest.raises(ConfigError, match="stored state Todo does not fit"):
        await BareLoop(ScriptedClient(), tools=[count], journal=journal).turn("Go")
    with pytest.raises(ConfigError, match="two states are named Todo"):
        await BareLoop(ScriptedClient(), tools=[count, spoil]).turn("Go")
    assert journal.lines == lines


async def test_a_state_is_stored_by_its_declared_class():
    class Seen(TypedDict, total=False):
        days: set[date]

    def see(seen: State[Seen]) -> None:
        seen["days"] = {date(2030, 1, 2)}

    loop = BareLoop(by_history(Call("see")), tools=[see])
    await loop.turn("Go")
    assert loop.state(Seen) == {"days": {date(2030, 1, 2)}}


class Bank:
    name = "the bank"


async def test_provided_objects_reach_tools_and_inner_agents():
    def ask(bank: Provided[Bank], context: ToolContext) -> str:
        return f"{bank.name} {context.session_id} {json.dumps(context.metadata)}"

    helper = agent_tool(
        lambda: BareLoop(by_history(Call("ask")), tools=[ask]), name="h", description=""
    )
    client = by_history(Call("h", {"prompt": "Ask"}))
    loop = BareLoop(client, tools=[helper], provide=[Bank()], journal=JsonJournal())
    assert (await loop.turn("Go", metadata={"a": 1})).text == 'Got: Got: the bank chat {"a": 1}'
    for tools in [ask], [helper]:
        with pytest.raises(ConfigError, match=r"Provided\[Bank\].*provide="):
            await BareLoop(client, tools=tools).turn("Go")


def test_a_tool_can_be_tested_without_a_loop():
    def job(context: ToolContext):
        context.report("working")
        context.add_usage(Usage(3, 4))
        return context.wake.answer if context.wake else Suspend(note=context.key)

    assert job(first := ToolContext(key="k")).note == "k"
    assert (first.reports, first.usage, first.cancelled) == (["working"], Usage(3, 4), False)
    assert job(ToolContext(wake=Wake("k", "done"))) == "done"


# Agents


class Tree:
    """A root with two children. One answers at once, and the other's own child pays."""

    def __init__(self, journal=None, pay=None):
        self.paid, self.journal = [], journal or JsonJournal()
        self.pay = pay or ledger_tool(self.paid)
        self.root = by_history(Call("child", {"prompt": "Pay"}), Call("quick", {"prompt": "Say"}))
        self.child = by_history(Call("grandchild", {"prompt": "Pay"}))
        self.grandchild, self.quick = by_history(PAY), by_history("Quick.")

    def agent(self, name, *tools):
        client = getattr(self, name)
        return agent_tool(lambda: BareLoop(client, tools=tools), name=name, description="")

    def loop(self, **options):
        async def approve(call):
            return call.name != "pay" or Suspend("Pay?")

        tools = [self.agent("child", self.agent("grandchild", self.pay)), self.agent("quick")]
        options = {"tools": tools, "approve": approve, "journal": self.journal} | options
        return BareLoop(self.root, **options)

    @property
    def requests(self):
        return [len(each.requests) for each in (self.root, self.child, self.grandchild, self.quick)]


@pytest.mark.parametrize(
    ("answer", "paid", "text"),
    [
        (lambda call: True, [5], "paid 5"),
        (lambda call: Deny("No."), [], "Denied: No."),
        (lambda call: with_amount(call, 3), [3], "paid 3"),
        (lambda call: ToolResult(call.id, "By hand."), [], "By hand."),
    ],
)
async def test_a_grandchilds_call_waits_and_is_answered_from_the_root(answer, paid, text):
    tree = Tree()
    output = await tree.loop().turn("Go")
    [call] = output.pending
    assert (call.name, call.agent, call.question) == ("pay", ("child", "grandchild"), "Pay?")
    assert (tree.loop().status, tree.loop().pending) == ("suspended", (call,))
    assert (await tree.loop().turn(None)).pending == (call,)
    with pytest.raises(ConfigError, match="do not fit pay"):
        await tree.loop().resolve(call.id, with_amount(call, "many"))
    assert await tree.loop().resolve(call.id, answer(call))
    assert tree.loop().status == "unfinished"
    output = await tree.loop().turn(None)
    assert output.text.startswith("Got: Got: Got: ")
    assert output.text.endswith(f"{text} | Quick.")
    assert (tree.paid, tree.requests, output.usage) == (paid, [2, 2, 2, 1], Usage(63, 7))
    assert not await tree.loop().resolve(call.id, True)


async def test_after_a_crash_at_any_write_the_tree_goes_on_and_asks_for_no_stored_reply_again():
    whole = Tree()
    await whole.loop(approve=None).turn("Go")
    for count in whole.journal.writes[:-1]:
        tree = Tree(JsonJournal(lines := whole.journal.lines[:count]))
        stored, began = (
            "".join(lines).count('"role": "assistant"'),
            '"name": "pay"' in "".join(lines),
        )
        output = await tree.loop(approve=None).turn(None)
        assert (sum(tree.requests), output.usage) == (7 - stored, Usage(63, 7))
        assert len(tree.paid) <= 1
        assert tree.paid or began
        assert output.text.endswith("| Quick.")


async def test_a_waiting_agent_whose_tool_was_removed_is_interrupted():
    tree = Tree()
    [call] = (await tree.loop().turn("Go")).pending
    loop = tree.loop(tools=[])
    await loop.resolve(call.id, True)
    await loop.turn(None)
    assert (outcomes(loop.history), tree.paid) == (["interrupted", "ok"], [])


async def test_a_new_prompt_withdraws_the_tree_and_tells_what_it_had_done():
    tree = Tree()
    await tree.loop().turn("Go")
    await tree.loop().turn("Never mind")
    outcome, text = results(tree.root.requests[1].messages)[0]
    assert outcome == "interrupted"
    assert "It called grandchild" in text
    assert 'pay {"amount": 5} (not_started)' in text


async def test_in_a_fork_an_unused_approval_is_asked_again_and_a_begun_call_is_interrupted(
    tmp_path,
):
    async with open_store(tmp_path / "chats.db") as store, store.open("chat") as journal:
        tree = Tree(journal, tool(sleeper([]), name="pay"))
        tree.grandchild = by_history(Call("pay"))
        [approval] = (await (loop := tree.loop()).turn("Go")).pending
        await loop.resolve(approval.id, True)
        await store.fork("chat", "approved")
        [nap] = (await loop.turn(None)).pending
        await store.fork("chat", "begun")
        assert (await store.read("approved")).pending == (approval,)
        async with store.open("begun") as copy:
            output = await tree.loop(journal=copy).turn(None)
        assert "interrupted after it began" in output.text
        assert (await store.read("chat")).pending == (nap,)


async def test_the_reader_sees_inner_work_under_its_call():
    tree, events = Tree(), []
    output = await tree.loop(on_event=events.append).turn("Go")

    def leaf(event, path=()):
        return (
            leaf(event.event, (*path, event.call_id))
            if type(event) is AgentEvent
            else (path, event)
        )

    inner = [leaf(from_dict(to_dict(event))) for event in events]
    [(path, waiting)] = [(path, event) for path, event in inner if type(event) is ToolSuspended]
    assert (*path, *waiting.call.path) == output.pending[0].path
    assert [event.text for path, event in inner if type(event) is TextDelta] == ["Quick."]
    assert not any(isinstance(event, AgentEvent) for event in output.events)


async def test_a_cancel_stops_the_tree_and_keeps_what_it_said(autojump_clock):
    tree = Tree()
    tree.grandchild = ScriptedClient(Say("I am halfway", then=Stall()))
    with trio.move_on_after(1):
        await tree.loop().turn("Go")
    loop = tree.loop()
    assert (loop.status, outcomes(loop.history)) == ("idle", ["interrupted", "ok"])
    assert "I am halfway" in results(loop.history)[0][1]


@pytest.mark.parametrize("with_journal", [False, True])
async def test_an_agent_with_a_history_of_its_own_cannot_wait(with_journal):
    paid = []

    def make():
        tools, journal = [ledger_tool(paid), sleeper([])], JsonJournal() if with_journal else None
        return BareLoop(by_history(PAY, Call("nap")), tools=tools, journal=journal)

    async def approve(call):
        return call.name != "pay" or Suspend()

    helper = agent_tool(make if with_journal else make(), name="h", description="")
    client = by_history(Call("h", {"prompt": "Go"}))
    output = await BareLoop(client, tools=[helper], approve=approve).turn("Go")
    assert (output.text.count("cannot wait"), paid) == (2, [])


async def test_each_agent_has_its_own_states_and_external_tools_can_be_answered(autojump_clock):
    tools = [remember, Tool.from_schema("browser", "", {}, None)]
    inner = by_history(Call("remember", {"item": "inner"}), Call("browser"))
    helper = agent_tool(lambda: BareLoop(inner, tools=tools), name="h", description="")
    client = by_history(Call("remember", {"item": "outer"}), Call("h", {"prompt": "Go"}))
    loop = BareLoop(client, tools=[remember, helper])
    [call] = (await loop.turn("Go")).pending
    with pytest.raises(ConfigError, match="no function to run"):
        await loop.resolve(call.id, True)
    await loop.resolve(call.id, ToolResult(call.id, "clicked"))
    assert (await loop.turn(None)).text == "Got: 1 | Got: 1 | clicked"
    assert loop.state(Todo) == Todo(["outer"])


async def test_a_long_tree_resumes_from_a_checkpoint_of_its_live_state():
    tree = Tree()
    busy = by_history(*[PAY] * 40)
    worker = agent_tool(
        lambda: BareLoop(busy, tools=[ledger_tool([], "pay")]),
        name="w",
        description="",
        inherit=False,
    )
    tree.root = by_history(Call("child", {"prompt": "Pay"}), *[Call("w", {"prompt": "Go"})] * 60)

    def make():
        loop = tree.loop()
        loop.tools.add(worker)
        return loop

    [call] = (await make().turn("Go")).pending
    records = tree.journal.load()
    last = max(n for n, record in enumerate(records) if isinstance(record, Snapshot))
    assert len(records) - last < len(records) / 2
    tree.journal = JsonJournal(tree.journal.lines[last:])
    await make().resolve(call.id, True)
    assert ((await make().turn(None)).usage, tree.paid) == (Usage(126 * 9, 126), [5])


async def test_on_a_runner_an_inner_agents_outage_puts_the_tree_aside_and_fails_nothing(tmp_path):
    tree = Tree()
    tree.grandchild = ScriptedClient(PAY, Status(503), "Paid.")
    async with (
        open_store(tmp_path / "chats.db") as store,
        open_runner(
            store, lambda journal: tree.loop(journal=journal, approve=None), retry_for=HOUR
        ) as runner,
    ):
        output = await (await runner.submit("chat", "Go")).output()
    assert output.text == "Got: Got: Paid. | Quick."
    assert (tree.paid, tree.requests) == ([5], [2, 2, 3, 1])
