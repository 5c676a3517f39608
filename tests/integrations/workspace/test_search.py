"""Finding files by name and by content."""

import os
import sys

import pytest
import trio

from bareloop import ToolStarted
from bareloop.integrations.workspace import Workspace
from bareloop.testing import Call
from tests.integrations.workspace.helpers import call, fill, git, loop_for

SLOW = {"pattern": "(a|aa)+$"}


async def listed(root, **arguments):
    return (await call(Workspace(root).tools, "list_files", **arguments)).text.splitlines()


async def found(root, pattern, **arguments):
    result = await call(Workspace(root).tools, "search_files", pattern=pattern, **arguments)
    return result.text.splitlines()


async def test_what_is_skipped_is_what_git_ignores(tmp_path):
    names = "a.py build/junk.py src/app.py src/build/b.py src/gen.py src/x/gen.py src/keep_g.py"
    names += " top.py src/top.py a_g.py out/a.py out/kept.py mine.py lib/build.py é/a.py #.py"
    fill(tmp_path, dict.fromkeys(names.split(), ""))
    git(tmp_path, "init")
    rules = (
        "\ufeffbuild/\r\n#.py\r\n/top.py  \r\n*_g.py\r\nout/*\r\n!out/kept.py\r\n!\r\né\r\n[z-a]"
    )
    inner = "/gen.py\n!keep_g.py\n"
    fill(tmp_path, {".gitignore": rules, "src/.gitignore": inner, ".git/info/exclude": "mine.py"})
    for folder in tmp_path, tmp_path / "src":
        expected = git(folder, "ls-files", "-o", "--exclude-standard", "*.py").decode().split()
        assert sorted(await listed(folder, pattern="*.py")) == expected


async def test_a_search_may_start_among_ignored_files(tmp_path):
    fill(tmp_path, {".gitignore": "build/\nout/*\n*.log", "env/.gitignore": "*", "src/a.log": "x"})
    fill(tmp_path, dict.fromkeys(["build/sub/a.py", "out/a.py", "env/a.py", "src/app.py"], "x"))
    assert await listed(tmp_path, pattern="*.py") == ["src/app.py"]
    assert await found(tmp_path, "x") == ["src/app.py:1:x"]
    for path in "build", "build/sub", "out", "env":
        [name] = await listed(tmp_path, path=path, pattern="*.py")
        assert await listed(tmp_path, pattern=f"{path}/*.py") == [name]
        assert await found(tmp_path, "x", path=path) == [f"{name}:1:x"]
    assert "git ignores" in (await listed(tmp_path, path="src", pattern="*.log"))[1]
    assert await found(tmp_path, "x", path="src/a.log") == ["src/a.log:1:x"]


async def test_braces(tmp_path):
    fill(tmp_path, dict.fromkeys(["a.py", "b.md", "c.txt", "src/d.md", "{x}"], ""))
    assert await listed(tmp_path, pattern="*.{py,md}") == ["a.py", "b.md", "src/d.md"]
    assert await listed(tmp_path, pattern="{src/*,{a,c}.*}") == ["a.py", "c.txt", "src/d.md"]
    assert await listed(tmp_path, pattern="{x}") == ["{x}"]
    for pattern in "{a,b}" * 50, "{1..999999999}":
        assert "over 100" in (await listed(tmp_path, pattern=pattern))[0]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("[^a].py", ["b.py"]),
        ("[id].*", ["app/[id].js"]),
        ("!*.py", ["app/", "app/[id].js"]),
        ("app/", ["app/"]),
        ("app/*", ["app/[id].js"]),
    ],
)
async def test_globs_as_other_programs_read_them(tmp_path, pattern, names):
    fill(tmp_path, dict.fromkeys(["a.py", "b.py", "app/[id].js"], ""))
    assert await listed(tmp_path, pattern=pattern) == names
    assert "only wildcards" in (await listed(tmp_path, pattern="*.@(py|js)"))[0]


