"""The chat's slash commands: their names, their help, and completion of them and of `@path`."""

import difflib
import os
import re
from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from bareloop import ConfigError

#: The argument that each may take, and what it does.
_COMMANDS = {
    "/model": ("[NAME]", "show the model, or change it"),
    "/clear": ("", "start a new conversation"),
    "/compact": ("", "summarize the conversation, to make room"),
    "/usage": ("", "count the tokens"),
    "/retry": ("", "go on with a failed or stopped turn"),
    "/rewind": ("[N]", "drop the last N turns, and edit the prompt"),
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
HELP = "\n".join(
    [
        *(f"{f'{name} {takes}':15}{does}" for name, (takes, does) in _COMMANDS.items()),
        *(f"{key:15}{does}" for key, does in _KEYS.items()),
        "What you send during a turn steers it.",
    ]
)


def parse(line: str) -> tuple[str, str]:
    """A line's command and its argument. The command is empty for a prompt."""
    match = re.fullmatch(r"(/[\w?-]*)(?:\s+(.*))?", line.strip(), re.DOTALL)
    if not match:
        return "", line
    name, argument = {"/exit": "/quit"}.get(match[1].lower(), match[1].lower()), match[2] or ""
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


class Completions(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word = document.get_word_before_cursor(WORD=True)
        if word.startswith("@"):
            paths = PathCompleter(expanduser=True).get_completions(Document(word[1:]), event)
            for each in paths:
                slash = "/" if each.display_text.endswith("/") else ""
                yield Completion(each.text.replace(" ", "\\ ") + slash)
        elif word.startswith("/") and word == document.text:
            yield from (
                Completion(name[len(word) :]) for name in _COMMANDS if name.startswith(word)
            )
