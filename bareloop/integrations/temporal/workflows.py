"""Two small workflows. Neither holds any history.

A turn's workflow holds its prompt, whether it was cancelled, and at last its ending. Its id makes
a submission idempotent. A conversation's workflow holds only the order of the turns in its line,
and ends when there are none.

Running workflows are replayed by this code, so every step and constant here is part of version 1.
"""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    FailureError,
    WorkflowAlreadyStartedError,
    is_cancelled_exception,
)

from bareloop import SessionError, SessionErrorKind, TurnCancelled, from_dict, to_dict
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.payloads import Job, Line, Orders, Submission
from bareloop.runner.requests import Cancel, Ending, encode_ending

_MAX_TURNS = 1000
_MAX_EVENTS = 250
_FIRST_LOOK, _LAST_LOOK = 60, 3600  # Seconds between looks for a turn that was terminated.

# For a worker that died or handed over, a conversation that is still owned, a store that is down.
_TAKEOVERS = RetryPolicy(
    initial_interval=timedelta(seconds=0.25),
    backoff_coefficient=1.5,
    maximum_interval=timedelta(seconds=30),
    maximum_attempts=100,
)
_API_WAITS = (1, 5, 25)  # After a retryable `ApiError`, which the loop's own handler gave up on.
_MAX_RETRY_AFTER = 600


@workflow.defn(name=payloads.CONVERSATION, sandboxed=False)
class ConversationWorkflow:
    @workflow.init
    def __init__(self, line: Line) -> None:
        self._turns = list(line["turns"])

    @workflow.run
    async def run(self, line: Line) -> None:
        while True:
            await workflow.wait_condition(workflow.all_handlers_finished)
            if not self._turns:
                return
            if _is_long():
                workflow.continue_as_new(Line(turns=self._turns))
            await self._see_through(self._turns[0])

    async def _see_through(self, turn: str) -> None:
        patience = _FIRST_LOOK
        while await _signal(turn, payloads.GO):
            with contextlib.suppress(TimeoutError):
                return await workflow.wait_condition(
                    lambda: turn not in self._turns or _is_long(), timeout=patience
                )
            patience = min(2 * patience, _LAST_LOOK)
        self.leave(turn)

    @workflow.signal(name=payloads.JOIN)
    async def join(self, turn: str) -> None:
        if turn in self._turns:
            return
        if len(self._turns) < _MAX_TURNS:
            self._turns.append(turn)
        else:
            reason = f"its conversation has {_MAX_TURNS:,} turns waiting; submit a new one later"
            await _signal(turn, payloads.CANCEL, Cancel(reason=reason))

    @workflow.signal(name=payloads.LEAVE)
    def leave(self, turn: str) -> None:
        if turn in self._turns:
            self._turns.remove(turn)


@workflow.defn(name=payloads.TURN, sandboxed=False)
class TurnWorkflow:
    @workflow.init
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._name = workflow.info().workflow_id
        self._conversation = payloads.conversation_workflow(submission["session_id"])
        self._go = self._ended = False
        self._cancel: Cancel | None = None

    @workflow.run
    async def run(self, submission: Submission) -> Ending:
        try:
            await self._wait_in_line()
            if self._cancel is None:
                ending = await self._run_with_retries()
            else:
                ending = encode_ending(None, TurnCancelled(self._cancel["reason"]))
        except (ActivityError, asyncio.CancelledError) as error:
            ending = encode_ending(None, _explain(error))

        # A turn that was never called just ends, and its conversation finds it gone. To leave
        # unasked could cross with the call, which stalls both workflows for seconds.
        self._ended = True
        while self._go:  # It may be put in line and called again meanwhile.
            self._go = False
            await _signal(self._conversation, payloads.LEAVE, self._name)
        return ending

    async def _wait_in_line(self) -> None:
        def is_called() -> bool:
            return self._go or self._cancel is not None

        try:
            await workflow.wait_condition(is_called, timeout=self._submission["takeover_after"])
        except TimeoutError:
            await self._join()  # Its client may have died before it could. Twice does no harm.
            await workflow.wait_condition(is_called)

    async def _join(self) -> None:
        """Signal-with-start, which a workflow does not have."""
        while not await _signal(self._conversation, payloads.JOIN, self._name):
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await workflow.start_child_workflow(
                    payloads.CONVERSATION,
                    Line(turns=[self._name]),
                    id=self._conversation,
                    task_timeout=workflow.info().task_timeout,
                    cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                )
                return

    async def _run_with_retries(self) -> Ending:
        ending = await self._run(0)
        for retries, wait in enumerate(_API_WAITS, 1):
            error = ending["error"] or {}
            hint = error.get("retry_after") or 0
            if not error.get("retryable") or hint > _MAX_RETRY_AFTER:
                break
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._cancel is not None, timeout=max(wait, hint)
                )
            spent, ending = from_dict(ending["usage"]), await self._run(retries)
            ending["usage"] = to_dict(spent + from_dict(ending["usage"]))
        return ending

    async def _run(self, retries: int) -> Ending:
        # A cancel leaves this be: only a worker can tell whether the turn has already finished.
        given = self._submission
        ending: Ending = await workflow.execute_activity(
            payloads.RUN,
            Job(session_id=given["session_id"], turn_id=given["turn_id"], retries=retries),
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=timedelta(seconds=given["takeover_after"]),
            retry_policy=_TAKEOVERS,
        )
        return ending

    @workflow.signal(name=payloads.GO)
    def go(self) -> None:
        self._go = True

    @workflow.signal(name=payloads.CANCEL)
    def cancel(self, cancel: Cancel) -> None:
        self._cancel = self._cancel or cancel

    @workflow.query(name=payloads.ORDERS)
    def orders(self) -> Orders | None:
        if self._ended:
            return None
        return Orders(submission=self._submission, cancel=self._cancel)


def _is_long() -> bool:
    return workflow.info().get_current_history_length() > _MAX_EVENTS


async def _signal(workflow_id: str, name: str, *args: object) -> bool:
    """False if that workflow is not running."""
    try:
        await workflow.get_external_workflow_handle(workflow_id).signal(name, args=args)
    except FailureError:
        return False
    return True


def _explain(error: BaseException) -> Exception:
    if is_cancelled_exception(error):
        return TurnCancelled("its workflow was cancelled")
    return SessionError(
        f"no worker could finish the turn in {_TAKEOVERS.maximum_attempts} tries; "
        f"check their logs and the store. The last try ended with: {error.__cause__}",
        kind=SessionErrorKind.PROCESS,
    )
