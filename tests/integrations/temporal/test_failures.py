"""Workers die, freeze and leave, and the database restarts, in the middle of turns."""

import signal
from collections import Counter

import pytest
import trio
from attrs import evolve

from bareloop import Outcome, Snapshot, TurnCancelled
from bareloop.conversation.records import innermost
from bareloop.testing import Call, Say, Stall, Status
from tests import tree
from tests.integrations.temporal import tree_agent
from tests.integrations.temporal.conftest import until, until_it_says, until_left
from tests.runner.chats import milestones, read_until, shown

STALL = Say("Let me", then=Stall())
CHARGE = Call("charge", {"wait": True})
OVERFLOW = Status(400, body={"error": {"code": "context_length_exceeded", "message": "Too long."}})


def kill(cluster, worker):
    worker.kill()
    cluster.workers.start()  # For the next test.


async def test_sigkill_mid_stream(cluster, chats):
    chat = chats(Say("Paying.", Call("charge")), STALL, "Paid.")
    first, second = await chat.submit("One"), await chat.submit("Two")
    async with first.watch() as events:
        seen = await read_until(events, "Paying.|Let me")
        assert await first.steer("In French")
        kill(cluster, chat.worker)
        async with first.watch() as meanwhile:
            late = await read_until(meanwhile, "Paying.|")
            late += [event async for event in meanwhile]
        seen += [event async for event in events]
    for view in seen, late:
        assert shown(view) == "Paying.|Paid.|"
        assert milestones(view).count("ToolFinished") == milestones(view).count("TurnStarted") == 1

    assert not (await first.output()).usage.complete
    assert (await second.output()).text == "Re: Two"
    assert (await chat.history())[2:] == ["ok", "In French", "Paid.", "Two", "Re: Two"]


async def test_sigkill_mid_tool_when_the_prompt_has_been_compacted(cluster, chats):
    chat = chats(Call("charge"), OVERFLOW, CHARGE, "Check your bank.")
    turn = await chat.submit("Pay twice")
    await until(lambda: len(chat.notes) == 2)
    kill(cluster, chat.worker)

    assert (await turn.output()).text == "Check your bank."
    assert chat.notes == ["charge", "charge"]
    assert await chat.history() == ["Summary.", "charge()", "interrupted", "Check your bank."]
    messages = await turn.messages()
    assert [each.text for each in messages if each.role == "user"] == ["Pay twice"]
    outcomes = [result.outcome for each in messages for result in each.tool_results]
    assert outcomes == [Outcome.OK, Outcome.INTERRUPTED]


async def test_a_finished_turn_that_went_unreported_is_not_run_again(cluster, chats):
    chat = chats("The answer.")
    turn = await chat.submit("Ask")
    await until(lambda: chat.requests and not chat.worker.alive)
    cluster.workers.start()
    assert not await turn.cancel()  # Too late, although Temporal does not know that yet.

    assert (await turn.output()).text == "The answer."
    assert len(chat.requests) == 1
    assert await chat.history() == ["Ask", "The answer."]


async def test_cancels_and_prompts_outlast_every_worker(cluster, chats):
    before, after, new = chats(Call("stubborn")), chats(STALL), chats()
    stuck, streaming = await before.submit("Work"), await after.submit("Talk")
    await until(lambda: before.notes and after.requests)
    assert await stuck.cancel("before")  # Its thread keeps it from leaving any trace of this.
    for worker in cluster.workers.alive:
        worker.kill()
    assert await streaming.cancel("after")
    later = await new.submit("Anyone?")
    await trio.to_thread.run_sync(cluster.workers.keep, 2)

    for turn, reason in ((stuck, "before"), (streaming, "after")):
        with pytest.raises(TurnCancelled) as cancelled:
            await turn.output()
        assert cancelled.value.reason == reason
    assert (await later.output()).text == "Re: Anyone?"
    assert len(before.requests) == len(after.requests) == 1
    assert await before.history() == ["Work", "stubborn()", "interrupted"]
    assert await after.history() == ["Talk"]


async def test_a_paused_owner_wakes_after_a_takeover(cluster, chats):
    def pause_and_ask_for_a_tool(request):
        chat.worker.process.send_signal(signal.SIGSTOP)
        paused.append(chat.worker)
        return Call("charge")

    chat, paused = chats(pause_and_ask_for_a_tool, "No need to pay."), []
    turn = await chat.submit("Pay")
    await until(lambda: paused)
    [sleeper] = paused
    try:
        assert (await turn.output()).text == "No need to pay."
        assert chat.worker is not sleeper
    finally:
        sleeper.process.send_signal(signal.SIGCONT)

    await until(lambda: f"{turn.turn_id} is left" in sleeper.log)
    assert (await (await chat.submit("Thanks")).output()).text == "Re: Thanks"
    assert chat.notes == []
    assert await chat.history() == ["Pay", "No need to pay.", "Thanks", "Re: Thanks"]
    assert sleeper.alive


