"""A turn is one thing from its prompt to its answer, whatever waits and restarts come between."""

import contextlib
import functools
import itertools
import random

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
    Plugin,
    SessionError,
    SlidingWindow,
    StreamHandler,
    Summarizer,
    Suspend,
    ToolContext,
    Usage,
    agent_tool,
    tool,
)
from bareloop.conversation.records import usage_of
from bareloop.testing import Call, Cut, Say, ScriptedClient, Status
from tests.loop.helpers import (
    JsonJournal,
    amount_of,
    crashed,
    ledger_tool,
    plugin,
    results,
    suspend,
    with_amount,
)

PAY = Say(Call("pay", {"amount": 5}), usage=Usage(90, 10))


async def approve_until_it_ends(make, prompt="Go", **options):
    output = await make().turn(prompt, **options)
    for _ in range(20):
        for call in output.pending:
            await make().resolve(call.id, True)
        if output.pending:
            output = await make().turn(None)
    return output


@pytest.mark.parametrize(
    ("limits", "payments"), [(Limits(rounds=3), 3), (Limits(repeats=2), 3), (Limits(tokens=400), 4)]
)
@pytest.mark.parametrize("compactor", [None, SlidingWindow(context_window=40)])
async def test_limits_count_over_waits_restarts_and_compactions(limits, payments, compactor):
    paid, journal = [], JsonJournal()
    client = ScriptedClient(default=PAY)
    options = {"approve": suspend, "limits": limits, "journal": journal, "compactor": compactor}

    def make():
        return BareLoop(client, tools=[ledger_tool(paid)], **options)

    with pytest.raises(LimitExceeded):
        await approve_until_it_ends(make)
    assert len(paid) == payments
    assert (compactor is not None) == ('"compacted"' in "".join(journal.lines))
    assert (await make().turn(None)).usage == Usage(90, 10)  # After a limit, it counts afresh.


async def test_the_id_rounds_usage_and_metadata_go_on():
    seen, journal = [], JsonJournal()

    def pay(amount: int, context: ToolContext) -> None:
        seen.append((context.turn_id, context.round, context.metadata))

    async def model(request, ask):
        assert ask.metadata == {"tenant": "ann"}
        return await ask(request)

    client = ScriptedClient(PAY, PAY, Say("Done.", usage=Usage(90, 10)))
    options = {"approve": suspend, "journal": journal, "plugins": [plugin(model=model)]}
    output = await approve_until_it_ends(
        lambda: BareLoop(client, tools=[pay], **options),
        turn_id="t",
        metadata={"tenant": "ann"},
        tool_choice="required",
    )
    assert seen == [("t", 1, {"tenant": "ann"}), ("t", 2, {"tenant": "ann"})]
    assert (output.usage, output.metadata) == (Usage(270, 30), {"tenant": "ann"})
    assert [request.tool_choice for request in client.requests] == ["required", "auto", "auto"]


@pytest.mark.parametrize("metadata", [{"a": {1}}, {"a": "x" * 1_000_000}, {1: 2}, [], {"a": 1e999}])
async def test_bad_metadata_is_refused_before_anything_is_stored(metadata):
    loop = BareLoop(ScriptedClient())
    with pytest.raises(ConfigError, match="metadata"):
        await loop.turn("Go", metadata=metadata)
    assert loop.history == ()


async def test_the_timeout_counts_work_and_not_waiting(autojump_clock):
    paid, journal, client = [], JsonJournal(), ScriptedClient(default=PAY)

    async def pay(amount: int) -> None:
        await trio.sleep(4)
        paid.append(amount)

    def make():
        autojump_clock.jump(86_400)
        return BareLoop(client, tools=[pay], approve=suspend, journal=journal)

    with pytest.raises(LimitExceeded, match="over 10 s"):
        await approve_until_it_ends(make, timeout=10)
    assert len(paid) == 2


async def test_the_time_that_a_crashed_process_was_down_does_not_count(autojump_clock):
    journal, tools = JsonJournal(), [ledger_tool([])]
    await BareLoop(ScriptedClient(PAY, "Done."), tools=tools, journal=journal).turn(
        "Go", timeout=10
    )
    await trio.sleep(3600)
    loop = BareLoop(ScriptedClient("Done."), tools=tools, journal=crashed(journal, "call_started"))
    assert (await loop.turn(None)).text == "Done."


