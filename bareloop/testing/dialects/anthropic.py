"""Anthropic's Messages."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from attrs import evolve

from bareloop import File, Image, Message, Opaque, Part, Reasoning, Role, Text, ToolCall, ToolResult
from bareloop.testing.dialects.base import (
    Dialect,
    Json,
    OutputEvent,
    Received,
    event,
    image_at,
    object_or_none,
    pdf_at,
    tool_names,
)
from bareloop.testing.dialects.model_rules import check_claude, check_media
from bareloop.testing.rules import NAME, require
from bareloop.testing.script import Speech, halves
from bareloop.testing.steps import Call

_STOP = {"tool_call": "tool_use", "pause": "pause_turn", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# For each kind of block: the field that is streamed, the type of its deltas, and their field.
_STREAMED = {
    "text": ("text", "text_delta", "text"),
    "thinking": ("thinking", "thinking_delta", "thinking"),
    "tool_use": ("input", "input_json_delta", "partial_json"),
}


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)


class AnthropicDialect(Dialect):
    """Stands in for Anthropic, and for the clouds that host Claude."""

    name = "anthropic"
    endings = ("/messages", ":rawPredict", ":streamRawPredict")
    id_prefix = "toolu"
    request_id_header = "request-id"
    ping = _event("ping")

    def __init__(self) -> None:
        super().__init__()
        #: The signatures of thinking blocks that came with something between them and the last.
        self._apart: set[str] = set()

    def target(self, path: str, body: Json) -> tuple[str, bool]:
        if not (vertex := re.search(r"/publishers/anthropic/models/(.+):(\w+)", path)):
            return super().target(path, body)
        require("model" not in body, "on Vertex the model goes in the path, not the body")
        stream = vertex[2] == "streamRawPredict"
        require(stream == (body.get("stream") is True), "stream does not match the path")
        return unquote(vertex[1]), stream

    def saw(self, body: bytes) -> None:
        super().saw(body)
        blocks = _blocks_in(body.decode(errors="replace"))
        for before, block in itertools.pairwise(blocks):
            if _is_thinking(block) and not _is_thinking(before):
                self._apart.add(str(block.get("signature") or block.get("data")))

    def read(self, request: Received) -> Received:
        body = request.json
        check_claude(request)
        messages: list[Message] = []
        for role, same in itertools.groupby(body["messages"], lambda given: given["role"]):
            require(role in ("user", "assistant"), f"there is no role {role!r}")
            blocks = [block for given in same for block in _blocks(given)]
            for before, block in itertools.pairwise(blocks):
                if _is_thinking(before) and _is_thinking(block):
                    joined = (block.get("signature") or block.get("data")) in self._apart
                    require(not joined, "thinking blocks cannot be modified: two were joined")
            parts = [self._part(request, block) for block in blocks]
            results = [part for part in parts if isinstance(part, ToolResult)]
            require(parts[: len(results)] == results, "results must come before other content")
            require(not results or role == "user", "results must be in a user message")
            if results:
                messages.append(Message(Role.TOOL, results))
            if rest := parts[len(results) :]:
                messages.append(Message(role, rest))
        if messages and messages[-1].role is Role.ASSISTANT:
            end = messages[-1].parts[-1]
            padded = isinstance(end, Text) and end.text != end.text.rstrip()
            require(not padded, "a final assistant message may not end in whitespace")
        check_media(request, messages)
        system = "".join(block["text"] for block in _system(body)) or None
        tools = tool_names(body.get("tools", []))
        return evolve(request, system=system, tools=tools, messages=tuple(messages))

    def _part(self, request: Received, block: Json) -> Part:
        match block["type"]:
            case "text" | "image" | "document":
                return _content(block)
            case "thinking":
                require("cache_control" not in block, "a thinking block cannot have cache_control")
                self.verify(request, block["thinking"], block.get("signature"))
                return Reasoning(block["thinking"])
            case "tool_use":
                fits = not block["id"] or NAME.fullmatch(block["id"])
                require(fits, f"the call id {block['id']!r} does not match {NAME.pattern}")
                return ToolCall(block["id"], block["name"], json.dumps(block["input"]))
            case "tool_result":
                content = _blocks(block) if "content" in block else []
                outcome = "error" if block.get("is_error") else "ok"
                plain = outcome == "ok" or all(each["type"] == "text" for each in content)
                require(plain, "a result with is_error must hold only text")
                return ToolResult(block["tool_use_id"], map(_content, content), outcome)
        require(self.trusting, f"a block of type {block['type']!r} is not from this model")
        return Opaque(block)

    def signatures(self, body: Json) -> list[str]:
        blocks = [block for message in body["messages"] for block in _blocks(message)]
        return [block["signature"] for block in blocks if block["type"] == "thinking"]

    def events(self, speech: Speech, request: Received) -> Iterator[bytes]:
        message = self.whole(speech, request)
        usage = {**message["usage"], "output_tokens": 1}
        begun: Json = {**message, "content": [], "stop_reason": None, "usage": usage}
        yield _event("message_start", message=begun) + self.ping
        reasoning = speech.say.reasoning
        pieces = [] if reasoning is None else [halves(reasoning)]
        pieces += [["", *halves(b.text)] if isinstance(b, Call) else b for b in speech.blocks]
        for index, (block, texts) in enumerate(zip(message["content"], pieces, strict=True)):
            streamed, kind, key = _STREAMED[block["type"]]
            empty = {k: type(v)() if k in (streamed, "signature") else v for k, v in block.items()}
            yield _event("content_block_start", index=index, content_block=empty)
            for text in texts:
                delta = {"type": kind, key: text}
                yield OutputEvent(_event("content_block_delta", index=index, delta=delta))
            if "signature" in block:
                delta = {"type": "signature_delta", "signature": block["signature"]}
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    def whole(self, speech: Speech, request: Received) -> Json:
        say, usage = speech.say, speech.usage
        content: list[Json] = []
        if say.reasoning is not None:
            signature = self.sign(request, say.reasoning)
            content.append({"type": "thinking", "thinking": say.reasoning, "signature": signature})
        for block in speech.blocks:
            if isinstance(block, Call):
                call = {"type": "tool_use", "id": block.id, "name": block.name}
                content.append({**call, "input": object_or_none(block.text) or {}})
            else:
                content.append({"type": "text", "text": "".join(block)})
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": content,
            "stop_reason": _STOP.get(say.stop_reason, say.stop_reason),
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input_tokens - cached,
                "cache_creation_input_tokens": usage.cache_write_tokens,
                "cache_read_input_tokens": usage.cache_read_tokens,
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            },
        }

    def error(self, status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def overflow(self, tokens: int, window: int) -> Json:
        return self.error(400, f"prompt is too long: {tokens} tokens > {window} maximum")

    def error_event(self, error: Json) -> bytes:
        return event(error, "error")


def _system(body: Json) -> list[Json]:
    return _blocks({"content": body["system"]}) if body.get("system") else []


def _blocks(holder: Json) -> Any:
    content = holder["content"]
    require(content, "a message or result is blank")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _content(block: Json) -> Text | Image | File:
    if block["type"] == "text":
        return Text(block["text"])
    source = block["source"]
    if source["type"] == "text":
        return File(source["data"].encode(), block.get("title"))
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return image_at(url) if block["type"] == "image" else pdf_at(url, block.get("title"))


def _is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking")


def _blocks_in(reply: str) -> list[Json]:
    """The blocks of a reply, streamed or whole, with their signatures. It may be any junk."""
    blocks: list[Any] = []
    for line in re.findall(r"^data:(.*)", reply, re.M) or [reply]:
        match object_or_none(line):
            case {"content_block": dict(block)}:
                blocks.append(block)
            case {"delta": {"signature": str(signature)}} if blocks:
                blocks[-1] = {**blocks[-1], "signature": signature}
            case {"content": list(content)}:
                blocks += [each for each in content if isinstance(each, dict)]
    return blocks
