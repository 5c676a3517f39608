"""Messages, records and the history that they make. Nothing here does I/O."""
