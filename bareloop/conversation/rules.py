"""The rules of a history, and how whatever enters one is made to keep them.

Valid: a strict provider accepts it.
  - It starts with a user message, and no message is blank.
  - An assistant message with calls is followed by one tool message, which has one result for
    each call, in call order. Call ids are unique, and arguments are a JSON object.
  - Text is valid Unicode, and images and files are within every provider's limits.
  - Provider data, reasoning included, goes back only to where it came from.

True: it says what happened.
  - A finished call keeps its result. Any other is `interrupted` if it began, else `not_started`.
  - Text that was cut short is marked `partial`. An error is never stored as the model's speech.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from attrs import evolve

from bareloop.conversation.arguments import arguments_problem
from bareloop.conversation.media import is_text, label, left_out, media_problem, text_of
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Role,
    Source,
    Text,
    ToolCall,
    ToolResult,
)
from bareloop.conversation.text import shorten, valid_unicode
from bareloop.errors import ConfigError

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
TIMED_OUT = "The call timed out after"  # It fails, yet it may have had its effect.
RESULT_CHARS = 100_000  # The default cap on a result.
MAX_RESULT_IMAGES = 20
MAX_RESULT_FILES = 20

#: What a turn starts with. One that is blank, or has a part that cannot be sent, is a
#: `ConfigError`.
Prompt = str | Sequence[str | Text | Image | File]

_ALLOWED: dict[Role, tuple[type, ...]] = {
    Role.USER: (Text, Image, File),
    Role.ASSISTANT: (Text, Reasoning, Image, Opaque, ToolCall),
    Role.TOOL: (ToolResult,),
}


def is_prompt(message: Message) -> bool:
    """Whether a turn begins with this message."""
    return message.role is Role.USER and message.source is None


def unfinished(call_id: str, *, began: bool) -> ToolResult:
    """The result of a call that was `interrupted` after it began, or else `not_started`."""
    if began:
        text = "The call was interrupted after it began. Its effects are unknown."
        return ToolResult(call_id, text, Outcome.INTERRUPTED)
    return ToolResult(call_id, "The call was not started. It had no effect.", Outcome.NOT_STARTED)


def user_message(prompt: Prompt, turn_id: str, source: Source | None = None) -> Message:
    """A prompt as a message, or a `ConfigError` if it is blank or has a part that is refused."""
    given = [prompt] if isinstance(prompt, str | Content) else prompt
    if not isinstance(given, Sequence) or not all(isinstance(p, str | Content) for p in given):
        raise ConfigError("a prompt is a string, or a sequence of strings, Text, Image and File")
    parts: list[Part] = []
    for part in given:
        if isinstance(part, str | Text):
            parts.append(Text(valid_unicode(part if isinstance(part, str) else part.text)))
        elif problem := media_problem(part):
            raise ConfigError(f"cannot send {label(part)} of the prompt: {problem}")
        else:
            parts.append(part)
    if not (parts := _without_blanks(parts)):
        raise ConfigError("the prompt is empty: give some text, an image or a file")
    return Message(Role.USER, parts, source=source, turn_id=turn_id)


def storable(reply: Message) -> Message | None:
    """An identified reply as the history keeps it, or None if it says nothing."""
    parts = [
        _storable_call(part) if isinstance(part, ToolCall) else part
        for part in _without_blanks(reply.parts)
        if not isinstance(part, ToolResult)
    ]
    return as_reply(reply, parts) if _says_something(parts) else None


def as_reply(message: Message, parts: Sequence[Part]) -> Message:
    if message.role is Role.ASSISTANT and message.parts == tuple(parts):
        return message
    return evolve(message, role=Role.ASSISTANT, parts=parts)


def _storable_call(call: ToolCall) -> ToolCall:
    # The call's error result tells the model what it really wrote.
    if not TOOL_NAME.fullmatch(call.name):
        call = evolve(call, name=re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "_")
    return evolve(call, arguments="{}") if arguments_problem(call.arguments) else call


def storable_result(result: ToolResult, max_chars: int | None) -> ToolResult:
    """A result within its cap, with a note in place of whatever a provider would refuse."""
    texts = [part.text for part in result.parts if isinstance(part, Text)]
    media: list[Image | File] = []
    for kind, name, most in (Image, "images", MAX_RESULT_IMAGES), (File, "files", MAX_RESULT_FILES):
        given = [p for p in result.parts if isinstance(p, kind) and not isinstance(p, Text)]
        for part in given[:most]:
            if problem := media_problem(part):
                texts.append(left_out(part, problem))
            else:
                media.append(part)
        if len(given) > most:
            texts.append(f"[Only the first {most} of {len(given)} {name} are kept.]")
    text = "\n".join(texts)
    if max_chars is not None:
        text, media = shorten(text, max_chars), _within(media, max_chars)
    if not text.strip():
        return ToolResult(result.call_id, media or "(no output)", result.outcome)
    return ToolResult(result.call_id, (valid_unicode(text), *media), result.outcome)


def _within(media: list[Image | File], max_chars: int) -> list[Image | File]:
    """Text documents share a cap like that of the result's own text."""
    texts = {n: text_of(p) for n, p in enumerate(media) if isinstance(p, File) and is_text(p)}
    if sum(map(len, texts.values())) <= max_chars:
        return media
    share = max_chars // len(texts)
    return [
        evolve(part, data=shorten(texts[n], share).encode()) if n in texts else part
        for n, part in enumerate(media)
    ]


