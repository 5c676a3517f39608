"""What a running tool can know, and how `approve` says no."""

import math
from collections.abc import Awaitable, Callable

import trio
from attrs import frozen

from bareloop.conversation.messages import ToolCall, Usage
from bareloop.protocols import TurnLink


@frozen
class Deny:
    """An answer from `approve`. The model is told the reason."""

    reason: str = "The user did not allow this call."


Approve = Callable[[ToolCall], Awaitable[bool | Deny]]


class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees that parameter."""

    def __init__(self, call: ToolCall, session_id: str, turn: TurnLink) -> None:
        self.call = call
        self.session_id = session_id
        self.turn_id = turn.id
        self.round = turn.round
        self._turn = turn
        self._token = trio.lowlevel.current_trio_token()
        self._stopped = False

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out. A long sync tool should poll this."""
        if self._stopped or self._turn.stopping:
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
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            self._turn.usage += usage
        else:  # Callbacks run in order, so this lands before the tool's result does.
            self._token.run_sync_soon(self.add_usage, usage)
