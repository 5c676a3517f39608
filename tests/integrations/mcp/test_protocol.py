"""What servers say beside their tools' plain results, and servers that say it wrongly."""

import base64
import json
import sys

import pytest

from bareloop import File, ToolProgress
from bareloop.integrations.mcp import open_mcp
from bareloop.testing import Call
from tests.integrations.mcp.helpers import odd
from tests.integrations.workspace.helpers import PDF, call, loop_for


def listed(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def serving(folder, *tools, pages=None, **entry):
    env = {"PAGES": json.dumps(pages or {"first": {"tools": tools}})}
    return {"s": odd(folder, env=env, **entry)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


async def test_only_read_only_calls_run_together(tmp_path):
    hints = {"add": {}, "commit": {"readOnlyHint": "no"}, "look": {"readOnlyHint": True}}
    config = serving(tmp_path, *(listed(name, annotations=hints[name]) for name in hints))
    async with open_mcp(config) as tools:
        calls = Call("s__add", {"seconds": 0.2}), Call("s__commit"), Call("s__look")
        await loop_for(tools, *calls).turn("Go.")
    assert (tmp_path / "order").read_text() == "add commit look "
    assert [tool.alone for tool in tools] == [True, True, False]
    assert tools.changing == {"s__add", "s__commit"}
    declared = [(tool.effect, tool.on_crash, tool.defer) for tool in tools]
    assert declared == [("write", "interrupt", False)] * 2 + [("read", "retry", False)]


async def test_deferred_tools_and_those_for_an_app(tmp_path):
    audiences = {"button": ["app"], "both": ["app", "model"]}
    config = serving(
        tmp_path, *(listed(x, _meta={"ui": {"visibility": audiences[x]}}) for x in audiences)
    )
    async with open_mcp(config, defer=True) as tools:
        assert [(tool.name, tool.defer) for tool in tools] == [("s__both", True)]
    async with open_mcp(config) as tools:
        loop = loop_for(tools)
        tools.defer()
        assert [tool.defer for tool in loop.tools] == [True]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"type": "any", "required": True}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}, "$schema": 3},
        {"properties": {"a": {"pattern": "(", "enum": 1, "x-mcp-header": 3}}},
        {"properties": {"a": "string", "b": None}, "required": [1]},
        {"properties": {"a": json.loads('{"items": ' * 150 + "{}" + "}" * 150)}},
        {"type": ["object", "null"], "properties": 3},
    ],
)
async def test_an_off_spec_schema_does_not_stop_its_server(tmp_path, schema):
    config = serving(tmp_path, listed("odd", inputSchema=schema), listed("good"))
    async with open_mcp(config, skip_broken=True) as tools:
        assert (await call(tools, "s__good")).text == "good", tools.problems
    assert len(tools) + len(tools.problems) == 2


async def test_a_tool_whose_schema_cannot_be_checked_is_left_to_its_server(tmp_path):
    odd_one = {"type": "string", "required": True}
    schema = {"properties": {"a": odd_one, "b": {"type": "any"}}, "required": ["a"]}
    async with open_mcp(serving(tmp_path, listed("old", inputSchema=schema))) as tools:
        assert json.dumps(odd_one) in tools[0].spec.parameters["properties"]["a"]["description"]
        assert (await call(tools, "s__old", a="x", b=[1])).text == "old"
        assert (await call(tools, "s__old")).outcome == "error"


async def test_structured_content_is_sent_unless_the_text_is_that_data(tmp_path):
    async with open_mcp({"s": odd(tmp_path)}) as tools:
        for texts, data, repeated in [
            (["Ran 10 tests"], {"passed": 0, "failed": 10}, False),
            (["10"], {"failed": 10}, False),
            (['{"ok": 1}'], {"ok": True}, False),
            (['{"a": 1}'], {"a": 1, "b": None}, False),
            (["Found Lima"], {"result": "Lima"}, False),
            (["Done."], {"rows": []}, False),
            (["Here:", '{\n "b": 2, "a": "\\u00e9"}'], {"a": "é", "b": 2}, True),
            (["a", "1"], {"result": ["a", 1]}, True),
            (["a"], {"result": [text("a", annotations=None)]}, True),
        ]:
            result = {"content": [text(each) for each in texts], "structuredContent": data}
            got = (await call(tools, "s__reply", result=result)).text
            assert got == "\n".join(texts + [json.dumps(data)] * (not repeated))


