"""How much a server may send before the client stops reading."""

from collections.abc import Container
from typing import Any

from attrs import asdict, frozen

from bareloop.conversation.text import MAX_JSON_DEPTH, MAX_JSON_VALUES
from bareloop.errors import ApiError, ApiErrorKind, advised
from bareloop.support import require_number

_MIB = 1 << 20


@frozen(kw_only=True)
class ReplyLimits:
    """How much a server may send. More is an `ApiError` with the code `too_large`, not retried.

    Sizes count the bytes after decompression: `event_bytes` (32 MiB) for one event of a stream,
    `reply_bytes` (128 MiB) for a reply, and `error_bytes` (1 MiB) for an error's body.

    One event, or a body that is not streamed, may nest `json_depth` (200) levels deep and hold
    `json_values` (250,000) values, which are counted before it is parsed. Over a whole stream, the
    provider's own data that is kept with the reply may hold four times as many. A call's arguments
    are always held to those two defaults, and get an error result if they exceed one.

    A reply may have `calls` (10,000) tool calls among its `parts` (100,000) parts.
    """

    event_bytes: int = 32 * _MIB
    reply_bytes: int = 128 * _MIB
    error_bytes: int = _MIB
    json_depth: int = MAX_JSON_DEPTH
    json_values: int = MAX_JSON_VALUES
    calls: int = 10_000
    parts: int = 100_000

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_number(name, value, least=1, whole=True)


class Kept:
    """Counts the JSON values that are kept with a reply, where each can take 25 times its size."""

    def __init__(self, limits: ReplyLimits) -> None:
        self._room = self._most = 4 * limits.json_values

    def add(self, data: Any, known: Container[str] = ()) -> None:
        """Count what is inside an object or an array, less the `known` keys that it overwrites."""
        self._room += sum(key in known for key in data) if known else 0
        inside = [data]
        while inside:
            each = inside.pop()
            self._room -= len(each)
            if self._room < 0:
                what = "the provider's data in the reply"
                raise too_large(what, "json_values", self._most, "JSON values")
            values = each.values() if isinstance(each, dict) else each
            inside += [value for value in values if value and isinstance(value, dict | list)]


def too_large(what: str, name: str, limit: int, unit: str = "bytes") -> ApiError:
    error = ApiError(
        f"{what} is larger than {limit:,} {unit}",
        kind=ApiErrorKind.MALFORMED,
        retryable=False,
        code="too_large",
    )
    advice = f"if that is expected, give open_client a higher limits=ReplyLimits({name}=...)"
    return advised(error, "code", advice)
