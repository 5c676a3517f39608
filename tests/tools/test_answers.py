"""Structured output: whole, among other text, and while it streams."""

import dataclasses
import json
from typing import Literal

import jsonschema
import pytest

from bareloop import BareLoop, ConfigError, TextDelta
from bareloop.testing import Say, ScriptedClient
from bareloop.tools.answers import partial_answer


@dataclasses.dataclass
class Bird:
    name: str


WREN = '{"name": "wren"}'
DRAFT = '{"name": "draft"}'
TREE = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/n"}]}}
TREE["$defs"] = {"n": {"type": "integer"}}


async def ask(output_type, *replies):
    client = ScriptedClient(*replies)
    return (await BareLoop(client).turn("go", output_type=output_type)).value, client.requests


@pytest.mark.parametrize(
    "text",
    [
        f"<think>Hm.</think>{WREN}",
        f"<think>```json\n{DRAFT}\n```</think>{WREN}",
        f"Perhaps {DRAFT}.</think>\n{WREN}",
        f"Here's the bird [1], in [0, 1) of {{cases}}: {WREN} Enjoy!",
        f'Not {{"kind": 1}}, but:\n```json\n{WREN}\n```\nThat is, {WREN}.',
        json.dumps(WREN),
        "{'name': 'wren',}",
    ],
)
async def test_the_one_fitting_value_is_the_answer(text):
    assert (await ask(Bird, text))[0] == Bird("wren")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{DRAFT} or {WREN}", "several"),
        ('{"name": "draft", "name": "wren"}', "two values"),
        (f"<think>{DRAFT}", "not JSON"),
        (f'{DRAFT} No: {{"name": "wr', "never closed"),
        (f'{{"birds": [{DRAFT}]}}', "unknown field"),
        pytest.param('{"a": ' * 50_000, "not JSON", id="deep"),
    ],
)
async def test_a_doubtful_answer_is_asked_for_again(text, reason):
    value, requests = await ask(Bird, text, WREN)
    assert value == Bird("wren") and reason in requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("output_type", "bare", "value", "bad"),
    [
        (list[Bird], f"[{WREN}]", [Bird("wren")], WREN),
        (Bird | int, WREN, Bird("wren"), "[]"),
        (Bird | None, "null", None, "1"),
        (int, "7", 7, "about 7"),
        (str, '"7"', "7", '{"value": "cut'),
        (Literal["yes", "no"], '"no"', "no", "maybe"),
        (TREE, "[1, [2]]", [1, [2]], '[["a"]]'),
    ],
)
async def test_other_types_are_wrapped_and_unwrapped(output_type, bare, value, bad):
    wrapped = f'{{"value": {bare}}}'
    for text in (wrapped, bare, f"So:\n```json\n{bare}\n```"):
        got, requests = await ask(output_type, bad, text)
        assert (got, len(requests)) == (value, 2)
    assert requests[0].output_schema["type"] == "object"
    jsonschema.validate(json.loads(wrapped), requests[0].output_schema)


async def test_a_string_needs_no_quotes_and_an_object_schema_no_wrapper():
    assert (await ask(Literal["yes", "no"], "<think>no</think>yes"))[0] == "yes"
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    value, requests = await ask(schema, "{}", '{"n": 1}')
    assert (value, requests[0].output_schema) == ({"n": 1}, schema)


@pytest.mark.parametrize(
    "output_type", ["json", Bird("wren"), [Bird], {"name": str}, {"type": "int"}]
)
async def test_what_is_no_type_is_refused(output_type):
    with pytest.raises(ConfigError, match="output_type"):
        await ask(output_type)


@pytest.mark.parametrize(
    ("text", "output_type", "data"),
    [
        ("", Bird, None),
        (f"<think>{DRAFT}", Bird, None),
        ('<think>Hm.</think>```json\n{"name": "wr', Bird, {"name": "wr"}),
        ('{"name": "a ', Bird, {"name": "a "}),
        ('{"a": [1, {"b": tr', None, {"a": [1, {}]}),
        ('{"a": 1.5, "b', None, {"a": 1.5}),
        ('{"a": "x\\ud83d\\ud', None, {"a": "x"}),
        ('{"val', list[str], None),
        ('{"value": ["a", "b', list[str], ["a", "b"]),
        ('["a", "b', list[str], ["a", "b"]),
        ('"wr', str, "wr"),
        pytest.param("[" * 50_000, None, None, id="deep"),
    ],
)
def test_the_json_so_far(text, output_type, data):
    assert partial_answer(text, output_type) == data


@pytest.mark.parametrize("indent", [None, 1])
def test_every_start_of_an_answer_has_its_json(indent):
    whole = {"a": 'é"\\ \n😀 </think>', "b": [-1.5e-9, None, {"c": True}, []], "d": {}}
    text = json.dumps(whole, indent=indent)
    seen = [partial_answer(text[:n], None) for n in range(1, len(text) + 1)]
    assert all(whole["a"].startswith(each.get("a", "")) for each in seen)
    assert [len(each) for each in seen] == sorted(map(len, seen)) and seen[-1] == whole


async def test_a_stream_gives_its_answer_so_far(autojump_clock):
    client = ScriptedClient(Say("<think>[1]</think>", '{"value": ["wr', 'en"]}', gap=1))
    async with BareLoop(client).turn_stream("go", output_type=list[str]) as events:
        seen = [events.partial() async for event in events if isinstance(event, TextDelta)]
    assert seen == [None, ["wr"], ["wren"]]
