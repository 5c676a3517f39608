"""`--tools file.py`."""

import contextlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bareloop import ConfigError, Tool
from bareloop.cli.text import describe


def load_tools(path: Path) -> list[Tool]:
    """Run a Python file, and collect the tools at its top level, alone or in lists."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the tools file {path}: {error.strerror}") from None
    if b"\0" in source:
        raise ConfigError(f"{path} is not Python source in UTF-8; if it is UTF-16, save it again")

    found: dict[Tool, None] = {}
    for value in vars(_run(path, source)).values():
        values = value if isinstance(value, list | tuple) else [value]
        found.update((each, None) for each in values if isinstance(each, Tool))
    if not found:
        raise ConfigError(
            f"{path} has no tools; write `from bareloop import tool` and put @tool on a function"
        )
    return list(found)


def _run(path: Path, source: bytes) -> types.ModuleType:
    # A name of its own, so that a file called json.py does not replace the real module.
    module = types.ModuleType(f"bareloop_tools_{len(sys.modules)}")
    module.__file__ = filename = str(path.absolute())
    sys.modules[module.__name__] = module
    sys.path.append(str(path.absolute().parent))
    try:
        with _lend_streams():
            exec(compile(source, filename, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == filename]
        problem = describe(error)
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], f"{type(error).__name__}: {error.msg}"
        where = f"{path}, line {lines[-1]}" if lines and lines[-1] else path
        raise ConfigError(f"{where}: {problem}") from error
    return module


class _Stderr:
    """Whatever `sys.stderr` is when it is used, unless `pinned` to a stream."""

    def __init__(self) -> None:
        self.pinned: Any = sys.stderr

    def __getattr__(self, name: str) -> Any:
        stream = self.pinned or sys.stderr
        return getattr(sys.__stderr__ if stream is self else stream, name)

    def isatty(self) -> bool:
        return False  # Colours would only be spelled out.


@contextlib.contextmanager
def _lend_streams() -> Iterator[None]:
    """A file may keep a stream, as `logging.basicConfig` does. It must not be the terminal."""
    stream: Any = sys.stderr and _Stderr()
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        yield
    if stream:
        stream.pinned = None
