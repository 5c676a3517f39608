"""The AI SDK's UI message stream."""

from collections.abc import Iterable, Iterator

from bareloop import (
    AttemptDiscarded,
    Compacted,
    Event,
    MessageCompleted,
    Outcome,
    ReasoningDelta,
    Runner,
    ServerToolStarted,
    Steered,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
)
from bareloop.integrations.web.ai_messages import enclosures, files_of, steering_part
from bareloop.integrations.web.chat import Call, State, answer_id
from bareloop.integrations.web.content import Json, input_of, present
from bareloop.integrations.web.telling import Teller
from bareloop.integrations.web.wording import failure_of

_FINISH_REASONS = {
    "done": "stop",
    "empty": "stop",
    "waiting": "tool-calls",
    "cut": "length",
    "filtered": "content-filter",
}


class AiTeller(Teller):
    """Every call is first marked as the server's, so that a page runs one only when it is due."""

    def __init__(self, runner: Runner, session_id: str, *, version: int, tool_errors: bool) -> None:
        super().__init__(runner, session_id)
        self._version = version
        self._tool_errors = tool_errors
        self._in_step = False  # From a step's start until its reply is complete.
        self._has_parts = False
        self._kind: str | None = None  # Of the text that is open.
        self._texts = 0
        self._writing: set[str] = set()
        self._announced: set[str] = set()

    async def begin(self) -> Iterable[Json]:
        metadata = {"status": "running"}
        return [
            {"type": "start", "messageId": answer_id(self.turn_id), "messageMetadata": metadata}
        ]

    def word(self, event: Event) -> Iterator[Json]:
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
                    self._announced.add(call.id)
                    yield _input(call)
                yield from self._abandon_calls()
                yield from enclosures(reply)
                self._in_step = self._has_parts = False
                yield {"type": "finish-step"}
            case ToolStarted(call):
                yield _input(call)
            case ToolFinished(result):
                yield _output(result, verbatim=self._tool_errors)
                yield from files_of(result.parts)
            case ToolProgress(call_id, text):
                yield _passing("progress", toolCallId=call_id, text=text)
            case Steered(text):
                yield steering_part(text)
            case AttemptDiscarded(error) if error is not None:
                yield _passing("notice", kind="retry", text="The model failed. Trying again.")
            case Compacted():
                text = "Earlier messages were shortened to fit the model."
                yield _passing("notice", kind="compacted", text=text)
            case ServerToolStarted(name=name):
                yield _passing("notice", kind="server-tool", text=f"The model is using {name}.")

    async def take_back(self) -> Iterable[Json]:
        if not self._has_parts:
            return ()
        self._has_parts = False
        if self._version >= 7:
            self._kind, self._writing = None, set()
            return [{"type": "reset-step"}]
        self._in_step = False
        return [*self._end_text(), *self._abandon_calls(), {"type": "data-reset", "data": {}}]

    async def end(self, state: State, error: str | None, calls: list[Call]) -> Iterable[Json]:
        frames = [*self._end_text(), *self._abandon_calls()]
        for each in calls:
            if not each.pending:
                # While the output counts as the page's, it is posted again as each stream ends.
                if each.external and each.result:
                    frames.append(_output(each.result, verbatim=True) | {"providerExecuted": True})
            elif not each.external:
                frames.append(
                    _of_call("approval-request", each.call.id, approvalId=each.approval_id)
                )
            elif each.call.id in self._announced:  # Or else the page is already at work on it.
                frames.append(_input(each.call) | {"providerExecuted": False})
        if not (calls or self._in_step) and (self.last is None or self.last.tool_calls):
            frames += self._new_part()  # Or a page would post its results for ever.
        if self._in_step:
            frames.append({"type": "finish-step"})
        metadata = present(status=state, error=error)
        frames.append({"type": "message-metadata", "messageMetadata": metadata})
        if error is not None:
            return [*frames, {"type": "error", "errorText": error}]
        if state == "stopped":
            return [*frames, {"type": "abort"}]
        return [*frames, {"type": "finish", "finishReason": _FINISH_REASONS.get(state, "other")}]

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


def _output(result: ToolResult, *, verbatim: bool) -> Json:
    if result.outcome is Outcome.DENIED:
        return _of_call("output-denied", result.call_id)
    if failure := failure_of(result, verbatim=verbatim):
        return _of_call("output-error", result.call_id, errorText=failure)
    return _of_call("output-available", result.call_id, output=result.text)


def _of_call(kind: str, call_id: str, **fields: object) -> Json:
    return {"type": f"tool-{kind}", "toolCallId": call_id, **fields}


def _input(call: ToolCall) -> Json:
    fields = {"toolName": call.name, "input": input_of(call), "providerExecuted": True}
    return _of_call("input-available", call.id, **fields)


def _passing(name: str, **data: str) -> Json:
    return {"type": f"data-{name}", "transient": True, "data": data}
