"""The process that is measured. It prints its figures as JSON."""

import argparse
import cProfile
import importlib
import json
import pstats
import sys

import anyio

from benchmarks.bench import Bench
from benchmarks.measurements import MEASUREMENTS
from benchmarks.sizes import FULL, SMOKE
from benchmarks.subjects import PEERS, SUBJECTS


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--url", required=True)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--profile", metavar="FILE")
    args = parser.parse_args()

    bench = Bench(SUBJECTS[args.subject], args.url, SMOKE if args.smoke else FULL)
    profile = cProfile.Profile()

    def restart_profile() -> None:
        profile.disable()
        profile.clear()
        profile.enable()

    if args.profile:
        bench.ready = restart_profile
    backend = "asyncio" if args.subject in PEERS else "trio"
    figures = {}
    for name in args.measurements:
        module = importlib.import_module(f"benchmarks.{MEASUREMENTS[name].module}")
        figures[name] = anyio.run(getattr(module, name), bench, backend=backend)
    if args.profile:
        profile.dump_stats(args.profile)
        pstats.Stats(args.profile, stream=sys.stderr).sort_stats("tottime").print_stats(30)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
