"""Ids, files, arguments and tools, between their JSON in a browser and their form here."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from bareloop import Citation, ConfigError, File, Image, Message, Text, Tool, ToolCall, ToolSpec
from bareloop.adapters import parse_arguments, user_message
from bareloop.integrations.web.chat import message_id
from bareloop.integrations.web.wording import Refused

MAX_ID_CHARS = 200
MAX_PAGE_TOOLS = 128

Json = dict[str, Any]

_UNSAFE_KEYS = re.compile(r'"(__proto__|prototype)":')  # The AI SDK refuses a whole event for one.


def checked_id(value: object, what: str) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable():
        return value
    raise Refused(400, f"{what} must be a string of 1 to {MAX_ID_CHARS} printable characters.")


def checked_message_id(value: object) -> str:
    if message_id(text := checked_id(value, "A message's id")) != text:
        raise Refused(400, "A message's id must not end in ~ and 16 hex digits.")
    return text


def objects(value: object, what: str) -> list[Json]:
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        return value
    raise Refused(400, f"{what} must be an array of objects.")


def attachment(url: str, media_type: object, name: object) -> Image | File:
    """A data URL is judged by its bytes. Any other is for the provider to fetch."""
    name = name if isinstance(name, str) and name else None
    if not url.startswith("data:"):
        return Image(url=url) if str(media_type).startswith("image") else File(name=name, url=url)
    head, _, body = url.partition(",")
    try:
        data = unquote_to_bytes(body)
        data = base64.b64decode(data, validate=True) if head.endswith(";base64") else data
    except ValueError:
        raise Refused(400, "An attachment's data is not valid base64.") from None
    return Image(data) if Image(data).media_type else File(data, name)


def checked_prompt(parts: Iterable[str | Image | File]) -> Message:
    try:
        return user_message(list(parts), "")
    except ConfigError as error:
        raise Refused(400, sentence(error)) from None


def checked_tools(declared: object) -> list[ToolSpec]:
    """The tools that a page offers to run: an array of them, or an object by name."""
    if isinstance(declared, dict):
        described = objects(list(declared.values()), "The values of tools")
        declared = [{**each, "name": name} for name, each in zip(declared, described, strict=True)]
    tools = objects(declared or [], "tools")
    if len(tools) > MAX_PAGE_TOOLS:
        raise Refused(400, f"A page may offer at most {MAX_PAGE_TOOLS} tools.")
    texts = (each.get(key) or "" for each in tools for key in ("name", "description"))
    if not all(isinstance(each, str) for each in texts):
        raise Refused(400, "A tool's name and description must be strings.")
    try:
        specs = [
            Tool.from_schema(
                each.get("name") or "",
                each.get("description") or "",
                each.get("parameters") or {"type": "object", "properties": {}},
                None,
            ).spec
            for each in tools
        ]
    except ConfigError as error:
        raise Refused(400, sentence(error)) from None
    if len({each.name for each in specs}) < len(specs):
        raise Refused(400, "Two of the page's tools have the same name.")
    return specs


def sentence(error: ConfigError) -> str:
    """Only for an error that is about what the browser itself has sent."""
    text = str(error)
    return f"{text[:1].upper()}{text[1:500].rstrip('.')}."


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def encoded(part: Image | File) -> str:
    return base64.b64encode(part.data).decode()


def input_of(call: ToolCall) -> object:
    """The arguments as an object, or as their text where a browser could not parse that."""
    try:
        value = parse_arguments(call.arguments)
        return call.arguments if _UNSAFE_KEYS.search(json.dumps(value, allow_nan=False)) else value
    except ValueError:
        return call.arguments


def sources_of(reply: Message) -> Iterator[Citation]:
    """Each cited page or document once. An address that is not http(s) is no page."""
    seen = set()
    for part in reply.parts:
        for each in part.citations if isinstance(part, Text) else ():
            url = each.url if (each.url or "").lower().startswith(("https://", "http://")) else None
            if (key := url or (each.document, each.title)) not in seen:
                seen.add(key)
                yield Citation(url=url, title=each.title, document=each.document)


def present(**fields: object) -> Json:
    """Both protocols refuse a null in place of a field that is absent."""
    return {name: value for name, value in fields.items() if value is not None}
