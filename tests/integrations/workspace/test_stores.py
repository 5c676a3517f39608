"""No tool opens or replaces the files of a store."""

import subprocess
import sys

import pytest
import trio

from bareloop import open_store
from bareloop.integrations.workspace import Workspace
from tests.integrations.workspace.helpers import call

SUFFIXES = ["", "-wal", "-shm", "-lock"]
# SQLite holds a shared lock on these bytes for as long as a connection in WAL mode is open.
TAKE_SQLITES_LOCK = "import fcntl; fcntl.lockf(open('chats', 'r+'), 6, 510, 0x40000002)"


def is_locked(folder):
    done = subprocess.run([sys.executable, "-c", TAKE_SQLITES_LOCK], cwd=folder, stderr=-1)
    return b"BlockingIOError" in done.stderr


async def assert_refused(tools, path):
    for name, arguments in {
        "read_file": {},
        "search_files": {"pattern": "."},
        "write_file": {"content": "x"},
        "edit_file": {"old_text": "S", "new_text": "x"},
    }.items():
        assert "belongs to a database" in (await call(tools, name, path=path, **arguments)).text


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
async def test_an_open_store_keeps_its_locks(tmp_path, link):
    tools = Workspace(tmp_path).tools
    async with open_store(tmp_path / "chats"):
        for number, suffix in enumerate(SUFFIXES):
            getattr(tmp_path / f"link{number}", link)(tmp_path / f"chats{suffix}")
            await assert_refused(tools, f"link{number}")
        assert (await call(tools, "search_files", pattern=".")).text == "[Nothing matches.]"
        assert await trio.to_thread.run_sync(is_locked, tmp_path)


async def test_a_store_that_this_process_has_not_open_is_left_alone_too(tmp_path):
    async with open_store(tmp_path / "chats"):
        pass
    for suffix in "", "-lock":
        await assert_refused(Workspace(tmp_path).tools, f"chats{suffix}")
    result = await call(Workspace(tmp_path).tools, "write_file", path="chats-wal", content="x")
    assert result.outcome == "error"
