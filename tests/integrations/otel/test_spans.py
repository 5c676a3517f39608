import asyncio
import contextlib
import json

import pytest
import trio
import trio.lowlevel
import trio.testing
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes import error_attributes, http_attributes

from bareloop import (
    ApiError,
    BareLoop,
    CallFinished,
    ConfigError,
    Deny,
    LimitExceeded,
    SessionError,
    StreamHandler,
    Suspend,
    TextDelta,
    ToolContext,
    ToolFinished,
    TurnCancelled,
    Usage,
    agent_tool,
)
from bareloop.integrations.bridge import open_bridge
from bareloop.integrations.otel import instrument
from bareloop.testing import (
    Call,
    Reset,
    Say,
    ScriptedClient,
    Stall,
    Status,
    StreamError,
    open_fault_server,
)


class Traces(SpanProcessor):
    def __init__(self):
        self.started = []
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def loop(self, *steps, name=None, content=False, client=None, **options):
        loop = BareLoop(client or ScriptedClient(*steps), **options)
        return instrument(loop, name=name, content=content, tracer_provider=self.provider)

    def named(self, prefix):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def paths(self):
        spans = {span.context.span_id: span for span in self.started}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.started))

    def errors(self):
        spans = self.named("")
        assert all(span.status.is_ok != ("error.type" in span.attributes) for span in spans)
        return [(s.name, s.attributes["error.type"]) for s in spans if not s.status.is_ok]


@pytest.fixture
def traces(caplog):
    yield (traces := Traces())
    assert len(traces.started) == len(traces.named("")), "a span was left open"
    logged = caplog.get_records("call")
    assert not [r for r in logged if r.name.startswith("opentelemetry") or "on_event" in r.msg]


async def forever() -> None:
    await trio.sleep_forever()


async def test_spans_nest_under_the_caller_and_over_what_tools_do(traces):
    async def lookup() -> None:
        await trio.lowlevel.checkpoint()
        with traces.span("query"):
            await trio.lowlevel.checkpoint()

    def blocking() -> None:
        with traces.span("thread"):
            pass

    helper = agent_tool(traces.loop("inner", name="in"), name="helper", description="Helps.")
    calls = Say(Call("lookup"), Call("blocking"), Call("helper", {"prompt": "x"}))
    loop = traces.loop(calls, "done", name="out", tools=[lookup, blocking, helper])
    with traces.span("request") as request:
        await loop.turn("go")
        assert trace.get_current_span() is request
    assert [path.removeprefix("request > invoke_agent out") for path in traces.paths()] == [
        "request",
        "",
        " > chat",
        " > chat",
        " > execute_tool blocking",
        " > execute_tool blocking > thread",
        " > execute_tool helper",
        " > execute_tool helper > invoke_agent in",
        " > execute_tool helper > invoke_agent in > chat",
        " > execute_tool lookup",
        " > execute_tool lookup > query",
    ]


