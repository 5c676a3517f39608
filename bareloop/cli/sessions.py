"""`bareloop sessions`: the conversations in a store."""

import argparse
import json
import os
from typing import Literal

from bareloop import (
    CallFinished,
    ConfigError,
    Message,
    MessageAdded,
    Record,
    Role,
    Snapshot,
    Store,
    open_store,
    to_dict,
)
from bareloop.cli.config import store_location
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.options import Parser, add_store_argument
from bareloop.cli.saved import title_of
from bareloop.cli.screen import Kind, Narrator
from bareloop.cli.text import literal

_USAGE = """\
bareloop sessions [list]       ids and titles, the latest first
       bareloop sessions show ID      the conversation, for reading
       bareloop sessions export ID    every record, one JSON object a line
       bareloop sessions delete ID    erase it for good"""


def main(argv: list[str]) -> int:
    parser = Parser("bareloop sessions", "Saved chats, and turns run with --session.", usage=_USAGE)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add_store_argument(parser)
    args = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    action, *ids = args.words or ["list"]
    if action not in ("list", "show", "export", "delete"):
        parser.error(f"expected list, show, export or delete, not {action!r}")
    if len(ids) != (action != "list"):
        parser.error("list takes no id" if action == "list" else f"{action} takes one session id")

    location = store_location(args)
    if args.store and not set(":=") & set(location) and not os.path.exists(location):
        raise ConfigError(f"there is no store at {location}")  # Opening it would create one.
    interrupts = Interrupts()

    async def work(store: Store) -> None:
        console = Console(interrupts.stop)
        async with console.flushing():
            if action == "list":
                await _list(store, console)
            else:
                await _act(store, console, action, ids[0])

    return interrupts.run(open_store(location), work)


async def _list(store: Store, console: Console) -> None:
    conversations = [each for each in await store.list() if each.records]
    if not conversations:
        console.say("note", "no sessions yet; start one with: bareloop --session ID")
    width = min(max((len(each.session_id) for each in conversations), default=0), 40)
    for each in conversations:
        name, updated = literal(each.session_id), each.updated.astimezone()
        line = f"{name:{width}}  {updated:%Y-%m-%d %H:%M}  {each.records:5} records"
        console.print(f"{line}  {title_of(each)}".rstrip())


async def _act(store: Store, console: Console, action: str, session_id: str) -> None:
    if all(each.session_id != session_id for each in await store.list(prefix=session_id)):
        raise ConfigError(f"there is no session {session_id!r}; `bareloop sessions` lists them")
    if action == "delete":
        await store.delete(session_id)
        return
    page = _Page(console)
    narrator = Narrator(page)
    for record in await store.export(session_id):
        if action == "export":
            console.print(json.dumps(to_dict(record)))
        else:
            _show(record, narrator, page)
        await console.keep_pace()


def _show(record: Record, narrator: Narrator, page: "_Page") -> None:
    match record:
        case MessageAdded(message):
            narrator.replay([message])
        case CallFinished(result):
            narrator.replay([Message(Role.TOOL, [result])])
        case Snapshot("seeded", messages):
            narrator.replay(messages)
        case Snapshot("rewound"):
            page.say("note", "[the last turn was dropped here]")
        case Snapshot():
            page.say("note", "[the history was compacted here]")


class _Page:
    """A `Screen` that is all on stdout."""

    def __init__(self, console: Console) -> None:
        self.width = console.width
        self._console = console
        self._empty = True

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None:
        self.say(kind, piece.rstrip("\n"))

    def end(self, how: Literal["whole", "discarded", "cut"]) -> None:
        pass

    def progress(self, piece: str) -> None:
        pass

    def say(self, kind: Kind, text: str) -> None:
        self._console.print(f"\n{text}" if kind == "user" and not self._empty else text)
        self._empty = False
