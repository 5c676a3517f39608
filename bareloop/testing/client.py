"""An `ApiClient` that plays a script, without sockets, so that it suits trio's mock clock."""

import json
from collections.abc import Iterator, Sequence
from typing import NoReturn

import trio

from bareloop import (
    ApiError,
    ApiErrorKind,
    Delta,
    Emit,
    Message,
    Outcome,
    Part,
    Progress,
    Reasoning,
    ReasoningDelta,
    Reply,
    Request,
    Role,
    Text,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    Usage,
)
from bareloop.adapters import require_number
from bareloop.testing.rules import check_history, check_unicode, require
from bareloop.testing.script import (
    Script,
    ScriptError,
    Speech,
    count_tokens,
    halves,
    is_probe,
    resolve,
    sign,
)
from bareloop.testing.steps import Call, Cut, Fault, Pings, Raw, Reset, Say, Stall, Status, Step

_ORIGIN = "scripted"


class ScriptedClient:
    """Answers each request with the next step, and when they are spent with `default`.

    A request that it has no step for, or that a strict provider would refuse, is a `ScriptError`.
    One larger than `context_window` tokens overflows, and takes no step. A compactor that has no
    window of its own takes this one. `requests` holds each `Request`.

    With `strict=True`, a call that ends in an error is a `ScriptError` too, as when its tool
    crashes or is misspelt. Use it in every test that is not about such errors.
    """

    def __init__(
        self,
        *steps: Step,
        default: Step | None = None,
        context_window: int | None = None,
        strict: bool = False,
    ) -> None:
        require_number("context_window", context_window, least=1, whole=True, optional=True)
        self.requests: list[Request] = []
        self._script = Script(steps, default)
        self.context_window = context_window
        self._strict = strict

    def add(self, *steps: Step) -> None:
        """Extend the script."""
        self._script.add(steps)

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        self.requests.append(request)
        _check(request)
        tokens = count_tokens(request.messages, request.system)
        if tokens > (self.context_window or tokens) and not is_probe(request.messages):
            await trio.lowlevel.checkpoint()
            message = f"the prompt is too long: {tokens} tokens > {self.context_window} maximum"
            raise ApiError(message, kind=ApiErrorKind.CONTEXT_OVERFLOW, status=400)
        taken = self._script.take(request.messages)
        if self._strict and not request.aside:
            _require_no_failed_call(request.messages)
        await trio.lowlevel.checkpoint()
        step = await resolve(taken, request)
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, Raw):
            raise ScriptError("a ScriptedClient has no wire to read Raw with; use a fault server")
        if isinstance(step, Status):
            raise _refusal(step)
        if not isinstance(step, Say):
            await _fail(step, emit)
        speech = self._script.complete(step, tokens, "call_")
        if request.stream:
            await emit(Progress(status=200, usage=Usage(speech.usage.input_tokens)))
        for delta in _deltas(speech):
            if request.stream:
                await emit(delta)
            await trio.sleep(step.gap)
        if step.then is not None:
            await _fail(step.then, emit)
        return Reply(_message(speech), step.stop_reason, speech.usage)


def _check(request: Request) -> None:
    check_history(request.messages)
    check_unicode(request.system or "")
    for message in request.messages:
        for part in message.parts:
            # Another origin's reasoning is the client's to leave out, so it is no fault here.
            if isinstance(part, Reasoning) and message.origin in (_ORIGIN, None):
                require(part == _signed(part.text), "a reasoning signature is missing or altered")


def _require_no_failed_call(messages: Sequence[Message]) -> None:
    for result in messages[-1].tool_results:
        require(
            result.outcome is not Outcome.ERROR,
            f"the call {result.call_id} failed in a strict script: {result.text:.500}",
        )


def _signed(reasoning: str) -> Reasoning:
    return Reasoning(reasoning, native={"signature": sign(_ORIGIN, reasoning)})


def _deltas(speech: Speech) -> Iterator[Delta]:
    yield from map(ReasoningDelta, halves(speech.say.reasoning or ""))
    for block in speech.blocks:
        if isinstance(block, Call):
            yield ToolCallStarted(block.id or "", block.name)
            yield from (ToolCallDelta(block.id or "", half) for half in halves(block.text))
        else:
            yield from map(TextDelta, block)


def _message(speech: Speech) -> Message:
    parts: list[Part] = [] if speech.say.reasoning is None else [_signed(speech.say.reasoning)]
    for block in speech.blocks:
        if isinstance(block, Call):
            parts.append(ToolCall(block.id or "", block.name, block.text))
        else:
            parts.append(Text("".join(block)))
    return Message(Role.ASSISTANT, parts, origin=_ORIGIN)


async def _fail(fault: Fault, emit: Emit) -> NoReturn:
    match fault:
        case Stall():
            await trio.sleep_forever()
        case Pings(every):
            while True:
                await emit(Progress(status=200))
                await trio.sleep(every)
        case Reset():
            raise ApiError("the connection was reset", kind=ApiErrorKind.NETWORK)
        case Cut():
            raise ApiError("the reply was cut short", kind=ApiErrorKind.TRUNCATED, status=200)
    raise ApiError(fault.message or f"a scripted {fault.kind} error", kind=fault.kind, status=200)


def _refusal(step: Status) -> ApiError:
    """The error that the HTTP client would make of this response."""
    from bareloop.adapters import error_from_response

    body = step.body
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    elif not isinstance(body, str):
        body = json.dumps({"error": {"message": "a scripted error"}} if body is None else body)
    headers = {name.lower(): value for name, value in step.headers.items()}
    return error_from_response(step.status, headers, body)
