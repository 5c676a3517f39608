"""The bounds of one turn, and the built-in plugin that holds it to them."""

import json
from collections import Counter
from collections.abc import Sequence

import trio
from attrs import fields, frozen

from bareloop.conversation.messages import Message, Role
from bareloop.digest import Digest
from bareloop.errors import LimitExceeded, LimitKind
from bareloop.plugins.plugin import Plugin
from bareloop.protocols import Ask, Reply, Request, TurnLink
from bareloop.support import require_number


@frozen(kw_only=True)
class Limits:
    """Per turn; None turns one off. The first three are checked before each further round."""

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


class Meter(Plugin):
    """It is the outermost plugin, so it counts every round, whoever answers it."""

    def __init__(self, limits: Limits, turn: TurnLink, digest: Digest) -> None:
        self._digest = digest
        self._limits = limits
        self._turn = turn
        self._seen: Counter[int] = Counter()
        self._counted: Message | None = None
        self._repeats = self._corrections = 0

    @trio.lowlevel.enable_ki_protection
    async def model(self, request: Request, ask: Ask) -> Reply:
        turn = self._turn
        if self._limits.repeats is not None:
            self._count_repeats(turn.messages)
        tokens = turn.usage.input_tokens + turn.usage.output_tokens
        self._hold(LimitKind.REPEATS, self._repeats, "the model keeps making the same call")
        self._hold(LimitKind.TOKENS, tokens + 1, f"the turn has used {tokens:,} tokens")
        self._hold(LimitKind.ROUNDS, turn.round + 1, "the model is not done yet")
        turn.round += 1
        if (kept := self._limits.kept_rounds) is not None:
            self._digest.forget(turn.round - kept)
            replies = [n for n, each in enumerate(turn.messages) if each.role is Role.ASSISTANT]
            if len(replies) >= kept:
                del turn.messages[: [*replies, len(turn.messages)][-kept]]
        reply = await ask(request)
        calls = len(reply.message.tool_calls)
        self._hold(LimitKind.CALLS, calls, f"one reply makes {calls:,} calls")
        return reply

    def count_correction(self, text: str) -> None:
        self._corrections += 1
        what = f"the answer was not accepted ({text})"
        self._hold(LimitKind.OUTPUT_RETRIES, self._corrections, what)

    def _count_repeats(self, messages: Sequence[Message]) -> None:
        at = next((n for n in reversed(range(len(messages))) if messages[n].tool_results), 0)
        if at and messages[at] is not self._counted:
            reply, self._counted = messages[at - 1 : at + 1]
            for call, result in zip(reply.tool_calls, self._counted.tool_results, strict=False):
                arguments = json.dumps(json.loads(call.arguments), sort_keys=True)
                key = hash((call.name, arguments, result.parts, result.outcome))
                self._seen[key] += 1
                self._repeats = max(self._repeats, self._seen[key])

    def _hold(self, kind: LimitKind, needed: int, what: str) -> None:
        allowed = getattr(self._limits, kind)
        if allowed is not None and needed > allowed:
            raise LimitExceeded(
                f"{what}, and Limits.{kind} is {allowed}; raise it, or start another turn",
                limit=kind,
            )
