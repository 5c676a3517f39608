"""The parts that need no process: tool files, escaping, answers and mentions."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bareloop import ConfigError, Deny, ToolCall
from bareloop.cli import prompts
from bareloop.cli.chat import parse_command
from bareloop.cli.config import data_file
from bareloop.cli.questions import details, read_answer, spell_out
from bareloop.cli.setup import load_tools
from bareloop.cli.text import Pieces, advise, visible
from bareloop.clients.wires.errors import error_from_response
from bareloop.integrations.workspace import Change, Question

TOOL = 'from bareloop import tool\n@tool\ndef greet(name: str):\n    "Say olá."\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(data):
        (path := tmp_path / "json.py").write_bytes(data)
        return load_tools(path)

    return load


@pytest.mark.parametrize(
    "data",
    [
        TOOL.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{TOOL}".encode("latin-1"),
        f"{TOOL}both = [greet, greet]\nimport json\njson.dumps(1)".encode(),
        f"{TOOL}kept = [greet]\ndel greet\nif __name__ == '__main__': 1 / 0".encode(),
    ],
)
def test_a_tools_file_loads(load, data):
    assert [each.spec.description for each in load(data)] == ["Say olá."]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"x = 1\ndef (", "line 2: SyntaxError"),
        (b"def f():\n    import nope\nf()", "line 2: ModuleNotFoundError"),
        (b"\nraise SystemExit(3)", "line 2: SystemExit"),
        (TOOL.replace(": str", "").encode(), "line 2: greet.name has no type hint"),
        (TOOL.encode("latin-1"), "line 4"),
        (TOOL.encode("utf-16"), "UTF-16"),
        (b"def plain(): ...", "@tool"),
    ],
)
def test_a_bad_tools_file_says_where(load, data, cause):
    with pytest.raises(ConfigError, match=cause):
        load(data)


@given(st.lists(st.text("a\r\n\x1b[\x9b\x07\x7f\u202e\u2066")))
def test_escaping_does_not_depend_on_the_split(parts):
    pieces = Pieces()
    shown = "".join(map(pieces.feed, parts)) + pieces.end()
    assert shown == visible("".join(parts))
    assert shown.replace("\n", "").isprintable()


def test_an_approval_hides_nothing():
    call = ToolCall("1", "run", r'{"a": "x", "a": "ls\r\nrm\u200b -rf", "b\n": ["\u202e"]}')
    assert spell_out(call).splitlines()[1:] == [
        "  a:",
        r"  | ls\r",
        r"  | rm\u200b -rf",
        r'  b\n: ["\u202e"]',
    ]


def test_a_diff_hides_nothing(tmp_path):
    change = Change(tmp_path / "a", "", "", "---\n+++\n@@ -1 +1 @@\n-a\n+\tb\r\x1b[2K\u200b\n")
    shown = details(Question(ToolCall("1", "edit_file"), change, warning="Careful."))
    assert [text for _, text in shown[2:]] == ["-a", "+\tb\\r\\x1b[2K\\u200b", "Careful."]


@pytest.mark.parametrize(
    ("old", "shown"), [("a\r\n", " (CRLF line endings):\n+b"), ("a\n", "a:\n+b\\r")]
)
def test_crlf_is_spelled_out_only_where_lines_differ_by_it(tmp_path, old, shown):
    change = Change(tmp_path / "a", old, "b\r\n", "---\n+++\n+b\r\n")
    lines = details(Question(ToolCall("1", "edit_file"), change))
    assert "\n".join(text for _, text in lines).endswith(shown)


@pytest.mark.parametrize(
    ("lines", "answer"),
    [
        (["y", " Yes. ", "yes please", "OK, thanks!", "yup", "\uff59"], True),
        (["a", "Always, please"], "always"),
        (["", "n", "No thanks"], Deny()),
        (["yes, but not in src", "go ahead", "a better way", "yes?", "?", "please"], None),
        (["looks good", "LGTM", "of course", "yess", "approved"], None),
        (["no problem", "No worries, go on", "np", "1", "+1"], None),
        (["2 files only"], Deny("The user said: 2 files only")),
        (["don't"], Deny("The user said: don't")),
        (["no, use git"], Deny("The user said: no, use git")),
    ],
)
def test_answers(lines, answer):
    assert [read_answer(line) for line in lines] == [answer] * len(lines)


def test_what_is_a_command():
    assert parse_command("/Model  a:b ") == ("/model", "a:b")
    for prompt in "/etc/hosts is what?", "/tmp is full", " /users gives 404", "/* c */", "a /help":
        assert parse_command(prompt) == ("", prompt)
    for typo in "/modle big", "/rewind2", "/clear-all", "/?":
        with pytest.raises(ConfigError, match="No such command"):
            parse_command(typo)
    with pytest.raises(ConfigError, match="takes nothing"):
        parse_command("/clear the cache")


def test_what_a_prompt_mentions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    names = ["a.txt", "b c.txt", "d e", "work/f.py"]
    for name in [*names, "example.com"]:
        (tmp_path / name).touch()
    text = r'(@a.txt), @"b c.txt" @d\ e me@example.com @ann @f.py? @a.txt @gone.py @/dev/zero'
    assert prompts.mentions(text, tmp_path / "work") == ([], [])
    typed = f"{text} @{'x' * 5000} @\0".replace("@", prompts.TYPED_AT)
    found, missing = prompts.mentions(typed, tmp_path / "work")
    assert [each.absolute() for each in found] == [tmp_path / name for name in names]
    assert missing == ["gone.py", "/dev/zero"]


def test_attachments_have_a_limit(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(prompts.MAX_ATTACHED_BYTES // 2 + 1)
    with pytest.raises(ConfigError, match="32 MiB in all"):
        prompts.read_files([tmp_path / "big"] * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["café", "name;price\r\nJosé Müller;5 €\r\n", "x = '±§¶'"])
def test_an_attached_text_is_read_right(tmp_path, text, encoding):
    (file := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert prompts.read_files([file])[0].data.decode() == text


def test_forgetting_a_session_erases_its_prompts_and_no_others():
    data_file("history").write_text("\n# 2026-01-01 10:00:00\n+old\n+one\n\n# 2026-01-01\n+other\n")
    for session, line in ("a", "same"), ("b", "same"), ("a", "never\n\n+sent"), ("b", "# x\n"):
        prompts.remember(session, line)
    assert prompts.earlier_prompts()[-2:] == ["never\n\n+sent", "# x\n"]
    prompts.forget("a", {"old\none", "same"})
    assert prompts.earlier_prompts() == ["other", "same", "# x\n"]
    assert data_file("history").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("status", [400, 401, 413])
def test_advice_names_flags_and_leaves_the_providers_own_words_alone(status):
    said = "base_url, max_tokens and rewind() are not fields"
    text = advise(error_from_response(status, {}, said))
    assert said in text
    assert "--" in text.replace(said, "")
    assert "()" not in text.replace(said, "")
