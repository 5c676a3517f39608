"""What SQLite and PostgreSQL both promise, within one process."""

import gc
import json
import weakref
from datetime import UTC, datetime, timedelta

import pytest
import trio

from bareloop import (
    BareLoop,
    CallStarted,
    ConfigError,
    Message,
    MessageAdded,
    Opaque,
    SlidingWindow,
    Snapshot,
    SteerQueued,
    ToolFinished,
    TurnCancelled,
    TurnClosed,
    from_dict,
    open_store,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, open_fault_server
from tests.stores.helpers import (
    STALLING,
    exactly,
    fill,
    history_of,
    locked,
    mid_stream,
    open_journal,
    outcomes,
    refused,
    said,
    sql,
    texts,
)
from tests.stores.sample import RECORDS


async def test_a_conversation_resumes(location):
    client = ScriptedClient("one", "two")
    for prompt in ("first", "second"):
        async with open_journal(location) as journal:
            loop = BareLoop(client, journal=journal)
            await loop.turn(prompt)
    assert loop.session_id == "chat"
    assert texts(client.requests[1].messages) == ["first", "one", "second"]


async def test_every_kind_of_record_comes_back_exactly(location):
    odd = Message("assistant", [Opaque({"nul": "\0", "half": "\ud800", "big": 2**80, "x": 0.1})])
    records = [*RECORDS, MessageAdded(odd)]
    await fill(location, *records)
    async with open_store(location) as store:
        stored = await store.export("chat")
    assert exactly(stored) == exactly(records)
    assert all(abs(datetime.now(UTC) - each.at) < timedelta(minutes=5) for each in stored)


@pytest.mark.parametrize("wire", ["anthropic", "openai-responses", "gemini"])
async def test_signed_reasoning_without_text_is_sent_back_after_a_reopening(location, wire):
    @tool
    async def look() -> str:
        return "seen"

    steps = Say(Call("look", {}), reasoning=""), "first", "second", "second"
    async with open_fault_server(*steps) as server, server.client(wire) as client:
        async with open_journal(location) as journal:
            loop = BareLoop(client, tools=[look], journal=journal)
            await loop.turn("go")
        await BareLoop(client, tools=[look], history=loop.history).turn("again")
        async with open_journal(location) as journal:
            await BareLoop(client, tools=[look], journal=journal).turn("again")
    from_memory, from_store = (request.json for request in server.requests[2:])
    assert from_store == from_memory
    assert any(name in json.dumps(from_store) for name in ("ignature", "encrypted_content"))
    assert not server.violations


async def test_any_text_is_a_session_id(location):
    ids = ["a", "A", "a ", "../a", "'; DROP TABLE x; --", "%s ? %(me)s", "a\0b", "a\\x00b", "日本"]
    ids += ["\ud83d\ude00", "😀", "\n", "".join(map(chr, range(10_000)))]
    async with open_store(location) as store:
        for n, session_id in enumerate(ids):
            async with store.open(session_id) as journal:
                await journal.append([said(str(n))])
        assert [each.session_id for each in await store.list()] == ids[::-1]
        for n, session_id in enumerate(ids):
            assert await store.export(session_id) == [said(str(n))]


async def test_list_export_and_delete(location):
    async with open_store(location) as store:
        for session_id in ("old", "new", "old"):
            async with store.open(session_id) as journal:
                await journal.append([said(session_id)])
        async with store.open("never used"):
            pass
        latest, other = await store.list()
        assert (latest.session_id, latest.records, other.session_id) == ("old", 2, "new")
        assert latest.created < other.created < latest.updated
        assert abs(datetime.now(UTC) - latest.updated) < timedelta(minutes=5)
        assert await store.list(limit=1) == [latest]

        assert await store.delete("old")
        assert not await store.delete("old")
        with pytest.raises(ConfigError, match="no conversation 'old'"):
            await store.export("old")
        assert sql(location, "SELECT count(*) FROM bareloop_records") == [(1,)]
        async with store.open("old") as journal:
            assert not journal.load()


async def test_export_keeps_what_compaction_and_rewind_dropped(location):
    prompts = [f"{n} " + "word " * 200 for n in range(10)]
    async with open_store(location) as store, store.open("chat") as journal:
        compactor = SlidingWindow(context_window=1500)
        loop = BareLoop(ScriptedClient(default="ok"), journal=journal, compactor=compactor)
        for prompt in prompts:
            await loop.turn(prompt)
        await loop.rewind()
        past = await store.export("chat")
    assert texts(r.message for r in past if isinstance(r, MessageAdded))[::2] == prompts
    assert {r.reason for r in past if isinstance(r, Snapshot)} == {"compacted", "rewound"}
    assert await history_of(location) == loop.history


async def test_rewinds_make_neither_the_file_nor_an_opening_grow_with_the_square(location):
    def reply(request):
        return "ok" if request.messages[-1].tool_results else Call("unknown", {})

    snapshots = []
    async with open_store(location) as store:
        for _ in range(4):
            async with store.open("chat") as journal:
                loop = BareLoop(ScriptedClient(default=reply), journal=journal)
                for _ in range(5):
                    await loop.turn("stays")
                    await loop.turn("dropped")
                    await loop.rewind()
                    snapshots.append(Snapshot("rewound", loop.history))
                    assert list(journal.load()) == snapshots[-1:]
            async with store.open("chat") as journal:
                assert exactly(journal.load()) == exactly(snapshots[-1:])
        assert [r for r in await store.export("chat") if isinstance(r, Snapshot)] == snapshots
        rows = sql(location, "SELECT data FROM bareloop_records")
        assert 20 <= sum(data.count("stays") for (data,) in rows) < 60  # Not 230.

        async with store.open("chat") as journal:
            loop = BareLoop(ScriptedClient(), journal=journal)
            for _ in range(19):
                await loop.rewind()
    assert await history_of(location) == snapshots[0].messages
    assert sql(location, "SELECT length - start FROM bareloop_conversations")[0][0] <= 8


async def test_a_rewind_that_changes_messages_is_stored_as_it_is(location):
    other = Snapshot("rewound", (Message("user", "x"), Message("user", "y")))
    await fill(location, said("a"), said("b"), other)
    assert await history_of(location) == other.messages


async def test_opening_reads_nothing_before_the_last_snapshot(location):
    live = [Snapshot("compacted", (Message("user", "short"),)), *map(said, map(str, range(1000)))]
    await fill(location, said("a"), Snapshot("rewound", ()), said("b"), *live)
    sql(location, "UPDATE bareloop_records SET data = 'rubbish' WHERE position < 3")
    async with open_journal(location) as journal:
        assert list(journal.load()) == live


async def test_a_snapshot_frees_the_records_before_it(location):
    await fill(location, said("loaded"))
    async with open_journal(location) as journal:
        await journal.append([said("appended")])
        before = [weakref.ref(record) for record in journal.load()]
        await journal.append([said("in the same write"), Snapshot("rewound", ()), said("live")])
        gc.collect()
        assert [ref() for ref in before] == [None, None]
        assert list(journal.load()) == [Snapshot("rewound", ()), said("live")]


async def test_one_owner_in_a_process(location):
    await fill(location, said("a"))
    async with open_store(location) as first, open_store(location) as second:
        async with first.open("chat") as journal:
            for store in (first, second):
                with refused("'chat'.* open", "owned"):
                    async with store.open("chat"):
                        pass
                with refused("'chat'.* open", "owned"):
                    await store.delete("chat")
            await journal.append([said("b")])
            assert len(await second.export("chat")) == 2
        async with second.open("chat") as journal:
            assert len(journal.load()) == 2


async def test_a_thousand_conversations_at_once(location):
    everyone, opened = trio.Event(), []

    async def converse(session_id):
        async with store.open(session_id) as journal:
            opened.append(session_id)
            if len(opened) == 1000:
                everyone.set()
                if isinstance(location, str):
                    clients = "SELECT FROM pg_stat_activity WHERE application_name = 'bareloop'"
                    assert len(sql(location, f"{clients} AND datname = current_database()")) == 3
            await everyone.wait()
            await journal.append([said(session_id)])

    async with open_store(location) as store, trio.open_nursery() as nursery:
        for n in range(1000):
            nursery.start_soon(converse, f"chat-{n}")
    query = "SELECT name, data FROM bareloop_conversations JOIN bareloop_records ON id=conversation"
    stored = {name: from_dict(json.loads(data)["record"]) for name, data in sql(location, query)}
    assert stored == {session_id: said(session_id) for session_id in opened}


async def test_the_default_limiter_is_left_alone(location):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    with trio.fail_after(60):
        async with limiter:
            await fill(location, said("a"))
            assert texts(await history_of(location)) == ["a"]


async def test_use_after_the_block(location):
    async with open_store(location) as store:
        async with store.open("chat") as journal:
            client = ScriptedClient(default="ok")
            loop = BareLoop(client, journal=journal)
        with refused("closed when its `async with` block ended"):
            await loop.turn("hello")
        with refused("closed"):
            BareLoop(client, journal=journal)
        assert not client.requests
    for use in (store.list, lambda: store.cancel("chat"), store.open("chat").__aenter__):
        with refused("store was closed"):
            await use()


async def test_closing_a_store_ends_the_turns_that_outlive_it(location):
    async def converse(task_status):
        async with store.open("chat") as journal:
            loop = BareLoop(ScriptedClient(STALLING), journal=journal)
            async with mid_stream(loop) as running:
                task_status.started()
                assert "closed" in str(await running.ending())

    async with trio.open_nursery() as nursery, open_store(location) as store:
        await nursery.start(converse)
    assert texts(await history_of(location)) == ["go"]


async def test_an_error_in_the_block_arrives_as_itself(location):
    with pytest.raises(ZeroDivisionError):
        async with open_journal(location):
            raise ZeroDivisionError
    await fill(location, said("and it is free again"))


async def test_a_cancel_around_the_store_still_lets_the_turn_settle(location):
    @tool(alone=True)
    async def step(stop: bool) -> str:
        if stop:
            scope.cancel()
            await trio.sleep_forever()
        return "real"

    calls = Say(*(Call("step", {"stop": stop}) for stop in (False, True, False)))
    with trio.CancelScope() as scope:
        async with open_journal(location) as journal:
            await BareLoop(ScriptedClient(calls), tools=[step], journal=journal).turn("go")
    assert scope.cancelled_caught
    async with open_journal(location) as journal:
        assert isinstance(journal.load()[-1], TurnClosed)  # So it needs no repair.
    assert outcomes(await history_of(location)) == ["ok", "interrupted", "not_started"]


@pytest.mark.parametrize("steps", [0, 1, 3, 10, 30, 100])
async def test_a_cancelled_open_leaves_the_conversation_free(location, steps):
    async def hold():
        async with store.open("chat"):
            await trio.sleep_forever()

    async with open_store(location) as store:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await fill(location, said("a"))


async def test_a_cancel_during_a_slow_write_leaves_it_whole(location):
    class Slow:
        session_id, load = "chat", tuple

        async def append(self, records):
            if any(isinstance(record, CallStarted) for record in records):
                loop.cancel()
            await trio.sleep(0.1)
            await journal.append(records)

    client, events = ScriptedClient(Say("on it", Call("never", {}))), []
    async with open_journal(location) as journal:
        never = tool(name="never")(lambda: pytest.fail("it ran"))
        loop = BareLoop(client, tools=[never], journal=Slow(), on_event=events.append)
        with pytest.raises(TurnCancelled):
            await loop.turn("go")
    assert await history_of(location) == loop.history
    assert [e.result.outcome for e in events if isinstance(e, ToolFinished)] == ["not_started"]


async def test_after_a_cancelled_append_no_other_is_taken(location):
    async with open_journal(location) as journal:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(journal.append, [said("a"), said("b")])
            for _ in range(3):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        with refused("cancelled; open the conversation 'chat' again"):
            await journal.append([said("c")])
    assert len(await history_of(location)) in (0, 2)


async def test_a_write_that_hangs_ends_the_turn_and_the_journal(location, monkeypatch):
    async with open_journal(location) as journal:
        client = ScriptedClient(default="ok")
        loop = BareLoop(client, journal=journal)
        with locked(location), monkeypatch.context() as patch, refused("took too long"):
            patch.setattr("bareloop.loop.writer.WRITE_DEADLINE", 0.1)
            await loop.turn("first")
        with refused("open the conversation 'chat' again"):
            await loop.turn("second")
    assert not client.requests
    assert texts(await history_of(location)) in ([], ["first"])


async def test_a_record_that_is_not_json_stores_nothing(location):
    async with open_journal(location) as journal:
        with refused("not JSON"):
            await journal.append([said("a"), MessageAdded(Message("user", [Opaque({"x": 1j})]))])
        await journal.append([said("b")])
    assert texts(await history_of(location)) == ["b"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("UPDATE bareloop_records SET data = replace(data, 'two', 'too')", "record 1 does not"),
        ("DELETE FROM bareloop_records WHERE position = 1", "record 1 is missing"),
        ("DELETE FROM bareloop_records WHERE position = 2", "damaged"),
        ("UPDATE bareloop_conversations SET length = 2", "does not match its records"),
        ("UPDATE bareloop_records SET data = '{}', checksum = 2745614147", "newer format"),
    ],
)
async def test_a_bad_record_is_named_and_left_alone(location, harm, message):
    await fill(location, said("one"), said("two"), said("three"))
    sql(location, harm)
    before = sql(location, "SELECT * FROM bareloop_records")
    async with open_store(location) as store:
        for _ in range(2):
            with refused(message):
                await store.open("chat").__aenter__()
        with refused(message):
            await store.export("chat")
        assert sql(location, "SELECT * FROM bareloop_records") == before
        assert await store.delete("chat")


