"""`open_temporal`, whose engine keeps its line in Temporal. Nothing here needs a worker to be up.

A line and its turns are read from their workflows' histories, since a query would need a worker.

Each request also has a receipt: a row in `store.submissions` that is never in that table's line.
It holds the request's position and its job's notes, and outlasts Temporal's retention. Since
`store.delete` erases it, a workflow whose receipt is gone belongs to a deleted conversation. Such a
workflow runs nothing, is not listed, and gives up its id to a new submission. If the store is down
at the submission, a worker adds the receipt when it is back.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, cast

import trio
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from bareloop import clock
from bareloop.errors import ConfigError, SessionError, TurnCancelled
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.connection import connect, open_sdk_thread, refusal
from bareloop.integrations.temporal.payloads import TurnInput, receipt_id
from bareloop.integrations.temporal.relay import EventReceiver
from bareloop.integrations.temporal.workflows import Line, join_args
from bareloop.runner.core import Runner
from bareloop.runner.engine import InLine, Tune, line_is_full, pass_on, unknown_turn
from bareloop.runner.requests import (
    Cancel,
    Ending,
    TurnRequest,
    continues,
    encode_ending,
    outline_of,
    request_digest,
    require_label,
)
from bareloop.runner.scheduler import remains_of
from bareloop.runner.stored import find_stored, outlast_outage
from bareloop.stores.store import Store
from bareloop.support import open_plain_nursery, require_attribute, require_number, require_trio

T = TypeVar("T")
Handle = WorkflowHandle[Any, Any]

RETRY_FOR = timedelta(minutes=1)
_STORE_PATIENCE = 3  # Seconds, after which a call that can do without the store goes on.
_REMEMBERED_TURNS = 2000
_LINE_METHODS = payloads.SCHEDULE, payloads.STEP_ASIDE, payloads.LEAVE, payloads.FORGET


@contextlib.asynccontextmanager
async def open_temporal(
    store: Store,
    *,
    address: str | None = None,
    namespace: str | None = None,
    task_queue: str = "bareloop",
    takeover_after: float = 10,
    max_waiting: int | None = None,
    retry_for: timedelta | None = RETRY_FOR,
) -> AsyncIterator[Runner]:
    """A runner whose turns run on workers. `store` is on the PostgreSQL database that they use.

    A turn submitted here goes to another worker when its own is silent for `takeover_after` s.
    With `max_waiting`, `submit` first asks how long the line is, and refuses to add to one that
    long. Calls that overlap may overshoot it. Past 1,000, a turn always ends as `TurnCancelled`.
    `retry_for` is as in `open_runner`.
    """
    require_trio()
    require_attribute("store", store, "submissions", "the result of `async with open_store(...)`")
    require_label("task_queue", task_queue)
    require_number("takeover_after", takeover_after, least=1)
    require_number("max_waiting", max_waiting, least=1, whole=True, optional=True)
    if takeover_after > 86_400:
        raise ConfigError(f"takeover_after must be at most 86400 s, a day, not {takeover_after!r}")
    if retry_for is not None and (not isinstance(retry_for, timedelta) or retry_for < timedelta()):
        raise ConfigError(f"retry_for is a timedelta that is not negative, not {retry_for!r}")
    async with open_sdk_thread() as call:
        sdk = await call(connect, address, namespace)
        yield Runner(
            TemporalEngine(sdk, call, store, task_queue, takeover_after, retry_for, max_waiting)
        )


class _OpenTurn(NamedTuple):
    """What the history of a turn's workflow says."""

    outline: TurnInput
    #: It is a prompt that was cancelled, so it does not begin if it has not yet.
    is_dropped: bool
    was_tried: bool


