"""What comes beside an answer: sources, the provider's own tools, counts and pings."""

import json

import pytest
import trio

from bareloop import (
    ApiError,
    BareLoop,
    Citation,
    Cited,
    Progress,
    ReplyLimits,
    Request,
    ServerToolFinished,
    ServerToolStarted,
    StreamHandler,
    TextDelta,
    Usage,
)
from bareloop.clients.presets import PRESETS
from bareloop.clients.reading import ReplyReader
from bareloop.clients.wires import ClientSettings, make_wire
from bareloop.testing import Raw, open_fault_server
from tests.clients.wires.helpers import (
    WIRES,
    anthropic,
    chat,
    event,
    gemini,
    read,
    responses,
    send,
    sse,
    text_stream,
)


async def output_of(wire, *bodies, **options):
    steps = [Raw(body if isinstance(body, str) else json.dumps(body)) for body in bodies]
    async with open_fault_server(*steps) as server, server.client(wire) as client:
        return await BareLoop(client, **options).turn("hi")


def of_kind(output, *kinds):
    return [each for each in output.events if isinstance(each, kinds)]


FIRST, SECOND, PAGE = "Café 😀. ", "Es ist grün.", {"url": "https://a.example", "title": "A"}
SPAN = {"start_index": len(FIRST), "end_index": len(FIRST + SECOND), **PAGE}
NESTED = [{"type": "url_citation", "url_citation": SPAN}]
FLAT = {"type": "url_citation", **SPAN, "start_index": 0, "end_index": len(SECOND)}
SAID = {"type": "message", "content": [{"text": FIRST}, {"text": SECOND, "annotations": [FLAT]}]}
LOCATION = {"type": "web_search_result_location", **PAGE}
BLOCKS = [{"type": "text", "text": FIRST}, {"type": "text", "text": SECOND}]


def grounded(parts, start, **segment):
    segment |= {"startIndex": start, "endIndex": start + len(SECOND.encode())}
    grounding = {
        "groundingChunks": [{"web": {"uri": PAGE["url"], "title": "A"}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0, 9]}],
    }
    content = {"parts": [{"text": text} for text in parts]}
    candidate = {"content": content, "groundingMetadata": grounding, "finishReason": "STOP"}
    return {"candidates": [candidate]}


CITING = [
    ("openai-chat", chat({"content": FIRST}, {"content": SECOND}, *[{"annotations": NESTED}] * 2)),
    ("openai-chat", chat({"annotations": NESTED}, {"content": FIRST + SECOND})),
    ("openai-chat", {"choices": [{"message": {"content": FIRST + SECOND, "annotations": NESTED}}]}),
    (
        "openai-responses",
        sse(
            event("output_text.delta", output_index=0, delta=FIRST),
            event("content_part.added", output_index=0, content_index=1),
            event("output_text.delta", output_index=0, delta=SECOND),
            event("output_text.annotation.added", output_index=0, content_index=1, annotation=FLAT),
        )
        + responses(SAID, output=[SAID]),
    ),
    ("openai-responses", {"output": [{**SAID, "content": [part]} for part in SAID["content"]]}),
    (
        "anthropic",
        anthropic(BLOCKS[0], [BLOCKS[1], {"type": "citations_delta", "citation": LOCATION}]),
    ),
    ("anthropic", {"content": [BLOCKS[0], {**BLOCKS[1], "citations": [LOCATION]}]}),
    ("gemini", gemini({"text": FIRST}, finish=None) + sse(grounded([SECOND], len(FIRST.encode())))),
    ("gemini", gemini({"text": FIRST}, finish=None) + sse(grounded([SECOND], 0, text=SECOND))),
    ("gemini", grounded([FIRST, SECOND], 0, partIndex=1)),
]


@pytest.mark.parametrize(("wire", "body"), CITING, ids=[wire for wire, _ in CITING])
async def test_citations_have_one_shape(wire, body):
    output = await output_of(wire, body)
    parts = output.messages[-1].parts
    kept = [(p.text[c.start : c.end], c.url, c.title) for p in parts for c in p.citations]
    assert kept == [(SECOND, *PAGE.values())]
    *_, cited = shown = of_kind(output, TextDelta, Cited)
    assert cited.citation == Citation(start=len(FIRST), end=len(FIRST + SECOND), **PAGE)
    assert "".join(each.text for each in shown[:-1]) == FIRST + SECOND


