"""A command in bubblewrap: no network, no secrets, and nothing to write but the workspace.

The command sees the machine's files through these layers, of which the deeper path wins:

1. Everything is read-only.
2. All but the system's own folders are empty, except for the tools that are installed there. The
   temporary folders are empty too, and what is written to them is gone when the command ends.
3. The workspace can be written, except for git's own files and the protected paths.
4. Each secret file, store and socket is covered. They are looked for anew for every command.

A mount covers a path only while the folders above it keep their names, so those are mounted too:
a mount point cannot be renamed. A protected path that does not exist is held by an empty folder.
While another command runs, nothing new is mounted from the workspace, since that command could
swap it for a link between our look and the mount. What it has mounted itself, it cannot move.

All that a command starts lives in a process namespace, which ends with its first process. That
process stays in the group that `open_child` ends, so the command gets SIGTERM first, as any does.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from bareloop import ConfigError
from bareloop.adapters.processes import Capture, Child, open_child
from bareloop.integrations.workspace.root import Root, check_cancelled
from bareloop.integrations.workspace.sensitive import (
    GIT_NAMES,
    belongs_to_store,
    controls_git,
    is_git_folder,
    is_git_settings,
)
from bareloop.integrations.workspace.walk import UNSEARCHED
from bareloop.secrets import hide_credentials
from bareloop.stores.files import store_files

_ISOLATION = """
    --unshare-user --unshare-pid --unshare-net --unshare-ipc --cap-drop ALL
    --ro-bind / / --dev /dev --proc /proc --setenv TMPDIR /tmp
"""
_SYSTEM_FOLDERS = re.compile(r"s?bin|lib\w*|usr|etc|opt|nix|gnu|snap|sys|dev|proc")
_TOOLS_AT_HOME = """
    .local/lib .local/share/uv/python .local/share/uv/tools .local/share/pipx .local/share/mise
    .pyenv .nvm .volta .bun .asdf .rbenv .sdkman .rustup .cargo/registry .cargo/git go/pkg
    .m2/repository .config/git/ignore
