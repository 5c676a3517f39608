"""Two small workflows, which keep the rules in `runner/engine.py`. Neither holds any messages.

A turn's workflow holds its request, whether it was cancelled, and at last its ending. Its id makes
a submission idempotent. A conversation's workflow holds only its `Line`, and ends when that is
empty. It calls the first turn with `GO`, and waits until that turn leaves or steps aside.

This code also replays the workflows that earlier releases started. So a step may be added only
where it takes an input, a signal or a result that those releases never gave, or else behind
`workflow.patched`.
"""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

from attrs import Factory, asdict, define, fields_dict
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    FailureError,
    WorkflowAlreadyStartedError,
    is_cancelled_exception,
)

from bareloop.errors import SessionError, TurnCancelled
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.payloads import Later, Orders, RunInput, TurnInput
from bareloop.runner.requests import Cancel, Ending, continues, encode_ending

_MAX_TURNS = 1000
_MAX_EVENTS = 250
_FIRST_LOOK, _LAST_LOOK = 60, 3600  # Seconds between looks for a change that nobody reported.
_DAY = 86_400

# For a worker that died or handed over, a conversation that is still owned, a store that is down.
_TAKEOVERS = RetryPolicy(
    initial_interval=timedelta(seconds=0.25),
    backoff_coefficient=1.5,
    maximum_interval=timedelta(seconds=30),
)
_EAGERLY = RetryPolicy(maximum_interval=timedelta(seconds=5))
_API_WAITS, _MAX_RETRY_AFTER = (1, 5, 25), 600  # For a submission that has no `retry_for`.


@define
class Line:
    """The workflow ids of a conversation's turns. A client rebuilds it from the signals."""

    #: Those that can run, the running one first.
    turns: list[str]
    held: list[str] = Factory(list)
    timers: dict[str, float] = Factory(dict)
    #: How often each has stepped aside. `GO` says so, or a late copy of it would pass for new.
    asides: dict[str, int] = Factory(dict)
    #: Seconds until held turns are tried unasked, in case a plain loop has answered the calls.
    patience: float = _FIRST_LOOK

    @classmethod
    def read(cls, given: dict[str, Any]) -> "Line":
        return cls(**{key: value for key, value in given.items() if key in fields_dict(cls)})

    def __contains__(self, turn: str) -> bool:
        return turn in self.turns or turn in self.held or turn in self.timers

    def join(self, turn: str) -> None:
        self.timers.pop(turn, None)
        if turn not in self:
            self.turns.append(turn)

    def schedule(self, turn: str, at: float | None) -> None:
        if at is None:
            self.timers.pop(turn, None)
        elif turn not in self:
            self.timers[turn] = at

    def step_aside(self, turn: str, count: int, is_held: bool) -> None:
        """Be held, or else let those go first that were held."""
        self.asides[turn] = count
        if is_held and turn in self.turns:
            self.turns.remove(turn)
            self.held.append(turn)
        else:
            self.release()

    def leave(self, turn: str) -> None:
        if turn in self.turns:
            self.turns.remove(turn)
            self.asides.pop(turn, None)
            self.patience = _FIRST_LOOK
            self.release()

    def forget(self, turn: str) -> None:
        """Its conversation was deleted, and a new turn is about to take its id."""
        self.turns = [each for each in self.turns if each != turn]
        self.held = [each for each in self.held if each != turn]
        self.timers.pop(turn, None)
        self.asides.pop(turn, None)

    def release(self) -> None:
        self.turns, self.held = self.held + self.turns, []

    def admit_timers(self, now: float) -> None:
        for turn, at in sorted(self.timers.items(), key=lambda each: each[1]):
            if at <= now:
                self.join(turn)


