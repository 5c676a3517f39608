"""Installs the peers, apart from the project."""

import subprocess
import sys
from pathlib import Path

from benchmarks.runner import SCRATCH, Failed

PINS = Path(__file__).with_name("peers.txt")
QUIET = {
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def install() -> Path:
    """The interpreter that has them. It is made again if the pins or this Python change."""
    home = SCRATCH / "peers"
    python, stamp = home / "bin" / "python", home / "installed"
    wanted = f"{sys.version}\n{PINS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing the peers in {home}, once. It takes a minute or two.", file=sys.stderr)
    for command in (
        [sys.executable, "-m", "venv", "--clear", str(home)],
        [str(python), "-m", "pip", "install", "--quiet", "--no-compile", "-r", str(PINS)],
    ):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise Failed(f"{done.stdout[-2000:]}\ncould not install the peers; try --no-peers")
    stamp.write_text(wanted)
    return python
