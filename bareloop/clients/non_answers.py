"""Replies that end as if all were well, though they neither answer nor call.

That a reply has no text is a fact, and `blank_error` reports it. That its text is not the answer
is only a guess, since a user may ask for any text. `suspicion` makes that guess, and it may cost
another request, but never the answer.
"""

import contextlib
import re
from collections.abc import Collection
from typing import Any

from bareloop.conversation.messages import Image, StopReason
from bareloop.conversation.text import parse_json, shorten
from bareloop.conversation.thinking import without_reasoning
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.protocols import Reply, Request

# A longer text is taken for an answer unread, so as not to hold up other tasks.
_LONGEST = 100_000
# Markup is looked for in this many characters, taken from the two ends of the text.
_SEARCHED = 30_000

# How open models begin a call. A server without the matching parser leaves it in the text.
_MARKUP = re.compile(
    r"""
    (?=[<\[✿fat])(?:  # The first characters, to pass over all others quickly.
      <(?:\w{1,10}:)?(?:tool_?calls?|function_?calls?)>\s*+(?:[{\[<]|[\w.-]++\s*+[<({]|\Z)
    | <(?:function|tool_call)=["']?\w
    | <parameter=\w+>
    | <\s?[|\uff5c]{1,2}\s?(?:DSML[\s|\uff5c]{1,3}\w|python_tag)
    | <[|\uff5c](?:tool[_▁]calls?[_▁|>]|START_ACTION|action_start)
    | <start_function_call> | \[TOOL_(?:CALLS?|REQUEST)\]\s*+(?:[{\[]|[\w.-]++[{\[])
    | functools\[\s*+\{ | ✿FUNCTION✿
    | (?:<\|channel\|>\w{1,12}\s|assistant\w{0,12}\s|^)to=functions\.\w
    # These are ordinary XML too, unless a tool's name follows.
    | (?P<ordinary><(?:tools?|tool_use)>|<(?:\w{1,10}:)?(?:function|invoke|tool_call)\sname=)
    )
    """,
    re.I | re.X,
)
_QUOTED = re.compile(r"(```|~~~).*?(?:\1|\Z)|`[^`\n]+`|^[ \t]*>[^\n]*", re.S | re.M)
# What leads up to an example, and what leads up to a call that is meant.
_EXAMPLE = re.compile(
    r"\b(examples?|e\.g|for instance|such as|like (this|so)|looks? like|syntax|format|would)"
    r"\b([ :,][^.]*|(?<=e\.g)\.,?|)\Z",
    re.I,
)
_INTENT = re.compile(r"\b(let me|let's|I'll|I will|I need to|I'm going to)\b(?! (show|give))", re.I)
_FENCED = re.compile(r"```(\w*)\n(.*)```", re.S)
_CODE_BEGINS = re.compile(r"^(```|[{\[<])", re.M)
_PLAIN = re.compile(
    r"""
      \[?(?:(?:call(?:ing|ed)?\s)?(?:tool|function)(?:\scall)?:?\s)?(?:functions\.)?
      ([\w-]++)(?:\((?:\w+=.*|[{"'].*|)\)|\s?\{.*\})\]?
    | <([\w-]++)(?:\s[^<>]*/>|(?:\s[^<>]*+)?>.*</\2>)
    | (?:Thought:[^\n]*+\s++)?Action:\s*+([\w-]++)\s++Action\sInput:.*
    """,
    re.I | re.S | re.X,
)
# What a template leaves behind when the model has said nothing.
_LEFTOVERS = re.compile(
    r"(?:[\s\u200b-\u200d\ufeff]|<[|\uff5c][\w▁]+[|\uff5c]>|</(?:s|tool_call)>|<end_of_turn>)*+"
)
_BETWEEN_OBJECTS = re.compile(r"\}\s*+[;,]?\s*+\{")
_NAMES = ("name", "tool", "function", "tool_name")
_ARGUMENTS = {"arguments", "parameters", "args", "input"}


def blank_error(reply: Reply) -> ApiError | None:
    """The error for a reply that ends the turn with no text and no image."""
    message = reply.message
    if not _ends_turn(reply) or message.text.strip():
        return None
    what = "only reasoning" if message.reasoning.strip() else "nothing"
    return _error(
        "no_answer",
        f"the model replied with {what}, and neither answered nor called a tool; "
        "try again, reword the prompt, or use another model",
    )


