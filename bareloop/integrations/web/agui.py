"""AG-UI: what a run asks for, its messages, and its events."""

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
from bareloop.conversation.past import PastTurn
from bareloop.integrations.web.chat import ChatCall, NewPrompt, WebChat, id_of, notes_of
from bareloop.integrations.web.content import (
    CONTEXT_TAG,
    Json,
    answer_id,
    as_text,
    attachment,
    checked_id,
    checked_message_id,
    checked_prompt,
    checked_tools,
    digest,
    encoded,
    message_id,
    objects,
    present,
    sources_of,
    visible_parts,
)
from bareloop.integrations.web.encoder import StreamEncoder, inner_events
from bareloop.integrations.web.transport import SendFrames, Writer
from bareloop.support import run_in_thread_if_large

# What a run asks for


async def act(chat: WebChat, body: Json) -> Writer:
    """Do what a run asks for, and give the function that streams what comes of it."""
    messages, tools = objects(body.get("messages"), "messages"), checked_tools(body.get("tools"))
    encoder = AguiEncoder(chat, checked_id(body.get("runId"), "runId"), messages)
    resume, last = objects(body.get("resume") or [], "resume"), next(reversed(messages), {})
    # An interrupt that the chat does not have is passed over, as the specification asks.
    answers = [found for each in resume if (found := await _verdict(chat, each))]
    state = await chat.read()
    results = {str(each.get("toolCallId")): each for each in messages if each.get("role") == "tool"}
    ours = [message_id(id_of(turn)) for turn in state.turns]
    # Steering is a user message too, with an id that begins as that of its answer does.
    theirs = [str(each.get("id")) for each in messages if each.get("role") == "user"]
    theirs = [id for id in theirs if not id.startswith("answer-")]

    if last.get("role") == "user":
        id, previous = checked_message_id(last.get("id")), next(reversed(theirs[:-1]), None)
        # Without an earlier message, it is either the first one, or all that the client sends.
        old = await chat.search(id, stop_at=previous, before=None if previous else 1)
        parts = _read_content(last.get("content"))
        is_same = old and visible_parts(old.prompt) == visible_parts(checked_prompt(parts))
        if old and is_same and notes_of(old).get("run") == encoder.run_id:
            return encoder.replay(id_of(old))  # The same run was posted twice.
        if not (old and (answers or (is_same and state.active == old.turn_id))):
            prompt = NewPrompt(
                id, [*_read_context(body.get("context")), *parts], tools, encoder.run_id
            )
            if old:
                forwarded = body.get("forwardedProps")
                seen = forwarded.get("lastMessageId") if isinstance(forwarded, dict) else None
                asked = await chat.ask_again(prompt, seen=seen)
                ours = await _prompt_before(chat, old)
            else:
                # A new prompt closes whatever waits, so only a real answer needs to go first.
                if any(each.get("status") == "resolved" for each in resume):
                    for _, call, answer in answers:
                        await chat.answer(call, answer)
                awaited = (it for it in await chat.awaited_results() if it.id in results)
                asked = await chat.ask(
                    prompt, {it.wait_id: _read_result(results[it.id], it) for it in awaited}
                )
            encoder.turn_id = asked.turn_id
            encoder.is_stale = theirs[-2:-1] != ours or bool(resume or asked.dropped)
            return encoder.write

    for turn in state.turns:
        for call in chat.calls_of(turn):
            result = results.get(call.id)
            if result and call.is_the_pages and (call.pending or result is last):
                answers.append((turn, call, _read_result(result, call)))
    if not answers:
        return encoder.replay(state.active or next(map(id_of, state.turns), None))
    turn, latest, _ = answers[-1]
    # CopilotKit writes an approval down as the tool's result. The real one is still to come.
    made_up = {call.id for _, call, _ in answers if not call.is_the_pages} & results.keys()
    encoder.resume(turn, latest.step, results.keys() - made_up)
    encoder.replays = encoder.has(_reply_id(id_of(turn), encoder.replies))
    encoder.is_stale = encoder.replays or bool(made_up) or theirs[-1:] != ours
    for _, call, answer in answers:
        await chat.answer(call, answer)
    return encoder.write


async def _prompt_before(chat: WebChat, turn: PastTurn) -> list[str]:
    return [message_id(id_of(each)) for each in (await chat.read(before=turn.number)).turns]


async def _verdict(chat: WebChat, given: Json) -> tuple[PastTurn, ChatCall, Any] | None:
    """None if the chat never had that interrupt."""
    if (found := await chat.find_wait(id := given.get("interruptId"))) is None:
        return None
    payload = given.get("payload")
    if given.get("status") != "resolved":
        payload = {}
    elif not (isinstance(payload, dict) and "approved" in payload):
        payload = {"approved": found[1].asks_for == "question", "answer": payload}
    fields = payload | {"editedInput": payload.get("editedArgs")}
    return *found, chat.verdict(found[1], id, fields)


