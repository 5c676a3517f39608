"""From the bodies of responses to a reply, within the limits and without holding up other tasks."""

from codecs import BOM_UTF8, getincrementaldecoder
from collections.abc import AsyncIterator, Callable, Sequence
from math import inf
from typing import TypeVar

import trio
from attrs import evolve

from bareloop.clients.limits import ReplyLimits, too_large
from bareloop.clients.sse import Failure, SseDecoder
from bareloop.clients.wires import Wire
from bareloop.clients.wires.data import to_bytes
from bareloop.clients.wires.decoder import PING
from bareloop.conversation.text import JsonOutline, has_more_values
from bareloop.errors import ApiError
from bareloop.protocols import Delta, Emit, Reply, Request
from bareloop.support import aside

T = TypeVar("T")

_PADDING = b" \t\r\n" + BOM_UTF8
# Pings alone keep a reply alive for this many seconds, so that it ends even without a handler.
_LONGEST_SILENCE = 3600
# Decoding this many characters at once, or joining this much, can take ten milliseconds.
LONG_TEXT = 1 << 16
_LONG_REPLY = 1 << 20
_MANY_PARTS = 1000
# One read can hold thousands of chunks or events that give no delta, and so never yield in `emit`.
_FAIR_SHARE = 256


class ReplyReader:
    """Reads one attempt's reply, which may take several responses. It raises `ApiError`."""

    def __init__(self, wire: Wire, request: Request, limits: ReplyLimits, emit: Emit) -> None:
        self._decoder = wire.decoder(request, limits=limits)
        self._decoder.expect(spec.name for spec in request.tools)
        self._model = wire.model
        self._limits = limits
        # A reply that was asked for whole is shown whole, however it comes.
        self._emit = emit if request.stream else _discard
        self._room = limits.reply_bytes
        self._quiet = 0
        self._shown = False  # For a reply that comes in one piece, the loop makes the deltas.

    async def read(self, chunks: AsyncIterator[bytes], content_type: str) -> Reply | None:
        """Read a successful response. None means: post `continued(body)`, and read that too."""
        decoder, start = self._decoder, b""
        async for chunk in chunks:
            self._spend(len(chunk))
            if start := chunk.lstrip(_PADDING):
                break
            await self._share()
        if _is_stream(start, content_type):
            self._shown = True
            await self._stream(start, chunks)
        else:
            await self._whole(start, chunks)
        self._check_counts()
        if decoder.continuation:
            return None
        size = self._limits.reply_bytes - self._room
        heavy = size > _LONG_REPLY or len(decoder.blocks) > _MANY_PARTS
        deltas = await aside(decoder.flush) if heavy else decoder.flush()
        if self._shown:
            for delta in deltas:
                await self._emit(delta)
        reply = decoder.finish()
        if reply.message.model:
            return reply
        return evolve(reply, message=evolve(reply.message, model=self._model))

    def continued(self, body: bytes) -> bytes:
        """The first request's body, changed to ask for the rest of the reply."""
        return body[:-1] + b"," + to_bytes(self._decoder.resume())[1:]

    async def _whole(self, start: bytes, chunks: AsyncIterator[bytes]) -> None:
        text = await self._text(start, chunks)
        deltas = await aside(self._decoder.take, text, large=len(text) >= LONG_TEXT)
        self._check_counts()
        self._shown |= bool(self._decoder.continuation)
        if self._shown:
            for delta in deltas:
                await self._emit(delta)

    async def _text(self, start: bytes, chunks: AsyncIterator[bytes]) -> str:
        """The body. Its values are counted as it comes, so that a bomb is never inflated."""
        decode, outline = getincrementaldecoder("utf-8")("replace").decode, JsonOutline()
        pieces, values, chunk = list[str](), 0, start
        while True:
            for at in range(0, len(chunk), LONG_TEXT):
                pieces.append(decode(chunk[at : at + LONG_TEXT]))
                values += outline.count_values(pieces[-1])
                if values > self._limits.json_values:
                    raise self._too_many_values()
            await self._share()
            if (following := await anext(chunks, None)) is None:
                return "".join([*pieces, decode(b"", True)])
            self._spend(len(chunk := following))

    async def _stream(self, start: bytes, chunks: AsyncIterator[bytes]) -> None:
        decoder, emit = self._decoder, self._emit
        sse = SseDecoder(self._limits.event_bytes)
        short = min(LONG_TEXT, self._limits.json_values)
        events, ended = sse.feed(start), False
        patience = inf
        unchecked, step = 0, min(LONG_TEXT, self._room)
        while True:
            for event in events:
                if type(event) is not str:
                    take = decoder.fail if isinstance(event, Failure) else decoder.stray
                    await self._decode(take, event)
                    await self._share()
                    continue
                if len(event) < short:
                    deltas: Sequence[Delta] = decoder.feed(event)
                else:
                    deltas = await self._decode(decoder.feed, event)
                if deltas is PING:
                    patience = min(patience, trio.current_time() + _LONGEST_SILENCE)
                    if trio.current_time() > patience:
                        await self._share()
                        continue
                elif deltas:
                    patience = inf
                else:
                    await self._share()
                for delta in deltas:
                    await emit(delta)
                if decoder.done:
                    ended = True
                    break
            if ended:
                return self._spend(unchecked)
            if not events:
                await self._share()
            events.clear()
            try:
                chunk = await chunks.__anext__()
            except StopAsyncIteration:
                events, ended = await aside(sse.finish, large=sse.held >= LONG_TEXT), True
            else:
                # The limits are looked at only now and then, which spares every delta the cost.
                if (unchecked := unchecked + len(chunk)) > step:
                    self._spend(unchecked)
                    self._check_counts()
                    unchecked, step = 0, min(LONG_TEXT, self._room)
                events = sse.feed(chunk)

    async def _decode(self, decode: Callable[[str], T], text: str) -> T:
        def checked() -> T:
            if has_more_values(text, self._limits.json_values):
                raise self._too_many_values()
            return decode(text)

        return checked() if len(text) < LONG_TEXT else await aside(checked)

    def _too_many_values(self) -> ApiError:
        return too_large("the reply", "json_values", self._limits.json_values, "JSON values")

    async def _share(self) -> None:
        self._quiet += 1
        if not self._quiet % _FAIR_SHARE:
            await trio.lowlevel.checkpoint()

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large("the reply", "reply_bytes", self._limits.reply_bytes)

    def _check_counts(self) -> None:
        if self._decoder.calls > self._limits.calls:
            raise too_large("the reply", "calls", self._limits.calls, "calls")
        if len(self._decoder.blocks) > self._limits.parts:
            raise too_large("the reply", "parts", self._limits.parts, "parts")


def _is_stream(start: bytes, content_type: str) -> bool:
    """Servers ignore `stream` and mislabel what they send, so go by how the body begins."""
    if "text/event-stream" in content_type.lower():
        return start[:1] not in (b"{", b"[")
    return start[:1] in b"deir:"  # data, event, id, retry, a comment, or nothing at all.


async def _discard(delta: Delta) -> None:
    pass
