"""Requests for Anthropic's Messages API."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import add, attrgetter
from urllib.parse import quote

from attrs import evolve

from bareloop.clients.models import claude_version
from bareloop.clients.wires.accumulator import UNSENT
from bareloop.clients.wires.anthropic_reply import AnthropicDecoder
from bareloop.clients.wires.base import (
    Wire,
    declaration,
    instructed,
    is_forced,
    values,
    with_stand_in,
    without_trailing_reasoning,
)
from bareloop.clients.wires.data import Json, any_mapping, any_objects, base64_of, present, to_bytes
from bareloop.clients.wires.memory import Encoded, LastRequest, Memo
from bareloop.clients.wires.schemas import anthropic_strict, complexity, normalized
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.media import is_text, text_of
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Role,
    Source,
    StopReason,
    Text,
    ToolCall,
)
from bareloop.errors import ConfigError
from bareloop.protocols import Request, ToolSpec

_USER = b'{"role":"user","content":['
_ASSISTANT = b'{"role":"assistant","content":['
_MARKER = {"type": "ephemeral"}
_DOCUMENT = {"type": "document", "citations": {"enabled": True}}
_MARKED_END = b',"cache_control":%s}' % to_bytes(_MARKER)
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_LEAST_BUDGET = 1024
_THINKING = ("adaptive", "enabled")
# The server's tools that run code. The web tools do since February 2026, to filter their results.
_RUNS_CODE = re.compile(r"code_execution_\d+|web_(search|fetch)_(?!2025)\d+")
# The limits on all strict schemas of a request: tools, optional parameters, and unions.
_STRICT_LIMITS = (20, 24, 16)


class AnthropicWire(Wire):
    """Claude, at Anthropic or on a cloud, and servers that look like it."""

    _decoder = AnthropicDecoder
    _call_ids = r"[a-zA-Z0-9_-]{1,64}"

    def path(self, request: Request) -> str:
        if self.preset.cloud != "vertex":
            return "/v1/messages"
        method = "streamRawPredict" if request.stream else "rawPredict"
        return f"/publishers/anthropic/models/{quote(self.model, safe='@')}:{method}"

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        headers = super().headers(given)
        if self.preset.cloud != "vertex":  # There the body names the version.
            headers.setdefault("anthropic-version", "2023-06-01")
        if self._drops_stale:
            betas = given.get("anthropic-beta"), _BINDING_BETA
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def _configure(self) -> None:
        settings, preset = self.settings, self.preset
        # A name that is not Claude's is taken for a look-alike of the newest.
        self._version = claude_version(self.model) or math.inf
        self._costs: Memo[tuple[int, ...]] = Memo()
        # Without the marker on the request as a whole, the last block gets one.
        is_removed = self._extra.get("cache_control", _MARKER) is None
        self._marks_block = settings.cache and (is_removed or not preset.automatic_caching)
        # Only our own adaptive thinking can ask the server to drop what is stale.
        is_adaptive = self._effort != "none" and "thinking" not in self._extra
        self._drops_stale = self._checks_prefix and is_adaptive and preset.drops_stale_thinking
        self._checks_prefix &= not self._drops_stale
        self._given_thinking = any_mapping(self._extra.get("thinking")).get("type")
        self._given_format = any_mapping(self._extra.get("output_config")).get("format")
        kinds = [str(each.get("type")) for each in any_objects(settings.extra_body.get("tools"))]
        self._has_container = preset.containers and any(map(_RUNS_CODE.fullmatch, kinds))
        # By default, long arguments are held back until they are whole, which looks like a stall.
        is_known = self._version >= preset.eager_streaming_from
        self._is_eager = self._extra.pop("eager_input_streaming", is_known) or None
        self._set_limit_and_budget()

    def _set_limit_and_budget(self) -> None:
        settings, most = self.settings, self.profile.max_output_tokens
        self._limit = self._max_tokens or most or (16384 if self._version >= 3.7 else 4096)
        self._budget = 0
        # Claude 4.6 takes a budget or an effort, and later ones only an effort.
        is_unknown = self._version == math.inf and not self.profile.reasoning
        takes_budget = self._version <= 4.6 or is_unknown
        wants_budget = (settings.exact_budget and takes_budget) or self._version < 4.6
        if wants_budget and self._effort not in (None, "none"):
            self._budget = settings.budget
            if settings.max_tokens is None:
                self._limit = most or max(self._limit, self._budget + 4096)
            elif not settings.exact_budget:
                self._budget = min(self._budget, max(self._limit // 2, _LEAST_BUDGET))
            if not _LEAST_BUDGET <= self._budget < self._limit:
                raise ConfigError(
                    f"Anthropic needs a reasoning budget of at least {_LEAST_BUDGET} tokens and "
                    f"below max_tokens, not {self._budget} of {self._limit}; change one of them"
                )

    def _refusal(self, part: Image | File) -> str | None:
        return "this cloud fetches no url" if part.url and not self.preset.fetches_urls else None

    def _document(self, file: File) -> Content:
        # A look-alike may drop a document without a word.
        is_claude = self.preset.cloud or self.profile.wire == "anthropic" or "claude" in self.model
        return file if is_claude else super()._document(file)

    def _adapt(self, request: Request) -> Request:
        request = self._without_declined_turns(request)
        used: Sequence[int] = (0, 0, 0)
        if request.output_schema is not None:
            schema = self._strict(normalized(request.output_schema))
            if schema and _within_limits(cost := (0, *complexity(schema))):
                request, used = evolve(request, output_schema=schema), cost
            else:
                request = evolve(request, system=instructed(request), output_schema=None)
        if any(map(attrgetter("strict"), request.tools)):
            request = evolve(request, tools=tuple(self._rationed(request.tools, used)))
        return request if self._extra_tools else with_stand_in(request)

    def _without_declined_turns(self, request: Request) -> Request:
        """A model declines every request that still holds a turn that its classifier declined."""
        messages, refusal = request.messages, StopReason.REFUSAL
        for index in reversed([n for n, m in enumerate(messages) if m.stop_reason is refusal]):
            if index >= len(messages) or not self._was_declined(messages[index]):
                continue
            end = index + 1 + bool(messages[index].tool_calls)
            if end < len(messages):  # The conversation has moved on.
                start = next(n for n in range(index, -1, -1) if not n or _opens_turn(messages[n]))
                start += messages[start].source is Source.SUMMARY
                messages = (*messages[:start], _declined_note(messages[start:end]), *messages[end:])
        return request if messages is request.messages else evolve(request, messages=messages)

    def _was_declined(self, message: Message) -> bool:
        natives = [part.native for part in message.parts if isinstance(part, Opaque)]
        has_details = any(each.get("type") == "refusal" and UNSENT in each for each in natives)
        return has_details and message.origin == self.origin

    def _strict(self, schema: Json) -> Json | None:
        return anthropic_strict(schema) if self._version >= 4.5 else None

    def _rationed(self, specs: Sequence[ToolSpec], used: Sequence[int]) -> Iterator[ToolSpec]:
        """Tools stay strict, in order, as far as the limits allow."""
        for spec in specs:
            if spec.strict and id(spec) not in self._costs.values:
                schema = self._strict(spec.parameters)
                self._costs.put(spec, (1, *complexity(schema)) if schema else (0, 0, 0))
            total = list(map(add, used, self._costs.values.get(id(spec), (0, 0, 0))))
            if fits := _within_limits(total):
                used = total
            yield spec if fits else evolve(spec, strict=False)

    def _fields(self, request: Request) -> Json:
        fields: Json = {"model": self.model, "max_tokens": self._limit}
        output: Json = {}
        if request.system:
            fields["system"] = [{"type": "text", "text": request.system}]
        if self.settings.cache:
            # The first marker follows the end of the history without changing its bytes. The
            # second lets other conversations share the tools and the system prompt.
            fields["cache_control"] = None if self._marks_block else _MARKER
            if request.system:
                fields["system"][0]["cache_control"] = self._extra.get("cache_control") or _MARKER
        fields["thinking"] = self._thinking(request)
        if self._effort in (None, "none"):
            fields["temperature"] = self._temperature(self._effort)
        elif not self._budget:
            output["effort"] = "low" if self._effort == "minimal" else self._effort
        if self.preset.cloud == "vertex":
            # The newer version has no sampling settings.
            samples = present(fields | self._extra).keys() & {"temperature", "top_p", "top_k"}
            fields["anthropic_version"] = "vertex-2023-10-16" if samples else "2026-10-21"
            del fields["model"]
        if self._has_container:
            fields["container"] = self._container(request.messages)

        if request.output_schema is not None:
            output["format"] = {"type": "json_schema", "schema": request.output_schema}
        if isinstance(choice := request.tool_choice, ToolSpec):
            fields["tool_choice"] = {"type": "tool", "name": choice.name}
        elif choice != "auto" and (request.tools or self._extra_tools):
            fields["tool_choice"] = {"type": "any" if choice == "required" else "none"}
        return present({**fields, "output_config": output or None, "stream": request.stream})

    def _thinking(self, request: Request) -> Json | None:
        # By default, Claude keeps its reasoning to itself, and seems to have stalled.
        shown = {"display": "summarized"} if self.profile.wire == "anthropic" else {}
        if (given := self._given_thinking) and not (given == "enabled" and self._budget):
            return shown if shown and given in _THINKING else None
        if self._effort == "none":
            is_light = self._version >= 5.5 and "sonnet" in self.model.lower()
            return {"type": "between_tools" if is_light else "disabled"}
        if self._budget:
            enabled = {"type": "enabled", "budget_tokens": self._budget, **shown}
            return enabled if self._may_think(request) else None
        if not (self._effort or self.profile.reasons_by_default):
            return None
        stale = {"prefix_mismatch_behavior": "drop_block"} if self._drops_stale else None
        return present({"type": "adaptive", "display": "summarized", "block_binding": stale})

    def _reasons(self, effort: str | None) -> bool:
        return self._given_thinking in _THINKING or super()._reasons(effort)

    def _may_think(self, request: Request) -> bool:
        """A budget is refused with a forced call, and in a turn that began without thinking."""
        if is_forced(request):
            return False
        first = None
        for message in reversed(request.messages):
            if message.role is Role.USER:
                break
            first = message
        return first is None or (first.origin == self.origin and any(map(_is_signed, first.parts)))

    def _container(self, messages: Sequence[Message]) -> object:
        """Where the server's code last ran, and may be waiting for our results."""
        own = (message for message in reversed(messages) if message.origin == self.origin)
        natives = (getattr(part, "native", None) or {} for each in own for part in each.parts)
        return next((native["container"] for native in natives if "container" in native), None)

    def _tool(self, spec: ToolSpec) -> Json:
        schema = self._strict(spec.parameters) if spec.strict else None
        options = {"eager_input_streaming": self._is_eager, "strict": True if schema else None}
        return declaration(spec, "input_schema", schema) | present(options)

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return bool(re.fullmatch(self._call_ids, call_id))

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(*_blocks_of(parts), opening=_USER)

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        blocks = _blocks_of(_without(parts, lambda p: isinstance(p, Image) or _is_unsendable(p)))
        return values(*blocks, opening=_ASSISTANT)._replace(unpaired=frozenset(_unpaired(parts)))

    def _replayed(self, message: Message, calls: Iterable[ToolCall]) -> Sequence[Part]:
        return _after_fallback(super()._replayed(message, calls))

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        blocks = []
        for call, result in zip(calls, message.tool_results, strict=True):
            parts, failed = result.parts, result.outcome is not Outcome.OK
            # A result with `is_error` may hold only text.
            if failed and not all(isinstance(part, Text) for part in parts):
                parts, failed = (Text("The call failed."), *parts), False
            block = {"type": "tool_result", "tool_use_id": call.id, "content": _blocks_of(parts)}
            blocks.append({**block, "is_error": True} if failed else block)
        return values(*blocks, opening=_USER)

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        """Server-side calls are paired across messages, and a last reply is one to go on from."""
        history = super()._history(request, last)
        if request.output_schema or self._given_format:  # Citations are refused beside a format.
            history = [e._replace(data=_uncited(e.data)) if e.load else e for e in history]
        unpaired: set[str] = set()
        for each in filter(None, map(attrgetter("unpaired"), history)):
            unpaired ^= each
        if not unpaired and not (history and history[-1].opening is _ASSISTANT):
            return history

        messages = request.messages
        # While only this origin's replies and their results follow, the server will finish a call.
        live = True
        for index in reversed(range(len(messages))):
            message = messages[index]
            live &= message.role is Role.TOOL or message.origin == self.origin
            loose = unpaired & history[index].unpaired
            is_prefill = index == len(messages) - 1 and message.role is Role.ASSISTANT
            if loose or is_prefill:
                waiting = live and (is_prefill or message.tool_calls)
                parts = self._replayed(message, history[index].calls)
                parts = list(without_trailing_reasoning(_linked(parts, loose, bool(waiting))))
                if is_prefill:
                    _trim_end(parts)
                history[index] = self._reply(parts, True)
        return history

    def _finished(self, request: Request, history: list[Encoded]) -> list[Encoded]:
        if self._marks_block and history and (end := history[-1]).opening is _USER:
            history[-1] = end._replace(data=end.data[:-1] + _MARKED_END)
        return history


