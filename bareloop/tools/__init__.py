"""Tools: their definition, their schemas, and running a round of calls."""
