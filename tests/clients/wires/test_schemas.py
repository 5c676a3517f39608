"""Tool schemas, bent to what each provider takes."""

import copy
import json

import jsonschema
import pytest

from bareloop import BareLoop, Message, Tool, ToolCall, ToolResult, ToolSpec, tool
from bareloop.testing import Call, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import HI, WIRES, body_for, check_deltas, send

TEXT = {"type": "string"}
NULLABLE = {"anyOf": [TEXT, {"type": "null"}]}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def strict(schema, name="t"):
    return ToolSpec(name, "", schema, strict=True)


def fields(count, kind, required=False):
    names = [f"p{n}" for n in range(count)]
    return record(*names * required, **dict.fromkeys(names, kind))


def declared(body):
    return [each.get("function", each) for each in body["tools"]]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_strict_tool(wire):
    name = {"type": "string", "maxLength": 9, "description": "Who."}
    schema = record("name", name=name, at={"$ref": "#/$defs/At"}) | {
        "$defs": {"At": record(x=TEXT)}
    }
    before = copy.deepcopy(schema)
    body = await body_for(wire, tools=(strict(schema), ToolSpec("lax", "", schema)))
    sdks.validate(wire, body)
    assert schema == before
    if wire == "gemini":
        assert body["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}
        return
    held, lax = declared(body)
    field = "input_schema" if wire == "anthropic" else "parameters"
    assert (held["strict"], lax.get("strict", False), lax[field]) == (True, False, schema)
    assert held[field]["properties"]["name"]["description"] == "Who. (maxLength: 9)"


async def test_the_null_that_a_strict_call_has_for_a_skipped_parameter():
    @tool(strict=True)
    async def typed(city: str = "Lima") -> str:
        return city

    script = Call("typed", {"city": None}), "Done."
    async with open_fault_server(*script) as server, server.client("openai-responses") as client:
        await BareLoop(client, tools=[typed]).turn("hi")
    assert server.requests[0].json["tools"][0]["strict"]
    assert server.requests[1].messages[-1].tool_results[0].text == "Lima"


def nested(depth):
    return record("a", a=nested(depth - 1)) if depth else TEXT


@pytest.mark.parametrize(
    ("schema", "openai", "claude"),
    [
        (record(a={"type": "object"}), False, False),
        (record(a={}), False, False),
        (record(a={"type": "array"}), False, False),
        (record(a={"$ref": "#"}), True, False),
        (record() | {"$defs": {"A": record(a={"$ref": "#/$defs/A"})}}, True, False),
        (nested(10), True, True),
        (nested(11), False, True),
        (record(a={"enum": list(range(1001))}), False, True),
        (fields(25, TEXT), True, False),
        (fields(17, NULLABLE, required=True), True, False),
    ],
)
async def test_a_tool_that_cannot_be_strict_is_still_offered(schema, openai, claude):
    for wire, wanted in ("openai-responses", openai), ("anthropic", claude):
        [sent] = declared(await body_for(wire, tools=(strict(schema),)))
        assert sent.get("strict", False) == wanted
        assert wanted or schema in sent.values() or schema["properties"]["a"] == {"type": "array"}


async def test_claude_s_limits_are_shared_by_the_answer_and_the_tools():
    tools = tuple(strict(fields(1, TEXT), f"t{n}") for n in range(22))
    for schema, count in (None, 20), (fields(20, TEXT), 4), (fields(25, TEXT), 20):
        body = await body_for("anthropic", tools=tools, output_schema=schema)
        assert ["strict" in t for t in body["tools"]] == [True] * count + [False] * (22 - count)
    assert "output_config" not in body
    assert "p24" in body["system"][0]["text"]


@pytest.mark.parametrize("model", ["anthropic", "openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    ("schema", "required", "good", "bad"),
    [
        (
            record(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [],
            [{"a": "x"}, {"b": "x"}],
            {"a": 1},
        ),
        (
            {"oneOf": [record("k", "a", k={"const": 1}, a=TEXT), record("k", k={"const": 2})]},
            ["k"],
            [{"k": 1, "a": "x"}, {"k": 2}],
            {"k": 3},
        ),
        (
            {
                "allOf": [{"$ref": "#/$defs/A"}, {"anyOf": [record("b", b=NULLABLE)]}],
                "$defs": {"A": record("a", a=TEXT) | {"allOf": [{"$ref": "#/$defs/A"}]}},
            },
            ["a", "b"],
            [{"a": "x", "b": None}],
            {"a": 1, "b": None},
        ),
    ],
)
async def test_a_union_at_the_root_becomes_one_object(model, schema, required, good, bad):
    [tool] = declared(await body_for(model, tools=(ToolSpec("t", "Does it.", schema),)))
    sent = tool.get("input_schema") or tool["parameters"]
    assert sent["required"] == required
    assert tool["description"].startswith("Does it.\nThe arguments must fit")
    validator = jsonschema.Draft202012Validator(sent)
    assert all(map(validator.is_valid, good))
    assert not validator.is_valid(bad)


ARRAY = {"type": "array"}
AWKWARD = [
    (record(a=ARRAY, b={"anyOf": [{"type": ["array", "null"]}]}), {"a": [1], "b": None}, {"a": 1}),
    (
        record(a={"additionalProperties": ARRAY | {"items": True}}),
        {"a": {"b": []}},
        {"a": {"b": 1}},
    ),
    (record(a=ARRAY | {"items": [TEXT], "additionalItems": False}), {"a": ["x"]}, {"a": ["x", 1]}),
    ({"$ref": "#/definitions/A", "definitions": {"A": record("a", a=ARRAY)}}, {"a": []}, {}),
    (record(a=TEXT) | {"not": {"required": ["b"]}}, {"a": "x"}, {"a": 1}),
    (
        {"anyOf": [record(a=TEXT), record(b={"$ref": "#/anyOf/0/properties/a"})]},
        {"b": "x"},
        {"b": 1},
    ),
    (record(**{"a/b": TEXT}, c={"$ref": "#/properties/a~1b"}), {"c": "x"}, {"c": 1}),
]


@pytest.mark.parametrize("wire", WIRES[:3])
@pytest.mark.parametrize(("schema", "good", "bad"), AWKWARD)
async def test_any_valid_schema_is_taken_and_keeps_its_meaning(wire, schema, good, bad):
    before = copy.deepcopy(schema)
    lax, _ = declared(await body_for(wire, tools=(ToolSpec("lax", "", schema), strict(schema))))
    validator = jsonschema.Draft202012Validator(lax.get("input_schema") or lax["parameters"])
    assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)
    assert schema == before


@pytest.mark.parametrize("wire", WIRES[:3])
async def test_a_strict_schema_keeps_what_guides_the_model(wire):
    schema = record(
        "to",
        to={"$ref": "#/$defs/Place", "description": "Where it ends."},
        unit=TEXT | {"default": "km", "deprecated": True, "pattern": "^(?!mi)"},
    ) | {"$defs": {"Place": record("name", name=TEXT)}}
    [sent] = declared(await body_for(wire, tools=(strict(schema),)))
    assert sent["strict"]
    for words in "Where it ends.", '(default: "km")', "(deprecated: true)", '(pattern: "^(?!mi)")':
        assert words in repr(sent)


ODD = record(
    "Sent<",
    **{"Sent<": TEXT, "Sent>": TEXT, "x" * 65: TEXT},
    rows=ARRAY | {"items": record(größe=TEXT)},
    labels={"type": "object"},
)
MEANT = {"Sent<": "Sent>", "Sent>": "b", "rows": [{"größe": "L"}], "labels": {"New York": 1}}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("model", ["anthropic", "openrouter:anthropic/claude-x"])
async def test_names_that_claude_refuses_are_changed_and_changed_back(model, stream):
    written = {}

    def call(request):
        [sent] = declared(request.json)
        schema = sent.get("input_schema") or sent["parameters"]
        (before, after, *_), shown = schema["properties"], schema["properties"]
        assert schema["required"] == [before]
        assert shown[after]["description"] == '(real name: "Sent>")'
        [size] = shown["rows"]["items"]["properties"]
        written.update({before: "Sent>", after: "b", "rows": [{size: "L"}]}, labels=MEANT["labels"])
        return Call("t", written)

    tools = (ToolSpec("t", "", ODD),)
    foreign = Message("assistant", [ToolCall("a", "t", json.dumps(MEANT))])
    history = [HI, foreign, Message("tool", [ToolResult("a", "ok")])]
    async with open_fault_server(call, "ok") as server, server.client(model) as client:
        reply, deltas = await send(client, *history, tools=tools, stream=stream)
        [made] = reply.message.tool_calls
        results = Message("tool", [ToolResult(made.id, "ok")])
        await send(client, *history, reply.message, results, tools=tools)
    assert json.loads(made.arguments) == MEANT
    if stream:
        check_deltas(reply, deltas)
    replayed = [c.arguments for m in server.requests[1].messages for c in m.tool_calls]
    assert list(map(json.loads, replayed)) == [written, written]


async def test_other_models_see_the_real_names():
    [sent] = declared(await body_for("openai-chat", tools=(ToolSpec("t", "", ODD),)))
    assert sent["parameters"] == ODD


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
LIST = {"type": "array", "maxItems": 1}


@pytest.mark.parametrize("wire", ["anthropic", "openai-chat"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            record(a={"$ref": "https://a.test/s#/definitions/A"})
            | {"$id": "https://a.test/s", "definitions": {"A": LIST}},
            [1],
            [1, 2],
        ),
        (record(a={"$ref": "#x"}) | {"definitions": {"A": {"$id": "#x", **LIST}}} | DRAFT_7, [], 1),
        (record(a={"$ref": "#x"}, **{"b c": {"$anchor": "x", **LIST}}), [], 1),
        (record(a={"$id": "Node", **record(next={"$ref": "Node"})}), {"next": {}}, {"next": 1}),
        (record(a={"$ref": "Root"}) | {"$id": "Root"}, {"a": {}}, {"a": 1}),
        (record(a={"minimum": 1, "exclusiveMinimum": True}) | DRAFT_4, 2, 1),
        (record(a={"maximum": 1, "exclusiveMaximum": False}) | DRAFT_4, 1, 2),
        (record(a={"type": "object", "unevaluatedProperties": LIST}), {"b": []}, {"b": 1}),
    ],
)
async def test_a_schema_of_any_draft_keeps_its_meaning_in_the_one_that_providers_read(
    wire, schema, good, bad
):
    offered = Tool.from_schema("t", "", schema, lambda arguments: "")
    async with open_fault_server("Hi.") as server, server.client(wire) as client:
        await BareLoop(client, tools=[offered]).turn("hi")
    [sent] = declared(server.requests[0].json)
    sent = sent.get("input_schema") or sent["parameters"]
    jsonschema.Draft202012Validator.check_schema(sent)
    assert all(
        ref.startswith(("#/$defs/", '#"')) for ref in json.dumps(sent).split('"$ref": "')[1:]
    )
    validator = jsonschema.Draft202012Validator(sent)
    assert validator.is_valid({"a": good}) and not validator.is_valid({"a": bad})
    assert json.dumps(sent).count('"array"') == json.dumps(sent).count('"items"')
