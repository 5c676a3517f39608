"""What was read can be written back, and a result never claims more than happened."""

import pytest

from bareloop import File
from bareloop.integrations.workspace import workspace_tools
from tests.integrations.workspace.helpers import PDF, call


@pytest.fixture
def change(tmp_path):
    async def change(data, name, **arguments):
        (tmp_path / "a").write_bytes(data)
        result = await call(workspace_tools(tmp_path), name, path="a", **arguments)
        return result.outcome, result.text, (tmp_path / "a").read_bytes()

    return change


@pytest.mark.parametrize(
    ("before", "old", "new", "count", "after"),
    [
        (b"a\r\nb\r\n", "\r\n", "\n", 2, b"a\nb\n"),
        (b"a\nb\n", "\n", "\r\n", 2, b"a\r\nb\r\n"),
        (b"a\r\nb\nc\r\n", "\r\n", "\n", 2, b"a\nb\nc\n"),
        (b"a\r\nb\r\n", "\r", "", 2, b"a\nb\n"),
        (b"a\rb\r", "\r", "\n", 2, b"a\nb\n"),
        (b"a\rb\r", "a", "a\nz", 1, b"a\rz\rb\r"),
        (b"caf\xe9 = one\n", r"caf\xe9 = one", r"caf\xe9 = two", 1, b"caf\xe9 = two\n"),
        (b"caf\xe9 = one\n", r"caf\xe9 = one", r"caf\xe9 = two", 1, b"caf\xe9 = two\n"),
        (b"caf\xe9 = one\n", "one", r"cr\xe8me", 1, b"caf\xe9 = cr\xe8me\n"),
        (b"caf\xe9 '\\xff'\n", r"'\xff'", r"b'\xff'", 1, b"caf\xe9 b'\\xff'\n"),
        (b"x = 'a'\n", "a", r"\xe9", 1, b"x = '\\xe9'\n"),
    ],
)
async def test_edits(change, before, old, new, count, after):
    outcome, text, data = await change(
        before, "edit_file", old_text=old, new_text=new, replace_all=True
    )
    assert (outcome, text.split()[:2], data) == ("ok", ["Replaced", str(count)], after)


@pytest.mark.parametrize(("old", "new"), [("a", "a"), ("\r\n", "\n"), ("a\r\n", "a\n")])
async def test_an_edit_that_changes_nothing_is_an_error(change, old, new):
    outcome, text, data = await change(b"a\n", "edit_file", old_text=old, new_text=new)
    assert (outcome, "nothing would change" in text, data) == ("error", True, b"a\n")


async def test_a_write_that_changes_nothing_says_how_to_convert(change):
    _, text, data = await change(b"a\r\n", "write_file", content="a\n")
    assert (text.startswith("Nothing changed"), "edit_file" in text) == (True, True)
    assert data == b"a\r\n"


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("café", "latin-1"), ("“5 €”", "cp1252"), ("日本語のソ表", "shift_jis"), ("模型", "gbk")],
)
async def test_what_was_read_can_be_written_back(change, word, encoding):
    data = f"{word} = one\r\n".encode(encoding)
    _, shown, _ = await change(data, "read_file")
    wanted = shown.replace("one", "two")
    written = await change(data, "write_file", content=wanted)
    edited = await change(data, "edit_file", old_text=shown, new_text=wanted)
    assert written[2] == edited[2] == data.replace(b"one", b"two")


@pytest.mark.parametrize(
    "data",
    [
        b"a\rb\rone\r",
        b"a\r\nb\n\r\n\n\r\none\r\n",
        b"a\nb\r\none\n",
        b"10%\r50%\r100%\none\n",
        b"x" * 9000 + b"\r\none\r\n",
    ],
    ids=["cr", "mostly crlf", "mostly lf", "progress bar", "long first line"],
)
async def test_each_line_keeps_its_ending(change, data):
    _, shown, _ = await change(data, "read_file")
    wanted = shown.replace("one", "two")
    written = await change(data, "write_file", content=wanted)
    edited = await change(data, "edit_file", old_text=shown, new_text=wanted)
    assert written[2] == edited[2] == data.replace(b"one", b"two")


async def test_encodings_are_never_mixed_or_guessed(change):
    for data, content in (b"caf\xe9", r"caf\xe9 ☕"), (b"\xe9 \\xe9", r"\xe9 \xe9!"):
        outcome, text, after = await change(data, "write_file", content=content)
        assert (outcome, "iconv" in text, after) == ("error", True, data)
    _, text, after = await change(b"caf\xe9", "write_file", content="café")
    assert ("now in UTF-8" in text, after) == (True, "café".encode())


async def test_a_pdf_is_read_as_a_file(tmp_path):
    (tmp_path / "a.pdf").write_bytes(PDF)
    (tmp_path / "big.pdf").write_bytes(PDF + bytes(40_000_000))
    tools = workspace_tools(tmp_path)
    assert (await call(tools, "read_file", path="a.pdf")).parts == (File(PDF, "a.pdf"),)
    assert "split it" in (await call(tools, "read_file", path="big.pdf")).text
