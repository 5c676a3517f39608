"""A worker: the SDK on asyncio, and every turn on the bridge's one trio loop."""

import asyncio
from contextlib import AbstractAsyncContextManager
from datetime import timedelta

from attrs import frozen
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from bareloop import ConfigError, Store, open_store
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.attempt import Attempt, logger, try_again
from bareloop.integrations.temporal.connection import connect
from bareloop.integrations.temporal.payloads import Job
from bareloop.integrations.temporal.workflows import ConversationWorkflow, TurnWorkflow
from bareloop.runner.job import MakeLoop
from bareloop.runner.requests import Ending


@frozen(kw_only=True, repr=False)  # The store's URL may hold a password.
class Settings:
    store: str
    address: str | None
    namespace: str | None
    task_queue: str
    max_turns: int
    takeover_after: float
    grace: float
    progress_every: float


class _Attempts:
    """Those that are running. Used on trio only."""

    def __init__(self, store: Store, make_loop: MakeLoop, progress_every: float) -> None:
        self._means = store, make_loop, progress_every
        self._running: set[Attempt] = set()
        self._draining = False

    async def run(self, job: Job) -> Ending:
        attempt = Attempt(job, *self._means)
        if self._draining:
            attempt.hand_over()
        self._running.add(attempt)
        try:
            return await attempt.run()
        finally:
            self._running.remove(attempt)

    async def drain(self) -> None:
        self._draining = True
        for attempt in self._running:
            attempt.hand_over()
        logger.info("handing over %d turns", len(self._running))


async def serve(
    agent: AbstractAsyncContextManager[MakeLoop], settings: Settings, stop: asyncio.Event
) -> None:
    """Run turns until `stop` is set, and then hand over those that are left."""
    client = await connect(settings.address, settings.namespace)
    async with open_bridge() as bridge:
        store = await bridge.enter(
            open_store(settings.store, takeover_after=settings.takeover_after)
        )
        make_loop = await bridge.enter(agent)
        if not callable(make_loop):
            raise ConfigError(
                "the factory must yield a function from a journal to a BareLoop, "
                f"not a {type(make_loop).__name__}"
            )
        attempts = _Attempts(store, make_loop, settings.progress_every)

        @activity.defn(name=payloads.RUN)
        async def run(job: Job) -> Ending:
            try:
                return await bridge.run(attempts.run, job)
            except asyncio.CancelledError:
                error = try_again("Temporal took it back, or the grace ran out", at_once=True)
            except ApplicationError as raised:
                error = raised
            logger.info("%s is left: %s", activity.info().workflow_id, error.message)
            raise error

        worker = Worker(
            client,
            task_queue=settings.task_queue,
            workflows=[ConversationWorkflow, TurnWorkflow],
            activities=[run],
            max_concurrent_activities=settings.max_turns,
            max_cached_workflows=max(1000, 2 * settings.max_turns),
            graceful_shutdown_timeout=timedelta(seconds=settings.grace),
            # Each open poll of a frozen worker swallows a turn, for a whole `takeover_after`.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # Attempts pace their own heartbeats.
            max_heartbeat_throttle_interval=timedelta(milliseconds=10),
            # How long a workflow's next step waits for the worker that ran its last.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=settings.takeover_after / 3),
        )
        async with worker:
            logger.info("ready on the task queue %r, with %r", settings.task_queue, store)
            await stop.wait()
            await bridge.run(attempts.drain)
