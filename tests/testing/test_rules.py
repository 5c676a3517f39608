"""Every rule of the strict server can fire, on each wire that has it."""

import copy
import json
import re

import httpx
import pytest
from attrs import evolve

from bareloop import BareLoop
from bareloop.testing import Call, Raw, Say, open_fault_server
from tests.testing.agent import WIRES, weather

CHAT, RESPONSES, ANTHROPIC, GEMINI = WIRES
DROP = object()
TEXT = {"type": "text", "text": "Hi"}
MARKED = {**TEXT, "cache_control": {"type": "ephemeral"}}
BUDGET = {"type": "enabled", "budget_tokens": 1024}

# Each case spoils a good request: a prompt, reasoning with two calls, and their results.
# It sets the value at a path. A function is given the whole request.
CASES = {
    CHAT: [
        ("0 results", "messages.3", DROP),
        ("2 results", "messages.3", lambda body: body["messages"][2]),
        ("no call right before", "messages.2.tool_call_id", "other"),
        ("not in the order", "messages.2:", lambda body: body["messages"][:1:-1]),
        ("0 results", "messages.2:2", [{"role": "user", "content": "Wait"}]),
        ("is repeated", "messages.1.tool_calls.1.id", "a"),
        ("id is empty", "messages.1.tool_calls.0.id", ""),
        ("40 characters", "messages.1.tool_calls.0.id", "x" * 41),
        ("is blank", "messages.0.content", " "),
        ("is blank", "messages.0.content", [TEXT, {**TEXT, "text": ""}]),
        ("is blank", "messages.4:", [{"role": "assistant", "content": None}]),
        ("is blank", "messages.2.content", ""),
        ("is blank", "messages.0:0", [{"role": "system", "content": ""}]),
        ("text only", "messages.2.content", [{"type": "image_url", "image_url": {"url": "u"}}]),
        ("signature is missing", "messages.1.reasoning_details.0.signature", DROP),
        ("signature is missing", "messages.4:", [{"role": "assistant", "reasoning": "Hm"}]),
        ("altered", "messages.1.reasoning_details.0.text", "Other thoughts"),
        ("another model's", "model", "other-model"),
        ("signature is missing", "messages.1.reasoning_details", DROP),
        ("signed reasoning .* missing", "messages.1", lambda b: bare(b["messages"][1])),
        ("valid Unicode", "messages.0.content", "\ud83d"),
        ("valid Unicode", "messages.1.tool_calls.0.function.arguments", '{"a": "\\ud83d"}'),
        ("JSON object", "messages.1.tool_calls.0.function.arguments", '{"city": "Li'),
        ("JSON object", "messages.1.tool_calls.0.function.arguments", '{"a": NaN}'),
        ("does not match", "messages.1.tool_calls.0.function.name", "a.b"),
        ("does not match", "tools.0.function.name", "a b"),
        ("name is repeated", "tools", lambda body: body["tools"] * 2),
        ("empty list", "tools", []),
        ("empty list", "messages.1.tool_calls", []),
        ("needs stream", "stream", False),
        ("must be the user's", "messages.0", DROP),
        ("names no model", "model", DROP),
        ("shape", "messages", 5),
    ],
    RESPONSES: [
        ("0 results", "input.5", DROP),
        ("no call right before", "input.4.call_id", "other"),
        ("is repeated", "input.3.call_id", "a"),
        ("id is empty", "input.2.call_id", ""),
        ("64 characters", "input.2.call_id", "x" * 65),
        ("start with fc", "input.2.id", "call_1"),
        ("is blank", "input.0.content", " "),
        ("is blank", "input.0.content", []),
        ("input_text belongs", "input.0.content", [{"type": "output_text", "text": "Hi"}]),
        ("signature is missing", "input.1.encrypted_content", DROP),
        ("altered", "input.1.encrypted_content", "unfinished"),
        ("another model's", "model", "other-model"),
        ("signed reasoning .* missing", "input.1", DROP),
        ("without the item that followed", "input.2:", []),
        ("not from this model", "input.1.type", "thinking"),
        ("valid Unicode", "instructions", "\ud83d"),
        ("JSON object", "input.2.arguments", "[]"),
    ],
    ANTHROPIC: [
        ("0 results", "messages.2.content.1", DROP),
        ("no call right before", "messages.2.content.0.tool_use_id", "other"),
        ("before other content", "messages.2.content.0:0", [TEXT]),
        ("in a user message", "messages.1:", lambda b: [{**b["messages"][2], "role": "assistant"}]),
        ("is repeated", "messages.1.content.2.id", "a"),
        ("id is empty", "messages.1.content.1.id", ""),
        ("does not match", "messages.1.content.1.id", "call|1"),
        ("is blank", "messages.0.content", []),
        ("is blank", "messages.0.content", [TEXT, {**TEXT, "text": "\n"}]),
        ("is blank", "messages.2.content.0.content", []),
        ("is blank", "system", " "),
        ("signature is missing", "messages.1.content.0.signature", ""),
        ("altered", "messages.1.content.0.thinking", "Other thoughts"),
        ("another model's", "model", "other-model"),
        ("signed reasoning .* missing", "messages.1.content.0", DROP),
        ("not from this model", "messages.1.content.0", {"type": "redacted_thinking", "data": "x"}),
        ("valid Unicode", "system", "\ud83d"),
        ("JSON object", "messages.1.content.1.input", "{}"),
        ("whitespace", "messages.3:", [{"role": "assistant", "content": "Well "}]),
        ("no role", "messages.0.role", "system"),
        ("max_tokens", "max_tokens", DROP),
        ("over 4", "system", [MARKED] * 5),
        ("cannot have cache_control", "messages.1.content.0.cache_control", {}),
        ("budget_tokens", "thinking", {**BUDGET, "budget_tokens": 1}),
        ("temperature", "", {"thinking": BUDGET, "temperature": 0}),
        ("forced", "", {"thinking": BUDGET, "tool_choice": {"type": "any"}}),
    ],
    GEMINI: [
        ("2 calls have 1 results", "contents.2.parts.1", DROP),
        ("0 results", "contents.2", DROP),
        ("no call right before", "contents.1", DROP),
        ("not in the order", "contents.2.parts.0.functionResponse.name", "other"),
        ("in a user message", "contents.2.role", "model"),
        ("not a JSON object", "contents.2.parts.0.functionResponse.response", "fog"),
        ("must follow", "contents.1:1", [{"role": "model", "parts": [{"text": "Hi"}]}]),
        ("is repeated", "contents.1.parts.-1.functionCall.id", "a"),
        ("id is empty", "contents.1.parts.-1.functionCall.id", ""),
        ("is blank", "contents.0.parts", []),
        ("is blank", "contents.0.parts.0.text", ""),
        ("signature is missing", "contents.1.parts.-2.thoughtSignature", DROP),
        ("altered", "contents.1.parts.-2.thoughtSignature", "Zm9yZ2Vk"),
        ("not from this model", "contents.1.parts.0:0", [{"type": "thinking"}]),
        ("valid Unicode", "contents.0.parts.0.text", "\ud83d"),
        ("JSON object", "contents.1.parts.-1.functionCall.args", []),
        ("no role", "contents.1.role", "assistant"),
    ],
}