async def test_a_database_restart(cluster, chats):
    async def expect_pending():  # These are only in the journal.
        assert [call.id for call in (await waiting.output()).pending] == ["a"]

    waiting, is_up = await chats(Call("refund", {"amount": 1}, "a")).submit("Refund"), False
    await expect_pending()
    talking, paying = chats(STALL), chats(CHARGE, "Check your bank.")
    talk, pay = await talking.submit("Talk"), await paying.submit("Pay")
    await until(lambda: talking.requests and paying.notes)
    assert await talk.steer("Louder")
    workers = cluster.workers.alive

    await trio.to_thread.run_sync(lambda: cluster.postgres.stop(crash=True))
    try:
        meanwhile = await talking.submit("Still there?")
        await until_left(cluster, talk, "postgresql://127.0.0.1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect_pending)
            await trio.sleep(0.5)
            await trio.to_thread.run_sync(cluster.postgres.start)
            is_up = True
    finally:
        if not is_up:
            await trio.to_thread.run_sync(cluster.postgres.start)

    assert (await pay.output()).text == "Check your bank."
    assert (await meanwhile.output()).text == "Re: Still there?"
    assert paying.notes == ["charge"]
    assert await paying.history() == ["Pay", "charge()", "interrupted", "Check your bank."]
    assert (await talking.history())[:4] == ["Talk", "Louder", "Re: Louder", "Still there?"]
    assert cluster.workers.alive == workers
    assert not any(cluster.url.split(":")[2].split("@")[0] in each.log for each in workers)


async def test_sigterm_lets_a_tool_finish_and_hands_the_turn_over(cluster, chats):
    chat = chats(CHARGE, "Paid.")
    turn = await chat.submit("Pay")
    await until(lambda: chat.notes)
    leaver = chat.worker
    leaver.process.terminate()
    await until(lambda: "handing over" in leaver.log)
    chat.release()
    cluster.workers.start()

    assert (await turn.output()).text == "Paid."
    assert chat.worker is not leaver
    assert await chat.history() == ["Pay", "charge()", "ok", "Paid."]
    assert await trio.to_thread.run_sync(leaver.process.wait) == 0
    assert "Traceback" not in leaver.log.partition("handing over")[2]


async def test_sigterm_gives_up_a_reply_that_outlasts_the_grace(cluster, chats):
    chat = chats(STALL, "A whole reply.")
    turn = await chat.submit("Talk")
    await until_it_says(turn, "Let me")
    leaver = chat.worker
    leaver.process.terminate()
    cluster.workers.start()

    assert (await turn.output()).text == "A whole reply."
    assert await chat.history() == ["Talk", "A whole reply."]
    assert await trio.to_thread.run_sync(leaver.process.wait) == 0
    assert "Traceback" not in leaver.log.partition("handing over")[2]


async def test_a_second_signal_ends_a_worker_that_a_thread_holds_up(cluster, chats):
    chat = chats(Call("stubborn"))
    await chat.submit("Work")
    await until(lambda: chat.notes)
    leaver = chat.worker
    leaver.process.send_signal(signal.SIGINT)
    await until(lambda: "handing over" in leaver.log)
    leaver.process.send_signal(signal.SIGINT)
    assert await trio.to_thread.run_sync(leaver.process.wait) == 130
    cluster.workers.start()


async def test_a_tree_of_agents_comes_through_kills_with_a_fork_a_rewind_and_a_compaction(
    cluster, chats, store
):
    async def replace_workers():
        while True:
            await trio.to_thread.run_sync(cluster.workers.keep, 2)
            await until(lambda: len(cluster.workers.alive) < 2)

    source, fork = chats(name="tree_source"), chats(name="tree_fork")
    for prompt in "Chat", "Chat on":
        await source.submit(prompt)
    first = await source.submit(tree.PROMPT, turn_id="1")
    await first.output()
    await store.fork(source.name, fork.name)
    await first.cancel()
    start = len(await store.export(fork.name))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(replace_workers)
        turn = await fork.submit(None, rewind_to="1")
        pay, nap = (await turn.output()).pending
        assert (pay.agent, nap.kind) == (("child", "grandchild"), "tool")
        await fork.resolve(pay.id, True, by="ann")
        output = await turn.final_output()
        nursery.cancel_scope.cancel()

    ledger = tree.Ledger(cluster.folder / f"{fork.name}.ledger")
    assert sorted(ledger.entries("kill")) == sorted(tree_agent.MOMENTS)
    assert (output.text, ledger.effects()) == (tree.ANSWER, tree.EFFECTS)
    assert [what for _, what in ledger.entries("effect")].count("pay 5") == 2  # Under one key.
    assert evolve(output.usage, complete=True) == tree.USAGE
    stored = Counter()
    for turn_id, what in ledger.entries("request"):
        if what == "stored":
            stored[turn_id] += 1
        else:  # Each agent has two rounds, and may ask only for the first that is not stored.
            assert stored[turn_id] == what.endswith("after tool")
    assert stored.total() == tree.REPLIES
    records = (await store.export(fork.name))[start:]
    assert {"rewound", "compacted"} <= {each.reason for each in records if type(each) is Snapshot}
    assert [each.by for each in map(innermost, records) if getattr(each, "by", None)] == ["ann"]
    assert (await store.read(fork.name)).state(tree.Todo).items == ["invoice"]