def suspicion(reply: Reply, request: Request) -> ApiError | None:
    """Why the text of a reply that ends the turn may not be what the model meant to give."""
    if not _ends_turn(reply) or len(reply.message.text) > _LONGEST:
        return None
    text = without_reasoning(reply.message.text).strip()
    if _LEFTOVERS.fullmatch(text):
        return _error("no_answer", "the reply seems to hold only reasoning or a template's tokens")
    if not request.tools or request.tool_choice == "none":
        return None
    if reply.stop_reason is StopReason.TOOL_CALL:
        return _error("missing_call", "the server said that the model called a tool, but sent none")

    tools, fenced = {spec.name for spec in request.tools}, _FENCED.fullmatch(text)
    if (value := _json(fenced[2] if fenced else text)) is not None:
        is_call = request.output_schema is None and _is_json_call(value, tools)
    else:
        # A bare `read(path="a")` is left alone, since users ask for just such a text.
        is_labelled = text.startswith(("[", "Thought:", "Action:")) and _is_plain_call(text, tools)
        is_call = is_labelled or _ends_in_call(text, tools) or _has_markup(text, tools)
    if not is_call:
        return None
    return _error(
        "call_as_text",
        "the model seems to have written a tool call as text, so nothing ran; check that the "
        "server parses this model's calls (llama-server --jinja, vLLM --tool-call-parser)",
    )


def _ends_turn(reply: Reply) -> bool:
    """Whether it claims to end the turn well, and has no call or image to show for it."""
    message = reply.message
    ended = reply.stop_reason in (StopReason.END_TURN, StopReason.TOOL_CALL)
    return ended and not (message.tool_calls or any(isinstance(p, Image) for p in message.parts))


def _error(code: str, message: str) -> ApiError:
    return ApiError(message, kind=ApiErrorKind.MALFORMED, code=code)


def _ends_in_call(text: str, tools: Collection[str]) -> bool:
    """Whether a call without markup follows words that announce it, or is fenced as a call."""
    if not (code := _CODE_BEGINS.search(text)):
        return False
    lead, rest = text[: code.start()], text[code.start() :]
    if fenced := _FENCED.fullmatch(rest):
        if fenced[1] in ("tool_code", "tool_call"):
            return not _introduces_example(lead)
        rest = fenced[2].strip()
    announced = _INTENT.search(lead[-200:]) and not _introduces_example(lead)
    return bool(announced) and (_is_plain_call(rest, tools) or _is_json_call(_json(rest), tools))


def _has_markup(text: str, tools: Collection[str]) -> bool:
    """Whether there is a call in markup that is neither quoted nor given as an example."""
    if not any(mark in text for mark in "<[=✿"):  # Most answers are spared the search.
        return False
    prose = _QUOTED.sub("…", shorten(text, _SEARCHED))
    if not (call := _MARKUP.search(prose)):
        return False
    before, after = prose[: call.start()], prose[call.start() :]
    if call["ordinary"] and not any(name in after[:200] for name in tools):
        return False
    if not before.strip():
        # Only a sentence about the markup goes on in the same line, in lower case.
        return not re.search(r"[>}\]] [a-z]+ [^<>{}\[\]]*\Z", after.partition("\n")[0][-400:])
    if before.endswith(('"', "'", "“")) or _introduces_example(before):
        return False
    on_its_own_line = before.endswith("\n")
    if on_its_own_line and (_INTENT.search(before[-200:]) or not before.rstrip().endswith(":")):
        return True
    return not after.endswith((".", "!", "?", "…"))


def _introduces_example(lead: str) -> bool:
    sentence = re.split(r"(?<!e\.g)[.!?]\s|\n", lead[-200:].rstrip())[-1]
    return bool(_EXAMPLE.search(sentence)) and not _INTENT.search(sentence)


def _is_plain_call(text: str, tools: Collection[str]) -> bool:
    """As in `read(path="a")`, `read{"path": "a"}` or `<read><path>a</path></read>`."""
    call = _PLAIN.fullmatch(text)
    return call is not None and (call[1] or call[2] or call[3]) in tools


def _json(text: str) -> Any:
    """Its value. Objects that follow one another are taken as an array."""
    for each in (text, f"[{_BETWEEN_OBJECTS.sub('},{', text)}]" if text.startswith("{") else ""):
        with contextlib.suppress(ValueError):
            return parse_json(each)
    return None


def _is_json_call(call: Any, tools: Collection[str]) -> bool:
    for wrapper in ("tool_calls", "tool_call", "function", "function_call", None):
        call = call[0] if isinstance(call, list) and call else call
        if isinstance(call, dict) and isinstance(call.get(wrapper), dict | list):
            call = call[wrapper]
    if not isinstance(call, dict) or _ARGUMENTS.isdisjoint(call):
        return False
    return any(str(call.get(key)).removeprefix("functions.") in tools for key in _NAMES)
