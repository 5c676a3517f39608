"""What a person is told of a conversation, on any screen."""

import contextlib
import io
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Protocol

from bareloop import (
    AttemptDiscarded,
    Compacted,
    Event,
    File,
    Image,
    Message,
    MessageCompleted,
    Outcome,
    Plugin,
    ReasoningDelta,
    Role,
    Source,
    Steered,
    StopReason,
    TextDelta,
    ToolCall,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    ToolSuspended,
    TurnEnded,
    TurnStarted,
)
from bareloop.cli.advice import advise, name_flags
from bareloop.cli.text import describe, last_lines, one_line

Kind = Literal["answer", "reasoning", "user", "tool", "note", "warning", "error", "question"]

_OUTPUT_LINES = 6
_ENDINGS = {
    StopReason.MAX_TOKENS: "the reply was cut off at the token limit; --max-tokens raises it",
    StopReason.REFUSAL: "the model refused to answer",
    StopReason.CONTENT_FILTER: "the provider's content filter stopped the reply",
}


class Screen(Protocol):
    """Takes any text as it came: escaping it is the screen's job. `say` is thread-safe."""

    @property
    def width(self) -> int: ...

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None: ...

    def end(self, how: Literal["whole", "discarded", "cut"]) -> None:
        """No more pieces of this attempt will come."""

    def say(self, kind: Kind, text: str) -> None:
        """Show whole lines."""

    def progress(self, piece: str) -> None:
        """More output of the running command. It need not stay once something else is shown."""


class Narrator(Plugin):
    """Puts a turn on a screen. If it `is_watched`, the end of a command's output stays there."""

    inheritable = False

    def __init__(self, screen: Screen, *, is_watched: bool = False) -> None:
        #: What the turn is doing now, in a few words.
        self.activity = ""
        #: The names of the tools at work, by call id.
        self.running: dict[str, str] = {}
        self._screen = screen
        self._is_watched = is_watched
        self._unshown: dict[str, ToolCall] = {}
        self._replayed: dict[str, str] = {}

    def event(self, event: Event) -> None:
        screen = self._screen
        match event:
            case TextDelta(text):
                self.activity = "writing"
                screen.stream("answer", text)
            case ReasoningDelta(text):
                self.activity = "thinking"
                screen.stream("reasoning", text)
            case TurnStarted():
                self.activity = "waiting"
            case ToolCallStarted(_, name):
                self.activity = f"preparing {one_line(name, 64)}"
            case AttemptDiscarded(error, following, delay):
                self.activity = "retrying"
                screen.end("discarded")
                how = "retrying" if following == "retry" else "retrying without streaming"
                why = "" if error is None else f": {advise(error)}"
                screen.say("warning", f"attempt discarded, {how} in {delay:.1f} s{why}")
            case MessageCompleted(message, _, reason):
                self.activity = "waiting"
                screen.end("whole")
                self._unshown = {call.id: call for call in message.tool_calls}
                if reason in _ENDINGS:
                    screen.say("warning", _ENDINGS[reason])
            case ToolStarted(call):
                self.running[call.id] = call.name
                self._show_call(self._unshown.pop(call.id, call))
            case ToolProgress(call_id, text):
                if self.running.get(call_id) == "run_command":  # Its result repeats this.
                    screen.progress(text)
                else:
                    screen.say("note", text.removesuffix("\n"))
            case ToolSuspended(call):
                self._show_call(self._unshown.pop(call.id, call))
                screen.say("warning", f"{one_line(call.name, 64)} waits for an answer")
            case ToolFinished(result):
                if unstarted := self._unshown.pop(result.call_id, None):
                    self._show_call(unstarted)
                name = unstarted.name if unstarted else self.running.pop(result.call_id, "")
                self._show_result(name, result)
            case Steered(text):
                screen.say("user", f"> {text}")
            case Compacted(tokens_before=before, tokens_after=after):
                screen.say("note", f"history compacted from about {before:,} tokens to {after:,}")
            case TurnEnded():
                screen.end("cut")

    def replay(self, messages: Iterable[Message]) -> None:
        screen = self._screen
        for message in messages:
            if message.role is Role.USER:
                typed = message.source in (None, Source.STEER)
                screen.say("user" if typed else "note", f"> {_with_attachments(message)}")
            elif message.role is Role.ASSISTANT and message.text:
                screen.stream("answer", message.text)
                screen.end("whole")
            if message.partial:
                screen.say("note", "[stopped]")
            for call in message.tool_calls:
                self._replayed[call.id] = call.name
                self._show_call(call)
            for result in message.tool_results:
                self._show_result(self._replayed.pop(result.call_id, ""), result)

    def _show_call(self, call: ToolCall) -> None:
        self._screen.say("tool", self._brief(f"-> {call.name} {call.arguments}"))

    def _show_result(self, name: str, result: ToolResult) -> None:
        if self._is_watched and name == "run_command" and "\n" in result.text.strip():
            self._show_output(result)
        elif result.outcome is Outcome.OK:
            self._screen.say("note", self._brief(f"<- {name}: {result.text or 'done'}"))
        else:
            text = f"<- {name} {result.outcome}: {result.text.removeprefix('Denied: ')}"
            self._screen.say("warning", one_line(text, 300))

    def _show_output(self, result: ToolResult) -> None:
        ok, lines = result.outcome is Outcome.OK, last_lines(result.text, _OUTPUT_LINES + 1)
        head = "<- run_command:" if ok else f"<- run_command {result.outcome}:"
        self._screen.say("note" if ok else "warning", head + " ..." * (len(lines) > _OUTPUT_LINES))
        for line in lines[-_OUTPUT_LINES:]:
            self._screen.say("note", f"   {one_line(line, max(self._screen.width - 4, 60))}")

    def _brief(self, text: str) -> str:
        return one_line(text, max(self._screen.width - 1, 60))


