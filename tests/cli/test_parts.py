"""The parts that need no process: tool files, escaping and wrapping."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.utils import get_cwidth

from bareloop import ConfigError, ToolCall
from bareloop.cli.rows import Rows
from bareloop.cli.screen import spell_out
from bareloop.cli.text import Pieces, visible
from bareloop.cli.toolfile import load_tools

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


def wrap(parts, width):
    rows = Rows()
    rows.width = width
    for part in parts:
        rows.add("answer", part)
    rows.end()
    return [row for _, row in rows.take()]


@given(st.lists(st.text("ab -\n日", max_size=40)), st.integers(8, 30))
def test_wrapping_fits_and_loses_nothing(parts, width):
    rows = wrap(parts, width)
    assert all(get_cwidth(row) < width for row in rows)
    assert "".join("".join(rows).split()) == "".join("".join(parts).split())


def test_lists_hang_and_code_and_urls_stay_whole():
    code, url = "x = [1, 2, 3, 4, 5, 6, 7]", "https://example.com/a/long/path"
    text = f"- one two three four\n```\n{code}\n```\nsee {url} now"
    expected = ["- one two", "  three four", "```", code, "```", "see", url, "now"]
    assert wrap(text, 14) == wrap([text], 14) == expected
