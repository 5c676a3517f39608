"""Gemini's calls: whole, told again, or streamed as values at JSON paths."""

import re
from itertools import islice
from typing import Any

from bareloop.clients.wires.accumulator import Accumulator
from bareloop.clients.wires.blocks import CallBlock
from bareloop.clients.wires.data import Json, objects, string
from bareloop.conversation.text import MAX_JSON_DEPTH

_STEP = re.compile(r"""\[(\d+)\]|\.([^.\[]+)|\['([^']*)'\]|\["([^"]*)"\]""")
_Path = tuple[str | int, ...]


class GeminiCalls:
    def __init__(self, reply: Accumulator) -> None:
        self._reply = reply
        self._known: dict[str, CallBlock] = {}  # By id or by signature.
        self._open: CallBlock | None = None
        self._values: dict[_Path, list[Any]] = {}

    def add(self, call: Json, signature: str) -> None:
        call_id, name = string(call.get("id")), string(call.get("name"))
        block = self._open
        if block is None or name not in ("", block.name) or call_id not in ("", block.given_id):
            self.close()
            # Without ids, alike calls are meant as such; but only one has a given signature.
            key = call_id or signature
            block = self._open = self._reply.open_call({}, follows=self._known.get(key))
            if key:
                self._known[key] = block
        # The second key marks a call that came with an id, and so must go back with one.
        news = {"thoughtSignature": signature} if signature else {}
        block.native = {**(block.native or {}), **news, **({"functionCall": {}} if call_id else {})}
        self._reply.call(block, call_id, name, call.get("args") or None)
        for piece in objects(call.get("partialArgs")):
            fields = ("stringValue", "numberValue", "boolValue")
            value = next((piece[field] for field in fields if field in piece), None)
            if (path := _path(piece["jsonPath"])) not in self._values:
                self._reply.kept.add(path)  # Each step may become an object.
            if isinstance(value, dict | list):
                self._reply.kept.add(value)
            self._values.setdefault(path, []).append(value)
            self._reply.active()
        if not call.get("willContinue"):
            self.close()

    def close(self) -> None:
        if block := self._open:
            arguments: Json = {}
            for path, pieces in self._values.items():
                _put(arguments, path, "".join(pieces) if isinstance(pieces[0], str) else pieces[-1])
            if arguments or not block.arguments.pieces:
                self._reply.call(block, arguments=arguments)
            self._reply.pass_on(block, moved_on=not block.given_id)
        self._open, self._values = None, {}


def _path(text: str) -> _Path:
    steps = [step.groups("") for step in islice(_STEP.finditer(text), MAX_JSON_DEPTH + 1)]
    if not 0 < len(steps) <= MAX_JSON_DEPTH:
        raise ValueError("an argument has no usable jsonPath")
    return tuple(int(index) if index else "".join(names) for index, *names in steps)


def _put(target: Any, path: _Path, value: Any) -> None:
    for step, following in zip(path, [*path[1:], None], strict=True):
        new = value if following is None else [] if isinstance(following, int) else {}
        if isinstance(target, dict):
            target.setdefault(str(step), new)
        elif step == len(target):
            target.append(new)
        target = target[step]
