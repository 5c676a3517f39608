"""Structured output: the schema to ask for, and the value in the reply."""

import re
from typing import Any

from bareloop.conversation.text import parse_json
from bareloop.errors import ConfigError
from bareloop.tools.schema import Schema, fields_of, is_record, object_schema
from bareloop.tools.values import structure

_FENCE = re.compile(r"```(?:json)?", re.I)


def answer_schema(output_type: type) -> Schema:
    if not is_record(output_type):
        raise ConfigError(
            f"output_type is an attrs class, a dataclass or a TypedDict, not {output_type!r}; "
            "make anything else a field of one"
        )
    return object_schema(fields_of(output_type), output_type.__name__)


def partial_answer(text: str, output_type: Any) -> Any:
    """The JSON of a reply that may still be streaming, or None if there is none yet."""
    try:
        return parse_json(text)
    except ValueError:
        return None


def parse_answer(text: str, output_type: type) -> Any:
    """The value, or a `ValueError` written for the model."""
    text = text.strip()
    # A model that is only asked for JSON, not held to it, tends to put it in a code block.
    if not text.startswith("{") and (fence := _FENCE.search(text)):
        text = text[fence.end() :].rpartition("```")[0]
    try:
        data = parse_json(text)
    except ValueError as exc:
        raise ValueError(f"it is not JSON: {exc}") from None
    return structure(data, output_type)
