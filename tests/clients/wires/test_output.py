"""Output beyond text and calls, and counts beyond one prompt and one reply."""

import base64
import json

import pytest

from bareloop import (
    ApiError,
    BareLoop,
    Image,
    Message,
    Opaque,
    StreamHandler,
    Usage,
    profile_of,
    tool,
)
from bareloop.testing import Call, Raw, Status, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import (
    HI,
    PNG,
    anthropic,
    body_for,
    chat,
    read,
    responses,
    send,
    sse,
    weather,
)

BASE64 = base64.b64encode(PNG.data).decode()
PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}
TEXT = {"type": "text", "text": "ok"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}


def claude(*content, **fields):
    return Raw(json.dumps({"content": content, "stop_reason": "end_turn", **fields}))


def counts(kind, given, written=10, **more):
    return {"type": kind, "input_tokens": given, "output_tokens": written, **more}


@pytest.mark.parametrize(
    ("passes", "spent", "context"),
    [
        ([counts("message", 1000), counts("message", 2000, cache_read_input_tokens=5)], 4000, 2005),
        ([counts("compaction", 180_000), counts("message", 4000)], 184_000, 4000),
        ([counts("message", 4000), counts("advisor_message", 500)], 4500, 4000),
        ([counts("message", 9, model="a"), counts("fallback_message", 8, model="b")], 4009, 8),
        ([counts("message", 9, 0, model="a"), counts("fallback_message", 8, model="b")], 4000, 8),
        (None, 4000, None),
    ],
)
async def test_the_context_is_the_last_pass_and_the_usage_is_all(passes, spent, context):
    body = claude(TEXT, usage={"input_tokens": 4000, "iterations": passes})
    reply = await read("anthropic", body, stream=False)
    assert (reply.usage.input_tokens, reply.context_tokens) == (spent, context)


async def test_a_sum_over_server_side_tools_is_not_taken_for_the_context():
    total = '"usage":{"input_tokens":170000},"delta":{"stop_reason"'
    reply = await read(
        "anthropic", anthropic(SEARCH, FOUND, TEXT).replace('"delta":{"stop_reason"', total)
    )
    assert (reply.usage.input_tokens, reply.context_tokens) == (170_000, 5)
    usage = {"input_tokens": 170_000}
    reply = await read("anthropic", claude(SEARCH, FOUND, TEXT, usage=usage), stream=False)
    assert reply.context_tokens == 0
    search = {"type": "web_search_call", "id": "s"}
    assert (await read("openai-responses", responses(search, usage=usage))).context_tokens == 0
    usage = {"promptTokenCount": 40, "toolUsePromptTokenCount": 9000}
    body = sse({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})
    reply = await read("gemini", body)
    assert (reply.usage.input_tokens, reply.context_tokens) == (9040, 40)


CACHE = {"cache_read_input_tokens": 70, "cache_creation_input_tokens": 20}


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "total_tokens": 105, **CACHE},
        {"prompt_tokens": 100, "prompt_tokens_details": CACHE},
        {"prompt_tokens": 10, "total_tokens": 105, **CACHE},
        {"prompt_tokens": 10, **CACHE},
    ],
)
async def test_a_gateway_s_cache_counts(usage):
    end = sse({"choices": [], "usage": {"completion_tokens": 5, **usage}}, "[DONE]")
    reply = await read("openai-chat", chat({"content": "ok"}, done=False) + end)
    assert reply.usage == Usage(100, 5, 70, 20)


async def two_turns(wire, first, **options):
    """The first turn's output, and the second turn's request."""
    async with open_fault_server(*first, default="ok") as server, server.client(wire) as client:
        loop = BareLoop(client, stream_handler=StreamHandler(), **options)
        output = await loop.turn("the first prompt")
        await loop.turn("the second prompt")
    return output, server.requests[-1]


