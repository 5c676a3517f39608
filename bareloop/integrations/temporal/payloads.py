"""The names and shapes that Temporal stores, which every later release must still read.

A reader ignores keys that it does not know, so an optional one may be added. Any other change,
or one to what a workflow does, needs a new version in the names, beside this one.
"""

import hashlib
import json
import re
from typing import Any, TypedDict

from bareloop import (
    ConfigError,
    LoopError,
    Message,
    StopReason,
    TurnCancelled,
    TurnOutput,
    Usage,
    from_dict,
    to_dict,
)
from bareloop.adapters import shorten

CONVERSATION = "bareloop.conversation.v1"
JOIN = "join"  # Signal: a turn's workflow id.
LEAVE = "leave"  # Signal: the same.

TURN = "bareloop.turn.v1"
GO = "go"  # Signal.
CANCEL = "cancel"  # Signal: a `Cancel`.
ORDERS = "orders"  # Query: `Orders`, or None once the turn has ended.
DIGEST = "prompt_sha256"  # Memo.

RUN = "bareloop.run.v1"

MAX_PROMPT_BYTES = 2_000_000  # Temporal refuses a payload over 2 MiB.
MAX_LABEL_CHARS = 1000
_MAX_TEXT_CHARS = 16_000
_MAX_ERROR_CHARS = 4000


class Line(TypedDict):
    """The conversation workflow's input: the workflow ids of its turns, the running one first."""

    turns: list[str]


class Submission(TypedDict):
    """The turn workflow's input. The prompt is a `Message`, in the form of `to_dict`."""

    session_id: str
    turn_id: str
    prompt: dict[str, Any]
    timeout: float | None
    takeover_after: float


class Cancel(TypedDict):
    reason: str | None


class Job(TypedDict):
    """The activity's input."""

    session_id: str
    turn_id: str
    retries: int


class Orders(TypedDict):
    submission: Submission
    cancel: Cancel | None


class Beat(TypedDict):
    """The activity's heartbeat."""

    attempt: int
    text: str
    tools: list[str]


class Ending(TypedDict):
    """The result of the activity and of the turn workflow. A text of None is in the journal."""

    text: str | None
    stop_reason: str
    usage: dict[str, Any]
    error: dict[str, Any] | None


def conversation_workflow(session_id: str) -> str:
    return f"bareloop/{_label(session_id)}"


def turn_workflow(session_id: str, turn_id: str) -> str:
    return f"{conversation_workflow(session_id)}/{_label(turn_id)}"


def _label(name: str) -> str:
    """Itself where that is safe, so that an operator can find it."""
    return name if re.fullmatch(r"[A-Za-z0-9_.:@-]{1,64}", name) else f"#{digest(name)}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def encode_prompt(prompt: Message) -> dict[str, Any]:
    data = to_dict(prompt)
    if (size := len(json.dumps(data))) > MAX_PROMPT_BYTES:
        raise ConfigError(
            f"the prompt takes {size:,} bytes as JSON, and Temporal can carry "
            f"{MAX_PROMPT_BYTES:,}; give images by URL, and let a tool fetch a long text"
        )
    return data


def encode_ending(output: TurnOutput[Any] | None, error: Exception | None = None) -> Ending:
    """Small, whatever the model or a server said."""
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
    return shorten(value, _MAX_ERROR_CHARS) if isinstance(value, str) else value


def decode_ending(ending: Ending, text: str) -> TurnOutput[None]:
    """The output, or else the error that carries it."""
    output = TurnOutput[None](
        text=text, stop_reason=StopReason(ending["stop_reason"]), usage=from_dict(ending["usage"])
    )
    if ending["error"] is None:
        return output
    error: LoopError = from_dict(ending["error"])
    error.output = output
    raise error
