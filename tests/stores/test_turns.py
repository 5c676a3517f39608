"""The past as turns: their calls, agents and states, in pages that cost only what they hold."""

import os
import random
from datetime import timedelta

import attrs
import pytest
import trio

from bareloop import (
    AgentEvent,
    BareLoop,
    ConfigError,
    File,
    Message,
    MessageAdded,
    SlidingWindow,
    Snapshot,
    State,
    Summarizer,
    Suspend,
    ToolContext,
    ToolFinished,
    Usage,
    agent_tool,
    open_store,
    to_dict,
    tool,
)
from bareloop.conversation.history import History
from bareloop.conversation.past import turns_of
from bareloop.stores.reader import events_in
from bareloop.testing import Call, Say, ScriptedClient
from tests.stores.helpers import fill, refused, said, sql, texts, until


@attrs.define
class Notes:
    items: list[str] = attrs.Factory(list)


@tool
async def note(item: str, notes: State[Notes]) -> None:
    notes.items.append(item)


@tool
async def pay() -> str:
    return "paid"


@tool
async def nap(context: ToolContext):
    return "awake" if context.wake else Suspend(until=timedelta(days=30))


async def approve(call):
    return Suspend(question="Pay?") if call.name == "pay" else True


def obey(request):
    """A model that calls the tools which its prompt names before a colon, and then answers."""
    last = request.messages[-1]
    names, colon, rest = last.text.partition(":")
    if last.tool_results or not colon or request.aside:
        return "done"
    arguments = {"note": {"item": rest[:8]}, "helper": {"prompt": rest}}
    return Say(*(Call(name, arguments.get(name, {})) for name in names.split()))


def make_loop(journal=None, **options):
    def inner():
        return BareLoop(ScriptedClient(default=obey), tools=[note, pay, nap])

    helper = agent_tool(inner, name="helper", description="Helps.")
    client, tools = ScriptedClient(default=obey), [note, pay, nap, helper]
    return BareLoop(client, tools=tools, approve=approve, journal=journal, **options)


def outline(turns):
    return [
        (turn.number, turn.turn_ids, [*map(to_dict, turn.messages)], turn.usage, turn.ending)
        for turn in turns
    ]


@pytest.mark.parametrize(
    ("location", "seed"), [("sqlite", 2), ("postgres", 3)], indirect=["location"]
)
async def test_pages_follow_random_turns_rewinds_forks_and_compactions(location, seed):
    """A loop without a journal or a compactor does the same, and says what the past must be."""
    chance, model, session_id = random.Random(seed), make_loop(), "chat"
    compactor = [SlidingWindow, Summarizer][seed % 2](context_window=2500)

    async def act(loop, n, prompt, back):
        if back:
            await loop.rewind(back)
        await loop.turn(prompt, turn_id=f"t{n}")
        if loop.pending and n % 3:
            await loop.resolve(loop.pending[0].id, True)
            await loop.turn(None, turn_id=f"r{n}")

    async with open_store(location) as store:
        standing = []
        for n in range(30):
            tools = chance.choice(["", "note:", "note pay:", "nap:", "helper:note pay:"])
            prompt = f"{tools}{n} " + "word " * chance.choice([5, 300])
            back = chance.choice(standing[-5:]) if standing and chance.random() < 0.3 else None
            if back:
                del standing[standing.index(back) :]
            standing.append(f"t{n}")
            await act(model, n, prompt, back)
            if back and chance.random() < 0.4:
                await store.fork(session_id, session_id := f"fork {n}", before=back)
                back = None
            async with store.open(session_id) as journal:
                await act(loop := make_loop(journal, compactor=compactor), n, prompt, back)
                assert loop.state(Notes) == model.state(Notes)
            transcript = await store.read(session_id)
            assert texts(transcript.messages) == texts(model.history)
            assert (transcript.status, transcript.state(Notes)) == (
                model.status,
                model.state(Notes),
            )

        records = await store.export(session_id)
        assert any(getattr(each, "reason", None) == "compacted" for each in records)
        turns = (await store.reader.page(session_id, limit=3)).turns
        while turns[0].number:
            turns[:0] = (await store.reader.page(session_id, turns[0].number, limit=3)).turns
        assert [turn.turn_id for turn in turns] == standing
        assert outline(turns) == outline(turns_of(records))

        sql(location, "UPDATE bareloop_conversations SET indexed_to = 0")
        sql(location, "DELETE FROM bareloop_turns")
        assert outline((await store.reader.page(session_id, limit=None)).turns) == outline(turns)


