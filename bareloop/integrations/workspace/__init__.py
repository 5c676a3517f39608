"""Tools that run commands and work on the files of one folder."""

import os
from collections.abc import Mapping

from bareloop import ConfigError, Tool, tool
from bareloop.adapters import require_number
from bareloop.integrations.workspace.commands import Shell
from bareloop.integrations.workspace.files import Files
from bareloop.integrations.workspace.root import Root

__all__ = ["READ_ONLY_TOOLS", "workspace_tools"]

#: The tools that change nothing. An `approve` callback can let these through and ask for the rest.
READ_ONLY_TOOLS = frozenset({"read_file", "list_files"})


def workspace_tools(
    root: str | os.PathLike[str],
    *,
    read_only: bool = False,
    env: Mapping[str, str] | None = None,
    command_timeout: float = 300,
    max_output: int = 30_000,
) -> list[Tool]:
    """`run_command`, `read_file`, `write_file`, `edit_file` and `list_files` for a folder.

    The file tools stay inside `root`. A command starts there, but is not sandboxed. It gets this
    process's environment without its secrets, plus `env`.
    """
    require_number("command_timeout", command_timeout, least=0.001)
    require_number("max_output", max_output, least=100, whole=True)
    env = {} if env is None else env
    if not isinstance(env, Mapping) or not all(isinstance(x, str) for x in (*env, *env.values())):
        raise ConfigError("env maps names to values, and both are strings")
    folder = Root(root)
    shell = Shell(folder.path, dict(env), command_timeout, max_output)
    files = Files(folder, max_output)
    tools = [
        tool(function, alone=function.__name__ not in READ_ONLY_TOOLS)
        for function in (
            shell.run_command,
            files.read_file,
            files.write_file,
            files.edit_file,
            files.list_files,
        )
    ]
    return [each for each in tools if each.name in READ_ONLY_TOOLS or not read_only]
