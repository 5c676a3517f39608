"""What only Temporal's engine must get right when nobody is watching."""

import asyncio
import contextlib
import dataclasses
import json
from datetime import timedelta

import pytest
import trio
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from bareloop import ApiError, BareLoop, ConfigError, SessionError, ToolSpec, TurnCancelled
from bareloop.testing import Call, ScriptedClient, Status
from tests.integrations.temporal import agent
from tests.integrations.temporal.conftest import until
from tests.integrations.temporal.test_client import with_sdk
from tests.runner.chats import shown, watched
from tests.runner.test_runner import CHARGE, refund, text_of
from tests.runner.test_waiting import results, soon, until_held


@dataclasses.dataclass
class Verdict:
    reasoning: str
    answer: bool


@contextlib.contextmanager
def store_is_down_for_the_client(store):
    async def refuse(session_id):
        raise SessionError("it is down", kind="store")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.submissions, "position", refuse)
        yield


def describe(cluster, name):
    return with_sdk(cluster, lambda sdk: sdk.get_workflow_handle(f"bareloop/{name}").describe())


async def test_schemas_and_answers_keep_their_order(chats, runner):
    schema = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "string"}}}
    chat = chats(Call("sleep"), '{"reasoning": "So.", "answer": true}', name="sleepy")
    turn = await chat.submit(
        "Judge", output_type=Verdict, tools=[ToolSpec("find", "Find.", schema)]
    )
    [nap] = (await turn.output()).pending
    await chat.resolve(nap.id, {"z": 1, "a": 2})
    assert (await turn.final_output()).value == Verdict("So.", True)
    sent = json.dumps(chat.requests[0].json)
    assert sent.index('"reasoning": {') < sent.index('"answer": {')
    assert sent.index('"z": {') < sent.index('"a": {')
    assert await results(runner, chat.name) == ["woke to {'z': 1, 'a': 2} for None"]


async def test_a_deleted_conversation_stays_deleted_and_its_ids_are_free(
    cluster, chats, runner, store
):
    async def make_the_timer_due(sdk):
        line = f"bareloop/{chat.name}"
        await sdk.get_workflow_handle(line).signal("join", f"{line}/{timer.turn_id}")

    chat = chats(refund(1, "a"))
    await text_of(chat.submit("Refund", turn_id="1"))
    await until_held(runner, await chat.submit("Held", turn_id="2", behind=True))
    timer = await chat.submit("Timer", at=soon(1e4))
    await store.delete(chat.name)
    assert await runner.queued(chat.name) == []
    assert await text_of(chat.submit("New 2", turn_id="2")) == "Re: New 2"
    await store.delete(chat.name)
    await with_sdk(cluster, make_the_timer_due)
    with pytest.raises(ConfigError, match="was deleted"):
        await timer.output()
    with pytest.raises(ConfigError):
        await store.read(chat.name)

    for turn_id in "12":
        assert await text_of(chat.submit(f"New {turn_id}", turn_id=turn_id)) == f"Re: New {turn_id}"
    assert await chat.history() == ["New 1", "Re: New 1", "New 2", "Re: New 2"]


async def test_a_new_turn_takes_nothing_from_the_deleted_one_that_had_its_id(chats, open_another):
    name = chats().name
    async with open_another(task_queue="unserved", max_waiting=1) as runner:
        for turn_id, at in ("a", None), ("b", soon(1e4)), ("c", soon(2e4)):
            await runner.submit(name, "Old", turn_id=turn_id, at=at)
        await runner.store.delete(name)
        await runner.submit(name, "New", turn_id="d")
        for turn_id, at in ("a", soon(4e4)), ("b", soon(5e4)), ("c", soon(3e4)):
            await runner.submit(name, "New", turn_id=turn_id, at=at)
        queued = [(each.turn_id, each.state) for each in await runner.queued(name)]
    assert queued == [("d", "ready"), ("c", "scheduled"), ("a", "scheduled"), ("b", "scheduled")]


