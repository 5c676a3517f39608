"""What each maker's models refuse in a request's settings, tools and attachments.

This is a second opinion on the table of models and on the wires, so it shares no code with them.
"""

import re
import struct
from collections.abc import Iterator, Sequence

from bareloop import Image, Message, ToolResult
from bareloop.testing.dialects.base import Json, Received, objects_in, schemas_in
from bareloop.testing.rules import require

_REASONING_GPT = re.compile(r"gpt-(5\.6|6)\b")
_LEVELS = {
    r"gpt-(6-astra|6\.1-sol|6\.[23])": "low medium high xhigh max",
    _REASONING_GPT.pattern: "none low medium high xhigh max",
    r"gemini-(3\.[78]-flash|4-argon|4-carbon)": "low medium high",
    r"gemini-4-(hydrogen|neon)": "low medium high xhigh",
    r"(openai/)?gpt-oss|mistral-large-(4|latest)": "low medium high",
    r"mistral-(small|medium)": "none high",
    r"gemini-3": "minimal low medium high",
    r"deepseek-(flash|v4)": "low high max",
}


def check_chat(request: Received) -> None:
    body = request.json
    effort = body.get("reasoning_effort")
    if _REASONING_GPT.match(request.model) and "tools" in body:
        require(effort == "none", "with reasoning, this model takes tools only on /v1/responses")
    if request.model.startswith("gpt-5.4") and "tools" in body:
        require(effort in (None, "none"), "this model reasons with tools only on /v1/responses")
    if _REASONING_GPT.match(request.model):
        require(effort != "max", "this model reasons at max only on /v1/responses")
    if re.match("deepseek-(flash|v4)", request.model) and "thinking" in body:
        forced = body.get("tool_choice", "auto") not in ("auto", "none")
        require(
            not forced or body["thinking"]["type"] == "disabled", "thinking takes no forced call"
        )
    _check_effort(request, effort)
    functions = [each["function"] for each in body.get("tools", ())]
    if _is(request, "claude"):
        forced = body.get("tool_choice", "auto") not in ("auto", "none")
        require(not (forced and _is(request, _NO_FORCED_CALL)), "this model takes no forced call")
        _check_claude_parameters([each["parameters"] for each in functions])
    _check_openai_schemas(functions, "parameters")
    _check_openai_schemas([body.get("response_format", {}).get("json_schema", {})], "schema")


def check_responses(request: Received) -> None:
    body = request.json
    _check_effort(request, body.get("reasoning", {}).get("effort"))
    _check_openai_schemas(body.get("tools", []), "parameters")
    _check_openai_schemas([body.get("text", {}).get("format", {})], "schema")


def check_gemini(request: Received) -> None:
    body = request.json
    thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
    level = thinking.get("thinkingLevel", "").lower()
    _check_effort(request, level)
    if request.model.startswith("gemma-4"):
        fits = level in ("", "minimal", "high") and "thinkingBudget" not in thinking
        require(fits, "this model takes only the thinking levels minimal and high")
    kinds = {"functionDeclarations" in each for each in body.get("tools", ())}
    flagged = body.get("toolConfig", {}).get("includeServerSideToolInvocations")
    if "/publishers/" in request.path or re.match("gemini-[12]|gemma", request.model):
        require(flagged is None, "includeServerSideToolInvocations is not known here")
    elif len(kinds) == 2:
        require(flagged, "built-in tools beside functions need includeServerSideToolInvocations")


def _check_effort(request: Received, effort: str | None) -> None:
    levels = next((x for family, x in _LEVELS.items() if re.match(family, request.model)), None)
    if effort and levels:
        require(effort in levels.split(), f"this model reasons at {levels}, but not {effort}")
    if _REASONING_GPT.match(request.model) and "temperature" in request.json:
        require(effort == "none", "temperature cannot be set when reasoning")


def _check_draft(schema: Json) -> None:
    has_flag = any(isinstance(schema.get(f"exclusive{end}imum"), bool) for end in ("Min", "Max"))
    is_tuple = isinstance(schema.get("items"), list)
    require(not (has_flag or is_tuple), "a schema must fit draft 2020-12")


def _check_openai_schemas(holders: list[Json], field: str) -> None:
    for schema in (holder[field] for holder in holders if field in holder):
        at_root = schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "const", "not"}
        require(field != "parameters" or not at_root, f"a function has {at_root} at the top level")
        for each in schemas_in(schema):
            is_array = "array" in str(each.get("type"))
            require(not is_array or isinstance(each.get("items"), dict), "an array needs items")
            _check_draft(each)
    for schema in (holder[field] for holder in holders if holder.get("strict")):
        require("anyOf" not in schema, "a strict schema cannot be a union at the top level")
        for each in schemas_in(schema):
            require("default" not in each, "a strict schema takes no default")
            require("$ref" not in each or len(each) == 1, "nothing may stand beside a $ref")
        for each in objects_in(schema):
            closed = each.get("additionalProperties") is False
            require(closed, "an object of a strict schema needs additionalProperties: false")
            whole = set(each.get("required", ())) == set(each["properties"])
            require(whole, "a strict schema must require every property")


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
    _check_fallbacks(body)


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


def _check_claude_parameters(schemas: list[Json]) -> None:
    unions = any(schema.keys() & {"anyOf", "oneOf", "allOf"} for schema in schemas)
    require(not unions, "input_schema takes no oneOf, allOf or anyOf at the top level")
    for each in (each for schema in schemas for each in schemas_in(schema)):
        _check_draft(each)
        for name in each.get("properties", ()):
            fits = re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name)
            require(fits, f"the property key {name!r} does not match the pattern")


def _check_schemas(body: Json) -> None:
    tools = [each for each in body.get("tools", ()) if "input_schema" in each]
    _check_claude_parameters([each["input_schema"] for each in tools])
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


def _check_fallbacks(body: Json) -> None:
    for message in body["messages"]:
        kinds = [block["type"] for block in _inside(message["content"])]
        while kinds and kinds.pop() != "fallback":
            pass
        left = {"thinking", "redacted_thinking", "tool_use"}.intersection(kinds)
        require(not left, f"{left} before the last fallback block must be left out")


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
