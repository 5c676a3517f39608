"""Replies from OpenAI's Responses API and its look-alikes.

An item is told up to three times: in deltas, in its `done` event and in the final response. Any
of these may be missing, so each adds what the ones before it left out.
"""

from typing import Any

from attrs import Factory, define

from bareloop.clients.wires.blocks import Block, CallBlock, is_placeholder
from bareloop.clients.wires.chat_reply import openai_usage
from bareloop.clients.wires.citations import from_openai
from bareloop.clients.wires.data import (
    Json,
    any_mapping,
    any_objects,
    count,
    dumps,
    image_in,
    label,
    objects,
    position,
    present,
    string,
)
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_in_reply, failure, tidy
from bareloop.conversation.messages import (
    Image,
    Opaque,
    Part,
    Reasoning,
    StopReason,
    Text,
    ToolCall,
)
from bareloop.errors import ApiError, ApiErrorKind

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
# The provider waits for its caller to answer these.
_FOR_THE_CALLER = (
    *("computer_call", "custom_tool_call", "local_shell_call", "apply_patch_call"),
    "mcp_approval_request",
)


@define(eq=False)
class _OutputItem:
    """One of the server's output items, beside the block that we make of it."""

    block: Block
    done: bool = False
    server_id: str = ""
    #: The arguments in its `done` event.
    told: str = ""
    #: The event that carries its reasoning: a summary would repeat the raw text.
    channel: str | None = None
    #: Where each of a message's later contents begins in its text.
    starts: dict[int, int] = Factory(dict)

    @property
    def call_id(self) -> str:
        return self.block.given_id if isinstance(self.block, CallBlock) else ""


class ResponsesDecoder(Decoder):
    """Finds the item that each event is about, by whichever of its keys the server gives."""

    def _start(self) -> None:
        # By kind and then by index, by id or by call id; the latest of a kind is under None.
        self._items: dict[tuple[type, object], _OutputItem] = {}
        self._count = 0
        self._working: set[_OutputItem] = set()
        self._refused = self._cut_call = self._has_calls = False

    def _event(self, event: Json) -> None:
        name = event.get("type")
        if type(name) is not str:
            return
        if kind := _DELTAS.get(name):
            index = event.get("output_index")
            item = self._items.get((kind, index)) if index is not None else None
            item = item or self._find(kind, index, event.get("item_id")) or self._add(kind, index)
            if kind is Text:
                self._refused |= name == "response.refusal.delta" and bool(event["delta"])
                self._reply.write(item.block, event["delta"])
            elif isinstance(item.block, CallBlock):
                self._reply.call(item.block, arguments=event["delta"])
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
                self._reply.settle(item.block, _arguments(event))
        elif name in ("response.content_part.added", "response.output_text.annotation.added"):
            if item := self._find(Text, event.get("output_index"), event.get("item_id")):
                self._annotate(item, count(event, "content_index"), event.get("annotation"))
        elif name in _ENDS:
            self._response(event["response"], name.removeprefix("response."))
            self.done = self.complete = True
        elif name in ("error", "response.error"):
            raise error_in_reply(event)
        elif any(word in name for word in _WORK) and event.get("delta") != "":
            self._reply.active()

    def _body(self, body: Any) -> None:
        if not isinstance(body.get("output"), list) and not body.get("status"):
            raise ValueError("the response has no output")
        self._response(body, "completed")

    def _at_work(self) -> bool:
        return bool(self._working)

    def _end(self) -> None:
        for block in self._reply.blocks:
            if block.kind is Opaque and block.native and needs_answer(block.native):
                raise _unanswerable(block.native)

    def _annotate(self, item: _OutputItem, content: int, annotation: object) -> None:
        if annotation is None:
            item.starts.setdefault(content, item.block.length())
        elif item.block.offset is not None and (not content or content in item.starts):
            offset = item.block.offset + item.starts.get(content, 0)
            self._reply.cite(from_openai(any_mapping(annotation), offset))

    def _find(
        self, kind: type, index: object, id: object, call_id: object = None
    ) -> _OutputItem | None:
        """Ids may change from event to event, and indexes may be missing."""
        keys = [("call", call_id), ("id", label(id))]
        order = [*keys, None] if index is None else [index, *keys]
        found = [self._items[kind, key] for key in order if (kind, key) in self._items]
        same_call = [item for item in found if item.call_id == call_id]
        return next(iter(same_call or found), None)

    def _add(self, kind: type[Part], index: object) -> _OutputItem:
        self._count, index = self._count + 1, position(index)
        item = self._items[kind, None] = self._items[kind, index] = _OutputItem(
            self._reply.open(kind)
        )
        if kind is not Text:
            self._working.add(item)
        return item

    def _added(self, fields: Json, index: object) -> _OutputItem:
        kind = _kind(fields)
        item = self._items.get((kind, index))
        if item and index is not None and item.call_id == (fields.get("call_id") or None):
            return item  # Announced twice, but it must run once.
        # A call's arguments may come before it is announced.
        if not (item and isinstance(item.block, CallBlock) and not item.block.name):
            item = self._add(kind, index)
        if item_id := label(fields.get("id")):
            self._items[kind, ("id", item_id)] = item
        if isinstance(item.block, CallBlock):
            self._has_calls = True
            if call_id := string(fields.get("call_id")):
                self._items[kind, ("call", call_id)] = item
            self._reply.call(item.block, call_id, string(fields.get("name")))
        elif kind is not Text:
            self._reply.active()
            self._server_tool(item, fields)
        return item

    def _server_tool(self, item: _OutputItem, fields: Json) -> None:
        kind = fields["type"]
        if item.block.kind is Opaque and kind.endswith("_call") and not needs_answer(fields):
            name = label(fields.get("name")) or kind.removesuffix("_call")
            item.server_id = item.server_id or label(fields.get("id")) or f"{name}_{self._count}"
            self._reply.server_tool(item.server_id, name, finished=item.done)

    def _done(self, item: _OutputItem, fields: Json) -> None:
        if item.done:
            return
        item.done, block = True, item.block
        self._working.discard(item)
        self._reply.kept.add(fields)
        if block.kind is Text:
            parts = objects(fields.get("content"))
            self._refused |= any(part.get("type") == "refusal" for part in parts)
            self._reply.settle(block, _text(parts))
            block.native = _strings(fields, "id", "phase")
            start = 0
            for content, part in enumerate(parts):
                item.starts[content] = start
                start += len(_text([part]))
                if not part.keys() & {"text", "refusal"}:
                    self._reply.keep(label(part.get("type")) or "content", part)
                for annotation in any_objects(part.get("annotations")):
                    self._annotate(item, content, annotation)
        elif isinstance(block, CallBlock):
            self._cut_call |= fields.get("status") == "incomplete"
            self._reply.call(block, string(fields.get("call_id")), string(fields.get("name")))
            item.told = _arguments(fields)
            self._reply.settle(block, item.told)
            block.native = _strings(fields, "id", "namespace")
        else:
            if block.kind is Reasoning:
                summary, raw = (any_objects(fields.get(name)) for name in ("summary", "content"))
                self._reply.settle(block, _text(summary) or _text(raw))
                string(fields.get("encrypted_content"))
            self._server_tool(item, fields)
            block.native = present(fields)
            if fields["type"] == "image_generation_call" and (
                image := image_in(fields.get("result"))
            ):
                block.kind, block.image = Image, image
                block.native = _strings(fields, "type", "id", "revised_prompt")
            self._reply.active()

    def _response(self, response: Json, ending: str) -> None:
        status = label(response.get("status")) if ending in ("completed", "done") else ending
        if response.get("error"):
            raise error_in_reply({"error": response["error"]})
        if status in ("failed", "cancelled", "queued", "in_progress"):
            raise failure(ApiErrorKind.SERVER, status, f"the response ended as {status!r}")

        self._reply.model = label(response.get("model"))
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

        reason = any_mapping(response.get("incomplete_details")).get("reason")
        if reason == "content_filter":
            self._reply.stop_reason = StopReason.CONTENT_FILTER
        elif reason in ("max_output_tokens", "max_tokens") or self._cut_call:
            self._reply.stop_reason = StopReason.MAX_TOKENS
        elif status == "incomplete":  # Whatever cut it short, its calls must not run.
            self._reply.stop_reason = StopReason.MAX_TOKENS if self._has_calls else StopReason.OTHER
        elif self._refused:
            self._reply.stop_reason = StopReason.REFUSAL
        if used := openai_usage(response.get("usage") or None, "input_tokens", "output_tokens"):
            self._reply.count(used)
            # llama-server calls every response complete, and has no field for saying otherwise.
            if used.output_tokens == self._max_tokens and "incomplete_details" not in response:
                self._reply.stop_reason = StopReason.MAX_TOKENS