@pytest.mark.parametrize("name", [".config/git/ignore", "mine"])
async def test_the_users_own_ignore_file(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    fill(tmp_path, {name: "*.swp", "p/.gitignore": "!b.swp", "p/a.swp": "", "p/b.swp": ""})
    if name == "mine":
        git(tmp_path, "config", "--global", "core.excludesFile", "~/mine")
    assert await listed(tmp_path / "p", pattern="*.swp") == ["a.swp", "b.swp"]
    git(tmp_path / "p", "init")
    assert await listed(tmp_path / "p", pattern="*.swp") == ["b.swp"]


async def test_without_the_extra(tmp_path, monkeypatch):
    for name in "pathspec", "bracex", "wcmatch":
        monkeypatch.setitem(sys.modules, name, None)
    fill(tmp_path, {".gitignore": "build/", "build/a.py": "x", "b.py": ""})
    assert await listed(tmp_path, pattern="*.py") == ["b.py", "build/a.py"]
    assert await found(tmp_path, "x") == ["build/a.py:1:x"]
    assert "'workspace' extra" in (await listed(tmp_path, pattern="*.{py,md}"))[0]


async def test_searching_contents(tmp_path):
    root = tmp_path / "root"
    files = {"a.py": "one\r\nNeedle\r\n", "b.md": "x\nneedle".encode("utf-16"), "../out": "needle"}
    files |= {"c.txt": b"caf\xe9\x0c needle", "d.bin": b"needle\0", ".git/e": "needle"}
    root.mkdir()
    fill(root, files | {"big": "needle\n" * 1_500_000, "long": "x" * 9999 + "pin" + "x" * 9999})
    (root / "link").symlink_to("../out")
    os.mkfifo(root / "fifo")
    result = await call(Workspace(root).tools, "search_files", pattern="needle$", ignore_case=True)
    assert result.text.split("\n") == [
        "a.py:2:Needle",
        "b.md:2:needle",
        "c.txt:1:caf\\xe9\x0c needle",
        "[Too large to search: 1, such as big.]",
    ]
    assert await found(root, "needle", glob="*.{py,md}") == ["b.md:2:needle"]
    assert await found(root, "pin", path="long") == [f"long:1:...{'x' * 100}pin{'x' * 197}..."]
    assert await found(root, "hay", glob="*.py") == ["[Nothing matches.]"]
    for path, why in ("..", "outside"), ("link", "outside"), ("no", "No such"), ("big", "grep"):
        assert why in (await found(root, "needle", path=path))[0]
    assert "'f(' is invalid" in (await found(root, "f("))[0]


async def test_braces_in_a_pattern_are_read_as_python_reads_them(tmp_path):
    fill(tmp_path, {"a": 'print(f"{e}")\nprint("no")\n'})
    assert await found(tmp_path, '"{e}') == ['a:1:print(f"{e}")']
    assert await found(tmp_path, r'"\w{,2}"') == ['a:2:print("no")']


async def test_many_matches_are_cut_short(tmp_path):
    fill(tmp_path, {str(n): "a\n" * 200_000 for n in range(5)})
    result = await call(Workspace(tmp_path, max_output=100).tools, "search_files", pattern="a")
    assert result.text.endswith("0:15:a\n[There are more. Give a narrower pattern, path or glob.]")


@pytest.mark.parametrize("cancel", [False, True])
async def test_a_slow_pattern_is_stopped(tmp_path, cancel):
    fill(tmp_path, {"a": "a" * 100 + "!", "b": "b" * 1_000_000, "c": "c" * 1_000_000})
    workspace = Workspace(tmp_path, command_timeout=300 if cancel else 0.5)
    async with loop_for(workspace.tools, Call("search_files", SLOW)).turn_stream("Go") as events:
        async for event in events:
            if cancel and isinstance(event, ToolStarted):
                await trio.sleep(0.2)
                break
    [result] = events.output.tool_results
    assert result.outcome == ("interrupted" if cancel else "error")
    assert cancel or "Stopped after 0.5 s" in result.text
