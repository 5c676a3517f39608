"""One request to the model, under the clock. Every attempt goes through here, handler or not."""

import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import trio
from attrs import evolve

from bareloop.conversation.messages import Usage
from bareloop.errors import ApiError, ApiErrorKind, Phase, advised
from bareloop.events import (
    Cited,
    ReasoningDelta,
    ServerToolFinished,
    ServerToolStarted,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)
from bareloop.protocols import ApiClient, Delta, Progress, Reply, Request
from bareloop.support import call_user, require_result

if TYPE_CHECKING:
    from bareloop.loop.turn import Turn

#: Gives a call the id that it will have in the history, given those taken in this reply.
FreshId = Callable[[str, Collection[str]], str]

# Moving a deadline costs ten clock readings, so it waits for this share of the chunk timeout.
_CLOCK_STEP = 0.001
# A client with a backlog may never block. Other tasks get their go after this many deltas.
_FAIR_SHARE = 64
_UNREPORTED = Usage(complete=False)


class Attempt:
    """Sends a request, passes its deltas on to the turn, and adds its usage however it ends."""

    def __init__(
        self,
        turn: "Turn",
        *,
        fresh_id: FreshId | None,
        first_event_timeout: float,
        chunk_timeout: float,
        timeout: float,
    ) -> None:
        """Without `fresh_id`, no deltas are shown."""
        self._turn = turn
        self._fresh_id = fresh_id
        self._ids: dict[str, str] = {}  # By the client's id, which may be blank or repeated.
        self._taken: set[str] = set()
        self._first_event_timeout = first_event_timeout
        self._chunk_timeout = chunk_timeout
        self._clock_step = chunk_timeout * _CLOCK_STEP
        self._timeout = timeout
        self._moved_at = -math.inf
        self._now = trio.lowlevel.current_clock().current_time
        self._end = self._now() + timeout
        self._scope = trio.CancelScope(relative_deadline=min(first_event_timeout, timeout))
        self._emitted = 0
        self.usage = _UNREPORTED
        self._status: int | None = None
        self._request_id: str | None = None
        self.outcome: Reply | ApiError | None = None
        self.shown = False
        self.paused = 0.0

    async def run(self, client: ApiClient, request: Request) -> Reply:
        request, is_known = evolve(request, timed_out=self._timed_out), False
        try:
            with self._scope:
                sent = await call_user(client.send, request, self._emit)
                self.outcome = reply = require_result(client.send, sent, Reply)
                self.usage, is_known = reply.usage, reply.usage.complete
                return reply
            raise self._timeout_error()
        except ApiError as error:
            await self._turn.proceed()  # A cancel that raced with the failure wins.
            self.outcome = error
            self._complete(error)
            is_known = not self._had_output and (error.status or 0) >= 400  # A refusal is free.
            raise
        finally:
            if self.usage.complete != is_known:
                self.usage = evolve(self.usage, complete=is_known)
            self._turn.usage += self.usage

    @trio.lowlevel.enable_ki_protection
    async def _emit(self, delta: Delta) -> None:
        turn, feed = self._turn, self._turn.feed
        if turn.control.stopping:
            await turn.proceed()

        if type(delta) is TextDelta or type(delta) is ReasoningDelta:
            output = bool(delta.text)
        elif isinstance(delta, Progress):
            output = delta.active
            self._note(delta)
        elif isinstance(delta, ToolCallStarted | ToolCallDelta):
            output = isinstance(delta, ToolCallStarted) or bool(delta.text)
            delta = self._identified(delta)
        elif isinstance(delta, Cited | ServerToolStarted | ServerToolFinished):
            output = True
        else:
            raise TypeError(f"emit takes a Delta, not a {type(delta).__name__}")

        if output:
            if self._fresh_id and type(delta) is not Progress:
                self.shown = True
                feed.publish(delta)  # type: ignore[arg-type]
            if (now := self._now()) - self._moved_at >= self._clock_step:
                self._moved_at = now
                self._scope.deadline = min(now + self._chunk_timeout, self._end)

        self._emitted += 1
        if feed.backed_up:
            await self._pause()
        elif not self._emitted % _FAIR_SHARE:
            await trio.lowlevel.checkpoint()

    def _identified(self, delta: ToolCallStarted | ToolCallDelta) -> Delta:
        """A call's delta, with the id that the history will have."""
        if self._fresh_id and isinstance(delta, ToolCallStarted):
            self._ids[delta.call_id] = self._fresh_id(delta.call_id, self._taken)
            self._taken.add(self._ids[delta.call_id])
        call_id = self._ids.get(delta.call_id, delta.call_id)
        return delta if call_id == delta.call_id else evolve(delta, call_id=call_id)

    async def _pause(self) -> None:
        """Wait for a slow reader with the clocks stopped: it is not the provider that is late."""
        deadline, self._scope.deadline = self._scope.deadline, math.inf
        began = trio.current_time()
        await self._turn.feed.wait_for_reader()
        waited = trio.current_time() - began
        self.paused += waited
        self._end += waited
        self._scope.deadline = deadline + waited

    def _note(self, progress: Progress) -> None:
        self.usage = progress.usage or self.usage
        self._status = progress.status or self._status
        self._request_id = progress.request_id or self._request_id

    @property
    def _had_output(self) -> bool:
        return self._moved_at > -math.inf

    def _timed_out(self) -> bool:
        return self._scope.cancel_called and not self._turn.control.stopping

    def _timeout_error(self) -> ApiError:
        if self._scope.deadline >= self._end:
            what = f"the reply did not finish within {self._timeout:.6g} s"
        elif self._had_output:
            what = f"the stream stalled: no output for {self._chunk_timeout:g} s"
        else:
            what = f"no output came within {self._first_event_timeout:g} s"
        advice = "try again, or give the StreamHandler a longer timeout"
        return advised(ApiError(what, kind=ApiErrorKind.TIMEOUT), "try_again", advice)

    def _complete(self, error: ApiError) -> None:
        """Add what the attempt knows and the client may not."""
        error.status = error.status or self._status
        error.request_id = error.request_id or self._request_id
        if self._had_output:
            error.phase = Phase.STREAM
