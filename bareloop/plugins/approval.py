"""The built-in plugin behind `approve`."""

import inspect
from collections.abc import Callable
from typing import Any

from attrs import frozen

from bareloop.conversation.messages import ToolCall
from bareloop.plugins.plugin import Plugin
from bareloop.tools.context import Approve, Decision, ToolContext


@frozen
class Approval(Plugin):
    """It runs after every other `admit`, so that what it approves is what runs."""

    _current: Callable[[], Approve | None]

    async def admit(self, call: ToolCall, context: ToolContext) -> Decision:
        answer: Any = (approve := self._current()) is None or approve(call)
        return await answer if inspect.isawaitable(answer) else answer  # type: ignore[no-any-return]
