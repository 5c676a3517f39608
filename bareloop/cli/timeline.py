"""`bareloop sessions show`: all that a journal says happened, in order. No I/O.

Unlike a transcript, it has the turns that were rewound and the attempts that failed.
"""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from attrs import asdict

from bareloop import Deny, Message, Outcome, Role, ToolCall, ToolResult, to_dict
from bareloop.cli.narrator import call_line, local_time, result_line, tokens, with_attachments
from bareloop.cli.text import describe, one_line
from bareloop.conversation import records as stored
from bareloop.conversation.records import Record, usage_of
from bareloop.conversation.rules import is_prompt
from bareloop.conversation.text import literal

_NOTE_CHARS = 300


class TimelineEntry(NamedTuple):
    """A record, the calls of the agents that it happened in, and its `text` for people, if any."""

    position: int
    at: datetime | None
    inside: tuple[ToolCall, ...]
    record: Record
    text: str

    def as_json(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "at": self.at and self.at.isoformat(),
            "agent": [call.name for call in self.inside],
            "path": [call.id for call in self.inside],
            "text": self.text,
            "usage": asdict(usage_of(self.record)),
            "record": to_dict(self.record),
        }


class Timeline:
    """Words a journal's records. If it is `plain`, it leaves out all but the conversation."""

    def __init__(self, width: int, *, plain: bool) -> None:
        self._width = width
        self._plain = plain
        # These go by a call's path of ids, since an id is only unique within one agent.
        self._calls: dict[tuple[str, ...], ToolCall] = {}
        self._running: set[tuple[str, ...]] = set()

    def entries(self, records: Iterable[Record]) -> Iterator[TimelineEntry]:
        for position, record in enumerate(records):
            at, path, inside = record.at, tuple[str, ...](), tuple[ToolCall, ...]()
            while isinstance(record, stored.AgentRecord):
                inside = (*inside, self._call(path, record.call_id))
                path, record = (*path, record.call_id), record.record
            text = "\n".join(self._said(record, path))
            if not self._plain and (note := self._note(record, path)):
                text = f"[{one_line(note, _NOTE_CHARS)}]"
            if not (isinstance(record, stored.Snapshot) and record.reason == "checkpoint"):
                yield TimelineEntry(position, at, inside, record, text)

    def lines(self, records: Iterable[Record]) -> Iterator[str]:
        """Each entry with its local time, and under the agents that it happened in."""
        day = None
        for position, at, inside, record, text in self.entries(records):
            is_new_turn = isinstance(record, stored.MessageAdded) and is_prompt(record.message)
            if is_new_turn and position and not inside:
                yield ""
            if self._plain:
                yield from [text] if text and not inside else []
                continue
            if (at := at and at.astimezone()) and day != at.date():
                day = at.date()
                yield f"{at:%Y-%m-%d %Z}"
            if (usage := usage_of(record)).input_tokens or usage.output_tokens:
                text = f"{text}\n[tokens: {tokens(usage)}]".removeprefix("\n")
            time = f"{at:%H:%M:%S}" if at else ""
            lead = "".join(f"  {literal(call.name)} | " for call in inside)
            for line in text.split("\n") if text else ():
                yield f"{time:8}  {lead}{line}".rstrip()
                time = ""

    def _call(self, path: tuple[str, ...], call_id: str) -> ToolCall:
        return self._calls.get((*path, call_id)) or ToolCall(call_id, call_id)

    def _said(self, record: Record, path: tuple[str, ...]) -> Iterator[str]:
        """The lines of a record that is part of the conversation itself."""
        match record:
            case stored.MessageAdded(message):
                yield from self._message(message, path)
            case stored.CallFinished(result):
                yield from self._message(Message(Role.TOOL, [result]), path)
            case stored.Snapshot("seeded", messages):
                for message in messages:
                    yield from self._message(message, path)
            case stored.Snapshot("rewound"):
                yield "[the last turn was dropped here]"
            case stored.Snapshot("compacted"):
                yield "[the history was compacted here]"

    def _message(self, message: Message, path: tuple[str, ...]) -> Iterator[str]:
        if message.role is Role.USER:
            yield f"> {with_attachments(message)}"
        elif message.role is Role.ASSISTANT and message.text:
            yield message.text.rstrip("\n")
        if message.partial:
            yield "[stopped]"
        for call in message.tool_calls:
            self._calls[*path, call.id] = call
            self._running.discard((*path, call.id))
            line = f"-> {call.name} {call.arguments}" if self._plain else call_line(call)
            yield one_line(line, self._width)
        for result in message.tool_results:
            yield result_line(self._call(path, result.call_id).name, result, self._width)

    def _note(self, record: Record, path: tuple[str, ...]) -> str | None:
        """What any other record says happened, unless that goes without saying."""
        match record:
            case stored.CallSuspended(call, question=question):
                is_approval = not record.external and (*path, call.id) not in self._running
                wanted = "approval" if is_approval else "an answer"
                if record.until:
                    wanted += f" until {local_time(record.until)}"
                return f"{call.name} waits for {wanted}{f': {question}' if question else ''}"
            case stored.CallResolved(call, None, by=by):
                is_edit = call != self._call(path, call.id)
                return f"{call.name} approved{_by(by)}" + f", as {call.arguments}" * is_edit
            case stored.CallResolved(call, ToolResult(outcome=outcome), by=by):
                return (
                    f"{call.name} {'denied' if outcome is Outcome.DENIED else 'answered'}{_by(by)}"
                )
            case stored.WaitEnded(call_id, _, None):
                return f"a timer woke {self._call(path, call_id).name}"
            case stored.WaitEnded(call_id, _, answer, by=by):
                return f"{self._call(path, call_id).name} answered{_by(by)}: {_answer(answer)}"
            case stored.CallStarted(call_id) if (*path, call_id) in self._running:
                return f"{self._call(path, call_id).name} is entered again"
            case stored.CallStarted(call_id):
                self._running.add((*path, call_id))
            case stored.AttemptFailed(error):
                return f"attempt failed: {describe(error)}"
            case stored.AnswerRefused(_, correction):
                return f"answer sent back: {correction.text}"
            case stored.SetupChanged(changes):
                return f"set-up: {_setup(changes)}"
            case stored.TurnConfigured(metadata=metadata, scheduled=due):
                facts = [f"begun by a timer for {local_time(due)}"] if due else []
                return "; ".join(facts + [f"metadata: {_answer(metadata)}"] * bool(metadata))
            case stored.TurnResumed():
                return "the turn goes on"
            case stored.TurnClosed(_, reason, error) if reason != "suspended":
                return f"turn ended: {reason}{f': {describe(error)}' if error else ''}"
            case stored.Forked():
                return "forked from another conversation"
        return None


def _by(who: str | None) -> str:
    return f" by {who}" if who else ""


def _answer(answer: object) -> str:
    match answer:
        case Deny(reason):
            return f"denied: {reason}"
        case ToolResult(text=text) | ToolCall(arguments=text):
            return text
    return json.dumps(answer, ensure_ascii=False)


def _setup(changes: dict[str, Any]) -> str:
    parts = [f"model {changes['model']}"] if changes.get("model") else []
    if "system" in changes:
        parts.append(f"system prompt of {len(changes['system'] or ''):,} characters")
    if "tools" in changes:
        parts.append(f"tools: {', '.join(each['name'] for each in changes['tools']) or 'none'}")
    return "; ".join(parts)
