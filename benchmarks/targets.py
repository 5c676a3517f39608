"""Sets the figures against the targets."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.hostile import HOSTILE
from benchmarks.runner import Samples
from benchmarks.sizes import Sizes
from benchmarks.subjects import FRAMEWORKS, SDK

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


def ratio(samples: Samples, measurement: str, figure: str, subject: str, other: str) -> float:
    """Each sample is set against the other subject's from the same pass."""
    subjects = samples[measurement]
    return _paired(subjects[subject][figure], subjects[other][figure])


def _paired(values: list[float], bases: list[float]) -> float:
    return median(value / base for value, base in zip(values, bases, strict=True))


def headline(samples: Samples, sizes: Sizes) -> Iterator[Target]:
    def against(measurement: str, figure: str, other: str, subject: str = "bareloop") -> Measure:
        return partial(ratio, samples, measurement, figure, subject, other)

    def delta(subject: str) -> Measure:
        return against("burst", "µs per delta", "floor", subject)

    yield Target(f"CPU per delta, {sizes.burst:,} in a burst", delta("bareloop"), 0.6, "x floor")
    yield Target("The same from asyncio", delta("bareloop+asyncio"), 0.9, "x floor")
    work = f"CPU per delta, {sizes.paced_streams} streams at 50 a second"
    yield Target(work, against("paced", "µs per delta", "floor"), 0.85, "x floor")
    work = f"CPU in tool round {sizes.round}"
    yield Target(work, against("rounds", "ms", "floor"), 1.4, "x floor")
    work = f"Cancelling {sizes.streams:,} turns at once"
    yield Target(work, against("cancel_all", "ms", "floor"), 1.4, "x floor")
    work = f"Memory per open stream at {sizes.streams:,}"
    yield Target(work, against("memory", "KiB per stream", SDK), 1, "x SDK loop")


def checks(samples: Samples, sizes: Sizes) -> Iterator[Target]:
    """On waits, the prompt cache, growth and the soak."""

    def get(measurement: str, figure: str, subject: str = "bareloop") -> float:
        return median(samples[measurement][subject][figure])

    def within(measurement: str, figure: str, base: str) -> Measure:
        def measure() -> float:
            figures = samples[measurement]["bareloop"]
            return _paired(figures[figure], figures[base])

        return measure

    def less_bytes(measurement: str) -> Measure:
        """What the floor's cost grows by is the price of the bytes that the request must carry."""

        def measure() -> float:
            more = get(measurement, "ms at 10x", "floor") - get(measurement, "ms at 1x", "floor")
            return (get(measurement, "ms at 10x") - max(more, 0)) / get(measurement, "ms at 1x")

        return measure

    def tenfold(count: int, what: str) -> str:
        return f"{10 * count:,} {what} against {count:,}"

    work = "`cancel()` to settled"
    yield Target(f"{work}, median", partial(get, "cancel", "median ms"), 1, "ms")
    work += f", p99 among {sizes.streams:,} slow streams"
    yield Target(work, partial(get, "cancel", "busy p99 ms"), 10, "ms")
    work = "Longest wait of another task in a burst"
    yield Target(work, partial(get, "fairness", "longest wait ms"), 10, "ms")

    def least_share(measurement: str) -> float:
        shares = samples[measurement]["bareloop"].items()
        return min(values[0] for name, values in shares if name.endswith("%"))

    for name, work in ("cached", "a cache can serve"), ("llama", "llama-server served"):
        work = f"Prompt tokens that {work}, on the worst wire"
        yield Target(work, partial(least_share, name), 95, "%", at_least=True)

    def more_memory() -> float:
        return get("memory_tenfold", "KiB per stream") / get("memory", "KiB per stream")

    def more_hostile() -> float:
        return (
            max(within("hostile", f"{name}, full", f"{name}, a tenth")() for name in HOSTILE) / 10
        )

    yield Target(f"Memory per stream, {tenfold(sizes.streams, 'open')}", more_memory, 1.3, "x")
    for work, measure in {
        f"delta, {tenfold(sizes.burst, 'deltas')}": within("more_deltas", "µs at 10x", "µs at 1x"),
        f"round, {tenfold(sizes.history, 'rounds in')}": less_bytes("more_history"),
        f"round, {tenfold(sizes.tools, 'tools')}": less_bytes("more_tools"),
        f"call, {tenfold(sizes.calls, 'a round')}": within("more_calls", "µs at 10x", "µs at 1x"),
        f"turn, {tenfold(sizes.turns, 'at once')}": within("more_turns", "ms at 10x", "ms at 1x"),
        "byte of the worst hostile reply, against a tenth of it": more_hostile,
    }.items():
        yield Target(f"CPU per {work}", measure, 1.3, "x")

    for work, figure in {"memory": "MiB", "open files": "files", "CPU per turn": "ms"}.items():
        measure = within("soak", f"{figure} in tenth 10", f"{figure} in tenth 2")
        yield Target(f"Soak of {sizes.soak:,} turns, {work}", measure, 1.1, "x second tenth")


def against_peers(samples: Samples, sizes: Sizes) -> Iterator[Target]:
    yield Target(
        f"CPU in tool round {sizes.round}, best framework",
        lambda: min(ratio(samples, "rounds", "ms", each, "bareloop") for each in FRAMEWORKS),
        8,
        "x bareloop",
        at_least=True,
    )


Group = Callable[[Samples, Sizes], Iterator[Target]]


def judge(samples: Samples, sizes: Sizes, *groups: Group) -> list[list[str]]:
    """A row for each target of these groups, or of any, whose figures were all measured."""
    rows = []
    groups = groups or (headline, checks, against_peers)
    for target in (each for group in groups for each in group(samples, sizes)):
        goal = f"{'≥' if target.at_least else '≤'} {target.limit:g}"
        try:
            value = target.measure()
            rows.append([target.work, f"{value:.2f} {target.unit}", goal, target.verdict(value)])
        except ZeroDivisionError:  # A few streams may fit in memory that the process already had.
            rows.append([target.work, "too small to measure", goal, "-"])
        except KeyError:
            pass
    return rows
