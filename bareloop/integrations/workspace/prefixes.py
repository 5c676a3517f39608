"""Which commands an "always" may cover, beyond the very one that the user saw.

A command has a *prefix* only if all of it is known to be harmless: the program, each option, and
each file that it names. "Always" then covers the other commands that have the same prefix. The
tables list what is harmless, because a shell has too many ways to run a second command, and
programs have too many options that delete or run something, to list those instead.
"""

import glob
import itertools
import os
import re
import shlex

from bareloop.integrations.workspace.root import Refused, Root

_MAX_CHARS = 20_000  # shlex is slow.
_MAX_MATCHES = 10_000

# One program and its arguments: plain words, and quotes within which the shell does nothing.
_SIMPLE = re.compile(r"""(?:[\w@%+=:,./*?~^\[\] \t-]|'[^']*'|"[^"$`\\]*")*+""")
# What may come before a program's name.
_LAUNCHER = r"(?:(?:uv|poetry|pdm|pipenv) run |npx )?(?:[\w./-]*/)?(?:python[\d.]* -m )?"

#: Prefixes, and the options that may follow them.
_HARMLESS_OPTIONS = {
    r"ls|cat|head|tail|wc|echo|pwd|which|stat|du|sleep|git status": r"-.*",
    r"hg status": r"-[Amardcuinq]+",
    r"mkdir|touch": r"-p",
    r"grep": r"-[inlcvwoEFHh]+|-[ABC]\d*",  # Not -r, which would read secret files too.
    r"git (?:log|diff|show|blame|ls-files|rev-parse)": (
        r"-[npwL]?\d*|--(?:oneline|graph|all|stat|name-only|name-status|cached|staged|no-color)?"
        r"|--(?:format|pretty|since|author|grep)=.*"
    ),
    r"git (?:add|commit)": r"-[Aamuq]+|--(?:all|message=.*)?",
    r"pytest|unittest": r"-[qvxsk]+|--(?:lf|ff|co|no-header|quiet|verbose|(?:tb|maxfail)=\w+)",
    # These three write files unless an option stops them, so it is part of the prefix.
    r"(?:ruff format|black) --(?:check|diff)|tsc --noEmit": r"-[qv]|--(?:check|diff|quiet|strict)",
    r"ruff format|black|tsc": r"-[qv]|--(?:quiet|strict)",
    r"mypy|pyright|flake8|pylint|eslint|ruff check|prettier": (
        r"-[qv]|--(?:check|diff|strict|quiet)"
    ),
    r"jest|vitest|rspec|ctest|(?:npm|pnpm|yarn|bun) (?:test|run [a-z][\w:-]*)"
    r"|(?:cargo|go|dotnet) (?:test|build|check|clippy|vet)": (
        r"-[qvt]|-run|--(?:watch|run|release|all|workspace|nocapture|quiet|verbose)?"
    ),
}


def words_of(command: object) -> tuple[str, ...]:
    """Empty unless the command is one program with its arguments, and nothing else."""
    if isinstance(command, str) and len(command) <= _MAX_CHARS and _SIMPLE.fullmatch(command):
        words = tuple(shlex.split(command))
        # Quoted or not, bash runs what `printf -v`, `test -v` or `let` is given as an index.
        is_index = any(re.search(r"\$[({]|`", word.partition("[")[2]) for word in words)
        if not is_index and "\0" not in command:
            return words
    return ()


def prefix_of(words: tuple[str, ...], root: Root) -> str | None:
    """Such as `git status` or `pytest`. None if only this very command can be approved."""
    for prefix, harmless in _HARMLESS_OPTIONS.items():
        if found := re.match(rf"{_LAUNCHER}(?:{prefix})(?= |\Z)", shlex.join(words)):
            named = _expanded(words[found[0].count(" ") + 1 :], root)
            options = (word for word in named or () if word.startswith("-"))
            if named is None or not all(re.fullmatch(harmless, x, re.S) for x in options):
                return None
            return found[0] if all(_is_ordinary(each, root) for each in named) else None
    return None


def names_secret(words: tuple[str, ...], root: Root) -> bool:
    named = _expanded(words[1:], root)
    return named is None or any(map(root.leads_to_secret, named))


def _expanded(words: tuple[str, ...], root: Root) -> list[str] | None:
    """The words, the paths within them, and what their globs match.

    None if that is too much, or if only the shell can tell, as with `~+` and `[[:alpha:]]`.
    """
    named = []
    for word in words:
        if re.search(r"\A~[-+\d]|\[.*\[[:=.]", word):
            return None
        for part in {word, *re.split("[=:@]", word)[1:]}:  # As in --file=PATH and HEAD:PATH.
            part = os.path.expanduser(part)
            matches = glob.iglob(part.replace("[^", "[!"), root_dir=root.path)
            named += [part, *itertools.islice(matches, _MAX_MATCHES)]
            if len(named) > _MAX_MATCHES:
                return None
    return named


def _is_ordinary(path: str, root: Root) -> bool:
    try:
        return not root.write_warning(root.resolve_ordinary(path))
    except Refused:
        return False
