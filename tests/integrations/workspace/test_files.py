import errno
import os
import re
import stat
import tracemalloc

import pytest
import trio

from bareloop import Image, ToolStarted
from bareloop.integrations.workspace import workspace_tools
from bareloop.testing import Call
from tests.integrations.workspace.helpers import PNG, call, loop_for

EACH_TOOL = {
    "read_file": {},
    "write_file": {"content": "changed"},
    "edit_file": {"old_text": "private", "new_text": "changed"},
    "list_files": {},
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def tools(root):
    return workspace_tools(root, max_output=1000)


async def refusal(tools, name, **arguments):
    result = await call(tools, name, **arguments)
    assert result.outcome == "error"
    assert result.text.startswith("Cannot ")
    return result.text


@pytest.mark.parametrize("name", EACH_TOOL)
async def test_nothing_outside_the_root_is_touched(root, tools, name, monkeypatch):
    outside = root.with_name("root-2")
    outside.mkdir()
    monkeypatch.setenv("HOME", str(outside))
    (outside / "file").write_text("private")
    links = {"folder": outside, "file": outside / "file", "dangling": outside / "new"}
    for link, target in {**links, "loop": "loop"}.items():
        (root / link).symlink_to(target)
    escapes = ["../root-2/file", str(outside / "file"), "folder/file", "folder/a/b", "~/file"]
    for path in [*links, *escapes, "..", "new/../../root-2/file"]:
        assert "outside the workspace" in await refusal(tools, name, path=path, **EACH_TOOL[name])
    for path in "loop", "loop/../file", "loop/../folder/file", "a\0b", "x" * 300:
        await refusal(tools, name, path=path, **EACH_TOOL[name])
    assert {each.name: each.read_text() for each in outside.iterdir()} == {"file": "private"}


@pytest.mark.parametrize("name", EACH_TOOL)
async def test_a_link_that_appears_after_the_check_is_not_followed(root, tools, name, monkeypatch):
    (root.parent / "file").write_text("private")
    (root / "up").symlink_to(root.parent)
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)  # The check sees no link.
    await refusal(tools, name, path="up" if name == "list_files" else "up/file", **EACH_TOOL[name])
    assert (root.parent / "file").read_text() == "private"


async def test_links_and_absolute_paths_work_inside_the_root(root):
    (root.parent / "alias").symlink_to(root)
    tools = workspace_tools(root.parent / "alias")
    await call(tools, "write_file", path=str(root.parent / "alias/a/b/real"), content="one")
    (root / "link").symlink_to("a/b/real")
    await call(tools, "edit_file", path="link", old_text="one", new_text="two")
    assert (root / "link").is_symlink()
    assert (await call(tools, "read_file", path=str(root / "a/b/real"))).text == "two"


@pytest.mark.parametrize("name", EACH_TOOL)
async def test_a_fifo_does_not_hang(root, tools, name):
    os.mkfifo(root / "fifo")
    await refusal(tools, name, path="fifo", **EACH_TOOL[name])
    assert (root / "fifo").is_fifo()


async def test_a_device_is_not_read():
    tools = workspace_tools("/dev", read_only=True)
    assert "not a regular file" in await refusal(tools, "read_file", path="zero")


async def test_what_is_not_text(root, tools):
    files = {"a.png": PNG, "big.png": PNG + bytes(4_000_000), "a.bin": b"a\0b", "empty": b""}
    for name, data in files.items():
        (root / name).write_bytes(data)
    assert (await call(tools, "read_file", path="a.png")).parts == (Image(PNG),)
    assert (await call(tools, "read_file", path="empty")).text == "[The file is empty.]"
    assert "scale it down" in await refusal(tools, "read_file", path="big.png")
    assert "binary" in await refusal(tools, "read_file", path="a.bin")
    assert "binary" in await refusal(tools, "edit_file", path="a.bin", old_text="a", new_text="")
    assert "is a folder" in await refusal(tools, "read_file", path=".")
    assert "names a folder" in await refusal(tools, "write_file", path="new/", content="")
    assert "No such file" in await refusal(tools, "read_file", path="missing")


async def test_pages_add_up_to_the_file(root, tools):
    text = "".join(f"línea {n}\n" for n in range(400))
    (root / "a").write_bytes(text.encode())
    pages, offset = [], 1
    while offset:
        page = (await call(tools, "read_file", path="a", offset=int(offset))).text
        page, offset = re.fullmatch(r"(?s)(.*?)(?:\[Lines .* offset=(\d+)\.\])?", page).groups()
        pages.append(page)
    assert "".join(pages) == text
    assert max(map(len, pages)) <= 1000
    some = await call(tools, "read_file", path="a", offset=3, limit=1)
    assert some.text == "línea 2\n[Lines 3 to 3. Read on with offset=4.]"
    assert "number 400" in await refusal(tools, "read_file", path="a", offset=401)


