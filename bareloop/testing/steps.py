"""What a pretend model does with a request: one step of a script."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from attrs import field, frozen

from bareloop import ApiErrorKind, ConfigError, StopReason, Usage
from bareloop.adapters import require_number


@frozen
class Call:
    """A tool call. Arguments given as a string are sent as they are, however broken."""

    name: str
    arguments: Mapping[str, Any] | str = field(factory=dict)
    id: str | None = None

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps({**self.arguments})


@frozen
class Stall:
    """Nothing more comes, and the connection stays open."""


@frozen
class Pings:
    """Only keep-alives come, for ever."""

    every: float = 0.05

    def __attrs_post_init__(self) -> None:
        require_number("every", self.every, least=0.001)


@frozen
class Reset:
    """The connection is reset."""


@frozen
class Cut:
    """The body ends cleanly, but the reply has not."""


@frozen
class StreamError:
    """An error under status 200, worded as the wire's vendor words that `kind`."""

    kind: ApiErrorKind = field(default=ApiErrorKind.SERVER, converter=ApiErrorKind)
    message: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.kind in ("network", "timeout", "truncated", "malformed"):
            raise ConfigError(f"no server reports {self.kind}; use Reset, Stall, Cut or Raw")


@frozen
class Status:
    """An HTTP error. The body is text, bytes or JSON data, and by default the vendor's own."""

    status: int
    headers: Mapping[str, str] = field(factory=dict)
    body: Any = None


Fault = Stall | Pings | Reset | Cut | StreamError


def _as_bytes(body: bytes | str) -> bytes:
    return body.encode() if isinstance(body, str) else body


@frozen
class Raw:
    """A response body, sent as it is. The content type is guessed unless `headers` has one."""

    body: bytes = field(converter=_as_bytes)
    status: int = field(default=200, kw_only=True)
    headers: Mapping[str, str] = field(factory=dict, kw_only=True)
    then: Stall | Pings | Reset | None = field(default=None, kw_only=True)


@frozen(init=False)
class Say:
    """A reply, streamed in the pieces given, `gap` seconds apart.

    The fault `then` comes in place of the proper ending. If the reply has only `reasoning`, it
    comes before the signature.
    """

    pieces: tuple[str | Call, ...]
    reasoning: str | None
    stop_reason: StopReason
    usage: Usage | None
    gap: float
    then: Fault | None

    def __init__(
        self,
        *pieces: str | Call,
        reasoning: str | None = None,
        stop_reason: StopReason | str | None = None,
        usage: Usage | None = None,
        gap: float = 0,
        then: Fault | None = None,
    ) -> None:
        if not all(isinstance(piece, str | Call) for piece in pieces):
            raise ConfigError(f"Say takes strings and Calls, not {pieces!r}; a fault goes in then=")
        if not isinstance(then, Fault | None):
            raise ConfigError(f"then= is a Stall, Pings, Reset, Cut or StreamError, not {then!r}")
        require_number("gap", gap)
        calls = any(isinstance(piece, Call) for piece in pieces)
        reason = StopReason(stop_reason or ("tool_call" if calls else "end_turn"))
        self.__attrs_init__(pieces, reasoning, reason, usage, gap, then)


#: A function is given the request and returns a step. It may be async.
Step = str | Call | Say | Fault | Status | Raw | BaseException | Callable[[Any], Any]
