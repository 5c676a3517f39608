"""What is sent, judged by the strict server and by the official SDKs' types."""

import copy
import dataclasses
import gc
import json
import weakref
from typing import Any, Literal

import jsonschema
import pytest
from anthropic.types.beta import BetaThinkingConfigParam
from attrs import frozen
from pydantic import TypeAdapter, ValidationError

from bareloop import (
    BareLoop,
    ConfigError,
    Image,
    Message,
    ToolCall,
    ToolResult,
    ToolSpec,
    tool,
)
from bareloop.clients.presets import PRESETS
from bareloop.testing import Call, Say, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import HI, HISTORY, PNG, WIRES, body_for, send, weather

ROUND = (
    HI,
    Message("assistant", ["Looking.", ToolCall("a", "weather"), ToolCall("b", "weather")]),
    Message("tool", [ToolResult("a", ["fog", PNG]), ToolResult("b", "no such city", "error")]),
)


@frozen
class Place:
    name: str
    kind: Literal["town", "city", None] = None
    height: int = 0


@dataclasses.dataclass
class Trip:
    stops: list[Place]
    span: tuple[int, int] = (0, 0)


@dataclasses.dataclass
class Loose:
    notes: dict[str, Any]


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


@tool
async def camera() -> Image:
    return PNG


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"max_tokens": 99, "temperature": 0}, {"tool_choice": "required", "output_type": Trip}),
        ({"reasoning": "high"}, {"tool_choice": weather, "output_type": Trip}),
        ({"reasoning": 2048, "temperature": 0.5}, {}),
        ({"reasoning": False, "cache": False}, {"tool_choice": "none"}),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
async def test_the_sdks_accept_every_request(wire, settings, options, stream):
    script = Say("On it.", Call("weather"), Call("camera"), Call("lost"), reasoning="Hm.")
    async with (
        open_fault_server(script, default='{"stops": []}') as server,
        server.client(wire, **settings) as client,
    ):
        loop = BareLoop(client, system="Be brief.", tools=[weather, camera], stream=stream)
        await loop.turn(["Where?", PNG, Image(url="https://example.com/a.png")], **options)
        await loop.turn("And then?")
    assert len(server.requests) == 3
    for request in server.requests:
        body = sdks.without_extensions(request.json) if wire == "openai-chat" else request.json
        sdks.validate(wire, body)


@pytest.mark.parametrize("wire", WIRES)
async def test_the_sdks_refuse_a_mistake_at_any_depth(wire):
    body = await body_for(wire, *ROUND, tools=(weather.spec,), system="Be brief.")
    sdks.validate(wire, body)
    free_form = ("parameters", "input_schema", "parametersJsonSchema", "args", "response", "input")

    def objects(value, path=()):
        if isinstance(value, dict | list):
            yield from [path] * (isinstance(value, dict) and bool(path))
            for key in value if isinstance(value, dict) else range(len(value)):
                if key not in free_form or not path:
                    yield from objects(value[key], (*path, key))

    paths = list(objects(body))
    assert len(paths) >= 8
    for path in paths:
        broken = target = copy.deepcopy(body)
        for key in path:
            target = target[key]
        target["misspelt"] = 1
        with pytest.raises(ValidationError):
            sdks.validate(wire, broken)


@pytest.mark.parametrize("provider", PRESETS)
async def test_every_preset_runs_a_tool_turn(provider):
    script = Say(Call("weather"), Call("camera"), reasoning="Hm."), "Fog."
    async with open_fault_server(*script) as server, server.client(provider) as client:
        output = await BareLoop(client, tools=[weather, camera]).turn("hi")
    assert output.text == "Fog."
    header = PRESETS[provider].key_header
    assert server.requests[0].headers[header].removeprefix("Bearer ") == "test-key"


