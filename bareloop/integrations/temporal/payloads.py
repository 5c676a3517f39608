"""The names and shapes that Temporal stores, which every later release must still read.

A reader ignores keys that it does not know, so an optional one may be added. Any other change,
or one to what a workflow does, needs a new version in the names, beside this one.
"""

import json
import re
from typing import TypedDict

from bareloop.runner.requests import Cancel, Refused, TurnRequest, digest

CONVERSATION = "bareloop.conversation.v1"
JOIN = "join"  # Signal: a turn's workflow id.
LEAVE = "leave"  # Signal: the same.

TURN = "bareloop.turn.v1"
GO = "go"  # Signal.
CANCEL = "cancel"  # Signal: a `Cancel`.
ORDERS = "orders"  # Query: `Orders`, or None once the turn has ended.
DIGEST = "prompt_sha256"  # Memo.

RUN = "bareloop.run.v1"

MARK = "bareloop.temporal"  # In `store.submissions`: the conversation has had a turn submitted.

MAX_PROMPT_BYTES = 2_000_000  # Temporal refuses a payload over 2 MiB.
_SPARE_BYTES = 50_000  # For the rest of an order.


class Line(TypedDict):
    """The conversation workflow's input: the workflow ids of its turns, the running one first."""

    turns: list[str]


class Submission(TurnRequest):
    """The turn workflow's input. Its result, and the activity's, is an `Ending`."""

    takeover_after: float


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


def conversation_workflow(session_id: str) -> str:
    return f"bareloop/{_label(session_id)}"


def turn_workflow(session_id: str, turn_id: str) -> str:
    return f"{conversation_workflow(session_id)}/{_label(turn_id)}"


def _label(name: str) -> str:
    """Itself where that is safe, so that an operator can find it."""
    return name if re.fullmatch(r"[A-Za-z0-9_.:@-]{1,64}", name) else f"#{digest(name)}"


def terms_id(turn_id: str) -> str:
    """Where `store.submissions` keeps a turn's terms, which must outlast Temporal's retention."""
    return f"temporal-{digest(turn_id)}"


def require_small(order: TurnRequest) -> None:
    size, prompt = len(json.dumps(order)), len(json.dumps(order["prompt"]))
    if prompt > MAX_PROMPT_BYTES or size > MAX_PROMPT_BYTES + _SPARE_BYTES:
        raise Refused(
            f"the prompt or answer takes {size:,} bytes as JSON, and Temporal can carry "
            f"{MAX_PROMPT_BYTES:,}; give files by URL, and let a tool fetch a long text",
            "too_large",
        )
