"""One worker's try at a turn, on trio. Only the journal says what was already done."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

import trio
from attrs import evolve
from temporalio import activity
from temporalio.client import WorkflowQueryFailedError, WorkflowQueryRejectedError
from temporalio.common import QueryRejectCondition
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from bareloop import (
    BareLoop,
    ConfigError,
    EventStream,
    Journal,
    LoopError,
    Message,
    Prompt,
    SessionError,
    SessionErrorKind,
    StopReason,
    Store,
    ToolFinished,
    ToolStarted,
    TurnCancelled,
    TurnOutput,
    Usage,
    from_dict,
)
from bareloop.adapters import open_plain_nursery
from bareloop.integrations.bridge import on_asyncio
from bareloop.integrations.temporal import past, payloads
from bareloop.integrations.temporal.gate import Gate
from bareloop.integrations.temporal.payloads import Beat, Ending, Job, Orders

logger = logging.getLogger("bareloop.temporal")

MakeLoop = Callable[[Journal], BareLoop | Awaitable[BareLoop]]

_BEATS_PER_TIMEOUT = 4
_UNKNOWN = Usage(complete=False)


class _HandOver(Exception):
    """Stops a turn without keeping half a reply, so that the next worker asks for a whole one."""


class Attempt:
    def __init__(self, job: Job, store: Store, make_loop: MakeLoop, progress_every: float) -> None:
        info = activity.info()
        assert info.heartbeat_timeout is not None
        self._job = job
        self._store = store
        self._make_loop = make_loop
        self._progress_every = progress_every
        self._number = info.attempt
        self._name = info.workflow_id
        self._timeout = info.heartbeat_timeout.total_seconds()
        self._scope = trio.CancelScope(shield=True)
        self._leaving = False
        self._gate: Gate | None = None
        self._loop: BareLoop | None = None
        self._events: EventStream[Any] | None = None
        self._tools: dict[str, str] = {}

    async def run(self) -> Ending:
        """Raises `ApplicationError` to have Temporal try again, on any worker."""
        ending: Ending | ApplicationError = try_again("its worker was shutting down", at_once=True)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._beat)
            with self._scope:
                ending = await self._try() or ending
            nursery.cancel_scope.cancel()
        if isinstance(ending, ApplicationError):
            raise ending
        return ending

    def hand_over(self, *, at_once: bool = False) -> None:
        """Leave the turn to another worker, by default when this round is done."""
        self._leaving = True
        if not (self._loop and self._gate and self._gate.turn):
            self._scope.cancel()
        elif at_once:
            self._gate.fail(_HandOver())
        else:
            self._loop.finish_round()

    async def _try(self) -> Ending | ApplicationError | None:
        try:
            async with self._store.open(self._job["session_id"]) as journal:
                output = await self._resume(journal)
        except _HandOver:
            return None
        except ApplicationError as error:
            return error
        except LoopError as error:
            if isinstance(error, SessionError) and error.kind in ("owned", "store"):
                return try_again(str(error))
            return payloads.encode_ending(error.output and self._counted(error.output), error)
        except Exception as error:  # The user's own code, which would only fail again.
            logger.exception("%s failed", self._name)
            message = f"the worker raised {type(error).__name__}: {error}; its log has the rest"
            return payloads.encode_ending(None, LoopError(message))
        if self._leaving and output.stop_reason is StopReason.STOPPED:
            return None
        return payloads.encode_ending(self._counted(output))

    async def _resume(self, journal: Journal) -> TurnOutput[Any]:
        turn_id = self._job["turn_id"]
        tried = self._number > 1 or self._job["retries"] > 0
        stored = await past.stored_since(self._store, journal, turn_id, tried=tried)
        own = [each for each in stored if each.turn_id == turn_id]
        if reply := past.final_reply(own):
            reason = StopReason(reply.stop_reason or StopReason.END_TURN)
            return TurnOutput(text=reply.text, stop_reason=reason, usage=_UNKNOWN)

        self._gate = gate = Gate(journal, turn_id)
        await gate.open()
        orders = await _ask_for_orders()
        if orders["cancel"] is not None:
            gate.cancel(orders["cancel"]["reason"])
        if own and own[-1].stop_reason == StopReason.CANCELLED:
            cancelled = gate.early or TurnCancelled()
            cancelled.output = TurnOutput(
                text=own[-1].text, stop_reason=StopReason.CANCELLED, usage=_UNKNOWN
            )
            raise cancelled
        if len(own) < len(stored):
            raise gate.early or SessionError(
                "the turn was left unfinished, and its conversation has gone on without it; "
                "submit the prompt again, with a new turn_id",
                kind=SessionErrorKind.BUSY,
            )
        given = orders["submission"]
        if own:  # Even if it is cancelled, for the loop answers the calls that were left open.
            return await self._play(gate, None, given["timeout"])
        if gate.early is not None:
            raise gate.early
        prompt: Message = from_dict(given["prompt"])
        return await self._play(gate, prompt.parts, given["timeout"])  # type: ignore[arg-type]

    async def _play(
        self, gate: Gate, prompt: Prompt | None, timeout: float | None
    ) -> TurnOutput[Any]:
        made = self._make_loop(gate)
        loop = await made if inspect.isawaitable(made) else made
        if not isinstance(loop, BareLoop) or loop.session_id != gate.session_id:
            raise ConfigError(
                "the worker's factory must yield a function that takes a journal, "
                "and returns BareLoop(..., journal=journal)"
            )
        self._loop = loop
        async with loop.turn_stream(prompt, timeout=timeout, turn_id=gate.turn_id) as self._events:
            async for event in self._events:
                if isinstance(event, ToolStarted):
                    self._tools[event.call.id] = event.call.name
                elif isinstance(event, ToolFinished):
                    self._tools.pop(event.result.call_id, None)
        return self._events.output

    def _counted(self, output: TurnOutput[Any]) -> TurnOutput[Any]:
        """What earlier attempts spent is not known."""
        return output if self._number == 1 else evolve(output, usage=output.usage + _UNKNOWN)

    async def _beat(self) -> None:
        """From trio, so that a blocked trio thread counts as a dead worker."""
        longest = self._timeout / _BEATS_PER_TIMEOUT
        step = min(self._progress_every, longest)
        sent, silence = None, 0.0
        try:
            while True:
                await trio.sleep(step)
                silence += step
                text = self._events.snapshot() if self._events else ""
                beat = Beat(attempt=self._number, text=text, tools=[*self._tools.values()])
                if beat != sent or silence >= longest:
                    await _heartbeat(beat)
                    sent, silence = beat, 0.0
        finally:
            self.hand_over(at_once=True)  # Temporal wants it back, or else it has ended already.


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
