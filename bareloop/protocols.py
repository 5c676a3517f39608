"""The seams: what the loop asks of a client, a handler, a compactor and a journal."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

from attrs import asdict, field, frozen

from bareloop.conversation.history import History
from bareloop.conversation.messages import Message, StopReason, Usage
from bareloop.conversation.past import PastTurn
from bareloop.conversation.records import Record
from bareloop.errors import ApiError
from bareloop.events import (
    Cited,
    ReasoningDelta,
    ServerToolFinished,
    ServerToolStarted,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)

if TYPE_CHECKING:
    from bareloop.tools.definition import Tool

T = TypeVar("T")


@frozen
class ToolSpec:
    """What the model is told about a tool. `parameters` is the JSON schema of an object.

    `strict` has the provider hold the arguments to that schema, where it can.
    """

    name: str
    description: str
    parameters: dict[str, Any] = field(hash=False)
    strict: bool = field(default=False, kw_only=True)

    def as_json(self) -> dict[str, Any]:
        """Its fields, which `ToolSpec(**fields)` takes."""
        return asdict(self, recurse=False)


@frozen
class Request:
    """What to ask the model. The same message and spec objects come again in later rounds."""

    messages: tuple[Message, ...]
    system: str | None = field(default=None, kw_only=True)
    tools: tuple[ToolSpec, ...] = field(default=(), kw_only=True)
    tool_choice: Literal["auto", "none", "required"] | ToolSpec = field(
        default="auto", kw_only=True
    )
    output_schema: dict[str, Any] | None = field(default=None, kw_only=True, hash=False)
    stream: bool = field(default=True, kw_only=True)
    #: It is asked on the side, as for a summary, so the reader sees nothing of it.
    aside: bool = field(default=False, kw_only=True)
    #: Tells a client whose `send` was cancelled whether it was for being too slow.
    timed_out: Callable[[], bool] = field(default=bool, kw_only=True, eq=False, repr=False)


@frozen
class Reply:
    """A whole assistant message. Calls hold their arguments as they came, however broken."""

    message: Message
    stop_reason: StopReason = field(default=StopReason.END_TURN, converter=StopReason)
    usage: Usage = field(default=Usage(complete=False))
    #: The size of the prompt, where `usage` counts more, as it does with server-side tools.
    context_tokens: int | None = field(default=None, kw_only=True, repr=False)


@frozen(kw_only=True)
class Progress:
    """News from a client that is not for the reader, kept in case the attempt never ends."""

    #: The model is at work unseen, as in a server-side tool. Only this resets the timeouts.
    active: bool = False
    #: The attempt's running total.
    usage: Usage | None = None
    status: int | None = None
    request_id: str | None = None


#: What a client may emit while a reply arrives.
Delta = (
    TextDelta
    | ReasoningDelta
    | ToolCallStarted
    | ToolCallDelta
    | Cited
    | ServerToolStarted
    | ServerToolFinished
    | Progress
)
#: What a client awaits with each `Delta`. It waits while the reader is far behind.
Emit = Callable[[Delta], Awaitable[None]]


class ApiClient(Protocol):
    """A way to a model.

    It may also have a `model` name, a `context_window`, and `check(message)`, which raises
    `ConfigError` for a prompt that it could never send.
    """

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        """Make one attempt: await `emit` as output arrives, and return it all or raise `ApiError`.

        A client that emits no deltas has them made from its reply.
        """


class Round(Protocol):
    """One reply still to be got, as a `RoundHandler` sees it."""

    @property
    def request(self) -> Request: ...

    @property
    def elapsed(self) -> float:
        """Seconds since the round began, without those spent waiting for a slow reader."""

    async def attempt(
        self,
        *,
        stream: bool | None = None,
        delay: float = 0,
        first_event_timeout: float | None = 600,
        chunk_timeout: float | None = 600,
        timeout: float | None = None,
    ) -> Reply:
        """Discard the last attempt, wait for `delay`, and ask the model. One at a time."""

    def reject(self, error: ApiError) -> None:
        """Count the last attempt's reply as a failure, as if `attempt` had raised `error`."""


class RoundHandler(Protocol):
    """A policy for replies that fail, such as `StreamHandler`."""

    async def run(self, round: Round, /) -> Reply:
        """Get the round's reply, by calling `round.attempt` as often as it takes."""


class Ask(Protocol):
    """How a plugin or a compactor reaches a model: through the handler, and counted in usage."""

    @property
    def client(self) -> ApiClient:
        """The client that is asked, unless another is given."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The turn's."""

    @property
    def tools(self) -> "Sequence[Tool]":
        """This round's tools, with their options."""

    def state(self, cls: type[T], /) -> T:
        """A copy of the conversation's `State` of this class."""

    def __call__(self, request: Request, client: ApiClient | None = None) -> Awaitable[Reply]:
        """Get a reply, in as many attempts as the handler makes."""


class Compactor(Protocol):
    """A way to shorten a history, such as `Summarizer`."""

    @property
    def context_window(self) -> int | None:
        """The model's window in tokens, or None to take the client's."""

    async def compact(
        self, messages: Sequence[Message], budget: int, ask: Ask, /
    ) -> Sequence[Message]:
        """A valid history of about `budget` tokens by `estimate_tokens`, or as near as can be."""


class Journal(Protocol):
    """The durable record of one conversation, held by its one owner.

    A store's journal also has the members of `SharedJournal`. A wrapper around one forwards
    them, as `__getattr__` can, to keep remote cancels and rewinds past a summary.
    """

    @property
    def session_id(self) -> str: ...

    def load(self) -> Sequence[Record]:
        """The records stored so far, from the last snapshot on. It does no I/O."""

    async def append(self, records: Sequence[Record], /) -> None:
        """Store all of the records durably, or raise `SessionError` having stored none.

        Records that failed are offered again. A journal that cannot tell whether they were
        stored, as after being cancelled at the write deadline, must refuse all later appends.
        """


class RunningTurn(Protocol):
    """A running turn, as a `SharedJournal` sees it."""

    @property
    def turn_id(self) -> str: ...

    def cancel(self, reason: str | None = None) -> bool: ...

    def fail(self, error: Exception) -> bool:
        """Stop the turn like `cancel`, but raise `error` from it."""

    def steer(self, text: str) -> bool: ...

    @property
    def save(self) -> Callable[[], Awaitable[None]]:
        """Returns once all that the turn has accepted, steering included, is in the journal."""


@runtime_checkable
class SharedJournal(Journal, Protocol):
    """What a store's journal has besides. A wrapper around one should forward all of it."""

    @property
    def position(self) -> int:
        """How many records it holds in all, which gives events their `position`."""

    def attach(self, turn: RunningTurn | None, /) -> None:
        """Gets each turn before its first append, which may be empty, and None after its last.

        That is how other tasks and processes cancel and steer it.
        """

    async def before(self, turn_id: str) -> History:
        """The history as it stood before that turn, even if a summary has replaced it since."""

    async def turns(self, before: int | None = None, limit: int | None = 20) -> list[PastTurn]:
        """The last turns with a number below `before`, the oldest first, compacted or not."""
