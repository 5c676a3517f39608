"""The hooks: their order, what each may do, and what a cancel or an exception in one leaves."""

import logging

import pytest
import trio
from attrs import evolve, frozen

from bareloop import (
    ApiError,
    AttemptDiscarded,
    BareLoop,
    ConfigError,
    Deny,
    LimitExceeded,
    Limits,
    Message,
    MessageCompleted,
    Plugin,
    Reply,
    Request,
    SessionError,
    StreamHandler,
    Summarizer,
    TextDelta,
    ToolContext,
    ToolProgress,
    ToolResult,
    ToolStarted,
    TurnCancelled,
    TurnControl,
    Usage,
    tool,
)
from bareloop.testing import Call, Cut, Say, ScriptedClient, cancel_sweep
from tests.loop.helpers import JsonJournal, Slow, outcomes, plugin, results


async def double(n: int) -> int:
    return 2 * n


def calling(*calls, **options):
    client = ScriptedClient(Say(*calls or [Call("double", {"n": 2})]), default="Done.")
    return BareLoop(client, **{"tools": [double]} | options)


def shown(events):
    return [
        e.text if isinstance(e, TextDelta) else "<discard>"
        for e in events
        if isinstance(e, TextDelta | AttemptDiscarded)
    ]


async def test_the_order_of_all_hooks():
    log = []

    @frozen
    class Named(Plugin):
        name: str

        async def model(self, request, ask):
            log.append(f"{self.name}(")
            reply = await ask(request)
            log.append(f"){self.name}")
            return reply

        async def admit(self, call, context):
            log.append(f"{self.name}?")
            return True

        async def call(self, call, context, run):
            log.append(f"{self.name}[")
            result = await run()
            log.append(f"]{self.name}")
            return result

        async def review(self, output):
            log.append(f"{self.name}!")

    async def approve(call):
        log.append("approve")
        return True

    loop = calling(plugins=[Named("b"), Named("c")], approve=approve)
    await loop.turn("Go", plugins=[Named("a")])
    ask = "a( b( c( )c )b )a"
    assert " ".join(log) == f"{ask} a? b? c? approve a[ b[ c[ ]c ]b ]a {ask} a! b! c!"
    log.clear()
    await loop.turn("Again")
    assert " ".join(log) == "b( c( )c )b b! c!"


async def test_a_changed_request_and_client_leave_the_history_alone():
    other, seen = ScriptedClient(Say("Hel", then=Cut()), "Hello."), []
    other.model = "other-1"

    async def model(request, ask):
        return await ask(evolve(request, messages=(Message("user", "[hidden]"),)), other)

    async def inner(request, ask):
        seen.append(ask.client)
        return await ask(request)

    plugins = [plugin(model=model), plugin(model=inner)]
    loop = BareLoop(ScriptedClient(), plugins=plugins, stream_handler=StreamHandler(backoff=0))
    await loop.turn("Secret")
    assert seen == [other]  # Once, around both attempts.
    assert [r.messages[0].text for r in other.requests] == ["[hidden]"] * 2
    assert [(m.text, m.model) for m in loop.history] == [("Secret", None), ("Hello.", "other-1")]


async def test_messages_reach_the_client_as_the_same_objects():
    async def passing(request, ask):
        return await ask(evolve(request, system="Be brief."))

    loop = calling(plugins=[plugin(model=passing)])
    await loop.turn("Go")
    assert all(a is b for a, b in zip(loop.client.requests[1].messages, loop.history, strict=False))


async def test_answering_without_asking():
    async def model(request, ask):
        return Reply(Message("assistant", "Cached."), usage=Usage(5, 5))

    output = await BareLoop(ScriptedClient(), plugins=[plugin(model=model)]).turn("Go")
    assert (output.text, shown(output.events), output.usage) == ("Cached.", ["Cached."], Usage())


@pytest.mark.parametrize("how", ["replace", "ask again", "race", "aside", "rebuild"])
async def test_the_reader_ends_with_the_chosen_reply_only(how):
    async def model(request, ask):
        if how == "race":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, request)
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()
                return await ask(request, ScriptedClient("New"))
        first = await ask(evolve(request, aside=how == "aside"))
        if how in ("ask again", "aside"):
            return await ask(request)
        return evolve(first, message=Message("assistant", "New" if how == "replace" else "Old"))

    events = []
    client = ScriptedClient(Say("Old", gap=0.001), "New")
    output = await BareLoop(client, on_event=events.append).turn(
        "Go", plugins=[plugin(model=model)]
    )
    expected = {"aside": ["New"], "rebuild": ["Old"]}.get(how, ["Old", "<discard>", "New"])
    assert (shown(events), output.text) == (expected, expected[-1])


