"""Requests for Anthropic's Messages API."""

import math
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter

from attrs import evolve

from bareloop.clients.wires.anthropic_reply import AnthropicDecoder
from bareloop.clients.wires.base import (
    Wire,
    declaration,
    instructed,
    values,
    with_stand_in,
    without_loose_ends,
)
from bareloop.clients.wires.data import Json, base64_of, present, to_bytes
from bareloop.clients.wires.memory import Encoded, LastRequest
from bareloop.clients.wires.schemas import anthropic_schema
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import (
    Image,
    Message,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
)
from bareloop.errors import ConfigError
from bareloop.protocols import Request, ToolSpec

_USER = b'{"role":"user","content":['
_ASSISTANT = b'{"role":"assistant","content":['
_MARKER = {"type": "ephemeral"}
_MARKED_END = b',"cache_control":%s}' % to_bytes(_MARKER)
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_LEAST_BUDGET = 1024
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d))?(?!\d)")


class AnthropicWire(Wire):
    _decoder = AnthropicDecoder

    def path(self, request: Request) -> str:
        return "/v1/messages"

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", **super().headers(given)}
        if self._drops_stale:
            betas = given.get("anthropic-beta"), _BINDING_BETA
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def _configure(self) -> None:
        settings = self.settings
        found = _VERSION.search(self.model)
        self._version = float(f"{found[1]}.{found[2] or 0}") if found else math.inf
        self._max_tokens = settings.max_tokens or (16384 if self._version >= 3.7 else 4096)
        # Bedrock and Vertex refuse the top-level marker. Where it is removed, a block stands in.
        self._marks_block = settings.cache and self._extra.get("cache_control", _MARKER) is None
        # From 5.1, reasoning is bound to all that came before it. After a compaction, or a change
        # of tools or system prompt, every request is refused unless the server may drop it.
        is_bound = bool(found) and self._version >= 5.1 and settings.effort != "none"
        self._drops_stale = is_bound and "thinking" not in self._extra
        self._budget = 0
        # Claude 4.6 takes a budget or an effort, and later ones only an effort.
        takes_budget = self._version <= 4.6 or not found
        if (settings.exact_budget and takes_budget) or (settings.budget and self._version < 4.6):
            self._budget = settings.budget
            if settings.max_tokens is None:
                self._max_tokens = max(self._max_tokens, self._budget + 4096)
            elif not settings.exact_budget:
                self._budget = min(self._budget, max(self._max_tokens // 2, _LEAST_BUDGET))
            if not _LEAST_BUDGET <= self._budget < self._max_tokens:
                raise ConfigError(
                    f"Anthropic needs a reasoning budget of at least {_LEAST_BUDGET} tokens and "
                    f"below max_tokens, not {self._budget} of {self._max_tokens}; raise one of them"
                )

    def _adapt(self, request: Request) -> Request:
        if request.output_schema is not None:
            schema = anthropic_schema(request.output_schema) if self._version >= 4.5 else None
            system = request.system if schema else instructed(request)
            request = evolve(request, system=system, output_schema=schema)
        return request if self._extra_tools else with_stand_in(request)

    def _fields(self, request: Request) -> Json:
        fields: Json = {"model": self.model, "max_tokens": self._max_tokens}
        output: Json = {}
        if request.system:
            fields["system"] = [{"type": "text", "text": request.system}]
        if self.settings.cache:
            # The first marker follows the end of the history without changing its bytes. The
            # second lets other conversations share the tools and the system prompt.
            fields["cache_control"] = _MARKER
            if request.system:
                fields["system"][0]["cache_control"] = self._extra.get("cache_control") or _MARKER

        effort = self.settings.effort
        if effort == "none":
            fields["thinking"] = {"type": "disabled"}
        elif effort and not self._budget:
            # Left unsaid, the newer models keep the text of their reasoning to themselves.
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
            output["effort"] = "low" if effort == "minimal" else effort
        elif effort and self._may_think(request):
            fields["thinking"] = {"type": "enabled", "budget_tokens": self._budget}
        if self._drops_stale:
            thinking = fields.setdefault("thinking", {"type": "adaptive"})
            thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
        if effort in (None, "none"):
            fields["temperature"] = self.settings.temperature

        if request.output_schema is not None:
            output["format"] = {"type": "json_schema", "schema": request.output_schema}
        if isinstance(choice := request.tool_choice, ToolSpec):
            fields["tool_choice"] = {"type": "tool", "name": choice.name}
        elif choice != "auto" and (request.tools or self._extra_tools):
            fields["tool_choice"] = {"type": "any" if choice == "required" else "none"}
        return present({**fields, "output_config": output or None, "stream": request.stream})

    def _may_think(self, request: Request) -> bool:
        """A budget is refused with a forced call, and in a turn that began without thinking."""
        if request.tool_choice not in ("auto", "none"):
            return False
        first = None
        for message in reversed(request.messages):
            if message.role is Role.USER:
                break
            first = message
        return first is None or (first.origin == self.origin and any(map(_is_signed, first.parts)))

    def _tool(self, spec: ToolSpec) -> Json:
        return declaration(spec, "input_schema")

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return bool(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", call_id))

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(*_blocks(parts), opening=_USER)

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        unpaired: set[str] = set()
        for part in parts:
            if link := _link(part):
                unpaired ^= {link}
        blocks = _blocks([part for part in parts if not isinstance(part, Image)])
        return values(*blocks, opening=_ASSISTANT)._replace(unpaired=frozenset(unpaired))

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        blocks = []
        for call, result in zip(calls, message.tool_results, strict=True):
            parts, failed = result.parts, result.outcome is not Outcome.OK
            if failed and any(isinstance(part, Image) for part in parts):
                parts, failed = (
                    (Text("The call failed."), *parts),
                    False,
                )  # The flag takes no image.
            block = {"type": "tool_result", "tool_use_id": call.id, "content": _blocks(parts)}
            blocks.append({**block, "is_error": True} if failed else block)
        return values(*blocks, opening=_USER)

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        """With the rules that depend on more than one message."""
        history = super()._history(request, last)
        if self._marks_block and history and (end := history[-1]).opening is _USER:
            history[-1] = end._replace(data=end.data[:-1] + _MARKED_END)
        unpaired: set[str] = set()
        for each in filter(None, map(attrgetter("unpaired"), history)):
            unpaired ^= each
        if not unpaired and not (history and history[-1].opening is _ASSISTANT):
            return history

        messages = self._arranged(request.messages)
        live = True  # Only this origin's replies and their results follow: the server will go on.
        for index in reversed(range(len(messages))):
            message = messages[index]
            live &= message.role is Role.TOOL or message.origin == self.origin
            loose = unpaired & history[index].unpaired
            is_prefill = index == len(messages) - 1 and message.role is Role.ASSISTANT
            if loose or is_prefill:
                waiting = live and (is_prefill or message.tool_calls)
                parts = [
                    part
                    for part in self._replayed(message, history[index].calls)
                    if _link(part) not in loose or (waiting and _is_server_call(part))
                ]
                parts = list(without_loose_ends(parts))
                if is_prefill:
                    _trim_end(parts)
                history[index] = self._assistant(parts, True)
        return history


def _trim_end(parts: list[Part]) -> None:
    """A request may not end in the model's whitespace."""
    while parts and isinstance(last := parts[-1], Text):
        if text := last.text.rstrip():
            parts[-1] = evolve(last, text=text)
            return
        parts.pop()


def _is_signed(part: Part) -> bool:
    native = part.native or {} if isinstance(part, Reasoning) else {}
    return bool(native.get("signature") or native.get("data"))


def _is_server_call(part: Part) -> bool:
    return isinstance(part, Opaque) and str(part.native.get("type")).endswith("_tool_use")


def _link(part: Part) -> str | None:
    """The id that a server-side call shares with its result."""
    if not isinstance(part, Opaque):
        return None
    link = part.native.get("id" if _is_server_call(part) else "tool_use_id")
    return link if isinstance(link, str) else None


def _blocks(parts: Sequence[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        match part:
            case Text(text) if text.strip():
                blocks.append({"type": "text", "text": text, **(part.native or {})})
            case Reasoning(text, native=dict(native)) if _is_signed(part):
                redacted = native.get("type") == "redacted_thinking"
                blocks.append(native if redacted else {**native, "thinking": text})
            case ToolCall(call_id, name, arguments):
                call = {"id": call_id, "name": name, "input": parse_arguments(arguments)}
                blocks.append({"type": "tool_use", **call, **(part.native or {})})
            case Image(url=None):
                source = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
                blocks.append({"type": "image", "source": source})
            case Image():
                blocks.append({"type": "image", "source": {"type": "url", "url": part.url}})
            case Opaque(native):
                blocks.append(native)
    return blocks
