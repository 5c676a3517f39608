"""The AI SDK: what its pages post, its UI messages, and its stream."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.exceptions import HTTPException

from bareloop import (
    Event,
    File,
    Image,
    Message,
    MessageCompleted,
    Outcome,
    Reasoning,
    ReasoningDelta,
    Role,
    Steered,
    Text,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
)
from bareloop.conversation.past import PastTurn, Step
from bareloop.integrations.web.chat import ChatCall, ChatState, NewPrompt, WebChat, id_of
from bareloop.integrations.web.content import (
    Json,
    answer_id,
    as_text,
    attachment,
    browser_json,
    checked_message_id,
    checked_tools,
    file_part,
    input_of,
    message_id,
    notice_of,
    objects,
    present,
    sources_of,
    visible_parts,
)
from bareloop.integrations.web.encoder import StreamEncoder, inner_events
from bareloop.integrations.web.transport import Writer

_STALE = "This chat has no such call. Reload it."
_FINISH_REASONS = {
    "done": "stop",
    "empty": "stop",
    "waiting": "tool-calls",
    "cut": "length",
    "filtered": "content-filter",
}


# What a page posts


async def act(chat: WebChat, body: Json) -> Writer:
    """Do what the last message asks for, and give the function that streams what comes of it."""
    messages = objects([body["message"]] if "message" in body else body.get("messages"), "messages")
    last = next(reversed(messages), {})
    trigger = body.get("trigger") or "submit-message"
    if trigger not in ("submit-message", "regenerate-message"):
        raise HTTPException(400, "trigger must be submit-message or regenerate-message.")
    if last.get("role") == "assistant":
        return await _answer(chat, last)
    if last.get("role") != "user":
        raise HTTPException(400, "messages must end with a user message, or a call's answer.")
    id, parts = checked_message_id(last.get("id")), objects(last.get("parts"), "A message's parts")
    prompt = NewPrompt(id, [*filter(None, map(read_part, parts))], checked_tools(body.get("tools")))
    seen = body.get("lastMessageId")
    if trigger == "regenerate-message":
        seen = seen or (None if body.get("messageId") else id)  # With no target, it means the last.
        asked = await chat.ask_again(prompt, is_edit=False, seen=seen)
    elif body.get("messageId") == id:
        asked = await chat.ask_again(prompt, seen=seen)
    else:
        asked = await chat.ask(prompt, await _unsent_answers(chat, messages[-2:-1]))
    return AiSdkEncoder(chat, asked.turn_id).write


def read_part(part: Json) -> str | Image | File | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "url": str(url)}:
            return attachment(url, part.get("mediaType"), part.get("filename"))
        case {"type": str(kind)} if kind.startswith("data-"):  # The page's own, not the model's.
            return None
    raise HTTPException(400, "A user message's part is a text with `text`, or a file with a `url`.")


def _tool_parts(message: Json) -> dict[str, Json]:
    """The latest with each id, the latest first. An id may come again after a compaction."""
    parts: dict[str, Json] = {}
    for each in reversed(objects(message.get("parts"), "A message's parts")):
        if "toolCallId" in each:
            parts.setdefault(str(each["toolCallId"]), each)
    return parts


def _result_in(part: Json, call: ChatCall) -> ToolResult | None:
    match part.get("state"):
        case "output-available":
            return ToolResult(call.wait_id, as_text(part.get("output")))
        case "output-error":
            return ToolResult(call.wait_id, as_text(part.get("errorText")), Outcome.ERROR)
    return None


async def _unsent_answers(chat: WebChat, earlier: list[Json]) -> dict[str, Any]:
    """The results of the page's tools that it kept until the user wrote again."""
    results = {}
    for message in earlier:
        if message.get("role") == "assistant" and (parts := _tool_parts(message)):
            for call in await chat.awaited_results():
                if result := _result_in(parts.get(call.id, {}), call):
                    results[call.wait_id] = result
    return results


