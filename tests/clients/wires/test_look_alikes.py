"""Servers that tell a call in pieces, twice or as snapshots, and send odd shapes beside it."""

import json
import random

import pytest

from bareloop import BareLoop, Request, ToolCallDelta, ToolCallStarted, ToolSpec, tool
from bareloop.clients.presets import PRESETS
from bareloop.clients.wires import ClientSettings, make_wire
from bareloop.testing import Raw, open_fault_server
from tests.clients.wires.helpers import (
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

A, B, MORE = '{"path": "a"}', '{"path": "b"}', '{"path": "a", "lines": 3}'
TOOLS = tuple(ToolSpec(name, "", {"type": "object"}) for name in ("read", "read_file", "ls"))


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls]


def reads(*arguments):
    return [("read_file", json.loads(each)) for each in arguments]


def in_pieces(wire, pieces):
    if wire == "anthropic":
        start = {"type": "tool_use", "id": "c", "name": "read_file", "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in pieces]
        return anthropic([start, *deltas])
    if wire == "openai-responses":
        item = {"type": "function_call", "call_id": "c", "name": "read_file"}
        deltas = [event("function_call_arguments.delta", output_index=0, delta=t) for t in pieces]
        added = event("output_item.added", output_index=0, item=item)
        return sse(added, *deltas) + responses({**item, "arguments": "".join(pieces)})
    if wire == "openai-chat":
        return chat(piece(0, "c", "read_file"), *(piece(0, arguments=text) for text in pieces))
    head = (0, "c", "read_file") if wire == "repeating" else (None, None, "read_file")
    return chat(*(piece(*head, text) for text in pieces))


PIECES = {
    "a placeholder first": (["{}", A], A),
    "a placeholder in pieces": (["{", "}", A[:4], A[4:]], A),
    "null first": (["null", A], A),
    "an empty string first": (['""', A], A),
    "a placeholder last": ([A[:4], A[4:], "{}"], A),
    "snapshots": (['{"pa', '{"path": "', A], A),
    "snapshots from a brace": (["{", '{"path":', A, A], A),
    "twice": ([A, A], A),
    "twice in pieces": ([A[:4], A[4:], A[:7], A[7:]], A),
    "pieces, then the whole respelt": ([A[:4], A[4:], '{"path":"a"}'], A),
    "each piece twice": ([A[:4], A[:4], A[4:], A[4:]], A),
    "snapshots that are closed": (["{}", '{"path": ""}', A, MORE], MORE),
    "an object within that begins alike": (['{"a":', '{"a":', "1}}"], '{"a":{"a":1}}'),
    "braces in a string": (['{"a": "\\"{x}', '{y}"', "}"], '{"a": "\\"{x}{y}"}'),
}


@pytest.mark.parametrize("wire", [*WIRES[:3], "repeating"])
@pytest.mark.parametrize(("pieces", "meant"), PIECES.values(), ids=PIECES)
async def test_arguments(wire, pieces, meant):
    reply = await read(wire if wire in WIRES else "openai-chat", in_pieces(wire, pieces))
    assert calls(reply) == reads(meant)


@pytest.mark.parametrize("pieces", [[A, B], ['{"a": ', '{"b": 1}'], ['{"pa', '{"path": "a']])
@pytest.mark.parametrize("wire", WIRES[:3])
async def test_doubtful_arguments_stay_invalid(wire, pieces):
    [call] = (await read(wire, in_pieces(wire, pieces))).message.tool_calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)


