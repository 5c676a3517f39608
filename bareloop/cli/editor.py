"""The chat's terminal: a prompt that stays at the bottom while the transcript scrolls past.

prompt_toolkit needs asyncio, so it has a thread of its own. That also keeps the keys working while
a tool blocks trio. It prints the transcript's finished rows just before each redraw.

A question takes over the prompt only once the user has paused, and only keys typed after it has
appeared can answer it. The draft is put aside meanwhile.
"""

import asyncio
import contextlib
import os
import signal
import textwrap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from prompt_toolkit.application import Application, run_in_terminal
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, completion_is_selected, is_searching
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import CompletionsMenu, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar, TextArea

from bareloop.adapters import valid_unicode
from bareloop.cli.narrator import Kind
from bareloop.cli.prompts import TYPED_AT, plain
from bareloop.cli.rows import Rows
from bareloop.cli.text import one_line, terminal_size, visible
from bareloop.conversation.text import literal

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STYLE = {
    "note": "ansibrightblack",
    "user": "bold",
    "warning": "ansiyellow",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "completion-menu.meta.completion": "bg:default ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default ansibrightblack",
}
_TYPING_PAUSE = 0.6  # Seconds without a key, before a question may take over the prompt.


class EditorQuestion:
    """One object per question, so that an answer can never be taken for another's."""

    def __init__(self, text: str, details: list[tuple[Kind, str]]) -> None:
        self.text = text
        self.details = details


class EditorListener(Protocol):
    """The chat, as the editor's thread sees it."""

    def activity(self) -> str | None:
        """What the running turn is doing, if there is one."""

    def hints(self) -> list[str]:
        """What the user can do about it."""

    def pending(self) -> list[str]:
        """What has been sent and is not yet in the transcript."""

    def on_line(self, text: str, question: EditorQuestion | None) -> None: ...

    def on_stop(self) -> None: ...

    def on_force(self) -> None: ...

    def on_closed(self, error: Exception | None) -> None: ...


