"""The limits on how many values, calls and parts a reply holds."""

import gzip
import json
import random

import pytest

from bareloop import ApiError, BareLoop, ReplyLimits
from bareloop.adapters import parse_json
from bareloop.conversation.text import JsonOutline
from bareloop.testing import Raw, open_fault_server
from tests.clients.wires.helpers import chat, gemini, piece, read, send, sse, weather

MANY = '{"choices":[' + "{}," * 300_000 + "{}]}"


async def refusal(wire, step, **limits):
    async with (
        open_fault_server(step) as server,
        server.client(wire, limits=ReplyLimits(**limits)) as client,
    ):
        with pytest.raises(ApiError) as caught:
            await send(client)
    assert (caught.value.code, caught.value.retryable) == ("too_large", False)
    return str(caught.value)


@pytest.mark.parametrize(
    "step",
    [
        Raw(MANY),
        Raw(gzip.compress(MANY.encode()), headers={"content-encoding": "gzip"}),
        Raw(sse(MANY)),
        Raw(sse(MANY).strip()),
        Raw("event: error\n" + sse(MANY)),
    ],
    ids=["body", "gzip", "event", "last event", "error event"],
)
async def test_too_many_values(step):
    assert "250,000 JSON values" in await refusal("openai-chat", step)


async def test_the_limit_on_values_can_be_set():
    assert "json_values" in await refusal("openai-chat", Raw(chat({"content": "a"})), json_values=3)
    body = json.dumps({"choices": [{"message": {"content": "a"}}], "more": [0] * 300_000})
    async with (
        open_fault_server(Raw(body)) as server,
        server.client(limits=ReplyLimits(json_values=400_000)) as client,
    ):
        assert (await send(client))[0].message.text == "a"


async def test_punctuation_in_a_string_is_no_value():
    text = '\\",[{' * 100_000
    assert (await read("openai-chat", chat({"content": text}))).message.text == text


def test_strings_are_told_apart_wherever_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        words = ["".join(rng.choices('\\",[a\n', k=rng.randrange(6))) for _ in range(4)]
        text, outline, size = json.dumps(words), JsonOutline(), rng.randint(1, 5)
        marks = [outline.feed(text[n : n + size]) for n in range(0, len(text), size)]
        assert "".join(marks) == "[, , , ]"


def test_parse_json_counts_exactly():
    assert parse_json('[1,{"a,":2}]', max_values=3) == [1, {"a,": 2}]
    with pytest.raises(ValueError, match="more than 2 values"):
        parse_json('[1,{"a,":2}]', max_values=2)


async def test_arguments_with_too_many_values_get_an_error_result():
    body = Raw(chat(piece(0, "a", "weather", MANY)))
    async with open_fault_server(body, "ok") as server, server.client() as client:
        [result] = (await BareLoop(client, tools=[weather]).turn("hi")).tool_results
    assert result.outcome == "error"
    assert "250,000 values" in result.text


async def test_too_many_calls_or_parts():
    call = {"functionCall": {"name": "f"}}
    whole = {"candidates": [{"content": {"parts": [call] * 10_001}}]}
    assert "10,000 calls" in await refusal("gemini", Raw(json.dumps(whole)))
    assert "calls=" in await refusal("gemini", Raw(gemini(call, call, call)), calls=2)
    turns = [{"text": "a", "thought": n % 2} for n in range(3)]
    assert "parts=" in await refusal("gemini", Raw(gemini(*turns)), parts=2)
