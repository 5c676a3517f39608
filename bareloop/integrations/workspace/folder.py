"""`Workspace`, and `workspace_tools`, which is a smaller view of it."""

import os
import platform
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from attrs import evolve, field, fields, frozen

from bareloop import ConfigError, Tool, ToolCall, ToolContext, ToolResult, tool
from bareloop.conversation.arguments import parse_arguments
from bareloop.integrations.workspace.commands import Shell
from bareloop.integrations.workspace.files import Files, Preview, asked_at
from bareloop.integrations.workspace.root import Refused, Root, is_repository, real_paths
from bareloop.integrations.workspace.sandbox import Sandbox
from bareloop.integrations.workspace.search import MAX_SECONDS, Search
from bareloop.integrations.workspace.text import shown
from bareloop.secrets import get_logger
from bareloop.support import require_number, require_trio
from bareloop.tools.definition import Effect

logger = get_logger()

#: The `workspace_tools` that change nothing. An `approve` callback can let these through.
READ_ONLY_TOOLS = frozenset({"read_file", "list_files"})
MAX_NOTES_BYTES = 64 * 1024
_NOTE_CHARS = 300  # Room for what a tool adds to its output, such as how to read on.

_PROMPT = """\
You are a coding agent in the folder {path}, on {system}.{git} Paths are relative to that folder.
Search and read before you change a file, keep changes small, and check them where you can.
If the user denies a call, do not try another way to do the same thing."""
_SANDBOX_NOTE = """\
Each command runs in a sandbox of its own. It has no network, cannot read secret files, and can
write only in the folder, but not in .git. It cannot reach a server that another command started."""


@frozen(kw_only=True, eq=False)
class WorkspaceTool(Tool):
    """A tool that knows its workspace, also after `attrs.evolve` has wrapped its function."""

    files: Files = field(repr=False)
    #: The name of its method, since the tool may be renamed.
    method: str = field(repr=False)

    def bind(self, arguments: dict[str, Any], context: ToolContext | None) -> Callable[[], Any]:
        if context is not None:  # The loop binds a call before it asks any guard.
            asked_at.setdefault(context, time.time())
        return super().bind(arguments, context)

    def preview(self, call: ToolCall, context: ToolContext | None) -> Preview | ToolResult:
        """What a write would do, or its error.

        The tool's own code runs without its last step, so what is shown is what will be done.
        """
        context = context or ToolContext()
        asked_at[context] = time.time()  # The user is about to see the file as it is now.
        previews: list[Preview] = []
        function = getattr(evolve(self.files, previews=previews), self.method)
        result = evolve(self, function=function).bind(parse_arguments(call.arguments), context)()
        return result if isinstance(result, ToolResult) else previews[0]


class Workspace:
    """A folder for a model to work in: its `path`, its `tools` and a system prompt.

    The file tools stay inside `root`, and never open a store. They read a secret file, such as
    `.env` or one under `secret_paths`, only with approval. With `read_only`, the tools can only
    read, list and search. `max_output` bounds what one call gives the model.

    A command starts in `root`. It gets this process's environment without its secrets, plus `env`,
    and may run for `command_timeout` seconds. With `sandbox`, it has no network, sees no secret
    file, and writes only in the folder, but not in `.git` or the `protected` paths. That needs
    Linux and bubblewrap, and is a `ConfigError` where it cannot start.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        env: Mapping[str, str] | None = None,
        command_timeout: float = 300,
        max_output: int = 30_000,
        sandbox: bool = False,
        secret_paths: Iterable[str | os.PathLike[str]] = (),
        protected: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        require_number("command_timeout", command_timeout, least=0.001)
        require_number("max_output", max_output, least=100, whole=True)
        env = {} if env is None else env
        if not isinstance(env, Mapping) or not all(
            isinstance(x, str) for x in (*env, *env.values())
        ):
            raise ConfigError("env maps names to values, and both are strings")
        self._root = Root(
            root, real_paths("secret_paths", secret_paths), real_paths("protected", protected)
        )
        self.path = self._root.path
        self._sandbox = Sandbox(self._root) if sandbox and not read_only else None
        self._files = files = Files(self._root, max_output, is_sandboxed=bool(self._sandbox))
        self._shell = shell = Shell(
            self.path, dict(env), command_timeout, max_output, self._sandbox
        )
        search = Search(self._root, min(command_timeout, MAX_SECONDS), max_output)

        self.tools = self._make_tools(
            "read", files.read_file, files.list_files, search.search_files
        )
        if not read_only:
            self.tools += self._make_tools("write", files.write_file, files.edit_file)
            self.tools += self._make_tools("command", shell.run_command)
            self.tools += self._make_tools(None, shell.command_output, shell.stop_command)
        if self._sandbox:
            self.tools += self._make_tools("command", shell.run_outside_sandbox)

    def _make_tools(self, effect: Effect | None, *methods: Callable[..., Any]) -> list[Tool]:
        tools: list[Tool] = []
        for method in methods:
            plain = tool(
                method,
                effect=effect,
                alone=effect != "read",
                on_crash="retry" if effect == "read" else "interrupt",
                result_chars=self._files.max_output + _NOTE_CHARS,
            )
            settings = {str(x.alias): getattr(plain, x.name) for x in fields(Tool) if x.init}
            tools.append(WorkspaceTool(**settings, files=self._files, method=plain.name))
        return tools

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        """The block in which commands may run in the background, 16 at most. They end with it."""
        require_trio()
        async with self._shell.open():
            yield self

    def system_prompt(self) -> str:
        """Where the model is, and the first 64 KiB of the folder's `AGENTS.md`.

        In a git repository, those of the folders above it, up to the repository's top, come first.
        """
        project = self._root.project()
        git = " It is in a git repository." if is_repository(project.path) else ""
        opening = _PROMPT.format(path=self.path, system=platform.system(), git=git)
        if self._sandbox:
            opening += f"\n{_SANDBOX_NOTE}"
        return "\n\n".join([opening, *self._notes(project)])

    def _notes(self, project: Root) -> Iterator[str]:
        for folder in reversed([self.path, *self.path.parents]):
            path = folder / "AGENTS.md"
            if not (folder.is_relative_to(project.path) and os.path.lexists(path)):
                continue
            try:
                data = project.read(str(path), MAX_NOTES_BYTES + 1)
                text = "\n".join(shown(data[:MAX_NOTES_BYTES]).splitlines()).strip()
            except (Refused, OSError) as error:
                logger.warning("%s is left out: %s", path, error)
                continue
            if len(data) > MAX_NOTES_BYTES:
                text += "\n[The file goes on.]"
            if text:
                yield f"The project's instructions, from {path}:\n\n{text}"


def workspace_tools(
    root: str | os.PathLike[str],
    *,
    read_only: bool = False,
    env: Mapping[str, str] | None = None,
    command_timeout: float = 300,
    max_output: int = 30_000,
) -> list[Tool]:
    """`run_command`, `read_file`, `write_file`, `edit_file` and `list_files` for a folder.

    The arguments are those of `Workspace`, which adds a search, background commands and a sandbox.
    """
    workspace = Workspace(
        root, read_only=read_only, env=env, command_timeout=command_timeout, max_output=max_output
    )
    tools = {each.name: each for each in workspace.tools}
    if run := tools.get("run_command"):  # There is no block here to hold a background command.
        del run.spec.parameters["properties"]["background"]
    names = "run_command", "read_file", "write_file", "edit_file", "list_files"
    return [tools[name] for name in names if name in tools]
