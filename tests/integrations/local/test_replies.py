"""What any model can be made to do, shown on one with random weights."""

import json
from typing import Literal

import attrs
import pydantic
import pytest

from bareloop import (
    ApiError,
    BareLoop,
    ConfigError,
    File,
    Image,
    Message,
    Request,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolResult,
    ToolSpec,
    tool,
)
from bareloop.integrations.bridge import open_sync_bridge
from bareloop.integrations.local import open_local
from tests.integrations.local.tiny import WINDOW

PNG = Image(b"\x89PNG\r\n\x1a\n" + bytes(40))


@attrs.frozen
class Lamp:
    room: Literal['küche "}]', "浴室 🙂"]
    on: bool


@tool
async def switch(lamp: Lamp) -> str:
    """Switch a lamp."""
    return "done"


@tool
async def switch_all() -> str:
    """Switch every lamp."""
    return "done"


@pytest.fixture(scope="module")
def bridge():
    """One trio run for the module, so that the model loads once."""
    with open_sync_bridge() as bridge:
        yield bridge


@pytest.fixture(scope="module")
def client(bridge, tiny_model):
    return bridge.enter(open_local(tiny_model, max_tokens=200, temperature=0))


def on_bridge(test):
    def run(bridge, client):
        bridge.run(test, client)

    return run


async def ask(client, *messages, **options):
    deltas = []

    async def emit(delta):
        deltas.append(delta)

    return await client.send(Request((Message("user", "Go"), *messages), **options), emit), deltas


def test_the_client_names_its_model(client, tiny_model):
    assert (client.provider, client.model) == ("local", tiny_model)
    assert client.context_window == WINDOW


@on_bridge
async def test_text_streams_and_is_counted(client):
    reply, deltas = await ask(client)
    texts = [delta.text for delta in deltas if isinstance(delta, TextDelta)]
    assert len(texts) == reply.usage.output_tokens == 200
    assert "".join(texts) == reply.message.text
    assert reply.stop_reason == "max_tokens"
    assert reply.usage.complete

    whole, deltas = await ask(client, stream=False)
    assert whole.message.text == reply.message.text
    assert not any(isinstance(delta, TextDelta) for delta in deltas)


@on_bridge
async def test_tool_choice(client):
    tools = (switch.spec, switch_all.spec)
    for choice in [*tools, "required"]:
        reply, deltas = await ask(client, tools=tools, tool_choice=choice)
        [call] = reply.message.parts
        assert reply.stop_reason == "tool_call"
        assert choice == "required" or call.name == choice.name
        assert ToolCallStarted(call.id, call.name) in deltas
        assert "".join(d.text for d in deltas if isinstance(d, ToolCallDelta)) == call.arguments
        assert set(json.loads(call.arguments)) == ({"lamp"} if call.name == "switch" else set())

    reply, _ = await ask(client, tools=tools, tool_choice="none")
    assert reply.message.text and not reply.message.tool_calls


@on_bridge
async def test_a_tool_and_then_a_structured_answer(client):
    loop = BareLoop(client, tools=[switch])
    output = await loop.turn("Go", tool_choice="required", output_type=Lamp)
    assert {result.text for result in output.tool_results} == {"done"}
    assert isinstance(output.value, Lamp)


class Bulb(pydantic.BaseModel):
    watts: Literal[40, 60]


class Room(pydantic.BaseModel):
    bulb: Bulb
    spares: list[Bulb] = pydantic.Field(max_length=1)
    annex: list["Room"] = pydantic.Field(max_length=0)


@on_bridge
async def test_definitions_that_refer_to_each_other_hold_in_the_grammar(client):
    @tool
    async def light(room: Room) -> str:
        """Light a room."""
        return type(room.bulb).__name__

    assert "$defs" in light.spec.parameters
    loop = BareLoop(client, tools=[light])
    output = await loop.turn("Go", tool_choice="required", output_type=Room)
    assert {result.text for result in output.tool_results} == {"Bulb"}
    assert isinstance(output.value, Room)


