import base64
import subprocess

import trio

from bareloop import BareLoop
from bareloop.testing import Call, Say, ScriptedClient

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
