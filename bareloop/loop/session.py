"""What every kind of conversation offers, local or remote."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from bareloop.conversation.rules import Prompt
from bareloop.loop.turn import EventStream
from bareloop.output import TurnOutput


@runtime_checkable
class Session(Protocol):
    """A conversation that runs turns: a `BareLoop`, or an agent in another process."""

    @property
    def session_id(self) -> str | None:
        """Stable. A remote session may have none before its first turn."""

    def turn_stream(
        self, prompt: Prompt | None, *, timeout: float | None = None
    ) -> AbstractAsyncContextManager[EventStream[Any]]:
        """Run a turn in a child task, from the block's entry until it ends or the block is left."""

    async def turn(self, prompt: Prompt | None, *, timeout: float | None = None) -> TurnOutput[Any]:
        """Run a turn to its end."""

    async def interrupt(self) -> None:
        """Cancel the running turn, if any, and wait until the history is settled."""
