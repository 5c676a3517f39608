"""OpenTelemetry spans for turns, attempts and tool calls, in the GenAI semantic conventions."""

# The loop publishes the start and the end of a turn, or of a call, from the task that runs it. So a
# span that is made current in the `event` hook is the parent of all that the turn or the call does.

import json
import time
from collections.abc import Mapping
from typing import Any

import trio
from attrs import define

from bareloop import (
    ApiClient,
    ApiError,
    Ask,
    BareLoop,
    ConfigError,
    Delta,
    Emit,
    Event,
    Message,
    MessageCompleted,
    Outcome,
    Plugin,
    Progress,
    Reasoning,
    Reply,
    Request,
    StopReason,
    Text,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    ToolSuspended,
    TurnEnded,
    TurnStarted,
    Usage,
)
from bareloop.adapters import require_extra
from bareloop.secrets import hide_credentials

require_extra("otel", "opentelemetry", "opentelemetry.trace")

from opentelemetry import context, trace  # noqa: E402

__all__ = ["instrument"]

# Where the conventions have another name for one of ours.
_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "foundry": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "vertex-anthropic": "gcp.vertex_ai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length"}


def instrument(
    loop: BareLoop,
    *,
    name: str | None = None,
    content: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
) -> BareLoop:
    """Trace the loop's turns as those of the agent `name`, and return the loop.

    `content` also records messages, tool arguments, results and error texts. This adds a plugin
    to `loop.plugins`; calling it again changes the settings and adds no spans.
    """
    if not isinstance(loop, BareLoop):
        raise ConfigError(f"instrument() takes a BareLoop, not a {type(loop).__name__}")
    tracer = trace.get_tracer("bareloop", tracer_provider=tracer_provider)
    others = [each for each in loop.plugins if not isinstance(each, _Tracing)]
    # Innermost, where it sees the request and the client that are really used.
    loop.plugins = [*others, _Tracing(loop, tracer, name, content)]
    return loop


@define
class _Current:
    """A span that is current in the task that began it."""

    span: trace.Span
    token: Any
    task: trio.lowlevel.Task

    def end(self) -> None:
        if self.task is trio.lowlevel.current_task():
            context.detach(self.token)
        self.span.end()


class _Tracing(Plugin):
    """Makes the spans of one loop's turns and calls, and wraps its client for those of attempts."""

    inheritable = is_guard = False

    def __init__(
        self, loop: BareLoop, tracer: trace.Tracer, name: str | None, content: bool
    ) -> None:
        self.loop = loop
        self.tracer = tracer
        self.name = name
        self.content = content
        self._turn: _Current | None = None
        self._spent_before = Usage()
        self._calls: dict[str, ToolCall] = {}
        self._running: dict[str, _Current] = {}

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(request, _TracedClient(ask.client, self))

    def for_agent(self, agent: BareLoop, name: str) -> Plugin | None:
        if any(isinstance(each, _Tracing) for each in agent.plugins):
            return None
        return _Tracing(agent, self.tracer, name, self.content)

    def event(self, event: Event) -> None:
        if isinstance(event, TurnStarted):
            self._begin_turn(event)
        elif isinstance(event, MessageCompleted):
            self._calls = {call.id: call for call in event.message.tool_calls}
        elif isinstance(event, ToolStarted):
            self._running[event.call.id] = self._begin_call(event.call)
        elif isinstance(event, ToolFinished):
            self._end_call(event.result)
        elif isinstance(event, ToolSuspended) and event.call.path[-1] in self._running:
            waiting = self._running.pop(event.call.path[-1])
            waiting.span.set_attribute("bareloop.tool.outcome", "suspended")
            waiting.end()
        elif isinstance(event, TurnEnded) and self._turn:
            self._end_turn(self._turn, event)

    def _begin_turn(self, event: TurnStarted) -> None:
        if history := self.loop.history:  # The turn may go on with calls that were suspended.
            self._calls = {call.id: call for call in history[-1].tool_calls}
        self._spent_before = event.usage
        attributes = {"gen_ai.agent.name": self.name, "bareloop.turn.id": event.turn_id}
        self._turn = self.begin("invoke_agent", self.name, _model(self.loop.client) | attributes)

    def _end_turn(self, turn: _Current, event: TurnEnded) -> None:
        while self._running:  # An agent that waits, or a call whose journal failed.
            self._running.popitem()[1].end()
        self._turn, self._calls = None, {}
        turn.span.set_attributes(_usage(event.usage - self._spent_before))
        turn.span.set_attribute("gen_ai.response.finish_reasons", [event.stop_reason.value])
        if event.stop_reason is StopReason.CANCELLED:
            turn.span.set_attribute("bareloop.cancelled", True)
        elif event.error is not None:
            self.fail(turn.span, _error_type(event.error), str(event.error))
        turn.end()

    def _begin_call(self, call: ToolCall) -> _Current:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": call.arguments if self.content else None,
        }
        # Span names must be few, and a model can invent any number of tools.
        subject = call.name if call.name in self.loop.tools else None
        return self.begin("execute_tool", subject, attributes)

    def _end_call(self, result: ToolResult) -> None:
        if (call := self._calls.pop(result.call_id, None)) is None:
            return
        current = self._running.pop(call.id, None) or self._begin_call(call)
        current.span.set_attribute("bareloop.tool.outcome", result.outcome.value)
        if self.content:
            current.span.set_attribute("gen_ai.tool.call.result", result.text)
        if result.outcome is Outcome.ERROR:
            self.fail(current.span, "tool_error", result.text)
        current.end()

    def begin(
        self,
        operation: str,
        subject: str | None,
        attributes: Mapping[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> _Current:
        span = self.tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            kind=kind,
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.conversation.id": self.loop.session_id,
                **{key: value for key, value in attributes.items() if value is not None},
            },
        )
        token = context.attach(trace.set_span_in_context(span))
        return _Current(span, token, trio.lowlevel.current_task())

    def fail(self, span: trace.Span, error_type: str, text: str | None) -> None:
        span.set_attribute("error.type", error_type)
        # An error's text may quote the conversation.
        span.set_status(
            trace.StatusCode.ERROR, hide_credentials(text) if text and self.content else None
        )


