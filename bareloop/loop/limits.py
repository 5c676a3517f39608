"""The bounds of one turn."""

from attrs import fields, frozen

from bareloop.errors import LimitExceeded, LimitKind, advised
from bareloop.support import require_number


@frozen(kw_only=True)
class Limits:
    """They count from a turn's prompt, across its waits and restarts. None turns one off.

    The first three are checked before each further request. `tokens` includes what inner agents
    spend, and the others are each agent's own. `turn(None)` after `LimitExceeded` counts afresh.
    """

    #: Replies from the model.
    rounds: int | None = 100
    #: Input and output tokens, over all attempts.
    tokens: int | None = None
    #: How many identical calls with identical results are allowed.
    repeats: int | None = None
    #: How often an answer goes back to the model, for its `output_type` or from a `review` hook.
    output_retries: int | None = 2
    #: How many calls one reply may make. A reply with more is not stored, and none of them runs.
    calls: int | None = 4096
    #: How many calls of a round run at once.
    parallel_tools: int | None = 16
    #: A longer tool result loses its middle.
    result_chars: int | None = 100_000
    #: How many of the latest rounds the output keeps. Set it for an endless turn in flat memory.
    kept_rounds: int | None = None

    def __attrs_post_init__(self) -> None:
        for name in (field.name for field in fields(Limits)):
            least = 0 if name == "output_retries" else 1
            value = getattr(self, name)
            require_number(f"Limits.{name}", value, least=least, whole=True, optional=True)

    def require(self, kind: LimitKind, needed: int, what: str) -> None:
        """Raise `LimitExceeded`, with `what` as its cause, if the limit is under `needed`."""
        allowed = getattr(self, kind)
        if allowed is not None and needed > allowed:
            advice = f"Limits.{kind} is {allowed}; raise it, or start another turn"
            raise advised(LimitExceeded(what, limit=kind), "limit", advice, "{}, and {}")
