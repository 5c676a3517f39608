"""A reply as it arrives. Every wire feeds this, and it alone makes deltas and parts.

  - The work is linear: pieces are kept in lists and joined once.
  - The deltas of a kind, put together, are the reply's text, its reasoning or a call's arguments.
  - No delta or part holds a lone surrogate. A pair that is split between pieces is joined.
  - A call starts once, with its whole name and an id that is unique in the reply. One that may
    prove to be an echo of another does not start before the end.
  - Output that has no part of its own is kept in an `Opaque`, and never dropped.

A value of the wrong type raises, and the decoder reports that as a malformed reply.
"""

import json
from typing import Any

from attrs import evolve

from bareloop.clients.limits import Kept, ReplyLimits, too_large
from bareloop.clients.wires.blocks import Block, CallBlock, resolve_echoes
from bareloop.clients.wires.citations import Citations
from bareloop.clients.wires.data import Json, dumps, label, string
from bareloop.clients.wires.schemas import rename_keys
from bareloop.conversation.messages import (
    Citation,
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
from bareloop.events import (
    ReasoningDelta,
    ServerToolFinished,
    ServerToolStarted,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
)
from bareloop.protocols import Delta, Progress, Reply

_ACTIVE = Progress(active=True)
_UNREPORTED = Usage(complete=False)
CUT = (StopReason.MAX_TOKENS, StopReason.REFUSAL, StopReason.CONTENT_FILTER)
#: In the `native` of reasoning: the digest of the request that it answered. It is never sent.
BOUND_TO = "bound_to"
#: In an `Opaque`: output that is kept for the caller, and is not sent back to the provider.
UNSENT = "unsent"


class Accumulator:
    """Holds a reply's blocks, and adds to `deltas` whatever the reader should hear of next."""

    def __init__(self, origin: str, id_stem: str, limits: ReplyLimits) -> None:
        self.deltas: list[Delta] = []
        self.blocks: list[Block] = []
        self.calls: list[CallBlock] = []
        self.stop_reason = StopReason.END_TURN
        self.model = ""
        #: The request's tools by name, each with the real names of its renamed properties.
        self.tools: dict[str, dict[str, str]] = {}
        self.bound_to: str | None = None
        #: The size of the prompt, if the server gives it apart from the usage.
        self.context_tokens: int | None = None
        self.limits = limits
        self.result: Reply | None = None
        #: To be told of all parsed JSON that a decoder holds on to.
        self.kept = Kept(limits)
        self._origin = origin
        self._id_stem = id_stem
        self._usage = _UNREPORTED
        self._earlier_usage: Usage | None = None
        self._ids: set[str] = set()
        self._given_ids: set[str] = set()
        self._last_started: CallBlock | None = None
        self._citations = Citations()
        self._server_tools: dict[str, ServerToolStarted | None] = {}  # None once finished.
        self._unsent: dict[str, list[object]] = {}
        self._latest: dict[type, Block] = {}
        self._writing: Block | None = None  # The last block written, if it holds nothing back.

    def open(self, kind: type[Part], native: Json | None = None, *, first: bool = False) -> Block:
        if kind is ToolCall:
            return self.open_call(native)
        block = Block(kind, len(self.blocks), native)
        self.blocks.insert(0 if first else block.place, block)
        return block

    def image(self, image: Image, native: Json | None = None) -> None:
        self.open(Image, native).image = image
        self.active()

    def keep(self, name: str, output: object) -> None:
        """Keep output that no other part can hold. All pieces of one name share an `Opaque`."""
        if name not in self._unsent:
            self._unsent[name] = []
            self.open(Opaque, {"type": name, UNSENT: self._unsent[name]})
        self.kept.add([output])
        self._unsent[name].append(output)
        self.active()

    @property
    def ran_server_tools(self) -> bool:
        return bool(self._server_tools)

    def active(self) -> None:
        """Note output that the reader does not see."""
        self.deltas.append(_ACTIVE)

    def count(self, usage: Usage | None) -> None:
        """Take the running total of this response."""
        if usage and self._earlier_usage:
            usage += self._earlier_usage
        if usage and usage != self._usage:
            self._usage = usage
            self.deltas.append(Progress(usage=usage))

    def carry_usage(self) -> None:
        """Add later counts to the present ones: they are those of another response."""
        self._earlier_usage = self._usage

    # Text

    def write(self, block: Block, text: str) -> None:
        """Add to a `Text` or `Reasoning` block."""
        if block is not self._writing or not text.isascii():
            if not string(text):
                return
            latest = self._latest.get(block.kind)
            if latest is None or latest.place < block.place:
                block.offset = self.length(block.kind)
                self._latest[block.kind] = block
            else:  # Text that comes late for its block follows what the reader has already seen.
                block = latest
            text = _whole_characters(block, text)
            self._writing = None if block.held else block
        if text:
            block.pieces.append(text)
            self.deltas.append(TextDelta(text) if block.kind is Text else ReasoningDelta(text))

    def length(self, kind: type[Part] = Text) -> int:
        """How many characters the reply's text has so far."""
        latest = self._latest.get(kind)
        return (latest.offset or 0) + latest.length() if latest else 0

    def settle(self, block: Block, whole: str) -> None:
        """Take a block's whole text or arguments, and add what its pieces left out."""
        whole = valid_unicode(whole)
        if isinstance(block, CallBlock):
            block.arguments.settle(whole)
            self.pass_on(block)
        elif len(whole) > block.length() and whole.startswith("".join(block.pieces)):
            block.held = ""
            self.write(block, whole[block.length() :])

    def cite(self, citation: Citation | None) -> None:
        """Add a source, whose offsets count from the start of the reply's text."""
        if citation:
            self.deltas += self._citations.add(citation, self.length())

    # The provider's own tools

    def server_tool(self, call_id: str, name: str, *, finished: bool = False) -> None:
        """Report a start or an end, once each. An end brings a start that was left out."""
        call_id = label(call_id) or f"{self._id_stem}_{len(self.blocks)}"
        if call_id not in self._server_tools:
            if len(self._server_tools) >= self.limits.parts:
                raise too_large("the reply", "parts", self.limits.parts, "parts")
            self._server_tools[call_id] = news = ServerToolStarted(call_id, label(name))
            self.deltas.append(news)
        if finished and (start := self._server_tools[call_id]):
            self._server_tools[call_id] = None
            self.deltas.append(ServerToolFinished(call_id, start.name))

    # Calls

    def open_call(self, native: Json | None = None, follows: CallBlock | None = None) -> CallBlock:
        block = CallBlock(ToolCall, len(self.blocks), native, follows=follows)
        self.blocks.append(block)
        self.calls.append(block)
        return block

    def call(self, block: CallBlock, id: str = "", name: str = "", arguments: Any = None) -> None:
        """Add to a call. Its id and name may come in pieces too, and may follow its arguments."""
        if not (id or name) and type(arguments) is str and block.arguments.add_plain(arguments):
            self.deltas.append(ToolCallDelta(block.id, arguments))
            return
        known, before = (block.given_id, block.name), len(self.deltas)
        news = arguments is not None and arguments != ""
        if id and not (block.given_id and (news or block.arguments.pieces)):
            block.given_id = _longer(block.given_id, id)
        if name and not block.started and self._takes(block.name, name):
            block.name = _longer(block.name, name)
        if news:  # Some servers send the object itself.
            block.arguments.add(arguments if isinstance(arguments, str) else dumps(arguments))
        if not block.started and self._can_start(block):
            self._start(block)
        self.pass_on(block)
        if len(self.deltas) == before and (news or known != (block.given_id, block.name)):
            self.active()

    def continues(self, name: str, piece: str) -> bool:
        """Whether a piece brings a name closer to that of a tool."""
        longer = _longer(name, piece)
        return longer != name and any(tool.startswith(longer) for tool in self.tools)

    def _takes(self, name: str, piece: str) -> bool:
        return name not in self.tools or self.continues(name, piece)

    def _can_start(self, block: CallBlock) -> bool:
        name, given_id = block.name, block.given_id
        if not name or given_id in self._given_ids or block.follows:
            return False
        has_arguments = bool(block.arguments.pieces)
        may_grow = any(tool != name and tool.startswith(name) for tool in self.tools)
        if name in self.tools:
            return has_arguments or (bool(given_id) and not may_grow)
        return has_arguments and not may_grow

    def _start(self, block: CallBlock) -> None:
        if last := self._last_started:
            self.pass_on(last, moved_on=True)
        block.id, block.name = valid_unicode(block.given_id).strip(), valid_unicode(block.name)
        while not block.id or block.id in self._ids:
            block.id = f"{block.id or self._id_stem}_{block.place}"
        self._ids.add(block.id)
        if block.given_id:
            self._given_ids.add(block.given_id)
        block.started, self._last_started = True, block
        self.deltas.append(ToolCallStarted(block.id, block.name))

    def pass_on(self, block: CallBlock, *, moved_on: bool = False) -> None:
        """Give the reader the arguments so far, unless keys in them must first be renamed."""
        if not block.started or self.tools.get(block.name):
            return
        if text := block.arguments.release(moved_on=moved_on):
            self.deltas.append(ToolCallDelta(block.id, text))

    # The end

    def close(self) -> None:
        """Pass on what was held back, and make the `result`."""
        for block in list(self._latest.values()):
            held, block.held = block.held, ""
            self.write(block, valid_unicode(held))
        self.deltas += self._citations.close([b for b in self.blocks if b.kind is Text])
        self._last_started = None
        meant = resolve_echoes([call for call in self.calls if not call.withdrawn])
        parts = [
            self._finished_call(block, meant.get(block))
            if isinstance(block, CallBlock)
            else self._part(block)
            for block in self.blocks
        ]
        reason = self.stop_reason
        if reason not in CUT and meant:
            reason = StopReason.TOOL_CALL
        message = Message(
            Role.ASSISTANT, filter(None, parts), origin=self._origin, model=self.model or None
        )
        context = self.context_tokens
        if context is None and self.ran_server_tools:
            context = 0  # Not known: the usage adds up every pass of the model over the prompt.
        self.result = Reply(message, reason, self._usage, context_tokens=context)

    def _finished_call(self, block: CallBlock, arguments: str | None) -> ToolCall | None:
        cut = self.stop_reason in CUT
        if arguments is None or (cut and not block.name):
            return None
        if not block.name:
            raise ValueError("a tool call has no name")
        if not block.started:
            self._start(block)
        if not cut and arguments.strip() in ("", "null"):
            arguments = "{}"
        if real_names := self.tools.get(block.name):
            arguments = rename_keys(arguments, real_names)
        arguments, rest = block.arguments.finish(arguments)
        if rest:
            self.deltas.append(ToolCallDelta(block.id, rest))
        return ToolCall(block.id, block.name, arguments, native=_storable(block.native))

    def _part(self, block: Block) -> Part | None:
        native = _storable(block.native)
        if block.kind is Opaque:
            return Opaque(native) if native else None
        if block.image:
            return evolve(block.image, native=native)
        text = "".join(block.pieces)
        if not text and not native:
            return None
        if block.kind is Text:
            return Text(text, citations=block.citations, native=native)
        if native and self.bound_to:
            native = {**native, BOUND_TO: self.bound_to}
        return Reasoning(text, native=native)


def _longer(known: str, piece: str) -> str:
    """An id or a name after one more piece, which may be a repeat or a snapshot."""
    if piece.startswith(known):
        return piece
    return known if known.endswith(piece) or len(known) > 256 else known + piece


def _whole_characters(block: Block, text: str) -> str:
    text, block.held = block.held + text, ""
    if "\ud800" <= text[-1] <= "\udbff":
        text, block.held = text[:-1], text[-1]
    return valid_unicode(text)


def _storable(native: Json | None) -> Json | None:
    """Data that a journal can store and a request can carry: no infinity, no lone surrogate."""
    if not native:
        return None
    text = dumps(native)
    clean = valid_unicode(text)
    return native if clean == text else json.loads(clean)
