"""`bareloop acp`: an editor drives the loop over stdin and stdout."""

import argparse
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from bareloop import BareLoop, Store, open_store
from bareloop.cli.config import store_location
from bareloop.cli.interrupts import Interrupts, call_later
from bareloop.cli.options import Parser, add_arguments, add_store_argument
from bareloop.cli.setup import Setup
from bareloop.cli.text import show_warnings, warn
from bareloop.integrations.acp import AcpContext, Stdio, serve_acp

#: Seconds for the turns to end once the editor is gone. Nobody is left to press Ctrl-C twice.
EXIT_DEADLINE = 5.0

_DESCRIPTION = """\
Serve an editor over the Agent Client Protocol, on stdin and stdout.

Each session gets the workspace tools for the editor's folder, unless --workspace names another."""


@show_warnings()
def main(argv: list[str]) -> int:
    args = _parse(argv)
    if os.isatty(0):
        print("bareloop: waiting for an editor's messages; Ctrl-C leaves", file=sys.stderr)
    stdio = Stdio()  # Before the tool files run, since they may print.
    setup = Setup(args)
    interrupts = Interrupts()
    served = threading.Event()

    def make_loop(context: AcpContext) -> AbstractAsyncContextManager[BareLoop]:
        context.mcp.problems.extend(setup.problems)  # So that the editor shows those too.
        return setup.open_loop(
            journal=context.journal,
            ask=context.ask,
            workspace=None if args.workspace or args.no_workspace else context.cwd,
            mcp=[context.mcp],
        )

    def give_up() -> None:
        if not served.is_set():  # What is left to close after that has deadlines of its own.
            interrupts.stop(1)
            interrupts.force()

    def start_countdown() -> None:
        call_later(EXIT_DEADLINE, give_up)

    async def serve(store: Store | None) -> None:
        try:
            await serve_acp(make_loop, store=store, stream=stdio.stream(), on_end=start_countdown)
        finally:
            served.set()

    interrupts.on_stop = start_countdown  # A signal must work even while a tool blocks trio.
    return interrupts.run(_open(setup, args), serve)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("bareloop acp", _DESCRIPTION)
    add_arguments(parser)
    group = parser.add_argument_group("sessions")
    add_store_argument(group)
    group.add_argument("--no-store", action="store_true", help="keep nothing, so nothing loads")
    group.add_argument("--no-workspace", action="store_true", help="no file or command tools")
    args = parser.parse_args(argv)
    if args.no_store and args.store:
        parser.error("give --store or --no-store, not both")
    if args.no_workspace and args.workspace:
        parser.error("give --workspace or --no-workspace, not both")
    return args


@asynccontextmanager
async def _open(setup: Setup, args: argparse.Namespace) -> AsyncIterator[Store | None]:
    async with setup.open(), AsyncExitStack() as stack:
        for problem in setup.problems:
            warn(problem)
        if setup.options.no_store:
            yield None
        else:
            yield await stack.enter_async_context(open_store(store_location(args)))