def _read_context(context: object) -> list[str]:
    entries = objects(context or [], "context")
    lines = [f"{each.get('description', '')}: {as_text(each.get('value'))}" for each in entries]
    return ["\n".join([CONTEXT_TAG, *lines, CONTEXT_TAG.replace("<", "</")])] if lines else []


def _read_content(content: object) -> list[str | Image | File]:
    if isinstance(content, str):
        return [content]
    return [_read_part(each) for each in objects(content, "A content that is not a string")]


def _read_part(part: Json) -> str | Image | File:
    """A part that cannot be used must not fail the run, so the model gets a note in its place."""
    metadata = part.get("metadata")
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {
            "type": "image" | "document" as kind,
            "source": {"type": "data" | "url" as how, "value": str(value)},
        }:
            try:
                return attachment(f"data:;base64,{value}" if how == "data" else value, kind, name)
            except HTTPException as refusal:
                return f"[An attachment was left out. {refusal.detail}]"
    return f"[A part of the type {str(part.get('type'))[:40]!r} was left out: it cannot be read.]"


def _read_result(message: Json, call: ChatCall) -> ToolResult:
    content, error = message.get("content") or "", message.get("error")
    is_parts = isinstance(content, list) and all(isinstance(it, dict) for it in content)
    parts = _read_content(content) if is_parts else [as_text(content)]
    if not error:
        return ToolResult(call.wait_id, parts)
    return ToolResult(call.wait_id, [as_text(error), *filter(None, parts)], Outcome.ERROR)


# Messages


def _reply_id(turn_id: str, number: int) -> str:
    return f"{answer_id(turn_id)}-{number}"


def _messages(chat: WebChat, turn: PastTurn, replies: int | None) -> Iterator[Json]:
    """A prompt and its answer, or the first `replies` of that."""
    turn_id, calls, number = id_of(turn), chat.calls_of(turn), 0
    yield {
        "id": message_id(turn_id),
        "role": "user",
        "content": _content(visible_parts(turn.prompt)),
    }
    for step in turn.steps:
        id, said = _reply_id(turn_id, number), step.message
        if said.role is Role.USER:
            yield {"id": f"{id}-{digest(said.text)}", "role": "user", "content": said.text}
            continue
        if number == replies:
            return
        number += 1
        if said.reasoning:
            yield {"id": f"{id}-reasoning", "role": "reasoning", "content": said.reasoning}
        own = [each for each in calls if each.step is step and not each.is_inner]
        yield _reply(id, said, {each.id: each.past.call for each in own})
        for each in own:
            if each.past.result:
                yield _result(chat, turn_id, each.result, is_the_pages=each.is_the_pages)
        for call_id, event, position in (it for each in own for it in inner_events(each)):
            yield from _inner_messages(chat, turn_id, call_id, event, position)


def _inner_messages(
    chat: WebChat, turn_id: str, call_id: str, event: Event, position: int | None
) -> Iterator[Json]:
    """The id of the call that an inner agent works for is its `subagentRunId`."""
    match event:
        case MessageCompleted(reply) if position is not None:
            calls = {f"{call_id}/{each.id}": each for each in reply.tool_calls}
            yield _reply(f"{answer_id(turn_id)}-at-{position}", reply, calls) | {
                "subagentRunId": call_id
            }
        case ToolFinished(result):
            inner = ToolResult(f"{call_id}/{result.call_id}", result.parts, result.outcome)
            yield _result(chat, turn_id, inner) | {"subagentRunId": call_id}


def _reply(id: str, reply: Message, calls: dict[str, ToolCall]) -> Json:
    written = [
        {"id": key, "type": "function", "function": {"name": it.name, "arguments": it.arguments}}
        for key, it in calls.items()
    ]
    return present(id=id, role="assistant", content=reply.text or None, toolCalls=written or None)


def _result(chat: WebChat, turn_id: str, result: ToolResult, *, is_the_pages: bool = False) -> Json:
    content = chat.failure_of(result, is_the_pages=is_the_pages) or _content(result.parts)
    id = f"result-{digest(turn_id, result.call_id)}"
    return {"id": id, "role": "tool", "toolCallId": result.call_id, "content": content}


def _content(parts: Iterable[Text | Image | File]) -> str | list[Json]:
    match parts := list(parts):
        case []:
            return ""
        case [Text(text)]:
            return text
    return [_part(each) for each in parts]


def _part(part: Text | Image | File) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    how, value = ("url", part.url) if part.url else ("data", encoded(part))
    source = present(type=how, value=value, mimeType=part.media_type)
    if isinstance(part, Image):
        return {"type": "image", "source": source}
    return present(type="document", source=source, metadata=part.name and {"filename": part.name})