async def test_a_delete_reaches_a_turn_that_was_submitted_while_the_store_was_down(
    cluster, chats, runner, store
):
    chat = chats(refund(1, "a"))
    await text_of(chat.submit("Refund"))
    with store_is_down_for_the_client(store):
        held = await chat.submit("Held", behind=True)
        await chat.submit("Timer", turn_id="timer", at=soon(1e4))
    await until_held(runner, held)
    while not await (await describe(cluster, f"{chat.name}/timer")).memo_value("receipt"):  # noqa: ASYNC110
        await trio.sleep(0.05)
    await store.delete(chat.name)
    assert await runner.queued(chat.name) == []
    assert await text_of(chat.submit("New", turn_id="timer")) == "Re: New"
    with pytest.raises(ConfigError, match="was deleted"):
        await held.output()
    assert await chat.history() == ["New", "Re: New"]


async def test_a_cancel_needs_no_worker_to_take_a_prompt_out_of_line(chats, open_another):
    name = chats().name
    async with open_another(task_queue="unserved") as runner:
        late, early = [await runner.submit(name, "Timer", at=soon(n)) for n in (2e11, 1e4)]
        first, second = [await runner.submit(name, text) for text in ("One", "Two")]
        assert await runner.line(name) == [first, second, early, late]
        for turn in first, early:
            await turn.cancel()
        assert [each.prompt.text for each in await runner.queued(name)] == ["Two", "Timer"]


async def test_timers_run_in_the_order_of_their_times(chats):
    chat, at = chats(CHARGE, "Paid."), soon(1)
    await chat.submit("Pay")
    timers = [await chat.submit(str(n), at=at + timedelta(milliseconds=n)) for n in range(3)]
    distant = await chat.submit("Distant", at=soon(2e11))
    chat.release()
    await timers[-1].output()
    assert (await chat.history())[4::2] == ["0", "1", "2"]
    await distant.cancel()
    with pytest.raises(TurnCancelled):
        await distant.output()


async def test_a_turn_is_put_aside_for_as_long_as_its_client_asked(chats, open_another):
    busy = Status(429, headers={"retry-after": "600"})
    patient, hasty, plain = chats(busy), chats(Status(503)), chats(busy)
    async with open_another(retry_for=timedelta(hours=1)) as runner:
        first, second = [await runner.submit(patient.name, text) for text in ("One", "Two")]
        with pytest.raises(ApiError):  # The default is too short for that wait.
            await text_of(plain.submit("Hello"))
        await until(lambda: patient.requests)
        assert [each.state for each in await runner.queued(patient.name)] == ["begun", "ready"]
        assert await first.cancel("enough")
        with pytest.raises(TurnCancelled, match="enough"):
            await first.output()
        assert (await second.output()).text.startswith("Re: ")
    async with open_another(retry_for=None) as runner:
        with pytest.raises(ApiError):
            await text_of(runner.submit(hasty.name, "Hello"))


async def test_a_deadline_in_a_fork_wakes_it(chats, runner):
    source, fork = chats(refund(1, "urgent"), "Source."), chats("Fork.")
    turn = await source.submit("Refund", turn_id="1")
    await turn.output()
    await runner.store.fork(source.name, fork.name)
    assert (await turn.final_output()).text == "Source."
    await runner.find(fork.name, "1").final_output()
    assert (await fork.history())[:3] == ["Refund", "refund()", "denied"]


