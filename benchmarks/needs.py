"""What some subjects and measurements need besides bareloop. Without it, they are left out."""

# The outside programs come from the tests, which are not typed.
# mypy: allow-untyped-calls

import importlib.util
import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks import peers
from benchmarks.runner import ROOT, SCRATCH, Job, Setup
from benchmarks.subjects import PEERS, RELEASE


class Missing(Exception):
    pass


def program(name: str) -> str:
    """From `.tools`, where `.ci/run` installs it, or else from the path."""
    folders = [*map(str, ROOT.glob(".tools/*/bin")), os.environ.get("PATH", "")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise Missing(f"{name} is not installed")


def _modules(*names: str) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise Missing(f"{name} is not installed")


def _release() -> Setup:
    command = [program("git"), "archive", RELEASE, "bareloop"]
    if (done := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        raise Missing(f"git does not have the commit {RELEASE}")
    folder = SCRATCH / RELEASE
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return Setup(options=("--package", str(folder)))


def _setup(name: str, running: ExitStack) -> Setup:
    match name:
        case "release":
            return _release()
        case "bareloop+postgres":
            _modules("psycopg", "pytest")
            program("postgres")
            from tests.postgres import run_postgres

            url = running.enter_context(run_postgres()).new_database()
            return Setup(settings=(("BENCHMARK_POSTGRES", url),))
        case "bareloop+tracing":
            _modules("opentelemetry", "opentelemetry.sdk")
        case "llama":
            _modules("gguf")
            program("llama-server")
        case _ if name in PEERS:
            return Setup(str(peers.install()), settings=tuple(peers.QUIET.items()))
    return Setup()


def provide(jobs: Sequence[Job], running: ExitStack) -> tuple[list[Job], dict[str, Setup]]:
    """The jobs that can run, and their subjects' setups. Servers last as long as `running`."""
    setups = {}
    for name in dict.fromkeys(name for job in jobs for name in job):
        try:
            setups[name] = _setup(name, running)
        except Missing as why:
            print(f"Leaving out {name}: {why}.", file=sys.stderr)
    return [job for job in jobs if setups.keys() >= set(job)], setups
