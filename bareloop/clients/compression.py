"""Compressed bodies, a piece at a time: httpx would inflate 64 KiB into 64 MiB in one go."""

import zlib
from collections.abc import AsyncIterator

import trio

from bareloop.errors import ApiError, ApiErrorKind

_PIECE = 1 << 16


def decompressed(chunks: AsyncIterator[bytes], content_encoding: str) -> AsyncIterator[bytes]:
    encoding = content_encoding.strip().lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        return _Inflated(chunks)
    # Some servers name a character set here, and httpx and browsers let it pass.
    if encoding in ("br", "zstd", "compress") or "," in encoding:
        raise ApiError(
            f"the reply is compressed as {encoding[:40]!r}, which was not asked for; "
            "have the server or proxy send gzip, or no compression",
            kind=ApiErrorKind.MALFORMED,
            retryable=False,
        )
    return chunks


class _Inflated:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._input = b""
        self._zlib: zlib._Decompress | None = None
        self._backlog = False

    def __aiter__(self) -> "_Inflated":
        return self

    async def __anext__(self) -> bytes:
        while True:
            if self._input or self._backlog:
                await trio.lowlevel.checkpoint()
                if piece := self._inflate():
                    return piece
            elif (chunk := await anext(self._chunks, None)) is not None:
                self._input = chunk
            elif self._zlib is None:
                raise StopAsyncIteration
            else:
                raise ApiError(
                    "the compressed reply ended early; try again", kind=ApiErrorKind.TRUNCATED
                )

    def _inflate(self) -> bytes:
        if self._zlib is None:
            # "deflate" comes with or without its header, and gzip may have several members.
            has_header = self._input[0] == 0x1F or self._input[0] & 0x0F == zlib.DEFLATED
            self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        try:
            piece = self._zlib.decompress(self._input, _PIECE)
        except zlib.error as error:
            raise ApiError(
                f"the reply does not decompress ({error}); try again", kind=ApiErrorKind.MALFORMED
            ) from None
        if self._zlib.eof:
            self._input, self._backlog, self._zlib = self._zlib.unused_data, False, None
        else:
            self._input, self._backlog = self._zlib.unconsumed_tail, len(piece) == _PIECE
        return piece
