"""Takes one sample in a fresh process, and prints its figures as JSON."""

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
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("url")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--profile", metavar="FILE")
    args = parser.parse_args()

    module = importlib.import_module(f"benchmarks.{MEASUREMENTS[args.measurement].module}")
    bench = Bench(SUBJECTS[args.subject], args.url, SMOKE if args.smoke else FULL)
    profile = cProfile.Profile()
    if args.profile:
        bench.on_warm = profile.enable
    backend = "asyncio" if args.subject in PEERS else "trio"
    figures = anyio.run(getattr(module, args.measurement), bench, backend=backend)
    if args.profile:
        profile.dump_stats(args.profile)
        pstats.Stats(args.profile, stream=sys.stderr).sort_stats("tottime").print_stats(30)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
