"""What can go wrong: few classes, rich fields."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from bareloop.output import TurnOutput


class ApiErrorKind(StrEnum):
    """Why there is no reply. The first four are not worth another try."""

    AUTH = "auth"
    BAD_REQUEST = "bad_request"
    CONTEXT_OVERFLOW = "context_overflow"
    QUOTA = "quota"
    RATE_LIMIT = "rate_limit"
    SERVER = "server"
    NETWORK = "network"
    TIMEOUT = "timeout"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"


class Phase(StrEnum):
    """When a request failed: before any output, after some, or in the unstreamed last try."""

    INIT = "init"
    STREAM = "stream"
    FALLBACK = "fallback"


class LimitKind(StrEnum):
    """The field of `Limits` that a turn reached, or `time` for its timeout."""

    ROUNDS = "rounds"
    TOKENS = "tokens"
    TIME = "time"
    REPEATS = "repeats"
    CALLS = "calls"
    OUTPUT_RETRIES = "output_retries"


class SessionErrorKind(StrEnum):
    """What is wrong: a turn is running, another owner has it, or a store or process failed."""

    BUSY = "busy"
    OWNED = "owned"
    STORE = "store"
    PROCESS = "process"


_FATAL = {"auth", "bad_request", "context_overflow", "quota"}

#: What a piece of advice is about. "any" suits every user, and "code" only one who writes code.
AdviceCode = Literal[
    "any", "code", "api_key", "base_url", "compactor", "limit", "rewind", "summarizer", "try_again"
]


class Advice(NamedTuple):
    """The part of an error's message that tells a programmer what to do."""

    code: AdviceCode
    text: str


class LoopError(Exception):
    """The base of bareloop's errors. One that ends a turn carries the partial `output`."""

    output: TurnOutput[Any] | None = None
    #: The part of the message that only a programmer can follow, if any. It is not stored.
    advice: Advice | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ without its keyword arguments.
        return type(self).__new__, (type(self), *self.args), self.__dict__


E = TypeVar("E", bound=LoopError)


def advised(error: E, code: AdviceCode, text: str, form: str = "{}; {}") -> E:
    """Add advice in the library's terms. By its code, a front end can give its own instead."""
    error.args, error.advice = (form.format(error, text),), Advice(code, text)
    return error


class TurnCancelled(LoopError):
    """`cancel()` or `interrupt()` stopped the turn."""

    def __init__(self, reason: str | None = None) -> None:
        super().__init__("the turn was cancelled" + ("" if reason is None else f": {reason}"))
        self.reason = reason


class ApiError(LoopError):
    """The model gave no usable reply. `retryable` follows from `kind` unless it is given.

    `status`, `code` and `request_id` are the provider's, and `retry_after` is its advice in
    seconds. `earlier` holds the round's previous errors, up to the last 100. A client of your own
    raises it with a message and a kind, as in `ApiError("no route", kind="network")`.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: ApiErrorKind | str,
        retryable: bool | None = None,
        status: int | None = None,
        code: str | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        phase: Phase | str = Phase.INIT,
        earlier: Iterable[ApiError] = (),
    ) -> None:
        super().__init__(message)
        self.kind = ApiErrorKind(kind)
        self.retryable = kind not in _FATAL if retryable is None else retryable
        self.status = status
        self.code = code
        self.request_id = request_id
        self.retry_after = retry_after
        self.phase = Phase(phase)
        self.earlier = tuple(earlier)


class LimitExceeded(LoopError):
    """The turn reached one of its `Limits`, or its `timeout`."""

    def __init__(self, message: str, *, limit: LimitKind | str) -> None:
        super().__init__(message)
        self.limit = LimitKind(limit)


class SessionError(LoopError):
    """The conversation is busy or owned elsewhere, or its store or process failed."""

    def __init__(
        self, message: str, *, kind: SessionErrorKind | str, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = SessionErrorKind(kind)
        self.exit_code = exit_code


class ConfigError(LoopError):
    """The caller's mistake, raised before any request."""


class ProgramError(ConfigError):
    """A mistake that no model could mend, so the turn raises it even if it comes from a tool."""


class CutOff(RuntimeError):
    """A tool or a hook was stopped from outside its turn, as when its asyncio task is cancelled."""