async def test_a_document_is_cited_before_the_reply_ends():
    page = {"document_index": 0, "document_title": "a.pdf", "cited_text": "green"}
    body = anthropic([BLOCKS[1], {"type": "citations_delta", "citation": page}], BLOCKS[0])
    async with open_fault_server(Raw(body)) as server, server.client("anthropic") as client:
        _, deltas = await send(client)
    citation = Citation(end=len(SECOND), title="a.pdf", quote="green", document=0)
    shown = [delta for delta in deltas if not isinstance(delta, Progress)]
    assert shown == [TextDelta(SECOND), Cited(citation), TextDelta(FIRST)]


async def test_a_citation_of_text_in_two_parts_is_on_both():
    whole = grounded([FIRST + SECOND[:2], SECOND[2:]], len(FIRST.encode()))
    whole["candidates"][0]["content"]["parts"][1]["thoughtSignature"] = "c2ln"
    parts = (await read("gemini", json.dumps(whole), stream=False)).message.parts
    assert [p.text[c.start : c.end] for p in parts for c in p.citations] == [SECOND[:2], SECOND[2:]]


async def test_perplexity_s_numbered_pages():
    choice = {"delta": {"content": "Yes [2]."}, "finish_reason": "stop"}
    reply = await read("openai-chat", sse({"choices": [choice], "citations": ["a", "b"]}))
    assert reply.message.parts[0].citations == (
        Citation(url="a"),
        Citation(start=4, end=7, url="b"),
    )


SEARCH = {"type": "web_search_call", "id": "s"}
RUN = {"index": 0, "type": "web_search"}
SEARCHING = {
    "openai-chat": chat(*({"executed_tools": [run]} for run in (RUN, RUN, {**RUN, "output": ""}))),
    "openai-responses": sse(event("output_item.added", output_index=0, item=SEARCH))
    + responses(SEARCH, output=[SEARCH]),
    "anthropic": anthropic(
        {"type": "server_tool_use", "id": "s", "name": "web_search"},
        {"type": "web_search_tool_result", "tool_use_id": "s"},
    ),
    "gemini": gemini(
        *({kind: {"toolType": "WEB_SEARCH"}} for kind in ("toolCall", "toolResponse"))
    ),
}


@pytest.mark.parametrize("wire", WIRES)
async def test_a_server_side_tool_starts_and_finishes_once(wire):
    output = await output_of(wire, SEARCHING[wire])
    start, end = of_kind(output, ServerToolStarted, ServerToolFinished)
    assert (type(start), start.name) == (ServerToolStarted, "web_search")
    assert (type(end), end.name, end.call_id) == (ServerToolFinished, "web_search", start.call_id)


COUNTED = {
    "openai-chat": {
        "model": "m-1",
        "choices": [{"message": {"content": "a"}}],
        "usage": {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 7}},
    },
    "openai-responses": {
        "model": "m-1",
        "output": [SAID],
        "usage": {"output_tokens": 9, "output_tokens_details": {"reasoning_tokens": 7}},
    },
    "anthropic": {
        "model": "m-1",
        "content": BLOCKS,
        "usage": {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 7}},
    },
    "gemini": {
        "modelVersion": "m-1",
        "candidates": [{"content": {"parts": [{"text": "a"}]}}],
        "usageMetadata": {"candidatesTokenCount": 2, "thoughtsTokenCount": 7},
    },
}


@pytest.mark.parametrize("wire", WIRES)
async def test_reasoning_tokens_and_the_model(wire):
    output = await output_of(f"{wire}:m", COUNTED[wire])
    assert (output.usage, output.messages[-1].model) == (Usage(0, 9, reasoning_tokens=7), "m-1")
    assert (await read(f"{wire}:m", text_stream(wire, "a"))).message.model == "m"


async def test_a_container_stays_with_its_message():
    ending = {"type": "message_delta", "delta": {"container": {"id": "box"}}}
    body = sse(ending) + anthropic(BLOCKS[0], {"type": "tool_use", "id": "a", "name": "f"})
    assert (await read("anthropic", body)).message.parts[-1].native == {"container": "box"}


