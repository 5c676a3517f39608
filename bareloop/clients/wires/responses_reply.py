"""Replies from OpenAI's Responses API and its look-alikes.

An item is told up to three times: in deltas, in its `done` event and in the final response. Any
of these may be missing, so each adds what the ones before it left out.
"""

from typing import Any

from attrs import define

from bareloop.clients.wires.accumulator import Block
from bareloop.clients.wires.chat_reply import openai_usage
from bareloop.clients.wires.data import Json, mapping, objects, present, string
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure
from bareloop.conversation.messages import Opaque, Part, Reasoning, StopReason, Text, ToolCall
from bareloop.errors import ApiErrorKind

_KINDS: dict[str, type[Part]] = {"message": Text, "reasoning": Reasoning, "function_call": ToolCall}
_DELTAS: dict[str, type[Part]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Text,
    "response.reasoning_summary_text.delta": Reasoning,
    "response.reasoning_text.delta": Reasoning,
    "response.reasoning.delta": Reasoning,
    "response.function_call_arguments.delta": ToolCall,
}
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_WORK = ("_call", "mcp_list_tools")  # In the names of a server-side tool's events.


@define(eq=False)
class _Item:
    block: Block
    done: bool = False
    #: The event that carries its reasoning: a summary would repeat the raw text.
    channel: str | None = None


