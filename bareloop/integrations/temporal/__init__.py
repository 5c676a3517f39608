"""Turns on Temporal, which outlive the workers that run them. Needs the `temporal` extra."""

from bareloop.adapters import require_extra

require_extra("temporal", "temporalio", "psycopg")

from bareloop.integrations.temporal.client import (  # noqa: E402
    SubmittedTurn,
    TemporalClient,
    open_temporal,
)
from bareloop.integrations.temporal.progress import TurnProgress  # noqa: E402

__all__ = ["SubmittedTurn", "TemporalClient", "TurnProgress", "open_temporal"]
