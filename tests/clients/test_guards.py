"""A machine that is out of file descriptors."""

import json
import subprocess
import sys

import pytest
import trio

from bareloop.testing import open_fault_server
from tests.clients.support import (
    server_tls,
)

STARVED = """
import json, os, resource, sys, trio
from bareloop import ApiError, BareLoop, open_client

async def main():
    async with open_client("anthropic:m", base_url=sys.argv[1]) as client:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held, endings = [], []
        try:
            while True:
                held.append(os.dup(1))
        except OSError:
            pass
        for _ in range(2):
            try:
                endings.append((await BareLoop(client).turn("Hi")).text)
            except ApiError as error:
                endings.append([error.kind, error.retryable, str(error)])
            os.close(held.pop())
    print(json.dumps(endings))

trio.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
async def test_a_first_request_with_no_descriptor_free_and_a_second_with_one(tls):
    async with open_fault_server("Hello", tls=server_tls() if tls else None) as server:
        command = [sys.executable, "-c", STARVED, server.url]
        done = await trio.run_process(command, capture_stdout=True, stdin=subprocess.DEVNULL)
    (kind, retryable, words), second = json.loads(done.stdout)
    assert (kind, retryable) == ("network", True) and "open files" in words
    assert "is not trusted" in second[2] if tls else second == "Hello"
