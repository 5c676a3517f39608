"""`bareloop worker`: run the turns that are submitted to Temporal."""

import argparse
import asyncio
import logging
import math
import os
import pkgutil
import re
import signal
import sys
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from bareloop import ConfigError
from bareloop.cli.options import Parser, count
from bareloop.cli.text import describe, log_to_stderr

if TYPE_CHECKING:
    from bareloop.integrations.temporal.worker import WorkerSettings

_DESCRIPTION = """\
Run turns from Temporal, with their conversations in PostgreSQL. The factory looks like this:

    @contextlib.asynccontextmanager
    async def factory():
        async with open_client("provider:model") as client:
            yield lambda journal: BareLoop(client, journal=journal)

SIGTERM or Ctrl-C hands the running turns to other workers. A second one exits at once."""


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_args(argv))
    name = options.pop("factory")
    if not options["store"].startswith(("postgresql://", "postgres://")):
        raise ConfigError("a worker needs a postgresql:// URL, in --store or $BARELOOP_STORE")
    if not options["task_queue"]:
        raise ConfigError("--task-queue is empty; give a name, or leave the flag out")

    from bareloop.integrations.temporal.worker import WorkerSettings

    agent = load_factory(name)
    log_to_stderr()
    logging.getLogger("bareloop.temporal").setLevel(logging.INFO)
    asyncio.run(_serve(agent, WorkerSettings(**options)))
    return 0


def _parser() -> Parser:
    parser = Parser("bareloop worker", _DESCRIPTION)
    add = parser.add_argument
    add("factory", metavar="MODULE:FACTORY", help="looked for in the current folder too")
    add(
        "--store",
        metavar="URL",
        default=os.environ.get("BARELOOP_STORE", ""),
        help="a postgresql:// URL; default: $BARELOOP_STORE",
    )
    add("--address", metavar="HOST:PORT", help="default: $TEMPORAL_ADDRESS, or 127.0.0.1:7233")
    add("--namespace", metavar="NAME", help="default: $TEMPORAL_NAMESPACE, or default")
    add("--task-queue", metavar="NAME", default="bareloop", help="default: %(default)s")
    add("--max-turns", metavar="N", type=count, default=1000, help="at once; default: 1000")
    for flag, default, what in (
        ("--takeover-after", 10, "if frozen or cut off, lose all conversations after this"),
        ("--grace", 20, "at shutdown, wait this long for rounds to finish"),
    ):
        text = f"{what}; default: {default}"
        add(flag, metavar="SECONDS", type=_seconds, default=default, help=text)
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.01 <= seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds from 0.01 to 86400, not {text!r}")
    return seconds


def load_factory(name: str) -> AbstractAsyncContextManager[Any]:
    """Call the function that MODULE:FACTORY names."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or name.partition(":")[0].endswith(".py"):
        raise ConfigError(f"expected MODULE:FACTORY, such as agent:factory, not {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        agent = pkgutil.resolve_name(name)()
    except Exception as error:
        raise ConfigError(f"cannot load {name}: {describe(error)}") from error
    if not isinstance(agent, AbstractAsyncContextManager):
        if asyncio.iscoroutine(agent):
            agent.close()
        raise ConfigError(
            f"{name}() gave a {type(agent).__name__}; make it an @asynccontextmanager "
            "(see bareloop worker --help)"
        )
    return agent


async def _serve(agent: AbstractAsyncContextManager[Any], settings: "WorkerSettings") -> None:
    from bareloop.integrations.temporal.worker import serve

    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)  # No worse than a crash, which the journal is made for.
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(number, lambda got, _: loop.call_soon_threadsafe(on_signal, got))
        else:
            loop.add_signal_handler(number, on_signal, number)
    await serve(agent, settings, stop)
