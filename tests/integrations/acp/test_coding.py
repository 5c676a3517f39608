"""What an editor is shown of work in a folder: diffs, live output, files and usage."""

import base64
import json
import sys
from contextlib import asynccontextmanager

from bareloop import BareLoop, File, Summarizer, ToolContext, Usage, open_store, tool
from bareloop.integrations.workspace import Permissions, Workspace, workspace_tools
from bareloop.testing import Call, Say, ScriptedClient
from tests.integrations.acp.editor import open_editor
from tests.integrations.mcp.helpers import odd
from tests.integrations.workspace.helpers import PDF, assert_gone, fill, pids_in


def run(command, **more):
    return Call("run_command", {"command": command, **more})


async def test_a_write_is_asked_about_with_its_diff(tmp_path):
    fill(tmp_path, {"a": "one\ntwo\n"})
    edit = Call("edit_file", {"path": "a", "old_text": "two", "new_text": "2"})
    hook = Call("write_file", {"path": ".git/hooks/x", "content": "a\u202eb"})
    client = ScriptedClient(Say(edit, hook), "Done.")
    async with open_editor(client, tmp_path, tools=workspace_tools(tmp_path), ask=True) as editor:
        number = await editor.start(await editor.new(), "Go")
        await editor.choose(first := await editor.question(), "allow_always")
        await editor.choose(second := await editor.question(), "reject_once")
        await editor.answer(number)
    path = str(tmp_path / "a")
    diff = {"type": "diff", "path": path, "oldText": "one\ntwo\n", "newText": "one\n2\n"}
    assert first["params"]["toolCall"]["content"] == [diff]
    assert [u["content"][-1] for u in editor.updates if u.get("status") == "completed"] == [diff]
    warning, spelled, new_file = second["params"]["toolCall"]["content"]
    assert (".git" in warning["content"]["text"], new_file["oldText"]) == (True, None)
    assert r"+a\u202eb" in spelled["content"]["text"]
    assert [each["kind"] for each in second["params"]["options"]] == ["allow_once", "reject_once"]


async def test_a_session_with_a_workspace_of_its_own(tmp_path):
    @asynccontextmanager
    async def make_loop(context):
        async with Workspace(context.cwd).open() as workspace:
            approve = Permissions(workspace, ask=context.ask).approve
            yield BareLoop(client, tools=workspace.tools, approve=approve)

    server = run("echo $$ > pid; exec sleep 300", background=True)
    calls = run("echo a"), run("echo b"), Call("list_files"), server, run("echo live; sleep 300")
    client = ScriptedClient(Say(*calls))
    async with open_editor(None, tmp_path, make_loop=make_loop) as editor:
        await editor.start(session := await editor.new(), "Go")
        await editor.choose(first := await editor.question(), "allow_always")
        assert "start with `echo`" in first["params"]["options"][1]["name"]
        for _ in range(2):
            await editor.choose(await editor.question(), "allow_once")
        await editor.until(lambda: "```\\nlive\\n" in json.dumps(editor.updates[-1]))
        pids = await pids_in(tmp_path / "pid")
        await editor.call("session/close", sessionId=session)
        assert_gone(*pids)
    [last] = editor.updates[-1]["content"]
    assert "so far:\nlive" in last["content"]["text"]


async def test_progress_stays_on_show_and_usage_follows_each_reply(tmp_path):
    @tool
    async def work(context: ToolContext) -> str:
        context.report("For you.")
        return "For the model."

    client = ScriptedClient(Say(Call("work"), usage=Usage(10, 2)), Say("Ok", usage=Usage(20, 3)))
    options = {"tools": [work], "compactor": Summarizer(context_window=9000)}
    async with open_editor(client, tmp_path, **options) as editor:
        await editor.prompt(await editor.new(), "Go")
    assert [(u["used"], u["size"]) for u in editor.updates if "used" in u] == [
        (12, 9000),
        (23, 9000),
    ]
    [done] = [each for each in editor.updates if each.get("status") == "completed"]
    texts = [each["content"]["text"].strip("`\n") for each in done["content"]]
    assert texts == ["For the model.", "For you."]
    assert editor.loops[0].on_event is None


async def test_a_pdf_reaches_the_model_and_is_replayed(tmp_path):
    blob = base64.b64encode(PDF).decode()
    client = ScriptedClient("Seen.")
    async with (
        open_store(tmp_path / "db") as store,
        open_editor(client, tmp_path, store=store) as e,
    ):
        block = {"type": "resource", "resource": {"uri": "file:///p/a%20b.pdf", "blob": blob}}
        await e.prompt(session := await e.new(), block)
        await e.load(session)
    assert client.requests[0].messages[0].parts == (File(PDF, "a b.pdf"),)
    assert e.updates[0]["content"]["resource"]["blob"] == blob


async def test_what_an_editor_passes_to_a_server_stays_literal(tmp_path):
    texts = ["${HOME}", "${NOT_SET_ANYWHERE}", "${input:a}", "${A:-b}"]
    env = {"NAMES": '["args"]', "GIVEN": texts[-1]}
    server = {"name": "s", "command": sys.executable}
    server["args"] = [*map(str, odd(tmp_path, *texts[:-1])["args"])]
    server["env"] = [{"name": name, "value": value} for name, value in env.items()]
    client = ScriptedClient(Call("s__args"), lambda r: r.messages[-1].tool_results[0].text)
    async with open_editor(client, tmp_path) as editor:
        await editor.prompt(await editor.new([server]), "Go")
    assert json.loads(editor.text()) == texts
