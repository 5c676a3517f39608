"""Gemini's generateContent."""

import json
import re
from collections.abc import Iterator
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
from bareloop.testing.dialects.model_rules import check_gemini
from bareloop.testing.rules import require
from bareloop.testing.script import Speech, halves
from bareloop.testing.steps import Call

_UNSIGNED = "skip_thought_signature_validator"
_FINISH = {
    "max_tokens": "MAX_TOKENS",
    "refusal": "SAFETY",
    "content_filter": "SAFETY",
    "other": "OTHER",
}
_ERRORS = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


class GeminiDialect(Dialect):
    """Stands in for Google's own API, and for Vertex."""

    name = "gemini"
    endings = (":generateContent", ":streamGenerateContent")
    id_prefix = None
    request_id_header = None

    def target(self, path: str, body: Json) -> tuple[str, bool]:
        path, _, query = path.partition("?")
        model, _, method = path.partition("/models/")[2].rpartition(":")
        require(model, "the request names no model")
        stream = method == "streamGenerateContent"
        require(not stream or "alt=sse" in query.split("&"), "a stream needs alt=sse")
        return unquote(model), stream

    def read(self, request: Received) -> Received:
        body = request.json
        check_gemini(request)
        forced = body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode") == "ANY"
        as_json = body.get("generationConfig", {}).get("responseMimeType") == "application/json"
        require(not (forced and as_json), "a call cannot be forced in a JSON reply")
        messages: list[Message] = []
        for turn in body["contents"]:
            role, given = turn.get("role", "user"), turn["parts"]
            require(role in ("user", "model"), f"there is no role {role!r}")
            require(given, f"a {role} message is blank")
            answers = [part["functionResponse"] for part in given if "functionResponse" in part]
            if answers:
                require(role == "user", "results must be in a user message")
                calls = messages[-1].tool_calls if messages else ()
                messages.append(Message(Role.TOOL, _results(answers, calls)))
            parts = [
                self._part(request, part, f"#{len(messages)}.{index}")
                for index, part in enumerate(given)
                if "functionResponse" not in part
            ]
            if first := next((part for part in given if "functionCall" in part), None):
                follows = messages and messages[-1].role is not Role.ASSISTANT
                require(follows, "a call must follow a user message or results")
                signed = "thoughtSignature" in first or not re.match("gemini-[3-9]", request.model)
                require(signed, "a reasoning signature is missing from the first call")
            if parts:
                messages.append(Message(Role.USER if role == "user" else Role.ASSISTANT, parts))
        system = "".join(p["text"] for p in body.get("systemInstruction", {}).get("parts", ()))
        declared = [f for t in body.get("tools", ()) for f in t.get("functionDeclarations", ())]
        return evolve(
            request, system=system or None, tools=tool_names(declared), messages=tuple(messages)
        )

    def _part(self, request: Received, part: Json, place: str) -> Part:
        call = part.get("functionCall")
        if (signature := part.get("thoughtSignature", _UNSIGNED)) != _UNSIGNED:
            self.verify(request, call["name"] if call else "", signature)
        if call:
            return ToolCall(call.get("id", place), call["name"], json.dumps(call.get("args", {})))
        if part.get("thought"):
            return Reasoning(part.get("text", ""))
        if "text" in part:
            return Text(part["text"], native=part if "thoughtSignature" in part else None)
        if "inlineData" in part or "fileData" in part:
            return _media(part)
        require(self.trusting, f"a part with {list(part)} is not from this model")
        return Opaque(part)

    def events(self, speech: Speech, request: Received) -> Iterator[bytes]:
        yield b""
        *parts, last = self._parts(speech, request, split=True)
        counts = {"promptTokenCount": speech.usage.input_tokens}
        for part in parts:
            yield OutputEvent(event(_response(request, [part], counts), end="\r\n"))
        yield event(_response(request, [last], _usage(speech), _finish(speech)), end="\r\n")

    def whole(self, speech: Speech, request: Received) -> Json:
        *parts, last = self._parts(speech, request, split=False)
        if "thoughtSignature" in last:
            bare = not parts or "thought" in parts[-1]
            parts.append(last if bare else last | parts.pop())
        return _response(request, parts, _usage(speech), _finish(speech))

    def _parts(self, speech: Speech, request: Received, *, split: bool) -> Iterator[Json]:
        """The first call is signed, or else the empty text that always comes last."""
        if reasoning := speech.say.reasoning:
            for text in halves(reasoning) if split else [reasoning]:
                yield {"text": text, "thought": True}
        signed = False
        for block in speech.blocks:
            if not isinstance(block, Call):
                yield from ({"text": text} for text in (block if split else ["".join(block)]))
            # Calls arrive whole or not at all.
            elif (arguments := object_or_none(block.text)) is not None:
                call = {"name": block.name, "args": arguments}
                part: Json = {"functionCall": call | ({"id": block.id} if block.id else {})}
                yield part | (
                    {} if signed else {"thoughtSignature": self.sign(request, block.name)}
                )
                signed = True
        if signed or reasoning is None:
            yield {"text": ""}
        else:
            yield {"text": "", "thoughtSignature": self.sign(request, "")}

    def remember(self, speech: Speech, request: Received) -> None:
        pass  # Only the signature has to come back, and `read` sees to that.

    def error(self, status: int, message: str) -> Json:
        name = _ERRORS.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": name}}

    def overflow(self, tokens: int, window: int) -> Json:
        limit = f"the maximum number of tokens allowed ({window})"
        return self.error(400, f"The input token count ({tokens}) exceeds {limit}.")

    def error_event(self, error: Json) -> bytes:
        return event(error, end="\r\n")


def _results(answers: list[Json], calls: tuple[ToolCall, ...]) -> Iterator[ToolResult]:
    """Without ids, it is the order that pairs a result with its call."""
    require(calls, "a result has no call right before it")
    require(len(answers) == len(calls), f"{len(calls)} calls have {len(answers)} results")
    for answer, call in zip(answers, calls, strict=True):
        require(answer["name"] == call.name, "the results are not in the order of their calls")
        response = answer["response"]
        require(isinstance(response, dict), "a result's response is not a JSON object")
        said = response.get("output", response.get("error", response))
        parts = [said if isinstance(said, str) else json.dumps(said)] if said != "" else []
        media = map(_media, answer.get("parts", ()))
        outcome = "error" if "error" in response else "ok"
        yield ToolResult(answer.get("id", call.id), [*parts, *media], outcome)


def _media(part: Json) -> Image | File:
    given = part.get("fileData") or part["inlineData"]
    url = given.get("fileUri") or f"data:{given['mimeType']};base64,{given['data']}"
    return pdf_at(url) if given.get("mimeType") == "application/pdf" else image_at(url)


def _response(request: Received, parts: list[Json], usage: Json, finish: str = "") -> Json:
    candidate = {"content": {"parts": parts, "role": "model"}, "index": 0}
    return {
        "candidates": [candidate | ({"finishReason": finish} if finish else {})],
        "usageMetadata": usage,
        "modelVersion": request.model,
        "responseId": "response-1",
    }


def _finish(speech: Speech) -> str:
    broken = any(object_or_none(call.text) is None for call in speech.calls)
    return _FINISH.get(speech.say.stop_reason, "MALFORMED_FUNCTION_CALL" if broken else "STOP")


def _usage(speech: Speech) -> Json:
    usage = speech.usage
    return {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.input_tokens + usage.output_tokens,
    }
