"""The result of an MCP call, as what the model gets and what only the user sees."""

import base64
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from mcp import types
from pydantic import TypeAdapter, ValidationError

from bareloop import File, Image
from bareloop.tools.corrections import same_json

_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)


async def mend_result(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """Middleware. The SDK refuses a whole result for one odd block, although the call has run."""
    result = await call_next(message)
    if message.method != "tools/call" or result.get("resultType") == "input_required":
        return result
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    return result | {"content": [*map(_readable, blocks)], "isError": bool(result.get("isError"))}


def _readable(block: Any) -> Any:
    if not isinstance(block, dict):
        return {"type": "text", "text": block if isinstance(block, str) else json.dumps(block)}
    essentials = {key: block[key] for key in block.keys() - {"annotations", "_meta", "icons"}}
    for each in (block, essentials) if "type" in block else ():
        with suppress(ValidationError):
            return _BLOCK.validate_python(each).model_dump(
                mode="json", by_alias=True, exclude_none=True
            )
    shown = json.dumps({k: v for k, v in essentials.items() if k != "data"}, ensure_ascii=False)
    return {"type": "text", "text": f"[Content that breaks the protocol: {shown}]"}


def split(result: types.CallToolResult) -> tuple[list[str | Image | File], list[str]]:
    """The parts for the model, and the texts for the user."""
    for_model: list[str | Image | File] = []
    for_user = []
    for block in result.content:
        audience, part = block.annotations and block.annotations.audience, _part(block)
        if not audience or "assistant" in audience:
            for_model.append(part)
        else:
            for_user.append(part if isinstance(part, str) else f"[{part.media_type} content]")
    data = result.structured_content
    if data is not None and not _repeats(data, result.content):
        for_model.append(json.dumps(data, ensure_ascii=False))
    if for_user and not for_model:
        for_model.append("[The result is for the user only.]")
    return for_model, for_user


def _part(block: types.ContentBlock) -> str | Image | File:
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
            return _binary(blob.blob, blob.mime_type, unquote(blob.uri.rpartition("/")[2]))
    return f"[Content of the type {block.type!r} was left out.]"


def _binary(encoded: str, media_type: str | None, name: str = "") -> str | Image | File:
    try:
        data = base64.b64decode(re.sub(r"^data:[^,]*,", "", encoded) + "==")
    except ValueError:
        return f"[{media_type or 'Binary'} content was left out: it is not valid base64.]"
    if Image(data).media_type:
        return Image(data)
    if File(data).media_type == "application/pdf":
        return File(data, " ".join(name.split())[:200] or None)
    if re.search(r"^text/|json|xml", media_type or ""):
        return data.decode(errors="replace")
    return f"[{media_type or 'Binary'} content of {len(data):,} bytes was left out.]"


def _repeats(data: object, blocks: Sequence[types.ContentBlock]) -> bool:
    """Whether the content is this very data, as the protocol advises, and not just a summary."""
    if isinstance(data, dict) and len(data) == 1:
        [(key, value)] = data.items()
        # A string needs no name, and "result" is how SDKs wrap whatever is not an object.
        if (key == "result" or isinstance(value, str)) and _repeats(value, blocks):
            return True
    if isinstance(data, list) and 0 < len(data) == len(blocks) and all(map(_is, blocks, data)):
        return True
    return any(_is(block, data) for block in blocks)


def _is(block: types.ContentBlock, data: object) -> bool:
    with suppress(ValueError, RecursionError):
        if isinstance(data, dict) and data.get("type") == block.type:
            with suppress(ValueError):
                return type(block).model_validate(data) == block
        if isinstance(block, types.TextContent):
            return block.text == data or same_json(json.loads(block.text), data)
    return False
