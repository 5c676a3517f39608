"""The command line."""

import argparse
import json
import sys

from benchmarks import page, peers, runner, tables
from benchmarks.measurements import MEASUREMENTS
from benchmarks.sizes import FULL, SMOKE
from benchmarks.subjects import PEERS, SUBJECTS


def _arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:16}{each.about}" for name, each in MEASUREMENTS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure bareloop beside the floor and its peers, against a local mock server.",
        epilog=f"measurements:\n{listing}\n\nsubjects:\n  " + "\n  ".join(SUBJECTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("measurements", nargs="*", metavar="MEASUREMENT", help="by default, all")
    add("--subjects", type=lambda text: text.split(","), metavar="A,B", help="by default, all")
    add("--no-peers", action="store_true", help="only bareloop and the floor; installs nothing")
    add(
        "--repeats",
        type=int,
        metavar="N",
        help="samples of each figure; at most 3 for a peer, and 1 for memory and the soak",
    )
    add("--smoke", action="store_true", help="a tiny pass that shows only that everything runs")
    add("--profile", action="store_true", help="one sample under cProfile")
    add("--write-docs", action="store_true", help="rewrite docs/performance.md and its chart")
    args = parser.parse_args()

    for given, known in (args.measurements, MEASUREMENTS), (args.subjects or (), SUBJECTS):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.profile and not (args.measurements and args.subjects):
        parser.error("say what to profile, as in: burst --subjects bareloop --profile")
    if args.profile and "imports" in args.measurements:
        parser.error("imports happen in another process; profile them with python -X importtime")
    if args.write_docs and (args.measurements or args.subjects or args.no_peers or args.smoke):
        parser.error("--write-docs needs a whole run, so that all the figures are of one run")
    if not args.subjects:
        alone = args.no_peers or args.smoke
        args.subjects = [name for name in SUBJECTS if not (alone and name in PEERS)]
    elif args.no_peers:
        parser.error("give --subjects or --no-peers, not both")
    return args


def main() -> None:
    args = _arguments()
    sizes = SMOKE if args.smoke else FULL
    names = args.measurements or list(MEASUREMENTS)
    if args.smoke:
        jobs = runner.plan_smoke(names, args.subjects)
    else:
        jobs = runner.plan(names, args.subjects, 1 if args.profile else args.repeats)
    if not jobs:
        raise runner.Failed("none of those subjects takes part in those measurements")
    runner.allow_files(sizes.streams * (10 if "memory_tenfold" in names else 1) + 200)
    runner.SCRATCH.mkdir(parents=True, exist_ok=True)
    python = peers.install() if any(job.subject in PEERS for job in jobs) else None

    samples = runner.run(jobs, python, smoke=args.smoke, profile=args.profile)
    if args.profile:
        return
    print(f"\n{tables.every_figure(samples)}\n\n{tables.targets(samples, sizes)}")
    if args.smoke:
        print("\nEverything arrived. At these sizes the figures and verdicts mean nothing.")
    else:
        (runner.SCRATCH / "samples.json").write_text(json.dumps(samples))
    if args.write_docs:
        page.write(runner.ROOT / "docs", samples, sizes)


if __name__ == "__main__":
    try:
        main()
    except runner.Failed as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
