"""Rewrites the figures in docs/performance.md, each between its markers, and the chart."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import chart, tables
from benchmarks.hostile import HOSTILE
from benchmarks.runner import ROOT, Failed, Samples
from benchmarks.sizes import Sizes
from benchmarks.subjects import OVER_TLS, SDK, WIRES
from benchmarks.tables import number, table
from benchmarks.targets import against_peers, checks, headline, ratio

_PATHS = {
    "limit": "The limit",
    "floor": "The floor",
    "bareloop": "bareloop, on trio",
    "bareloop+asyncio": "From asyncio",
    "bareloop+sync": "From sync code, with sync tools",
    "bareloop+sqlite": "With a SQLite journal",
    "bareloop+postgres": "With a PostgreSQL journal",
    "bareloop+tracing": "With tracing",
    "bareloop+idle-plugins": "With five plugins that override nothing",
    "bareloop+passing-plugins": "With five that pass through every hook",
    "limit+tls": "The limit, over TLS",
    "floor+tls": "The floor, over TLS",
    "bareloop+tls": "bareloop, over TLS",
}


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True)
    at = "" if commit.returncode else f" at `{commit.stdout.decode().strip()}`"
    return (
        f"Measured{at} on {platform.system()} with {os.cpu_count()} cores "
        f"({named[1] if named else platform.machine()}), Python {platform.python_version()}, "
        f"trio {version('trio')} and httpx {version('httpx')}.\n"
        f"The load average was {os.getloadavg()[1]:.1f}, to which the benchmarks add about 1."
    )


def _figure(samples: Samples, measurement: str, figure: str, subject: str = "bareloop") -> str:
    values = samples.get(measurement, {}).get(subject, {}).get(figure)
    return number(median(values)) if values else "-"


def write_headline(docs: Path, samples: Samples, sizes: Sizes) -> None:
    names = {"bareloop": "bareloop", "floor": "Floor", "limit": "Limit", SDK: "SDK loop"}
    rows = [
        [label, *(_figure(samples, measurement, figure, name) for name in names)]
        for label, measurement, figure in (
            ("µs of CPU per delta, in a burst", "burst", "µs per delta"),
            ("µs of CPU per delta, paced", "paced", "µs per delta"),
            (f"ms of CPU in tool round {sizes.round}", "rounds", "ms"),
            (f"ms of CPU to cancel {sizes.streams:,} turns", "cancel_all", "ms"),
            ("KiB per open stream", "memory", "KiB per stream"),
        )
    ]
    parts = table(["", *names.values()], rows), tables.targets(samples, sizes, headline), _machine()
    _replace(docs / "performance.md", {"headline": "\n\n".join(parts)})


def write(docs: Path, samples: Samples, sizes: Sizes) -> None:
    get = partial(_figure, samples)

    def beside_floor(measurement: str, figure: str, subject: str) -> str:
        if subject not in samples[measurement]:
            return "-"
        floor = "floor+tls" if subject in OVER_TLS else "floor"
        times = ratio(samples, measurement, figure, subject, floor)
        return f"{get(measurement, figure, subject)} ({times:.2f}x)"

    paths = [
        [
            label,
            beside_floor("burst", "µs per delta", name),
            beside_floor("paced", "µs per delta", name),
            beside_floor("rounds", "ms", name),
            get("rounds", "wall ms", name),
            get("memory", "KiB per stream", name),
        ]
        for name, label in _PATHS.items()
        if name in samples["rounds"]
    ]
    wires = [
        [
            f"`{wire}`",
            get("burst", "µs per delta", name),
            get("cached", f"{wire} %"),
            get("llama", f"{wire} %"),
            f"{get('cached', f'{wire} breaks')} in {get('cached', f'{wire} compactions')}",
        ]
        for wire, name in [("openai-chat", "bareloop"), *((w, f"bareloop+{w}") for w in WIRES)]
    ]
    hostile = [
        [
            each.about.format(each.size * sizes.hostility // 100),
            get("hostile", f"{name}, full"),
            get("hostile", f"{name}, a tenth"),
        ]
        for name, each in HOSTILE.items()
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
    kinds = "faults", "cancels", "suspensions", "watchers", "restarts", "compactions"
    *counts, last = (f"{get('soak', kind)} {kind}" for kind in kinds)
    heads = "µs of CPU per delta", "The same, paced", f"ms of CPU in tool round {sizes.round}"
    cache = "% that a cache can serve", "% that llama-server served", "Breaks, in compactions"
    sections = {
        "machine": _machine(),
        "paths": table(["", *heads, "ms elapsed in it", "KiB per stream"], paths),
        "targets": tables.targets(samples, sizes, checks),
        "hostile": table(["The reply", "ms of CPU", "At a tenth of the size"], hostile),
        "wires": table(["Wire", heads[0], *cache], wires),
        "soak": f"{sizes.soak:,} turns, with {', '.join(counts)} and {last}:\n\n"
        + table(["", "Second tenth", "Last tenth"], soak),
    }
    _replace(docs / "performance.md", sections)


def write_comparison(docs: Path, samples: Samples, sizes: Sizes) -> None:
    panels = {
        title: {name: median(samples[measurement][name][figure]) for name in samples["paced"]}
        for title, measurement, figure in (
            ("µs of CPU per delta, in a burst", "burst", "µs per delta"),
            ("µs of CPU per delta, paced", "paced", "µs per delta"),
            (f"ms of CPU in tool round {sizes.round}", "rounds", "ms"),
            (f"KiB per open stream at {sizes.streams:,}", "memory", "KiB per stream"),
        )
    }
    rows = [
        [name, *(number(p[name]) for p in panels.values()), _figure(samples, "imports", "ms", name)]
        for name in samples["paced"]
    ]
    figures = table(["Subject", *panels, "ms to import"], rows)
    section = f"{figures}\n\n{tables.targets(samples, sizes, against_peers)}\n\n{_machine()}"
    _replace(docs / "performance.md", {"peers": section})
    (docs / "performance.svg").write_text(chart.draw(panels), encoding="utf-8")


def _replace(page: Path, sections: Mapping[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, section in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise Failed(f"{page} has lost the markers {start} and {end}; put them back")
        text = f"{before}{start}\n\n{section}\n\n{end}{rest.partition(end)[2]}"
    page.write_text(text, encoding="utf-8")
