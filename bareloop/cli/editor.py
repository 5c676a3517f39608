"""The chat's terminal: a prompt that stays at the bottom while the transcript scrolls past.

prompt_toolkit needs asyncio, so it has a thread of its own. That also keeps the keys working while
a tool blocks trio. Text goes to that thread through a queue, and is printed just before a redraw.
"""

import asyncio
import contextlib
import os
import signal
import textwrap
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

from prompt_toolkit.application import Application, run_in_terminal
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar, TextArea

from bareloop.adapters import valid_unicode
from bareloop.cli.rows import Rows
from bareloop.cli.screen import Kind
from bareloop.cli.setup import data_folder
from bareloop.cli.text import Pieces, one_line, visible

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STYLE = {
    "reasoning": "ansibrightblack italic",
    "note": "ansibrightblack",
    "user": "bold",
    "tool": "ansicyan",
    "warning": "ansiyellow",
    "error": "ansired",
    "question": "bold",
}


class Question:
    """One object per question, so that an answer can never be taken for another's."""

    def __init__(self, text: str, details: str) -> None:
        self.text = text
        self.details = details


class Listener(Protocol):
    """The chat, as the editor's thread sees it."""

    def activity(self) -> str | None:
        """What the running turn is doing, if there is one."""

    def hints(self) -> list[str]:
        """What the user can do about it."""

    def pending(self) -> list[str]:
        """What has been sent and is not yet in the transcript."""

    def on_line(self, text: str, question: Question | None) -> None: ...

    def on_stop(self) -> None: ...

    def on_force(self) -> None: ...

    def on_closed(self, error: Exception | None) -> None: ...


class Editor:
    """A `Screen`, with line editing. Its public methods are for other threads."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._jobs: deque[Callable[[], object]] = deque()
        self._rows = Rows()
        self._pieces = Pieces()
        self._question: Question | None = None
        self._leaving = False  # Ctrl-C was the last key.
        self._closed = False
        self._busy_since: float | None = None

        search = SearchToolbar()
        self._input = TextArea(
            history=_open_history(),
            search_field=search,
            dont_extend_height=True,
            get_line_prefix=lambda line, wraps: [("class:user", "  " if line or wraps else "> ")],
        )
        self._input.buffer.on_text_changed += lambda _: setattr(self, "_leaving", False)
        live = Window(FormattedTextControl(self._live), wrap_lines=True, dont_extend_height=True)
        output = create_output()
        if isinstance(output, Vt100_Output):
            output.enable_cpr = False  # Nothing here needs to know where the cursor is.
        self._app = Application[None](
            layout=Layout(HSplit([live, self._input, search]), focused_element=self._input),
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

    @property
    def size(self) -> tuple[int, int]:
        size = self._app.output.get_size()
        return size.columns, size.rows

    @property
    def width(self) -> int:
        return self.size[0]

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None:
        self._post(lambda: self._rows.add(kind, self._pieces.feed(piece)))

    def end(self, how: Literal["whole", "discarded", "cut"]) -> None:
        self._post(lambda: self._rows.add(self._rows.kind, self._pieces.end()))
        self._post(self._rows.end)

    def say(self, kind: Kind, text: str) -> None:
        self._post(lambda: self._rows.add(kind, visible(text) + "\n"))

    def ask(self, question: Question | None) -> None:
        def show() -> None:  # One job, so that details on the screen can always be answered.
            self._question = question
            if question:
                self._rows.add("question", visible(question.details) + "\n")

        self._post(show)

    def offer(self, text: str) -> None:
        """Put text at the prompt, to be edited."""
        self._post(lambda: self._input.buffer.insert_text(visible(text)))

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
        except EOFError:
            pass
        except Exception as error:
            failure = error
        self._listener.on_closed(failure)

    async def _tick(self) -> None:
        while not self._closed:
            if self._jobs or self._busy_since is not None:
                self._app.invalidate()
            await asyncio.sleep(0.1)
        self.end("cut")
        self._app.exit()

    def _catch_up(self) -> None:
        self._rows.width = self.width
        for _ in range(len(self._jobs)):
            self._jobs.popleft()()
        if rows := self._rows.take():
            self._app.renderer.erase()
            self._app.print_text([(f"class:{kind}", f"{row}\n") for kind, row in rows])
        if self._listener.activity() is None:
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = time.monotonic()

    def _live(self) -> StyleAndTextTuples:
        """What lies between the transcript and the prompt."""
        room, lines = self.width - 1, []
        if tail := self._rows.tail:
            lines.append((f"class:{self._rows.kind}", tail[-3 * room :].expandtabs() + "\n"))
        for text in self._listener.pending()[-3:]:
            lines.append(("class:note", "\n" + one_line(f"queued: {text}", room)))
        style, status = self._status(room)
        return [*lines, (style, status and f"\n{status}")]

    def _status(self, room: int) -> tuple[str, str]:
        if self._question:
            text = f"{self._question.text} y, n, a (always), or say why not"
            return "class:warning", textwrap.fill(text, max(room, 1))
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
            self._question, self._leaving = None, False
            with contextlib.suppress(OSError):  # A full disk must not cost the line.
                if question is None and text.strip():
                    buffer.append_to_history()
            buffer.reset()
            listener.on_line(text, question)

        @keys.add("escape", "enter", filter=editing)
        def new_line(_: KeyPressEvent) -> None:
            buffer.insert_text("\n")

        @keys.add("escape", filter=editing)
        def stop(_: KeyPressEvent) -> None:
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
            run_in_terminal(_suspend)

        return keys


def _suspend() -> None:
    os.kill(0, signal.SIGTSTP)
    # The signal goes to the main thread. Until it lands, this one must not retake the terminal.
    time.sleep(0.3)


def _open_history() -> History:
    try:
        path = data_folder() / "history"
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
