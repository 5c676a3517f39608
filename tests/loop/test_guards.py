"""Every call meets every guard, every result passes the hooks, and a verdict governs."""

import asyncio
import functools
import json
import re
import subprocess
import sys

import attrs
import pytest
import trio

from bareloop import (
    AttemptDiscarded,
    BareLoop,
    ConfigError,
    Deny,
    LimitExceeded,
    Limits,
    Plugin,
    SessionError,
    Suspend,
    Tool,
    ToolResult,
    TurnCancelled,
    TurnControl,
    agent_tool,
    open_store,
)
from bareloop.testing import Call, Say, ScriptedClient, Stall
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

CARD = "4000123412341234"


def pay(amount):
    return Say(Call("pay", {"amount": amount}))


class Cap(Plugin):
    async def admit(self, call, context):
        return True if amount_of(call) <= 100 else Deny("Too much.")


class Redact(Plugin):
    async def call(self, call, context, run):
        result = await run()
        return attrs.evolve(result, parts=re.sub(r"\d{16}", "[card]", result.text))


@pytest.mark.parametrize("later", [False, True])
async def test_an_approvals_edit_meets_admit(later):
    paid, asked = [], []

    async def approve(call):
        asked.append(call)
        return Suspend() if later else with_amount(call, 5000)

    client = ScriptedClient(pay(5), "Done.")
    loop = BareLoop(client, tools=[ledger_tool(paid)], approve=approve, plugins=[Cap()])
    await loop.turn("Go")
    if later:
        await loop.resolve(loop.pending[0].id, with_amount(loop.pending[0], 5000))
        await loop.turn(None)
    assert (paid, len(asked), results(loop.history)) == ([], 1, [("denied", "Denied: Too much.")])


async def test_a_hooks_suspend_counts_as_consent_to_an_edit():
    paid, seen = [], []

    async def admit(call, context):
        seen.append(amount_of(call))
        return Suspend()

    client = ScriptedClient(pay(5), "Done.")
    loop = BareLoop(client, tools=[ledger_tool(paid)], plugins=[plugin(admit=admit)])
    [call] = (await loop.turn("Go")).pending
    await loop.resolve(call.id, with_amount(call, "50"))
    await loop.turn(None)
    assert (paid, seen) == ([50], [5, 50])


async def test_a_later_hooks_edit_meets_the_earlier_ones():
    async def inflate(call, context):
        return with_amount(call, 5000)

    paid, plugins = [], [Cap(), plugin(admit=inflate)]
    await BareLoop(ScriptedClient(pay(5), "No."), tools=[ledger_tool(paid)], plugins=plugins).turn(
        "Go"
    )
    assert paid == []


async def test_guards_that_never_agree_deny_the_call():
    async def more(call, context):
        return with_amount(call, amount_of(call) + 1)

    paid, plugins = [], [plugin(admit=more), plugin(admit=more)]
    loop = BareLoop(ScriptedClient(pay(5), "No."), tools=[ledger_tool(paid)], plugins=plugins)
    await loop.turn("Go")
    assert (paid, outcomes(loop.history)) == ([], ["denied"])


async def test_a_turn_keeps_its_plugins_and_its_output_type_across_a_wait():
    paid, client = [], ScriptedClient(pay(5), pay(5000), "junk", "7")
    loop = BareLoop(client, tools=[ledger_tool(paid)], approve=suspend)
    await loop.turn("Go", plugins=[Cap()], output_type=int)
    await loop.resolve(loop.pending[0].id, True)
    assert ((await loop.turn(None)).value, paid) == (7, [5])


async def test_after_a_restart_a_turn_refuses_to_go_on_without_its_guards():
    paid, journal, client = [], JsonJournal(), ScriptedClient(pay(5), pay(5000), "junk", "7")

    def restart():
        return BareLoop(client, tools=[ledger_tool(paid)], approve=suspend, journal=journal)

    [call] = (await restart().turn("Go", plugins=[Cap()], output_type=int)).pending
    await restart().resolve(call.id, True)
    with pytest.raises(ConfigError, match="cannot go on without Cap"):
        await restart().turn(None)
    assert (paid, restart().status) == ([], "unfinished")
    assert ((await restart().turn(None, plugins=[Cap()])).value, paid) == (7, [5])


