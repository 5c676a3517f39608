import json
import shlex
import traceback
from pathlib import Path

import pytest

from bareloop import ConfigError
from bareloop.integrations.mcp import open_mcp
from tests.integrations.mcp.helpers import odd
from tests.integrations.workspace.helpers import call

TYPED = """```json
// My servers, with a "quote
{
  /* Two
     lines. */
  "mcpServers": {
\u00a0\u00a0  "odd": ENTRY, // it's this one
    "off": {"command": "${NOT_SET_ANYWHERE}", "disabled": true,},
    "also off": {"url": "nonsense", "enabled": false},
  },
}
```"""


async def surroundings(config):
    async with open_mcp(config) as tools:
        return json.loads((await call(tools, "odd__env")).text)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
)
async def test_a_file_as_people_save_it(tmp_path, encoding, newline):
    env = {"A": 'dummy é // /* "x", ] \\'}
    entry = json.dumps(odd(tmp_path, env=env, autoApprove=[]), default=str, ensure_ascii=False)
    path = tmp_path / "mcp.json"
    path.write_text(TYPED.replace("ENTRY", entry), encoding, newline=newline)
    assert (await surroundings(path))["env"]["A"] == env["A"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda entry: {"servers": {"odd": entry | {"type": "stdio"}}, "inputs": []},
        lambda entry: {"editor.tabSize": 2, "mcp": {"servers": {"odd": entry}}},
        lambda entry: {"mcp_servers": {"odd": entry | {"env": None, "disabled": "false"}}},
        lambda entry: {
            "odd": {"command": shlex.join(map(str, [entry["command"], *entry["args"]]))}
        },
    ],
)
async def test_dialects(tmp_path, wrap):
    assert "cwd" in await surroundings(wrap(odd(tmp_path)))