@workflow.defn(name=payloads.CONVERSATION, sandboxed=False)
class ConversationWorkflow:
    """Calls the turns of one conversation, one at a time. Its input is a `Line` as a dict."""

    @workflow.init
    def __init__(self, given: dict[str, Any]) -> None:
        self._line = Line.read(given)
        self._called: str | None = None

    @workflow.run
    async def run(self, given: dict[str, Any]) -> None:
        line = self._line
        while True:
            await workflow.wait_condition(workflow.all_handlers_finished)
            line.admit_timers(workflow.time())
            if not (line.turns or line.held or line.timers):
                return
            if _is_long():
                workflow.continue_as_new(asdict(line))
            await (self._see_through(line.turns[0]) if line.turns else self._rest())

    async def _see_through(self, turn: str) -> None:
        line, patience = self._line, _FIRST_LOOK
        self._called, count = turn, line.asides.get(turn)

        def is_done() -> bool:
            is_gone = turn not in line.turns or turn != self._called
            return is_gone or line.asides.get(turn) != count or _is_long()

        # The call is repeated to find a turn that was terminated, and so will never leave.
        while await _signal(turn, payloads.GO, *([count] if count else [])):
            if await _wait(is_done, patience):
                return
            patience = min(2 * patience, _LAST_LOOK)
        if turn == self._called:
            line.leave(turn)

    async def _rest(self) -> None:
        """Until a turn joins, a timer changes or is due, or the held turns are to be tried."""
        line, timers = self._line, dict(self._line.timers)
        pauses = [at - workflow.time() for at in timers.values()]
        pause = min([*pauses, line.patience] if line.held else pauses)
        if not await _wait(lambda: bool(line.turns) or line.timers != timers or _is_long(), pause):
            line.patience = min(2 * line.patience, _DAY)
            line.release()

    @workflow.signal(name=payloads.JOIN)
    async def join(self, turn: str, is_later_part: bool = False) -> None:
        line = self._line
        line.admit_timers(workflow.time())
        # It has left and is back before `_see_through` could notice.
        if turn == self._called and turn not in line and workflow.patched("rejoin"):
            self._called = None
        if is_later_part or turn in line or len(line.turns) + len(line.held) < _MAX_TURNS:
            line.join(turn)
        else:
            await _turn_away(turn, "turns waiting")

    @workflow.signal(name=payloads.SCHEDULE)
    async def schedule(self, turn: str, at: float | None) -> None:
        if at is None or turn in self._line or len(self._line.timers) < _MAX_TURNS:
            self._line.schedule(turn, at)
        else:
            await _turn_away(turn, "timers")

    @workflow.signal(name=payloads.STEP_ASIDE)
    def step_aside(self, turn: str, count: int, is_held: bool) -> None:
        self._line.step_aside(turn, count, is_held)

    @workflow.signal(name=payloads.LEAVE)
    def leave(self, turn: str) -> None:
        self._line.leave(turn)

    @workflow.signal(name=payloads.FORGET)
    def forget(self, turn: str) -> None:
        self._line.forget(turn)


