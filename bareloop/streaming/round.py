"""Getting one reply through a handler, in as many attempts as that makes."""

from typing import TYPE_CHECKING, Literal

import trio
from attrs import evolve

from bareloop.conversation.failures import storable_error
from bareloop.conversation.messages import Message
from bareloop.conversation.records import NO_USAGE, AttemptFailed
from bareloop.errors import ApiError, Phase
from bareloop.events import AttemptDiscarded
from bareloop.protocols import ApiClient, Reply, Request
from bareloop.replay import deltas_of
from bareloop.streaming.attempt import Attempt
from bareloop.support import require_result, seconds

if TYPE_CHECKING:
    from bareloop.loop.rounds import Rounds
    from bareloop.loop.turn import Turn

_EARLIER_ERRORS = 100


@trio.lowlevel.enable_ki_protection
async def get_reply(rounds: "Rounds", client: ApiClient, request: Request) -> Reply:
    draft, handler = rounds.draft, rounds.loop.stream_handler
    shown = not (request.aside or draft.taken)
    attempts = Attempts(rounds, client, request, draft if shown else None)
    draft.taken |= shown
    try:
        if handler is None:
            return await attempts.attempt()
        return require_result(handler.run, await handler.run(attempts), Reply)
    finally:
        draft.taken &= not shown


def model_of(client: ApiClient) -> str | None:
    model = getattr(client, "model", None)
    return model if isinstance(model, str) else None


class Draft:
    """What the reader has seen of the coming reply, and so what must be taken back."""

    def __init__(self, turn: "Turn") -> None:
        #: A handler is at work on it. Whatever else is asked meanwhile is not shown.
        self.taken = False
        #: The attempt whose deltas the reader has, and the model that it asked.
        self.attempt: Attempt | None = None
        self.model: str | None = None
        self._turn = turn

    @property
    def live(self) -> bool:
        """Whether the deltas last shown belong to an attempt that has not failed."""
        return self.attempt is not None and not isinstance(self.attempt.outcome, ApiError)

    def discard(self, next: Literal["retry", "fallback"] = "retry", delay: float = 0) -> None:
        if self.attempt is not None:
            outcome, self.attempt = self.attempt.outcome, None
            error = outcome if isinstance(outcome, ApiError) else None
            self._turn.publish(AttemptDiscarded(error, next, delay))

    def accept(self, reply: Reply, message: Message) -> None:
        """See to it that the reader has the deltas of the chosen reply, and no others."""
        if self.attempt is not None and self.attempt.shown:
            shown = self.attempt.outcome
            if isinstance(shown, Reply) and shown.message.parts == reply.message.parts:
                self.attempt = None
                return
            self.discard("fallback")
        self.attempt = None
        for delta in deltas_of(message):
            self._turn.publish(delta)


class Attempts:
    """The `Round` that a handler is given. Without a `draft` it publishes no events."""

    def __init__(
        self, rounds: "Rounds", client: ApiClient, request: Request, draft: Draft | None
    ) -> None:
        self.request = request
        self._rounds = rounds
        self._client = client
        self._draft = draft
        self._began = trio.current_time()
        self._last: Attempt | None = None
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
        self._fallback = self._streamed and not request.stream
        self._streamed |= request.stream
        rounds, draft = self._rounds, self._draft
        await rounds.turn.proceed()
        if draft:
            draft.discard("fallback" if self._fallback else "retry", delay)
        self._running = True
        try:
            await rounds.save_usage()
            if delay > 0 or self._errors:
                await trio.sleep(max(delay, 0))
            await rounds.before_request(request, self._client)
            self._last = attempt = Attempt(
                rounds.turn,
                fresh_id=rounds.history.fresh_id if draft else None,
                first_event_timeout=seconds(first_event_timeout),
                chunk_timeout=seconds(chunk_timeout),
                timeout=max(seconds(timeout), 0),
            )
            if draft:
                draft.attempt, draft.model = attempt, model_of(self._client)
            try:
                reply = await attempt.run(self._client, request)
            finally:
                self._began += attempt.paused
            rounds.named_in |= {call.name: request for call in reply.message.tool_calls}
            return reply
        except ApiError as error:
            self._failed(error)
            raise
        finally:
            self._running = False

    def reject(self, error: ApiError) -> None:
        error.phase = Phase.STREAM
        if self._last:
            self._last.outcome = error
        self._failed(error)

    def _failed(self, error: ApiError) -> None:
        last, self._last = self._last, None
        self._rounds.writer.record(
            AttemptFailed(storable_error(error), last.usage if last else NO_USAGE)
        )
        error.earlier = tuple([each for each in self._errors if each is not error])
        if self._fallback:
            error.phase = Phase.FALLBACK
            if error.earlier:
                error.args = (
                    f"streaming failed ({error.earlier[-1]}), "
                    f"and so did the request without streaming ({error})",
                )
        self._errors = (*self._errors, error)[-_EARLIER_ERRORS:]
