"""The loop: `rounds.py` has the turn from top to bottom, `turn.py` how it ends."""
