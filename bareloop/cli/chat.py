"""The terminal chat: what lines and keys do, and when."""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from bareloop import (
    ApiError,
    ApiErrorKind,
    ConfigError,
    Event,
    LoopError,
    Plugin,
    Steered,
    Store,
    TurnCancelled,
)
from bareloop.cli import approvals, attachments, commands
from bareloop.cli.advice import advise
from bareloop.cli.dialogue import Dialogue, open_dialogue
from bareloop.cli.editor import Asking, Editor
from bareloop.cli.interrupts import HUNG_UP, Interrupts
from bareloop.cli.screen import Narrator, capture_strays
from bareloop.cli.setup import Setup

if TYPE_CHECKING:
    from bareloop.integrations.workspace import Question

_DOING = {"/compact": "compacting", "/model": "opening the model"}


async def run_chat(
    setup: Setup, store: Store | None, session_id: str | None, interrupts: Interrupts
) -> None:
    await Chat(setup, store, interrupts).run(session_id)


class Chat(Plugin):
    inheritable = False

    def __init__(self, setup: Setup, store: Store | None, interrupts: Interrupts) -> None:
        self._setup = setup
        self._store = store
        self._interrupts = interrupts
        self._token = trio.lowlevel.current_trio_token()
        self._editor = Editor(self, commands.Completions(), keep_history=not setup.options.no_store)
        self._narrator = Narrator(self._editor, is_watched=True)
        self._dialogue: Dialogue | None = None
        self._scope = trio.CancelScope()
        self._work = trio.CancelScope()  # Around what one line sets off.
        self._changed = trio.lowlevel.ParkingLot()
        self._queued: list[str] = []  # For after this turn.
        self._steering: list[str] = []  # Accepted by this turn, and not yet in its history.
        self._answers: dict[Asking, str | None] = {}  # None for a command.
        self._busy = self._stopping = False
        self._doing: str | None = None  # Other than a turn.
        self._failure: Exception | None = None

    async def run(self, session_id: str | None) -> None:
        editor = self._editor
        self._interrupts.on_stop = lambda: self._dialogue and self._dialogue.loop.cancel()
        self._interrupts.on_exit = editor.close
        for problem in self._setup.problems:
            editor.say("warning", problem)
        editor.start()
        try:
            with self._scope, capture_strays(editor):
                while True:
                    await self._converse(session_id)
                    session_id = None
        finally:
            for text in self._queued:
                editor.say("warning", f"not sent: {text}")
            self._queued.clear()
            editor.close()
        if self._failure:
            raise self._failure

    async def _converse(self, session_id: str | None) -> None:
        """Until the user clears the conversation."""
        async with open_dialogue(
            self._setup, self._store, session_id, self._editor, self._ask, [self._narrator, self]
        ) as dialogue:
            self._dialogue = dialogue
            dialogue.greet(self._narrator)
            if dialogue.loop.pending:
                await self._obey(dialogue, "/retry", "")
            while True:
                await self._until(lambda: self._queued)
                self._editor.say("user", f"> {self._queued[0]}")
                command, argument = commands.parse(self._queued.pop(0))
                if command == "/clear":
                    self._stopping = False
                    return
                await self._obey(dialogue, command, argument)

    async def _obey(self, dialogue: Dialogue, command: str, argument: str) -> None:
        self._doing, self._narrator.activity = _DOING.get(command), "waiting"
        self._busy = True
        try:
            with trio.CancelScope() as self._work:
                if self._stopping:  # The key came before the work had begun.
                    self._work.cancel()
                await dialogue.obey(command, argument)
            if self._work.cancelled_caught:
                raise TurnCancelled
        except TurnCancelled:
            self._editor.say("note", "stopped")
        except LoopError as error:
            self._editor.say("error", f"error: {advise(error)}{_way_out(error, command)}")
        finally:
            self._busy = self._stopping = False
            self._steering.clear()
        if not command and not dialogue.has_taken_prompt:
            self._editor.offer(argument)

    def event(self, event: Event) -> None:
        if isinstance(event, Steered):
            del self._steering[:1]

    async def _ask(self, question: "Question") -> approvals.Answer:
        editor, shown = self._editor, approvals.details(question)
        text = f"{approvals.headline(question, shown, *editor.size)} {approvals.choices(question)}"
        while True:
            line = await self._read_answer(Asking(text, shown))
            if line is None:  # It was a command.
                pass
            elif (answer := approvals.read_answer(line)) is not None:
                return answer
            else:
                editor.say("warning", f"not sure what {line!r} means; answer y, or start with no")
            shown = ""

    async def _read_answer(self, asked: Asking) -> str | None:
        self._editor.ask(asked)
        try:
            await self._until(lambda: asked in self._answers)
        finally:
            self._editor.ask(None)
        return self._answers.pop(asked)

    async def _until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._changed.park()

    def _receive(self, line: str, asked: Asking | None) -> None:
        try:
            command: str | None = commands.parse(line)[0]
        except ConfigError as error:
            command = None
            self._editor.say("warning", str(error))
        if asked:
            self._answers[asked] = line if command == "" else None
        if command == "/quit":
            self._quit()
        elif command == "/help":
            self._editor.say("user", "> /help")
            self._editor.say("note", commands.HELP)
        elif command or (command == "" and line.strip() and not asked):
            (self._steering if not command and self._steer(line) else self._queued).append(line)
        self._changed.unpark_all()

    def _steer(self, line: str) -> bool:
        if self._queued or attachments.mentions(line, self._setup.options.workspace)[0]:
            return False  # Steering carries no files.
        return self._dialogue is not None and self._dialogue.loop.steer(line)

    def _stop(self) -> None:
        self._stopping = self._busy or bool(self._queued)
        if self._dialogue and self._dialogue.in_turn:
            self._dialogue.loop.cancel()
        else:
            self._work.cancel()

    def _quit(self) -> None:
        self._stop()
        self._scope.cancel()

    # The `Listener`, called from the editor's thread

    def activity(self) -> str | None:
        if not self._busy:
            return None
        tools = ", ".join(dict.fromkeys(self._narrator.running.copy().values()))
        if self._stopping:
            return f"stopping, waiting for {tools}" if tools else "stopping"
        return f"running {tools}" if tools else self._doing or self._narrator.activity

    def hints(self) -> list[str]:
        if self._stopping:
            return ["Ctrl-C twice leaves"]
        return ["Esc stops"] if self._doing else ["Esc stops", "typing steers"]

    def pending(self) -> list[str]:
        return self._steering + self._queued

    def on_line(self, text: str, question: Asking | None) -> None:
        self._soon(self._receive, text, question)

    def on_stop(self) -> None:
        if self._dialogue:
            self._dialogue.loop.cancel()  # At once, in case a tool is blocking trio.
        self._soon(self._stop)

    def on_force(self) -> None:
        self._interrupts.force()

    def on_closed(self, error: Exception | None) -> None:
        if not (os.isatty(0) and os.isatty(1)):  # The signal may come later, or never.
            self._interrupts.stop(HUNG_UP)
        elif not isinstance(error, EOFError):
            self._failure = error
        self._soon(self._quit)

    def _soon(self, function: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)


def _way_out(error: LoopError, command: str) -> str:
    if not isinstance(error, ApiError) or command not in ("", "/retry"):
        return ""
    if error.kind is ApiErrorKind.CONTEXT_OVERFLOW:
        return "\n/compact makes room, and then /retry goes on; /rewind drops the turn"
    return "\n/retry tries again; /rewind drops the turn"