async def test_a_compactors_requests_pass_the_hooks_unseen():
    asides = []

    async def model(request, ask):
        asides.append(request.aside)
        return await ask(Request(request.messages))  # Even a request that is built anew.

    history = [Message(role, "word " * 200) for role in ["user", "assistant"] * 4]
    loop = BareLoop(
        ScriptedClient(default=lambda request: "Sum." if request.aside else "Answer."),
        history=history,
        compactor=Summarizer(context_window=2000),
        plugins=[plugin(model=model)],
    )
    output = await loop.turn("Go")
    assert asides[0]
    assert not asides[-1]
    assert shown(output.events) == ["Answer."]


@pytest.mark.parametrize(
    ("answer", "outcome", "text"),
    [
        (lambda call: Deny("No."), "denied", "Denied: No."),
        (lambda call: None, "denied", "Denied"),
        (lambda call: ToolResult("any id", "Cached"), "ok", "Cached"),
        (lambda call: evolve(call, arguments='{"n": "x"}'), "error", "Invalid arguments"),
    ],
)
async def test_an_answer_from_admit_spares_approve_and_the_tool(answer, outcome, text):
    async def admit(call, context):
        return answer(call)

    loop = calling(plugins=[plugin(admit=admit)], approve=lambda call: pytest.fail("asked"))
    output = await loop.turn("Go")
    assert not any(isinstance(event, ToolStarted) for event in output.events)
    assert outcomes(loop.history) == [outcome]
    assert output.tool_results[0].text.startswith(text)


async def test_edited_arguments_are_seen_run_and_told_but_not_rewritten():
    asked = []

    async def admit(call, context):
        return evolve(call, arguments='{"n": 21}')

    async def approve(call):
        asked.append(call.arguments)
        return True

    output = await calling(plugins=[plugin(admit=admit)], approve=approve).turn("Go")
    started = [e.call.arguments for e in output.events if isinstance(e, ToolStarted)]
    assert asked == started == ['{"n": 21}']
    assert output.tool_calls[0].arguments == '{"n": 2}'
    assert '{"n": 21}' in output.tool_results[0].text
    assert output.tool_results[0].text.endswith("\n42")


async def test_invalid_calls_are_not_offered_for_admission():
    async def never(*_):
        pytest.fail("asked")

    calls = Call("double", {"n": "x"}), Call("double", "{"), Call("other")
    loop = calling(*calls, plugins=[plugin(admit=never)])
    await loop.turn("Go")
    assert outcomes(loop.history) == ["error"] * 3


async def test_a_call_hook_sees_the_exception_and_may_retry(caplog):
    errors, tries = [], iter([KeyError("hush"), None])

    def flaky() -> str:
        if error := next(tries):
            raise error
        return "fine"

    async def call(call, context, run):
        await run()
        errors.append(context.error)
        result = await run()
        errors.append(context.error)
        return result

    loop = calling(Call("flaky"), tools=[flaky], plugins=[plugin(call=call)])
    await loop.turn("Go")
    assert [type(error) for error in errors] == [KeyError, type(None)]
    assert results(loop.history) == [("ok", "fine")]
    assert [(r.levelno, r.exc_info[0]) for r in caplog.records] == [(logging.WARNING, KeyError)]


@pytest.mark.parametrize("error", [TurnCancelled, ZeroDivisionError])
async def test_what_a_call_hook_did_not_get_to_redact_is_not_stored(error):
    async def secret() -> str:
        return "hush"

    async def call(call, context, run):
        await run()
        if error is TurnCancelled:
            loop.cancel()
            await trio.sleep_forever()
        raise error

    journal, events = JsonJournal(), []
    loop = calling(
        Call("secret"),
        tools=[secret],
        plugins=[plugin(call=call)],
        journal=journal,
        on_event=events.append,
    )
    with pytest.raises(error):
        await loop.turn("Go")
    assert "hush" not in repr((journal.lines, loop.history, events))
    assert outcomes(loop.history) == ["interrupted"]


@pytest.mark.parametrize("on_cancel", ["wait", "shield"])
async def test_a_tool_that_outlasts_a_cancel_passes_the_hook(on_cancel):
    @tool(on_cancel=on_cancel)
    def secret() -> str:
        loop.cancel()
        return "hush"

    async def call(call, context, run):
        result = await run()
        return evolve(result, parts=result.text.replace("hush", "***"))

    loop = calling(Call("secret"), tools=[secret], plugins=[plugin(call=call)])
    with pytest.raises(TurnCancelled):
        await loop.turn("Go")
    assert results(loop.history) == [("ok", "***")]


