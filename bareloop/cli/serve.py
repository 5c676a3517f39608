"""`bareloop serve`: a chat page, and the routes behind it."""

import argparse
import functools
import inspect
import os
import re
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from bareloop import (
    BareLoop,
    ConfigError,
    Journal,
    Runner,
    Summarizer,
    Suspend,
    open_runner,
    open_store,
)
from bareloop.adapters import open_plain_nursery, require_extra
from bareloop.cli import config
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.options import Parser, add_arguments, add_store_argument, count
from bareloop.cli.setup import Setup
from bareloop.cli.text import log_to_stderr, warn
from bareloop.cli.worker import load_factory

_DESCRIPTION = """\
Serve a chat page, the AI SDK's stream and AG-UI. The agent comes from the options below, or from
a factory like that of `bareloop worker`:

    @contextlib.asynccontextmanager
    async def factory():
        async with open_client("provider:model") as client:
            yield lambda journal: BareLoop(client, journal=journal)

Every request needs a token. It is $BARELOOP_TOKEN, or else one that is kept in your data folder
and printed in the address.
After Ctrl-C or a crash, unfinished turns go on at the next start."""

_MAX_WAITING = 20
_CLOSE_WITHIN = 3
_UNKNOWN_WINDOW = 10_000_000  # The first overflow then shows the real one.

Agent = AbstractAsyncContextManager[Callable[[Journal], Any]]


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    require_extra("web", "starlette", "hypercorn")
    from bareloop.integrations.web import serve
    from bareloop.integrations.web.access import is_loopback

    given = os.environ.pop("BARELOOP_TOKEN", "")  # No tool's command is to inherit it.
    if args.no_token and not is_loopback(args.host):
        raise ConfigError(
            f"with --host {args.host!r}, other machines could use this agent; leave out --no-token"
        )
    location, agent = _location(args), _agent(args)
    token = None if args.no_token else given or _kept_token()
    log_to_stderr()

    async def work(runner: Runner) -> None:
        options = {"token": token, "origins": args.origin, "ai_sdk": args.ai_sdk}
        options |= {"host": args.host, "port": args.port}
        # With the chat's options, the page shows what the terminal would.
        options["show_tool_errors"] = args.show_tool_errors or not (args.factory or args.temporal)
        # Hypercorn cannot cancel a write, so a browser that does not read would keep us here.
        deadline = threading.Timer(_CLOSE_WITHIN, interrupts.force)
        async with AsyncExitStack() as stack:
            stack.callback(deadline.cancel)
            nursery = await stack.enter_async_context(open_plain_nursery())
            url = await nursery.start(functools.partial(serve, runner, **options))
            if token:
                url += " (add ?token= and $BARELOOP_TOKEN)" if given else f"?token={token}"
            print(f"Serving on {url}", file=sys.stderr, flush=True)
            stack.callback(deadline.start)
            await trio.sleep_forever()

    interrupts = Interrupts()
    interrupts.run(_open_runner(args, location, agent), work)
    return 0


def _parser() -> Parser:
    parser = Parser("bareloop serve", _DESCRIPTION)
    add = parser.add_argument
    add("factory", metavar="MODULE:FACTORY", nargs="?", help="looked for in the current folder too")
    add_store_argument(parser)
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--no-token", action="store_true", help="let in every user of this machine")
    add("--port", metavar="N", type=_port, default=8000, help="default: 8000; 0 takes a free one")
    add("--origin", metavar="URL", action="append", default=[], help="let its pages use the routes")
    add("--ai-sdk", type=count, choices=(6, 7), default=7, help="your page's version; default: 7")
    add("--show-tool-errors", action="store_true", help="show what a failed tool said")
    add = parser.add_argument_group("many machines").add_argument
    add("--temporal", action="store_true", help="leave the turns to `bareloop worker`")
    add("--address", metavar="HOST:PORT", help="default: $TEMPORAL_ADDRESS, or 127.0.0.1:7233")
    add("--namespace", metavar="NAME", help="default: $TEMPORAL_NAMESPACE, or default")
    add("--task-queue", metavar="NAME", help="default: bareloop")
    add_arguments(parser)
    return parser


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)