@pytest.mark.parametrize("wire", WIRES)
async def test_each_request_begins_with_the_bytes_of_the_last(wire):
    script = [Say(f"Round {n}.", Call("weather"), reasoning="Hm.") for n in range(3)]
    async with open_fault_server(*script, default="Fog.") as server, server.client(wire) as client:
        loop = BareLoop(client, system="Be brief.", tools=[weather])
        await loop.turn("hi", tool_choice="required")
        await loop.turn("again")
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        field = HISTORY.get(wire, "messages")
        history = json.dumps(before.json[field], separators=(",", ":")).encode()[:-1]
        prefix = before.body[: before.body.index(history) + len(history)]
        assert b"Be brief." in prefix
        assert b"Current weather" in prefix
        assert after.body.startswith(prefix)


async def test_anthropic_cache_markers():
    body = await body_for("anthropic", system="Be brief.")
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    off = await body_for("anthropic", system="Be brief.", settings={"cache": False})
    assert "cache_control" not in json.dumps(off)
    routed = await body_for("openrouter:anthropic/claude-x", system="Be brief.")
    assert routed["messages"][0]["content"][0]["cache_control"]


async def test_without_the_top_level_marker_the_last_block_has_one():
    settings = {"extra_body": {"cache_control": None}}
    for messages in (ROUND[:1], ROUND, (*ROUND, HI)):
        body = await body_for("anthropic", *messages, settings=settings)
        sdks.validate("anthropic", body)
        assert body["messages"][-1]["content"][-1].pop("cache_control") == {"type": "ephemeral"}
        assert "cache_control" not in json.dumps(body)


@pytest.mark.parametrize("wire", WIRES)
async def test_a_client_keeps_no_message_alive_nor_mistakes_one_for_another(wire):
    async with open_fault_server(default="ok") as server, server.client(wire) as client:
        for n in range(10):
            message, spec = Message("user", f"number {n}"), ToolSpec(f"tool{n}", "", {})
            await send(client, message, tools=(spec,))
            assert server.requests[-1].messages[0].text == f"number {n}"
            assert list(server.requests[-1].tools) == [f"tool{n}"]
            watches = weakref.ref(message), weakref.ref(spec)
            del message, spec
        gc.collect()
        assert [watch() for watch in watches] == [None, None]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_request_does_not_depend_on_those_before_it(wire):
    other = Message("assistant", [ToolCall("a", "camera")]), Message("tool", [ToolResult("a", "x")])
    async with open_fault_server(default="ok") as server, server.client(wire) as client:
        for messages in (ROUND, (HI, *other), (HI, *other, HI), (HI,), ROUND):
            await send(client, *messages)
            assert server.requests[-1].json == await body_for(wire, *messages)


async def test_one_result_after_different_calls():
    results = Message("tool", [ToolResult("a", "done")])
    async with open_fault_server(default="ok") as server, server.client("gemini") as client:
        for name in ("first", "second"):
            await send(client, HI, Message("assistant", [ToolCall("a", name)]), results)
            answer = server.requests[-1].json["contents"][-1]["parts"][0]
            assert answer["functionResponse"]["name"] == name


@pytest.mark.parametrize("provider", [*WIRES, "gemini:gemini-2-early", "mistral"])
async def test_a_result_s_image_and_failure_reach_the_model(provider):
    text = json.dumps(await body_for(provider, *ROUND))
    assert text.count("iVBORw0KGgo") == 1
    flag = {"anthropic": '"is_error": true', "gemini": '{"error": "no such city"}'}
    assert flag.get(provider, "no such city") in text


async def test_claude_gets_the_image_of_a_call_that_failed():
    failed = Message("tool", [ToolResult("a", [PNG], "error"), ToolResult("b", "fog")])
    result = (await body_for("anthropic", *ROUND[:2], failed))["messages"][2]["content"][0]
    assert [block["type"] for block in result["content"]] == ["text", "image"]
    assert "failed" in result["content"][0]["text"]


@pytest.mark.parametrize("provider", ["llamacpp", "lmstudio", "vllm", "together"])
async def test_prompts_left_unanswered_are_joined_for_chat_templates(provider):
    again = Message("user", "again")
    body = await body_for(provider, HI, again, Message("assistant", "Yes?"), HI)
    assert [each["role"] for each in body["messages"]] == ["user", "assistant", "user"]
    assert [part["text"] for part in body["messages"][0]["content"]] == ["hi", "again"]


