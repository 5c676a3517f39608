"""`open_runner`: hand-overs, crashes, and stores that several runners share."""

import asyncio
import contextlib
import gc
import math
import os
import sqlite3
import sys

import attrs
import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    CallSuspended,
    ConfigError,
    LoopError,
    Message,
    MessageAdded,
    Plugin,
    SessionError,
    StreamHandler,
    Suspend,
    ToolCall,
    ToolContext,
    ToolFinished,
    ToolProgress,
    ToolResult,
    TurnCancelled,
    TurnClosed,
    open_runner,
    open_store,
    to_dict,
    tool,
)
from bareloop.integrations.bridge import open_bridge
from bareloop.testing import Call, Cut, Say, ScriptedClient, Stall, Status
from tests.outside import ROOT
from tests.runner.chats import chat_maker, milestones, read_until, shown, until, watched

STALL = Say("Let me", then=Stall())
CHARGE = Call("charge", {"wait": True})
OVERFLOW = Status(400, body={"error": {"code": "context_length_exceeded", "message": "Too long."}})


def sql(folder, statement, *values):
    with contextlib.closing(sqlite3.connect(folder / "agent.db", timeout=60)) as db, db:
        return db.execute(statement, values).fetchall()


@pytest.mark.parametrize("name", ["plain", "compacted"])
async def test_an_outer_cancel_hands_turns_over(cluster, store, open_another, name):
    script = [Say("Paying.", Call("charge")), *[OVERFLOW] * (name == "compacted"), STALL, "Paid."]
    with trio.CancelScope() as scope:
        async with open_another() as runner:
            chat = chat_maker(cluster, runner, name)(*script)
            turn, second = await chat.submit("Pay"), await chat.submit("Next")
            async with turn.watch() as events:
                await read_until(events, "Paying.|Let me")
            scope.cancel()
    with pytest.raises(SessionError, match="runner was closed"):
        await turn.output()
    assert (await store.read(chat.name)).status == "unfinished"

    async with open_another() as runner:
        events = await watched(await runner.current(chat.name))
        assert (await runner.find(chat.name, second.turn_id).output()).text == "Re: Next"
    assert shown(events) == "Paying.|Paid.|"
    assert milestones(events).count("TurnStarted") == milestones(events).count("ToolStarted") == 1
    assert (events[-1].round, events[-1].usage.complete, chat.notes) == (2, False, ["charge"])


@pytest.mark.parametrize(("grace", "outcome"), [(60, "ok"), (0, "interrupted")])
async def test_closing_gives_tools_their_grace(cluster, open_another, grace, outcome):
    async def watch_in_vain(turn):
        with pytest.raises(SessionError, match="runner was closed"):
            await watched(turn)

    async with trio.open_nursery() as nursery, open_another(grace=grace) as runner:
        chat = chat_maker(cluster, runner, "grace")(CHARGE, "Paid.")
        turn = await chat.submit("Pay")
        nursery.start_soon(watch_in_vain, turn)
        nursery.start_soon(watch_in_vain, await chat.submit("Next"))
        await until(lambda: chat.notes)
        if grace:
            chat.release()
    assert len(chat.requests) == 1
    async with open_another() as runner:
        await runner.find(chat.name, turn.turn_id).output()
    assert (await chat.history())[:4] == ["Pay", "charge()", outcome, "Paid."]


