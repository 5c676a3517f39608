"""A real PostgreSQL on loopback, for tests and benchmarks.

    with run_postgres() as server:
        url = server.new_database()
        server.restart()

A test module gets the same by importing the fixtures `postgres` and `postgres_url`.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

from tests.outside import kept_port, program

USER = "tester"
PASSWORD = "not-a-real-password"


class PostgresServer:
    def __init__(self, folder, port, settings):
        self._folder = folder
        self._settings = settings
        self._names = (f"test_{n}" for n in itertools.count())
        self._process = None
        self.port = port
        (folder / "password").write_text(PASSWORD)
        self._account = _account_for(folder)
        options = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        if self._launch("initdb", *options, "--encoding=UTF8", "--no-locale").wait():
            raise RuntimeError(f"initdb failed:\n{self.log}")

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = next(self._names)
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            **self._settings,
        }
        self._process = self._launch("postgres", *(f"--{k}={v}" for k, v in settings.items()))
        if not _wait_for(self._process, self.url()):
            raise RuntimeError(f"PostgreSQL did not start:\n{self.log}")

    def stop(self, *, crash=False):
        """With `crash`, nothing is flushed, and the next start recovers from the log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(90)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def _launch(self, name, *arguments):
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(
                [program(name), "-D", "data", *arguments],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._account,
            )


def _account_for(folder):
    """Arguments for `Popen`. Neither PostgreSQL nor PgBouncer runs as root."""
    if os.geteuid():
        return {}
    for path in (folder, *folder.iterdir()):
        shutil.chown(path, "nobody")
    return {"user": "nobody", "group": 65534, "extra_groups": []}


def _wait_for(process, url):
    """Whether it answers."""
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psycopg.OperationalError):
            return sql(url, "SELECT 1")
        time.sleep(0.05)


def sql(url, statement):
    """Run one statement on a connection of its own, and return its rows, if any."""
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return None if cursor.rownumber is None else cursor.fetchall()


@contextlib.contextmanager
def run_postgres(**settings):
    """`settings` are the server's, such as `fsync="off"`."""
    # Not under pytest's folder, which the server's account could not enter.
    with tempfile.TemporaryDirectory(prefix="bareloop-postgres-") as folder, kept_port() as port:
        server = PostgresServer(Path(folder), port, settings)
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)


@contextlib.contextmanager
def run_pgbouncer(server, url, **settings):
    """Gives the URL of the same database through a PgBouncer with these settings."""
    executable = shutil.which("pgbouncer", path="/usr/sbin") or program("pgbouncer")
    with tempfile.TemporaryDirectory(prefix="bareloop-pgbouncer-") as name, kept_port() as port:
        url = url.replace(f":{server.port}/", f":{port}/")
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            **settings,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        folder = Path(name)
        (folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (folder / "settings").write_text("\n".join(lines) + "\n")
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(
                [executable, "settings"], cwd=folder, stderr=log, **_account_for(folder)
            ) as process,
        ):
            try:
                if not _wait_for(process, url):
                    raise RuntimeError(f"PgBouncer did not start:\n{(folder / 'log').read_text()}")
                yield url
            finally:
                process.kill()


@pytest.fixture(scope="session")
def postgres():
    # Tests kill processes, never the machine, so the kernel's cache is as good as the disk.
    with run_postgres(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.new_database()
    yield url
    sql(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
