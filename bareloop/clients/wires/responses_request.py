"""Requests for OpenAI's Responses API. They are stateless: the server is asked to keep nothing."""

import re
from collections.abc import Sequence

from bareloop.clients.wires.attachments import pdf_name
from bareloop.clients.wires.base import Wire, declaration, image_note, values
from bareloop.clients.wires.data import Json, present, url_of
from bareloop.clients.wires.memory import Encoded
from bareloop.clients.wires.responses_reply import ResponsesDecoder, needs_answer
from bareloop.clients.wires.schemas import openai_format, openai_strict
from bareloop.conversation.messages import (
    Content,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from bareloop.protocols import Request, ToolSpec

_SAID = {"type": "message", "role": "assistant"}


class ResponsesWire(Wire):
    """The history is a flat list of items, and a reply goes back as the items that it came in."""

    _decoder = ResponsesDecoder
    _call_ids = r"[a-zA-Z0-9_-]{1,64}"
    _history_field = "input"

    def path(self, request: Request) -> str:
        return "/responses"

    def _configure(self) -> None:
        # These refuse to be asked for encrypted reasoning.
        self._encrypts = not re.match(r"(ft:)?(gpt-[34]|chatgpt-)", self.model)
        self._stored = self._extra.get("store") is True
        # These put `instructions` after the input, where they are never cached.
        self._leads_input = bool(re.search(r"\bgpt-(6[.-][2-9]|[7-9])\b", self.model, re.I))

    def _system_message(self, request: Request) -> bytes:
        if request.system and self._leads_input:
            return values({"role": "developer", "content": request.system}).data
        return b""

    def _fields(self, request: Request) -> Json:
        fields: Json = {
            "model": self.model,
            "instructions": None if self._leads_input else request.system,
            "store": False,
            "include": ["reasoning.encrypted_content"] if self._encrypts else None,
            "max_output_tokens": self._max_tokens,
            "temperature": self._temperature(self._effort),
            "stream": request.stream,
        }
        if effort := self._effort:
            summary = None if effort == "none" else "auto"
            fields["reasoning"] = present({"effort": effort, "summary": summary})
        if isinstance(choice := request.tool_choice, ToolSpec):
            fields["tool_choice"] = {"type": "function", "name": choice.name}
        elif choice != "auto" and (request.tools or self._extra_tools):
            fields["tool_choice"] = choice
        if request.output_schema is not None:
            schema = openai_format(request.output_schema)
            fields["text"] = {"format": {"type": "json_schema", **schema}}
        return present(fields)

    def _tool(self, spec: ToolSpec) -> Json:
        schema = openai_strict(spec.parameters) if spec.strict else None
        # Without `strict`, the server makes every optional parameter a required one.
        return {
            "type": "function",
            **declaration(spec, "parameters", schema),
            "strict": bool(schema),
        }

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values({"role": "user", "content": _content(parts)})

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        thoughts = [part.native or {} for part in parts if isinstance(part, Reasoning)]
        # The server knows which items went with which reasoning, and refuses them without it.
        notes = [self._note_for(part) for part in parts]
        with_ids = all(map(self._can_return, thoughts)) and not any(notes)
        parts = [note or part for note, part in zip(notes, parts, strict=True)]
        if not any(each.get("encrypted_content") for each in thoughts):
            # Some servers lose a call that has a message between it and its output.
            parts = sorted(parts, key=lambda part: isinstance(part, ToolCall))
        items: list[Json] = []
        for part in parts:
            native = getattr(part, "native", None) or {}
            native = native if with_ids else present(native, "id")
            match part:
                case Text(text) if text.strip() and "id" in native:
                    content = [{"type": "output_text", "text": text, "annotations": []}]
                    items.append({**_SAID, "status": "completed", "content": content, **native})
                case Text(text) if text.strip():
                    items.append({**_SAID, "content": text, **native})
                case ToolCall(call_id, name, arguments):
                    call = {"call_id": call_id, "name": name, "arguments": arguments}
                    items.append({"type": "function_call", **call, **native})
                case Reasoning() if with_ids:
                    items.append({"summary": [], **native})
                case Image():
                    items.append(present(native, "revised_prompt"))
                case Opaque(item):
                    items.append(item)
        return values(*items)

    def _note_for(self, part: Part) -> Text | None:
        """Words in place of an item that the server would refuse."""
        item = part.native or {} if isinstance(part, Image | Opaque) else {}
        # The server looks a generated image up by its id, and has kept nothing.
        if item.get("type") == "image_generation_call" and not self._stored:
            if isinstance(part, Image) or item.get("result"):
                return image_note(item.get("revised_prompt"))
            return Text("[No image could be generated.]")
        # A history that an earlier release stored may hold one of these.
        return Text(f"[A {item['type']} got no answer.]") if needs_answer(item) else None

    def _can_return(self, reasoning: Json) -> bool:
        """A bare id would name an item that the server has not kept."""
        held = reasoning.get("encrypted_content") or reasoning.get("content")
        return bool(held or (reasoning and self._stored))

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        return values(
            *(
                {"type": "function_call_output", "call_id": call.id, "output": _content(each.parts)}
                for call, each in zip(calls, message.tool_results, strict=True)
            )
        )


def _content(parts: Sequence[Part]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [_block(part) for part in parts if isinstance(part, Content)]


def _block(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": pdf_name(part), "file_data": url_of(part)}
