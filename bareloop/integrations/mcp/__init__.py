"""The tools of MCP servers. Needs the `mcp` extra."""

import importlib
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio

from bareloop import ConfigError, SessionError, Tool
from bareloop.adapters import (
    open_plain_nursery,
    require_extra,
    require_number,
    require_trio,
    seconds,
)
from bareloop.integrations.mcp.config import ServerConfig, load_servers
from bareloop.secrets import get_logger

__all__ = ["McpTools", "open_mcp"]

logger = get_logger()


class McpTools(list[Tool]):
    """A list of the tools of MCP servers, with what else those servers had to say.

    `instructions` is what the servers want the model to know, for a system prompt. It may be
    empty. `problems` is a list of sentences for the user, about servers and tools that are left
    out.
    """

    def __init__(self) -> None:
        self.instructions = ""
        self.problems: list[str] = []

    @property
    def changing(self) -> frozenset[str]:
        """The names of the tools that may change things, since they have no `readOnlyHint`."""
        return frozenset(each.name for each in self if each.alone)


@asynccontextmanager
async def open_mcp(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    start_timeout: float | None = 60,
    call_timeout: float | None = 600,
    skip_broken: bool = False,
    variables: bool = True,
) -> AsyncIterator[McpTools]:
    """Start or connect to the servers of an `mcpServers` file or mapping, and give their tools.

    A tool is named `server__tool`. A bad `config` is a `ConfigError`, and a server that does not
    start is a `SessionError`. No process outlives the block.

    The timeouts are in seconds, for each server's start and for each call; None turns one off.
    `skip_broken` goes on without a server that is set up wrongly or does not start. The list's
    `problems` are then yours to show, where they are otherwise logged. With `variables=False`,
    `${...}` in the settings stays as it is.
    """
    require_trio()
    require_number("start_timeout", start_timeout, least=0.001, optional=True)
    require_number("call_timeout", call_timeout, least=0.001, optional=True)
    require_extra("mcp", "mcp")
    entries = await trio.to_thread.run_sync(load_servers, config, variables, abandon_on_cancel=True)
    tools = McpTools()

    def leave_out(name: str, error: Exception) -> None:
        if not skip_broken:
            raise error
        tools.problems.append(f"The MCP server {name!r} is left out: {error}")

    for name, entry in entries.items():
        if isinstance(entry, ConfigError):
            leave_out(name, entry)
    configs = [each for each in entries.values() if isinstance(each, ServerConfig)]
    # The SDK takes most of a second to import, which must not stall other tasks.
    await trio.to_thread.run_sync(importlib.import_module, f"{__name__}.server")
    from bareloop.integrations.mcp.server import Server
    from bareloop.integrations.mcp.translate import instructions, make_tools

    async def start(server: Server) -> None:
        try:
            await server.connect()
        except SessionError as error:
            servers.remove(server)
            leave_out(server.config.name, error)

    async with open_plain_nursery() as connections:
        servers = [Server(each, connections, seconds(start_timeout)) for each in configs]
        try:
            async with open_plain_nursery() as starting:
                for server in servers:
                    starting.start_soon(start, server)
            tools.extend(make_tools(servers, call_timeout, tools.problems))
            tools.instructions = instructions(servers)
            for problem in () if skip_broken else tools.problems:
                logger.warning("%s", problem)
            yield tools
        finally:
            for server in servers:
                server.close()
