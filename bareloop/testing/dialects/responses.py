"""OpenAI's Responses, used without stored state."""

import itertools
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from bareloop import File, Image, Message, Opaque, Part, Reasoning, Role, Text, ToolCall, ToolResult
from bareloop.testing.dialects.base import (
    Json,
    OutputEvent,
    Received,
    event,
    image_at,
    pdf_at,
    tool_names,
)
from bareloop.testing.dialects.chat import OpenAIDialect
from bareloop.testing.dialects.model_rules import check_responses
from bareloop.testing.rules import require
from bareloop.testing.script import Speech, halves
from bareloop.testing.steps import Call

_INCOMPLETE = {
    "max_tokens": "max_output_tokens",
    "content_filter": "content_filter",
    "other": "other",
}


class ResponsesDialect(OpenAIDialect):
    """Stands in for OpenAI, and keeps no item that a later request could name by its id."""

    name = "openai-responses"
    endings = ("/responses",)

    def read(self, request: Received) -> Received:
        body = request.json
        check_responses(request)
        items, system = body["input"], body.get("instructions")
        messages: list[Message] = []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if item.get("role") in ("system", "developer"):
                system = Message(Role.USER, _content(item["content"], "input_text")).text
                continue
            role, parts = self._item(request, item)
            if role is not Role.USER and messages and messages[-1].role is role:
                parts = [*messages.pop().parts, *parts]
            messages.append(Message(role, parts))
        for message in messages:
            alone = isinstance(message.parts[-1], Reasoning)
            require(not alone, "a reasoning item came without the item that followed it")
        tools = tool_names(body.get("tools", []))
        return evolve(request, system=system, tools=tools, messages=tuple(messages))

    def _item(self, request: Received, item: Json) -> tuple[Role, list[Part]]:
        match item.get("type", "message"):
            case "message":
                role = Role(item["role"])
                kind = "input_text" if role is Role.USER else "output_text"
                content = _content(item["content"], kind)
                require(content, f"a {role} message is blank")
                return role, [*content]
            case "function_call":
                require(len(item["call_id"]) <= 64, "a call id has more than 64 characters")
                require(
                    item.get("id", "fc").startswith("fc"), "a call's item id must start with fc"
                )
                return Role.ASSISTANT, [ToolCall(item["call_id"], item["name"], item["arguments"])]
            case "function_call_output":
                output = _content(item["output"], "input_text")
                return Role.TOOL, [ToolResult(item["call_id"], output)]
            case "reasoning":
                text = "".join(part["text"] for part in item["summary"])
                if not self.trusting:  # Open models send their reasoning in the clear.
                    self.verify(request, item["id"] + text, item.get("encrypted_content"))
                return Role.ASSISTANT, [Reasoning(text)]
            case "image_generation_call":
                stored = request.json.get("store") is not False
                require(stored, f"the item {item['id']!r} was not found, since store is false")
            case "mcp_approval_request":
                items = request.json["input"]
                answered = any(each.get("approval_request_id") == item["id"] for each in items)
                require(answered, f"the approval request {item['id']!r} has no response")
        require(self.trusting, f"an item of type {item['type']!r} is not from this model")
        return Role.ASSISTANT, [Opaque(item)]

    def events(self, speech: Speech, request: Received) -> Iterator[bytes]:
        response = self.whole(speech, request)
        begun: Json = {"status": "in_progress", "output": []}
        begun |= {"usage": None, "incomplete_details": None}
        numbers = itertools.count()

        def numbered(kind: str, **fields: object) -> bytes:
            kind = f"response.{kind}"
            data = event({"type": kind, "sequence_number": next(numbers), **fields}, kind)
            output = kind.endswith(".delta") or fields.get("item") in calls
            return OutputEvent(data) if output else data

        calls = [_begun(item) for item in response["output"] if item["type"] == "function_call"]
        yield b"".join(numbered(k, response=response | begun) for k in ("created", "in_progress"))
        reasoning = speech.say.reasoning
        pieces = [] if reasoning is None else [halves(reasoning)]
        pieces += [halves(b.text) if isinstance(b, Call) else b for b in speech.blocks]
        for index, (item, texts) in enumerate(zip(response["output"], pieces, strict=True)):
            yield numbered("output_item.added", output_index=index, item=_begun(item))
            for kind, fields in _inside(item, texts):
                yield numbered(kind, item_id=item["id"], output_index=index, **fields)
            yield numbered("output_item.done", output_index=index, item=item)
        yield numbered(response["status"], response=response)

    def whole(self, speech: Speech, request: Received) -> Json:
        say, usage = speech.say, speech.usage
        serial = len(request.messages)
        output: list[Json] = []
        if say.reasoning is not None:
            summary = [{"type": "summary_text", "text": say.reasoning}] if say.reasoning else []
            item = {"id": f"rs_{serial}", "type": "reasoning", "summary": summary}
            signature = self.sign(request, f"rs_{serial}{say.reasoning}")
            output.append({**item, "encrypted_content": signature})
        for index, block in enumerate(speech.blocks):
            if isinstance(block, Call):
                item = {"id": f"fc_{serial}_{index}", "type": "function_call", "name": block.name}
                item |= {"call_id": block.id or "", "arguments": block.text}
            else:
                part: Json = {"type": "output_text", "text": "".join(block), "annotations": []}
                if say.stop_reason == "refusal":
                    part = {"type": "refusal", "refusal": "".join(block)}
                item = {"id": f"msg_{serial}_{index}", "type": "message", "role": "assistant"}
                item["content"] = [part]
            output.append({**item, "status": "completed"})
        why = _INCOMPLETE.get(say.stop_reason)
        return {
            "id": f"resp_{serial}",
            "object": "response",
            "created_at": 0,
            "status": "incomplete" if why else "completed",
            "error": None,
            "incomplete_details": {"reason": why} if why else None,
            "model": request.model,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }

    def error_event(self, error: Json) -> bytes:
        return event({"type": "error", "sequence_number": 0, **error}, "error")


