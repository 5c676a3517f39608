"""Which start of a command may be approved once and for all.

Both lists name what is known to be harmless. A shell has too many ways to run a second command,
and too many programs run their arguments, to list those instead.
"""

import re
import shlex

_MAX_CHARS = 20_000  # shlex is slow.

# One program and its arguments: plain words, and quotes within which the shell does nothing.
_SIMPLE = re.compile(r"""(?:[\w@%+=:,./*?~^\[\] \t-]|'[^']*'|"[^"$`\\]*")*+""")

_PREFIX = re.compile(
    r"""
    (?: (?:uv|poetry|pdm|pipenv)\ run\  | npx\  )?
    (?: [\w./-]*/ )?
    (?: python[\d.]*\ -m\  )?
    (?: ls|cat|head|tail|wc|grep|diff|echo|printf|pwd|which|stat|du|sleep|mkdir|touch
      | pytest|unittest|mypy|pyright|black|flake8|pylint|tsc|eslint|prettier|jest|vitest|rspec|ctest
      | (?: (?:npm|pnpm|yarn|bun)\ run
          | git|hg|make|just|cargo|go|npm|pnpm|yarn|bun|pip3?|uv|poetry|ruff|dotnet|mvn|gradlew?|mix
        )
        \ (?! (?:run|exec|x|dlx|tool|config|bisect|submodule|rebase)\b ) [a-z][\w:-]*
    )
    (?= \ | \Z )
    """,
    re.VERBOSE,
)


def words_of(command: object) -> tuple[str, ...]:
    """Empty unless the command is one program with its arguments, and nothing else."""
    if isinstance(command, str) and len(command) <= _MAX_CHARS and _SIMPLE.fullmatch(command):
        words = tuple(shlex.split(command))
        # Quoted or not, bash runs what `printf -v`, `test -v` or `let` is given as an index.
        if not any(re.search(r"\$[({]|`", word.partition("[")[2]) for word in words):
            return words
    return ()


def prefix_of(words: tuple[str, ...]) -> str | None:
    """Such as `git status` or `pytest`. None if only this very command can be approved."""
    found = _PREFIX.match(shlex.join(words))
    return found[0] if found else None