def spoiled(body, path, value):
    body = holder = copy.deepcopy(body)
    if not path:
        return body | value
    *inner, last = map(as_key, path.split("."))
    for key in inner:
        holder = holder[key]
    if value is DROP:
        del holder[last]
    else:
        holder[last] = value(body) if callable(value) else value
    return body


def bare(message):
    return {key: value for key, value in message.items() if not key.startswith("reasoning")}


def as_key(text):
    if ":" in text:
        return slice(*(int(end) if end else None for end in text.split(":")))
    return int(text) if text.lstrip("-").isdigit() else text


async def good_request(server, wire):
    calls = (Call("weather", {"city": "Lima"}, id=id) for id in "ab")
    server.add(Say(*calls, reasoning="Two calls."))
    async with server.client(wire) as client:
        await BareLoop(client, tools=[weather]).turn("Weather?")
    return server.requests[-1]


async def post(server, request, body, without=""):
    headers = {k: v for k, v in request.headers.items() if k not in ("content-length", without)}
    async with httpx.AsyncClient(verify=False, trust_env=False) as http:
        return await http.post(server.url + request.path, content=json.dumps(body), headers=headers)


@pytest.mark.parametrize(
    ("wire", "complaint", "path", "value"),
    [pytest.param(w, *case, id=f"{w}-{case[1]}") for w, cases in CASES.items() for case in cases],
)
async def test_a_broken_rule_is_refused_and_recorded(wire, complaint, path, value):
    async with open_fault_server(default="Fine.") as server:
        request = await good_request(server, wire)
        assert (await post(server, request, request.json)).status_code == 200
        assert server.violations == []
        response = await post(server, request, spoiled(request.json, path, value))
    assert response.status_code == 400
    assert server.violations == [f"{wire}: {response.json()['error']['message']}"]
    assert re.search(complaint, server.violations[0])


async def test_rules_outside_the_body():
    async with open_fault_server(default="Fine.") as server:
        request = await good_request(server, ANTHROPIC)
        await post(server, request, request.json, without="anthropic-version")
        request = await good_request(server, GEMINI)
        for path in (request.path.partition("?")[0], "/v1/embeddings"):
            await post(server, evolve(request, path=path), request.json)
    assert server.violations == [
        "anthropic: the anthropic-version header is missing",
        "gemini: a stream needs alt=sse",
        "/v1/embeddings: no wire has this path",
    ]


async def test_strictness_can_be_turned_off():
    async with open_fault_server(default="Fine.", strict=False) as server:
        request = await good_request(server, CHAT)
        response = await post(server, request, spoiled(request.json, "messages.3", DROP))
    assert (response.status_code, server.violations) == (200, [])


async def test_signatures_that_came_in_a_raw_reply_may_come_back():
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "from-a-recording"}
    recorded = {"type": "message", "content": [thinking, TEXT], "stop_reason": "end_turn"}
    async with (
        open_fault_server(Raw(json.dumps(recorded)), "Fine.") as server,
        server.client(ANTHROPIC) as client,
    ):
        loop = BareLoop(client, stream=False)
        await loop.turn("One")
        assert (await loop.turn("Two")).text == "Fine."
    assert b"from-a-recording" in server.requests[1].body
