"""The bounds of one turn."""

import json
from collections import Counter

from attrs import fields, frozen

from bareloop.conversation.messages import Message, Usage
from bareloop.errors import LimitExceeded, LimitKind
from bareloop.support import require_number


@frozen(kw_only=True)
class Limits:
    """Per turn; None turns one off. The first three are checked before each further round."""

    rounds: int | None = 100
    #: Input and output tokens, over all attempts.
    tokens: int | None = None
    #: How many identical calls with identical results are allowed.
    repeats: int | None = None
    #: How often an answer that does not fit the `output_type` goes back to the model.
    output_retries: int | None = 2
    #: How many calls of a round run at once.
    parallel_tools: int | None = 16
    #: A longer tool result loses its middle.
    result_chars: int | None = 100_000

    def __attrs_post_init__(self) -> None:
        for name in (field.name for field in fields(Limits)):
            least = 0 if name == "output_retries" else 1
            value = getattr(self, name)
            require_number(f"Limits.{name}", value, least=least, whole=True, optional=True)


class Meter:
    """Holds a turn to its limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls: Counter[object] = Counter()
        self._repeats = self._bad_answers = 0

    def count_calls(self, reply: Message, results: Message) -> None:
        if self._limits.repeats is not None:
            for call, result in zip(reply.tool_calls, results.tool_results, strict=True):
                arguments = json.dumps(json.loads(call.arguments), sort_keys=True)
                key = call.name, arguments, result.parts, result.outcome
                self._calls[key] += 1
                self._repeats = max(self._repeats, self._calls[key])

    def count_bad_answer(self, problem: str) -> None:
        self._bad_answers += 1
        what = f"the answer does not fit the output type ({problem})"
        self._hold(LimitKind.OUTPUT_RETRIES, self._bad_answers, what)

    def before_round(self, round: int, usage: Usage) -> None:
        tokens = usage.input_tokens + usage.output_tokens
        self._hold(LimitKind.REPEATS, self._repeats, "the model keeps making the same call")
        self._hold(LimitKind.TOKENS, tokens + 1, f"the turn has used {tokens:,} tokens")
        self._hold(LimitKind.ROUNDS, round, "the model is not done yet")

    def _hold(self, kind: LimitKind, needed: int, what: str) -> None:
        allowed = getattr(self._limits, kind)
        if allowed is not None and needed > allowed:
            raise LimitExceeded(
                f"{what}, and Limits.{kind} is {allowed}; raise it, or start another turn",
                limit=kind,
            )
