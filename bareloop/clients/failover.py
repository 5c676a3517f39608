"""Several clients as one: the first that is in good health gets the request.

Each client has a `_Breaker`. Failures make it rest, and after the rest one request probes it. A
request moves on to the next client only while nothing has been shown, because only a new attempt
can take output back. A request that is itself at fault fails at once, and counts against nobody.
"""

import copy
import math
import weakref

import trio
from attrs import evolve

from bareloop.conversation.messages import Message
from bareloop.errors import ApiError, ApiErrorKind, ConfigError
from bareloop.protocols import ApiClient, Delta, Emit, Progress, Reply, Request
from bareloop.secrets import get_logger
from bareloop.support import require_number

logger = get_logger("bareloop.failover")

# These say nothing about a client's health.
_CALLERS_FAULT = (ApiErrorKind.BAD_REQUEST, ApiErrorKind.CONTEXT_OVERFLOW)


class _Breaker:
    """A client is healthy, or rests until a time, after which one request may probe it."""

    def __init__(self, client: ApiClient, name: str) -> None:
        self.client = client
        self.name = name
        self.probing = False
        #: The requests that it failed, known by the identity of their last message.
        self.failed_requests = weakref.WeakValueDictionary[int, Message]()
        self.reset()

    def reset(self) -> None:
        self.failures = 0
        self.rests_until: float | None = None
        #: When the last failure allows another try: after its Retry-After, or never if fatal.
        self.retry_at = -math.inf

    def is_ready(self, now: float) -> bool:
        return self.rests_until is None or (now >= self.rests_until and not self.probing)

    def has_failed(self, request: Request) -> bool:
        return any(id(last) in self.failed_requests for last in request.messages[-1:])


class _DeltaRelay:
    """Passes deltas on, and knows whether any of them would have to be taken back."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.had_output = self.had_usage = False

    async def emit(self, delta: Delta) -> None:
        if not isinstance(delta, Progress):
            self.had_output = True
        elif (delta.status or 0) >= 400:
            return  # The error says as much, and the next client must not inherit it.
        elif delta.usage is not None:
            self.had_usage = True
        await self._emit(delta)


class Failover:
    """An `ApiClient` that moves on when a client fails, and returns when it has recovered.

    After `failures` failures in a row, a client is left alone for `cooldown` seconds. The clients
    may be of different providers. Share one `Failover`, so that loops share what it has learnt.
    """

    def __init__(
        self, primary: ApiClient, *backups: ApiClient, failures: int = 2, cooldown: float = 30
    ) -> None:
        require_number("failures", failures, least=1, whole=True)
        require_number("cooldown", cooldown)
        for client in (primary, *backups):
            if not callable(getattr(client, "send", None)):
                raise ConfigError(
                    f"Failover takes open clients, not a {type(client).__name__}; "
                    "use the value of `async with open_client(...) as client`"
                )
        self._failures = failures
        self._cooldown = cooldown
        self._breakers = [
            _Breaker(client, f"backup {place}" if place else "the primary")
            for place, client in enumerate((primary, *backups))
        ]

    def __repr__(self) -> str:
        return f"Failover({', '.join(repr(breaker.client) for breaker in self._breakers)})"

    @property
    def context_window(self) -> int | None:
        """The smallest of the windows that the clients know, since any may get the request."""
        windows = (getattr(breaker.client, "context_window", None) for breaker in self._breakers)
        return min(filter(None, windows), default=None)

    def check(self, message: Message, /) -> None:
        """Raise `ConfigError` unless every client can be sent this prompt."""
        for breaker in self._breakers:
            if check := getattr(breaker.client, "check", None):
                try:
                    check(message)
                except ConfigError as error:
                    raise ConfigError(f"{breaker.name} cannot take this prompt: {error}") from None

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        errors: dict[_Breaker, ApiError] = {}
        usage_was_lost = False
        while breaker := self._choose(request, errors):
            relay = _DeltaRelay(emit)
            try:
                reply = await self._try(breaker, request, relay.emit)
            except ApiError as error:
                if error.kind in _CALLERS_FAULT:
                    raise
                errors[breaker] = error
                usage_was_lost |= relay.had_usage
                if relay.had_output:
                    break  # Only a new attempt can discard what the reader has seen.
            else:
                if usage_was_lost:
                    reply = evolve(reply, usage=evolve(reply.usage, complete=False))
                return reply
        raise self._summary(errors)

    def _choose(self, request: Request, tried: dict[_Breaker, ApiError]) -> _Breaker | None:
        now = trio.current_time()
        untried = [breaker for breaker in self._breakers if breaker not in tried]
        if ready := [breaker for breaker in untried if breaker.is_ready(now)]:
            # A handler has few retries, so they go to whoever has not failed this request yet.
            return min(ready, key=lambda each: each.has_failed(request) and each.failures)
        if tried:
            return None
        # All are resting, so ask the one that is most likely to answer, rather than fail at once.
        return min(untried, key=lambda each: (max(each.retry_at, now), each.rests_until))

    async def _try(self, breaker: _Breaker, request: Request, emit: Emit) -> Reply:
        probe = breaker.rests_until is not None and not breaker.probing
        breaker.probing |= probe
        try:
            reply = await breaker.client.send(request, emit)
        except ApiError as error:
            if error.kind not in _CALLERS_FAULT:
                self._failed(breaker, request, error)
            raise
        except BaseException:
            if request.timed_out():
                self._failed(breaker, request, ApiError("it stalled", kind=ApiErrorKind.TIMEOUT))
            raise
        finally:
            if probe:
                breaker.probing = False
        if breaker.rests_until is not None:
            logger.info("%s has recovered", breaker.name)
        breaker.reset()
        return reply

    def _failed(self, breaker: _Breaker, request: Request, error: ApiError) -> None:
        now = trio.current_time()
        breaker.failures += 1
        breaker.failed_requests.update((id(last), last) for last in request.messages[-1:])
        rest = error.retry_after or 0
        breaker.retry_at = now + rest if error.retryable else math.inf
        if breaker.failures >= self._failures or not error.retryable:
            rest = max(rest, self._cooldown)
        if rest or breaker.rests_until is not None:
            breaker.rests_until = now + rest
        then = f" and rests for {rest:g} s" if rest else ""
        logger.warning("%s failed%s after %s: %r", breaker.name, then, error.kind, str(error))

    def _summary(self, errors: dict[_Breaker, ApiError]) -> ApiError:
        """The error that allows the earliest retry, with the earliest time that any client does."""
        chosen = min(errors.values(), key=lambda each: (not each.retryable, each.retry_after or 0))
        summary = copy.copy(chosen).with_traceback(chosen.__traceback__)
        if len(errors) > 1:
            summary.args = ("; ".join(f"{b.name} failed ({e})" for b, e in errors.items()),)
        wait = min(breaker.retry_at for breaker in self._breakers) - trio.current_time()
        if wait < math.inf:
            summary.retryable, summary.retry_after = True, wait if wait > 0 else None
        return summary
