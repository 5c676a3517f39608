"""Replies from Gemini's generateContent. Each event is a response that holds the new parts."""

import re
from itertools import accumulate, islice
from typing import Any

from bareloop.clients.wires.accumulator import Accumulator
from bareloop.clients.wires.blocks import Block, CallBlock
from bareloop.clients.wires.citations import MAX_CITATIONS, Grounding
from bareloop.clients.wires.data import (
    Json,
    any_mapping,
    count,
    image_in,
    label,
    objects,
    present,
    string,
)
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure
from bareloop.conversation.messages import (
    Image,
    Opaque,
    Reasoning,
    StopReason,
    Text,
    Usage,
)
from bareloop.conversation.text import MAX_JSON_DEPTH
from bareloop.errors import ApiErrorKind

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED", "SPII", "MODEL_ARMOR", "LANGUAGE")
_REPORT_EVERY = 16
_MAX_CONTINUATIONS = 32
_STEP = re.compile(r"""\[(\d+)\]|\.([^.\[]+)|\['([^']*)'\]|\["([^"]*)"\]""")  # Of a JSON path.
_Path = tuple[str | int, ...]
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
    """A long reply may take several responses, each of which has its own usage and sources."""

    def _start(self) -> None:
        self._run: Block | None = None  # Unsigned text, which more of the same kind may join.
        self._usage: Json = {}
        self._reports = 0
        self._is_continued = False
        self._calls = _GeminiCalls(self._reply)
        self._server_call = ""
        self._grounding = Grounding()
        self._tokens: set[str] = set()
        self._began = 0  # Where this response's text begins in the reply's.

    def _event(self, event: Json) -> None:
        if not self._reply.model:
            self._reply.model = label(event.get("modelVersion"))
        if candidates := event.get("candidates"):
            candidate, *others = candidates
            for other in others:
                self._reply.keep("candidates", other)
            if "groundingMetadata" in candidate or "citationMetadata" in candidate:
                self._ground(candidate)
            if content := candidate.get("content"):
                for part in content.get("parts") or ():
                    self._part(part)
            if reason := candidate.get("finishReason"):
                self._finish(label(reason), candidate)
        elif label(any_mapping(event.get("promptFeedback")).get("blockReason")):
            self.complete = True
            self._reply.stop_reason = StopReason.CONTENT_FILTER
        usage = any_mapping(event.get("usageMetadata"))
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:
            self._usage = usage
            self._reports += 1
            # Every event has a count, and passing each on would cost as much as its text.
            if self._reports < _REPORT_EVERY or not self._reports % _REPORT_EVERY or self.complete:
                self._count()

    def resume(self) -> Json:
        self._usage, self._is_continued = {}, True
        return super().resume()

    def _end(self) -> None:
        self._calls.close()
        self._cite()
        self._count()

    def _count(self) -> None:
        if usage := self._usage:
            prompt = count(usage, "promptTokenCount")
            if not self._is_continued:  # A later response's prompt holds the reply so far.
                self._reply.context_tokens = prompt
            given = prompt + count(usage, "toolUsePromptTokenCount")
            thought = count(usage, "thoughtsTokenCount")
            written = count(usage, "candidatesTokenCount") + thought
            cached = count(usage, "cachedContentTokenCount")
            self._reply.count(Usage(given, written, cached, reasoning_tokens=thought))

    def _ground(self, candidate: Json) -> None:
        is_first = self._reply.length() == self._began
        parts = objects(any_mapping(candidate.get("content")).get("parts")) if is_first else []
        sizes = (0 if p.get("thought") else len(label(p.get("text")).encode()) for p in parts)
        self._grounding.add(candidate, [0, *accumulate(sizes)])
        self._reply.active()

    def _cite(self) -> None:
        """Pass on the sources of a response that has ended."""
        if self._grounding:
            texts = ("".join(b.pieces) for b in self._reply.blocks if b.kind is Text)
            found = self._grounding.citations("".join(texts)[self._began :], self._began)
            for citation in islice(found, MAX_CITATIONS):
                self._reply.cite(citation)
        self._grounding, self._began = Grounding(), self._reply.length()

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
            self._calls.add(call, signature)
        elif image := _image(part):
            kept = {"inlineData": {"mimeType": part["inlineData"]["mimeType"]}}
            reply.image(image, signed | kept)
        elif _payload(part):
            reply.kept.add(part)
            reply.open(Opaque, present(part))
            reply.active()
            self._server_tool(part)
        elif signed:
            self._part({**part, "text": ""})
        else:
            return
        self._run = None

    def _server_tool(self, part: Json) -> None:
        for field in ("executableCode", "codeExecutionResult", "toolCall", "toolResponse"):
            fields = any_mapping(part.get(field))
            if not fields.keys() & {"id", "toolType", "language", "outcome"}:
                continue
            finished = field in ("codeExecutionResult", "toolResponse")
            if not (finished and self._server_call):  # Without ids, a result is the last call's.
                self._server_call = f"server_{len(self._reply.blocks)}"
            name = label(fields.get("toolType")).lower() or "code_execution"
            call_id = label(fields.get("id")) or self._server_call
            self._reply.server_tool(call_id, name, finished=finished)

    def _finish(self, reason: str, candidate: Json) -> None:
        if reason in _FAILURES:
            detail = label(candidate.get("finishMessage"))
            raise failure(_FAILURES[reason], reason, f"the reply ended in {reason}: {detail}")
        token = label(candidate.get("continuationToken")) if reason == "CONTINUATION" else ""
        # A token that comes again would only bring the same output again.
        if token and token not in self._tokens and len(self._tokens) < _MAX_CONTINUATIONS:
            self._tokens.add(token)
            self.continuation = {"continuationToken": token}
            self._cite()
        if reason != "FINISH_REASON_UNSPECIFIED":
            self.complete = True
            filtered = any(word in reason for word in _FILTERS)
            unusual = StopReason.CONTENT_FILTER if filtered else StopReason.OTHER
            self._reply.stop_reason = _STOPS.get(reason, unusual)