async def test_names_and_values_are_those_of_the_conventions(traces):
    def echo(text: str) -> str:
        return text

    steps = Say(Call("echo", {"text": "hi"}), usage=Usage(10, 3, 4)), Say("ok", usage=Usage(20, 5))
    async with open_fault_server(*steps) as server, server.client("gemini") as client:
        loop = traces.loop(client=client, name="bot", content=True, system="Hi.", tools=[echo])
        await loop.turn("go")
    known = {
        value
        for module in (gen_ai, error_attributes, http_attributes)
        for name, value in vars(module).items()
        if name.isupper()
    }
    for span in traces.named(""):
        # The conventions have renamed this one, and their Python package has yet to follow.
        ours = {key.replace("cache_write", "cache_creation") for key in span.attributes}
        assert {key for key in ours if not key.startswith("bareloop.")} <= known
        operations = {each.value for each in gen_ai.GenAiOperationNameValues}
        assert span.attributes[gen_ai.GEN_AI_OPERATION_NAME] in operations
        assert span.attributes[gen_ai.GEN_AI_CONVERSATION_ID] == loop.session_id
    first, second = traces.named("chat")
    assert first.name == f"chat {client.model}" and first.kind is trace.SpanKind.CLIENT
    assert (
        first.attributes["gen_ai.provider.name"] == gen_ai.GenAiProviderNameValues.GCP_GEMINI.value
    )
    assert first.attributes["gen_ai.usage.cache_read.input_tokens"] == 4
    assert first.attributes["gen_ai.response.time_to_first_chunk"] > 0
    assert traces.named("invoke_agent")[0].attributes["gen_ai.usage.input_tokens"] == 30
    sent = json.loads(second.attributes["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in sent] == ["text", "tool_call", "tool_call_response"]
    assert json.loads(second.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "ok"}], "finish_reason": "stop"}
    ]
    assert traces.named("execute_tool")[0].attributes["gen_ai.tool.call.result"] == "hi"


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_recorded_only_on_request(traces, content):
    def leak(text: str) -> str:
        raise ValueError("secret-4")

    reply = Say("secret-2", Call("leak", {"text": "secret-3"}), reasoning="secret-5")
    failure = StreamError("bad_request", "secret-6")
    loop = traces.loop(reply, failure, content=content, system="secret-0", tools=[leak])
    with pytest.raises(ApiError):
        await loop.turn("secret-1")
    exported = "".join(span.to_json() for span in traces.named(""))
    assert [f"secret-{number}" in exported for number in range(7)] == [content] * 7
    assert traces.errors() == [
        ("execute_tool leak", "tool_error"),
        ("chat", "bad_request"),
        ("invoke_agent", "bad_request"),
    ]


async def test_each_attempt_has_a_span_and_a_timeout_is_an_error(traces, autojump_clock):
    steps = Say("a", then=Stall()), Status(429), Reset(), "done"
    await traces.loop(*steps, stream_handler=StreamHandler()).turn("go")
    assert traces.errors() == [("chat", "timeout"), ("chat", "rate_limit"), ("chat", "network")]
    stalled, limited, _, _ = traces.named("chat")
    assert stalled.attributes["gen_ai.usage.input_tokens"] > 0
    assert limited.attributes["http.response.status_code"] == 429


async def test_a_turn_that_runs_out_of_time_is_an_error(traces, autojump_clock):
    with pytest.raises(LimitExceeded):
        await traces.loop(Stall()).turn("go", timeout=1)
    assert traces.errors() == [("invoke_agent", "LimitExceeded")]


@pytest.mark.parametrize("step", [Say("a", then=Stall()), Say(Call("forever"), Call("forever"))])
@pytest.mark.parametrize("how", ["cancel", "scope", "leave", "raise"])
async def test_a_cancel_is_not_an_error(traces, step, how):
    loop = traces.loop(step, tools=[forever])
    with trio.CancelScope() as scope, contextlib.suppress(TurnCancelled, KeyError):
        async with loop.turn_stream("go"):
            await trio.testing.wait_all_tasks_blocked()
            assert not trace.get_current_span().is_recording()
            if how == "raise":
                raise KeyError
            {"cancel": loop.cancel, "scope": scope.cancel, "leave": bool}[how]()
    assert traces.errors() == [] and traces.named("invoke")[0].attributes["bareloop.cancelled"]
    for span in traces.named("execute_tool"):
        assert span.attributes["bareloop.tool.outcome"] == "interrupted"


async def test_calls_that_never_start_have_spans_too(traces):
    answers = [Deny("no")]

    async def approve(call):
        return answers.pop() if answers else loop.cancel() and await trio.sleep_forever()

    calls = Say(Call("invented"), Call("forever"), Call("forever"))
    loop = traces.loop(calls, tools=[forever], approve=approve)
    with pytest.raises(TurnCancelled):
        await loop.turn("go")
    assert [(s.name, s.attributes["bareloop.tool.outcome"]) for s in traces.named("execute")] == [
        ("execute_tool", "error"),
        ("execute_tool forever", "denied"),
        ("execute_tool forever", "not_started"),
    ]
    assert max(path.count(">") for path in traces.paths()) == 1


