"""Replies that come in odd pieces, or only look finished."""

import json

import pytest

from bareloop import ApiError, BareLoop, Progress, Usage, tool
from bareloop.testing import Call, Cut, Raw, Say, open_fault_server
from tests.clients.wires.helpers import (
    WIRES,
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
    weather,
)

LIMA, OSLO = '{"city":"Lima"}', '{"city":"Oslo"}'
ONE, TWO = [("a", "f", LIMA)], [("a", "f", LIMA), ("b", "g", OSLO)]
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": LIMA}
OTHER = {"type": "function_call", "call_id": "b", "name": "g", "arguments": OSLO}


def calls(reply):
    return [(call.id, call.name, call.arguments) for call in reply.message.tool_calls]


def more(index, text):
    return piece(index, arguments=text)


FRAGMENTS = {
    "no index": ([piece(None, "a", "f", LIMA[:4]), more(None, LIMA[4:])], ONE),
    "no index, two calls": ([piece(None, *call) for call in TWO], TWO),
    "no index, told apart by id": (
        [piece(None, "a", "f"), piece(None, "b", "g", OSLO), piece(None, "a", None, LIMA)],
        TWO,
    ),
    "one index for all": ([piece(0, *call) for call in TWO], TWO),
    "a huge index": ([piece(10**30, "a", "f"), more(10**30, LIMA)], ONE),
    "arguments first": ([more(0, LIMA[:4]), piece(0, "a", "f"), more(0, LIMA[4:])], ONE),
    "id after name": ([piece(0, "", "f", ""), piece(0, "a", "", LIMA)], ONE),
    "all repeated": ([piece(0, "a", "f", LIMA[:4]), piece(0, "a", "f", LIMA[4:])], ONE),
    "a new id on each": ([piece(0, "a", "f", LIMA[:4]), piece(0, "z", None, LIMA[4:])], ONE),
    "interleaved": (
        [piece(0, "a", "f", "{"), piece(1, "b", "g", "{"), more(0, LIMA[1:]), more(1, OSLO[1:])],
        TWO,
    ),
    "an object": ([piece(0, "a", "f", {"city": "Lima"})], ONE),
    "null in pieces": ([piece(0, "a", "f", "nu"), more(0, "ll")], [("a", "f", "{}")]),
    "no arguments": ([piece(0, "a", "f")], [("a", "f", "{}")]),
    "a split pair": (
        [piece(0, "a", "f", '{"x":"\ud83d'), more(0, '\ude00"}')],
        [("a", "f", '{"x":"😀"}')],
    ),
}


@pytest.mark.parametrize(("deltas", "wanted"), FRAGMENTS.values(), ids=FRAGMENTS)
async def test_call_fragments(deltas, wanted):
    reply = await read("openai-chat", chat(*deltas))
    assert (calls(reply), reply.stop_reason) == (wanted, "tool_call")


@pytest.mark.parametrize("indexes", [(0, 1), (None, None)])
@pytest.mark.parametrize("id", [None, "same"])
async def test_calls_get_ids_of_their_own(id, indexes):
    body = chat(piece(indexes[0], id, "f", LIMA), piece(indexes[1], id, "f", OSLO))
    assert [call[2] for call in calls(await read("openai-chat", body))] == [LIMA, OSLO]


async def test_a_metadata_only_fragment_goes_back():
    metadata = {"google": {"thought_signature": "c2ln"}}
    body = chat(piece(None, "a", "weather", LIMA), {"tool_calls": [{"extra_content": metadata}]})
    async with open_fault_server(Raw(body), "ok") as server, server.client() as client:
        output = await BareLoop(client, tools=[weather]).turn("hi")
    assert output.tool_results[0].text == "fog in Lima"
    assert server.requests[1].json["messages"][1]["tool_calls"][0]["extra_content"] == metadata


async def test_a_call_that_stays_nameless_is_malformed():
    with pytest.raises(ApiError, match="no name") as caught:
        await read("openai-chat", chat(piece(0, "a", None, LIMA)))
    assert caught.value.kind == "malformed"


def added(item, **where):
    return event("output_item.added", item={**item, "arguments": ""}, **where)


def done(item, **where):
    return event("output_item.done", item=item, **where)


ITEMS = {
    "only at the end": [],
    "never done": [added(CALL, output_index=0), added(OTHER, output_index=1)],
    "no indexes": [added(CALL), added(OTHER), done(CALL), done(OTHER)],
    "only done": [done(CALL), done(OTHER)],
    "one index for all": [done(CALL, output_index=0), done(OTHER, output_index=0)],
    "told twice": [added(CALL, output_index=0)] * 2 + [done(CALL, output_index=0)] * 2,
    "deltas stop short": [
        added(CALL, output_index=0),
        event("function_call_arguments.delta", output_index=0, delta=LIMA[:4]),
    ],
}


@pytest.mark.parametrize("events", ITEMS.values(), ids=ITEMS)
async def test_responses_items_are_taken_once(events):
    body = sse(*events) + responses(output=[CALL, OTHER])
    assert calls(await read("openai-responses", body)) == TWO


@pytest.mark.parametrize("wire", WIRES)
async def test_surrogates(wire):
    body = text_stream(wire, "a", "\ud83d", "\ude00", '"}}', "\ude00\u2028", "b\ud83d")
    assert (await read(wire, body)).message.text == 'a😀"}}\ufffd\u2028b\ufffd'


async def test_text_that_comes_late_for_its_block_keeps_its_order():
    deltas = [event("output_text.delta", output_index=n % 2, delta=str(n)) for n in range(4)]
    assert (await read("openai-responses", sse(*deltas) + responses())).message.text == "0123"


