"""What a person is told of a conversation, on any screen."""

import contextlib
import io
import json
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
    Tool,
    ToolCall,
    ToolCallStarted,
    ToolFinished,
    ToolProgress,
    ToolResult,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)
from bareloop.cli.text import advise, last_lines, one_line, show_warnings, visible
from bareloop.conversation.arguments import parse_arguments

Kind = Literal[
    "answer", "reasoning", "user", "tool", "output", "diff", "note", "warning", "error", "question"
]
#: A reply is the answer, or an aside that comes with calls, or else its attempt did not finish.
ReplyEnd = Literal["answer", "aside", "discarded", "cut"]

#: The ways for a reply to end without being a whole answer.
CUT_SHORT = {
    StopReason.MAX_TOKENS: "the reply was cut off at the token limit; --max-tokens raises it",
    StopReason.REFUSAL: "the model refused to answer",
    StopReason.CONTENT_FILTER: "the provider's content filter stopped the reply",
}
_OUTPUT_LINES = 6
_DIFF_LINES = 40


class Screen(Protocol):
    """Takes any text as it came: escaping it is the screen's job. `say` is thread-safe."""

    @property
    def width(self) -> int: ...

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None: ...

    def end(self, how: ReplyEnd) -> None:
        """No more pieces of this attempt will come."""

    def say(self, kind: Kind, text: str) -> None:
        """Show whole lines."""

    def progress(self, piece: str) -> None:
        """More output of the running command. It need not stay once something else is shown."""


class Narrator(Plugin):
    """Puts a conversation's events on a screen.

    What a call shows depends on the `effect` that its tool declares: a write its diff, and a
    command the end of its output, if a person `is_watching`.
    """

    inheritable = False

    def __init__(self, screen: Screen, *, is_watching: bool = False) -> None:
        #: What the turn is doing now, in a few words.
        self.activity = ""
        #: The calls that have been asked for and have no result yet, by id.
        self.open_calls: dict[str, ToolCall] = {}
        #: The names of the tools at work, by call id.
        self.running: dict[str, str] = {}
        self.tools: Iterable[Tool] = ()
        #: The calls that a question has shown in full, so that they need no line of their own.
        self.asked: set[ToolCall] = set()
        self._screen = screen
        self._is_watching = is_watching
        self._shown: set[str] = set()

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
                screen.end("aside" if message.tool_calls else "answer")
                self.open_calls = {call.id: call for call in message.tool_calls}
                self._shown.clear()
                self.asked.clear()
                if reason in CUT_SHORT:
                    screen.say("warning", CUT_SHORT[reason])
            case ToolStarted(call):
                self.running[call.id], self.open_calls[call.id] = call.name, call
                self._show_call(call)
            case ToolProgress(call_id, text) if call_id in self.open_calls:
                self._show_progress(self.open_calls[call_id], text)
            case ToolFinished(result):
                self.running.pop(result.call_id, None)
                self._show_result(result)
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
                screen.end("answer")
            if message.partial:
                screen.say("note", "[stopped]")
            if message.tool_calls:
                self.open_calls = {call.id: call for call in message.tool_calls}
                self._shown.clear()
            for result in message.tool_results:
                self._show_result(result)

    def _effect(self, call: ToolCall) -> str | None:
        return next((each.effect for each in self.tools if each.name == call.name), None)

    def _show_call(self, call: ToolCall) -> None:
        if call.id not in self._shown and call not in self.asked:
            self._shown.add(call.id)
            words = _arguments(call, only_path=self._effect(call) == "write")
            self._screen.say("tool", one_line(f"-> {call.name} {words}", self._room))

    def _show_progress(self, call: ToolCall, text: str) -> None:
        effect = self._effect(call)
        if effect == "command":  # Its result repeats this.
            self._screen.progress(text)
        elif effect != "write" or not text.startswith("--- "):
            self._screen.say("note", text.removesuffix("\n"))
        elif call not in self.asked:
            lines = text.removesuffix("\n").split("\n")[2:]
            self._screen.say("diff", "\n".join(lines[:_DIFF_LINES]))
            if len(lines) > _DIFF_LINES:
                self._screen.say("note", f"[{len(lines) - _DIFF_LINES:,} more lines]")

    def _show_result(self, result: ToolResult) -> None:
        if (call := self.open_calls.pop(result.call_id, None)) is None:
            return
        self._show_call(call)
        say, effect, is_ok = self._screen.say, self._effect(call), result.outcome is Outcome.OK
        kind: Kind = "note" if is_ok else "warning"
        head = f"<- {call.name}:" if is_ok else f"<- {call.name} {result.outcome}:"
        count = result.text.strip().count("\n") + 1
        if count > 1 and effect == "command" and self._is_watching:
            lines = last_lines(result.text, _OUTPUT_LINES + 1)
            say(kind, head + f" {count:,} lines, ending with" * (len(lines) > _OUTPUT_LINES))
            for line in lines[-_OUTPUT_LINES:]:
                shown = "   " + visible(line[: self._room]).expandtabs()
                say("output", shown[: self._room - 3] + "..." if shown[self._room :] else shown)
        elif count > 1 and effect == "read" and is_ok:
            say(kind, f"{head} {count:,} lines")
        else:
            text = result.text.removeprefix("Denied: ") or "done"
            say(kind, one_line(f"{head} {text}", self._room if is_ok else 300))

    @property
    def _room(self) -> int:
        return max(self._screen.width - 1, 60)


def _arguments(call: ToolCall, *, only_path: bool) -> str:
    """Such as `src/app.py, offset: 40`. The first value goes without its name if it is a text.

    `only_path` is for a write, whose diff will show the rest.
    """
    try:
        arguments = parse_arguments(call.arguments)
    except ValueError:
        return call.arguments
    if only_path and "path" in arguments:
        arguments = {"path": arguments["path"]}
    words: list[str] = []
    for name, value in arguments.items():
        if isinstance(value, str) and value:
            words.append(f"{name}: {value}" if words else value)
        else:
            words.append(f"{name}: {json.dumps(value, ensure_ascii=False)}")
    return ", ".join(words)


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
    prints = _Prints(screen)
    stream = io.TextIOWrapper(prints, "utf-8", "backslashreplace", write_through=True)
    try:
        with (
            show_warnings(lambda text: screen.say("warning", text)),
            contextlib.redirect_stdout(stream),
            contextlib.redirect_stderr(stream),
        ):
            yield
    finally:
        prints.finish()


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
