"""What SQLite and PostgreSQL both promise, between processes that may be killed."""

import contextlib
import os
import random
import signal
from collections import Counter

import pytest
import trio

from bareloop import BareLoop, CallFinished, CallStarted, Snapshot, open_store
from bareloop.testing import ScriptedClient
from tests.stores import children
from tests.stores.helpers import (
    child,
    fill,
    history_of,
    open_journal,
    outcomes,
    refused,
    said,
    sql,
    texts,
    until,
)


@pytest.mark.parametrize(
    ("where", "expected"), [("stream", []), ("tool", ["ok", "interrupted", "error"])]
)
async def test_the_lock_dies_with_its_owner_and_the_history_is_repaired_once(
    location, where, expected
):
    with child(children.run_turn, location, where) as owner:
        assert await owner.hear() == where
        with refused("open elsewhere", "owned"):
            await fill(location)
    # The last call had not begun, so it is tried now, and this loop has no such tool.
    for prompt in (None, "again"):
        async with open_journal(location) as journal:
            loop = BareLoop(ScriptedClient("fine"), journal=journal)
            await loop.turn(prompt)
    assert outcomes(loop.history) == expected
    assert texts(loop.history).count("go") == 1
    assert sum(isinstance(r, CallFinished) for r in await export(location, "chat")) == len(expected)


def posted(location):
    return sql(location, "SELECT 1 FROM bareloop_commands")


async def test_cancel_and_steer_from_another_process(location):
    async with open_store(location) as store:
        with child(children.run_turn, location, "tool") as owner:
            await owner.hear()
            assert await store.steer("chat", "mind the gap")
            assert await store.cancel("chat", "the stop button")
            assert (await owner.hear()).reason == "the stop button"
    history = await history_of(location)
    assert outcomes(history) == ["ok", "interrupted", "not_started"]
    assert history[-1].text == "mind the gap"
    assert not posted(location)


async def test_an_acknowledged_steer_survives_its_owner(location):
    async with open_store(location) as store:
        with child(children.run_turn, location, "stream") as owner:
            await owner.hear()
            assert await store.steer("chat", "mind the gap")
        assert texts(await history_of(location)) == ["go", "mind the gap"]
        assert not await store.cancel("chat")


async def test_a_cancel_whose_owner_dies_before_reading_it_is_false(location):
    async def kill():
        await until(lambda: posted(location))
        owner.kill()

    async with open_store(location) as store, trio.open_nursery() as nursery:
        with child(children.run_turn, location, "stream") as owner:
            await owner.hear()
            os.kill(owner.process.pid, signal.SIGSTOP)
            nursery.start_soon(kill)
            assert not await store.cancel("chat")
    assert not posted(location)


async def test_a_silent_owner_is_an_error_and_the_cancel_is_withdrawn(location, monkeypatch):
    async with open_store(location) as store:
        with child(children.run_turn, location, "stream", 600) as owner:
            await owner.hear()
            os.kill(owner.process.pid, signal.SIGSTOP)
            with monkeypatch.context() as patch, refused("withdrawn"):
                for name in ("postgres", "sqlite"):
                    patch.setattr(f"bareloop.stores.{name}.commands.COMMAND_TIMEOUT", 0)
                await store.cancel("chat", "first")
            os.kill(owner.process.pid, signal.SIGCONT)
            assert await store.cancel("chat", "second")
            assert (await owner.hear()).reason == "second"


@pytest.mark.parametrize("action", ["fork", "delete"])
async def test_a_fork_or_a_delete_that_is_killed_is_whole_or_leaves_nothing(location, action):
    records = [said(f"{n} " * 600) for n in range(3)]
    locks = "SELECT FROM pg_locks WHERE locktype = 'advisory'"
    for commits in (1, 2, 4, 5, 100):
        if action == "delete" or commits == 1:
            await fill(location, *records)
        with child(children.die_in_a_fork_or_delete, location, action, commits) as worker:
            assert await worker.hear() == ("done" if commits == 100 else "dying")
        if isinstance(location, str):  # The server takes a moment to notice the death.
            await until(lambda: not sql(location, locks))
        async with open_store(location) as store:
            left = [await store.export(each.session_id) for each in await store.list()]
        assert left == [records] * (0 if action == "delete" else 1 + (commits == 100))
        for table in ("records", "turns", "texts"):
            assert sql(location, f"SELECT count(*) FROM bareloop_{table}") == [(3 * len(left),)]


async def test_the_next_owner_finds_nothing_of_a_fork_that_was_killed(location):
    await fill(location, said("a"), said("b"), said("c"))
    async with open_store(location) as store:
        with child(children.die_in_a_fork_or_delete, location, "fork", 4) as worker:
            assert await worker.hear() == "dying"
        async with store.open("copy") as journal:
            await journal.append([said("mine")])
        assert texts((await store.read("copy")).messages) == ["mine"]


async def export(location, session_id):
    async with open_store(location) as store:
        return await store.export(session_id)


async def test_many_processes_create_the_store_at_once(location):
    with contextlib.ExitStack() as stack:
        starting = (child(children.start_together, location, str(n)) for n in range(6))
        workers = list(map(stack.enter_context, starting))
        for worker in workers:
            await worker.hear()
        for worker in workers:
            worker.pipe.send("go")
        assert Counter([await worker.hear() for worker in workers]) == {"owner": 1, "owned": 5}
    async with open_store(location) as store:
        assert [each.records for each in await store.list()] == [10] * 6


@pytest.mark.parametrize(
    ("location", "how"),
    [("sqlite", "exec"), ("sqlite", "fork"), ("postgres", "exec")],
    indirect=["location"],
)
async def test_a_child_process_does_not_inherit_the_lock(location, how):
    with child(children.own_and_spawn, location, how) as owner:
        orphan = await owner.hear()
    try:
        await fill(location)
    finally:
        os.kill(orphan, signal.SIGKILL)


@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
async def test_sigkill_at_random_instants(location):
    kills = 200 if os.environ.get("FULL_SWEEP") else 30 if isinstance(location, str) else 60
    chance, seen = random.Random(5), Counter()
    for series in map(str, range(kills // 10)):
        # A new file each time, so that some kills fall in its creation.
        store = location if isinstance(location, str) else location.with_name(series)
        heard = []
        for attempt in range(10):
            with child(children.work_for_ever, store, series) as worker:
                for _ in range(chance.randint(1, 16) if attempt else 1):
                    heard.append(await worker.hear())
                await trio.sleep(chance.uniform(0, 0.004 if attempt else 0.02))
                heard += worker.kill()
            past = await check_after_a_kill(store, series, heard)
        seen.update(r.result.outcome for r in past if isinstance(r, CallFinished))
        seen.update(r.reason for r in past if isinstance(r, Snapshot))
    assert seen["ok"] and seen["interrupted"] and seen["compacted"], "the kills missed the point"


async def check_after_a_kill(location, session_id, heard):
    async with open_store(location) as store, store.open(session_id) as journal:
        past = await store.export(session_id) if journal.load() else []
        history = BareLoop(ScriptedClient(), journal=journal).history
    await BareLoop(ScriptedClient("a strict client accepts it"), history=history).turn("next")

    results = [record.result for record in past if isinstance(record, CallFinished)]
    assert len({result.call_id for result in results}) == len(results)
    assert {value for what, value in heard if what == "reported"} <= set(results)
    ran = [value for what, value in heard if what == "ran"]
    assert len(set(ran)) == len(ran)
    assert set(ran) <= {record.call_id for record in past if isinstance(record, CallStarted)}
    assert not [r for r in results if r.call_id in ran and r.outcome == "not_started"]
    return past
