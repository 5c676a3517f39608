"""What a client asks of the mock server, and how it checks what came.

The order travels as the prompt, so every subject can place one and the server keeps no sessions.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

MODEL = "bench-model"
KEY = "dummy-key"
TOOL = "lookup"
#: What the tool returns: 1 KiB that JSON leaves as it is, so that the server can count copies.
RESULT = "<" + ("The quick brown fox jumps over the lazy dog. " * 23)[:1022] + ">"
WORDS = ("The", " loop", " hands", " every", " delta", " to", " its", " reader", ",", " once", ".")

_ORDER = re.compile(rb"order (\d+) (\d+) (\d+) (\d+) ([a-z_]+)")


class Order(NamedTuple):
    """`rounds` replies of `calls` tool calls each, and then a reply of `deltas` deltas."""

    deltas: int = 20
    gap_ms: int = 0
    rounds: int = 0
    calls: int = 1
    #: "hold" stalls after the last delta, until any request comes with "release". The name of a
    #: hostile reply has that come first, at `deltas` percent of its full size.
    then: str = "finish"

    @property
    def prompt(self) -> str:
        return "order " + " ".join(map(str, self))

    @classmethod
    def find(cls, body: bytes | bytearray) -> Self:
        if not (match := _ORDER.search(body)):
            raise ValueError("the request holds no order")
        *numbers, then = match.groups()
        return cls._make([*map(int, numbers), then.decode()])


def words(count: int) -> Iterator[str]:
    return itertools.islice(itertools.cycle(WORDS), count)


class Incomplete(Exception):
    """A subject did less than it was asked to, so its time means nothing."""


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise Incomplete(f"{what}: expected {wanted!r:.60}, got {got!r:.60}")


class Reader:
    """The user's end of one turn. It keeps no text, so as to add nothing to the memory."""

    #: Stops the turn, which then returns its text so far. The peers do not set it.
    cancel: Callable[[], object]

    def __init__(self, on_delta: Callable[["Reader"], None] | None = None) -> None:
        self.deltas = self.characters = 0
        self._on_delta = on_delta

    def read(self, text: str) -> None:
        self.deltas += 1
        self.characters += len(text)
        if self._on_delta:
            self._on_delta(self)

    def check(self, deltas: int, text: str) -> None:
        """Every delta came by itself, and the subject put them together as `text`."""
        whole = "".join(words(deltas))
        expect("deltas read", self.deltas, deltas)
        expect("characters read", self.characters, len(whole))
        expect("the final text", text, whole)
