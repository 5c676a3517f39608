"""Requests for Gemini's generateContent."""

import math
import re
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from attrs import evolve

from bareloop.clients.wires.base import (
    SKIP_SIGNATURE,
    Wire,
    declaration,
    instructed,
    values,
)
from bareloop.clients.wires.data import Json, base64_of, overlay, present
from bareloop.clients.wires.gemini_reply import GeminiDecoder
from bareloop.clients.wires.memory import Encoded
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import (
    Image,
    Message,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from bareloop.protocols import Request, ToolSpec

_MODEL = b'{"role":"model","parts":['
_LEVELS = {"none": "MINIMAL", "minimal": "MINIMAL", "low": "LOW", "medium": "MEDIUM"}


class GeminiWire(Wire):
    _decoder = GeminiDecoder
    _history_field = "contents"

    def path(self, request: Request) -> str:
        method = "streamGenerateContent?alt=sse" if request.stream else "generateContent"
        return f"/v1beta/{self._resource}:{method}"

    def _configure(self) -> None:
        collection, _, name = self.model.partition("/")
        if collection not in ("models", "tunedModels"):
            collection, name = "models", self.model
        self._resource = f"{collection}/{quote(name, safe='')}"
        found = re.match(r"gemini-(\d+)", name)
        self._is_recent = (int(found[1]) if found else math.inf) >= 3

    def _adapt(self, request: Request) -> Request:
        if request.output_schema is None:
            return request
        if (request.tools or self._extra_tools) and not self._is_recent:
            return evolve(request, system=instructed(request), output_schema=None)
        if request.tool_choice not in ("auto", "none"):
            return evolve(request, output_schema=None)  # A forced call cannot be a JSON reply.
        return request

    def _fields(self, request: Request) -> Json:
        config = {
            "maxOutputTokens": self.settings.max_tokens,
            "temperature": self.settings.temperature,
            "thinkingConfig": self._thinking(),
            "responseMimeType": None if request.output_schema is None else "application/json",
            "responseJsonSchema": request.output_schema,
        }
        fields: Json = {"generationConfig": present(config) or None}
        if request.system:
            fields["systemInstruction"] = {"parts": [{"text": request.system}]}
        if request.tools and (choice := request.tool_choice) != "auto":
            calling: Json = {"mode": "NONE" if choice == "none" else "ANY"}
            if isinstance(choice, ToolSpec):
                calling["allowedFunctionNames"] = [choice.name]
            fields["toolConfig"] = {"functionCallingConfig": calling}
        return present(fields)

    def _thinking(self) -> Json | None:
        if (effort := self.settings.effort) is None:
            return None
        shown = {"includeThoughts": effort != "none"}
        if self._is_recent and not self.settings.exact_budget:
            return {**shown, "thinkingLevel": _LEVELS.get(effort, "HIGH")}
        return {**shown, "thinkingBudget": self.settings.budget}

    def _tool(self, spec: ToolSpec) -> Json:
        return declaration(spec, "parametersJsonSchema")

    def _tools(self, specs: Sequence[ToolSpec]) -> list[bytes]:
        declarations = b",".join(super()._tools(specs))
        return [b'{"functionDeclarations":[%s]}' % declarations] if specs else []

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return True  # Only Gemini's own ids are sent. Results match their calls by order.

    def _user(self, parts: Sequence[Part]) -> Encoded:
        return values(_user(parts))

    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        said: list[Json] = []
        for part in parts:
            native: Json = getattr(part, "native", None) or {}
            match part:
                case Text(text) if text.strip() or native:
                    said.append({"text": text, **native})
                case Reasoning(text) if native:
                    said.append({"text": text, "thought": True, **native})
                case ToolCall(_, name, arguments):
                    call = {**_id(part), "name": name, "args": parse_arguments(arguments)}
                    signature = native if own else {"thoughtSignature": SKIP_SIGNATURE}
                    said.append({**signature, "functionCall": call})
                case Image():
                    said.append(overlay(_image(part), native))
                case Opaque():
                    said.append(native)
        return values(*said, opening=_MODEL)

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        results: list[Json] = []
        shown: list[Part] = []
        for call, result in zip(calls, message.tool_results, strict=True):
            key = "output" if result.outcome is Outcome.OK else "error"
            text = result.text or "The result is in the images."
            response: Json = {**_id(call), "name": call.name, "response": {key: text}}
            images = [part for part in result.parts if isinstance(part, Image)]
            if images and self._is_recent and not any(image.url for image in images):
                response["parts"] = [_image(image) for image in images]
            elif images:
                shown += Text(f"Images from the {call.name} call:"), *images
            results.append({"functionResponse": response})
        return values({"role": "user", "parts": results}, *([_user(shown)] if shown else []))


def _id(call: ToolCall) -> Json:
    return {"id": call.id} if "functionCall" in (call.native or {}) else {}


def _image(image: Image) -> Json:
    if image.url is None:
        return {"inlineData": {"mimeType": image.media_type, "data": base64_of(image)}}
    suffix = urlsplit(image.url).path.rpartition(".")[2].lower()
    media_type = f"image/{suffix}" if suffix in ("png", "gif", "webp") else "image/jpeg"
    return {"fileData": {"mimeType": media_type, "fileUri": image.url}}


def _user(parts: Sequence[Part]) -> Json:
    said = [
        {"text": part.text} if isinstance(part, Text) else _image(part)
        for part in parts
        if isinstance(part, Text | Image)
    ]
    return {"role": "user", "parts": said}
