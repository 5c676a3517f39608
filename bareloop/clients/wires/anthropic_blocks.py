"""The parts of a message as Anthropic's content blocks."""

from collections.abc import Callable, Sequence

from attrs import evolve

from bareloop.clients.wires.data import Json, base64_of, present, to_bytes
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.media import is_text, text_of
from bareloop.conversation.messages import File, Image, Opaque, Part, Reasoning, Text, ToolCall

_DOCUMENT = {"type": "document", "citations": {"enabled": True}}


def uncited(data: bytes) -> bytes:
    """Encoded blocks whose documents ask for no citations. No JSON string has a bare quote."""
    return data.replace(to_bytes(_DOCUMENT)[:-1], b'{"type":"document"')


def trim_end(parts: list[Part]) -> None:
    """A request may not end in the model's whitespace."""
    while parts and isinstance(last := parts[-1], Text):
        if text := last.text.rstrip():
            parts[-1] = evolve(last, text=text)
            return
        parts.pop()


def is_signed(part: Part) -> bool:
    native = part.native or {} if isinstance(part, Reasoning) else {}
    return bool(native.get("signature") or native.get("data"))


def is_server_call(part: Part) -> bool:
    return isinstance(part, Opaque) and str(part.native.get("type")).endswith("_tool_use")


def link_of(part: Part) -> str | None:
    """The id that a server-side call shares with its result."""
    if not isinstance(part, Opaque):
        return None
    link = part.native.get("id" if is_server_call(part) else "tool_use_id")
    return link if isinstance(link, str) else None


def is_unsendable(part: Part) -> bool:
    if isinstance(part, Text):
        return not part.text.strip()
    return isinstance(part, Reasoning) and not is_signed(part)


def without(parts: Sequence[Part], unwanted: Callable[[Part], bool]) -> list[Part]:
    """Also without reasoning that the removal would join to more, which counts as altering it."""
    kept: list[Part] = []
    joined = False
    for part in parts:
        if unwanted(part):
            joined = bool(kept) and isinstance(kept[-1], Reasoning)
        elif not (joined := joined and isinstance(part, Reasoning)):
            kept.append(part)
    return kept


def blocks_of(parts: Sequence[Part]) -> list[Json]:
    return [_block(part) for part in parts if not is_unsendable(part)]


def _block(part: Part) -> Json:
    native = present(getattr(part, "native", None) or {}, "container")
    match part:
        case Text(text):
            # A document's number is its place in the request, which a compaction changes.
            cited = [each for each in native.pop("citations", ()) if "document_index" not in each]
            return present({"type": "text", "text": text, **native, "citations": cited or None})
        case Reasoning(text) if native.get("type") != "redacted_thinking":
            return {**native, "thinking": text}
        case ToolCall(call_id, name, arguments):
            call = {"id": call_id, "name": name, "input": parse_arguments(arguments)}
            return {"type": "tool_use", **call, **native}
        case Image():
            return {"type": "image", "source": _source(part)}
        case File():
            return present({**_DOCUMENT, "title": part.name or None, "source": _source(part)})
        case Opaque(block):
            return {key: value for key, value in block.items() if key != "container"}
    return native


def _source(part: Image | File) -> Json:
    if part.url is not None:
        return {"type": "url", "url": part.url}
    if isinstance(part, File) and is_text(part):
        return {"type": "text", "media_type": "text/plain", "data": text_of(part)}
    return {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
