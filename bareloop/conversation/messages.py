"""What a conversation is made of.

A part's `native` field holds what its provider wants back unchanged, such as a signature. It is
JSON data, is never mutated, and is replayed only to the `origin` of its message.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from attrs import field, frozen
from attrs.converters import optional


class Role(StrEnum):
    """Who a message is from."""

    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(
            f"a role is 'user', 'assistant' or 'tool', not {value!r}; "
            "a system prompt goes in BareLoop(system=...)"
        )


class Source(StrEnum):
    """Where a user message came from, when it is not the prompt of a turn.

    The loop writes one to correct an answer, or to ask for the rest of a reply that was cut short.
    """

    STEER = "steer"
    LOOP = "loop"
    SUMMARY = "summary"


class Outcome(StrEnum):
    """How a call ended. One that is `interrupted` began, so it may have had its effect."""

    OK = "ok"
    ERROR = "error"
    DENIED = "denied"
    NOT_STARTED = "not_started"
    INTERRUPTED = "interrupted"


class StopReason(StrEnum):
    """Why a reply or a turn ended.

    After `tool_call` or `pause` the turn goes on. The last five are the loop's own; `stopped` means
    that `finish_round` ended a turn that had more to do.
    """

    END_TURN = "end_turn"
    TOOL_CALL = "tool_call"
    MAX_TOKENS = "max_tokens"
    STOP_SEQUENCE = "stop_sequence"
    REFUSAL = "refusal"
    CONTENT_FILTER = "content_filter"
    PAUSE = "pause"
    OTHER = "other"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    LIMIT = "limit"
    ERROR = "error"
    SUSPENDED = "suspended"


@frozen(kw_only=True)
class Citation:
    """The source of `text[start:end]` in a `Text`, counted in characters.

    A web page has a `url`. `document` counts the request's files from 0. `quote` is the passage
    of the source, where the provider gives it.
    """

    start: int = 0
    end: int = 0
    url: str | None = None
    title: str | None = None
    quote: str | None = None
    document: int | None = None


def _citations(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    return tuple(citations)


@frozen
class Text:
    """A piece of text, with the sources that the model cites for it."""

    text: str
    citations: tuple[Citation, ...] = field(
        default=(), kw_only=True, repr=False, eq=False, converter=_citations
    )
    native: dict[str, Any] | None = field(default=None, kw_only=True, repr=False, hash=False)


@frozen
class Reasoning:
    """What the model thought before it answered, or its provider's summary of that."""

    text: str
    native: dict[str, Any] | None = field(default=None, kw_only=True, repr=False, hash=False)


@frozen
class Image:
    """The bytes of a PNG, JPEG, GIF or WebP file, or a `url` that the provider fetches."""

    data: bytes = field(default=b"", repr=lambda data: f"<{len(data)} bytes>")
    url: str | None = field(default=None, kw_only=True)
    native: dict[str, Any] | None = field(default=None, kw_only=True, repr=False, hash=False)

    @property
    def media_type(self) -> str | None:
        """Read from the bytes, because providers refuse an image that is labelled wrongly."""
        if self.data.startswith(b"\x89PNG\r\n\x1a\n"):
            return "image/png"
        if self.data.startswith(b"\xff\xd8\xff"):
            return "image/jpeg"
        if self.data.startswith((b"GIF87a", b"GIF89a")):
            return "image/gif"
        if self.data.startswith(b"RIFF") and self.data[8:12] == b"WEBP":
            return "image/webp"
        return None


@frozen
class File:
    """The bytes of a PDF or of a UTF-8 text document, or the `url` of a PDF."""

    data: bytes = field(default=b"", repr=lambda data: f"<{len(data)} bytes>")
    name: str | None = None
    url: str | None = field(default=None, kw_only=True)
    native: dict[str, Any] | None = field(default=None, kw_only=True, repr=False, hash=False)

    @property
    def media_type(self) -> str:
        """Read from the bytes, whatever the name says."""
        is_pdf = self.url is not None or self.data.startswith(b"%PDF-")
        return "application/pdf" if is_pdf else "text/plain"


@frozen
class Opaque:
    """A block that only its provider understands, such as a server-side tool call."""

    native: dict[str, Any] = field(hash=False)


@frozen
class ToolCall:
    """The model's request to run a tool. `arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str = "{}"
    native: dict[str, Any] | None = field(default=None, kw_only=True, repr=False, hash=False)


Content = Text | Image | File


def _content(parts: str | Iterable[str | Content]) -> tuple[Content, ...]:
    return _parts(parts)  # type: ignore[return-value]


@frozen
class ToolResult:
    """The answer to a call. `parts` is a string, or strings, `Text`, `Image` and `File`."""

    call_id: str
    parts: tuple[Content, ...] = field(converter=_content)
    outcome: Outcome = field(default=Outcome.OK, converter=Outcome)

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if isinstance(part, Text))


#: A piece of a `Message`. Its `native`, if it has one, is what the provider wants back unchanged,
#: such as a signature. That is sent only to the message's `origin`.
Part = Text | Reasoning | Image | File | Opaque | ToolCall | ToolResult


def _parts(parts: str | Iterable[str | Part]) -> tuple[Part, ...]:
    if isinstance(parts, str):
        return (Text(parts),)
    return tuple([Text(part) if isinstance(part, str) else part for part in parts])


@frozen
class Usage:
    """Token counts. Input includes the cached tokens, and output the reasoning.

    `complete` is false when some request went unreported, so the counts are a lower bound.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    complete: bool = True
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.complete and other.complete,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        """What must be added to `other` to give this."""
        return Usage(
            self.input_tokens - other.input_tokens,
            self.output_tokens - other.output_tokens,
            self.cache_read_tokens - other.cache_read_tokens,
            self.cache_write_tokens - other.cache_write_tokens,
            self.complete or not other.complete,
            self.reasoning_tokens - other.reasoning_tokens,
        )


@frozen
class Message:
    """One entry of the history. A `tool` message holds all the results of one round.

    `parts` may be given as one string. `partial` marks a reply that a cancel cut short, and
    `origin` names the provider and model that wrote it. The loop adds `turn_id`, `stop_reason`,
    `usage` and `model`, which take no part in comparisons.
    """

    role: Role = field(converter=Role)
    parts: tuple[Part, ...] = field(converter=_parts)
    partial: bool = field(default=False, kw_only=True)
    source: Source | None = field(default=None, kw_only=True, converter=optional(Source))
    origin: str | None = field(default=None, kw_only=True, repr=False)
    turn_id: str | None = field(default=None, kw_only=True, repr=False, eq=False)
    stop_reason: StopReason | None = field(
        default=None, kw_only=True, repr=False, eq=False, converter=optional(StopReason)
    )
    usage: Usage | None = field(default=None, kw_only=True, repr=False, eq=False)
    model: str | None = field(default=None, kw_only=True, repr=False, eq=False)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolResult)])
