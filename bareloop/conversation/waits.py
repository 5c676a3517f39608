"""How a call is refused or made to wait, and what callers and tools see of a wait."""

import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Literal

from attrs import field, frozen

from bareloop.conversation.messages import ToolCall
from bareloop.conversation.text import parse_json, valid_unicode
from bareloop.errors import ProgramError

MAX_DATA_BYTES = 1_000_000


def json_copy(value: object, what: str) -> Any:
    """The value as a restart would load it, so that a program behaves the same without one."""
    try:
        text = json.dumps(value, allow_nan=False)
        if len(text) <= MAX_DATA_BYTES:
            return parse_json(text)
    except (TypeError, ValueError, RecursionError) as exc:
        raise ProgramError(
            f"{what} has no JSON form ({exc}); use dicts, lists, strings, numbers and booleans"
        ) from None
    raise ProgramError(
        f"{what} is {len(text):,} bytes of JSON, and may be {MAX_DATA_BYTES:,}; "
        "keep the data elsewhere, and give its id"
    )


@frozen
class Deny:
    """An answer that refuses a call. The model is told the reason."""

    reason: str = "The user did not allow this call."


def _question(question: str | None) -> str | None:
    if not isinstance(question, str | None):
        raise ProgramError(f"a question is a string or None, not a {type(question).__name__}")
    return question and valid_unicode(question)


def _note(note: object) -> Any:
    return json_copy(note, "the note of a Suspend")


def _until(until: datetime | timedelta | None) -> datetime | timedelta | None:
    if not isinstance(until, datetime | timedelta | None):
        raise ProgramError(f"until is a datetime or a timedelta, not {until!r}")
    if isinstance(until, datetime) and until.utcoffset() is None:
        raise ProgramError(
            f"until={until} is naive, so it names no one instant; "
            "give it a time zone, as in datetime.now(UTC), or use a timedelta"
        )
    return until


@frozen
class Suspend:
    """Makes a call wait for `resolve`, holding no task, lock or process meanwhile.

    From `approve` or an `admit` hook, the call waits for approval, and is denied if `until` comes
    first. From a tool, the tool is entered again with `context.wake` once the wait is answered or
    `until` comes. `question` is what a front end shows. `note` is up to 1 MB of JSON that the
    model never sees. `until` is an aware `datetime`, or a `timedelta` from now.
    """

    question: str | None = field(default=None, converter=_question)
    note: Any = field(default=None, converter=_note, hash=False, repr=False)
    until: datetime | timedelta | None = field(default=None, converter=_until)


@frozen
class Wake:
    """Why a tool that returned `Suspend` is entered again.

    `note` is that of the `Suspend`. `answer` is what `resolve` was given, or None at the deadline.
    """

    note: Any = None
    answer: Any = None


@frozen(eq=False)
class PendingCall(ToolCall):
    """A call that waits. Its `id` is that of the wait, and is what `resolve` takes.

    `kind` says what it waits for: an "approval", the result of an "external" tool, or an answer
    for a "tool" that returned `Suspend`. `question` and `until` are those of the `Suspend`.
    `agent` names the agent tools that it runs inside, outermost first, and is empty for the
    loop's own calls. `path` has the ids of those agents' calls, and then its own.
    """

    kind: Literal["approval", "external", "tool"] = field(default="approval", kw_only=True)
    question: str | None = field(default=None, kw_only=True)
    until: datetime | None = field(default=None, kw_only=True)
    agent: tuple[str, ...] = field(default=(), kw_only=True)
    path: tuple[str, ...] = field(default=(), kw_only=True, repr=False)

    def __eq__(self, other: object) -> bool:
        """It equals the call as the model made it, so `call in loop.pending` works."""
        if not isinstance(other, ToolCall):
            return NotImplemented
        return (self.id, self.name, self.arguments) == (other.id, other.name, other.arguments)

    __hash__ = ToolCall.__hash__


def by_urgency(pending: Iterable[PendingCall]) -> list[PendingCall]:
    """The earliest deadline first, so that no question runs out while another is being asked."""
    return sorted(pending, key=lambda call: (call.until is None, call.until or 0))
