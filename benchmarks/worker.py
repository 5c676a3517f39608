"""The process that is measured. For each line `SUBJECT MEASUREMENT`, it prints a line of JSON."""

import argparse
import cProfile
import gc
import importlib
import json
import pstats
import signal
import sys

import anyio

from benchmarks.bench import Bench
from benchmarks.measurements import MEASUREMENTS
from benchmarks.sizes import FULL, SMOKE
from benchmarks.subjects import SUBJECTS

_PATIENCE = 900


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--url", required=True)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--profile", metavar="FILE")
    args = parser.parse_args()
    answers, sys.stdout = sys.stdout, sys.stderr
    profile = cProfile.Profile()

    def restart_profile() -> None:
        profile.disable()
        profile.clear()
        profile.enable()

    for subject, name in map(str.split, sys.stdin):
        bench = Bench(SUBJECTS[subject], args.url, SMOKE if args.smoke else FULL)
        if args.profile:
            bench.ready = restart_profile
        module = importlib.import_module(f"benchmarks.{MEASUREMENTS[name].module}")
        gc.collect()
        signal.alarm(_PATIENCE)
        figures = anyio.run(getattr(module, name), bench, backend=bench.subject.backend)
        signal.alarm(0)
        if args.profile:
            profile.dump_stats(args.profile)
            pstats.Stats(args.profile).sort_stats("tottime").print_stats(30)
        print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main()