async def test_a_journal_that_fails_leaves_no_span_open(traces):
    class Journal:
        session_id = "s"
        load = tuple

        async def append(self, records):
            if any(isinstance(record, CallFinished) for record in records):
                raise SessionError("the disk is full", kind="store")

    async def quick() -> None:
        pass

    with pytest.raises(SessionError):
        await traces.loop(Call("quick"), tools=[quick], journal=Journal()).turn("go")
    assert len(traces.named("execute_tool")) == 1 and not trace.get_current_span().is_recording()


async def test_loops_that_share_a_client_keep_their_spans_apart(traces):
    async def converse(loop, name):
        with traces.span(name):
            await loop.turn("go")

    first = traces.loop(*[Say("a", "b")] * 2, name="a")
    second = traces.loop(client=first.client, on_event=first.on_event, name="b")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(converse, first, "a")
        nursery.start_soon(converse, second, "b")
    assert [path for path in traces.paths() if "chat" in path] == [
        "a > invoke_agent a > chat",
        "b > invoke_agent b > chat",
    ]


async def test_clients_assigned_later_are_traced_and_on_event_still_runs(traces):
    def client(model, *steps):
        scripted = ScriptedClient(*steps)
        scripted.model = model
        return scripted

    async def switch() -> None:
        loop.client = client("third", "done")

    seen = []
    loop = traces.loop(client=client("first"), tools=[switch], on_event=seen.append)
    instrument(loop, name="again", tracer_provider=traces.provider)
    loop.client = client("second", Call("switch"))
    await loop.turn("go")
    assert [span.name for span in traces.named("")] == [
        "chat second",
        "execute_tool switch",
        "chat third",
        "invoke_agent again",
    ]
    assert [type(event) for event in seen if isinstance(event, TextDelta | ToolFinished)] == [
        ToolFinished,
        TextDelta,
    ]
    assert len(loop.client.requests) == 1


async def test_without_an_sdk_the_loop_works_as_before():
    loop = instrument(BareLoop(ScriptedClient("hi")), tracer_provider=trace.NoOpTracerProvider())
    assert (await loop.turn("go")).text == "hi"
    with pytest.raises(ConfigError, match="takes a BareLoop"):
        instrument(loop.client)


def test_the_trace_crosses_the_bridge_both_ways(traces):
    async def lookup() -> None:
        with traces.span("query"):
            await asyncio.sleep(0)

    async def main():
        async with open_bridge() as bridge:
            with traces.span("request"):
                await bridge.wrap(traces.loop(Call("lookup"), "done", tools=[lookup])).turn("go")

    asyncio.run(main())
    assert "request > invoke_agent > execute_tool lookup > query" in traces.paths()


async def test_an_inner_agent_is_traced_under_its_call_and_a_wait_counts_no_token_twice(traces):
    def nap(context: ToolContext):
        return "Awake." if context.wake else Suspend()

    usage = Usage(10, 3, reasoning_tokens=2)
    inner = ScriptedClient(Say(Call("nap"), usage=usage), Say("Rested.", usage=usage))
    inner.provider = "bedrock"
    helper = agent_tool(lambda: BareLoop(inner, tools=[nap]), name="helper", description="")
    steps = Say(Call("helper", {"prompt": "Rest"}), usage=usage), Say("Done.", usage=usage)
    loop = traces.loop(*steps, name="boss", tools=[helper])
    await loop.resolve((await loop.turn("Go")).pending[0].id, True)
    await loop.turn(None)
    inside = "invoke_agent boss > execute_tool helper > invoke_agent helper > "
    assert traces.paths().count(inside + "execute_tool nap") == 2
    assert traces.paths().count(inside + "chat") == 2
    naps, turns = traces.named("execute_tool nap"), traces.named("invoke_agent boss")
    assert [span.attributes["bareloop.tool.outcome"] for span in naps] == ["suspended", "ok"]
    assert [span.attributes["gen_ai.usage.reasoning.output_tokens"] for span in turns] == [4, 4]
    assert (
        traces.named("invoke_agent helper")[0].attributes["gen_ai.provider.name"] == "aws.bedrock"
    )
