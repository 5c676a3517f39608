"""From the bodies of responses to a reply, in bounded memory and linear time.

A body is decompressed, and then cut into JSON texts: one for each event of a stream, or else one
for the whole body. The wire's decoder turns each text into deltas. Sizes are checked as the bytes
come, and a text's values are counted before it is parsed.
"""

import zlib
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping, Sequence
from math import inf

import trio
from attrs import evolve

from bareloop.clients.limits import ReplyLimits, too_large
from bareloop.clients.sse import ErrorEvent, SseDecoder, StrayLines
from bareloop.clients.wires import Wire
from bareloop.clients.wires.data import to_bytes
from bareloop.clients.wires.decoder import PING
from bareloop.conversation.text import JsonOutline, has_more_values
from bareloop.errors import ApiError, ApiErrorKind
from bareloop.protocols import Delta, Emit, Reply, Request

_PADDING = b" \t\r\n" + BOM_UTF8
# Pings alone keep a reply alive for this many seconds, so that it ends even without a handler.
_LONGEST_SILENCE = 3600
# One read can hold thousands of events that give no delta, and so never yield in `emit`.
_FAIR_SHARE = 256
_PIECE = 64 * 1024


class ReplyReader:
    """Reads one attempt's reply, which may take several responses. It raises `ApiError`."""

    def __init__(self, wire: Wire, request: Request, limits: ReplyLimits, emit: Emit) -> None:
        self._decoder = wire.decoder(request, limits=limits)
        self._model = wire.model
        self._limits = limits
        # A reply that was asked for whole is shown whole, however it comes.
        self._emit = emit if request.stream else _discard
        self._size = 0
        self._pings_count_until = inf
        self._in_pieces = False  # For a reply that comes in one piece, the loop makes the deltas.

    async def read(self, chunks: AsyncIterator[bytes], content_type: str) -> Reply | None:
        """Read a successful response. None means: post `continued(body)`, and read that too."""
        decoder, limits = self._decoder, self._limits
        sse, whole, outline, values = None, bytearray(), JsonOutline(), 0
        async for chunk in chunks:
            self._size += len(chunk)
            if self._size > limits.reply_bytes:
                raise too_large("the reply", "reply_bytes", limits.reply_bytes)
            if not (sse or whole):
                chunk = chunk.lstrip(_PADDING)
                if chunk and _is_stream(chunk, content_type):
                    sse, self._in_pieces = SseDecoder(limits.event_bytes), True
            if sse:
                await self._take_events(sse.feed(chunk))
            else:
                whole += chunk
                values += outline.count_values(chunk.decode("latin-1"))  # Only ASCII counts.
                if values > limits.json_values:
                    raise self._too_many_values()
            if decoder.done:
                break
            del chunk  # Or every stream that waits would hold on to its last read.
        else:
            if sse:
                await self._take_events(sse.finish())
            elif whole:
                await self._take_whole(whole.decode(errors="replace"))
        if decoder.continuation:
            return None
        await self._show(decoder.flush())
        reply = decoder.finish()
        if reply.message.model:
            return reply
        return evolve(reply, message=evolve(reply.message, model=self._model))

    def continued(self, body: bytes) -> bytes:
        """The first request's body, changed to ask for the rest of the reply."""
        return body[:-1] + b"," + to_bytes(self._decoder.resume())[1:]

    async def _take_whole(self, text: str) -> None:
        deltas = self._decoder.take(text)
        self._check_counts()
        self._in_pieces |= bool(self._decoder.continuation)
        await self._show(deltas)

    async def _take_events(self, events: list[str]) -> None:
        decoder = self._decoder
        for number, event in enumerate(events, 1):
            if not number % _FAIR_SHARE:
                await trio.lowlevel.checkpoint()
            if has_more_values(event, self._limits.json_values):
                raise self._too_many_values()
            if type(event) is ErrorEvent:
                decoder.fail(event)
            elif type(event) is StrayLines:
                decoder.stray(event)
            elif (deltas := decoder.feed(event)) is PING:
                await self._ping()
            else:
                for delta in deltas:
                    self._pings_count_until = inf
                    await self._emit(delta)
            if decoder.done:
                break
        self._check_counts()

    async def _ping(self) -> None:
        now = trio.current_time()
        self._pings_count_until = min(self._pings_count_until, now + _LONGEST_SILENCE)
        if now <= self._pings_count_until:
            await self._show(PING)

    async def _show(self, deltas: Sequence[Delta]) -> None:
        if self._in_pieces:
            for delta in deltas:
                await self._emit(delta)

    def _too_many_values(self) -> ApiError:
        return too_large("the reply", "json_values", self._limits.json_values, "JSON values")

    def _check_counts(self) -> None:
        if self._decoder.calls > self._limits.calls:
            raise too_large("the reply", "calls", self._limits.calls, "calls")
        if len(self._decoder.blocks) > self._limits.parts:
            raise too_large("the reply", "parts", self._limits.parts, "parts")


def _is_stream(start: bytes, content_type: str) -> bool:
    """Servers ignore `stream` and mislabel what they send, so go by how the body begins."""
    if "text/event-stream" in content_type.lower():
        return start[:1] not in (b"{", b"[")
    return start[:1] in b"deir:"  # data, event, id, retry, or a comment.


async def _discard(delta: Delta) -> None:
    pass


def decompressed(chunks: AsyncIterator[bytes], headers: Mapping[str, str]) -> AsyncIterator[bytes]:
    encoding = headers.get("content-encoding", "").strip().lower()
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
    """A compressed body, a piece at a time. httpx would inflate 64 KiB into 64 MiB in one go."""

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
