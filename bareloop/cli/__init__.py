"""The `bareloop` command: which subcommand runs, and how any error is reported."""

import contextlib
import errno
import importlib
import os
import signal
import sys

__all__ = ["main"]

#: Each is a module of this package with `main(argv) -> int`.
SUBCOMMANDS = ("sessions", "acp", "serve", "worker")


def main(argv: list[str] | None = None) -> int:
    """Run the command and give its exit status. It takes over the process's signals."""
    # Nothing is open yet, and a KeyboardInterrupt inside an import may be swallowed or printed.
    signal.signal(signal.SIGINT, _exit_at_once)
    argv = sys.argv[1:] if argv is None else argv
    name, argv = (argv[0], argv[1:]) if argv and argv[0] in SUBCOMMANDS else ("talk", argv)
    try:
        command = importlib.import_module(f"{__name__}.{name}")
        if name in ("acp", "worker"):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        status: int = command.main(argv)
        return status
    except SystemExit:
        raise
    except BaseException as error:
        return _report(error, name_flags=name != "worker")
    finally:
        signal.signal(signal.SIGINT, _exit_at_once)
        _abandon_dead_streams()


def _abandon_dead_streams() -> None:
    """Python exits with 120, whatever the status, if it cannot flush to a closed terminal."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError as error:
            if error.errno == errno.EIO:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except ValueError:  # A tool closed it.
            pass


def _exit_at_once(number: int, _: object) -> None:
    os._exit(128 + number)


def _report(error: BaseException, *, name_flags: bool) -> int:
    from bareloop import ConfigError
    from bareloop.cli.advice import advise
    from bareloop.cli.text import describe, visible

    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, KeyboardInterrupt):
        return 130
    text = f"bareloop: {advise(error) if name_flags else describe(error)}\n"
    if os.environ.get("BARELOOP_DEBUG"):
        import traceback

        text = "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError, AttributeError):  # There may be no stderr to write to.
        sys.stderr.write(visible(text))
    return 2 if isinstance(error, ConfigError) else 1
