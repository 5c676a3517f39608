"""What a `Runner` asks of the machinery that keeps turns in line and runs them.

There are two engines: `local.py`, and Temporal's. An engine decides when a request is run, and a
`Job` decides everything else. For each conversation, an engine keeps these rules:

- One request runs at a time. One that has begun goes first, and the rest in order of arrival.
- A request with `at` is left out until then.
- A request that a job has `Postponed` until some time stays first, and nothing passes it.
- A prompt that a job has held keeps its place but lets later requests pass. It is tried again once
  the journal has changed.
- A cancel ends a prompt that has not begun. Any other request still goes to a job, which has calls
  to close or an answer to store.
- When a wait's deadline has come, a `wake_request` joins the line.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple, Protocol

from bareloop.errors import SessionError
from bareloop.eventlog import EventLog
from bareloop.runner.requests import Cancel, Ending, RequestRefused, TurnRequest
from bareloop.stores.store import Store

#: Gives the live events of a turn from its start, or its ending, or else None, which means that
#: there is only what its journal says. Each call after the first waits until there may be news.
Tune = Callable[[], Awaitable[EventLog | Ending | None]]


class InLine(NamedTuple):
    """A request that has no ending, with its `outline_of`."""

    turn_id: str
    state: Literal["begun", "ready", "held", "scheduled"]
    outline: TurnRequest


class Engine(Protocol):
    """A turn that it does not know is a `ConfigError`, unless a method says otherwise."""

    @property
    def store(self) -> Store: ...

    async def enqueue(self, request: TurnRequest, output_type: object = None) -> tuple[str, bool]:
        """Add a request durably, with its `position`, unless its id is taken.

        Gives the `request_digest` of the one that is kept, and whether that is this one. An engine
        that can may check answers against `output_type`, and not only against its schema.
        """

    async def status(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        """Whether there is such a request, and whether it has an ending."""

    async def request(self, session_id: str, turn_id: str) -> TurnRequest | None:
        """As much as is kept of it: at least its `position`, or its options if it has none."""

    async def line(self, session_id: str) -> list[InLine]:
        """The requests without an ending, in the order in which they would run."""

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        """Wait for the request to end."""

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        """Record a cancel durably, and pass it on. Returns whether a running turn got it."""

    def listen(self, session_id: str, turn_id: str) -> AbstractAsyncContextManager[Tune]:
        """Serve one watcher."""


async def pass_on(store: Store, session_id: str, turn_id: str, cancel: Cancel) -> bool:
    """Send a recorded cancel to its turn. Returns whether that was running, and got it."""
    try:
        return await store.cancel(session_id, cancel["reason"], turn_id=turn_id)
    except SessionError as error:
        message = f"the cancel is recorded, but a running turn may have missed it: {error}"
        raise SessionError(message, kind=error.kind) from None


def line_is_full(session_id: str, limit: int) -> SessionError:
    """The refusal of a prompt past `max_waiting`."""
    return SessionError(
        f"{session_id!r} already has {limit} turns in line, which is max_waiting; "
        "wait for one to end, or cancel one",
        kind="busy",
    )


def unknown_turn(session_id: str, turn_id: str) -> RequestRefused:
    return RequestRefused(
        f"{session_id!r} has no turn {turn_id!r}: it was never submitted, or it was deleted",
        "unknown_turn",
    )