def _opens_turn(message: Message) -> bool:
    return message.role is Role.USER and message.source in (None, Source.SUMMARY)


def _declined_note(turn: Sequence[Message]) -> Message:
    """What stands in for a declined turn. It names the tools that ran, since they had effects."""
    names = {call.id: call.name for message in turn for call in message.tool_calls}
    results = [result for message in turn for result in message.tool_results]
    ran = [names[r.call_id] for r in results if r.outcome in (Outcome.OK, Outcome.INTERRUPTED)]
    effects = f" In it, these tools had already run: {', '.join(ran)}." if ran else ""
    return Message(Role.USER, f"[A turn was declined here, and is left out.{effects}]")


def _unpaired(parts: Sequence[Part]) -> set[str]:
    """The ids of the server-side calls and results whose other half is not among these."""
    unpaired: set[str] = set()
    for link in filter(None, map(_link_of, parts)):
        unpaired ^= {link}
    return unpaired


def _after_fallback(parts: Sequence[Part]) -> Sequence[Part]:
    """Of a model that declined and handed over, only the text and finished server calls go back."""
    marks = [n for n, p in enumerate(parts) if isinstance(p, Opaque) and _is_fallback(p)]
    if not marks:
        return parts
    declined, rest = parts[: marks[-1]], parts[marks[-1] :]
    loose = {None, *_unpaired(declined)}
    kept = [
        part
        for part in declined
        if not isinstance(part, Reasoning)
        and not (isinstance(part, Opaque) and _link_of(part) in loose and not _is_fallback(part))
    ]
    return [*kept, *rest]


