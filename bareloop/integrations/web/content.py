"""What passes between a browser and the server, in whichever protocol.

What comes in is checked here: ids, files and tools. What goes out about a failure is a fixed
sentence, because the text of an error may quote a key, a path or a proxy's page.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.exceptions import HTTPException

from bareloop import (
    ApiError,
    AttemptDiscarded,
    Compacted,
    ConfigError,
    Event,
    File,
    Image,
    LimitExceeded,
    Message,
    ServerToolStarted,
    SessionError,
    Text,
    Tool,
    ToolCall,
    ToolSpec,
)
from bareloop.conversation.media import attachment_of, media_problem
from bareloop.conversation.rules import user_message
from bareloop.conversation.text import parse_json
from bareloop.secrets import get_logger

MAX_ID_CHARS = 200
MAX_PAGE_TOOLS = 128
#: How the part of a prompt begins that holds the state of the page. Only the model sees it.
CONTEXT_TAG = "<page-context>"

Json = dict[str, Any]

logger = get_logger("bareloop.web")

_VERSION = re.compile(r"~[0-9a-f]{16}\Z")
_UNSAFE_KEYS = re.compile(r'"(__proto__|prototype)":')  # The AI SDK refuses a whole event for one.
_SEE_LOG = "The server's log has the details."
_BROKE_OFF = "The model's answer broke off. Try again."
_API_ERRORS = {
    "auth": f"The model's provider did not accept this server's credentials. {_SEE_LOG}",
    "bad_request": f"The model's provider refused the request. {_SEE_LOG}",
    "context_overflow": (
        "This is more than the model can read at once. Send a shorter message, "
        "edit an earlier one, or start a new chat."
    ),
    "quota": "This server's account with the model's provider has run out of credit.",
    "rate_limit": "The model's provider is getting too many requests. Try again in a moment.",
    "server": "The model's provider has a problem. Try again in a moment.",
    "network": "The connection to the model failed. Try again in a moment.",
    "malformed": "The model gave no usable answer. Try again, or reword the message.",
    "timeout": "The model took too long to answer. Try again.",
}


def digest(*texts: object) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


def message_id(turn_id: str) -> str:
    return _VERSION.sub("", turn_id)


def answer_id(turn_id: str) -> str:
    return f"answer-{digest(turn_id)}"


def checked_id(value: object, what: str) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable():
        return value
    raise HTTPException(
        400, f"{what} must be a string of 1 to {MAX_ID_CHARS} printable characters."
    )


def checked_message_id(value: object) -> str:
    if message_id(text := checked_id(value, "A message's id")) != text:
        raise HTTPException(400, "A message's id must not end in ~ and 16 hex digits.")
    return text


def objects(value: object, what: str) -> list[Json]:
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        return value
    raise HTTPException(400, f"{what} must be an array of objects.")


def attachment(url: str, media_type: object, name: object) -> Image | File:
    """A data URL is judged by its bytes. Any other is for the provider to fetch."""
    name = name if isinstance(name, str) and name else None
    part: Image | File
    if url.startswith("data:"):
        head, _, body = url.partition(",")
        try:
            data = unquote_to_bytes(body)
            data = base64.b64decode(data, validate=True) if head.endswith(";base64") else data
        except ValueError:
            raise HTTPException(400, "An attachment's data is not valid base64.") from None
        part = attachment_of(data, name)
    else:
        part = Image(url=url) if str(media_type).startswith("image") else File(name=name, url=url)
    if problem := media_problem(part):
        raise HTTPException(
            400, f"{repr(name[:255]) if name else 'A file'} cannot be sent: {problem}."
        )
    return part


def checked_prompt(parts: Iterable[str | Image | File]) -> Message:
    try:
        return user_message(list(parts), "")
    except ConfigError as error:
        raise HTTPException(400, sentence(error)) from None


def checked_tools(declared: object) -> list[ToolSpec]:
    """The tools that a page offers to run: an array of them, or an object by name."""
    if isinstance(declared, dict):
        described = objects(list(declared.values()), "The values of tools")
        declared = [{**each, "name": name} for name, each in zip(declared, described, strict=True)]
    tools = objects(declared or [], "tools")
    if len(tools) > MAX_PAGE_TOOLS:
        raise HTTPException(400, f"A page may offer at most {MAX_PAGE_TOOLS} tools.")
    texts = (each.get(key) or "" for each in tools for key in ("name", "description"))
    if not all(isinstance(each, str) for each in texts):
        raise HTTPException(400, "A tool's name and description must be strings.")
    try:
        specs = [
            Tool.from_schema(
                each.get("name") or "",
                each.get("description") or "",
                each.get("parameters") or {"type": "object", "properties": {}},
                None,
            ).spec
            for each in tools
        ]
    except ConfigError as error:
        raise HTTPException(400, sentence(error)) from None
    if len({each.name for each in specs}) < len(specs):
        raise HTTPException(400, "Two of the page's tools have the same name.")
    return specs


def sentence(error: Exception) -> str:
    """Only for an error that is about what the browser itself has sent."""
    text = str(error)
    return f"{text[:1].upper()}{text[1:500].rstrip('.')}."


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def encoded(part: Image | File) -> str:
    return base64.b64encode(part.data).decode()


def browser_json(text: str) -> object:
    """Parsed JSON, or a `ValueError` if a browser could not parse it in turn."""
    value = parse_json(text)
    if _UNSAFE_KEYS.search(json.dumps(value, allow_nan=False)):
        raise ValueError("it has a key that browsers refuse")
    return value


def input_of(call: ToolCall) -> object:
    try:
        return browser_json(call.arguments)
    except ValueError:
        return call.arguments


def visible_parts(prompt: Message) -> list[Text | Image | File]:
    """What the user wrote and attached."""
    parts = [each for each in prompt.parts if isinstance(each, Text | Image | File)]
    has_context = parts[1:] and isinstance(parts[0], Text) and parts[0].text.startswith(CONTEXT_TAG)
    return parts[1:] if has_context else parts


def visible_text(prompt: Message) -> str:
    return "\n\n".join(each.text for each in visible_parts(prompt) if isinstance(each, Text))


def file_part(part: Image | File) -> Json:
    """In the AI SDK's form, which the page uses too. So does `sources_of`."""
    media_type = part.media_type or "image/*"
    url = part.url or f"data:{media_type};base64,{encoded(part)}"
    name = part.name if isinstance(part, File) else None
    return present(type="file", mediaType=media_type, url=url, filename=name)


