"""`bareloop "prompt"`: one turn, with the answer on stdout."""

import argparse
import contextlib
import importlib.util
import json
import os
import sys
import threading

import trio

from bareloop import (
    Event,
    EventStream,
    Journal,
    Plugin,
    Prompt,
    TurnCancelled,
    TurnOutput,
    to_dict,
)
from bareloop.adapters import open_plain_nursery
from bareloop.cli import prompts
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.narrator import CUT_SHORT, Narrator, Screen, capture_strays
from bareloop.cli.questions import Details, Questions
from bareloop.cli.setup import Setup
from bareloop.cli.text import erase, terminal_size

# Exit statuses.
CUT_ANSWER = 3
STILL_WAITING = 4
_SLOW_STOP = "waiting for a tool to end; Ctrl-C again leaves it behind"


async def run_once(
    setup: Setup,
    journal: Journal | None,
    interrupts: Interrupts,
    prompt: Prompt,
    args: argparse.Namespace,
) -> int:
    """Gives the exit status. A saved or default `stream` does not count as the flag."""
    console, as_json = Console(interrupts.stop, stream=bool(args.stream)), args.json
    painter = None
    if console.can_render and not as_json and importlib.util.find_spec("rich"):
        painter = _Painter(console)
    screen: Screen = painter.screen if painter else console

    async def read(details: Details, question: str) -> str:
        for kind, text in details:
            screen.say(kind, text)
        await console.flush()
        _drop_typeahead()
        console.say("question", question, end=" ")
        if (
            sys.platform != "win32"
        ):  # A thread that a deadline left behind would take the next line.
            await trio.lowlevel.wait_readable(0)
        line = await trio.to_thread.run_sync(prompts.read_input, 4096, abandon_on_cancel=True)
        return line.decode(errors="replace")

    async def turn(prompt: Prompt | None) -> TurnOutput[None]:
        events: EventStream[None]
        async with loop.turn_stream(prompt) as events:
            async for _ in events:
                await console.keep_pace()
            return await events.collect()

    async def explain_a_slow_stop() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with patience:
                await trio.sleep(0.5)
                if loop.status == "running" and loop.history[-1].tool_calls:
                    screen.say("warning", _SLOW_STOP)

    attended = is_attended()
    narrator = Narrator(screen, is_watching=bool(painter))
    questions = Questions(narrator, read if attended else None, chat=False)
    loop = setup.make_loop(journal, ask=questions.approve if attended else None)
    loop.plugins.append(_JsonLines(console) if as_json else narrator)
    narrator.tools = loop.tools
    interrupts.on_stop = lambda: loop.cancel("interrupted")
    patience = trio.CancelScope(shield=True)
    async with console.flushing(), open_plain_nursery() as nursery:
        nursery.start_soon(explain_a_slow_stop)
        if painter:
            nursery.start_soon(painter.keep_drawing)
        try:
            with capture_strays(screen):
                output = await turn(prompt)
                while loop.pending:
                    if not await questions.attend(loop):
                        return STILL_WAITING
                    output = await turn(None)
            if not as_json:
                console.conclude(output.text)
            return CUT_ANSWER if output.stop_reason in CUT_SHORT else 0
        except TurnCancelled:
            # Ctrl-C is no error, but a cancel from another process is.
            if not interrupts.stopping:
                raise
        finally:
            if interrupts.stopping and attended:
                screen.say("note", "stopped")  # Also ends the line that "^C" is on.
            patience.cancel()
            nursery.cancel_scope.cancel()
    return 0


def is_attended() -> bool:
    return os.isatty(0) and os.isatty(2)


class _JsonLines(Plugin):
    inheritable = False

    def __init__(self, console: Console) -> None:
        self._console = console

    def event(self, event: Event) -> None:
        self._console.print(json.dumps(to_dict(event)))


class _Painter:
    """Renders a turn on a terminal, and draws the unfinished rows in place."""

    def __init__(self, console: Console) -> None:
        from bareloop.cli.rows import Rows

        self.screen = Rows(self._on_change)
        self._console = console
        self._tail: list[str] = []
        self._is_stale = False
        self._lock = threading.RLock()

    async def keep_drawing(self) -> None:
        """Pieces may come far faster than it is worth drawing them."""
        while True:
            await trio.sleep(0.03)
            if self._is_stale:
                self._on_change(is_urgent=True)

    def _on_change(self, is_urgent: bool) -> None:
        self._is_stale = not is_urgent
        if not is_urgent:
            return
        with self._lock:
            rows, old = self.screen, self._tail
            rows.columns, rows.height = terminal_size()
            finished, self._tail = rows.take(), rows.tail()
            if finished or self._tail != old:
                tail = "".join(f"{row}\n" for row in self._tail)
                self._console.draw(erase(len(old)) + finished + tail)


def _drop_typeahead() -> None:
    """What was typed before the question appeared is not an answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        with contextlib.suppress(termios.error):  # The terminal has closed.
            termios.tcflush(0, termios.TCIFLUSH)
