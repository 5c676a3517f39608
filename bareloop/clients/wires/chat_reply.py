"""Replies from OpenAI's Chat Completions and its look-alikes."""

from collections.abc import Sized
from typing import Any

from bareloop.clients.limits import Kept
from bareloop.clients.wires.accumulator import CUT, Accumulator
from bareloop.clients.wires.blocks import Block, CallBlock
from bareloop.clients.wires.citations import from_openai, from_perplexity
from bareloop.clients.wires.data import (
    Json,
    any_mapping,
    any_objects,
    count,
    image_in,
    label,
    mapping,
    objects,
    present,
    string,
)
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure, is_error
from bareloop.conversation.messages import Image, Reasoning, StopReason, Text, Usage
from bareloop.errors import ApiErrorKind

_STOPS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn"), StopReason.END_TURN),
    **dict.fromkeys(("tool_calls", "tool_call", "function_call"), StopReason.TOOL_CALL),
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
# Each server has its names for the cache's counts, and gateways may pass on Anthropic's.
_CACHE_READS = (
    "cached_tokens",
    "num_cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
)
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
# Any other field of a call is the server's metadata.
_CALL_FIELDS = ("index", "id", "type", "function", "custom")
# These must go back on the message.
_MESSAGE_METADATA = ("extra_content", "reasoning_opaque")
# The fields of a delta that are read apart from `_read_other`, and gateways' copies of them.
_USUAL_FIELDS = {
    *("role", "content", "refusal", "tool_calls", "function_call", "reasoning_details"),
    *("provider_specific_fields", "thinking_blocks", "logprobs", "metadata"),
    *_REASONING_FIELDS,
    *_MESSAGE_METADATA,
}


class ChatDecoder(Decoder):
    """A reply has one text, one reasoning and any calls. A whole message is read as one delta."""

    def _start(self) -> None:
        self._text: Block | None = None
        self._thought: Block | None = None
        self._native: Json = {}
        self._details = _ReasoningDetails(self._reply.kept)
        self._calls = _ChatCalls(self._reply)
        self._with_pages: Json = {}
        self._images: set[Image] = set()
        self._has_choice = self._refused = False

    def _event(self, event: Json) -> None:
        usage = event.get("usage")
        choices = event.get("choices") or ()
        if not choices and is_error(event):
            raise error_in_reply(event)
        for choice in choices:
            if choice is None:
                continue
            if choice.get("index") not in (0, "0", None) and self._has_several(choices):
                self._reply.keep("choices", choice)
                continue
            if not self._has_choice:
                self._has_choice = True
                self._reply.model = label(event.get("model"))
            if choice.get("error"):
                raise error_in_reply(choice)
            delta = choice.get("delta")
            if delta is None:
                # The whole reply came as one event. After any delta, it would be a repeat.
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

    def _has_several(self, choices: Sized) -> bool:
        """If only one reply was asked for, a server's index may be the count of its events."""
        return len(choices) > 1 or count(self._extra_body, "n") > 1

    def _body(self, body: Any) -> None:
        choice, *others = objects(body["choices"])
        if not (choice.get("message") or choice.get("finish_reason") or choice.get("error")):
            raise ValueError("a choice has no message")
        self._event({**body, "choices": [present(choice, "delta")]})
        for other in others:
            self._reply.keep("choices", other)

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
                _merge(self._native, news)
                self._think("")
                self._reply.active()
        for name, value in delta.items():
            if value and name not in _USUAL_FIELDS:
                self._read_other(name, value)

    def _read_other(self, name: str, value: object) -> None:
        """A field that holds no object is some server's bookkeeping, and not output."""
        for each in any_objects(value if isinstance(value, list) else [value]):
            self._reply.active()
            if name == "annotations":
                self._reply.cite(from_openai(each, 0))
            elif name == "executed_tools":  # Groq's.
                call_id, finished = (
                    f"executed_{count(each, 'index')}",
                    each.get("output") is not None,
                )
                self._reply.server_tool(call_id, label(each.get("type")), finished=finished)
            elif name == "images":
                self._image_or_unknown(each)
            else:
                if name == "audio":
                    self._say(label(each.get("transcript")))
                self._reply.keep(name, each)

    def _image_or_unknown(self, part: Json) -> None:
        source = part.get("image_url")
        if not (image := image_in(any_mapping(source).get("url", source))):
            self._reply.keep(label(part.get("type")) or "content", part)
        elif image not in self._images:  # It may come both in `images` and in the content.
            self._images.add(image)
            self._reply.image(image)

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
            elif part.get("type") in ("text", None) or part.get("text"):
                self._say(string(part.get("text")))
            elif part.get("type") == "refusal":
                self._refused = True
                self._say(label(part.get("refusal")))
            else:
                self._image_or_unknown(part)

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


