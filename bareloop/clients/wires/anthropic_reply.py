"""Replies from Anthropic's Messages API."""

from typing import Any

from attrs import define, field

from bareloop.clients.wires.accumulator import CUT
from bareloop.clients.wires.blocks import Block, CallBlock, is_placeholder
from bareloop.clients.wires.citations import from_anthropic
from bareloop.clients.wires.data import (
    Json,
    any_mapping,
    any_objects,
    count,
    dumps,
    label,
    objects,
    position,
    present,
    string,
)
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure, tidy
from bareloop.conversation.messages import Opaque, Reasoning, StopReason, Text, ToolCall, Usage
from bareloop.conversation.text import parse_json
from bareloop.errors import ApiErrorKind
from bareloop.secrets import get_logger

logger = get_logger("bareloop.providers")

_STOPS = {
    "end_turn": StopReason.END_TURN,
    "tool_use": StopReason.TOOL_CALL,
    "max_tokens": StopReason.MAX_TOKENS,
    "model_context_window_exceeded": StopReason.MAX_TOKENS,
    "stop_sequence": StopReason.STOP_SEQUENCE,
    "pause_turn": StopReason.PAUSE,
    "compaction": StopReason.PAUSE,
    "refusal": StopReason.REFUSAL,
}
# The calls in a reply that ends so must not run.
_FAILURES = {
    "schema_enforcement_failed": ApiErrorKind.MALFORMED,
    "server_timeout": ApiErrorKind.TIMEOUT,
}
_KINDS: dict[str, type[Text | Reasoning | ToolCall]] = {
    "text": Text,
    "thinking": Reasoning,
    "redacted_thinking": Reasoning,
    "tool_use": ToolCall,
}


@define
class _Content:
    """One of the server's content blocks, beside the block that we make of it."""

    block: Block
    fields: Json
    #: Strings that arrive in pieces, by the name of their field.
    growing: dict[str, list[str]] = field(factory=dict)
    citations: list[Json] = field(factory=list)
    stopped: bool = False