@pytest.mark.parametrize("then_calls", [False, True])
async def test_what_a_model_did_before_it_declined_neither_runs_nor_goes_back(then_calls):
    cities = []

    @tool
    async def visit(city: str) -> None:
        cities.append(city)

    def call(city):
        return {"type": "tool_use", "id": city, "name": "visit", "input": {"city": city}}

    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
    cut = [SEARCH | {"id": "cut"}, {"type": "input_json_delta", "partial_json": '{"q'}]
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    declined = thinking, TEXT, SEARCH, FOUND, call("Oslo"), SEARCH | {"id": "open"}, cut
    body = anthropic(*declined, fallback, thinking, call("Lima") if then_calls else TEXT)
    output, request = await two_turns("anthropic", [Raw(body)], tools=[visit])
    assert cities == ["Lima"] * then_calls
    assert (output.stop_reason, output.messages[1].model) == ("end_turn", "b")
    kinds = [block["type"] for block in request.json["messages"][1]["content"]]
    assert kinds[:-1] == ["text", SEARCH["type"], FOUND["type"], "fallback", "thinking"]


DETAILS = {"type": "refusal", "category": "cyber", "explanation": "It could do harm."}


@pytest.mark.parametrize("partial", [[], [TEXT], [{"type": "tool_use", "id": "c", "name": "f"}]])
@pytest.mark.parametrize("earlier", [[], [Call("weather")]])
async def test_a_declined_turn_is_explained_and_does_not_spoil_the_next(caplog, earlier, partial):
    refusal = claude(*partial, stop_reason="refusal", stop_details=DETAILS)
    output, request = await two_turns("anthropic", [*earlier, refusal], tools=[weather])
    assert output.stop_reason == "refusal"
    kept = [part for each in output.messages for part in each.parts if isinstance(part, Opaque)]
    assert kept == [Opaque({"type": "refusal", "unsent": [DETAILS]})]
    assert "cyber: It could do harm." in caplog.text
    [sent] = request.messages
    assert "the first prompt" not in sent.text and "the second prompt" in sent.text
    assert ("weather" in sent.text) == bool(earlier)


async def test_another_model_is_asked_what_one_declined():
    refusal = claude(stop_reason="refusal", stop_details=DETAILS)
    async with (
        open_fault_server(refusal, "ok") as server,
        server.client("anthropic") as first,
        server.client("llamacpp") as second,
    ):
        loop = BareLoop(first)
        await loop.turn("One. ")
        loop.client = second
        await loop.turn("Two.")
    assert [message.text for message in server.requests[1].messages] == ["One. Two."]


async def test_a_prompt_that_is_joined_to_the_first_is_sent():
    async with open_fault_server(default="ok") as server, server.client("llamacpp") as client:
        await send(client, HI)
        await send(client, HI, Message("user", " there"))
    assert [message.text for message in server.requests[1].messages] == ["hi there"]


DRAWN = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": BASE64}
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        ("openai-responses", responses(THOUGHT, DRAWN)),
        ("openai-chat", chat({"content": "", "images": [PICTURE]})),
        ("openai-chat", chat({"content": [PICTURE], "images": [PICTURE]})),
    ],
)
async def test_a_generated_image_is_an_answer_and_the_conversation_goes_on(wire, body):
    output, request = await two_turns(wire, [Raw(body)])
    images = [part.data for part in output.messages[-1].parts if isinstance(part, Image)]
    assert (output.stop_reason, images) == ("end_turn", [PNG.data])
    assert "An image was generated" in request.messages[1].text
    sdks.validate(wire, request.json)


async def test_a_server_that_stores_gets_the_image_s_id():
    async with (
        open_fault_server(Raw(responses(DRAWN)), "ok") as server,
        server.client("openai-responses", extra_body={"store": True}) as client,
    ):
        await send(client, HI, (await send(client))[0].message, HI)
    assert server.requests[1].json["input"][1] == {"type": "image_generation_call", "id": "ig_1"}


@pytest.mark.parametrize("item", [DRAWN, {"type": "mcp_approval_request", "id": "r"}])
async def test_a_history_that_holds_an_item_which_cannot_go_back(item):
    origin = (await read("openai-responses", responses())).message.origin
    stored = Message("assistant", [Opaque(item)], origin=origin)
    body = await body_for("openai-responses", HI, stored, HI)
    assert [each["role"] for each in body["input"]] == ["user", "assistant", "user"]


