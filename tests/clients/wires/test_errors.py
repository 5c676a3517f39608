from typing import get_args

import pytest
from openai.types.responses import ResponseError

from bareloop import ApiError, BareLoop, StreamHandler
from bareloop.testing import Raw, Say, Status, StreamError, open_fault_server
from tests.clients.wires.helpers import WIRES, anthropic, chat, event, gemini, read, sse

CALL = {"type": "tool_use", "id": "a", "name": "write", "input": {}}


async def error_of(step, wire="openai-chat"):
    with pytest.raises(ApiError) as caught:
        await read(wire, step)
    return caught.value


def said(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (503, "<html><title>Service Unavailable</title></html>", "server"),
        (503, said("The model is overloaded.", status="UNAVAILABLE"), "rate_limit"),
        (529, said("Overloaded", type="overloaded_error"), "rate_limit"),
        (502, "", "server"),
        (409, "", "server"),
        (403, {"message": "no"}, "auth"),
        (400, "", "bad_request"),
        (422, {"detail": [{"msg": "Field required"}]}, "bad_request"),
        (429, said("You exceeded your current quota", status="RESOURCE_EXHAUSTED"), "rate_limit"),
        (429, said("Slow down, or reduce the length of the messages"), "rate_limit"),
        (429, said("no", code="billing_not_active"), "quota"),
        (429, said("no", type="usage_limit_reached"), "quota"),
        (429, said("no", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]), "quota"),
        (400, said("Your credit balance is too low to access the API"), "quota"),
        (429, said("Request too large for gpt-4o on tokens per min (TPM)"), "context_overflow"),
        (500, said("Context size has been exceeded."), "context_overflow"),
        (413, "", "context_overflow"),
        (400, said("Please reduce the length of the messages or completion."), "context_overflow"),
        (400, said("too large for model with 32768 maximum context length"), "context_overflow"),
        (400, {"error": "tokens to keep is greater than the context length"}, "context_overflow"),
        (400, said("Your request exceeded model token limit: 8192"), "context_overflow"),
        (400, said("invalid params, context window exceeds limit"), "context_overflow"),
        (400, said("Prompt exceeds max length", code="1261"), "context_overflow"),
        (400, said("Range of input length should be [1, 30720]"), "context_overflow"),
        (400, said("Length 9 exceeds the maximum allowed input length of 8"), "context_overflow"),
        (400, said("Context Window exceeded for given call."), "context_overflow"),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 8193"}, "context_overflow"),
        (400, said("Provider error", metadata={"raw": "prompt is too long"}), "context_overflow"),
    ],
)
async def test_status_and_body(status, body, kind):
    error = await error_of(Status(status, body=body))
    assert (error.kind, error.status) == (kind, status)
    assert error.retryable == (kind in ("server", "rate_limit"))
    assert str(status) in str(error)


async def test_cerebras_overflow_has_no_body():
    assert (await error_of(Status(400, body=""), "cerebras")).kind == "context_overflow"


@pytest.mark.parametrize(
    ("wire", "body", "kind"),
    [
        ("anthropic", sse(said("x", type="overloaded_error")), "rate_limit"),
        ("anthropic", sse(said("x", type="api_error")), "server"),
        ("anthropic", sse(said("x", type="timeout_error")), "timeout"),
        ("anthropic", sse(said("x", type="invalid_request_error")), "bad_request"),
        ("anthropic", anthropic(CALL, stop="schema_enforcement_failed"), "malformed"),
        ("anthropic", anthropic(CALL, stop="server_timeout"), "timeout"),
        ("anthropic", "event: error\ndata: it broke\n\n", "server"),
        ("openai-responses", sse({"type": "error", "code": "rate_limit_exceeded"}), "rate_limit"),
        (
            "openai-responses",
            sse(event("failed", response=said("x", code="server_error"))),
            "server",
        ),
        ("openai-responses", sse(event("failed", response={})), "server"),
        ("openai-chat", sse(said("x", code=429)), "rate_limit"),
        ("openai-chat", sse({"choices": [said("x", code=502)]}), "server"),
        ("openai-chat", sse({"object": "error", "message": "x", "code": 400}), "bad_request"),
        ("openai-chat", chat({"content": "a"}, finish="error"), "server"),
        ("openai-chat", chat(finish="insufficient_system_resource"), "rate_limit"),
        ("gemini", sse(said("x", code=503, status="UNAVAILABLE")), "server"),
        ("gemini", gemini(finish="MALFORMED_FUNCTION_CALL"), "malformed"),
        ("gemini", gemini(finish="PUP_LIMITED_DISABLED"), "auth"),
        ("gemini", gemini(finish="MISSING_THOUGHT_SIGNATURE"), "bad_request"),
    ],
)
async def test_errors_under_200(wire, body, kind):
    error = await error_of(Raw(body, headers={"x-request-id": "r1"}), wire)
    assert (error.kind, error.status, error.request_id) == (kind, 200, "r1")


