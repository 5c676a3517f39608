"""Which images the providers take. One that is refused would poison each later request."""

import struct

from bareloop.conversation.messages import Image

# Anthropic's limits are the tightest: 5 MiB once encoded as base64, and 8,000 pixels a side.
MAX_IMAGE_BYTES = 5 * 1024 * 1024 * 3 // 4
MAX_SIDE = 8000


def image_problem(image: Image) -> str | None:
    if image.url is not None:
        if image.data:
            return "it has both data and a url; give one"
        url = image.url if isinstance(image.url, str) else ""
        if not url.startswith(("https://", "http://")) or not url.isprintable():
            return "its url is not an http(s) address; pass a file's bytes as Image(data)"
        return None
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
