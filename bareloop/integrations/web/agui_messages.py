"""AG-UI's messages: reading the input of a run, and writing the stored conversation."""

from collections.abc import Iterator

from bareloop import File, Image, Message, Role, Text, ToolResult
from bareloop.integrations.web.chat import Exchange, answer_id, digest, message_id
from bareloop.integrations.web.content import (
    Json,
    attachment,
    checked_prompt,
    encoded,
    objects,
    present,
)
from bareloop.integrations.web.wording import Refused, failure_of


def read_prompt(content: object) -> Message:
    if isinstance(content, str):
        return checked_prompt([content])
    return checked_prompt(map(_read_part, objects(content, "A content that is not a string")))


def _read_part(part: Json) -> str | Image | File:
    metadata = part.get("metadata")
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "document" as kind, "source": {"type": how, "value": str(value)}}:
            return attachment(f"data:;base64,{value}" if how == "data" else value, kind, name)
    raise Refused(400, "A user message may hold text, images and documents, each with its value.")


def step_id(turn_id: str, step: int) -> str:
    return f"{answer_id(turn_id)}-{step}"


def result_fields(turn_id: str, result: ToolResult, *, verbatim: bool) -> tuple[str, str]:
    """The id and the content of a result's message."""
    content = failure_of(result, verbatim=verbatim) or result.text
    return f"result-{digest(turn_id, result.call_id)}", content


def agui_messages(exchange: Exchange, steps: int | None, *, tool_errors: bool) -> Iterator[Json]:
    """A prompt and its answer, or the first `steps` replies of that."""
    content = _content(exchange.prompt)
    yield {"id": message_id(exchange.turn_id), "role": "user", "content": content}
    step = 0
    for entry, calls in exchange.steps:
        id = step_id(exchange.turn_id, step)
        if entry.role is Role.USER:
            yield {"id": f"{id}-{digest(entry.text)}", "role": "user", "content": entry.text}
            continue
        if step == steps:
            return
        step += 1
        if entry.reasoning:
            yield {"id": f"{id}-reasoning", "role": "reasoning", "content": entry.reasoning}
        written = [
            {
                "id": each.call.id,
                "type": "function",
                "function": {"name": each.call.name, "arguments": each.call.arguments},
            }
            for each in calls.values()
        ]
        yield present(
            id=id, role="assistant", content=entry.text or None, toolCalls=written or None
        )
        for each in calls.values():
            if each.result is not None:
                verbatim = tool_errors or each.external
                id, text = result_fields(exchange.turn_id, each.result, verbatim=verbatim)
                yield {"id": id, "role": "tool", "toolCallId": each.call.id, "content": text}


def _content(prompt: Message) -> str | list[Json]:
    match prompt.parts:
        case [Text(text)]:
            return text
    return [_part(each) for each in prompt.parts if isinstance(each, Text | Image | File)]


def _part(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    how, value = ("url", part.url) if part.url else ("data", encoded(part))
    source = present(type=how, value=value, mimeType=part.media_type)
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return present(type="document", source=source, metadata=part.name and {"filename": part.name})
