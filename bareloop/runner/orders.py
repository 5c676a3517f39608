"""What a turn was asked to do, and how it ended, as JSON.

Stores and Temporal keep these shapes, so every later release must still read them. A reader
ignores keys that it does not know, and a new key is optional.
"""

import hashlib
import json
import math
from typing import Any, NotRequired, TypedDict, cast

from bareloop.conversation.messages import StopReason, Usage
from bareloop.conversation.text import shorten
from bareloop.errors import ConfigError, LoopError, TurnCancelled
from bareloop.events import TurnEnded
from bareloop.output import TurnOutput
from bareloop.serial import from_dict, to_dict

MAX_LABEL_CHARS = 1000
_MAX_TEXT_CHARS = 16_000
_MAX_ERROR_CHARS = 4000


class Cancel(TypedDict):
    """A request to stop a turn for good."""

    reason: str | None


class Resolution(TypedDict):
    """The answer to a call that the turn `asked_in` made: True, or a call or result as a dict."""

    call_id: str
    asked_in: str | None
    answer: bool | dict[str, Any]


class Terms(TypedDict, total=False):
    """What holds for a turn, and again for those that go on after its calls have waited."""

    timeout: float | None
    output_schema: dict[str, Any]
    tools: list[dict[str, Any]]


class Order(Terms):
    """A submitted turn. The prompt is a `Message`, in the form of `to_dict`."""

    session_id: str
    turn_id: str
    prompt: dict[str, Any] | None
    tool_choice: NotRequired[str]
    rewind_to: NotRequired[str]
    resolution: NotRequired[Resolution]


class Ending(TypedDict):
    """How a submitted turn ended. A text of None is in the journal."""

    text: str | None
    stop_reason: str
    usage: dict[str, Any]
    error: dict[str, Any] | None


def terms_of(order: Any) -> Terms:
    """The terms that an order sets."""
    return cast(Terms, {k: order[k] for k in Terms.__annotations__ if order.get(k) is not None})


def digest(value: object) -> str:
    """A fingerprint of JSON data."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def prompt_digest(order: Order) -> str:
    """Tells a repeat of an order from another one with the same id."""
    parts = order["prompt"]["parts"] if order["prompt"] else []
    return digest([part.get("text") or [part["data"], part["url"]] for part in parts])


def require_label(name: str, value: object) -> None:
    """Refuse what cannot be an id or a reason."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_LABEL_CHARS:
        given = f"{len(value)} characters" if isinstance(value, str) else type(value).__name__
        raise ConfigError(f"{name} is a string of 1 to {MAX_LABEL_CHARS} characters, not {given}")


def encode_ending(output: TurnOutput[Any] | None, error: BaseException | None = None) -> Ending:
    """An `Ending` that is small, whatever the model or a server said."""
    if output is None:
        reason = StopReason.CANCELLED if isinstance(error, TurnCancelled) else StopReason.ERROR
        output = TurnOutput(text="", stop_reason=reason, usage=Usage())
    return Ending(
        text=output.text if len(output.text) <= _MAX_TEXT_CHARS else None,
        stop_reason=output.stop_reason.value,
        usage=to_dict(output.usage),
        error=None if error is None else _bounded(to_dict(error)),
    )


def _bounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_bounded(each) for each in value[-10:]]
    if isinstance(value, float) and not math.isfinite(value):  # Which JSON lacks.
        return None
    return shorten(value, _MAX_ERROR_CHARS) if isinstance(value, str) else value


def last_event(ending: Ending, turn_id: str) -> TurnEnded:
    """The event that tells of an ending."""
    error: LoopError | None = from_dict(ending["error"]) if ending["error"] else None
    reason = StopReason(ending["stop_reason"])
    return TurnEnded(reason, from_dict(ending["usage"]), error, turn_id=turn_id)
