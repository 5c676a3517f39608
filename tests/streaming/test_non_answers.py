"""Replies that neither answer nor call."""

import pytest

from bareloop import (
    AttemptDiscarded,
    BareLoop,
    Message,
    Opaque,
    Reply,
    StreamHandler,
    TextDelta,
    tool,
)
from bareloop.testing import Call, Say, ScriptedClient, Status, open_fault_server
from tests.streaming.test_handler import discards, failure, handled

CALL = '{"name": "read_file", "arguments": {"path": "a"}}'
HERMES = f"<tool_call>{CALL}</tool_call>"


@tool
async def read_file(path: str) -> str:
    return f"the text of {path}"


@pytest.mark.parametrize(
    "text",
    [
        HERMES,
        f"Let me look. {HERMES}",
        f"I will read the file:\n{HERMES}",
        f"<think>Hm.</think>\n<tool_call>\n{CALL}\n</tool_call>\nI will wait for the result.",
        f"Let me look.\n{HERMES}\nOne moment.",
        f"Here is `a`.\n```\ncode\n```\n<tool_call>{CALL[:20]}",
        "Let me look.\n<function=read_file><parameter=path>a</parameter></function></tool_call>",
        '<function=read_file>{"path": "a"}</function>',
        "<tool_call>read_file\n<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
        f"[TOOL_CALLS] [{CALL}]",
        '[TOOL_CALLS]read_file[ARGS]{"path": "a"}',
        f"<|python_tag|>{CALL}",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read_file<｜tool▁sep｜>{"path": "a"}',  # noqa: RUF001
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="read_file">',  # noqa: RUF001
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.read_file:0<|tool_call_end|>",
        '<|channel|>commentary to=functions.read_file <|constrain|>json<|message|>{"path":"a"}',
        '<minimax:tool_call>\n<invoke name="read_file">\n</invoke>\n</minimax:tool_call>',
        '<|tool_call>call:read_file{path:<|"|>a<|"|>}<tool_call|>',
        '<|tool_call_start|>[read_file(path="a")]<|tool_call_end|>',
        f"<TOOLCALL>[{CALL}]</TOOLCALL>",
        f"functools[{CALL}]",
        'One moment.\n```tool_code\nread_file(path="a")\n```',
        '[read_file(path="a")]',
        f"I'll read it.\n{CALL}",
        f"Let me read it:\n```json\n{CALL}\n```",
        "Let me look.\n<read_file>\n<path>a</path>\n</read_file>",
        'Thought: I need it.\nAction: read_file\nAction Input: {"path": "a"}',
        '[Calling tool: read_file({"path": "a"})]',
        CALL,
        f"Let me check the file's format.\n{HERMES}",
        f"I would like to read example.txt first.\n{HERMES}",
        f"Let me look at the syntax:\n{HERMES}\nOne moment.",
        f"<tools>{CALL}</tools>",
        f"{CALL}\n{CALL}",
        '<||DSML||tool_calls> <||DSML||invoke name="read_file">',
        "<name>read_file\n<parameter=path>\na\n</parameter>\n</function>",
        f"```json\n[{CALL}]\n```",
        '{"type": "function", "name": "read_file", "parameters": {"path": "a"}}',
        f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
    ],
)
async def test_a_call_written_as_text_is_asked_for_again(autojump_clock, text):
    loop, client = handled(text, Say(Call("read_file", {"path": "a"})), "Done.", tools=[read_file])
    output = await loop.turn("hi")
    assert (output.text, len(output.tool_results), len(discards(output))) == ("Done.", 1, 1)
    assert discards(output)[0].error.code == "call_as_text"
    assert client.requests[0].messages == client.requests[1].messages


@pytest.mark.parametrize(
    "text",
    [
        f"Qwen writes `{HERMES}`",
        f"A call:\n```xml\n{HERMES}\n```",
        f"```\n{HERMES}\n```",
        f"It said:\n> {HERMES}",
        f"A model writes {HERMES} to read a file.",
        f"{HERMES} is how Qwen calls a tool.",
        f"For example: {HERMES}",
        f"A call looks like this:\n\n{HERMES}",
        f"Qwen writes this:\n{HERMES}\nThe server then parses it.",
        "The <tool_call> tag wraps a call, and [TOOL_CALLS] is Mistral's",
        f"Send {CALL} to read it.",
        '{"name": "wren", "arguments": {}}',
        '{"name": "read_file"}',
        '```python\nread_file(path="a")\n```',
        f"<think>{HERMES}</think>It is empty.",
        '{"note": "it wrote <function=read_file>"}',
        f"Use a tag, e.g. {HERMES}",
        f"Let me show you:\n```json\n{CALL}\n```",
        f"The request is:\n```json\n{CALL}\n```",
        f"I'll explain. An example:\n{HERMES}",
        '<tools><function name="sum"/></tools>',
        "0",
        'read_file(path="a")',
        '<read_file path="a"/>',
        "<reasoning>It follows from the first premise.</reasoning>",
    ],
)
async def test_a_quoted_call_stays_text(autojump_clock, text):
    output = await handled(text, tools=[read_file])[0].turn("hi")
    assert (output.stop_reason, output.tool_results, discards(output)) == ("end_turn", (), [])
    assert output.messages[-1].text == text


