"""The terminal chat: what its lines, keys and commands do, and when.

The editor's thread hands each line to trio, where it joins one queue. Between turns, the first line
is obeyed. During a turn, lines stay in the queue until a round's last call has ended, and only then
steer it. So Esc can stop everything, and give back all that was not yet sent.
"""

import contextlib
import difflib
import os
import re
from collections.abc import Callable
from datetime import datetime

import trio

from bareloop import (
    ApiError,
    ApiErrorKind,
    BareLoop,
    ConfigError,
    Event,
    EventStream,
    LoopError,
    Plugin,
    Prompt,
    Store,
    Summarizer,
    ToolFinished,
    TurnCancelled,
    TurnEnded,
    TurnStarted,
    Usage,
    estimate_tokens,
)
from bareloop.cli import prompts
from bareloop.cli.editor import Editor, EditorQuestion
from bareloop.cli.interrupts import HUNG_UP, Interrupts
from bareloop.cli.narrator import Narrator, capture_strays, tokens
from bareloop.cli.questions import Details, Questions
from bareloop.cli.setup import Setup
from bareloop.cli.text import advise, one_line
from bareloop.conversation.rules import is_prompt

#: The argument that each may take, and what it does.
_COMMANDS = {
    "/model": ("[NAME]", "show the model, or change it"),
    "/clear": ("", "start a new conversation"),
    "/compact": ("", "summarize the conversation, to make room"),
    "/usage": ("", "count the tokens"),
    "/retry": ("", "go on with a failed or stopped turn"),
    "/rewind": ("[N]", "drop the last N turns; edits to files stay"),
    "/help": ("", "show this"),
    "/quit": ("", "leave; so does Ctrl-D"),
}
_KEYS = {
    "@path": "attach a file, image or PDF; Tab completes it",
    "Esc": "stop the turn; so does Ctrl-C",
    "Ctrl-C": "twice: leave, even if a tool is stuck",
    "Alt-Enter": "start a new line",
    "Up": "earlier prompts; Ctrl-R searches them",
}
_HELP = "\n".join(
    [
        *(f"{f'{name} {takes}':15}{does}" for name, (takes, does) in _COMMANDS.items()),
        *(f"{key:15}{does}" for key, does in _KEYS.items()),
        "What you send during a turn steers it.",
    ]
)
_DOING = {"/compact": "compacting", "/model": "opening the model"}
_REPLAYED_TURNS = 3


def parse_command(line: str) -> tuple[str, str]:
    """A line's command and its argument. The command is empty for a prompt."""
    match = re.fullmatch(r"(/[\w?-]*)(?:\s+(.*))?", line.strip(), re.DOTALL)
    if not match:
        return "", line
    name, argument = (
        {"/exit": "/quit"}.get(match[1].lower(), match[1].lower()),
        prompts.plain(match[2] or ""),
    )
    if name not in _COMMANDS:
        if argument and (line[0] == " " or "\n" in line or os.path.exists(match[1])):
            return "", line
        near = difflib.get_close_matches(name, _COMMANDS, n=1)
        hint = f"did you mean {near[0]}?" if near else "/help lists them."
        escape = " To send it as a prompt, put a space before it." if argument else ""
        raise ConfigError(f"No such command. The chat has no command {match[1]}; {hint}{escape}")
    if argument and not _COMMANDS[name][0]:
        raise ConfigError(f"{name} takes nothing after it")
    return name, argument


