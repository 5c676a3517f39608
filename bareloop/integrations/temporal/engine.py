"""The `Engine` that keeps turns in Temporal. Nothing here needs a worker to be up."""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast

import trio
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from bareloop import ConfigError, SessionError, Store, TurnCancelled
from bareloop.adapters import open_plain_nursery, require_trio
from bareloop.integrations.temporal import payloads
from bareloop.integrations.temporal.connection import SdkThread, refusal
from bareloop.integrations.temporal.payloads import Line, Submission
from bareloop.integrations.temporal.relay import Listener
from bareloop.runner.engine import InLine, Tune, line_is_full, pass_on
from bareloop.runner.requests import (
    Cancel,
    Ending,
    TurnRequest,
    encode_ending,
    outline_of,
    request_digest,
)

T = TypeVar("T")
Handle = WorkflowHandle[Any, Any]


class TemporalEngine:
    def __init__(
        self,
        sdk: Client,
        thread: SdkThread,
        store: Store,
        task_queue: str,
        takeover_after: float,
        max_waiting: int | None,
    ) -> None:
        self.store = store
        self._sdk = sdk
        self._thread = thread
        self._task_queue = task_queue
        self._takeover_after = takeover_after
        self._max_waiting = max_waiting

    async def enqueue(self, order: TurnRequest, output_type: object = None) -> tuple[str, bool]:
        require_trio()
        payloads.require_small(order)
        session_id = order["session_id"]
        with trio.move_on_after(1), contextlib.suppress(SessionError):
            order["position"] = await self.store.submissions.position(session_id)
        submission = Submission(**order, takeover_after=self._takeover_after)
        kept = await self._call(session_id, order["turn_id"], self._start, submission)
        # So that `store.read` knows the conversation at once. The turn does not depend on this.
        with trio.move_on_after(1), contextlib.suppress(SessionError):
            await self.store.submissions.add(session_id, payloads.MARK, {}, ending={})
        return kept

    async def status(self, session_id: str, turn_id: str) -> Literal["unknown", "open", "ended"]:
        return await self._call(session_id, turn_id, _standing)

    async def request(self, session_id: str, turn_id: str) -> TurnRequest | None:
        with contextlib.suppress(ConfigError):
            return await self._call(session_id, turn_id, _outline)
        kept = await self.store.submissions.get(session_id, payloads.terms_id(turn_id))
        return cast(TurnRequest | None, kept and kept.data)

    async def line(self, session_id: str) -> list[InLine]:
        async def find(_: Handle) -> list[InLine]:
            turns = await _still_open(await self._joined(session_id), None)
            outlines = [await _outline(each) for each in turns]
            return [InLine(each["turn_id"], "ready", each) for each in outlines]

        return await self._call(session_id, "", find)

    async def describe(self, session_id: str, turn_id: str) -> WorkflowExecutionDescription:
        return await self._call(session_id, turn_id, WorkflowHandle.describe)

    async def ending(self, session_id: str, turn_id: str) -> Ending:
        try:
            ending: Ending = await self._call(session_id, turn_id, WorkflowHandle.result)
        except WorkflowFailureError as failure:
            reason = f"its workflow was ended in Temporal ({failure.cause})"
            return encode_ending(None, TurnCancelled(reason))
        return ending

    async def cancel(self, session_id: str, turn_id: str, cancel: Cancel) -> bool:
        taken = False

        async def send_ahead() -> None:
            nonlocal taken
            with contextlib.suppress(SessionError):
                taken = await pass_on(self.store, session_id, turn_id, cancel)

        # The order that a `Job` needs is to record and then send. To send ahead is only quicker.
        async with open_plain_nursery() as nursery:
            nursery.start_soon(send_ahead)
            await self._call(session_id, turn_id, _record, cancel)
        return await pass_on(self.store, session_id, turn_id, cancel) or taken

    @asynccontextmanager
    async def listen(self, session_id: str, turn_id: str) -> AsyncIterator[Tune]:
        is_open = _is_open(await self.describe(session_id, turn_id))
        listener = Listener(self.store, session_id, turn_id)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(listener.await_ending, partial(self.ending, session_id, turn_id))
            if is_open:
                nursery.start_soon(listener.keep_asking)
            yield listener.tune
            nursery.cancel_scope.cancel()

    async def _call(
        self, session_id: str, turn_id: str, function: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """Run a function of the turn's workflow handle on asyncio."""
        require_trio()
        handle = self._sdk.get_workflow_handle(payloads.turn_workflow(session_id, turn_id))
        try:
            return await self._thread.call(function, handle, *args)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise refusal(error) from None
            raise ConfigError(
                f"Temporal has no turn {turn_id!r} of {session_id!r}: it was never "
                "submitted, or it ended longer ago than the namespace's retention"
            ) from None

    # On asyncio

    async def _start(self, turn: Handle, submission: Submission) -> tuple[str, bool]:
        session_id, most = submission["session_id"], self._max_waiting
        if (
            most is not None
            and "resolution" not in submission
            and len(joined := await self._joined(session_id)) >= most
            and len(await _still_open(joined, most)) == most
            and await _standing(turn) == "unknown"
        ):
            raise line_is_full(session_id, most)
        start = partial(
            self._sdk.start_workflow,
            task_queue=self._task_queue,
            # A frozen worker may hold a step of either workflow for this long.
            task_timeout=timedelta(seconds=min(self._takeover_after, 10)),
        )
        digest, is_new = request_digest(submission), True
        try:
            await start(
                payloads.TURN,
                submission,
                id=turn.id,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo={payloads.DIGEST: digest},
            )
        except WorkflowAlreadyStartedError:
            earlier = await turn.describe()
            kept: str = await earlier.memo_value(payloads.DIGEST)
            if kept != digest or not _is_open(earlier):
                return kept, False
            is_new = False
        line = partial(start, payloads.CONVERSATION, id=payloads.conversation_workflow(session_id))
        try:
            await line(Line(turns=[turn.id]))
        except WorkflowAlreadyStartedError:
            await line(Line(turns=[]), start_signal=payloads.JOIN, start_signal_args=[turn.id])
        else:
            with contextlib.suppress(RPCError):  # It is first, so it need not wait to be called.
                await turn.signal(payloads.GO)
        return digest, is_new

    async def _joined(self, session_id: str) -> list[Handle]:
        """The turns in line, from the signals that it has had. Some of them may have ended."""
        conversation = self._sdk.get_workflow_handle(payloads.conversation_workflow(session_id))
        try:
            events = (await conversation.fetch_history()).events
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return []
        names = dict.fromkeys(_data(events[0].workflow_execution_started_event_attributes)["turns"])
        for event in events:
            signal = event.workflow_execution_signaled_event_attributes
            if signal.signal_name == payloads.JOIN:
                names[_data(signal)] = None
            elif signal.signal_name == payloads.LEAVE:
                names.pop(_data(signal), None)
        return list(map(self._sdk.get_workflow_handle, names))


async def _still_open(turns: list[Handle], limit: int | None) -> list[Handle]:
    found: list[Handle] = []
    for turn in turns:
        if len(found) != limit and await _standing(turn) == "open":
            found.append(turn)
    return found


async def _outline(turn: Handle) -> TurnRequest:
    start = await anext(turn.fetch_history_events(page_size=1))
    return outline_of(_data(start.workflow_execution_started_event_attributes))


def _data(event: Any) -> Any:
    return json.loads(event.input.payloads[0].data)


def _is_open(description: WorkflowExecutionDescription) -> bool:
    return description.status is WorkflowExecutionStatus.RUNNING


async def _standing(turn: Handle) -> Literal["unknown", "open", "ended"]:
    try:
        return "open" if _is_open(await turn.describe()) else "ended"
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        return "unknown"


async def _record(turn: Handle, cancel: Cancel) -> None:
    try:
        await turn.signal(payloads.CANCEL, cancel)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        await turn.describe()  # It has ended, unless this fails too.
