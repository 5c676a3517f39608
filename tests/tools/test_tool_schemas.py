"""From hints to schemas, and from a model's arguments back to values."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import attrs
import jsonschema
import pytest

from bareloop import BareLoop, ConfigError, Tool, ToolContext, tool
from bareloop.testing import Call, Say, ScriptedClient


class Color(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


@attrs.frozen
class Tree:
    size: Annotated[int, "How big"] = attrs.field(validator=attrs.validators.gt(0))
    branches: list[Tree] = attrs.Factory(list)


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Query(TypedDict):
    text: str
    near: NotRequired[Point | None]


async def call(the_tool, arguments):
    client = ScriptedClient(Say(Call(the_tool.name, arguments)), "done")
    return (await BareLoop(client, tools=[the_tool]).turn("go")).tool_results[0]


@pytest.mark.parametrize(
    ("hint", "good", "value", "bad"),
    [
        (str, "a", "a", 1),
        (int, 2.0, 2, 2.5),
        (int, 2, 2, True),
        (float, 2, 2.0, "two"),
        (bool, False, False, "no"),
        (Literal["a", 1], 1, 1, True),
        (Color, "red", Color.RED, "RED"),
        (Level, 1, Level.LOW, 2),
        (int | None, None, None, "one"),
        (int | str, "1", "1", []),
        (list[str], ["a"], ["a"], "abc"),
        (list, [1, "a"], [1, "a"], {}),
        (set[int], [1], {1}, ["one"]),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (tuple[int, ...], [1, 2], (1, 2), [1, None]),
        (dict[str, Color], {"k": "red"}, {"k": Color.RED}, {"k": 1}),
        (dict[int, str], {"-1": "a"}, {-1: "a"}, {"one": "a"}),
        (dict[Level | bool, int], {"1": 1}, {Level.LOW: 1}, {"2": 1}),
        (Annotated[int, {"not": "hashable"}], 1, 1, []),
        (dataclasses.InitVar[int], 1, 1, []),
        (dict[str, Any], {"k": [None]}, {"k": [None]}, []),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2), 20200102),
        (Point, {"x": 1}, Point(1.0), {"x": 1, "z": 2}),
        (Point | Tree, {"size": 1}, Tree(1), {}),
        (Tree, {"size": 2, "branches": [{"size": 1}]}, Tree(2, [Tree(1)]), {"size": "two"}),
        (Query, {"text": "a", "near": {"x": 1}}, {"text": "a", "near": Point(1.0)}, {}),
        (Query, {"text": "a"}, {"text": "a"}, {"text": "a", "near": 1}),
    ],
)
async def test_the_schema_and_the_arguments_agree(hint, good, value, bad):
    got = []

    async def take(x):
        got.append(x)

    take.__annotations__ = {"x": hint}
    take = tool(take)
    jsonschema.Draft202012Validator.check_schema(take.spec.parameters)
    judge = jsonschema.Draft202012Validator(take.spec.parameters)
    assert judge.is_valid({"x": good}) and not judge.is_valid({"x": bad})
    assert (await call(take, {"x": good})).outcome == "ok"
    assert (await call(take, {"x": bad})).text.startswith("Invalid arguments for take: x")
    assert got == [value] and type(got[0]) is type(value)


async def test_a_validators_complaint_reaches_the_model_with_its_place():
    @tool
    async def plant(tree: Tree): ...

    result = await call(plant, {"tree": {"size": 1, "branches": [{"size": 0}]}})
    assert "tree.branches[0]: 'size' must be > 0" in result.text


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city (str): Where to\n        look.\n    days: How long.",
        "Parameters\n----------\ncity : str\n    Where to\n    look.\ndays : int\n    How long.",
        ":param str city: Where to\n    look.\n:param days: How long.\n:type days: int",
    ],
)
def test_descriptions_come_from_docstrings_and_annotated(section):
    def forecast(city: str, context: ToolContext, days: Annotated[int, "In days"] = 3): ...

    forecast.__doc__ = f"The forecast.\n\n{section}"
    spec = tool(forecast).spec
    assert spec.description == "The forecast."
    assert spec.parameters["required"] == ["city"]
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where to look."},
        "days": {"type": "integer", "description": "In days", "default": 3},
    }


async def test_methods_partials_and_local_classes():
    class Unit(enum.Enum):
        M = "m"

    class Ruler:
        length = 5

        @tool
        async def decorated(self, extra: int = 1) -> Undefined:  # noqa: F821
            return self.length + extra

        def plain(self, unit: Unit, times: int):
            return f"{self.length * times} {unit.value}"

    assert (await call(Ruler().decorated, {"extra": None})).text == "6"
    assert await Ruler().decorated(2) == 7
    twice = tool(functools.partial(Ruler().plain, times=2))
    assert (await call(twice, {"unit": "m"})).text == "10 m"
    with pytest.raises(ConfigError, match="from an instance"):
        BareLoop(ScriptedClient(), tools=[Ruler.decorated])


async def test_a_tool_from_a_raw_schema():
    def echo(arguments, context: ToolContext):
        return [arguments, context.call.name]

    raw = Tool.from_schema("echo", "Echoes.", {"required": ["a-b"]}, echo)
    assert raw.spec.parameters == {"type": "object", "required": ["a-b"]}
    assert (await call(raw, {"a-b": 1})).text == '[{"a-b": 1}, "echo"]'
    assert "'a-b' is a required property" in (await call(raw, {})).text


def untyped(x): ...
def callback(x: list[Callable[[], None]]): ...
def pair_keys(x: dict[tuple[int, int], str]): ...
def unresolved(x: Nowhere): ...  # noqa: F821
def starred(**x: int): ...
async def fine(): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (untyped, {}, "untyped.x has no type hint"),
        (callback, {}, "callback.x has the hint .*Callable.*no JSON schema"),
        (pair_keys, {}, "no JSON schema"),
        (unresolved, {}, "unresolved.x.*Nowhere"),
        (starred, {}, "need names"),
        (generator, {}, "generator"),
        (lambda: 1, {}, "pass name="),
        (fine, {"on_cancel": "ignore"}, "on_cancel is"),
        (fine, {"on_cancel": "abandon"}, "async"),
        (fine, {"timeout": 0}, "timeout"),
    ],
)
def test_bad_tools(function, options, cause):
    with pytest.raises(ConfigError, match=cause):
        tool(function, **options)


@attrs.frozen
class Add:
    left: Add | Multiply | int
    op: Literal["add"]


@attrs.frozen
class Multiply:
    left: Add | Multiply | int
    op: Literal["multiply"]


def calculate(term: Add | Multiply):
    return type(term).__name__


@pytest.mark.parametrize(("leaf", "outcome"), [(1, "ok"), ("one", "error")])
async def test_a_deep_recursive_union_does_not_take_exponential_time(leaf, outcome):
    term = functools.reduce(lambda left, _: {"left": left, "op": "multiply"}, range(60), leaf)
    client = ScriptedClient(Say(Call("calculate", {"term": term})), "done")
    output = await BareLoop(client, tools=[calculate]).turn("go")
    assert output.tool_results[0].outcome == outcome


def test_the_callers_variables_do_not_shadow_a_functions_own_hints():
    Add = Multiply = str  # noqa: F841
    assert "$defs" in tool(calculate).spec.parameters
