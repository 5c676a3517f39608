"""Finding files by name, without secret ones and those that git ignores.

Braces and `.gitignore` need the `workspace` extra. All else works without it.
"""

import fnmatch
import importlib.util
import os
import re
import stat
import subprocess
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import frozen

from bareloop.integrations.workspace.root import Refused, Root, check_cancelled, is_repository
from bareloop.integrations.workspace.text import shown

UNSEARCHED = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
_IGNORED_NOTE = "[What git ignores was skipped; give such a folder as path to look in it.]"
_EXTGLOB = re.compile(r"[@+!?*]\([^()|]*\|")
_MAX_GLOBS = 100
_MAX_RULE_BYTES = 1 << 20


class Walk:
    """The entries at any depth of a folder that match a glob. It follows no links."""

    def __init__(self, root: Root, place: Path, pattern: str) -> None:
        self.place = place
        #: The entries that the model must be told it did not get, by the reason.
        self.left_out = defaultdict[str, list[Path]](list)
        self._root, self._has_ignored = root, False
        self._is_negated = pattern.startswith("!")
        self._globs = [each.removeprefix("./") for each in _expand(pattern.removeprefix("!"))]
        if any(each.startswith(("/", "../")) or _EXTGLOB.search(each) for each in self._globs):
            raise Refused(  # Such a pattern could match nothing, whatever files there are.
                "a pattern is relative to path, and its only wildcards are *, ?, [] and {}"
            )
        forms = [form for glob in self._globs for form in (glob, glob.replace("**/", ""))]
        # Brackets are also tried as they stand, since web projects have names like [id].tsx.
        forms = [x for form in forms for x in (form.replace("[^", "[!"), form.replace("[", "[[]"))]
        either = (fnmatch.translate(start + form) for form in set(forms) for start in ("", "*/"))
        self._pattern = re.compile("|".join(either))

    def _matches(self, entry: str, is_folder: bool) -> bool:
        names_folder = is_folder and any(glob.endswith("/") for glob in self._globs)
        found = self._pattern.match(entry) or (names_folder and self._pattern.match(f"{entry}/"))
        return bool(found) != self._is_negated

    def entries(self) -> Generator[tuple[Path, int], None, None]:
        """Each entry's place in the workspace, and its mode."""
        start = self._root.path / self.place
        rules = {".": _IgnoreRules.down_to(self._root, start)}
        with self._root.open_folder(self.place) as top:
            for parent, folders, files, descriptor in os.fwalk(dir_fd=top):
                here, entered = rules.pop(parent), []
                is_folder = set(folders)
                for name in sorted(folders + files):
                    check_cancelled()
                    entry = f"{parent}/{name}".removeprefix("./")
                    matches = self._matches(entry, name in is_folder)
                    if not (matches or name in is_folder):
                        continue
                    # A search for build/*.o starts among ignored files, as one in build does.
                    named = any(glob.startswith(f"{entry}/") for glob in self._globs)
                    named = named and not self._is_negated
                    if not named and here.ignore(f"{start / entry}{'/' * (name in is_folder)}"):
                        self._has_ignored = True
                        continue
                    if self._root.is_secret(start / entry):
                        self.left_out["Skipped as secret"].append(self.place / entry)
                        continue
                    if name in is_folder and (named or name not in UNSEARCHED):
                        entered.append(name)
                        rules[f"{parent}/{name}"] = here.enter(start / entry, named=named)
                    if matches:
                        with suppress(FileNotFoundError):
                            yield self.place / entry, os.lstat(name, dir_fd=descriptor).st_mode
                folders[:] = entered

    def notes(self, *, has_matches: bool) -> list[str]:
        """The last lines of a search's result."""
        notes = [f"[{why}: {len(x)}, such as {label(x[0])}.]" for why, x in self.left_out.items()]
        if has_matches:
            return notes
        return ["[Nothing matches.]", *notes, *[_IGNORED_NOTE] * self._has_ignored]


