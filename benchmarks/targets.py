"""Sets the figures against the targets."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.runner import Samples
from benchmarks.sizes import Sizes
from benchmarks.subjects import FRAMEWORKS, SDK, WIRES

Measure = Callable[[], float]


class Target(NamedTuple):
    work: str
    measure: Measure
    limit: float
    unit: str
    at_least: bool = False

    def verdict(self, value: float) -> str:
        margin = value / self.limit - 1
        if margin >= 0 if self.at_least else margin <= 0:
            return f"met, {abs(margin):.0%} to spare"
        return f"MISSED by {abs(margin):.1%}"


def _targets(samples: Samples, sizes: Sizes) -> Iterator[Target]:
    def get(measurement: str, figure: str, subject: str = "bareloop") -> float:
        return median(samples[measurement][subject][figure])

    def against(measurement: str, figure: str, other: str, subject: str = "bareloop") -> Measure:
        return lambda: get(measurement, figure, subject) / get(measurement, figure, other)

    def within(measurement: str, figure: str, base: str) -> Measure:
        return lambda: get(measurement, figure) / get(measurement, base)

    def less_bytes(measurement: str) -> Measure:
        """What the floor's cost grows by is the price of the bytes that the request must carry."""

        def measure() -> float:
            more = get(measurement, "ms at 10x", "floor") - get(measurement, "ms at 1x", "floor")
            return (get(measurement, "ms at 10x") - max(more, 0)) / get(measurement, "ms at 1x")

        return measure

    def tenfold(count: int, what: str) -> str:
        return f"{10 * count:,} {what} against {count:,}"

    work = f"CPU per delta, {sizes.burst:,} in a burst"
    yield Target(work, against("burst", "µs per delta", "floor"), 1.4, "x floor")
    yield Target(work, against("burst", "µs per delta", SDK), 1, "x SDK loop")
    work = f"CPU per delta, {sizes.paced_streams} streams at 50 a second"
    yield Target(work, against("paced", "µs per delta", "floor"), 1.2, "x floor")
    work = f"CPU in tool round {sizes.round}"
    yield Target(work, against("rounds", "ms", "floor"), 1.5, "x floor")
    yield Target(
        f"{work}, best framework",
        lambda: min(get("rounds", "ms", each) for each in FRAMEWORKS) / get("rounds", "ms"),
        8,
        "x bareloop",
        at_least=True,
    )
    for name, count in ("memory", sizes.streams), ("memory_tenfold", 10 * sizes.streams):
        work = f"Memory per open stream at {count:,}"
        yield Target(work, partial(get, name, "KiB per stream"), 50, "KiB")
    work = "`cancel()` to settled"
    yield Target(f"{work}, median", partial(get, "cancel", "median ms"), 1, "ms")
    work += f", p99 among {sizes.streams:,} slow streams"
    yield Target(work, partial(get, "cancel", "busy p99 ms"), 10, "ms")
    work = f"Cancelling {sizes.streams:,} turns at once"
    yield Target(work, against("cancel_all", "ms", "floor"), 1.5, "x floor")
    work = "Longest wait of another task in a burst"
    yield Target(work, partial(get, "fairness", "longest wait ms"), 10, "ms")

    for work, figure in ("", "ms"), (" and the first `open_client`", "ms with open_client"):
        measure = within("imports", figure, "ms for its dependencies")
        yield Target(f"`import bareloop`{work}", measure, 1.3, "x dependencies")

    for work, measure in {
        f"delta, {tenfold(sizes.burst, 'deltas')}": within("more_deltas", "µs at 10x", "µs at 1x"),
        f"round, {tenfold(sizes.history, 'rounds in')}": less_bytes("more_history"),
        f"round, {tenfold(sizes.tools, 'tools')}": less_bytes("more_tools"),
        f"call, {tenfold(sizes.calls, 'a round')}": within("more_calls", "µs at 10x", "µs at 1x"),
        f"turn, {tenfold(sizes.turns, 'at once')}": within("more_turns", "ms at 10x", "ms at 1x"),
    }.items():
        yield Target(f"CPU per {work}", measure, 1.3, "x")

    for wire in WIRES:
        measure = against("burst", "ns per byte", "bareloop", f"bareloop+{wire}")
        yield Target(f"CPU per byte received, `{wire}`", measure, 1.5, "x `openai-chat`")

    for work, figure in {"memory": "MiB", "open files": "files", "CPU per turn": "ms"}.items():
        measure = within("soak", f"{figure} in tenth 10", f"{figure} in tenth 2")
        yield Target(f"Soak of {sizes.soak:,} turns, {work}", measure, 1.1, "x second tenth")


def judge(samples: Samples, sizes: Sizes) -> list[list[str]]:
    """A row for each target whose figures were all measured."""
    rows = []
    for target in _targets(samples, sizes):
        with suppress(KeyError):
            value, bound = target.measure(), "≥" if target.at_least else "≤"
            measured = f"{value:.2f} {target.unit}"
            rows.append([target.work, measured, f"{bound} {target.limit:g}", target.verdict(value)])
    return rows
