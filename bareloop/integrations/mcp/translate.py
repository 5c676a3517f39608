"""MCP's tools as bareloop's."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from mcp import types

from bareloop import ConfigError, Outcome, SessionError, Tool, ToolContext, ToolResult
from bareloop.adapters import shorten, valid_unicode
from bareloop.integrations.mcp.results import split
from bareloop.integrations.mcp.server import Server

MAX_NAME = 64
MAX_INSTRUCTIONS = 20_000


def make_tools(servers: Sequence[Server], timeout: float | None, problems: list[str]) -> list[Tool]:
    listed = [
        (server, tool)
        for server in servers
        for tool in server.listing.tools.values()
        if server.config.offers(tool.name)
    ]
    names = _names([(server.config.name, tool.name) for server, tool in listed])
    tools = []
    for name, (server, tool) in zip(names, listed, strict=True):
        try:
            tools.append(_tool(name, server, tool, timeout))
        except ConfigError as exc:
            server.listing.unusable[tool.name] = str(exc)
    problems += [shorten(each, 5000) for server in servers for each in _problems(server)]
    return tools


def instructions(servers: Sequence[Server]) -> str:
    return "\n\n".join(
        f"Instructions from the MCP server {server.config.name!r}, for its tools:\n\n"
        + shorten(valid_unicode(server.instructions), MAX_INSTRUCTIONS)
        for server in servers
        if server.instructions
    )


def _problems(server: Server) -> Iterator[str]:
    config, listing = server.config, server.listing
    for name, why in listing.unusable.items():
        if config.offers(name):
            yield f"The tool {name!r} of {config.label} is left out: {why}."
    known = [*{**listing.tools, **listing.unusable}]
    for key, names in ("includeTools", config.included), ("excludeTools", config.excluded):
        if unknown := [name for name in names or () if name not in known]:
            yield f"{key} of {config.label} names {unknown}, but its tools are {known}."


def _names(pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Names that every provider takes. They do not depend on order, since histories keep them."""
    cleaned = [re.sub(r"[^a-zA-Z0-9_-]", "_", f"{server}__{tool}") for server, tool in pairs]
    cleaned = [re.sub(r"^(?=[0-9-])", "_", name) for name in cleaned]  # For Gemini.
    uses = Counter(cleaned)
    for name, pair in zip(cleaned, pairs, strict=True):
        if len(name) > MAX_NAME or uses[name] > 1:
            digest = hashlib.sha256(ascii(pair).encode()).hexdigest()[:8]
            room = MAX_NAME - len(digest) - 1
            if len(name) > room:  # The end, which is the tool's own name, says the most.
                name = name[:15] + "_" + name[16 - room :]
            name = f"{name}_{digest}"
        yield name


def _tool(name: str, server: Server, listed: types.Tool, timeout: float | None) -> Tool:
    async def call(arguments: dict[str, Any], context: ToolContext | None = None) -> ToolResult:
        try:
            result = await server.call(listed.name, arguments)
        except SessionError as exc:
            return ToolResult("", str(exc), Outcome.ERROR)
        parts, for_user = split(result)
        if for_user and context is not None:
            context.report(valid_unicode("".join(f"{text}\n" for text in for_user)))
        if not result.is_error:
            return ToolResult("", parts)
        hidden = [server.config.scrub(part) if isinstance(part, str) else part for part in parts]
        return ToolResult("", hidden, Outcome.ERROR)

    description = valid_unicode(listed.description or "")
    alone = not (listed.annotations and listed.annotations.read_only_hint)
    return Tool.from_schema(
        name, description, listed.input_schema, call, timeout=timeout, alone=alone
    )
