"""What both sides share: content blocks, and the `_meta` that one bareloop sends another."""

import base64
import re
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from bareloop import ConfigError, File, Image, Text, from_dict, to_dict
from bareloop.conversation.media import attachment_of, is_text, media_problem, text_of
from bareloop.integrations.acp.rpc import Json, as_object, as_text

PROTOCOL_VERSION = 1

T = TypeVar("T")
Content = Text | Image | File

# A `File` has a name and no address, but a resource needs one.
_ATTACHED = "attachment:///"


def implementation() -> Json:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return {"name": "bareloop", "version": version("bareloop")}
    except PackageNotFoundError:
        return {"name": "bareloop", "version": "unknown"}


def to_block(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.url is not None:
        name = "image" if isinstance(part, Image) else part.name or "document"
        return {"type": "resource_link", "name": name, "uri": part.url}
    if isinstance(part, Image):
        return {"type": "image", "data": _encode(part), "mimeType": part.media_type or "image/png"}
    resource = {"uri": _ATTACHED + quote(part.name or "", safe=""), "mimeType": part.media_type}
    if part.media_type == "application/pdf":
        resource["blob"] = _encode(part)
    else:
        resource["text"] = part.data.decode(errors="replace")
    return {"type": "resource", "resource": resource}


def from_block(block: object) -> Content:
    """A `ValueError` says why a block cannot be used. A link is passed on, never fetched."""
    match block:
        case {"type": "text", "text": str(text)}:
            return Text(as_text(text))
        case {"type": "image", "data": str(data)}:
            return Image(_decode(data))
        case {"type": "resource_link", "uri": str(uri), **rest}:
            return Text(as_text(f"[{as_text(rest.get('name')) or 'link'}]({uri})"))
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            if uri.startswith(_ATTACHED):
                return File(as_text(text).encode(), _name(uri))
            return Text(as_text(f"\n[Resource {uri}]\n{fence(text)}\n"))
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(blob)}}:
            return _blob(as_text(uri), _decode(blob))
        case {"type": "text" | "image" | "resource_link" | "resource" as kind}:
            raise ValueError(f"a block of the type {kind!r} lacks a required field")
    kind = as_text(as_object(block).get("type"))[:100]
    raise ValueError(f"content of the type {kind!r} is not supported; send text, images or files")


def _name(uri: str) -> str | None:
    return " ".join(unquote(as_text(uri).rpartition("/")[2]).split())[:200] or None


def _encode(part: Image | File) -> str:
    return base64.b64encode(part.data).decode()


def _decode(data: str) -> bytes:
    try:
        return base64.b64decode(re.sub(r"^data:[^,]*,", "", data) + "==")
    except ValueError:
        raise ValueError("the data of a block is not base64") from None


def _blob(uri: str, data: bytes) -> Content:
    part = attachment_of(data, _name(uri))
    if isinstance(part, Image) or not is_text(part):
        return part
    if media_problem(part) is None:
        return Text(f"\n[Resource {uri}]\n{fence(text_of(part))}\n")
    return Text(f"[Resource {uri}: {len(data):,} bytes of binary content were left out.]")


def fence(text: str) -> str:
    """As a code block that nothing in it can close, since editors render text as Markdown."""
    ticks = "`" * (1 + max(map(len, re.findall("```+", text)), default=2))
    return f"{ticks}\n{text}\n{ticks}"


def unfence(text: str) -> str:
    return text.partition("\n")[2].rpartition("\n")[0]


def to_meta(value: object) -> Json:
    """Carries an event or an error whole, where ACP has no words for it."""
    return {"bareloop": to_dict(value)}


def from_meta(meta: object, expected: type[T]) -> T | None:
    data: Any = as_object(meta).get("bareloop")
    try:
        value = None if data is None else from_dict(data)
    except ConfigError:
        return None
    return value if isinstance(value, expected) else None
