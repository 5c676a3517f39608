"""Files and images on their way to a provider."""

import itertools
import json
import struct

import pytest

from bareloop import (
    BareLoop,
    Citation,
    ConfigError,
    File,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    tool,
)
from bareloop.conversation.rules import storable, storable_result
from bareloop.testing import Call, ScriptedClient, open_fault_server
from tests.clients.wires import sdks
from tests.clients.wires.helpers import HI, PNG, WIRES, body_for, send

PDF = File(b"%PDF-1.7\n\xff\xfe\n%%EOF", "report.pdf")
LINKED = File(url="https://example.com/a.pdf")
NOTES = File("\ufeffcafé at 9".encode(), "notes.txt")
LARGE = Image(PNG.data[:16] + struct.pack(">II", 2001, 5) + bytes(9))
CLAUDE = "anthropic:claude-opus-5"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def round_with(*parts, call_id="a", outcome="ok"):
    call = Message("assistant", [ToolCall(call_id, "read")])
    return call, Message("tool", [ToolResult(call_id, parts, outcome)])


def found(request, kind):
    parts = [part for message in request.messages for part in message.parts]
    parts += [each for part in parts if isinstance(part, ToolResult) for each in part.parts]
    return [part for part in parts if isinstance(part, kind)]


@pytest.mark.parametrize("wire", [*WIRES, CLAUDE, "gemini:gemini-2-early"])
@pytest.mark.parametrize("outcome", ["ok", "error"])
async def test_files_arrive_from_a_prompt_and_from_a_result(wire, outcome):
    prompt = Message("user", ["Read.", PDF, NOTES])
    async with open_fault_server("ok") as server, server.client(wire) as client:
        client.check(prompt)
        await send(client, prompt, *round_with(File(PDF.data), NOTES, outcome=outcome))
    [request] = server.requests
    sdks.validate(request.wire, request.json)
    assert [file.data for file in found(request, File)].count(PDF.data) == 2
    assert request.body.count("café at 9".encode()) == request.body.count(b"notes.txt") == 2
    assert "\ufeff".encode() not in request.body


async def test_a_conversation_with_files_moves_to_a_provider_without_them():
    @tool
    async def fetch() -> File:
        return PDF

    async with (
        open_fault_server(Call("fetch"), default="ok") as server,
        server.client("anthropic") as claude,
        server.client("deepseek") as deepseek,
    ):
        loop = BareLoop(claude, tools=[fetch])
        await loop.turn(["Compare.", PDF])
        loop.client, before = deepseek, loop.history
        with pytest.raises(ConfigError, match="takes no PDF"):
            await loop.turn(["And this?", PDF])
        assert loop.history == before
        await loop.turn("Go on.")
    assert [found(each, File) for each in server.requests] == [[PDF], [PDF, PDF], []]


@pytest.mark.parametrize("wire", WIRES[1:])
async def test_a_pdf_by_url(wire):
    body = await body_for(wire, Message("user", [LINKED]), *round_with(LINKED))
    sdks.validate(wire, body)
    assert json.dumps(body).count(LINKED.url) == 2


@pytest.mark.parametrize(
    ("provider", "part"),
    [
        ("openai-chat", LINKED),
        ("azure", PDF),
        ("deepseek", PDF),
        ("llamacpp", PDF),
        ("bedrock", LINKED),
        ("vertex-anthropic", Image(url="https://example.com/a.png")),
    ],
)
async def test_what_cannot_be_sent_is_refused_in_a_prompt_and_noted_in_a_history(provider, part):
    prompt = Message("user", [part])
    async with open_fault_server("ok") as server, server.client(provider) as client:
        with pytest.raises(ConfigError, match=r"cannot send .*; pass its"):
            client.check(prompt)
        client.check(Message("user", [NOTES, PNG]))
        await send(client, prompt, *round_with(part))
    assert not found(server.requests[0], File | Image)
    assert server.requests[0].body.count(b"was left out") == 2


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (File(b""), "is empty"),
        (File(b"\xef\xbb\xbf \n"), "is empty"),
        (File("report.pdf"), "pass bytes"),
        (File("text".encode("utf-16"), "a.txt"), "neither a PDF nor UTF-8"),
        (File(b"PK\3\4\0\0", "a.docx"), "neither a PDF nor UTF-8"),
        (File(PNG.data), "pass it as Image"),
        (File(b"x" * (4 * 2**20 + 1)), "limit for anything but a PDF is 4,194,304"),
        (File(b"%PDF-" + bytes(20 * 2**20)), "limit for a PDF is 20,971,520"),
        (File(b"x", "a\nb"), "its name"),
        (File(b"x", "\ud800"), "its name"),
        (File(b"x", 7), "its name"),
        (File(url="file:///etc/hosts"), "not an http"),
        (File(b"x", url=LINKED.url), "both data and a url"),
    ],
)
async def test_a_bad_file_never_enters_a_history(file, cause):
    loop = BareLoop(ScriptedClient())
    with pytest.raises(ConfigError, match=cause):
        await loop.turn(["Read.", file])
    assert not loop.history
    with pytest.raises(ConfigError, match=cause):
        BareLoop(ScriptedClient(), history=[Message("user", [file])])
    result = storable_result(ToolResult("a", [file, PDF]), None)
    assert cause in result.text
    assert result.parts[1:] == (PDF,)


