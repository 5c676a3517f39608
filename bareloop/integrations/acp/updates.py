"""A loop's events and history as the updates that an editor shows."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator

from bareloop import (
    AttemptDiscarded,
    Event,
    File,
    Image,
    Message,
    MessageCompleted,
    Outcome,
    Reasoning,
    ReasoningDelta,
    Role,
    Source,
    Steered,
    Text,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    TurnStarted,
)
from bareloop.adapters import parse_arguments
from bareloop.integrations.acp.content import Content, fence, to_block, to_meta
from bareloop.integrations.acp.rpc import Json
from bareloop.integrations.workspace import Change, Question

_TEXT, _THOUGHT, _USER = "agent_message_chunk", "agent_thought_chunk", "user_message_chunk"
_TITLE_CHARS = 100
_PROGRESS_CHARS = 8000
_DIFF_CHARS = 4_000_000  # ACP's diff holds both versions whole.
_KINDS = {
    "read_file": "read",
    "list_files": "search",
    "search_files": "search",
    "write_file": "edit",
    "edit_file": "edit",
    "run_command": "execute",
}


class Narrator:
    """Tells one conversation. ACP cannot take a call back, so one shows once its reply is whole."""

    def __init__(self, send: Callable[[Json], object]) -> None:
        self._send = send
        self._ids: dict[str, str] = {}  # Of the messages under way, by kind.
        self._held = ""
        self._progress: dict[str, str] = {}  # The latest that each running call has reported.
        self._kept: dict[str, list[Json]] = {}  # What stays on show beside a call's result.
        self._commands: set[str] = set()  # Their results repeat their progress.

    def on_event(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self._piece(_TEXT, text)
            case ReasoningDelta(text):
                self._piece(_THOUGHT, text)
            case AttemptDiscarded():
                self._discard(event)
            case MessageCompleted(message):
                self._end_message()
                for call in message.tool_calls:
                    self._announce(call)
            case ToolProgress():
                self._report(event)
            case ToolStarted(call):
                if call.name == "run_command":
                    self._commands.add(call.id)
                self._update_call(call.id, {"status": "in_progress"})
            case ToolFinished(result):
                self._finish(result)
            case Steered(text):
                self._say(_USER, Text(text))
            case TurnStarted():  # The last turn may have been cut off in mid-message.
                self._end_message()

    def note(self, text: str) -> None:
        self._say(_TEXT, Text(f"[{text}]\n\n"))

    def usage(self, used: int, size: int) -> None:
        self._send({"sessionUpdate": "usage_update", "used": used, "size": size})

    def describe(self, question: Question) -> Json:
        """For a permission request: a write's diff or else every argument, with nothing hidden."""
        fields, change = _describe(question.call), question.change
        if change is None:
            given = fields.get("rawInput", {}).items()
            texts = [f"{k}:\n{v if isinstance(v, str) else json.dumps(v)}" for k, v in given]
            diff = []
        else:
            diff = [_diff(change)] if len(change.old or "") + len(change.new) < _DIFF_CHARS else []
            # An editor's own view may hide control characters, and a change of line endings.
            texts = [] if diff and _visible(change.diff) == change.diff else [change.diff]
        self._kept[question.call.id] = diff
        shown = filter(None, [question.warning, *(fence(_visible(text)) for text in texts)])
        return {**fields, "content": _content(map(Text, shown)) + diff}

    def replay(self, history: Iterable[Message]) -> Iterator[None]:
        """Pauses after each message, so that the caller can wait for the editor."""
        for message in history:
            if message.source is Source.LOOP:
                continue
            self._end_message()
            for part in message.parts:
                match part:
                    case Text() | Image() | File():
                        self._chunk(_USER if message.role is Role.USER else _TEXT, part)
                    case Reasoning(text) if text:
                        self._chunk(_THOUGHT, Text(text))
                    case ToolCall():
                        self._announce(part)
                    case ToolResult():
                        self._finish(part)
            yield

    def _piece(self, kind: str, text: str) -> None:
        # The halves of a surrogate pair may come in two deltas, and neither is valid alone.
        text, self._held = self._held + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._held = text[:-1], text[-1]
        if text:
            self._chunk(kind, Text(text))

    def _discard(self, event: AttemptDiscarded) -> None:
        """Nor can text be taken back, so the editor is told where the void part ends."""
        why = "" if event.error is None else f" The cause: {event.error}"
        if _TEXT in self._ids:
            kind, what = _TEXT, "The reply above broke off and is discarded"
        else:
            kind, what = _THOUGHT, "The request failed"
        self._chunk(kind, Text(f"\n\n[{what}. Trying again.{why}]\n\n"), _meta=to_meta(event))
        self._end_message()

    def _say(self, kind: str, part: Text) -> None:
        self._end_message()
        self._chunk(kind, part)
        self._end_message()

    def _chunk(self, kind: str, part: Content, **extra: Json) -> None:
        if kind not in self._ids:
            self._ids[kind] = os.urandom(12).hex()
        fields = {"messageId": self._ids[kind], "content": to_block(part), **extra}
        self._send({"sessionUpdate": kind, **fields})

    def _end_message(self) -> None:
        self._ids, self._held = {}, ""

    def _announce(self, call: ToolCall) -> None:
        self._send({"sessionUpdate": "tool_call", **_describe(call)})

    def _report(self, event: ToolProgress) -> None:
        """An update replaces a call's content, so each one has the recent output whole."""
        recent = (self._progress.get(event.call_id, "") + event.text)[-_PROGRESS_CHARS:]
        self._progress[event.call_id] = recent
        self._update_call(event.call_id, {"content": [_aside(recent)], "_meta": to_meta(event)})

    def _finish(self, result: ToolResult) -> None:
        call_id, ok = result.call_id, result.outcome is Outcome.OK
        kept, progress = self._kept.pop(call_id, []), self._progress.pop(call_id, "")
        reported = [_aside(progress)] if progress and call_id not in self._commands else []
        self._commands.discard(call_id)
        parts = [Text(fence(p.text)) if isinstance(p, Text) else p for p in result.parts]
        fields = {
            "status": "completed" if ok else "failed",
            "content": _content(parts) + reported + (kept if ok else []),
            "_meta": to_meta(ToolResult(result.call_id, (), result.outcome)),
        }
        self._update_call(result.call_id, fields)

    def _update_call(self, call_id: str, fields: Json) -> None:
        self._send({"sessionUpdate": "tool_call_update", "toolCallId": call_id, **fields})


