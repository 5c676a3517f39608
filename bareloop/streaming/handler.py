"""The policy for a reply that fails: retry, wait, fall back, or give up."""

import logging
import random
from contextlib import suppress

from attrs import evolve, frozen

from bareloop.clients.non_answers import blank_error, suspicion
from bareloop.conversation.messages import Opaque, StopReason
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.protocols import Reply, Round
from bareloop.secrets import get_logger
from bareloop.support import require_number, seconds

logger = get_logger("bareloop.retries")
# A retry is no failure yet, and has an event, so it shows only where logging is configured.
logger.addHandler(logging.NullHandler())
_jitter = random.Random()  # Our own, so as not to disturb a program that seeds the global one.


@frozen(kw_only=True)
class StreamHandler:
    """Asks again after a stall, a reset, a cut stream, a rate limit or a reply that is no answer.

    It is immutable, so loops can share one. Times are in seconds, and None turns a timeout off.

    A round gets `retries` (3) more attempts after a fault, and `rate_limit_retries` (5) after a
    rate limit. The wait doubles from `backoff` (0.5) to `max_backoff` (30), less up to half at
    random. The server's own hint is obeyed up to `max_retry_after` (60); a longer one is raised.

    `first_event_timeout` (300) runs from connecting to the first output, and `chunk_timeout` (180)
    between pieces of output, to within 0.1%. `total_timeout` (3600) covers all of a round's
    streamed attempts and the waits between them.

    With `fallback` (True), one request without streaming follows when the retries or the total time
    are spent, except after a rate limit. `fallback_timeout` (600) limits that request, and each
    attempt of a loop that does not stream.

    A reply whose text only seems to be no answer, such as a tool call written as text, is asked
    for once more, unless `retries` is 0. If that brings nothing better, the text is the answer.
    """

    retries: int = 3
    rate_limit_retries: int = 5
    first_event_timeout: float | None = 300
    chunk_timeout: float | None = 180
    total_timeout: float | None = 3600
    backoff: float = 0.5
    max_backoff: float = 30
    max_retry_after: float = 60
    fallback: bool = True
    fallback_timeout: float | None = 600

    def __attrs_post_init__(self) -> None:
        for name in ("retries", "rate_limit_retries"):
            require_number(name, getattr(self, name), whole=True)
        for name in ("backoff", "max_backoff", "max_retry_after"):
            require_number(name, getattr(self, name))
        for name in ("first_event_timeout", "chunk_timeout", "total_timeout", "fallback_timeout"):
            require_number(name, getattr(self, name), least=0.001, optional=True)

    async def run(self, round: Round) -> Reply:
        reply = await self._get_reply(round)
        if _has_provider_output(reply) or not (doubt := suspicion(reply, round.request)):
            return reply
        logger.warning("%s", doubt)
        if self.retries:
            round.reject(doubt)
            with suppress(ApiError):
                second = await self._attempt(round, delay=0)
                if second.message.tool_calls or second.stop_reason is StopReason.END_TURN:
                    return second
        return reply

    async def _get_reply(self, round: Round) -> Reply:
        total = seconds(self.total_timeout)
        faults = throttles = 0
        delay = 0.0
        while True:
            try:
                return await self._attempt(round, delay)
            except ApiError as error:
                hint = error.retry_after or 0
                if not error.retryable or hint > self.max_retry_after:
                    raise
                if throttled := error.kind is ApiErrorKind.RATE_LIMIT:
                    throttles += 1
                    spent = throttles > self.rate_limit_retries
                else:
                    faults += 1
                    spent = faults > self.retries
                delay = max(hint, self._backoff(throttles if throttled else faults))
                if not spent and round.elapsed + delay < total:
                    logger.warning("retrying in %.1f s after %s: %r", delay, error.kind, str(error))
                    continue
                if throttled or not self.fallback or not round.request.stream:
                    raise
                logger.warning("asking without streaming after %s: %r", error.kind, str(error))
                break
        reply = await round.attempt(
            stream=False,
            delay=delay if spent else hint,
            first_event_timeout=None,
            chunk_timeout=None,
            timeout=self.fallback_timeout,
        )
        return _unless_blank(round, reply)

    async def _attempt(self, round: Round, delay: float) -> Reply:
        # A reply that is not streamed shows nothing until it is whole, just like the fallback.
        first = self.first_event_timeout if round.request.stream else self.fallback_timeout
        reply = await round.attempt(
            delay=delay,
            first_event_timeout=first,
            chunk_timeout=self.chunk_timeout,
            timeout=seconds(self.total_timeout) - round.elapsed - delay,
        )
        return _unless_blank(round, reply)

    def _backoff(self, failures: int) -> float:
        ceiling = min(self.backoff * 2.0 ** min(failures - 1, 64), self.max_backoff)
        return _jitter.uniform(ceiling / 2, ceiling)


def _unless_blank(round: Round, reply: Reply) -> Reply:
    if not (error := blank_error(reply)):
        return reply
    if _has_provider_output(reply):
        return evolve(reply, stop_reason=StopReason.OTHER)
    round.reject(error)
    raise error


def _has_provider_output(reply: Reply) -> bool:
    """Whether asking again would repeat the provider's own work, such as a server-side tool's."""
    return any(isinstance(part, Opaque) for part in reply.message.parts)
