"""One worker's try at a turn, on trio: a `Job`, with heartbeats and a relay for its watchers."""

from datetime import timedelta

import trio
from temporalio import activity
from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import QueryRejectCondition
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from bareloop import (
    ConfigError,
    SessionError,
    Store,
)
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.payloads import Beat, Orders
from bareloop.integrations.temporal.relay import Relay
from bareloop.runner.job import Briefing, Job, MakeLoop, Notes, Postponed
from bareloop.runner.requests import Ending, encode_ending
from bareloop.secrets import get_logger

logger = get_logger("bareloop.temporal")

_BEATS_PER_TIMEOUT = 2.5  # So that one may be lost.


class Attempt:
    def __init__(
        self, given: payloads.Job, store: Store, make_loop: MakeLoop, progress_every: float
    ) -> None:
        info = activity.info()
        assert info.heartbeat_timeout is not None
        self._session_id, self._turn_id = given["session_id"], given["turn_id"]
        self._store = store
        self._row = self._session_id, payloads.terms_id(self._turn_id)
        self._progress_every = progress_every
        self._number = info.attempt
        self._timeout = info.heartbeat_timeout.total_seconds()
        self._job = Job(store, make_loop, self._turn_id, retry_for=31)

    async def run(self) -> Ending:
        """Raises `ApplicationError` to have Temporal try again, on any worker."""
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._beat)
            with trio.CancelScope(shield=True):
                relay = Relay(self._store, self._session_id, self._turn_id, self._job.log)
                ending = await relay.serve_during(self._try)
            nursery.cancel_scope.cancel()
        if ending is None:
            raise try_again("its worker was shutting down", at_once=True)
        return ending

    def hand_over(self) -> None:
        """Leave the turn to another worker, when this round is done."""
        self._job.hand_over()

    async def _try(self) -> Ending | None:
        try:
            async with self._store.open(self._session_id) as journal:
                outcome = await self._job.run(journal, self._read, self._begin)
                if not isinstance(outcome, Postponed):
                    return outcome
                await self._store.submissions.postpone(*self._row, notes=outcome.notes)
                if outcome.until or outcome.held:
                    raise try_again("it was put aside")
                return None
        except SessionError as error:
            raise try_again(str(error)) from None
        except ConfigError as error:
            return encode_ending(None, error)

    async def _read(self) -> Briefing:
        orders = await _ask_for_orders()
        await self._store.submissions.add(*self._row, {}, ending={})
        row = await self._store.submissions.get(*self._row)
        return Briefing(orders["submission"], orders["cancel"], row.notes if row else {}, [])

    async def _begin(self, notes: Notes) -> bool:
        return await self._store.submissions.begin(*self._row, notes)

    async def _beat(self) -> None:
        """From trio, so that a blocked trio thread counts as a dead worker."""
        try:
            while True:
                await trio.sleep(self._timeout / _BEATS_PER_TIMEOUT)
                await _heartbeat(Beat(attempt=self._number, text="", tools=[]))
        finally:
            self._job.hand_over(drop_tools=True)  # Temporal wants it back, or it has ended already.


def try_again(why: str, *, at_once: bool = False) -> ApplicationError:
    return ApplicationError(
        why,
        next_retry_delay=timedelta(milliseconds=1) if at_once else None,
        category=ApplicationErrorCategory.BENIGN,  # Spares the log a traceback.
    )


@on_asyncio
async def _heartbeat(beat: Beat) -> None:
    activity.heartbeat(beat)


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
        raise try_again(f"its workflow did not answer: {error}") from None
    if orders is None:
        raise try_again("it ended while this worker was paused")
    return orders
