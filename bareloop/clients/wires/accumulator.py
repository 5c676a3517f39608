"""A reply as it arrives. Every wire feeds this, and it alone makes deltas and parts.

  - The work is linear: pieces are kept in lists and joined once.
  - The deltas of a kind, put together, are the reply's text, its reasoning or a call's arguments.
  - No delta or part holds a lone surrogate. A pair that is split between pieces is joined.
  - A call starts once, with a name and an id that is unique in the reply.

A value of the wrong type raises, and the decoder reports that as a malformed reply.
"""

import json
from typing import Any

from attrs import define, field

from bareloop.clients.wires.data import Json, dumps, string
from bareloop.conversation.messages import (
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    StopReason,
    Text,
    ToolCall,
    Usage,
)
from bareloop.conversation.text import valid_unicode
from bareloop.events import ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStarted
from bareloop.protocols import Delta, Progress, Reply

_ACTIVE = Progress(active=True)
_UNREPORTED = Usage(complete=False)
CUT = (StopReason.MAX_TOKENS, StopReason.REFUSAL, StopReason.CONTENT_FILTER)


@define(eq=False)
class Block:
    """A part in the making. An `Opaque` one is left out unless it is given a `native`."""

    kind: type[Part]
    place: int
    native: Json | None = None
    pieces: list[str] = field(factory=list)
    #: What cannot be passed on yet: half of a surrogate pair, or arguments that may be "null".
    held: str = ""
    data: bytes = b""
    id: str = ""
    given_id: str = ""
    name: str = ""
    started: bool = False


class Accumulator:
    def __init__(self, origin: str, id_stem: str) -> None:
        self.deltas: list[Delta] = []
        self.stop_reason = StopReason.END_TURN
        self.result: Reply | None = None
        self.calls = 0
        self.tools: frozenset[str] = frozenset()
        self._earlier = Usage()
        self._origin = origin
        self._id_stem = id_stem
        self._usage = _UNREPORTED
        self.blocks: list[Block] = []
        self._ids: set[str] = set()
        self._latest: dict[type, Block] = {}
        self._writing: Block | None = None  # The last block written, if it holds nothing back.

    def open(self, kind: type[Part], native: Json | None = None, *, first: bool = False) -> Block:
        block = Block(kind, len(self.blocks), native)
        self.blocks.insert(0 if first else block.place, block)
        self.calls += kind is ToolCall
        return block

    def active(self) -> None:
        """Note output that the reader does not see."""
        self.deltas.append(_ACTIVE)

    def carry_usage(self) -> None:
        self._earlier = self._usage

    def count(self, usage: Usage) -> None:
        usage += self._earlier
        if usage != self._usage:
            self._usage = usage
            self.deltas.append(Progress(usage=usage))

    def write(self, block: Block, text: str) -> None:
        """Add to a `Text` or `Reasoning` block."""
        if block is not self._writing or not text.isascii():
            if not string(text):
                return
            # Text that comes late for its block follows what the reader has already seen.
            latest = self._latest.get(block.kind, block)
            block = self._latest[block.kind] = latest if latest.place > block.place else block
            text = _whole_characters(block, text)
            self._writing = None if block.held else block
        if text:
            block.pieces.append(text)
            self.deltas.append(TextDelta(text) if block.kind is Text else ReasoningDelta(text))

    def call(self, block: Block, id: str = "", name: str = "", arguments: Any = None) -> None:
        """Add to a `ToolCall` block. The first id and name count, and may follow arguments."""
        news = False
        block.given_id = block.given_id or id
        if not block.started:
            news = bool((id and not block.id) or (name and not block.name))
            block.id = block.id or valid_unicode(id).strip()
            block.name = block.name or valid_unicode(name)
        before = len(self.deltas)
        if arguments is not None and arguments != "":
            news = True
            # Some servers send the object itself.
            self._arguments(block, arguments if isinstance(arguments, str) else dumps(arguments))
        if not block.started and block.name and (block.id or block.pieces):
            self._start(block)
        if news and len(self.deltas) == before:
            self.active()

    def settle(self, block: Block, whole: str) -> None:
        """Take a block's whole text, and add what its pieces left out."""
        known, whole = "".join(block.pieces), valid_unicode(whole)
        block.pieces = [known] if known else []
        if whole.startswith(known) and whole:
            block.held, rest = "", whole[len(known) :]
            if block.kind is ToolCall:
                self.call(block, arguments=rest)
            else:
                self.write(block, rest)
        elif block.kind is ToolCall and not known.startswith(whole):
            block.pieces = [whole]  # The one exception: a call must run as the model meant it.

    def _arguments(self, block: Block, text: str) -> None:
        if (
            not block.pieces
            and len(text) + len(block.held) < 16
            and _may_be_null(block.held + text)
        ):
            block.held += text
        elif text := _whole_characters(block, text):
            self._add_arguments(block, text)

    def _add_arguments(self, block: Block, text: str) -> None:
        block.pieces.append(text)
        if block.started:
            self.deltas.append(ToolCallDelta(block.id, text))

    def _start(self, block: Block) -> None:
        while not block.id or block.id in self._ids:
            block.id = f"{block.id or self._id_stem}_{block.place}"
        self._ids.add(block.id)
        block.started = True
        self.deltas.append(ToolCallStarted(block.id, block.name))
        if block.pieces:
            self.deltas.append(ToolCallDelta(block.id, "".join(block.pieces)))

    def close(self) -> None:
        """Pass on what was held back, and make the `result`."""
        parts = [part for block in self.blocks if (part := self._part(block))]
        reason = self.stop_reason
        if reason not in CUT and self._ids:
            reason = StopReason.TOOL_CALL
        self.result = Reply(
            Message(Role.ASSISTANT, parts, origin=self._origin), reason, self._usage
        )

    def _part(self, block: Block) -> Part | None:
        native = _storable(block.native) if block.native else None
        if block.kind is ToolCall:
            return self._finished_call(block, native)
        if block.kind is Opaque:
            return Opaque(native) if native else None
        if block.kind is Image:
            return Image(block.data, native=native)
        if block.held and block is self._latest[block.kind]:
            self.write(block, _take_held(block))
        text = "".join(block.pieces)
        if not text and not native:
            return None
        return Text(text, native=native) if block.kind is Text else Reasoning(text, native=native)

    def _finished_call(self, block: Block, native: Json | None) -> ToolCall | None:
        cut = self.stop_reason in CUT
        if not block.name:
            if cut:
                return None
            raise ValueError("a tool call has no name")
        if not block.started:
            self._start(block)
        rest = _take_held(block)
        if not cut and not block.pieces and rest.strip() in ("", "null"):
            rest = "{}"
        if rest:
            self._add_arguments(block, rest)
        return ToolCall(block.id, block.name, "".join(block.pieces), native=native)


def _may_be_null(arguments: str) -> bool:
    return "null".startswith(arguments.strip())


def _whole_characters(block: Block, text: str) -> str:
    text, block.held = block.held + text, ""
    if "\ud800" <= text[-1] <= "\udbff":
        text, block.held = text[:-1], text[-1]
    return valid_unicode(text)


def _take_held(block: Block) -> str:
    held, block.held = block.held, ""
    return valid_unicode(held)


def _storable(native: Json) -> Json:
    """Data that a journal can store and a request can carry: no infinity, no lone surrogate."""
    text = dumps(native)
    clean = valid_unicode(text)
    return native if clean == text else json.loads(clean)