async def _answer(chat: WebChat, message: Json) -> Writer:
    parts = _tool_parts(message)
    turn = await chat.recent(lambda each: answer_id(id_of(each)) == message.get("id"))
    calls = {each.id: each for each in chat.calls_of(turn)} if turn else {}
    if turn is None or (latest := calls.get(next(iter(parts), ""))) is None:
        raise HTTPException(409, _STALE)
    shown = [each for each in calls.values() if each.step is latest.step and each.id in parts]
    answers: list[tuple[ChatCall, Any]] = []
    for call in shown:
        match part := parts[call.id]:
            case {"state": "approval-responded", "approval": dict(given)}:
                if given.get("id") not in call.approval_ids:
                    raise HTTPException(409, _STALE)
                answers.append((call, chat.verdict(call, given.get("id"), given)))
            case _ if result := _result_in(part, call):
                if call.is_the_pages:
                    answers.append((call, result))
                elif call.pending:
                    raise HTTPException(400, "The result of this tool comes from the server.")
    if not answers:
        raise HTTPException(400, "The last message holds neither a prompt nor a call's answer.")
    done = {id for id, part in parts.items() if str(part.get("state")).startswith("output-")}
    encoder = AiSdkEncoder(chat, id_of(turn))
    encoder.resume(turn, latest.step, done)
    encoder.open |= {it.id: it.past.asked for it in shown if it.is_inner and it.id not in done}
    encoder.unbegun |= {id for id, it in parts.items() if "approval-" in str(it.get("state"))}
    for call, answer in answers:
        await chat.answer(call, answer)
    return encoder.write


# The stored chat


def ui_messages(chat: WebChat, state: ChatState) -> Iterator[Json]:
    def exchange(id: str, prompt: Message, metadata: Json, parts: list[Json]) -> Iterator[Json]:
        said = [
            {"type": "text", "text": each.text} if isinstance(each, Text) else file_part(each)
            for each in visible_parts(prompt)
        ]
        yield {"id": message_id(id), "role": "user", "parts": said}
        yield {"id": answer_id(id), "role": "assistant", "metadata": metadata, "parts": parts}

    for turn in state.turns:
        metadata = present(status=state.status_of(turn), error=state.error_of(turn))
        yield from exchange(id_of(turn), turn.prompt, metadata, _parts(chat, turn, metadata))
    for each in state.queued:
        if each.prompt and each.state != "scheduled":
            yield from exchange(each.turn_id, each.prompt, {"status": "queued"}, [])


def _parts(chat: WebChat, turn: PastTurn, metadata: Json) -> list[Json]:
    calls, parts = chat.calls_of(turn), list[Json]()
    for step in turn.steps:
        parts += _parts_of_step(chat, step, [each for each in calls if each.step is step])
    is_due = metadata["status"] == "running" or any(each.asks_for for each in calls)
    if not is_due and (not turn.steps or turn.steps[-1].calls):
        parts.append({"type": "step-start"})  # Or a page would post its results for ever.
    return parts


def _parts_of_step(chat: WebChat, step: Step, calls: list[ChatCall]) -> Iterator[Json]:
    if step.message.role is Role.USER:
        yield _steering(step.message.text)
        return
    parts: list[Json] = [{"type": "step-start"}]
    own = {each.id: each for each in calls if not each.is_inner}
    for part in step.message.parts:
        if isinstance(part, ToolCall):
            parts.append(_tool_part(chat, own[part.id]))
        elif isinstance(part, Text | Reasoning) and part.text:
            kind = "text" if isinstance(part, Text) else "reasoning"
            if parts[-1]["type"] != kind:
                parts.append({"type": kind, "text": "", "state": "done"})
            parts[-1]["text"] += part.text
    yield from parts
    yield from _enclosures(step.message)
    for call in own.values():
        for call_id, event, position in inner_events(call):
            yield from _agent_parts(chat, call_id, event, position)
        yield from _files(call.past.result.parts if call.past.result else ())
    yield from _wait_parts(calls)
    if asked := [each for each in calls if each.is_inner and each.has_asked]:
        yield {"type": "step-start"}
        yield from (_tool_part(chat, each) for each in asked)


def _tool_part(chat: WebChat, each: ChatCall) -> Json:
    call, result = each.past.call, each.past.result
    part = {"type": f"tool-{call.name}", "toolCallId": each.id, "input": input_of(call)}
    part["providerExecuted"] = not each.is_the_pages
    if each.asks_user:
        return part | {"state": "approval-requested", "approval": {"id": each.approval_id}}
    if result is None:
        return part | {"state": "input-available"}
    if result.outcome is Outcome.DENIED:
        part["approval"] = {"id": each.approval_id, "approved": False}
    return part | _outcome(chat, result, is_the_pages=each.is_the_pages)


