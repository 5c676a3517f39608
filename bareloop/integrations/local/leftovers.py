"""What a download that was cut short leaves in the Hugging Face cache. The hub never resumes it."""

from contextlib import suppress
from pathlib import Path


def remove_leftovers(repository: Path) -> None:
    """Delete the partial files in a model's part of the cache, but none still being written."""
    for file in repository.glob("blobs/*.incomplete"):
        from filelock import FileLock  # It imports asyncio.

        blob = file.name.partition(".")[0]
        hubs_lock = repository.parent / ".locks" / repository.name / f"{blob}.lock"
        with suppress(OSError), FileLock(hubs_lock, blocking=False):  # Its Timeout is an OSError.
            file.unlink()
