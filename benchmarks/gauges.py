"""What this process uses."""

import gc
import os
import subprocess
from pathlib import Path


def resident_kib() -> float:
    gc.collect()
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1024
    return float(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def open_files() -> int:
    return len(os.listdir("/dev/fd"))