def _content(content: Any, text_type: str) -> list[Text | Image | File]:
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Text | Image | File] = []
    for part in content:
        allowed = (
            text_type,
            *(("input_image", "input_file") if text_type == "input_text" else ["refusal"]),
        )
        require(part["type"] in allowed, f"a {part['type']} part is where {text_type} belongs")
        if part["type"] == "input_image":
            parts.append(image_at(part["image_url"]))
        elif "file_url" in part:
            parts.append(pdf_at(part["file_url"]))
        elif part["type"] == "input_file":
            parts.append(pdf_at(part["file_data"], part["filename"]))
        else:
            parts.append(Text(part["refusal" if part["type"] == "refusal" else "text"]))
    return parts


def _begun(item: Json) -> Json:
    """An item as `output_item.added` shows it. The signature there is not the final one."""
    blanks = {"summary": [], "content": [], "arguments": "", "status": "in_progress"}
    blanks["encrypted_content"] = "unfinished"
    return {key: blanks.get(key, value) for key, value in item.items()}


def _inside(item: Json, texts: list[str]) -> Iterator[tuple[str, Json]]:
    """The events between an item's `added` and its `done`."""
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", {"delta": text}) for text in texts)
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    for part in item.get("summary") or item.get("content") or ():
        where: Json = {"content_index": 0}
        holder, kind = "content_part", part["type"]
        if kind == "summary_text":
            where = {"summary_index": 0}
            holder, kind = "reasoning_summary_part", "reasoning_summary_text"
        key = "refusal" if kind == "refusal" else "text"
        more = {**where, "logprobs": []} if kind == "output_text" else where
        yield f"{holder}.added", {**where, "part": {**part, key: ""}}
        yield from ((f"{kind}.delta", {**more, "delta": text}) for text in texts)
        yield f"{kind}.done", {**more, key: part[key]}
        yield f"{holder}.done", {**where, "part": part}
