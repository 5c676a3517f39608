"""Arguments against a schema that someone wrote by hand."""

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bareloop import Tool
from tests.tools.helpers import bound, call


def raw(schema, **root):
    whole = {"properties": {"x": schema}, "required": ["x"], **root}
    return Tool.from_schema("raw", "", whole, lambda arguments: arguments["x"])


async def test_invalid_arguments_never_reach_approval():
    async def approve(call):
        pytest.fail("approval was asked")

    result = await call(raw({"items": {"maximum": 3}}), {"x": [4]}, approve=approve)
    assert "x[0]: expected at most 3, got 4" in result.text


def test_quoted_values_are_read_and_null_means_left_out():
    fields = {"a": {"$ref": "#/$defs/n"}, "b": {"type": ["integer", "string"]}, "c": {"enum": [1]}}
    the_tool = raw({"type": "object", "properties": fields}, **{"$defs": {"n": {"type": "number"}}})
    assert bound(the_tool, x='{"a": "1.5", "b": "2", "c": null}') == {"a": 1.5, "b": "2"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "int", "required": True, "minimum": "5", "enum": "a", "format": "email"}, 1),
        ({"type": "string", "nullable": True}, None),
        ({"$ref": "other.json#/a"}, 1),
        ({"$ref": "#/properties/x"}, 1),
        ({"not": {"$ref": "#/nowhere"}}, 1),
        ({"oneOf": [{"format": "date"}, {"format": "email"}]}, "a"),
        ({"if": {"format": "date"}, "then": False}, "a"),
        ({"pattern": r"^\p{L}+$"}, "é"),
        ({"pattern": "^[[:alpha:]]+$"}, "a"),
        ({"pattern": "^(a+)+$"}, "a" * 99 + "b"),
        ({"multipleOf": 0.01}, 19.99),
        ({"multipleOf": 0}, 1),
        ({"minimum": 1, "exclusiveMinimum": False}, 1),
        ("string", 1),
    ],
)
def test_what_cannot_be_judged_refuses_nothing(schema, value):
    assert bound(raw(schema), x=value) == value


WORDS = st.sampled_from(["a", "b", "ab"])
SMALL = st.integers(0, 3)
JSON = st.recursive(
    st.none() | st.booleans() | SMALL | st.just(1.5) | WORDS,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(WORDS, x.filter(lambda v: v is not None)),
    max_leaves=4,
)
KINDS = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])


def one_of_keys(keys, values):
    return st.dictionaries(st.sampled_from(keys.split()), values, min_size=1, max_size=2)


SCHEMAS = st.recursive(
    one_of_keys("type", KINDS)
    | one_of_keys("minimum exclusiveMaximum minLength maxItems minProperties", SMALL)
    | one_of_keys("const", JSON)
    | one_of_keys("pattern", WORDS)
    | one_of_keys("required", st.lists(WORDS, unique=True))
    | st.sampled_from([True, False, {"uniqueItems": True}, {"multipleOf": 2}]),
    lambda x: (
        one_of_keys("items additionalProperties not propertyNames", x)
        | one_of_keys("allOf anyOf oneOf prefixItems", st.lists(x, min_size=1, max_size=2))
        | one_of_keys("properties patternProperties", st.dictionaries(WORDS, x, max_size=2))
        | st.fixed_dictionaries({"if": x, "then": x, "else": x})
    ),
    max_leaves=4,
)


@settings(
    derandomize=True,
    database=None,
    max_examples=150,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(SCHEMAS, st.lists(JSON, min_size=4, max_size=4))
def test_the_verdict_is_that_of_jsonschema(schema, values):
    for value in values:
        if jsonschema.Draft202012Validator(schema).is_valid(value):
            assert bound(raw(schema), x=value) == value
        else:
            with pytest.raises(ValueError, match=r"^x"):
                bound(raw(schema), x=value)


async def test_a_context_is_found_through_a_module_that_only_type_checkers_import():
    def run(arguments, context: "app.ToolContext"):  # noqa: F821
        return context.round

    assert (await call(Tool.from_schema("run", "", {}, run), {})).text == "1"
