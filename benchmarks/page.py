"""Rewrites the figures in docs/performance.md, each between its markers, and the chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import chart, tables
from benchmarks.runner import Failed, Samples
from benchmarks.sizes import Sizes
from benchmarks.subjects import WIRES
from benchmarks.tables import number, table


def _machine(load: float) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return (
        f"Measured on {platform.system()} with {os.cpu_count()} cores "
        f"({named[1] if named else platform.machine()}), Python {platform.python_version()}, "
        f"trio {version('trio')} and httpx {version('httpx')}.\n"
        f"The load average was {load:.1f}, to which the benchmarks add about 1."
    )


def write(docs: Path, samples: Samples, sizes: Sizes) -> None:
    def get(measurement: str, figure: str, subject: str = "bareloop") -> str:
        return number(median(samples[measurement][subject][figure]))

    panels = {
        title: {name: median(samples[measurement][name][figure]) for name in samples["paced"]}
        for title, measurement, figure in (
            ("µs of CPU per delta, in a burst", "burst", "µs per delta"),
            ("µs of CPU per delta, paced", "paced", "µs per delta"),
            (f"ms of CPU in tool round {sizes.round}", "rounds", "ms"),
            (f"KiB per open stream at {sizes.streams:,}", "memory", "KiB per stream"),
        )
    }
    subjects = [
        [name, *(number(panel[name]) for panel in panels.values()), get("imports", "ms", name)]
        for name in samples["paced"]
    ]
    wires = [
        [f"`{wire}`", get("burst", "µs per delta", name), get("burst", "ns per byte", name)]
        for wire, name in [("openai-chat", "bareloop"), *((w, f"bareloop+{w}") for w in WIRES)]
    ]
    journal = [
        [label, get("rounds", "ms", name), get("rounds", "wall ms", name)]
        for label, name in (("none", "bareloop"), ("SQLite", "bareloop+journal"))
    ]
    soak = [
        [label, *(get("soak", f"{figure} in tenth {tenth}") for tenth in (2, 10))]
        for label, figure in (
            ("Resident memory, MiB", "MiB"),
            ("Open files", "files"),
            ("CPU per turn, ms", "ms"),
            ("CPU for a fixed yardstick, µs", "yardstick µs"),
        )
    ]
    sections = {
        "machine": _machine(os.getloadavg()[2]),
        "subjects": table(["Subject", *panels, "ms to import"], subjects),
        "targets": tables.targets(samples, sizes),
        "wires": table(["Wire", "µs per delta", "ns per byte"], wires),
        "journal": table(["Journal", f"ms of CPU in round {sizes.round}", "ms elapsed"], journal),
        "soak": f"{sizes.soak:,} turns, with {get('soak', 'faults')} faults, "
        f"{get('soak', 'cancels')} cancels and {get('soak', 'compactions')} compactions:\n\n"
        + table(["", "Second tenth", "Last tenth"], soak),
    }

    page = docs / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, section in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise Failed(f"{page} has lost the markers {start} and {end}; put them back")
        text = f"{before}{start}\n\n{section}\n\n{end}{rest.partition(end)[2]}"
    page.write_text(text, encoding="utf-8")
    (docs / "performance.svg").write_text(chart.draw(panels), encoding="utf-8")
