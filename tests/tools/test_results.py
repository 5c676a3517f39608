"""A result reaches the model with all its data, or as an error."""

import array
import collections
import contextlib
import email
import itertools
import json
import re
import sqlite3
import subprocess
import threading
import time
import types

import httpx
import numpy
import pytest
import trio

from bareloop import File, Image, Limits, Plugin, ToolResult, tool
from bareloop.tools.results import as_result
from tests.tools.helpers import call, result_of

TIME_FIELDS = [name for name in dir(time.struct_time) if name.startswith("tm_")]


class Plain:
    def __init__(self):
        self.api_key = "hunter2"


def with_text(method, text):
    return type("Order", (Plain,), {method: lambda self: text})()


async def trickle():
    await trio.lowlevel.checkpoint()
    yield 1


def row():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("select 1 as a").fetchone()


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: numpy.arange(3000), list(range(3000))),
        (lambda: {numpy.int8(1): numpy.float32(0.5)}, {"1": 0.5}),
        (lambda: numpy.array([(1, 2)], "i4, i4"), {"f0": [1], "f1": [2]}),
        (lambda: numpy.array(["2020-01-02"], "M8[ns]"), ["2020-01-02T00:00:00.000000000"]),
        (lambda: (n for n in (1, 2)), [1, 2]),
        (lambda: {"a": [trickle(), range(2), {3}]}, {"a": [[1], [0, 1], [3]]}),
        (lambda: itertools.groupby("aab"), [["a", ["a", "a"]], ["b", ["b"]]]),
        (lambda: {"a": 1}.items(), [["a", 1]]),
        (lambda: {1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (lambda: {(1, 2): "a"}, [[[1, 2], "a"]]),
        (lambda: [float("nan"), b"\xff"], ["NaN", "\\xff"]),
        (lambda: array.array("i", [1]), [1]),
        (lambda: collections.ChainMap({"a": 1}), {"a": 1}),
        (lambda: collections.namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        (lambda: email.message_from_string("To: a\n\nBody"), "To: a\n\nBody"),
        (lambda: time.gmtime(0), {n: getattr(time.gmtime(0), n) for n in TIME_FIELDS}),
        (row, {"a": 1}),
        (lambda: [with_text("__str__", "Order 7")], ["Order 7"]),
        (lambda: {"type": int, "key": len}, {"type": "int", "key": "len"}),
        (lambda: re.match("a(b)", "abc"), {"match": "ab", "span": [0, 2], "groups": ["b"]}),
    ],
)
async def test_all_the_data_arrives(make, data):
    assert json.loads((await result_of(make())).text) == data


def circle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        *[object, Plain, threading.Lock, circle],
        lambda: len,
        lambda: {"a": iter([Plain()])},
        lambda: with_text("__repr__", "Order(api_key='hunter2')"),
        lambda: types.SimpleNamespace(api_key="hunter2"),
        lambda: subprocess.CompletedProcess(["login", "hunter2"], 0),
        lambda: httpx.Request("GET", "http://127.0.0.1/hunter2"),
    ],
)
async def test_what_has_no_json_form_and_no_str_is_an_error_that_shows_none_of_it(make):
    result = await result_of(make())
    assert result.outcome == "error" and "the tool ran" in result.text
    assert "hunter2" not in result.text


async def test_an_exception_in_a_result_has_its_credentials_hidden():
    text = (await result_of([OSError("postgresql://app:hunter2@db is down")])).text
    assert "is down" in text and "hunter2" not in text


@pytest.mark.parametrize("before", [40, 490, 1450, 1490])
async def test_no_part_of_a_secret_that_spans_the_cut_of_an_iterator_is_left(before):
    key = ["BEGIN", *["secret"] * 100, "END"]
    lines = itertools.chain(["a line"] * before, key, itertools.repeat("a line"))

    class Redact(Plugin):
        async def call(self, call, context, run):
            return ToolResult(call.id, re.sub("BEGIN.*?END", "[key]", (await run()).text))

    shown = (await result_of(lines, limits=Limits(result_chars=5000), plugins=[Redact()])).text
    assert "secret" not in shown and "a line" in shown and "more items" in shown


async def endless():
    while True:
        yield "a"


@pytest.mark.parametrize(
    "make", [itertools.count, endless, lambda: [range(10**15)], lambda: itertools.repeat(range(9))]
)
async def test_an_endless_iterator_is_cut_and_says_so(make):
    text = (await result_of(make(), limits=Limits(result_chars=1000))).text
    assert "more items" in text and len(text) <= 1000


async def test_an_iterator_that_just_fits_is_whole():
    text = json.dumps(["a"] * 100)
    assert (await as_result("id", iter("a" * 100), len(text))).text == text


async def test_an_iterator_that_blocks_is_left_at_the_timeout(mock_clock):
    release, closed = threading.Event(), threading.Event()

    def stuck():
        try:
            trio.from_thread.run_sync(mock_clock.jump, 1)
            while True:
                yield release.wait()
        finally:
            closed.set()

    result = await call(tool(lambda: stuck(), name="stuck", timeout=0.05), {})
    release.set()
    assert "timed out" in result.text and closed.wait(10)


async def test_images_and_files_stay_parts():
    image, file = Image(b"GIF89a\x01\x00\x01\x00"), File(b"%PDF-1.7", "a.pdf")
    assert (await as_result("id", file, None)).parts == (file,)
    assert (await as_result("id", ["See:", image, file], None)).parts[1:] == (image, file)
    nested = await as_result("id", {"scan": file}, None)
    assert (nested.text, nested.parts[1]) == ('{"scan": "[attachment 1]"}', file)
