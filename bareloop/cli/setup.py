"""The model, tool and store flags that the commands share, and the loops made from them."""

import argparse
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NoReturn, Self

from bareloop import (
    BareLoop,
    ConfigError,
    Deny,
    Event,
    Journal,
    Limits,
    StreamHandler,
    Summarizer,
    Tool,
    ToolCall,
    open_client,
)
from bareloop.cli.toolfile import load_tools

#: Puts a call to the user.
Ask = Callable[[ToolCall], Awaitable[bool | Deny]]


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
        raise ConfigError(f"{message} (see {self.prog} --help)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `Setup` reads."""
    add = parser.add_argument_group("model").add_argument
    add(
        "-m",
        "--model",
        metavar="PROVIDER:MODEL",
        help="default: $BARELOOP_MODEL, or else the embedded model, local:",
    )
    add("--base-url", metavar="URL", help="a server of your own; no key is then needed")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", metavar="N", type=_count, help="the longest reply")
    add("--reasoning", metavar="LEVEL", type=_effort, help="low, medium, high, or a token budget")
    add("--context-window", metavar="N", type=_count, help="summarize to stay within N tokens")
    add("--max-rounds", metavar="N", type=_count, help="the most model replies in one turn")
    add("--no-stream", action="store_true", help="ask for whole replies")

    add = parser.add_argument_group("tools").add_argument
    add("--tools", metavar="FILE.py", type=_path, action="append", help="its @tool functions")
    add("--mcp", metavar="FILE.json", type=_path, action="append", help="its MCP servers' tools")
    add(
        "--workspace",
        metavar="DIR",
        type=_path,
        help="read, write and run commands there; writes and commands ask first",
    )
    add(
        "--allow",
        choices=("writes", "all"),
        help="do not ask before the workspace's writes, or its commands either",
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


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _effort(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _filled(text: str) -> str:
    if not text:  # An unset shell variable must not stand for the current folder or usual store.
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _path(text: str) -> Path:
    return Path(_filled(text)).expanduser()


def data_folder() -> Path:
    """The user's own folder for bareloop, made private on first use."""
    base = os.environ.get("XDG_DATA_HOME", "")
    if not os.path.isabs(base):
        usual = {"win32": "AppData/Local", "darwin": "Library/Application Support"}
        base = os.path.join(Path.home(), usual.get(sys.platform, ".local/share"))
    folder = Path(base, "bareloop")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def store_location(args: argparse.Namespace) -> str:
    """What to give `open_store`."""
    if given := args.store or os.environ.get("BARELOOP_STORE"):
        return os.path.expanduser(given)
    try:
        return str(data_folder() / "sessions.db")
    except OSError as error:
        raise ConfigError(f"cannot make the data folder ({error}); pass --store") from None


class Setup:
    """One client and one set of tools, for any number of loops.

    Making it checks the flags and runs the tool files, so do that before `trio.run`.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        named = args.model or os.environ.get("BARELOOP_MODEL")
        if args.base_url and not named:
            raise ConfigError("--base-url needs a model too, such as --model openai-chat:NAME")
        self.model: str = named or "local:"
        self._args = args
        self._tools = [each for path in args.tools or () for each in load_tools(path)]
        self._workspace = _workspace_tools(args.workspace)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        """Open the client and start the MCP servers."""
        args = self._args
        async with AsyncExitStack() as stack:
            self._client = await stack.enter_async_context(
                open_client(
                    self.model,
                    base_url=args.base_url,
                    max_tokens=args.max_tokens,
                    reasoning=args.reasoning,
                )
            )
            self._served: list[Tool] = []
            for config in args.mcp or ():
                from bareloop.integrations.mcp import open_mcp

                self._served += await stack.enter_async_context(open_mcp(config))
            yield self

    def make_loop(
        self,
        *,
        journal: Journal | None = None,
        ask: Ask | None = None,
        on_event: Callable[[Event], object] | None = None,
        workspace: Path | None = None,
    ) -> BareLoop:
        """A new conversation, inside `open`. `workspace` replaces the flag's.

        `ask` gets the workspace calls that --allow does not cover. Without it they are denied.
        """
        args = self._args
        files = self._workspace if workspace is None else _workspace_tools(workspace)
        guarded = _guarded(files, args.allow)

        async def approve(call: ToolCall) -> bool | Deny:
            if call.name not in guarded:
                return True
            if ask is None:
                return Deny("nobody is there to approve this; the user can pass --allow.")
            return await ask(call)

        window = args.context_window
        return BareLoop(
            self._client,
            system=args.system,
            tools=[*self._tools, *files, *self._served],
            stream_handler=StreamHandler(),
            stream=not args.no_stream,
            limits=Limits(rounds=args.max_rounds) if args.max_rounds else Limits(),
            approve=approve,
            compactor=Summarizer(context_window=window) if window else None,
            journal=journal,
            on_event=on_event,
        )


def _workspace_tools(root: Path | None) -> list[Tool]:
    if root is None:
        return []
    from bareloop.integrations.workspace import workspace_tools

    return workspace_tools(root)


def _guarded(workspace: list[Tool], allow: str | None) -> set[str]:
    if not workspace or allow == "all":
        return set()
    from bareloop.integrations.workspace import READ_ONLY_TOOLS

    allowed = {"write_file", "edit_file"} if allow == "writes" else set()
    return {each.name for each in workspace} - READ_ONLY_TOOLS - allowed
