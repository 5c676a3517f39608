"""Requests for Anthropic's Messages API."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from operator import add, attrgetter
from urllib.parse import quote

from attrs import evolve

from bareloop.clients.wires.adapting import instructed, is_forced, with_stand_in
from bareloop.clients.wires.anthropic_blocks import (
    blocks_of,
    is_server_call,
    is_signed,
    is_unsendable,
    link_of,
    trim_end,
    uncited,
    without,
)
from bareloop.clients.wires.anthropic_reply import AnthropicDecoder
from bareloop.clients.wires.attachments import claude_capacity
from bareloop.clients.wires.base import (
    Wire,
    declaration,
    values,
    without_loose_ends,
)
from bareloop.clients.wires.data import Json, any_mapping, present, to_bytes
from bareloop.clients.wires.memory import Encoded, LastRequest, Memo
from bareloop.clients.wires.schemas import (
    anthropic_schema,
    complexity,
    parameters_of,
    without_root_union,
)
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Outcome,
    Part,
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
_THINKING = ("adaptive", "enabled")
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d))?(?!\d)")
# The server's tools that run code. The web tools do since February 2026, to filter their results.
_RUNS_CODE = re.compile(r"code_execution_\d+|web_(search|fetch)_(?!2025)\d+")
# The limits on all strict schemas of a request: tools, optional parameters, and unions.
_STRICT_LIMITS = (20, 24, 16)


class AnthropicWire(Wire):
    _decoder = AnthropicDecoder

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
        settings, cloud = self.settings, self.preset.cloud
        found = _VERSION.search(self.model.lower())
        self._version = float(f"{found[1]}.{found[2] or 0}") if found else math.inf
        self._capacity = claude_capacity(self.profile, self.preset)
        self._costs: Memo[tuple[int, ...]] = Memo()
        most = self.profile.max_output_tokens
        self._limit = self._max_tokens or most or (16384 if self._version >= 3.7 else 4096)
        # Bedrock and Vertex may refuse the top-level marker. Without it, a block stands in.
        self._is_resold = cloud in ("bedrock", "vertex")
        is_removed = self._extra.get("cache_control", _MARKER) is None
        self._marks_block = settings.cache and (self._is_resold or is_removed)
        # From 5.1, reasoning is bound to all that came before it. After a compaction, or a change
        # of tools or system prompt, every request is refused unless the server may drop it.
        is_bound = bool(found) and self._version >= 5.1 and self._effort != "none"
        # Foundry lacks the beta for that.
        self._drops_stale = is_bound and "thinking" not in self._extra and cloud != "foundry"
        self._given_thinking = any_mapping(self._extra.get("thinking")).get("type")
        self._given_format = any_mapping(self._extra.get("output_config")).get("format")
        tools = settings.extra_body.get("tools") or ()
        kinds = [str(each.get("type")) for each in tools if isinstance(each, dict)]
        self._has_container = cloud is None and any(map(_RUNS_CODE.fullmatch, kinds))
        # Left unsaid, long arguments are held back until they are whole, which looks like a stall.
        is_refused = cloud == "bedrock" and self._version < 4.6
        self._is_eager = self._extra.pop("eager_input_streaming", not is_refused) or None
        self._budget = 0
        # Claude 4.6 takes a budget or an effort, and later ones only an effort.
        takes_budget = self._version <= 4.6 or not (found or self.profile.reasoning)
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
        return "this cloud fetches no url" if part.url and self._is_resold else None

    def _document(self, file: File) -> Content:
        # A look-alike may drop a document without a word.
        is_claude = self.preset.cloud or self.profile.wire == "anthropic" or "claude" in self.model
        return file if is_claude else super()._document(file)

    def _adapt(self, request: Request) -> Request:
        used: Sequence[int] = (0, 0, 0)
        if request.output_schema is not None:
            schema = self._strict(request.output_schema)
            if schema and _within_limits(cost := (0, *complexity(schema))):
                request, used = evolve(request, output_schema=schema), cost
            else:
                request = evolve(request, system=instructed(request), output_schema=None)
        if any(map(attrgetter("strict"), request.tools)):
            request = evolve(request, tools=tuple(self._rationed(request.tools, used)))
        return request if self._extra_tools else with_stand_in(request)

    def _strict(self, schema: Json) -> Json | None:
        return anthropic_schema(schema) if self._version >= 4.5 else None

    def _rationed(self, specs: Sequence[ToolSpec], used: Sequence[int]) -> Iterator[ToolSpec]:
        """Tools stay strict, in order, as far as the limits allow."""
        for spec in specs:
            if spec.strict and id(spec) not in self._costs.values:
                schema = self._strict(parameters_of(without_root_union(spec)))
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
        # Left unsaid, Claude keeps its reasoning to itself, and seems to have stalled.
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
        return first is None or (first.origin == self.origin and any(map(is_signed, first.parts)))

    def _container(self, messages: Sequence[Message]) -> object:
        """Where the server's code last ran, and may be waiting for our results."""
        own = (message for message in reversed(messages) if message.origin == self.origin)
        natives = (getattr(part, "native", None) or {} for each in own for part in each.parts)
        return next((native["container"] for native in natives if "container" in native), None)

    def _tool(self, spec: ToolSpec) -> Json:
        spec = without_root_union(spec)
        schema = self._strict(parameters_of(spec)) if spec.strict else None
        options = {"eager_input_streaming": self._is_eager, "strict": True if schema else None}
        return declaration(spec, "input_schema", schema) | present(options)

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return bool(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", call_id))

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(*blocks_of(parts), opening=_USER)

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        unpaired: set[str] = set()
        for part in parts:
            if link := link_of(part):
                unpaired ^= {link}
        blocks = blocks_of(without(parts, lambda p: isinstance(p, Image) or is_unsendable(p)))
        return values(*blocks, opening=_ASSISTANT)._replace(unpaired=frozenset(unpaired))

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        blocks = []
        for call, result in zip(calls, message.tool_results, strict=True):
            parts, failed = result.parts, result.outcome is not Outcome.OK
            if failed and not all(isinstance(part, Text) for part in parts):
                parts, failed = (Text("The call failed."), *parts), False  # The flag needs text.
            block = {"type": "tool_result", "tool_use_id": call.id, "content": blocks_of(parts)}
            blocks.append({**block, "is_error": True} if failed else block)
        return values(*blocks, opening=_USER)

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        """With the rules that depend on more than one message."""
        history = super()._history(request, last)
        if request.output_schema or self._given_format:  # Citations are refused beside a format.
            history = [e._replace(data=uncited(e.data)) if e.load else e for e in history]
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
                parts = self._replayed(message, history[index].calls)
                parts = list(without_loose_ends(_linked(parts, loose, bool(waiting))))
                if is_prefill:
                    trim_end(parts)
                history[index] = self._assistant(parts, True)
        return history


def _linked(parts: Sequence[Part], loose: set[str], waiting: bool) -> list[Part]:
    """Without halves of server-side calls, but for the calls that the server is `waiting` on."""
    return without(parts, lambda p: link_of(p) in loose and not (waiting and is_server_call(p)))


def _within_limits(cost: Sequence[int]) -> bool:
    return all(used <= limit for used, limit in zip(cost, _STRICT_LIMITS, strict=True))
