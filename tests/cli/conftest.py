import os
import signal
import subprocess
import sys

import pytest

from bareloop.cli import main
from bareloop.testing import fault_server_in_thread
from tests.cli.terminal import PATIENCE, Terminal
from tests.outside import ROOT

TOOLS = '''
import os, pathlib, subprocess, sys, time
from bareloop import tool

@tool
def weather(city: str) -> str:
    """Current weather in a city."""
    return f"17 C in {city}"

@tool
def noisy() -> str:
    """Writes where it should not."""
    print("printed \\x1b[2J")
    subprocess.run([sys.executable, "-Sc", "print('from a child')"])
    return "result \\x1b]0;title\\x07"

def wait_for_gate():
    pathlib.Path("began").touch()
    while not os.path.exists("gate"):
        time.sleep(0.01)
    return "the gate opened"

@tool
def stuck() -> str:
    """Blocks its thread."""
    return wait_for_gate()

@tool
async def hog() -> str:
    """Blocks trio itself."""
    return wait_for_gate()
'''


class Cli:
    """Runs the real command in a folder and a home of its own, against the fault server."""

    def __init__(self, folder, server):
        self.folder = folder
        self.data = folder / "home/.local/share/bareloop"
        self.config = folder / "home/.config/bareloop/config.toml"
        self.model = ["--model", "openai-chat:test", "--base-url", server.base_url()]
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder / "home"),
            "XDG_DATA_HOME": str(self.data.parent),
            "XDG_CONFIG_HOME": str(self.config.parent.parent),
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests/cli/startup",
            "LC_ALL": "C.UTF-8",
            "TERM": "xterm",
            "PYTHONWARNINGS": "error::RuntimeWarning",
        }
        self.processes = []
        self.terminals = []
        (folder / "tools.py").write_text(TOOLS)

    def command(self, args, model=True):
        return [sys.executable, "-m", "bareloop", *(self.model if model else ()), *args]

    def start(self, *args, model=True, env=(), **streams):
        pipe = subprocess.PIPE
        streams = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, **streams}
        env = {**self.env, **dict(env)}
        process = subprocess.Popen(self.command(args, model), cwd=self.folder, env=env, **streams)
        self.processes.append(process)
        return process

    def run(self, *args, input=b"", **options):
        process = self.start(*args, stdin=subprocess.PIPE, **options)
        return self.finish(process, input)

    def finish(self, process, input=None):
        out, err = [
            (data or b"").decode(errors="surrogateescape")
            for data in process.communicate(input, timeout=PATIENCE)
        ]
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def configure(self, text):
        self.config.parent.mkdir(parents=True, exist_ok=True)
        self.config.write_text(text)

    def terminal(self, *args, model=True, **size):
        self.terminals.append(Terminal(self.command(args, model), self.folder, self.env, **size))
        return self.terminals[-1]

    def chat(self, *args, **size):
        terminal = self.terminal(*args, **size)
        terminal.see("/help")
        return terminal


@pytest.fixture(autouse=True)
def folders_of_its_own(tmp_path, monkeypatch):
    for name, folder in ("HOME", "home"), ("XDG_CONFIG_HOME", "config"), ("XDG_DATA_HOME", "data"):
        monkeypatch.setenv(name, str(tmp_path / folder))


@pytest.fixture
def server():
    with fault_server_in_thread() as server:
        yield server
    assert not server.violations


@pytest.fixture
def cli(tmp_path, server):
    cli = Cli(tmp_path, server)
    yield cli
    for process in cli.processes:
        with process:
            process.kill()
    for terminal in cli.terminals:
        terminal.close()


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """Runs a command that ends before its turn begins, without the cost of a process."""

    def run(*args):
        try:
            status = main(list(args))
        except SystemExit as stop:
            status = stop.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return subprocess.CompletedProcess(args, status, *capsys.readouterr())

    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", None)
    return run
