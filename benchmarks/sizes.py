"""How much work each measurement does."""

from typing import NamedTuple


class Sizes(NamedTuple):
    burst: int = 20_000
    paced_streams: int = 50
    paced_deltas: int = 200
    round: int = 200
    #: The next five are each set against ten times as many.
    streams: int = 1_000
    history: int = 100
    tools: int = 10
    calls: int = 10
    turns: int = 100
    cancels: int = 500
    #: Hostile replies, in percent of their full size. They are set against a tenth of that.
    hostility: int = 100
    #: The context window, in tokens, of the conversation whose cached share is measured.
    window: int = 16_384
    soak: int = 3_000


FULL = Sizes()
SMOKE = Sizes(
    burst=300,
    paced_streams=3,
    paced_deltas=5,
    round=12,
    streams=8,
    history=3,
    tools=2,
    calls=1,
    turns=2,
    cancels=5,
    hostility=2,
    window=2_000,
    soak=150,
)
