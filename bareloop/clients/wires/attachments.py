"""The images and files of a request, and which must go when it cannot hold them all."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from attrs import evolve, frozen

from bareloop.clients.models import ModelProfile
from bareloop.clients.presets import Preset
from bareloop.conversation.media import left_out, longest_side
from bareloop.conversation.messages import Content, File, Image, Message, Part, Text, ToolResult

_LARGE_SIDE = 2000


class Weight(NamedTuple):
    """What attachments count for. `size` is in bytes of base64."""

    size: int = 0
    images: int = 0
    large_images: int = 0

    def plus(self, other: "Weight", times: int = 1) -> "Weight":
        return Weight(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


#: The weights of a message's attachments, in order.
Load = tuple[Weight, ...]


def load_of(message: Message) -> Load:
    return tuple(map(_weight, attachments(message)))


def _weight(part: Image | File) -> Weight:
    size = len(part.data) * 4 // 3
    return (
        Weight(size, 1, longest_side(part) > _LARGE_SIDE)
        if isinstance(part, Image)
        else Weight(size)
    )


@frozen(kw_only=True)
class Capacity:
    """What one request may carry. The size leaves some of the provider's limit for text."""

    size: int = 45_000_000
    images: float = math.inf
    #: The most images, if one of them is large.
    images_if_large: float = math.inf

    def excess(self, load: Iterable[Weight], share: float = 1) -> str | None:
        """The limit that is broken, when only a share of each is allowed."""
        size, images, large_images = map(sum, zip(Weight(), *load, strict=True))
        if size > self.size * share:
            return f"one request takes {self.size * 3 // 4:,} bytes of images and files"
        if images > self.images * share:
            return f"one request takes {self.images} images"
        if large_images and images > self.images_if_large * share:
            return (
                f"one request takes {self.images_if_large} images "
                f"if any is over {_LARGE_SIDE} pixels a side"
            )
        return None

    def shed(self, loads: Sequence[Load]) -> dict[int, int]:
        """How many attachments each message must lose, by its index. The oldest go first.

        Each loss spoils the provider's cache, so it frees half of the room. A longer history
        repeats the choices that were made for its beginning.
        """
        lost: dict[int, int] = {}
        kept: deque[tuple[int, Weight]] = deque()
        total = Weight()
        for index, load in enumerate(loads):
            if not load:
                continue
            for weight in load:
                kept.append((index, weight))
                total = total.plus(weight)
            if self.excess([total]):
                # The newest message loses only what it must.
                while kept and self.excess([total], 1 if kept[0][0] == index else 0.5):
                    oldest, weight = kept.popleft()
                    total = total.plus(weight, -1)
                    lost[oldest] = lost.get(oldest, 0) + 1
        return lost


def claude_capacity(profile: ModelProfile, preset: Preset) -> Capacity:
    return Capacity(
        size=preset.claude_attachment_bytes,
        images=600 if (profile.context_window or 0) > 200_000 else 100,
        images_if_large=20,
    )


def attachments(message: Message) -> list[Image | File]:
    return [
        each
        for part in message.parts
        for each in (part.parts if isinstance(part, ToolResult) else [part])
        if isinstance(each, Image | File)
    ]


def replaced(message: Message, change: Callable[[Image | File], Content]) -> Message:
    """The message with each of its attachments changed, in order."""

    def changed(part: Part) -> Part:
        if isinstance(part, ToolResult):
            parts = [each if isinstance(each, Text) else change(each) for each in part.parts]
            return evolve(part, parts=parts)
        return change(part) if isinstance(part, Image | File) else part

    return evolve(message, parts=map(changed, message.parts)) if attachments(message) else message


def lightened(message: Message, count: int) -> Message:
    """With notes in place of its first `count` attachments."""
    going = iter([True] * count)
    why = "the request has no room for it"
    return replaced(message, lambda part: Text(left_out(part, why)) if next(going, False) else part)


def pdf_name(file: File) -> str:
    """OpenAI needs a name, and goes by its ending."""
    name = file.name or "document"
    return name if name.endswith(".pdf") else f"{name}.pdf"