class Chat(Plugin):
    """One terminal, and the conversations that it holds one after another."""

    inheritable = False

    def __init__(self, setup: Setup, store: Store | None, interrupts: Interrupts) -> None:
        self._setup = setup
        self._store = store
        self._interrupts = interrupts
        earlier = prompts.earlier_prompts() if store else []
        self._editor = Editor(self, {name: each[1] for name, each in _COMMANDS.items()}, earlier)
        self._say = self._editor.screen.say
        self._narrator = Narrator(self._editor.screen, is_watching=True)
        self._questions = Questions(self._narrator, self._read_answer, chat=True)
        self._scope = trio.CancelScope()
        self._work = trio.CancelScope()  # Around what one line sets off.
        self._changed = trio.lowlevel.ParkingLot()
        self._queued: list[str] = []
        self._answers: dict[EditorQuestion, str | None] = {}  # None for a command.
        self._busy = self._stopping = False
        self._doing: str | None = None  # Other than a turn.
        self._turning: BareLoop | None = None  # The loop, while it runs a turn.
        self._has_begun = False
        self._spent: dict[str, Usage] = {}  # By turn, since this conversation was opened.
        self._failure: Exception | None = None

    async def run(self, session_id: str | None) -> None:
        editor = self._editor
        self._interrupts.on_stop = self._cancel_turn
        self._interrupts.on_exit = editor.close
        for problem in self._setup.problems:
            self._say("warning", problem)
        editor.start()
        try:
            with self._scope, capture_strays(editor.screen):
                await self._converse(_new_session_id() if session_id is None else session_id)
                while True:
                    await self._converse(_new_session_id())
        finally:
            for text in self._queued:
                self._say("warning", f"not sent: {prompts.plain(text)}")
            self._queued.clear()
            editor.close()
        if self._failure:
            raise self._failure

    async def _converse(self, session_id: str) -> None:
        """Until the user clears the conversation."""
        async with (
            self._store.open(session_id) if self._store else contextlib.nullcontext() as journal,
            self._setup.open_loop(journal=journal, ask=self._questions.approve) as self._loop,
        ):
            loop = self._loop
            loop.plugins += [self._narrator, self]
            self._narrator.tools = loop.tools
            await self._greet()
            if loop.status != "idle":
                await self._obey("/retry", "")
            while True:
                await self._until(lambda: self._queued)
                self._say("user", f"> {prompts.plain(self._queued[0])}")
                command, argument = parse_command(self._take_line())
                if command == "/clear":
                    return
                await self._obey(command, argument)

    async def _greet(self) -> None:
        loop, options, say = self._loop, self._setup.options, self._say
        self._spent.clear()
        facts = [
            options.model,
            f"session {loop.session_id}" if self._store else "not saved",
            len(loop.tools) and f"{len(loop.tools)} tool{'s' * (len(loop.tools) > 1)}",
        ]
        say("note", " · ".join(["bareloop", *(str(each) for each in facts if each), "/help"]))
        if options.workspace:
            say("note", f"in {options.workspace.resolve()}{', sandboxed' * bool(options.sandbox)}")
        if self._store and loop.history:
            await self._remember()
            head, turns = await self._store.reader.page(loop.session_id, limit=_REPLAYED_TURNS)
            if head.turns > len(turns):
                say("note", f"[the last {len(turns)} turns of {head.turns}]")
            for turn in turns:
                self._narrator.replay(turn)
        if loop.status == "unfinished":
            say("note", "[going on with the unfinished turn]")

    def _take_line(self) -> str:
        line = self._queued.pop(0)
        if self._store:
            prompts.remember(self._loop.session_id, line)
        return line

    async def _obey(self, command: str, argument: str) -> None:
        self._doing, self._narrator.activity = _DOING.get(command), "waiting"
        self._busy, self._has_begun = True, False
        try:
            with trio.CancelScope() as self._work:
                match command:
                    case "":
                        await self._prompt(argument)
                    case "/retry":
                        await self._turn(None)
                    case "/rewind":
                        await self._rewind(argument or "1")
                    case "/model":
                        await self._model(argument)
                    case "/compact":
                        await self._compact()
                    case "/usage":
                        await self._show_usage()
            if self._work.cancelled_caught:
                raise TurnCancelled
        except TurnCancelled:
            self._say("note", "stopped")
        except LoopError as error:
            self._say("error", f"error: {advise(error)}{_way_out(error, command)}")
        finally:
            self._busy = self._stopping = False
        if self._loop.pending:
            self._say("note", "a call still waits; /retry goes on, and a prompt withdraws it")
        if not command and not self._has_begun:
            self._editor.offer(argument)

    def event(self, event: Event) -> None:
        if isinstance(event, TurnStarted):
            self._has_begun = True
        elif isinstance(event, TurnEnded):
            self._spent[event.turn_id] = event.usage
        elif isinstance(event, ToolFinished) and not self._narrator.open_calls:
            while self._queued and self._steer(self._queued[0]):
                self._take_line()

    def _steer(self, line: str) -> bool:
        """Commands wait for the turn to end, and so do files, which steering cannot carry."""
        if parse_command(line)[0] or prompts.mentions(line, self._setup.options.workspace)[0]:
            return False
        return self._loop.steer(prompts.plain(line))

    # Prompts and commands

    async def _prompt(self, line: str) -> None:
        say, workspace = self._say, self._setup.options.workspace
        files, missing = prompts.mentions(line, workspace)
        parts, text = prompts.read_files(files), prompts.plain(line)
        for name in missing:
            say("warning", f"@{name} is not a file, so it stays text")
        for file in prompts.mentions(line, workspace, "@")[0]:
            say("note", f"@{file} stays text, since you did not type its @")
        for file in files:
            say("note", f"attached {file}")
        if not self._loop.history:
            await self._remember(title=one_line(text, 100))
        await self._turn([text, *parts])

    async def _turn(self, prompt: Prompt | None) -> None:
        """Run a turn to its end, across its questions and timers."""
        loop, notes = self._loop, []
        try:
            if prompt is not None or not loop.pending:
                await self._run(prompt)
            while loop.pending and not self._stopping and await self._questions.attend(loop):
                await self._run(None)
        except TurnCancelled as stopped:
            notes.append(f"stopped ({stopped.reason})" if stopped.reason else "stopped")
        except ConfigError:
            if prompt is None and not self._has_begun and loop.status == "idle":
                raise ConfigError("there is nothing to retry; /rewind drops a turn") from None
            raise
        turn, total = await self._usage()
        if turn.input_tokens or turn.output_tokens:
            so_far = total.input_tokens + total.output_tokens
            notes += [f"tokens: {tokens(turn)}", f"{so_far:,} so far"]
        if notes:
            self._say("note", " · ".join(notes))

    async def _run(self, prompt: Prompt | None) -> None:
        try:
            events: EventStream[None]
            async with self._loop.turn_stream(prompt) as events:
                self._turning = self._loop
                await events.collect()
        finally:
            self._turning = None

    async def _usage(self) -> tuple[Usage, Usage]:
        """That of the last turn, and that of the conversation."""
        last = next(reversed(self._spent.values()), Usage())
        if self._store and self._loop.history:
            return last, (await self._store.reader.head(self._loop.session_id)).usage
        return last, sum(self._spent.values(), Usage())

    async def _rewind(self, count: str) -> None:
        said = self._loop.history
        if self._store and said:  # It also has the turns that a summary stands for.
            said = (await self._store.read(self._loop.session_id)).messages
        asked = list(filter(is_prompt, said))
        if not asked:
            raise ConfigError("there is no turn to rewind")
        if count not in map(str, range(1, len(asked) + 1)):
            raise ConfigError(f"/rewind takes a number of turns from 1 to {len(asked)}")
        dropped = asked[-int(count) :]
        if len(dropped) > 1 and dropped[0].turn_id is None:
            raise ConfigError("these turns can only be dropped one at a time")
        await self._loop.rewind(to=dropped[0].turn_id)
        # First, so that it is there for whoever reads on.
        self._editor.offer(self._editor.as_typed(dropped[0].text))
        for message in dropped:
            self._say("note", f"dropped the turn: {one_line(message.text, 60)}")
        self._say("note", "edits to files stay, as does all else that tools did")

    async def _model(self, name: str) -> None:
        if name:
            await self._setup.switch_model(self._loop, name)
            if self._loop.history:
                await self._remember()
        self._say("note", f"model: {self._setup.options.model}")

    async def _compact(self) -> None:
        if self._loop.pending:
            raise ConfigError("a call waits for your answer; /retry asks about it")
        usual = self._loop.compactor
        ample = 2 * estimate_tokens(self._loop.history) + 8000  # For a window that is not known.
        self._loop.compactor = usual or Summarizer(context_window=ample)
        try:
            done = await self._loop.compact()
        finally:
            self._loop.compactor = usual
        if done is None:
            self._say("note", "there is nothing to compact yet")

    async def _show_usage(self) -> None:
        turn, total = await self._usage()
        size, window = estimate_tokens(self._loop.history), self._setup.context_window
        room = f"of a window of {window:,}" if window else "and the window is not known"
        self._say(
            "note",
            f"last turn: {tokens(turn)}\n"
            f"conversation: {tokens(total)}\n"
            f"history: about {size:,} tokens besides the system prompt and tools, {room}",
        )

    async def _remember(self, **more: str) -> None:
        if self._store:
            await self._store.annotate(self._loop.session_id, self._setup.remembered() | more)

    # Questions and keys

    async def _read_answer(self, details: Details, question: str) -> str | None:
        """None if the line was a command."""
        asked = EditorQuestion(question, details)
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

    def _receive(self, line: str, asked: EditorQuestion | None) -> None:
        try:
            command: str | None = parse_command(line)[0]
        except ConfigError as error:
            command = None
            self._say("warning", str(error))
        if asked:
            self._answers[asked] = prompts.plain(line) if command == "" else None
        if command == "/quit":
            self._quit()
        elif command == "/help":
            self._say("user", "> /help")
            self._say("note", _HELP)
        elif command or (command == "" and line.strip() and not asked):
            self._queued.append(line)
        self._changed.unpark_all()

    def _stop(self) -> None:
        if self._queued:
            self._editor.offer("\n".join(self._queued))
            self._queued.clear()
        self._stopping = self._busy
        if not self._cancel_turn():
            self._work.cancel()

    def _quit(self) -> None:
        self._cancel_turn()
        self._stopping = self._busy
        self._scope.cancel()

    def _cancel_turn(self) -> bool:
        """Safe from any thread, so it works even while a tool is blocking trio."""
        if loop := self._turning:
            loop.cancel()
        return loop is not None

    # The `EditorListener`, called from the editor's thread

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
        return self._queued.copy()

    def on_line(self, text: str, question: EditorQuestion | None) -> None:
        self._interrupts.soon(self._receive, text, question)

    def on_stop(self) -> None:
        self._interrupts.soon(self._stop)
        self._cancel_turn()

    def on_force(self) -> None:
        self._interrupts.force()

    def on_closed(self, error: Exception | None) -> None:
        if not (os.isatty(0) and os.isatty(1)):  # The signal may come later, or never.
            self._interrupts.stop(HUNG_UP)
        elif not isinstance(error, EOFError):
            self._failure = error
        self._interrupts.soon(self._quit)


def _way_out(error: LoopError, command: str) -> str:
    if not isinstance(error, ApiError) or command not in ("", "/retry"):
        return ""
    if error.kind is ApiErrorKind.CONTEXT_OVERFLOW:
        return "\n/compact makes room, and then /retry goes on; /rewind drops the turn"
    return "\n/retry tries again; /rewind drops the turn"


def _new_session_id() -> str:
    return f"{datetime.now():%Y%m%d-%H%M}-{os.urandom(3).hex()}"