class _ReasoningDetails:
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
    cached = count(inputs, *_CACHE_READS) or count(usage, *_CACHE_READS)
    stored = count(inputs, *_CACHE_WRITES) or count(usage, *_CACHE_WRITES)
    rest = count(usage, "total_tokens") - read - written
    if cached + stored > read or (cached + stored == rest != reasoning):
        # A gateway may leave the cache out of the prompt's count, as Anthropic does.
        read += cached + stored
    elif rest > 0 and (rest == reasoning or not (reasoning or audio)):
        # Some servers count reasoning only in the total. Others count audio there.
        written += rest
    return Usage(read, written, cached, stored, reasoning_tokens=reasoning)


class _ChatCalls:
    """Finds the call that each piece in a stream belongs to.

    Servers omit indexes and ids, reuse them, and change them in the middle of a call.
    """

    def __init__(self, reply: Accumulator) -> None:
        self._reply = reply
        self._by_index: dict[int, CallBlock] = {}
        self._by_id: dict[str, CallBlock] = {}
        self._latest: CallBlock | None = None

    def add(self, pieces: list[Json]) -> None:
        """Take the pieces in one event."""
        known = len(self._reply.blocks)
        for piece in pieces:
            function = mapping(piece.get("function"))
            if len(piece) == 2 and len(function) == 1 and type(piece.get("index")) is int:
                # Nearly every piece is only more arguments for the latest call.
                block = self._by_index.get(piece["index"])
                if block and block is self._latest and "arguments" in function:
                    self._reply.call(block, arguments=function["arguments"])
                    continue
            call_id, name = _id(piece.get("id")), string(function.get("name"))
            index, arguments = _index(piece.get("index")), function.get("arguments")
            metadata = {
                key: value for key, value in piece.items() if value and key not in _CALL_FIELDS
            }
            if not (call_id or name or arguments or metadata):
                continue
            block = self._find(index, call_id, name, arguments)
            if block is None or self._is_another(block, index, call_id, name, arguments):
                block = self._reply.open_call()
            elif name and _is_told_anew(block, arguments):
                # Alike calls side by side in one event are meant; in two, one may be an echo.
                block = self._reply.open_call(follows=block if block.place < known else None)
            self._latest = block
            if index is not None:
                self._by_index[index] = block
            if call_id:
                self._by_id[call_id] = block
            self._reply.call(block, call_id, name, arguments)
            if metadata:
                self._reply.kept.add(metadata, block.native or ())
                block.native = _merge(block.native or {}, metadata)
                self._reply.active()

    def _find(self, index: int | None, call_id: str, name: str, arguments: Any) -> CallBlock | None:
        latest = self._latest
        if index is None:
            return self._by_id.get(call_id, latest)
        if index in self._by_index:
            there = self._by_index[index]
            return there if call_id == there.given_id else self._by_id.get(call_id, there)
        # A new index begins a call, unless the server counts the pieces.
        block = self._by_id.get(call_id) if call_id else None if name else latest
        if block is None or block.arguments.is_whole() or (name and not arguments):
            return None
        return None if _begins(arguments) and (name or block.arguments.pieces) else block

    def _is_another(
        self, block: CallBlock, index: int | None, call_id: str, name: str, arguments: Any
    ) -> bool:
        if not (name or call_id):
            return False
        written, tools = block.arguments, self._reply.tools
        other_id = call_id and block.given_id and call_id != block.given_id
        may_grow = block.name and not block.started and not (other_id and block.name in tools)
        if name and may_grow and self._reply.continues(block.name, name):
            return False
        if other_id:
            if written.pieces and not written.is_whole() and name in ("", block.name):
                # A new id on each piece, unless this one starts afresh.
                grown = written.is_start_of(str(arguments)) and [arguments] != written.pieces
                goes_on = grown or not _begins(arguments)
                return not (arguments and goes_on) and (bool(name) or index is None)
            if not written.pieces and call_id.startswith(block.given_id) and not arguments:
                return False
            return bool(name and block.name) or (index is None and bool(written.pieces))
        if not name or not block.name or name == block.name:
            return False
        return (
            (index is None and not call_id)
            or written.is_whole()
            or {name, block.name} <= tools.keys()
        )


def _is_told_anew(block: CallBlock, arguments: Any) -> bool:
    return bool(block.name) and (not arguments or _begins(arguments)) and block.arguments.is_whole()


def _begins(arguments: Any) -> bool:
    return isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")


def _id(value: object) -> str:
    return str(value) if type(value) in (str, int) else ""


def _index(value: object) -> int | None:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    # Huge integers could share one hash, and so slow every lookup.
    return int(value) if isinstance(value, int | float) and abs(value) < 2**64 else None


def _merge(known: Json, news: Json) -> Json:
    """Add metadata that comes in pieces."""
    for name, value in news.items():
        if isinstance(value, dict) and isinstance(known.get(name), dict):
            _merge(known[name], value)
        elif value or name not in known:
            known[name] = value
    return known
