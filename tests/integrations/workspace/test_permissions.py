import functools
import json
import random

import pytest
from attrs import evolve

from bareloop import BareLoop, ConfigError, Deny, Suspend, Tool, ToolCall, agent_tool, tool
from bareloop.integrations.workspace import Permissions, Workspace
from bareloop.testing import Call, ScriptedClient
from tests.integrations.workspace.helpers import fill, git, loop_for


class User:
    def __init__(self, root, *answers, **options):
        self.answers, self.asked = list(answers), []
        self.workspace = Workspace(root)
        self.permissions = Permissions(self.workspace, **{"ask": self.ask, **options})

    async def ask(self, question):
        self.asked.append(question)
        answer = self.answers.pop(0) if self.answers else False
        return answer() if callable(answer) else answer

    async def run(self, name, **arguments):
        tools, approve = self.workspace.tools, self.permissions.approve
        output = await loop_for(tools, Call(name, arguments), approve=approve).turn("Go.")
        return output.tool_results[0]

    async def allows(self, command):
        call = ToolCall("1", "run_command", json.dumps({"command": command}))
        return await self.permissions.approve(call)


async def test_a_write_is_shown_as_a_diff_first(tmp_path):
    user = User(tmp_path, True, Deny("No."), True)
    await user.run("write_file", path="new/a", content="one\ntwo")
    assert (await user.run("write_file", path="new/a", content="")).outcome == "denied"
    await user.run("edit_file", path="new/a", old_text="o", new_text="0", replace_all="true")
    made, _, edited = (question.change for question in user.asked)
    assert (made.path, made.old, made.new) == (tmp_path / "new/a", None, "one\ntwo")
    end = "\n\\ No newline at end of file\n"
    assert made.diff == f"--- /dev/null\n+++ b/new/a\n@@ -0,0 +1,2 @@\n+one\n+two{end}"
    assert edited.new == (tmp_path / "new/a").read_text() == "0ne\ntw0"


async def test_git_can_apply_every_diff(tmp_path):
    chance = random.Random(1)
    lines = ["a\n", "b\n", "\n", "c\x0cd\n", "é\n", *(f"{n}\n" for n in range(5))]
    for _ in range(15):
        old = chance.choices(lines, k=chance.randrange(40))
        new = [
            chance.choice(lines) * chance.randrange(3) if chance.random() < 0.2 else x for x in old
        ]
        new = "".join(new) + chance.choice(["end", "end\n"])
        fill(tmp_path, {"a": "".join(old)})
        await (user := User(tmp_path)).run("write_file", path="a", content=new)
        fill(tmp_path, {"patch": user.asked[0].change.diff})
        git(tmp_path, "apply", "patch")
        assert (tmp_path / "a").read_bytes() == new.encode()


async def test_a_small_edit_of_a_long_and_repetitive_file_has_a_small_diff(tmp_path):
    fill(tmp_path, {"a": "x\n" * 50_000 + "old\n" + "x\n" * 50_000})
    await (user := User(tmp_path)).run("edit_file", path="a", old_text="old", new_text="new")
    assert user.asked[0].change.diff.endswith("7 @@\n x\n x\n x\n-old\n+new\n x\n x\n x\n")


async def test_reads_and_writes_that_cannot_work_are_not_asked_about(tmp_path):
    fill(tmp_path, {"a": "one"})
    user = User(tmp_path)
    assert (await user.run("read_file", path="a")).text == "one"
    result = await user.run("edit_file", path="a", old_text="two", new_text="")
    assert (result.outcome, "not in it" in result.text, user.asked) == ("error", True, [])


async def test_a_file_that_changes_under_the_question_is_shown_again(tmp_path):
    user = User(tmp_path, lambda: fill(tmp_path, {"a": "mine"}) or True, False)
    assert (await user.run("write_file", path="a", content="theirs")).outcome == "denied"
    assert [question.change.old for question in user.asked] == [None, "mine"]


