"""Programs and data that some tests need, and a newcomer may not have."""

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"  # Where .ci/run installs them.


def missing(reason):
    """Skip the test, except in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(f"required in CI: {reason}")
    pytest.skip(reason)


def program(name):
    folders = [*TOOLS.glob("*/bin"), *TOOLS.glob("*/node_modules/.bin")]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    return shutil.which(name, path=path) or missing(f"{name} is not installed; .ci/run installs it")


@contextlib.contextmanager
def kept_port():
    """A port that refuses connections, and that only a server which asks for it by number gets."""
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        number = keeper.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere, no server could share it.
            keeper.close()
        yield number
