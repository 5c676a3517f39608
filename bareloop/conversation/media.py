"""Which images and files the providers take. One that is refused would poison later requests."""

import re
import struct

from bareloop.conversation.messages import File, Image

#: The largest `Image`. Anthropic's limit is the tightest: 5 MiB once encoded as base64.
MAX_IMAGE_BYTES = 5 * 1024 * 1024 * 3 // 4
MAX_SIDE = 8000  # In pixels, and Anthropic's too.
#: The largest PDF. As base64, it leaves room for text in Anthropic's 32 MB a request.
MAX_PDF_BYTES = 20 * 1024 * 1024
# About a million tokens, which is the largest window.
MAX_TEXT_BYTES = 4 * 1024 * 1024
MAX_NAME_CHARS = 255

_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\ud800-\udfff]")


def media_problem(part: Image | File) -> str | None:
    return image_problem(part) if isinstance(part, Image) else file_problem(part)


def label(part: Image | File) -> str:
    """What to call it in a note or an error."""
    if isinstance(part, Image):
        return "an image"
    return f"the file {part.name!r}" if part.name and not _name_problem(part.name) else "a file"


def left_out(part: Image | File, why: str) -> str:
    """What the model is told in its place."""
    name = label(part)
    return f"[{name[0].upper()}{name[1:]} was left out: {why}]"


def is_text(file: File) -> bool:
    return file.media_type == "text/plain"


def text_of(file: File) -> str:
    return file.data.decode("utf-8-sig", "replace")


def decode_text(data: bytes, legacy: str = "cp1252") -> str | None:
    """The text in UTF-8, in UTF-16 or UTF-32 with a byte order mark, or in the `legacy` encoding.

    None if the bytes look like none of those. No other encoding is tried, since a guess among all
    of them misreads short texts.
    """
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        found = from_bytes(data, cp_isolation=["utf_16", "utf_32", legacy], threshold=1).best()
        return None if found is None else str(found)


def attachment_of(data: bytes, name: str | None) -> Image | File:
    """A user's file, judged by its bytes. A text that `decode_text` can read becomes UTF-8."""
    if (image := Image(data)).media_type:
        return image
    text = decode_text(data) if is_text(File(data)) else None
    return File(data if text is None else text.encode(), name)


def file_problem(file: File) -> str | None:
    if file.name is not None and (problem := _name_problem(file.name)):
        return problem
    if file.url is not None:
        return _url_problem(file)
    if not isinstance(file.data, bytes):
        return f"its data is a {type(file.data).__name__}; pass bytes, as from Path.read_bytes()"
    if (size := len(file.data)) > (limit := MAX_TEXT_BYTES if is_text(file) else MAX_PDF_BYTES):
        kind = "anything but a PDF" if is_text(file) else "a PDF"
        return f"it has {size:,} bytes and the limit for {kind} is {limit:,}; send a part of it"
    if not is_text(file):
        return None
    try:
        text = file.data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" not in text:
        return None if text.strip() else "it is empty"
    if Image(file.data).media_type:
        return "it is an image; pass it as Image(data)"
    return "it is neither a PDF nor UTF-8 text; save it as one of those"


def _name_problem(name: object) -> str | None:
    if isinstance(name, str) and len(name) <= MAX_NAME_CHARS and not _NOT_IN_NAMES.search(name):
        return None
    return f"its name must be a str of one line and at most {MAX_NAME_CHARS} characters"


def _url_problem(part: Image | File) -> str | None:
    if part.data:
        return "it has both data and a url; give one"
    url = part.url if isinstance(part.url, str) else ""
    if not url.startswith(("https://", "http://")) or not url.isprintable():
        kind = type(part).__name__
        return f"its url is not an http(s) address; pass a file's bytes as {kind}(data)"
    return None


def image_problem(image: Image) -> str | None:
    if image.url is not None:
        return _url_problem(image)
    if not isinstance(image.data, bytes) or image.media_type is None:
        return "its data is not the bytes of a PNG, JPEG, GIF or WebP file"
    if len(image.data) > MAX_IMAGE_BYTES:
        size = len(image.data)
        return f"it has {size:,} bytes and the limit is {MAX_IMAGE_BYTES:,}; make it smaller"
    try:
        width, height = _size(image)
    except struct.error:
        return "its file is cut short"
    if max(width, height) > MAX_SIDE:
        return f"it is {width} by {height} pixels and the limit is {MAX_SIDE} a side; scale it down"
    return None


def longest_side(image: Image) -> int:
    """In pixels, or 0 if that cannot be told, as for a url."""
    try:
        return max(_size(image))
    except struct.error:
        return 0


def _size(image: Image) -> tuple[int, ...]:
    data = image.data
    match image.media_type:
        case "image/png":
            return struct.unpack_from(">II", data, 16)
        case "image/gif":
            return struct.unpack_from("<HH", data, 6)
        case "image/jpeg":
            return _jpeg_size(data)
    if data[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(n, "little") for n in struct.unpack_from("3s3s", data, 24))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(n & 0x3FFF for n in struct.unpack_from("<HH", data, 26))


def _jpeg_size(data: bytes) -> tuple[int, ...]:
    at = 2
    while True:
        _, marker, length = struct.unpack_from(">BBH", data, at)
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):  # A start of frame.
            return struct.unpack_from(">HH", data, at + 5)[::-1]
        at += 1 if marker == 0xFF else 2 + length  # 0xFF is padding.
