"""One conversation, or one other program, never stalls or disables another conversation."""

import contextlib
import sqlite3

import psycopg
import pytest
import trio

from bareloop import BareLoop, SessionError, open_store, tool
from bareloop.testing import Call, Say, ScriptedClient
from tests.postgres import run_pgbouncer
from tests.stores import children
from tests.stores.helpers import (
    child,
    fill,
    history_of,
    locked,
    open_journal,
    open_network,
    refused,
    said,
    sql,
    texts,
    until,
)

OURS = "FROM pg_stat_activity WHERE application_name = 'bareloop' AND datname = current_database()"
HOLDER = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"


def on_disk(path):
    # The lock file is left alone, since closing it would drop this process's locks.
    return path.read_bytes() + path.with_name(f"{path.name}-wal").read_bytes()


async def test_a_long_lock_disables_no_journal(location, monkeypatch):
    async def fail(loop):
        with refused("kept it locked"):
            await loop.turn("first")

    async def open_another():
        with contextlib.suppress(SessionError):
            await fill_one(store, "new")

    async with open_store(location) as store, contextlib.AsyncExitStack() as stack:
        journals = [await stack.enter_async_context(store.open(str(n))) for n in range(8)]
        loops = [BareLoop(ScriptedClient(default="ok"), journal=each) for each in journals]
        with locked(location), monkeypatch.context() as patch:
            for module in ("backend", "committer"):
                patch.setattr(f"bareloop.stores.{module}.BUSY_TIMEOUT", 0.3)
            patch.setattr("bareloop.loop.writer.WRITE_DEADLINE", 1.5)
            async with trio.open_nursery() as nursery:
                for loop in loops:
                    nursery.start_soon(fail, loop)
                    nursery.start_soon(open_another)
                    await trio.sleep(0.03)
                assert await store.list() == []
        for loop in loops:
            await loop.turn("second")
            assert texts((await store.read(loop.session_id)).messages) == ["first", "second", "ok"]


async def fill_one(store, session_id):
    async with store.open(session_id) as journal:
        await journal.append([said(session_id)])


@pytest.mark.parametrize("closes_first", [False, True])
async def test_a_delete_does_not_wait_for_a_backup_and_erases_after_it(path, closes_first):
    await fill(path, said("kept"))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as backup:
        async with open_store(path) as store, store.open("chat") as journal:
            for session_id in ("a secret", "a secret too"):
                await fill_one(store, session_id)
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM bareloop_records").fetchall()
            for session_id in ("a secret", "a secret too"):
                assert await store.delete(session_id)
                await journal.append([said("goes on")])
            if not closes_first:
                backup.execute("COMMIT")
                await until(lambda: not path.with_name(f"{path.name}-wal").stat().st_size)
        backup.rollback()
        async with open_store(path) if closes_first else contextlib.nullcontext():
            assert b"a secret" not in on_disk(path)


async def test_a_delete_leaves_no_trace_of_a_conversation_without_records(location):
    async with open_store(location) as store:
        async with store.open("a secret, opened"), store.open("a secret, titled"):
            await store.annotate("a secret, titled", {"title": "a secret"})
        await store.submissions.add("a secret, asked", "a secret", {"prompt": "a secret"})
        found = [await store.delete(f"a secret, {how}") for how in ("opened", "titled", "asked")]
        assert found == [False, True, False]
        assert not sql(location, "SELECT 1 FROM bareloop_conversations")
        assert isinstance(location, str) or b"a secret" not in on_disk(location)


async def test_on_a_full_disk_only_the_large_write_fails(path):
    with child(children.share_a_full_disk, path) as owner:
        assert await owner.hear() == {3: True}
    assert [len(await history_of(path, str(n))) for n in range(6)] == [1, 1, 1, 0, 1, 1]


