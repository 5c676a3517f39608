"""The results as Markdown tables, which read as well in a terminal."""

from collections.abc import Sequence
from statistics import median

from benchmarks.runner import Samples
from benchmarks.sizes import Sizes
from benchmarks.targets import Group, judge


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def every_figure(samples: Samples) -> str:
    rows = [
        [name, subject, figure, number(median(values)), _range(values)]
        for name, subjects in samples.items()
        for subject, figures in subjects.items()
        for figure, values in figures.items()
    ]
    return table(["Measurement", "Subject", "Figure", "Median", "Range"], rows)


def _range(values: Sequence[float]) -> str:
    return f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""


def targets(samples: Samples, sizes: Sizes, *groups: Group) -> str:
    return table(["Work", "Measured", "Target", "Verdict"], judge(samples, sizes, *groups))
