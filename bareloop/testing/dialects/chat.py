"""OpenAI's Chat Completions, with reasoning signed the way OpenRouter passes it on."""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from bareloop import File, Image, Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from bareloop.testing.dialects.base import (
    Dialect,
    Json,
    OutputEvent,
    Received,
    event,
    image_at,
    pdf_at,
    tool_names,
)
from bareloop.testing.dialects.model_rules import check_chat
from bareloop.testing.rules import require
from bareloop.testing.script import Speech, halves
from bareloop.testing.steps import Call

_FINISH = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "refusal": "stop",
    "tool_call": "tool_calls",
    "max_tokens": "length",
}
_ERRORS = {
    401: ("invalid_request_error", "invalid_api_key"),
    402: ("insufficient_quota", "insufficient_quota"),
    429: ("requests", "rate_limit_exceeded"),
}


class OpenAIDialect(Dialect):
    """The errors of both of OpenAI's wires."""

    def error(self, status: int, message: str) -> Json:
        usual = ("server_error",) * 2 if status >= 500 else ("invalid_request_error", None)
        kind, code = _ERRORS.get(status, usual)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def overflow(self, tokens: int, window: int) -> Json:
        message = f"Your input of {tokens} tokens exceeds the context window of {window}."
        return {"error": {**self.error(400, message)["error"], "code": "context_length_exceeded"}}


class ChatDialect(OpenAIDialect):
    """Stands in for OpenAI, and for any model behind a router."""

    name = "openai-chat"
    endings = ("/chat/completions",)

    def read(self, request: Received) -> Received:
        body = request.json
        require(request.stream or "stream_options" not in body, "stream_options needs stream")
        require(body.get("tools") != [], "tools is an empty list")
        require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
        check_chat(request)
        system = None
        messages: list[Message] = []
        for given in body["messages"]:
            role, content = given["role"], _content(given.get("content"))
            if role in ("system", "developer"):
                system = Message(Role.USER, content).text
                require(system.strip(), "the system message is blank")
            elif role == "tool":
                require(content, "a tool message is blank")
                require(all(isinstance(p, Text) for p in content), "a tool message is text only")
                same = messages and messages[-1].role is Role.TOOL
                result = ToolResult(given["tool_call_id"], content)
                messages.append(Message(role, [*(messages.pop().parts if same else ()), result]))
            else:
                require(given.get("tool_calls") != [], "tool_calls is an empty list")
                calls = map(_call, given.get("tool_calls") or ())
                messages.append(Message(role, [*self._reasoning(request, given), *content, *calls]))
        pdfs = any(isinstance(part, File) for message in messages for part in message.parts)
        require(not (pdfs and "api-key" in request.headers), "Azure's Chat takes no file")
        tools = tool_names([each["function"] for each in body.get("tools", ())])
        return evolve(request, system=system, tools=tools, messages=tuple(messages))

    def _reasoning(self, request: Received, message: Json) -> Iterator[Part]:
        details = message.get("reasoning_details") or ()
        if not self.trusting:  # Real servers of this wire mostly sign nothing.
            loose = message.get("reasoning") or message.get("reasoning_content")
            require(details or not loose, "a reasoning signature is missing")
            for detail in details:
                self.verify(request, detail.get("text", ""), detail.get("signature"))
        yield from (Reasoning(detail.get("text") or "") for detail in details)

    def signatures(self, body: Json) -> list[str]:
        return [d["signature"] for m in body["messages"] for d in m.get("reasoning_details") or ()]

    def events(self, speech: Speech, request: Received) -> Iterator[bytes]:
        head = _head(request, "chat.completion.chunk")

        def chunk(finish: str | None = None, **delta: object) -> bytes:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
            return event({**head, "choices": [choice]})

        yield chunk(role="assistant", content="")
        if (reasoning := speech.say.reasoning) is not None:
            for half in halves(reasoning):
                yield OutputEvent(chunk(reasoning=half, reasoning_details=[_detail(text=half)]))
            yield chunk(reasoning_details=[_detail(signature=self.sign(request, reasoning))])
        index = 0
        for block in speech.blocks:
            if isinstance(block, Call):
                yield OutputEvent(chunk(tool_calls=[{"index": index, **_tool_call(block, "")}]))
                for half in halves(block.text):
                    more = {"index": index, "function": {"arguments": half}}
                    yield OutputEvent(chunk(tool_calls=[more]))
                index += 1
            else:
                yield from (OutputEvent(chunk(**{_text_field(speech): text})) for text in block)
        yield chunk(_finish(speech))
        if (request.json.get("stream_options") or {}).get("include_usage"):
            yield event({**head, "choices": [], "usage": _usage(speech)})
        yield b"data: [DONE]\n\n"

    def whole(self, speech: Speech, request: Received) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        texts = [piece for piece in speech.say.pieces if isinstance(piece, str)]
        message[_text_field(speech)] = "".join(texts) or None
        if (reasoning := speech.say.reasoning) is not None:
            detail = _detail(text=reasoning, signature=self.sign(request, reasoning))
            message |= {"reasoning": reasoning, "reasoning_details": [detail]}
        if speech.calls:
            message["tool_calls"] = [_tool_call(call, call.text) for call in speech.calls]
        choice = {"index": 0, "message": message, "finish_reason": _finish(speech)}
        return {**_head(request, "chat.completion"), "choices": [choice], "usage": _usage(speech)}


def _content(content: Any) -> list[Text | Image | File]:
    if isinstance(content, str | None):
        return [Text(content)] if content else []
    return [_part(part) for part in content if part["type"] != "thinking"]  # That is Mistral's.


def _part(part: Json) -> Text | Image | File:
    if part["type"] == "file":
        require(part["file"]["file_data"].startswith("data:"), "file_data must be a data URL")
        return pdf_at(part["file"]["file_data"], part["file"]["filename"])
    return image_at(part["image_url"]["url"]) if part["type"] == "image_url" else Text(part["text"])


def _call(given: Json) -> ToolCall:
    require(len(given["id"]) <= 40, "a call id has more than 40 characters")
    return ToolCall(given["id"], given["function"]["name"], given["function"]["arguments"])


def _head(request: Received, kind: str) -> Json:
    return {"id": "chatcmpl-1", "object": kind, "created": 0, "model": request.model}


def _detail(**fields: str) -> Json:
    return {"type": "reasoning.text", **fields, "format": "anthropic-claude-v1", "index": 0}


def _tool_call(call: Call, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _text_field(speech: Speech) -> str:
    return "refusal" if speech.say.stop_reason == "refusal" else "content"


def _finish(speech: Speech) -> str:
    return _FINISH.get(speech.say.stop_reason, speech.say.stop_reason)


def _usage(speech: Speech) -> Json:
    usage = speech.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
    }