class _TracedClient:
    """A client that makes a span of each request, so that every attempt has its own."""

    def __init__(self, inner: ApiClient, tracing: _Tracing) -> None:
        self.inner = inner
        self.tracing = tracing

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        attributes: dict[str, Any] = _model(self.inner) | {
            "gen_ai.request.stream": request.stream,
            "gen_ai.output.type": None if request.output_schema is None else "json",
        }
        model = attributes["gen_ai.request.model"]
        current = self.tracing.begin("chat", model, attributes, trace.SpanKind.CLIENT)
        try:
            if not current.span.is_recording():
                return await self.inner.send(request, emit)
            return await self._record(current.span, request, emit)
        finally:
            current.end()

    async def _record(self, span: trace.Span, request: Request, emit: Emit) -> Reply:
        began, silent = time.monotonic(), request.stream

        async def watch(delta: Delta) -> None:
            nonlocal silent
            if isinstance(delta, Progress):
                _note_response(span, delta)
                if delta.usage is not None:
                    span.set_attributes(_usage(delta.usage))
            elif silent:
                silent = False
                span.set_attribute("gen_ai.response.time_to_first_chunk", time.monotonic() - began)
            await emit(delta)

        if self.tracing.content:
            _set_json(span, "gen_ai.input.messages", [_message(m) for m in request.messages])
            if request.system:
                _set_json(span, "gen_ai.system_instructions", [_part(Text(request.system))])
        try:
            reply = await self.inner.send(request, watch)
        except Exception as error:
            if isinstance(error, ApiError):
                _note_response(span, error)
            self.tracing.fail(span, _error_type(error), str(error))
            raise
        except BaseException:
            if request.timed_out():
                self.tracing.fail(span, "timeout", None)
            else:
                span.set_attribute("bareloop.cancelled", True)
            raise
        reason = reply.stop_reason.value
        span.set_attributes(_usage(reply.usage) | {"gen_ai.response.finish_reasons": [reason]})
        if reply.message.model:
            span.set_attribute("gen_ai.response.model", reply.message.model)
        if self.tracing.content:
            finish = {"finish_reason": _FINISH_REASONS.get(reason, reason)}
            _set_json(span, "gen_ai.output.messages", [_message(reply.message) | finish])
        return reply


def _model(client: object) -> dict[str, Any]:
    provider = getattr(client, "provider", None) or "custom"
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": getattr(client, "model", None),
    }


def _usage(usage: Usage) -> dict[str, Any]:
    if usage == Usage(complete=False):
        return {}  # Unknown, which is not zero.
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _note_response(span: trace.Span, news: Progress | ApiError) -> None:
    if news.status is not None:
        span.set_attribute("http.response.status_code", news.status)
    if news.request_id is not None:
        span.set_attribute("bareloop.request_id", news.request_id)


def _error_type(error: BaseException) -> str:
    return error.kind.value if isinstance(error, ApiError) else type(error).__qualname__


def _set_json(span: trace.Span, name: str, value: object) -> None:
    span.set_attribute(name, json.dumps(value))


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role.value, "parts": [_part(part) for part in message.parts]}


def _part(part: object) -> dict[str, Any]:
    match part:
        case Text(text):
            return {"type": "text", "content": text}
        case Reasoning(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(call_id, name, arguments):
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
        case ToolResult(call_id):
            return {"type": "tool_call_response", "id": call_id, "response": part.text}
    return {"type": type(part).__name__.lower()}  # Images and provider data stay out.
