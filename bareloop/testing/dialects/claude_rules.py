"""What Anthropic refuses in a request's settings, tools and attachments.

This is a second opinion on the table of models, so it shares nothing with it.
"""

import re
import struct
from collections.abc import Iterator, Sequence

from bareloop import Image, Message, ToolResult
from bareloop.testing.dialects.base import Json, Received, objects_in
from bareloop.testing.rules import require

# The models that refuse each of these.
_NO_FORCED_CALL = r"claude-((sonnet|opus)-5-5|sonnet-5-6|fable-5-[12])\b"
_NO_DISABLING = r"claude-((sonnet|opus)-5-[56]|fable-5)\b"
_NO_SAMPLING_OR_BUDGET = r"claude-[a-z]+-(4-[78]|5)\b"
_NO_ADAPTIVE = r"claude-[a-z]+-4-5\b"
_NO_XHIGH = r"claude-[a-z]+-4-6\b"


def check_claude(request: Received) -> None:
    body = request.json
    version = request.headers.get("anthropic-version")
    if _on_vertex(request):
        version = body.get("anthropic_version")
        require(version in ("vertex-2023-10-16", "2026-10-21"), "anthropic_version is not known")
    require(version, "the anthropic-version header is missing")
    require(version != "2026-10-21" or "temperature" not in body, "this version has no temperature")
    require(isinstance(body.get("max_tokens"), int), "max_tokens is missing")
    most = 64_000 if _is(request, _NO_ADAPTIVE) else 128_000
    require(body["max_tokens"] <= most or not _is(request, "claude"), f"max_tokens is over {most}")
    system = list(_inside(body.get("system")))
    require(all(block["text"].strip() for block in system), "a system text block is blank")
    markable = [body, *system, *body.get("tools", ()), *_blocks(body)]
    require(sum("cache_control" in each for each in markable) <= 4, "over 4 have cache_control")
    _check_thinking(request)
    _check_schemas(body)
    _check_container(request)
    _check_documents(body)


def check_routed_claude(request: Received) -> None:
    """For a request that reaches Claude through Chat Completions."""
    body = request.json
    if _is(request, "claude"):
        forced = body.get("tool_choice", "auto") not in ("auto", "none")
        require(not (forced and _is(request, _NO_FORCED_CALL)), "this model takes no forced call")
        _check_roots([each["function"]["parameters"] for each in body.get("tools", ())])


def _is(request: Received, family: str) -> bool:
    return bool(re.search(family, request.model.replace(".", "-")))


def _on_vertex(request: Received) -> bool:
    return "/publishers/" in request.path


def _check_thinking(request: Received) -> None:
    body = request.json
    thinking = body.get("thinking", {})
    kind = thinking.get("type")
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    effort = body.get("output_config", {}).get("effort")
    for family, asked, what in (
        (_NO_FORCED_CALL, forced, "forced call"),
        (_NO_DISABLING, kind == "disabled", "disabled thinking"),
        (_NO_SAMPLING_OR_BUDGET, "temperature" in body, "temperature"),
        (_NO_SAMPLING_OR_BUDGET, kind == "enabled", "thinking budget"),
        (_NO_ADAPTIVE, kind == "adaptive", "adaptive thinking"),
        (_NO_XHIGH, effort == "xhigh", "effort xhigh"),
        (r"claude-(?!sonnet-5-5)", kind == "between_tools", "thinking between_tools"),
        ("", effort in ("none", "minimal"), f"effort {effort}"),
    ):
        require(not (asked and _is(request, family)), f"this model takes no {what}")
    if kind in ("adaptive", "enabled"):
        require(body.get("temperature", 1) == 1, "temperature cannot be set when thinking")
    else:
        require(len(thinking) <= 1, f"thinking of the type {kind} takes no other field")
    if kind == "enabled":
        fits = 1024 <= thinking["budget_tokens"] < body["max_tokens"]
        require(fits, "budget_tokens must be at least 1024 and below max_tokens")
        require(not forced, "a call cannot be forced when thinking has a budget")


