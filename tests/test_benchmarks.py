"""The benchmarks run, and notice a subject that loses something. Nothing here is timed."""

import re
import shutil
import subprocess
import sys

import pytest

import bareloop
from benchmarks import context, page, runner
from benchmarks.bench import Bench
from benchmarks.measurements import MEASUREMENTS
from benchmarks.orders import RESULT, Incomplete, Order, Reader
from benchmarks.sizes import FULL, SMOKE
from benchmarks.subjects import FRAMEWORKS, SUBJECTS, WIRES
from benchmarks.targets import against_peers, judge
from tests.outside import missing


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(line, cwd=runner.ROOT, capture_output=True, text=True)


def rows(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


@pytest.fixture(scope="module")
def url():
    with runner.open_server() as url:
        yield url


def test_the_smoke_pass_measures_everything_and_its_figures_fill_the_page(tmp_path):
    done = command("--smoke")
    assert done.returncode == 0, done.stderr
    figures, targets, _ = done.stdout.strip().split("\n\n")
    samples = {}
    for name, subject, figure, value, _ in rows(figures):
        of_subject = samples.setdefault(name, {}).setdefault(subject, {})
        of_subject[figure] = [float(value.replace(",", ""))]
    if left_out := re.findall(r"Leaving out (.*)", done.stderr):
        missing(left_out[0])
    assert {name: set(subjects) for name, subjects in samples.items()} == {
        name: set(measurement.subjects) for name, measurement in MEASUREMENTS.items()
    }
    assert len(rows(targets)) == 21
    cached = samples["cached"]["bareloop"]
    for wire in ("openai-chat", *WIRES):  # Only a compaction may change what was sent before.
        assert cached[f"{wire} breaks"] == cached[f"{wire} compactions"] != [0]

    shutil.copy(runner.ROOT / "docs" / "performance.md", tmp_path)
    page.write_headline(tmp_path, samples, SMOKE)
    text = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert f"{SMOKE.burst} in a burst" in text and f"{FULL.burst:,} in a burst" not in text
    assert "## Method" in text


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda reader, text: text[:-1], "the final text"),
        (lambda reader, text: reader.read("again") or text, "deltas read"),
    ],
)
async def test_a_wrong_reply_fails_the_run(url, fault, complaint):
    async def faulty(prompt, reader):
        return fault(reader, await sound(prompt, reader))

    async with Bench(SUBJECTS["bareloop"], url, SMOKE).open() as agent:
        sound, agent.turn = agent.turn, faulty
        with pytest.raises(Incomplete, match=complaint):
            await agent.run(Order())


async def test_a_lost_delta_fails_the_run(url):
    class Lossy(Reader):
        def read(self, text):
            if text != " once":
                super().read(text)

    async with Bench(SUBJECTS["bareloop"], url, SMOKE).open() as agent:
        with pytest.raises(Incomplete, match="deltas read: expected 20, got 19"):
            await agent.run(Order(deltas=20), Lossy())


async def test_a_result_that_is_not_sent_back_whole_fails_the_run(url, monkeypatch):
    async with Bench(SUBJECTS["bareloop"], url, SMOKE).open() as agent:
        monkeypatch.setattr("benchmarks.bench.RESULT", RESULT[:-1])
        with pytest.raises(Incomplete, match="tool calls"):
            await agent.run(Order(rounds=3))


@pytest.mark.parametrize("wire", ["openai-chat", *WIRES])
async def test_the_context_stays_small_cached_and_searchable(wire):
    sizes = context.ContextSizes(needs=1, rounds=24, result_chars=2_000, window=8_000, facts=2)
    figures = await context.on_wire(wire, sizes)
    assert figures["% of it after a search, at most"] < 15
    assert figures["Fresh needs of 1 whose tool was found"] == 1
    assert figures["% that a cache can serve"] > figures["The same without clearing"]
    assert figures["Requests for a summary"] <= figures["As many without clearing"] / 2 != 0
    assert figures["Facts of 2 found"] == figures["Facts of 2 found after a restart"] == 2


async def test_a_search_finds_no_fewer_tools_than_the_page_says():
    figures = await context.tools_on_demand("gemini", context.ContextSizes())
    assert figures["First needs of 30 whose tool was found"] >= 29
    assert figures["Fresh needs of 30 whose tool was found"] >= 19


@pytest.mark.parametrize("stored", [False, True])
async def test_the_timed_search_reaches_the_first_turn(stored):
    figures = await context.search_cost(context.ContextSizes(turns=60), stored=stored)
    assert list(figures)[:2] == ["µs of CPU per turn, at 6", "µs of CPU per turn, at 60"]


def test_targets_compare_samples_pass_by_pass_and_say_by_how_much():
    rounds = {"bareloop": {"ms": [2, 8, 90]}, "floor": {"ms": [1, 4, 2]}}
    assert judge({"rounds": rounds}, FULL)[0][1:] == ["2.00 x floor", "≤ 1.4", "MISSED by 42.9%"]
    rounds |= {name: {"ms": [20 + n, 80 + n, 1]} for n, name in enumerate(FRAMEWORKS)}
    assert [row[1:] for row in judge({"rounds": rounds}, FULL, against_peers)] == [
        ["10.00 x bareloop", "≥ 8", "met, 25% to spare"]
    ]


def test_importing_bareloop_leaves_what_a_program_may_not_need():
    code = (
        "import sys, bareloop; print(*sys.modules); assert {*bareloop.__all__} < {*dir(bareloop)}"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"bareloop.stores", "bareloop.runner", "cattrs"}.isdisjoint(loaded)
    assert all(getattr(bareloop, name) for name in bareloop.__all__)
    assert not hasattr(bareloop, "open_stoer")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["bust"], "there is no 'bust'; choose from burst"),
        (["--smoke", "--write-docs"], "needs a whole run"),
        (["soak", "--subjects", "floor"], "none of those subjects"),
    ],
)
def test_a_bad_command_line_says_why(arguments, complaint):
    done = command(*arguments)
    assert done.returncode and complaint in done.stderr
