"""Reading, forking, annotating and listing, without owning a conversation."""

import gc
import pickle
import random
import tracemalloc

import pytest
import trio
from attrs import evolve

from bareloop import (
    BareLoop,
    CallFinished,
    CallResolved,
    CallStarted,
    CallSuspended,
    ConfigError,
    Conversation,
    Message,
    MessageAdded,
    SlidingWindow,
    Snapshot,
    Summarizer,
    ToolCall,
    ToolResult,
    TurnClosed,
    Usage,
    open_store,
    to_dict,
)
from bareloop.testing import Call, ScriptedClient
from tests.stores import children
from tests.stores.helpers import (
    STALLING,
    child,
    fill,
    history_of,
    mid_stream,
    open_journal,
    refused,
    said,
    sql,
    texts,
)

LONG = "word " * 200


def turn(turn_id, text="go", usage=None):
    return [
        MessageAdded(Message("user", text, turn_id=turn_id)),
        MessageAdded(Message("assistant", "ok", turn_id=turn_id, usage=usage)),
    ]


def ids(messages):
    return [message.turn_id for message in messages if message.role == "user"]


@pytest.mark.parametrize("compactor", [SlidingWindow, Summarizer])
async def test_compaction_is_undone_and_rewinds_are_applied(location, compactor):
    """Every turn says the same, so only their ids tell them apart."""

    def reply(request):
        return "ok" if request.system or request.messages[-1].tool_results else Call("none", {})

    chance, live_before = random.Random(3), {}
    async with open_store(location) as store, store.open("chat") as journal:
        client = ScriptedClient(default=reply)
        loop = BareLoop(client, journal=journal, compactor=compactor(context_window=1500))
        for n in range(30):
            live_before[str(n)] = loop.history
            await loop.turn(LONG, turn_id=str(n))
            if n % 3 == 2:
                to = chance.choice(list(live_before)[-4:] if n % 9 else list(live_before))
                earlier = tuple((await journal.before(to)).messages)
                assert list(map(to_dict, earlier)) == list(map(to_dict, live_before[to]))
                await store.fork("chat", f"fork {n}", before=to)
                assert ids(await history_of(location, f"fork {n}")) == ids(earlier)
                await journal.append([Snapshot("rewound", earlier, before=to)])
                loop = BareLoop(client, journal=journal, compactor=loop.compactor)
                live_before = {key: v for key, v in live_before.items() if int(key) < int(to)}
                assert ids((await store.read(f"fork {n}")).messages) == list(live_before)
                with pytest.raises(ConfigError, match=f"no turn '{to}', or it was rewound"):
                    await journal.before(to)
            messages = (await store.read("chat")).messages
            assert ids(messages) == list(live_before) and len(messages) == 4 * len(live_before)
        assert any(getattr(r, "reason", "") == "compacted" for r in await store.export("chat"))
    assert ids(await history_of(location)) == ids(loop.history)


async def test_a_loop_rewinds_past_a_summary_after_a_restart(location):
    client, compactor = ScriptedClient(default="ok"), Summarizer(context_window=1500)
    async with open_journal(location) as journal:
        loop = BareLoop(client, journal=journal, compactor=compactor)
        for n in range(10):
            await loop.turn(LONG, turn_id=str(n))
        assert "2" not in ids(loop.history)
    async with open_store(location) as store, store.open("chat") as journal:
        loop = BareLoop(client, journal=journal)
        await loop.rewind(to="2")
        assert ids(loop.history) == ids((await store.read("chat")).messages) == ["0", "1"]
        await loop.rewind()
        assert ids(loop.history) == ids((await store.read("chat")).messages) == ["0"]


async def test_a_rewind_of_format_1_names_no_turn(location):
    one, two, three = (turn(None, text) for text in ("one", "two", "three"))
    kept = (one[0].message, Message("user", "They talked.", source="summary"))
    live = (*kept, *(record.message for record in three))
    async with open_store(location) as store, store.open("chat") as journal:
        await journal.append([*one, *two, *three, Snapshot("compacted", live)])
        await journal.append([Snapshot("rewound", kept)])
        assert texts((await store.read("chat")).messages) == ["one", "ok", "two", "ok"]
        await journal.append([Snapshot("rewound", ())])
        assert (await store.read("chat")).messages == ()


