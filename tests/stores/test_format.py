"""What any format stored can be read, and written to, for ever."""

import contextlib
import json
import shutil
import sqlite3
import typing
from collections import Counter

import psycopg
import pytest
import trio

from bareloop import (
    BareLoop,
    Outcome,
    Part,
    Record,
    Role,
    Source,
    StopReason,
    Usage,
    open_runner,
    open_store,
    to_dict,
    tool,
)
from bareloop.testing import ScriptedClient
from tests.postgres import PASSWORD, USER
from tests.stores import children, sample, sample_2, sample_3
from tests.stores.helpers import (
    STALLING,
    child,
    exactly,
    fill,
    mid_stream,
    outcomes,
    refused,
    sql,
    texts,
    until,
)
from tests.stores.sample import KEPT, ODD_ID, STEER


def restore(file, location, path):
    shutil.copy(file, path)
    if location == path:
        return
    with psycopg.connect(location) as db, contextlib.closing(sqlite3.connect(path)) as source:
        db.execute(file.with_suffix(".sql").read_text())
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'bareloop%'"
        for (table,) in source.execute(tables).fetchall():
            names = source.execute("SELECT name FROM pragma_table_info(?)", [table])
            columns = ", ".join(name for (name,) in names)
            if rows := source.execute(f"SELECT {columns} FROM {table}").fetchall():
                with db.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                    for row in rows:
                        copy.write_row(row)
        db.execute("SELECT setval(oid, 100) FROM pg_class WHERE relkind = 'S'")


def version(location):
    on_postgres = isinstance(location, str)
    query = "SELECT version FROM bareloop_format" if on_postgres else "PRAGMA user_version"
    return sql(location, query)[0][0]


async def check_whole(store, conversations):
    for session_id, records in conversations.items():
        assert exactly(await store.export(session_id)) == exactly(records)


@pytest.mark.parametrize("stored", [sample, sample_2, sample_3])
async def test_a_sample_still_works(location, path, stored):
    restore(stored.SAMPLE, location, path)
    async with open_store(location) as store, open_store(location) as other:
        assert version(location) == 3
        assert {each.session_id for each in await store.list()} >= set(stored.CONVERSATIONS)
        assert [each.session_id for each in await store.list(prefix="é")] == [ODD_ID]
        await check_whole(store, stored.CONVERSATIONS)
        assert (await store.read(ODD_ID)).messages == KEPT
        assert (await store.read("sample")).status == "unfinished"
        async with store.open(ODD_ID) as journal:
            assert BareLoop(ScriptedClient(), journal=journal).history == KEPT
        async with store.open("sample") as journal:
            loop = BareLoop(ScriptedClient("17 C", STALLING), journal=journal)
            assert (await loop.turn(None)).text == "17 C"
            # The last call had not begun, so it is tried now, and there is no such tool.
            assert outcomes(loop.history) == ["denied", "ok", "interrupted", "error"]
            assert loop.history[-2] == STEER
            async with mid_stream(loop):
                assert await other.cancel("sample")


async def test_what_is_new_in_the_version_2_sample(location, path):
    @tool
    async def refund(amount: int = 0) -> None:
        ran.append(amount)

    ran = []
    restore(sample_2.SAMPLE, location, path)
    async with open_store(location) as store, store.open("waiting") as journal:
        transcript = await store.read("waiting")
        assert (transcript.status, transcript.pending) == ("suspended", (sample_2.PENDING,))
        assert transcript.messages[:4] == sample_2.FIRST and len(transcript.messages) == 6
        assert transcript.usage == sample_2.USAGE + Usage(1, complete=False)
        assert transcript.metadata == sample_2.METADATA
        for turn_id, expected in sample_2.SUBMISSIONS.items():
            submission = await store.submissions.get("waiting", turn_id)
            assert (submission.data, submission.ending) == expected
        loop = BareLoop(ScriptedClient("done"), tools=[refund], journal=journal)
        assert await loop.resolve("d", False)
        assert (await loop.turn(None)).text == "done"
    assert sorted(ran) == [0, 5]


async def test_what_is_new_in_the_version_3_sample(location, path):
    restore(sample_3.SAMPLE, location, path)
    async with open_store(location) as store:
        head, [turn] = await store.reader.page("tree")
        assert (head.usage.input_tokens, turn.at) == (10, sample_3.PAST)
        assert turn.messages == list(sample_3.KEPT) and turn.calls[0].agent[0].calls
        assert {each.session_id for each in await store.list(waiting=True)} == {
            "waiting",
            "on call",
        }

        transcript = await store.read("on call")
        assert transcript.state(sample_3.Todo).items == ["x"]
        approval, sleep = transcript.pending
        assert (approval.agent, sleep.until) == (("helper",), sample_3.FUTURE)
        async with open_runner(store, sample_3.make_loop) as runner:
            await runner.resolve("on call", approval.id, True)
            await runner.resolve("on call", sleep.id, "done")
            assert (await runner.find("on call", "due").output()).text == "Due."
            assert [each.turn_id for each in await runner.line("on call")] == ["later"]
        assert texts((await store.read("on call")).messages)[-3] == "Paid. job 7: done"


@pytest.mark.parametrize("waiting", [False, True])
async def test_the_first_list_of_an_upgraded_store_knows_what_waits(location, path, waiting):
    restore(sample_2.SAMPLE, location, path)
    async with open_store(location) as store:
        listed = await store.list(waiting=waiting)
        assert [each.session_id for each in listed if each.waiting] == ["waiting"]
        assert len(listed) == (1 if waiting else 3)


