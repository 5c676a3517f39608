"""Questions to the person at the terminal: what they are shown, and what their answer means.

A question comes from the workspace's `Permissions`, while the turn runs, or from a call that has
suspended the turn. Both are put in the same way, in the chat and in one turn.
"""

import json
import os
import re
import unicodedata
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

import trio

from bareloop import BareLoop, Deny, PendingCall, ToolCall, clock
from bareloop.cli.narrator import Kind, Narrator, until
from bareloop.cli.text import terminal_size
from bareloop.conversation.text import literal
from bareloop.conversation.waits import by_urgency

if TYPE_CHECKING:
    from bareloop.integrations.workspace import Question

Answer = bool | Deny | Literal["always"]
#: What to show ahead of a question.
Details = list[tuple[Kind, str]]
#: Shows the details and the question, and gives the line that was typed, or None to be asked again.
Read = Callable[[Details, str], Awaitable[str | None]]

_NOBODY = Deny("nobody is there to answer this.")
_YES = {"y", "yes", "yea", "yeah", "yep", "yup", "ok", "okay", "sure", "approve", "allow"}
_ALWAYS = {"a", "always"}
_MAYBE_YES = re.compile(
    r"(?:y+|ye+[aps]*h?|yup|ya|a|always|all|k|ok(?:ay)?|sure|(?:approv|allow|accept|confirm)\w*"
    r"|go|do|run|fine|good|great|proceed|continue|alright|absolutely|definitely|certainly|lgtm"
    r"|of course|why not|(?:looks|sounds|that's) (?:good|fine|ok|right)"
    r"|np|no (?:problem|worries|objections?)|\d$)(?![\w'])"
)
_MANNERS = {"please", "pls", "thanks"}


class Questions:
    """Puts questions through `read`. Without that nobody is there, and they are denied.

    Only in a `chat` can an answer cover later calls too.
    """

    def __init__(self, narrator: Narrator, read: Read | None, *, chat: bool) -> None:
        self._narrator = narrator
        self._read = read
        self._chat = chat
        self._one_at_a_time = trio.StrictFIFOLock()  # Inner agents work side by side.

    async def approve(self, question: "Question", waiting: PendingCall | None = None) -> Answer:
        """An `Ask` for `Permissions`."""
        if self._read is None:
            return _NOBODY
        call, shown = waiting or question.call, details(question)
        if waiting and waiting.question not in (None, question.text):
            shown.append(("question", str(waiting.question)))
        agent = self._narrator.note_question(call)
        asking = f"Allow {call.name}{f' for {agent}' if agent else ''}{_overflow(shown)}?"
        offers_always = bool(self._chat and question.always and not waiting)
        always = f"a (always allow {question.always}), " if offers_always else ""
        asking += f" y, n, {always}or say why not" if self._chat else " [y/N]"
        if waiting and waiting.until:
            shown.append(("note", f"It waits{until(waiting.until)}, and is then denied."))
        async with self._one_at_a_time:
            while True:
                line, shown = await self._read(shown, literal(asking)), []
                answer = None if line is None else read_answer(line)
                if answer is not None and (answer != "always" or self._chat):
                    return True if answer == "always" and waiting else answer
                if line is not None:
                    told = f"not sure what {line.strip()!r} means; answer y, or start with no"
                    self._narrator.screen.say("warning", told)

    async def attend(self, loop: BareLoop) -> bool:
        """Get a suspended turn's answers, or wait for its first deadline.

        False if neither can happen here, as when a tool waits for a webhook alone.
        """
        pending = by_urgency(loop.pending)
        deadline = pending[0].until
        asking = [call for call in pending if call.kind == "approval" or call.question]
        if not (asking or deadline):
            names = ", ".join(dict.fromkeys(call.name for call in loop.pending))
            self._narrator.screen.say("warning", f"{names} waits for an answer from elsewhere")
            return False
        self._narrator.activity = f"waiting{until(deadline)}"
        with trio.move_on_after(clock.seconds_until(deadline)):
            for call in asking:
                answer = await self._answer(loop, call)
                if not await loop.resolve(call.id, answer, by=os.environ.get("USER", "terminal")):
                    self._narrator.screen.say("warning", "the answer came too late")
            if not asking:
                await clock.sleep_until(deadline)
        self._narrator.activity = "waiting"
        if not clock.seconds_until(deadline):
            self._narrator.screen.say("note", "[the time is up, so the turn goes on]")
        return True

    async def _answer(self, loop: BareLoop, call: PendingCall) -> object:
        if call.kind == "approval":
            return await self.approve(await _question_about(loop, call), call)
        if self._read is None:
            return _NOBODY
        who = " > ".join([*call.agent, call.name])
        shown: Details = [("question", f"{literal(who)} asks:\n{call.question}")]
        asking = literal(f"Your answer{until(call.until)}, or Enter to decline:")
        while (line := await self._read(shown, asking)) is None:
            shown = []
        if self._chat:  # The editor has erased it.
            self._narrator.screen.say("user", f"> {line}")
        return line.strip() or Deny("The user declined to answer.")