def _payload(part: Json) -> Json:
    return present(part, "text", "thought", "thoughtSignature")


def _image(part: Json) -> Image | None:
    inline = any_mapping(part.get("inlineData"))
    is_image = string(inline.get("mimeType")).startswith("image/")
    return image_in(inline.get("data")) if is_image and not part.get("thought") else None


class _GeminiCalls:
    """Calls come whole, come again, or are streamed as values at JSON paths."""

    def __init__(self, reply: Accumulator) -> None:
        self._reply = reply
        self._known: dict[str, CallBlock] = {}  # By id or by signature.
        self._open: CallBlock | None = None
        self._values: dict[_Path, list[Any]] = {}

    def add(self, call: Json, signature: str) -> None:
        call_id, name = string(call.get("id")), string(call.get("name"))
        block = self._open
        if block is None or name not in ("", block.name) or call_id not in ("", block.given_id):
            self.close()
            # Two equal calls without ids are both meant, unless they have the same signature.
            key = call_id or signature
            block = self._open = self._reply.open_call({}, follows=self._known.get(key))
            if key:
                self._known[key] = block
        # The second key marks a call that came with an id, and so must go back with one.
        news = {"thoughtSignature": signature} if signature else {}
        block.native = {**(block.native or {}), **news, **({"functionCall": {}} if call_id else {})}
        self._reply.call(block, call_id, name, call.get("args") or None)
        for piece in objects(call.get("partialArgs")):
            fields = ("stringValue", "numberValue", "boolValue")
            value = next((piece[field] for field in fields if field in piece), None)
            if (path := _path(piece["jsonPath"])) not in self._values:
                self._reply.kept.add(path)  # Each step of it may become an object.
            if isinstance(value, dict | list):
                self._reply.kept.add(value)
            self._values.setdefault(path, []).append(value)
            self._reply.active()
        if not call.get("willContinue"):
            self.close()

    def close(self) -> None:
        if block := self._open:
            arguments: Json = {}
            for path, pieces in self._values.items():
                _put(arguments, path, "".join(pieces) if isinstance(pieces[0], str) else pieces[-1])
            if arguments or not block.arguments.pieces:
                self._reply.call(block, arguments=arguments)
            self._reply.pass_on(block, moved_on=not block.given_id)
        self._open, self._values = None, {}


def _path(text: str) -> _Path:
    steps = [step.groups("") for step in islice(_STEP.finditer(text), MAX_JSON_DEPTH + 1)]
    if not 0 < len(steps) <= MAX_JSON_DEPTH:
        raise ValueError("an argument has no usable jsonPath")
    return tuple(int(index) if index else "".join(names) for index, *names in steps)


def _put(target: Any, path: _Path, value: Any) -> None:
    for step, following in zip(path, [*path[1:], None], strict=True):
        new = value if following is None else [] if isinstance(following, int) else {}
        if isinstance(target, dict):
            target.setdefault(str(step), new)
        elif step == len(target):
            target.append(new)
        target = target[step]
