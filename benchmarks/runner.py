"""Starts the server and the subjects' processes, and gathers the figures."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurements import Measurement

ROOT = Path(__file__).parent.parent
SCRATCH = ROOT / ".tools" / "benchmarks"

#: Every sample of a figure, by measurement, subject and the figure's name.
Samples = dict[str, dict[str, dict[str, list[float]]]]
Take = Callable[["Job"], dict[str, float]]


class Failed(Exception):
    pass


class Job(NamedTuple):
    """One sample."""

    measurement: str
    subject: str


def plan(
    measurements: Mapping[str, Measurement], subjects: Collection[str], repeats: int | None
) -> list[Job]:
    """The subjects take turns, so that a change in the machine's speed falls on all of them."""
    jobs = []
    for name, measurement in measurements.items():
        chosen = [each for each in measurement.subjects if each in subjects]
        for repeat in range(
            repeats if repeats and measurement.repeats > 1 else measurement.repeats
        ):
            jobs += [Job(name, each) for each in chosen[:: -1 if repeat % 2 else 1]]
    return jobs


def _environment() -> dict[str, str]:
    """No key, proxy or tracing setting gets through, and bytecode can always be cached."""
    kept = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in kept if name in os.environ} | {
        "PYTHONPYCACHEPREFIX": str(SCRATCH / "bytecode"),
    }


@contextmanager
def open_server(module: str = "server", certificate: Path | None = None) -> Iterator[str]:
    """Gives the URL. The server ends when its stdin closes, so it cannot outlive this process."""
    with subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{module}", *filter(None, [certificate])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=_environment(),
        start_new_session=True,
    ) as server:
        assert server.stdout
        if not (port := server.stdout.readline()):
            raise Failed(f"benchmarks.{module} did not start")
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{int(port)}"


def allow_files(count: int) -> None:
    """Raise the limit on open files, for the server and the workers to inherit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
    except (ValueError, OSError):
        raise Failed(f"this needs {count:,} open files; raise `ulimit -Hn` from {hard:,}") from None


@contextmanager
def _open_worker(command: Sequence[str], settings: Mapping[str, str]) -> Iterator[Take]:
    def take(job: Job) -> dict[str, float]:
        assert worker.stdin and worker.stdout
        print(job.subject, job.measurement, file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            raise Failed(f"{job.subject} failed in {job.measurement}, so there are no figures")
        return dict(json.loads(line))

    pipe, environment = subprocess.PIPE, _environment() | dict(settings)
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, cwd=ROOT, env=environment, text=True
    ) as worker:
        yield take


class Setup(NamedTuple):
    """What a subject's process needs besides."""

    python: str = sys.executable
    #: A server of its own, in place of the plain one.
    url: str | None = None
    settings: tuple[tuple[str, str], ...] = ()


def run(jobs: Sequence[Job], setups: Mapping[str, Setup], *, smoke: bool, profile: bool) -> Samples:
    """Each subject gets a new process for each measurement. A smoke pass shares what it can."""
    samples: Samples = {}
    workers: dict[object, Take] = {}
    start = time.monotonic()
    with open_server() as url, ExitStack() as running:
        for number, job in enumerate(jobs, 1):
            if job.measurement not in samples and not smoke:
                running.close()
                workers.clear()
            setup = setups.get(job.subject, Setup())
            if (key := setup if smoke else job.subject) not in workers:
                command = [setup.python, "-m", "benchmarks.worker", "--url", setup.url or url]
                command += ["--smoke"] * smoke
                command += ["--profile", str(SCRATCH / f"{'-'.join(job)}.prof")] * profile
                workers[key] = running.enter_context(_open_worker(command, dict(setup.settings)))
            figures = workers[key](job)
            kept = samples.setdefault(job.measurement, {}).setdefault(job.subject, {})
            for name, value in figures.items():
                kept.setdefault(name, []).append(value)
            minutes, seconds = divmod(int(time.monotonic() - start), 60)
            name, value = next(iter(figures.items()))
            print(
                f"[{number:3}/{len(jobs)} {minutes:2}:{seconds:02}] "
                f"{job.measurement:14} {job.subject:25} {value:9.2f} {name}",
                file=sys.stderr,
            )
    return samples
