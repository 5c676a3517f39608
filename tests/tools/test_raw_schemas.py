"""Arguments against a schema that someone wrote by hand."""

import functools
import socket

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bareloop import ConfigError, Tool
from tests.tools.helpers import bound, call


def raw(schema, **root):
    whole = {"properties": {"x": schema}, "required": ["x"], **root}
    return Tool.from_schema("raw", "", whole, lambda arguments: arguments["x"])


async def test_invalid_arguments_never_reach_approval():
    async def approve(call):
        pytest.fail("approval was asked")

    result = await call(raw({"items": {"maximum": 3}}), {"x": [4]}, approve=approve)
    assert "x[0]: 4 is greater than the maximum of 3" in result.text


def test_quoted_values_are_read_and_null_means_left_out():
    fields = {"a": {"$ref": "#/$defs/n"}, "b": {"type": ["integer", "string"]}, "c": {"enum": [1]}}
    the_tool = raw({"type": "object", "properties": fields}, **{"$defs": {"n": {"type": "number"}}})
    assert bound(the_tool, x='{"a": "1.5", "b": "2", "c": null}') == {"a": 1.5, "b": "2"}


PATH = "^[a-z]+(/[a-z]+)*$"
PAIR = {
    "items": [{"type": "integer"}, {"$ref": "#/properties/x/items/0"}],
    "additionalItems": False,
}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": PATH}, "usr/share/doc/python/html", "../../../etc/passwd"),
        ({"pattern": "^[a-z]+$"}, "a" * 100_000, "a" * 100_000 + "!"),
        ({"pattern": "^--[a-z]+$"}, "--all", "-rf"),
        ({"pattern": "^[a-z$]+$"}, "a$", "a\n"),
        ({"pattern": r"^\d+$"}, "3", "\N{ARABIC-INDIC DIGIT THREE}"),
        ({"pattern": "^a{e}$"}, "a{e}", "anything"),
        ({"pattern": "^.*$"}, "a b", "a\rb"),
        ({"pattern": "(?s)^a.b$"}, "a\nb", "ab"),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"pattern": "^[[:alpha:]]+$"}, "a", ":"),
        ({"patternProperties": {PATH: True}, "additionalProperties": False}, {"a": 1}, {"..": 1}),
        ({"oneOf": [{"type": "string", "format": x} for x in ("date", "email")]}, "a", 1),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1}, {"a": 1.0}]),
        ({"contains": {"const": 1}, "minContains": 2}, [1, 1], [1]),
        ({"properties": {"a": True}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        # The spellings of OpenAPI and of older drafts.
        ({"type": "string", "nullable": True, "description": None}, None, 1),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"minimum": 1, "exclusiveMinimum": False}, 1, 0),
        (PAIR, [1, 2], [1, 2, 3]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$id": "#/properties/x", "const": 1}, 1, 2),
    ],
    ids=lambda each: str(each)[:30],
)
def test_every_keyword_is_checked(schema, good, bad):
    the_tool = raw(schema, **{"$schema": "http://json-schema.org/draft-04/schema#"})
    assert bound(the_tool, x=good) == good
    with pytest.raises(ValueError, match=r"^x"):
        bound(the_tool, x=bad)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "int"}, "properties.x.type"),
        ({"required": True}, "properties.x.required"),
        ({"multipleOf": 0}, "multipleOf"),
        ({"prefixItems": [{"$defs": {"a": {"minContains": "1"}}}]}, "minContains"),
        ("string", "properties.x"),
        ({"$ref": "other.json#/a"}, "leads to nothing"),
        ({"not": {"$ref": "#/nowhere"}}, "leads to nothing"),
        ({"$ref": "#/properties/x/hidden", "hidden": {"minimum": "5"}}, "minimum"),
        ({"$dynamicRef": "#a"}, "not supported"),
        ({"pattern": "("}, "is invalid"),
        ({"pattern": "((a{100}){100}){100}"}, "repeat too much"),
        ({"pattern": "(?x)a"}, "flag"),
        ({"patternProperties": {"a": True}, "unevaluatedProperties": False}, "unevaluated"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused_when_the_tool_is_defined(schema, cause):
    with pytest.raises(ConfigError, match=f"the schema of raw.*{cause}"):
        raw(schema)


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(ConfigError, match="leads to nothing"):
            raw({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


CLOSED = {"unevaluatedProperties": False}
SLOW = {"pattern": "^(a|aa)+$"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"not": SLOW}, "a" * 99 + "b"),
        ({"patternProperties": {SLOW["pattern"]: False}}, {"a" * 99 + "b": 1}),
        ({"$ref": "#/properties/x"}, 1),
        (functools.reduce(lambda x, _: {"allOf": [x], **CLOSED}, range(20), {}), {}),
    ],
    ids=range(4),
)
def test_data_that_cannot_be_checked_is_refused(schema, value):
    with pytest.raises(ValueError, match=r"in time|too deeply"):
        bound(raw(schema), x=value)


def test_a_deep_recursive_choice_does_not_take_exponential_time():
    term = {"$ref": "#/properties/x"}
    ops = [{"type": "object", "properties": {"left": term, "op": {"const": op}}} for op in "+*"]
    the_tool = raw({"anyOf": [*ops, {"type": "integer"}]})

    def nested(leaf):
        return functools.reduce(lambda left, _: {"left": left, "op": "*"}, range(50), leaf)

    assert bound(the_tool, x=nested("1")) == nested(1)
    with pytest.raises(ValueError, match=r"^x"):
        bound(the_tool, x=nested("one"))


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
