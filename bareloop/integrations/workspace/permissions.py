"""Which calls need the user's yes, what the user is shown, and what "always" covers.

A call is judged by the `effect` that its tool declares. The loop says which tool that is, so the
calls of an inner agent are judged like any others. A workspace's own tools can say more: the diff
of a write, whether a file is secret or protected, and whether a command runs in the sandbox.
"""

import os
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from typing import Any, Literal

import trio
from attrs import evolve, frozen

from bareloop import ConfigError, Deny, Suspend, Tool, ToolCall, ToolContext, ToolResult
from bareloop.conversation.arguments import parse_arguments
from bareloop.integrations.workspace.changes import Change
from bareloop.integrations.workspace.folder import Workspace, WorkspaceTool
from bareloop.integrations.workspace.prefixes import names_secret, prefix_of, words_of
from bareloop.integrations.workspace.root import SECRET_WARNING, Refused, Root, real_paths
from bareloop.integrations.workspace.sensitive import consented
from bareloop.tools.context import admitting

_WRITES = "writes in the workspace"
_EXACT = "this exact command"
_OUTSIDE = "This command runs outside the sandbox."
_NOBODY = Deny("nobody is there to approve this; the user can pass --allow.")
_EFFECTS = {
    "write_file": "write",
    "edit_file": "write",
    "run_command": "command",
    "run_outside_sandbox": "command",
}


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

    @property
    def text(self) -> str:
        """The warning, and then the diff or the command. It is fit to store, as a `Suspend` is."""
        if self.change and self.warning != SECRET_WARNING:
            body = self.change.diff
        else:
            body = str(parse_arguments(self.call.arguments).get("command", ""))
        return "\n".join(filter(None, [self.warning, body]))


#: Puts a question to the user. "always" allows the call, and all that `Question.always` names.
#: Any other answer, such as True or a `Deny`, is passed on as that of `approve`. A `Suspend`
#: without a question gets `Question.text`.
Ask = Callable[[Question], Awaitable[Any]]