async def test_older_gemini_gets_images_in_a_turn_of_their_own():
    body = await body_for("gemini:gemini-2-early", *ROUND)
    assert "inlineData" in body["contents"][3]["parts"][1]
    assert len((await body_for("gemini", *ROUND))["contents"]) == 3


@pytest.mark.parametrize(
    ("wire", "field", "forced", "named", "none"),
    [
        ("openai-chat", "tool_choice", '"required"', '"function": {"name": "weather"}', '"none"'),
        ("openai-responses", "tool_choice", '"required"', '"name": "weather"', '"none"'),
        ("anthropic", "tool_choice", '"any"', '"tool", "name": "weather"', '"none"'),
        ("gemini", "toolConfig", '"ANY"', '["weather"]', '"NONE"'),
    ],
)
async def test_tool_choice(wire, field, forced, named, none):
    for choice, wanted in (("required", forced), (weather.spec, named), ("none", none)):
        body = await body_for(wire, tools=(weather.spec,), tool_choice=choice)
        assert wanted in json.dumps(body[field])
    assert field not in await body_for(wire, tools=(weather.spec,))
    assert field not in await body_for(wire, tool_choice="none")


async def test_a_server_that_cannot_name_a_tool_is_offered_only_that_one():
    body = await body_for("llamacpp", tools=(camera.spec, weather.spec), tool_choice=weather.spec)
    assert [each["function"]["name"] for each in body["tools"]] == ["weather"]
    assert body["tool_choice"] == "required"


async def test_claude_is_given_a_stand_in_when_the_tools_are_gone():
    body = await body_for("anthropic", *ROUND)
    assert (len(body["tools"]), body["tool_choice"]) == (1, {"type": "none"})
    assert "tools" not in await body_for("anthropic")
    assert "tools" not in await body_for("openai-chat", *ROUND)


async def structured(provider, output_type, answer, tools=(weather,)):
    async with open_fault_server(answer) as server, server.client(provider) as client:
        output = await BareLoop(client, tools=tools).turn("hi", output_type=output_type)
    return output.value, server.requests[0]


async def test_a_strict_schema_makes_optional_fields_nullable():
    answer = {"stops": [{"name": "Lima", "kind": None, "height": None}], "span": None}
    value, request = await structured("openai-chat", Trip, json.dumps(answer))
    assert value == Trip([Place("Lima")])
    given = request.json["response_format"]["json_schema"]
    assert given["strict"] is True
    jsonschema.validate(answer, given["schema"])
    with pytest.raises(jsonschema.ValidationError, match="required"):
        jsonschema.validate({"stops": [{"name": "Lima"}], "span": None}, given["schema"])


async def test_claude_gets_an_enum_of_mixed_types_without_a_type():
    _, request = await structured("anthropic", Place, '{"name": "Lima"}')
    schema = request.json["output_config"]["format"]["schema"]
    assert schema["properties"]["kind"] == {"enum": ["town", "city", None]}


@pytest.mark.parametrize(
    ("provider", "output_type", "tools", "native", "told"),
    [
        ("openai-chat", Loose, True, '"strict": false', False),
        ("openai-responses", Tree, True, '"strict": true', False),
        ("anthropic", Trip, True, '"format": {"type": "json_schema"', False),
        ("anthropic", Tree, True, None, True),
        ("anthropic", Loose, True, None, True),
        ("anthropic:claude-early-4-20250514", Trip, True, None, True),
        ("gemini", Trip, True, "responseJsonSchema", False),
        ("gemini:gemini-2-early", Trip, False, "responseJsonSchema", False),
        ("gemini:gemini-2-early", Trip, True, None, True),
        ("llamacpp", Trip, False, "response_format", True),
        ("llamacpp", Trip, True, None, True),
        ("deepseek", Trip, False, None, True),
    ],
)
async def test_how_a_schema_is_given(provider, output_type, tools, native, told):
    field = dataclasses.fields(output_type)[0].name
    answer = json.dumps({field: {} if output_type is Loose else []})
    value, request = await structured(provider, output_type, answer, [weather] * tools)
    assert isinstance(value, output_type)
    text = json.dumps(request.json)
    assert native in text if native else "json_schema" not in text and "responseJson" not in text
    assert (field in (request.system or "")) == told


