"""Which calls need the user's yes, what the user is shown, and what "always" covers."""

import os
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import trio
from attrs import evolve, frozen

from bareloop import ConfigError, Deny, Tool, ToolCall, ToolResult
from bareloop.adapters import parse_arguments
from bareloop.integrations.workspace.changes import Change, unified_diff
from bareloop.integrations.workspace.commands import Jobs, Shell
from bareloop.integrations.workspace.files import MAX_EDIT_BYTES, Files
from bareloop.integrations.workspace.folder import Workspace
from bareloop.integrations.workspace.prefixes import prefix_of, words_of
from bareloop.integrations.workspace.root import Refused, Root
from bareloop.integrations.workspace.text import shown

_WRITES = "writes in the workspace"
_EXACT = "this exact command"
_NOBODY = Deny("nobody is there to approve this; the user can pass --allow.")
_CONTROL_NAMES = {".git", ".hg", ".gitconfig"}


@frozen
class Question:
    """A call to put to the user.

    `change` is what a write would do. `warning` is a reason for special care. `always` completes
    "Always allow ...", and is None where that must not be offered.
    """

    call: ToolCall
    change: Change | None = None
    warning: str | None = None
    always: str | None = None


#: Puts a question to the user. "always" allows the call, and all that `Question.always` names.
#: Any other answer, such as True or a `Deny`, is passed on as that of `approve`.
Ask = Callable[[Question], Awaitable[Any]]


class Permissions:
    """The approvals of one conversation. Pass its `approve` to the loop.

    It asks about the writes and commands of `workspace`, which may also be a list of tools, and
    about the tools named in `guarded`. Without `ask`, it denies them. All other calls run.

    `allow="writes"` lets writes run unasked, except under `.git` and the `protected` paths.
    `allow="all"` never asks. `commands` are prefixes that run unasked, such as "git status".
    A prefix covers one program and its arguments, and never a line that does more.
    """

    def __init__(
        self,
        workspace: Workspace | Iterable[Tool] | None,
        *,
        ask: Ask | None = None,
        allow: Literal["writes", "all"] | None = None,
        guarded: Container[str] = (),
        protected: Iterable[str | os.PathLike[str]] = (),
        commands: Iterable[str] = (),
    ) -> None:
        if allow not in (None, "writes", "all"):
            raise ConfigError(f"allow is 'writes', 'all' or None, not {allow!r}")
        if any(isinstance(each, str) for each in (guarded, protected, commands)):
            raise ConfigError("guarded, protected and commands each take a list, not one string")
        self._prefixes: set[tuple[str, ...]] = set()
        for command in commands:
            if not (words := words_of(command)) or "=" in words[0]:
                raise ConfigError(
                    f"a command prefix is plain words, like 'git log'; not {command!r}"
                )
            self._prefixes.add(words)
        self._protected = [Path(os.path.realpath(os.path.expanduser(each))) for each in protected]
        tools = workspace.tools if isinstance(workspace, Workspace) else workspace or ()
        self._tools = list(tools) if isinstance(tools, Iterator) else tools  # A ToolSet may grow.
        self._ask, self._allow, self._guarded = ask, allow, guarded
        self._granted: set[tuple[str, ...]] = {(_WRITES,)} if allow == "writes" else set()

    async def approve(self, call: ToolCall) -> Any:
        """A write that cannot work is not asked about: the answer is its error."""
        if self._allow == "all":
            return True
        tool = next((each for each in self._tools if each.name == call.name), None)
        match tool and getattr(tool.function, "__self__", None):
            case Files() as files if tool and call.name in ("write_file", "edit_file"):
                return await self._write(call, tool, files)
            case Shell() | Jobs() if call.name == "run_command":
                command = parse_arguments(call.arguments).get("command")
                words = words_of(command)
                if any(words[: len(each)] == each for each in self._prefixes):
                    return True
                if prefix := prefix_of(words):
                    always = f"commands that start with `{prefix}`"
                    return await self._decide(Question(call, always=always), (always,))
                return await self._decide(Question(call, always=_EXACT), (_EXACT, repr(command)))
        if call.name in self._guarded:
            return await self._decide(Question(call, always=call.name), (call.name,))
        return True

    async def _write(self, call: ToolCall, tool: Tool, files: Files) -> Any:
        if self._ask is None and (_WRITES,) not in self._granted:
            return _NOBODY
        approved = None
        while True:  # Again if the file changes while the user thinks, so no edit is lost unseen.
            question = await trio.to_thread.run_sync(_rehearse, call, tool, files, self._protected)
            if isinstance(question, ToolResult):
                return evolve(question, call_id=call.id)
            if question == approved or (question.always and (_WRITES,) in self._granted):
                return True
            if (answer := await self._decide(question, (_WRITES,))) is not True:
                return answer
            approved = question

    async def _decide(self, question: Question, grant: tuple[str, ...]) -> Any:
        if question.always and grant in self._granted:
            return True
        if self._ask is None:
            if question.warning:
                return Deny(f"{question.warning} Only --allow all lets this run unasked.")
            return _NOBODY
        answer = await self._ask(question)
        if answer != "always":
            return answer
        if question.always:
            self._granted.add(grant)
        return True


def _rehearse(
    call: ToolCall, tool: Tool, files: Files, protected: list[Path]
) -> Question | ToolResult:
    """Run the tool's own code without its last step, so that what is shown is what will be done."""
    writes: dict[Path, bytes] = {}
    dry = evolve(tool, function=getattr(evolve(files, save=writes.__setitem__), call.name))
    result = dry.bind(parse_arguments(call.arguments), None)()
    if isinstance(result, ToolResult):
        return result
    [(place, data)] = writes.items()
    old, path = _old_text(files.root, place), files.root.path / place
    try:
        new = shown(data)
    except Refused:
        new = data.decode(errors="backslashreplace")
    change = Change(path, old, new, unified_diff(str(place), old, new))
    if _controls_git(path):
        return Question(call, change, warning="Files under .git can make git run commands.")
    folded = Path(str(path).casefold())
    if any(folded.is_relative_to(str(each).casefold()) for each in protected):
        return Question(call, change, warning="This file decides what bareloop may do.")
    return Question(call, change, always=_WRITES)


def _old_text(root: Root, place: Path) -> str | None:
    try:
        with root.open_file(place) as file:
            data = file.read(MAX_EDIT_BYTES + 1)
        return shown(data) if len(data) <= MAX_EDIT_BYTES else "[A very large file.]\n"
    except FileNotFoundError:
        return None
    except (Refused, OSError) as error:
        return f"[Not shown: {error}.]\n"


def _controls_git(path: Path) -> bool:
    """By name, in any case as on macOS; or by content, since `.git` can point somewhere else."""
    return not _CONTROL_NAMES.isdisjoint(map(str.casefold, path.parts)) or any(
        all(os.path.exists(folder / name) for name in ("HEAD", "objects", "refs"))
        for folder in path.parents
    )
