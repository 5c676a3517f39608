"""What goes back: reasoning, server-side blocks, and a history that moves between providers."""

import itertools
import json
import re

import pytest
import trio

from bareloop import (
    BareLoop,
    Image,
    Message,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    ToolResult,
    TurnCancelled,
    tool,
)
from bareloop.testing import Call, Raw, Say, Stall, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import (
    HI,
    PNG,
    WIRES,
    anthropic,
    body_for,
    chat,
    gemini,
    history_of,
    piece,
    responses,
    saved_and_loaded,
    weather,
)

PROVIDERS = [*WIRES, "mistral", "deepseek"]
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
PAUSED = Raw(anthropic({"type": "text", "text": "Searching."}, SEARCH, stop="pause_turn"))


async def cancel_at(loop, kind, prompt="hi"):
    with pytest.raises(TurnCancelled):
        async with loop.turn_stream(prompt) as events:
            async for event in events:
                if isinstance(event, kind):
                    loop.cancel()


async def replayed(provider, body):
    """What is sent of a reply after a save, a load, and a move to another port."""
    async with open_fault_server(Raw(body), "ok") as server, server.client(provider) as client:
        loop = BareLoop(client, tools=[weather])
        await loop.turn("hi")
    async with open_fault_server("ok", strict=False) as server, server.client(provider) as client:
        await BareLoop(client, history=saved_and_loaded(loop.history)).turn("again")
    return history_of(server.requests[0])[1:-1]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PROVIDERS, 2)))
async def test_switching_provider(first, second):
    """Between two rounds, after a cancel among tools, and after a cancel in a reply."""

    @tool
    async def switch() -> list:
        loop.client = other
        return ["switched", PNG]

    @tool
    async def stop() -> str:
        loop.cancel()
        await trio.sleep_forever()

    script = [
        Say("One.", Call("switch"), Call("weather"), reasoning="First thought."),
        Say(Call("weather"), Call("stop"), reasoning="Second thought."),
        Say("Half a", reasoning="Third thought.", then=Stall()),
    ]
    async with (
        open_fault_server(*script, default="Done.") as server,
        server.client(f"{first}:one") as one,
        server.client(second) as other,
    ):
        loop = BareLoop(one, tools=[switch, stop, weather])
        with pytest.raises(TurnCancelled):
            await loop.turn("hi")
        loop.client = one
        await cancel_at(loop, TextDelta, "go on")
        for loop.client in (other, one):
            assert (await loop.turn("and now?")).text == "Done."

    assert not server.violations
    for request, hidden in zip(server.requests[-2:], ("First", "Second"), strict=True):
        assert f"{hidden} thought".encode() not in request.body
        assert b"Third thought" not in request.body
        assert b"Half a" in request.body
        assert sum(len(message.tool_results) for message in request.messages) == 4
    if second in WIRES[1:]:
        sdks.validate(second, server.requests[-2].json)


def answered(*ids):
    calls = Message("assistant", [ToolCall(id, "weather") for id in ids])
    return calls, Message("tool", [ToolResult(id, f"result {n}") for n, id in enumerate(ids)])


@pytest.mark.parametrize(
    ("provider", "pattern"),
    [
        ("mistral", "[a-zA-Z0-9]{9}"),
        ("anthropic", r"[\w-]{1,64}"),
        ("openai", r"[\w-]{1,40}"),
        ("openai-responses", r"[\w-]{1,64}"),
    ],
)
async def test_call_ids_are_made_to_fit(provider, pattern):
    async def ids_for(*messages):
        text = json.dumps(await body_for(provider, HI, *messages))
        return re.findall(r'"(?:tool_call_id|tool_use_id|call_id)": "(.*?)"', text)

    awkward = answered("a.b", "a:b", "x" * 99 + "1", "x" * 99 + "2", "é", "abcDEF123")
    ids = await ids_for(*awkward)
    assert all(re.fullmatch(pattern, id, re.ASCII) for id in ids)
    assert len(set(ids)) == 6
    assert "abcDEF123" in ids
    assert await ids_for(*awkward) == ids
    # Even an id that equals another's replacement stays apart from it.
    assert len(set(await ids_for(*awkward, *answered(ids[0])))) == 7


