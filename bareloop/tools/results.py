"""What a tool returned, as the model gets it."""

from bareloop.conversation.messages import Image, Text, ToolResult
from bareloop.tools.values import to_json


async def as_result(call_id: str, value: object, max_chars: int | None) -> ToolResult:
    if isinstance(value, ToolResult):
        return ToolResult(call_id, map(_as_part, value.parts), value.outcome)
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Text | Image) for item in items):
        return ToolResult(call_id, map(_as_part, items))
    return ToolResult(call_id, [] if value is None else [_as_part(value)])


def _as_part(value: object) -> str | Image:
    if isinstance(value, Text):
        value = value.text
    if isinstance(value, str | Image):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return to_json(value)
    except Exception:  # The tool has done its work, so an odd value must not make it a failure.
        return repr(value)
