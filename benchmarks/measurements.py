"""What is measured, on which subjects, and how often."""

from typing import NamedTuple

from benchmarks.subjects import EXTRAS, OVER_TLS, PEERS, SDK, WIRES


class Measurement(NamedTuple):
    #: A module here, whose function of the measurement's name is the workload.
    module: str
    subjects: tuple[str, ...]
    repeats: int
    about: str


_ONE = ("bareloop",)
_PAIR = ("bareloop", "floor")
_TRIO = ("limit", "floor", "bareloop")
_WIRES = tuple(f"bareloop+{wire}" for wire in WIRES)
#: The ways to run bareloop. Those that are compared most closely are neighbours.
PATHS = (
    *_TRIO,
    "bareloop+asyncio",
    *(f"bareloop+{extra}" for extra in EXTRAS),
    "bareloop+sync",
    *OVER_TLS,
)

MEASUREMENTS = {
    "burst": Measurement("throughput", (*PATHS, *_WIRES), 15, "one long reply at once"),
    "paced": Measurement("throughput", (*_TRIO, *OVER_TLS), 5, "many streams at a model's pace"),
    "rounds": Measurement("throughput", PATHS, 25, "a tool round"),
    "memory": Measurement("throughput", (*_TRIO, SDK, *OVER_TLS), 1, "memory per open stream"),
    "memory_tenfold": Measurement("throughput", _ONE, 1, "the same, at ten times the streams"),
    "cancel": Measurement("latency", _ONE, 3, "from cancel() to settled"),
    "cancel_all": Measurement("latency", _TRIO, 9, "cancelling many turns at once"),
    "fairness": Measurement("latency", _ONE, 3, "how long a burst holds up other tasks"),
    "hostile": Measurement("hostile_turns", _ONE, 3, "a hostile reply, at ten times its size"),
    "imports": Measurement("imports", _ONE, 9, "import time"),
    "more_deltas": Measurement("throughput", _ONE, 3, "per delta, at ten times the deltas"),
    "more_history": Measurement("throughput", _PAIR, 3, "per round, at ten times the history"),
    "more_tools": Measurement("throughput", _PAIR, 5, "per round, at ten times the tools"),
    "more_calls": Measurement("throughput", _ONE, 5, "per call, at ten times the calls a round"),
    "more_turns": Measurement("throughput", _ONE, 3, "per turn, at ten times the turns at once"),
    "cached": Measurement("caching", _ONE, 1, "the share of a prompt that a cache can serve"),
    "llama": Measurement("caching", _ONE, 1, "the same, as llama-server reports it"),
    "soak": Measurement("soak", _ONE, 1, "many turns, faults, cancels, suspensions and restarts"),
}
#: The six figures with a target against the floor or the SDK, in a few minutes.
HEADLINE = {
    name: MEASUREMENTS[name]._replace(subjects=(*_TRIO, *others), repeats=repeats)
    for name, others, repeats in (
        ("burst", ("bareloop+asyncio", SDK), 7),
        ("paced", (SDK,), 3),
        ("rounds", (SDK,), 7),
        ("memory", (SDK,), 1),
        ("cancel_all", (), 5),
    )
}
#: The peers are slow, so they are set against bareloop and the floor in a run of their own.
COMPARISON = {
    name: MEASUREMENTS[name]._replace(subjects=(*_TRIO, *PEERS), repeats=repeats)
    for name, repeats in {"burst": 3, "paced": 3, "rounds": 3, "memory": 1, "imports": 3}.items()
}