class ResponsesDecoder(Decoder):
    def _start(self) -> None:
        # By kind and then by index, by id or by call id; the latest of a kind is under None.
        self._items: dict[tuple[type, object], _Item] = {}
        self._count = 0
        self._refused = self._cut_call = self._has_calls = False

    def _event(self, event: Json) -> None:
        name = event.get("type")
        if kind := _DELTAS.get(string(name)):
            index = event.get("output_index")
            item = self._items.get((kind, index)) if index is not None else None
            item = item or self._find(kind, index, event.get("item_id")) or self._add(kind, index)
            if kind is Text:
                self._refused |= name == "response.refusal.delta" and bool(event["delta"])
                self._reply.write(item.block, event["delta"])
            elif kind is ToolCall:
                self._reply.call(item.block, arguments=string(event["delta"]))
            elif item.channel in (None, name):
                item.channel = name if event["delta"] else item.channel
                self._reply.write(item.block, event["delta"])
            elif event["delta"]:
                self._reply.active()
        elif name == "response.output_item.added":
            self._added(event["item"], event.get("output_index"))
        elif name == "response.output_item.done":
            fields, index = event["item"], event.get("output_index")
            known = self._find(_kind(fields), index, fields.get("id"), fields.get("call_id"))
            if known and known.done and not _is_repeat(known, fields, index):
                known = None
            self._done(known or self._added(fields, index), fields)
        elif name == "response.function_call_arguments.done":
            if item := self._find(ToolCall, event.get("output_index"), event.get("item_id")):
                self._reply.settle(item.block, string(event.get("arguments")))
        elif name in _ENDS:
            self._response(event["response"], name.removeprefix("response."))
            self.done = self.complete = True
        elif name in ("error", "response.error"):
            raise error_in_reply(event)
        elif name and any(word in name for word in _WORK) and event.get("delta") != "":
            self._reply.active()

    def _body(self, body: Any) -> None:
        if not isinstance(body.get("output"), list) and not body.get("status"):
            raise ValueError("the response has no output")
        self._response(body, "completed")

    def _find(self, kind: type, index: object, id: object, call_id: object = None) -> _Item | None:
        """Ids may change from event to event, and indexes may be missing."""
        keys = [("call", call_id), ("id", id)]
        order = [*keys, None] if index is None else [index, *keys]
        found = [self._items[kind, key] for key in order if (kind, key) in self._items]
        same_call = [item for item in found if item.block.given_id == call_id]
        return next(iter(same_call or found), None)

    def _add(self, kind: type[Part], index: object) -> _Item:
        self._count += 1
        item = self._items[kind, None] = self._items[kind, index] = _Item(self._reply.open(kind))
        return item

    def _added(self, fields: Json, index: object) -> _Item:
        kind = _kind(fields)
        item = self._items.get((kind, index))
        if item and index is not None and item.block.given_id == (fields.get("call_id") or None):
            return item  # Announced twice, but it must run once.
        item = self._add(kind, index)
        if item_id := string(fields.get("id")):
            self._items[kind, ("id", item_id)] = item
        if kind is ToolCall:
            self._has_calls = True
            if call_id := string(fields.get("call_id")):
                self._items[kind, ("call", call_id)] = item
            self._reply.call(item.block, call_id, string(fields.get("name")))
        elif kind is not Text:
            self._reply.active()
        return item

    def _done(self, item: _Item, fields: Json) -> None:
        if item.done:
            return
        item.done, block = True, item.block
        if block.kind is Text:
            parts = objects(fields.get("content"))
            self._refused |= any(part.get("type") == "refusal" for part in parts)
            self._reply.settle(block, _text(parts))
            block.native = _strings(fields, "id", "phase")
        elif block.kind is ToolCall:
            self._cut_call |= fields.get("status") == "incomplete"
            self._reply.call(block, string(fields.get("call_id")), string(fields.get("name")))
            if isinstance(arguments := fields.get("arguments"), dict):
                self._reply.call(block, arguments=None if block.pieces else arguments)
            else:
                self._reply.settle(block, string(arguments))
            block.native = _strings(fields, "id", "namespace")
        else:
            if block.kind is Reasoning:
                summary, raw = (_text(objects(fields.get(name))) for name in ("summary", "content"))
                self._reply.settle(block, summary or raw)
                string(fields.get("encrypted_content"))
            block.native = present(fields)
            self._reply.active()

    def _response(self, response: Json, ending: str) -> None:
        status = string(response.get("status")) if ending in ("completed", "done") else ending
        if response.get("error"):
            raise error_in_reply({"error": response["error"]})
        if status in ("failed", "cancelled", "queued", "in_progress"):
            raise failure(ApiErrorKind.SERVER, status, f"the response ended as {status!r}")

        output = objects(response.get("output"))
        unseen = len(output) - self._count
        whole = not self._count
        for index, fields in enumerate(output):
            known = self._find(_kind(fields), index, fields.get("id"), fields.get("call_id"))
            if known and not whole:
                self._done(known, fields)
            elif unseen > 0:
                unseen -= 1
                self._done(self._added(fields, index), fields)

        reason = string(mapping(response.get("incomplete_details")).get("reason"))
        if reason == "content_filter":
            self._reply.stop_reason = StopReason.CONTENT_FILTER
        elif reason in ("max_output_tokens", "max_tokens") or self._cut_call:
            self._reply.stop_reason = StopReason.MAX_TOKENS
        elif status == "incomplete":  # Whatever cut it short, its calls must not run.
            self._reply.stop_reason = StopReason.MAX_TOKENS if self._has_calls else StopReason.OTHER
        elif self._refused:
            self._reply.stop_reason = StopReason.REFUSAL
        if usage := response.get("usage"):
            self._reply.count(used := openai_usage(usage, "input_tokens", "output_tokens"))
            # llama-server calls every response complete, and has no field for saying otherwise.
            if used.output_tokens == self._max_tokens and "incomplete_details" not in response:
                self._reply.stop_reason = StopReason.MAX_TOKENS


def _kind(item: Json) -> type[Part]:
    return _KINDS.get(string(item["type"]), Opaque)


def _is_repeat(item: _Item, fields: Json, index: object) -> bool:
    if call_id := fields.get("call_id"):
        return bool(call_id == item.block.given_id) or item.block.kind is not ToolCall
    return index is not None


def _text(parts: list[Json]) -> str:
    return "".join(string(part.get("text") or part.get("refusal")) for part in parts)


def _strings(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if string(fields.get(name))}
