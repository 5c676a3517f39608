import json
import struct

from bareloop import (
    Image,
    Message,
    ReasoningDelta,
    Request,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    from_dict,
    to_dict,
    tool,
)
from bareloop.testing import Raw, open_fault_server

WIRES = ["openai-chat", "openai-responses", "anthropic", "gemini"]
HISTORY = {"openai-responses": "input", "gemini": "contents"}
PNG = Image(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, 1) + bytes(9))
HI = Message("user", "hi")


@tool
async def weather(city: str = "Lima") -> str:
    """Current weather in a city."""
    return f"fog in {city}"


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def chat(*deltas, finish="stop", done=True):
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}] * bool(finish)
    return sse(*events, *["[DONE]"] * done)


def piece(index=None, id=None, name=None, arguments=None, **more):
    """A Chat Completions delta with a fragment of one call."""
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "function": function, **more}]}


def anthropic(*blocks, stop="end_turn"):
    """Each block is its start, or a list of its start and its deltas."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 5}}}]
    for index, block in enumerate(blocks):
        start, *deltas = block if isinstance(block, list) else [block]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}}, {"type": "message_stop"}]
    return sse(*(json.dumps(event, separators=(",", ":")) for event in events))


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


def responses(*items, **ending):
    done = [event("output_item.done", output_index=n, item=item) for n, item in enumerate(items)]
    return sse(*done, event("completed", response={"status": "completed", "output": [], **ending}))


def gemini(*parts, finish="STOP"):
    events = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    return sse(*events, *[{"candidates": [{"finishReason": finish}]}] * bool(finish))


def text_stream(wire, *texts):
    if wire == "anthropic":
        deltas = [{"type": "text_delta", "text": text} for text in texts]
        return anthropic([{"type": "text", "text": ""}, *deltas])
    if wire == "openai-responses":
        deltas = [event("output_text.delta", output_index=0, delta=text) for text in texts]
        return sse(*deltas) + responses()
    if wire == "gemini":
        return gemini(*({"text": text} for text in texts))
    return chat(*({"content": text} for text in texts))


async def send(client, *messages, **options):
    """One attempt: the reply and its deltas."""
    deltas = []

    async def emit(delta):
        deltas.append(delta)

    return await client.send(Request(messages or (HI,), **options), emit), deltas


async def read(wire, body, **options):
    """The reply in a body, whose deltas are checked against it."""
    if isinstance(body, str):
        body = Raw(body)
    async with open_fault_server(body) as server, server.client(wire) as client:
        reply, deltas = await send(client, **options)
    if options.get("stream", True):
        check_deltas(reply, deltas)
    return reply


async def body_for(provider, *messages, settings=None, **options):
    """The request that a client writes, once the strict server has accepted it."""
    async with (
        open_fault_server("ok") as server,
        server.client(provider, **settings or {}) as client,
    ):
        await send(client, *messages, **options)
    return server.requests[0].json


def check_deltas(reply, deltas):
    def joined(kind, call_id=None):
        mine = [d for d in deltas if isinstance(d, kind) and getattr(d, "call_id", None) == call_id]
        assert all(delta.text.encode() for delta in mine)
        return "".join(delta.text for delta in mine)

    message = reply.message
    assert joined(TextDelta) == message.text
    assert joined(ReasoningDelta) == message.reasoning
    started = [(d.call_id, d.name) for d in deltas if isinstance(d, ToolCallStarted)]
    assert sorted(started) == sorted((call.id, call.name) for call in message.tool_calls)
    assert len(dict(started)) == len(started)
    for call in message.tool_calls:
        assert call.id
        assert joined(ToolCallDelta, call.id) == call.arguments


def saved_and_loaded(messages):
    return [from_dict(json.loads(json.dumps(to_dict(message)))) for message in messages]


def history_of(request):
    return request.json[HISTORY.get(request.wire, "messages")]
