"""A Node process with one of the real client packages loaded."""

import contextlib
import json
import subprocess
from pathlib import Path

import trio

from tests.outside import TOOLS, missing, program


@contextlib.contextmanager
def node_with(package):
    """Gives `await run(site, code)`, which runs JavaScript in the scope that clients.mjs makes."""
    modules = TOOLS / "npm" / "node_modules"
    if not (modules / package).exists():
        missing(f"the npm package {package} is not installed; .ci/run installs it")
    command = [program("node"), Path(__file__).with_name("clients.mjs"), modules, package]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:

        async def run(site, code):
            node.stdin.write(json.dumps({"url": site.url, "code": code}).encode() + b"\n")
            node.stdin.flush()
            with trio.fail_after(30):
                line = await trio.to_thread.run_sync(node.stdout.readline, abandon_on_cancel=True)
            answer = json.loads(line)
            assert "error" not in answer, answer["error"]
            assert not answer["warnings"], answer["warnings"]
            return answer.get("value")

        try:
            yield run
        finally:
            node.kill()