async def test_sigkill_loses_no_prompt_answer_or_cancel(cluster, tmp_path, store, open_another):
    cluster.scripts["talking"] += [STALL, "Whole."]
    cluster.scripts["answered"] += [Call("refund", {"amount": 5}, "a"), "Refunded."]
    cluster.scripts["stuck"] += [Call("stubborn")]
    program = """if True:
        import sys, trio, bareloop
        from tests.integrations.temporal import agent
        from tests.runner.chats import until

        async def main():
            async with bareloop.open_store(sys.argv[1]) as store, agent.factory() as make_loop:
                async with bareloop.open_runner(store, make_loop) as runner:
                    await (await runner.submit("answered", "Refund")).output()
                    stuck = await runner.submit("stuck", "Work", turn_id="1")
                    talking = await runner.submit("talking", "One")
                    await runner.submit("talking", "Two", turn_id="2")
                    for turn, kind in (talking, bareloop.TextDelta), (stuck, bareloop.ToolStarted):
                        async with turn.watch() as events:
                            while not isinstance(await anext(events), kind):
                                pass
                    await until((agent.folder() / "stuck.notes").exists)  # Its thread has begun.
                    await stuck.cancel("enough")
                    async with store.open("answered"):  # So the answer's turn cannot begin.
                        await runner.resolve("answered", "a", True)
                        await runner.submit("unreported", "Ask", turn_id="1")
                        await trio.sleep_forever()

        trio.run(main)
    """
    env = {key: value for key, value in os.environ.items() if key.startswith("AGENT_")}
    command = [sys.executable, "-c", program, tmp_path / "agent.db"]
    assert (await trio.run_process(command, env=env, cwd=ROOT, check=False)).returncode == -9

    async with open_another() as runner:
        assert (await runner.find("unreported", "1").output()).text == "Re: Ask"
        assert (await (await runner.resolve("answered", "a", False)).output()).text == "Refunded."
        await runner.find("talking", "2").output()
        with pytest.raises(TurnCancelled, match="enough"):
            await runner.find("stuck", "1").output()
    said = [each.text for each in (await store.read("talking")).messages]
    assert said == ["One", "Whole.", "Two", "Re: Two"]
    assert len(cluster.requests["unreported"]) == len(cluster.requests["stuck"]) == 1
    assert (cluster.folder / "answered.notes").read_text() == "refund:5\n"


async def test_a_hand_over_at_any_instant_rewinds_and_runs_once(store):
    @tool
    async def pay(context: ToolContext) -> str:
        """Pay."""
        paid.append(context.session_id)
        return "paid"

    async def approve(call):
        return Suspend()

    def reply(request):
        return Call("pay", id="a") if request.messages[-1].text == "Pay" else "Fine."

    def make_loop(journal):
        client = ScriptedClient(reply, reply)
        return BareLoop(client, journal=journal, tools=[pay], approve=approve)

    async def with_restarts(chat, turn):
        """Each runner lives a little longer than the last."""
        for steps in range(10_000):
            async with open_runner(store, make_loop) as runner:
                if await runner.current(chat) is None:
                    return await runner.find(chat, turn.turn_id).output()
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()

    paid = []
    async with open_runner(store, make_loop) as runner:
        await (await runner.submit("chat", "Kept")).output()
        await (await runner.submit("chat", "Dropped", turn_id="old")).output()
        turn = await runner.submit("chat", "Pay", rewind_to="old")
    assert (await with_restarts("chat", turn)).stop_reason == "suspended"
    async with open_runner(store, make_loop) as runner:
        turn = await runner.resolve("chat", "a", True)
    assert (await with_restarts("chat", turn)).text == "Fine."
    said = [each.text for each in (await store.read("chat")).messages]
    assert (said, paid) == (["Kept", "Fine.", "Pay", "", "", "Fine."], ["chat"])


async def test_a_hand_over_as_a_reply_ends_loses_no_call(store):
    @tool
    async def pay() -> str:
        """Pay."""
        return "paid"

    def reply(request):
        asked.set()
        return Say("Paying.", Call("pay")) if len(request.messages) == 1 else "Done."

    def make_loop(journal):
        return BareLoop(ScriptedClient(default=reply), journal=journal, tools=[pay])

    for steps in [*range(8)] * 3:  # Trio shuffles its tasks.
        chat, asked = os.urandom(4).hex(), trio.Event()
        async with open_runner(store, make_loop) as runner:
            await runner.submit(chat, "Pay", turn_id="1")
            await asked.wait()
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
        async with open_runner(store, make_loop) as runner:
            await runner.find(chat, "1").output()
        assert (await store.read(chat)).messages[2].tool_results[0].text == "paid"


