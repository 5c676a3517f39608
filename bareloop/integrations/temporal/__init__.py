"""Turns on Temporal, which outlive the workers that run them. Needs the `temporal` extra."""

from bareloop.adapters import require_extra

require_extra("temporal", "temporalio", "psycopg")

from bareloop.integrations.temporal.engine import open_temporal  # noqa: E402

__all__ = ["open_temporal"]