async def test_the_turns_of_an_upgraded_store_are_indexed_once(location, path):
    restore(sample_2.SAMPLE, location, path)
    async with open_store(location) as store:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(store.reader.head, "waiting")
        sql(location, "UPDATE bareloop_records SET data = 'rubbish' WHERE position < 10")
        head, [turn] = await store.reader.page("waiting", limit=1)
    assert (head.turns, head.usage) == (3, sample_2.USAGE + Usage(1, complete=False))
    assert (turn.number, turn.turn_ids, turn.at) == (2, ["t5", "t6"], None)
    states = [call.state for call in turn.calls]
    assert states == ["finished", "finished", "approved", "waiting", "queued"]


def test_the_sample_has_every_record_part_and_enum_member():
    records = [record for each in sample_3.CONVERSATIONS.values() for record in each]
    for cls in (*typing.get_args(Record), *typing.get_args(Part)):
        assert f"{cls.__name__}(" in repr(records)
    text = json.dumps(list(map(to_dict, records)))
    fields = {"role": Role, "source": Source, "outcome": Outcome, "stop_reason": StopReason}
    for field, members in fields.items():
        assert not [each for each in members if f'"{field}": "{each}"' not in text]
    assert b'{"type":"rewind","kept":16}' in sample.SAMPLE.read_bytes()
    assert b'{"type":"rewind","kept":4,"before":"t3"}' in sample_2.SAMPLE.read_bytes()
    assert b'"kept":3,"kept_states":1' in sample_3.SAMPLE.read_bytes()


async def test_a_running_process_of_an_earlier_format_can_misread_no_record(path):
    """It would ignore unknown fields, but it refuses an object without a type."""
    await fill(path, *sample_2.RECORDS)
    rows = [json.loads(data) for (data,) in sql(path, "SELECT data FROM bareloop_records")]
    assert rows and all(isinstance(row, dict) and "type" not in row for row in rows)


async def test_a_running_process_of_format_1_leaves_the_tables_whole(location):
    async with open_store(location) as store:
        await store.submissions.add("chat", "t1", {})
        sql(location, "DELETE FROM bareloop_conversations")
        assert not sql(location, "SELECT 1 FROM bareloop_submissions")
        columns = "key, name, created, updated, length"
        sql(location, f"INSERT INTO bareloop_conversations ({columns}) VALUES ('', 'old', 1, 2, 1)")
        assert [each.updated.timestamp() for each in await store.list(prefix="ol")] == [2]


async def test_many_processes_upgrade_at_once(location, path):
    restore(sample.SAMPLE, location, path)
    with contextlib.ExitStack() as stack:
        starting = (child(children.start_together, location, str(n)) for n in range(6))
        workers = list(map(stack.enter_context, starting))
        for worker in workers:
            await worker.hear()
        for worker in workers:
            worker.pipe.send("go")
        assert Counter([await worker.hear() for worker in workers]) == {"owner": 1, "owned": 5}
    async with open_store(location) as store:
        await check_whole(store, sample.CONVERSATIONS)


async def test_a_kill_before_any_statement_of_the_upgrade_changes_nothing(path):
    restore(sample.SAMPLE, path, path)
    tables = sql(path, "SELECT * FROM sqlite_master")
    for statements in range(100):
        with child(children.die_in_the_upgrade, path, statements) as upgrader:
            if await upgrader.hear() == "upgraded":
                break
        assert (version(path), sql(path, "SELECT * FROM sqlite_master")) == (1, tables)
    assert statements > 8 and version(path) == 3
    async with open_store(path) as store:
        await check_whole(store, sample.CONVERSATIONS)


async def test_kills_during_the_upgrade_of_postgresql(postgres_url, path):
    restore(sample.SAMPLE, postgres_url, path)
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'relation'"
    with psycopg.connect(postgres_url) as db:
        db.execute("LOCK bareloop_format IN SHARE MODE")  # It stops at its last statement.
        with child(children.run_turn, postgres_url, "stream"):
            await until(lambda: sql(postgres_url, waiting))
        await until(lambda: not sql(postgres_url, waiting))
    assert version(postgres_url) == 1
    async with open_store(postgres_url) as store:
        await check_whole(store, sample.CONVERSATIONS)


async def test_an_upgrade_of_postgresql_needs_the_owner_and_keeps_the_grants(postgres_url, path):
    restore(sample.SAMPLE, postgres_url, path)
    sql(postgres_url, f"CREATE ROLE worker LOGIN PASSWORD '{PASSWORD}'")
    rights = "SELECT, INSERT, UPDATE, DELETE"
    sql(postgres_url, f"GRANT {rights} ON ALL TABLES IN SCHEMA public TO worker")
    url = postgres_url.replace(USER, "worker")
    with refused("upgrades them, must be as the role that owns them"):
        await fill(url)
    await fill(postgres_url)
    async with open_store(url) as store:
        assert await store.submissions.add("sample", "t1", {})
        assert await store.delete("sample")


async def test_a_journal_of_ones_own_needs_nothing_new():
    class Own:
        session_id = "chat"

        def load(self):
            return list(records)

        async def append(self, more):
            records.extend(more)

    records = list(sample.RECORDS)
    loop = BareLoop(ScriptedClient(default="ok"), journal=Own())
    await loop.turn("dropped", turn_id="t")
    await loop.rewind(to="t")
    await loop.turn("kept")
    again = BareLoop(ScriptedClient(), journal=Own())
    assert (texts(again.history)[-3:], again.status) == ([STEER.text, "kept", "ok"], "idle")
