"""Token counts without a tokenizer. The loop corrects them by what the provider reports."""

import re
from collections.abc import Iterable, Sequence

from bareloop.conversation.history import last_prompt
from bareloop.conversation.messages import File, Image, Message, Opaque, Part, ToolCall, ToolResult

BYTES_PER_TOKEN = 4
_PER_PART = 4
_PER_IMAGE = 1600
_PER_PAGE = 2000  # Of a PDF, which providers read both as text and as a picture.
_BYTES_PER_PAGE = 100_000
_PAGE = re.compile(rb"/Type\s?/Page\b")


def estimate_tokens(messages: Iterable[Message]) -> int:
    """Roughly how many tokens the messages take: the measure of a compactor's budget.

    Four bytes of text count as one, an image as 1,600, and a page of a PDF as 2,000.
    """
    return sum(_part(part) for message in messages for part in message.parts)


def estimate_prompt(messages: Sequence[Message]) -> int:
    """The tokens of the running turn's prompt, which no compaction can shrink."""
    return estimate_tokens([messages[last_prompt(messages) or 0]])


def estimate_text(text: str) -> int:
    """Roughly how many tokens the text takes: one for every four bytes."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size // BYTES_PER_TOKEN


def _part(part: Part) -> int:
    if isinstance(part, ToolResult):
        return _PER_PART + sum(map(_part, part.parts))
    if isinstance(part, ToolCall):
        return 2 * _PER_PART + estimate_text(part.name) + estimate_text(part.arguments)
    if isinstance(part, Image):
        return _PER_IMAGE
    if isinstance(part, File):
        if part.media_type == "text/plain":
            return _PER_PART + len(part.data) // BYTES_PER_TOKEN
        # A PDF that compresses its list of pages can be judged only by its size.
        pages = len(_PAGE.findall(part.data)) or 1 + len(part.data) // _BYTES_PER_PAGE
        return _PER_PAGE * pages
    if isinstance(part, Opaque):
        if "unsent" in part.native:  # It is kept for the caller, and never goes back to the model.
            return 0
        # Mostly encrypted or base64 text, which takes far fewer tokens than its length suggests.
        return _PER_PART + estimate_text(str(part.native)) // 4
    return _PER_PART + estimate_text(part.text)
