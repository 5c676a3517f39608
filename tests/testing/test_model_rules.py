"""The strict server refuses what a particular model would."""

import base64
import struct

import httpx
import pytest

from bareloop.testing import Raw, open_fault_server
from tests.clients.wires.helpers import PNG, anthropic

TEXT = {"type": "text", "text": "Hi"}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "x"}}
CITED = {**DOCUMENT, "citations": {"enabled": True}}
CLOSED = {"type": "object", "properties": {}, "additionalProperties": False}
CODE = {"type": "code_execution_20260120", "name": "code_execution"}
FUNCTION = {"name": "t", "parameters": CLOSED}
TOOLS = [{"type": "function", "function": FUNCTION}]
BY_CODE = {"type": "tool_use", "id": "a", "name": "t", "input": {}}
BY_CODE["caller"] = {"type": "code_execution_20260120"}
MIXED = [{"functionDeclarations": [{"name": "t"}]}, {"googleSearch": {}}]
FLAG = {"includeServerSideToolInvocations": True}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def images(count, side):
    data = base64.b64encode(PNG.data[:16] + struct.pack(">II", side, 1)).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    return [user(*[{"type": "image", "source": source}] * count)]


def held(count, kind, required=False):
    names = [f"p{n}" for n in range(count)]
    schema = CLOSED | {"properties": dict.fromkeys(names, kind), "required": names * required}
    return {"format": {"type": "json_schema", "schema": schema}}


def claude(model="sonnet-5-5", **fields):
    body = {"model": f"claude-{model}", "max_tokens": 9999, "messages": [user(TEXT)]}
    return "/v1/messages", body | fields


def vertex(**fields):
    body = {"anthropic_version": "2026-10-21", "max_tokens": 9, "messages": [user(TEXT)]}
    return "/publishers/anthropic/models/claude-haiku-4-5:rawPredict", body | fields


def chat(model, **fields):
    return "/v1/chat/completions", {"model": model, "messages": [user(TEXT)], **fields}


def responses(model, **fields):
    return "/v1/responses", {"model": model, "input": "Hi", **fields}


def gemini(model, root="/v1beta", thinking=None, **fields):
    body = {"contents": [{"parts": [{"text": "Hi"}]}], **fields}
    body["generationConfig"] = {"thinkingConfig": thinking or {}}
    return f"{root}/models/{model}:generateContent", body


def answered(block, answer=TEXT):
    return [user(TEXT), {"role": "assistant", "content": [block]}, user(answer)]


CASES = [
    ("no forced call", claude(tool_choice={"type": "any"})),
    ("no disabled thinking", claude(thinking={"type": "disabled"})),
    ("no thinking between_tools", claude("opus-5-5", thinking={"type": "between_tools"})),
    ("no other field", claude(thinking={"type": "between_tools", "display": "summarized"})),
    ("no thinking budget", claude(thinking={"type": "enabled", "budget_tokens": 2000})),
    ("no adaptive", claude("haiku-4-5", thinking={"type": "adaptive"})),
    ("no effort xhigh", claude("opus-4-6", output_config={"effort": "xhigh"})),
    ("no effort minimal", claude(output_config={"effort": "minimal"})),
    ("no temperature", claude("opus-4-7", temperature=0)),
    ("over 64000", claude("haiku-4-5", max_tokens=64_001)),
    ("top level", claude(tools=[{"name": "t", "input_schema": {"oneOf": []}}])),
    (
        "over 20 tools",
        claude(
            tools=[{"name": f"t{n}", "input_schema": CLOSED, "strict": True} for n in range(21)]
        ),
    ),
    ("over 24 optional", claude(output_config=held(25, {"type": "string"}))),
    ("over 16", claude(output_config=held(17, {"type": ["string", "null"]}, required=True))),
    ("additionalProperties", claude(output_config=held(1, {"properties": {}}))),
    ("needs a tool that runs code", claude(container="c")),
    (
        "container_id is required",
        claude(tools=[CODE], messages=answered(BY_CODE, {"type": "tool_result"})),
    ),
    ("block has no container", claude(messages=answered(TEXT | {"container": "c"}))),
    ("beside a format", claude(messages=[user(CITED)], output_config=held(0, {}))),
    ("all documents or on none", claude(messages=[user(CITED, DOCUMENT)])),
    (
        "not in the request",
        claude(messages=answered(TEXT | {"citations": [{"document_index": 0}]})),
    ),
    ("many-image", claude(messages=images(21, 2001))),
    ("over 100 images", claude("haiku-4-5", messages=images(101, 1))),
    ("over 600 images", claude(messages=images(601, 1))),
    ("in the path", vertex(model="claude")),
    ("does not match the path", vertex(stream=True)),
    ("anthropic_version", vertex(anthropic_version=None)),
    ("no temperature", vertex(temperature=0)),
    ("no container", vertex(container="c", tools=[CODE])),
    ("no url", vertex(messages=[user({"type": "image", "source": {"type": "url", "url": "u"}})])),
    ("only on /v1/responses", chat("gpt-6.1-terra", tools=TOOLS)),
    ("no forced call", chat("anthropic/claude-opus-5.5", tools=TOOLS, tool_choice="required")),
    (
        "no forced call",
        chat("deepseek-flash", tools=TOOLS, tool_choice="required", thinking={"type": "enabled"}),
    ),
    ("not medium", chat("deepseek-flash", reasoning_effort="medium")),
    ("data URL", chat("m", messages=[user({"type": "file", "file": {"file_data": "https://a"}})])),
    ("not none", responses("gpt-6.1-sol", reasoning={"effort": "none"})),
    ("not minimal", responses("gpt-5.6", reasoning={"effort": "minimal"})),
    ("temperature", responses("gpt-6.1-terra", temperature=0)),
    ("every property", responses("m", text={"format": held(1, {})["format"] | {"strict": True}})),
    ("not minimal", gemini("gemini-3.8-flash", thinking={"thinkingLevel": "MINIMAL"})),
    ("not xhigh", gemini("gemini-4-argon", thinking={"thinkingLevel": "XHIGH"})),
    ("minimal and high", gemini("gemma-4-31b-it", thinking={"thinkingBudget": 9})),
    ("need includeServerSide", gemini("gemini-3.8-flash", tools=MIXED)),
    ("not known here", gemini("gemini-3.8-flash", "/publishers/google", toolConfig=FLAG)),
]


async def test_each_rule_fires():
    good = claude(), vertex(), chat("gpt-5.6"), responses("gpt-5.6"), gemini("gemini-4-neon")
    async with open_fault_server(default="ok") as server, caller(server) as http:
        for path, body in good:
            assert (await http.post(path, json=body)).status_code == 200
        for cause, (path, body) in CASES:
            assert (await http.post(path, json=body)).status_code == 400, cause
            assert cause in server.violations[-1]


@pytest.mark.parametrize(("between", "status"), [([TEXT], 400), ([], 200)])
async def test_thinking_blocks_may_touch_only_if_they_came_so(between, status):
    first, second = ({"type": "thinking", "thinking": "Hm", "signature": s} for s in "ab")
    messages = answered(first)
    messages.insert(2, {"role": "assistant", "content": [second, TEXT]})
    reply = Raw(anthropic(first, *between, second, TEXT))
    async with open_fault_server(reply, "ok") as server, caller(server) as http:
        for path, body in claude(), claude(messages=messages):
            response = await http.post(path, json=body)
    assert response.status_code == status


def caller(server):
    headers = {"anthropic-version": "2023-06-01"}
    return httpx.AsyncClient(base_url=server.url, headers=headers, trust_env=False)