class TemporalEngine:
    """An `Engine` on Temporal. `call` runs an async function on the event loop of `sdk`."""

    def __init__(
        self,
        sdk: Client,
        call: Callable[..., Awaitable[Any]],
        store: Store,
        task_queue: str,
        takeover_after: float,
        retry_for: timedelta | None = RETRY_FOR,
        max_waiting: int | None = None,
    ) -> None:
        self.store = store
        self._sdk = sdk
        self._on_asyncio = call
        self._task_queue = task_queue
        seconds = retry_for.total_seconds() if retry_for else 0
        self._options = {"takeover_after": takeover_after, "retry_for": seconds}
        self._max_waiting = max_waiting
        #: By run and length of history, so that listing a line does not fetch its prompts again.
        self._seen: dict[tuple[str, int], _OpenTurn] = {}

    async def enqueue(
        self, request: TurnRequest, output_type: object = None, *, task_queue: str | None = None
    ) -> tuple[str, bool]:
        require_trio()
        payloads.require_small(request)
        session_id, turn_id = request["session_id"], request["turn_id"]
        is_timer = request.get("at", 0) > clock.now().timestamp()
        if (most := self._max_waiting) and not is_timer and not continues(request):
            line = await self.names_in_line(session_id)
            if len(line.turns + line.held) >= most:  # Some may be cancelled or deleted.
                count = sum(each.state != "scheduled" for each in await self.line(session_id))
                if count >= most and await self.status(session_id, turn_id) == "unknown":
                    raise line_is_full(session_id, most)

        submission, digest = {**self._options, **request, "receipt": None}, request_digest(request)
        with trio.move_on_after(_STORE_PATIENCE), contextlib.suppress(SessionError):
            position = await self.store.submissions.position(session_id)
            kept, has_begun = await add_receipt(self.store, {**request, "position": position})
            if has_begun or kept.get("digest", digest) != digest:
                return kept.get("digest", digest), False
            submission |= {key: kept[key] for key in ("position", "receipt") if key in kept}
        return await self._call(self._start, submission, is_timer, task_queue or self._task_queue)

    async def status(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        if description := await self._call(self._turn(session_id, turn_id).describe):
            return "open" if description.status is WorkflowExecutionStatus.RUNNING else "ended"
        receipt = await self.store.submissions.get(session_id, receipt_id(turn_id))
        return "ended" if receipt and receipt.notes else "unknown"

    async def request(self, session_id: str, turn_id: str) -> TurnRequest | None:
        if receipt := await self.store.submissions.get(session_id, receipt_id(turn_id)):
            return cast(TurnRequest, receipt.data)
        found = await self._call(self._look, payloads.turn_workflow(session_id, turn_id))
        return found.outline if found else None

    async def line(self, session_id: str) -> list[InLine]:
        line = await self.names_in_line(session_id)
        states: dict[str, Any] = dict.fromkeys(line.turns, "ready")
        states |= dict.fromkeys(line.held, "held")
        states |= dict.fromkeys(sorted(line.timers, key=line.timers.__getitem__), "scheduled")
        entries: list[InLine] = []
        for state, turn in zip(states.values(), await self.look_at([*states]), strict=True):
            if turn is None:
                continue
            if state == "ready" and turn.was_tried and not entries:
                state = "begun"
            if state == "begun" or not turn.is_dropped:
                entries.append(InLine(turn.outline["turn_id"], state, turn.outline))
        with trio.move_on_after(_STORE_PATIENCE), contextlib.suppress(SessionError):
            return [each for each in entries if not await is_deleted(self.store, each.outline)]
        return entries

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        try:
            ending: Ending | None = await self._call(self._turn(session_id, turn_id).result)
        except WorkflowFailureError as failure:
            reason = f"its workflow was ended in Temporal ({failure.cause})"
            return encode_ending(None, TurnCancelled(reason))
        if ending is not None:
            return ending
        stored = await find_stored(self, session_id, turn_id)  # Temporal may have forgotten it.
        await outlast_outage(self.store, stored.catch_up)
        if stored.ending is None or await self.status(session_id, turn_id) == "unknown":
            raise unknown_turn(session_id, turn_id)
        return stored.as_ending()

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        taken = False

        async def send_ahead() -> None:
            nonlocal taken
            with contextlib.suppress(SessionError):
                taken = await pass_on(self.store, session_id, turn_id, cancel)

        async def record() -> bool:
            await self._turn(session_id, turn_id).signal(payloads.CANCEL, cancel)
            return True

        # The order that a `Job` needs is to record and then send. To send ahead is only quicker.
        with trio.CancelScope(shield=True):  # Or a caller who leaves could stop it halfway.
            async with open_plain_nursery() as nursery:
                nursery.start_soon(send_ahead)
                is_recorded = await self._call(record)
            taken = await pass_on(self.store, session_id, turn_id, cancel) or taken
        if not (is_recorded or taken) and await self.status(session_id, turn_id) != "ended":
            raise unknown_turn(session_id, turn_id)
        return taken

    @contextlib.asynccontextmanager
    async def listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        status = await outlast_outage(self.store, partial(self.status, session_id, turn_id))
        if status == "unknown":
            raise unknown_turn(session_id, turn_id)
        receiver = EventReceiver(self.store, session_id, turn_id)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(receiver.await_ending, partial(self.ending, session_id, turn_id))
            if status == "open":
                nursery.start_soon(receiver.keep_asking)
            yield receiver.tune
            nursery.cancel_scope.cancel()

    async def names_in_line(self, session_id: str) -> Line:
        """The line, from the signals that it has had. Some of its turns may have ended."""
        conversation = self._sdk.get_workflow_handle(payloads.conversation_workflow(session_id))
        if (history := await self._call(conversation.fetch_history)) is None:
            return Line([])
        [given] = _arguments(history.events[0].workflow_execution_started_event_attributes)
        line = Line.read(given)
        for event in history.events:
            got = event.workflow_execution_signaled_event_attributes
            sent = event.signal_external_workflow_execution_initiated_event_attributes
            if got.signal_name or sent.signal_name:
                line.admit_timers(event.event_time.ToDatetime(UTC).timestamp())
            if got.signal_name == payloads.JOIN:
                line.join(_arguments(got)[0])
            elif got.signal_name in _LINE_METHODS:
                getattr(line, got.signal_name)(*_arguments(got))
            elif sent.workflow_execution.workflow_id in line.held:  # It was called unasked.
                line.release()
        line.admit_timers(clock.now().timestamp())
        return line

    async def look_at(self, names: list[str]) -> list[_OpenTurn | None]:
        """For each of these workflows, None unless it is still open."""

        async def look() -> list[_OpenTurn | None]:
            found = []
            for at in range(0, len(names), 20):
                found += await asyncio.gather(*map(self._look, names[at : at + 20]))
            return found

        return await self._call(look) if names else []

    def _turn(self, session_id: str, turn_id: str) -> Handle:
        return self._sdk.get_workflow_handle(payloads.turn_workflow(session_id, turn_id))

    async def _call(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run a function of the SDK. It gives None for a workflow that Temporal does not have."""
        require_trio()
        try:
            return cast(T, await self._on_asyncio(lambda: _unless_missing(function(*args))))
        except RPCError as error:
            raise refusal(error) from None

    # On asyncio

    async def _look(self, name: str) -> _OpenTurn | None:
        turn = self._sdk.get_workflow_handle(name)
        description = await _unless_missing(turn.describe())
        if description is None or description.status is not WorkflowExecutionStatus.RUNNING:
            return None
        if (key := (description.run_id, description.history_length)) not in self._seen:
            events = (await turn.fetch_history()).events
            [submission] = _arguments(events[0].workflow_execution_started_event_attributes)
            submission["receipt"] = await description.memo_value(payloads.RECEIPT, None)
            signals = (each.workflow_execution_signaled_event_attributes for each in events)
            is_cancelled = any(each.signal_name == payloads.CANCEL for each in signals)
            self._seen[key] = _OpenTurn(
                cast(TurnInput, outline_of(submission)),
                is_cancelled and not continues(submission),
                any(each.HasField("activity_task_scheduled_event_attributes") for each in events),
            )
        found = self._seen[key]
        if len(self._seen) > _REMEMBERED_TURNS:
            del self._seen[next(iter(self._seen))]
        return found

    async def _start(
        self, submission: TurnInput, is_timer: bool, task_queue: str
    ) -> tuple[str, bool]:
        """Start the turn's workflow, and tell its conversation's."""
        session_id, receipt = submission["session_id"], submission.get("receipt")
        turn, digest = self._turn(session_id, submission["turn_id"]), request_digest(submission)
        start = partial(
            self._sdk.start_workflow,
            task_queue=task_queue,
            # A frozen worker may hold a step of either workflow for this long.
            task_timeout=timedelta(seconds=min(submission["takeover_after"], 10)),
        )
        line_id = payloads.conversation_workflow(session_id)
        memo = {payloads.DIGEST: digest, payloads.RECEIPT: receipt}
        reuse = WorkflowIDReusePolicy.REJECT_DUPLICATE
        is_new = True
        while True:
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await start(payloads.TURN, submission, id=turn.id, id_reuse_policy=reuse, memo=memo)
                break
            earlier = await turn.describe()
            kept = await earlier.memo()
            if not receipt or kept.get(payloads.RECEIPT) in (None, receipt):
                # A repeat keeps its place only if the line has heard of it by the time it returns.
                is_new, first = False, await self._look(turn.id)
                if kept[payloads.DIGEST] != digest or first is None or "at" in first.outline:
                    return kept[payloads.DIGEST], False
                is_timer = False
                break
            stale = self._sdk.get_workflow_handle(turn.id, run_id=earlier.run_id)
            await _unless_missing(stale.terminate(reason="its conversation was deleted"))
            line = self._sdk.get_workflow_handle(line_id)
            await _unless_missing(line.signal(payloads.FORGET, turn.id))
            reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE

        tell = partial(start, payloads.CONVERSATION, id=line_id)
        if is_timer:
            if "wake" not in submission:  # That joins by itself, so that no stale one is listed.
                timer = [turn.id, submission["at"]]
                await tell({"turns": []}, start_signal=payloads.SCHEDULE, start_signal_args=timer)
            return digest, is_new
        try:
            await tell({"turns": [turn.id]})
        except WorkflowAlreadyStartedError:
            args = join_args(submission)
            await tell({"turns": []}, start_signal=payloads.JOIN, start_signal_args=args)
        else:
            with contextlib.suppress(RPCError):  # It is first, so it need not wait to be called.
                await turn.signal(payloads.GO)
        return digest, is_new


async def add_receipt(store: Store, request: Any) -> tuple[dict[str, Any], bool]:
    """Gives the receipt that is kept, which may be an earlier one, and whether its turn began."""
    table, row = store.submissions, (request["session_id"], receipt_id(request["turn_id"]))
    new = remains_of(request) | {"digest": request_digest(request), "receipt": os.urandom(8).hex()}
    if not await table.add(*row, new, ending={}) and (earlier := await table.get(*row)):
        return earlier.data, bool(earlier.notes)
    return new, False


async def is_deleted(store: Store, request: Any) -> bool:
    """Whether the conversation of this submission, or of this activity, was deleted since."""
    if not request.get("receipt"):
        return False
    receipt = await store.submissions.get(request["session_id"], receipt_id(request["turn_id"]))
    return receipt is None or receipt.data.get("receipt") != request["receipt"]


async def _unless_missing(call: Awaitable[T]) -> T | None:
    try:
        return await call
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        return None


def _arguments(event: Any) -> list[Any]:
    return [json.loads(each.data) for each in event.input.payloads]
