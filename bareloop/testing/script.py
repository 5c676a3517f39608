"""Handing out steps, and filling in what they leave unsaid."""

import hashlib
import inspect
import itertools
from collections import deque
from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from bareloop import ConfigError, Message, Usage, estimate_tokens
from bareloop.adapters import estimate_text
from bareloop.testing.steps import Call, Fault, Raw, Say, Status, Step

_Plain = str | Call | Say | Fault | Status | Raw | BaseException


#: The sweep's prompt after a cancel. It takes no step, as a script cannot know when it will come.
PROBE = "[cancel sweep] Is this conversation still valid?"


class ScriptError(AssertionError):
    """The script was spent, or a strict provider would have refused the request."""


class Script:
    def __init__(self, steps: Iterable[Step], default: Step | None) -> None:
        self._steps: deque[Step] = deque()
        self._default = None if default is None else _checked(default)
        self._taken = 0
        self._ids = itertools.count(1)
        self.add(steps)

    def add(self, steps: Iterable[Step]) -> None:
        self._steps.extend([_checked(step) for step in steps])

    def take(self, messages: Sequence[Message]) -> Step:
        if is_probe(messages):
            return "Yes."
        self._taken += 1
        if self._steps:
            return self._steps.popleft()
        if self._default is None:
            raise ScriptError(
                f"the script has no step for request {self._taken}; add one, or a default"
            )
        return self._default

    def complete(self, say: Say, input_tokens: int, id_prefix: str | None) -> "Speech":
        blocks: list[list[str] | Call] = []
        for piece in say.pieces:
            if isinstance(piece, Call):
                if piece.id is None and id_prefix is not None:
                    piece = evolve(piece, id=f"{id_prefix}{next(self._ids)}")
                blocks.append(piece)
            elif blocks and isinstance(blocks[-1], list):
                blocks[-1].append(piece)
            else:
                blocks.append([piece])
        said = "".join(each if isinstance(each, str) else each.text for each in say.pieces)
        usage = say.usage or Usage(input_tokens, 1 + estimate_text(said + (say.reasoning or "")))
        return Speech(say, tuple(blocks), usage)


@frozen
class Speech:
    """A `Say` ready to send: calls have ids, runs of text are blocks, and usage is known."""

    say: Say
    blocks: tuple[list[str] | Call, ...]
    usage: Usage

    @property
    def calls(self) -> list[Call]:
        return [block for block in self.blocks if isinstance(block, Call)]


def _checked(step: Step) -> Step:
    if isinstance(step, type) or not (isinstance(step, _Plain) or callable(step)):
        raise ConfigError(
            f"{step!r} is not a step: give a string, Say(...), a fault such as Stall(), "
            "or a function of the request"
        )
    return step


async def resolve(step: Step, request: object) -> Say | Fault | Status | Raw | BaseException:
    while not isinstance(step, _Plain):
        made = step(request)
        step = _checked(await made if inspect.isawaitable(made) else made)
    return Say(step) if isinstance(step, str | Call) else step


def is_probe(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1].text.endswith(PROBE)


def count_tokens(messages: Sequence[Message], system: str | None) -> int:
    return estimate_tokens(messages) + estimate_text(system or "")


def halves(text: str) -> list[str]:
    """Reasoning and arguments stream in two pieces, so that a reader has to join them."""
    middle = len(text) // 2
    return [half for half in (text[:middle], text[middle:]) if half]


def sign(*what: str) -> str:
    """A signature that needs no memory to verify, so it outlives the server that made it."""
    # Hex reads as base64 in either alphabet, so it survives an SDK that decodes and encodes it.
    return hashlib.sha256(repr(what).encode()).hexdigest()[:32]
