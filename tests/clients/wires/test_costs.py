"""What a reply may cost in memory and in work, however it is spread over events."""

import gc
import json
import tracemalloc

import httpx
import pytest
import trio

from bareloop import ApiError, BareLoop, ReplyLimits, StreamHandler, open_client
from bareloop.testing import Raw, open_fault_server
from tests.clients.wires.helpers import (
    anthropic,
    chat,
    event,
    gemini,
    piece,
    read,
    responses,
    send,
    sse,
    text_stream,
)
from tests.clients.wires.test_counts import refusal
from tests.test_stress import counting

JUNK = [{}] * 30
TEXT = {"type": "text", "text": "a"}
N = range(50)


def partial(path, **value):
    piece = {"jsonPath": path, **value}
    return {"functionCall": {"name": "f", "willContinue": True, "partialArgs": [piece]}}


KEPT = {
    "anthropic blocks": anthropic(*[{"type": "x", "more": JUNK}] * 50),
    "anthropic fields": anthropic([{"type": "x"}, *({"type": "y", n: JUNK} for n in N)]),
    "anthropic citations": anthropic([TEXT, *[{"type": "citations_delta", "citation": JUNK}] * 50]),
    "anthropic inputs": anthropic(
        *[[{"type": "x"}, {"type": "y", "partial_json": json.dumps(JUNK)}]] * 50
    ),
    "anthropic usage": sse(*({"type": "message_delta", "usage": {n: JUNK}} for n in N)),
    "openai-responses items": responses(*[{"type": "x", "more": JUNK}] * 50),
    "openai-chat details": chat(*[{"reasoning_details": [{"data": "a"}] * 10}] * 50),
    "openai-chat detail": chat(*({"reasoning_details": [{n: JUNK}]} for n in N)),
    "openai-chat metadata": chat(*({"extra_content": {n: JUNK}} for n in N)),
    "openai-chat call": chat(*(piece(0, "a", "f", extra={n: JUNK}) for n in N)),
    "gemini parts": gemini(*[{"more": JUNK}] * 50),
    "gemini paths": gemini(*(partial(f"$.k{n}" + ".a" * 30) for n in N)),
    "gemini values": gemini(*[partial("$.a", numberValue=JUNK)] * 50),
}


@pytest.mark.parametrize("name", KEPT)
async def test_the_values_that_are_kept_are_summed_over_a_stream(name):
    assert "1,000 JSON values" in await refusal(name.split()[0], Raw(KEPT[name]), json_values=250)


async def test_the_pieces_of_one_value_count_once():
    detail = {"type": "reasoning.text", "text": "a", "format": "unknown", "index": 0}
    async with (
        open_fault_server(Raw(chat(*[{"reasoning_details": [detail]}] * 200))) as server,
        server.client(limits=ReplyLimits(json_values=20)) as client,
    ):
        assert (await send(client))[0].message.reasoning == "a" * 200


async def test_a_providers_own_calls_count_as_parts():
    body = chat({"executed_tools": [{"index": n} for n in range(3)]})
    assert "parts=" in await refusal("openai-chat", Raw(body), parts=2)


async def test_a_body_is_refused_as_soon_as_it_has_too_many_values():
    body = Raw("[" + "{}," * 200_000)
    assert "json_values" in await refusal("gemini", body, json_values=100, reply_bytes=500_000)


async def test_a_long_source_is_not_multiplied_by_its_citations():
    supports = [{"segment": {"endIndex": n}, "groundingChunkIndices": [0]} for n in range(100)]
    chunks = [{"web": {"title": "é" * 1_000_000}}]
    grounding = {"groundingChunks": chunks, "groundingSupports": supports}
    body = sse({"candidates": [{"groundingMetadata": grounding}]}) + gemini({"text": "a" * 100})
    [text] = (await read("gemini", body)).message.parts
    assert len(text.citations) == 8
    assert len({id(each.title) for each in text.citations}) == 1


async def test_arguments_that_are_told_again_and_again_are_parsed_once_each(monkeypatch):
    def counted(text):
        sizes.append(len(text))
        return json.loads(text)

    sizes, first = [], '{"a":1' + " " * 10_000 + "}"
    monkeypatch.setattr("bareloop.clients.wires.blocks.parse_json", counted)
    body = chat(piece(0, "a", "f", first), *[piece(0, arguments='{"a":1}')] * 100)
    [call] = (await read("openai-chat", body)).message.tool_calls
    assert json.loads(call.arguments) == {"a": 1}
    assert len(first) < sum(sizes) < 10 * len(first)


@pytest.mark.parametrize(
    ("wire", "start"),
    [
        ("anthropic", {"type": "content_block_start", "index": 2**70, "content_block": TEXT}),
        ("openai-responses", event("output_text.delta", output_index=2**70, delta="a")),
    ],
)
async def test_an_index_is_no_longer_than_its_hash(wire, start):
    with pytest.raises(ApiError, match="an index is out of range"):
        await read(wire, sse(start))


OK = text_stream("openai-chat", "a").encode()
WHOLE = b'{"choices":[{"message":{"content":"a"}}]}'


@pytest.mark.parametrize(
    ("status", "chunks"),
    [
        (200, [b"data:\n\n" * 3000, OK]),
        (200, [b":\n", *[b"{\n\n" * 1000] * 3, OK]),
        (200, [*[b":"] * 3000, b"\n", OK]),
        (200, [*[b" "] * 3000, WHOLE]),
        (200, [WHOLE, *[b" "] * 3000]),
        (400, [b" "] * 3000),
    ],
    ids=["empty events", "stray lines", "comment", "padding", "body", "error"],
)
async def test_other_tasks_get_their_turns_while_nothing_is_shown(status, chunks):
    class Backlog(httpx.AsyncByteStream):
        async def __aiter__(self):
            for chunk in chunks:
                yield chunk

    transport = httpx.MockTransport(lambda _: httpx.Response(status, stream=Backlog()))
    async with (
        httpx.AsyncClient(transport=transport) as http,
        open_client("openai-chat:m", base_url="http://127.0.0.1", http_client=http) as client,
    ):
        with counting() as work:
            try:
                outcome = (await send(client))[0].message.text
            except ApiError as error:
                outcome = error.status
            await trio.lowlevel.checkpoint()  # So that the last step counts too.
    assert outcome == ("a" if status == 200 else status)
    assert work.longest < work.total / 2


async def test_a_failed_attempt_does_not_keep_what_it_read():
    cut = Raw(chat({"content": "a" * 500_000}, finish=None, done=False))
    handler = StreamHandler(retries=10, backoff=0)
    async with open_fault_server(*[cut] * 10, "Done.") as server, server.client() as client:
        tracemalloc.start()
        try:
            output = await BareLoop(client, stream_handler=handler).turn("hi")
            gc.collect()
            kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/json/*")])
        finally:
            tracemalloc.stop()
    assert output.text == "Done."
    assert sum(trace.size for trace in kept.traces) < 2_000_000  # It read 5 MB.
