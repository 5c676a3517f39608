"""A loop's events as the updates that an editor shows."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from attrs import Factory, define

from bareloop import (
    AttemptDiscarded,
    Event,
    Image,
    MessageCompleted,
    Outcome,
    PendingCall,
    ReasoningDelta,
    Steered,
    Text,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    ToolSuspended,
    TurnStarted,
)
from bareloop.adapters import parse_arguments
from bareloop.conversation.past import PastTurn
from bareloop.conversation.text import literal
from bareloop.eventlog import unwrap
from bareloop.integrations.acp.content import Content, fence, to_block, to_meta
from bareloop.integrations.acp.rpc import Json
from bareloop.integrations.workspace import Change, Question
from bareloop.stores.reader import events_in

_TEXT, _THOUGHT, _USER = "agent_message_chunk", "agent_thought_chunk", "user_message_chunk"
_LAYOUT = "\n\t"
_TITLE_CHARS = 100
_PROGRESS_CHARS = 8000
_DIFF_CHARS = 4_000_000  # ACP's diff holds both versions whole.
_WITHDRAWN = ToolResult("", "The call was withdrawn.", Outcome.INTERRUPTED)
_KINDS = {"read": "read", "write": "edit", "command": "execute"}  # By a tool's `effect`.

#: The ids of the agents' calls that a call runs inside, outermost first, and then its own.
CallPath = tuple[str, ...]


class UpdateSender:
    """Shows one conversation, live or from its journal, through the same events.

    ACP cannot take a call back, so one shows once its reply is whole. An inner agent's calls show
    as calls too, with the agent's name in their titles, and its text shows under its own call.
    """

    def __init__(self, send: Callable[[Json], object]) -> None:
        self.send = send
        #: Gives the `effect` of one of the loop's own tools.
        self.effect_of: Callable[[str], str | None] = lambda name: None
        self._ids: dict[str, str] = {}  # Of the messages under way, by kind.
        self._held = ""
        self._calls: dict[CallPath, _ShownCall] = {}  # Those that have no result yet.
        self._uses = Counter[str]()

    def on_event(self, outer: Event) -> None:
        inside, event = unwrap(outer)
        match event:
            case MessageCompleted(message):
                if not inside:
                    for image in (part for part in message.parts if isinstance(part, Image)):
                        self._chunk(_TEXT, image)
                    self._end_message()
                for call in message.tool_calls:
                    self._announce(inside, call)
                if inside and message.text:
                    self._report(inside, message.text + "\n")
            case ToolProgress(call_id, text):
                self._report((*inside, call_id), text)
            case ToolStarted(call):
                self._update_call((*inside, call.id), {"status": "in_progress"})
            case ToolSuspended(call):
                content = _content([_verbatim(_wait_text(call))])
                self._update_call((*inside, *call.path), {"status": "pending", "content": content})
            case ToolFinished(result):
                self._finish((*inside, result.call_id), result)
            case _ if inside:
                pass
            case TextDelta(text):
                self._piece(_TEXT, text)
            case ReasoningDelta(text):
                self._piece(_THOUGHT, text)
            case AttemptDiscarded():
                self._discard(event)
            case Steered(text):
                self._say(_USER, Text(text))
            case TurnStarted():  # The last turn may have been cut off in mid-message.
                self._end_message()

    def withdraw_open_calls(self) -> None:
        """A new prompt answers them without any event."""
        for path in [*self._calls]:
            self._finish(path, _WITHDRAWN)

    def note(self, text: str) -> None:
        self._say(_TEXT, Text(f"[{text}]\n\n"))

    def usage(self, used: int, size: int) -> None:
        self.send({"sessionUpdate": "usage_update", "used": used, "size": size})

    def describe(self, path: CallPath, question: Question) -> Json:
        """For a permission request: a write's diff or else every argument, with nothing hidden."""
        if path not in self._calls:
            self._announce(path[:-1], question.call)
        shown_call, change = self._calls[path], question.change
        fields = shown_call.describe(question.call)
        if change is None:
            given = fields.get("rawInput", {}).items()
            texts = [f"{k}:\n{v if isinstance(v, str) else json.dumps(v)}" for k, v in given]
            diff = []
        else:
            diff = [_diff(change)] if len(change.old or "") + len(change.new) < _DIFF_CHARS else []
            # An editor's own view may hide control characters, and a change of line endings.
            is_plain = literal(change.diff, keep=_LAYOUT) == change.diff
            texts = [] if diff and is_plain else [change.diff]
        shown_call.diff = diff
        shown = [_verbatim(text) for text in [question.warning, *texts] if text]
        return {**fields, "content": _content(shown) + diff}

    def replay(self, turn: PastTurn) -> Iterator[None]:
        """Pauses after each event, so that the caller can wait for the editor."""
        self._end_message()
        for part in turn.prompt.parts:
            if isinstance(part, Content):
                self._chunk(_USER, part)
        self._end_message()
        for event in events_in(turn):
            if not isinstance(event, AttemptDiscarded | ToolStarted):  # They left no trace.
                self.on_event(event)
            yield

    def _piece(self, kind: str, text: str) -> None:
        # The halves of a surrogate pair may come in two deltas, and neither is valid alone.
        text, self._held = self._held + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._held = text[:-1], text[-1]
        if text:
            self._chunk(kind, Text(text))

    def _discard(self, event: AttemptDiscarded) -> None:
        """ACP cannot take text back, so the editor is told where the discarded part ends."""
        why = "" if event.error is None else f" The cause: {event.error}"
        if _TEXT in self._ids and event.error is None:
            kind, what = _TEXT, "The reply above is discarded"
        elif _TEXT in self._ids:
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
        self.send({"sessionUpdate": kind, **fields})

    def _end_message(self) -> None:
        self._ids, self._held = {}, ""

    def _announce(self, inside: CallPath, call: ToolCall) -> None:
        # An id is unique in a session, though a model may use it again after a compaction.
        stem = "/".join([*inside, call.id])
        self._uses[stem] += 1
        acp_id = stem if self._uses[stem] == 1 else f"{stem}~{self._uses[stem]}"
        agent = self._calls[inside].label + " > " if inside in self._calls else ""
        effect = None if inside else self.effect_of(call.name)
        shown = self._calls[(*inside, call.id)] = _ShownCall(acp_id, agent + call.name, effect)
        self.send({"sessionUpdate": "tool_call", **shown.describe(call)})

    def _report(self, path: CallPath, text: str) -> None:
        """An update replaces a call's content, so each one has the recent output whole."""
        # A write reports its diff, which would take the place of the editor's own view of it.
        if (shown := self._calls.get(path)) and not shown.diff:
            shown.progress = (shown.progress + text)[-_PROGRESS_CHARS:]
            meta = to_meta(ToolProgress(shown.acp_id, text))
            self._update_call(path, {"content": [_for_user(shown.progress)], "_meta": meta})

    def _finish(self, path: CallPath, result: ToolResult) -> None:
        if (shown := self._calls.get(path)) is None:
            return
        for inner in [each for each in self._calls if each[:-1] == path]:  # Its agent's open calls.
            self._finish(inner, _WITHDRAWN)
        ok = result.outcome is Outcome.OK
        is_repeat = shown.effect == "command"  # Its result has all of its progress.
        reported = [_for_user(shown.progress)] if shown.progress and not is_repeat else []
        parts = [Text(fence(p.text)) if isinstance(p, Text) else p for p in result.parts]
        fields = {
            "status": "completed" if ok else "failed",
            "content": _content(parts) + reported + (shown.diff if ok else []),
            "_meta": to_meta(ToolResult(shown.acp_id, (), result.outcome)),
        }
        self._update_call(path, fields)
        del self._calls[path]

    def _update_call(self, path: CallPath, fields: Json) -> None:
        if shown := self._calls.get(path):
            self.send({"sessionUpdate": "tool_call_update", "toolCallId": shown.acp_id, **fields})


