"""The command line."""

import argparse
import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks import needs, page, runner, tables
from benchmarks.measurements import COMPARISON, HEADLINE, MEASUREMENTS, Measurement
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
    add, choose = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("measurements", nargs="*", metavar="MEASUREMENT", help="by default, all")
    choose("--subjects", type=lambda text: text.split(","), metavar="A,B", help="by default, all")
    choose("--no-peers", action="store_true", help="skip the comparison; installs nothing")
    choose("--only-peers", action="store_true", help="only the comparison with the peers")
    add("--headline", action="store_true", help="only the six main figures, in a few minutes")
    add("--repeats", type=int, metavar="N", help="samples of each figure that has several")
    add("--smoke", action="store_true", help="a tiny pass that shows only that everything runs")
    add("--profile", action="store_true", help="one sample under cProfile")
    add("--write-docs", action="store_true", help="put the headline in docs/performance.md")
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
    if args.write_docs and (args.measurements or args.subjects or args.smoke or not args.headline):
        parser.error("--write-docs needs a whole run with --headline, and nothing else")
    return args


def _measure(args: argparse.Namespace, known: Mapping[str, Measurement]) -> runner.Samples:
    sizes = SMOKE if args.smoke else FULL
    chosen = {name: known[name] for name in args.measurements or known if name in known}
    repeats = 1 if args.profile or args.smoke else args.repeats
    runner.allow_files(sizes.streams * (10 if "memory_tenfold" in chosen else 1) + 200)
    runner.SCRATCH.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        jobs = runner.plan(chosen, args.subjects or SUBJECTS, repeats)
        jobs, setups = needs.provide(jobs, running)
        if not jobs:
            raise runner.Failed("none of those subjects takes part in those measurements")
        samples = runner.run(jobs, setups, smoke=args.smoke, profile=args.profile)
    if not args.profile:
        print(f"\n{tables.every_figure(samples)}\n\n{tables.targets(samples, sizes)}")
    if args.smoke:
        print("\nEverything arrived. At these sizes the figures and verdicts mean nothing.")
    elif not args.profile:
        name = "peers.json" if known is COMPARISON else "samples.json"
        (runner.SCRATCH / name).write_text(json.dumps(samples))
    return samples


def main() -> None:
    args, docs = _arguments(), runner.ROOT / "docs"
    if args.headline:
        samples = _measure(args, HEADLINE)
        if args.write_docs:
            page.write_headline(docs, samples, FULL)
        return
    only_peers = args.only_peers or not set(PEERS).isdisjoint(args.subjects or ())
    if not only_peers:
        _measure(args, MEASUREMENTS)
    could_compare = not args.measurements or COMPARISON.keys() & set(args.measurements)
    if only_peers or (could_compare and not (args.no_peers or args.subjects or args.smoke)):
        _measure(args, COMPARISON)


if __name__ == "__main__":
    try:
        main()
    except runner.Failed as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
