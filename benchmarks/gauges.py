"""What this process uses."""

import gc
import os
import subprocess
import time
from pathlib import Path


def resident_kib() -> float:
    gc.collect()
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1024
    return float(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


class Collector:
    """Within its block, it adds up the garbage collector's CPU time."""

    seconds = _began = 0.0

    def __enter__(self) -> "Collector":
        gc.callbacks.append(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        gc.callbacks.remove(self._note)

    def _note(self, phase: str, _: object) -> None:
        if phase == "start":
            self._began = time.thread_time()
        else:
            self.seconds += time.thread_time() - self._began


def open_files() -> int:
    return len(os.listdir("/dev/fd"))
