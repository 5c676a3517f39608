"""What some subjects and measurements need besides bareloop. Without it, they are left out."""

# The outside programs come from the tests, which are not typed.
# mypy: allow-untyped-calls

import functools
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.runner import ROOT, Job, Setup, open_server
from benchmarks.subjects import FRAMEWORKS, OVER_TLS, SDK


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


@functools.cache
def _tls_server(running: ExitStack) -> Setup:
    _modules("trustme")
    import trustme

    folder, ca = Path(running.enter_context(tempfile.TemporaryDirectory())), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    url = running.enter_context(open_server(certificate=folder / "server.pem"))
    return Setup(url=url, settings=(("SSL_CERT_FILE", str(folder / "ca.pem")),))


def _setup(name: str, running: ExitStack) -> Setup:
    match name:
        case _ if name in OVER_TLS:
            return _tls_server(running)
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
        case _ if name == SDK:
            _modules("openai")
        case _ if name in FRAMEWORKS:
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
