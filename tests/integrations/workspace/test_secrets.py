"""Secret files need approval, and a hook sees all that a tool gives."""

import re

import platformdirs
import pytest

from bareloop import Plugin, Suspend, ToolResult
from bareloop.integrations.workspace import READ_ONLY_TOOLS, Permissions, Workspace
from bareloop.testing import Call
from tests.integrations.workspace.helpers import call, fill, loop_for

SECRETS = """
    .env app/.env.local .ENV.production prod.env .ssh/config .ssh/work id_ed25519 tls/site.key
    .git/config .git/modules/a/config .netrc .aws/credentials .config/gh/hosts.yml .npmrc
    .bash_history .vscode/mcp.json mine/notes.txt .env~ #.env# .netrc.bak site.key.old.1
    .git/config.worktree secrets.prod.yaml a.tfstate.backup
"""
ORDINARY = ".env.example id_rsa.pub config app/.env/lib.py environment.py secrets.py .environment"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME")
    fill(tmp_path, dict.fromkeys(SECRETS.split(), "x hush"))
    fill(tmp_path, dict.fromkeys(ORDINARY.split(), "x open"))
    fill(platformdirs.user_data_path("bareloop"), {"history": "x hush"})
    for name in "link", "AGENTS.md":
        (tmp_path / name).symlink_to(".env")
    return Workspace(tmp_path, secret_paths=[tmp_path / "mine"])


async def test_nothing_reads_a_secret_unasked(workspace):
    async def lets_reads_through(call):
        return call.name in READ_ONLY_TOOLS

    paths = [*SECRETS.split(), "link", str(platformdirs.user_data_path("bareloop") / "history")]
    for approve in None, lets_reads_through, Permissions(workspace, allow="writes").approve:
        calls = [Call("read_file", {"path": path}) for path in paths]
        output = await loop_for(workspace.tools, *calls, approve=approve).turn("Go.")
        assert all("may hold secrets" in result.text for result in output.tool_results)
    probe = await call(workspace.tools, "edit_file", path=".env", old_text="y", new_text="")
    assert "may hold secrets" in probe.text
    assert "hush" not in workspace.system_prompt()


async def test_searches_skip_secrets(workspace):
    found = (await call(workspace.tools, "search_files", pattern="x")).text
    assert set(re.findall("(.*):1:x", found)) == set(ORDINARY.split())
    assert "[Skipped as secret: " in found
    for where in {"path": ".git"}, {"path": ".ssh"}, {"path": "link"}, {"glob": ".env"}:
        assert (
            "hush" not in (await call(workspace.tools, "search_files", pattern="x", **where)).text
        )


async def test_listings_do_not_look_into_secret_folders(workspace):
    for where in {"pattern": "*"}, {"path": ".ssh"}, {"path": "mine", "pattern": "*"}:
        listed = (await call(workspace.tools, "list_files", **where)).text.splitlines()
        assert set(listed).isdisjoint(SECRETS.split()) and "secret" in listed[-1]


@pytest.mark.parametrize("answer", [True, "always", Suspend(), None])
async def test_an_approved_secret_is_read(workspace, answer):
    asked = []

    async def ask(question):
        asked.append((question.warning, question.always))
        return answer

    approve = Permissions(workspace, ask=ask, allow=None if answer else "all").approve
    loop = loop_for(workspace.tools, Call("read_file", {"path": ".env"}), approve=approve)
    await loop.turn("Go.")
    for waiting in loop.pending:
        await loop.resolve(waiting.id, True)
        await loop.turn(None)
    assert loop.history[2].tool_results[0].text == "x hush"
    assert asked == [("This file may hold secrets.", None)] * bool(answer)


async def test_a_secret_is_not_stored_in_the_question_about_its_edit(workspace):
    async def ask(question):
        return Suspend()

    edit = Call("edit_file", {"path": ".env", "old_text": "x", "new_text": "y"})
    approve = Permissions(workspace, ask=ask, allow="writes").approve
    await (loop := loop_for(workspace.tools, edit, approve=approve)).turn("Go.")
    assert loop.pending[0].question == "This file may hold secrets."


class Redact(Plugin):
    async def call(self, call, context, run):
        result = await run()
        return ToolResult(call.id, re.sub(r"\d{4}( \d{4}){3}", "[card]", result.text))


@pytest.mark.parametrize(
    "asked",
    [
        Call("run_command", {"command": "cat lines"}),
        Call("run_command", {"command": "cat line"}),
        Call("read_file", {"path": "lines"}),
        Call("read_file", {"path": "line"}),
        Call("search_files", {"pattern": "card"}),
    ],
)
async def test_no_cut_splits_what_a_hook_looks_for(tmp_path, asked):
    entry = '"card": "4111 1111 1111 1111"'
    fill(tmp_path, {"line": f"{entry}, " * 2000, "lines": f"{entry}\n" * 50_000})
    loop = loop_for(Workspace(tmp_path, max_output=1000).tools, asked, plugins=[Redact()])
    [result] = (await loop.turn("Go.")).tool_results
    assert ("[card]" in result.text, "111" in result.text) == (True, False)
    assert len(result.text) <= 1300
