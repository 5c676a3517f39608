"""How much a server may send before the client stops reading."""

from attrs import asdict, frozen

from bareloop.conversation.text import MAX_JSON_DEPTH, MAX_JSON_VALUES
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.support import require_number

_MIB = 1 << 20


@frozen(kw_only=True)
class ReplyLimits:
    """How much a server may send. More is an `ApiError` with the code `too_large`, not retried.

    Sizes count the bytes after decompression: `event_bytes` (32 MiB) for one event of a stream,
    `reply_bytes` (128 MiB) for a reply, and `error_bytes` (1 MiB) for an error's body.

    One event, or a body that is not streamed, may nest `json_depth` (200) levels deep and hold
    `json_values` (250,000) values, which are counted before it is parsed. A call's arguments are
    always held to those two defaults, and get an error result if they exceed one.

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


def too_large(what: str, name: str, limit: int, unit: str = "bytes") -> ApiError:
    return ApiError(
        f"{what} is larger than {limit:,} {unit}; if that is expected, "
        f"give open_client a higher limits=ReplyLimits({name}=...)",
        kind=ApiErrorKind.MALFORMED,
        retryable=False,
        code="too_large",
    )