@define
class _ShownCall:
    """A call that the editor knows, with what stays on show beside its result."""

    acp_id: str
    label: str
    effect: str | None
    progress: str = ""
    diff: list[Json] = Factory(list)

    def describe(self, call: ToolCall) -> Json:
        fields: Json = {"toolCallId": self.acp_id, "name": call.name, "status": "pending"}
        with contextlib.suppress(ValueError):
            fields["rawInput"] = parse_arguments(call.arguments)
        texts = (value for value in fields.get("rawInput", {}).values() if isinstance(value, str))
        title = literal(f"{self.label} {next(texts, '')}".strip()[: _TITLE_CHARS + 1])
        title = title if len(title) <= _TITLE_CHARS else title[: _TITLE_CHARS - 3] + "..."
        return {**fields, "title": title, "kind": _KINDS.get(self.effect or "", "other")}


def _wait_text(call: PendingCall) -> str:
    until = f"It waits until {call.until:%Y-%m-%d %H:%M:%S %Z}." if call.until else None
    return "\n".join(filter(None, [call.question, until])) or "It waits for an answer."


def _verbatim(text: str) -> Text:
    return Text(fence(literal(text, keep=_LAYOUT)))


def _diff(change: Change) -> Json:
    return {"type": "diff", "path": str(change.path), "oldText": change.old, "newText": change.new}


def _for_user(text: str) -> Json:
    """Shown with a call, though the model does not get it."""
    block = to_block(Text(fence(text))) | {"annotations": {"audience": ["user"]}}
    return {"type": "content", "content": block}


def _content(parts: Iterable[Content]) -> list[Json]:
    return [{"type": "content", "content": to_block(part)} for part in parts]