async def test_usage_is_all_that_was_spent(location):
    first, second = turn("a", usage=Usage(1, 2)), turn("b", usage=Usage(10, 20))
    kept = tuple(record.message for record in first)
    await fill(
        location,
        *first,
        Snapshot("compacted", kept),
        *second,
        TurnClosed("b", "end_turn", None, Usage(100, 200)),
        Snapshot("rewound", kept, before="b"),
    )
    async with open_store(location) as store:
        assert (await store.read("chat")).usage == Usage(111, 222)


async def test_status_follows_a_turn(location):
    async def statuses():
        return {(await store.read("chat")).status for store in (owner, other)}

    async with (
        open_store(location) as owner,
        open_store(location) as other,
        owner.open("chat") as journal,
    ):
        loop = BareLoop(ScriptedClient("one", STALLING), journal=journal)
        await loop.turn("first")
        assert await statuses() == {"idle"}
        async with mid_stream(loop):
            assert await statuses() == {"running"}
        assert await statuses() == {"idle"}
        await journal.append([said("outside any turn")])
        assert await statuses() == {"unfinished"}


async def test_status_of_a_turn_in_another_process(location):
    async with open_store(location) as store:
        with child(children.run_turn, location, "tool") as owner:
            await owner.hear()
            transcript = await store.read("chat")
            assert (transcript.status, transcript.ending) == ("running", None)
            assert [result.text for result in transcript.results] == ["kept"]
        async with store.open("chat"):  # An owner, but in no turn.
            assert (await store.read("chat")).status == "unfinished"


async def test_a_fork_is_a_whole_copy_that_goes_its_own_way(location):
    async with open_store(location) as store, store.open("chat") as journal:
        await journal.append([*turn("a"), Snapshot("compacted", ()), *turn("b")])
        await store.annotate("chat", {"title": "Ours"})
        await store.fork("chat", "copy")
        assert await store.export("copy") == await store.export("chat")
        async with store.open("copy") as copy:
            assert copy.load() == journal.load()
            await copy.append(turn("c"))
        assert ids((await store.read("chat")).messages) == ["a", "b"]
        await store.fork("copy", "empty", before="a")
        empty = await store.read("empty")
        assert (empty.messages, empty.status, empty.metadata) == ((), "idle", {"title": "Ours"})

        for source, new, before, message in [
            ("chat", "copy", None, "already is a conversation 'copy'"),
            ("chat", "chat", None, "already is"),
            ("none", "new", None, "no conversation 'none'"),
            ("chat", "new", "c", "no turn 'c'"),
            ("chat", "new", 5, "a turn id is a string"),
        ]:
            with pytest.raises(ConfigError, match=message):
                await store.fork(source, new, before)
        async with store.open("new"):
            with refused("already open", "owned"):
                await store.fork("chat", "new")
        assert {each.session_id for each in await store.list()} == {"chat", "copy", "empty"}


async def test_a_fork_can_end_inside_a_seeded_history(location):
    seed = tuple(record.message for record in [*turn("a"), *turn("b")])
    await fill(location, Snapshot("seeded", seed), *turn("c"))
    async with open_store(location) as store:
        await store.fork("chat", "copy", before="b")
    assert ids(await history_of(location, "copy")) == ["a"]


async def test_a_fork_does_not_double_an_approval(location):
    calls = approved, denied, ran = [ToolCall(name, "refund") for name in "abc"]
    await fill(
        location,
        said("go"),
        MessageAdded(Message("assistant", calls)),
        *map(CallSuspended, calls),
        CallResolved(approved),
        CallResolved(denied, ToolResult("b", "No.", "denied")),
        CallResolved(ran),
        CallStarted("c"),
        CallFinished(result := ToolResult("c", "Refunded.")),
    )
    async with open_store(location) as store:
        await store.fork("chat", "copy")
        original, copy = await store.read("chat"), await store.read("copy")
    assert (original.status, original.pending) == ("unfinished", ())
    assert (copy.status, copy.pending, copy.results) == ("suspended", (approved,), (result,))


