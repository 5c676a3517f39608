"""What a wire remembers between requests, so that a late round costs little more than its bytes.

A history nearly always begins with the one before it, so each step here keeps its last input and
works only on what was added. Comparing the two is quick, since they hold the very same objects.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from bareloop.clients.wires.attachments import Load
from bareloop.conversation.messages import Message, ToolCall

T = TypeVar("T")


class Encoded(NamedTuple):
    """A message on the wire: JSON values with commas between them, or nothing."""

    data: bytes
    #: If the values are blocks, the start of the message that holds them. Neighbours share it.
    opening: bytes = b""
    #: The ids of server-side calls and results whose other half is not in this message.
    unpaired: frozenset[str] = frozenset()
    #: Its calls, with their ids on the wire, and the calls before it that it was encoded for.
    calls: tuple[ToolCall, ...] = ()
    answers: tuple[ToolCall, ...] = ()
    load: Load = ()
    #: If its reasoning is valid only after one prefix: the digest of that prefix, and `data`
    #: without the reasoning.
    bound: tuple[str, bytes] | None = None


#: Encodes a message, given the calls just before it and the call ids that are taken.
Encode = Callable[[Message, tuple[ToolCall, ...], set[str]], Encoded]


class Memo(Generic[T]):
    """Values by the identity of an object, each forgotten when its object dies."""

    def __init__(self) -> None:
        self.values: dict[int, T] = {}
        self._watches: dict[int, weakref.KeyedRef[int, object]] = {}

    def put(self, owner: object, value: T) -> T:
        self._watches[id(owner)] = weakref.KeyedRef(owner, self._forget, id(owner))
        self.values[id(owner)] = value
        return value

    def _forget(self, watch: "weakref.KeyedRef[int, object]") -> None:
        del self._watches[watch.key], self.values[watch.key]


class LastRequest:
    """One conversation as it was last sent. It is kept for as long as its first message lives."""

    def __init__(self) -> None:
        self.has_load = False
        # The messages after the first. To hold the first would keep this object alive for ever.
        self._rest: Sequence[Message] = ()
        self._encoded: list[Encoded] = []
        self._taken: set[str] = set()
        self._joined: list[Encoded] = []
        self._pieces: list[bytes] = []
        self._opened = b""
        self._setup = b""
        self._checked: list[Encoded] = []
        self._valid: list[Encoded] = []
        self._prefix = hashlib.sha256()

    @property
    def length(self) -> int:
        return len(self._encoded)

    @property
    def prefix(self) -> str:
        """The digest of all that `without_stale_reasoning` last let through."""
        return self._prefix.hexdigest()[:16]

    def encode(self, messages: Sequence[Message], encode: Encode) -> list[Encoded]:
        encoded, rest = self._encoded, messages[1:]
        if len(encoded) != len(self._rest) + 1 or rest[: len(self._rest)] != self._rest:
            encoded.clear()
            self._taken.clear()
            self.has_load = False
        self._rest = rest
        for message in messages[len(encoded) :]:
            encoded.append(encode(message, encoded[-1].calls if encoded else (), self._taken))
            self._taken.update(call.id for call in encoded[-1].calls)
            self.has_load |= bool(encoded[-1].load)
        return encoded.copy()

    def without_stale_reasoning(self, setup: bytes, history: list[Encoded]) -> list[Encoded]:
        """Leave out reasoning unless the `setup` and the messages before it are as they were."""
        if setup != self._setup or history[: len(self._checked)] != self._checked:
            self._setup, self._valid, self._prefix = setup, [], hashlib.sha256(setup)
        for each in history[len(self._valid) :]:
            if each.bound and each.bound[0] != self.prefix:
                each = each._replace(data=each.bound[1])
            self._prefix.update(each.data)
            self._valid.append(each)
        self._checked = history
        return self._valid.copy()

    def join(self, history: list[Encoded]) -> list[bytes]:
        """The pieces of a JSON array's content."""
        if history[: len(self._joined)] != self._joined:
            self._joined, self._pieces, self._opened = [], [], b""
        pieces = self._pieces
        for data, opening, *_ in history[len(self._joined) :]:
            if not data:
                continue
            comma = b"," if pieces else b""
            if opening == self._opened:
                pieces += comma, data
            else:
                pieces += b"]}," if self._opened else comma, opening, data
            self._opened = opening
        self._joined = history
        return [*pieces, b"]}"] if self._opened else pieces
