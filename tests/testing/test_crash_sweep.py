"""The crash sweep passes sound agents, and finds effects that are lost or doubled."""

import itertools
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    Deny,
    Message,
    StreamHandler,
    Summarizer,
    Suspend,
    Tool,
    ToolContext,
    agent_tool,
    tool,
)
from bareloop.testing import (
    BrokenPromise,
    Call,
    Cut,
    Say,
    ScriptedClient,
    Stall,
    Status,
    crash_sweep,
    open_fault_server,
)
from tests.loop.helpers import JsonJournal, ledger_tool, results, suspend

PAY = Call("pay", {"amount": 5})


def paying(pay, **options):
    return lambda: BareLoop(ScriptedClient(PAY, "Paid."), tools=[pay], **options)


def keyed_tool(payments):
    @tool(on_crash="retry")
    async def pay(amount: int, context: ToolContext) -> None:
        payments[context.key] = amount

    return pay


async def caught(scenario, promise, complaint, **options):
    with pytest.raises(BrokenPromise, match=complaint) as caught:
        await crash_sweep(scenario, "Go", **options)
    assert caught.value.promise == promise
    return caught.value


async def test_a_tool_that_uses_its_key_passes_at_every_write(caplog):
    payments, journal = {}, JsonJournal()
    await paying(keyed_tool({}), journal=journal)().turn("Go")
    report = await crash_sweep(paying(keyed_tool(payments)), "Go", effects=payments)
    every_write = tuple(range(1, len(journal.writes) + 1))
    assert report.crashes == {"before": every_write, "after": every_write}
    assert not (report.interrupted or caplog.records)


async def test_a_retried_tool_that_ignores_its_key_and_how_to_rerun_that():
    paid = []
    scenario = paying(ledger_tool(paid, on_crash="retry"))
    complaint = r"before write 4 \(CallFinished\): the effect 5 happened 2 times, not 1"
    error = await caught(scenario, "once", complaint, effects=paid)
    assert "ways=['before'], writes=[4]" in str(error)
    again = await caught(scenario, "once", complaint, effects=paid, ways=["before"], writes=[4])
    assert str(again) == str(error)
    await crash_sweep(scenario, "Go", effects=paid, ways=["after"], writes=[4])


async def test_the_same_in_an_agent_that_inherits_nothing():
    paid = []
    make = paying(ledger_tool(paid, on_crash="retry"))
    helper = agent_tool(make, name="helper", description="", inherit=False)

    def scenario():
        return BareLoop(ScriptedClient(Call("helper", {"prompt": "Pay"}), "Done."), tools=[helper])

    await caught(scenario, "once", "happened 2 times", effects=paid)


async def test_a_tool_without_a_retry_may_be_interrupted_and_the_report_says_so():
    paid = []
    report = await crash_sweep(paying(ledger_tool(paid)), "Go", effects=paid)
    assert report.interrupted == {"pay"}


async def test_a_model_that_pays_again_after_an_interrupted_call():
    paid = []

    def insist(request):
        return "Paid." if ("ok", "paid 5") in results(request.messages) else PAY

    def scenario():
        return BareLoop(ScriptedClient(default=insist), tools=[ledger_tool(paid)])

    await caught(scenario, "once", "happened 2 times", effects=paid)


async def test_an_effect_that_is_lost_with_the_memory_of_its_process():
    sent = []

    def make_loop(journal):
        outbox = []

        @tool(on_crash="retry")
        async def draft(text: str) -> None:
            outbox.append(text)

        @tool(on_crash="retry")
        async def send() -> None:
            sent.extend(outbox)

        client = ScriptedClient(Call("draft", {"text": "Hi"}), Call("send"), "Sent.")
        return BareLoop(client, tools=[draft, send], journal=journal)

    await caught(make_loop, "kept", "the effect 'Hi' happened 0 times, not 1", effects=sent)


async def test_a_stored_reply_that_is_asked_for_again():
    class Forgetful(JsonJournal):
        def load(self):
            return super().load()[: self.writes[0] if self.writes else 0]

    def scenario():
        return BareLoop(ScriptedClient(default="Hello."), journal=Forgetful())

    await caught(scenario, "remembered", "round 1 was stored, and was asked for again")


