"""Owners that are far away, frozen or cut off, and a server that goes down."""

import os
import re
import signal
import subprocess
import sys
import traceback

import psycopg
import pytest
import trio

from bareloop import BareLoop, ConfigError, LoopError, SessionError, open_store, tool
from bareloop.testing import Call, ScriptedClient
from tests.outside import ROOT
from tests.postgres import PASSWORD, USER
from tests.stores import children
from tests.stores.helpers import (
    STALLING,
    child,
    fill,
    history_of,
    mid_stream,
    open_journal,
    open_network,
    refused,
    said,
    sql,
    texts,
    until,
)

SHORT = 3  # A takeover_after that a busy machine can still keep up with.
LOCKS = "FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock'"


def posted(url):
    return sql(url, "SELECT FROM bareloop_commands")


async def test_paused_owners_wake_after_a_takeover_and_an_idle_one_keeps_its_own(postgres_url):
    async def take_over(where, owner):
        async with store.open(where) as journal:
            loop = BareLoop(ScriptedClient("taken over", "still mine"), journal=journal)
            await loop.turn(None)
            past = await store.export(where)

            os.kill(owner.process.pid, signal.SIGCONT)
            error = await owner.hear()  # Not "tool", so that never started.
            assert isinstance(error, SessionError) and "takeover_after" in str(error)
            assert await store.export(where) == past
            await loop.turn("and now?")
        assert await history_of(postgres_url, where) == loop.history

    with (
        child(children.run_turn, postgres_url, "approval", SHORT, "approval") as approving,
        child(children.run_turn, postgres_url, "stream", SHORT, "stream") as streaming,
    ):
        assert (await approving.hear(), await streaming.hear()) == ("approval", "stream")
        async with (
            open_store(postgres_url, takeover_after=SHORT) as store,
            store.open("idle") as idle,
        ):
            os.kill(streaming.process.pid, signal.SIGSTOP)
            await trio.sleep(SHORT + 0.2)
            await idle.append([said("idle is not frozen")])
            await until(lambda: len(sql(postgres_url, f"SELECT {LOCKS}")) == 1)
            await take_over("approval", approving)
            await take_over("stream", streaming)


async def test_a_late_cancel_never_hits_a_later_turn(postgres, postgres_url):
    async def cancel_late():
        assert not await other.cancel("chat", "late")

    async with (
        open_network(postgres, postgres_url) as network,
        open_journal(network.url, takeover_after=600) as journal,
        open_store(postgres_url) as other,
    ):
        loop = BareLoop(ScriptedClient(default=STALLING), journal=journal)
        async with trio.open_nursery() as late:
            async with mid_stream(loop, turn_id="reused"):
                network.holds = lambda data: data.startswith(b"A")  # A notification.
                late.start_soon(cancel_late)
                await until(lambda: posted(postgres_url))
            async with mid_stream(loop, "next", turn_id="reused") as running:
                network.heal()
                await until(lambda: not late.child_tasks)
                assert await other.cancel("chat", "meant for it")
                assert (await running.ending()).reason == "meant for it"


async def test_an_owner_that_is_cut_off_gives_up_and_comes_back(postgres, postgres_url):
    async with (
        open_network(postgres, postgres_url) as network,
        open_store(network.url, takeover_after=SHORT) as store,
    ):
        async with store.open("chat") as journal, store.open("writing") as writing:
            async with mid_stream(BareLoop(ScriptedClient(STALLING), journal=journal)) as running:
                network.holds = lambda data: True
                with refused("cut off.*takeover_after"):
                    await writing.append([said("stuck on the way")])
                assert "cut off" in str(await running.ending())
            await until(lambda: not sql(postgres_url, f"SELECT {LOCKS}"))
            await fill(postgres_url, said("from the next owner"))
            network.heal()
        assert not await history_of(postgres_url, "writing")
        async with store.open("chat") as journal:
            assert list(journal.load()) == [said("go"), said("from the next owner")]


async def test_the_server_fences_an_owner_that_has_not_noticed_yet(postgres, postgres_url):
    @tool
    async def never() -> None:
        pytest.fail("it ran")

    async def approve(call):
        network.holds = lambda data: b"terminating connection" in data
        sql(postgres_url, f"SELECT pg_terminate_backend(pid, 60000) {LOCKS}")
        return True

    async with (
        open_network(postgres, postgres_url) as network,
        open_journal(network.url, takeover_after=600) as journal,
    ):
        client = ScriptedClient(Call("never", {}))
        with refused("lost its lock", "owned"):
            await BareLoop(client, tools=[never], approve=approve, journal=journal).turn("go")
    async with open_store(postgres_url) as store:
        [turn] = (await store.reader.page("chat")).turns
    assert [call.state for call in turn.calls] == ["queued"]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_database_restart(postgres, postgres_url, crash):
    async with open_store(postgres_url) as store:
        async with store.open("chat") as journal, store.open("idle") as idle:
            loop = BareLoop(ScriptedClient("one", STALLING), journal=journal)
            await loop.turn("first")
            async with mid_stream(loop, "second") as running:
                postgres.stop(crash=crash)
                try:
                    error = await running.ending()
                    with refused("cannot reach"):
                        await store.list()
                finally:
                    postgres.start()
            assert isinstance(error, SessionError) and error.output.text == "half a"
            with refused("connection.*was lost; open the conversation 'idle' again"):
                await idle.append([said("no")])
        async with store.open("chat") as journal, open_store(postgres_url) as other:
            loop = BareLoop(ScriptedClient(STALLING), journal=journal)
            assert texts(loop.history) == ["first", "one", "second"]
            async with mid_stream(loop, None):
                assert await other.cancel("chat")


