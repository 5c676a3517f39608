"""Every supported type, through schema, arguments, result and answer."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
import zoneinfo
from collections import abc
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, Self, TypeVar

import attrs
import jsonschema
import pydantic
import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType, TypedDict

from bareloop.tools.answers import answer_schema, parse_answer, partial_answer
from bareloop.tools.results import as_result
from tests.tools.helpers import bound, echo

T = TypeVar("T")
Color = enum.Enum("Color", {"RED": "red", "PAIR": (1, 2)})
Access = enum.Flag("Access", ["READ", "WRITE"])


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class Dates(Box[list[datetime.date]], Generic[T]):
    extra: T


@attrs.frozen
class Chain(Generic[T]):
    _item: T
    rest: "Chain[T] | None" = None


@dataclasses.dataclass
class Node:
    children: list[Self]


class Pair(NamedTuple, Generic[T]):
    left: T
    right: int = 0


class Entry(TypedDict, Generic[T]):
    item: T
    note: NotRequired[str]


class Parcel(pydantic.BaseModel):
    town: str = pydantic.Field(alias="Town")
    sent: datetime.date


Nest = TypeAliasType("Nest", "int | list[Nest]")
Many = TypeAliasType("Many", list[T], type_params=(T,))

TEXT = st.text(max_size=5)
WHOLE = st.integers()
SIMPLE = {
    str: TEXT | st.sampled_from(["7", "null", "[1]", "<think>a</think>", "```"]),
    int: WHOLE,
    float: st.floats(allow_nan=False, allow_infinity=False),
    bool: st.booleans(),
    bytes: TEXT.map(str.encode),
    bytearray: TEXT.map(lambda text: bytearray(text.encode())),
    complex: st.complex_numbers(allow_nan=False),
    decimal.Decimal: st.decimals(allow_nan=False),
    fractions.Fraction: st.fractions(),
    uuid.UUID: st.uuids(),
    pathlib.Path: TEXT.map(pathlib.Path),
    pathlib.PureWindowsPath: st.just(pathlib.PureWindowsPath("C:/a/b")),
    datetime.date: st.dates(),
    datetime.time: st.times(),
    datetime.datetime: st.datetimes(timezones=st.sampled_from([None, datetime.UTC])),
    datetime.timedelta: st.timedeltas(),
    datetime.timezone: st.integers(-700, 700).map(
        lambda n: datetime.timezone(datetime.timedelta(minutes=n))
    ),
    re.Pattern[str]: TEXT.map(re.escape).map(re.compile),
    ipaddress.IPv4Address: st.ip_addresses(v=4),
    ipaddress.IPv6Network: st.ip_addresses(v=6).map(ipaddress.ip_network),
    ipaddress.IPv4Interface: st.ip_addresses(v=4).map(ipaddress.ip_interface),
    Color: st.sampled_from(Color),
    Access: st.sampled_from([Access.READ, Access.READ | Access.WRITE]),
    Literal["1", 1, None]: st.sampled_from(["1", 1, None]),
    NewType("Id", int): WHOLE,
    int | str: WHOLE | WHOLE.map(str),
    Node: st.recursive(st.just([]).map(Node), lambda x: st.lists(x, max_size=2).map(Node)),
    Nest: st.recursive(WHOLE, lambda x: st.lists(x, max_size=2), max_leaves=4),
    Parcel: st.builds(Parcel, Town=TEXT, sent=st.dates()),
    frozenset[uuid.UUID]: st.frozensets(st.uuids(), max_size=2),
    set[tuple[int, str]]: st.sets(st.tuples(WHOLE, TEXT), max_size=2),
    collections.Counter[str]: TEXT.map(collections.Counter),
    dict[datetime.date, int]: st.dictionaries(st.dates(), WHOLE, max_size=2),
}
if "Europe/Paris" in zoneinfo.available_timezones():
    SIMPLE[zoneinfo.ZoneInfo] = st.just(zoneinfo.ZoneInfo("Europe/Paris"))

# Each makes a hint of a hint, and a value of a value.
HOLDERS = [
    (lambda t: t | None if isinstance(t, type) else t, lambda x: x),
    (lambda t: Annotated[t, "A note"], lambda x: x),
    (lambda t: list[t], lambda x: [x, x]),
    (lambda t: abc.Sequence[t], lambda x: [x]),
    (lambda t: Many[t], lambda x: [x]),
    (lambda t: tuple[t, ...], lambda x: (x,)),
    (lambda t: tuple[bool, t], lambda x: (True, x)),
    (lambda t: collections.deque[t], lambda x: collections.deque([x])),
    (lambda t: abc.Mapping[str, t], lambda x: {"k": x}),
    (lambda t: collections.OrderedDict[str, t], lambda x: collections.OrderedDict(k=x)),
    (lambda t: Box[t], Box),
    (lambda t: Dates[t], lambda x: Dates([datetime.date.min], x)),
    (lambda t: Chain[t], lambda x: Chain(x, Chain(x))),
    (lambda t: Pair[t], Pair),
    (lambda t: Entry[t], lambda x: {"item": x}),
]


@pytest.mark.parametrize("simple", SIMPLE, ids=str)
@settings(
    derandomize=True,
    database=None,
    max_examples=10,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_a_value_comes_back_as_it_was(simple, data):
    hint, value = simple, data.draw(SIMPLE[simple])
    for hold_hint, hold in data.draw(st.lists(st.sampled_from(HOLDERS), max_size=2)):
        hint, value = hold_hint(hint), hold(value)
    the_tool = echo(hint)
    text = trio.run(as_result, "id", {"x": value}, None).text
    arguments = json.loads(text)
    jsonschema.Draft202012Validator(the_tool.spec.parameters).validate(arguments)
    assert bound(the_tool, **arguments) == value
    assert type(bound(the_tool, **arguments)) is type(value)

    schema, written = answer_schema(hint), arguments["x"]
    answer = {"value": written} if schema.get("required") == ["value"] else written
    jsonschema.Draft202012Validator(schema).validate(answer)
    assert parse_answer(json.dumps(answer), hint) == value
    assert partial_answer(json.dumps(answer), hint) == written