# What stored messages and the stream have in common


def _outcome(chat: WebChat, result: ToolResult, *, is_the_pages: bool = False) -> Json:
    if result.outcome is Outcome.DENIED:
        return {"state": "output-denied"}
    if failure := chat.failure_of(result, is_the_pages=is_the_pages):
        return {"state": "output-error", "errorText": failure}
    output: object = result.text
    if result.text.startswith(("{", "[")):  # Pages use an output as an object.
        with contextlib.suppress(ValueError):
            output = browser_json(result.text)
    return {"state": "output-available", "output": output}


def _agent_parts(chat: WebChat, call_id: str, event: Event, position: int | None) -> Iterator[Json]:
    """An inner agent's replies and results. One that comes again has the same id, and replaces."""
    match event:
        case MessageCompleted(reply) if position is not None:
            calls = [
                {"toolCallId": f"{call_id}/{it.id}", "toolName": it.name, "input": input_of(it)}
                for it in reply.tool_calls
            ]
            data = {"text": reply.text, "calls": calls}
        case ToolFinished(result):
            data = {"toolCallId": f"{call_id}/{result.call_id}", **_outcome(chat, result)}
        case _:
            return
    yield {"type": "data-agent", "id": str(position), "data": {"parentToolCallId": call_id, **data}}


def _wait_parts(calls: Iterable[ChatCall]) -> Iterator[Json]:
    for each in calls:
        if (wait := each.pending) and (wait.question or wait.until or wait.kind == "tool"):
            data = {"toolCallId": each.id, "kind": wait.kind, **each.question_and_deadline}
            yield {"type": "data-wait", "id": each.approval_id, "data": data}


def _steering(text: str) -> Json:
    return {"type": "data-steering", "data": {"text": text}}


def _files(parts: Iterable[object]) -> Iterator[Json]:
    for part in parts:
        if isinstance(part, Image | File):  # In a stream, a file has no name.
            yield {key: value for key, value in file_part(part).items() if key != "filename"}


def _enclosures(reply: Message) -> Iterator[Json]:
    yield from _files(reply.parts)
    yield from sources_of(reply)


# The stream


