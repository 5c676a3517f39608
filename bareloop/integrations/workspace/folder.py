"""`Workspace`, and the smaller `workspace_tools`."""

import os
import platform
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from bareloop import ConfigError, Tool, tool
from bareloop.adapters import require_number, require_trio
from bareloop.integrations.workspace.commands import Jobs, Shell
from bareloop.integrations.workspace.files import Files
from bareloop.integrations.workspace.root import Refused, Root
from bareloop.integrations.workspace.search import MAX_SECONDS, Search
from bareloop.integrations.workspace.text import shown
from bareloop.secrets import get_logger

logger = get_logger()

#: The `workspace_tools` that change nothing. An `approve` callback can let these through.
READ_ONLY_TOOLS = frozenset({"read_file", "list_files"})
MAX_NOTES_BYTES = 64 * 1024

_PROMPT = """\
You are a coding agent in the folder {path}, on {system}.{git} Paths are relative to that folder.
Search and read before you change a file, keep changes small, and check them where you can.
If the user denies a call, do not try another way to do the same thing."""


class Workspace:
    """A folder for a model to work in: its `path`, its `tools` and a system prompt.

    The file tools stay inside `root`. A command starts there, but is not sandboxed. It gets this
    process's environment without its secrets, plus `env`, and may run for `command_timeout`
    seconds. `max_output` bounds what one call gives the model. With `read_only`, the tools can
    only read, list and search.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        env: Mapping[str, str] | None = None,
        command_timeout: float = 300,
        max_output: int = 30_000,
    ) -> None:
        shell, files = _parts(root, env, command_timeout, max_output)
        search = Search(files.root, min(command_timeout, MAX_SECONDS), max_output)
        self._root = files.root
        self._jobs = jobs = Jobs(shell)
        self.path = files.root.path
        self.tools = [tool(files.read_file), tool(files.list_files), tool(search.search_files)]
        if not read_only:
            self.tools += _alone(files.write_file, files.edit_file, jobs.run_command)
            self.tools += _alone(jobs.command_output, jobs.stop_command)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        """The block in which commands may run in the background, 16 at most. They end with it."""
        require_trio()
        async with self._jobs.open():
            yield self

    def system_prompt(self) -> str:
        """Where the model is, and the first 64 KiB of the folder's `AGENTS.md`.

        In a git repository, those of the folders above it, up to the repository's top, come first.
        """
        project = self._root.project()
        git = " It is in a git repository." if os.path.lexists(project.path / ".git") else ""
        opening = _PROMPT.format(path=self.path, system=platform.system(), git=git)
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

    The arguments are those of `Workspace`, which adds a search and background commands.
    """
    shell, files = _parts(root, env, command_timeout, max_output)
    read, listing = tool(files.read_file), tool(files.list_files)
    run, write, edit = _alone(shell.run_command, files.write_file, files.edit_file)
    return [read, listing] if read_only else [run, read, write, edit, listing]


def _parts(
    root: str | os.PathLike[str], env: Mapping[str, str] | None, timeout: float, max_output: int
) -> tuple[Shell, Files]:
    require_number("command_timeout", timeout, least=0.001)
    require_number("max_output", max_output, least=100, whole=True)
    env = {} if env is None else env
    if not isinstance(env, Mapping) or not all(isinstance(x, str) for x in (*env, *env.values())):
        raise ConfigError("env maps names to values, and both are strings")
    folder = Root(root)
    shell = Shell(folder.path, dict(env), timeout, max_output)
    return shell, Files(folder, max_output, folder.replace)


def _alone(*functions: Callable[..., Any]) -> list[Tool]:
    return [tool(function, alone=True) for function in functions]