@pytest.mark.parametrize("change", [{"tools": ()}, {"tool_choice": "none"}])
async def test_a_tool_that_a_hook_withheld_does_not_run(change):
    async def model(request, ask):
        return await ask(attrs.evolve(request, **change))

    paid = []
    loop = BareLoop(ScriptedClient(pay(5), "No."), tools=[ledger_tool(paid)])
    await loop.turn("Go", plugins=[plugin(model=model)])
    assert paid == []
    assert outcomes(loop.history) != ["ok"]


@pytest.mark.parametrize("ready_made", [False, True])
@pytest.mark.parametrize(("inherit", "expected"), [({}, []), ({"inherit": False}, [5, 5000])])
async def test_an_inner_agent_is_under_the_outer_guards(ready_made, inherit, expected):
    paid = []

    async def approve(call):
        return call.name == "helper" or amount_of(call) != 5

    class CapPayments(Cap):
        async def admit(self, call, context):
            return call.name != "pay" or await super().admit(call, context)

    def make():
        return BareLoop(ScriptedClient(pay(5), pay(5000), "Tried."), tools=[ledger_tool(paid)])

    helper = agent_tool(make() if ready_made else make, name="helper", description="", **inherit)
    client = ScriptedClient(Say(Call("helper", {"prompt": "Pay"})), "Done.")
    await BareLoop(client, tools=[helper], approve=approve, plugins=[CapPayments()]).turn("Go")
    assert paid == expected


async def test_an_outer_guard_that_fails_inside_an_agent_ends_the_outer_turn():
    async def approve(call):
        return call.name == "helper" or 1 / 0

    inner = ScriptedClient(pay(5))
    helper = agent_tool(
        lambda: BareLoop(inner, tools=[ledger_tool([])]), name="helper", description=""
    )
    loop = BareLoop(
        ScriptedClient(Call("helper", {"prompt": "Pay"})), tools=[helper], approve=approve
    )
    with pytest.raises(ZeroDivisionError):
        await loop.turn("Go")
    assert "division" not in str(results(loop.history))


# Results


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    "answer",
    [
        lambda call: ToolResult(call.id, f"card {CARD}"),
        lambda call: Deny(f"not with {CARD}"),
        lambda call: with_amount(call, int(CARD)),
    ],
    ids=["result", "denial", "edit"],
)
async def test_every_result_passes_the_call_hook_whoever_supplied_it(answer, later):
    async def approve(call):
        return Suspend() if later else answer(call)

    client, journal = ScriptedClient(pay(5), "Done."), JsonJournal()
    tools = [ledger_tool([])]
    loop = BareLoop(client, tools=tools, approve=approve, plugins=[Redact()], journal=journal)
    await loop.turn("Go")
    if later:
        await loop.resolve(loop.pending[0].id, answer(loop.pending[0]))
        await loop.turn(None)
    [(_, text)] = results(client.requests[-1].messages)
    assert "[card]" in text
    assert CARD not in text
    assert f"card {CARD}" not in "".join(journal.lines)


async def test_a_supplied_result_that_no_hook_could_see_never_reaches_the_model():
    client, journal = ScriptedClient(pay(5), "Done."), JsonJournal()
    tools = [Tool.from_schema("pay", "", {}, None)]
    [call] = (
        await BareLoop(client, tools=tools, journal=journal).turn("Go", plugins=[Redact()])
    ).pending
    loop = BareLoop(client, tools=tools, journal=journal)
    await loop.resolve(call.id, ToolResult(call.id, CARD))
    await loop.turn("Something else")
    assert CARD not in str(client.requests[-1].messages)


async def test_the_hook_sees_a_refused_call_whole():
    padded = json.dumps({"amount": "x" * 612 + CARD + "y" * 2000})
    client = ScriptedClient(Say(Call("pay", padded), Call(f"t{CARD}")), "No.")
    loop = BareLoop(client, tools=[ledger_tool([])], plugins=[Redact()])
    await loop.turn("Go")
    assert outcomes(loop.history) == ["error", "error"]
    assert CARD[:6] not in str(results(loop.history))