async def test_variables_home_and_secrets(tmp_path, monkeypatch):
    for name, value in {
        "HOME": tmp_path,
        "OPENAI_API_KEY": "dummy-1",
        "MY_TOKEN": "dummy-2",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PLAIN", "dummy-3")
    env = {
        "A": "${MY_TOKEN} ${env:MY_TOKEN} ${NOT_SET_ANYWHERE:-x} $MY_TOKEN pa$SWORD",
        "B": "~/dummy",
        "C": "${workspaceFolder}/dummy",
        "PORT": 8080,
    }
    (folder := tmp_path / ".vscode").mkdir()
    entry = odd(tmp_path, env=env, cwd="~/.vscode")
    (folder / "mcp.json").write_text(json.dumps({"servers": {"odd": entry}}, default=str))
    seen = await surroundings("~/.vscode/mcp.json")
    assert seen["cwd"] == str(folder.resolve())
    assert seen["env"]["A"] == "dummy-2 dummy-2 x dummy-2 pa$SWORD"
    assert seen["env"]["B"] == seen["env"]["C"] == f"{tmp_path}/dummy"
    assert {"PLAIN", "OPENAI_API_KEY", "MY_TOKEN"} & set(seen["env"]) == {"PLAIN"}


async def test_a_server_keeps_its_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    config = {"odd": odd(tmp_path), "sub": odd(tmp_path, cwd="sub")}
    async with open_mcp(config, cwd=tmp_path) as tools:
        for name, folder in ("odd", tmp_path), ("sub", tmp_path / "sub"):
            assert json.loads((await call(tools, f"{name}__env")).text)["cwd"] == str(folder)
    monkeypatch.chdir(tmp_path)
    async with open_mcp({"odd": odd(tmp_path)}) as tools:
        monkeypatch.chdir("sub")
        await call(tools, "odd__die")
        assert json.loads((await call(tools, "odd__env")).text)["cwd"] == str(tmp_path)


@pytest.mark.parametrize("text", ["{}", '{"servers": {"a": {"url": "x", "disabled": true}}}'])
async def test_a_file_with_no_usable_server(tmp_path, caplog, text):
    (tmp_path / "mcp.json").write_text(text)
    async with open_mcp(tmp_path / "mcp.json"):
        assert "mcp.json has no MCP server" in caplog.text


@pytest.mark.parametrize("key", ["includeTools", "tools", "enabled_tools"])
async def test_choosing_tools(tmp_path, key):
    entry = odd(tmp_path, **{"tools": ["*"], key: ["env", "die"]}, disabledTools=["die"])
    async with open_mcp({"odd": entry}) as tools:
        assert [tool.name for tool in tools] == ["odd__env"]
    async with open_mcp({"mcpServers": {}}) as tools:
        assert tools == []


async def complaint(config):
    with pytest.raises(ConfigError) as info:
        async with open_mcp(config):
            pass
    shown = "".join(traceback.format_exception(info.value))
    assert "hush" not in (shown.replace(str(config), "") if isinstance(config, Path) else shown)
    return str(info.value)


@pytest.mark.parametrize(
    ("data", "way_out"),
    [
        (None, "check the path"),
        (b" \n", "it is empty"),
        (b'/*\n*/{"a": "hush" "b": 1}', "line 2, column 16"),
        (b'{"a": "C:\\hush"}', "backslash twice"),
        ("{\u201chush\u201d: 1}".encode(), "straight double quotes"),
        (b'{\n"a": "hush\xe9"}', "line 2 is not UTF-8"),
        (b'{"a": {"url": "hush"}, "a": {}}', "'a' is given twice"),
        (b'{"mcpServers": ["hush"]}', "lists no servers"),
        (b'{"command": "hush"}', "lists no servers"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b'"' + b'\\"' * 300_000, "not JSON", id="open string"),
        pytest.param(b" " * 17_000_000, "smaller file", id="huge"),
    ],
)
async def test_a_bad_file(tmp_path, data, way_out):
    path = tmp_path / "mcp.json"
    if data is not None:
        path.write_bytes(data)
    message = await complaint(path)
    assert str(path) in message
    assert way_out in message


@pytest.mark.parametrize(
    ("entry", "way_out"),
    [
        ("hush", "must be an object"),
        ({}, "either a 'command'"),
        ({"command": "hush", "url": "hush"}, "either a 'command'"),
        ({"type": "hush"}, "use stdio, http or sse"),
        ({"type": "stdio"}, "needs a 'command'"),
        ({"command": "a 'hush"}, "open quote"),
        ({"command": "a", "args": "hush"}, "'args' must be a list"),
        ({"command": "a", "args": [["hush"]]}, "'args[0]' must be a string"),
        ({"command": "a", "env": ["A=hush"]}, "'env' must be an object"),
        ({"command": "a", "env": {"A": "hush${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE is not set"),
        ({"command": "a", "env": {"A": "${input:key}"}}, "use a variable"),
        ({"command": "a", "env": {"A": "$NOT_SET_ANYWHERE"}}, "NOT_SET_ANYWHERE is not set"),
        ({"command": "a", "tools": {"hush": False}}, "'tools' must be a list"),
        ({"command": "a", "envFile": ".env"}, "put the values in 'env'"),
        ({"command": "a", "disabled": "hush"}, "true or false"),
        ({"serverUrl": "localhost/hush"}, "needs a 'url' such as"),
        ({"type": "streamable-http", "url": "http://me:hush"}, "needs a 'url' such as"),
        ({"httpUrl": "http://127.0.0.1", "headers": {"A": "hush\nB"}}, "one line of ASCII"),
        ({"url": "http://127.0.0.1", "headers": {"A: hush": ""}}, "invalid name"),
    ],
)
async def test_a_bad_server_is_named_before_any_starts(tmp_path, entry, way_out):
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"odd": odd(tmp_path), "bad": entry}}, default=str))
    message = await complaint(path)
    assert f"'bad' in {path}" in message
    assert way_out in message
    assert not (tmp_path / "pids").exists()


@pytest.mark.parametrize("config", [None, '{"a": "hush"}'])
async def test_neither_a_path_nor_a_mapping(config):
    assert "path of a JSON file" in await complaint(config)