@pytest.mark.parametrize("kind", ["made for the call", "ready-made", "with a journal"])
async def test_the_token_limit_spans_inner_agents(kind):
    paid, inner = [], ScriptedClient(default=PAY)

    def make():
        journal = JsonJournal() if kind == "with a journal" else None
        return BareLoop(inner, tools=[ledger_tool(paid)], journal=journal)

    helper = agent_tool(make() if kind == "ready-made" else make, name="helper", description="")
    client = ScriptedClient(Say(Call("helper", {"prompt": "Pay"}), usage=Usage(90, 10)))
    loop = BareLoop(client, tools=[helper], limits=Limits(tokens=1000))
    with pytest.raises(LimitExceeded) as caught:
        await loop.turn("Go")
    assert (caught.value.output.usage, len(inner.requests)) == (Usage(900, 100), 9)
    [(outcome, text)] = results(loop.history)
    assert (outcome, text.count("paid 5")) == ("interrupted", 9)


async def test_an_agent_that_hits_its_own_limit_reports_what_it_did():
    def make():
        client = ScriptedClient(default=Say("Paying.", Call("pay", {"amount": 5})))
        return BareLoop(client, tools=[ledger_tool([])], limits=Limits(rounds=3))

    client = ScriptedClient(Call("helper", {"prompt": "Pay"}), "Done.")
    output = await BareLoop(client, tools=[agent_tool(make, name="helper", description="")]).turn(
        "Go"
    )
    [(outcome, text)] = results(output.messages)
    assert (outcome, text.count("paid 5"), text.count("Paying.")) == ("interrupted", 3, 3)
    assert "Limits.rounds is 3" in text


async def test_retries_do_not_run_past_the_token_limit(autojump_clock):
    client = ScriptedClient(default=Say("Half", then=Cut(), usage=Usage(600, 0)))
    loop = BareLoop(client, stream_handler=StreamHandler(), limits=Limits(tokens=1000))
    with pytest.raises(LimitExceeded):
        await loop.turn("Go")
    assert len(client.requests) == 2


async def test_the_journal_has_times_failed_attempts_setups_and_who_answered(autojump_clock):
    journal, client = JsonJournal(), ScriptedClient(Status(500), PAY, "Done.")
    loop = BareLoop(
        client,
        system="One.",
        tools=[ledger_tool([])],
        approve=suspend,
        stream_handler=StreamHandler(),
        journal=journal,
    )
    await loop.turn("Go")
    await trio.sleep(3600)
    await loop.resolve(loop.pending[0].id, True, by="ann")
    loop.system = "Two."
    await loop.turn(None)
    records = journal.load()
    named = {type(record).__name__: record for record in records}
    assert (named["AttemptFailed"].error.status, named["CallResolved"].by) == (500, "ann")
    setups = [record.changes for record in records if hasattr(record, "changes")]
    assert [list(each) for each in setups] == [["model", "system", "tools"], ["system"]]
    assert (named["CallResolved"].at - named["CallSuspended"].at).total_seconds() == 3600
    assert all(record.at.tzinfo for record in records)


async def test_tools_that_a_hook_withholds_do_not_count_against_the_window():
    async def model(request, ask):
        return await ask(attrs.evolve(request, tools=request.tools[:1]))

    tools = [tool(lambda: None, name=f"t{n}", description="word " * 100) for n in range(50)]
    client, journal = ScriptedClient(default="Fine."), JsonJournal()
    options = {"compactor": Summarizer(context_window=4000), "plugins": [plugin(model=model)]}
    for _ in range(10):
        await BareLoop(client, tools=tools, journal=journal, **options).turn("Hello")
    assert len(client.requests) == 10


# Random turns, against a ledger of effects


class Crash(SessionError):
    def __init__(self):
        super().__init__("the process died", kind="store")


