"""A worker: the SDK on asyncio, and every turn on the bridge's one trio loop.

Each try of the activity is one `Job`, with heartbeats and a relay for its watchers. It gives the
workflow an `Ending` or a `Later`. If it is cut short, it fails, and Temporal tries it again on any
worker. Before it reports a suspension with a deadline, it submits the wake for that deadline.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, cast

import trio
from attrs import Factory, define, frozen
from temporalio import activity
from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import QueryRejectCondition
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from bareloop import clock, open_store
from bareloop.errors import ConfigError, SessionError
from bareloop.integrations.bridge import on_asyncio, open_bridge
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.connection import connect
from bareloop.integrations.temporal.engine import RETRY_FOR, TemporalEngine, add_receipt, is_deleted
from bareloop.integrations.temporal.payloads import Later, Orders, RunInput
from bareloop.integrations.temporal.relay import EventSender
from bareloop.integrations.temporal.workflows import ConversationWorkflow, TurnWorkflow
from bareloop.protocols import Journal
from bareloop.runner.engine import InLine
from bareloop.runner.job import Briefing, Job, MakeLoop, Notes, Postponed
from bareloop.runner.requests import Ending, TurnRequest, encode_ending, wake_request
from bareloop.runner.stored import last_turn
from bareloop.secrets import get_logger
from bareloop.stores.rows import Damaged
from bareloop.stores.store import Store
from bareloop.stores.submissions import HOME
from bareloop.support import open_plain_nursery

logger = get_logger("bareloop.temporal")

_BEATS_PER_TIMEOUT = 2.5  # As few as still let one be lost, since Temporal Cloud bills each.
_LOOK_EVERY = 2  # Seconds between looks for deadlines that no worker has seen, as in a fork.
_REMEMBERED_JOBS = 1000
_DELETED = "the turn's conversation was deleted, or its client uses another database"


@frozen(kw_only=True, repr=False)  # The store's URL may hold a password.
class WorkerSettings:
    """The flags of `bareloop worker`."""

    store: str
    address: str | None
    namespace: str | None
    task_queue: str
    max_turns: int
    takeover_after: float
    grace: float


async def serve(
    agent: AbstractAsyncContextManager[MakeLoop], settings: WorkerSettings, stop: asyncio.Event
) -> None:
    """Run turns until `stop` is set, and then hand over those that are left."""
    client = await connect(settings.address, settings.namespace)
    async with open_bridge() as bridge:
        takeover_after = settings.takeover_after
        store = await bridge.enter(open_store(settings.store, takeover_after=takeover_after))
        make_loop = await bridge.enter(agent)
        if not callable(make_loop):
            raise ConfigError(
                "the factory must yield a function from a journal to a BareLoop, "
                f"not a {type(make_loop).__name__}"
            )
        engine = TemporalEngine(client, _call, store, settings.task_queue, max(takeover_after, 1))
        tries = _Tries(engine, make_loop)

        @activity.defn(name=payloads.RUN)
        async def run(given: RunInput) -> Any:
            return await on_trio(tries.run, given)

        @activity.defn(name=payloads.ADD_RECEIPT)
        async def add_late_receipt() -> Any:
            return await on_trio(_add_late_receipt, store)

        async def on_trio(function: Callable[[Any], Awaitable[Any]], argument: object) -> Any:
            name = activity.info().workflow_id
            try:
                return await bridge.run(function, argument)
            except asyncio.CancelledError:
                why, at_once = "Temporal took it back, or the grace ran out", True
            except SessionError as error:
                why, at_once = str(error), isinstance(error, _ShuttingDown)
            except Exception as error:  # Temporal would store its text, which may hold anything.
                logger.exception("%s failed", name)
                why, at_once = f"its worker raised {type(error).__name__}", False
            logger.info("%s is left: %s", name, why)
            raise ApplicationError(
                why,
                next_retry_delay=timedelta(milliseconds=1) if at_once else None,
                category=ApplicationErrorCategory.BENIGN,  # Spares the log a traceback.
            )

        worker = Worker(
            client,
            task_queue=settings.task_queue,
            workflows=[ConversationWorkflow, TurnWorkflow],
            activities=[run, add_late_receipt],
            max_concurrent_activities=settings.max_turns,
            max_cached_workflows=max(1000, 2 * settings.max_turns),
            graceful_shutdown_timeout=timedelta(seconds=settings.grace),
            # Each open poll of a frozen worker swallows a turn, for a whole `takeover_after`.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # A try paces its own heartbeats.
            max_heartbeat_throttle_interval=timedelta(milliseconds=10),
            # How long a workflow's next step waits for the worker that ran its last.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=takeover_after / 3),
        )
        async with worker:
            logger.info("ready on the task queue %r, with %r", settings.task_queue, store)
            await bridge.run(tries.wake_strays_until, on_asyncio(stop.wait))
            await bridge.run(tries.drain)


@define
class _Tries:
    """What the tries of one worker share. Used on trio only."""

    engine: TemporalEngine
    make_loop: MakeLoop
    running: set["_Try"] = Factory(set)
    is_draining: bool = False
    #: Each run's `Job.unsaved`, for the next try that this worker gets.
    unsaved: dict[str | None, Any] = Factory(dict)

    async def run(self, given: RunInput) -> Ending | Later:
        attempt, run_id = _Try(given, self.engine, self.make_loop), activity.info().workflow_run_id
        attempt.job.unsaved = self.unsaved.pop(run_id, None)
        if self.is_draining:
            attempt.hand_over()
        self.running.add(attempt)
        try:
            return await attempt.run()
        finally:
            self.running.remove(attempt)
            if attempt.job.unsaved is not None:
                self.unsaved[run_id] = attempt.job.unsaved
            if len(self.unsaved) > _REMEMBERED_JOBS:  # Another worker has long since taken it.
                del self.unsaved[next(iter(self.unsaved))]

    async def drain(self) -> None:
        self.is_draining = True
        for attempt in self.running:
            attempt.hand_over()
        logger.info("handing over %d turns", len(self.running))

    async def wake_strays_until(self, stopped: Callable[[], Awaitable[object]]) -> None:
        """The deadlines of a fork or of a plain loop have no timer in Temporal."""

        async def look() -> None:
            table = self.engine.store.submissions
            while True:
                await trio.sleep(_LOOK_EVERY)
                with contextlib.suppress(SessionError):
                    for session_id, position in await table.overdue(clock.now().timestamp()):
                        # A turn in line will submit the wake itself, to its own task queue.
                        line = await self.engine.line(session_id)
                        if not line or line[0].state in ("held", "scheduled"):
                            home = await _home_of(self.engine.store, session_id)
                            await _submit_wake(self.engine, session_id, position, task_queue=home)

        async with open_plain_nursery() as nursery:
            nursery.start_soon(look)
            await stopped()
            nursery.cancel_scope.cancel()


class _Try:
    """One try of the activity. A `SessionError` from it means that Temporal is to try again."""

    def __init__(self, given: RunInput, engine: TemporalEngine, make_loop: MakeLoop) -> None:
        self._given, self._engine, self._store = given, engine, engine.store
        self._session_id = given["session_id"]
        self._receipt = self._session_id, payloads.receipt_id(given["turn_id"])
        retry_for = given.get("retry_for", RETRY_FOR.total_seconds())
        self.job = Job(self._store, make_loop, given["turn_id"], retry_for=retry_for)
        self._options: dict[str, Any] = {"retry_for": retry_for}
        self._is_leaving = False
        # A process that loses the store cannot say in its notes that it did not die of the turn.
        # So it names itself in a last heartbeat, which Temporal hands to the next try.
        self._survivor = next(iter(activity.info().heartbeat_details), None)
        self._process: str | None = None

    def hand_over(self, *, drop_tools: bool = False) -> None:
        self._is_leaving = True
        self.job.hand_over(drop_tools=drop_tools)

    async def run(self) -> Ending | Later:
        relay = EventSender(self._store, self._session_id, self._given["turn_id"], self.job.log)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._beat)
            with trio.CancelScope(shield=True):
                try:
                    outcome = await relay.serve_during(self._work)
                except SessionError:
                    if self._process is not None:
                        await _heartbeat(self._process)
                    raise
                was_told_to_leave = self._is_leaving
            nursery.cancel_scope.cancel()
        if not isinstance(outcome, Postponed):
            return outcome
        if outcome.until is None and not outcome.held and (outcome.begun or was_told_to_leave):
            raise _ShuttingDown("its worker was shutting down", kind="process")
        return Later(until=outcome.until, held=outcome.held)

    async def _work(self) -> Ending | Postponed:
        try:
            await self._require_not_deleted()  # Or to open it would bring it back, empty.
            async with self._store.open(self._session_id) as journal:
                outcome = await self.job.run(journal, lambda: self._read(journal), self._begin)
                if isinstance(outcome, Postponed):
                    if outcome.begun:
                        await self._store.submissions.postpone(*self._receipt, notes=outcome.notes)
                elif "deadline" in outcome:
                    options: dict[str, Any] = self._options | {"at": outcome["deadline"]}
                    await _submit_wake(
                        self._engine, self._session_id, outcome["position"], **options
                    )
                return outcome
        except (ConfigError, Damaged) as error:
            logger.warning("%s failed: %s", activity.info().workflow_id, error)
            return encode_ending(None, error)

    async def _require_not_deleted(self) -> None:
        if await is_deleted(self._store, self._given):
            raise ConfigError(_DELETED)

    async def _read(self, journal: Journal) -> Briefing:
        orders, table = await _ask_for_orders(), self._store.submissions
        request = orders["submission"]
        self._options["takeover_after"] = request["takeover_after"]
        if request.get("receipt"):
            await self._require_not_deleted()
        else:  # An earlier release submitted it.
            await add_receipt(self._store, request)
        await _set_home(self._store, self._session_id, activity.info().task_queue)
        notes = receipt.notes if (receipt := await table.get(*self._receipt)) else {}
        if notes.get("process") == self._survivor:
            notes.pop("process", None)
        if not (history := last_turn(journal.load())).calls:
            return Briefing(request, orders["cancel"], notes, [])

        # Without a position, only the clock says that a prompt was sent after the calls waited.
        written = journal.load()[-1].at
        is_later = written is None or written.timestamp() <= orders.get("submitted_at", 0)
        is_asleep = any(each.kind == "tool" for each in history.pending)
        if is_later and not is_asleep and not {"position", "at"} & request.keys():
            request.setdefault("behind", False)
        return Briefing(request, orders["cancel"], notes, await self._held_and_answers())

    async def _held_and_answers(self) -> list[InLine]:
        """As much of the line as a job asks about, without a look at every prompt."""
        line = await self._engine.names_in_line(self._session_id)
        answers = await self._engine.look_at([name for name in line.turns if "/answer-" in name])
        entries = [
            InLine(each.outline["turn_id"], "ready", each.outline) for each in answers if each
        ]
        return entries + [InLine(name, "held", cast(TurnRequest, {})) for name in line.held]

    async def _begin(self, notes: Notes) -> bool:
        self._survivor, self._process = None, notes["process"]
        return await self._store.submissions.begin(*self._receipt, notes)

    async def _beat(self) -> None:
        """From trio, so that a blocked trio thread counts as a dead worker."""
        timeout = cast(timedelta, activity.info().heartbeat_timeout).total_seconds()
        try:
            while True:
                await trio.sleep(timeout / _BEATS_PER_TIMEOUT)
                await _heartbeat(self._survivor)
        finally:
            self.hand_over(drop_tools=True)  # Temporal wants it back, or it has ended already.


class _ShuttingDown(SessionError):
    """Another worker is to take the turn at once."""


async def _submit_wake(
    engine: TemporalEngine,
    session_id: str,
    position: int,
    task_queue: str | None = None,
    **options: Any,
) -> None:
    request = cast(TurnRequest, {**wake_request(session_id, position), **options})
    await engine.enqueue(request, task_queue=task_queue)
    await engine.store.submissions.clear_deadline(session_id, position)


async def _home_of(store: Store, session_id: str) -> str | None:
    """The task queue whose workers have this conversation's agent."""
    row = await store.submissions.get(session_id, HOME)
    return (row.data | row.notes).get("task_queue") if row else None