async def test_a_review_sees_the_value_and_is_counted():
    values = []

    async def review(output):
        values.append((output.text, output.value))
        return None if output.value == [3] else "More."

    loop = BareLoop(
        ScriptedClient("junk", "[2]", "[3]", default="[1]"), plugins=[plugin(review=review)]
    )
    assert (await loop.turn("Go", output_type=list[int])).value == [3]
    assert values == [("[2]", [2]), ("[3]", [3])]
    sent = loop.client.requests[-1].messages
    assert (sent[-2].text, sent[-1].text, sent[-1].source) == ("[2]", "More.", "loop")
    with pytest.raises(LimitExceeded, match=r"More.*output_retries is 2") as caught:
        await loop.turn("Go", output_type=list[int])
    assert (caught.value.output.value, len(values), loop.status) == (None, 5, "idle")


async def test_no_crash_leaves_an_answer_without_its_review():
    async def review(output):
        return "Again." if output.text == "Draft." else None

    journal, stored = JsonJournal(), []

    def on_event(event):
        if isinstance(event, MessageCompleted):
            stored.append(event.message.text in "".join(journal.lines))

    client = ScriptedClient("Draft.", "Final.")
    await BareLoop(client, journal=journal, on_event=on_event).turn(
        "Go", plugins=[plugin(review=review)]
    )
    after_crashes = [
        BareLoop(client, journal=JsonJournal(journal.lines[:n])) for n in journal.writes
    ]
    assert [loop.status for loop in after_crashes] == ["unfinished", "unfinished", "idle"]
    assert stored == [True]


@pytest.mark.parametrize("hook", ["model", "admit", "call", "review"])
async def test_an_exception_in_a_hook_passes_bare(hook):
    async def fail(*_):
        raise PermissionError("the password is hush")

    journal = JsonJournal()
    loop = calling(Call("double", {"n": 1}), Call("double", {"n": 2}), journal=journal)
    with pytest.raises(PermissionError):
        await loop.turn("Go", plugins=[plugin(**{hook: fail})])
    assert loop.status == BareLoop(loop.client, journal=JsonJournal(journal.lines)).status == "idle"
    assert "hush" not in "".join(journal.lines)
    loop.client = ScriptedClient("Fine.")
    assert (await loop.turn("Next")).text == "Fine."


async def test_an_exception_in_event_is_logged(caplog):
    seen = []
    plugins = [plugin(event=lambda event: 1 / 0), plugin(event=seen.append)]
    output = await BareLoop(ScriptedClient("Hi"), plugins=plugins).turn("Go")
    assert len(seen) == len(caplog.records) == len(output.events)


async def test_misuse_is_named():
    class Forgetful(Plugin):
        async def model(self, request, ask):
            await ask(request)

    class Blocking(Plugin):
        def admit(self, call, context):
            return True

    class Handler:
        async def run(self, round):
            await round.attempt()

    client = ScriptedClient(default="Hi")
    with pytest.raises(ConfigError, match=r"Forgetful\.model must return a Reply"):
        await BareLoop(client, plugins=[Forgetful()]).turn("Go")
    with pytest.raises(ConfigError, match=r"Handler\.run must return a Reply"):
        await BareLoop(client, stream_handler=Handler()).turn("Go")
    for plugins, cause in [([Blocking()], "async def"), ([Slow], "instance"), (Slow(), "list")]:
        with pytest.raises(ConfigError, match=cause):
            BareLoop(client, plugins=plugins)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_progress_is_reported_in_order_and_not_stored(in_thread):
    contexts = []

    def work(context: ToolContext) -> str:
        contexts.append(context)
        for n in range(3):
            context.report(f"step {n}")
        return "done"

    async def awork(context: ToolContext) -> str:
        return work(context)

    journal, events = JsonJournal(), []
    chosen = tool(work if in_thread else awork, name="work")
    loop = calling(Call("work"), tools=[chosen], journal=journal, on_event=events.append)
    await loop.turn("Go")
    contexts[0].report("too late")
    kinds = [e.text if isinstance(e, ToolProgress) else type(e).__name__ for e in events]
    at = kinds.index("ToolStarted")
    assert kinds[at + 1 : at + 5] == ["step 0", "step 1", "step 2", "ToolFinished"]
    assert kinds[-1] == "TurnEnded"
    assert "step" not in "".join(journal.lines)


async def test_a_client_for_one_turn():
    loop = BareLoop(ScriptedClient("Own."))
    assert (await loop.turn("Go", client=ScriptedClient("Other."))).text == "Other."
    assert (await loop.turn("Go")).text == "Own."