@pytest.mark.parametrize("options", [{"allow": "writes"}, {"allow": "writes", "ask": None}, {}])
async def test_what_controls_git_or_bareloop_always_asks(tmp_path, options):
    git(tmp_path, "init", "--separate-git-dir", "elsewhere")
    git(tmp_path, "init", "sub")
    (tmp_path / "link").symlink_to("sub/.git")
    user = User(tmp_path, *["always"] * (not options), protected=[tmp_path / "own"], **options)
    for path in "a", ".gitignore", "owner":
        assert (await user.run("write_file", path=path, content="x")).outcome == "ok"
    user.asked.clear()
    paths = "sub/.git/config sub/.GIT/hooks/x link/config .git elsewhere/config own/a sub/../own"
    for path in paths.split():
        assert (await user.run("write_file", path=path, content="x")).outcome == "denied"
    edit = await user.run("edit_file", path="link/config", old_text="[core]", new_text="")
    assert edit.outcome == "denied"
    assert len(user.asked) == (0 if "ask" in options else 8)
    assert all(question.warning and not question.always for question in user.asked)


@pytest.mark.parametrize("remembered", [True, False])
async def test_nothing_rides_on_a_prefix(tmp_path, remembered):
    user = User(tmp_path, "always") if remembered else User(tmp_path, commands=["git status"])
    assert await user.allows("git status -s")
    for rest in "", " --short src/*.py", " 'a; b' \"c && (d)\"", "\t-s", " 'two\nlines'":
        assert await user.allows(f"git status{rest}"), rest
    riders = ["; x", " && x", " || x", " | x", " & x", "\nx", "\rx", " > x", " >> x", " < x"]
    riders += [" 2>x", " $(x)", " `x`", ' "$(x)"', ' "`x`"', " <(x)", " ${x:=y}", " $X", " {a,b}"]
    riders += [" \\\nx", " #'\nx\n'", " \\'; x \\'", ' "\\"" ; x ; "\\""', " $'\\''; x #'", " '"]
    riders += ["x", "-x", "'x'", "\xa0x", " \0"]
    others = ["A=1 git status", "A=/git status", "env git status", "git -c a=b status", "git push"]
    others += ["./git status", "(git status)", "'git status'", "x; git status", "git", ""]
    for command in [f"git status{rider}" for rider in riders] + others:
        assert not await user.allows(command), command


async def test_a_quoted_substitution_that_bash_would_run_is_asked_about(tmp_path):
    user = User(tmp_path, commands=["printf", "test"])
    assert await user.allows("printf '[%s] costs $5' '$(x)'")
    for command in "printf -v 'a[$(touch m)]' x", "test -v a['`touch m`']":
        assert not await user.allows(command), command


@pytest.mark.parametrize(
    ("command", "prefix"),
    [
        ("pytest -q tests", "pytest"),
        (".venv/bin/python -m pytest -x", ".venv/bin/python -m pytest"),
        ("uv run ruff check .", "uv run ruff check"),
        ("npm run build -- --watch", "npm run build"),
        ("git commit -m 'Mend (a); b'", "git commit"),
        *((each, None) for each in ["bash -c ls", "python a.py", "sudo ls", "rm a", "find ."]),
        *((each, None) for each in ["git -C a log", "git config a", "uv run sh", "ls | wc"]),
    ],
)
async def test_what_always_covers(tmp_path, command, prefix):
    user = User(tmp_path, "always")
    assert await user.allows(command)
    assert await user.allows(command)
    [question] = user.asked
    assert question.always.endswith(f"`{prefix}`" if prefix else "this exact command")
    assert await user.allows(f"{command} more") == bool(prefix)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("git clean -n", "git clean -fdx"),
        ("git reset HEAD f", "git reset --hard"),
        ("git checkout -b a", "git checkout ."),
        ("git push", "git push --force"),
        ("git stash", "git stash drop"),
        ("git branch", "git branch -D main"),
        ("git diff", "git diff --output=a.py"),
        ("git show HEAD", "git show HEAD:.env"),
        ("git commit -m a", "git commit --amend -m a"),
        ("pytest", "pytest --basetemp src"),
        ("ruff check .", "ruff check --fix ."),
        ("black --check .", "black ."),
        ("ruff format . --diff", "ruff format ."),
        ("tsc --noEmit", "tsc"),
        ("hg status", "hg status --config hooks.pre-status=x"),
        ("cat a", "cat .[[:alpha:]]nv"),
        ("cat a", "cat ~+/link"),
        ("make test", "make test clean"),
        ("npm install", "npm install other"),
        ("go test", "go test -exec rm"),
        ("grep a b", "grep -r KEY ."),
        ("touch a", "touch .git/index.lock"),
        *(("cat a", f"cat {x}") for x in (".env", ".e*", "link", "../a", "~/a", "/a", "*")),
    ],
)
async def test_always_covers_only_what_is_as_harmless(tmp_path, first, second):
    fill(tmp_path, {".env": "KEY=1"})
    (tmp_path / "link").symlink_to(".env")
    user = User(tmp_path, "always")
    assert (await user.allows(first), await user.allows(second)) == (True, False)


