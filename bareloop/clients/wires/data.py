"""JSON as the wires read and write it.

There are two kinds of readers. `string`, `mapping` and `objects` are for what the answer depends
on, and raise for a wrong type. `label`, `count` and the `any_` ones take a wrong type as absent.
"""

import base64
import hashlib
import json
from typing import Any, TypeVar

from bareloop.conversation.messages import File, Image
from bareloop.conversation.text import valid_unicode

Json = dict[str, Any]
T = TypeVar("T")

dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def to_bytes(value: object) -> bytes:
    text = dumps(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return valid_unicode(text).encode()


def string(value: object) -> str:
    """A field that should be a string, or empty if it is absent."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError(f"expected a string, got {type(value).__name__}")


def mapping(value: object) -> Json:
    if value is None or isinstance(value, dict):
        return value or {}
    raise TypeError(f"expected an object, got {type(value).__name__}")


def objects(value: object) -> list[Json]:
    """A field that should be an array of objects, less any nulls."""
    found = any_objects(value)
    if value is None or (isinstance(value, list) and len(found) + value.count(None) == len(value)):
        return found
    raise TypeError("expected an array of objects")


def position(value: T) -> T:
    """An index to use as a key. Huge integers could share one hash, and so slow every lookup."""
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("an index is out of range")
    return value


def label(value: object) -> str:
    return valid_unicode(value) if isinstance(value, str) else ""


def any_mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def any_objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def count(source: object, *names: str) -> int:
    """The first of these token counts that is there."""
    if not isinstance(source, dict):
        return 0
    for name in names:
        value = source.get(name)
        if isinstance(value, str) and value.isdecimal() and len(value) < 16:
            value = int(value)
        if value and type(value) in (int, float) and 0 < value < 2**53:
            return int(value)
    return 0


def present(source: Json, *but: str) -> Json:
    """The fields that are not null."""
    return {key: value for key, value in source.items() if value is not None and key not in but}


def overlay(base: Json, extra: Json) -> Json:
    """`extra` laid over `base`: objects are merged, lists are extended, and None removes."""
    merged = dict(base)
    for key, value in extra.items():
        old = merged.get(key)
        if value is None:
            merged.pop(key, None)
        elif isinstance(old, dict) and isinstance(value, dict):
            merged[key] = overlay(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            merged[key] = old + [each for each in value if each not in old]
        else:
            merged[key] = value
    return merged


def digest(text: str) -> str:
    """Nine letters or digits, which every provider takes as a call id or in a name."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def image_in(data: object) -> Image | None:
    """The image in some base64 or at a url, if it is of a type that an `Image` can hold."""
    text = label(data)
    if text.startswith(("https://", "http://")):
        return Image(url=text)
    try:
        image = Image(base64.b64decode(text.rpartition(";base64,")[2], validate=True))
    except ValueError:
        return None
    return image if image.media_type else None


def base64_of(part: Image | File) -> str:
    return base64.b64encode(part.data).decode()


def url_of(part: Image | File) -> str:
    return part.url or f"data:{part.media_type};base64,{base64_of(part)}"