class AnthropicDecoder(Decoder):
    """A reply is a list of content blocks, each of which starts, grows by deltas and stops."""

    def _start(self) -> None:
        self._contents: list[_Content] = []
        self._declined = 0  # How many of the contents came before the last fallback.
        self._by_index: dict[int, _Content] = {}
        self._usage: Json = {}
        self._uncounted = Usage()
        self._first_prompt = 0
        self._container = ""

    def _event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event["index"], event["delta"])
            case "content_block_start":
                self._by_index[position(event["index"])] = self._open(event["content_block"])
            case "content_block_stop":
                if content := self._by_index.get(event.get("index", -1)):
                    self._stop(content)
            case "message_start":
                if self._contents:
                    raise ValueError("a second message began")
                self._message(any_mapping(event.get("message")))
                self._first_prompt = _usage(self._usage).input_tokens
            case "message_delta":
                self._message({**any_mapping(event.get("delta")), "usage": event.get("usage")})
            case "message_stop":
                self.done = self.complete = True
            case "error":
                raise error_in_reply(event)

    def _body(self, body: Any) -> None:
        if not isinstance(body["content"], list) and not body.get("stop_reason"):
            raise ValueError("the message has no content")
        self._message(body)

    def _message(self, message: Json) -> None:
        for fields in objects(message.get("content")):
            self._stop(self._open(fields))
        self._reply.model = label(message.get("model")) or self._reply.model
        self._container = label(any_mapping(message.get("container")).get("id")) or self._container
        if reason := label(message.get("stop_reason")):
            if reason in _FAILURES:
                raise failure(_FAILURES[reason], reason, f"the reply ended in {reason}")
            self._reply.stop_reason = _STOPS.get(reason, StopReason.OTHER)
        if reason == "refusal" and (details := any_mapping(message.get("stop_details"))):
            self._reply.keep("refusal", present(details, "fallback_credit_token"))
            why = [label(details.get(name)) for name in ("category", "explanation")]
            logger.warning("the model declined: %r", tidy(": ".join(filter(None, why))))
        if news := present(any_mapping(message.get("usage"))):
            self._reply.kept.add(news, self._usage)
            self._usage.update(news)
            if "iterations" in news:
                self._read_passes(any_objects(news["iterations"]))
            self._reply.count(_usage(self._usage) + self._uncounted)

    def _read_passes(self, passes: list[Json]) -> None:
        """Find the size of the context, and what was spent beyond the total that the server gives.

        That total leaves out a compaction, an advisor, and a model that declined in mid-reply.
        """
        self._uncounted = Usage()
        served = next((p.get("model") for p in passes if p.get("type") == "fallback_message"), None)
        for each in passes:
            usage = _usage(each)
            is_declined = served and each.get("model") not in (served, None)
            if each.get("type") in ("message", "fallback_message") and not is_declined:
                self._reply.context_tokens = usage.input_tokens
            elif usage.output_tokens or not is_declined:
                self._uncounted += usage
        if passes and self._reply.context_tokens is None:
            self._reply.context_tokens = 0

    def _at_work(self) -> bool:
        last = self._contents[-1] if self._contents else None
        return last is not None and not last.stopped and last.block.kind is not Text

    def _open(self, fields: Json) -> _Content:
        name = fields["type"]
        self._reply.kept.add(fields)
        if name == "fallback":
            self._hand_over(label(any_mapping(fields.get("to")).get("model")))
        block = self._reply.open(_KINDS.get(string(name), Opaque))
        self._contents.append(content := _Content(block, fields))
        if isinstance(block, CallBlock):
            self._reply.call(block, string(fields.get("id")), string(fields.get("name")))
        elif name in ("text", "thinking"):
            self._reply.write(block, string(fields.get(name)))
            content.citations += any_objects(fields.get("citations"))
        else:
            self._reply.active()
            if name.endswith("_tool_use"):
                self._reply.server_tool(label(fields.get("id")), label(fields.get("name")))
            elif name.endswith("_tool_result"):
                call_id, tool = label(fields.get("tool_use_id")), name.removesuffix("_tool_result")
                self._reply.server_tool(call_id, tool, finished=True)
        return content

    def _hand_over(self, model: str) -> None:
        """The model so far has declined and another goes on, so the calls so far must not run."""
        self._reply.model = model or self._reply.model
        for content in self._contents[self._declined :]:
            if isinstance(content.block, CallBlock):
                content.block.withdrawn = True
        self._declined = len(self._contents)

    def _delta(self, index: int, delta: Json) -> None:
        content = self._by_index[index]
        block, kind = content.block, delta["type"]
        if (kind, block.kind) in (("text_delta", Text), ("thinking_delta", Reasoning)):
            self._reply.write(block, delta[kind.removesuffix("_delta")])
        elif kind == "input_json_delta" and isinstance(block, CallBlock):
            self._reply.call(block, arguments=delta["partial_json"])
        elif kind == "citations_delta":
            self._reply.kept.add(delta)
            content.citations += any_objects([delta.get("citation")])
            self._reply.active()
        elif block.kind is not Opaque and kind in ("text_delta", "thinking_delta"):
            raise ValueError(f"a {kind} came for another kind of block")
        elif block.kind is Opaque or kind == "signature_delta":
            news = present(delta, "type")
            self._reply.kept.add(news, content.growing)
            for name, value in news.items():
                if isinstance(value, str):
                    content.growing.setdefault(name, []).append(value)
                else:
                    content.fields[name] = value
            if any(news.values()):
                self._reply.active()
        else:
            self._reply.keep(label(kind), delta)

    def _stop(self, content: _Content) -> None:
        if content.stopped:
            return
        content.stopped, block = True, content.block
        if isinstance(block, CallBlock):
            if (given := content.fields.get("input")) and is_placeholder(block.arguments.meant()):
                self._reply.settle(block, given if isinstance(given, str) else dumps(given))
        elif block.kind is Text and block.offset is not None:
            for fields in content.citations:
                self._reply.cite(
                    from_anthropic(fields, block.offset, block.offset + block.length())
                )

    def _end(self) -> None:
        # Where passes are not listed, a stream's first count is the only one of a single prompt.
        if self._reply.context_tokens is None and self._reply.ran_server_tools:
            self._reply.context_tokens = self._first_prompt
        last: Block | None = None
        after_thinking = gap = False
        for index, content in enumerate(self._contents):
            self._stop(content)
            block = content.block
            block.native = self._native(content, may_be_cut=index < self._declined)
            if block.kind is Reasoning:
                # Claude refuses thinking that has come to follow other thinking by a removal.
                block.native = None if gap else block.native
                after_thinking = True
            elif block.kind is ToolCall or block.native or "".join(block.pieces).strip():
                last, after_thinking, gap = block, False, False
            else:
                gap = after_thinking
        # Calls that server-side code made can be answered only with its container's id.
        if self._container and last:
            last.native = {**(last.native or {}), "container": self._container}

    def _native(self, content: _Content, *, may_be_cut: bool) -> Json | None:
        grown = {name: "".join(pieces) for name, pieces in content.growing.items()}
        fields, kind = content.fields | grown, content.block.kind
        if kind is Text:
            # The API refuses some of the nulls that it sends.
            citations = [present(each, "file_id") | _titles(each) for each in content.citations]
            return {"citations": citations} if citations else None
        if kind is ToolCall:
            return present(fields, "type", "id", "name", "input")
        if kind is Reasoning:
            signed = string(fields.get("signature")) or string(fields.get("data"))
            return present(fields, "thinking") if signed else None
        if arguments := fields.pop("partial_json", ""):
            try:
                fields["input"] = parse_json(arguments, self._max_depth)
            except ValueError:
                if may_be_cut or self._reply.stop_reason in CUT:
                    return None
                raise
            self._reply.kept.add([fields["input"]])
        return fields


def _usage(counts: Json) -> Usage:
    read = count(counts, "cache_read_input_tokens")
    written = count(counts, "cache_creation_input_tokens")
    given = count(counts, "input_tokens") + read + written
    thinking = count(counts.get("output_tokens_details"), "thinking_tokens")
    return Usage(given, count(counts, "output_tokens"), read, written, reasoning_tokens=thinking)


def _titles(citation: Json) -> Json:
    """These are required, even when null."""
    return {name: citation[name] for name in ("title", "document_title") if name in citation}