@pytest.mark.parametrize(
    ("provider", "reasoning", "wanted"),
    [
        ("openai", "low", '"reasoning_effort": "low"'),
        ("openai", 4000, '"reasoning_effort": "medium"'),
        ("openai-responses", True, '"reasoning": {"effort": "medium", "summary": "auto"}'),
        ("openrouter", 4000, '"reasoning": {"max_tokens": 4000}'),
        ("deepseek", False, '"thinking": {"type": "disabled"}'),
        ("vllm", False, '{"enable_thinking": false}'),
        ("anthropic:claude-opus-4-6", "max", '"output_config": {"effort": "max"}'),
        ("anthropic:claude-opus-4-6", 4000, '"budget_tokens": 4000'),
        ("anthropic:claude-opus-4-7", 4000, '{"type": "adaptive", "display": "summarized"}'),
        ("anthropic:claude-sonnet-5", 4000, '"output_config": {"effort": "medium"}'),
        ("anthropic:claude-haiku-4-5-20251001", "high", '"budget_tokens": 16384'),
        ("anthropic:claude-opus-4-5", "low", '"budget_tokens": 2048'),
        ("gemini:gemini-2-early", False, '"thinkingBudget": 0'),
        ("gemini:gemini-3.8-flash", "low", '"includeThoughts": true, "thinkingLevel": "LOW"'),
    ],
)
async def test_reasoning_setting(provider, reasoning, wanted):
    assert wanted in json.dumps(await body_for(provider, settings={"reasoning": reasoning}))


async def test_a_thinking_budget_gives_way_where_it_would_be_refused():
    options = {"settings": {"reasoning": 2000}, "tools": (weather.spec,)}
    assert "thinking" not in await body_for("anthropic", tool_choice="required", **options)
    assert "thinking" not in await body_for("anthropic", *ROUND, **options)
    assert "thinking" in await body_for("anthropic", *ROUND, HI, **options)


@pytest.mark.parametrize(
    ("model", "settings", "asked"),
    [
        ("claude-fable-5-1", {}, True),
        ("claude-opus-5-5", {"reasoning": "high"}, True),
        ("claude-haiku-5-5", {"reasoning": False}, False),
        ("claude-opus-5-5", {"extra_body": {"thinking": {"type": "adaptive"}}}, False),
        ("claude-opus-5", {"reasoning": "high"}, False),
        ("look-alike", {"reasoning": "high"}, False),
    ],
)
async def test_claude_may_drop_reasoning_whose_past_has_changed(model, settings, asked):
    async with (
        open_fault_server("ok") as server,
        server.client(f"anthropic:{model}", headers={"Anthropic-Beta": "a"}, **settings) as client,
    ):
        await send(client)
    [request] = server.requests
    thinking = request.json["thinking"]
    TypeAdapter(BetaThinkingConfigParam).validate_python(thinking)
    assert (thinking.get("block_binding") == {"prefix_mismatch_behavior": "drop_block"}) == asked
    assert (
        request.headers["anthropic-beta"] == "a" + ",thinking-binding-controls-2026-08-01" * asked
    )


async def test_extra_body_is_laid_over_the_request():
    extra = {"generationConfig": {"topK": 3, "temperature": None}, "tools": [{"googleSearch": {}}]}
    settings = {"extra_body": extra, "max_tokens": 9, "temperature": 1}
    body = await body_for("gemini", tools=(weather.spec,), settings=settings)
    assert body["generationConfig"] == {"maxOutputTokens": 9, "topK": 3}
    assert [list(each) for each in body["tools"]] == [["functionDeclarations"], ["googleSearch"]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reasoning": "lots"}, "reasoning is one of"),
        ({"reasoning": -1}, "reasoning is one of"),
        ({"reasoning": 100}, "at least 1024"),
        ({"reasoning": 4000, "max_tokens": 2000}, "below max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"extra_body": {"a": object()}}, "extra_body"),
        ({"extra_body": {"messages": []}}, "cannot set 'messages'"),
    ],
)
async def test_bad_settings(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        await body_for("anthropic", settings=settings)
