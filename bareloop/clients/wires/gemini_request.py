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
    is_forced,
    media_of,
    values,
)
from bareloop.clients.wires.data import Json, any_mapping, base64_of, overlay, present
from bareloop.clients.wires.gemini_reply import GeminiDecoder
from bareloop.clients.wires.memory import Encoded
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import (
    Content,
    File,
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
_USUAL_LEVELS = ("minimal", "low", "medium", "high")


class GeminiWire(Wire):
    """Gemini and Gemma, at Google's own address or on Vertex."""

    _decoder = GeminiDecoder
    _history_field = "contents"

    def path(self, request: Request) -> str:
        method = "streamGenerateContent?alt=sse" if request.stream else "generateContent"
        root = "publishers/google" if self.preset.cloud == "vertex" else "v1beta"
        return f"/{root}/{self._resource}:{method}"

    def _configure(self) -> None:
        collection, _, name = self.model.partition("/")
        if collection not in ("models", "tunedModels"):
            collection, name = "models", self.model
        self._resource = f"{collection}/{quote(name, safe='')}"
        found = re.match(r"gemini-(\d+)", name)
        self._is_recent = (int(found[1]) if found else math.inf) >= 3
        self._is_gemma = name.startswith("gemma")
        tools = self.settings.extra_body.get("tools") or ()
        self._given_functions = ["functionDeclarations" in any_mapping(each) for each in tools]
        self._is_gemini_3 = self._is_recent and not self._is_gemma

    def _adapt(self, request: Request) -> Request:
        if request.output_schema is None:
            return request
        if (request.tools or self._extra_tools) and not self._is_recent:
            return evolve(request, system=instructed(request), output_schema=None)
        if is_forced(request):
            return evolve(request, output_schema=None)  # A forced call cannot be a JSON reply.
        return request

    def _fields(self, request: Request) -> Json:
        config = {
            "maxOutputTokens": self._max_tokens,
            "temperature": self._temperature(self._effort),
            "thinkingConfig": self._thinking(),
            "responseMimeType": None if request.output_schema is None else "application/json",
            "responseJsonSchema": request.output_schema,
        }
        fields: Json = {"generationConfig": present(config) or None}
        if request.system:
            fields["systemInstruction"] = {"parts": [{"text": request.system}]}
        tools: Json = {"functionCallingConfig": self._calling(request) if request.tools else None}
        # Needed for functions beside its own tools. Older models refuse it, and Vertex lacks it.
        mixes = (request.tools or any(self._given_functions)) and not all(self._given_functions)
        if mixes and self._is_gemini_3 and self.preset.cloud != "vertex":
            tools["includeServerSideToolInvocations"] = True
        return present({**fields, "toolConfig": present(tools) or None})

    def _calling(self, request: Request) -> Json | None:
        if isinstance(choice := request.tool_choice, ToolSpec):
            return {"mode": "ANY", "allowedFunctionNames": [choice.name]}
        if choice != "auto":
            return {"mode": "NONE" if choice == "none" else "ANY"}
        # One switch holds every call to its schema, as a forced call always is.
        strict = not self._is_gemma and any(spec.strict for spec in request.tools)
        return {"mode": "VALIDATED"} if strict else None

    def _thinking(self) -> Json | None:
        settings, levels = self.settings, self.profile.reasoning
        if (level := settings.effort_among(_USUAL_LEVELS if levels is None else levels)) is None:
            return None
        shown = {"includeThoughts": settings.effort != "none"}
        takes_budget = not self._is_recent or level == "none"
        if takes_budget or (settings.exact_budget and not self._is_gemma):
            return {**shown, "thinkingBudget": settings.budget}
        return {**shown, "thinkingLevel": level.upper()}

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
                    said.append(overlay(_media(part), native))
                case Opaque():
                    said.append(native)
        return values(*said, opening=_MODEL)

    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        results: list[Json] = []
        shown: list[Part] = []
        for call, result in zip(calls, message.tool_results, strict=True):
            key = "output" if result.outcome is Outcome.OK else "error"
            media, kind = media_of(result)
            text = result.text or f"The result is in the {kind}."
            response: Json = {**_id(call), "name": call.name, "response": {key: text}}
            if media and self._is_gemini_3 and not any(part.url for part in media):
                response["parts"] = [_media(part) for part in media]
            elif media:
                shown += Text(f"{kind.title()} from the {call.name} call:"), *media
            results.append({"functionResponse": response})
        return values({"role": "user", "parts": results}, *([_user(shown)] if shown else []))


def _id(call: ToolCall) -> Json:
    return {"id": call.id} if "functionCall" in (call.native or {}) else {}


def _media(part: Image | File) -> Json:
    if part.url is None:
        return {"inlineData": {"mimeType": part.media_type, "data": base64_of(part)}}
    suffix = urlsplit(part.url).path.rpartition(".")[2].lower()
    guess = f"image/{suffix}" if suffix in ("png", "gif", "webp") else "image/jpeg"
    return {"fileData": {"mimeType": part.media_type or guess, "fileUri": part.url}}


def _user(parts: Sequence[Part]) -> Json:
    said = [
        {"text": part.text} if isinstance(part, Text) else _media(part)
        for part in parts
        if isinstance(part, Content)
    ]
    return {"role": "user", "parts": said}
