"""What a turn was asked to do, and how it ended, as JSON.

Stores and Temporal keep these shapes, so every later release must still read them. A reader
ignores keys that it does not know, and a new key is optional. Times are seconds since 1970.

A turn that waits is run in parts, and each part has a request and an id of its own. The first
brings the prompt. Each later one either brings an answer or wakes the turn at a deadline.
"""

import hashlib
import json
import math
from typing import Any, Literal, NotRequired, TypedDict, cast

from bareloop.conversation.messages import StopReason, ToolCall, ToolResult, Usage
from bareloop.conversation.text import shorten
from bareloop.conversation.waits import Deny
from bareloop.errors import ConfigError, LoopError, TurnCancelled
from bareloop.events import TurnEnded
from bareloop.output import TurnOutput
from bareloop.serial import from_dict, to_dict

MAX_LABEL_CHARS = 1000
_MAX_TEXT_CHARS = 16_000
_MAX_ERROR_CHARS = 4000
_ANSWER, _WAKE = "answer-", "wake-"


class Cancel(TypedDict):
    """A request to stop a turn for good."""

    reason: str | None


class Resolution(TypedDict):
    """The answer to the wait `call_id`, of a call that a reply in the part `asked_in` made.

    `answer` is a bool, or a call or result in the form of `to_dict`. If it is None, the answer is
    a `Deny` with the reason `denial`, or else the JSON in `value`.
    """

    call_id: str
    asked_in: str | None
    answer: bool | dict[str, Any] | None
    denial: NotRequired[str]
    value: NotRequired[Any]
    by: NotRequired[str | None]
    given_at: NotRequired[float]


class TurnRequest(TypedDict):
    """One part of a turn. The prompt is a `Message`, in the form of `to_dict`."""

    session_id: str
    turn_id: str
    prompt: dict[str, Any] | None
    #: How many records the journal held when this was submitted.
    position: NotRequired[int]
    # The arguments of `Runner.submit`.
    timeout: NotRequired[float | None]
    output_schema: NotRequired[dict[str, Any]]
    tool_choice: NotRequired[str]
    tools: NotRequired[list[dict[str, Any]]]
    metadata: NotRequired[dict[str, Any]]
    rewind_to: NotRequired[str]
    at: NotRequired[float]
    behind: NotRequired[bool]
    answers: NotRequired[list[Resolution]]
    # A later part has one of these.
    resolution: NotRequired[Resolution]
    wake: NotRequired[bool]


class Ending(TypedDict):
    """How a part ended. A text of None is in the journal.

    One that is suspended until some time has that `deadline`, and the journal's `position`.
    """

    text: str | None
    stop_reason: str
    usage: dict[str, Any]
    error: dict[str, Any] | None
    deadline: NotRequired[float]
    position: NotRequired[int]


class RequestRefused(ConfigError):
    """A mistake in a call to a runner, with a `code` by which a server can choose its response."""

    def __init__(
        self,
        message: str,
        code: Literal["id_taken", "too_large", "unfit", "no_such_wait", "unknown_turn"],
    ) -> None:
        super().__init__(message)
        self.code = code


def no_longer_waits(call_id: str) -> RequestRefused:
    message = f"the call {call_id!r} does not wait for an answer; see `pending`"
    return RequestRefused(message, "no_such_wait")


def encode_answer(answer: object) -> dict[str, Any]:
    """The keys of a `Resolution` that hold this answer."""
    if isinstance(answer, ToolCall):  # It may be a subclass, made from one of `pending`.
        return {"answer": to_dict(ToolCall(answer.id, answer.name, answer.arguments))}
    if isinstance(answer, ToolResult):
        return {"answer": to_dict(answer)}
    if isinstance(answer, Deny):
        return {"answer": None, "denial": answer.reason}
    return {"answer": answer} if isinstance(answer, bool) else {"answer": None, "value": answer}


def decode_answer(given: Resolution) -> object:
    if given["answer"] is None:
        return Deny(given["denial"]) if "denial" in given else given["value"]
    return given["answer"] if isinstance(given["answer"], bool) else from_dict(given["answer"])


def answer_id(wait_id: str, number: int) -> str:
    """The id of a part that answers this wait. A second is needed if the first was refused."""
    return f"{_ANSWER}{digest(wait_id)[:24]}-{number}"


def wake_request(session_id: str, position: int) -> TurnRequest:
    """The part that acts on the deadlines of a journal of this length, whoever asks for it."""
    turn_id = f"{_WAKE}{digest(position)[:24]}"  # A plain number could be the id of a user's turn.
    return TurnRequest(session_id=session_id, turn_id=turn_id, prompt=None, wake=True)


def continues(request: TurnRequest) -> bool:
    """Whether it is a later part of a turn that waits."""
    return "resolution" in request or "wake" in request


def outline_of(request: TurnRequest) -> TurnRequest:
    """The request without what may be large. It has the start of each text, and no file's data."""

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            is_file = value.get("type") in ("image", "file") and value.get("data")
            value = value | {"data": "AA=="} if is_file else value  # One byte stands in for it.
            return {key: outline(each) for key, each in value.items()}
        if isinstance(value, list):
            return [outline(each) for each in value]
        return shorten(value, _MAX_TEXT_CHARS) if isinstance(value, str) else value

    left_out = "output_schema", "tools", "metadata", "answers"
    return cast(TurnRequest, outline({k: v for k, v in request.items() if k not in left_out}))


def digest(value: object) -> str:
    """A fingerprint of JSON data."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def request_digest(request: TurnRequest) -> str:
    """Tells a repeat of a request from one with the same id and another prompt."""
    parts = request["prompt"]["parts"] if request["prompt"] else []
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
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no infinity.
        return None
    return shorten(value, _MAX_ERROR_CHARS) if isinstance(value, str) else value


def last_event(ending: Ending, turn_id: str) -> TurnEnded:
    """The event that tells of an ending."""
    error: LoopError | None = from_dict(ending["error"]) if ending["error"] else None
    reason = StopReason(ending["stop_reason"])
    return TurnEnded(reason, from_dict(ending["usage"]), error, turn_id=turn_id)