async def test_audio_is_kept_and_its_transcript_is_the_text():
    pieces = [{"id": "a", "transcript": "Hel"}, {"transcript": "lo."}, {"data": "AAAA"}]
    output, request = await two_turns("openai-chat", [Raw(chat(*({"audio": p} for p in pieces)))])
    assert output.text == request.messages[1].text == "Hello."
    assert Opaque({"type": "audio", "unsent": pieces}) in output.messages[-1].parts


NEW = {"type": "video", "url": "https://example.com/a.mp4"}


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        ("openai-chat", chat({"videos": [NEW]})),
        ("openai-chat", chat({"content": [NEW]})),
        ("openai-responses", responses({"type": "message", "content": [NEW]})),
        ("anthropic", anthropic([{"type": "text", "text": ""}, NEW])),
    ],
)
async def test_unknown_output_is_kept_and_neither_asked_for_again_nor_sent_back(wire, body):
    output, request = await two_turns(wire, [Raw(body)])
    [part] = output.messages[-1].parts
    assert (output.stop_reason, part.native["unsent"]) == ("other", [NEW])
    assert b"a.mp4" not in request.body


@pytest.mark.parametrize(
    ("item", "advice"),
    [
        ({"type": "mcp_approval_request", "name": "refund"}, "'refund'.*require_approval"),
        ({"type": "custom_tool_call"}, "custom_tool_call.*give the loop a tool"),
        ({"type": "shell_call"}, "shell_call"),
        ({"type": "tool_search_call", "execution": "client"}, "tool_search_call"),
    ],
)
async def test_a_call_that_only_the_caller_could_answer_is_an_error(item, advice):
    body = Raw(responses(item, usage={"input_tokens": 7}))
    async with open_fault_server(body) as server, server.client("openai-responses") as client:
        with pytest.raises(ApiError, match=advice) as caught:
            await BareLoop(client, stream_handler=StreamHandler()).turn("hi")
    assert (caught.value.code, caught.value.output.usage.input_tokens) == ("unanswerable_call", 7)


@pytest.mark.parametrize(
    ("model", "reasoning", "sent"),
    [
        ("groq:openai/gpt-oss-120b", False, "low"),
        ("cerebras:gpt-oss-120b", "max", "high"),
        ("mistral:mistral-large-latest", False, "low"),
        ("mistral:mistral-medium-3.5", True, "high"),
        ("mistral:mistral-small-2603", False, "none"),
        ("mistral:mistral-small-2506", True, None),
    ],
)
async def test_a_model_gets_an_effort_that_it_takes(model, reasoning, sent):
    assert (await body_for(model, settings={"reasoning": reasoning})).get(
        "reasoning_effort"
    ) == sent


def test_the_windows_of_the_pro_models():
    windows = [profile_of(f"gpt-{version}-pro").context_window for version in (5.2, 5.4, 5.5)]
    assert windows == [400_000, 1_050_000, 1_050_000]


async def test_vertex_s_other_words_for_an_overflow():
    said = (
        "Unable to submit request: input token count is 40000 but model only supports up to 32768"
    )
    refusal = Status(400, body={"error": {"code": 400, "message": said}})
    with pytest.raises(ApiError) as caught:
        await read("vertex", refusal)
    assert caught.value.kind == "context_overflow"


async def test_of_several_replies_that_stream_side_by_side_the_first_is_the_answer():
    pieces = (1, "No", None), (0, "Yes", None), (1, ", never", "length"), (0, ".", "stop")
    choices = [{"index": n, "delta": {"content": t}, "finish_reason": end} for n, t, end in pieces]
    body = sse(*({"choices": [each]} for each in choices), "[DONE]")
    async with open_fault_server(Raw(body)) as server, server.client(extra_body={"n": 2}) as client:
        output = await BareLoop(client).turn("Well?")
    assert (output.text, output.stop_reason) == ("Yes.", "end_turn")
    assert ", never" in repr([part.native for part in output.messages[-1].parts])
