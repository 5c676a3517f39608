"""MCP's tools and results as bareloop's."""

import base64
import hashlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from mcp import types

from bareloop import ConfigError, Image, Outcome, SessionError, Tool, ToolResult
from bareloop.adapters import valid_unicode
from bareloop.integrations.mcp.server import Server

logger = logging.getLogger("bareloop")

MAX_NAME = 64


def make_tools(servers: Sequence[Server], timeout: float | None) -> list[Tool]:
    listed = [(s, tool) for s in servers for tool in s.tools if s.config.offers(tool.name)]
    names = _names([(server.config.name, tool.name) for server, tool in listed])
    tools = []
    for name, (server, tool) in zip(names, listed, strict=True):
        try:
            tools.append(_tool(name, server, tool, timeout))
        except ConfigError as exc:
            logger.warning("a tool of %s is left out: %s", server.config.label, exc)
    return tools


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
    async def call(arguments: dict[str, Any]) -> ToolResult:
        try:
            result = await server.call(listed.name, arguments)
        except SessionError as exc:
            return ToolResult("", str(exc), Outcome.ERROR)
        parts = _parts(result)
        if not result.is_error:
            return ToolResult("", parts)
        hidden = [server.config.scrub(part) if isinstance(part, str) else part for part in parts]
        return ToolResult("", hidden, Outcome.ERROR)

    # OpenAI refuses an object without "properties", and some servers write null for "none".
    schema = {key: value for key, value in listed.input_schema.items() if value is not None}
    schema.setdefault("properties", {})
    description = valid_unicode(listed.description or listed.title or "")
    return Tool.from_schema(name, description, schema, call, timeout=timeout)


def _parts(result: types.CallToolResult) -> list[str | Image]:
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not _repeats_content(result):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type)
        case types.ResourceLink():
            return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _binary(blob.blob, blob.mime_type)
    return f"[Content of the type {block.type!r} was left out.]"


def _binary(encoded: str, media_type: str | None) -> str | Image:
    try:
        data = base64.b64decode(re.sub(r"^data:[^,]*,", "", encoded) + "==")
    except ValueError:
        return f"[{media_type or 'Binary'} content was left out: it is not valid base64.]"
    if Image(data).media_type:
        return Image(data)
    if re.search(r"^text/|json|xml", media_type or ""):
        return data.decode(errors="replace")
    return f"[{media_type or 'Binary'} content of {len(data):,} bytes was left out.]"


def _repeats_content(result: types.CallToolResult) -> bool:
    """Servers mostly give their structured content as text too, but some give only a summary."""
    said = "\n".join(map(str, _values([block.model_dump() for block in result.content]))).lower()
    return bool(said) and all(
        str(value).lower() in said or json.dumps(value).strip('"').lower() in said
        for value in itertools.islice(_values(result.structured_content), 100)
    )


def _values(data: object) -> Iterator[object]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _values(each)
    elif data is not None:
        yield data
