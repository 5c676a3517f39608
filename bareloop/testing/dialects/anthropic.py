"""Anthropic's Messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from bareloop import Image, Message, Opaque, Part, Reasoning, Role, Text, ToolCall, ToolResult
from bareloop.testing.dialects.base import (
    Dialect,
    Json,
    Piece,
    Received,
    event,
    image_at,
    object_or_none,
    tool_names,
)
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


class Anthropic(Dialect):
    name = "anthropic"
    endings = ("/messages",)
    id_prefix = "toolu"
    request_id_header = "request-id"
    ping = _event("ping")

    def read(self, request: Received) -> Received:
        body = request.json
        _check_settings(request)
        messages: list[Message] = []
        for role, same in itertools.groupby(body["messages"], lambda given: given["role"]):
            require(role in ("user", "assistant"), f"there is no role {role!r}")
            parts = [self._part(request, block) for given in same for block in _blocks(given)]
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
        system = "".join(block["text"] for block in _system(body)) or None
        tools = tool_names(body.get("tools", []))
        return evolve(request, system=system, tools=tools, messages=tuple(messages))

    def _part(self, request: Received, block: Json) -> Part:
        match block["type"]:
            case "text" | "image":
                return _text_or_image(block)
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
                return ToolResult(block["tool_use_id"], map(_text_or_image, content), outcome)
        require(self.trusting, f"a block of type {block['type']!r} is not from this model")
        return Opaque(block)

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
                yield Piece(_event("content_block_delta", index=index, delta=delta))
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
            },
        }

    def error(self, status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def overflow(self, tokens: int, window: int) -> Json:
        return self.error(400, f"prompt is too long: {tokens} tokens > {window} maximum")

    def error_event(self, error: Json) -> bytes:
        return event(error, "error")


def _check_settings(request: Received) -> None:
    body = request.json
    require("anthropic-version" in request.headers, "the anthropic-version header is missing")
    require(isinstance(body.get("max_tokens"), int), "max_tokens is missing")
    require(all(block["text"].strip() for block in _system(body)), "a system text block is blank")
    blocks = [block for message in body["messages"] for block in _blocks(message)]
    markable = [body, *_system(body), *body.get("tools", ()), *blocks]
    require(sum("cache_control" in each for each in markable) <= 4, "over 4 have cache_control")
    thinking = body.get("thinking", {"type": "disabled"})
    if thinking["type"] != "disabled":
        require(body.get("temperature", 1) == 1, "temperature cannot be set when thinking")
    if thinking["type"] == "enabled":
        fits = 1024 <= thinking["budget_tokens"] < body["max_tokens"]
        require(fits, "budget_tokens must be at least 1024 and below max_tokens")
        forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        require(not forced, "a call cannot be forced when thinking has a budget")


def _system(body: Json) -> list[Json]:
    return _blocks({"content": body["system"]}) if body.get("system") else []


def _blocks(holder: Json) -> Any:
    content = holder["content"]
    require(content, "a message or result is blank")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text_or_image(block: Json) -> Text | Image:
    if block["type"] == "text":
        return Text(block["text"])
    source = block["source"]
    return image_at(source.get("url") or f"data:;base64,{source['data']}")
