"""The flags. `--help` imports little more than this."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from bareloop import ConfigError
from bareloop.cli import SUBCOMMANDS

_USAGE = """\
bareloop [options] PROMPT        answer on stdout; piped stdin joins the prompt
       bareloop [options]               chat in the terminal
       bareloop sessions ...            list, show, export or delete conversations
       bareloop mcp login FILE NAME     log in to a hosted MCP server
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

exit status: 0 done, 1 failed, 2 bad usage, 3 the answer was cut, 4 a call waits, 130 Ctrl-C"""


class Parser(argparse.ArgumentParser):
    """Its errors are reported like any other, in one line."""

    def __init__(self, prog: str, description: str, *, usage: str | None = None) -> None:
        super().__init__(
            prog,
            usage,
            description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?s)(--api-key)[= ].*", r"\1; use --api-key-env NAME", message)
        raise ConfigError(f"{message} (see {self.prog} --help)")


def parse(argv: list[str]) -> argparse.Namespace:
    """The arguments of `bareloop` without a subcommand."""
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `Setup` reads. One that is not given is None."""
    either = argparse.BooleanOptionalAction
    add = parser.add_argument_group("model").add_argument
    add(
        "-m",
        "--model",
        metavar="PROVIDER:MODEL",
        help="default: $BARELOOP_MODEL, config.toml, or else the local model, local:",
    )
    add("--base-url", metavar="URL", help="a server of your own")
    add("--api-key-env", metavar="NAME", type=_variable, help="send the key in this variable")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", metavar="N", type=count, help="the longest reply")
    add("--reasoning", metavar="LEVEL", type=_effort, help="low, medium, high, or a token budget")
    add("--context-window", metavar="N", type=count, help="summarize to stay within N tokens")
    add("--max-rounds", metavar="N", type=count, help="the most model replies in one turn")
    add(
        "--stream", action=either, help="stream into a pipe too; --no-stream asks for whole replies"
    )

    add = parser.add_argument_group("tools").add_argument
    add("--tools", metavar="FILE.py", type=path, action="append", help="its @tool functions")
    add("--mcp", metavar="FILE.json", type=path, action="append", help="its MCP servers' tools")
    add(
        "--workspace",
        metavar="DIR",
        type=path,
        help="read, write and run commands there; writes and commands ask first",
    )
    add("--sandbox", action=either, help="confine commands to the workspace, and do not ask")
    add(
        "--pass-env",
        metavar="NAME",
        type=_variable,
        action="append",
        help="give commands this variable, even if it looks like a secret",
    )
    add("--command-timeout", metavar="SECONDS", type=count, help="for a command; default: 300")
    add(
        "--allow",
        choices=("none", "writes", "all"),
        help="do not ask before the workspace's writes, or before anything",
    )
    add(
        "--allow-command",
        metavar="PREFIX",
        action="append",
        help="do not ask before commands that start so, such as 'git status'",
    )
    add(
        "--guard-mcp",
        action=either,
        help="--no-guard-mcp runs MCP tools that may change things without asking",
    )


def add_store_argument(parser: argparse._ActionsContainer) -> None:
    """The flag that `store_location` reads."""
    parser.add_argument(
        "--store",
        metavar="PATH_OR_URL",
        type=_filled,
        help="a SQLite file or postgresql:// URL; default: $BARELOOP_STORE, "
        "or else a file in your data folder",
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def path(text: str) -> Path:
    try:
        return Path(_filled(text)).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"there is no home folder for {text!r}") from None


def _effort(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _filled(text: str) -> str:
    if not text:  # An unset shell variable must not stand for the current folder or usual store.
        raise argparse.ArgumentTypeError("the path is empty")
    if "\0" in text:
        raise argparse.ArgumentTypeError("the path holds a NUL character")
    return text


def _variable(text: str) -> str:
    if not text.isidentifier():  # It is not quoted, since it may well be the key.
        raise argparse.ArgumentTypeError("expected the name of a variable, not its value")
    return text
