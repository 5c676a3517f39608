"""Loaded by each process that a test of the command starts.

Such a process lives for a second or two, and would spend much of that looking for cycles among
the modules that it imports: as they load, and again as it exits.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