@workflow.defn(name=payloads.TURN, sandboxed=False)
class TurnWorkflow:
    """Waits to be called, and then has workers try its request until one gives an ending."""

    @workflow.init
    def __init__(self, submission: TurnInput) -> None:
        self._submission = submission
        self._name = workflow.info().workflow_id
        self._conversation = payloads.conversation_workflow(submission["session_id"])
        self._cancel, self._asides = submission.get("carried", (None, 0))
        self._go = "carried" in submission
        self._ended = False
        submission.setdefault("submitted_at", workflow.info().workflow_start_time.timestamp())

    @workflow.run
    async def run(self, submission: TurnInput) -> Ending:
        try:
            if self._submission.get("receipt", "") is None:
                await self._add_receipt()
            await self._wait_in_line()
            ending = self._dropped() if "carried" not in submission else None
            ending = ending or await self._run_with_retries()
        except (ActivityError, asyncio.CancelledError) as error:
            ending = encode_ending(None, _explain(error))

        # A turn that was never called just ends, and its conversation finds it gone. To leave
        # unasked could cross with the call, which stalls both workflows for seconds.
        self._ended = True
        if submission.get("at", 0) > workflow.time():
            await _signal(self._conversation, payloads.SCHEDULE, self._name, None)
        while self._go:  # It may be put in line and called again meanwhile.
            self._go = False
            await _signal(self._conversation, payloads.LEAVE, self._name)
        return ending

    def _dropped(self) -> Ending | None:
        """A cancel ends a prompt that has not begun. A later part has an answer to store."""
        if self._cancel is None or (
            continues(self._submission) and "retry_for" in self._submission
        ):
            return None
        return encode_ending(None, TurnCancelled(self._cancel["reason"]))

    def _is_called(self) -> bool:
        return self._go or self._dropped() is not None

    async def _add_receipt(self) -> None:
        """As soon as the store is back, since until then a delete cannot reach this turn."""
        timeout = timedelta(seconds=self._submission["takeover_after"])
        self._submission["receipt"] = receipt = await workflow.execute_activity(
            payloads.ADD_RECEIPT, start_to_close_timeout=timeout, retry_policy=_EAGERLY
        )
        workflow.upsert_memo({payloads.RECEIPT: receipt})

    async def _wait_in_line(self) -> None:
        # A wake joins by itself. So does a turn whose client may have died before it could tell
        # the conversation, since twice does no harm.
        given = self._submission
        margin = 0 if "wake" in given and "at" in given else given["takeover_after"]
        if not await _wait(self._is_called, max(given.get("at", 0) - workflow.time(), 0) + margin):
            await self._join()
            await workflow.wait_condition(self._is_called)

    async def _join(self) -> None:
        """Signal-with-start, which a workflow does not have."""
        while not await _signal(self._conversation, payloads.JOIN, *join_args(self._submission)):
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await workflow.start_child_workflow(
                    payloads.CONVERSATION,
                    {"turns": [self._name]},
                    id=self._conversation,
                    task_timeout=workflow.info().task_timeout,
                    cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                )
                return

    async def _run_with_retries(self) -> Ending:
        """Before there was `retry_for`, the workflow itself went on after an `ApiError`."""
        ending = await self._run()
        for pause in () if "retry_for" in self._submission else _API_WAITS:
            error = ending["error"] or {}
            hint = error.get("retry_after") or 0
            if not error.get("retryable") or hint > _MAX_RETRY_AFTER:
                break
            await _wait(lambda: self._cancel is not None, max(pause, hint))
            ending = await self._run()
        return ending

    async def _run(self) -> Ending:
        given = self._submission
        while True:
            # A cancel leaves this be: only a worker can tell whether the turn has already finished.
            outcome = await workflow.execute_activity(
                payloads.RUN,
                {key: value for key, value in given.items() if key in RunInput.__annotations__},
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=given["takeover_after"]),
                retry_policy=_TAKEOVERS,
            )
            if "stop_reason" in outcome:
                return cast(Ending, outcome)
            if dropped := await self._wait_for_next_try(outcome):
                return dropped
            if _is_long():
                carried = self._cancel, self._asides
                workflow.continue_as_new({**given, "carried": carried}, memo=workflow.memo())

    async def _wait_for_next_try(self, later: Later) -> Ending | None:
        if later["until"] is not None:
            await _wait(lambda: self._cancel is not None, later["until"] - workflow.time())
            return None
        self._go, self._asides = False, self._asides + 1
        aside = self._name, self._asides, later["held"]
        await _signal(self._conversation, payloads.STEP_ASIDE, *aside)
        await workflow.wait_condition(self._is_called)
        return self._dropped()

    @workflow.signal(name=payloads.GO)
    def go(self, asides: int = 0) -> None:
        self._go = self._go or asides == self._asides or self._ended

    @workflow.signal(name=payloads.CANCEL)
    def cancel(self, cancel: Cancel) -> None:
        self._cancel = self._cancel or cancel

    @workflow.query(name=payloads.ORDERS)
    def orders(self) -> Orders | None:
        if self._ended:
            return None
        at = self._submission["submitted_at"]
        return Orders(submission=self._submission, cancel=self._cancel, submitted_at=at)


def join_args(submission: TurnInput) -> list[object]:
    """The arguments of `JOIN`. Even a full line takes an answer or a wake."""
    name = payloads.turn_workflow(submission["session_id"], submission["turn_id"])
    return [name, True] if continues(submission) and "retry_for" in submission else [name]


def _is_long() -> bool:
    return workflow.info().get_current_history_length() > _MAX_EVENTS


async def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait on a timer of Temporal's, which takes up to a century. False if it ran out."""
    try:
        await workflow.wait_condition(condition, timeout=min(max(seconds, 0.001), 36_500 * _DAY))
    except TimeoutError:
        return False
    return True


async def _signal(workflow_id: str, name: str, *args: object) -> bool:
    """False if that workflow is not running."""
    try:
        await workflow.get_external_workflow_handle(workflow_id).signal(name, args=args)
    except FailureError:
        return False
    return True


async def _turn_away(turn: str, what: str) -> None:
    reason = f"its conversation has {_MAX_TURNS:,} {what}; submit a new one later"
    await _signal(turn, payloads.CANCEL, Cancel(reason=reason))


def _explain(error: BaseException) -> Exception:
    if is_cancelled_exception(error):
        return TurnCancelled("its workflow was cancelled")
    message = f"Temporal gave the turn up; see the workers' logs ({error.__cause__})"
    return SessionError(message, kind="process")
