"""Which call a piece in a Chat Completions stream belongs to.

Servers omit indexes and ids, reuse them, and change them in the middle of a call.
"""

from typing import Any

from bareloop.clients.wires.accumulator import Accumulator
from bareloop.clients.wires.blocks import CallBlock
from bareloop.clients.wires.data import Json, mapping, string

_CALL = ("index", "id", "type", "function", "custom")  # Any other field is the server's metadata.


class ChatCalls:
    def __init__(self, reply: Accumulator) -> None:
        self._reply = reply
        self._by_index: dict[int, CallBlock] = {}
        self._by_id: dict[str, CallBlock] = {}
        self._latest: CallBlock | None = None

    def add(self, pieces: list[Json]) -> None:
        """Take the pieces in one event."""
        known = len(self._reply.blocks)
        for piece in pieces:
            function = mapping(piece.get("function"))
            if len(piece) == 2 and len(function) == 1 and type(piece.get("index")) is int:
                # Nearly every piece is only more arguments for the latest call.
                block = self._by_index.get(piece["index"])
                if block and block is self._latest and "arguments" in function:
                    self._reply.call(block, arguments=function["arguments"])
                    continue
            call_id, name = _id(piece.get("id")), string(function.get("name"))
            index, arguments = _index(piece.get("index")), function.get("arguments")
            metadata = {key: value for key, value in piece.items() if value and key not in _CALL}
            if not (call_id or name or arguments or metadata):
                continue
            block = self._find(index, call_id, name, arguments)
            if block is None or self._is_another(block, index, call_id, name, arguments):
                block = self._reply.open_call()
            elif name and _is_told_anew(block, arguments):
                # Alike calls side by side in one event are meant; in two, one may be an echo.
                block = self._reply.open_call(follows=block if block.place < known else None)
            self._latest = block
            if index is not None:
                self._by_index[index] = block
            if call_id:
                self._by_id[call_id] = block
            self._reply.call(block, call_id, name, arguments)
            if metadata:
                self._reply.kept.add(metadata, block.native or ())
                block.native = merge(block.native or {}, metadata)
                self._reply.active()

    def _find(self, index: int | None, call_id: str, name: str, arguments: Any) -> CallBlock | None:
        latest = self._latest
        if index is None:
            return self._by_id.get(call_id, latest)
        if index in self._by_index:
            there = self._by_index[index]
            return there if call_id == there.given_id else self._by_id.get(call_id, there)
        # A new index begins a call, unless the server counts the pieces.
        block = self._by_id.get(call_id) if call_id else None if name else latest
        if block is None or block.arguments.is_whole() or (name and not arguments):
            return None
        return None if _begins(arguments) and (name or block.arguments.pieces) else block

    def _is_another(
        self, block: CallBlock, index: int | None, call_id: str, name: str, arguments: Any
    ) -> bool:
        if not (name or call_id):
            return False
        written, tools = block.arguments, self._reply.tools
        other_id = call_id and block.given_id and call_id != block.given_id
        may_grow = block.name and not block.started and not (other_id and block.name in tools)
        if name and may_grow and self._reply.continues(block.name, name):
            return False
        if other_id:
            if written.pieces and not written.is_whole() and name in ("", block.name):
                # A new id on each piece, unless this one starts afresh.
                grown = written.is_start_of(str(arguments)) and [arguments] != written.pieces
                goes_on = grown or not _begins(arguments)
                return not (arguments and goes_on) and (bool(name) or index is None)
            if not written.pieces and call_id.startswith(block.given_id) and not arguments:
                return False
            return bool(name and block.name) or (index is None and bool(written.pieces))
        if not name or not block.name or name == block.name:
            return False
        return (index is None and not call_id) or written.is_whole() or {name, block.name} <= tools


def _is_told_anew(block: CallBlock, arguments: Any) -> bool:
    return bool(block.name) and (not arguments or _begins(arguments)) and block.arguments.is_whole()


def _begins(arguments: Any) -> bool:
    return isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")


def _id(value: object) -> str:
    return str(value) if type(value) in (str, int) else ""


def _index(value: object) -> int | None:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    # Longer integers can all have one hash.
    return int(value) if isinstance(value, int | float) and abs(value) < 2**64 else None


def merge(known: Json, news: Json) -> Json:
    """Add metadata that comes in pieces."""
    for name, value in news.items():
        if isinstance(value, dict) and isinstance(known.get(name), dict):
            merge(known[name], value)
        elif value or name not in known:
            known[name] = value
    return known