async def test_a_turn_that_ended_in_an_api_error_is_not_run_again(
    cluster, store, open_another, tmp_path
):
    async with open_another() as runner:
        chat = chat_maker(cluster, runner, "failed")(Status(500))
        async with store.open(chat.name):
            turn = await chat.submit("Hello")
            [(request,)] = sql(tmp_path, "SELECT submission FROM bareloop_submissions")
        await watched(turn)
    assert "Hello" not in str(sql(tmp_path, "SELECT submission, outline FROM bareloop_submissions"))
    # As after a crash between the journal's ending and the runner's.
    sql(tmp_path, "UPDATE bareloop_submissions SET ending = NULL, submission = ?", request)
    async with open_another() as runner:
        with pytest.raises(ApiError):
            await runner.find(chat.name, turn.turn_id).output()
    assert len(chat.requests) == 1


async def test_a_cancel_counts_though_a_crash_hid_the_suspension(
    cluster, store, open_another, tmp_path
):
    async with open_another() as runner:
        chat = chat_maker(cluster, runner, "hidden")(Call("refund", {"amount": 1}))
        async with store.open(chat.name):
            turn = await chat.submit("Refund")
            [(request,)] = sql(tmp_path, "SELECT submission FROM bareloop_submissions")
        await turn.output()
    sql(tmp_path, "UPDATE bareloop_submissions SET ending = NULL, submission = ?", request)
    await store.submissions.request_cancel(chat.name, turn.turn_id, {"reason": "enough"})
    async with open_another() as runner:
        with pytest.raises(TurnCancelled, match="enough"):
            await runner.find(chat.name, turn.turn_id).final_output()
    assert await chat.history() == ["Refund", "refund()", "not_started"]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_two_runners_share_a_store(cluster, make_loop, tmp_path, request, database):
    where = tmp_path / "a.db" if database == "sqlite" else request.getfixturevalue("postgres_url")
    async with open_store(where) as one, open_store(where) as two:
        async with open_runner(two, make_loop) as second:
            async with open_runner(one, make_loop) as first:
                chat = chat_maker(cluster, first, "shared")()
                turns = [await r.submit(chat.name, "Hi") for _ in range(5) for r in (first, second)]
                for turn in turns:
                    await turn.output()
                assert len(chat.requests) == 10

                chat = chat_maker(cluster, first, "shared")(Say("A", Call("charge")), STALL, STALL)
                turn = second.find(chat.name, (await chat.submit("Pay")).turn_id)
                await until(lambda: len(chat.requests) == 2)
                async with turn.watch() as events:
                    await read_until(events, "A|")
                await second.submit(chat.name, "Next", turn_id="next")
            async with turn.watch() as events:
                await read_until(events, "A|Let me")
            async with open_runner(one, make_loop) as first:
                assert await first.find(chat.name, turn.turn_id).cancel()
                await first.find(chat.name, "next").output()
        assert await chat.history() == ["Pay", "charge()", "ok", "Let me...", "Next", "Re: Next"]


async def test_a_late_watcher_is_spared_discarded_text_and_old_progress(store):
    @tool
    async def chatter(context: ToolContext) -> str:
        """Talk."""
        for n in range(1000):
            context.report(str(n))
        return "done"

    client = ScriptedClient(Say("Wrong", then=Cut()), Say("Right", Call("chatter")), STALL)

    def make_loop(journal):
        return BareLoop(client, journal=journal, tools=[chatter], stream_handler=StreamHandler())

    async with open_runner(store, make_loop) as runner:
        turn = await runner.submit("chat", "Go")
        await until(lambda: len(client.requests) == 3)
        async with turn.watch() as events:
            seen = await read_until(events, "Right|Let me")
    assert not any(getattr(event, "text", "") == "Wrong" for event in seen)
    progress = [int(event.text) for event in seen if isinstance(event, ToolProgress)]
    assert progress == [*range(900, 1000)]


