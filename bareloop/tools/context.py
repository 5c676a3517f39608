"""What a running tool can know, and what `approve` can answer."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio
from attrs import frozen

from bareloop.conversation.messages import ToolCall, ToolResult, Usage
from bareloop.conversation.text import valid_unicode
from bareloop.events import ToolProgress
from bareloop.protocols import TurnLink


@frozen
class Deny:
    """An answer from `approve`. The model is told the reason."""

    reason: str = "The user did not allow this call."


@frozen
class Suspend:
    """An answer from `approve`: the call waits for `resolve`, and the turn ends `suspended`."""


#: True runs the call, and a `ToolCall` runs it with those arguments. A `ToolResult` takes the
#: tool's place. Anything else but `Suspend()` is a denial.
Decision = bool | Deny | Suspend | ToolCall | ToolResult
#: Is asked about each call that has valid arguments, in call order.
Approve = Callable[[ToolCall], Awaitable[Decision]]


class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees that parameter.

    It has the `call`, and the `session_id`, `turn_id` and `round` that the call belongs to. In a
    `call` hook, `error` is what the tool raised. `plugins` are the turn's, its approval included.
    """

    def __init__(
        self, call: ToolCall, session_id: str, turn: TurnLink, plugins: Sequence[Any] = ()
    ) -> None:
        self.call = call
        self.session_id = session_id
        self.turn_id = turn.id
        self.round = turn.round
        self.plugins = plugins
        self.error: Exception | None = None
        # Set by the loop: the tool should stop, and the call has its result.
        self.stopped = self.answered = False
        self._turn = turn
        self._token = trio.lowlevel.current_trio_token()

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out. A long sync tool should poll this."""
        if self.stopped or self._turn.control.stopping:
            return True
        if trio.lowlevel.in_trio_task():
            return trio.current_effective_deadline() == -math.inf
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            return True
        except RuntimeError:
            pass  # A thread of the tool's own, which trio does not know.
        return False

    def add_usage(self, usage: Usage) -> None:
        """Count tokens that this tool spent toward the turn's usage and its limit."""
        if not isinstance(usage, Usage):
            raise TypeError(f"add_usage takes a Usage, not {type(usage).__name__}")
        self._on_trio(lambda: setattr(self._turn, "usage", self._turn.usage + usage))

    def fail(self, error: Exception) -> None:
        """Stop the whole turn, which raises `error`. A raised exception only fails the call."""
        self._turn.fail(error)

    def report(self, text: str) -> None:
        """Give the reader a `ToolProgress` event, from any thread. The model never sees it."""
        if not isinstance(text, str):
            raise TypeError(f"report takes a string, not {type(text).__name__}")

        def publish() -> None:
            if not (self.answered or self._turn.control.stopping):
                self._turn.publish(ToolProgress(self.call.id, valid_unicode(text)))

        self._on_trio(publish)

    def _on_trio(self, action: Callable[[], object]) -> None:
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            action()
        else:  # Callbacks run in order, so this lands before the tool's result does.
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(action)
