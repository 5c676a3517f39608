"""Kinds of function, docstrings, validators, and arguments that have one meaning."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import functools
import json
import numbers
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, TypedDict, Unpack

import attrs
import pytest
from attrs import validators

from bareloop import BareLoop, ConfigError, Tool, tool
from bareloop.testing import ScriptedClient
from tests.tools.helpers import bound, call, echo

if TYPE_CHECKING:
    from fractions import Fraction

    from bareloop import ToolContext
    from bareloop import ToolContext as Context


@tool
def read_file(path: str, lines: int = 0, raw: bool = True, zoom: float = 1.0):
    return path, lines, raw, zoom


def test_quoted_values_are_read_and_fitting_ones_left():
    assert bound(read_file, path="7", lines="3", raw="false", zoom="1.5") == ("7", 3, False, 1.5)


@pytest.mark.parametrize(
    ("hint", "sent", "value"),
    [
        (list[int], '["1", 2]', [1, 2]),
        (dict[str, bool], "{'a': 'True'}", {"a": True}),
        (int | None, "null", None),
        (str | None, "null", "null"),
        (int | str, "1", "1"),
        (datetime.time | None, "null", None),
        (decimal.Decimal | float, 1.5, 1.5),
        (dict[int, int], {"1": "2"}, {1: 2}),
        (list[int] | list[str], ["1"], ["1"]),
        (enum.IntEnum("Level", ["LOW"]), "1", 1),
        (int, '"3.0"', 3),
        (int, "+3", 3),
        (list[float], [".5", "-.5", "+1.5"], [0.5, -0.5, 1.5]),
        (list[numbers.Real], [1, "1.5"], [1, 1.5]),
        (decimal.Decimal, 19.99, decimal.Decimal("19.99")),
        (datetime.time, "07:30:00", datetime.time(7, 30)),
    ],
)
def test_values_with_one_reading(hint, sent, value):
    assert bound(echo(hint), x=sent) == value


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        *[(int, x) for x in ("3.7", "007", "1,000", "", "true", "3.00000000000000000001")],
        *[(int, x) for x in ("+007", "+-3", ".5")],
        *[(float, x) for x in ("nan", "1e999", 10**400)],
        *[(bool, x) for x in ("yes", 1, "0")],
        (list[int], "[1, 2"),
        (tuple[int, str] | tuple[str, int], '["1", "2"]'),
        (datetime.time, "dawn"),
        (datetime.timedelta, "P1M"),
        (re.Pattern, "("),
        (set, [[1]]),
    ],
    ids=lambda x: str(x)[:20],
)
def test_doubtful_values_stay_errors(hint, sent):
    with pytest.raises(ValueError, match=r"^x"):
        bound(echo(hint), x=sent)


async def test_hints_that_are_imported_only_for_type_checkers():
    @tool
    def half(of: Fraction, context: ToolContext):
        return f"{context.call.name}: {of / 2}"

    def raw(context: Context | None, arguments: NoToolContext):  # noqa: F821
        return context.call.name, arguments

    assert list(half.spec.parameters["properties"]) == ["of"]
    assert (await call(half, {"of": "1/2"})).text == "half: 1/4"
    assert (await call(Tool.from_schema("raw", "", {}, raw), {})).text == '["raw", {}]'


class Options(TypedDict):
    n: int


class Shop:
    base = 1

    @tool
    @classmethod
    def outer(cls, n: int):
        return cls.base + n

    @classmethod
    @tool
    def inner(cls, n: int):
        return cls.base + n

    @tool
    @staticmethod
    def static(n: int):
        return n + 1

    async def __call__(self, n: int):
        return n + 1

    @functools.singledispatchmethod
    def by_type(self, n: int | str): ...

    @by_type.register
    def _(self, n: int):
        return n + 1


@functools.singledispatch
def by_type(n: int | str): ...


by_type.register(int, lambda n: n + 1)


def by_position(m: int = 1, n: int = 0, /):
    return m + n


def with_spare(n: int, *args, **kwargs):
    return n + 1


def unpacked(**options: Unpack[Options]):
    return options["n"] + 1


@pytest.mark.parametrize(
    "function",
    [
        *[Shop.outer, Shop().outer, Shop.inner, Shop.static, Shop(), functools.partial(Shop())],
        *[by_position, with_spare, unpacked, functools.cache(with_spare)],
        *[by_type, Shop().by_type],
    ],
)
async def test_kinds_of_function(function):
    (the_tool,) = BareLoop(ScriptedClient(), tools=[function]).tools
    assert (await call(the_tool, {"n": 2})).text == "3"


async def test_a_generator_whose_items_are_its_result():
    @tool
    def count(n: int) -> Iterator[int]:
        yield from range(n)

    assert (await call(count, {"n": 2})).text == "[0, 1]"


def test_strict_and_a_tool_that_someone_else_runs():
    elsewhere = Tool.from_schema("ask", "", {"required": ["q"]}, None, strict=True)
    assert elsewhere.spec.strict and tool(with_spare, strict=True).spec.strict
    assert elsewhere.function is None and not read_file.spec.strict
    with pytest.raises(ValueError, match="required"):
        elsewhere.bind({}, None)


@dataclasses.dataclass
class Mutable:
    seed: dataclasses.InitVar[int]
    shared: ClassVar[Unknown]  # noqa: F821


@attrs.define(init=False)
class Unmakeable:
    n: int

    def __init__(self, other): ...


@pytest.mark.parametrize(
    "hint",
    [
        set[list[int]],
        frozenset[Mutable],
        set[dataclasses.make_dataclass("Frozen", [("items", list[int])], frozen=True)],
        set[tuple[NamedTuple("Row", [("cells", dict[str, int])]), ...]],
        Unmakeable,
        enum.Enum("Empty", []),
        type[int],
        [int],
        range,
    ],
)
def test_a_hint_that_can_never_work_is_refused(hint):
    with pytest.raises(ConfigError, match=r"echo\.x"):
        echo(hint)


def test_an_init_var_is_a_field():
    assert echo(Mutable).spec.parameters["properties"]["x"]["required"] == ["seed"]


def test_the_bounds_of_attrs_validators_reach_the_schema():
    @attrs.frozen
    class Order:
        n: int = attrs.field(validator=[validators.gt(0), validators.le(9)])
        code: str | None = attrs.field(validator=validators.optional(validators.matches_re("a|b")))
        size: str = attrs.field(validator=validators.in_(["S", "M"]))
        tags: list[str] = attrs.field(
            validator=validators.deep_iterable(validators.min_len(1), validators.max_len(2))
        )
        free: int = attrs.field(validator=validators.not_(validators.gt(0)))

    assert echo(Order).spec.parameters["properties"]["x"]["properties"] == {
        "n": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9},
        "code": {"anyOf": [{"type": "string", "pattern": "^(?:a|b)$"}, {"type": "null"}]},
        "size": {"type": "string", "enum": ["S", "M"]},
        "tags": {"type": "array", "items": {"type": "string", "minLength": 1}, "maxItems": 2},
        "free": {"type": "integer"},
    }


def refuse(n):
    raise TypeError("not that")


def insist(n):
    assert n > 1


@pytest.mark.parametrize(
    ("check", "bug"),
    [
        (lambda n: undefined, NameError),  # noqa: F821
        (lambda n: n.upper(), AttributeError),
        (lambda n: len(n), TypeError),
        (lambda n: {}["typo"], KeyError),
        (lambda n: {}[n], KeyError),
        (lambda n: int("x"), None),
        (refuse, TypeError),
        (insist, None),
    ],
)
async def test_a_validators_bug_is_raised_and_its_refusal_sent(check, bug):
    @dataclasses.dataclass
    class Box:
        n: int

        def __post_init__(self):
            check(self.n)

    the_tool, arguments = echo(list[Box | None]), {"x": [{"n": 1}]}
    if bug is None:
        assert (await call(the_tool, arguments)).text.startswith("Invalid arguments")
        return
    with pytest.raises(bug):
        await call(the_tool, arguments)
    with pytest.raises(bug):
        await BareLoop(ScriptedClient('{"n": 1}')).turn("go", output_type=Box)


@pytest.mark.parametrize(
    ("section", "x", "rest"),
    [
        ("Args:\n    x: Across.\n\n        In metres.", "Across. In metres.", ""),
        ("Args:\n    x: Across,\n    in metres.", "Across, in metres.", ""),
        ("Args:\n    - x: Across.", "Across.", ""),
        (
            "Args:\nx: Across.\n\nReturns:\n    x: Not this.",
            "Across.",
            "Returns:\n    x: Not this.",
        ),
        ("## Arguments\n\n* `x` - Across.", "Across.", ""),
        ("Args:\n    x (int, in metres): Across.", "Across. (int, in metres)", ""),
        ("Args:\n    x: Across.\n    z: Gone.", "Across.", "Args:\n    z: Gone."),
        ("Args:\n    x: Across.\n\nBeware.", "Across.", "Beware."),
        ("Args:\n    All in metres.", None, "Args:\n    All in metres."),
        ("Parameters\n----------\nx, y : int\n    In metres.", "In metres.", ""),
        (
            "Parameters\n---\nx : {1, 2}\n    Across.\nBeware.",
            "Across. ({1, 2})",
            "Parameters\n---\nBeware.",
        ),
        (":param x: Across.\n\n    More.\n:param z: Gone.", "Across. More.", ":param z: Gone."),
    ],
)
def test_docstring_text_is_moved_and_never_lost(section, x, rest):
    def move(x: int, y: int): ...

    move.__doc__ = f"Move.\n\n{section}"
    spec = tool(move).spec
    assert spec.parameters["properties"]["x"].get("description") == x
    assert spec.description == f"Move.\n\n{rest}".strip()


def test_a_docstrings_note_is_kept_beside_an_annotated_one():
    @tool
    def move(x: Annotated[int, "Across"]):
        """:param x: In metres."""

    assert re.search("In metres.*Across", json.dumps(move.spec.parameters))


async def test_two_keys_that_mean_the_same_are_refused():
    sent = {"2020-01-02": 1, "20200102": 2}
    assert "mean the same" in (await call(echo(dict[datetime.date, int]), {"x": sent})).text


async def test_a_large_integer_is_never_rounded():
    assert (await call(echo(int), '{"x": 1e30}')).text == str(10**30)
    assert (await call(echo(int), '{"x": 9007199254740993.0}')).outcome == "error"


def test_a_quoted_null_leaves_out_a_field_that_cannot_take_it():
    @tool
    def search(limit: int = 5, text: str = ""):
        return limit, text

    raw = Tool.from_schema("search", "", search.spec.parameters, lambda arguments: arguments)
    assert bound(search, limit="null", text="null") == (5, "null")
    assert bound(raw, limit="null", text="null") == {"text": "null"}
    with pytest.raises(ValueError, match="expected an integer"):
        bound(echo(int), x="null")


@attrs.frozen
class Cat:
    kind: Literal["cat"]
    age: int


@attrs.frozen
class Wine:
    kind: Literal["wine"]
    age: str


async def test_a_guard_sees_the_values_that_the_tool_gets():
    seen = []

    async def approve(call):
        seen.append(json.loads(call.arguments))
        return True

    sent = [{"kind": "cat", "age": "3"}, {"kind": "wine", "age": "3"}]
    result = await call(echo(list[Cat | Wine]), {"x": sent}, approve=approve)
    assert seen == [{"x": json.loads(result.text)}]
    assert [each["age"] for each in seen[0]["x"]] == [3, "3"]


def test_an_error_quotes_a_value_whole_or_not_at_all():
    with pytest.raises(ValueError, match=r"got a long string$"):
        bound(echo(int), x="sk-" + "a" * 200)