def _is_fallback(part: Opaque) -> bool:
    return part.native.get("type") == "fallback"


def _linked(parts: Sequence[Part], loose: set[str], waiting: bool) -> list[Part]:
    """Without halves of server-side calls, but for the calls that the server is `waiting` on."""
    return _without(parts, lambda p: _link_of(p) in loose and not (waiting and _is_server_call(p)))


def _within_limits(cost: Sequence[int]) -> bool:
    return all(used <= limit for used, limit in zip(cost, _STRICT_LIMITS, strict=True))


def _uncited(data: bytes) -> bytes:
    """Encoded blocks whose documents ask for no citations. No JSON string has a bare quote."""
    return data.replace(to_bytes(_DOCUMENT)[:-1], b'{"type":"document"')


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


def _link_of(part: Part) -> str | None:
    """The id that a server-side call shares with its result."""
    if not isinstance(part, Opaque):
        return None
    link = part.native.get("id" if _is_server_call(part) else "tool_use_id")
    return link if isinstance(link, str) else None


def _is_unsendable(part: Part) -> bool:
    if isinstance(part, Text):
        return not part.text.strip()
    return isinstance(part, Reasoning) and not _is_signed(part)


def _without(parts: Sequence[Part], unwanted: Callable[[Part], bool]) -> list[Part]:
    """Also without reasoning that the removal would join to more, which counts as altering it."""
    kept: list[Part] = []
    joined = False
    for part in parts:
        if unwanted(part):
            joined = bool(kept) and isinstance(kept[-1], Reasoning)
        elif not (joined := joined and isinstance(part, Reasoning)):
            kept.append(part)
    return kept


def _blocks_of(parts: Sequence[Part]) -> list[Json]:
    return [_block(part) for part in parts if not _is_unsendable(part)]


def _block(part: Part) -> Json:
    native = present(getattr(part, "native", None) or {}, "container")
    match part:
        case Text(text):
            # A document's number is its place in the request, which a compaction changes.
            cited = [each for each in native.pop("citations", ()) if "document_index" not in each]
            return present({"type": "text", "text": text, **native, "citations": cited or None})
        case Reasoning(text) if native.get("type") != "redacted_thinking":
            return {**native, "thinking": text}
        case ToolCall(call_id, name, arguments):
            call = {"id": call_id, "name": name, "input": parse_arguments(arguments)}
            return {"type": "tool_use", **call, **native}
        case Image():
            return {"type": "image", "source": _source(part)}
        case File():
            return present({**_DOCUMENT, "title": part.name or None, "source": _source(part)})
        case Opaque(block):
            return {key: value for key, value in block.items() if key != "container"}
    return native


def _source(part: Image | File) -> Json:
    if part.url is not None:
        return {"type": "url", "url": part.url}
    if isinstance(part, File) and is_text(part):
        return {"type": "text", "media_type": "text/plain", "data": text_of(part)}
    return {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
