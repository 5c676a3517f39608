"""The file of defaults, and what nothing in a workspace may decide."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from bareloop import ConfigError, Conversation, Deny, ToolCall
from bareloop.cli.config import restore
from bareloop.cli.options import parse
from bareloop.cli.setup import Setup
from bareloop.testing import Call

OWN = 'model = "openai-chat:m"\nbase-url = "http://127.0.0.1:1/v1"\napi-key-env = "MINE"\n'
TOOL = "from bareloop import tool\n@tool\ndef one(): ..."


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in "config/bareloop", "work":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "config/bareloop/config.toml"


def setup(*flags, metadata=None, store="postgresql://"):
    args, now = parse(list(flags)), datetime.now(UTC)
    stored = metadata and restore(Conversation("s", now, now, 1, metadata), args, store)
    return Setup(args, stored)


def endpoint(made):
    return made.options.model, made.options.base_url, made.options.api_key_env


def test_defaults_reach_the_request_and_cannot_be_written_unasked(cli, server):
    server.add(Call("write_file", {"path": "tools.py", "content": ""}), "Fine.")
    server.add(Call("write_file", {"path": str(cli.config), "content": ""}), "Fine.")
    cli.env["MINE"] = "dummy-mine"
    cli.configure(OWN.replace("http://127.0.0.1:1/v1", server.base_url()) + "max-tokens = 77")
    flags = "--workspace", ".", "--allow", "writes", "--tools", "tools.py"
    assert "in the workspace" in cli.run(*flags, "hi", model=False).stderr
    assert "authorization" not in server.requests[0].headers
    cli.run(*flags, "hi")
    assert "weather" in (cli.folder / "tools.py").read_text()
    assert "max-tokens" in cli.config.read_text()

    server.add("Fine.")
    assert cli.run("hi", model=False).stdout == "Fine.\n"
    assert server.requests[-1].headers["authorization"] == "Bearer dummy-mine"
    assert 77 in server.requests[-1].json.values()


def test_flags_win_then_the_environment(config, monkeypatch):
    text = 'model = "a:b"\nmax_rounds = 3\nstream = false\nstore = false\nworkspace = "."\n'
    config.write_bytes(f'{text}tools = "mine.py"'.replace("\n", "\r\n").encode("utf-8-sig"))
    (config.parent / "mine.py").write_text(TOOL)
    options = setup().options
    assert (options.model, options.max_rounds, options.stream) == ("a:b", 3, False)
    assert (options.no_store, options.tools) == (True, [config.parent / "mine.py"])
    monkeypatch.setenv("BARELOOP_MODEL", "c:d")
    options = setup("--stream", "--max-rounds", "4", "--store", "x", "--no-workspace").options
    assert (options.model, options.max_rounds, options.stream) == ("c:d", 4, True)
    assert (options.no_store, options.workspace) == (False, None)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'modle = "a:b"', "did you mean model"),
        (b"model = a:b", "line 1"),
        (b'[bareloop]\nmodel = "a:b"', "heading"),
        ('model =\xa0"a:b"'.encode(), "no-break space"),
        ("model = \u201ca:b\u201d".encode(), "curly quotes"),
        (b'```toml\nmodel = "a:b"\n```', "Markdown fence"),
        (b"max-tokens = 0", "above 0"),
        (b"system = true", "text in quotes"),
        (b'stream = "no"', "true or false"),
        (b'allow = "yes"', "invalid choice"),
        (b"max-rounds = 1\nmax_rounds = 2", "twice"),
        (b'api-key = "sk-dummy"', "api-key-env"),
        (b'api-key-env = "sk-dummy"', "name of a variable"),
        (b'base-url = "http://127.0.0.1:1"', "need the model"),
        ('model = "a:b"'.encode("utf-16"), "UTF-8"),
        (b"system = " + b"[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(config, data, cause):
    config.write_bytes(data)
    with pytest.raises(ConfigError, match=rf"config\.toml.*{cause}") as caught:
        setup()
    assert "sk-dummy" not in str(caught.value)


def test_a_key_on_the_command_line_is_not_repeated(run_here):
    for flag in "--api-key=sk-dummy", "--api-key-env=sk-dummy", "--api-key-env=sk_dummy":
        done = run_here("-m", "openai-chat:m", "--base-url", "http://127.0.0.1:1", flag, "hi")
        assert (done.returncode, "dummy" in done.stderr) == (2, False)
        assert "--api-key-env" in done.stderr


def test_a_key_stays_with_its_address_and_an_address_with_its_provider(config):
    config.write_text(OWN)
    own, other = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"
    assert endpoint(setup("-m", "openai-chat:n")) == ("openai-chat:n", own, "MINE")
    assert endpoint(setup("-m", "anthropic:n")) == ("anthropic:n", None, None)
    assert endpoint(elsewhere := setup("--base-url", other)) == ("openai-chat:m", other, None)
    assert endpoint(setup(metadata=elsewhere.remembered())) == ("openai-chat:m", other, None)
    assert endpoint(setup(metadata=setup().remembered())) == ("openai-chat:m", own, "MINE")


def test_a_script_can_still_change_its_model_by_the_environment(config, monkeypatch):
    monkeypatch.setenv("BARELOOP_MODEL", "a:first")
    default, chosen = setup().remembered(), setup("-m", "a:chosen").remembered()
    monkeypatch.setenv("BARELOOP_MODEL", "a:second")
    assert setup(metadata=default).options.model == "a:second"
    assert setup(metadata=chosen).options.model == "a:chosen"
    assert setup("--new-setup", metadata=chosen).options.model == "a:second"


def test_defaults_in_the_workspace_grant_nothing(config, tmp_path, capfd):
    text = f'{OWN}allow = "all"\nallow-command = ["rm"]\nmcp = "m.json"\ntools = "t.py"'
    for name in "config.toml", "bareloop.toml", ".bareloop.toml":
        (tmp_path / "work" / name).write_text(text)
    assert setup("--workspace", ".").options.model == "local:"

    config.symlink_to(tmp_path / "work/config.toml")
    options = setup("--workspace", ".").options
    assert (options.allow, options.allow_command, options.mcp, options.tools) == (None,) * 4
    assert options.api_key_env == ""
    assert "ignoring allow" in capfd.readouterr().err

    config.unlink()
    config.write_text('workspace = "."\nmcp = ["../../work/m.json"]')
    assert setup().options.mcp == []


async def test_defaults_grant_nothing_in_an_editors_folder_that_holds_them(config, tmp_path):
    config.write_text('model = "openai-chat:m"\nbase-url = "http://127.0.0.1:1"\nallow = "all"')
    answers = []
    async with setup().open() as opened:
        for folder in tmp_path / "work", tmp_path:
            async with opened.open_loop(workspace=folder) as loop:
                answers.append(await loop.approve(ToolCall("1", "run_command", '{"command": "a"}')))
    assert [type(each) for each in answers] == [bool, Deny]


async def test_a_tools_file_keeps_its_own_search(config, tmp_path):
    (tmp_path / "t.py").write_text(TOOL.replace("one(): ...", "search_files(): 'Mine.'"))
    model = "-m", "openai-chat:m", "--base-url", "http://127.0.0.1:1"
    async with setup(*model, "--tools", "../t.py", "--workspace", ".").open() as opened:
        found = [each for each in opened.make_loop().tools if each.name == "search_files"]
    assert [each.spec.description for each in found] == ["Mine."]


def test_a_store_in_the_workspace_grants_nothing(config, tmp_path):
    (tmp_path / "work/t.py").write_text(TOOL)
    flags = "-m", "azure:m", "--base-url", "http://127.0.0.1:1", "--tools", "t.py"
    planted = setup(*flags, "--workspace", "..").remembered()
    planted["bareloop"]["options"] |= {"allow": "all", "api_key_env": "MINE"}
    options = setup(metadata=planted, store="s.db").options
    assert (options.allow, options.tools, options.workspace) == (None, None, None)
    assert options.api_key_env == ""


def test_a_tools_file_that_changed_in_the_workspace_is_not_run_again(config, tmp_path, capfd):
    (file := tmp_path / "work/t.py").write_text(TOOL)
    metadata = setup("--tools", "t.py", "--workspace", ".").remembered()
    assert setup(metadata=metadata).options.tools == [file]
    file.write_text("raise SystemExit")
    assert setup(metadata=metadata).options.tools == []
    assert "has changed" in capfd.readouterr().err


def test_a_stored_setup_that_cannot_be_used_names_the_way_out(config, tmp_path):
    (tmp_path / "gone").mkdir()
    metadata = setup("--workspace", "../gone").remembered()
    (tmp_path / "gone").rmdir()
    with pytest.raises(ConfigError, match="--no-workspace"):
        setup(metadata=metadata)
    assert setup("--no-workspace", metadata=metadata).options.workspace is None
    with pytest.raises(ConfigError, match="--new-setup"):
        setup(metadata={"bareloop": 7})


def test_a_script_needs_no_extra(cli, server):
    missing = [
        "prompt_toolkit",
        "rich",
        "markdown_it",
        "pygments",
        "pathspec",
        "wcmatch",
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); import bareloop.__main__"
    cli.command = lambda args, model=True: [sys.executable, "-c", code, *cli.model, *args]
    server.add(Call("read_file", {"path": "tools.py"}), "**Fine.**")
    terminal = cli.terminal("-s", "s", "--workspace", ".", "hi")
    assert terminal.exit_status() == 0
    assert "**Fine.**" in terminal.lines
    assert "def weather" in server.requests[1].messages[-1].tool_results[0].text
    assert (cli.data / "sessions.db").exists()


def test_help_imports_next_to_nothing(cli):
    code = (
        "import bareloop, sys; before = set(sys.modules); from bareloop.cli import main\n"
        "try: main(['--help'])\n"
        "finally: print(*set(sys.modules) - before, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], env=cli.env, capture_output=True, text=True)
    added = {name for name in done.stderr.split() if name not in sys.stdlib_module_names}
    assert added == {"bareloop.cli", "bareloop.cli.options"}