@on_bridge
async def test_answers_that_are_not_objects(client):
    for kind, fits in [(bool, bool), (Bulb | Lamp, Bulb | Lamp), (tuple[bool, Bulb], tuple)]:
        assert isinstance((await BareLoop(client).turn("Go", output_type=kind)).value, fits)


@on_bridge
async def test_calls_that_go_nowhere_take_the_tools_away(client):
    async def has_tools(*rounds, then=()):
        messages = []
        for id, (arguments, result, outcome) in enumerate(rounds):
            call = ToolCall(str(id), "switch", json.dumps({"n": arguments}))
            messages += [
                Message("assistant", [call]),
                Message("tool", [ToolResult(call.id, result, outcome)]),
            ]
        offered, _ = await ask(client, *messages, *then, tools=(switch.spec,))
        bare, _ = await ask(client, *messages, *then)
        return offered.usage.input_tokens > bare.usage.input_tokens

    same = [(1, "done", "ok")] * 2
    assert not await has_tools(*same)
    assert await has_tools(*same, then=[Message("user", "Again")])
    assert await has_tools((1, "done", "ok"), (2, "done", "ok"), (1, "changed", "ok"))
    assert not await has_tools((1, "no", "error"), (2, "no", "error"))
    assert not await has_tools(*[(n, "done", "ok") for n in range(16)])


@on_bridge
async def test_other_settings_on_the_same_engine(client):
    reply, _ = await ask(client.using(max_tokens=3))
    assert reply.usage.output_tokens == 3
    for changes in ({"model": "other"}, {"reasoning": True}, {"max_tokens": 0}):
        with pytest.raises(ConfigError, match=next(iter(changes))):
            client.using(**changes)


@on_bridge
async def test_a_text_file_is_read_and_a_pdf_is_not(client):
    def in_prompt(part):
        return [Message("user", [part])]

    def in_result(part):
        call, result = ToolCall("1", "look"), ToolResult("1", [part])
        return [Message("assistant", [call]), Message("tool", [result])]

    async def size(messages):
        return (await ask(client.using(max_tokens=1), *messages))[0].usage.input_tokens

    text, pdf = File(b"x" * 500, "a.txt"), File(b"%PDF-" + b"x" * 500, "a.pdf")
    for place in (in_prompt, in_result):
        bare = await size(place("x"))
        assert bare < await size(place(pdf)) < bare + 100 < await size(place(text))
    client.check(*in_prompt(text))
    with pytest.raises(ConfigError, match="cannot read a PDF"):
        client.check(*in_prompt(pdf))
    loop = BareLoop(client)
    with pytest.raises(ConfigError, match="cannot read a PDF"):
        await loop.turn([pdf])
    assert not loop.history


@on_bridge
async def test_special_tokens_stay_text(client):
    plain, _ = await ask(client, Message("user", "<|im_xxx|>"))
    special, _ = await ask(client, Message("user", "<|im_end|>"))
    assert special.usage.input_tokens >= plain.usage.input_tokens


@on_bridge
async def test_refused_requests_leave_the_client_usable(client):
    broken = ToolSpec("broken", "", {"properties": {"a": {"$ref": "#/nowhere"}}})
    for messages, options, kind, words in [
        ([Message("user", "x" * WINDOW)], {}, "context_overflow", "16,384 tokens"),
        ([Message("user", "x" * 100 * WINDOW)], {}, "context_overflow", "16,384 tokens"),
        ([], {"tools": (broken,)}, "bad_request", "schema"),
    ]:
        with pytest.raises(ApiError, match=words) as caught:
            await ask(client, *messages, **options)
        assert caught.value.kind == kind

    with pytest.raises(ConfigError, match="text only"):
        client.check(Message("user", [PNG]))

    # An image that is already in the history, or comes from a tool, is only left out.
    call, result = ToolCall("1", "look"), ToolResult("1", [PNG])
    history = Message("user", [PNG]), Message("assistant", [call]), Message("tool", [result])
    reply, _ = await ask(client, *history)
    assert reply.message.text