def sources_of(reply: Message) -> Iterator[Json]:
    """Each cited page or document once. An address that is not http(s) is no page."""
    seen = set()
    for each in (c for part in reply.parts if isinstance(part, Text) for c in part.citations):
        url = each.url if (each.url or "").lower().startswith(("https://", "http://")) else None
        if (key := url or (each.document, each.title)) in seen:
            continue
        seen.add(key)
        if url:
            yield present(type="source-url", sourceId=url, url=url, title=each.title)
        else:
            name = "Source" if each.document is None else f"Document {each.document + 1}"
            fields = dict.fromkeys(["sourceId", "title"], each.title or name)
            yield {"type": "source-document", "mediaType": "text/plain", **fields}


def present(**fields: object) -> Json:
    """Both protocols refuse a null in place of a field that is absent."""
    return {name: value for name, value in fields.items() if value is not None}


def explain(error: BaseException | None) -> str:
    match error:
        case ApiError(kind=kind, status=status):
            text = _API_ERRORS.get(kind, _BROKE_OFF)
            return f"{text} (HTTP {status})" if status and status >= 400 else text
        case LimitExceeded(limit=limit):
            return f"The agent reached its limit on {limit.replace('_', ' ')} for one message."
        case ConfigError():
            return (
                "The agent could not take this message. The model may not read its attachments, "
                f"or a tool of the page may have a name that is taken. {_SEE_LOG}"
            )
        case SessionError():
            return "The chat is not available just now. Try again in a moment."
    return f"Something went wrong on the server. {_SEE_LOG}"


def notice_of(event: Event) -> dict[str, str] | None:
    """A passing word on what the turn is doing."""
    match event:
        case AttemptDiscarded(error) if error is not None:
            return {"kind": "retry", "text": "The model failed. Trying again."}
        case Compacted():
            return {
                "kind": "compacted",
                "text": "Earlier messages were shortened to fit the model.",
            }
        case ServerToolStarted(name=name):
            return {"kind": "server-tool", "text": f"The model is using {name}."}
    return None