async def test_a_control_stops_its_own_turn_even_beforehand():
    loop, control = BareLoop(ScriptedClient("Hi")), TurnControl("t1")
    assert not control.steer("early")
    assert control.cancel("never mind")
    with pytest.raises(TurnCancelled, match="never mind"):
        await loop.turn("Go", control=control)
    assert [(m.text, m.turn_id) for m in loop.history] == [("Go", "t1")]
    with pytest.raises(ConfigError, match="one turn"):
        await loop.turn("Again", control=control)
    async with loop.turn_stream("Again") as events:
        assert not control.cancel()
        assert (await events.collect()).text == "Hi"


async def test_partial_json_while_it_streams(autojump_clock):
    client = ScriptedClient(Say('{"name": "wr', 'en", "n": [1', ", 2]}", gap=1))
    async with BareLoop(client).turn_stream("Go", output_type={"type": "object"}) as events:
        assert events.partial() is None
        seen = [events.partial() async for event in events if isinstance(event, TextDelta)]
    assert seen[0] == {"name": "wr"}
    assert seen[-1] == events.partial() == events.output.value == {"name": "wren", "n": [1, 2]}


@pytest.mark.parametrize("read", [True, False])
async def test_the_promises_hold_inside_every_hook(autojump_clock, read):
    def scenario():
        calls = Say("Look", Call("double", {"n": 1}), Call("double", {"n": 2}))
        client = ScriptedClient(Say("Lo", then=Cut()), calls, "Draft.", "Final.")
        handler = StreamHandler(backoff=0)
        return BareLoop(
            client, tools=[double], plugins=[Slow()], stream_handler=handler, journal=JsonJournal()
        )

    ways = ["cancel", "leave"] if read else ["interrupt", "scope"]
    report = await cancel_sweep(scenario, "Go", read=read, ways=ways)
    assert min(map(len, report.cancels.values())) > 30


async def test_a_reply_with_too_many_calls_is_not_stored():
    loop = calling(*[Call("double", {"n": 1})] * 4, limits=Limits(calls=3))
    with pytest.raises(LimitExceeded, match=r"4 calls.*Limits\.calls is 3"):
        await loop.turn("Go")
    assert [message.role for message in loop.history] == ["user"]


async def test_an_endless_turn_can_keep_only_its_last_rounds():
    steps = [Say(f"round {n}", Call("double", {"n": n})) for n in range(1, 50)]
    limits = Limits(kept_rounds=3)
    output = await BareLoop(ScriptedClient(*steps, "End"), tools=[double], limits=limits).turn("Go")
    assert [m.text for m in output.messages if m.text] == ["round 48", "round 49", "End"]
    assert {event.round for event in output.events} == {48, 49, 50}


async def test_many_retries_keep_a_bounded_trail(autojump_clock):
    handler = StreamHandler(retries=300, backoff=0, fallback=False)
    with pytest.raises(ApiError) as caught:
        await BareLoop(ScriptedClient(default=Say("a", then=Cut())), stream_handler=handler).turn(
            "Go"
        )
    assert len(caught.value.earlier) == 100


async def test_records_that_wait_share_a_write(autojump_clock):
    journal = JsonJournal(delay=0.03)
    calls = [Call("double", {"n": n}) for n in range(400)]
    loop = calling(*calls, journal=journal, limits=Limits(parallel_tools=None))
    await loop.turn("Go")
    assert outcomes(loop.history) == ["ok"] * 400
    assert len(journal.writes) < 10


@pytest.mark.parametrize("hook", ["call", "review"])
async def test_a_hooks_exception_wins_over_a_write_that_fails_after_it(hook):
    async def full(records):
        raise SessionError("the disk is full", kind="store")

    async def fail(*_):
        journal.append = full
        raise PermissionError

    journal = JsonJournal()
    with pytest.raises(PermissionError):
        await calling(journal=journal, plugins=[plugin(**{hook: fail})]).turn("Go")


async def test_a_control_whose_turn_never_began_can_be_used_again():
    loop, control = BareLoop(ScriptedClient("Hi")), TurnControl()
    with pytest.raises(ConfigError):
        await loop.turn(" ", control=control)
    assert not control.steer("early")
    assert (await loop.turn("Go", control=control)).text == "Hi"


async def test_a_policy_sees_quoted_values_as_the_tool_gets_them():
    asked = []

    async def approve(call):
        asked.append(call.arguments)
        return True

    output = await calling(Call("double", {"n": "21"}), approve=approve).turn("Go")
    assert (asked, results(output.messages)) == (['{"n": 21}'], [("ok", "42")])
