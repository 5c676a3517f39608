"""The files that a model must not treat like any other: stores, secrets, and git's own.

Each is recognized without being opened. That matters most for a store: when a process closes any
descriptor of a file, it loses every lock that SQLite holds on that file.
"""

import os
import re
from pathlib import Path

_STORE_SUFFIX = re.compile(r"-(?:wal|shm|journal|lock)\Z")


def belongs_to_store(path: Path) -> bool:
    """Whether this real path is a database that may be in use, or one of the files beside it."""
    database = _STORE_SUFFIX.sub("", str(path))
    return os.path.isfile(database) and any(
        os.path.isfile(database + suffix) for suffix in ("-lock", "-wal")
    )
