"""The `ApiClient` of the local model."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from bareloop import (
    ConfigError,
    Delta,
    Emit,
    File,
    Image,
    Message,
    Progress,
    Reasoning,
    ReasoningDelta,
    Reply,
    Request,
    Role,
    StopReason,
    Text,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStarted,
    ToolSpec,
    Usage,
)
from bareloop.adapters import open_plain_nursery, require_extra, require_number, require_trio
from bareloop.integrations.local import prompt
from bareloop.integrations.local.engine import JsonLine, LocalEngine

_MAX_TOKENS = 512
_TEMPERATURE = 0.3
# For prose only: arguments and structured answers are often copied from the prompt.
_REPETITION_PENALTY = 1.1


@asynccontextmanager
async def open_local(
    model: str = "default", *, max_tokens: int | None = None, temperature: float | None = None
) -> AsyncIterator["LocalClient"]:
    """Load a model, by its Hugging Face id or its folder, downloading it if need be.

    `open_client("local:MODEL")` calls this. A reply ends after `max_tokens`, 512 by default.
    `temperature` is 0.3 by default, among the 20 likeliest tokens.
    """
    require_trio()
    sampling = _sampling(max_tokens, temperature)
    require_extra("local", "mistralrs", "huggingface_hub")
    async with open_plain_nursery() as nursery:
        engine = LocalEngine(nursery, model)
        yield LocalClient(engine, await engine.load(), sampling)
        nursery.cancel_scope.cancel()


def _sampling(max_tokens: int | None, temperature: float | None) -> JsonLine:
    require_number("max_tokens", max_tokens, least=1, whole=True, optional=True)
    require_number("temperature", temperature, optional=True)
    return {
        "max_tokens": max_tokens or _MAX_TOKENS,
        "temperature": _TEMPERATURE if temperature is None else temperature,
    }


class LocalClient:
    """`ModelClient` documents it."""

    provider = "local"

    def __init__(self, engine: LocalEngine, model: str, sampling: JsonLine) -> None:
        self.model = model
        self.context_window = engine.window
        self._engine = engine
        self._sampling = sampling

    def check(self, message: Message, /) -> None:
        for part in message.parts:
            if isinstance(part, Image):
                raise ConfigError("the local model reads text only; use a provider with vision")
            if isinstance(part, File) and not prompt.is_readable(part):
                raise ConfigError(
                    "the local model cannot read a PDF; send its text, or use a provider that can"
                )

    def using(self, model: str | None = None, **settings: Any) -> "LocalClient":
        others = sorted(settings.keys() - self._sampling.keys())
        if model not in (None, self.model, f"local:{self.model}"):
            others.append("the model")
        if others:
            raise ConfigError(
                f"using() changes a local: model's max_tokens and temperature, not "
                f"{' or '.join(others)}; open another client for another model"
            )
        return LocalClient(self._engine, self.model, _sampling(**self._sampling | settings))

    def __repr__(self) -> str:
        return f"<LocalClient local:{self.model}>"

    async def send(self, request: Request, emit: Emit, /) -> Reply:
        tools = prompt.callable_tools(request)
        job: JsonLine = {"messages": prompt.chat(request, tools), "top_k": 20, **self._sampling}
        if grammar := prompt.grammar(request, tools):
            job |= {"grammar": grammar, "grammar_type": "lark"}
        else:
            job["repetition_penalty"] = _REPETITION_PENALTY
        decoder = _TokenReader(tools)

        async def on_token(line: JsonLine) -> None:
            text = line["text"] or ""
            if request.output_schema is not None:
                text = text.removesuffix(prompt.ANSWER_END)
            deltas = decoder.feed(text, line["reasoning"] or "")
            for delta in deltas if deltas and request.stream else [Progress(active=True)]:
                await emit(delta)

        ending = await self._engine.generate(job, on_token)
        reason = StopReason.TOOL_CALL if decoder.call else StopReason.END_TURN
        return Reply(
            Message(Role.ASSISTANT, decoder.parts(), origin=f"local:{self.model}"),
            StopReason.MAX_TOKENS if ending["end"] == "length" else reason,
            Usage(*ending["usage"]),
        )


class _TokenReader:
    """Turns tokens into deltas of text or of one call, in the format that `prompt` sets."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._heads = {prompt.call_head(tool.name): tool.name for tool in tools}
        self._reasoning = self._text = self._arguments = ""
        self._held = ""
        self.call: ToolCallStarted | None = None

    def feed(self, text: str, reasoning: str) -> list[Delta]:
        self._reasoning += reasoning
        deltas: list[Delta] = [ReasoningDelta(reasoning)] if reasoning else []
        if (
            self._held
            or self.call
            or (self._heads and not self._text and text[:1] == prompt.CALL_START)
        ):
            self._held += text
            deltas += self._feed_call()
        elif text:
            self._text += text
            deltas.append(TextDelta(text))
        return deltas

    def _feed_call(self) -> list[Delta]:
        deltas: list[Delta] = []
        if self.call is None:
            head = next(filter(self._held.startswith, self._heads), None)
            if head is None:
                return []
            self._held = self._held.removeprefix(head)
            self.call = ToolCallStarted(f"call_{secrets.token_hex(8)}", self._heads[head])
            deltas.append(self.call)
        # The last characters so far may turn out to be the end of the call, not of its arguments.
        keep = len(prompt.CALL_END)
        piece, self._held = self._held[:-keep], self._held[-keep:]
        if piece:
            self._arguments += piece
            deltas.append(ToolCallDelta(self.call.call_id, piece))
        return deltas

    def parts(self) -> list[Reasoning | Text | ToolCall]:
        parts: list[Reasoning | Text | ToolCall] = []
        if self._reasoning:
            parts.append(Reasoning(self._reasoning))
        if self._text:
            parts.append(Text(self._text))
        if self.call:
            parts.append(ToolCall(self.call.call_id, self.call.name, self._arguments))
        return parts
