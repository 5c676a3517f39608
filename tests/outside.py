"""Programs and data that some tests need, and a newcomer may not have."""

import os
import shutil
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
