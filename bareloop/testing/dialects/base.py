"""What the four dialects have in common. A dialect is the provider's side of one wire."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from attrs import field, frozen

from bareloop import File, Image, Message, Reasoning
from bareloop.testing.rules import NAME, require
from bareloop.testing.script import Speech, sign

Json = dict[str, Any]

STATUS_OF_KIND = {
    "auth": 401,
    "bad_request": 400,
    "context_overflow": 400,
    "quota": 402,
    "rate_limit": 429,
    "server": 500,
}


@frozen(kw_only=True)
class Received:
    """A request as the server got it. Header names are in lower case.

    The last three fields say what it means, the same on every wire, unless it broke a rule.
    """

    path: str
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    json: Any = field(default=None, repr=False)
    wire: str | None = None
    model: str = ""
    stream: bool = False
    system: str | None = field(default=None, repr=False)
    tools: tuple[str, ...] = field(default=(), repr=False)
    messages: tuple[Message, ...] = field(default=(), repr=False)


class OutputEvent(bytes):
    """An event that carries output. A gap follows each, and a fault follows the last."""


def event(data: Json, name: str | None = None, end: str = "\n") -> bytes:
    head = f"event: {name}{end}" if name else ""
    return f"{head}data: ".encode() + encode(data) + (end * 2).encode()


def encode(data: object) -> bytes:
    # A lone surrogate in a script becomes the JSON escape that a provider would send.
    return json.dumps(data, ensure_ascii=False).encode(errors="backslashreplace")


def image_at(url: str) -> Image:
    if not url.startswith("data:"):
        return Image(url=url)
    return Image(base64.b64decode(url.partition(";base64,")[2], validate=True))


def pdf_at(url: str, name: str | None = None) -> File:
    if not url.startswith("data:"):
        return File(name=name, url=url)
    head, _, data = url.partition(";base64,")
    file = File(base64.b64decode(data, validate=True), name)
    require(head == f"data:{file.media_type}" == "data:application/pdf", "a file is not a PDF")
    return file


def tool_names(tools: list[Json]) -> tuple[str, ...]:
    names = tuple(each["name"] for each in tools if "name" in each)
    require(all(map(NAME.fullmatch, names)), f"a tool name does not match {NAME.pattern}: {names}")
    require(len(set(names)) == len(names), f"a tool name is repeated: {names}")
    return names


def schemas_in(schema: Json) -> Iterator[Json]:
    """The schemas that are inside a schema, itself included."""
    yield schema
    named = [
        x for key in ("properties", "$defs", "definitions") for x in schema.get(key, {}).values()
    ]
    listed = [x for key in ("anyOf", "oneOf", "allOf", "prefixItems") for x in schema.get(key, ())]
    for each in *named, *listed, schema.get("items"), schema.get("additionalProperties"):
        if isinstance(each, dict):
            yield from schemas_in(each)


def objects_in(schema: Json) -> list[Json]:
    return [each for each in schemas_in(schema) if "properties" in each]


def object_or_none(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class Dialect(ABC):
    """Reads a request as its provider would, refusing what that refuses, and writes the reply.

    Reasoning is signed, so that a request which alters it is found out. For a model that binds its
    reasoning, the second half of a signature covers all that came before it.
    """

    name: str
    #: How a request's path ends.
    endings: tuple[str, ...]
    #: None if calls have no ids.
    id_prefix: str | None = "call"
    request_id_header: str | None = "x-request-id"
    ping = b": keep-alive\n\n"

    def __init__(self) -> None:
        #: A `Raw` reply was served, whose signatures cannot be told from forged ones.
        self.trusting = False
        self._reasoned: set[tuple[str, str | None]] = set()

    def target(self, path: str, body: Json) -> tuple[str, bool]:
        """The model asked for, and whether to stream."""
        require(body.get("model"), "the request names no model")
        return body["model"], body.get("stream") is True

    @abstractmethod
    def read(self, request: Received) -> Received:
        """Fill in what the request means. A broken rule of this wire is a `ScriptError`."""

    @abstractmethod
    def events(self, speech: Speech, request: Received) -> Iterator[bytes]:
        """The streamed reply. The first item is what comes before any output."""

    @abstractmethod
    def whole(self, speech: Speech, request: Received) -> Json: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Json: ...

    @abstractmethod
    def overflow(self, tokens: int, window: int) -> Json: ...

    def saw(self, body: bytes) -> None:
        """Take note of a `Raw` reply."""
        self.trusting = True

    def error_event(self, error: Json) -> bytes:
        return event(error)

    def sign(self, request: Received, content: str) -> str:
        signature = sign(self.name, request.model, content)
        return signature + _prefixes(request)[-1] if _binds(request) else signature

    def verify(self, request: Received, content: str, signature: object) -> None:
        require(signature, "a reasoning signature is missing")
        valid = self.trusting or str(signature)[:32] == sign(self.name, request.model, content)
        require(valid, "a reasoning signature was altered, or is another model's")

    def signatures(self, body: Json) -> list[str]:
        """Those of a request's reasoning, in order, on a wire that reaches Claude."""
        return []

    def remember(self, speech: Speech, request: Received) -> None:
        calls = {(request.model, call.id) for call in speech.calls}
        if speech.say.reasoning is None:
            self._reasoned -= calls
        else:
            self._reasoned |= calls

    def require_reasoning(self, request: Received) -> None:
        """Calls come back after the reasoning that led to them, unless that has become stale."""
        if _binds(request):
            binding = request.json.get("thinking", {}).get("block_binding", {})
            if not (self.trusting or binding.get("prefix_mismatch_behavior") == "drop_block"):
                given = [each[32:] for each in self.signatures(request.json)]
                same = given == _prefixes(request)[:-1]
                require(same, "a thinking block is bound to a different conversation")
            return
        for message in request.messages:
            for call in message.tool_calls:
                if (request.model, call.id) in self._reasoned:
                    first = isinstance(message.parts[0], Reasoning)
                    require(first, f"the signed reasoning before the call {call.id!r} is missing")


def _binds(request: Received) -> bool:
    reaches_claude = request.wire in ("anthropic", "openai-chat")
    return reaches_claude and bool(re.search(r"claude-[a-z]+-(5[-.][1-9]|[6-9])\b", request.model))


def _prefixes(request: Received) -> list[str]:
    """A digest of what comes before each reasoning in a request, and last one of it all."""
    prefixes, so_far = [], sign(repr(request.system), repr(request.json.get("tools")))
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Reasoning):
                prefixes.append(so_far)
            so_far = sign(so_far, message.role, repr(part))
    return [*prefixes, so_far]
