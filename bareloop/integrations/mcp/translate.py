"""MCP's tools as bareloop's."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from mcp import types

from bareloop import ConfigError, Outcome, SessionError, Suspend, Tool, ToolContext, ToolResult
from bareloop.conversation.text import shorten, valid_unicode
from bareloop.integrations.mcp import questions
from bareloop.integrations.mcp.results import split
from bareloop.integrations.mcp.server import CallResult, McpServer

MAX_NAME = 64
MAX_INSTRUCTIONS = 20_000
_POLL_SECONDS = 0.25
_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def make_tools(servers: Sequence[McpServer], timeout: float | None) -> list[Tool]:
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
            server.listing.unusable[tool.name] = shorten(str(exc), 2000)
    return tools


def instructions(servers: Sequence[McpServer]) -> str:
    return "\n\n".join(
        f"Instructions from the MCP server {server.config.name!r}, for its tools:\n\n"
        + shorten(valid_unicode(server.instructions), MAX_INSTRUCTIONS)
        for server in servers
        if server.instructions
    )


def problems(server: McpServer) -> Iterator[str]:
    config, listing = server.config, server.listing
    for name, why in listing.unusable.items():
        if config.offers(name):
            yield f"The tool {name!r} of {config.label} is left out: {why}."
    known = [*{**listing.tools, **listing.unusable}]
    for key, names in ("The allow-list", config.included), ("The deny-list", config.excluded):
        if unknown := [name for name in names or () if name not in known]:
            text = f"{key} of {config.label} names {unknown}, but its tools are {known}."
            yield shorten(text, 5000)


def _names(pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Names that every provider takes. They do not depend on order, since histories keep them."""
    cleaned = [re.sub(r"[^a-zA-Z0-9_-]", "_", f"{server}__{tool}") for server, tool in pairs]
    cleaned = [re.sub(r"^(?=[0-9-])", "_", name) for name in cleaned]  # Gemini refuses these.
    uses = Counter(cleaned)
    for name, pair in zip(cleaned, pairs, strict=True):
        if len(name) > MAX_NAME or uses[name] > 1:
            digest = hashlib.sha256(ascii(pair).encode()).hexdigest()[:8]
            room = MAX_NAME - len(digest) - 1
            if len(name) > room:  # The end, which is the tool's own name, says the most.
                name = name[:15] + "_" + name[16 - room :]
            name = f"{name}_{digest}"
        yield name


def _tool(name: str, server: McpServer, listed: types.Tool, timeout: float | None) -> Tool:
    async def call(
        arguments: dict[str, Any], context: ToolContext | None = None
    ) -> ToolResult | Suspend:
        try:
            return await _call(server, listed.name, arguments, context or ToolContext())
        except (ConfigError, SessionError, ValueError) as exc:
            return ToolResult("", str(exc), Outcome.ERROR)

    only_reads = bool(listed.annotations and listed.annotations.read_only_hint)

    def with_schema(schema: dict[str, Any]) -> Tool:
        return Tool.from_schema(
            name,
            listed.description or "",
            schema,
            call,
            timeout=timeout,
            alone=not only_reads,
            effect="read" if only_reads else "write",
            on_crash="retry" if only_reads else "interrupt",
        )

    try:
        return with_schema(listed.input_schema)
    except ConfigError:
        return with_schema(_as_advice(listed.input_schema))


def _as_advice(schema: dict[str, Any]) -> dict[str, Any]:
    """A valid schema that only describes an invalid one. The server still checks the arguments."""
    if not isinstance(schema["properties"], dict):
        return schema
    properties: dict[str, Any] = {}
    for name, given in schema["properties"].items():
        properties[name] = {"description": f"As in {json.dumps(given, ensure_ascii=False)}"}
        if isinstance(given, dict) and given.get("type") in _JSON_TYPES:
            properties[name]["type"] = given["type"]
    required = [name for name in properties if name in schema.get("required", ())]
    return {"type": "object", "properties": properties, "required": required}


async def _call(
    server: McpServer, name: str, arguments: dict[str, Any], context: ToolContext
) -> ToolResult | Suspend:
    async def report(done: float, total: float | None, message: str | None) -> None:
        count = f"{done:g} of {total:g}" if total else f"{done:g}"
        context.report(f"{message} ({count})\n" if message else f"{count}\n")

    async def send(note: Any) -> CallResult:
        return await server.call(
            name,
            arguments,
            progress_callback=report,
            input_responses=note["responses"] or None,
            request_state=note["state"],
        )

    note: Any = {"requests": [], "responses": {}, "state": None}
    if context.wake is not None:
        if isinstance(context.wake.answer, ToolResult):
            return context.wake.answer
        try:
            note = questions.answered(context.wake.note, context.wake.answer)
        except ValueError as exc:
            problem = f"That answer does not fit: {exc}."
            return questions.ask(server.config.name, context.wake.note, problem)
    while not note["requests"]:
        result = await send(note)
        if isinstance(result, types.CallToolResult):
            return _result(server, result, context)
        note = questions.note_of(result)
        if not note["requests"]:  # The server only wants to be asked again.
            await trio.sleep(_POLL_SECONDS)
    return questions.ask(server.config.name, note)


def _result(server: McpServer, result: types.CallToolResult, context: ToolContext) -> ToolResult:
    parts, for_user = split(result)
    if for_user:
        context.report("".join(f"{text}\n" for text in for_user))
    if not result.is_error:
        return ToolResult("", parts)
    hidden = [server.config.scrub(part) if isinstance(part, str) else part for part in parts]
    return ToolResult("", hidden, Outcome.ERROR)
