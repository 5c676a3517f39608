"""What every strict provider demands of a history.

This is a second opinion on the rules of a history, so it shares no code with it.
"""

import json
import re
from collections.abc import Sequence
from typing import NoReturn

from bareloop import File, Image, Message, Opaque, Role, Text, ToolCall, ToolResult
from bareloop.testing.script import ScriptError

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ScriptError(problem)


def check_history(messages: Sequence[Message]) -> None:
    """Raise a `ScriptError` that names the first rule broken."""
    require(messages and messages[0].role is Role.USER, "the first message must be the user's")
    seen: set[str] = set()
    asked: list[str] = []
    for message in messages:
        _check_results(asked, message.tool_results)
        _check_content(message)
        for call in message.tool_calls:
            require(message.role is Role.ASSISTANT, "only the assistant may make a call")
            require(call.id not in seen, f"the call id {call.id!r} is repeated")
            seen.add(call.id)
            _check_call(call)
        asked = [call.id for call in message.tool_calls]
    _check_results(asked, ())


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ScriptError("some text is not valid Unicode") from None


def _check_results(asked: list[str], results: Sequence[ToolResult]) -> None:
    answered = [result.call_id for result in results]
    if answered == asked:
        return
    for call_id in answered:
        require(call_id in asked, f"the result for {call_id!r} has no call right before it")
    for call_id in asked:
        count = answered.count(call_id)
        require(count == 1, f"the call {call_id!r} has {count} results right after it, not one")
    raise ScriptError(f"the results {answered} are not in the order of their calls")


def _check_content(message: Message) -> None:
    said = False
    for part in message.parts:
        for each in part.parts if isinstance(part, ToolResult) else [part]:
            if isinstance(each, Text):
                check_unicode(each.text)
                # Providers themselves put signatures on empty text.
                require(each.text.strip() or each.native, f"a {message.role} text block is blank")
            elif isinstance(each, File):
                _check_file(each)
        said |= isinstance(part, Image | File | Opaque | ToolCall | ToolResult)
    require(said or message.text.strip(), f"a {message.role} message is blank")


def _check_file(file: File) -> None:
    require(file.url or file.data, "a file is empty")
    if file.media_type == "text/plain":
        is_text = file.data.decode(errors="replace").encode() == file.data
        require(is_text, "a file is neither a PDF nor UTF-8 text")


def _check_call(call: ToolCall) -> None:
    require(call.id, "a call id is empty")
    require(NAME.fullmatch(call.name), f"the tool name {call.name!r} does not match {NAME.pattern}")
    try:
        arguments = json.loads(call.arguments, parse_constant=not_json)
    except (ValueError, TypeError, RecursionError):
        arguments = None
    require(isinstance(arguments, dict), f"the arguments of {call.id!r} are not a JSON object")
    check_unicode(json.dumps(arguments, ensure_ascii=False))


def not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
