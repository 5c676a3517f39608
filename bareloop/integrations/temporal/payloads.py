"""The names and shapes that Temporal stores, which every later release must still read.

A reader ignores keys that it does not know, so an optional one may be added. Times are seconds
since 1970.
"""

import json
import re
from typing import NotRequired, TypedDict

from bareloop.runner.requests import Cancel, RequestRefused, TurnRequest, digest

CONVERSATION = "bareloop.conversation.v1"
# Its signals. Each begins with a turn's workflow id, and is a method of `Line`.
JOIN, SCHEDULE, STEP_ASIDE, LEAVE, FORGET = "join", "schedule", "step_aside", "leave", "forget"

TURN = "bareloop.turn.v1"
GO = "go"  # Signal: how often the turn has stepped aside, if it ever has.
CANCEL = "cancel"  # Signal: a `Cancel`.
ORDERS = "orders"  # Query: `Orders`, or None once the turn has ended.
DIGEST, RECEIPT = "prompt_sha256", "receipt"  # Its memo.

RUN = "bareloop.run.v1"
ADD_RECEIPT = "bareloop.receipt.v1"  # For a turn that was submitted while the store was down.

MAX_PROMPT_BYTES = 2_000_000  # Temporal refuses a payload over 2 MiB.
_SPARE_BYTES = 50_000  # For the rest of a request.


class TurnInput(TurnRequest):
    """The turn workflow's input. Its result is an `Ending`."""

    takeover_after: float
    retry_for: NotRequired[float]
    #: A random name, which the turn's receipt has too. None means that the store was down.
    receipt: NotRequired[str | None]
    #: From before the workflow continued as new: its cancel and its count for `GO`, and its start.
    carried: NotRequired[tuple[Cancel | None, int]]
    submitted_at: NotRequired[float]


class RunInput(TypedDict):
    """The activity's input. Its result is an `Ending` or a `Later`."""

    session_id: str
    turn_id: str
    receipt: NotRequired[str | None]
    retry_for: NotRequired[float]


class Later(TypedDict):
    """The turn sleeps `until` some time, or else it steps aside for others."""

    until: float | None
    held: bool


class Orders(TypedDict):
    """What a worker asks of a turn's workflow before it runs the turn."""

    submission: TurnInput
    cancel: Cancel | None
    submitted_at: NotRequired[float]


def conversation_workflow(session_id: str) -> str:
    return f"bareloop/{_label(session_id)}"


def turn_workflow(session_id: str, turn_id: str) -> str:
    return f"{conversation_workflow(session_id)}/{_label(turn_id)}"


def _label(name: str) -> str:
    """Itself where that is safe, so that an operator can find it."""
    return name if re.fullmatch(r"[A-Za-z0-9_.:@-]{1,64}", name) else f"#{digest(name)}"


def receipt_id(turn_id: str) -> str:
    """The id of a turn's receipt in `store.submissions`."""
    return f"temporal-{digest(turn_id)}"


def require_small(request: TurnRequest) -> None:
    size, prompt = len(json.dumps(request)), len(json.dumps(request["prompt"]))
    if prompt > MAX_PROMPT_BYTES or size > MAX_PROMPT_BYTES + _SPARE_BYTES:
        raise RequestRefused(
            f"the prompt or answer takes {size:,} bytes as JSON, and Temporal can carry "
            f"{MAX_PROMPT_BYTES:,}; give files by URL, and let a tool fetch a long text",
            "too_large",
        )
