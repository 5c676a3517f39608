"""The tools of MCP servers. Needs the `mcp` extra."""

import importlib
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import trio
from attrs import evolve

from bareloop import ConfigError, SessionError, Tool
from bareloop.integrations.mcp.config import ServerConfig, load_servers
from bareloop.secrets import get_logger
from bareloop.support import (
    open_plain_nursery,
    require_extra,
    require_number,
    require_trio,
    seconds,
)
from bareloop.tools.toolset import ToolSet

__all__ = ["McpTools", "login", "logout", "open_mcp"]

logger = get_logger()


class McpTools(list[Tool]):
    """A list of the tools of MCP servers, with what else those servers had to say.

    `instructions` is what the servers want the model to know, for a system prompt. It may be
    empty. `problems` is a list of sentences for the user, about servers and tools that are left
    out. The list changes when a server's tools do.
    """

    def __init__(self) -> None:
        self.instructions = ""
        self.problems: list[str] = []
        self._changing: set[str] = set()
        self._is_deferred = False
        self._followers = weakref.WeakSet[ToolSet]()

    @property
    def changing(self) -> frozenset[str]:
        """The names of the tools that may change things, since they have no `readOnlyHint`."""
        return frozenset(self._changing)

    def keep_current(self, tools: ToolSet) -> None:
        """Make a loop's `tools` follow the servers' changes, as `BareLoop(tools=this)` does."""
        self._followers.add(tools)

    def defer(self) -> None:
        """Do as `open_mcp(defer=True)` does, once you have seen how many tools there are."""
        self._is_deferred = True
        self._update(list(self))

    def _update(self, tools: list[Tool]) -> None:
        """A tool that a follower had left out, or has its own in place of, stays so."""
        old = {each.name: each for each in self}
        new = {}
        for each in tools:
            each = evolve(each, defer=self._is_deferred)
            is_same = each.name in old and _as_offered(old[each.name]) == _as_offered(each)
            new[each.name] = old[each.name] if is_same else each
        for follower in self._followers:
            for name in old | new:
                has_changed = new.get(name) is not old.get(name)
                if has_changed and follower.by_name.get(name) is old.get(name):
                    if name in old:
                        follower.remove(name)
                    if name in new:
                        follower.add(new[name])
        self[:] = new.values()
        self._changing |= {each.name for each in self if each.effect != "read"}


def _as_offered(tool: Tool) -> object:
    return tool.spec, tool.effect, tool.defer


@asynccontextmanager
async def open_mcp(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    start_timeout: float | None = 60,
    call_timeout: float | None = 600,
    skip_broken: bool = False,
    variables: bool = True,
    cwd: str | os.PathLike[str] | None = None,
    defer: bool = False,
) -> AsyncIterator[McpTools]:
    """Start or connect to the servers of an `mcpServers` file or mapping, and give their tools.

    A tool is named `server__tool`. A bad `config` is a `ConfigError`, and a server that does not
    start is a `SessionError`. No process outlives the block.

    The timeouts are in seconds, for each server's start and for each call; None turns one off.
    `skip_broken` goes on without a server that is set up wrongly or does not start. The list's
    `problems` are then yours to show, where they are otherwise logged. With `variables=False`,
    variables in the settings stay as they are. Servers start in `cwd`, or else the current folder.
    With `defer`, the tools stay out of requests until the model finds them with `find_tools`.
    """
    require_number("start_timeout", start_timeout, least=0.001, optional=True)
    require_number("call_timeout", call_timeout, least=0.001, optional=True)
    entries = await _load(config, cwd, variables)
    tools = McpTools()
    if defer:
        tools.defer()
    left_out = []
    if not entries and not isinstance(config, Mapping):
        left_out.append(f"{os.fspath(config)} has no MCP server that is switched on.")

    def leave_out(name: str, error: Exception) -> None:
        if not skip_broken:
            raise error
        left_out.append(f"The MCP server {name!r} is left out: {error}")

    for name, entry in entries.items():
        if isinstance(entry, ConfigError):
            leave_out(name, entry)
    configs = [each for each in entries.values() if isinstance(each, ServerConfig)]
    from bareloop.integrations.mcp import translate
    from bareloop.integrations.mcp.server import McpServer

    def read_tools() -> None:
        tools._update(translate.make_tools(servers, call_timeout))  # noqa: SLF001
        tools.problems[:] = left_out + [x for each in servers for x in translate.problems(each)]

    async def start(server: McpServer) -> None:
        try:
            await server.connect()
        except SessionError as error:
            servers.remove(server)
            leave_out(server.config.name, error)

    async with open_plain_nursery() as connections:
        servers = [McpServer(each, connections, seconds(start_timeout)) for each in configs]
        try:
            async with open_plain_nursery() as starting:
                for server in servers:
                    starting.start_soon(start, server)
            # A schema takes milliseconds to check the first time, so a thread does that first.
            await trio.to_thread.run_sync(translate.make_tools, servers, call_timeout)
            read_tools()
            for server in servers:
                server.on_change = read_tools
            tools.instructions = translate.instructions(servers)
            for problem in () if skip_broken else tools.problems:
                logger.warning("%s", problem)
            yield tools
        finally:
            for server in servers:
                server.close()


async def login(
    config: str | os.PathLike[str] | Mapping[str, Any],
    name: str,
    *,
    show_url: Callable[[str], Awaitable[object]] | None = None,
) -> None:
    """Log in to the HTTP server `name` with OAuth, and keep the tokens for every later `open_mcp`.

    This opens the browser, or gives `show_url` an address to open on this machine, and waits five
    minutes for the user. A login that fails is a `SessionError`.
    """
    server = await _server_with_login(config, name)
    from bareloop.integrations.mcp.oauth import log_in

    await log_in(server, show_url)


async def logout(config: str | os.PathLike[str] | Mapping[str, Any], name: str) -> bool:
    """Revoke and forget the tokens of the server `name`. False if there were none."""
    server = await _server_with_login(config, name)
    from bareloop.integrations.mcp.oauth import log_out

    return await log_out(server)


async def _load(
    config: str | os.PathLike[str] | Mapping[str, Any],
    cwd: str | os.PathLike[str] | None = None,
    variables: bool = True,
) -> dict[str, ServerConfig | ConfigError]:
    require_trio()
    require_extra("mcp", "mcp")

    def load() -> dict[str, ServerConfig | ConfigError]:
        entries = load_servers(config, Path(cwd or ".").expanduser().absolute(), variables)
        importlib.import_module(f"{__name__}.translate")  # The SDK takes most of a second.
        return entries

    return await trio.to_thread.run_sync(load, abandon_on_cancel=True)


async def _server_with_login(
    config: str | os.PathLike[str] | Mapping[str, Any], name: str
) -> ServerConfig:
    entries = await _load(config)
    if (server := entries.get(name)) is None:
        raise ConfigError(f"no MCP server is named {name!r}; there are {list(entries)}")
    if isinstance(server, ConfigError):
        raise server
    if not server.can_log_in:
        raise ConfigError(
            f"{server.label} takes no login: that needs a 'url', and no credentials in the settings"
        )
    return server
