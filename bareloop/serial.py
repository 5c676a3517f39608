"""Events, messages and journal records as JSON-ready dicts with a `type` tag.

Journals store this form, so a tag or field name never changes and a new field needs a default.
"""

import base64
import functools
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from bareloop import events
from bareloop.conversation import messages, records
from bareloop.conversation.failures import ERRORS, error_from_dict, error_to_dict
from bareloop.errors import ConfigError

_TYPES: dict[str, type] = {
    "message": messages.Message,
    "text": messages.Text,
    "reasoning": messages.Reasoning,
    "image": messages.Image,
    "file": messages.File,
    "citation": messages.Citation,
    "opaque": messages.Opaque,
    "tool_call": messages.ToolCall,
    "tool_result": messages.ToolResult,
    "usage": messages.Usage,
    "turn_started": events.TurnStarted,
    "text_delta": events.TextDelta,
    "reasoning_delta": events.ReasoningDelta,
    "tool_call_started": events.ToolCallStarted,
    "tool_call_delta": events.ToolCallDelta,
    "cited": events.Cited,
    "server_tool_started": events.ServerToolStarted,
    "server_tool_finished": events.ServerToolFinished,
    "attempt_discarded": events.AttemptDiscarded,
    "message_completed": events.MessageCompleted,
    "tool_started": events.ToolStarted,
    "tool_progress": events.ToolProgress,
    "tool_suspended": events.ToolSuspended,
    "tool_finished": events.ToolFinished,
    "steered": events.Steered,
    "compacted": events.Compacted,
    "turn_ended": events.TurnEnded,
    "message_added": records.MessageAdded,
    "steer_queued": records.SteerQueued,
    "call_started": records.CallStarted,
    "call_finished": records.CallFinished,
    "call_suspended": records.CallSuspended,
    "call_resolved": records.CallResolved,
    "turn_resumed": records.TurnResumed,
    "turn_closed": records.TurnClosed,
    "snapshot": records.Snapshot,
}
_TAGS = {cls: tag for tag, cls in _TYPES.items()}
# Left out while they have their defaults, so that a plain record reads the same in every format.
_SPARSE: dict[type, str] = {
    messages.Text: "citations",
    messages.Citation: "url title quote document",
    messages.Message: "usage model",
    messages.Usage: "reasoning_tokens",
    records.Snapshot: "before waited",
    records.CallSuspended: "external",
}


def to_dict(value: object) -> dict[str, Any]:
    """An event, message, part, usage, record or error as a dict that `json.dumps` accepts."""
    if isinstance(value, BaseException):
        return error_to_dict(value)
    if type(value) not in _TAGS:
        raise ConfigError(f"to_dict takes an event or a message, not {type(value).__name__}")
    data: dict[str, Any] = _converter().unstructure(value)
    return data


def from_dict(data: Mapping[str, Any]) -> Any:
    """The reverse of `to_dict`. Unknown keys are ignored."""
    tag = data.get("type") if isinstance(data, Mapping) else None
    if not isinstance(tag, str) or (tag not in _TYPES and tag not in ERRORS):
        raise ConfigError(f"from_dict takes a dict made by to_dict; the type {tag!r} is unknown")
    try:
        return error_from_dict(data) if tag in ERRORS else _structure(data, _TYPES[tag])
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as exc:
        raise ConfigError(f"not a valid {tag!r}: {type(exc).__name__}: {exc}") from exc


def _structure(data: Mapping[str, Any], cls: type) -> Any:
    return _converter().structure(data, cls)


def _exactly(value: object, cls: Any) -> Any:
    if not isinstance(value, cls):
        raise TypeError(
            f"expected {getattr(cls, '__name__', 'a part')}, got {type(value).__name__}"
        )
    return value


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(
        detailed_validation=False, unstruct_collection_overrides={tuple: list}
    )

    def unstructure_tagged(cls: type) -> Any:
        sparse = dict.fromkeys(_SPARSE.get(cls, "").split(), override(omit_if_default=True))
        fields = make_dict_unstructure_fn(cls, converter, **sparse)  # type: ignore
        return lambda value: {"type": _TAGS[cls], **fields(value)}

    converter.register_unstructure_hook_factory(lambda cls: cls in _TAGS, unstructure_tagged)
    converter.register_structure_hook_factory(
        lambda cls: cls in _TAGS, lambda cls: make_dict_structure_fn(cls, converter)
    )
    for union in (messages.Part, messages.Content):
        converter.register_structure_hook(
            union, lambda data, cls: _exactly(_structure(data, _TYPES[data["type"]]), cls)
        )
    for scalar in (str, bool):  # By default, cattrs would make True of "false".
        converter.register_structure_hook(scalar, _exactly)
    converter.register_structure_hook(StrEnum, lambda value, cls: cls(value))
    converter.register_unstructure_hook(StrEnum, str)
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text, validate=True))
    converter.register_unstructure_hook(BaseException, error_to_dict)
    converter.register_structure_hook(BaseException, lambda data, _: error_from_dict(data))
    return converter
