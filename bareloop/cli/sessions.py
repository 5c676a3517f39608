"""`bareloop sessions`: the conversations in a store, and which of them to resume."""

import argparse
import json
import os
import sys
from typing import Literal

from bareloop import (
    CallFinished,
    ConfigError,
    Conversation,
    Message,
    MessageAdded,
    Record,
    Role,
    Snapshot,
    Store,
    open_store,
    to_dict,
)
from bareloop.cli import prompts
from bareloop.cli.config import store_location
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.narrator import Kind, Narrator, ReplyEnd
from bareloop.cli.options import Parser, add_store_argument
from bareloop.cli.text import literal, one_line, show_warnings

_USAGE = """\
bareloop sessions [list]       ids and titles, the latest first
       bareloop sessions show ID      the conversation, for reading
       bareloop sessions export ID    every record, one JSON object a line
       bareloop sessions delete ID    erase it for good"""
_CHOICES = 20


@show_warnings()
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
        console.print(f"{line}  {_title(each)}".rstrip())


async def _act(store: Store, console: Console, action: str, session_id: str) -> None:
    if all(each.session_id != session_id for each in await store.list(prefix=session_id)):
        raise ConfigError(f"there is no session {session_id!r}; `bareloop sessions` lists them")
    if action == "delete":
        records = await store.export(session_id)
        await store.delete(session_id)
        said = {each.message.text for each in records if isinstance(each, MessageAdded)}
        prompts.forget(session_id, said)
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

    def end(self, how: ReplyEnd) -> None:
        pass

    def progress(self, piece: str) -> None:
        pass

    def say(self, kind: Kind, text: str) -> None:
        self._console.print(f"\n{text}" if kind == "user" and not self._empty else text)
        self._empty = False


def _title(conversation: Conversation) -> str:
    title = conversation.metadata.get("title")
    return one_line(title, 60) if isinstance(title, str) else ""


async def find(args: argparse.Namespace, location: str) -> Conversation | None:
    """What --session, --continue or --resume asks for. Only a --session may be new."""
    wanted, after = args.resume or args.session, None
    async with open_store(location) as store:
        if args.resume == "":
            return _choose([each for each in await store.list(limit=_CHOICES) if each.records])
        while page := await store.list(prefix=wanted or "", after=after, limit=200):
            for after in page:
                is_here = after.records and _folder(after) == os.getcwd()
                if is_here if args.latest else after.session_id == wanted:
                    return after
    if args.latest:
        raise ConfigError("no chat was saved in this folder; --resume lists those of all folders")
    if args.resume:
        raise ConfigError(f"there is no session {wanted!r}; `bareloop sessions` lists them")
    return None


def _folder(conversation: Conversation) -> str:
    """Where the command last ran for this conversation."""
    kept = conversation.metadata.get("bareloop")
    return str(kept.get("folder", "")) if isinstance(kept, dict) else ""


def _choose(choices: list[Conversation]) -> Conversation:
    if not choices:
        raise ConfigError("no chat has been saved yet; start one with: bareloop")
    if not (os.isatty(0) and os.isatty(2)):
        raise ConfigError("--resume needs an id or a terminal; `bareloop sessions` lists the ids")
    for number, each in enumerate(choices, 1):
        when, name = each.updated.astimezone(), literal(each.session_id)
        folder = _folder(each)
        about = _title(each) + (f"  ({literal(folder)})" if folder not in ("", os.getcwd()) else "")
        print(f"{number:3}  {when:%Y-%m-%d %H:%M}  {name}  {about}", file=sys.stderr)
    answers = {each.session_id: each for each in choices}
    answers |= {str(number): each for number, each in enumerate(choices, 1)} | {"": choices[0]}
    while True:
        print("Resume which? [1] ", end="", file=sys.stderr, flush=True)
        if not (line := os.read(0, 4096)):
            raise KeyboardInterrupt
        if chosen := answers.get(line.decode(errors="replace").strip()):
            return chosen
