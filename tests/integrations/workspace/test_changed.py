"""A write never erases what the user saved meanwhile."""

import os
import time

import pytest

from bareloop import BareLoop, Suspend, ToolProgress, open_store
from bareloop.integrations.workspace import Permissions, Workspace
from bareloop.testing import Call, ScriptedClient
from tests.integrations.workspace.helpers import fill, loop_for

READ = Call("read_file", {"path": "a"})
WRITE = Call("write_file", {"path": "a", "content": "theirs\n"})
EDIT = Call("edit_file", {"path": "a", "old_text": "old", "new_text": "new"})


@pytest.fixture
def turn(tmp_path):
    """One turn in a new loop, workspace and store, as after a restart. None approves what waits."""

    async def turn(call, chat="chat", make_approve=lambda workspace: None):
        workspace, client = Workspace(tmp_path), ScriptedClient(*filter(None, [call]), "Done.")
        async with open_store(tmp_path / "chats") as store, store.open(chat) as journal:
            approve = make_approve(workspace)
            loop = BareLoop(client, tools=workspace.tools, journal=journal, approve=approve)
            for waiting in loop.pending:
                await loop.resolve(waiting.id, True)
            await loop.turn(call and "Go.")
        return None if loop.pending else loop.history[-2].tool_results[0]

    return turn


async def test_a_file_that_changed_since_it_was_read(tmp_path, turn):
    fill(tmp_path, {"a": "old\n"})
    await turn(READ)
    fill(tmp_path, {"a": "old\nmine\n"})
    await turn(READ, "another chat")
    assert "has changed" in (await turn(WRITE)).text
    assert (await turn(EDIT)).outcome == "ok"
    assert "has changed" in (await turn(WRITE)).text  # The edit did not show it the new line.
    assert (tmp_path / "a").read_text() == "new\nmine\n"
    await turn(READ)
    assert [(await turn(WRITE)).outcome for _ in range(2)] == ["ok", "ok"]
    fill(tmp_path, {"a": "mine\n"})
    assert "has changed" in (await turn(WRITE)).text


async def suspend(_):
    return Suspend()


@pytest.mark.parametrize("changes", [True, False])
@pytest.mark.parametrize(("call", "before"), [(WRITE, "old\n"), (WRITE, None), (EDIT, "old\n")])
async def test_a_file_that_changed_while_the_approval_waited(tmp_path, turn, call, before, changes):
    fill(tmp_path, {"a": before} if before else {})
    await turn(call, make_approve=lambda workspace: Permissions(workspace, ask=suspend).approve)
    fill(tmp_path, {"a": "old\nmine\n"} if changes else {})
    assert ("has changed" in (await turn(None)).text) == changes
    assert ((tmp_path / "a").read_text() == "old\nmine\n") == changes


@pytest.mark.parametrize("changes", [True, False])
async def test_the_same_with_an_approver_of_ones_own(tmp_path, turn, changes):
    fill(tmp_path, {"a": "old\n"})
    await turn(WRITE, make_approve=lambda workspace: suspend)
    asked = time.time()
    while changes and os.stat(tmp_path / "a").st_ctime <= asked:  # The disk's clock is coarse.
        fill(tmp_path, {"a": "mine\n"})
    assert ("has changed" in (await turn(None)).text) == changes


@pytest.mark.parametrize("call", [WRITE, EDIT])
async def test_the_same_with_an_approver_that_blocks(tmp_path, turn, call):
    async def approve(_):
        asked = time.time()
        while os.stat(tmp_path / "a").st_ctime <= asked:
            fill(tmp_path, {"a": "old\nmine\n"})
        return True

    fill(tmp_path, {"a": "old\n"})
    assert "has changed" in (await turn(call, make_approve=lambda workspace: approve)).text
    assert (tmp_path / "a").read_text() == "old\nmine\n"


async def test_a_write_reports_its_diff(tmp_path):
    fill(tmp_path, {"a": "old\n"})
    events = []
    await loop_for(Workspace(tmp_path).tools, EDIT, on_event=events.append).turn("Go.")
    [diff] = [event.text for event in events if isinstance(event, ToolProgress)]
    assert diff.endswith("@@\n-old\n+new\n")


def test_the_tools_can_be_called_directly(tmp_path):
    tools = {tool.name: tool for tool in Workspace(tmp_path).tools}
    tools["write_file"]("a", "one")
    assert tools["read_file"]("a") == "one"
    retried = {name for name, tool in tools.items() if tool.on_crash == "retry"}
    assert retried == {"read_file", "list_files", "search_files"}