"""
_SYSTEM_SECRETS = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private"
# The sections of git's settings that it needs without a network. Any other may hold a token.
_LOCAL_GIT_SETTINGS = re.compile(
    r"\s*\[(?:core|extensions|index|init|safe|user|branch|remote|submodule|filter|diff)\b", re.I
)
# Kills the sandbox once our end of its stdin closes, as it does when this process is killed.
# bubblewrap's --die-with-parent would follow the thread that started it, which trio soon retires.
_WATCHDOG = 'exec 3<&0 </dev/null; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'

# The empty folders that stand in for protected paths, and how many commands rely on each.
_placeholders = Counter[Path]()
_placeholders_lock = threading.Lock()


class Sandbox:
    """Starts the commands of one workspace. Making it checks that bubblewrap works here.

    What is shown outside the workspace is settled once, since a command could leave links that
    would make a later look show more.
    """

    def __init__(self, root: Root) -> None:
        self._root = root
        self._program = _working_bubblewrap()
        self._home = home = Path.home().resolve()
        project = root.project().path
        if home.is_relative_to(project):  # A repository of dotfiles must not reveal the home.
            project = root.path
        self._project = project
        self._git_folder = git = _git_folder(project)
        # A worktree's git folder lies two levels inside that of the main repository.
        elsewhere = [x for x in (git, git.parent.parent) if not x.is_relative_to(project)]
        self._surveyed = [project, *filter(is_git_folder, elsewhere)]
        self._shown = {*self._surveyed, *_tool_folders(home)}
        scratch = _existing("/tmp", "/var/tmp", tempfile.gettempdir())
        tops = {x for x in Path("/").iterdir() if os.path.isdir(x) and not x.is_symlink()}
        others = (x for x in tops - self._shown if not _SYSTEM_FOLDERS.fullmatch(x.name))
        private = _existing(home, *others)
        self._emptied = {x for x in scratch | private if not x.is_relative_to(root.path)}
        self._emptied.discard(Path("/"))
        self._read_only = self._emptied - scratch
        self._preparing = trio.Lock()
        self._running = 0
        #: What the survey found when no command was running.
        self._settled: set[Path] = set()

    @asynccontextmanager
    async def start(
        self, words: list[str], env: Mapping[str, str], log: Capture
    ) -> AsyncIterator[Child]:
        with ExitStack() as cleanup:
            async with self._preparing:
                mounts = await trio.to_thread.run_sync(self._mounts, cleanup)
                self._running += 1
            cleanup.callback(self._count_ended)
            lifeline, our_end = os.pipe()
            cleanup.callback(os.close, lifeline)
            cleanup.callback(os.close, our_end)
            bubblewrap = [self._program, *_ISOLATION.split(), *mounts]
            command = ["/bin/sh", "-c", _WATCHDOG, "sandbox", *bubblewrap, "--", *words]
            async with open_child(command, env=env, log=log, cwd="/", stdin=lifeline) as child:
                yield child

    def _count_ended(self) -> None:
        self._running -= 1

    def _mounts(self, cleanup: ExitStack) -> list[str]:
        """bubblewrap's options for the layers, each as the option that goes before its path."""
        folder = self._root.path
        layers: dict[Path, list[str]] = {path: ["--tmpfs"] for path in self._emptied}

        def is_hidden(path: Path) -> bool:
            """Whether an empty folder lies over the path."""
            return next((layers[x] for x in path.parents if x in layers), None) == ["--tmpfs"]

        for path in sorted(self._shown):
            if is_hidden(path) and not path.is_relative_to(folder):
                layers.setdefault(path, ["--ro-bind-try", str(path)])
        if self._home in self._emptied:
            layers[self._home / ".cache"] = ["--tmpfs"]
        layers[folder] = ["--bind", str(folder)]

        is_alone = not self._running
        frozen, covered = self._survey()
        if is_alone:
            self._settled = frozen | covered
        frozen &= self._settled
        for path in sorted({folder / ".git", *self._root.protected}):
            if folder.is_relative_to(path):
                frozen.add(folder)
            elif path.is_relative_to(folder):
                frozen.add(_hold(path, cleanup))
        for path in frozen | (covered & self._settled):
            for parent in path.parents:
                if folder in parent.parents and frozen.isdisjoint(parent.parents):
                    layers[parent] = ["--bind", str(parent)]
        layers |= {path: ["--ro-bind", str(path)] for path in frozen}

        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bareloop-")))
        for path in sorted(covered):
            if not is_hidden(path):
                layers[path] = _cover(path, scratch if path in self._settled else None)
        if (settings := self._home / ".gitconfig").is_file() and is_hidden(settings):
            layers[settings] = _cover(settings, scratch)
        if index := self._index_that_ignores(covered, scratch):
            layers[self._git_folder / "index"] = ["--ro-bind", str(index)]

        words = [word for path in sorted(layers) for word in (*layers[path], str(path))]
        for path in self._read_only | covered:
            if layers.get(path) == ["--tmpfs"]:
                words += ["--remount-ro", str(path)]
        return [*words, "--chdir", str(folder)]

    def _index_that_ignores(self, covered: set[Path], scratch: Path) -> Path | None:
        """A copy of git's index, in which the covered files that git tracks count as unchanged.

        Without it, `git diff` fails on the first such file.
        """
        paths = [x for x in covered if x.is_relative_to(self._project) and not controls_git(x)]
        if not paths:
            return None
        copy = scratch / "index"
        # A command may have written a hook, so git runs none, and can change only the copy.
        git: list[str | Path] = [self._program, *_ISOLATION.split(), "--bind", scratch, scratch]
        git += ["--setenv", "GIT_INDEX_FILE", copy, "--chdir", self._project, "git"]
        git += ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=", "--literal-pathspecs"]
        run = functools.partial(subprocess.run, capture_output=True, check=True, timeout=30)
        with suppress(OSError, subprocess.SubprocessError):
            shutil.copy2(self._git_folder / "index", copy)
            if tracked := run([*git, "ls-files", "-z", "--", *paths]).stdout:
                run([*git, "update-index", "--assume-unchanged", "-z", "--stdin"], input=tracked)
                return copy
        return None

    def _survey(self) -> tuple[set[Path], set[Path]]:
        """The real paths that must be read-only, and those that must be covered."""
        root, frozen = self._root, set[Path]()
        covered: list[str | Path] = [*root.secret_paths, *store_files(), *_sockets()]
        covered += _SYSTEM_SECRETS.split()
        folders = list(self._surveyed)
        while folders:
            check_cancelled()
            try:
                entries = list(os.scandir(folder := folders.pop()))
            except OSError:  # A command could make it readable again.
                covered.append(folder)
                continue
            if is_git := (any(x.name == "HEAD" for x in entries) and is_git_folder(folder)):
                frozen.add(folder)
            for entry in entries:
                if entry.name in GIT_NAMES:
                    frozen.add(Path(entry).resolve())
                if root.is_secret(entry.path):
                    covered.append(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    is_bulk = entry.name in UNSEARCHED - GIT_NAMES
                    if not (is_bulk or (is_git and entry.name == "objects")):
                        folders.append(Path(entry))
                elif not entry.is_symlink() and (
                    not entry.is_file() or belongs_to_store(Path(entry))
                ):
                    covered.append(entry.path)
        frozen = {path for path in _existing(*frozen) if path.is_relative_to(root.path)}
        # These two are made anew, and a shell's history is often a link to /dev/null.
        return frozen, {x for x in _existing(*covered) if x.parts[1:2] not in (("dev",), ("proc",))}


def _working_bubblewrap() -> str:
    if sys.platform != "linux" or (program := shutil.which("bwrap")) is None:
        raise ConfigError(
            "the sandbox needs Linux and the program bwrap; install the package bubblewrap"
        )
    try:
        trial = [program, *_ISOLATION.split(), "--", "/bin/sh", "-c", ":"]
        subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        why = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or error
        raise ConfigError(
            f"the sandbox cannot start ({why}). It needs user namespaces: on Ubuntu, give bwrap an "
            "AppArmor profile that allows them, and in a container, allow them in its settings"
        ) from None
    return os.path.realpath(program)


def _existing(*paths: str | Path) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths if os.path.exists(path)}


