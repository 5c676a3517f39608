"""Replies from Anthropic's Messages API."""

import json
from collections.abc import Sequence
from typing import Any

from attrs import define, field

from bareloop.clients.wires.accumulator import CUT
from bareloop.clients.wires.blocks import Block, CallBlock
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
from bareloop.clients.wires.errors import error_in_reply, failure
from bareloop.clients.wires.fragments import is_placeholder
from bareloop.conversation.messages import Opaque, Reasoning, StopReason, Text, ToolCall, Usage
from bareloop.conversation.text import parse_json
from bareloop.errors import ApiErrorKind
from bareloop.protocols import Delta

_STOPS = {
    "end_turn": StopReason.END_TURN,
    "tool_use": StopReason.END_TURN,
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
_read_string = json.decoder.scanstring  # type: ignore[attr-defined]


@define
class _Content:
    block: Block
    fields: Json
    #: Strings that arrive in pieces, by the name of their field.
    growing: dict[str, list[str]] = field(factory=dict)
    citations: list[Json] = field(factory=list)
    stopped: bool = False


class AnthropicDecoder(Decoder):
    def _start(self) -> None:
        self._contents: list[_Content] = []
        self._by_index: dict[int, _Content] = {}
        self._usage: Json = {}
        self._container = ""
        self._repeat: tuple[str, Block] | None = None

    def feed(self, data: str) -> Sequence[Delta]:
        # These events are so short that parsing is most of their cost. One that is the same as
        # the last up to its text needs only that string read.
        if self._repeat and data.startswith(self._repeat[0]):
            start, block = self._repeat
            try:
                text, end = _read_string(data, len(start))
            except ValueError:
                return super().feed(data)
            if (rest := data[end:]) == "}}" or rest.replace(" ", "") == "}}":
                deltas = self._reply.deltas = []
                self._reply.write(block, text)
                return deltas
        return super().feed(data)

    def _event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event["index"], event["delta"])
            case "content_block_start":
                self._repeat = None
                self._by_index[position(event["index"])] = self._open(event["content_block"])
            case "content_block_stop":
                if content := self._by_index.get(event.get("index", -1)):
                    self._stop(content)
            case "message_start":
                if self._contents:
                    raise ValueError("a second message began")
                self._message(any_mapping(event.get("message")))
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
        if news := present(any_mapping(message.get("usage"))):
            usage = self._usage
            self._reply.kept.add(news, usage)
            usage.update(news)
            read = count(usage, "cache_read_input_tokens")
            written = count(usage, "cache_creation_input_tokens")
            given = count(usage, "input_tokens") + read + written
            output = count(usage, "output_tokens")
            thinking = count(usage.get("output_tokens_details"), "thinking_tokens")
            self._reply.count(Usage(given, output, read, written, reasoning_tokens=thinking))

    def _at_work(self) -> bool:
        last = self._contents[-1] if self._contents else None
        return last is not None and not last.stopped and last.block.kind is not Text

    def _open(self, fields: Json) -> _Content:
        name = fields["type"]
        self._reply.kept.add(fields)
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

    def _delta(self, index: int, delta: Json) -> None:
        content = self._by_index[index]
        block, kind = content.block, delta["type"]
        if (kind, block.kind) in (("text_delta", Text), ("thinking_delta", Reasoning)):
            name = kind.removesuffix("_delta")
            self._reply.write(block, delta[name])
            if type(index) is int:
                start = f'"index":{index},"delta":{{"type":"{kind}","{name}":"'
                self._repeat = '{"type":"content_block_delta",' + start, block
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
        last: Block | None = None
        after_thinking = gap = False
        for content in self._contents:
            self._stop(content)
            block = content.block
            block.native = self._native(content)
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

    def _native(self, content: _Content) -> Json | None:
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
                if self._reply.stop_reason in CUT:
                    return None
                raise
            self._reply.kept.add([fields["input"]])
        return fields


def _titles(citation: Json) -> Json:
    """These are required, even when null."""
    return {name: citation[name] for name in ("title", "document_title") if name in citation}
