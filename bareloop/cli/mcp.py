"""`bareloop mcp`: log in to a hosted MCP server, or out of it."""

import contextlib
import os
import webbrowser

import trio

from bareloop.cli.interrupts import Interrupts
from bareloop.cli.options import Parser, path
from bareloop.cli.text import show_warnings, warn
from bareloop.integrations import mcp

_DESCRIPTION = """\
Log in to a hosted MCP server, or forget a login. It is kept in your data folder, and renewed as
needed whenever --mcp uses that server."""


@show_warnings()
def main(argv: list[str]) -> int:
    parser = Parser("bareloop mcp", _DESCRIPTION)
    parser.add_argument("action", choices=("login", "logout"))
    parser.add_argument("file", metavar="FILE.json", type=path, help="the file that --mcp takes")
    parser.add_argument("name", metavar="NAME", help="the server's name in it")
    args = parser.parse_args(argv)

    async def work(_: None) -> None:
        if args.action == "login":
            await mcp.login(args.file, args.name, show_url=_show_url)
            warn(f"logged in to {args.name}")
        elif await mcp.logout(args.file, args.name):
            warn(f"logged out of {args.name}")
        else:
            warn(f"there was no login to {args.name}")

    return Interrupts().run(contextlib.nullcontext(), work)


async def _show_url(url: str) -> None:
    warn(f"to log in, open this address in a browser on this machine: {url}")
    # The server chose the address, and other schemes would start other programs.
    if os.isatty(2) and url.startswith(("https://", "http://")):
        await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)