async def test_mistral_s_signature_is_kept():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "thinking", "signature": "s"}]
    reply = await read("openai-chat", chat(*({"content": [part]} for part in parts)))
    assert reply.message.parts[0].native == {"field": "content", "signature": "s"}


async def test_thinking_that_an_empty_block_set_apart_is_not_sent_back():
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    blocks = [thought, thought, {"type": "text", "text": ""}, thought, BLOCKS[0], thought]
    parts = (await read("anthropic", anthropic(*blocks))).message.parts
    assert [bool(part.native) for part in parts] == [True, True, False, False, True]


def unfinished(text, token):
    candidate = {"content": {"parts": [{"text": text}]}, "continuationToken": token}
    candidate["finishReason"] = "CONTINUATION" if token else "STOP"
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 1}
    return {"candidates": [candidate], "usageMetadata": usage}


@pytest.mark.parametrize("stream", [True, False])
async def test_gemini_s_continuations_are_joined(stream):
    events = [unfinished("a", "t1"), unfinished("b", "t2"), unfinished("c", None)]
    steps = [Raw(sse(each) if stream else json.dumps(each)) for each in events]
    async with open_fault_server(*steps) as server, server.client("gemini") as client:
        output = await BareLoop(client, stream=stream).turn("hi")
    assert (output.text, output.stop_reason, output.usage) == ("abc", "end_turn", Usage(15, 3))
    assert "".join(each.text for each in of_kind(output, TextDelta)) == "abc"
    first, *later = (request.json for request in server.requests)
    assert later == [{**first, "continuationToken": token} for token in ("t1", "t2")]


@pytest.mark.parametrize("tokens", [["t", "t"], [f"t{n}" for n in range(33)]])
async def test_continuations_are_bounded(tokens):
    output = await output_of("gemini", *(sse(unfinished("a", token)) for token in tokens))
    assert (output.text, output.stop_reason) == ("a" * len(tokens), "max_tokens")


class Pinging:
    """A client whose stream has these events, and then a ping every 30 s."""

    def __init__(self, name, *events):
        self.wire = make_wire(name, PRESETS[name], "m", ClientSettings())
        self.chunks = [sse(each).encode() for each in events]
        self.ping = sse({"type": "ping" if name == "anthropic" else "keepalive"}).encode()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.chunks:
            return self.chunks.pop(0)
        await trio.sleep(30)
        return self.ping

    async def send(self, request: Request, emit):
        return await ReplyReader(self.wire, request, ReplyLimits(), emit).read(self, "")


def block(kind, **fields):
    return {"type": "content_block_start", "index": 0, "content_block": {"type": kind, **fields}}


def item(kind, step="added", **fields):
    return event(f"output_item.{step}", output_index=0, item={"type": kind, **fields})


AT_WORK = [
    ("anthropic", block("thinking")),
    ("anthropic", block("tool_use", id="a", name="f")),
    ("anthropic", block("server_tool_use", id="a", name="f")),
    ("openai-responses", item("reasoning")),
    ("openai-responses", item("function_call", call_id="a", name="f")),
]
IDLE = [
    ("anthropic", block("text", text="a")),
    ("anthropic", block("thinking", thinking="a"), {"type": "content_block_stop", "index": 0}),
    ("openai-responses", item("reasoning"), item("reasoning", "done")),
]


async def seconds_until_timeout(client, **options):
    with pytest.raises(ApiError) as caught:
        await BareLoop(client, **options).turn("hi")
    assert caught.value.kind == "timeout"
    return trio.current_time()


@pytest.mark.parametrize(
    ("script", "after"), [(s, 1000) for s in AT_WORK] + [(s, 180) for s in IDLE]
)
async def test_pings_count_only_in_open_reasoning_or_a_call(autojump_clock, script, after):
    handler = StreamHandler(retries=0, fallback=False, total_timeout=1000)
    assert await seconds_until_timeout(Pinging(*script), stream_handler=handler) == after


async def test_without_a_handler_pings_count_for_an_hour(autojump_clock):
    assert await seconds_until_timeout(Pinging(*AT_WORK[0])) == 30 + 3600 + 600