async def test_a_provider_gets_its_own_odd_ids_back():
    [said, *_] = await replayed("openai-chat", chat(piece(0, "functions.weather:0", "weather")))
    assert said["tool_calls"][0]["id"] == "functions.weather:0"


async def test_a_user_after_results():
    history = HI, *answered("a"), HI, HI
    for provider, between in (("mistral", ["assistant"]), ("openai", [])):
        roles = [each["role"] for each in (await body_for(provider, *history))["messages"]]
        assert roles == ["user", "assistant", "tool", *between, "user", "user"]


async def test_gemini_is_told_to_skip_signatures_that_it_did_not_make():
    for provider in ("gemini", "openai-chat:gemini-3.8-flash"):
        body = await body_for(provider, HI, *answered("a"))
        assert "skip_thought_signature_validator" in json.dumps(body)


async def test_deepseek_gets_reasoning_content_on_every_message_except_for_r1():
    body = await body_for("deepseek", HI, *answered("a"))
    assert body["messages"][1]["reasoning_content"] == ""
    stream = chat({"reasoning_content": "Hm."}, {"content": "Yes."})
    assert (await replayed("deepseek:deepseek-v4", stream))[0]["reasoning_content"] == "Hm."
    assert "reasoning_content" not in (await replayed("together:DeepSeek-R1", stream))[0]


@pytest.mark.parametrize("wire", WIRES)
async def test_cancel_before_the_signature(wire):
    script = Say(reasoning="Unsigned.", then=Stall()), "ok"
    async with open_fault_server(*script) as server, server.client(wire) as client:
        loop = BareLoop(client)
        await cancel_at(loop, ReasoningDelta)
        await loop.turn("again")
    assert b"Unsigned" not in server.requests[1].body
    assert {message.role for message in server.requests[1].messages} == {"user"}


