"""One tree of agents comes through cancels, crashes and real kills, with each effect once."""

import itertools
import multiprocessing
import os
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta

import pytest
import trio

import tests.stores.helpers  # noqa: F401 (it has the fork server import the stores)
from bareloop import AgentRecord, MessageAdded, SessionError, Snapshot, Usage, clock, open_store
from bareloop.conversation.records import innermost, usage_of
from bareloop.testing import cancel_sweep, crash_sweep, replay
from tests import tree
from tests.loop.helpers import JsonJournal
from tests.postgres import postgres, postgres_url  # noqa: F401 (fixtures)

# By default the ways share out the checkpoints, and a store gets every other write.
IS_FULL = bool(os.environ.get("FULL_SWEEP"))
WAYS = ["cancel", "interrupt", "scope", "leave", "raise"]


class World:
    """A `tree.Ledger` in memory."""

    def __init__(self):
        self.effects, self.requests = {}, []

    def add(self, kind, key, what):
        if kind == "effect":
            self.effects[key] = what
        else:
            self.requests.append(what)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("resumed", [False, True])
async def test_the_cancel_sweep(autojump_clock, resumed, way):
    async def scenario():
        loop = tree.make_loop(JsonJournal(), World().add)
        if resumed:
            pay, _ = (await loop.turn(tree.PROMPT)).pending
            await loop.resolve(pay.id, True)
            await trio.sleep(7200)
        return loop

    stride = 1 if IS_FULL else 15
    checkpoints = range(1 + 3 * WAYS.index(way) % stride, 9999, stride)
    prompt = None if resumed else tree.PROMPT
    report = await cancel_sweep(scenario, prompt, ways=[way], checkpoints=checkpoints, patience=0)
    assert len(report.cancels[way]) > 50 / stride


async def with_a_past(store, session_id):
    """A long conversation that was forked while its tree waited, and then rewound."""
    async with store.open(f"{session_id} source") as journal:
        loop = tree.make_loop(journal, World().add)
        await loop.turn("Chat")
        await loop.turn("Chat on")
        pay, _ = (await loop.turn(tree.PROMPT)).pending
        await loop.resolve(pay.id, True)
        await store.fork(journal.session_id, session_id)
    async with store.open(session_id) as journal:
        loop = tree.make_loop(journal, World().add)
        assert loop.state(tree.Todo).items == ["invoice"]
        await loop.rewind()
        return journal.position


def check_records(records):
    """Those of the turn: it compacted, and has each reply and its usage once."""
    assert any(isinstance(each, Snapshot) and each.reason == "compacted" for each in records)
    assert any(isinstance(each, AgentRecord) for each in records)
    added = [each.message for each in map(innermost, records) if isinstance(each, MessageAdded)]
    assert [message.role for message in added].count("assistant") == tree.REPLIES
    assert added[-1].text == tree.ANSWER
    assert sum(map(usage_of, records), Usage()) == tree.USAGE


async def test_the_crash_sweep():
    world = World()

    def make_loop(journal):
        return tree.make_loop(journal, world.add)

    report = await crash_sweep(make_loop, tree.PROMPT, effects=world.effects)
    assert (sorted(world.effects.values()), report.interrupted) == (tree.EFFECTS, set())
    assert len(world.requests) == tree.REPLIES * report.runs
    assert len(report.crashes["after"]) > 20


async def test_the_crash_sweep_on_a_store_with_a_fork_a_rewind_and_a_compaction(tmp_path):
    world, ids = World(), itertools.count()
    async with open_store(tmp_path / "chats.db") as store:
        start = await with_a_past(store, "chat")

        @asynccontextmanager
        async def scenario():
            await store.fork("chat", session_id := f"run {next(ids)}")
            async with store.open(session_id) as journal:
                yield (loop := tree.make_loop(journal, world.add, compactor=tree.compactor()))
                assert loop.state(tree.Todo).items == ["invoice"]
            check_records((await store.export(session_id))[start:])

        writes = None if IS_FULL else range(1, 999, 2)
        report = await crash_sweep(scenario, tree.PROMPT, effects=world.effects, writes=writes)
    assert (sorted(world.effects.values()), report.interrupted) == (tree.EFFECTS, set())


class Doomed:
    """A journal whose process is killed just before or after one of its writes."""

    def __init__(self, journal, ledger, way, write):
        self.journal, self.ledger, self.moment, self.writes = journal, ledger, (way, write), 0

    def __getattr__(self, name):
        return getattr(self.journal, name)

    async def append(self, records):
        self.writes += 1
        self.pass_by("before")
        await self.journal.append(records)
        for record in map(innermost, records):
            if isinstance(record, MessageAdded) and record.message.role == "assistant":
                self.ledger.add("request", record.message.turn_id, "stored")
        self.pass_by("after")

    def pass_by(self, way):
        if (way, self.writes) == self.moment:
            os.kill(os.getpid(), signal.SIGKILL)


async def settle(location, path, way, write):
    """Take the turn as far as this process lives."""
    ledger = tree.Ledger(path)
    async with open_store(location) as store, AsyncExitStack() as stack:
        journal = None
        while journal is None:
            with suppress(SessionError):  # PostgreSQL takes a moment to see that the owner died.
                journal = await stack.enter_async_context(store.open("chat"))
        options = {"compactor": tree.compactor(), "nap": timedelta(seconds=0.05)}
        loop = tree.make_loop(Doomed(journal, ledger, way, write), ledger.add, **options)
        while loop.history[-1].text != tree.ANSWER:
            for call in loop.pending:
                if call.kind == "approval":
                    await loop.resolve(call.id, True)
                else:
                    await trio.sleep(max((call.until - clock.now()).total_seconds(), 0))
            output = await loop.turn(tree.PROMPT if loop.status == "idle" else None)
            assert output.pending or output.usage == tree.USAGE
        assert loop.state(tree.Todo).items == ["invoice"]


def run_process(*arguments):
    process = multiprocessing.get_context("forkserver").Process(
        target=trio.run, args=(settle, *arguments)
    )
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_process_after_process_is_killed(database, request, tmp_path):
    location = request.getfixturevalue("postgres_url") if database == "postgres" else None
    location = location or tmp_path / "chats.db"
    async with open_store(location) as store:
        start = await with_a_past(store, "chat")
    ledger, kills = tree.Ledger(tmp_path / "ledger"), 0
    # Each lives longer than the last, since it takes some writes to get back down the tree.
    for moment in zip(itertools.cycle(["before", "after"]), range(1, 40)):
        status = await trio.to_thread.run_sync(run_process, location, ledger.path, *moment)
        if status != -signal.SIGKILL:
            break
        kills += 1
    assert (status, ledger.effects()) == (0, tree.EFFECTS)
    assert kills >= 5

    stored = Counter()
    for turn_id, what in ledger.entries("request"):
        if what == "stored":
            stored[turn_id] += 1
        else:  # Each agent has two rounds, and may ask only for the first that is not stored.
            assert stored[turn_id] == what.endswith("after tool")
    async with open_store(location) as store:
        records = await store.export("chat")
    check_records(records[start:])
    await replay(records, lambda journal: tree.make_loop(journal, World().add))
