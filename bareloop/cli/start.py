"""From the flags to one turn if there is a prompt, or else to a chat."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from bareloop import ConfigError, Journal, LoopError, Prompt, Store, open_store
from bareloop.adapters import require_extra
from bareloop.cli import config, prompts, sessions
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.oneshot import is_attended, run_once
from bareloop.cli.setup import Setup
from bareloop.cli.text import describe, show_warnings, warn


@show_warnings()
def start(args: argparse.Namespace) -> int:
    chatting = not args.prompt and os.isatty(0)
    is_named = args.session is not None or args.resume is not None or args.latest
    if chatting:
        if args.json or not os.isatty(1):
            raise ConfigError(
                "give a prompt: the chat needs a terminal for its output, and no --json"
            )
        if args.attach:
            raise ConfigError("--attach needs a prompt; in the chat, write @path")
        require_extra("cli", "prompt_toolkit", "rich")
    elif args.store and not is_named:
        raise ConfigError("--store keeps nothing without --session ID")

    session_id, stored = args.session, None
    if is_named and (
        found := trio.run(sessions.find, args, location := config.store_location(args))
    ):
        session_id, stored = found.session_id, config.restore(found, args, location)
    setup = Setup(args, stored, script=not chatting)
    options = setup.options
    if args.allow not in (None, "none") and not (options.workspace or options.mcp or options.tools):
        raise ConfigError("--allow needs --workspace DIR, --mcp FILE.json or --tools FILE.py")
    for name in "allow_command", "sandbox", "pass_env", "command_timeout":
        if getattr(args, name) and not options.workspace:
            raise ConfigError(f"--{name.replace('_', '-')} needs --workspace DIR")

    interrupts = Interrupts()
    if chatting:
        from bareloop.cli.chat import Chat

        return interrupts.run(
            _open_for_chat(setup, args, is_named),
            lambda store: Chat(setup, store, interrupts).run(session_id),
        )
    prompt = _prompt(args, setup)
    return interrupts.run(
        _open_for_turn(setup, args, session_id),
        lambda journal: run_once(setup, journal, interrupts, prompt, args),
    )


def _prompt(args: argparse.Namespace, setup: Setup) -> Prompt:
    """An argument may be anyone's text, as in `"$(cat issue.txt)"`, so only --attach attaches."""
    text, files = prompts.read_prompt(args.prompt), args.attach or []
    if is_attended():
        for file in prompts.mentions(text, setup.options.workspace, "@")[0]:
            if file not in files:
                warn(f"@{file} stays text; to send the file, add --attach {file}")
    return [text, *prompts.read_files(files)]


@asynccontextmanager
async def _open_for_turn(
    setup: Setup, args: argparse.Namespace, session_id: str | None
) -> AsyncIterator[Journal | None]:
    async with setup.open(), AsyncExitStack() as stack:
        if session_id is None:
            yield None
        else:
            store = await stack.enter_async_context(open_store(config.store_location(args)))
            journal = await stack.enter_async_context(store.open(session_id))
            await store.annotate(session_id, setup.remembered())
            yield journal


@asynccontextmanager
async def _open_for_chat(
    setup: Setup, args: argparse.Namespace, is_named: bool
) -> AsyncIterator[Store | None]:
    async with setup.open(), AsyncExitStack() as stack:
        store = None
        try:
            if is_named or not setup.options.no_store:
                store = await stack.enter_async_context(open_store(config.store_location(args)))
        except LoopError as error:
            if is_named or args.store:
                raise
            warn(f"this chat will not be saved: {describe(error)}")
        yield store