async def test_a_reloaded_page_has_the_progress_of_the_calls_that_still_run(store):
    @tool
    async def work(context: ToolContext, forever: bool) -> str:
        """Work."""
        context.report(f"working for ever: {forever}")
        await trio.sleep(math.inf if forever else 0.01)
        return "done"

    client = ScriptedClient(Say(*(Call("work", {"forever": each}) for each in (True, False))))
    async with open_runner(
        store, lambda j: BareLoop(client, journal=j, tools=[work]), grace=0
    ) as r:
        async with (turn := await r.submit("chat", "Go")).watch() as events:
            while not isinstance(await anext(events), ToolFinished):
                pass
        async with turn.watch(whole=True) as events:
            while not isinstance(event := await anext(events), ToolProgress):
                pass
    assert event.text == "working for ever: True"


async def test_what_the_last_release_left_in_line_goes_on(store, make_loop, cluster, tmp_path):
    """It kept options and cancels with the request, and wrote no times and no positions."""

    async def add(turn_id, text=None, **more):
        prompt = text and to_dict(Message("user", text, turn_id=turn_id))
        request = {"session_id": "old", "turn_id": turn_id, "prompt": prompt, "digest": "0"}
        await store.submissions.add("old", turn_id, request | more)

    cluster.scripts["old"] += [Call("locate", id="b"), "Found."]
    tools = [{"name": "locate", "description": "", "parameters": {}, "strict": False}]
    call = ToolCall("a", "locate", "{}")
    async with store.open("old") as journal:
        await journal.append(
            [
                MessageAdded(Message("user", "Where?", turn_id="1")),
                MessageAdded(Message("assistant", [call], turn_id="1")),
                CallSuspended(call, external=True),
                TurnClosed("1", "suspended"),
            ]
        )
    await add("1", "Where?", tools=tools)
    answer = {"call_id": "a", "asked_in": "1", "answer": to_dict(ToolResult("a", "Lyon"))}
    await add("answer-1", resolution=answer, tools=tools)
    await add("2", "Dropped", cancel={"reason": "no"})
    await add("3", "Next")
    async with open_runner(store, make_loop) as runner:
        assert (await runner.find("old", "1").output()).pending == (call,)
        with pytest.raises(TurnCancelled, match="no"):
            await runner.find("old", "2").output()
        await runner.resolve("old", "b", ToolResult("b", "Paris"))
        assert (await runner.find("old", "1").final_output()).text == "Found."
        assert (await runner.find("old", "3").output()).text == "Re: Next"


async def test_an_output_types_validators_still_judge_after_an_answer(chats):
    @attrs.frozen
    class Fare:
        euros: int

        def __attrs_post_init__(self):
            assert self.euros % 2, "fares are odd"

    chat = chats(Call("refund", {"amount": 1}, "a"), '{"euros": 2}', '{"euros": 3}')
    await (turn := await chat.submit("Fare?", output_type=Fare)).output()
    await chat.resolve("a", True)
    assert (await turn.final_output()).value == Fare(3)


