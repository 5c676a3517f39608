"""A server's list of tools. The SDK refuses a whole page for one fault, so each is judged alone."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, types
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from bareloop.conversation.text import parse_json

MAX_PAGES = 1000
MAX_SCHEMA_DEPTH = 100


class Listing:
    """The tools that a server had when `read` last ended."""

    def __init__(self) -> None:
        self.tools: dict[str, types.Tool] = {}
        #: The tools that cannot be offered, and why not.
        self.unusable: dict[str, str] = {}
        self._version = ""

    async def read(self, client: Client) -> None:
        """The client needs `screen` as middleware."""
        if client.server_capabilities.tools is None:
            return
        self._version, self.unusable = client.protocol_version, {}
        tools: dict[str, types.Tool] = {}
        cursor, seen = None, set[str | None]()
        while cursor not in seen:  # Only a missing cursor ends the list; "" is one like any other.
            if len(seen) == MAX_PAGES:
                raise ValueError(f"its list of tools does not end after {MAX_PAGES:,} pages")
            seen.add(cursor)
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor
        self.tools = tools

    async def screen(self, message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        page = await call_next(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        tools = (_essentials(each) for each in page["tools"] if _is_for_model(each))
        return page | {"tools": [tool for tool in tools if self._usable(tool, page)]}

    def _usable(self, tool: dict[str, Any], page: dict[str, Any]) -> bool:
        name = str(tool["name"])
        if _object(tool.pop("execution")).get("taskSupport") == "required":
            self.unusable[name] = "it runs only as a task, and bareloop starts none"
            return False
        try:
            parse_json(json.dumps(tool), MAX_SCHEMA_DEPTH)
            validate_server_result("tools/list", self._version, page | {"tools": [tool]})
        except ValidationError as error:
            if not (faults := [each for each in error.errors() if each["loc"][:1] == ("tools",)]):
                raise
            where = ".".join(map(str, faults[0]["loc"][2:]))
            self.unusable[name] = f"its {where} breaks the protocol ({faults[0]['msg']})"
            return False
        except ValueError as error:
            self.unusable[name] = f"its schema cannot be sent to a model ({error})"
            return False
        return True


def _is_for_model(tool: object) -> bool:
    """A server that comes with a user interface may have tools that only the interface calls."""
    meta = _object(_object(tool).get("_meta"))
    audience = _object(meta.get("ui")).get("visibility")
    is_hidden = isinstance(audience, list) and "model" not in audience
    return isinstance(tool, dict) and not is_hidden and meta.get("openai/visibility") != "private"


def _essentials(tool: dict[str, Any]) -> dict[str, Any]:
    """Only what is used, so that a fault anywhere else costs nothing."""
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, dict):
        # Some servers write null for a keyword that they mean to leave out.
        given = {key: value for key, value in schema.items() if value is not None}
        schema = {"type": "object", **given, "properties": given.get("properties") or {}}
    texts = (tool.get(key) for key in ("description", "title"))
    return {
        "name": tool.get("name"),
        "description": next((text for text in texts if text and isinstance(text, str)), ""),
        "inputSchema": schema,
        "annotations": {
            "readOnlyHint": _object(tool.get("annotations")).get("readOnlyHint") is True
        },
        "execution": tool.get("execution"),
    }


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
