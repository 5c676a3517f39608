"""`bareloop sessions`: the conversations in a store, and which of them to resume."""

import argparse
import json
import os
import sys

from attrs import asdict

from bareloop import (
    ConfigError,
    Conversation,
    MessageAdded,
    SessionError,
    Store,
    open_store,
    to_dict,
)
from bareloop.cli import prompts
from bareloop.cli.config import store_location
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.narrator import tokens, until
from bareloop.cli.options import Parser, add_store_argument
from bareloop.cli.text import one_line, show_warnings
from bareloop.cli.timeline import Timeline
from bareloop.conversation.text import literal

_USAGE = """\
bareloop sessions [list]       ids and titles, the latest first
       bareloop sessions show ID      what happened, when, and what it cost
       bareloop sessions export ID    every record, one JSON object a line
       bareloop sessions delete ID    erase it for good"""
_CHOICES = 20


@show_warnings()
def main(argv: list[str]) -> int:
    parser = Parser("bareloop sessions", "Saved chats, and turns run with --session.", usage=_USAGE)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="show the timeline as one JSON object")
    add("--plain", action="store_true", help="show only what was said and called")
    add_store_argument(parser)
    args = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    action, *ids = args.words or ["list"]
    if action not in ("list", "show", "export", "delete"):
        parser.error(f"expected list, show, export or delete, not {action!r}")
    if len(ids) != (action != "list"):
        parser.error("list takes no id" if action == "list" else f"{action} takes one session id")
    if action != "show" and (args.json or args.plain):
        parser.error("--json and --plain go with show")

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
                await _act(store, console, action, ids[0], args)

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


async def _act(
    store: Store, console: Console, action: str, session_id: str, args: argparse.Namespace
) -> None:
    if all(each.session_id != session_id for each in await store.list(prefix=session_id)):
        raise ConfigError(f"there is no session {session_id!r}; `bareloop sessions` lists them")
    if action == "delete":
        await _delete(store, session_id)
    elif action == "show":
        await _show(store, console, session_id, args)
    else:
        for record in await store.export(session_id):
            console.print(json.dumps(to_dict(record)))
            await console.keep_pace()


async def _delete(store: Store, session_id: str) -> None:
    try:
        records = await store.export(session_id)
    except SessionError:  # One that is damaged can still be deleted.
        records = []
    await store.delete(session_id)
    said = {each.message.text for each in records if isinstance(each, MessageAdded)}
    prompts.forget(session_id, said)


async def _show(store: Store, console: Console, session_id: str, args: argparse.Namespace) -> None:
    head, records = await store.reader.head(session_id), await store.export(session_id)
    timeline = Timeline(max(console.columns - (1 if args.plain else 11), 60), plain=args.plain)
    if args.json:
        whole = {
            "session_id": session_id,
            "status": head.status,
            "pending": [each.id for each in head.pending],
            "usage": asdict(head.usage),
            "timeline": [each.as_json() for each in timeline.entries(records)],
        }
        console.print(json.dumps(whole))
        return
    for line in timeline.lines(records):
        console.print(line)
        await console.keep_pace()
    if not args.plain:
        waits = "".join(f"; {each.name} waits{until(each.until)}" for each in head.pending)
        turns = f"{head.turns} turn{'s' * (head.turns != 1)}"
        console.print(f"\n{head.status}{waits} · {turns} · tokens: {tokens(head.usage)}")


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
