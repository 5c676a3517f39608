"""AG-UI: what a run asks for, and its events."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator

from bareloop import (
    Event,
    MessageCompleted,
    Outcome,
    ReasoningDelta,
    Runner,
    Steered,
    TextDelta,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
)
from bareloop.integrations.web.actions import Actions, Answer, latest
from bareloop.integrations.web.agui_messages import (
    agui_messages,
    read_prompt,
    result_fields,
    step_id,
)
from bareloop.integrations.web.chat import Call, Chat, State, digest, message_id, read_chat
from bareloop.integrations.web.content import (
    Json,
    as_text,
    checked_id,
    checked_message_id,
    checked_tools,
    objects,
    present,
    sources_of,
)
from bareloop.integrations.web.telling import Send, Teller


async def act(
    body: Json, actions: Actions, teller: "AguiTeller"
) -> Callable[[Send], Awaitable[None]]:
    """Do what a run asks for, and give the function that tells what comes of it."""
    teller.run_id = checked_id(body.get("runId"), "runId")
    messages, tools = objects(body.get("messages"), "messages"), checked_tools(body.get("tools"))
    chat = await read_chat(actions.runner, actions.session_id)
    last = messages[-1] if messages else {}
    asked = checked_message_id(last.get("id")) if last.get("role") == "user" else None
    old = latest(chat.exchanges, asked) if asked else None
    ours = [message_id(each.turn_id) for each in chat.exchanges]
    theirs = [each.get("id") for each in messages if each.get("role") == "user"]
    resume = objects(body.get("resume") or [], "resume")
    answers = _verdicts(resume, chat, actions)
    if answers is None:
        return teller.refuse_resume

    if asked and not (old and (answers or (old is chat.running and _repeats(last, old.prompt)))):
        prompt = read_prompt(last.get("content"))
        version = digest(teller.run_id, prompt.text)  # A run that is posted twice is one turn.
        # A new prompt closes whatever waits, so only a yes needs a turn of its own.
        if any(each.get("status") == "resolved" for each in resume):
            await actions.answer(answers)
            teller.is_stale = True
        earlier = ours[: ours.index(asked)] if old else ours
        teller.is_stale |= theirs[:-1] != earlier
        if old:
            turn = await actions.ask_again(asked, prompt, tools, edit=True, version=version)
        else:
            turn = await actions.ask(asked, prompt, tools, version)
        return functools.partial(teller.tell_turn, turn)

    results = {str(each.get("toolCallId")): each for each in messages if each.get("role") == "tool"}
    answers += _outputs(results, last, chat)
    if not answers:
        teller.is_stale = teller.replays = True
        return teller.tell_running if chat.exchanges or chat.current else teller.tell_nothing
    call = answers[-1][0]
    exchange = next(each for each in chat.exchanges if each.calls.get(call.call.id) is call)
    teller.resume(exchange, call.reply, results)
    following = step_id(exchange.turn_id, teller.steps)
    teller.replays = any(each.get("id") == following for each in messages)
    teller.is_stale = teller.replays or theirs != ours
    return functools.partial(teller.tell_rest, await actions.answer(answers))


def _repeats(message: Json, prompt: object) -> bool:
    return read_prompt(message.get("content")) == prompt


def _verdicts(resume: list[Json], chat: Chat, actions: Actions) -> list[tuple[Call, Answer]] | None:
    """None if any of them is for an interrupt that the chat never had."""
    calls = (call for each in chat.exchanges for call in each.calls.values() if resume)
    by_interrupt = {each.approval_id: each for each in calls}
    answers = []
    for each in resume:
        if (call := by_interrupt.get(str(each.get("interruptId")))) is None:
            return None
        payload = each.get("payload") if each.get("status") == "resolved" else None
        given = map(
            (payload if isinstance(payload, dict) else {}).get, ("approved", "reason", "editedArgs")
        )
        answers.append((call, actions.verdict(call, *given)))
    return answers


def _outputs(results: dict[str, Json], last: Json, chat: Chat) -> Iterator[tuple[Call, Answer]]:
    """The results of the page's own tools, for the calls that wait or that the run ends with."""
    for id, call in chat.exchanges[-1].calls.items() if chat.exchanges else ():
        if call.external and (given := results.get(id)) and (call.pending or given is last):
            if error := given.get("error"):
                yield call, ToolResult(id, as_text(error), Outcome.ERROR)
            else:
                yield call, ToolResult(id, as_text(given.get("content")))


