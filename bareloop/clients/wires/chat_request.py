"""Requests for OpenAI's Chat Completions and its look-alikes."""

import re
from collections.abc import Sequence

from attrs import evolve

from bareloop.clients.wires.base import (
    SKIP_SIGNATURE,
    Wire,
    declaration,
    instructed,
    values,
    with_stand_in,
)
from bareloop.clients.wires.chat_reply import ChatDecoder
from bareloop.clients.wires.data import Json, present, url_of
from bareloop.clients.wires.memory import Encoded, LastRequest
from bareloop.clients.wires.schemas import openai_format
from bareloop.conversation.messages import Image, Message, Part, Reasoning, Role, Text, ToolCall
from bareloop.protocols import Request, ToolSpec

_BRIDGE = {"role": "assistant", "content": "I have the results."}


class ChatWire(Wire):
    _decoder = ChatDecoder

    def path(self, request: Request) -> str:
        return "/chat/completions"

    def _configure(self) -> None:
        model = self.model.lower()
        self._is_claude = "claude" in model
        self._is_gemini = model.removeprefix("models/").startswith("gemini-")
        self._takes_reasoning = "deepseek-r1" not in model
        self._think_tags = any(name in model for name in self.preset.think_tags)

    def _adapt(self, request: Request) -> Request:
        if request.output_schema is not None and self.preset.native_schema != "always":
            # Even where the schema is enforced, these servers do not show it to the model.
            native = self.preset.native_schema == "without_tools" and not request.tools
            schema = request.output_schema if native else None
            request = evolve(request, system=instructed(request), output_schema=schema)
        if isinstance(request.tool_choice, ToolSpec) and not self.preset.named_choice:
            request = evolve(request, tools=(request.tool_choice,), tool_choice="required")
        return with_stand_in(request) if self._is_claude else request

    def _fields(self, request: Request) -> Json:
        fields = {
            "model": self.model,
            self.preset.limit_field: self.settings.max_tokens,
            "temperature": self.settings.temperature,
            **self._reasoning(request),
            "stream": request.stream,
        }
        if request.stream and self.preset.stream_options:
            fields["stream_options"] = {"include_usage": True}
        if isinstance(choice := request.tool_choice, ToolSpec):
            fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
        elif choice != "auto" and (request.tools or self._extra_tools):
            fields["tool_choice"] = choice
        if request.output_schema is not None:
            schema = openai_format(request.output_schema)
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return present(fields)

    def _reasoning(self, request: Request) -> Json:
        effort, budget = self.settings.effort, self.settings.exact_budget
        switch = self.preset.reasoning_switch
        if switch == "thinking" and request.tool_choice not in ("auto", "none"):
            effort = "none"  # A model that thinks cannot be made to call a tool.
        if effort is None:
            return {}
        match switch:
            case "object":
                return {"reasoning": {"max_tokens": budget} if budget else {"effort": effort}}
            case "thinking":
                return {"thinking": {"type": "disabled" if effort == "none" else "enabled"}}
            case "template" if effort == "none":
                return {"chat_template_kwargs": {"enable_thinking": False}}
            case "template":
                on = {"enable_thinking": True, "reasoning_effort": effort}
                return {"chat_template_kwargs": on}
        return {"reasoning_effort": effort}

    def _tool(self, spec: ToolSpec) -> Json:
        return {"type": "function", "function": declaration(spec, "parameters")}

    def _takes_id(self, call_id: str, own: bool) -> bool:
        if self.preset.mistral_rules:
            return bool(re.fullmatch(r"[a-zA-Z0-9]{9}", call_id))
        return super()._takes_id(call_id, own)

    def _arranged(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = super()._arranged(messages)
        return _alternating(messages) if self.preset.alternates else messages

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        history = super()._history(request, last)
        return _bridged(history) if self.preset.mistral_rules else history

    def _system_message(self, request: Request) -> bytes:
        if not request.system:
            return b""
        content: object = request.system
        if self._is_claude and self.preset.cache_markers and self.settings.cache:
            content = [{**_text(request.system), "cache_control": {"type": "ephemeral"}}]
        return values({"role": "system", "content": content}).data

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(_user(parts))

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        text = "".join(part.text for part in parts if isinstance(part, Text))
        calls = [self._call(part, own) for part in parts if isinstance(part, ToolCall)]
        if not calls and not text.strip():
            return values()
        message: Json = {"role": "assistant", "content": text if text.strip() else None}
        if calls:
            message["tool_calls"] = calls
        if self._takes_reasoning:
            if self.preset.reasoning_field:
                message[self.preset.reasoning_field] = ""
            for part in parts:
                if isinstance(part, Reasoning) and part.native:
                    self._add_reasoning(message, part.text, part.native)
        return values(message)

    def _add_reasoning(self, message: Json, text: str, native: Json) -> None:
        """Reasoning goes back in the fields it came in."""
        message.update(present(native, "field"))
        field, said = native.get("field"), message["content"] or ""
        if field == "content":
            thinking = {"type": "thinking", "thinking": [_text(text)]}
            message["content"] = [thinking, _text(said)] if said else [thinking]
        elif field and self._think_tags:
            message["content"] = f"<think>{text}</think>{said}"
        elif field:
            message[field] = text

    def _call(self, call: ToolCall, own: bool) -> Json:
        metadata = call.native or {}
        if self._is_gemini and not own:
            metadata = {"extra_content": {"google": {"thought_signature": SKIP_SIGNATURE}}}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function, **metadata}

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        messages: list[Json] = []
        shown: list[Part] = []
        for call, result in zip(calls, message.tool_results, strict=True):
            text = result.text or "The result is in the images that follow."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            if images := [part for part in result.parts if isinstance(part, Image)]:
                shown += Text(f"Images from the {call.name} call {call.id}:"), *images
        if shown:  # A tool message holds only text.
            messages += [_BRIDGE] * self.preset.mistral_rules + [_user(shown)]
        return values(*messages)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _user(parts: Sequence[Part]) -> Json:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return {"role": "user", "content": parts[0].text}
    content = [
        _text(part.text)
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
        if isinstance(part, Text | Image)
    ]
    return {"role": "user", "content": content}


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """With a prompt that got no answer, as after a cancel, joined to the next."""
    joined: list[Message] = []
    for message in messages:
        if joined and message.role is joined[-1].role is Role.USER:
            message = Message(Role.USER, joined.pop().parts + message.parts)
        joined.append(message)
    return joined


def _bridged(history: list[Encoded]) -> list[Encoded]:
    """With an assistant message wherever the user's would follow results."""
    bridged: list[Encoded] = []
    last = b""
    for each in history:
        if each.data.startswith(b'{"role":"user"') and last.startswith(b'{"role":"tool"'):
            bridged.append(values(_BRIDGE))
        bridged.append(each)
        last = each.data or last
    return bridged
