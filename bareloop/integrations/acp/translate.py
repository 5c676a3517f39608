"""An agent's updates as the events and messages of a turn.

ACP has no rounds, so they are inferred: a reply is whole when one of its calls moves on from
`pending`, when text follows a call, or when the text's `messageId` changes.
"""

import json

from attrs import define, evolve, field

from bareloop import (
    AttemptDiscarded,
    File,
    Image,
    Message,
    MessageCompleted,
    Outcome,
    Reasoning,
    ReasoningDelta,
    Role,
    StopReason,
    Text,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    Turn,
    Usage,
)
from bareloop.adapters import unfinished, valid_unicode
from bareloop.integrations.acp.content import Content, from_block, from_meta, unfence
from bareloop.integrations.acp.rpc import Json, as_list, as_object, as_text

_UNFINISHED = (None, "pending", "in_progress")


@define
class SeenIds:
    """The ids from earlier turns. An update does not name its turn, so these show a late one."""

    #: The calls that the last turn left open and, if it was cancelled, all its calls and messages.
    cut_off: set[str] = field(factory=set)
    #: The messages of all earlier turns.
    messages: set[str] = field(factory=set)


@define(eq=False)
class AgentCall:
    """One of the agent's tool calls, as far as its updates have told of it."""

    id: str
    #: The fields of all its updates. Arguments often come later than the call itself.
    fields: Json = field(factory=dict)
    started: bool = False
    #: Its outcome if it never runs. It is None unless it has asked for permission and lacks it.
    if_unrun: Outcome | None = None
    result: ToolResult | None = None
    progress: str = ""

    @property
    def value(self) -> ToolCall:
        name, kind, title = (as_text(self.fields.get(key)) for key in ("name", "kind", "title"))
        name = name or (kind if kind != "other" else "") or title or "other"
        return ToolCall(self.id, name, _json(self.fields.get("rawInput", {})), native=self.fields)


@define
class _AgentReply:
    """The pieces of one assistant message."""

    thoughts: list[str] = field(factory=list)
    texts: list[str] = field(factory=list)
    media: list[Image | File] = field(factory=list)
    calls: list[AgentCall] = field(factory=list)
    text_id: str = ""
    stop_reason: StopReason | None = None

    def message(self, turn_id: str) -> Message:
        thought, text = valid_unicode("".join(self.thoughts)), valid_unicode("".join(self.texts))
        said = [part for part in (Reasoning(thought), Text(text)) if part.text]
        parts = [*said, *self.media, *(call.value for call in self.calls)]
        return Message(
            Role.ASSISTANT, parts, origin="acp", turn_id=turn_id, stop_reason=self.stop_reason
        )


