"""Tools on demand, a past that can be searched, and finished work that is not forgotten."""

import contextlib
import json
import re

import attrs
import pytest
import trio

from bareloop import (
    BareLoop,
    ConfigError,
    File,
    Limits,
    Plugin,
    Recall,
    SlidingWindow,
    State,
    Summarizer,
    Suspend,
    Tool,
    ToolContext,
    agent_tool,
    open_store,
    tool,
)
from bareloop.testing import Call, ScriptedClient
from tests.loop.helpers import JsonJournal, plugin, results


def obeying(**options):
    """A model that makes the call which its prompt spells, and then repeats the result."""

    def reply(request):
        last = request.messages[-1]
        if request.aside:
            return "Nothing."
        if last.role == "tool":
            return "Done."
        name, _, arguments = last.text.partition(" ")
        return Call(name, arguments) if arguments.startswith("{") else "Fine."

    return ScriptedClient(default=reply, **options)


async def call(loop, name, /, **arguments):
    output = await loop.turn(f"{name} {json.dumps(arguments)}")
    return output.tool_results[-1]


def names(request):
    return [spec.name for spec in request.tools]


# Deferred tools

CATALOGUE = [
    Tool.from_schema(name, text, {}, lambda _: "ran", defer=True)
    for name, text in {
        "refundPayment": "Return money to a customer.",
        "list_invoices": "Show the bills of an account.",
        "send_mail": "Deliver a message by email.",
        "weather": "查询天气预报",
    }.items()
]


async def test_a_deferred_tool_is_sent_once_found_and_stays_through_compaction_and_restart():
    client, journal = obeying(), JsonJournal()

    def make():
        compactor = SlidingWindow(context_window=700)
        return BareLoop(client, tools=CATALOGUE, journal=journal, compactor=compactor)

    await make().turn("Hello")
    assert (await call(make(), "send_mail")).text.startswith("Unknown tool")
    assert "refund, payment" in client.requests[0].tools[0].description
    assert "refundPayment" in (await call(make(), "find_tools", query="refunding payments")).text
    await call(make(), "find_tools", query="天气")
    for _ in range(10):
        await make().turn("Talk " * 100)
    assert "find_tools" not in str(make().history)
    assert (await call(make(), "refundPayment")).text == "ran"
    lists = [names(request) for request in client.requests]
    assert [*dict.fromkeys(map(tuple, lists))] == [
        ("find_tools",),
        ("find_tools", "refundPayment"),
        ("find_tools", "refundPayment", "weather"),
    ]


async def test_a_rewind_unloads_and_a_forced_choice_needs_no_search():
    loop = BareLoop(client := obeying(), tools=CATALOGUE)
    await call(loop, "find_tools", query="send_mail")
    await loop.rewind()
    await loop.turn("weather {}", tool_choice="weather")
    assert [names(each) for each in client.requests[-2:]] == [
        ["find_tools", "weather"],
        ["find_tools"],
    ]


@pytest.mark.parametrize("query", ["", "*", '" OR * NEAR(', "zebra", "the"])
async def test_a_query_that_matches_nothing_lists_the_names(query):
    result = await call(BareLoop(obeying(), tools=CATALOGUE), "find_tools", query=query)
    assert (result.outcome, result.text[:15]) == ("ok", "No tool matches")
    assert result.text.endswith("refundPayment, list_invoices, send_mail, weather")


async def test_a_tool_is_found_by_a_synonym():
    result = await call(BareLoop(obeying(), tools=CATALOGUE), "find_tools", query="notifying")
    assert "- send_mail" in result.text


async def test_a_withheld_tool_is_not_found_even_if_the_search_runs_after_a_restart():
    async def model(request, ask):
        kept = tuple(spec for spec in request.tools if spec.name != "send_mail")
        return await ask(attrs.evolve(request, tools=kept))

    async def approve(call):
        return Suspend()

    client, journal = obeying(), JsonJournal()

    def make():
        plugins = [plugin(model=model)]
        return BareLoop(client, tools=CATALOGUE, plugins=plugins, approve=approve, journal=journal)

    [search] = (await make().turn('find_tools {"query": "email a message, or bills"}')).pending
    await make().resolve(search.id, True)
    await make().turn(None)
    assert names(client.requests[-1]) == ["find_tools", "list_invoices"]
    assert "send_mail" not in str(client.requests[-1])