async def test_an_idle_conversation_holds_nothing(chats, runner, store):
    def count_tasks(task):
        tasks = (each for nursery in task.child_nurseries for each in nursery.child_tasks)
        return (task.name == "bareloop runner") + sum(map(count_tasks, tasks))

    chat = chats(Call("refund", {"amount": 1}))
    await watched(await chat.submit("Refund"))
    async with store.open(chat.name):
        pass
    await until(lambda: not count_tasks(trio.lowlevel.current_root_task()))
    gc.collect()
    loops = [each for each in gc.get_objects() if type(each) is BareLoop]
    assert chat.name not in [loop.session_id for loop in loops]


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM bareloop_records WHERE position = 0",
        "UPDATE bareloop_submissions SET submission = '{', outline = '{' WHERE turn_id = '2'",
        "UPDATE bareloop_submissions SET submission = '[]', outline = '7' WHERE turn_id = '2'",
        "UPDATE bareloop_submissions SET submission = '{\"prompt\": 3}' WHERE turn_id = '2'",
        "UPDATE bareloop_submissions SET notes = '[1]' WHERE turn_id = '2'",
    ],
)
async def test_damage_ends_one_turn_and_harms_no_other(store, open_another, tmp_path, damage):
    async with open_another() as runner:
        await watched(await runner.submit("damaged", "One"))
    async with open_runner(store, None) as clerk:
        await clerk.submit("damaged", "More", turn_id="2")
        other = await clerk.submit("sound" if "DELETE" in damage else "damaged", "More")
    sql(tmp_path, damage)
    async with open_another() as runner:
        with pytest.raises(LoopError, match=r"damaged|from_dict"):
            await runner.find("damaged", "2").output()
        assert (await runner.find(other.session_id, other.turn_id).output()).text == "Re: More"


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ApiError("never", kind="server", retry_after=float("inf")), "never"),
        (Unprintable(), "raised Unprintable"),
        (SystemExit(3), "raised SystemExit"),
    ],
    ids=["no json", "unprintable", "exit"],
)
async def test_no_error_of_one_turn_ends_the_runner(store, error, words):
    class Odd(Plugin):
        async def model(self, request, ask):
            raise error

    def make_loop(journal):
        plugins = [Odd()] * (journal.session_id == "odd")
        return BareLoop(ScriptedClient("Fine."), journal=journal, plugins=plugins)

    async with open_runner(store, make_loop) as runner:
        with pytest.raises(LoopError, match=words):
            await (await runner.submit("odd", "Hello")).output()
        assert (await (await runner.submit("plain", "Hello")).output()).text == "Fine."


async def test_bad_arguments(store, make_loop):
    for arguments, options, words in [
        (("a.db", make_loop), {}, "open_store"),
        ((store, "loop"), {}, "make_loop should be"),
        ((store, make_loop), {"max_running": 0}, "max_running must be"),
        ((store, make_loop), {"retry_for": 60}, "retry_for is a timedelta"),
        ((store, make_loop), {"max_waiting": 0}, "max_waiting must be"),
    ]:
        with pytest.raises(ConfigError, match=words):
            async with open_runner(*arguments, **options):
                pass


def test_from_asyncio_the_users_code_runs_there(tmp_path):
    @tool
    async def nap() -> str:
        """Sleep."""
        return await asyncio.sleep(0.001, "rested")

    async def make_loop(journal):
        await asyncio.sleep(0.001)
        return BareLoop(ScriptedClient(Call("nap"), "Done."), journal=journal, tools=[nap])

    async def main():
        async with open_bridge() as bridge:
            store = await bridge.enter(open_store(tmp_path / "a.db"))
            runner = await bridge.enter(open_runner(store, make_loop))
            turn = await bridge.run(runner.submit, "chat", "Nap")
            await bridge.run(turn.output)
            return await bridge.run(turn.messages)

    assert asyncio.run(main())[2].tool_results[0].text == "rested"


async def test_a_prompt_that_is_asked_again_keeps_its_metadata(store):
    def tenant(context: ToolContext) -> str:
        return context.metadata["tenant"]

    def make_loop(journal):
        return BareLoop(ScriptedClient(Call("tenant"), "Done."), tools=[tenant], journal=journal)

    async with open_runner(store, make_loop) as runner:
        await runner.submit("chat", "Who?", turn_id="first", metadata={"tenant": "ann"})
        await (again := await runner.submit("chat", None, rewind_to="first")).output()
        assert (await again.messages())[2].tool_results[0].text == "ann"
