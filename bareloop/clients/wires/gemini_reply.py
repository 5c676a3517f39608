"""Replies from Gemini's generateContent. Each event is a response that holds the new parts."""

import base64
from typing import Any

from bareloop.clients.wires.accumulator import Block
from bareloop.clients.wires.data import Json, count, mapping, objects, present, string
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure
from bareloop.conversation.messages import (
    Image,
    Opaque,
    Reasoning,
    StopReason,
    Text,
    ToolCall,
    Usage,
)
from bareloop.errors import ApiErrorKind

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED", "SPII", "MODEL_ARMOR", "LANGUAGE")
_REPORT_EVERY = 16
_STOPS = {
    "STOP": StopReason.END_TURN,
    "MAX_TOKENS": StopReason.MAX_TOKENS,
    "CONTINUATION": StopReason.MAX_TOKENS,
    "ESCALATION": StopReason.CONTENT_FILTER,
}
_FAILURES = {
    "MALFORMED_FUNCTION_CALL": ApiErrorKind.MALFORMED,
    "MALFORMED_RESPONSE": ApiErrorKind.MALFORMED,
    "UNEXPECTED_TOOL_CALL": ApiErrorKind.MALFORMED,
    "TOO_MANY_TOOL_CALLS": ApiErrorKind.MALFORMED,
    "MISSING_THOUGHT_SIGNATURE": ApiErrorKind.BAD_REQUEST,
    "PUP_LIMITED_DISABLED": ApiErrorKind.AUTH,
}


class GeminiDecoder(Decoder):
    def _start(self) -> None:
        self._run: Block | None = None  # Unsigned text, which more of the same kind may join.
        self._usage: Json = {}
        self._reports = 0

    def _event(self, event: Json) -> None:
        if candidates := event.get("candidates"):
            candidate = candidates[0]
            if content := candidate.get("content"):
                for part in content.get("parts") or ():
                    self._part(part)
            if reason := candidate.get("finishReason"):
                self._finish(string(reason), string(candidate.get("finishMessage")))
        elif string(mapping(event.get("promptFeedback")).get("blockReason")):
            self.complete = True
            self._reply.stop_reason = StopReason.CONTENT_FILTER
        usage = mapping(event.get("usageMetadata"))
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:
            self._usage = usage
            self._reports += 1
            # Every event has a count, and passing each on would cost as much as its text.
            if self._reports < _REPORT_EVERY or not self._reports % _REPORT_EVERY:
                self._count()

    def _end(self) -> None:
        self._count()

    def _count(self) -> None:
        if usage := self._usage:
            given = count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount")
            written = count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount")
            self._reply.count(Usage(given, written, count(usage, "cachedContentTokenCount")))

    def _body(self, body: Any) -> None:
        """A stream that is not sent as events is an array of them."""
        for event in objects(body if isinstance(body, list) else [body]):
            if event.get("error"):
                raise error_in_reply(event)
            self._event(event)
        if not self.complete and not (isinstance(body, dict) and body.get("candidates")):
            raise ValueError("the response has no ending")

    def _part(self, part: Json) -> None:
        reply = self._reply
        signature = string(part.get("thoughtSignature"))
        signed = {"thoughtSignature": signature} if signature else {}
        text, call = part.get("text"), part.get("functionCall")
        if call is None and text is not None and (text != "" or not _payload(part)):
            kind = Reasoning if part.get("thought") else Text
            if signed:
                reply.write(reply.open(kind, signed), text)
                reply.active()
                self._run = None
            elif string(text):
                if self._run is None or self._run.kind is not kind:
                    self._run = reply.open(kind)
                reply.write(self._run, text)
            return
        if call is not None:
            call_id = string(call.get("id"))
            # The key marks a call that came with an id, and so must go back with one.
            block = reply.open(ToolCall, {**signed, "functionCall": {}} if call_id else signed)
            reply.call(block, call_id, string(call.get("name")), mapping(call.get("args")))
        elif image := _image(part):
            label = {"inlineData": {"mimeType": part["inlineData"]["mimeType"]}}
            reply.open(Image, signed | label).data = image
            reply.active()
        elif _payload(part):
            reply.open(Opaque, present(part))
            reply.active()
        elif signed:
            self._part({**part, "text": ""})
        else:
            return
        self._run = None

    def _finish(self, reason: str, detail: str) -> None:
        if reason in _FAILURES:
            raise failure(_FAILURES[reason], reason, f"the reply ended in {reason}: {detail}")
        if reason != "FINISH_REASON_UNSPECIFIED":
            self.complete = True
            filtered = any(word in reason for word in _FILTERS)
            unusual = StopReason.CONTENT_FILTER if filtered else StopReason.OTHER
            self._reply.stop_reason = _STOPS.get(reason, unusual)


def _payload(part: Json) -> Json:
    return present(part, "text", "thought", "thoughtSignature")


def _image(part: Json) -> bytes | None:
    inline = mapping(part.get("inlineData"))
    if part.get("thought") or not string(inline.get("mimeType")).startswith("image/"):
        return None
    try:
        return base64.b64decode(string(inline.get("data")), validate=True)
    except ValueError:
        return None
