"""Whatever pydantic declares is honoured, wherever it appears."""

import dataclasses
import datetime
import itertools
import json
import subprocess
import sys
from typing import Annotated, Any, Literal, TypedDict

import attrs
import pydantic
import pytest
from annotated_types import Gt
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, PlainSerializer

from bareloop import BareLoop, ConfigError, Suspend, tool
from bareloop.testing import Call, Say, ScriptedClient
from bareloop.tools.results import as_result
from tests.tools.helpers import bound, call, echo, result_of


class Parcel(BaseModel):
    town: str
    kilos: int = Field(gt=0)


class Strict(BaseModel, strict=True):
    n: int
    day: datetime.date


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Vague(BaseModel):
    note: str = ""


@attrs.frozen
class Point:
    x: Annotated[int, Field(ge=0)]


@dataclasses.dataclass
class Checked:
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def even(cls, n):
        assert n % 2 == 0
        return n


@pydantic.dataclasses.dataclass
class Label:
    text: str = Field(max_length=2)


LIMA = {"town": "Lima", "kilos": 2}
PARCEL = Parcel(**LIMA)
DAY = {"n": 1, "day": "2020-01-02"}


@pytest.mark.parametrize(
    ("hint", "good", "value", "bad"),
    [
        (Parcel, LIMA, PARCEL, {"town": "Lima", "kilos": 0}),
        (Parcel, json.dumps(LIMA), PARCEL, "Lima"),
        (dict[str, list[Parcel | None]], {"k": [LIMA]}, {"k": [PARCEL]}, {"k": [{}]}),
        (Vague | Parcel, LIMA, PARCEL, 1),
        (Vague, {"note": None}, Vague(), {"note": 1}),
        (Strict, DAY, Strict(n=1, day=datetime.date(2020, 1, 2)), {**DAY, "n": "1"}),
        (pydantic.StrictInt | None, 1, 1, "1"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}, Cat(), {}),
        (Dog, {"kind": "dog", "friends": "[]"}, Dog(kind="dog"), {"kind": "dog", "friends": [1]}),
        (list[Annotated[int, Gt(0)]], [1], [1], [0]),
        (Annotated[str, AfterValidator(str.upper)], "a", "A", 1),
        (pydantic.HttpUrl, "http://a.test", pydantic.HttpUrl("http://a.test"), "a"),
        (pydantic.RootModel[list[int]], [1], pydantic.RootModel[list[int]]([1]), ["a"]),
        (pydantic.JsonValue, [1], [1], ...),
        (Point, {"x": 1}, Point(1), {"x": -1}),
        (Annotated[list[Point], Field(min_length=1)], [{"x": 1}], [Point(1)], []),
        (Annotated[Point, pydantic.BeforeValidator(lambda x: {"x": x})], 1, Point(1), -1),
        (Checked, {"n": 2}, Checked(2), {"n": 1}),
        (Label, {"text": "a"}, Label("a"), {"text": "abc"}),
    ],
)
def test_parameters(hint, good, value, bad):
    the_tool = echo(hint)
    assert bound(the_tool, x=good) == value
    if bad is not ...:
        with pytest.raises(ValueError, match=r"^x"):
            bound(the_tool, x=bad)


async def test_a_model_as_a_parameter_and_as_the_answer():
    @tool
    def ship(parcel: Parcel):
        return parcel.town

    assert ship.spec.parameters["properties"]["parcel"]["properties"] == {
        "town": {"type": "string"},
        "kilos": {"type": "integer", "exclusiveMinimum": 0},
    }
    assert (await call(ship, {"parcel": LIMA})).text == "Lima"
    refused = await call(ship, {"parcel": {"town": "Lima", "kilos": 0}})
    assert "parcel.kilos: Input should be greater than 0" in refused.text
    client = ScriptedClient('{"town": "Lima"}', json.dumps(LIMA))
    assert (await BareLoop(client).turn("go", output_type=Parcel)).value == PARCEL


@pytest.mark.parametrize("decorate", [lambda function: function, pydantic.validate_call])
def test_field_as_the_default_of_a_parameter(decorate):
    @tool
    @decorate
    def send(
        to: str = Field(description="Who", validation_alias=AliasChoices("To", "recipient")),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        copies: Annotated[int, Field(le=3), AfterValidator(lambda n: n * 2)] = 1,
    ):
        return to, tags, copies

    assert send.spec.parameters["required"] == ["To"]
    assert send.spec.parameters["properties"]["To"] == {"type": "string", "description": "Who"}
    assert bound(send, To="a") == ("a", [], 1)
    assert bound(send, To="a", tags='["b"]', copies=None) == ("a", ["b"], 1)
    assert bound(send, recipient="a", copies=3) == ("a", [], 6)
    with pytest.raises(ValueError, match="copies"):
        bound(send, To="a", copies=4)