def replay(message: Message, origin: str) -> tuple[Part, ...]:
    """The parts of a message that may go to `origin`. If there are none, skip the message."""
    if message.role is not Role.ASSISTANT or message.origin == origin:
        return message.parts
    return tuple(
        evolve(part, native=None)
        for part in message.parts
        if isinstance(part, ToolCall) or (isinstance(part, Text) and part.text.strip())
    )


def _is_blank(part: Part) -> bool:
    return isinstance(part, Text) and not part.text.strip()


def _says_something(parts: Iterable[Part]) -> bool:
    return any(not isinstance(part, Reasoning) and not _is_blank(part) for part in parts)


def _without_blanks(parts: Iterable[Part]) -> list[Part]:
    """Blank text joins the text before it, or goes, unless it carries provider data."""
    kept: list[Part] = []
    for bare, run in groupby(parts, lambda p: _is_blank(p) and not getattr(p, "native", None)):
        if not bare:
            kept += run
        elif kept and isinstance(last := kept[-1], Text):
            blanks = "".join(part.text for part in run if isinstance(part, Text))
            kept[-1] = evolve(last, text=last.text + blanks)
    return kept


def check(messages: Sequence[Message], what: str = "history") -> None:
    """Raise a `ConfigError` that names the first rule broken."""
    seen: set[str] = set()
    asked: list[str] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            raise ConfigError(
                f"{what}[{index}] is a {type(message).__name__}, not a Message; "
                "use Message(role, text), or from_dict for one that was saved"
            )
        if index == 0 and message.role is not Role.USER:
            problem: str | None = "the first message must be the user's"
        else:
            problem = _message_problem(message, asked, seen)
        if problem:
            raise ConfigError(f"{what}[{index}] is invalid: {problem}")
        asked = [call.id for call in message.tool_calls]
    if asked:
        raise ConfigError(f"{what} ends with the calls {asked}: add a tool message with results")


def _message_problem(message: Message, asked: list[str], seen: set[str]) -> str | None:
    answered = [result.call_id for result in message.tool_results]
    if answered != asked:
        return (
            f"it has results for {answered}, but the message before it has the calls {asked}; "
            "one tool message must answer each call, in order"
        )
    if not _says_something(message.parts):
        return "it is blank; leave it out"
    for part in message.parts:
        if not isinstance(part, _ALLOWED[message.role]):
            return f"a {message.role} message cannot hold a {type(part).__name__}"
        if message.role is Role.ASSISTANT and isinstance(part, Image):
            continue  # The provider made it, and only that provider sees it again.
        if problem := _part_problem(part, seen):
            return problem
    return None


def _part_problem(part: Part, seen: set[str]) -> str | None:
    match part:
        case Text(text) if not text.strip() and not part.native:
            return "it has a blank text part; leave that out"
        case Text(text) | Reasoning(text) if valid_unicode(text) != text:
            return "its text is not valid Unicode"
        case Image() | File():
            return media_problem(part)
        case ToolCall(call_id, name, arguments):
            if not call_id or call_id in seen:
                return f"the call id {call_id!r} is empty or used twice"
            seen.add(call_id)
            if not TOOL_NAME.fullmatch(name):
                return f"the tool name {name!r} does not match {TOOL_NAME.pattern}"
            if problem := arguments_problem(arguments):
                return f"the arguments of {call_id!r} must be a JSON object, as text: {problem}"
        case ToolResult(call_id, parts):
            if not parts or not all(isinstance(each, Content) for each in parts):
                return f"the result of {call_id!r} must hold text, images or files"
            return next(filter(None, (_part_problem(each, seen) for each in parts)), None)
    return None
