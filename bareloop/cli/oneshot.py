"""`bareloop "prompt"`: one turn, with the answer on stdout."""

import contextlib
import importlib.util
import json
import os
import sys
import time
from typing import TYPE_CHECKING

import trio

from bareloop import (
    ConfigError,
    Deny,
    Event,
    EventStream,
    Journal,
    Plugin,
    Prompt,
    TurnCancelled,
    to_dict,
)
from bareloop.adapters import open_plain_nursery
from bareloop.cli import approvals
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.screen import Narrator, Screen, capture_strays
from bareloop.cli.setup import Setup
from bareloop.cli.text import warn, warn_if_slow

if TYPE_CHECKING:
    from bareloop.integrations.workspace import Question

MAX_STDIN_BYTES = 32 * 1024 * 1024
_SLOW_STOP = "waiting for a tool to end; Ctrl-C again leaves it behind"


def read_prompt(words: list[str]) -> str:
    piped = "" if sys.stdin is None or sys.stdin.isatty() else _decode(_read_stdin())
    prompt = "\n\n".join(part for part in (" ".join(words), piped) if part.strip())
    if not prompt:
        raise ConfigError("the prompt is empty; give one as an argument or on stdin")
    return prompt


def _read_stdin() -> bytes:
    with warn_if_slow("waiting for stdin; if it has none, add </dev/null"):
        data = bytearray(_read(1 << 20))
    while 0 < len(data) <= MAX_STDIN_BYTES and (chunk := _read(1 << 20)):
        data += chunk
    if len(data) > MAX_STDIN_BYTES:
        raise ConfigError(f"stdin holds over {MAX_STDIN_BYTES >> 20} MiB; send a part of it")
    return bytes(data)


def _read(size: int) -> bytes:
    while True:
        try:
            return os.read(0, size)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:  # As under nohup, which leaves stdin open for writing only.
            return b""


def _decode(data: bytes) -> str:
    # Only a byte order mark counts: NULs alone may as well come from `find -print0`.
    encoding = json.detect_encoding(data)
    encoding = encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeError:
        text = data.decode(sys.stdin.encoding if encoding == "utf-8" else encoding, "replace")
    if "\ufffd" in text:
        warn("stdin is not valid text; its undecodable bytes were replaced")
    return text


async def run_once(
    setup: Setup, journal: Journal | None, interrupts: Interrupts, prompt: Prompt, *, as_json: bool
) -> None:
    console = Console(interrupts.stop)
    screen: Screen = console
    if console.can_render and not as_json and importlib.util.find_spec("rich"):
        from bareloop.cli.rendered import Rendered

        screen = Rendered(console)

    async def ask(question: "Question") -> bool | Deny:
        screen.say("question", shown := approvals.details(question))
        asking = approvals.headline(question, shown, *console.size)
        while True:
            await console.flush()
            _drop_typeahead()
            console.say("question", f"{asking} [y/N]", end=" ")
            line = await trio.to_thread.run_sync(_read, 4096, abandon_on_cancel=True)
            answer = approvals.read_answer(line.decode(errors="replace"))
            if isinstance(answer, bool | Deny):
                return answer

    async def explain_a_slow_stop() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with patience:
                await trio.sleep(0.5)
                if loop.history and loop.history[-1].tool_calls:
                    screen.say("warning", _SLOW_STOP)

    for problem in setup.problems:
        screen.say("warning", problem)
    attended = is_attended()
    loop = setup.make_loop(journal, ask=ask if attended else None)
    interrupts.on_stop = lambda: loop.cancel("interrupted")
    patience = trio.CancelScope(shield=True)
    narrator = Narrator(screen, is_watched=screen is not console)
    writer = _JsonLines(console) if as_json else narrator
    events: EventStream[None]
    async with console.flushing(), open_plain_nursery() as nursery:
        nursery.start_soon(explain_a_slow_stop)
        try:
            with capture_strays(screen):
                async with loop.turn_stream(prompt, plugins=[writer]) as events:
                    async for _ in events:
                        await console.keep_pace()
        except TurnCancelled:
            # Ctrl-C is no error, but a cancel from another process is.
            if not interrupts.stopping:
                raise
        finally:
            if interrupts.stopping and attended:
                screen.say("note", "stopped")  # Also ends the line that "^C" is on.
            patience.cancel()
            nursery.cancel_scope.cancel()


def is_attended() -> bool:
    return os.isatty(0) and os.isatty(2)


class _JsonLines(Plugin):
    inheritable = False

    def __init__(self, console: Console) -> None:
        self._console = console

    def event(self, event: Event) -> None:
        self._console.print(json.dumps(to_dict(event)))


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