async def test_a_deadline_that_no_worker_set_wakes_on_its_conversations_task_queue(
    cluster, chats, runner, open_another, store
):
    chat, fork = chats(), chats()
    await text_of(chat.submit("Hello"))
    worker = cluster.workers.start("--task-queue=other")
    try:
        async with open_another(task_queue="other") as other:
            await text_of(other.submit(chat.name, "Move"))
    finally:
        worker.kill()  # So only the workers of another task queue can find the deadline.

    async with store.open(chat.name) as journal:
        options = {"journal": journal, "tools": [agent.refund], "approve": agent.approve}
        await BareLoop(ScriptedClient(refund(1, "urgent")), **options).turn("Refund")
        await store.fork(chat.name, fork.name)
    for name in chat.name, fork.name:
        with trio.fail_after(60):
            while (wake := await runner.current(name)) is None:  # noqa: ASYNC110
                await trio.sleep(0.1)
        assert (await describe(cluster, f"{name}/{wake.turn_id}")).task_queue == "other"


async def test_a_turn_outlasts_temporals_memory_of_it(cluster, chats, runner):
    async def forget(sdk):
        for name in names:
            execution = WorkflowExecution(workflow_id=name)
            await sdk.workflow_service.delete_workflow_execution(
                DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=execution)
            )

    async def is_known(sdk):
        try:
            return [await sdk.get_workflow_handle(name).describe() for name in names[-1:]]
        except RPCError:
            return False

    chat = chats(refund(1, "a"), "Refunded.")
    first = await chat.submit("Refund", turn_id="1")
    await first.output()
    names = [f"bareloop/{chat.name}/1"]
    await with_sdk(cluster, forget)
    while await with_sdk(cluster, is_known):  # noqa: ASYNC110
        await trio.sleep(0.2)

    assert not (await chat.submit("Refund", turn_id="1")).is_new
    [call] = (await first.output()).pending
    await chat.resolve(call.id, True)
    assert (await first.final_output()).text == "Refunded."
    assert shown(await watched(first)) == "|"
    assert chat.notes == ["refund:1"]


async def test_a_turn_that_kills_its_workers_fails_and_the_line_goes_on(
    cluster, chats, open_another
):
    chat = chats(*[Call("crash")] * 4, name="poison")
    for _ in range(5):
        cluster.workers.start("--task-queue=poison", "--takeover-after=2")
    doomed = cluster.workers.all[-5:]
    try:
        async with open_another(task_queue="poison", takeover_after=2) as runner:
            turn, after = [await runner.submit(chat.name, text) for text in ("Crash", "Next")]
            with pytest.raises(SessionError, match=r"4 processes died .* while it ran crash"):
                await turn.output()
            assert (await after.output()).text.startswith("Re: ")
        assert sum(each.alive for each in doomed) == 1
    finally:
        for each in doomed:
            each.kill()


async def test_a_held_turn_keeps_its_place_when_both_workflows_continue_as_new(
    cluster, chats, runner, store
):
    async def lengthen_their_histories(sdk):
        line, turn = (sdk.get_workflow_handle(f"bareloop/{chat.name}{end}") for end in ("", "/2"))
        first_run = (await turn.describe()).run_id
        for _ in range(11):
            await asyncio.gather(*(line.signal("leave", "nobody") for _ in range(25)))
            await asyncio.gather(*(turn.signal("go", 99) for _ in range(25)))
        return first_run

    chat = chats(CHARGE, refund(1, "a"), refund(2, "b"), "Refunded.")
    await chat.submit("Refund")
    with store_is_down_for_the_client(store):  # So only its time says that it came before the call.
        held = await chat.submit("Held", turn_id="2")
    chat.release()
    await until_held(runner, held)
    timer = await chat.submit("Timer", at=soon(1e6))
    first_run = await with_sdk(cluster, lengthen_their_histories)
    assert [each.state for each in await runner.queued(chat.name)] == ["held", "scheduled"]
    await text_of(chat.resolve("a", True))
    await until_held(runner, held)
    await chat.resolve("b", True)
    assert (await held.output()).text == "Re: Held"
    assert chat.notes == ["charge", "refund:1", "refund:2"]
    last = await describe(cluster, f"{chat.name}/2")
    assert last.run_id != first_run and await last.memo_value("receipt")
    assert await runner.line(chat.name) == [timer]
