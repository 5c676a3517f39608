"""Starts the server and a process for each sample, and gathers the figures."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurements import MEASUREMENTS, PEER_REPEATS
from benchmarks.subjects import PEERS

ROOT = Path(__file__).parent.parent
SCRATCH = ROOT / ".tools" / "benchmarks"
_PATIENCE = 900

#: Every sample of a figure, by measurement, subject and the figure's name.
Samples = dict[str, dict[str, dict[str, list[float]]]]


class Failed(Exception):
    pass


class Job(NamedTuple):
    """The work of one process."""

    subject: str
    measurements: Sequence[str]


def plan(measurements: Sequence[str], subjects: Sequence[str], repeats: int | None) -> list[Job]:
    """The subjects take turns, so that a change in the machine's speed falls on all of them."""
    jobs = []
    for name in measurements:
        chosen = [each for each in MEASUREMENTS[name].subjects if each in subjects]
        usual = MEASUREMENTS[name].repeats
        for repeat in range(repeats if repeats and usual > 1 else usual):
            due = [each for each in chosen if each not in PEERS or repeat < PEER_REPEATS]
            jobs += [Job(each, [name]) for each in due[:: -1 if repeat % 2 else 1]]
    return jobs


def plan_smoke(measurements: Sequence[str], subjects: Sequence[str]) -> list[Job]:
    """One process for each subject, since starting them is most of what a smoke pass costs."""
    jobs = [
        Job(each, [name for name in measurements if each in MEASUREMENTS[name].subjects])
        for each in subjects
    ]
    return [job for job in jobs if job.measurements]


def _environment() -> dict[str, str]:
    """No key, proxy or tracing setting gets through, and bytecode can always be cached."""
    kept = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in kept if name in os.environ} | {
        "PYTHONPYCACHEPREFIX": str(SCRATCH / "bytecode"),
        "OTEL_SDK_DISABLED": "true",
        "LANGSMITH_TRACING": "false",
        "OPENAI_AGENTS_DISABLE_TRACING": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def open_server(module: str = "server") -> Iterator[str]:
    """Gives the URL. The server ends when its stdin closes, so it cannot outlive this process."""
    with subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{module}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=_environment(),
        start_new_session=True,
    ) as server:
        assert server.stdout
        if not (port := server.stdout.readline()):
            raise Failed(f"benchmarks.{module} did not start")
        yield f"http://127.0.0.1:{int(port)}"


def allow_files(count: int) -> None:
    """Raise the limit on open files, for the server and the workers to inherit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
    except (ValueError, OSError):
        raise Failed(f"this needs {count:,} open files; raise `ulimit -Hn` from {hard:,}") from None


def _take(job: Job, python: Path | str, options: Sequence[str]) -> dict[str, dict[str, float]]:
    command = [str(python), "-m", "benchmarks.worker", job.subject, *job.measurements, *options]
    try:
        output = subprocess.check_output(command, cwd=ROOT, env=_environment(), timeout=_PATIENCE)
    except subprocess.SubprocessError as error:
        raise Failed(f"{job.subject} failed, so there are no figures: {error}") from None
    return dict(json.loads(output.splitlines()[-1]))


def run(jobs: Sequence[Job], peers_python: Path | None, *, smoke: bool, profile: bool) -> Samples:
    samples: Samples = {}
    start = time.monotonic()
    with open_server() as url:
        for number, job in enumerate(jobs, 1):
            options = ["--url", url, *["--smoke"] * smoke]
            if profile:
                options += ["--profile", str(SCRATCH / f"{job.measurements[0]}-{job.subject}.prof")]
            python = peers_python if peers_python and job.subject in PEERS else sys.executable
            for measurement, figures in _take(job, python, options).items():
                kept = samples.setdefault(measurement, {}).setdefault(job.subject, {})
                for name, value in figures.items():
                    kept.setdefault(name, []).append(value)
                minutes, seconds = divmod(int(time.monotonic() - start), 60)
                name, value = next(iter(figures.items()))
                print(
                    f"[{number:3}/{len(jobs)} {minutes:2}:{seconds:02}] "
                    f"{measurement:14} {job.subject:25} {value:9.2f} {name}",
                    file=sys.stderr,
                )
    return samples
