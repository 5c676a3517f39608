"""Numbers as keys and as floats."""

import enum
import json
from typing import Literal

import jsonschema
import pytest

from tests.tools.helpers import bound, call, echo

Level = enum.IntEnum("Level", ["LOW"])


@pytest.mark.parametrize(
    ("key", "value"),
    [(int, -7), (float, 1e-07), (bool, True), (Level, Level.LOW), (Literal[1, "a"], 1)],
)
async def test_a_key_that_is_no_string_makes_the_round_trip(key, value):
    the_tool, sent = echo(dict[key, str] | None), json.loads(json.dumps({value: "a"}))
    [got] = bound(the_tool, x=sent)
    assert (got, type(got)) == (value, type(value))
    assert json.loads((await call(the_tool, {"x": sent})).text) == sent
    schema = jsonschema.Draft202012Validator(the_tool.spec.parameters)
    assert schema.is_valid({"x": sent}) and not schema.is_valid({"x": {"one": "a"}})


@pytest.mark.parametrize("sent", [{"one": "a"}, {"1.5": "a"}, {"1": "a", "1.0": "b"}])
async def test_keys_that_are_not_distinct_integers_are_refused(sent):
    assert (await call(echo(dict[int, str]), {"x": sent})).outcome == "error"


async def test_a_large_integer_is_never_rounded():
    assert (await call(echo(int), '{"x": 1e30}')).text == str(10**30)
    assert (await call(echo(int), '{"x": 9007199254740993.0}')).outcome == "error"