async def test_a_turn_shows_its_agents_waits_and_usage(location):
    async def last_turn(session_id="chat"):
        return (await store.reader.page(session_id)).turns[-1]

    def states(turn):
        return [(call.state, *map(states, call.agent)) for call in turn.calls]

    async with open_store(location) as store, store.open("chat") as journal:
        loop = make_loop(journal)
        await loop.turn("helper:note pay nap:x", turn_id="t", metadata={"user": "ann"})
        inner = [("finished",), ("waiting",), ("waiting",)]
        assert states(await last_turn()) == [("waiting", inner)]

        await loop.resolve(loop.pending[0].id, True, by="ann")
        assert states(await last_turn())[0][1][1] == ("approved",)
        await store.fork("chat", "copy")
        inner = [("finished",), ("waiting",), ("finished",)]
        assert states(await last_turn("copy")) == [("waiting", inner)]
        assert (await store.reader.head("copy")).history.deadline is None

        await loop.resolve(loop.pending[0].id, "wake up")
        output = await loop.turn(None)
        turn = await last_turn()
        _, paid, slept = turn.calls[0].agent[0].calls
        assert (paid.waits[0].pending.question, paid.waits[0].answer.by) == ("Pay?", "ann")
        assert (slept.waits[0].answer.answer, slept.result.text) == ("wake up", "awake")
        assert (turn.usage, turn.options.metadata) == (output.usage, {"user": "ann"})
        assert turn.at <= turn.steps[0].at and turn.ending.stop_reason == "end_turn"
        assert [each.usage for each in await store.list(prefix="chat")] == [output.usage]

        events = [each for each in events_in(turn) if isinstance(each, AgentEvent)]
        assert sum(isinstance(each.event, ToolFinished) for each in events) == 3
        records = await store.export("chat")
        assert all(records[each.position].call_id == each.call_id for each in events)


async def test_a_new_prompt_ends_the_calls_of_an_agent_that_waited(path):
    async with open_store(path) as store, store.open("chat") as journal:
        loop = make_loop(journal)
        await loop.turn("helper:pay nap:x")
        await loop.turn("never mind")
        first, _ = await journal.turns()
    outcomes = [call.result.outcome for call in first.calls[0].agent[0].calls]
    assert outcomes == ["not_started", "interrupted"]


async def test_a_turn_is_found_by_any_of_its_ids_even_when_rewound(location):
    async with open_store(location) as store, store.open("chat") as journal:
        loop = make_loop(journal)
        await loop.turn("pay:", turn_id="asked")
        await loop.resolve(loop.pending[0].id, True)
        await loop.turn(None, turn_id="answered")
        for turn_id in ("asked", "answered"):
            turn = await store.reader.turn("chat", turn_id)
            assert (turn.turn_ids, turn.rewound) == (["asked", "answered"], False)

        await loop.rewind("answered")
        assert (await store.read("chat")).messages == loop.history and len(loop.history) == 3
        with pytest.raises(ConfigError, match="it was rewound"):
            await loop.rewind("answered")
        await loop.turn(None, turn_id="again")
        assert (await store.read("chat")).messages == loop.history

        await loop.rewind()
        await loop.turn("edited", turn_id="edit")
        turn = await store.reader.turn("chat", "asked")
        assert (turn.prompt.text, turn.rewound) == ("pay:", True)
        assert await store.reader.turn("chat", "none") is None


@pytest.mark.parametrize("harder", ["steering", "checkpoint"])
async def test_a_cut_before_a_resumed_turn_keeps_its_calls_and_steering(path, harder):
    calls = Say(Call("pay", id="a"), Call("pay", id="b"))
    async with open_store(path) as store:
        async with store.open("source") as journal:
            client = ScriptedClient(calls, "done")
            loop = BareLoop(client, tools=[pay], approve=approve, journal=journal)
            await loop.turn("Pay", turn_id="first")
            for call in loop.pending:
                await loop.resolve(call.id, True)
            await loop.turn(None, turn_id="resumed")
        *records, answer = await store.export("source")
        kept = list(loop.history[:-1])
        if harder == "steering":  # It was queued under the first id.
            kept.append(Message("user", "Quickly", turn_id="first", source="steer"))
            records.append(MessageAdded(kept[-1]))
        else:
            records.insert(-1, History(records[:-1]).snapshot())
        async with store.open("chat") as journal:
            await journal.append([*records, answer])
            await store.fork("chat", "fork", before="resumed")
            await (loop := make_loop(journal)).rewind("resumed")
        assert list(loop.history) == kept
        for name in "chat", "fork":
            assert list((await store.read(name)).messages) == kept


async def test_the_list_of_conversations_that_wait(location):
    async def waiting():
        return {each.session_id for each in await store.list(waiting=True)}

    async with open_store(location) as store:
        for prompt in ("hello", "pay:", "nap:", "helper:pay:"):
            async with store.open(prompt) as journal:
                await make_loop(journal).turn(prompt)
        assert await waiting() == {"pay:", "helper:pay:"}
        [(deadline,)] = sql(location, "SELECT max(deadline) FROM bareloop_conversations")
        assert deadline == (await store.read("nap:")).pending[0].until.timestamp()
        await store.fork("pay:", "copy")
        async with store.open("pay:") as journal:
            await make_loop(journal).rewind()
        assert await waiting() == {"copy", "helper:pay:"}


