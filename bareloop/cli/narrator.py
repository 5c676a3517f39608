"""What a person is told of a conversation, on any screen."""

import contextlib
import io
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, Protocol

from bareloop import (
    AgentEvent,
    AttemptDiscarded,
    Compacted,
    Event,
    File,
    Image,
    Message,
    MessageCompleted,
    Outcome,
    PendingCall,
    Plugin,
    ReasoningDelta,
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
    ToolSuspended,
    TurnEnded,
    Usage,
    clock,
)
from bareloop.cli.text import advise, last_lines, one_line, show_warnings, visible
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.past import PastTurn
from bareloop.stores.reader import events_in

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

    columns: int

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None: ...

    def end(self, how: ReplyEnd) -> None:
        """No more pieces of this attempt will come."""

    def say(self, kind: Kind, text: str) -> None:
        """Show whole lines."""

    def progress(self, piece: str) -> None:
        """More output of the running command. It need not stay once something else is shown."""


class Narrator(Plugin):
    """Puts a conversation's events on a screen, be they live or stored.

    What a call shows depends on the `effect` that its tool declares: a write its diff, and a
    command the end of its output, if a person `is_watching`. Each inner agent gets a narrator of
    its own, whose lines are indented and begin with the agent's `name`.
    """

    inheritable = False

    def __init__(self, screen: Screen, *, is_watching: bool = False, name: str = "") -> None:
        self.screen = screen
        self.name = name
        self.tools: Iterable[Tool] = ()
        #: What the model is doing now, in a few words.
        self.activity = ""
        #: The calls of the last reply that have no result yet, by id.
        self.open_calls: dict[str, ToolCall] = {}
        #: The names of the tools at work, by call id.
        self.running: dict[str, str] = {}
        self._is_watching = is_watching
        self._shown: set[str] = set()
        self._asked: set[str] = set()
        self._agents: dict[str, Narrator] = {}

    def event(self, event: Event) -> None:
        screen = self.screen
        match event:
            case TextDelta(text):
                self.activity = "writing"
                screen.stream("answer", text)
            case ReasoningDelta(text):
                self.activity = "thinking"
                screen.stream("reasoning", text)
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
                self._shown, self._asked, self._agents = set(), set(), {}
                if reason in CUT_SHORT:
                    screen.say("warning", CUT_SHORT[reason])
            case ToolStarted(call):
                self.running[call.id], self.open_calls[call.id] = call.name, call
                self._show_call(call)
            case ToolProgress(call_id, text) if call_id in self.open_calls:
                self._show_progress(self.open_calls[call_id], text)
            case ToolSuspended(call):
                self.running.pop(call.path[-1], None)
                if call.kind == "tool" and not call.question:  # The others are asked about.
                    screen.say("note", f"   {one_line(call.name, 64)} waits{until(call.until)}")
            case ToolFinished(result):
                self.running.pop(result.call_id, None)
                self._show_result(result)
            case AgentEvent(call_id, inner) if call_id in self.open_calls:
                self._agent(call_id).event(inner)
            case Steered(text):
                screen.say("user", f"> {text}")
            case Compacted(tokens_before=before, tokens_after=after):
                sizes = f" from about {before:,} tokens to {after:,}" if before else ""
                screen.say("note", f"history compacted{sizes}")
            case TurnEnded():
                self.running.clear()
                screen.end("cut")

    def replay(self, turn: PastTurn) -> None:
        is_typed = turn.prompt.source is None
        self.screen.say("user" if is_typed else "note", f"> {with_attachments(turn.prompt)}")
        if due := turn.options.scheduled:
            self.screen.say("note", f"[begun by a timer for {local_time(due)}]")
        for event in events_in(turn):
            if not isinstance(event, ReasoningDelta):
                self.event(event)
        self.running.clear()
        self.screen.end("cut")
        if turn.ending and turn.ending.stop_reason is StopReason.CANCELLED:
            self.screen.say("note", "[stopped]")

    def note_question(self, call: ToolCall) -> str | None:
        """A question shows this call, so it needs no line. Gives the name of its agent.

        An id is only unique within one agent, so the name and the arguments must match too.
        """
        call_id = call.path[-1] if isinstance(call, PendingCall) else call.id
        own = self.open_calls.get(call_id)
        if own and call_line(own) == call_line(call) and call_id not in self._asked:
            self._shown.add(call_id)
            self._asked.add(call_id)
            return self.name
        return next(
            filter(None, (each.note_question(call) for each in self._agents.values())), None
        )

    def _agent(self, call_id: str) -> "Narrator":
        if call_id not in self._agents:
            name = self.open_calls[call_id].name
            twins = sum(each.name.partition(" ")[0] == name for each in self._agents.values())
            name += f" {twins + 1}" if twins else ""
            agent = Narrator(_Inset(self.screen, name), is_watching=self._is_watching, name=name)
            agent.tools, self._agents[call_id] = self.tools, agent
        return self._agents[call_id]

    def _effect(self, call: ToolCall) -> str | None:
        return next((each.effect for each in self.tools if each.name == call.name), None)

    def _show_call(self, call: ToolCall) -> None:
        if call.id not in self._shown:
            self._shown.add(call.id)
            line = call_line(call, only_path=self._effect(call) == "write")
            self.screen.say("tool", one_line(line, self._room))

    def _show_progress(self, call: ToolCall, text: str) -> None:
        effect = self._effect(call)
        if effect == "command":  # Its result repeats this.
            self.screen.progress(text)
        elif effect != "write" or not text.startswith("--- "):
            self.screen.say("note", text.removesuffix("\n"))
        elif call.id not in self._asked:
            lines = text.removesuffix("\n").split("\n")[2:]
            self.screen.say("diff", "\n".join(lines[:_DIFF_LINES]))
            if len(lines) > _DIFF_LINES:
                self.screen.say("note", f"[{len(lines) - _DIFF_LINES:,} more lines]")

    def _show_result(self, result: ToolResult) -> None:
        if (call := self.open_calls.pop(result.call_id, None)) is None:
            return
        self._show_call(call)
        say, effect, is_ok = self.screen.say, self._effect(call), result.outcome is Outcome.OK
        kind: Kind = "note" if is_ok else "warning"
        head = _result_head(call.name, result)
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
            say(kind, result_line(call.name, result, self._room))

    @property
    def _room(self) -> int:
        return max(self.screen.columns - 1, 60)