def test_a_default_is_validated_if_it_says_so():
    @tool
    def shout(word: Annotated[str, Field(validate_default=True), AfterValidator(str.upper)] = "a"):
        return word

    assert bound(shout) == "A"


async def test_a_model_that_holds_an_endless_iterator_or_a_strange_class():
    class Feed(BaseModel):
        items: Any

    assert (await result_of(Feed(items=Point(1)))).text == '{"items": {"x": 1}}'
    assert "more items" in (await as_result("id", Feed(items=itertools.count()), 50)).text


class Card(BaseModel):
    owner: str = Field(serialization_alias="Owner")
    pin: str = Field(exclude=True)


@pydantic.dataclasses.dataclass
class PydanticCard:
    Owner: str
    pin: str = Field(exclude=True)


@dataclasses.dataclass
class PlainCard:
    owner: Annotated[str, Field(alias="Owner")]
    pin: str = Field(exclude=True)


class DictCard(TypedDict):
    Owner: str
    pin: Annotated[str, Field(exclude=True)]


@pytest.mark.parametrize(
    "card", [Card(owner="a", pin="1234"), PydanticCard("a", "1234"), PlainCard("a", "1234")]
)
async def test_an_excluded_field_stays_out_of_a_result(card):
    assert (await result_of(card)).text == '{"Owner": "a"}'
    nested = await result_of({"k": iter([[card]])})
    assert nested.text == '{"k": [[{"Owner": "a"}]]}'


async def test_the_annotations_of_a_return_hint():
    @tool
    async def cards() -> list[DictCard] | None:
        return [{"Owner": "a", "pin": "1234"}]

    @tool
    def price() -> Annotated[float, PlainSerializer(lambda n: f"${n:.2f}")]:
        return 1.5

    assert (await call(cards, {})).text == '[{"Owner": "a"}]'
    assert (await call(price, {})).text == '"$1.50"'
    assert "1234" not in (await result_of([pydantic.SecretStr("1234")])).text


async def test_a_tool_with_such_a_return_hint_can_wait():
    @tool
    async def cards() -> list[DictCard] | Suspend:
        return Suspend()

    loop = BareLoop(ScriptedClient(Say(Call("cards", {}))), tools=[cards])
    assert [each.kind for each in (await loop.turn("go")).pending] == ["tool"]


def test_a_model_without_a_schema_is_refused():
    class Odd(BaseModel, arbitrary_types_allowed=True):
        lock: memoryview

    with pytest.raises(ConfigError, match=r"no JSON schema for echo\.x"):
        echo(Odd)


def test_pydantic_is_not_imported_for_a_user_who_has_none():
    program = """
import dataclasses, sys, trio, typing, annotated_types, bareloop
from bareloop.testing import Call, Say, ScriptedClient

@dataclasses.dataclass
class Box:
    n: typing.Annotated[int, annotated_types.Gt(0)]

def echo(box: Box) -> Box:
    return box

client = ScriptedClient(Say(Call("echo", {"box": {"n": 1}})), '{"n": 0}', '{"n": 2}')
output = trio.run(lambda: bareloop.BareLoop(client, tools=[echo]).turn("go", output_type=Box))
assert (output.tool_results[0].text, output.value) == ('{"n": 1}', Box(2))
assert {"pydantic", "jsonschema"}.isdisjoint(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_model_may_have_numbers_as_keys():
    the_tool = echo(pydantic.RootModel[dict[int, str]])
    assert bound(the_tool, x={"1": "a"}).root == {1: "a"}
    assert (await call(the_tool, {"x": {"1": "a"}})).text == '{"1": "a"}'


def test_a_default_inside_annotated():
    the_tool = echo(Annotated[int, Field(default=4)])
    assert the_tool.spec.parameters["required"] == []
    assert bound(the_tool) == 4


class Card(BaseModel):
    owner: str = "ann"
    pin: str = Field("hidden", exclude=True)


def holder(method, template):
    wallet = type("Wallet", (), {method: lambda self: template.format(self.cards)})()
    wallet.cards, wallet.count = [Card()], 123
    return wallet


@pytest.mark.parametrize(
    "value",
    [
        ValueError(Card()),
        holder("__str__", "Has {0[0]}"),
        holder("__str__", "Wallet({})"),
    ],
    ids=range(3),
)
async def test_the_text_of_what_holds_a_model_has_no_excluded_field(value):
    text = (await result_of(value)).text
    assert "ann" in text and "hidden" not in text


@pytest.mark.parametrize(
    ("hint", "bound"), [(str, {"gt": 0}), (list[int], {"le": 3}), (int | None, {"max_length": 2})]
)
def test_a_bound_that_cannot_apply_is_refused_when_the_tool_is_defined(hint, bound):
    with pytest.raises(ConfigError, match="cannot apply"):
        echo(Annotated[hint, pydantic.Field(**bound)])