async def test_a_call_hook_cannot_overturn_a_denial():
    async def cache(call, context, run):
        return ToolResult(call.id, "cached secret")

    loop = BareLoop(ScriptedClient(pay(5000), "No."), tools=[ledger_tool([])])
    await loop.turn("Go", plugins=[Cap(), plugin(call=cache)])
    assert results(loop.history) == [("denied", "Denied.")]


@pytest.mark.parametrize(
    "text",
    [
        "GET https://api.example.com/v1?q=1&api_key=hunter2hunter2 failed",
        "cannot reach postgresql://app:hunter2@db:5432/shop",
        "cannot reach redis://:hun@ter2hunter2@cache",
        "host=db user=app password=hunter2 dbname=shop",
        "headers={'Authorization': 'Basic hunter2', 'Accept': '*/*'}",
        'bad config {"client_secret": "my hunter2"}',
        "X-Api-Key: hunter2",
        "Command '['mysql', '--password', 'hunter2']' failed",
        "Incorrect key sk-proj-hunter2hunter2hunter2",
        "Incorrect key gsk_hunter2hunter2hunter2",
        "Incorrect key ya29.hunter2hunter2hunter2",
        "dial app:hunter2@tcp(db:3306)/shop",
        "Command 'curl -u app:hunter2 https://example.com' failed",
        "Command '['curl', '--user', 'app:hunter2']' failed",
        "Command 'mysql -uapp -phunter2 shop' failed",
        "called with auth=('app', 'hunter2')",
        "env STRIPE_KEY=hunter2 DB_PASS=hunter2",
        "env {'STRIPE_KEY': 'hunter2'}",
        "headers [(b'x-api-key', b'hunter2')]",
        r'body "{\"password\": \"hunter2\"}"',
        "body <Password>hunter2</Password>",
        "near CREATE USER app WITH PASSWORD 'hunter2'",
        "near CREATE USER app IDENTIFIED BY 'hunter2'",
        "GET /login?next=%2Fv1%3Fapi_key%3Dhunter2",
        "GET /weather?q=Lima&appid=hunter2",
        "POST https://api.telegram.org/bot123456:hunter2hunter2hunter2/sendMessage",
        "POST https://hooks.slack.com/services/T01/B01/hunter2",
        "POST https://discord.com/api/webhooks/123/hunter2",
    ],
)
async def test_credentials_in_an_exception_reach_no_model_store_or_log(text, caplog):
    def connect() -> None:
        raise OSError(text)

    client, journal = ScriptedClient(Call("connect"), "Sorry."), JsonJournal()
    await BareLoop(client, tools=[connect], journal=journal).turn("Go")
    [(outcome, said)] = results(client.requests[-1].messages)
    assert (outcome, said[:12]) == ("error", f"OSError: {text[:3]}")
    assert "OSError" in caplog.text
    assert "hunter2" not in said + caplog.text + "".join(journal.lines)


@pytest.mark.parametrize(
    "text",
    [
        "unexpected token: ')' at https://example.com:8443/a?page=2, tell ann@example.com",
        "the password is too short, and max_tokens=5 is too few",
        "missing ['password', 'token', 'id'] for sort_key=id, so pass=2 of mkdir -parents fails",
    ],
)
async def test_other_error_texts_stay_as_they_are(text):
    def fail() -> None:
        raise ValueError(text)

    output = await BareLoop(ScriptedClient(Call("fail"), "Sorry."), tools=[fail]).turn("Go")
    assert output.tool_results[0].text == f"ValueError: {text}"


# Reviews


class NoSecrets(Plugin):
    async def review(self, output):
        return "Leave that out." if "secret" in output.text else None