class _Inset:
    """The `Screen` of an inner agent. Its answer is left out, since that is its call's result."""

    def __init__(self, outer: Screen, name: str) -> None:
        self._outer = outer
        self._lead = f"   {one_line(name, 64)} | "
        self._reply: list[str] = []
        self.columns = outer.columns - len(self._lead)

    def stream(self, kind: Literal["answer", "reasoning"], piece: str) -> None:
        if kind == "answer":
            self._reply.append(piece)

    def end(self, how: ReplyEnd) -> None:
        text, self._reply = "".join(self._reply).strip(), []
        if text and how == "aside":
            self.say("note", one_line(text, 300))

    def say(self, kind: Kind, text: str) -> None:
        lines = (self._lead + line for line in text.split("\n"))
        self._outer.say("output" if kind == "diff" else kind, "\n".join(lines))

    def progress(self, piece: str) -> None:
        self._outer.progress(piece)


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def until(deadline: datetime | None) -> str:
    """Such as " until 14:05:00", in local time, and with the date unless it is today's."""
    if deadline is None:
        return ""
    local = deadline.astimezone()
    is_today = local.date() == clock.now().astimezone().date()
    return f" until {local:%H:%M:%S}" if is_today else f" until {local_time(local)}"


def tokens(usage: Usage) -> str:
    least = "" if usage.complete else "at least "
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{least}{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"


def call_line(call: ToolCall, *, only_path: bool = False) -> str:
    """Such as `-> read_file app.py, offset: 40`. A text that comes first goes without its name.

    `only_path` is for a write, whose diff will show the rest.
    """
    try:
        arguments = parse_arguments(call.arguments)
    except ValueError:
        return f"-> {call.name} {call.arguments}"
    if only_path and "path" in arguments:
        arguments = {"path": arguments["path"]}
    words: list[str] = []
    for name, value in arguments.items():
        if isinstance(value, str) and value:
            words.append(f"{name}: {value}" if words else value)
        else:
            words.append(f"{name}: {json.dumps(value, ensure_ascii=False)}")
    return f"-> {call.name} {', '.join(words)}"


def result_line(name: str, result: ToolResult, width: int) -> str:
    """Such as `<- add: 3`. A failure may be longer than `width`, so that its cause shows."""
    line = f"{_result_head(name, result)} {result.text.removeprefix('Denied: ') or 'done'}"
    return one_line(line, width if result.outcome is Outcome.OK else 300)


def _result_head(name: str, result: ToolResult) -> str:
    return f"<- {name}:" if result.outcome is Outcome.OK else f"<- {name} {result.outcome}:"


def with_attachments(message: Message) -> str:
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