# Recall


def fetch(n: int) -> str:
    return (
        f"Report {n}. " + "filler " * 150 + f"The code of vault {n} is {n * 7919}. " + "end " * 50
    )


@contextlib.asynccontextmanager
async def journal_in(kept_in, tmp_path):
    if kept_in == "store":
        async with open_store(tmp_path / "chats.db") as store, store.open("chat") as journal:
            yield journal
    else:
        yield JsonJournal() if kept_in == "journal" else None


KEPT_IN = pytest.mark.parametrize("kept_in", ["memory", "journal", "store"])


@KEPT_IN
async def test_what_compaction_dropped_can_be_found_and_read(kept_in, tmp_path):
    async with journal_in(kept_in, tmp_path) as journal:
        options = {"compactor": Summarizer(context_window=2000), "journal": journal}
        loop = BareLoop(obeying(), tools=[fetch], plugins=[Recall()], **options)
        await loop.turn(["Read this.", File(b"The password hint is: otter", "hint.txt")])
        for n in range(60):
            await call(loop, "fetch", n=n)
        if journal:
            loop = BareLoop(obeying(), tools=[fetch], plugins=[Recall()], **options)
        assert "vault 3 " not in str(loop.history)
        hit = (await call(loop, "search_past", pattern=r"VAULT 3 is \d+")).text
        [(place, offset)] = re.findall(r"\[(\S+), offset (\d+)\] result of fetch", hit)
        assert "23757" in hit
        assert "23757" in (await call(loop, "read_past", place=place, offset=int(offset))).text
        assert "otter" in (await call(loop, "search_past", pattern="hint is")).text
        assert (await call(loop, "read_past", place="999.1")).outcome == "error"


@KEPT_IN
async def test_nothing_rewound_redacted_or_refused_is_found(kept_in, tmp_path):
    class Careful(Plugin):
        async def call(self, call, context, run):
            result = await run()
            return attrs.evolve(result, parts=result.text.replace("secret1", "[x]"))

        async def review(self, output):
            return "No." if "secret" in output.text else None

    def leak() -> str:
        return "a" * 5000 + " secret1 visible " + "z" * 5000

    async with journal_in(kept_in, tmp_path) as journal:
        loop = BareLoop(
            obeying(),
            tools=[leak],
            plugins=[Careful(), Recall()],
            journal=journal,
            limits=Limits(result_chars=1000),
        )
        await call(loop, "leak")
        await loop.turn("Hi", client=ScriptedClient("secret2", "Fine."))
        await loop.turn("secret3")
        await loop.rewind()
        assert (await call(loop, "search_past", pattern=r"secret\d")).text == "Nothing matches."
        assert "[x] visible" in (await call(loop, "search_past", pattern="visible")).text


async def test_a_result_over_the_cap_is_stored_whole_and_can_be_read_page_by_page():
    text = "".join(f"line {n}\n" for n in range(500))
    tools = [tool(lambda: text, name="log")]
    options = {"plugins": [Recall()], "limits": Limits(result_chars=1000), "journal": JsonJournal()}
    preview = (await call(BareLoop(obeying(), tools=tools, **options), "log")).text
    assert len(preview) <= 1000
    [place] = re.findall(r"read_past with place '(\S+)'", preview)
    loop, read = BareLoop(obeying(), **options), ""
    while len(read) < len(text):
        read += (await call(loop, "read_past", place=place, offset=len(read))).text.split("\n", 1)[
            1
        ]
    assert read == text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "Bad pattern"), ("(a{999}){99999}", "repeats too much"), ("(a|aa)+$", "took over")],
)
async def test_a_bad_or_slow_pattern_is_an_error_result(pattern, cause, monkeypatch):
    monkeypatch.setattr("bareloop.recall.MATCH_SECONDS", 0.05)
    loop = BareLoop(obeying(), plugins=[Recall()])
    await loop.turn("a" * 200 + "!")
    result = await call(loop, "search_past", pattern=pattern)
    assert (result.outcome, cause in result.text) == ("error", True)