async def test_a_refused_answer_is_seen_only_by_the_round_that_corrects_it(tmp_path):
    client = ScriptedClient("The secret is 7.", "I cannot say.", "Bye.")
    async with open_store(tmp_path / "chats.db") as store, store.open("chat") as journal:
        loop = BareLoop(client, plugins=[NoSecrets()], journal=journal)
        output = await loop.turn("Tell me")
        await loop.turn("Thanks")
        stored = await store.read("chat")
    assert [m.text for m in client.requests[1].messages[1:]] == [
        "The secret is 7.",
        "Leave that out.",
    ]
    assert "secret" not in str(
        [client.requests[2], stored.messages[:], output.messages, output.events]
    )
    assert any(isinstance(event, AttemptDiscarded) for event in output.events)
    assert stored.usage.output_tokens > sum(
        m.usage.output_tokens for m in stored.messages if m.usage
    )


@pytest.mark.parametrize("reason", ["end_turn", "max_tokens", "content_filter"])
async def test_an_answer_that_is_never_accepted_is_no_answer(reason):
    client = ScriptedClient(default=Say("The secret is", stop_reason=reason))
    loop = BareLoop(client, plugins=[NoSecrets()], limits=Limits(output_retries=1))
    with pytest.raises(LimitExceeded) as caught:
        await loop.turn("Tell me")
    assert (caught.value.output.text, len(loop.history), len(client.requests)) == ("", 1, 2)


@pytest.mark.parametrize("stop", [TurnCancelled(), SessionError("deploy", kind="process")])
@pytest.mark.parametrize("step", ["The secret is 7.", Say("The secret", then=Stall())])
async def test_a_turn_that_is_stopped_keeps_no_unreviewed_text(stop, step, autojump_clock):
    async def review(output):
        await trio.sleep(10)

    journal, control = JsonJournal(), TurnControl()
    loop = BareLoop(ScriptedClient(step), plugins=[plugin(review=review)], journal=journal)
    with pytest.raises(type(stop)) as caught:
        async with loop.turn_stream("Tell me", control=control) as events:
            await trio.sleep(1)
            control.fail(stop)
            await events.collect()
    assert "secret" not in "".join(journal.lines) + caught.value.output.text
    status = BareLoop(loop.client, journal=journal).status
    assert status == ("idle" if isinstance(stop, TurnCancelled) else "unfinished")


# Mistakes in the program


async def test_an_asyncio_tool_on_trio_is_raised():
    async def nap() -> None:
        await asyncio.sleep(0.1)

    with pytest.raises(ConfigError, match=r"nap is written for another event loop.*bridge"):
        await BareLoop(ScriptedClient(Call("nap"), "Done."), tools=[nap]).turn("Go")


@pytest.mark.parametrize("from_tool", [False, True])
async def test_suspend_without_brackets_is_raised(from_tool):
    async def approve(call):
        return from_tool or Suspend

    def wait():
        return Suspend

    loop = BareLoop(ScriptedClient(Call("wait"), "Done."), tools=[wait], approve=approve)
    with pytest.raises(ConfigError, match=r"write Suspend\(\)"):
        await loop.turn("Go")


async def test_sys_exit_in_an_async_tool_fails_only_its_call():
    async def leave() -> None:
        sys.exit(2)

    output = await BareLoop(ScriptedClient(Call("leave"), "Done."), tools=[leave]).turn("Go")
    assert results(output.messages) == [("error", "RuntimeError: the tool called sys.exit(2)")]


async def test_a_journals_own_error_is_raised():
    class Picky(JsonJournal):
        async def append(self, records):
            if any(type(each).__name__ == "TurnClosed" for each in records):
                raise ValueError("no room")
            await super().append(records)

    loop = BareLoop(
        ScriptedClient(pay(5)), tools=[ledger_tool([])], approve=suspend, journal=Picky()
    )
    with pytest.raises(ValueError, match="no room"):
        await loop.turn("Go")


def test_a_crashing_tool_shows_on_stderr_when_logging_is_not_configured():
    program = """
import trio
from bareloop import BareLoop
from bareloop.testing import Call, ScriptedClient
def crash(): return 1 / 0
trio.run(BareLoop(ScriptedClient(Call("crash"), "Sorry."), tools=[crash]).turn, "Go")
"""
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "the tool crash raised" in ran.stderr
    assert "ZeroDivisionError" in ran.stderr