class Editor:
    """A prompt below the transcript in `screen`. Its public methods are for other threads."""

    def __init__(
        self, listener: EditorListener, commands: dict[str, str], earlier: list[str]
    ) -> None:
        """Tab offers the `commands`, with what each does. Up recalls the `earlier` prompts."""
        self._listener = listener
        self._jobs: deque[Callable[[], object]] = deque()
        self.screen = Rows(lambda _: self._app.invalidate())
        self._due: EditorQuestion | None = None  # Not shown yet.
        self._question: EditorQuestion | None = None
        self._draft = Document()  # What the prompt held when the question appeared.
        self._typed_at = 0.0
        self._leaving = False  # Ctrl-C was the last key.
        self._closed = False
        self._busy_since: float | None = None

        search = SearchToolbar()
        self._input = TextArea(
            history=InMemoryHistory(earlier),
            completer=_Completer(commands),
            input_processors=[_ShowTypedAt()],
            complete_while_typing=False,
            search_field=search,
            dont_extend_height=True,
            get_line_prefix=lambda line, wraps: [("class:user", "  " if line or wraps else "> ")],
        )
        self._input.buffer.on_text_changed += lambda _: self._on_typing()
        live = Window(FormattedTextControl(self._live), wrap_lines=True, dont_extend_height=True)
        output = create_output()
        if isinstance(output, Vt100_Output):
            output.enable_cpr = False  # Nothing here needs to know where the cursor is.
        # prompt_toolkit turns this off whenever it erases its rows. A paste that came just then
        # would be taken for keys, and sent line by line.
        self._end_paste_mode = output.disable_bracketed_paste
        output.disable_bracketed_paste = lambda: None  # type: ignore[method-assign]
        parts = HSplit([live, self._input, search, CompletionsMenu(max_height=8)])
        self._app = Application[None](
            layout=Layout(parts, focused_element=self._input),
            key_bindings=self._bindings(),
            style=Style.from_dict(_STYLE),
            output=output,
            erase_when_done=True,
            min_redraw_interval=0.03,
            before_render=lambda _: self._catch_up(),
        )
        # Esc is also how Alt combinations and arrow keys begin. These tell them apart.
        self._app.ttimeoutlen = self._app.timeoutlen = 0.1
        self._thread = threading.Thread(target=self._run, name="bareloop editor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Print what is left and restore the terminal. Blocks briefly."""
        self._closed = True
        self._thread.join(2)

    def ask(self, question: EditorQuestion | None) -> None:
        """Have the next line answer this. None withdraws it."""

        def replace() -> None:
            self._close_question()
            self._due = question

        self._post(replace)

    def offer(self, line: str) -> None:
        """Put a line at the prompt, ahead of any draft, to be edited."""

        def insert() -> None:
            buffer, leaving = self._input.buffer, self._leaving
            buffer.document = Document("\n".join(filter(None, [visible(line), buffer.text])))
            self._leaving = leaving

        self._post(insert)

    def as_typed(self, text: str) -> str:
        """The earlier line that this prompt came from, so that it attaches the same files."""
        lines = reversed(self._input.buffer.history.get_strings())
        return next((line for line in lines if plain(line) == text), text.replace(TYPED_AT, "@"))

    def _post(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        self._app.invalidate()

    # The editor's own thread

    def _run(self) -> None:
        def start_ticking() -> None:
            self._app.create_background_task(self._tick())

        failure = None
        try:
            self._app.run(start_ticking, set_exception_handler=False, handle_sigint=False)
        except Exception as error:
            failure = error
        with contextlib.suppress(OSError):  # The terminal may have closed.
            self._leave_paste_mode()
        self._listener.on_closed(failure)

    def _leave_paste_mode(self) -> None:
        self._end_paste_mode()
        self._app.output.flush()

    def _suspend(self) -> None:
        self._leave_paste_mode()
        os.kill(0, signal.SIGTSTP)
        # The signal goes to the main thread. Until it lands, this one must not retake the terminal.
        time.sleep(0.3)

    async def _tick(self) -> None:
        while not self._closed:
            if self._jobs or self._busy_since is not None:
                self._app.invalidate()
            if self._due:
                self._open_question()
            await asyncio.sleep(0.1)
        self.screen.end("cut")
        self._app.exit()

    def _on_typing(self) -> None:
        self._leaving, self._typed_at = False, time.monotonic()

    def _open_question(self) -> None:
        """Only keys typed after a question is on the screen may answer it."""
        self._catch_up()
        while keys := self._app.input.read_keys():
            self._app.key_processor.feed_multiple(keys)
            self._app.key_processor.process_keys()
        buffer = self._input.buffer
        is_typing = buffer.text and time.monotonic() < self._typed_at + _TYPING_PAUSE
        if self._due and not (is_typing or is_searching()):
            self._question, self._due, self._draft = self._due, None, buffer.document
            buffer.reset()
            for kind, text in self._question.details:
                self.screen.say(kind, text)
            self._catch_up()
            self._app.invalidate()

    def _close_question(self) -> None:
        if self._question:
            self._question, buffer = None, self._input.buffer
            buffer.reset(Document(self._draft.text + buffer.text) if buffer.text else self._draft)
            self._typed_at = 0.0

    def _catch_up(self) -> None:
        self.screen.columns, self.screen.height = terminal_size()
        text = self.screen.take()  # First, so that no row is seen ahead of an earlier job.
        for _ in range(len(self._jobs)):
            self._jobs.popleft()()
        if text:
            self._app.renderer.erase()
            self._app.output.write_raw(text)
            self._app.output.flush()
        if self._listener.activity() is None:
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = time.monotonic()

    def _live(self) -> StyleAndTextTuples:
        """What lies between the transcript and the prompt."""
        room = self.screen.columns - 1
        lines = to_formatted_text(ANSI("".join(f"{row}\n" for row in self.screen.tail())))
        for text in self._listener.pending()[-3:]:
            lines.append(("class:note", "\n" + one_line(f"queued: {plain(text)}", room)))
        style, status = self._status(room)
        return [*lines, (style, status and f"\n{status}")]

    def _status(self, room: int) -> tuple[str, str]:
        if self._question:
            return "class:warning", textwrap.fill(self._question.text, max(room, 1))
        parts, now = [], time.monotonic()
        if self._busy_since is not None:
            spinner = _SPINNER[int(now * 10) % len(_SPINNER)]
            parts = [f"{spinner} {self._listener.activity() or ''} {now - self._busy_since:.0f}s"]
            parts += [] if self._leaving else self._listener.hints()
        if self._leaving:
            parts.append("Ctrl-C again leaves")
        while len(parts) > 1 and len(" · ".join(parts)) > room and not self._leaving:
            parts.pop()
        return "class:note", " · ".join(parts)

    def _bindings(self) -> KeyBindings:
        keys, buffer, listener = KeyBindings(), self._input.buffer, self._listener
        editing = ~is_searching

        @keys.add("enter", filter=editing)
        def send(_: KeyPressEvent) -> None:
            text, question = valid_unicode(buffer.text), self._question
            self._leaving = False
            if question is None and text.strip():
                buffer.append_to_history()
            buffer.reset()
            self._close_question()
            listener.on_line(text, question)

        @keys.add("@", filter=editing)
        def type_at(_: KeyPressEvent) -> None:
            buffer.insert_text(TYPED_AT)

        @keys.add(Keys.BracketedPaste, filter=editing)
        def paste(event: KeyPressEvent) -> None:
            buffer.insert_text(plain(event.data).replace("\r\n", "\n").replace("\r", "\n"))

        @keys.add("enter", filter=editing & completion_is_selected)
        def choose(_: KeyPressEvent) -> None:
            buffer.complete_state = None

        @keys.add("escape", "enter", filter=editing)
        def new_line(_: KeyPressEvent) -> None:
            buffer.insert_text("\n")

        @keys.add("escape", filter=editing)
        def stop(_: KeyPressEvent) -> None:
            buffer.cancel_completion()
            listener.on_stop()

        @keys.add("c-c", filter=editing)
        def interrupt(_: KeyPressEvent) -> None:
            if self._leaving:
                listener.on_force()
            elif buffer.text and listener.activity() is None:
                buffer.reset()
            else:
                self._leaving = True
                listener.on_stop()

        @keys.add("c-d", filter=editing & Condition(lambda: not buffer.text))
        def leave(_: KeyPressEvent) -> None:
            listener.on_line("/quit", None)

        @keys.add("c-z", filter=hasattr(signal, "SIGTSTP"))
        def suspend(_: KeyPressEvent) -> None:
            run_in_terminal(self._suspend)

        return keys


class _ShowTypedAt(Processor):
    def apply_transformation(self, transformation_input: TransformationInput) -> Transformation:
        return Transformation(
            [(each[0], plain(each[1])) for each in transformation_input.fragments]
        )


class _Completer(Completer):
    """Completes a command, or the path after a typed @."""

    def __init__(self, commands: dict[str, str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word = document.get_word_before_cursor(WORD=True)
        if word.startswith(TYPED_AT):
            path = Document(plain(word[1:]))
            for each in PathCompleter(expanduser=True).get_completions(path, event):
                text = each.text.replace(" ", "\\ ") + "/" * each.display_text.endswith("/")
                yield Completion(plain(text), display=literal(each.display_text))
        elif word.startswith("/") and word == document.text:
            for name, does in self._commands.items():
                if name.startswith(word):
                    yield Completion(name[len(word) :], display=name, display_meta=does)
