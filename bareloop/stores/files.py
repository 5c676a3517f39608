"""Which files belong to the SQLite stores that this process has open."""

import os

#: The files of each open database: itself, SQLite's log and its index, and the lock file.
open_files: dict[object, dict[str, os.stat_result]] = {}


def store_files() -> dict[str, os.stat_result]:
    """The real path of each file of an open store, with a status for `os.path.samestat`."""
    return {path: status for files in list(open_files.values()) for path, status in files.items()}


def is_store_file(path: str | os.PathLike[str]) -> bool:
    """Whether a path leads to a file of an open store. It costs one `stat`, and opens nothing.

    Such a file must not be read, written or replaced behind SQLite's back.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    return any(os.path.samestat(status, each) for each in store_files().values())
