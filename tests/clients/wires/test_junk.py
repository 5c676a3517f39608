"""Whatever a server sends, the result is an `ApiError` or a sound reply that can be sent back.

There are thousands of cases, so these go to the wires directly.
"""

import json
import random

import pytest

from bareloop import ApiError, Message, Request, ToolResult, from_dict, to_dict
from bareloop.clients.presets import PRESETS
from bareloop.clients.wires import ClientSettings, error_from_response, make_wire
from bareloop.conversation.rules import storable
from bareloop.testing import Raw
from tests.clients.wires.helpers import (
    HI,
    WIRES,
    anthropic,
    chat,
    check_deltas,
    event,
    gemini,
    piece,
    read,
    responses,
    sse,
)

JUNK = [None, True, 0, -1, 1.5, 10**30, "", "x", "\ud83d", [], [None], ["x"], [{}], {}, {"a": 1}]
JUNK += ["INFINITY", "error", "text", "null"]

DETAIL = {"type": "reasoning.text", "index": 0, "text": "Hm", "signature": "s", "id": "r"}
SAID = {"reasoning": "Hm", "reasoning_details": [DETAIL], "content": "Hi", "refusal": "No"}
SAID |= piece(0, "a", "f", "{}", extra_content={"a": "b"})
COUNTS = {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"text": "Hm"}], "encrypted_content": "x"},
    {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "Hi"}]},
    {"type": "web_search_call", "id": "w"},
    {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": "{}"},
]
BLOCKS = [
    [
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": "Hm"},
        {"type": "signature_delta", "signature": "s"},
    ],
    [
        {"type": "text", "text": "H"},
        *[{"type": "text_delta", "text": "i"}] * 2,
        {"type": "citations_delta", "citation": {"title": "t"}},
    ],
    *(
        [
            {"type": kind, "id": "a", "name": "f", "input": {}},
            {"type": "input_json_delta", "partial_json": "{}"},
        ]
        for kind in ("server_tool_use", "tool_use")
    ),
]
PARTS = [
    {"text": "Hm", "thought": True},
    {"text": "Hi", "thoughtSignature": "s"},
    {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
    {"functionCall": {"id": "a", "name": "f", "args": {"a": 1}}},
]
STREAMS = {
    "openai-chat": sse({"usage": COUNTS})
    + chat(
        SAID, {"content": [{"type": "thinking", "thinking": [{"text": "m"}]}]}, {"content": "!"}
    ),
    "openai-responses": sse(
        event("output_item.added", output_index=1, item=ITEMS[1]),
        event("output_text.delta", output_index=1, delta="H"),
    )
    + responses(*ITEMS, output=ITEMS, usage={"input_tokens": 1}),
    "anthropic": anthropic(*BLOCKS),
    "gemini": gemini(*PARTS) + sse({"usageMetadata": {"promptTokenCount": 1}}),
}
BODIES = {
    "openai-chat": {"choices": [{"message": SAID, "finish_reason": "stop"}], "usage": COUNTS},
    "openai-responses": {"status": "completed", "output": ITEMS, "usage": {"input_tokens": 1}},
    "anthropic": {"content": [block[0] for block in BLOCKS], "usage": {"input_tokens": 1}},
    "gemini": {"candidates": [{"content": {"parts": PARTS}, "finishReason": "STOP"}]},
}


def spoil(value, rng):
    """The value with one thing in it, at any depth, replaced, dropped or repeated."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (luck := rng.random()) < 0.08:
        del copy[key]
    elif luck < 0.16 and isinstance(copy, list):
        copy.insert(rng.randrange(len(copy)), copy[key])
    else:
        copy[key] = spoil(value[key], rng)
    return copy


def text_of(value):
    return json.dumps(value, separators=(",", ":")).replace('"INFINITY"', "1e999")


def check_reply(wire, reply):
    message = reply.message
    stored = json.dumps(to_dict(message), ensure_ascii=False, allow_nan=False).encode()
    assert from_dict(json.loads(stored)) == message  # This checks the type of every field.
    usage = to_dict(reply.usage)
    assert all(type(n) is int and n >= 0 for name, n in usage.items() if name.endswith("tokens"))
    assert all(call.id and call.name for call in message.tool_calls)
    if message := storable(message):
        results = [ToolResult(call.id, "done") for call in message.tool_calls]
        after = [Message("tool", results)] if results else []
        for history in ((HI, message, *after), (HI, message, *after, HI)):
            json.loads(wire.encode(Request(history)).decode())


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", WIRES)
def test_spoilt_replies(name, streamed):
    wire = make_wire(name, PRESETS[name], "m", ClientSettings())
    lines = [line[6:] for line in STREAMS[name].split("\n\n") if line and "[DONE]" not in line]
    rng, kinds = random.Random(0), set()
    for _ in range(500):
        value = [json.loads(line) for line in lines] if streamed else BODIES[name]
        for _ in range(rng.randint(1, 3)):
            value = spoil(value, rng)
        decoder = wire.decoder(Request(()))
        try:
            if streamed:
                events = value if isinstance(value, list) else [value]
                deltas = [delta for each in events for delta in decoder.feed(text_of(each))]
                deltas += decoder.flush()
                reply = decoder.finish()
                # Only there may a call's final arguments overrule its deltas.
                if name != "openai-responses" or not reply.message.tool_calls:
                    check_deltas(reply, deltas)
            else:
                decoder.take(text_of(value))
                reply = decoder.finish()
        except ApiError as error:
            kinds.add(error.kind)
        else:
            kinds.add("reply")
            check_reply(wire, reply)
    assert kinds >= {"reply", "malformed"}


@pytest.mark.parametrize("name", WIRES)
def test_a_body_that_stops_anywhere_is_truncated(name):
    wire = make_wire(name, PRESETS[name], "m", ClientSettings())
    text = json.dumps({**BODIES[name], "more": ["é😀\n", -1.5e-9, None, False]})
    for end in range(len(text)):
        with pytest.raises(ApiError) as caught:
            wire.decoder(Request(())).take(text[:end])
        assert caught.value.kind == "truncated"


def test_spoilt_errors():
    details = [{"reason": "R", "retryDelay": "1s", "violations": [{"quotaId": "PerDay"}]}]
    inner = {"message": "m", "code": 429, "type": "t", "details": details, "metadata": {"raw": "r"}}
    rng = random.Random(0)
    for _ in range(1000):
        body = spoil(spoil({"error": inner, "request_id": "r"}, rng), rng)
        error = error_from_response(429, {}, text_of(body))
        json.dumps(to_dict(error), ensure_ascii=False, allow_nan=False).encode()
        assert isinstance(error.code, str | None)
        assert isinstance(error.request_id, str | None)


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    "body",
    [
        "{}",
        "[]",
        "{}x",
        "{oops}",
        sse("{oops"),
        sse("[1]"),
        sse("NaN"),
        sse("[" * 100_000),
        sse("9" * 9000),
    ],
    ids=lambda body: body[:12],
)
async def test_what_is_no_reply_at_all(wire, body):
    with pytest.raises(ApiError, match=r"base URL|json_depth") as caught:
        await read(wire, Raw(body))
    assert caught.value.kind == "malformed"
