"""How much a server may send before the client stops reading."""

from attrs import asdict, frozen

from bareloop.conversation.text import MAX_JSON_DEPTH
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.support import require_number

_MIB = 1 << 20


@frozen(kw_only=True)
class ReplyLimits:
    """Sizes count the bytes of a body after decompression."""

    event_bytes: int = 32 * _MIB
    reply_bytes: int = 128 * _MIB
    error_bytes: int = _MIB
    json_depth: int = MAX_JSON_DEPTH

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_number(name, value, least=1, whole=True)


def too_large(what: str, name: str, limit: int) -> ApiError:
    return ApiError(
        f"{what} is larger than {limit:,} bytes; if that is expected, "
        f"give open_client a higher limits=ReplyLimits({name}=...)",
        kind=ApiErrorKind.MALFORMED,
        retryable=False,
        code="too_large",
    )