def _overflow(shown: Details) -> str:
    """A warning, if the start of the details will have left the screen."""
    columns, rows = terminal_size()
    lines = [line.expandtabs() for _, text in shown for line in text.split("\n")]
    height = sum(len(line) // columns + 1 for line in lines)
    return f" ({height} lines: scroll up)" if height > rows - 4 else ""


async def _question_about(loop: BareLoop, call: PendingCall) -> "Question":
    """The question that `Permissions` would put, which for a write has today's diff."""
    from bareloop.integrations.workspace import Permissions, Question

    found = [Question(call)]

    async def keep(question: Question) -> bool:
        found.append(question)
        return False

    if not call.agent:  # Or else the tool of that name may be another.
        await Permissions(loop.tools, ask=keep, guarded=[call.name]).approve(call)
    return found[-1]


def details(question: "Question") -> Details:
    """The whole of a call, or of its change. Nothing is cut, hidden or able to pose as us."""
    parts: Details = []
    if change := question.change:
        verb = "create" if change.old is None else "change"
        texts = (change.old or "") + change.new
        is_crlf = texts.count("\r\n") == texts.count("\n") > 0  # Then no line differs by it.
        ends = " (CRLF line endings)" * is_crlf
        path = str(change.path).removeprefix(os.getcwd() + os.sep)
        parts.append(("question", literal(f"{question.call.name} wants to {verb} {path}{ends}:")))
        diff = change.diff.replace("\r\n", "\n") if is_crlf else change.diff
        # The first two lines only name the file again.
        parts += [("diff", literal(line, keep="\t")) for line in diff.split("\n")[2:-1]]
    else:
        parts.append(("question", spell_out(question.call)))
    if question.warning:
        parts.append(("warning", literal(question.warning)))
    return parts


def spell_out(call: ToolCall) -> str:
    lines = [f"{call.name} wants to run with:"]
    # The loop asks only about calls whose arguments are an object, or blank.
    for name, value in (json.loads(call.arguments.strip() or "{}") or {}).items():
        if not isinstance(value, str):
            lines.append(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
        elif "\n" in value:
            lines += [f"  {name}:", *(f"  | {line}" for line in value.split("\n"))]
        else:
            lines.append(f"  {name}: {value}")
    return "\n".join(map(literal, lines))


def read_answer(line: str) -> Answer | None:
    """None if it sounds like consent but says more, so that it is best to ask again."""
    words = re.findall(r"[\w'?]+", unicodedata.normalize("NFKC", line).lower())
    plain = " ".join(word for word in words if word not in _MANNERS)
    if plain in _YES:
        return True
    if plain in _ALWAYS:
        return "always"
    if not line.strip() or plain in ("n", "no"):
        return Deny()
    if not plain.strip("?") or _MAYBE_YES.match(plain):
        return None
    return Deny(f"The user said: {line.strip()}")
