"""What a `Runner` asks of the machinery that keeps turns in line and runs them."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from bareloop.errors import ConfigError, SessionError
from bareloop.runner.broadcast import Broadcast
from bareloop.runner.orders import Cancel, Ending, Order, Terms
from bareloop.stores.store import Store

#: Waits for a broadcast of a turn from its start. It is called again when that one has closed.
Tune = Callable[[], Awaitable[Broadcast]]


class Engine(Protocol):
    """Runs each conversation's orders in order of arrival, each as a `Job`, until it has an ending.

    A turn that it does not know is a `ConfigError`, unless a method says otherwise.
    """

    @property
    def store(self) -> Store: ...

    async def enqueue(self, order: Order, output_type: object = None) -> str:
        """Add an order durably, unless its id is taken. Gives the `prompt_digest` of the one kept.

        An engine that can may check answers against `output_type`, and not only its schema.
        """

    async def standing(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        """Whether there is such a turn, and whether it has an ending."""

    async def terms(self, session_id: str, turn_id: str) -> Terms:
        """Those of a turn that has begun, however long ago. An unknown one has none."""

    async def line(self, session_id: str, limit: int | None = None) -> list[str]:
        """The ids of the turns without an ending, the earliest first."""

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        """Wait for the turn to end."""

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


def unknown_turn(session_id: str, turn_id: str) -> ConfigError:
    return ConfigError(
        f"{session_id!r} has no turn {turn_id!r}: it was never submitted, or it was deleted"
    )
