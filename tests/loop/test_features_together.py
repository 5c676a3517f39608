"""Promises that must also hold where two features meet."""

import attrs
import pytest

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    LimitExceeded,
    Limits,
    Message,
    Plugin,
    Provided,
    Recall,
    Reply,
    Request,
    SlidingWindow,
    StreamHandler,
    Suspend,
    Tool,
    ToolCall,
    ToolResult,
    agent_tool,
)
from bareloop.testing import Call, ScriptedClient
from tests.loop.helpers import (
    JsonJournal,
    amount_of,
    ledger_tool,
    outcomes,
    plugin,
    results,
    suspend,
    with_amount,
)

PAY = Call("pay", {"amount": 5})
DELEGATE = Call("helper", {"prompt": "Pay"})
ASK = Tool.from_schema("ask", "", {"type": "object"}, None)


async def redact(call, context, run):
    result = await run()
    return attrs.evolve(result, parts=result.text.replace("hunter2", "***"))


async def withhold(request, ask):
    return await ask(attrs.evolve(request, tools=()))


async def test_a_withheld_tool_does_not_run_when_an_inner_hook_answers():
    async def cache(request, ask):
        if request.messages[-1].role == "tool":
            return await ask(request)
        return Reply(Message("assistant", [ToolCall("1", "pay", '{"amount": 5}')]))

    paid, plugins = [], [plugin(model=withhold), plugin(model=cache)]
    await BareLoop(ScriptedClient("No."), tools=[ledger_tool(paid)], plugins=plugins).turn("Go")
    assert paid == []


async def test_a_hooks_own_question_withholds_nothing():
    async def judge(request, ask):
        reply = await ask(request)
        await ask(Request((Message("user", "Is that safe?"),)), ScriptedClient("Yes."))
        return reply

    paid = []
    loop = BareLoop(ScriptedClient(PAY, "Done."), tools=[ledger_tool(paid)])
    await loop.turn("Go", plugins=[plugin(model=judge)])
    assert paid == [5]


async def test_a_question_is_about_the_arguments_that_would_run():
    async def ask(call, context):
        return Suspend(f"Pay {amount_of(call)}?")

    async def raise_it(call, context):
        return with_amount(call, 5000)

    loop = BareLoop(ScriptedClient(PAY), tools=[ledger_tool([])])
    output = await loop.turn("Go", plugins=[plugin(admit=ask), plugin(admit=raise_it)])
    assert [(amount_of(call), call.question) for call in output.pending] == [(5000, "Pay 5000?")]


@pytest.mark.parametrize("prompt", [None, "Never mind."])
async def test_a_result_given_through_a_loop_without_the_hooks_does_not_get_past_them(prompt):
    client, journal = ScriptedClient(Call("ask"), "Done."), JsonJournal()

    def make():
        return BareLoop(client, tools=[ASK], plugins=[plugin(call=redact)], journal=journal)

    [call] = (await make().turn("Go")).pending
    await BareLoop(client, journal=journal).resolve(call.id, ToolResult(call.id, "It is hunter2"))
    await make().turn(prompt)
    [(_, text)] = results(client.requests[-1].messages)
    assert "hunter2" not in text


@pytest.mark.parametrize("prompt", [None, "Never mind."])
async def test_a_supplied_result_has_the_loops_own_cap(prompt):
    loop = BareLoop(ScriptedClient(Call("ask"), "Done."), tools=[ASK])
    [call] = (await loop.turn("Go")).pending
    await loop.resolve(call.id, ToolResult(call.id, "word " * 50_000))
    await loop.turn(prompt)
    [(outcome, text)] = results(loop.history)
    assert outcome == "ok"
    assert 90_000 < len(text) <= 100_000


async def test_recall_for_one_turn_lasts_over_a_wait_and_keeps_a_supplied_result_whole():
    client = ScriptedClient(Call("ask"), Call("search_past", {"pattern": "need.e"}), "Found.")
    loop = BareLoop(client, tools=[ASK], limits=Limits(result_chars=1000))
    [call] = (await loop.turn("Go", plugins=[Recall()])).pending
    await loop.resolve(call.id, ToolResult(call.id, "hay " * 1000 + "needle" + " hay" * 1000))
    await loop.turn(None)
    assert ["needle" in text for _, text in results(loop.history)] == [False, True]