def _kept_token() -> str:
    """The same at each start, so that open pages and bookmarks go on working."""
    try:
        file = config.data_file("web-token")
        file.touch(mode=0o600)
        token = file.read_text("ascii", "replace").strip()
        is_exposed = os.name == "posix" and file.stat().st_mode & 0o077
        if is_exposed or not re.fullmatch(r"[\w-]{32,}", token):
            file.chmod(0o600)
            file.write_text(token := secrets.token_urlsafe(32))
    except OSError as error:
        raise ConfigError(
            f"cannot keep a token in the data folder ({error}); set $BARELOOP_TOKEN"
        ) from None
    return token


def _location(args: argparse.Namespace) -> str:
    """The terminal's chats are in another file, since the page may be shared with others."""
    location = args.store or os.environ.get("BARELOOP_STORE")
    if args.temporal and not (location or "").startswith(("postgresql://", "postgres://")):
        raise ConfigError("--temporal needs the workers' postgresql:// URL, in --store")
    try:
        return os.path.expanduser(location or config.data_file("web.db"))
    except OSError as error:
        raise ConfigError(f"cannot make the data folder ({error}); pass --store") from None


def _agent(args: argparse.Namespace) -> Agent | None:
    """None leaves it to Temporal's workers."""
    if not args.temporal and _temporal_options(args):
        raise ConfigError("--address, --namespace and --task-queue need --temporal")
    if args.temporal and args.factory:
        raise ConfigError("with --temporal, the factory goes to `bareloop worker`")
    if not (args.temporal or args.factory):
        return _open_setup(Setup(args))
    add_arguments(parser := Parser("", ""))
    if given := [name for name in vars(parser.parse_args([])) if getattr(args, name) is not None]:
        flag = f"--{given[0].replace('_', '-')}"
        raise ConfigError(f"{flag} has no effect when a factory makes the agent; set it there")
    return None if args.temporal else load_factory(args.factory)


def _temporal_options(args: argparse.Namespace) -> dict[str, Any]:
    return config.given({name: vars(args)[name] for name in ("address", "namespace", "task_queue")})


@asynccontextmanager
async def _open_setup(setup: Setup) -> AsyncIterator[Callable[[Journal], BareLoop]]:
    async def ask(_: object) -> Suspend:
        return Suspend()

    async with setup.open():
        for problem in setup.problems:
            warn(problem)
        yield functools.partial(setup.make_loop, ask=ask)


@asynccontextmanager
async def _open_runner(
    args: argparse.Namespace, location: str, agent: Agent | None
) -> AsyncIterator[Runner]:
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(location))
        if agent is None:
            from bareloop.integrations.temporal import open_temporal

            temporal = open_temporal(store, max_waiting=_MAX_WAITING, **_temporal_options(args))
            yield await stack.enter_async_context(temporal)
            return
        if not callable(make_loop := await stack.enter_async_context(agent)):
            raise ConfigError("the factory must yield a function from a journal to a BareLoop")
        make_loop = functools.partial(_with_compactor, make_loop)
        yield await stack.enter_async_context(
            open_runner(store, make_loop, max_waiting=_MAX_WAITING)
        )


async def _with_compactor(make_loop: Callable[[Journal], Any], journal: Journal) -> Any:
    """Without one, a chat would end for good once it fills the model's window."""
    made = make_loop(journal)
    loop = await made if inspect.isawaitable(made) else made
    if isinstance(loop, BareLoop) and loop.compactor is None:
        is_known = getattr(loop.client, "context_window", None)
        loop.compactor = Summarizer(context_window=None if is_known else _UNKNOWN_WINDOW)
    return loop