class MortalJournal:
    """It refuses every write after the first few, as if its process had died."""

    session_id = "chat"

    def __init__(self):
        self.records, self.writes_left = [], 0

    def load(self):
        return self.records

    async def append(self, records):
        await trio.lowlevel.checkpoint()
        self.writes_left -= 1
        if self.writes_left < 0:
            raise Crash
        self.records += records


class World:
    """A random model, random guards that note what they consent to, and a ledger."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.limits = Limits(
            rounds=self.random.randint(2, 6), tokens=self.random.randint(3, 30) * 100
        )
        self.journal = MortalJournal()
        self.serials = itertools.count()
        self.consents = {name: set() for name in ("turn", "loop", "approver")}
        self.paid = []
        self.asked_past_limit = False
        self.tools = [[ledger_tool(self.paid)] for _ in range(3)]
        for depth in 0, 1:
            make = functools.partial(self.loop, depth + 1)
            self.tools[depth].append(agent_tool(make, name="helper", description=""))

    def stored_tokens(self):
        return sum(usage_of(record).output_tokens for record in self.journal.records) * 10

    async def reply(self, request):
        # Every reply that is stored was counted, so none may be asked for past the limit.
        self.asked_past_limit |= self.stored_tokens() >= self.limits.tokens
        await trio.sleep(self.random.random())
        names = [spec.name for spec in request.tools]
        calls = [
            Call(name, {"amount": next(self.serials) * 1000} if name == "pay" else {"prompt": "Go"})
            for name in self.random.choices(names, k=self.random.choice([0, 1, 1, 2, 3]))
        ]
        return Say(*calls or ["Done."], usage=Usage(90, 10))

    def decide(self, guard, call):
        if call.name != "pay":
            return self.random.choice([True, True, True, Suspend()])
        amount = amount_of(call)
        answer = self.random.choice([True] * 6 + [False, Suspend(), Suspend(), "edit"])
        if answer == "edit":
            answer = with_amount(call, amount := amount + self.random.randint(1, 40))
        # An approver that suspends has not consented yet, but a hook leaves it to the approver.
        if answer is not False and not (guard == "approver" and answer == Suspend()):
            self.consents[guard].add(amount)
        return answer

    def guard(self, name):
        class Guard(Plugin):
            async def admit(_, call, context):
                return self.decide(name, call)

        Guard.__name__ = name
        return Guard()

    def loop(self, depth=0, **options):
        return BareLoop(ScriptedClient(default=self.reply), tools=self.tools[depth], **options)

    def restart(self):
        async def approve(call):
            return self.decide("approver", call)

        self.journal.writes_left = self.random.choice([2, 5, 10, 1000])
        plugins = [self.guard("loop")]
        return self.loop(approve=approve, plugins=plugins, limits=self.limits, journal=self.journal)

    async def answer(self, loop, call):
        answer = self.random.choice([True, True, False, "edit" if call.name == "pay" else True])
        if answer == "edit":
            answer = with_amount(call, amount_of(call) + self.random.randint(1, 40))
        if call.name == "pay" and answer is not False:
            self.consents["approver"].add(amount_of(call if answer is True else answer))
        assert await loop.resolve(call.id, answer or Deny())


async def test_no_call_runs_without_consent_and_no_limit_is_passed(autojump_clock, caplog):
    caplog.set_level("CRITICAL", "bareloop")  # Each crash would have its tracebacks formatted.
    payments = inner_waits = 0
    for seed in range(30):
        world = World(seed)
        for _ in range(300):
            loop = world.restart()
            if loop.history and loop.status == "idle":
                break
            with contextlib.suppress(Crash, LimitExceeded, ApiError):
                for call in loop.pending:
                    inner_waits += bool(call.agent)
                    await world.answer(loop, call)
                await loop.turn(None if loop.history else "Go", plugins=[world.guard("turn")])
        else:
            pytest.fail(f"seed {seed} never ended")
        for guard, amounts in world.consents.items():
            assert set(world.paid) <= amounts, (seed, guard)
        assert len({amount // 1000 for amount in world.paid}) == len(world.paid), seed
        assert sum(message.role == "assistant" for message in loop.history) <= world.limits.rounds
        assert not world.asked_past_limit, seed
        payments += len(world.paid)
    assert payments > 30
    assert inner_waits > 15
