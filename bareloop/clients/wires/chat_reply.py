"""Replies from OpenAI's Chat Completions and its look-alikes."""

from typing import Any

from bareloop.clients.limits import Kept
from bareloop.clients.wires.accumulator import CUT
from bareloop.clients.wires.blocks import Block
from bareloop.clients.wires.chat_calls import ChatCalls, merge
from bareloop.clients.wires.citations import from_openai, from_perplexity
from bareloop.clients.wires.data import (
    Json,
    any_mapping,
    any_objects,
    count,
    label,
    mapping,
    objects,
    present,
    string,
)
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure, is_error
from bareloop.conversation.messages import Reasoning, StopReason, Text, Usage
from bareloop.errors import ApiErrorKind

_STOPS = {
    **dict.fromkeys(
        ("stop", "eos", "eos_token", "end_turn", "tool_calls", "tool_call", "function_call"),
        StopReason.END_TURN,
    ),
    **dict.fromkeys(
        ("length", "max_tokens", "model_length", "model_context_window_exceeded"),
        StopReason.MAX_TOKENS,
    ),
    "stop_sequence": StopReason.STOP_SEQUENCE,
    "content_filter": StopReason.CONTENT_FILTER,
    "sensitive": StopReason.CONTENT_FILTER,
    "refusal": StopReason.REFUSAL,
}
_FAILURES = {
    "malformed_function_call": ApiErrorKind.MALFORMED,
    "function_call_filter: malformed_function_call": ApiErrorKind.MALFORMED,
    "error": ApiErrorKind.SERVER,
    "abort": ApiErrorKind.SERVER,
    "network_error": ApiErrorKind.SERVER,
    "insufficient_system_resource": ApiErrorKind.RATE_LIMIT,
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
# What must go back on the message, and what comes beside the answer.
_MESSAGE_METADATA = ("extra_content", "reasoning_opaque")
_ASIDES = ("executed_tools", "annotations", "images")


class ChatDecoder(Decoder):
    def _start(self) -> None:
        self._text: Block | None = None
        self._thought: Block | None = None
        self._native: Json = {}
        self._details = _Details(self._reply.kept)
        self._calls = ChatCalls(self._reply)
        self._with_pages: Json = {}
        self._has_choice = self._refused = False

    def _event(self, event: Json) -> None:
        usage = event.get("usage")
        choices = event.get("choices") or ()
        if not choices and is_error(event):
            raise error_in_reply(event)
        for choice in choices:
            if choice is None or (len(choices) > 1 and choice.get("index") not in (0, "0", None)):
                continue
            if not self._has_choice:
                self._has_choice = True
                self._reply.model = label(event.get("model"))
            if choice.get("error"):
                raise error_in_reply(choice)
            delta = choice.get("delta")
            if delta is None:
                # A whole reply, sent as one event. Beside a delta it would be a repeat.
                if not self._reply.blocks:
                    self._message(mapping(choice.get("message")))
            elif not delta:
                pass
            elif self._text and len(delta) == 1 and type(text := delta.get("content")) is str:
                self._reply.write(self._text, text)
            elif len(delta) == 1 and type(calls := delta.get("tool_calls")) is list:
                self._calls.add(objects(calls))
            else:
                self._delta(mapping(delta))
            if reason := choice.get("finish_reason"):
                self._finish(label(reason).lower(), label(choice.get("native_finish_reason")))
                self._reply.model = label(event.get("model")) or self._reply.model
                self._with_pages = event
            usage = usage or choice.get("usage")
        if "x_groq" in event and not usage:
            if (groq := any_mapping(event["x_groq"])).get("error"):
                raise error_in_reply(groq)
            usage = groq.get("usage")
        if usage:
            self._reply.count(openai_usage(usage, "prompt_tokens", "completion_tokens"))

    def _body(self, body: Any) -> None:
        choice = objects(body["choices"])[0]
        if not (choice.get("message") or choice.get("finish_reason") or choice.get("error")):
            raise ValueError("a choice has no message")
        self._event({**body, "choices": [present(choice, "delta")]})

    def _sentinel(self) -> None:
        self.done = True
        self.complete = self._has_choice

    def _message(self, message: Json) -> None:
        calls = [{**call, "index": n} for n, call in enumerate(objects(message.get("tool_calls")))]
        self._details.merging = False
        self._delta({**message, "tool_calls": calls})

    def _delta(self, delta: Json) -> None:
        for field in _REASONING_FIELDS:
            if (text := delta.get(field)) and isinstance(text, str):
                self._native.setdefault("field", field)
                self._think(text)
                break  # Any other holds the same text.
        for detail in any_objects(delta.get("reasoning_details")):
            text = self._details.add(detail)
            self._think("" if "field" in self._native else text)
            if detail.get("signature") or detail.get("data"):
                self._reply.active()

        content = delta.get("content")
        if isinstance(content, list):
            self._content_parts(content)
        elif content is not None:
            self._say(content)
        if (refusal := delta.get("refusal")) and isinstance(refusal, str):
            self._refused = True
            self._say(refusal)

        if calls := delta.get("tool_calls"):
            self._calls.add([calls] if isinstance(calls, dict) else objects(calls))
        elif legacy := delta.get("function_call"):
            self._calls.add([{"function": legacy}])

        for name in _MESSAGE_METADATA:
            if delta.get(name):
                self._reply.kept.add(news := {name: delta[name]}, self._native)
                merge(self._native, news)
                self._think("")
                self._reply.active()
        if any(map(delta.get, _ASIDES)):
            self._asides(delta)

    def _asides(self, delta: Json) -> None:
        self._reply.active()
        for annotation in any_objects(delta.get("annotations")):
            self._reply.cite(from_openai(annotation, 0))
        for run in any_objects(delta.get("executed_tools")):  # Groq's.
            call_id, finished = f"executed_{count(run, 'index')}", run.get("output") is not None
            self._reply.server_tool(call_id, label(run.get("type")), finished=finished)

    def _content_parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part.get("type") == "thinking":
                self._native["field"] = "content"
                inner = part.get("thinking")
                for each in [{"text": inner}] if isinstance(inner, str) else any_objects(inner):
                    self._think(label(each.get("text")))
                if signature := label(part.get("signature")):
                    self._native["signature"] = signature
                    self._think("")
                    self._reply.active()
            else:
                self._say(string(part.get("text")))

    def _say(self, text: str) -> None:
        if string(text):
            self._text = self._text or self._reply.open(Text)
            self._reply.write(self._text, text)

    def _think(self, text: str) -> None:
        self._thought = self._thought or self._reply.open(Reasoning, first=True)
        self._reply.write(self._thought, text)

    def _finish(self, reason: str, native_reason: str) -> None:
        reason = native_reason.lower() if native_reason.lower() in _FAILURES else reason
        if reason in _FAILURES:
            raise failure(_FAILURES[reason], reason, f"the server ended the reply with {reason!r}")
        self.complete = True
        if self._reply.stop_reason not in CUT:
            self._reply.stop_reason = _STOPS.get(reason, StopReason.OTHER)

    def _end(self) -> None:
        if self._refused and self._reply.stop_reason is StopReason.END_TURN:
            self._reply.stop_reason = StopReason.REFUSAL
        if self._text and self._with_pages.keys() & {"citations", "search_results"}:
            for citation in from_perplexity(self._with_pages, "".join(self._text.pieces)):
                self._reply.cite(citation)
        if self._thought:
            if details := self._details.merged():
                self._native["reasoning_details"] = details
            self._thought.native = self._native


class _Details:
    """`reasoning_details`, put back together from their streamed pieces."""

    def __init__(self, kept: Kept) -> None:
        self.merging = True
        self._kept = kept
        self._all: list[tuple[Json, dict[str, list[str]]]] = []
        self._open: dict[object, tuple[Json, dict[str, list[str]]]] = {}

    def add(self, piece: Json) -> str:
        """Returns the piece's visible text."""
        key = (label(piece.get("type")), count(piece, "index"))
        texts = {name: label(piece[name]) for name in ("text", "summary") if name in piece}
        entry = self._open.get(key) if self.merging and not piece.get("data") else None
        if entry is not None:
            ids = {id for id in (entry[0].get("id"), piece.get("id")) if id and isinstance(id, str)}
            if len(ids) > 1 or (entry[0].get("signature") and any(texts.values())):
                entry = None
        if entry is None:
            entry = self._open[key] = (dict(piece), {})
            self._all.append(entry)
            self._kept.add([key, *entry])
        else:
            self._kept.add({name: value for name, value in piece.items() if value}, entry[0])
        fields, pieces = entry
        fields.update({name: value for name, value in piece.items() if value})
        for name, text in texts.items():
            pieces.setdefault(name, []).append(text)
        return "".join(texts.values())

    def merged(self) -> list[Json]:
        whole = (
            fields | {name: "".join(each) for name, each in pieces.items()}
            for fields, pieces in self._all
        )
        return [detail for detail in whole if not _lacks_signature(detail)]


def _lacks_signature(detail: Json) -> bool:
    from_claude = label(detail.get("format")).startswith("anthropic")
    return from_claude and not (detail.get("signature") or detail.get("data"))


def openai_usage(usage: object, prompt: str, completion: str) -> Usage | None:
    """Both OpenAI protocols count alike, under different names."""
    if not isinstance(usage, dict):
        return None
    inputs = usage.get(f"{prompt}_details") or usage.get("prompt_token_details")  # Mistral's.
    outputs = usage.get(f"{completion}_details")
    read, written = count(usage, prompt), count(usage, completion)
    reasoning = count(outputs, "reasoning_tokens") or count(usage, "reasoning_tokens")
    audio = count(inputs, "audio_tokens") or usage.get("prompt_audio_seconds")
    # Some servers count reasoning only in the total. Others count audio there.
    rest = count(usage, "total_tokens") - read - written
    if rest > 0 and (rest == reasoning or not (reasoning or audio)):
        written += rest
    cached = count(inputs, "cached_tokens") or count(
        usage, "cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"
    )
    stored = count(inputs, "cache_write_tokens")
    return Usage(read, written, cached, stored, reasoning_tokens=reasoning)
