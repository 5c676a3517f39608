"""Replies that end as if all were well, though they neither answer nor call."""

import re
from collections.abc import Collection
from typing import Any

from bareloop.conversation.messages import Image, StopReason
from bareloop.conversation.text import parse_json, shorten
from bareloop.conversation.thinking import without_reasoning
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.protocols import Reply, Request

# A longer text is taken for an answer unread, so as not to hold up other tasks.
_LONGEST = 200_000
_SEARCHED = 30_000  # For markup, at the two ends of the answer.

# How open models begin a call. A server without the matching parser leaves it in the text.
_CALL = re.compile(
    r"""
      <(?:\w{1,10}:)?(?:tool_?calls?|function_?calls?|tool_use|tools)>
      \s*+(?:[{\[<]|[\w.-]++\s*+[<({]|\Z)
    | <(?:\w{1,10}:)?(?:function|invoke|tool_call)(?:=|\s++name=)["']?\w
    | <[|\uff5c](?:DSML[|\uff5c]\w|python_tag|tool[_▁]calls?(?:[_▁|]|>)|START_ACTION|action_start)
    | <start_function_call> | \[TOOL_(?:CALLS?|REQUEST)\]\s*+(?:[{\[]|[\w.-]++[{\[])
    | functools\[\s*+\{ | ✿FUNCTION✿
    | (?:<\|channel\|>\w{1,12}\s|assistant\w{0,12}\s|^)to=functions\.\w
    """,
    re.I | re.X,
)
_QUOTED = re.compile(r"(```|~~~).*?(?:\1|\Z)|`[^`\n]+`|^[ \t]*>[^\n]*", re.S | re.M)
_EXAMPLE = re.compile(
    r"(example|e\.g\.|for instance|such as|like (this|so)|looks? like|syntax|format|markup|would)"
    r"\b[^.!?\n]*[.]?\s*\Z",
    re.I,
)
_FENCED = re.compile(r"```\w*\n(.*)```", re.S)
_LAST_FENCE = re.compile(r"```(?:tool_code|tool_call)\n[^`]*```\Z")
_PYTHONIC = re.compile(r"\[?([\w-]+)\((?:\w+=.*|\{.*|)\)\]?", re.S)
_NAMES = ("name", "tool", "function", "tool_name")
_ARGUMENTS = {"arguments", "parameters", "args", "input"}


def is_final(reply: Reply) -> bool:
    """Whether it claims to end the turn well."""
    ended = reply.stop_reason in (StopReason.END_TURN, StopReason.TOOL_CALL)
    return ended and not reply.message.tool_calls


def non_answer(reply: Reply, request: Request) -> ApiError | None:
    """What is wrong with a final reply, if it is blank or is a call written out as text."""
    message = reply.message
    if len(text := message.text) > _LONGEST or any(isinstance(p, Image) for p in message.parts):
        return None
    answer = without_reasoning(text).strip()
    if not answer:
        what = "only reasoning" if text.strip() or message.reasoning.strip() else "nothing"
        return ApiError(
            f"the model replied with {what}, and neither answered nor called a tool; "
            "try again, reword the prompt, or use another model",
            kind=ApiErrorKind.MALFORMED,
            code="no_answer",
        )
    tools = {spec.name for spec in request.tools}
    if tools and _is_call(answer, tools, structured=request.output_schema is not None):
        return ApiError(
            "the model wrote a tool call as text, so nothing ran; check that the server parses "
            "this model's calls (llama-server --jinja, vLLM --tool-call-parser), "
            "or use another model",
            kind=ApiErrorKind.MALFORMED,
            code="call_as_text",
        )
    return None


def _is_call(text: str, tools: Collection[str], *, structured: bool) -> bool:
    if (pythonic := _PYTHONIC.fullmatch(text)) and pythonic[1] in tools:
        return True
    fenced = _FENCED.fullmatch(text)
    try:
        value = parse_json(fenced[1] if fenced else text)
    except ValueError:
        return _has_markup(text)
    return not structured and _is_json_call(value, tools)


def _has_markup(text: str) -> bool:
    """Whether there is a call that is neither quoted nor given as an example."""
    if _LAST_FENCE.search(text) and not _EXAMPLE.search(text.rsplit("```", 2)[0][-200:]):
        return True
    prose = _QUOTED.sub("…", shorten(text, _SEARCHED))
    if not (call := _CALL.search(prose)):
        return False
    before = prose[: call.start()]
    if not before.strip():
        # Only a sentence about the markup goes on in the same line, in lower case.
        return not re.search(r"[>}\]] [a-z]+ [^<>{}\[\]]*\Z", prose.partition("\n")[0][-400:])
    if before.endswith(('"', "'", "“")) or _EXAMPLE.search(before[-200:]):
        return False
    last = re.split(r"[>}\])]", prose[-2000:])[-1]
    ends_in_call = not last.strip() or not prose.endswith((".", "!", "?", "…"))
    return ends_in_call or (before.endswith("\n") and not before.rstrip().endswith(":"))


def _is_json_call(call: Any, tools: Collection[str]) -> bool:
    for wrapper in ("tool_calls", "tool_call", "function", "function_call", None):
        call = call[0] if isinstance(call, list) and call else call
        if isinstance(call, dict) and isinstance(call.get(wrapper), dict | list):
            call = call[wrapper]
    if not isinstance(call, dict) or _ARGUMENTS.isdisjoint(call):
        return False
    return any(str(call.get(key)).removeprefix("functions.") in tools for key in _NAMES)
