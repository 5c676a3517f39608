"""Following a turn from afar, by the heartbeats that its worker sends to Temporal."""

import json
from collections.abc import Awaitable, Callable
from typing import Self

import trio
from attrs import frozen
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus

from bareloop.integrations.temporal.payloads import Beat

_LOOK_EVERY = 0.25


@frozen(kw_only=True)
class TurnProgress:
    """A turn as it stands. Each one replaces the last.

    `text` is the current reply so far, as in `EventStream.snapshot`, and `tools` names those that
    are running. `problem` says why the last worker gave the turn up, while it waits for the next.
    """

    running: bool
    text: str = ""
    tools: tuple[str, ...] = ()
    problem: str | None = None


class Follower:
    def __init__(self, describe: Callable[[], Awaitable[WorkflowExecutionDescription]]) -> None:
        self._describe = describe
        self._last: TurnProgress | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TurnProgress:
        while True:
            if self._last is not None:
                await trio.sleep(_LOOK_EVERY)
            description = await self._describe()
            if description.status is not WorkflowExecutionStatus.RUNNING:
                raise StopAsyncIteration
            if (progress := _read(description)) != self._last:
                self._last = progress
                return progress


def _read(description: WorkflowExecutionDescription) -> TurnProgress:
    for pending in description.raw_description.pending_activities:
        if pending.state != PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
            return TurnProgress(running=False, problem=pending.last_failure.message or None)
        for payload in pending.heartbeat_details.payloads:
            beat: Beat = json.loads(payload.data)
            if beat["attempt"] == pending.attempt:
                return TurnProgress(running=True, text=beat["text"], tools=tuple(beat["tools"]))
        return TurnProgress(running=True)
    return TurnProgress(running=False)
