"""Requests for OpenAI's Chat Completions and its look-alikes."""

import json
import re
from collections.abc import Mapping, Sequence

from attrs import evolve

from bareloop.clients.wires.attachments import pdf_name
from bareloop.clients.wires.base import (
    SKIP_SIGNATURE,
    Wire,
    declaration,
    image_note,
    instructed,
    is_forced,
    media_of,
    values,
    with_stand_in,
)
from bareloop.clients.wires.chat_reply import ChatDecoder
from bareloop.clients.wires.data import Json, present, url_of
from bareloop.clients.wires.memory import Encoded
from bareloop.clients.wires.schemas import openai_format, openai_strict
from bareloop.conversation.media import is_text
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
)
from bareloop.errors import ApiError
from bareloop.protocols import Request, ToolSpec

_BRIDGE = {"role": "assistant", "content": "I have the results."}
_MARKER = {"type": "ephemeral"}
_NEWER_GPT = re.compile(r"gpt-(5\.6|[6-9])\b")


class ChatWire(Wire):
    """Many servers speak this wire. The preset says how each differs."""

    _decoder = ChatDecoder

    def path(self, request: Request) -> str:
        return "/chat/completions"

    def error(self, status: int, headers: Mapping[str, str], text: str) -> ApiError:
        error = super().error(status, headers, text)
        if status == 400 and "/v1/responses" in text:
            name = self.preset.responses_provider
            error.args = (f"{error}; for Responses, open '{name}:{self.model}'",)
        return error

    def _configure(self) -> None:
        model = self.model.lower()
        self._is_gemini = model.removeprefix("models/").startswith("gemini-")
        self._takes_reasoning = "deepseek-r1" not in model
        self._think_tags = any(name in model for name in self.preset.think_tags)
        self._marks = self._is_claude and self.preset.cache_markers and self.settings.cache
        if "gemma" in model and self.settings.profile is None:
            # Only Google's own server limits Gemma to the two levels in its profile.
            self._effort = self.settings.effort
        is_openais = self.preset.reasoning_switch == "effort" and _NEWER_GPT.match(self.model)
        if is_openais and self._effort == "max":
            self._effort = "xhigh"  # Only Responses goes higher.

    def _refusal(self, part: Image | File) -> str | None:
        if isinstance(part, Image) or is_text(part):
            return None
        if not self.preset.pdfs:
            return "this provider's Chat Completions takes no PDF"
        return "Chat Completions takes no PDF by url" if part.url else None

    def _adapt(self, request: Request) -> Request:
        if request.output_schema is not None and self.preset.native_schema != "always":
            # Even where the schema is enforced, these servers do not show it to the model.
            native = self.preset.native_schema == "without_tools" and not request.tools
            schema = request.output_schema if native else None
            request = evolve(request, system=instructed(request), output_schema=schema)
        if isinstance(request.tool_choice, ToolSpec) and not self.preset.named_choice:
            only = self._fit(request.tool_choice).spec
            request = evolve(request, tools=(only,), tool_choice="required")
        if self.preset.alternates:
            request = evolve(request, messages=_alternating(request.messages))
        return with_stand_in(request) if self._is_claude else request

    def _fields(self, request: Request) -> Json:
        effort = self._effort_for(request)
        fields = {
            "model": self.model,
            self.preset.limit_field: self._max_tokens,
            "temperature": self._temperature(effort),
            **(self._reasoning(effort) if effort else {}),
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

    def _effort_for(self, request: Request) -> str | None:
        effort, profile = self._effort, self.profile
        has_budget = self._is_claude and self.settings.exact_budget
        unwilling = effort and (
            profile.forced_calls == "without_reasoning"
            or (has_budget and "none" in (profile.reasoning or ()))
        )
        if is_forced(request) and (unwilling or self.preset.reasoning_switch == "thinking"):
            return "none"  # A model that thinks cannot be made to call a tool.
        # On this wire, OpenAI refuses tools to the newer models unless their reasoning is off.
        if effort is None and request.tools and _NEWER_GPT.match(self.model):
            return "none" if "none" in (profile.reasoning or ()) else None
        return effort

    def _reasoning(self, effort: str) -> Json:
        budget = effort != "none" and self.settings.exact_budget
        match self.preset.reasoning_switch:
            case "object":
                return {"reasoning": {"max_tokens": budget} if budget else {"effort": effort}}
            case "thinking" if effort == "none":
                return {"thinking": {"type": "disabled"}}
            case "thinking":
                level = effort if self.profile.reasoning else None
                return {"thinking": {"type": "enabled"}, "reasoning_effort": level}
            case "template" if effort == "none":
                return {"chat_template_kwargs": {"enable_thinking": False}}
            case "template":
                on = {"enable_thinking": True, "reasoning_effort": effort}
                return {"chat_template_kwargs": on}
        return {"reasoning_effort": effort}

    def _tool(self, spec: ToolSpec) -> Json:
        schema = openai_strict(spec.parameters) if spec.strict and not self._is_claude else None
        function = declaration(spec, "parameters", schema) | ({"strict": True} if schema else {})
        return {"type": "function", "function": function}

    def _takes_id(self, call_id: str, own: bool) -> bool:
        if self.preset.call_ids:
            return bool(re.fullmatch(self.preset.call_ids, call_id))
        return super()._takes_id(call_id, own)

    def _finished(self, request: Request, history: list[Encoded]) -> list[Encoded]:
        if self._marks and history and request.messages[-1].role is not Role.ASSISTANT:
            history[-1] = _marked(history[-1])
        return history if self.preset.user_after_result else _bridged(history)

    def _system_message(self, request: Request) -> bytes:
        if not request.system:
            return b""
        content: object = request.system
        if self._marks:
            content = [{**_text(request.system), "cache_control": _MARKER}]
        return values({"role": "system", "content": content}).data

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(_user(parts))

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        parts = [image_note() if isinstance(part, Image) else part for part in parts]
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
        field, said = native.get("field"), message["content"] or ""
        if field == "content":
            thinking = {"type": "thinking", "thinking": [_text(text)], **present(native, "field")}
            chunks = said if isinstance(said, list) else [_text(said)] * bool(said)
            before = [each for each in chunks if each["type"] == "thinking"]
            message["content"] = [*before, thinking, *chunks[len(before) :]]
            return
        message.update(present(native, "field"))
        if field and self._think_tags:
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
            media, kind = media_of(result)
            text = result.text or f"The result is in the {kind} that follow."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            if media:
                shown += Text(f"{kind.title()} from the {call.name} call {call.id}:"), *media
        if shown:  # A tool message holds only text.
            messages += [_user(shown)] if self.preset.user_after_result else [_BRIDGE, _user(shown)]
        return values(*messages)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _user(parts: Sequence[Part]) -> Json:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return {"role": "user", "content": parts[0].text}
    return {"role": "user", "content": [_block(p) for p in parts if isinstance(p, Content)]}


def _block(part: Content) -> Json:
    if isinstance(part, Text):
        return _text(part.text)
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": url_of(part)}}
    return {"type": "file", "file": {"filename": pdf_name(part), "file_data": url_of(part)}}


def _marked(end: Encoded) -> Encoded:
    """With a cache marker on its last block: the history is cached only up to one."""
    *_, last = messages = json.loads(b"[%s]" % end.data)
    if isinstance(last["content"], str):
        last["content"] = [_text(last["content"])]
    last["content"][-1]["cache_control"] = _MARKER
    return values(*messages)


def _alternating(messages: Sequence[Message]) -> tuple[Message, ...]:
    """With a prompt that got no answer, as after a cancel, joined to the next."""
    joined: list[Message] = []
    for message in messages:
        if all(isinstance(part, Opaque | Reasoning) for part in message.parts):
            continue  # Nothing of it is sent.
        if joined and message.role is joined[-1].role is Role.USER:
            message = Message(Role.USER, joined.pop().parts + message.parts)
        joined.append(message)
    return tuple(joined)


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