def test_valid_pieces_are_never_misread():
    rng = random.Random(0)
    wire = make_wire("openai-chat", PRESETS["openai-chat"], "m", ClientSettings())

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([None, {}, "{}", '}{"a":', "\\", "null", "😀", [{}, {}]])
        return {key: value(depth - 1) for key in "ab"[: rng.randint(1, 2)]}

    for _ in range(500):
        text = json.dumps({"a": value(3)}, ensure_ascii=False)
        cuts = sorted({0, len(text), *rng.choices(range(len(text)), k=rng.randint(0, 30))})
        pieces = [text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        for style in ("openai-chat", "repeating", "anonymous"):
            decoder = wire.decoder(Request(()))
            events = in_pieces(style, pieces).split("\n\n")
            deltas = [delta for each in events for delta in decoder.feed(each[6:])]
            deltas += decoder.flush()
            assert [call.arguments for call in decoder.finish().message.tool_calls] == [text]
            check_deltas(decoder.finish(), deltas)


def whole_calls(wire, *given):
    if wire == "openai-chat":
        return chat(*(piece(n, id, "read_file", text) for n, (id, text) in enumerate(given)))
    if wire == "openai-responses":
        item = {"type": "function_call", "name": "read_file"}
        return responses(*({**item, "call_id": id, "arguments": text} for id, text in given))
    if wire == "anthropic":
        block = {"type": "tool_use", "name": "read_file"}
        return anthropic(*({**block, "id": id, "input": json.loads(text)} for id, text in given))
    parts = ({"id": id, "name": "read_file", "args": json.loads(text)} for id, text in given)
    return gemini(
        *(
            {"functionCall": part, "thoughtSignature": "c2ln" * (not n)}
            for n, part in enumerate(parts)
        )
    )


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([("c", A), ("c", A)], [A]),
        ([("c", MORE), ("d", B), ("c", '{"lines":3,"path":"a"}')], [MORE, B]),
        ([("c", A), ("d", A)], [A, A]),
        ([("c", A), ("c", B), ("c", A), ("c", B)], [A, B]),
        ([(None, A), (None, A)], [A, A]),
    ],
    ids=["an echo", "a late echo", "other ids", "other arguments", "no ids"],
)
async def test_echoes(wire, given, meant):
    assert calls(await read(wire, whole_calls(wire, *given))) == reads(*meant)


@pytest.mark.parametrize("wire", WIRES)
async def test_an_echoed_call_runs_once(wire):
    runs = []

    @tool
    async def read_file(path: str) -> None:
        runs.append(path)

    body = Raw(whole_calls(wire, ("c", A), ("c", A)))
    async with open_fault_server(body, "ok") as server, server.client(wire) as client:
        assert (await BareLoop(client, tools=[read_file]).turn("hi")).text == "ok"
    assert runs == ["a"]


def both(*pieces):
    return {"tool_calls": [each["tool_calls"][0] for each in pieces]}


F = "read_file"
CHAT = {
    "a name in pieces": ([piece(0, "c", "read"), piece(0, None, "_file", A)], [A]),
    "a name in pieces, no index": ([piece(None, "c", "re"), piece(None, None, "ad_file", A)], [A]),
    "a name in snapshots": ([piece(0, "c", "rea"), piece(0, "c", F), piece(0, "c", F, A)], [A]),
    "a name beside arguments": ([piece(0, "c", "rea", A[:4]), piece(0, "", "d_file", A[4:])], [A]),
    "an id in pieces": (
        [piece(0, "ca", "rea"), piece(0, "ll", "d_file"), piece(0, "", "", A)],
        [A],
    ),
    "an id in snapshots": ([piece(0, "ca", F), piece(0, "call", F), piece(0, "call", F, A)], [A]),
    "a new id with each name": ([piece(0, "c", F, A[:4]), piece(0, "d", F, A[4:])], [A]),
    "a new index on each": ([piece(0, "c", F, A[:4]), piece(1, arguments=A[4:])], [A]),
    "a new index with each id": ([piece(0, "c", F, A[:4]), piece(1, "c", F, A[4:])], [A]),
    "announced, then told": ([piece(0, "c", F, ""), piece(1, "c", F, A)], [A]),
    "told, then announced": ([piece(0, "c", F, A), piece(1, "c", F, "")], [A]),
    "no id, twice": ([piece(0, None, F, A)] * 2, [A]),
    "no id, after a placeholder": ([piece(0, None, F, "{}"), piece(0, None, F, A)], [A]),
    "no id, side by side": ([both(*[piece(None, None, F, A)] * 2)], [A, A]),
    "no id, one more argument": ([piece(0, None, F, A), piece(0, None, F, MORE)], [A, MORE]),
    "no id, two in pieces": (
        [piece(0, None, F), piece(0, arguments=A), piece(0, None, F), piece(0, arguments=B)],
        [A, B],
    ),
    "one id and index for two": ([piece(0, "c", F, A), piece(0, "c", F, B)], [A, B]),
    "one id for two at once": (
        [
            *(piece(n, "c", F, "") for n in (0, 1)),
            *(piece(n, "c", None, text) for n, text in enumerate((A, B))),
        ],
        [A, B],
    ),
    "one id for two, announced late": (
        [piece(0, "c", F, A), piece(1, "c", F, B[:4]), piece(1, "c", None, B[4:])],
        [A, B],
    ),
    "objects that grow": ([piece(0, "c", F, json.loads(t)) for t in ("{}", A, MORE)], [MORE]),
    "in both forms": ([piece(0, "c", F, A), {"function_call": {"name": F, "arguments": A}}], [A]),
    "numbers and strings swapped": ([piece("0", 7, F, A[:4]), piece(0, arguments=A[4:])], [A]),
}


