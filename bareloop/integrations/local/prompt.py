"""A request as plain chat messages, and a grammar that holds the reply to what was asked for.

Tools need nothing of the model or its chat template. They are described in the system message,
and a call is a whole reply: `[{"name": "weather", "arguments": {"city": "Lima"}}]`. No other
reply may begin with a bracket, so the first character tells the two apart.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bareloop import File, Image, Message, Outcome, Part, Request, Role, Text, ToolSpec

CALL_START = "["
CALL_END = "}]"
ANSWER_END = "\n"
MAX_CALLS = 16

# Left alone, a small model talks until it has gone wrong, and on a CPU that is a long wait.
_DEFAULT_SYSTEM = "You are a helpful AI assistant. Answer in a few sentences."
_HOW_TO_CALL = (
    'To use a tool, reply with only [{"name": "tool name", "arguments": {...}}]. '
    "If you need no tool, answer directly. The first exchange, with a clock, is only an example."
)
# The smallest models never choose to call a tool until they have seen it done.
_EXAMPLE = [
    ("user", "What time is it in Tokyo?"),
    ("assistant", '[{"name": "clock", "arguments": {"place": "Tokyo"}}]'),
    ("user", "The tool clock returned: 9:40"),
    ("assistant", "It is 9:40 in Tokyo."),
]
_NO_IMAGE = "[an image, which you cannot see]"

# Not "{" or "<" either: a model that starts its own style of call is steered into ours.
_TEXT = r"/[^\[{<\s](.|\n)*/"
# Free whitespace is something for a small model to get lost in.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # Keywords that cannot be enforced are left to the tool's own checks.
}


def call_head(name: str) -> str:
    return f'[{{"name": {_json(name)}, "arguments": '


def callable_tools(request: Request) -> Sequence[ToolSpec]:
    choice = request.tool_choice
    if isinstance(choice, ToolSpec):
        return [choice]
    if choice == "none" or (choice == "auto" and _is_stuck(request.messages)):
        return []
    return request.tools


def _is_stuck(messages: Sequence[Message]) -> bool:
    """Whether the calls since the user last spoke are going nowhere. Small models never notice."""
    seen: Counter[object] = Counter()
    for index in range(len(messages) - 1, 0, -2):
        if messages[index].role is not Role.TOOL:
            break
        calls, results = messages[index - 1].tool_calls, messages[index].tool_results
        for call, result in zip(calls, results, strict=False):
            arguments = call.arguments if result.outcome is Outcome.OK else None
            seen[call.name, arguments, result.text] += 1
    return seen.total() >= MAX_CALLS or any(count > 1 for count in seen.values())


def grammar(request: Request, tools: Sequence[ToolSpec]) -> str | None:
    """In the Lark dialect of llguidance, or None if the reply is free."""
    if not tools and request.output_schema is None:
        return None
    rules = {}
    for index, tool in enumerate(tools):
        head, arguments = _json(call_head(tool.name)), _schema(tool.parameters)
        rules[f"call{index}"] = f'{head} args{index} "{CALL_END}"\nargs{index}: {arguments}'
    may_answer = not tools or request.tool_choice == "auto"
    if may_answer and request.output_schema is not None:
        # Without a literal to end on, the engine lets a stray token follow the JSON.
        rules["answer"] = f"value {_json(ANSWER_END)}\nvalue: {_schema(request.output_schema)}"
    elif may_answer:
        rules["answer"] = _TEXT
    return "\n".join([f"start: {' | '.join(rules)}", *(f"{k}: {v}" for k, v in rules.items())])


def _schema(schema: dict[str, Any]) -> str:
    return "%json " + _json({"type": "object", **schema, "x-guidance": _JSON_STYLE})


def chat(request: Request, tools: Sequence[ToolSpec]) -> list[dict[str, str]]:
    """Only the three roles that every template knows, and never one of them twice in a row."""
    entries = [("system", _system(request, tools)), *(_EXAMPLE if tools else [])]
    names: dict[str, str] = {}
    for message in request.messages:
        role = "assistant" if message.role is Role.ASSISTANT else "user"
        if any(isinstance(part, Image | File) for part in message.parts):
            entries += [(role, _as_text(part)) for part in message.parts]
        else:
            entries.append((role, message.text))
        for call in message.tool_calls:
            names[call.id] = call.name
            entries.append((role, call_head(call.name) + call.arguments + CALL_END))
        for result in message.tool_results:
            verb = "returned" if result.outcome is Outcome.OK else "failed"
            text = "\n".join(map(_as_text, result.parts))
            entries.append((role, f"The tool {names.get(result.call_id)} {verb}: {text}"))

    merged: list[dict[str, str]] = []
    for role, text in entries:
        if text and merged and merged[-1]["role"] == role:
            merged[-1]["content"] += "\n\n" + text
        elif text:
            merged.append({"role": role, "content": text})
    return merged


def is_readable(file: File) -> bool:
    return file.media_type == "text/plain"


def _as_text(part: Part) -> str:
    match part:
        case Text(text):
            return text
        case Image():
            return _NO_IMAGE
        case File(data, name):
            named = f" {_json(name)}" if name else ""
            if not is_readable(part):
                return f"[a PDF file{named}, which you cannot read]"
            return f"The file{named} says:\n{data.decode('utf-8-sig', 'replace')}"
    return ""


def _system(request: Request, tools: Sequence[ToolSpec]) -> str:
    sections = [request.system]
    if tools:
        lines = [
            f"- {tool.name}: {tool.description} Arguments: {_json(tool.parameters)}"
            for tool in tools
        ]
        sections += ["You have these tools:\n" + "\n".join(lines), _HOW_TO_CALL]
    if request.output_schema is not None:
        sections.append(f"Give your answer as JSON of this schema: {_json(request.output_schema)}")
    return "\n\n".join(filter(None, sections)) or _DEFAULT_SYSTEM


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