async def test_without_tools_markup_is_only_text(autojump_clock):
    assert (await handled(HERMES)[0].turn("hi")).text == HERMES


BLANKS = [Say(), Say(" \n"), Say(reasoning="Hm."), Say("<think>Hm.</think>\n"), Say("<think>Hm")]
BLANKS += [Say("\u200b"), Say("<|im_end|>"), Say("</tool_call>\n")]


@pytest.mark.parametrize("blank", BLANKS)
async def test_a_blank_reply_is_asked_for_again_and_no_tool_runs_twice(autojump_clock, blank):
    loop, _ = handled(Say(Call("read_file", {"path": "a"})), blank, "Done.", tools=[read_file])
    output = await loop.turn("hi")
    assert (output.text, len(output.tool_results)) == ("Done.", 1)
    assert [e.text for e in output.events if isinstance(e, TextDelta)] == ["Done."]


@pytest.mark.parametrize("blank", BLANKS)
async def test_without_a_handler_a_blank_reply_does_not_raise(blank):
    assert (await BareLoop(ScriptedClient(blank)).turn("hi")).stop_reason == "end_turn"


@pytest.mark.parametrize("text", [HERMES, CALL, "<think>Hm.</think>", "<|im_end|>"])
@pytest.mark.parametrize("again", [None, Say(), Status(400), Say("I", stop_reason="max_tokens")])
async def test_a_guess_costs_one_request_and_never_the_answer(autojump_clock, text, again):
    loop, client = handled(text, again or text, tools=[read_file])
    output = await loop.turn("hi")
    assert (output.text, output.stop_reason, len(client.requests)) == (text, "end_turn", 2)
    assert [message.text for message in loop.history] == ["hi", text]
    assert shown_after_discards(output) == text


def shown_after_discards(output):
    last = max(n for n, event in enumerate(output.events) if isinstance(event, AttemptDiscarded))
    return "".join(event.text for event in output.events[last:] if isinstance(event, TextDelta))


async def test_where_no_call_is_allowed_markup_is_only_text(autojump_clock):
    output = await handled(HERMES, tools=[read_file])[0].turn("hi", tool_choice="none")
    assert (output.text, discards(output)) == (HERMES, [])


@pytest.mark.parametrize("wire", ["openai-chat", "anthropic"])
async def test_a_call_that_the_server_lost_is_asked_for_again(wire):
    script = Say("Let me look.", stop_reason="tool_call"), Call("read_file", {"path": "a"}), "Done."
    async with open_fault_server(*script) as server, server.client(wire) as client:
        loop = BareLoop(client, tools=[read_file], stream_handler=StreamHandler())
        output = await loop.turn("hi")
    assert (output.text, discards(output)[0].error.code) == ("Done.", "missing_call")


async def test_the_retries_are_bounded_and_leave_nothing_in_the_history(autojump_clock):
    code = "no_answer"
    loop, client = handled(default=Say(), tools=[read_file], retries=2)
    error = await failure(loop)
    assert (error.phase, error.kind, error.code) == ("fallback", "malformed", code)
    assert [each.code for each in error.earlier] == [code] * 3
    assert [request.stream for request in client.requests] == [True, True, True, False]
    assert [message.text for message in loop.history] == ["hi"]


class Fixed:
    def __init__(self, reply):
        self.reply, self.requests = reply, 0

    async def send(self, request, emit):
        self.requests += 1
        return self.reply


@pytest.mark.parametrize(
    ("parts", "given", "reason"),
    [
        ([], "max_tokens", "max_tokens"),
        ([], "content_filter", "content_filter"),
        ([Opaque({"type": "mcp_call"})], "end_turn", "other"),
    ],
)
async def test_blank_replies_that_another_try_would_not_mend(parts, given, reason):
    client = Fixed(Reply(Message("assistant", parts), given))
    output = await BareLoop(client, stream_handler=StreamHandler()).turn("hi")
    assert (output.stop_reason, client.requests) == (reason, 1)