def children(root: Root, place: Path) -> Generator[tuple[Path, int], None, None]:
    """Like `Walk.entries`, for all that one folder holds."""
    with root.open_folder(place) as folder:
        for name in sorted(os.listdir(folder)):
            with suppress(FileNotFoundError):
                yield place / name, os.lstat(name, dir_fd=folder).st_mode


def label(place: Path, mode: int = 0) -> str:
    """An entry on one line."""
    line = str(place) + {stat.S_IFDIR: "/", stat.S_IFLNK: "@"}.get(stat.S_IFMT(mode), "")
    return line if line.isprintable() else ascii(line)


def _expand(pattern: str) -> list[str]:
    if not re.search(r"\{[^{}]*(,|\.\.)", pattern):
        return [pattern]
    if importlib.util.find_spec("bracex") is None:
        raise Refused("braces need bareloop's 'workspace' extra; give one pattern at a time")
    import bracex

    try:
        return bracex.expand(pattern, limit=_MAX_GLOBS)
    except (bracex.ExpansionLimitException, RecursionError):
        raise Refused(f"the braces make over {_MAX_GLOBS} patterns; use a wildcard") from None


@frozen
class _IgnoreRules:
    """The ignore files that apply in a folder. Without a `project`, nothing is ignored."""

    project: Root | None
    #: Innermost first: a file's folder, and its verdict on a path below that, if it has one.
    files: tuple[tuple[str, Callable[[str], bool | None]], ...] = ()

    @classmethod
    def down_to(cls, root: Root, start: Path) -> "_IgnoreRules":
        if importlib.util.find_spec("pathspec") is None:
            return cls(None)
        project = root.project()
        rules = cls(project)
        for folder in reversed([start, *start.parents]):
            if folder.is_relative_to(project.path):
                rules = rules.enter(folder, named=folder != project.path)
        return rules

    def enter(self, folder: Path, *, named: bool) -> "_IgnoreRules":
        """The rules inside `folder`.

        If the model has `named` a folder that git ignores, or all of whose content git ignores,
        then it wants to look there, and nothing inside is ignored.
        """
        if self.project is None or (named and self.ignore(f"{folder}/")):
            return _IgnoreRules(None)
        # A repository within another has only its own rules.
        files = self.files
        if is_repository(folder):
            files = ((os.path.join(folder, ""), _verdicts(_personal_rules())),)
        for name in ".git/info/exclude", ".gitignore":
            if os.path.lexists(folder / name):
                with suppress(Refused, OSError):
                    text = shown(self.project.read(str(folder / name), _MAX_RULE_BYTES))
                    files = ((os.path.join(folder, ""), _verdicts(text)), *files)
        rules = _IgnoreRules(self.project, files)
        # Only a rule that ignores everything matches this made-up name.
        return _IgnoreRules(None) if named and rules.ignore(f"{folder}/\1/") else rules

    def ignore(self, path: str) -> bool:
        verdicts = (verdict(path.removeprefix(folder)) for folder, verdict in self.files)
        return next((each for each in verdicts if each is not None), False)


def _personal_rules() -> str:
    """The user's own ignore file, which holds for every repository."""
    path = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    with suppress(OSError, subprocess.SubprocessError):
        asking = ["git", "config", "--global", "--includes", "--path", "core.excludesFile"]
        answer = subprocess.run(asking, capture_output=True, check=True, timeout=5, cwd="/")
        path = os.fsdecode(answer.stdout.rstrip(b"\n"))
    with suppress(Refused, OSError), open(os.path.expanduser(path), "rb") as file:
        return shown(file.read(_MAX_RULE_BYTES))
    return ""


def _verdicts(text: str) -> Callable[[str], bool | None]:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in text.splitlines():
        with suppress(ValueError, re.error):  # Git too passes over a line that makes no sense.
            patterns.extend(GitIgnoreSpec.from_lines([line]).patterns)
    spec = GitIgnoreSpec(patterns)
    return lambda path: spec.check_file(path).include