class Translator:
    """Publishes one turn's events as its updates come, and gives its messages at the end."""

    def __init__(self, turn: Turn, seen: SeenIds) -> None:
        self._turn = turn
        self._seen = seen
        self._messages: set[str] = set()
        self._call_ids: set[str] = set()
        # Chunks with the id of an earlier turn's message: they are late, or the id is used again.
        self._with_old_ids: list[Json] = []
        self._calls: dict[str, AgentCall] = {}
        self._replies: list[_AgentReply] = []
        self._open: _AgentReply | None = None

    def update(self, update: Json) -> None:
        match update.get("sessionUpdate"):
            case "agent_message_chunk":
                self._chunk(update, thought=False)
            case "agent_thought_chunk":
                self._chunk(update, thought=True)
            case "tool_call" | "tool_call_update":
                if call := self._merge(update):
                    self._advance(call, update)
                    self._report(call, update)

    def asking(self, update: Json) -> AgentCall | None:
        """The call that a permission request is about, unless it belongs to the last turn."""
        if call := self._merge(update):
            call.if_unrun = Outcome.NOT_STARTED
            self._complete_reply_of(call)
        return call

    def complete(self, reason: StopReason) -> None:
        """The reply under way, if any, is whole."""
        if (reply := self._open) is None:
            return
        self._open = None
        reply.stop_reason = StopReason.TOOL_CALL if reply.calls else reason
        message = reply.message(self._turn.id)
        for call in message.tool_calls:
            self._turn.publish(ToolCallDelta(call.id, call.arguments))
        self._turn.publish(MessageCompleted(message, Usage(complete=False), reply.stop_reason))

    def answered(self, reason: StopReason) -> None:
        """The agent has answered the prompt."""
        # If all of the turn's text had old ids, it was not late: this agent uses ids again.
        if self._with_old_ids and not any(reply.texts for reply in self._replies):
            self._seen.messages.clear()
            for update in self._with_old_ids:
                self.update(update)
        self.complete(reason)

    def close(self, reason: StopReason, *, cut_short: bool) -> list[Message]:
        """Answer the open calls, and give the turn's messages."""
        left_open = {call_id for call_id, call in self._calls.items() if call.result is None}
        self._seen.cut_off = {*self._messages, *self._calls} if cut_short else left_open
        self._seen.messages |= self._messages
        if self._open and self._open.calls:
            self.complete(reason)
        messages = []
        for reply in self._replies:
            message = reply.message(self._turn.id)
            if reply is not self._open:
                messages += [message] if message.parts else []
            elif message.text.strip() and reason is not StopReason.ERROR:
                messages.append(
                    evolve(message, parts=message.text, partial=True, stop_reason=reason)
                )
            if results := [call.result or self._abandon(call) for call in reply.calls]:
                messages.append(Message(Role.TOOL, results, turn_id=self._turn.id))
        return messages

    def _reply(self) -> _AgentReply:
        if self._open is None:
            self._open = _AgentReply()
            self._replies.append(self._open)
            self._turn.round = len(self._replies)
        return self._open

    def _chunk(self, update: Json, *, thought: bool) -> None:
        if message_id := as_text(update.get("messageId")):
            if message_id in self._seen.cut_off:
                return
            if message_id in self._seen.messages:
                self._with_old_ids.append(update)
                return
            self._messages.add(message_id)
        if self._open and self._open.calls:
            self.complete(StopReason.TOOL_CALL)
        if discarded := from_meta(update.get("_meta"), AttemptDiscarded):
            self._reply()
            self._open = self._replies[-1] = _AgentReply()
            self._turn.publish(discarded)
            return
        block = as_object(update.get("content"))
        # Text is taken as it is, because the halves of a surrogate pair may come in two chunks.
        part = Text(text) if isinstance(text := block.get("text"), str) else _part(block)
        if not isinstance(part, Text):
            self._reply().media.append(part)
        elif part.text and thought:
            self._reply().thoughts.append(part.text)
            self._turn.publish(ReasoningDelta(part.text))
        elif part.text:
            if message_id and self._open and self._open.text_id not in ("", message_id):
                self.complete(StopReason.PAUSE)
            reply = self._reply()
            reply.text_id = message_id or reply.text_id
            reply.texts.append(part.text)
            self._turn.publish(TextDelta(part.text))

    def _merge(self, update: Json) -> AgentCall | None:
        """Agents do not always announce a call, so any mention of a new id makes one."""
        call_id = as_text(update.get("toolCallId"))
        announced = update.get("sessionUpdate") == "tool_call"
        call = self._calls.get(call_id)
        if not call_id or (call is None and call_id in self._seen.cut_off and not announced):
            return None
        given = {k: v for k, v in update.items() if v is not None and k != "sessionUpdate"}
        if call is None or (call.result and announced and update.get("status") in _UNFINISHED):
            # Some agents use an id again, and results are matched by id.
            unique = call_id if call is None else f"{call_id}_{len(self._call_ids)}"
            self._calls[call_id] = call = AgentCall(unique, given)
            self._call_ids.add(unique)
            self._reply().calls.append(call)
            self._turn.publish(ToolCallStarted(call.id, call.value.name))
        else:
            call.fields = call.fields | given
        return call

    def _complete_reply_of(self, call: AgentCall) -> None:
        if self._open and call in self._open.calls:
            self.complete(StopReason.TOOL_CALL)

    def _advance(self, call: AgentCall, update: Json) -> None:
        """Start or finish the call, if the update's status says so."""
        status = update.get("status")
        if call.result or status not in ("in_progress", "completed", "failed"):
            return
        self._complete_reply_of(call)
        exact = from_meta(update.get("_meta"), ToolResult)  # Another bareloop says how it went.
        ran = status != "failed" or not (exact or call.if_unrun)
        if ran and not call.started:
            call.started = True
            self._turn.publish(ToolStarted(call.value))
        if status == "in_progress":
            call.if_unrun = None  # It runs, with permission or without.
            return
        parts = _output(call.fields, ours=bool(exact))
        if exact:
            outcome = exact.outcome
            parts = [Text(unfence(p.text)) if isinstance(p, Text) else p for p in parts]
        elif status == "completed":
            outcome = Outcome.OK
        else:
            outcome = call.if_unrun or (
                Outcome.INTERRUPTED if self._turn.stopping else Outcome.ERROR
            )
        self._finish(call, ToolResult(call.id, parts or "(no output)", outcome))

    def _report(self, call: AgentCall, update: Json) -> None:
        """Publish progress. An update repeats all of a call's content, so only its end is new."""
        if not call.started or call.result or not update.get("content"):
            return
        if exact := from_meta(update.get("_meta"), ToolProgress):
            news = exact.text
        else:
            text = "\n".join(part.text for part in _output(update) if isinstance(part, Text))
            news, call.progress = text.removeprefix(call.progress), text
        if news:
            self._turn.publish(ToolProgress(call.id, news))

    def _abandon(self, call: AgentCall) -> ToolResult:
        if call.if_unrun is Outcome.DENIED:
            return self._finish(call, ToolResult(call.id, "Denied.", Outcome.DENIED))
        # Agents need not report `in_progress`, so a pending call may well have begun.
        return self._finish(call, unfinished(call.id, began=call.if_unrun is None))

    def _finish(self, call: AgentCall, result: ToolResult) -> ToolResult:
        call.result = result
        self._turn.publish(ToolFinished(result))
        return result


def _output(fields: Json, *, ours: bool = False) -> list[Content]:
    """A call's result. If the agent is a bareloop (`ours`), its diffs and progress are left out."""
    parts: list[Content] = []
    for item in as_list(fields.get("content")):
        match item:
            case {"type": "content", "content": {"annotations": {"audience": ["user"]}}} if ours:
                pass
            case {"type": "content", "content": block}:
                parts.append(_part(block))
            case {"type": "diff", "path": str(path), "newText": str(text)} if not ours:
                parts.append(Text(as_text(f"[New text in {path}]\n{text}")))
    if not parts and (raw := fields.get("rawOutput")) is not None:
        parts.append(Text(as_text(raw) if isinstance(raw, str) else _json(raw)))
    return parts


def _part(block: object) -> Content:
    try:
        return from_block(block)
    except ValueError:
        kind = as_text(as_object(block).get("type"))[:100]
        return Text(f"[Content of the type {kind!r} was left out.]" if kind else "")


def _json(value: object) -> str:
    return valid_unicode(json.dumps(value, ensure_ascii=False))