async def test_a_write_that_postgresql_refuses_fails_alone(postgres_url):
    async def refuse():
        with refused("the disk is full"):
            await journals[3].append([said("large")])

    async with open_store(postgres_url) as store, contextlib.AsyncExitStack() as stack:
        sql(
            postgres_url,
            """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN RAISE disk_full; END';
               CREATE TRIGGER no_room BEFORE INSERT ON bareloop_records
               FOR EACH ROW WHEN (new.data LIKE '%large%') EXECUTE FUNCTION no_room()""",
        )
        journals = [await stack.enter_async_context(store.open(str(n))) for n in range(4)]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refuse)
            nursery.start_soon(store.submissions.add, "0", "t", {})
            for journal in journals[:3]:
                nursery.start_soon(journal.append, [said("small")])
        assert len(await store.list()) == 3 and await store.submissions.get("0", "t")


async def test_one_locked_row_holds_up_no_other_and_is_released_later(postgres_url):
    async with open_store(postgres_url) as store, store.open("free") as free:
        with psycopg.connect(postgres_url) as db:
            lock = "SELECT FROM bareloop_conversations WHERE name = 'chat' FOR UPDATE"
            async with store.open("chat") as journal:
                db.execute(lock)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(journal.append, [said("waits")])
                    for _ in range(2):
                        await free.append([said("goes on")])
                    assert nursery.child_tasks
                    db.rollback()
                db.execute(lock)
            await free.append([said("goes on")])
        owners = "SELECT name FROM bareloop_conversations WHERE owner IS NOT NULL"
        await until(lambda: sql(postgres_url, owners) == [("free",)])
        assert texts(await history_of(postgres_url)) == ["waits"]


async def test_hundreds_of_calls_share_their_writes(location):
    class Slow:
        session_id, load = "chat", tuple

        async def append(self, records):
            writes.append(records)
            await trio.sleep(0.03)
            await journal.append(records)

    @tool
    async def work() -> None:
        pass

    writes, client = [], ScriptedClient(Say(*[Call("work", {})] * 400), "done")
    async with open_journal(location) as journal:
        assert (await BareLoop(client, tools=[work], journal=Slow()).turn("go")).text == "done"
    assert len(writes) < 100 and len(await history_of(location)) == 4


async def test_a_closed_idle_connection_is_opened_again(postgres_url):
    async with open_store(postgres_url) as store, store.open("chat") as journal:
        for n in range(1, 3):
            close = f"SELECT pg_terminate_backend(pid, 60000) {OURS} AND pid NOT IN ({HOLDER})"
            assert len(sql(postgres_url, close)) == 2
            assert await store.submissions.add("chat", str(n), {})
            await journal.append([said("a")])
            assert len(await store.export("chat")) == n


@pytest.mark.parametrize("lost", [b"the write", b"SELECT 1"], ids=["request", "answer"])
async def test_a_connection_that_breaks_under_a_write_stores_it_once(postgres, postgres_url, lost):
    async with (
        open_network(postgres, postgres_url) as network,
        open_store(network.url, takeover_after=600) as store,
        store.open("chat") as journal,
    ):
        network.breaks_at = lost
        await journal.append([said("the write")])
        assert network.breaks_at is None
        await journal.append([said("the next")])
        network.breaks_at = b"the next"
        assert await store.export("chat") == [said("the write"), said("the next")]


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
async def test_a_pooler_that_shares_sessions_is_refused(postgres, postgres_url, settings):
    with run_pgbouncer(postgres, postgres_url, **settings) as url:
        for sessions in range(1, 5):
            if settings["pool_mode"] == "transaction":
                with contextlib.ExitStack() as stack:
                    for _ in range(sessions):
                        stack.enter_context(psycopg.connect(url)).execute("SELECT")
            with refused("pooler, such as PgBouncer.*directly"):
                await fill(url)
        assert sql(url, "SHOW tcp_user_timeout") == [("0",)]  # Others' sessions are as they were.
    assert not sql(postgres_url, "SELECT FROM pg_tables WHERE schemaname = 'public'")


async def test_a_pooler_in_session_mode_keeps_one_owner(postgres, postgres_url):
    with run_pgbouncer(postgres, postgres_url, pool_mode="session") as url:
        with child(children.run_turn, url, "stream") as owner:
            await owner.hear()
            with refused("open elsewhere", "owned"):
                await fill(url)
            async with open_store(url) as store:
                assert await store.steer("chat", "left")
        assert texts(await history_of(url)) == ["go", "left"]