async def _set_home(store: Store, session_id: str, task_queue: str) -> None:
    if await _home_of(store, session_id) != task_queue:
        row, home = (session_id, HOME), {"task_queue": task_queue}
        if not await store.submissions.add(*row, home, ending={}):
            await store.submissions.postpone(*row, notes=home)  # Only a row's notes can change.


async def _add_late_receipt(store: Store) -> str | None:
    kept, _ = await add_receipt(store, (await _ask_for_orders())["submission"])
    return kept.get("receipt")


async def _call(function: Callable[..., Awaitable[Any]], *args: object) -> Any:
    return await on_asyncio(function)(*args)


@on_asyncio
async def _heartbeat(survivor: str | None) -> None:
    activity.heartbeat(survivor)


@on_asyncio
async def _ask_for_orders() -> Orders:
    """A query sees every signal that was acknowledged before it."""
    info = activity.info()
    handle = activity.client().get_workflow_handle(
        info.workflow_id or "", run_id=info.workflow_run_id
    )
    try:
        orders: Orders | None = await handle.query(
            payloads.ORDERS,
            reject_condition=QueryRejectCondition.NOT_OPEN,
            rpc_timeout=info.heartbeat_timeout,
        )
    except WorkflowQueryRejectedError:
        orders = None
    except (RPCError, WorkflowQueryFailedError) as error:
        raise SessionError(f"its workflow did not answer: {error}", kind="process") from None
    if orders is None:
        raise SessionError("it ended while this worker was paused", kind="process")
    return orders