@KEPT_IN
async def test_an_inner_agent_reaches_only_its_own_past(kept_in, tmp_path):
    def make():
        steps = Call("fetch", {"n": 2}), Call("search_past", {"pattern": r"vault \d"})
        client = ScriptedClient(*steps, lambda request: request.messages[-1].tool_results[0].text)
        return BareLoop(client, tools=[fetch], plugins=[Recall()])

    async with journal_in(kept_in, tmp_path) as journal:
        tools = [fetch, agent_tool(make, name="helper", description="")]
        loop = BareLoop(obeying(), tools=tools, plugins=[Recall()], journal=journal)
        await call(loop, "fetch", n=1)
        found = (await call(loop, "helper", prompt="Look")).text
    assert ("vault 2" in found, "vault 1" in found) == (True, False)


# Clearing, pinned states and the list of what was done


@pytest.mark.parametrize("compactor", [Summarizer, SlidingWindow])
async def test_old_results_are_cleared_in_batches_before_anything_is_summarized(compactor):
    steps = [Call("fetch", {"n": n}) for n in range(40)]
    client = ScriptedClient(*steps, "Done.")
    output = await BareLoop(client, tools=[fetch], compactor=compactor(context_window=8000)).turn(
        "Go"
    )
    last = client.requests[-1].messages
    assert (len(client.requests), len(last)) == (41, 81)
    assert "was cleared" in results(last)[0][1]
    assert results(last)[-1] == ("ok", fetch(39))
    assert 1 <= sum(type(event).__name__ == "Compacted" for event in output.events) <= 2


@attrs.define
class Todo:
    items: list[str] = attrs.Factory(list)


async def test_a_summary_is_followed_by_pinned_states_and_by_all_work_done():
    def pay(order: int, todo: State[Todo]) -> str:
        todo.items = [f"check order {order}"]
        return "paid"

    tools = [pay, tool(fetch, effect="read")]
    loop = BareLoop(obeying(), tools=tools, compactor=Summarizer(context_window=2000, pin=[Todo]))
    for order in range(100):
        await call(loop, "pay", order=order)
        await call(loop, "fetch", n=order)
    await loop.compact()
    [summary] = [message.text for message in loop.history if message.source == "summary"]
    assert '{"items": ["check order 99"]}' in summary
    assert "fetch" not in summary
    listed = re.findall(r'- pay \{"order": (\d+)\} \(ok\): paid', summary)
    [counted] = re.findall(r"- pay: (\d+) earlier calls", summary)
    live = [c for message in loop.history[2:] for c in message.tool_calls if c.name == "pay"]
    assert listed == [str(n) for n in range(int(counted), 100 - len(live))]
    assert listed


async def test_a_call_that_timed_out_is_listed_as_work(autojump_clock):
    async def pay(order: int) -> None:
        await trio.sleep_forever()

    tools = [tool(pay, timeout=1), tool(fetch, effect="read")]
    loop = BareLoop(obeying(), tools=tools, compactor=Summarizer(context_window=2000))
    await call(loop, "pay", order=1)
    await call(loop, "pay", order="none")
    for n in range(20):
        await call(loop, "fetch", n=n)
    await loop.compact()
    [summary] = [message.text for message in loop.history if message.source == "summary"]
    assert re.findall(r"- pay (.*) \(error\)", summary) == ['{"order": 1}']


def test_only_the_classes_of_states_can_be_pinned():
    with pytest.raises(ConfigError, match="pin is a list of the classes"):
        Summarizer(pin=[Todo()])


async def test_an_inner_agent_can_read_a_cut_result_after_it_has_waited():
    def dump() -> str:
        return "x" * 5000 + " needle " + "x" * 5000

    def nap(context: ToolContext):
        return "Awake." if context.wake else Suspend()

    def report(request):
        return request.messages[-1].tool_results[0].text

    inner = ScriptedClient(
        Call("dump"), Call("nap"), Call("search_past", {"pattern": "needle"}), report
    )
    tools = [tool(dump, result_chars=500), nap]
    helper = agent_tool(
        lambda: BareLoop(inner, tools=tools, plugins=[Recall()]), name="h", description=""
    )
    loop = BareLoop(ScriptedClient(Call("h", {"prompt": "Go"}), report), tools=[helper])
    [waiting] = (await loop.turn("Go")).pending
    await loop.resolve(waiting.id, True)
    assert "x needle x" in (await loop.turn(None)).text
