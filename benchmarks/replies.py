"""The events of a reply on each wire, with the fields that the vendors really send."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.orders import MODEL, TOOL, words

#: What comes before the deltas, an event for each delta, and what comes after.
Events = tuple[list[bytes], list[bytes], list[bytes]]
Json = dict[str, Any]


def _event(data: Json, end: str = "\n") -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}{end}{end}".encode()


def chat_chunk(delta: Json | None, finish: str | None = None, serial: int = 0) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    # More than any request holds, or bareloop would warn that the server cuts prompts.
    usage = {"prompt_tokens": 400_000, "completion_tokens": 10, "total_tokens": 400_010}
    return _event(
        {
            "id": f"chatcmpl-{serial:029}",
            "object": "chat.completion.chunk",
            "created": 1750000000,
            "model": MODEL,
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
            "choices": [] if delta is None else [choice],
            "usage": usage if delta is None else None,
        }
    )


def _chat(count: int) -> Events:
    delta = functools.cache(lambda word: chat_chunk({"content": word}))
    return (
        [chat_chunk({"role": "assistant", "content": "", "refusal": None})],
        list(map(delta, words(count))),
        [chat_chunk({}, "stop"), chat_chunk(None), b"data: [DONE]\n\n"],
    )


def chat_calls(first: int, count: int) -> Iterator[bytes]:
    """A reply that calls the tool with n=first, n=first + 1 and so on."""
    chunk = functools.partial(chat_chunk, serial=first + 1)
    yield chunk({"role": "assistant", "content": None})
    for index, n in enumerate(range(first, first + count)):
        call = {"index": index, "id": f"call_{n:024}", "type": "function"}
        yield chunk({"tool_calls": [call | {"function": {"name": TOOL, "arguments": ""}}]})
        for piece in ('{"n":', f"{n}}}"):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield from (chunk({}, "tool_calls"), chunk(None), b"data: [DONE]\n\n")


def _responses(count: int) -> Events:
    text, item_id = "".join(words(count)), f"msg_{0:050}"
    place = {"item_id": item_id, "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "annotations": [], "text": text}
    item = {"id": item_id, "type": "message", "role": "assistant", "content": [part]}
    begun = {"id": f"resp_{0:050}", "model": MODEL, "status": "in_progress", "output": []}
    usage = {"input_tokens": 10, "output_tokens": count}
    done = begun | {"status": "completed", "output": [item], "usage": usage}
    steps: list[tuple[str, Json]] = [
        ("created", {"response": begun}),
        ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": word, "logprobs": []}) for word in words(count)),
        ("output_text.done", place | {"text": text}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": done}),
    ]
    events = [
        _event({"type": f"response.{kind}", "sequence_number": number, **fields})
        for number, (kind, fields) in enumerate(steps)
    ]
    return events[:3], events[3:-4], events[-4:]


def _anthropic(count: int) -> Events:
    usage = {"input_tokens": 10, "output_tokens": count}
    message = {"id": f"msg_{0:024}", "role": "assistant", "model": MODEL, "usage": usage}
    block = {"type": "text", "text": ""}
    steps: list[Json] = [
        {"type": "message_start", "message": message | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}}
            for w in words(count)
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    events = list(map(_event, steps))
    return events[:2], events[2:-3], events[-3:]


def _gemini(count: int) -> Events:
    def event(text: str, tokens: int, **ending: str) -> bytes:
        candidate = {"content": {"parts": [{"text": text}], "role": "model"}, "index": 0}
        usage = {
            "promptTokenCount": 10,
            "candidatesTokenCount": tokens,
            "totalTokenCount": 10 + tokens,
            "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 10}],
        }
        data = {"candidates": [candidate | ending], "usageMetadata": usage}
        return _event(data | {"modelVersion": MODEL, "responseId": f"{0:023}"}, "\r\n")

    deltas = [event(word, tokens) for tokens, word in enumerate(words(count), 1)]
    return [], deltas, [event("", count, finishReason="STOP")]


#: A reply of so many deltas, by wire.
TEXT: dict[str, Callable[[int], Events]] = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}
