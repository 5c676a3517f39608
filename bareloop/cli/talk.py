"""`bareloop` without a subcommand: one turn if there is a prompt, or else a chat."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from bareloop import ConfigError, Journal, open_store
from bareloop.adapters import require_extra
from bareloop.cli import SUBCOMMANDS
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.oneshot import read_prompt, run_once
from bareloop.cli.setup import Parser, Setup, add_arguments, add_store_argument, store_location

_USAGE = """\
bareloop [options] PROMPT        answer on stdout; piped stdin joins the prompt
       bareloop [options]               chat in the terminal
       bareloop sessions ...            list, show, export or delete conversations
       bareloop acp [options]           serve an editor (Agent Client Protocol)
       bareloop worker MODULE:FACTORY   run turns for Temporal"""

_EXAMPLES = """\
examples:
  bareloop "Why is the sky blue?"
  git diff | bareloop -m anthropic:claude-sonnet-5-5 "Review this"
  bareloop -m openai-chat:my-model --base-url http://localhost:8080/v1
  bareloop --session fix-tests --workspace .

exit status: 0 done, 1 failed, 2 bad usage, 130 Ctrl-C, 141 stdout was closed"""


def main(argv: list[str]) -> int:
    args = _parse(argv)
    if args.version:
        from importlib.metadata import version

        print("bareloop", version("bareloop"))
        return 0

    chatting = not args.prompt and os.isatty(0)
    if chatting and (args.json or not os.isatty(1)):
        raise ConfigError("give a prompt: the chat needs a terminal for its output, and no --json")
    if chatting:
        require_extra("cli", "prompt_toolkit")
    setup = Setup(args)
    interrupts = Interrupts()
    if chatting:
        from bareloop.cli.chat import run_chat

        return interrupts.run(_open(setup, args), lambda kept: run_chat(setup, kept, interrupts))
    prompt = read_prompt(args.prompt)
    return interrupts.run(
        _open(setup, args),
        lambda kept: run_once(setup, kept, interrupts, prompt, as_json=args.json),
    )


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("bareloop", "Talk to a model, with tools.", usage=_USAGE)
    parser.epilog = _EXAMPLES
    parser.add_argument("prompt", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("--json", action="store_true", help="write events, one JSON object a line")
    add_arguments(parser)
    group = parser.add_argument_group("conversation")
    group.add_argument("-s", "--session", metavar="ID", help="keep it under this id, or resume it")
    add_store_argument(group)

    args = parser.parse_args(argv)
    if args.prompt and args.prompt[0] in SUBCOMMANDS and "--" not in argv:
        parser.error(f"put {args.prompt[0]!r} before the options, or -- before a prompt")
    if args.store and args.session is None:
        parser.error("--store keeps nothing without --session ID")
    if args.allow and not args.workspace:
        parser.error("--allow needs --workspace DIR")
    return args


@asynccontextmanager
async def _open(setup: Setup, args: argparse.Namespace) -> AsyncIterator[Journal | None]:
    async with setup.open(), AsyncExitStack() as stack:
        if args.session is None:
            yield None
        else:
            store = await stack.enter_async_context(open_store(store_location(args)))
            yield await stack.enter_async_context(store.open(args.session))
