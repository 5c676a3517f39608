"""`bareloop "prompt"`: one turn, with the answer on stdout."""

import codecs
import contextlib
import json
import os
import sys
import threading
import time

import trio

from bareloop import ConfigError, Event, EventStream, Journal, ToolCall, TurnCancelled, to_dict
from bareloop.adapters import open_plain_nursery
from bareloop.cli.console import Console
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.screen import Narrator, capture_strays, question, spell_out
from bareloop.cli.setup import Setup

MAX_STDIN_BYTES = 32 * 1024 * 1024
_PATIENCE = 3.0  # Seconds of silence on stdin before the user is told what we are waiting for.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompt(words: list[str]) -> str:
    piped = "" if sys.stdin is None or sys.stdin.isatty() else _decode(_read_stdin())
    prompt = "\n\n".join(part for part in (" ".join(words), piped) if part.strip())
    if not prompt:
        raise ConfigError("the prompt is empty; give one as an argument or on stdin")
    return prompt


def _read_stdin() -> bytes:
    hint = threading.Timer(_PATIENCE, _warn, ["waiting for stdin; if it has none, add </dev/null"])
    hint.daemon = True
    hint.start()
    data = bytearray()
    try:
        while len(data) <= MAX_STDIN_BYTES and (chunk := _read(1 << 20)):
            hint.cancel()
            data += chunk
    finally:
        hint.cancel()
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
    marked = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    for encoding in [marked] if marked else ["utf-8-sig", sys.stdin.encoding]:
        with contextlib.suppress(UnicodeError):
            return data.decode(encoding)
    _warn("stdin is not valid text; its undecodable bytes were replaced")
    return data.decode(marked or "utf-8-sig", "replace")


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"bareloop: {text}\n".encode())


async def run_once(
    setup: Setup, journal: Journal | None, interrupts: Interrupts, prompt: str, *, as_json: bool
) -> None:
    console = Console(interrupts.stop)
    narrator = Narrator(console)

    def on_event(event: Event) -> None:
        if as_json:
            console.print(json.dumps(to_dict(event)))
        else:
            narrator(event)

    async def ask(call: ToolCall) -> bool:
        console.say("question", shown := spell_out(call))
        await console.flush()
        _drop_typeahead()
        console.say("question", f"{question(call, shown, *console.size)} [y/N]", end=" ")
        answer = await trio.to_thread.run_sync(_read, 4096, abandon_on_cancel=True)
        return answer.strip().lower() in (b"y", b"yes")

    async def explain_a_slow_stop() -> None:
        try:
            await trio.sleep_forever()
        finally:
            with patience:
                await trio.sleep(0.5)
                console.say("warning", "waiting for a tool to end; Ctrl-C again leaves it behind")

    attended = os.isatty(0) and console.is_watched
    loop = setup.make_loop(journal=journal, ask=ask if attended else None, on_event=on_event)
    interrupts.on_stop = lambda: loop.cancel("interrupted")
    patience = trio.CancelScope(shield=True)
    events: EventStream[None]
    async with console.flushing(), open_plain_nursery() as nursery:
        nursery.start_soon(explain_a_slow_stop)
        try:
            with capture_strays(console):
                async with loop.turn_stream(prompt) as events:
                    async for _ in events:
                        await console.keep_pace()
        except TurnCancelled:
            # Ctrl-C is no error, but a cancel from another process is.
            if not interrupts.stopping:
                raise
        finally:
            if interrupts.stopping and attended:
                console.say("note", "stopped")  # Also ends the line that "^C" is on.
            patience.cancel()
            nursery.cancel_scope.cancel()


def _drop_typeahead() -> None:
    """What was typed before the question appeared is not an answer to it."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(0, termios.TCIFLUSH)
