"""Rewrites the headline figures in docs/performance.md, between their markers."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks import tables
from benchmarks.runner import ROOT, Failed, Samples
from benchmarks.sizes import Sizes
from benchmarks.subjects import SDK
from benchmarks.tables import number, table
from benchmarks.targets import headline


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


def _replace(page: Path, sections: Mapping[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, section in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise Failed(f"{page} has lost the markers {start} and {end}; put them back")
        text = f"{before}{start}\n\n{section}\n\n{end}{rest.partition(end)[2]}"
    page.write_text(text, encoding="utf-8")
