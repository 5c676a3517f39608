"""Tool schemas, bent to what each provider takes."""

import copy

import jsonschema
import pytest

from bareloop import BareLoop, ToolSpec, tool
from bareloop.testing import Call, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import WIRES, body_for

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
        assert wanted or schema in sent.values()


async def test_claude_s_limits_are_shared_by_the_answer_and_the_tools():
    tools = tuple(strict(fields(1, TEXT), f"t{n}") for n in range(22))
    for schema, count in (None, 20), (fields(20, TEXT), 4), (fields(25, TEXT), 20):
        body = await body_for("anthropic", tools=tools, output_schema=schema)
        assert ["strict" in t for t in body["tools"]] == [True] * count + [False] * (22 - count)
    assert "output_config" not in body
    assert "p24" in body["system"][0]["text"]


@pytest.mark.parametrize("model", ["anthropic", "openrouter:anthropic/claude-x"])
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
