"""Submitting, ordering, steering and cancelling, while the workers are well."""

import asyncio

import pytest
import trio
from temporalio.client import Client

from bareloop import (
    ApiError,
    ConfigError,
    Image,
    LoopError,
    SessionError,
    TurnCancelled,
    open_store,
)
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.temporal import open_temporal
from bareloop.testing import Call, Say, Stall, Status
from tests.integrations.temporal.conftest import until, until_it_says, until_left
from tests.outside import kept_port

STALL = Say("Let me", then=Stall())
CHARGE = Call("charge", {"wait": True})


async def with_sdk(cluster, function):
    async def run():
        return await function(await Client.connect(cluster.address))

    return await trio.to_thread.run_sync(asyncio.run, run())


async def cancelled(turn):
    with pytest.raises(TurnCancelled) as caught:
        await turn.output()
    return caught.value


async def test_a_worker_runs_many_turns_at_once(chats):
    many = [chats(CHARGE, "Paid.") for _ in range(12)]
    turns = [await chat.submit("Pay") for chat in many]
    await until(lambda: all(chat.notes for chat in many))
    for chat in many:
        chat.release()
    assert [(await turn.output()).text for turn in turns] == ["Paid."] * 12


async def test_order_holds_across_continue_as_new(cluster, chats):
    chat = chats(CHARGE, "Paid.")
    first = await chat.submit("Pay")
    name = f"bareloop/{chat.name}"
    run = await with_sdk(cluster, lambda sdk: sdk.get_workflow_handle(name).describe())
    turns = [await chat.submit(f"secret {n}") for n in range(2)]

    async def lengthen_its_history(sdk):
        line = sdk.get_workflow_handle(name)
        while (await line.describe()).run_id == run.run_id:
            await asyncio.gather(*(line.signal("leave", "nobody") for _ in range(25)))

    await with_sdk(cluster, lengthen_its_history)
    turns += [await chat.submit(f"secret {n}") for n in range(2, 4)]
    chat.release()
    await turns[-1].output()

    said = [text for n in range(4) for text in (f"secret {n}", f"Re: secret {n}")]
    assert await chat.history() == ["Pay", "charge()", "ok", "Paid.", *said]
    assert (await first.output()).text == "Paid."
    history = await with_sdk(
        cluster, lambda sdk: sdk.get_workflow_handle(name, run_id=run.run_id).fetch_history()
    )
    assert history.events[-1].workflow_execution_continued_as_new_event_attributes.input.payloads
    assert not any(b"secret" in event.SerializeToString() for event in history.events)


async def test_a_half_submitted_turn_runs(cluster, chats, store, temporal, monkeypatch):
    start_workflow = Client.start_workflow

    async def die_before_joining(sdk, workflow, *args, **options):
        if workflow == "bareloop.conversation.v1":
            raise ConnectionError
        return await start_workflow(sdk, workflow, *args, **options)

    idle, busy = chats(), chats(CHARGE, "Paid.")
    await busy.submit("Pay")
    monkeypatch.setattr(Client, "start_workflow", die_before_joining)
    async with open_temporal(store, address=cluster.address, takeover_after=1) as doomed:
        for chat in (busy, idle):
            with pytest.raises(ConnectionError):
                await doomed.submit(chat.name, "Hello", turn_id="half")
    assert (await temporal.find(idle.name, "half").output()).text == "Re: Hello"
    assert len(busy.requests) <= 1
    busy.release()
    await temporal.find(busy.name, "half").output()
    assert await busy.history() == ["Pay", "charge()", "ok", "Paid.", "Hello", "Re: Hello"]


async def test_a_cancel_while_the_turn_waits_for_its_conversation(cluster, chats, store):
    chat = chats()
    async with store.open(chat.name):
        turn = await chat.submit("Hello")
        await until_left(cluster, turn, "open elsewhere")
        assert not await turn.cancel()
    await cancelled(turn)
    assert (chat.requests, await turn.messages()) == ([], ())


async def test_no_cancel_is_lost_on_the_way_from_queued_to_running(chats):
    async def race(delay):
        chat = chats(STALL)  # So a lost cancel would never end.
        turn = await chat.submit("Hello")
        await trio.sleep(delay)
        await turn.cancel()
        await cancelled(turn)

    async with trio.open_nursery() as nursery:
        for step in range(12):
            nursery.start_soon(race, step * 0.06)


async def test_an_operator_may_cancel_or_terminate_a_turn(cluster, chats):
    chat = chats(STALL)
    running, waiting, last = [await chat.submit(text) for text in ("One", "Two", "Three")]
    await until(lambda: chat.requests)

    async def end_them(sdk):
        await sdk.get_workflow_handle(f"bareloop/{chat.name}/{waiting.turn_id}").terminate()
        await sdk.get_workflow_handle(f"bareloop/{chat.name}/{running.turn_id}").cancel()

    await with_sdk(cluster, end_them)
    await cancelled(running)
    await cancelled(waiting)
    await last.output()
    assert await chat.history() == ["One", "Three", "Re: Three"]


