"""The `bareloop` command: which subcommand runs, and how any error is reported.

`options` has the flags, `config` adds the saved and default options, and `setup` makes loops of
them. `start` then runs one turn (`oneshot`) or a `chat`. In both, the `narrator` words the events
for a screen: the plain `console`, or the `editor` with its styled `rows`.
"""

import contextlib
import errno
import importlib
import os
import signal
import sys

__all__ = ["main"]

#: Each is a module of this package with `main(argv) -> int`.
SUBCOMMANDS = ("sessions", "mcp", "acp", "serve", "worker")


def main(argv: list[str] | None = None) -> int:
    """Run the command and give its exit status. It takes over the process's signals."""
    # Nothing is open yet, and a KeyboardInterrupt inside an import may be swallowed or printed.
    signal.signal(signal.SIGINT, _exit_at_once)
    argv = sys.argv[1:] if argv is None else argv
    name = argv[0] if argv and argv[0] in SUBCOMMANDS else None
    try:
        if name is None:
            return _converse(argv)
        command = importlib.import_module(f"{__name__}.{name}")
        if name in ("acp", "worker"):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        status: int = command.main(argv[1:])
        return status
    except SystemExit:
        raise
    except BaseException as error:
        return _report(error, name_flags=name != "worker")
    finally:
        signal.signal(signal.SIGINT, _exit_at_once)
        _abandon_dead_streams()


def _converse(argv: list[str]) -> int:
    """Imports come as late as they can, so that --help and --version are quick."""
    from bareloop.cli.options import parse

    if (args := parse(argv)).version:
        from importlib.metadata import version

        print("bareloop", version("bareloop"))
        return 0
    from bareloop.cli.start import start

    return start(args)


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
    from bareloop.cli.text import advise, describe, visible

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
