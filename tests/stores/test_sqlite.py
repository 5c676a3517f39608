"""The file: its format, its permissions, and all that can be wrong with it."""

import contextlib
import gc
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from bareloop import BareLoop, ConfigError, SessionError, open_store
from bareloop.stores.files import is_store_file
from bareloop.testing import ScriptedClient
from tests.outside import ROOT
from tests.stores import children, sample_2
from tests.stores.helpers import (
    STALLING,
    child,
    fill,
    history_of,
    locked,
    mid_stream,
    open_journal,
    refused,
    said,
    sql,
    texts,
)
from tests.stores.sample import CONVERSATIONS, ODD_ID, SAMPLE


def files(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def test_importing_bareloop_imports_no_database():
    code = "import sys, bareloop; sys.exit(bool({'sqlite3', 'psycopg'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("exists", [False, True])
async def test_files_are_private(path, exists):
    umask = os.umask(0)
    try:
        if exists:
            path.touch()
        async with open_journal(path) as journal:
            await journal.append([said("secret")])
            modes = [each.stat().st_mode & 0o777 for each in path.parent.iterdir()]
    finally:
        os.umask(umask)
    assert modes == [0o600] * 4


async def test_deleted_text_is_gone_from_the_disk(path):
    async with open_store(path) as store:
        async with store.open("chat") as journal:
            await journal.append([said("a secret " * 1000)])
        await store.delete("chat")
        assert not any(b"a secret" in data for data in files(path).values())


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(b"\n"), "not a database"),
        (lambda path: path.write_bytes(b"my notes\n" * 1000), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "another program's database"),
        (lambda path: sql(path, "PRAGMA user_version = 4"), "newer format 4.*upgrade"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_is(path, harm, message):
    shutil.copy(SAMPLE, path)
    harm(path)
    before = files(path)
    with refused(message):
        await fill(path, said("a"))
    assert files(path) == before


async def test_another_programs_database_keeps_its_mode_and_permissions(path):
    sql(path, "CREATE TABLE invoices (total)")
    before = files(path), path.stat().st_mode
    with refused("another program's database"):
        await fill(path, said("a"))
    assert (files(path), path.stat().st_mode) == before


@pytest.mark.parametrize("file", [SAMPLE, sample_2.SAMPLE], ids=["1", "2"])
async def test_damage_anywhere_is_an_error_or_harmless(tmp_path, file):
    original, chance, failures = file.read_bytes(), random.Random(1), 0
    used = [at for at, byte in enumerate(original) if byte]
    for n in range(150):
        data = bytearray(original)
        data[chance.choice(used)] ^= 1 << chance.randrange(8)
        (path := tmp_path / f"{n}.db").write_bytes(data)
        try:
            async with open_store(path) as store:
                await store.list()
                for session_id, records in CONVERSATIONS.items():
                    assert await store.export(session_id) == records
                    async with store.open(session_id) as journal:
                        assert list(journal.load()) == records[2 if session_id == ODD_ID else 5 :]
        except (SessionError, ConfigError):
            failures += 1
    assert failures > 30


@pytest.mark.parametrize("harm", ["length = 'x'", "start = 2", "start = 1"])
async def test_a_damaged_entry(path, harm):
    shutil.copy(SAMPLE, path)
    sql(path, f"UPDATE bareloop_conversations SET {harm}")
    async with open_store(path) as store:
        with refused("damaged"):
            await store.export(ODD_ID)
            await store.open(ODD_ID).__aenter__()


async def test_a_path_that_is_no_file(tmp_path):
    with refused("folder does not exist"):
        await fill(tmp_path / "missing" / "agent.db")
    with refused("is a folder"):
        await fill(tmp_path)


@pytest.mark.parametrize(
    "location",
    [
        *("", ":memory:", None, "a\0b", "mysql://me:hush@db/x", "host=db password=hush"),
        Path("postgresql://me:hush@db/x"),
        '"postgresql://me:hush@db/x"',
        "jdbc:postgresql://db/x?password=hush",
    ],
)
async def test_what_is_neither_a_path_nor_postgresql(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="path of a SQLite file") as caught:
        await fill(location)
    assert "hush" not in str(caught.value)
    assert not os.listdir()


async def test_a_full_disk_loses_nothing(path):
    with child(children.fill_the_disk, path) as owner:
        error, requests = await owner.hear()
        assert (error.kind, requests) == ("store", 1)
        assert "the disk is full" in str(error)
        async with open_store(path) as store:
            assert texts((await store.read("chat")).messages) == ["small", "ok"]
        owner.pipe.send("there is room again")
        assert await owner.hear() == "done"
    assert texts(await history_of(path)) == ["small", "ok", "large" * 100_000, "ok"]


async def test_trio_runs_on_while_a_write_waits_for_the_file(path):
    async with open_journal(path) as journal, trio.open_nursery() as nursery:
        with locked(path):
            nursery.start_soon(journal.append, [said("a")])
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert nursery.child_tasks
    assert texts(await history_of(path)) == ["a"]


async def test_a_deleted_file_takes_no_more_writes(path):
    async with open_journal(path) as journal:
        path.unlink()
        with refused("deleted or replaced"):
            await journal.append([said("a")])


async def test_a_link_leads_to_the_same_lock(path):
    (link := path.with_name("link.db")).symlink_to(path)
    async with open_journal(path):
        with refused("open elsewhere", "owned"):
            await fill(link)


async def test_two_owners_never_interleave_even_if_the_lock_file_is_deleted(path):
    async with open_journal(path) as first:
        os.rename(f"{path}-lock", f"{path}-gone")
        await fill(path, said("second"))
        with refused("lost its lock", "owned"):
            await first.append([said("first")])
    assert texts(await history_of(path)) == ["second"]


async def test_closing_one_store_keeps_the_locks_of_another(path):
    async with open_journal(path, "wanted by all"):
        await fill(path, said("a"))
        with child(children.start_together, path, "other") as other:
            await other.hear()
            other.pipe.send("go")
            assert await other.hear() == "owned"


async def test_no_descriptor_is_left_open(path):
    gc.collect()
    before = set(os.listdir("/dev/fd"))
    async with open_store(path) as store, contextlib.AsyncExitStack() as stack:
        for n in range(20):
            await stack.enter_async_context(store.open(str(n)))
        assert len(os.listdir("/dev/fd")) <= len(before) + 6
    assert len(os.listdir("/dev/fd")) <= len(before)


def read_every_file(path):
    """As a tool does that searches the folder. Each `close` drops the process's POSIX locks."""
    assert len(files(path)) == 4


async def test_the_owner_stays_the_owner_when_its_process_reads_the_files(path):
    async with open_journal(path, "wanted by all"):
        read_every_file(path)
        with child(children.start_together, path, "other") as other:
            await other.hear()
            other.pipe.send("go")
            assert await other.hear() == "owned"


async def test_nothing_is_lost_when_a_process_reads_the_files_of_its_store(path):
    look = f"import sqlite3; db = sqlite3.connect({str(path)!r}); db.execute('VACUUM'); db.close()"
    async with open_journal(path) as journal:
        await journal.append([said("before")])
        read_every_file(path)
        await trio.run_process([sys.executable, "-c", look])  # It would remove the log.
        await journal.append([said("after")])
        with child(children.count_records, path) as other:
            assert await other.hear() == 2
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert sorted(files(path)) == ["agent.db", "agent.db-lock"]


async def test_the_files_of_an_open_store_are_known_by_any_name(path):
    (notes := path.with_name("notes.txt")).touch()
    async with open_store(path):
        os.link(path, path.with_name("hard"))
        path.with_name("soft").symlink_to(f"{path}-wal")
        assert [each for each in path.parent.iterdir() if not is_store_file(each)] == [notes]
        assert not is_store_file(path.with_name("missing"))
    assert not is_store_file(path)


async def test_a_file_system_without_a_write_ahead_log_is_refused(path, monkeypatch):
    def connect(file, **options):  # This layer of SQLite has no shared memory.
        return real(f"file:{file}?vfs=unix-dotfile", uri=True, **options)

    real = sqlite3.connect
    monkeypatch.setattr("sqlite3.connect", connect)
    with refused("put the store on a local disk"):
        await fill(path)


async def test_a_turn_on_another_thread_can_be_reached(path):
    async def reach():
        async with open_store(path) as store:
            return await store.steer("chat", "left"), await store.cancel("chat", "stop")

    async with open_journal(path) as journal:
        loop = BareLoop(ScriptedClient(STALLING), journal=journal)
        async with mid_stream(loop) as running:
            assert await trio.to_thread.run_sync(trio.run, reach) == (True, True)
            assert (await running.ending()).reason == "stop"
    assert texts(await history_of(path)) == ["go", "half a", "left"]


WITHOUT_FCNTL = """
import os, sys, types, trio
sys.modules["fcntl"] = None
from bareloop import BareLoop, open_runner, open_store
from bareloop.testing import ScriptedClient
import bareloop.stores.backend

held = set()
def locking(descriptor, mode, count):
    (held.add if mode else held.discard)(os.lseek(descriptor, 0, os.SEEK_CUR))
sys.modules["msvcrt"] = types.SimpleNamespace(LK_NBLCK=2, LK_UNLCK=0, locking=locking)
platform, sys.platform = sys.platform, "win32"
import bareloop.stores.sqlite.lockfile
sys.platform = platform
del os.sysconf

async def main():
    make_loop = lambda journal: BareLoop(ScriptedClient("Hello."), journal=journal)
    async with open_store(sys.argv[1]) as store, open_runner(store, make_loop) as runner:
        print((await (await runner.submit("chat", "Hi")).output()).text)
        async with store.open("chat"):
            print(len(held))
    print(len(held))

trio.run(main)
"""


async def test_a_store_works_with_the_locks_of_windows_in_place_of_fcntl(path):
    command = [sys.executable, "-c", WITHOUT_FCNTL, path]
    child = await trio.run_process(command, capture_stdout=True, cwd=ROOT)
    assert child.stdout.split() == [b"Hello.", b"1", b"0"]
