"""The parts of a `Runner`'s engine, for running turns on a queue of your choice.

`Runner(engine)` takes an `Engine`, which keeps each `Order` in line. To run one, a process opens
its conversation and runs a `Job`, whose `Ending` the engine then keeps. Watchers read the job's
`Broadcast`, a copy of it that the engine carries to them, or a `replay` of the journal.
"""

from bareloop.runner.broadcast import Broadcast
from bareloop.runner.engine import Engine, Tune, line_is_full, pass_on
from bareloop.runner.job import Job, MakeLoop
from bareloop.runner.orders import (
    Cancel,
    Ending,
    Order,
    Terms,
    digest,
    encode_ending,
    last_event,
    prompt_digest,
    require_label,
    terms_of,
)
from bareloop.runner.trace import replay

__all__ = [
    "Broadcast",
    "Cancel",
    "Ending",
    "Engine",
    "Job",
    "MakeLoop",
    "Order",
    "Terms",
    "Tune",
    "digest",
    "encode_ending",
    "last_event",
    "line_is_full",
    "pass_on",
    "prompt_digest",
    "replay",
    "require_label",
    "terms_of",
]
