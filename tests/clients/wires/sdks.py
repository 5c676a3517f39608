"""Requests as the vendors' own SDKs type them, checked by pydantic with no unknown fields."""

import functools
import json
from collections.abc import Iterator

from pydantic import TypeAdapter

# What look-alikes add to an assistant message or a call. OpenAI itself is never sent these.
EXTENSIONS = {"reasoning", "reasoning_content", "reasoning_details", "extra_content"}


@functools.cache
def _adapter(wire):
    if wire == "openai-chat":
        from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Params
    elif wire == "openai-responses":
        from openai.types.responses.response_create_params import ResponseCreateParamsBase as Params
    else:
        from anthropic.types.message_create_params import MessageCreateParamsBase as Params
    return TypeAdapter(Params)


def _exhaust(value):
    """Pydantic checks a field typed `Iterable` only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for each in value.values() if isinstance(value, dict) else value:
            _exhaust(each)


def validate(wire, body):
    if wire == "gemini":
        return _validate_gemini(body)
    body = dict(body)
    assert isinstance(body.pop("stream"), bool)
    if wire == "anthropic":  # Older models take it, but the SDK no longer lists it.
        assert isinstance(body.pop("temperature", 1), int | float)
    _exhaust(_adapter(wire).validate_python(body, strict=True, extra="forbid"))


def _validate_gemini(body):
    from google.genai import types

    fields = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
    }
    for name, value in body.items():
        for each in value if name in ("contents", "tools") else [value]:
            fields[name].model_validate_json(json.dumps(each))


def without_extensions(body):
    messages = [{k: v for k, v in m.items() if k not in EXTENSIONS} for m in body["messages"]]
    return {**body, "messages": messages}
