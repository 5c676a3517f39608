"""How full the context window is, and when to compact."""

import json
import math
from collections.abc import Iterable, Sequence

from bareloop.compaction.estimate import (
    BYTES_PER_TOKEN,
    estimate_prompt,
    estimate_text,
    estimate_tokens,
)
from bareloop.conversation.history import History
from bareloop.conversation.messages import Message
from bareloop.conversation.rules import check
from bareloop.errors import ConfigError
from bareloop.protocols import Ask, Compactor, Reply, Request, ToolSpec
from bareloop.secrets import get_logger

logger = get_logger()

# Shares of the room that the system prompt and the tools leave in the window.
_FULL = 0.85  # The rest is room for the reply, and for error in the estimate.
_TARGET = 0.5  # Well under, because each compaction throws the provider's prompt cache away.


def window_size(compactor: Compactor, client: object) -> int:
    if size := compactor.context_window or getattr(client, "context_window", None):
        return size
    raise ConfigError(
        "the window of this model is not known; give the compactor a context_window, in tokens"
    )


class Window:
    """Estimates the size of the next request, and corrects that by what the provider reports."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._counted: Sequence[Message] = ()
        self._count = self._tokens = 0
        self._tools: tuple[ToolSpec, ...] | None = None
        # Until a request is sent, the journal knows best what goes along with the messages.
        lengths = {name: length // BYTES_PER_TOKEN for name, (_, length) in history.setup.items()}
        self._tool_tokens = lengths.get("tools", 0)
        self._overhead = self._tool_tokens + lengths.get("system", 0)
        self._unseen = 0  # What the provider last counted beyond our estimate.
        self._learned = math.inf  # The window, as overflows have shown it to be.
        self._client: object = None
        self._warned = False

    @property
    def tokens(self) -> int:
        """The likely size of a request made now."""
        return self._estimate() + self._unseen

    def tokens_with(self, messages: Sequence[Message]) -> int:
        """The likely size of a request with these messages in place of the history's."""
        return estimate_tokens(messages) + self._overhead

    def _estimate(self) -> int:
        messages = self.history.messages
        if messages is not self._counted:  # Compacted or rewound, so the old counts are stale.
            self._counted, self._count, self._tokens, self._unseen = messages, 0, 0, 0
        self._tokens += estimate_tokens(messages[self._count :])
        self._count = len(messages)
        return self._tokens + self._overhead

    def use(self, client: object) -> None:
        if client is not self._client:
            self._client, self._learned = client, math.inf

    def count_setup(self, request: Request) -> None:
        """Count this request's tools and system prompt from now on."""
        if request.tools != self._tools:
            self._tools = request.tools
            specs = [(spec.name, spec.description, spec.parameters) for spec in request.tools]
            self._tool_tokens = estimate_text(json.dumps(specs))
        self._overhead = self._tool_tokens + estimate_text(request.system or "")

    def after_reply(self, reply: Reply) -> None:
        """Call before the reply enters the history."""
        sent = self._estimate()
        counted = reply.usage.input_tokens if reply.context_tokens is None else reply.context_tokens
        if counted:
            self._unseen = max(counted - sent, 0)
        self._learned = max(self._learned, self.tokens)
        if sent > 4000 and 0 < counted < sent / 5 and not self._warned:
            self._warned = True
            logger.warning(
                "about %d tokens were sent and the server counted %d: it seems to be cutting the "
                "prompt; raise its context size, or name the real context window",
                sent,
                counted,
            )

    def is_full(self, compactor: Compactor) -> bool:
        room = min(window_size(compactor, self._client), self._learned) - self._overhead
        return self.tokens - self._overhead > _FULL * room

    def overflowed_at(self, tokens: int) -> None:
        self._learned = min(self._learned, tokens)

    async def shorter(
        self, compactor: Compactor, ask: Ask, size: int | None
    ) -> tuple[Message, ...] | None:
        """A shorter history, or None if the compactor can do no more."""
        tokens = self.tokens
        window = min(window_size(compactor, self._client), self._learned, size or math.inf)
        room = window * self._estimate() / tokens - self._overhead
        messages = tuple(self.history.messages)
        prompt = estimate_prompt(messages)
        budget = prompt + _TARGET * (room - prompt)
        given = await compactor.compact(messages, max(int(budget), 1), ask)
        if not isinstance(given, Iterable) or not (shorter := tuple(given)):
            raise ConfigError("the compactor returned no messages; return at least the prompt")
        check(shorter, "the compactor's history")
        return shorter if estimate_tokens(shorter) < self._tokens else None
