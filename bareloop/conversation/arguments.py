"""The arguments of a call, from the text that the model wrote."""

import json

from bareloop.conversation.text import parse_json

_strict_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def parse_arguments(text: str) -> dict[str, object]:
    """A call's arguments, or a `ValueError` if they could not be sent back to a provider."""
    arguments = parse_json(text)
    if not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    try:
        _strict_json(arguments).encode()
    except UnicodeEncodeError:
        raise ValueError("they hold a lone surrogate, which is not valid Unicode") from None
    return arguments


def arguments_problem(text: str) -> str | None:
    try:
        parse_arguments(text)
    except (ValueError, TypeError) as exc:
        return str(exc)
    return None