async def test_a_chosen_prefix_does_not_cover_a_secret(tmp_path):
    user = User(tmp_path, commands=["cat"])
    assert (await user.allows("cat ../a"), await user.allows("cat ~/.netrc")) == (True, False)


def passing_on(original):
    @functools.wraps(original.function)
    async def wrapper(*args, **kwargs):
        return await original.function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("given", ["wrapped", "workspace", "nothing"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: evolve(x, function=passing_on(x)),
        lambda x: evolve(x, function=passing_on(x), spec=evolve(x.spec, name="shell")),
        lambda x: tool(passing_on(x)),
        lambda x: tool(x.function, name="shell"),
        lambda x: Tool.from_schema("other", "", {}, print, effect="command"),
        lambda x: Tool.from_schema("other", "", {}, print, effect="write"),
    ],
)
async def test_a_wrapped_tool_is_judged_by_its_effect(tmp_path, wrap, given):
    workspace = Workspace(tmp_path)
    [wrapped] = [wrap(each) for each in workspace.tools if each.name == "run_command"]
    known = {"wrapped": [wrapped], "workspace": workspace, "nothing": None}[given]
    approve = Permissions(known, allow="writes").approve
    loop = loop_for([wrapped], Call(wrapped.name, {"command": "touch a"}), approve=approve)
    assert (await loop.turn("Go.")).tool_results[0].outcome == "denied"


async def test_an_inner_agents_calls_are_judged_too(tmp_path):
    fill(tmp_path, {"inner/.env": "KEY=1"})
    calls = [
        Call("write_file", {"path": "a", "content": "x"}),
        Call("read_file", {"path": ".env"}),
        Call("run_command", {"command": "touch b"}),
    ]
    user, tools = User(tmp_path), Workspace(tmp_path / "inner").tools
    helper = agent_tool(lambda: loop_for(tools, *calls), name="helper", description="Helps.")
    client = ScriptedClient(Call("helper", {"prompt": "Go."}), "Done.")
    await BareLoop(client, tools=[helper], approve=user.permissions.approve).turn("Go.")
    assert [question.call.name for question in user.asked] == [each.name for each in calls]
    assert user.asked[0].change.path == tmp_path / "inner/a"
    assert [each.name for each in (tmp_path / "inner").iterdir()] == [".env"]


async def test_a_write_that_waits_shows_its_diff(tmp_path):
    user = User(tmp_path, Suspend())
    write = Call("write_file", {"path": ".git/a", "content": "x\n"})
    await (loop := loop_for(user.workspace.tools, write, approve=user.permissions.approve)).turn(
        "Go"
    )
    assert loop.pending[0].question == (
        "Files under .git can make git run commands.\n"
        "--- /dev/null\n+++ b/.git/a\n@@ -0,0 +1,1 @@\n+x\n"
    )


async def test_other_tools(tmp_path):
    one, other = ToolCall("1", "git__commit"), ToolCall("2", "git__log")
    user = User(tmp_path, "always", guarded={one.name})
    assert [await user.permissions.approve(call) for call in (one, other, one)] == [True] * 3
    assert [question.always for question in user.asked] == [one.name]
    assert "--allow" in (await Permissions(None, guarded={one.name}).approve(one)).reason
    assert await Permissions(None, guarded={one.name}, allow="all").approve(one) is True
    writes = Tool.from_schema(one.name, "", {}, print, effect="write")
    assert await Permissions([writes], trusted=[one.name]).approve(one) is True


@pytest.mark.parametrize(
    "options",
    [{"allow": "yes"}, {"commands": "ls"}, *({"commands": [x]} for x in ("", "a; b", "A=1"))],
)
def test_bad_options(options):
    with pytest.raises(ConfigError):
        Permissions(None, **options)