async def test_bad_arguments(location):
    async with open_store(location) as store, store.open("chat") as journal:
        for misuse in (
            lambda: store.open("").__aenter__(),
            lambda: store.export(42),
            lambda: store.list(limit=-1),
            lambda: store.cancel("chat", 42),
            lambda: store.cancel("chat", turn_id=42),
            lambda: store.steer("chat", " "),
            lambda: journal.append([Message("user", "not a record")]),
        ):
            with pytest.raises(ConfigError):
                await misuse()


@pytest.mark.parametrize("same_store", [True, False])
async def test_cancel_and_steer_by_id(location, same_store):
    text = "a long way round, é\0 " * 10_000
    async with open_store(location) as owner, open_store(location) as other:
        store = owner if same_store else other
        assert not await store.cancel("chat")
        async with owner.open("chat") as journal:
            loop = BareLoop(ScriptedClient(STALLING, STALLING, "fine"), journal=journal)
            assert not await store.cancel("chat")
            async with mid_stream(loop, turn_id="t1") as running:
                assert not await store.cancel("chat", turn_id="t0")
                assert not await store.steer("chat", "no", turn_id="t0")
                assert await store.steer("chat", text, turn_id="t1")
                assert (await store.export("chat"))[-1] == SteerQueued(
                    Message("user", text, source="steer")
                )
                assert await store.cancel("chat", "enough")
                assert (await running.ending()).reason == "enough"
            assert not await store.cancel("chat")
            assert not await store.steer("chat", "too late")
            async with mid_stream(loop, None) as running:
                assert await store.cancel("chat")
                assert (await running.ending()).reason is None
            await loop.turn("next")
    assert texts(loop.history) == ["go", "half a", text, "half a", "next", "fine"]