async def test_the_first_call_after_a_restart_works(postgres, postgres_url):
    async with open_store(postgres_url) as store:
        postgres.restart()
        assert await store.list() == []


async def test_a_write_that_the_server_refuses_can_be_offered_again(postgres_url):
    async with open_journal(postgres_url) as journal:
        sql(
            postgres_url,
            """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN RAISE disk_full; END';
               CREATE TRIGGER no_room BEFORE INSERT ON bareloop_records
               FOR EACH ROW EXECUTE FUNCTION no_room()""",
        )
        loop = BareLoop(ScriptedClient("ok"), journal=journal)
        with refused("the disk is full"):
            await loop.turn("go")
        sql(postgres_url, "DROP TRIGGER no_room ON bareloop_records")
        await loop.turn(None)
    assert texts(await history_of(postgres_url)) == ["go", "ok"]


async def test_commits_are_synchronous_whatever_the_role_says(postgres_url):
    await fill(postgres_url)
    durable = "current_setting('synchronous_commit') = 'on'"
    sql(postgres_url, f"ALTER TABLE bareloop_records ADD CHECK ({durable})")
    await fill(f"{postgres_url}?options=-csynchronous_commit%3Doff", said("a"))


async def test_a_store_beside_a_publication_of_all_tables(postgres_url):
    sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
    await fill(postgres_url, said("a" * 5000))
    async with open_store(postgres_url) as store:
        assert await store.delete("chat")


async def test_a_newer_format(postgres_url):
    await fill(postgres_url)
    sql(postgres_url, "UPDATE bareloop_format SET version = 4")
    with refused("newer format 4"):
        await fill(postgres_url)


async def test_another_programs_table_is_left_alone_and_a_schema_avoids_it(postgres_url):
    sql(postgres_url, "CREATE TABLE bareloop_records (mine int); CREATE SCHEMA agents")
    with refused("another program's table"):
        await fill(postgres_url)
    assert len(sql(postgres_url, "SELECT FROM pg_tables WHERE schemaname = 'public'")) == 1
    await fill(f"{postgres_url}?options=-csearch_path%3Dagents", said("a"))
    assert sql(postgres_url, "SELECT count(*) FROM agents.bareloop_records") == [(1,)]


async def test_a_role_that_cannot_create_tables(postgres_url):
    sql(postgres_url, f"CREATE ROLE plain LOGIN PASSWORD '{PASSWORD}'")
    url = postgres_url.replace(USER, "plain")
    with refused("permission denied"):
        await fill(url)
    await fill(postgres_url)
    sql(
        postgres_url, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO plain"
    )
    await fill(url, said("a"))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://tester:hush@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=hush",
        "postgresql://tester:%zzhush@127.0.0.1:{port}/postgres",
        "postgresql://tester:x@hush@127.0.0.1:{port}/postgres",
        "postgresql://tester:1/hush@127.0.0.1:{port}/postgres",
        "postgresql://tester:hush@[127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=x&hush",
        "postgresql://tester:hush@127.0.0.1:{port}/postgres?connect_timeout=soon",
    ],
)
async def test_no_error_shows_the_password(postgres, template):
    with pytest.raises(LoopError) as caught:
        await fill(template.format(port=postgres.port))
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert not isinstance(caught.value.__context__, psycopg.Error)


async def test_no_repr_shows_the_password(postgres_url):
    async with open_store(postgres_url) as store, store.open("chat") as journal:
        assert "127.0.0.1" in repr(store)
        assert PASSWORD not in repr((store, journal))


@pytest.mark.parametrize("seconds", [0, None, float("inf"), float("nan")])
async def test_takeover_after_is_checked(path, seconds):
    with pytest.raises(ConfigError, match="takeover_after"):
        await open_store(path, takeover_after=seconds).__aenter__()


def test_the_example_in_the_manual(postgres_url):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/postgres.md").read_text(), re.S)
    variables = {**os.environ, "BARELOOP_STORE": postgres_url}
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", code], env=variables)
    assert output.splitlines() == [b"cancelled: True", b"the user pressed stop"]