def _tool_folders(home: Path) -> Iterator[Path]:
    """Where programs are installed, since the home folder is otherwise hidden."""
    yield from (home / name for name in _TOOLS_AT_HOME.split())
    yield from _existing(sys.prefix, sys.base_prefix)
    for name in filter(os.path.isabs, os.get_exec_path()):
        folder = Path(name)
        is_environment = any((folder.parent / x).exists() for x in ("pyvenv.cfg", "conda-meta"))
        yield from _existing(folder.parent if is_environment else folder)


def _git_folder(project: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that names the folder."""
    git = project / ".git"
    with suppress(OSError, UnicodeError):
        git = project / git.read_text().removeprefix("gitdir:").strip()
    return git.resolve()


def _sockets() -> list[str]:
    """A socket can be reached through a read-only mount, and the network is no part of that."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")
        return [line[line.index(" /") + 1 :] for line in lines if " /" in line]
    return []


def _cover(path: Path, scratch: Path | None) -> list[str]:
    """Without a `scratch` folder, the path is never read."""
    if path.is_dir():
        return ["--tmpfs"]
    if scratch and is_git_settings(path, path.name) and path.is_file():
        # Git does not work without its settings, so it gets a copy without their credentials.
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            copy.write(os.fsencode(_without_credentials(os.fsdecode(path.read_bytes()))))
            return ["--ro-bind", copy.name]
    return ["--ro-bind", os.devnull]  # A device cannot be opened through such a mount.


def _without_credentials(git_settings: str) -> str:
    sections = re.split(r"(?m)^(?=[ \t]*\[)", git_settings.removeprefix("\ufeff"))
    kept = "".join(filter(_LOCAL_GIT_SETTINGS.match, sections))
    # All that comes before the host in an address, where a token may stand without a password.
    return hide_credentials(re.sub(r"(?i)(://|proxy *= *)[^/\s]*@", r"\1", kept))


def _hold(path: Path, cleanup: ExitStack) -> Path:
    """What to make read-only so that `path` stays as it is: itself, or else a placeholder."""

    def release() -> None:
        with _placeholders_lock:
            _placeholders[path] -= 1
            if not _placeholders[path]:
                del _placeholders[path]
                with suppress(OSError):
                    path.rmdir()

    with _placeholders_lock:
        while not path.parent.exists() or path.parent in _placeholders:
            path = path.parent
        if path not in _placeholders:
            if path.exists():
                return path
            try:
                path.mkdir()
            except OSError:  # Then nothing at all may change in the folder above.
                return path.parent
        _placeholders[path] += 1
        cleanup.callback(release)
    return path
