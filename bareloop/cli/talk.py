"""`bareloop` without a subcommand: its flags."""

import argparse

from bareloop.cli import SUBCOMMANDS
from bareloop.cli.options import Parser, add_arguments, add_store_argument, path

_USAGE = """\
bareloop [options] PROMPT        answer on stdout; piped stdin joins the prompt
       bareloop [options]               chat in the terminal
       bareloop sessions ...            list, show, export or delete conversations
       bareloop acp [options]           serve an editor (Agent Client Protocol)
       bareloop serve [options]         chat in a browser
       bareloop worker MODULE:FACTORY   run turns for Temporal"""

_EXAMPLES = """\
examples:
  bareloop "Why is the sky blue?"
  git diff | bareloop -m anthropic:claude-sonnet-5-5 "Review this"
  bareloop -m openai-chat:my-model --base-url http://localhost:8080/v1
  bareloop --workspace .
  bareloop --continue

defaults: config.toml in your config folder, such as ~/.config/bareloop

exit status: 0 done, 1 failed, 2 bad usage, 130 Ctrl-C, 141 stdout was closed"""


def main(argv: list[str]) -> int:
    args = parse(argv)
    if args.version:
        from importlib.metadata import version

        print("bareloop", version("bareloop"))
        return 0
    from bareloop.cli.start import start

    return start(args)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("bareloop", "Talk to a model, with tools.", usage=_USAGE)
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("prompt", nargs="*", help=argparse.SUPPRESS)
    add("--version", action="store_true", help="show the version and exit")
    add("--json", action="store_true", help="write events, one JSON object a line")
    add("--attach", metavar="FILE", type=path, action="append", help="a file, image or PDF")
    add_arguments(parser)
    group = parser.add_argument_group("conversation")
    add = group.add_mutually_exclusive_group().add_argument
    add("-s", "--session", metavar="ID", help="keep it under this id, or resume it")
    add("-c", "--continue", dest="latest", action="store_true", help="this folder's latest one")
    add("-r", "--resume", metavar="ID", nargs="?", const="", help="this one, or one from a list")
    add("--no-store", action="store_true", help="save neither the chat nor its prompts")
    add_store_argument(group)
    add = group.add_argument
    add("--new-setup", action="store_true", help="resume without the options that it had")
    add("--no-workspace", action="store_true", help="leave out a saved or default workspace")

    args = parser.parse_args(argv)
    if args.prompt and args.prompt[0] in SUBCOMMANDS and "--" not in argv:
        parser.error(f"put {args.prompt[0]!r} before the options, or -- before a prompt")
    for name in "store", "workspace":
        if getattr(args, name) and getattr(args, f"no_{name}"):
            parser.error(f"give --{name} or --no-{name}, not both")
    return args