async def test_waits_are_answered_and_deadlines_reached_on_a_real_clock():
    woken = {}

    @tool(on_crash="retry")
    async def wait(days: int, context: ToolContext):
        if not context.wake:
            return Suspend(until=timedelta(days=days) if days else None)
        woken[context.key] = days, context.wake.answer

    def scenario():
        calls = Call("wait", {"days": 30}), Call("wait", {"days": 0}), Call("browser")
        tools = [wait, Tool.from_schema("browser", "", {}, None)]
        return BareLoop(ScriptedClient(Say(*calls), "Done."), tools=tools, approve=suspend)

    await crash_sweep(scenario, "Go", effects=woken)
    assert set(woken.values()) == {(30, None), (0, True)}


@pytest.mark.parametrize("answer", [Deny(), None])
async def test_the_answers_can_be_chosen(answer):
    paid, asked = [], set()

    def decide(call):
        asked.add(call.name)
        return answer

    await crash_sweep(paying(ledger_tool(paid), approve=suspend), "Go", answer=decide)
    assert (paid, asked) == ([], {"pay"})


async def test_a_script_needs_no_steps_for_what_a_crash_repeats(autojump_clock):
    payments = {}
    past = [Message(role, f"{role} {n} " * 60) for n in range(3) for role in ("user", "assistant")]

    @asynccontextmanager
    async def scenario():
        slow = ScriptedClient(Say("Hm", then=Stall()), Say("Slow ", "work.", gap=1))
        quick = ScriptedClient(Say("Pay", then=Cut()), PAY, "Paid.")
        handler = StreamHandler()

        def agent(name, client):
            def make():
                return BareLoop(client, tools=[keyed_tool(payments)], stream_handler=handler)

            return agent_tool(make, name=name, description="")

        calls = Call("slow", {"prompt": "Go"}), Call("quick", {"prompt": "Go"})
        loop = BareLoop(
            ScriptedClient(Say(*calls), "Done."),
            tools=[agent("slow", slow), agent("quick", quick)],
            history=past,
            compactor=Summarizer(context_window=900, client=ScriptedClient(default="They talked.")),
        )
        yield loop
        assert "They talked." in loop.history[0].text
        assert results(loop.history) == [("ok", "Slow work."), ("ok", "Paid.")]

    assert (await crash_sweep(scenario, "Go", effects=payments)).runs > 20


async def test_a_real_client_is_asked_once_for_each_reply():
    payments = {}

    @asynccontextmanager
    async def scenario():
        async with open_fault_server(PAY, "Paid.") as server, server.client() as client:
            yield BareLoop(client, tools=[keyed_tool(payments)])
        assert (len(server.requests), server.violations) == (2, [])

    def take():
        return [payments.pop(key) for key in list(payments)]

    assert (await crash_sweep(scenario, "Go", effects=take)).runs > 10


async def test_the_scenarios_own_assertion_says_which_run_failed():
    runs = itertools.count()

    @asynccontextmanager
    async def scenario():
        yield BareLoop(ScriptedClient("Hello."))
        assert next(runs) < 2

    with pytest.raises(AssertionError, match=r"ways=\['after'\], writes=\[1\]"):
        await crash_sweep(scenario, "Go")


async def test_a_turn_that_fails_is_swept_only_on_request():
    def scenario():
        return BareLoop(ScriptedClient(Status(500)))

    with pytest.raises(ApiError, match="pass raises="):
        await crash_sweep(scenario, "Go")
    assert (await crash_sweep(scenario, "Go", raises=ApiError)).runs > 4


async def test_a_turn_that_cannot_go_on_after_the_restart():
    entered = set()

    @tool(on_crash="retry")
    async def pay(amount: int, context: ToolContext) -> None:
        if context.key in entered:
            await trio.sleep_forever()
        entered.add(context.key)

    await caught(paying(pay), "ends", "still waits for .*'tool pay'", effects=[], timeout=2)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"scenario": BareLoop(ScriptedClient())}, "a function that makes"),
        ({"scenario": lambda journal: BareLoop(ScriptedClient())}, "journal=journal"),
        ({"scenario": paying(keyed_tool({}))}, "enter pay again.*pass effects="),
        ({"prompt": " "}, "prompt is empty"),
        ({"effects": 5}, "a list, a dict or a function"),
        ({"answer": True}, "a function of the pending call"),
        ({"ways": ["cancel"]}, "ways must be"),
        ({"writes": [0]}, "at least 1"),
        ({"writes": [10_000]}, "nothing crashed"),
        ({"scenario": lambda: BareLoop(ScriptedClient(Stall())), "timeout": 0.05}, "end by itself"),
    ],
)
async def test_mistakes_are_explained(changes, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await crash_sweep(**{"scenario": paying(ledger_tool([])), "prompt": "Go", **changes})
