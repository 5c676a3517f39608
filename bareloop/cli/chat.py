"""The terminal chat: what lines and keys do to the conversation."""

import contextlib
import re
from collections.abc import Callable

import trio

from bareloop import (
    ApiError,
    ApiErrorKind,
    ConfigError,
    Deny,
    Event,
    EventStream,
    Journal,
    LoopError,
    Message,
    Role,
    Steered,
    ToolCall,
    TurnCancelled,
    TurnEnded,
    Usage,
)
from bareloop.cli.editor import Editor, Question
from bareloop.cli.interrupts import Interrupts
from bareloop.cli.screen import Narrator, capture_strays, question, spell_out
from bareloop.cli.setup import Setup
from bareloop.cli.text import describe, one_line

_HELP = """\
/retry     go on with a failed or stopped turn
/rewind    drop the last turn, and edit its prompt
/quit      leave; so does Ctrl-D
Esc        stop the turn; so does Ctrl-C
Ctrl-C     twice: leave, even if a tool is stuck
Alt-Enter  start a new line
Up         earlier prompts; Ctrl-R searches them
What you send during a turn steers it."""
_COMMAND = re.compile(r"/[a-z]+")  # A whole line, so a prompt may start with a path.
_REPLAYED_TURNS = 3


async def run_chat(setup: Setup, journal: Journal | None, interrupts: Interrupts) -> None:
    await Chat(setup, journal, interrupts).run()


