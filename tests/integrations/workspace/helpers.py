import base64
import os
import subprocess

import trio

from bareloop import BareLoop
from bareloop.testing import Call, Say, ScriptedClient
from tests.outside import program

PDF = b"%PDF-1.4\n1 0 obj\n<< /Type /Page >>\nendobj\n%%EOF\n"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def loop_for(tools, *calls, **options):
    return BareLoop(ScriptedClient(Say(*calls), default="Done."), tools=tools, **options)


async def call(tools, name, /, **arguments):
    """The result that the model gets for one call."""
    [result] = (await loop_for(tools, Call(name, arguments)).turn("Go.")).tool_results
    return result


async def until(condition):
    with trio.fail_after(60):
        while not (value := condition()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return value


async def pids_in(path):
    await until(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(word) for word in path.read_text().split()]


def state(pid):
    """Empty once the process is reaped."""
    ps = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return ps.stdout.strip()


def runs(pid):
    return state(pid)[:1] not in ("", "Z")


def assert_gone(child, *descendants):
    assert state(child) == ""
    assert not any(map(runs, descendants))  # Reaping an orphan is up to init.


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(root, *words):
    env = {"PATH": os.environ["PATH"], "HOME": str(root), "GIT_CONFIG_NOSYSTEM": "1"}
    command = [program("git"), *words]
    return subprocess.run(command, cwd=root, env=env, capture_output=True, check=True).stdout
