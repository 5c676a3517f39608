"""The tools of MCP servers. Needs the `mcp` extra."""

import importlib
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio

from bareloop import Tool
from bareloop.adapters import (
    open_plain_nursery,
    require_extra,
    require_number,
    require_trio,
    seconds,
)
from bareloop.integrations.mcp.config import load_servers

__all__ = ["open_mcp"]


@asynccontextmanager
async def open_mcp(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    start_timeout: float | None = 60,
    call_timeout: float | None = 600,
) -> AsyncIterator[list[Tool]]:
    """Start or connect to the servers of an `mcpServers` file or mapping, and give their tools.

    A tool is named `server__tool`. A bad `config` is a `ConfigError`, and a server that does not
    start is a `SessionError`. No process outlives the block.
    """
    require_trio()
    require_number("start_timeout", start_timeout, least=0.001, optional=True)
    require_number("call_timeout", call_timeout, least=0.001, optional=True)
    require_extra("mcp", "mcp")
    configs = await trio.to_thread.run_sync(load_servers, config, abandon_on_cancel=True)
    # The SDK takes most of a second to import, which must not stall other tasks.
    await trio.to_thread.run_sync(importlib.import_module, f"{__name__}.server")
    from bareloop.integrations.mcp.server import Server
    from bareloop.integrations.mcp.translate import make_tools

    async with open_plain_nursery() as connections:
        servers = [Server(each, connections, seconds(start_timeout)) for each in configs]
        try:
            async with open_plain_nursery() as starting:
                for server in servers:
                    starting.start_soon(server.connect)
            yield make_tools(servers, call_timeout)
        finally:
            for server in servers:
                server.close()
