"""bareloop with a journal, with tracing, or with plugins."""

import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from bareloop import Ask, Event, Plugin, Reply, Request, ToolCall, ToolResult, open_store
from benchmarks.orders import Reader, expect
from benchmarks.subjects import Turn
from benchmarks.subjects.bareloop import NewLoop, read_turn


@asynccontextmanager
async def _journal(new_loop: NewLoop, location: str | None) -> AsyncIterator[Turn]:
    async def turn(prompt: str, reader: Reader) -> str:
        async with store.open(os.urandom(8).hex()) as journal:
            return await read_turn(new_loop(journal=journal), prompt, reader)

    with tempfile.TemporaryDirectory() as folder:
        async with open_store(location or f"{folder}/journal.db") as store:
            yield turn


@asynccontextmanager
async def _tracing(new_loop: NewLoop) -> AsyncIterator[Turn]:
    """With OpenTelemetry's own SDK and batching, but nothing is sent."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    from bareloop.integrations.otel import instrument

    class Counting(SpanExporter):
        spans = 0

        def export(self, spans: Sequence[object]) -> SpanExportResult:
            self.spans += len(spans)
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter := Counting()))
    traced = partial(instrument, tracer_provider=provider)
    yield lambda prompt, reader: read_turn(traced(new_loop()), prompt, reader)
    provider.shutdown()
    expect("any span", exporter.spans > 0, True)


class Passing(Plugin):
    """It overrides every hook, and changes nothing."""

    async def model(self, request: Request, ask: Ask) -> Reply:
        return await ask(request)

    async def admit(self, call: ToolCall, context: object) -> bool:
        return True

    async def call(
        self, call: ToolCall, context: object, run: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        return await run()

    async def review(self, output: Any) -> None:
        return None

    def event(self, event: Event) -> None:
        pass


@asynccontextmanager
async def _plugins(new_loop: NewLoop, kind: type[Plugin]) -> AsyncIterator[Turn]:
    plugins = [kind() for _ in range(5)]
    yield lambda prompt, reader: read_turn(new_loop(plugins=plugins), prompt, reader)


OPENERS: dict[str, Callable[[NewLoop], AbstractAsyncContextManager[Turn]]] = {
    "sqlite": partial(_journal, location=None),
    "postgres": lambda new_loop: _journal(new_loop, os.environ["BENCHMARK_POSTGRES"]),
    "tracing": _tracing,
    "idle-plugins": partial(_plugins, kind=Plugin),
    "passing-plugins": partial(_plugins, kind=Passing),
}