async def test_a_full_line_turns_a_prompt_away(cluster, chats):
    chat = chats(STALL)
    line = f"bareloop/{chat.name}"

    async def fill(sdk):
        # Its first entry is a conversation that is busy, and so never answers.
        turns = [f"bareloop/{busy.name}", *map(str, range(999))]
        name = "bareloop.conversation.v1"
        await sdk.start_workflow(name, {"turns": turns}, id=line, task_queue="bareloop")

    busy = chats(STALL)
    blocker = await busy.submit("Talk")
    await with_sdk(cluster, fill)
    assert "1,000 turns waiting" in (await cancelled(await chat.submit("One more"))).reason
    await with_sdk(cluster, lambda sdk: sdk.get_workflow_handle(line).terminate())
    await blocker.cancel()


async def test_a_fatal_api_error_is_not_retried_and_a_passing_one_is(chats):
    refusal = Status(401, body={"error": {"message": "Bad key. " * 50_000}})
    fatal, passing = chats(refusal), chats(Call("charge"), Status(500), "Paid.")
    one, other = await fatal.submit("Hello"), await passing.submit("Pay")
    with pytest.raises(ApiError, match="Bad key") as caught:
        await one.output()
    error = caught.value
    assert (error.kind, error.status, error.output.stop_reason) == ("auth", 401, "error")
    assert (await other.output()).text == "Paid."
    assert await passing.history() == ["Pay", "charge()", "ok", "Paid."]
    assert len(fatal.requests) == 1
    assert (await (await fatal.submit("Again")).output()).text == "Re: Again"


async def test_a_mistake_in_the_factory_reaches_the_client(chats):
    with pytest.raises(LoopError, match="raised KeyError"):
        await (await chats(name="buggy").submit("Hello")).output()
    with pytest.raises(ConfigError, match="journal=journal"):
        await (await chats(name="no_journal").submit("Hello")).output()


async def test_big_prompts_and_outputs(chats, store):
    reply = "é" * 2_500_000
    chat = chats(reply)
    with pytest.raises(ConfigError, match="Temporal can carry 2,000,000"):
        await chat.submit("x" * 2_000_000)
    prompt = ["x" * 1_999_000, Image(url="http://127.0.0.1:1/never-fetched.png")]
    turn = await chat.submit(prompt)
    assert (await turn.output()).text == reply
    [sent] = chat.requests[0].messages
    assert (sent.text, sent.parts[1].url) == (prompt[0], prompt[1].url)
    await store.delete(chat.name)
    with pytest.raises(ConfigError, match="only in its journal"):
        await turn.output()


async def test_any_string_names_a_conversation(temporal):
    turn = await temporal.submit("a/b\0\ud800 " + "é" * 900, "Hello", turn_id="\ud800\0")
    assert (await turn.output()).text == "Re: Hello"


async def test_bad_input(temporal):
    for arguments, words in [
        (("", "Hi"), "session_id is a string of 1 to 1000"),
        ((7, "Hi"), "not int"),
        (("chat", " "), "the prompt is empty"),
        (("chat", None), "a prompt is a string"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await temporal.submit(*arguments)
    unknown = temporal.find("nobody", "nothing")
    for call in (unknown.output, unknown.cancel, unknown.messages):
        with pytest.raises(ConfigError, match="never submitted"):
            await call()
    with pytest.raises(ConfigError, match="reason is a string"):
        await unknown.cancel("x" * 1001)


@pytest.fixture
def nobody():
    with kept_port() as port:
        yield f"127.0.0.1:{port}"


async def test_bad_connections(cluster, store, nobody):
    for given, options, error, words in [
        (cluster.url, {}, ConfigError, "result of `async with open_store"),
        (store, {"address": nobody}, SessionError, "cannot reach Temporal"),
        (store, {"address": f"me:secret@{nobody}"}, ConfigError, "is HOST:PORT;"),
        (store, {"namespace": "absent"}, ConfigError, "no namespace 'absent'"),
        (store, {"retry_for": 60}, ConfigError, "retry_for is a timedelta"),
        (store, {"takeover_after": 0}, ConfigError, "at least 1"),
    ]:
        with pytest.raises(error, match=words):
            async with open_temporal(given, **{"address": cluster.address, **options}):
                pass


async def test_a_turn_outlives_its_client(cluster, chats, store, temporal):
    chat = chats(CHARGE, "Paid.")

    async def wait_in_vain(turn):
        with pytest.raises(ConfigError, match="client was closed"):
            await turn.output()

    async with trio.open_nursery() as nursery, open_temporal(store, address=cluster.address) as own:
        turn = await own.submit(chat.name, "Pay")
        nursery.start_soon(wait_in_vain, turn)
        with trio.move_on_after(0.05):
            await turn.output()
    chat.release()
    assert (await temporal.find(chat.name, turn.turn_id).output()).text == "Paid."


def test_from_asyncio(cluster):
    cluster.scripts["asyncio"].append(STALL)

    async def main():
        async with open_bridge() as bridge:
            store = await bridge.enter(open_store(cluster.url))
            temporal = await bridge.enter(open_temporal(store, address=cluster.address))
            turn = await bridge.run(temporal.submit, "asyncio", "Hello")
            await bridge.run(until_it_says, turn, "Let me")
            assert await bridge.run(turn.cancel, "Let me")
            with pytest.raises(TurnCancelled, match="Let me"):
                await bridge.run(turn.output)

    asyncio.run(main())