async def test_a_huge_line_is_read_in_bounded_memory_and_not_edited(root, tools):
    (root / "a").write_bytes(b"x" * 40_000_000 + b"\nend\n")
    tracemalloc.start()
    try:
        first = await call(tools, "read_file", path="a")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "[... cut: the line has 40,000,001 characters]" in first.text
    assert peak < 10_000_000
    assert (await call(tools, "read_file", path="a", offset=2)).text == "end\n"
    assert "sed" in await refusal(tools, "edit_file", path="a", old_text="end", new_text="")


async def test_a_long_read_can_be_cancelled(root, tools):
    (root / "a").write_text("x" * 10_000)
    os.truncate(root / "a", 1 << 40)  # Sparse.
    async with loop_for(tools, Call("read_file", {"path": "a"})).turn_stream("Go.") as events:
        async for event in events:
            if isinstance(event, ToolStarted):
                await trio.sleep(0.05)
                break
    (root / "a").unlink()
    assert events.output.tool_results[0].outcome in ("interrupted", "not_started")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
async def test_encoding_mark_and_line_endings_survive(root, tools, encoding, newline):
    def stored(text):
        return ("\ufeff" + text.replace("\n", newline)).encode(encoding)

    (root / "a").write_bytes(stored("één\ntwo\nthree"))
    assert (await call(tools, "read_file", path="a")).text == "één\ntwo\nthree"
    await call(tools, "edit_file", path="a", old_text="\ntwo\n", new_text="\n二\n2\n")
    assert (root / "a").read_bytes() == stored("één\n二\n2\nthree")
    await call(tools, "write_file", path="a", content="new\ntext\n")
    assert (root / "a").read_bytes() == stored("new\ntext\n")


async def test_an_edit_leaves_other_bytes_alone(root, tools):
    (root / "a").write_bytes(b"caf\xe9\r\nold\nend\r")
    assert (await call(tools, "read_file", path="a")).text == "caf\\xe9\nold\nend\n"
    assert "iconv" in await refusal(tools, "edit_file", path="a", old_text="old", new_text="é")
    assert "not in it" in await refusal(tools, "edit_file", path="a", old_text="\n\n", new_text="")
    await call(tools, "edit_file", path="a", old_text="old", new_text=r"\1")
    assert (root / "a").read_bytes() == b"caf\xe9\r\n\\1\nend\r"


async def test_an_edit_needs_one_clear_place(root, tools):
    (root / "a").write_text("aaa b b")
    for old, why in [("b", "more than once"), ("aa", "more than once"), ("", "empty")]:
        assert why in await refusal(tools, "edit_file", path="a", old_text=old, new_text="c")
    result = await call(tools, "edit_file", path="a", old_text="b", new_text="c", replace_all=True)
    assert (result.text, (root / "a").read_text()) == ("Replaced 2 occurrences in a.", "aaa c c")


async def test_modes(root, tools):
    (root / "usual").touch()
    await call(tools, "write_file", path="a", content="one")
    assert (root / "a").stat().st_mode == (root / "usual").stat().st_mode
    (root / "a").chmod(0o751)
    await call(tools, "write_file", path="a", content="two")
    assert stat.S_IMODE((root / "a").stat().st_mode) == 0o751
    (root / "a").chmod(0o444)
    assert "read-only" in await refusal(tools, "write_file", path="a", content="three")
    assert (root / "a").read_text() == "two"


async def test_a_failed_write_leaves_the_old_file_and_no_litter(root, tools, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (root / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in await refusal(tools, "write_file", path="a", content="new")
    assert {each.name: each.read_text() for each in root.iterdir()} == {"a": "old"}


async def test_listing_and_searching(root, tools):
    for path in "a.py", "src/b.py", "src/deep/c.py", "src/d.txt", ".git/e.py", "../f.py", "x\ny":
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).touch()
    (root / "up").symlink_to("..")

    async def listed(**arguments):
        return (await call(tools, "list_files", **arguments)).text.splitlines()

    assert await listed() == [".git/", "a.py", "src/", "up@", r"'x\ny'"]
    assert await listed(path="src") == ["src/b.py", "src/d.txt", "src/deep/"]
    for pattern in "*.py", "**/*.py":
        assert await listed(pattern=pattern) == ["a.py", "src/b.py", "src/deep/c.py"]
    assert await listed(pattern="src/**/*.py") == ["src/b.py", "src/deep/c.py"]
    assert await listed(pattern="c.py") == ["src/deep/c.py"]
    assert await listed(pattern="*.rs") == ["[Nothing matches.]"]
    for number in range(300):
        (root / f"file-{number}").touch()
    assert (await listed())[-1].startswith("[There are more")


@pytest.mark.parametrize("pattern", ["/*.py", "../*.py", "{a,../b}"])
async def test_a_pattern_that_could_never_match_is_explained(tmp_path, pattern):
    result = await call(workspace_tools(tmp_path), "list_files", pattern=pattern)
    assert result.outcome == "error"
    assert "only wildcards" in result.text