async def test_metadata_is_merged_whoever_writes(location):
    async with open_store(location) as one, open_store(location) as other, one.open("chat"):
        async with trio.open_nursery() as nursery:
            for n in range(10):
                nursery.start_soon((one, other)[n % 2].annotate, "chat", {str(n): [n]})
        await other.annotate("chat", {"0": None, "1": "é\0\ud800 %s ?"})
        expected = {**{str(n): [n] for n in range(2, 10)}, "1": "é\0\ud800 %s ?"}
        for bad in ("title", {1: 2}, {"x": float("nan")}, {"x": b""}, {"x": "y" * 1_000_000}):
            with pytest.raises(ConfigError, match="metadata"):
                await one.annotate("chat", bad)
        assert (await one.read("chat")).metadata == expected
        assert [each.metadata for each in await one.list()] == [expected]
        for use in (one.read("none"), one.annotate("none", {})):
            with pytest.raises(ConfigError, match="no conversation 'none'"):
                await use


@pytest.mark.parametrize("few", [1, 1000])
async def test_pages_skip_and_repeat_nothing(location, few, monkeypatch):
    monkeypatch.setattr("bareloop.stores.catalog._FEW", few)
    stems = ["ann/", "anne/", "Ann/", "a%_", "a\\", "é", "😀", "x" * 300, "x" * 299 + "y"]
    names = [f"{stem}{n}" for n in range(4) for stem in stems]
    async with open_store(location) as store:
        for name in names:
            async with store.open(name) as journal:
                await journal.append([said(name)])
        sql(location, "UPDATE bareloop_conversations SET updated = 1.7e9 + 1 / 3.0 WHERE id < 20")
        everything = await store.list()
        assert sorted(each.session_id for each in everything) == sorted(names)
        for prefix in ("", "a", "ann", "\\", "a_", "none", *stems):
            found, after = [], None
            while page := await store.list(prefix=prefix, after=after, limit=3):
                found += page
                after = Conversation(page[-1].session_id, None, page[-1].updated, 0)
            assert found == [each for each in everything if each.session_id.startswith(prefix)]
        await store.delete(everything[25].session_id)
        assert await store.list(after=everything[25]) == everything[26:]
        naive = evolve(everything[0], updated=everything[0].updated.replace(tzinfo=None))
        for bad in ({"prefix": 5}, {"after": "ann/1"}, {"after": naive}):
            with pytest.raises(ConfigError):
                await store.list(**bad)


async def test_many_rewinds_take_linear_memory(path):
    async def peak(rewinds):
        async with open_journal(path, str(rewinds)) as journal:
            live = [Message("user", str(n)) for n in range(rewinds * 4)]
            await journal.append([Snapshot("seeded", tuple(live))])
            for _ in range(rewinds):
                await journal.append([said("dropped"), Snapshot("rewound", tuple(live))])
        tracemalloc.start()
        try:
            async with open_store(path) as store, store.open(str(rewinds)):
                assert (await store.read(str(rewinds))).messages == tuple(live)
                *_, last = await store.export(str(rewinds))
            size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        whole = Snapshot("rewound", tuple(live), at=last.at)
        assert whole == last == pickle.loads(pickle.dumps(last))
        assert to_dict(last) == to_dict(whole)
        assert (last.messages[1:3], last.messages[-1]) == (whole.messages[1:3], live[-1])
        return size

    assert await peak(70) * 5 > await peak(280)


async def test_a_fork_piles_up_no_records_for_the_garbage_collector(path):
    def count(phase, info):
        if phase == "start":
            young.append(sum(type(each) is MessageAdded for each in gc.get_objects(0)))

    young = [0]
    async with open_store(path) as store:
        async with store.open("chat") as journal:
            await journal.append([MessageAdded(Message("user", str(n))) for n in range(1500)])
        gc.collect()
        gc.callbacks.append(count)
        try:
            await store.fork("chat", "copy")
        finally:
            gc.callbacks.remove(count)
        assert len(await store.export("copy")) == 1500
    assert max(young) < 10
