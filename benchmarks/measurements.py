"""Every measurement: where its workload is, who takes part, and how often."""

from typing import NamedTuple

from benchmarks.subjects import PEERS, WIRES


class Measurement(NamedTuple):
    #: A module here, whose function of the measurement's name is the workload.
    module: str
    subjects: tuple[str, ...]
    repeats: int
    about: str


_ONE = ("bareloop",)
_PAIR = ("bareloop", "floor")
_ALL = (*_PAIR, *PEERS)
_WIRES = tuple(f"bareloop+{wire}" for wire in WIRES)

MEASUREMENTS = {
    "burst": Measurement("throughput", (*_PAIR, *_WIRES, *PEERS), 21, "one long reply at once"),
    "paced": Measurement("throughput", _ALL, 9, "many streams at a model's pace"),
    "rounds": Measurement("throughput", (*_PAIR, "bareloop+journal", *PEERS), 15, "a tool round"),
    "memory": Measurement("throughput", _ALL, 1, "memory per open stream"),
    "memory_tenfold": Measurement("throughput", _PAIR, 1, "the same, at ten times the streams"),
    "cancel": Measurement("latency", _PAIR, 5, "from cancel() to settled"),
    "cancel_all": Measurement("latency", _PAIR, 9, "cancelling many turns at once"),
    "fairness": Measurement("latency", _PAIR, 5, "how long a burst holds up other tasks"),
    "imports": Measurement("imports", _ALL, 15, "import time"),
    "more_deltas": Measurement("throughput", _ONE, 3, "per delta, at ten times the deltas"),
    "more_history": Measurement("throughput", _PAIR, 7, "per round, at ten times the history"),
    "more_tools": Measurement("throughput", _PAIR, 5, "per round, at ten times the tools"),
    "more_calls": Measurement("throughput", _ONE, 5, "per call, at ten times the calls a round"),
    "more_turns": Measurement("throughput", _ONE, 3, "per turn, at ten times the turns at once"),
    "soak": Measurement("soak", _ONE, 1, "one loop through many turns, faults and cancels"),
}
#: The peers are slow, and far enough away to need fewer samples.
PEER_REPEATS = 3