async def test_of_the_codes_in_openais_sdk_only_passing_faults_are_retryable():
    retryable = set()
    for code in get_args(ResponseError.model_fields["code"].annotation):
        body = sse(event("failed", response=said("x", code=code)))
        if (await error_of(body, "openai-responses")).retryable:
            retryable.add(code)
    assert retryable == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


@pytest.mark.parametrize("wire", WIRES)
async def test_an_overload_is_retried_and_an_invalid_request_is_not(wire):
    overload, invalid = (Say("a", then=StreamError(kind)) for kind in ("rate_limit", "bad_request"))
    script = overload, Status(503), Status(529), "Yes.", invalid
    async with open_fault_server(*script) as server, server.client(wire) as client:
        loop = BareLoop(client, stream_handler=StreamHandler(backoff=0))
        assert (await loop.turn("hi")).text == "Yes."
        with pytest.raises(ApiError, match="rewind"):
            await loop.turn("again")
    assert len(server.requests) == 5


NOON = "Wed, 21 Oct 2015 12:00:00 GMT"


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after-ms": "0", "retry-after": "1"}, 1),
        ({"retry-after": "Wed, 21 Oct 2015 12:00:30 GMT", "date": NOON}, 30),
        ({"retry-after": "Wed Oct 21 12:00:30 2015", "date": NOON}, 30),
        ({"retry-after": NOON}, 0),
        *[({"retry-after": junk}, None) for junk in ("soon", "-1", "nan", "inf")],
    ],
)
async def test_retry_after(headers, delay):
    assert (await error_of(Status(429, headers))).retry_after == delay


async def test_hints_in_the_body():
    body = said("x", details=[{"retryDelay": "34.4s"}]) | {"request_id": "r1"}
    error = await error_of(Status(429, body=body), "gemini")
    assert (error.retry_after, error.request_id) == (34.4, "r1")


@pytest.mark.parametrize("name", ["request-id", "apim-request-id", "mistral-correlation-id"])
async def test_request_id(name):
    assert (await error_of(Status(500, {name: "r1"}), "gemini")).request_id == "r1"


@pytest.mark.parametrize(("status", "hint"), [(500, "false"), (400, "true")])
async def test_x_should_retry(status, hint):
    assert (await error_of(Status(status, {"x-should-retry": hint}))).retryable == (hint == "true")


@pytest.mark.parametrize("padding", [0, 105])
async def test_the_sample_of_a_malformed_reply_shows_no_part_of_the_key(padding):
    key = "sk-0123456789abcdefghijklmnop"
    body = Raw(f'{{"x":"{" " * padding}{key}"}}')
    async with open_fault_server(body) as server, server.client(api_key=key) as client:
        with pytest.raises(ApiError, match="malformed") as caught:
            await BareLoop(client).turn("hi")
    assert key[:5] not in str(caught.value) and key[-5:] not in str(caught.value)


async def test_a_message_is_short_and_safe_to_print():
    error = await error_of(Status(400, body=said("\x1b[2J\ud83d " + "word " * 5000)))
    assert str(error).isprintable()
    assert len(str(error)) < 2500
