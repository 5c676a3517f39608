"""A real Temporal dev server and real worker processes on loopback, for tests and benchmarks."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.outside import ROOT, kept_port, program


def environment(**extra):
    """Nothing of this machine's settings may reach a child."""
    return {"PATH": os.environ.get("PATH", ""), **extra}


class Child:
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def wait_for(self, words):
        deadline = time.monotonic() + 90
        while words not in self.log:
            if not self.alive or time.monotonic() > deadline:
                raise RuntimeError(f"{self.process.args[:4]} did not say {words!r}:\n{self.log}")
            time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def run_temporal(*settings):
    """Gives the server, with its `address`. It has no web page, and its state is in memory."""
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip=127.0.0.1"]
    for setting in "frontend.enableServerVersionCheck=false", *settings:
        command += [f"--dynamic-config-value={setting}"]
    with (
        kept_port() as port,
        kept_port() as http,
        kept_port() as metrics,
        tempfile.TemporaryDirectory(prefix="bareloop-temporal-") as folder,
    ):
        command += [f"--port={port}", f"--http-port={http}", f"--metrics-port={metrics}"]
        env = environment(HOME=folder, TEMPORAL_VERSION_CHECK_DISABLED="1")
        server = Child(command, Path(folder, "log"), env=env)
        try:
            server.wait_for(f":{port}")
            server.address = f"127.0.0.1:{port}"
            yield server
        finally:
            server.kill()


class Workers:
    """`bareloop worker` processes that run the agent in agent.py."""

    def __init__(self, folder, *, address, store, model_url, flags=()):
        self.all = []
        self.folder = folder
        self._flags = flags
        self.env = environment(
            HOME=str(folder),
            TEMPORAL_ADDRESS=address,
            BARELOOP_STORE=store,
            AGENT_MODEL_URL=model_url,
            AGENT_FOLDER=str(folder),
        )

    @property
    def alive(self):
        return [each for each in self.all if each.alive]

    def start(self, *flags, factory="tests.integrations.temporal.agent:factory", cwd=ROOT):
        command = [sys.executable, "-m", "bareloop", "worker", factory, *self._flags, *flags]
        log = self.folder / f"worker-{len(self.all)}.log"
        self.all.append(Child(command, log, env=self.env, cwd=cwd))
        return self.all[-1]

    def keep(self, count):
        while len(self.alive) < count:
            self.start()
        for each in self.alive:
            each.wait_for("ready")

    def by_pid(self, pid):
        return next(each for each in self.all if each.pid == pid)

    def close(self):
        for each in self.all:
            each.kill()