class Permissions:
    """The approvals of one conversation. Pass its `approve` to the loop.

    It asks about every tool whose `effect` is "write" or "command", unless it is named in
    `trusted`, about the tools named in `guarded`, and about reading a secret file. Without `ask`,
    it denies them. All other calls run. `workspace` may also be a list of tools.

    `allow="writes"` lets a workspace's writes run unasked, except to `.git`, secret files and the
    `protected` paths. With a sandbox, those writes and its commands always run unasked.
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
        trusted: Container[str] = (),
        protected: Iterable[str | os.PathLike[str]] = (),
        commands: Iterable[str] = (),
    ) -> None:
        if allow not in (None, "writes", "all"):
            raise ConfigError(f"allow is 'writes', 'all' or None, not {allow!r}")
        if any(isinstance(each, str) for each in (guarded, trusted, commands)):
            raise ConfigError("guarded, trusted and commands each take a list, not one string")
        self._prefixes: set[tuple[str, ...]] = set()
        for command in commands:
            if not (words := words_of(command)) or "=" in words[0]:
                raise ConfigError(
                    f"a command prefix is plain words, like 'git log'; not {command!r}"
                )
            self._prefixes.add(words)
        self._protected = real_paths("protected", protected)
        tools = workspace.tools if isinstance(workspace, Workspace) else workspace or ()
        self._tools = list(tools) if isinstance(tools, Iterator) else tools  # A ToolSet may grow.
        self._ask, self._allow = ask, allow
        self._guarded, self._trusted = guarded, trusted
        #: What the user has answered "always" to.
        self._granted: set[object] = set()

    async def approve(self, call: ToolCall) -> Any:
        """A write that cannot work is not asked about: the answer is its error."""
        context = admitting.get()
        if self._allow == "all" and context:
            consented.add(context)
        if self._allow == "all" or call.name in self._trusted:
            return True
        listed = next((each for each in self._tools if each.name == call.name), None)
        tool = context.tool if context else listed
        ours, effect = _original(tool, listed), _effect(call, tool, listed)
        method = ours and ours.method
        is_sandboxed = bool(ours and ours.files.is_sandboxed and call.name not in self._guarded)
        if ours:
            ours.files.root.protected |= self._protected  # The sandbox must know them too.
            if effect == "write":
                return await self._write(call, ours, context, is_sandboxed)
            if method == "read_file" and await trio.to_thread.run_sync(_is_secret, call, ours):
                return await self._decide(Question(call, warning=SECRET_WARNING), context)
        if method == "run_outside_sandbox":
            return await self._decide(Question(call, warning=_OUTSIDE), context)
        if effect == "command":
            root = ours.files.root if ours else Root(".")
            # Nobody knows what a wrapper does, so only the sandbox's own tool runs unasked.
            return (is_sandboxed and ours is tool) or await self._command(call, root, context)
        if effect == "write" or call.name in self._guarded:
            return await self._decide(Question(call, always=call.name), context, (call.name,))
        return True

    async def _command(self, call: ToolCall, root: Root, context: ToolContext | None) -> Any:
        arguments = parse_arguments(call.arguments)
        arguments.pop("timeout", None)
        words = words_of(command := arguments.pop("command", None))
        is_allowed = any(words[: len(each)] == each for each in self._prefixes)
        if is_allowed and not await trio.to_thread.run_sync(names_secret, words, root):
            return True
        # Another tool's further arguments, such as a host, are part of what the user approves.
        setting = call.name, root.path, repr({k: v for k, v in arguments.items() if v})
        if prefix := await trio.to_thread.run_sync(prefix_of, words, root):
            question = Question(call, always=f"harmless commands that start with `{prefix}`")
            return await self._decide(question, context, (setting, prefix))
        return await self._decide(
            Question(call, always=_EXACT), context, (setting, _EXACT, repr(command))
        )

    async def _write(
        self, call: ToolCall, tool: WorkspaceTool, context: ToolContext | None, is_sandboxed: bool
    ) -> Any:
        root = tool.files.root
        grant = _WRITES, root.path
        is_allowed = self._allow == "writes" or is_sandboxed or grant in self._granted
        if self._ask is None and not is_allowed:
            return _NOBODY
        secret = SECRET_WARNING if await trio.to_thread.run_sync(_is_secret, call, tool) else None
        approved = None
        while True:  # The user is asked again if the file changes while they think.
            preview = await trio.to_thread.run_sync(tool.preview, call, context)
            if isinstance(preview, ToolResult):
                if secret:  # Even an error says something about what the file holds.
                    return await self._decide(Question(call, warning=secret), context)
                return evolve(preview, call_id=call.id)
            warning = secret or root.write_warning(preview.change.path)
            if preview == approved or (is_allowed and not warning):
                return True
            question = Question(call, preview.change, warning, None if warning else _WRITES)
            answer = await self._decide(question, context, grant)
            if isinstance(answer, Suspend) and answer.note is None:
                return evolve(answer, note=preview.note)
            if answer is not True:
                return answer
            approved = preview

    async def _decide(
        self, question: Question, context: ToolContext | None, grant: object = None
    ) -> Any:
        if question.always and grant in self._granted:
            return True
        if self._ask is None:
            if question.warning:
                return Deny(f"{question.warning} Only --allow all lets this run unasked.")
            return _NOBODY
        answer = await self._ask(question)
        if answer == "always":
            answer = True
            if question.always:
                self._granted.add(grant)
        if context and question.warning and answer is True:
            consented.add(context)
        if isinstance(answer, Suspend) and answer.question is None:
            return evolve(answer, question=question.text or None)
        return answer


def _original(tool: Tool | None, listed: Tool | None) -> WorkspaceTool | None:
    """The workspace's tool that the loop's `tool` is, or is a wrapper of."""
    if isinstance(tool, WorkspaceTool):
        return tool
    is_alike = tool and listed and tool.spec == listed.spec
    return listed if is_alike and isinstance(listed, WorkspaceTool) else None


def _effect(call: ToolCall, tool: Tool | None, listed: Tool | None) -> str | None:
    """A wrapper that was made with `@tool` declares none, but must not get past the guard.

    It is known by its own name, or by that of its function, which `functools.wraps` keeps.
    """
    names = call.name, getattr(tool and tool.function, "__name__", "")
    declared = (each.effect for each in (tool, listed) if each)
    return next(filter(None, [*declared, *map(_EFFECTS.get, names)]), None)


def _is_secret(call: ToolCall, tool: WorkspaceTool) -> bool:
    path = str(parse_arguments(call.arguments).get("path"))
    try:
        tool.files.root.resolve(path)
    except Refused:  # The tool will refuse it whatever the user says.
        return False
    return tool.files.root.leads_to_secret(path)
