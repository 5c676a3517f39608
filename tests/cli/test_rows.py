"""Rendering, judged by what an emulated terminal shows."""

import os
import re
import sys

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from bareloop.cli.rows import Rows


def rendered(parts, columns=80):
    rows = Rows()
    rows.columns = columns
    for part in parts:
        rows.stream("answer", part)
    rows.end()
    return rows.take()


def wrap(parts, columns=80):
    return re.sub(r"\x1b\[[\d;]*m", "", rendered(parts, columns)).splitlines()


def shown(text, columns=80, height=24):
    screen = pyte.Screen(columns, height)
    pyte.Stream(screen).feed(text.replace("\n", "\r\n"))
    return screen


@pytest.fixture(autouse=True)
def in_colour_on_a_small_terminal(monkeypatch):
    monkeypatch.setattr("os.get_terminal_size", lambda _: os.terminal_size((80, 24)))
    monkeypatch.delenv("NO_COLOR", raising=False)


@given(st.lists(st.text("ab \n日", max_size=40)), st.integers(8, 30))
def test_wrapping_fits_and_loses_nothing(parts, columns):
    rows = wrap(parts, columns)
    assert all(cell_len(row) < columns for row in rows if not row.startswith("    "))
    assert "".join("".join(rows).split()) == "".join("".join(parts).split())


MARKS = ["x", "y ", "\n", " ", "*", "**", "`", "```", "|", "-", "#", ">", "[", "](", ")", "<", "\t"]


@given(
    st.lists(st.sampled_from([*MARKS, "\x1b", "&#x202e;", "\r"]), max_size=80), st.integers(1, 40)
)
def test_any_markdown_keeps_its_words_and_sends_only_styles(parts, columns):
    rows = Rows()
    rows.columns = columns
    for part in parts:
        rows.stream("answer", part)
        assert len(rows.tail()) <= rows.height // 2
    text = "".join(wrap(parts, columns))
    assert text.replace("\t", "").isprintable()
    assert text.count("y") == parts.count("y ")


def test_lists_hang_and_code_and_urls_stay_whole():
    code, url = "x = [1, 2, 3, 4, 5, 6, 7]", "https://example.com/a/long/path"
    text = f"- one two three four\n```\n{code}\n```\nsee {url} now"
    expected = ["• one two", "  three four", "```", code, "```", "see", url, "now"]
    assert wrap(text, 14) == wrap([text], 14) == expected


def test_markdown_is_styled_however_it_is_split():
    text = '# Plan\nUse **two words** and `a*b*c`.\n```python\nif x:\n  """\n  if\n  """\n  if\n```'
    assert rendered(text, 16) == rendered([text], 16)
    screen = shown(rendered(text))
    assert [row.rstrip() for row in screen.display[:2]] == ["Plan", "Use two words and a*b*c."]
    assert [screen.buffer[1][x].bold for x in (0, 4, 12, 14)] == [False, True, True, False]
    keyword, in_string, after_string = screen.buffer[3][0], screen.buffer[5][2], screen.buffer[7][2]
    assert "default" != keyword.fg == after_string.fg != in_string.fg


def test_what_programmers_write_is_not_taken_for_markup():
    lines = ["List<int> in __init__.py, a * b", "<div>[bold]&amp;</div>", r"2*3*4 \(x\)"]
    lines += ["", "    x = *a* + `b`"]
    assert wrap(["\n".join(lines)]) == lines
    assert wrap(["[the docs](http://evil.test)"]) == ["the docs (http://evil.test)"]
    assert wrap(["````\n```\n# *a*\n````\n*b*"]) == ["````", "```", "# *a*", "````", "b"]


def test_code_in_a_quote_or_a_list_is_code():
    assert wrap(["> ```c\n> *p = *q;\n> ```"]) == ["▌ ```c", "▌ *p = *q;", "▌ ```"]
    assert wrap(["9. a\n10. b\n    ```\n    *p*\n    ```"])[:4] == [
        "9. a",
        "10. b",
        "    ```",
        "    *p*",
    ]


def test_what_rendering_would_lose_is_shown_as_written():
    for lines in (
        ["| a | b |", "|---|---|", "| `x|y` | z |"],
        ['[a](b "a title")'],
        [">" * 30 + " a"],
    ):
        assert wrap(["\n".join(lines)]) == lines


def test_a_table_is_lined_up():
    head, _, *body = wrap("| name | n |\n|---|--:|\n| `a` | 1 |\n| longer | 100 |\n")
    assert [head, *body] == ["name       n", "a          1", "longer   100"]


def test_no_color(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert rendered(["`a` **b**"]) == "a \x1b[1mb\x1b[0m\n"


def test_taking_back_erases_the_attempt_and_nothing_else():
    rows = Rows()
    rows.columns = 20
    rows.say("user", "> go")
    rows.stream("reasoning", "Hmm.")
    rows.stream("answer", f"One\n```\n{'x' * 40}\n{'日' * 11}\n```\nmore\n")
    rows.say("note", "a tool printed")
    rows.stream("answer", "unfinished")
    rows.end("discarded")
    rows.stream("answer", "**Two**")
    rows.end()
    screen = shown(rows.take(), 20)
    assert "\n".join(screen.display).split() == [">", "go", "a", "tool", "printed", "Two"]


def test_what_scrolled_away_is_said_to_be_discarded():
    rows = Rows()
    rows.stream("answer", "old\n\n" * 50)
    rows.end("discarded")
    text = "".join(shown(rows.take()).display)
    assert "old" not in text
    assert "discarded" in text


def test_a_commands_latest_lines_are_the_tail():
    rows = Rows()
    rows.progress("".join(f"line {n}\n" for n in range(100)) + "\x1b[32m10%\r")
    rows.progress("20%\x1b]0;")
    assert [row.strip() for row in shown("\n".join(rows.tail())).display[4:6]] == [
        "line 99",
        "20%\\x1b]0;",
    ]
    rows.say("note", "done")
    assert rows.tail() == []


@pytest.mark.parametrize(
    ("start", "line"),
    [
        ("", "- Some **bold**.\n"),
        ("", "a line of one *paragraph*\n"),
        ("```python\n'''\n", "x = f(1)\n"),
        ("", "one *paragraph that never ends "),
    ],
)
def test_the_work_is_linear(start, line):
    def calls(lines):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        rows = Rows()
        rows.stream("answer", start + line)
        sys.setprofile(tally)
        try:
            for index in range(lines):
                rows.stream("answer", line)
                if index % 100 == 0:
                    rows.tail()
            rows.end()
        finally:
            sys.setprofile(None)
        return count

    assert calls(1200) < 4.4 * calls(300)
