"""The real model that the tests run on."""

import functools
import subprocess
import sys
from pathlib import Path

from tests.outside import missing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FIND = f"""
from bareloop.integrations.local.models import find
print(find({MODEL!r}, lambda **said: None)[1])
"""


def model_folder():
    folder, problem = _fetch()
    return folder or missing(f"{MODEL} is not at hand: {problem}")


@functools.cache
def _fetch():
    # In a process, so that a slow network ends in a skip and not in the test's time limit.
    try:
        done = subprocess.run(
            [sys.executable, "-c", _FIND], capture_output=True, text=True, timeout=100
        )
    except subprocess.TimeoutExpired:
        return None, f"the download is slow; run `bareloop --model local:{MODEL} hi` first"
    if done.returncode:
        return None, done.stderr.strip().rpartition("\n")[2]
    return Path(done.stdout.strip()), None