# Events


class AguiEncoder(StreamEncoder):
    """A snapshot is the only way to take anything back, or to add what a client has missed."""

    def __init__(self, chat: WebChat, run_id: str, messages: list[Json]) -> None:
        super().__init__(chat, "")
        self.run_id = run_id
        #: The client's messages differ from the journal's, so it gets those at the end.
        self.is_stale = False
        #: The answer goes to a client that may have some of it already.
        self.replays = False
        self._known = {str(each.get("id")) for each in messages}
        self._kind: str | None = None  # Of the message that is open.
        self._said: set[str] = set()  # The kinds that the unfinished reply has had.
        self._writing: dict[str, None] = {}
        self._agents: list[str] = []  # The inner ones that have started and not finished.
        self._inner_calls: dict[str, str] = {}  # The name of each, by its id.

    def has(self, id: str) -> bool:
        return id in self._known

    def replay(self, turn_id: str | None) -> Writer:
        """Sends the chat, and follows that turn if it runs."""
        self.turn_id = turn_id or ""
        self.is_stale = self.replays = True
        return self.write if turn_id else self._write_nothing

    async def _write_nothing(self, send: SendFrames) -> None:
        await send([self._started(), self._run("RUN_FINISHED")])

    async def begin(self) -> Iterable[Json]:
        return [self._started(), *(await self._snapshot(self.replies) if self.replays else [])]

    def encode(self, event: Event) -> Iterator[Json]:
        match event:
            case ReasoningDelta() if self.replays:
                pass  # A snapshot may leave the client its reasoning, which would then double.
            case TextDelta(text) | ReasoningDelta(text) if text:
                kind = "TEXT" if type(event) is TextDelta else "REASONING"
                if kind != self._kind:
                    yield from self._end_message()
                    self._kind = kind
                    self._said.add(kind)
                    role = "assistant" if kind == "TEXT" else "reasoning"
                    yield self._message("START", role=role)
                yield self._message("CONTENT", delta=text)
            case ToolCallStarted(call_id, name):
                yield from self._end_message()
                self._writing[call_id] = None
                self._said.add("TOOL_CALL")
                yield _of_call("START", call_id, toolCallName=name, parentMessageId=self._reply_id)
            case ToolCallDelta(call_id, text) if call_id in self._writing:
                yield _of_call("ARGS", call_id, delta=text)
            case MessageCompleted(reply):
                for call in reply.tool_calls:
                    if call.id not in self._writing:
                        yield from self.encode(ToolCallStarted(call.id, call.name))
                        yield from self.encode(ToolCallDelta(call.id, call.arguments))
                yield from self._end_all()
                self._said.clear()
                found = [
                    present(url=it.get("url"), title=it.get("title")) for it in sources_of(reply)
                ]
                if found:
                    yield _custom("sources", messageId=self._reply_id, sources=found)
            case ToolStarted() | Steered():  # Edited arguments and steering have no event.
                self.is_stale = True
            case ToolProgress(call_id, text):
                yield _custom("progress", toolCallId=call_id, text=text)
            case ToolFinished(result):
                yield from self._finish_agents(result.call_id, "success")
                yield from _events_of(_result(self.chat, self.turn_id, result))

    def encode_inner(self, call_id: str, event: Event, position: int | None) -> Iterator[Json]:
        match event:
            case ToolProgress(inner_id, text):
                yield _custom("progress", toolCallId=f"{call_id}/{inner_id}", text=text)
            case MessageCompleted(reply):
                self._inner_calls |= {f"{call_id}/{it.id}": it.name for it in reply.tool_calls}
            case ToolFinished(result):
                yield from self._finish_agents(f"{call_id}/{result.call_id}", "success")
        for message in _inner_messages(self.chat, self.turn_id, call_id, event, position):
            if self.replays or not self.has(message["id"]):
                yield from self._start_agent(call_id)
                yield from _events_of(message)

    async def take_back(self) -> Iterable[Json]:
        if not self._said:
            return ()
        frames = [*self._end_all(), *await self._snapshot(self.replies)]
        if "REASONING" in self._said:  # The client keeps its own, unless a snapshot has some.
            empty = {"id": f"{self._reply_id}-reasoning", "role": "reasoning", "content": ""}
            frames[-1]["messages"].append(empty)
        self._said.clear()
        return frames

    async def end(self, status: str, error: str | None, calls: list[ChatCall]) -> Iterable[Json]:
        # A regenerate that got no reply is undone, which brings the earlier answer back.
        is_undone = message_id(self.turn_id) != self.turn_id and not self.replies
        self.is_stale |= is_undone or bool(self._writing)
        frames = [*self._end_all()]
        frames += self._finish_agents("", "suspended" if calls else "success")
        interrupts = []
        for call in calls:
            question, until = map(call.question_and_deadline.get, ("question", "until"))
            if call.asks_user:
                reason = "tool_call" if call.asks_for == "approval" else "input_required"
                fields = present(toolCallId=call.id, message=question, expiresAt=until)
                interrupts.append({"id": call.approval_id, "reason": reason, **fields})
            elif call.pending and not call.asks_for:
                frames.append(_custom("wait", toolCallId=call.id, **call.question_and_deadline))
        if self.is_stale or interrupts:
            frames += await self._snapshot(None)
        if error is not None:
            return [*frames, error_frame(error)]
        finished = self._run("RUN_FINISHED") | {"result": {"status": status}}
        if interrupts:
            finished["outcome"] = {"type": "interrupt", "interrupts": interrupts}
        elif status == "stopped":
            finished["outcome"] = {"type": "cancelled"}
        return [*frames, finished]

    async def _snapshot(self, replies: int | None) -> list[Json]:
        """The whole chat, or else up to so many `replies` of this answer."""
        turns = (await self.chat.read(limit=None)).turns

        def convert() -> list[Json]:
            messages: list[Json] = []
            for turn in turns:
                is_ours = id_of(turn) == self.turn_id
                messages += _messages(self.chat, turn, replies if is_ours else None)
                if is_ours and replies is not None:
                    break
            return messages

        messages = await run_in_thread_if_large(convert)
        # A client adds what it lacks at the end, so one that has missed something starts afresh.
        lists = [[], messages] if self.is_stale else [messages]
        return [{"type": "MESSAGES_SNAPSHOT", "messages": each} for each in lists]

    @property
    def _reply_id(self) -> str:
        return _reply_id(self.turn_id, self.replies)

    def _started(self) -> Json:
        return self._run("RUN_STARTED") | {"protocolVersion": "1.0"}

    def _run(self, kind: str) -> Json:
        return {"type": kind, "threadId": self.chat.id, "runId": self.run_id}

    def _message(self, phase: str, **fields: str) -> Json:
        id = self._reply_id if self._kind == "TEXT" else f"{self._reply_id}-reasoning"
        return {"type": f"{self._kind}_MESSAGE_{phase}", "messageId": id, **fields}

    def _start_agent(self, call_id: str) -> Iterator[Json]:
        if call_id in self._agents:
            return
        parent = call_id.rpartition("/")[0] if call_id in self._inner_calls else None
        yield from self._start_agent(parent) if parent else ()
        self._agents.append(call_id)
        call = self.open.get(call_id)
        name = call.name if call else self._inner_calls.get(call_id, "agent")
        above = present(parentToolCallId=call_id, parentSubagentRunId=parent)
        yield {"type": "SUBAGENT_STARTED", "subagentRunId": call_id, "name": name, **above}

    def _finish_agents(self, call_id: str, outcome: str) -> Iterator[Json]:
        """That call's agent and those below it, or all for ""."""
        for id in self._agents[::-1]:
            if not call_id or f"{id}/".startswith(f"{call_id}/"):
                self._agents.remove(id)
                yield {
                    "type": "SUBAGENT_FINISHED",
                    "subagentRunId": id,
                    "outcome": {"type": outcome},
                }

    def _end_message(self) -> Iterator[Json]:
        if self._kind is not None:
            yield self._message("END")
        self._kind = None

    def _end_all(self) -> Iterator[Json]:
        yield from self._end_message()
        yield from (_of_call("END", each) for each in self._writing)
        self._writing.clear()


def _events_of(message: Json) -> Iterator[Json]:
    """The events that give a client a whole reply or result."""
    id, content = message["id"], message.get("content")
    whose = present(subagentRunId=message.get("subagentRunId"))
    if message["role"] == "tool":
        yield _of_call("RESULT", message["toolCallId"], messageId=id, content=content, **whose)
    elif content:
        for phase, fields in ("START", {}), ("CONTENT", {"delta": content}), ("END", {}):
            yield {"type": f"TEXT_MESSAGE_{phase}", "messageId": id, **fields, **whose}
    for call in message.get("toolCalls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield _of_call("START", call["id"], toolCallName=name, parentMessageId=id, **whose)
        yield _of_call("ARGS", call["id"], delta=arguments, **whose)
        yield _of_call("END", call["id"], **whose)


def error_frame(message: str) -> Json:
    return {"type": "RUN_ERROR", "message": message}


def _of_call(phase: str, call_id: str, **fields: object) -> Json:
    return {"type": f"TOOL_CALL_{phase}", "toolCallId": call_id, **fields}


def _custom(name: str, **value: object) -> Json:
    return {"type": "CUSTOM", "name": name, "value": value}