def _with_attachments(message: Message) -> str:
    names = [
        "[an image]" if isinstance(part, Image) else f"[{part.name or 'a file'}]"
        for part in message.parts
        if isinstance(part, Image | File)
    ]
    return " ".join(filter(None, [message.text, *names]))


@contextlib.contextmanager
def capture_strays(screen: Screen) -> Iterator[None]:
    """Put what tools print and libraries log on the screen: escaped, and out of the answer."""
    handler = _Logs(screen)
    if not logging.getLogger().handlers:  # Or else a tools file has said where logs go.
        logging.getLogger().addHandler(handler)
    prints = _Prints(screen)
    stream = io.TextIOWrapper(prints, "utf-8", "backslashreplace", write_through=True)
    try:
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            yield
    finally:
        prints.finish()
        logging.getLogger().removeHandler(handler)


class _Prints(io.BytesIO):
    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen
        self._unfinished = bytearray()

    def write(self, data: Any) -> int:
        lines, newline, rest = bytes(data).rpartition(b"\n")
        if newline:
            lines, self._unfinished = bytes(self._unfinished) + lines, bytearray()
            self._screen.say("note", lines.decode(errors="replace").removesuffix("\r"))
        self._unfinished += rest
        return len(data)

    def finish(self) -> None:
        if self._unfinished:
            self.write(b"\n")

    def fileno(self) -> int:
        return 2  # For a tool that hands sys.stdout to a child process.


class _Logs(logging.Handler):
    def __init__(self, screen: Screen) -> None:
        super().__init__(logging.WARNING)
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "bareloop.retries":  # AttemptDiscarded tells of those.
            error = record.exc_info and record.exc_info[1]
            cause = f": {describe(error)}" if error else ""
            message = record.getMessage()
            if record.name.startswith("bareloop"):
                message = name_flags(message)
            self._screen.say("warning", one_line(message + cause, 4000))