async def test_either_ending_of_chat_completions_will_do():
    for ending in ({"finish": None}, {"done": False}):
        reply = await read("openai-chat", chat({"content": "Yes."}, **ending))
        assert (reply.stop_reason, reply.usage) == ("end_turn", Usage(complete=False))
    for body in (chat({"content": "Yes."}, finish=None, done=False), sse("[DONE]")):
        with pytest.raises(ApiError) as caught:
            await read("openai-chat", body)
        assert caught.value.kind == "truncated"


@tool
async def write(text: str = "") -> str:
    raise AssertionError("a call that was cut must not run")


@pytest.mark.parametrize("wire", WIRES)
async def test_a_body_that_ends_early_runs_no_tool(wire):
    arguments = {} if wire == "gemini" else '{"text": "hal'
    script = Say(Call("write", arguments), then=Cut())
    async with open_fault_server(script) as server, server.client(wire) as client:
        with pytest.raises(ApiError) as caught:
            await BareLoop(client, tools=[write]).turn("hi")
    assert caught.value.kind == "truncated"
    assert not caught.value.output.tool_results


def cut_call(wire, arguments):
    if wire == "openai-chat":
        return chat(piece(0, "a", "write", arguments), finish="length")
    if wire == "anthropic":
        start = {"type": "tool_use", "id": "a", "name": "write", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": arguments}
        return anthropic([start, delta], stop="max_tokens")
    call = {**CALL, "name": "write", "arguments": arguments}
    return responses(call, status="incomplete", incomplete_details={"reason": "max_output_tokens"})


@pytest.mark.parametrize("arguments", ["", '{"text": "hal'])
@pytest.mark.parametrize("wire", WIRES[:3])
async def test_a_call_cut_by_the_token_limit(wire, arguments):
    body = cut_call(wire, arguments)
    reply = await read(wire, body)
    assert (calls(reply), reply.stop_reason) == ([("a", "write", arguments)], "max_tokens")
    async with open_fault_server(Raw(body), "ok") as server, server.client(wire) as client:
        await BareLoop(client, tools=[write]).turn("hi")
    assert "cut off" in server.requests[1].messages[-1].tool_results[0].text


@pytest.mark.parametrize(
    ("finish", "reason"), [("CONTINUATION", "max_tokens"), ("ESCALATION", "content_filter")]
)
async def test_gemini_s_rarer_endings(finish, reason):
    assert (await read("gemini", gemini({"text": "a"}, finish=finish))).stop_reason == reason


@pytest.mark.parametrize(
    ("written", "ending", "reason"),
    [(9, {}, "max_tokens"), (8, {}, "tool_call"), (9, {"incomplete_details": None}, "tool_call")],
)
async def test_a_server_that_never_reports_the_token_limit(written, ending, reason):
    body = responses(CALL, usage={"output_tokens": written}, **ending)
    async with (
        open_fault_server(Raw(body)) as server,
        server.client("openai-responses", max_tokens=9) as client,
    ):
        assert (await send(client))[0].stop_reason == reason


@pytest.mark.parametrize("field", ["prompt_tokens_details", "prompt_token_details"])
async def test_cached_tokens_under_either_spelling(field):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, field: {"cached_tokens": 4}}
    reply = await read("openai-chat", chat({"content": "a"}, done=False) + sse({"usage": usage}))
    assert reply.usage == Usage(9, 2, 4)


IDLE = {
    "openai-chat": [
        {"choices": [{"delta": {"role": "assistant", "content": "", "reasoning_details": []}}]},
        {"choices": [{"delta": piece(0, "", "", "")}]},
        {"choices": []},
    ],
    "openai-responses": [
        event("in_progress", response={}),
        event("output_text.delta", output_index=0, delta=""),
        {"type": "keepalive"},
    ],
    "anthropic": [{"type": "ping"}, {"type": "news"}],
    "gemini": [{"candidates": [{"content": {"parts": [{"text": ""}, {}]}}]}],
}
UNSEEN = {
    "openai-chat": chat({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}),
    "openai-responses": sse(event("web_search_call.searching")) + responses(),
    "anthropic": anthropic({"type": "redacted_thinking", "data": "x"}),
    "gemini": gemini({"executableCode": {"code": "1"}}),
}


@pytest.mark.parametrize("wire", WIRES)
async def test_only_real_output_counts_as_progress(wire):
    idle = sse(*IDLE[wire], {}, "") + text_stream(wire, "")
    async with (
        open_fault_server(Raw(idle), Raw(UNSEEN[wire])) as server,
        server.client(wire) as client,
    ):
        for active in (False, True):
            _, deltas = await send(client)
            assert all(isinstance(delta, Progress) for delta in deltas)
            assert any(delta.active for delta in deltas) == active


async def test_running_usage_outlives_a_failure():
    body = text_stream("anthropic", "Yes.").rpartition("data: ")[0]
    async with open_fault_server(Raw(body)) as server, server.client("anthropic") as client:
        with pytest.raises(ApiError) as caught:
            await BareLoop(client).turn("hi")
    assert caught.value.output.usage == Usage(5, 0, complete=False)


async def test_gemini_usage_is_the_last_of_many():
    counts = [{"usageMetadata": {"candidatesTokenCount": n}} for n in range(40)]
    reply = await read("gemini", sse(*counts) + gemini({"text": "a"}) + sse({"usageMetadata": {}}))
    assert reply.usage == Usage(0, 39)


async def test_gemini_stream_as_one_array():
    events = [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"} for text in "ab"]
    body = json.dumps([{"candidates": [each]} for each in events])
    assert (await read("gemini", body, stream=False)).message.text == "ab"