def test_a_result_s_documents_are_capped():
    long = File(b"start " + b"x" * 5000 + b" end", "log.txt")
    kept = storable_result(ToolResult("a", [long, long, PDF]), 1000).parts
    assert kept[2] == PDF
    assert sum(len(file.data) for file in kept[:2]) <= 1000
    assert (kept[0].data[:5], kept[0].data[-3:], kept[0].name) == (b"start", b"end", "log.txt")
    many = storable_result(ToolResult("a", [PDF] * 21), None)
    assert (many.text, len(many.parts)) == ("[Only the first 20 of 21 files are kept.]", 21)


async def test_documents_ask_for_citations_unless_the_answer_has_a_format():
    messages = Message("user", [PDF]), *round_with(NOTES)
    async with open_fault_server(default="ok") as server, server.client(CLAUDE) as client:
        for schema in (None, SCHEMA, None):
            await send(client, *messages, output_schema=schema)
            sdks.validate("anthropic", server.requests[-1].json)
    assert [each.body.count(b'"citations"') for each in server.requests] == [2, 0, 2]


async def test_a_look_alike_of_claude_gets_a_text_document_as_text():
    body = await body_for("anthropic:qwen", Message("user", [NOTES]))
    [block] = body["messages"][0]["content"]
    assert block["text"] == '<document name="notes.txt">\ncafé at 9\n</document>'


async def test_a_citation_outlives_the_rules_and_its_document():
    native = {"citations": [{"type": "page_location", "document_index": 3}]}
    cited = Text("Fog.", citations=[Citation(end=4, document=3)], native=native)
    async with open_fault_server(default="ok") as server, server.client("anthropic") as client:
        origin = (await send(client))[0].message.origin
        reply = storable(Message("assistant", [Reasoning("Hm."), cited, " "], origin=origin))
        await send(client, HI, reply, HI)
    assert reply.parts[1].citations == cited.citations
    assert server.requests[1].messages[1].text == "Fog. "


@pytest.mark.parametrize(
    ("model", "image", "each", "most"),
    [
        ("anthropic:claude-sonnet-5-5", LARGE, 1, 20),
        ("openrouter:anthropic/claude-sonnet-5.5", LARGE, 1, 20),
        ("anthropic:claude-haiku-4-5", PNG, 5, 100),
    ],
)
async def test_the_oldest_images_go_in_batches(model, image, each, most):
    history = [HI]
    async with open_fault_server(default="ok") as server, server.client(model) as client:
        for n in range(35):
            history += round_with(*[image] * each, call_id=f"c{n}")
            await send(client, *history)
    counts = [len(found(request, Image)) for request in server.requests]
    assert max(counts) == most
    assert sum(after < before for before, after in itertools.pairwise(counts)) == 2
    last = server.requests[-1]
    assert last.body.count(b"An image was left out") == 35 * each - counts[-1]
    assert "left out" in found(last, ToolResult)[0].text
    assert "left out" not in found(last, ToolResult)[-1].text
    assert last.json == await body_for(model, *history)


async def test_small_images_are_not_held_to_the_limit_for_large_ones():
    prompt = Message("user", [PNG] * 150)
    async with (
        open_fault_server("ok") as server,
        server.client("anthropic:claude-opus-5") as client,
    ):
        client.check(prompt)
        with pytest.raises(ConfigError, match="20 images if any is over 2000 pixels"):
            client.check(Message("user", [PNG] * 20 + [LARGE]))
        await send(client, prompt)
    assert len(found(server.requests[0], Image)) == 150


async def test_old_files_give_way_to_the_size_of_a_request():
    old, new = (File(b"%PDF-" + bytes(7_000_000), name) for name in ("old.pdf", "new.pdf"))
    async with open_fault_server("ok") as server, server.client("bedrock") as client:
        with pytest.raises(ConfigError, match="bytes of images and files; split it"):
            client.check(Message("user", [old, new]))
        await send(client, Message("user", [old]), *round_with(new))
    assert [file.name for file in found(server.requests[0], File)] == ["new.pdf"]
    assert "'old.pdf' was left out" in server.requests[0].messages[0].text
