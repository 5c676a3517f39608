"""Getting one reply through a handler, in as many attempts as that makes."""

import trio
from attrs import evolve

from bareloop.errors import ApiError, Phase
from bareloop.protocols import ApiClient, Reply, Request, RoundHandler, TurnLink
from bareloop.streaming.attempt import Attempt
from bareloop.streaming.draft import Draft
from bareloop.support import require_result, seconds

_EARLIER_ERRORS = 100


@trio.lowlevel.enable_ki_protection
async def get_reply(
    turn: TurnLink, handler: RoundHandler | None, client: ApiClient, request: Request, draft: Draft
) -> Reply:
    shown = not (request.aside or draft.taken)
    round = _Round(turn, client, request, draft if shown else None)
    draft.taken |= shown
    try:
        if handler is None:
            return await round.attempt()
        return require_result(handler.run, await handler.run(round), Reply)
    finally:
        draft.taken &= not shown


class _Round:
    """Without a `draft` it publishes no events."""

    def __init__(
        self, turn: TurnLink, client: ApiClient, request: Request, draft: Draft | None
    ) -> None:
        self.request = request
        self._turn = turn
        self._client = client
        self._draft = draft
        self._began = trio.current_time()
        self._errors: tuple[ApiError, ...] = ()
        self._running = self._streamed = self._fallback = False

    @property
    def elapsed(self) -> float:
        return trio.current_time() - self._began

    async def attempt(
        self,
        *,
        stream: bool | None = None,
        delay: float = 0,
        first_event_timeout: float | None = 600,
        chunk_timeout: float | None = 600,
        timeout: float | None = None,
    ) -> Reply:
        if self._running:
            raise RuntimeError("a round runs one attempt at a time")
        request = self.request if stream is None else evolve(self.request, stream=stream)
        self._fallback, draft = self._streamed and not request.stream, self._draft
        self._streamed |= request.stream
        await self._turn.proceed()
        if draft:
            draft.discard("fallback" if self._fallback else "retry", delay)
        self._running = True
        try:
            if delay > 0 or self._errors:
                await trio.sleep(max(delay, 0))
            await self._turn.proceed()
            attempt = Attempt(
                self._turn,
                fresh_id=draft.fresh_id if draft else None,
                first_event_timeout=seconds(first_event_timeout),
                chunk_timeout=seconds(chunk_timeout),
                timeout=max(seconds(timeout), 0),
            )
            if draft:
                model = getattr(self._client, "model", None)
                draft.attempt, draft.model = attempt, model if isinstance(model, str) else None
            try:
                return await attempt.run(self._client, request)
            finally:
                self._began += attempt.paused
        except ApiError as error:
            self._failed(error)
            raise
        finally:
            self._running = False

    def reject(self, error: ApiError) -> None:
        error.phase = Phase.STREAM
        if self._draft and self._draft.attempt:
            self._draft.attempt.outcome = error
        self._failed(error)

    def _failed(self, error: ApiError) -> None:
        error.earlier = tuple([each for each in self._errors if each is not error])
        if self._fallback:
            error.phase = Phase.FALLBACK
            if error.earlier:
                error.args = (
                    f"streaming failed ({error.earlier[-1]}), "
                    f"and so did the request without streaming ({error})",
                )
        self._errors = (*self._errors, error)[-_EARLIER_ERRORS:]