class AiSdkEncoder(StreamEncoder):
    """Every call is first marked as the server's, so that a page runs one only when it is due."""

    def __init__(self, chat: WebChat, turn_id: str) -> None:
        super().__init__(chat, turn_id)
        self._in_step = False  # From a step's start until its reply is complete.
        self._has_parts = False
        self._kind: str | None = None  # Of the text that is open.
        self._texts = 0
        self._writing: set[str] = set()
        #: The calls that the page has, but has not been told to run.
        self.unbegun: set[str] = set()

    async def begin(self) -> Iterable[Json]:
        id, metadata = answer_id(self.turn_id), {"status": "running"}
        return [{"type": "start", "messageId": id, "messageMetadata": metadata}]

    def encode(self, event: Event) -> Iterator[Json]:
        match event:
            case TextDelta(text) | ReasoningDelta(text):
                kind = "text" if type(event) is TextDelta else "reasoning"
                if kind != self._kind:
                    yield from self._new_part()
                    self._kind, self._texts = kind, self._texts + 1
                    yield {"type": f"{kind}-start", "id": str(self._texts)}
                yield {"type": f"{kind}-delta", "id": str(self._texts), "delta": text}
            case ToolCallStarted(call_id, name):
                yield from self._new_part()
                self._writing.add(call_id)
                yield _of_call("input-start", call_id, toolName=name, providerExecuted=True)
            case ToolCallDelta(call_id, text) if call_id in self._writing:
                yield _of_call("input-delta", call_id, inputTextDelta=text)
            case MessageCompleted(reply):
                yield from self._new_part()
                for call in reply.tool_calls:
                    self._writing.discard(call.id)
                    yield self._announce(call.id, call)
                yield from self._abandon_calls()
                yield from _enclosures(reply)
                self._in_step = self._has_parts = False
                yield {"type": "finish-step"}
            case ToolStarted(call):
                yield self._announce(call.id, call)
            case ToolFinished(result):
                yield self._output(result)
                yield from _files(result.parts)
            case ToolProgress(call_id, text):
                yield _transient("progress", toolCallId=call_id, text=text)
            case Steered(text):
                yield _steering(text)
            case _ if notice := notice_of(event):
                yield _transient("notice", **notice)

    def encode_inner(self, call_id: str, event: Event, position: int | None) -> Iterator[Json]:
        yield from _agent_parts(self.chat, call_id, event, position)
        match event:
            case ToolProgress(inner_id, text):
                yield _transient("progress", toolCallId=f"{call_id}/{inner_id}", text=text)
            case ToolFinished(result) if self.open.pop(id := f"{call_id}/{result.call_id}", None):
                yield self._output(result) | {"toolCallId": id}

    async def take_back(self) -> Iterable[Json]:
        if not self._has_parts:
            return ()
        self._has_parts = False
        if self.chat.policy.ai_sdk >= 7:
            self._kind, self._writing = None, set()
            return [{"type": "reset-step"}]
        self._in_step = False
        return [*self._end_text(), *self._abandon_calls(), {"type": "data-reset", "data": {}}]

    async def end(self, status: str, error: str | None, calls: list[ChatCall]) -> Iterable[Json]:
        frames = [*self._end_text(), *self._abandon_calls(), *_wait_parts(calls)]
        for each in sorted(calls, key=lambda each: each.is_inner):
            frames += self._ask(each)
        if self.ends_in_calls and not (self._in_step or any(each.asks_for for each in calls)):
            frames += self._new_part()  # Or a page would post its results for ever.
        if self._in_step:
            frames.append({"type": "finish-step"})
        metadata = present(status=status, error=error)
        frames.append({"type": "message-metadata", "messageMetadata": metadata})
        if error is not None:
            return [*frames, error_frame(error)]
        if status == "stopped":
            return [*frames, {"type": "abort"}]
        return [*frames, {"type": "finish", "finishReason": _FINISH_REASONS.get(status, "other")}]

    def _ask(self, call: ChatCall) -> Iterator[Json]:
        if call.is_the_pages and call.past.result and not call.is_inner:
            # While the output counts as the page's, it is posted again as each stream ends.
            yield self._output(call.result, is_the_pages=True) | {"providerExecuted": True}
        if not call.asks_for:
            return
        if call.is_inner and call.id not in self.open:
            # In a step of its own, since a page answers only once its last step has no open call.
            yield from self._new_part()
            yield self._announce(call.id, call.past.call)
        if call.asks_for != "result":
            yield _of_call("approval-request", call.id, approvalId=call.approval_id)
        elif call.id in self.unbegun:  # Or else the page is already at work on it.
            yield self._announce(call.id, call.past.call) | {"providerExecuted": False}

    def _announce(self, id: str, call: ToolCall) -> Json:
        self.unbegun.add(id)
        fields = {"toolName": call.name, "input": input_of(call), "providerExecuted": True}
        return _of_call("input-available", id, **fields)

    def _output(self, result: ToolResult, *, is_the_pages: bool = False) -> Json:
        outcome = _outcome(self.chat, result, is_the_pages=is_the_pages)
        return _of_call(outcome.pop("state"), result.call_id, **outcome)

    def _new_part(self) -> Iterator[Json]:
        yield from self._end_text()
        if not self._in_step:
            yield {"type": "start-step"}
        self._in_step = self._has_parts = True

    def _end_text(self) -> Iterator[Json]:
        if self._kind is not None:
            yield {"type": f"{self._kind}-end", "id": str(self._texts)}
        self._kind = None

    def _abandon_calls(self) -> Iterator[Json]:
        while self._writing:
            yield _of_call("output-error", self._writing.pop(), errorText="The tool was not run.")


def error_frame(text: str) -> Json:
    return {"type": "error", "errorText": text}


def _of_call(kind: str, call_id: str, **fields: object) -> Json:
    return {"type": f"tool-{kind}", "toolCallId": call_id, **fields}


def _transient(name: str, **data: str) -> Json:
    return {"type": f"data-{name}", "transient": True, "data": data}