def needs_answer(item: Json) -> bool:
    """Whether the provider waits for us to act on this item, which is no function call."""
    if item.get("type") == "shell_call":
        return any_mapping(item.get("environment")).get("type") != "container_reference"
    return item.get("type") in _FOR_THE_CALLER or item.get("execution") == "client"


def _unanswerable(item: Json) -> ApiError:
    if item["type"] == "mcp_approval_request":
        tool = tidy(label(item.get("name")), 100)
        problem = (
            f"the provider asks for approval to run the hosted MCP tool {tool!r}, so it has not "
            "run; connect with open_mcp, whose calls meet the loop's guards, or give that tool "
            '"require_approval": "never" in extra_body'
        )
    else:
        problem = (
            f"the model made a {tidy(item['type'], 100)}, which the provider leaves to its caller "
            "to run; take that tool out of extra_body, and give the loop a tool for the job"
        )
    return ApiError(problem, kind=ApiErrorKind.BAD_REQUEST, code="unanswerable_call")


def _kind(item: Json) -> type[Part]:
    return _KINDS.get(string(item["type"]), Opaque)


def _is_repeat(item: _OutputItem, fields: Json, index: object) -> bool:
    if call_id := fields.get("call_id"):
        if not isinstance(item.block, CallBlock):
            return True
        told = _arguments(fields)
        return call_id == item.call_id and (is_placeholder(told) or told == item.told)
    return index is not None


def _arguments(fields: Json) -> str:
    arguments = fields.get("arguments")
    return dumps(arguments) if isinstance(arguments, dict) else string(arguments)


def _text(parts: list[Json]) -> str:
    return "".join(string(part.get("text") or part.get("refusal")) for part in parts)


def _strings(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if label(fields.get(name))}
