"""`bareloop sessions show`: all that a journal says happened, in order. No I/O.

Unlike a transcript, it has the turns that were rewound and the attempts that failed.
"""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from attrs import asdict

from bareloop import Deny, Message, Outcome, Role, Source, ToolCall, ToolResult, Usage
from bareloop.cli.narrator import call_line, tokens, with_attachments
from bareloop.cli.text import describe, literal, one_line
from bareloop.conversation import records as stored
from bareloop.conversation.records import Record, usage_of

# The types of entry that make up the conversation itself.
_SAID = ("prompt", "steering", "note", "reply", "call", "result", "rewound", "compacted")
_NO_TIME = " " * 8


class Happening(NamedTuple):
    """One entry. `text` is for people, and may be empty. `facts` are JSON data."""

    type: str
    text: str
    facts: dict[str, Any]


class Timeline:
    """Takes a journal's records in order, and words each one."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._calls: dict[tuple[str, ...], ToolCall] = {}  # By their paths of call ids.
        self._started: dict[tuple[str, ...], datetime | None] = {}
        self._day = ""

    def entries(self, position: int, record: Record) -> Iterator[dict[str, Any]]:
        """What a record stands for, as JSON data."""
        at, path, agent = record.at, tuple[str, ...](), []
        while isinstance(record, stored.AgentRecord):
            path, record = (*path, record.call_id), record.record
            agent.append(self._call(path).name)
        where = {"position": position, "at": _iso(at), "agent": agent, "path": path}
        usage = usage_of(record)
        spent = {"usage": asdict(usage)} if usage.input_tokens or usage.output_tokens else {}
        for each in self._tell(record, path, at):
            yield {**where, "type": each.type, "text": each.text, **each.facts, **spent}
            spent = {}

    def lines(self, entry: dict[str, Any]) -> Iterator[str]:
        """An entry with its local time, under the agents that it happened in."""
        if not entry["text"] and "usage" not in entry:
            return
        at = entry["at"] and datetime.fromisoformat(entry["at"]).astimezone()
        if entry["type"] == "prompt" and not entry["agent"] and entry["position"]:
            yield ""
        if at and self._day != f"{at:%Y-%m-%d %Z}":
            yield (day := f"{at:%Y-%m-%d %Z}")
            self._day = day
        lead = "".join(f"  {literal(name)} | " for name in entry["agent"])
        lines = entry["text"].split("\n") if entry["text"] else []
        if usage := entry.get("usage"):
            lines.append(f"[tokens: {tokens(Usage(**usage))}]")
        for index, line in enumerate(lines):
            yield f"{f'{at:%H:%M:%S}' if at and not index else _NO_TIME}  {lead}{line}".rstrip()

    def plain_lines(self, entry: dict[str, Any]) -> Iterator[str]:
        """An entry as part of the bare conversation, which most are not."""
        if entry["type"] in ("prompt", "steering") and not entry["agent"] and entry["position"]:
            yield ""
        if entry["type"] == "call" and not entry["agent"]:
            yield one_line(f"-> {entry['name']} {entry['arguments']}", self._width)
        elif entry["type"] in _SAID and not entry["agent"] and entry["text"]:
            yield entry["text"]

    def _call(self, path: tuple[str, ...]) -> ToolCall:
        return self._calls.get(path) or ToolCall(path[-1], path[-1])

    def _tell(
        self, record: Record, path: tuple[str, ...], at: datetime | None
    ) -> Iterator[Happening]:
        match record:
            case stored.MessageAdded(message):
                yield from self._tell_messages([message], path)
            case stored.CallSuspended(call):
                wanted = "its tool's answer" if record.external else "approval"
                wanted = "an answer" if (*path, call.id) in self._started else wanted
                text = f"{call.name} waits for {wanted}"
                if record.until:
                    text += f" until {record.until.astimezone():%Y-%m-%d %H:%M:%S}"
                text += f": {record.question}" if record.question else ""
                facts = {"question": record.question, "until": _iso(record.until)}
                yield self._aside("wait", text, call_id=call.id, **facts)
            case stored.CallResolved(call, result, by=by):
                is_edit, self._calls[*path, call.id] = call != self._call((*path, call.id)), call
                verdict = "approved" if result is None else "answered"
                verdict = "denied" if result and result.outcome is Outcome.DENIED else verdict
                text = f"{call.name} {verdict}{f' by {by}' if by else ''}"
                text += f", as {call.arguments}" if is_edit else ""
                yield self._aside("answer", text, call_id=call.id, by=by, answer=verdict)
            case stored.WaitEnded(call_id, _, None):
                text = f"{self._call((*path, call_id)).name} woke at its deadline"
                yield self._aside("deadline", text, call_id=call_id)
            case stored.WaitEnded(call_id, _, answer, by=by):
                name, said = self._call((*path, call_id)).name, _answer(answer)
                text = f"{name} answered{f' by {by}' if by else ''}: {said}"
                yield self._aside("answer", text, call_id=call_id, by=by, answer=said)
            case stored.CallStarted(call_id):
                is_again = (key := (*path, call_id)) in self._started
                self._started.setdefault(key, at)
                text = f"{self._call(key).name} is entered again" if is_again else ""
                yield self._aside("started", text, call_id=call_id, again=is_again)
            case stored.CallFinished(result):
                yield self._result(result, path, at)
            case stored.AttemptFailed(error):
                yield self._aside("attempt_failed", f"attempt failed: {describe(error)}")
            case stored.AnswerRefused(_, correction):
                yield self._aside("answer_refused", f"answer sent back: {correction.text}")
            case stored.SetupChanged(changes):
                yield self._aside("setup", f"set-up: {_setup(changes)}", changes=changes)
            case stored.TurnConfigured(metadata=metadata) if metadata:
                yield self._aside("metadata", f"metadata: {_answer(metadata)}", metadata=metadata)
            case stored.StateChanged(name):
                yield self._aside("state", "", name=name)
            case stored.UsageSpent():
                yield self._aside("usage", "")
            case stored.TurnResumed():
                yield self._aside("resumed", "the turn goes on")
            case stored.TurnClosed(_, reason, error):
                text = f"turn ended: {reason}{f': {describe(error)}' if error else ''}"
                is_news = reason != "suspended"
                yield self._aside("ended", text * is_news, stop_reason=reason)
            case stored.Forked():
                yield self._aside("forked", "forked from another conversation")
            case stored.Snapshot("seeded", messages):
                yield from self._tell_messages(messages, path)
            case stored.Snapshot("rewound"):
                yield self._aside("rewound", "the last turn was dropped here", before=record.before)
            case stored.Snapshot("compacted"):
                yield self._aside("compacted", "the history was compacted here")

    def _tell_messages(
        self, messages: Iterable[Message], path: tuple[str, ...]
    ) -> Iterator[Happening]:
        for message in messages:
            if message.role is Role.USER:
                kind = {None: "prompt", Source.STEER: "steering"}.get(message.source, "note")
                yield Happening(
                    kind, f"> {with_attachments(message)}", {"turn_id": message.turn_id}
                )
            elif message.role is Role.ASSISTANT:
                text = message.text.rstrip("\n") + "\n[stopped]" * message.partial
                yield Happening("reply", text.lstrip("\n"), {"stop_reason": message.stop_reason})
            for call in message.tool_calls:
                self._calls[*path, call.id] = call
                facts = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
                yield Happening("call", one_line(call_line(call), self._width), facts)
            for result in message.tool_results:
                yield self._result(result, path, None)

    def _result(self, result: ToolResult, path: tuple[str, ...], at: datetime | None) -> Happening:
        key, is_ok = (*path, result.call_id), result.outcome is Outcome.OK
        name, began = self._call(key).name, self._started.pop(key, None)
        said = result.text.removeprefix("Denied: ") or "done"
        text = f"<- {name}: {said}" if is_ok else f"<- {name} {result.outcome}: {said}"
        facts = {
            "call_id": result.call_id,
            "name": name,
            "outcome": result.outcome,
            "result": result.text,
            "seconds": (at - began).total_seconds() if at and began else None,
        }
        return Happening("result", one_line(text, self._width if is_ok else 300), facts)

    def _aside(self, type: str, text: str, **facts: object) -> Happening:
        return Happening(type, text and f"[{one_line(text, 300)}]", facts)


def _iso(time: datetime | None) -> str | None:
    return time.isoformat() if time else None


def _answer(answer: object) -> str:
    if isinstance(answer, Deny):
        return f"denied: {answer.reason}"
    if isinstance(answer, ToolResult):
        return answer.text
    return (
        answer.arguments if isinstance(answer, ToolCall) else json.dumps(answer, ensure_ascii=False)
    )


def _setup(changes: dict[str, Any]) -> str:
    parts = [f"model {changes['model']}"] if changes.get("model") else []
    if "system" in changes:
        parts.append(f"system prompt of {len(changes['system'] or ''):,} characters")
    if "tools" in changes:
        parts.append(f"tools: {', '.join(each['name'] for each in changes['tools']) or 'none'}")
    return "; ".join(parts)