def _diff(change: Change) -> Json:
    return {"type": "diff", "path": str(change.path), "oldText": change.old, "newText": change.new}


def _aside(text: str) -> Json:
    """Shown with a call, though the model does not get it."""
    block = to_block(Text(fence(text))) | {"annotations": {"audience": ["user"]}}
    return {"type": "content", "content": block}


def _describe(call: ToolCall) -> Json:
    fields: Json = {"toolCallId": call.id, "name": call.name, "status": "pending"}
    with contextlib.suppress(ValueError):
        fields["rawInput"] = parse_arguments(call.arguments)
    texts = (value for value in fields.get("rawInput", {}).values() if isinstance(value, str))
    title = _visible(f"{call.name} {next(texts, '')}".strip()[: _TITLE_CHARS + 1], keep="")
    title = title if len(title) <= _TITLE_CHARS else title[: _TITLE_CHARS - 3] + "..."
    return {**fields, "title": title, "kind": _KINDS.get(call.name, "other")}


def _content(parts: Iterable[Content]) -> list[Json]:
    return [{"type": "content", "content": to_block(part)} for part in parts]


def _visible(text: str, keep: str = "\n\t") -> str:
    return "".join(
        each if each.isprintable() or each in keep else each.encode("unicode_escape").decode()
        for each in text
    )
