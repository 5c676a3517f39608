"""Inline reasoning, and arguments that are nearly JSON."""

import json

import pytest

from bareloop import BareLoop
from bareloop.conversation.arguments import parse_arguments, repair_arguments
from bareloop.conversation.thinking import without_reasoning
from bareloop.testing import Call, Say, open_fault_server


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("<think>Hm.</think>\n\nYes.", "Yes."),
        (" <THINKING>a</THINKING><think>b</think>Yes.", "Yes."),
        ('<think>```json\n{"a": "</think>Yes.', "Yes."),
        ("<think>It ends with `</think>`, so</think>Yes.", "Yes."),
        ("<think>a <reasoning>b</reasoning> c</think>Yes.", "Yes."),
        ("<think>Hm, never closed", ""),
        ('He is 5" tall.</think>{"a": 1}', '{"a": 1}'),
        ('So: <think>{"a": 1}</think>2', "So: 2"),
        ('Here: <think>Maybe {"a": 1}</think>2', "Here: 2"),
        ('<think>a<think>b</think>{"a": 1}</think>Yes.', "Yes."),
        ("<think>Hm.</think>Yes.</think>", "Yes.</think>"),
        ("well </think> Yes.", "Yes."),
        ("One.\n<think>Hm.</think>Two.", "One.\nTwo."),
        ("[THINK]Hm.[/THINK]Yes.", "Yes."),
        ("◁think▷Hm.◁/think▷Yes.", "Yes."),
        ("<seed:think>Hm.</seed:think>Yes.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Yes.", "Yes."),
        ('<think>Hm.</think>{"a": "</think>"}', '{"a": "</think>"}'),
    ],
)
def test_inline_reasoning_is_dropped(text, rest):
    assert without_reasoning(text) == rest


@pytest.mark.parametrize(
    "text",
    [
        " Plain.\n",
        '{"a": "<think>x</think>", "b": "y.</think>"}',
        '{"a": "still open.</think>',
        "Use `<think>` and `</think>`.",
        "Models put it between <think> and </think> tags.",
        "The tag </think> ends it.",
        "Like so:\n```\n<think>x</think>\n```",
    ],
)
def test_tags_that_are_talked_about_stay(text):
    assert without_reasoning(text) == text


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ('{"path": "one\ntwo\t"}', {"path": "one\ntwo\t"}),
        (json.dumps(json.dumps('{"a": 1}')), {"a": 1}),
        (r"{\"a\": \"b\"}", {"a": "b"}),
        ('```json\n{"a": "```"}\n```', {"a": "```"}),
        (
            """{'a': 'it\\'s "True",]', 'b': [True, None,],}""",
            {"a": 'it\'s "True",]', "b": [True, None]},
        ),
        (r'{"a": "\d+\.py", "b": "C:\Users"}', {"a": r"\d+\.py", "b": r"C:\Users"}),
        (r'{\n  "a": "b\n"\n}', {"a": "b\n"}),
        ('{"a": 1}{"a": 1}', {"a": 1}),
        ('{"a": 1}\n</tool_call>', {"a": 1}),
        ("{a: 1e3}", {"a": 1000}),
        ('[{"a": 1}]', {"a": 1}),
        ('\ufeff{"a": 1}', {"a": 1}),
        *[(nothing, {}) for nothing in ("", " \n", "null", '""', "[]", "None")],
    ],
)
def test_arguments_with_one_reading_are_repaired(text, meant):
    assert parse_arguments(repair_arguments(text)) == meant


@pytest.mark.parametrize(
    "text",
    [
        '{ "fine" : 1 }',
        '{"a": "cut',
        '{"a": 1,',
        '```json\n{"a": 1',
        '{"a": 1}{"a": 2}',
        '[{"a": 1}, {"a": 2}]',
        "{'a': 1, 'a': 2}",
        "{'a': 'it's'}",
        '{"a": word}',
        '{"a": NaN}',
        r'{"a": "C:\new\dir"}',
        r'{"a": "C:\Users", "b": "C:\temp"}',
        r'{"a": "\$5"}',
        r'{"a": "\ud800"}',
        '"words"',
        "7",
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_other_arguments_are_left_alone(text):
    assert repair_arguments(text) is text


@pytest.mark.parametrize("wire", ["openai-chat", "anthropic", "openai-responses"])
async def test_a_repaired_call_runs_and_the_history_stays_valid(wire):
    def read_file(path: str):
        return path

    calls = Call("read_file", '{"path": "one\ntwo"}'), Call("read_file", '{"path": "cut')
    async with open_fault_server(Say(*calls), "done") as server, server.client(wire) as client:
        output = await BareLoop(client, tools=[read_file]).turn("go")
    assert [result.outcome for result in output.tool_results] == ["ok", "error"]
    assert output.tool_results[0].text == "one\ntwo"
    assert json.loads(output.tool_calls[0].arguments) == {"path": "one\ntwo"}
    assert server.violations == []