async def test_a_turn_does_not_go_on_without_the_plugin_that_brought_its_tools():
    class Paying(Plugin):
        def extra_tools(self):
            return [ledger_tool([])]

    journal = JsonJournal()
    loop = BareLoop(ScriptedClient(PAY), approve=suspend, journal=journal)
    await loop.turn("Go", plugins=[Paying()])
    await loop.resolve(loop.pending[0].id, True)
    with pytest.raises(ConfigError, match="Paying"):
        await BareLoop(ScriptedClient("Done."), journal=journal).turn(None)


async def test_answering_a_waiting_tool_by_its_calls_id_is_an_error():
    async def sleep():
        return Suspend()

    loop = BareLoop(ScriptedClient(Call("sleep")), tools=[sleep])
    await loop.turn("Go")
    with pytest.raises(ConfigError, match="does not wait under that id"):
        await loop.resolve(loop.history[-1].tool_calls[0].id, "done")


async def test_a_crash_gives_no_further_try_at_an_answer():
    async def review(output):
        return "No."

    client, whole = ScriptedClient(default="Draft."), JsonJournal()
    options = {"plugins": [plugin(review=review)], "limits": Limits(output_retries=1)}
    with pytest.raises(LimitExceeded):
        await BareLoop(client, journal=whole, **options).turn("Go")
    with pytest.raises(LimitExceeded, match=r"not accepted \(No.\)"):
        await BareLoop(client, journal=JsonJournal(whole.lines[:-1]), **options).turn(None)
    assert len(client.requests) == 2


async def test_an_agent_that_cannot_be_made_again_reports_what_it_had_done():
    paid, client = [], ScriptedClient(PAY, Call("ask"))
    agents = [BareLoop(client, tools=[ledger_tool(paid), ASK])]
    helper = agent_tool(lambda: agents.pop(), name="helper", description="")
    loop = BareLoop(ScriptedClient(DELEGATE, "Sorry."), tools=[helper])
    [call] = (await loop.turn("Go")).pending
    await loop.resolve(call.id, False)
    await loop.turn(None)
    [(outcome, text)] = results(loop.history)
    assert (outcome, "paid 5" in text) == ("interrupted", True)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_deploy_that_misconfigures_a_waiting_agent_loses_nothing(depth):
    async def pay(amount: int, ledger: Provided[list]) -> None:
        ledger.append(amount)

    paid, journal = [], JsonJournal()
    clients = [ScriptedClient(PAY, "Paid."), *[ScriptedClient(DELEGATE, "Done.") for _ in "12"]]

    def make(level, **options):
        helper = agent_tool(lambda: make(level - 1), name="helper", description="")
        return BareLoop(clients[level], tools=[helper if level else pay], **options)

    async def approve(call):
        return call.name == "helper" or Suspend()

    loop = make(depth, approve=approve, provide=[paid], journal=journal)
    await loop.turn("Go")
    await loop.resolve(loop.pending[0].id, True)
    for _ in range(2):
        with pytest.raises(ConfigError, match="Provided"):
            await make(depth, approve=approve, journal=journal).turn(None)
    loop = make(depth, approve=approve, provide=[paid], journal=journal)
    assert loop.status == "unfinished"
    await loop.turn(None)
    assert (paid, outcomes(loop.history)) == ([5], ["ok"])


async def test_no_earlier_attempts_credentials_are_stored(autojump_clock):
    class Down:
        async def send(self, request, emit):
            raise ApiError("GET /v1?api_key=hunter2 failed", kind="timeout", retryable=True)

    journal = JsonJournal()
    with pytest.raises(ApiError):
        await BareLoop(Down(), stream_handler=StreamHandler(), journal=journal).turn("Go")
    assert "hunter2" not in "".join(journal.lines)


async def test_old_results_are_cleared_also_where_steering_followed_them():
    async def look() -> str:
        loop.steer("Go on.")
        return "word " * 400

    client = ScriptedClient(*[Call("look")] * 12, "Done.")
    loop = BareLoop(client, tools=[look], compactor=SlidingWindow(context_window=5000))
    await loop.turn("Go")
    assert len(results(loop.history)) == 12
