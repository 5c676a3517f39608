"""The Temporal client: a `Runner` whose turns run on workers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import bareloop
from bareloop import ConfigError, Prompt, Runner, Store
from bareloop.adapters import require_number, require_trio
from bareloop.integrations.temporal.connection import DEFAULT_TASK_QUEUE, connect, open_sdk_thread
from bareloop.integrations.temporal.engine import TemporalEngine
from bareloop.integrations.temporal.progress import Follower, TurnProgress
from bareloop.runner.requests import require_label


@asynccontextmanager
async def open_temporal(
    store: Store,
    *,
    address: str | None = None,
    namespace: str | None = None,
    task_queue: str = DEFAULT_TASK_QUEUE,
    takeover_after: float = 10,
    max_waiting: int | None = None,
) -> AsyncIterator["TemporalClient"]:
    """Connect to Temporal. `store` is on the PostgreSQL database that the workers use.

    A turn submitted here goes to another worker when its own is silent for `takeover_after` s.
    With `max_waiting`, `submit` first asks how long the line is, and refuses to add to one that
    long. Calls that overlap may overshoot it. Past 1,000, a turn always ends as `TurnCancelled`.
    """
    require_trio()
    if not isinstance(store, Store):
        raise ConfigError(
            "store should be the result of `async with open_store(...)`, "
            f"not a {type(store).__name__}"
        )
    require_label("task_queue", task_queue)
    require_number("takeover_after", takeover_after, least=1)
    require_number("max_waiting", max_waiting, least=1, whole=True, optional=True)
    if takeover_after > 86_400:
        raise ConfigError(f"takeover_after must be at most 86400 s, a day, not {takeover_after!r}")
    async with open_sdk_thread() as thread:
        sdk = await thread.call(connect, address, namespace)
        yield TemporalClient(
            TemporalEngine(sdk, thread, store, task_queue, takeover_after, max_waiting)
        )


class SubmittedTurn(bareloop.SubmittedTurn):
    """A `bareloop.SubmittedTurn` that can also be followed through Temporal alone."""

    _engine: TemporalEngine

    def follow(self) -> AsyncIterator[TurnProgress]:
        """How the turn stands now, and then at each change, until it has ended.

        These are snapshots from its heartbeats, so a short reply may never show.
        """
        return Follower(lambda: self._engine.describe(self.session_id, self.turn_id))


class TemporalClient(Runner):
    """A `Runner` on Temporal, whose turns also have `follow()`. Get one from `open_temporal`."""

    def find(self, session_id: str, turn_id: str, *, output_type: Any = None) -> SubmittedTurn:
        """As in `Runner.find`. Temporal forgets a turn once the namespace's retention is over."""
        return SubmittedTurn(self._engine, session_id, turn_id, output_type)

    if TYPE_CHECKING:  # It gives what `find` gives.

        async def submit(
            self, session_id: str, prompt: Prompt | None, **options: Any
        ) -> SubmittedTurn: ...