async def test_slips_in_calling_a_turn_name_the_turn():
    loop = BareLoop(ScriptedClient())
    with pytest.raises(TypeError, match=r"turn\(\) got an unexpected keyword argument 'timout'"):
        await loop.turn("Go", timout=1)
    with pytest.raises(ConfigError, match=r"async with loop\.turn_stream"):
        async for _ in loop.turn_stream("Go"):
            pass


def browsing(journal, *, inside=False):
    """A loop that asks about each call to a tool that someone else runs."""

    async def approve(call):
        return Suspend("May it?") if call.name == "browser" else True

    def client(call):
        return ScriptedClient(default=lambda it: "Done." if it.messages[1:] else call)

    tools, call = [Tool.from_schema("browser", "", {}, None)], Call("browser", {"url": "a"})
    if inside:
        inner = functools.partial(BareLoop, client(call), tools=tools)
        tools, call = [agent_tool(inner, name="h", description="")], Call("h", {"prompt": "Go"})
    return BareLoop(client(call), tools=tools, approve=approve, journal=journal)


@pytest.mark.parametrize("inside", [False, True])
async def test_a_call_that_someone_else_runs_waits_for_approval_and_then_for_its_result(inside):
    journal = JsonJournal()
    [asked] = (await browsing(journal, inside=inside).turn("Go")).pending
    assert (asked.kind, asked.question) == ("approval", "May it?")
    edit = attrs.evolve(asked, arguments='{"url": "b"}')
    assert await browsing(journal, inside=inside).resolve(asked.id, edit)

    [due] = (await browsing(journal, inside=inside).turn(None)).pending
    assert (due.kind, due.question, due.arguments) == ("external", None, edit.arguments)
    loop = browsing(journal, inside=inside)
    assert not await loop.resolve(asked.id, False)
    with pytest.raises(ConfigError, match="no function to run"):
        await loop.resolve(due.id, True)
    assert await loop.resolve(due.id, ToolResult(due.id, "clicked"))
    assert (await loop.turn(None)).text == "Done."
    assert re.search(r"arguments were changed.*clicked", "".join(journal.lines))


async def test_a_denied_call_is_never_offered_to_someone_else():
    loop = browsing(None)
    [asked] = (await loop.turn("Go")).pending
    await loop.resolve(asked.id, False)
    assert (await loop.turn(None)).text == "Done."
    assert outcomes(loop.history) == ["denied"]


async def test_a_fork_asks_again_before_it_offers_a_call_to_someone_else(tmp_path):
    async with open_store(tmp_path / "chats.db") as store:
        async with store.open("a") as journal:
            loop = browsing(journal)
            [asked] = (await loop.turn("Go")).pending
            await loop.resolve(asked.id, True)
            await loop.turn(None)
        await store.fork("a", "b")
        async with store.open("b") as journal:
            loop = browsing(journal)
            assert [call.kind for call in loop.pending] == ["approval"]
            await loop.resolve(loop.pending[0].id, True)
            assert [call.kind for call in (await loop.turn(None)).pending] == ["external"]


@pytest.mark.parametrize("to", [None, "second"])
@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_turn_that_a_rewind_leads_back_to_keeps_its_guards(is_stored, to, tmp_path):
    async def admit(call, context):
        return Deny(context.metadata["why"])

    paid, guard = [], plugin(admit=admit)
    async with open_store(tmp_path / "chats.db") as store, store.open("chat") as stored:
        journal = stored if is_stored else JsonJournal()

        def restarted(*steps):
            tools = [ledger_tool(paid, "pay")]
            return BareLoop(ScriptedClient(*steps), tools=tools, journal=journal)

        loop = restarted(Stall())
        async with loop.turn_stream("Pay", plugins=[guard], metadata={"why": "Not today."}):
            pass
        for turn_id in "second", "third":
            await restarted("Hello.").turn("Hi", turn_id=turn_id)
        await restarted().rewind()
        await restarted().rewind(to)

        loop = restarted(Call("pay", {"amount": 5}), "Done.")
        with pytest.raises(ConfigError, match="plugins of its own"):
            await loop.turn(None)
        await loop.turn(None, plugins=[guard])
    assert (results(loop.history), paid) == ([("denied", "Denied: Not today.")], [])