async def test_each_audience_gets_its_own(tmp_path):
    audiences = {"yours": ["user"], "both": ["user", "assistant"], "its": ["assistant"], "any": []}
    content = [text(words, annotations={"audience": to}) for words, to in audiences.items()]
    calls = [Call("s__reply", {"result": {"content": each}}) for each in (content, content[:1])]
    async with open_mcp({"s": odd(tmp_path)}) as tools:
        events = []
        output = await loop_for(tools, *calls, on_event=events.append).turn("Go.")
    results = [result.text for result in output.tool_results]
    assert results == ["both\nits\nany", "[The result is for the user only.]"]
    assert [each.text for each in events if isinstance(each, ToolProgress)] == ["yours\n"] * 2


async def test_a_pdf_resource_is_a_file(tmp_path):
    resource = {"uri": "file:///a/b%20c.pdf", "blob": base64.b64encode(PDF).decode()}
    async with open_mcp({"s": odd(tmp_path)}) as tools:
        result = {"content": [{"type": "resource", "resource": resource}]}
        assert (await call(tools, "s__reply", result=result)).parts == (File(PDF, "b c.pdf"),)


@pytest.mark.parametrize("last", [None, "", "2"])
async def test_an_empty_cursor_is_followed_and_a_repeated_one_is_not(tmp_path, last):
    cursors = {"first": "", "": "2", "2": "3", "3": last}
    pages = {at: {"tools": [listed(f"t{at}")], "nextCursor": to} for at, to in cursors.items()}
    async with open_mcp(serving(tmp_path, pages=pages)) as tools:
        assert [tool.name for tool in tools] == ["s__tfirst", "s__t", "s__t2", "s__t3"]


async def test_a_faulty_tool_costs_only_itself(tmp_path, caplog):
    mended = [{"name": "bare"}, listed("untyped", inputSchema={"properties": []})]
    mended += [listed("frills", outputSchema={"type": "array"}, icons=3, description=4)]
    unusable = [listed("array", inputSchema={"type": "array"}), listed("word", inputSchema="x")]
    unusable += [listed("flag", inputSchema={"required": True}), listed(7)]
    unusable += [listed("task", execution={"taskSupport": "required"})]
    async with open_mcp(serving(tmp_path, *unusable, None, *mended)) as tools:
        assert [(await call(tools, t.name)).text for t in tools] == ["bare", "untyped", "frills"]
    for problem, tool in zip(tools.problems, unusable, strict=True):
        assert problem.startswith(f"The tool '{tool['name']}' of the MCP server 's'")
        assert problem in caplog.text


@pytest.mark.parametrize("key", ["includeTools", "excludeTools"])
async def test_a_misspelt_tool_is_named(tmp_path, caplog, key):
    async with open_mcp(serving(tmp_path, listed("aud"), listed("b"), **{key: ["adu", "b"]})):
        assert "names ['adu'], but its tools are ['aud', 'b']" in caplog.text


async def test_a_server_that_dies_of_the_probe_is_started_again(tmp_path):
    async with open_mcp({"s": odd(tmp_path, "fragile", "instructs")}) as tools:
        assert (await call(tools, "s__die")).outcome == "error"
        assert (await call(tools, "s__env")).outcome == "ok"
    assert tools.instructions.endswith("server 's', for its tools:\n\nCall login first.")


async def test_going_on_without_broken_servers(tmp_path, caplog):
    exits = {"command": "sh", "args": ["-c", "echo no login >&2; exit 1"]}
    config = {"exits": exits, "unset": {"command": "${NOT_SET_ANYWHERE}"}, "s": odd(tmp_path)}
    async with open_mcp(config, skip_broken=True) as tools:
        assert (await call(tools, "s__env")).outcome == "ok"
    unset, exited = tools.problems
    assert ("'unset' is left out" in unset, "NOT_SET_ANYWHERE" in unset) == (True, True)
    assert ("'exits' is left out" in exited, exited.endswith("no login")) == (True, True)
    assert (tools.instructions, caplog.text) == ("", "")


HANGS = """
import json, sys
for request in map(json.loads, sys.stdin):
    if request["method"] == "server/discover":
        sys.exit(open("last", "w").write(input()))
    about = {"name": "old", "version": "1"}
    result = {"protocolVersion": "2025-03-26", "capabilities": {}, "serverInfo": about}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


async def test_a_crashed_server_that_waits_for_a_line_gets_one(tmp_path):
    async with open_mcp(
        {"old": {"command": sys.executable, "args": ["-Sc", HANGS], "cwd": tmp_path}}
    ):
        assert "server/discover" in (tmp_path / "last").read_text()
