"""Events, messages and journal records as JSON-ready dicts with a `type` tag.

Journals store this form, so a tag or field name never changes and a new field needs a default.
"""

import base64
import functools
from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from types import UnionType
from typing import Any, Union, get_args, get_origin

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from bareloop import events
from bareloop.conversation import messages, records
from bareloop.conversation.failures import ERRORS, error_from_dict, error_to_dict
from bareloop.conversation.waits import Deny, PendingCall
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
    "agent_event": events.AgentEvent,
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
    "answer_refused": records.AnswerRefused,
    "wait_ended": records.WaitEnded,
    "state_changed": records.StateChanged,
    "agent_record": records.AgentRecord,
    "forked": records.Forked,
    "turn_configured": records.TurnConfigured,
    "setup_changed": records.SetupChanged,
    "attempt_failed": records.AttemptFailed,
    "usage_spent": records.UsageSpent,
    "deny": Deny,
}
_TAGS = {cls: tag for tag, cls in _TYPES.items()} | {PendingCall: "tool_call"}
# Left out while they have their defaults, as `at` and `position` are, to keep stored records short.
_SPARSE: dict[type, str] = {
    messages.Text: "citations",
    messages.Citation: "url title quote document",
    messages.Message: "usage model",
    messages.Usage: "reasoning_tokens",
    records.Snapshot: (
        "before sizes waited states earlier_states earlier_options setup turn ending calls agents"
    ),
    records.CallSuspended: "external wait_id question note until",
    records.CallResolved: "by screened",
    records.OpenCall: "approval",
    records.CallStarted: "key retry",
    records.WaitEnded: "by",
    records.TurnConfigured: "scheduled",
    events.TurnStarted: "usage",
    records.CallFinished: "whole",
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
        return error_from_dict(data) if tag in ERRORS else _structure(data)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as exc:
        raise ConfigError(f"not a valid {tag!r}: {type(exc).__name__}: {exc}") from exc


def _structure(data: Mapping[str, Any]) -> Any:
    cls = _TYPES[data["type"]]
    is_pending = cls is messages.ToolCall and "kind" in data
    return _converter().structure(data, PendingCall if is_pending else cls)


def _is_tagged_union(hint: Any) -> bool:
    members = set(get_args(hint)) - {type(None)} if get_origin(hint) in (Union, UnionType) else ()
    return hint is events.Event or (len(members) > 1 and all(each in _TAGS for each in members))


def _answer_to_dict(answer: object) -> dict[str, Any]:
    return to_dict(answer) if type(answer) in _TAGS else {"json": answer}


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
        names = ["at", "position", *_SPARSE.get(cls, "").split()]
        sparse = dict.fromkeys(names, override(omit_if_default=True))
        fields = make_dict_unstructure_fn(cls, converter, **sparse)  # type: ignore
        return lambda value: {"type": _TAGS[cls], **fields(value)}

    converter.register_unstructure_hook_factory(lambda cls: cls in _TAGS, unstructure_tagged)
    converter.register_structure_hook_factory(
        lambda cls: cls in _TAGS, lambda cls: make_dict_structure_fn(cls, converter)
    )
    converter.register_structure_hook_func(
        _is_tagged_union, lambda data, cls: _exactly(data and _structure(data), cls)
    )
    converter.register_unstructure_hook_func(
        _is_tagged_union, lambda value: None if value is None else converter.unstructure(value)
    )
    converter.register_unstructure_hook(records.Answer, _answer_to_dict)
    converter.register_structure_hook(
        records.Answer, lambda data, _: data["json"] if "json" in data else _structure(data)
    )
    converter.register_unstructure_hook(datetime, datetime.isoformat)
    converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    for scalar in (str, bool):  # By default, cattrs would make True of "false".
        converter.register_structure_hook(scalar, _exactly)
    converter.register_structure_hook(StrEnum, lambda value, cls: cls(value))
    converter.register_unstructure_hook(StrEnum, str)
    converter.register_unstructure_hook(bytes, lambda data: base64.b64encode(data).decode())
    converter.register_structure_hook(bytes, lambda text, _: base64.b64decode(text, validate=True))
    converter.register_unstructure_hook(BaseException, error_to_dict)
    converter.register_structure_hook(BaseException, lambda data, _: error_from_dict(data))
    return converter
