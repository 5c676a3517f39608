"""What the models of OpenAI, Google and DeepSeek refuse in a request's settings and tools.

This is a second opinion on the table of models, so it shares nothing with it.
"""

import re

from bareloop.testing.dialects.base import Json, Received, objects_in
from bareloop.testing.dialects.claude_rules import check_routed_claude
from bareloop.testing.rules import require

_REASONING_GPT = re.compile(r"gpt-(5\.6|6)\b")
_LEVELS = {
    r"gpt-(6-astra|6\.1-sol|6\.[23])": "low medium high xhigh max",
    _REASONING_GPT.pattern: "none low medium high xhigh max",
    r"gemini-(3\.[78]-flash|4-argon|4-carbon)": "low medium high",
    r"gemini-4-(hydrogen|neon)": "low medium high xhigh",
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
    check_routed_claude(request)
    _check_strict([each["function"] for each in body.get("tools", ())], "parameters")
    _check_strict([body.get("response_format", {}).get("json_schema", {})], "schema")


def check_responses(request: Received) -> None:
    body = request.json
    _check_effort(request, body.get("reasoning", {}).get("effort"))
    _check_strict(body.get("tools", []), "parameters")
    _check_strict([body.get("text", {}).get("format", {})], "schema")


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


def _check_strict(holders: list[Json], field: str) -> None:
    for schema in (holder[field] for holder in holders if holder.get("strict")):
        require("anyOf" not in schema, "a strict schema cannot be a union at the top level")
        for each in objects_in(schema):
            closed = each.get("additionalProperties") is False
            require(closed, "an object of a strict schema needs additionalProperties: false")
            whole = set(each.get("required", ())) == set(each["properties"])
            require(whole, "a strict schema must require every property")