class AguiTeller(Teller):
    """A snapshot is the only way to take anything back, or to add what a client has missed."""

    def __init__(self, runner: Runner, session_id: str, *, tool_errors: bool) -> None:
        super().__init__(runner, session_id)
        self.run_id = ""
        #: The client's messages differ from the journal's, so it gets those at the end.
        self.is_stale = False
        #: The answer is told to a client that may have some of it already.
        self.replays = False
        self._tool_errors = tool_errors
        self._has_begun = False
        self._kind: str | None = None  # Of the message that is open.
        self._said: set[str] = set()  # The kinds that the unfinished reply has had.
        self._writing: dict[str, None] = {}

    async def refuse_resume(self, send: Send) -> None:
        await send([self._run("RUN_STARTED"), _error("This chat has no such interrupt.")])

    async def tell_nothing(self, send: Send) -> None:
        await send([self._run("RUN_STARTED"), self._run("RUN_FINISHED")])

    async def begin(self) -> Iterable[Json]:
        self._has_begun = True
        snapshot = await self._snapshot(self.steps) if self.replays else []
        return [self._run("RUN_STARTED"), *snapshot]

    def word(self, event: Event) -> Iterator[Json]:
        match event:
            case ReasoningDelta() if self.replays:
                pass  # A snapshot may leave the client its reasoning, which would then double.
            case TextDelta(text) | ReasoningDelta(text) if text:
                kind = "TEXT" if type(event) is TextDelta else "REASONING"
                if kind != self._kind:
                    yield from self._end_message()
                    self._kind = kind
                    self._said.add(kind)
                    yield self._message(
                        "START", role="assistant" if kind == "TEXT" else "reasoning"
                    )
                yield self._message("CONTENT", delta=text)
            case ToolCallStarted(call_id, name):
                yield from self._start_call(call_id, name)
            case ToolCallDelta(call_id, text) if call_id in self._writing:
                yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": text}
            case MessageCompleted(reply):
                for call in reply.tool_calls:
                    if call.id not in self._writing:
                        yield from self._start_call(call.id, call.name)
                        yield from self.word(ToolCallDelta(call.id, call.arguments))
                yield from self._end_all()
                self._said.clear()
                if found := [present(url=each.url, title=each.title) for each in sources_of(reply)]:
                    yield _custom("sources", messageId=self._step, sources=found)
            case ToolStarted() | Steered():  # Edited arguments and steering have no event.
                self.is_stale = True
            case ToolProgress(call_id, text):
                yield _custom("progress", toolCallId=call_id, text=text)
            case ToolFinished(result):
                id, text = result_fields(self.turn_id, result, verbatim=self._tool_errors)
                fields = {"messageId": id, "toolCallId": result.call_id, "content": text}
                yield {"type": "TOOL_CALL_RESULT", **fields}

    async def take_back(self) -> Iterable[Json]:
        if not self._said:
            return ()
        frames = [*self._end_all(), *await self._snapshot(self.steps)]
        if "REASONING" in self._said:  # The client keeps its own, unless a snapshot has some.
            empty = {"id": f"{self._step}-reasoning", "role": "reasoning", "content": ""}
            frames[-1]["messages"].append(empty)
        self._said.clear()
        return frames

    async def end(self, state: State, error: str | None, calls: list[Call]) -> Iterable[Json]:
        self.is_stale |= bool(self._writing)
        frames = [*self._end_all()] if self._has_begun else [self._run("RUN_STARTED")]
        interrupts = [
            {"id": each.approval_id, "reason": "tool_call", "toolCallId": each.call.id}
            for each in calls
            if each.pending and not each.external
        ]
        if self.is_stale or interrupts:
            frames += await self._snapshot(None)
        if error is not None:
            return [*frames, _error(error)]
        finished = self._run("RUN_FINISHED") | {"result": {"status": state}}
        if interrupts:
            finished["outcome"] = {"type": "interrupt", "interrupts": interrupts}
        elif state == "stopped":
            finished["outcome"] = {"type": "cancelled"}
        return [*frames, finished]

    async def _snapshot(self, steps: int | None) -> list[Json]:
        """The chat up to this answer, and all of that or its first `steps`."""
        messages: list[Json] = []
        for each in (await read_chat(self.runner, self.session_id)).exchanges:
            is_ours = each.turn_id == self.turn_id
            messages += agui_messages(
                each, steps if is_ours else None, tool_errors=self._tool_errors
            )
            if is_ours and steps is not None:
                break
        # A client adds what it lacks at the end, so one that has missed something starts afresh.
        lists = [[], messages] if self.is_stale else [messages]
        return [{"type": "MESSAGES_SNAPSHOT", "messages": each} for each in lists]

    @property
    def _step(self) -> str:
        return step_id(self.turn_id, self.steps)

    def _run(self, kind: str) -> Json:
        return {"type": kind, "threadId": self.session_id, "runId": self.run_id}

    def _message(self, phase: str, **fields: str) -> Json:
        id = self._step if self._kind == "TEXT" else f"{self._step}-reasoning"
        return {"type": f"{self._kind}_MESSAGE_{phase}", "messageId": id, **fields}

    def _start_call(self, call_id: str, name: str) -> Iterator[Json]:
        yield from self._end_message()
        self._writing[call_id] = None
        self._said.add("TOOL_CALL")
        fields = {"toolCallId": call_id, "toolCallName": name, "parentMessageId": self._step}
        yield {"type": "TOOL_CALL_START", **fields}

    def _end_message(self) -> Iterator[Json]:
        if self._kind is not None:
            yield self._message("END")
        self._kind = None

    def _end_all(self) -> Iterator[Json]:
        yield from self._end_message()
        yield from ({"type": "TOOL_CALL_END", "toolCallId": each} for each in self._writing)
        self._writing.clear()


def _custom(name: str, **value: object) -> Json:
    return {"type": "CUSTOM", "name": name, "value": value}


def _error(message: str) -> Json:
    return {"type": "RUN_ERROR", "message": message}