async def test_the_last_turns_are_read_and_changed_without_the_past(location):
    records = []
    for n in range(60):
        prompt = Message("user", "go", turn_id=str(n))
        reply = Message("assistant", "ok", turn_id=str(n), usage=Usage(1, 1))
        records += [MessageAdded(prompt), MessageAdded(reply)]
        records += [Snapshot("compacted", (prompt, reply))] if n % 10 == 0 else []
    await fill(location, *records)
    sql(location, "UPDATE bareloop_records SET data = 'rubbish' WHERE position < 100")
    async with open_store(location) as store, store.open("chat") as journal:
        assert (await store.reader.turn("chat", "55")).number == 55
        await store.fork("chat", "copy", before="58")
        await make_loop(journal).rewind("56")
        for session_id, turns, tokens in ("chat", 56, 60), ("copy", 58, 58):
            head, page = await store.reader.page(session_id, limit=2)
            assert (head.status, head.usage.input_tokens) == ("idle", tokens)
            assert [turn.turn_id for turn in page] == [str(turns - 2), str(turns - 1)]


def stored_bytes(location):
    query = "SELECT coalesce(sum(length(data)), 0) FROM bareloop_{}"
    return sum(sql(location, query.format(table))[0][0] for table in ("records", "texts"))


async def test_a_file_is_stored_once_and_deleted_with_its_conversation(location):
    file = File(b"%PDF-" + os.urandom(1_500_000))
    prompt = Message("user", ["é\ud800\0" * 1000, file], turn_id="t")
    records = [MessageAdded(prompt), Snapshot("compacted", (prompt,))]
    async with open_store(location) as store:
        for more in (records, records[1:], [Snapshot("checkpoint", (prompt,))]):
            async with store.open("chat") as journal:
                await journal.append(more)
        assert 2_000_000 < stored_bytes(location) < 2_020_000
        await store.fork("chat", "before", before="t")
        assert stored_bytes(location) < 2_020_000
        await store.fork("chat", "copy")
        await store.delete("chat")
        assert (await store.export("copy"))[:2] == records
        await store.delete("copy")
        await store.delete("before")
    assert not stored_bytes(location) and not sql(location, "SELECT 1 FROM bareloop_turns")


async def test_asking_again_does_not_repeat_the_earlier_states(path):
    async with open_store(path) as store, store.open("chat") as journal:
        loop = make_loop(journal)
        for n in range(20):
            await loop.turn(f"note:{n}")
            await loop.turn("dropped")
            await loop.rewind()
        expected = journal.load()[0]
    rows = sql(path, "SELECT data FROM bareloop_records")
    assert sum(data.count('"index":') for (data,) in rows) < 70  # Not 210.
    async with open_store(path) as store, store.open("chat") as journal:
        assert to_dict(journal.load()[0]) == to_dict(expected)


async def test_other_conversations_write_while_a_large_write_goes_on(location):
    async def write_large():
        await large.append([said(os.urandom(5_000_000).hex())])

    seen = set()
    async with (
        open_store(location) as store,
        store.open("a") as large,
        store.open("b") as small,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(write_large)
        while nursery.child_tasks:
            await small.append([said("small")])
            seen.update(sql(location, "SELECT count(*) FROM bareloop_texts"))
    assert len(seen) > 3  # Small writes were made between its pieces.


async def test_a_read_that_meets_a_delete_is_whole_or_finds_nothing(location):
    async def keep_reading():
        with pytest.raises(ConfigError, match="no conversation 'chat'"):
            while True:
                assert len(await store.reader.records("chat", 450)) == 650

    await fill(location, *(said(str(n)) for n in range(1100)))
    async with open_store(location) as store, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(keep_reading)
        await store.delete("chat")


async def test_a_delete_that_is_cancelled_half_way_is_finished(location):
    await fill(location, *(said(str(n)) for n in range(1500)))
    async with open_store(location) as store:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.delete, "chat")
            while await store.list():
                pass
            nursery.cancel_scope.cancel()
        await until(lambda: not sql(location, "SELECT 1 FROM bareloop_conversations"))
    assert not stored_bytes(location)


@pytest.mark.parametrize(
    "harm", ["DELETE FROM bareloop_texts", "UPDATE bareloop_texts SET data = 'x'"]
)
async def test_a_damaged_text_is_noticed(location, harm):
    await fill(location, said("long " * 1000))
    sql(location, harm)
    async with open_store(location) as store:
        with refused("damaged.*a text of"):
            await store.read("chat")