class Chat:
    def __init__(self, setup: Setup, journal: Journal | None, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._token = trio.lowlevel.current_trio_token()
        self._editor = Editor(self)
        self._narrator = Narrator(self._editor)
        self._loop = setup.make_loop(journal=journal, ask=self._approve, on_event=self._on_event)
        self._title = [setup.model, *([f"session {journal.session_id}"] if journal else [])]
        self._scope = trio.CancelScope()
        self._changed = trio.lowlevel.ParkingLot()
        self._queued: list[str] = []  # For after this turn.
        self._steering: list[str] = []  # Accepted by this turn, and not yet in its history.
        self._answers: dict[Question, str] = {}
        self._always: set[str] = set()
        self._busy = self._stopping = False
        self._failure: Exception | None = None
        self._turn_usage = self._usage = Usage()

    async def run(self) -> None:
        editor = self._editor
        self._greet()
        self._interrupts.on_stop = self._stop
        self._interrupts.on_exit = editor.close
        editor.start()
        try:
            with self._scope, capture_strays(editor):
                while True:
                    await self._until(lambda: self._queued)
                    try:
                        await self._obey(self._queued.pop(0))
                    except LoopError as error:
                        editor.say("error", f"error: {describe(error)}{_way_out(error)}")
        finally:
            for text in self._queued:
                editor.say("warning", f"not sent: {text}")
            self._queued.clear()
            editor.close()
        if self._failure:
            raise self._failure

    def _greet(self) -> None:
        loop = self._loop
        tools = [f"{len(loop.tools)} tool{'s' * (len(loop.tools) > 1)}"] if loop.tools else []
        self._editor.say("note", " · ".join(["bareloop", *self._title, *tools, "/help"]))
        starts = [index for index, message in enumerate(loop.history) if _is_prompt(message)]
        if len(starts) > _REPLAYED_TURNS:
            self._editor.say("note", f"[the last {_REPLAYED_TURNS} turns of {len(starts)}]")
        self._narrator.replay(loop.history[min(starts[-_REPLAYED_TURNS:], default=0) :])

    async def _obey(self, line: str) -> None:
        if line.strip() == "/rewind":
            await self._rewind()
        else:
            self._editor.say("user", f"> {line}")
            await self._turn(None if line.strip() == "/retry" else line)

    async def _rewind(self) -> None:
        prompts = [message.text for message in self._loop.history if _is_prompt(message)]
        if not prompts:
            raise ConfigError("there is no turn to rewind")
        await self._loop.rewind()
        self._editor.say("note", f"dropped the turn: {one_line(prompts[-1], 60)}")
        self._editor.offer(prompts[-1])

    async def _turn(self, prompt: str | None) -> None:
        try:
            events: EventStream[None]
            async with self._loop.turn_stream(prompt) as events:
                self._busy = True
                if self._stopping:  # The key came before the turn had begun.
                    events.cancel()
                await events.collect()
            self._sum_up()
        except TurnCancelled as stopped:
            self._sum_up(f"stopped ({stopped.reason})" if stopped.reason else "stopped")
        except ConfigError:
            if prompt is None:
                raise ConfigError("there is nothing to retry; /rewind drops a turn") from None
            raise
        finally:
            self._busy = self._stopping = False
            self._steering.clear()

    def _on_event(self, event: Event) -> None:
        self._narrator(event)
        if isinstance(event, Steered):
            del self._steering[:1]
        elif isinstance(event, TurnEnded):
            self._turn_usage = event.usage
            self._usage += event.usage

    def _sum_up(self, *notes: str) -> None:
        turn, total = self._turn_usage, self._usage.input_tokens + self._usage.output_tokens
        if turn.input_tokens or turn.output_tokens:
            least = "" if turn.complete else "at least "
            cached = f" ({turn.cache_read_tokens:,} cached)" if turn.cache_read_tokens else ""
            used = f"{least}{turn.input_tokens:,} in{cached}, {turn.output_tokens:,} out"
            notes += (f"tokens: {used}", f"{total:,} so far")
        if notes:
            self._editor.say("note", " · ".join(notes))

    async def _approve(self, call: ToolCall) -> bool | Deny:
        if call.name in self._always:
            return True
        editor = self._editor
        shown = spell_out(call)
        editor.ask(asked := Question(question(call, shown, *editor.size), shown))
        try:
            await self._until(lambda: asked in self._answers)
        finally:
            editor.ask(None)
        answer = self._answers.pop(asked).strip()
        if answer.lower() in ("a", "always"):
            self._always.add(call.name)
        if answer.lower() in ("y", "yes", "a", "always"):
            return True
        return Deny() if answer.lower() in ("", "n", "no") else Deny(f"The user said: {answer}")

    async def _until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._changed.park()

    def _receive(self, line: str, asked: Question | None) -> None:
        command = line.strip() if _COMMAND.fullmatch(line.strip()) else None
        if command in ("/quit", "/exit"):
            self._quit()
        elif command == "/help":
            self._editor.say("user", "> /help")
            self._editor.say("note", _HELP)
        elif command and command not in ("/retry", "/rewind"):
            self._editor.say("warning", f"there is no command {command}; /help lists them")
        elif asked and not command:
            self._answers[asked] = line
        elif line.strip():
            steers = not (command or self._queued) and self._loop.steer(line)
            (self._steering if steers else self._queued).append(line)
        self._changed.unpark_all()

    def _stop(self) -> None:
        self._stopping = self._busy or bool(self._queued)
        self._loop.cancel()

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
        return f"running {tools}" if tools else self._narrator.activity

    def hints(self) -> list[str]:
        return ["Ctrl-C twice leaves"] if self._stopping else ["Esc stops", "typing steers"]

    def pending(self) -> list[str]:
        return self._steering + self._queued

    def on_line(self, text: str, question: Question | None) -> None:
        self._soon(self._receive, text, question)

    def on_stop(self) -> None:
        self._loop.cancel()  # At once, in case a tool is blocking trio.
        self._soon(self._stop)

    def on_force(self) -> None:
        self._interrupts.force()

    def on_closed(self, error: Exception | None) -> None:
        self._failure = error
        self._soon(self._quit)

    def _soon(self, function: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)


def _is_prompt(message: Message) -> bool:
    return message.role is Role.USER and message.source is None


def _way_out(error: LoopError) -> str:
    if not isinstance(error, ApiError):
        return ""
    if error.kind is ApiErrorKind.CONTEXT_OVERFLOW:
        return "\n/rewind drops the turn; --context-window keeps a long chat within the window"
    return "\n/retry tries again; /rewind drops the turn"