async def test_anthropic_blocks_go_back_exactly():
    signature = {"type": "signature_delta", "signature": "c2ln"}
    redacted, text = {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes."}
    unknown = {"type": "novelty", "body": ""}
    body = anthropic(
        [{"type": "thinking", "thinking": "", "signature": ""}, signature],
        redacted,
        {"type": "thinking", "thinking": "never signed"},
        {"type": "text", "text": " "},
        [unknown, *[{"type": "novelty_delta", "body": half} for half in "ab"]],
        text,
        {"type": "thinking", "thinking": "leads nowhere", "signature": "c2ln"},
    )
    [said] = await replayed("anthropic", body)
    thinking = {"type": "thinking", "thinking": "", "signature": "c2ln"}
    assert said["content"] == [thinking, redacted, {**unknown, "body": "ab"}, text]


async def test_gemini_signatures_stay_on_their_parts():
    last, code = {"text": "", "thoughtSignature": "c2ln"}, {"executableCode": {"code": "1"}}
    body = gemini({"text": "Hm.", "thought": True}, code, {"text": "Y"}, {"text": "es."}, {}, last)
    assert await replayed("gemini", body) == [
        {"role": "model", "parts": [code, {"text": "Yes."}, last]}
    ]


async def test_responses_items_go_back_with_their_reasoning_or_without_their_ids():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    named = {**call, "id": "fc_1", "namespace": "n"}
    said = await replayed("openai-responses", responses(thought, named, {**thought, "id": "rs_2"}))
    assert said[:2] == [thought, named]
    assert said[2]["type"] == "function_call_output"
    bare = {**thought, "encrypted_content": None}
    said = await replayed("openai-responses", responses(bare, {**call, "id": "fc_1"}))
    assert said[0] == call


async def test_reasoning_details_are_merged():
    def detail(kind, **fields):
        return {"type": f"reasoning.{kind}", "index": 0, "format": "anthropic-claude-v1", **fields}

    pieces = [
        detail("text", text="H", signature=""),
        detail("encrypted", data="x"),
        detail("text", text="m."),
        detail("text", signature="c2ln"),
        detail("text", text="never signed"),
    ]
    body = chat(*({"reasoning_details": [each]} for each in pieces), {"content": "Yes."})
    [said] = await replayed("openrouter", body)
    assert said["reasoning_details"] == [detail("text", text="Hm.", signature="c2ln"), pieces[1]]


async def test_reasoning_that_belongs_in_the_content():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    [said] = await replayed("mistral", chat({"content": [thinking]}, {"content": "Yes."}))
    assert said["content"] == [thinking, {"type": "text", "text": "Yes."}]
    [said] = await replayed("cerebras:zai-glm-4.7", chat({"reasoning": "Hm.", "content": "Yes."}))
    assert said == {"role": "assistant", "content": "<think>Hm.</think>Yes."}


async def test_another_model_or_address_gets_no_signature():
    async with open_fault_server(Say("Yes.", reasoning="Secret."), default="ok") as server:
        async with server.client("anthropic") as client:
            loop = BareLoop(client)
            await loop.turn("hi")
        for provider, path in (("anthropic:other", ""), ("anthropic", "/token-123")):
            async with server.client(provider, base_url=server.url + path) as loop.client:
                await loop.turn("again")
            assert b"Secret." not in server.requests[-1].body
    assert "token-123" not in loop.history[-1].origin


async def test_a_pause_continues_and_its_blocks_stay_paired():
    rest = Raw(anthropic(FOUND, {"type": "text", "text": "Found."}))
    async with open_fault_server(PAUSED, rest, "ok") as server, server.client("anthropic") as c:
        loop = BareLoop(c)
        assert (await loop.turn("hi")).text == "Found."
        await loop.turn("again")
    assert history_of(server.requests[1])[-1]["content"][-1] == SEARCH
    assert history_of(server.requests[2])[1]["content"][1:3] == [SEARCH, FOUND]


async def test_a_paused_reply_does_not_end_in_whitespace():
    paused = Raw(anthropic(SEARCH, FOUND, {"type": "text", "text": "So \n"}, stop="pause_turn"))
    async with open_fault_server(paused, "ok") as server, server.client("anthropic") as client:
        await BareLoop(client).turn("hi")
    assert history_of(server.requests[1])[-1]["content"][-1]["text"] == "So"


@pytest.mark.parametrize("prompt", ["never mind", None])
@pytest.mark.parametrize("wire", WIRES)
async def test_cancel_after_a_pause(wire, prompt):
    async def cancel(request):
        loop.cancel()
        return Stall()

    async with open_fault_server(PAUSED, cancel, "ok") as server:
        async with server.client("anthropic") as client:
            loop = BareLoop(client)
            with pytest.raises(TurnCancelled):
                await loop.turn("hi")
        async with server.client(wire) as loop.client:
            await loop.turn(prompt)
    last = server.requests[-1]
    resumed = wire == "anthropic" and prompt is None
    assert (b"srvtoolu_1" in last.body) == resumed
    assert last.messages[-1].role == ("assistant" if resumed else "user")


@pytest.mark.parametrize("wire", WIRES)
async def test_nothing_poisons_the_next_request(wire):
    @tool
    async def poison(kind: int):
        return [Image(PNG.data + bytes(6_000_000)), "\ud83d", "", Image(b"not an image")][kind]

    calls = [Call("poison", {"kind": kind}) for kind in range(4)]
    script = Say(" ", *calls, Call("no such tool!")), Say(" \n"), Say(reasoning="Only this.")
    async with open_fault_server(*script, "ok") as server, server.client(wire) as client:
        loop = BareLoop(client, tools=[poison])
        for prompt in ("a lone \udc00", "and?", "well?"):
            output = await loop.turn(prompt)
    assert output.text == "ok"
    assert len(server.requests[-1].body) < 10_000
