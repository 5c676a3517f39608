"""What a tool or a hook can know about its call, and what a guard can answer."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, get_origin

from bareloop.conversation.history import next_wait_id
from bareloop.conversation.messages import ToolCall, ToolResult, Usage
from bareloop.conversation.records import CallSuspended
from bareloop.conversation.waits import Deny, Suspend, Wake
from bareloop.errors import ProgramError
from bareloop.tools.state import load_state

if TYPE_CHECKING:
    from bareloop.tools.definition import Tool

T = TypeVar("T")

#: True runs the call, and a `ToolCall` runs it with those arguments. A `ToolResult` takes the
#: tool's place, and `Suspend()` makes the call wait. Anything else is a denial.
Decision = bool | Deny | Suspend | ToolCall | ToolResult
#: Is asked about each call that has valid arguments, in call order.
Approve = Callable[[ToolCall], Awaitable[Decision]]

#: The context of the call that the guards are being asked about, since `approve` is not given it.
admitting: "ContextVar[ToolContext | None]" = ContextVar("bareloop admitting", default=None)


class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees that parameter.

    It has the `call`, and the `session_id`, `turn_id`, `round` and `metadata` of its turn. `key`
    is the same each time this call is entered, and no other call has it: use it as an idempotency
    key. `wake` is None, unless the tool is entered again after it returned `Suspend`.

    For hooks it also has the `tool`, and the turn's `plugins` with its approval. In a `call` hook,
    `error` is what the tool raised, and `supplied` is the result that takes the tool's place.

    A unit test can make one, and read `reports` and `usage` afterwards.
    """

    def __init__(
        self,
        call: ToolCall | None = None,
        session_id: str = "",
        *,
        turn_id: str = "",
        round: int = 1,
        key: str | None = None,
        wake: Wake | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.call = call or ToolCall("call", "tool")
        self.session_id = session_id
        self.turn_id = turn_id
        self.round = round
        self.key = key or os.urandom(16).hex()
        self.wake = wake
        self.metadata = metadata or {}
        self.tool: Tool | None = None
        self.plugins: Sequence[Any] = ()
        self.error: Exception | None = None
        self.supplied: ToolResult | None = None
        #: Whether `approve` or `resolve` has said yes, and the wait for that, if there was one.
        self.approved = False
        self.suspension: CallSuspended | None = None
        self.reports: list[str] = []
        self.usage = Usage()
        # The loop sets these: how often the tool has waited, the stored states, the tool's own
        # copies of them, and the loop's `provide`.
        self.sleeps = 0
        self.stored_states: Mapping[str, Any] = {}
        self.own_states: dict[type, Any] = {}
        self.provide: Sequence[object] = ()

    @property
    def wait_id(self) -> str:
        """The id that `resolve` takes if the tool now returns `Suspend`, to give to a webhook."""
        return next_wait_id(self.key, self.sleeps)

    @property
    def cancelled(self) -> bool:
        """Whether the call was cancelled or timed out. A long sync tool should poll this."""
        return False

    def state(self, cls: type[T], /) -> T:
        """The `State` of this class. Changes are kept only if the tool takes it as a parameter."""
        own: T | None = self.own_states.get(cls)
        return read_state(cls, self.stored_states) if own is None else own

    def provided(self, cls: type[T], /) -> T:
        """The object of this type in the loop's `provide`."""
        return find_provided(cls, self.provide)

    def add_usage(self, usage: Usage) -> None:
        """Count tokens that this tool spent toward the turn's usage and its limit."""
        if not isinstance(usage, Usage):
            raise TypeError(f"add_usage takes a Usage, not {type(usage).__name__}")
        self._spend(usage)

    def report(self, text: str) -> None:
        """Give the reader a `ToolProgress` event, from any thread. The model never sees it."""
        if not isinstance(text, str):
            raise TypeError(f"report takes a string, not {type(text).__name__}")
        self._report(text)

    def fail(self, error: Exception) -> None:
        """Stop the whole turn, which raises `error`. A raised exception only fails the call."""
        raise error

    def _spend(self, usage: Usage) -> None:
        self.usage += usage

    def _report(self, text: str) -> None:
        self.reports.append(text)


def read_state(cls: type[T], stored: Mapping[str, Any]) -> T:
    """A new object with the stored value, or `cls()` if there is none."""
    return load_state(cls, stored[cls.__name__]) if cls.__name__ in stored else cls()


def find_provided(cls: type[T], objects: Iterable[Any]) -> T:
    """The first object of exactly this type, or else the first that is an instance of it."""
    origin = get_origin(cls) or cls
    for each in sorted(objects, key=lambda each: type(each) is not origin):
        if origin in type(each).__mro__ or _fits(each, origin):
            found: T = each
            return found
    raise ProgramError(
        f"a tool takes Provided[{origin.__name__}], and there is no such object; "
        "add one to BareLoop(provide=[...])"
    )


def _fits(value: object, cls: type) -> bool:
    try:
        return isinstance(value, cls)
    except TypeError:
        raise ProgramError(
            f"Provided[{cls.__name__}] needs a class, or a protocol that is @runtime_checkable"
        ) from None