def _check_roots(schemas: list[Json]) -> None:
    unions = any(schema.keys() & {"anyOf", "oneOf", "allOf"} for schema in schemas)
    require(not unions, "input_schema takes no oneOf, allOf or anyOf at the top level")


def _check_schemas(body: Json) -> None:
    tools = [each for each in body.get("tools", ()) if "input_schema" in each]
    _check_roots([each["input_schema"] for each in tools])
    strict = [each["input_schema"] for each in tools if each.get("strict")]
    require(len(strict) <= 20, "over 20 tools are strict")
    if given := body.get("output_config", {}).get("format"):
        strict.append(given["schema"])
    objects = [each for schema in strict for each in objects_in(schema)]
    closed = all(each.get("additionalProperties") is False for each in objects)
    require(closed, "an object of a strict schema needs additionalProperties: false")
    optional = sum(len(each["properties"].keys() - each.get("required", [])) for each in objects)
    require(optional <= 24, "the strict schemas have over 24 optional parameters")
    fields = [field for each in objects for field in each["properties"].values()]
    unions = sum("anyOf" in field or isinstance(field.get("type"), list) for field in fields)
    require(unions <= 16, "the strict schemas have over 16 parameters of union type")


def _check_container(request: Received) -> None:
    body = request.json
    kinds = [each.get("type", "") for each in body.get("tools", ())]
    runs_code = any(
        kind.startswith("code_execution") or (kind.startswith("web_") and kind[-8:] >= "20260209")
        for kind in kinds
    )
    if "container" in body:
        require(runs_code, "a container needs a tool that runs code")
        require(not _on_vertex(request), "Vertex takes no container id")
    elif runs_code and not _on_vertex(request):
        last = [block for each in body["messages"][-2:-1] for block in _inside(each["content"])]
        callers = [b.get("caller", {}).get("type", "") for b in last if b["type"] == "tool_use"]
        by_code = any(caller.startswith("code_execution") for caller in callers)
        require(not by_code, "container_id is required to answer a call that code made")
    require(not any("container" in block for block in _blocks(body)), "a block has no container")


def _check_documents(body: Json) -> None:
    documents = [block for block in _blocks(body) if block["type"] == "document"]
    cited = {each.get("citations", {}).get("enabled", False) for each in documents}
    require(len(cited) <= 1, "citations must be enabled on all documents or on none")
    has_format = "format" in body.get("output_config", {})
    require(not (has_format and True in cited), "citations cannot be enabled beside a format")
    for block in _blocks(body):
        for citation in block.get("citations") or () if block["type"] == "text" else ():
            known = citation.get("document_index", -1) < len(documents)
            require(known, "a citation names a document that is not in the request")


def check_media(request: Received, messages: Sequence[Message]) -> None:
    require(len(request.body) <= 32_000_000, "the request is over 32 MB")
    if _on_vertex(request):
        sources = [block.get("source", {}).get("type") for block in _blocks(request.json)]
        require("url" not in sources, "Vertex fetches no url")
    parts = [part for message in messages for part in message.parts]
    parts += [each for part in parts if isinstance(part, ToolResult) for each in part.parts]
    images = [part for part in parts if isinstance(part, Image)]
    most = 100 if _is(request, _NO_ADAPTIVE) else 600
    require(len(images) <= most, f"the request has over {most} images")
    pngs = [image.data for image in images if image.media_type == "image/png"]
    if len(images) > 20:
        large = any(max(struct.unpack(">II", data[16:24].ljust(8, b"\0"))) > 2000 for data in pngs)
        require(not large, "an image is over 2000 pixels, the limit for many-image requests")


def _inside(content: object) -> Iterator[Json]:
    if isinstance(content, list):
        yield from content
    elif content:
        yield {"type": "text", "text": content}


def _blocks(body: Json) -> Iterator[Json]:
    """Those of the messages, and those inside results."""
    for message in body["messages"]:
        for block in _inside(message["content"]):
            yield block
            if block["type"] == "tool_result":
                yield from _inside(block.get("content"))