@pytest.mark.parametrize(("deltas", "meant"), CHAT.values(), ids=CHAT)
async def test_chat_calls(deltas, meant):
    assert calls(await read("openai-chat", chat(*deltas), tools=TOOLS)) == reads(*meant)


async def test_a_tool_whose_name_begins_another_s_is_a_call_of_its_own():
    body = chat(piece(0, "c", "read"), piece(0, "d", F, A))
    assert calls(await read("openai-chat", body, tools=TOOLS)) == [("read", {}), *reads(A)]


def test_a_plain_call_is_shown_as_it_comes():
    decoder = make_wire("openai-chat", PRESETS["openai-chat"], "m", ClientSettings()).decoder(
        Request((), tools=(ToolSpec(F, "", {}),))
    )
    events = in_pieces("openai-chat", ['{"a":', '{"b":', "1}}"]).split("\n\n")[:4]
    assert [list(decoder.feed(each[6:])) for each in events] == [
        [ToolCallStarted("c", F)],
        *([ToolCallDelta("c", text)] for text in ('{"a":', '{"b":', "1}}")),
    ]


async def test_gemini_s_echo_is_known_by_its_signature():
    part = {"functionCall": {"name": F, "args": {"path": "a"}}, "thoughtSignature": "c2ln"}
    assert calls(await read("gemini", gemini(part, part))) == reads(A)


async def test_gemini_s_arguments_by_path():
    def at(path, **value):
        return {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}

    steps = [
        {"name": F, "willContinue": True},
        at("$.path", stringValue="a/"),
        at("$.path", stringValue="b"),
        at("$.spans[0].to", numberValue=3),
        at("$.spans[1]['a.b']", nullValue=None),
        {},
        {"name": "ls"},
    ]
    reply = await read("gemini", gemini(*({"functionCall": step} for step in steps)))
    assert calls(reply) == [(F, {"path": "a/b", "spans": [{"to": 3}, {"a.b": None}]}), ("ls", {})]


def with_asides(wire, odd):
    """A reply that says "Hi", with this in every field that the answer does not depend on."""
    if wire == "openai-chat":
        names = [
            "role",
            "reasoning",
            "reasoning_details",
            "annotations",
            "executed_tools",
            "refusal",
        ]
        delta = {"content": "Hi", **dict.fromkeys(names, odd if odd != "x" else None)}
        choice = {"delta": delta, "index": odd, "logprobs": odd, "finish_reason": "stop"}
        usage = {"prompt_tokens": odd, "completion_tokens_details": odd}
        rest = dict.fromkeys(("usage", "model", "x_groq", "citations", "search_results"), odd)
        return sse({"choices": [], "usage": usage}, {"choices": [choice], **rest}, "[DONE]")
    if wire == "openai-responses":
        content = [{"type": "output_text", "text": "Hi", "annotations": odd}]
        item = {"type": "message", "id": odd, "phase": odd, "content": content}
        ending = dict.fromkeys(("usage", "model", "incomplete_details"), odd)
        return sse({"type": odd}) + responses(item, **ending)
    if wire == "anthropic":
        start = {"type": "message_start", "message": {"model": odd, "container": odd, "usage": odd}}
        cited = {"type": "citations_delta", "citation": odd}
        return sse(start, {"type": odd}) + anthropic(
            [{"type": "text", "text": "Hi", "citations": odd}, cited]
        )
    grounding = {"groundingChunks": odd, "groundingSupports": [{"segment": odd}, odd]}
    candidate = {"groundingMetadata": grounding, "citationMetadata": odd}
    first = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": odd}}
    return sse(first, {"usageMetadata": odd, "promptFeedback": odd}) + gemini({"text": "Hi"})


@pytest.mark.parametrize("wire", WIRES)
async def test_an_odd_shape_beside_the_answer_fails_no_reply(wire):
    for odd in ("x", 7, True, [], ["x"], [{"text": 1}], {"a": [1]}, float("-inf")):
        assert (await read(wire, with_asides(wire, odd))).message.text == "Hi"


async def test_calls_that_begin_alike_are_told_apart_by_their_ids():
    starts = [piece(None, id, "read_file", A[:5]) for id in "cd"]
    ends = [piece(None, "c", None, A[5:]), piece(None, "d", None, B[5:])]
    assert calls(await read("openai-chat", chat(*starts, *ends))) == reads(A, B)


async def test_a_null_where_an_object_might_be_says_nothing():
    padded = {"tool_calls": [None, *piece(0, "c", "read_file", A)["tool_calls"]]}
    body = sse("null", {"choices": [None]}) + chat(padded)
    assert calls(await read("openai-chat", body)) == reads(A)
