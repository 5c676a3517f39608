"""The files that a model must not treat like any other: stores, secrets, and git's own.

Each is recognized without being opened. That matters most for a store: when a process closes any
descriptor of a file, it loses every lock that SQLite holds on that file.

Names are compared without regard to case, because macOS opens `.ENV` as `.env`.
"""

import fnmatch
import os
import re
import weakref
from collections.abc import Iterable
from pathlib import Path

from bareloop import ToolContext
from bareloop.stores.files import is_store_file

_STORE_SUFFIX = re.compile(r"-(?:wal|shm|journal|lock)\Z")
GIT_NAMES = frozenset({".git", ".hg", ".gitconfig"})

_SECRET_FILES = """
    .env .env[._-]* *.env .envrc .flaskenv .dev.vars .netrc _netrc .authinfo .pgpass .my.cnf .npmrc
    .pypirc .git-credentials .gitconfig .htpasswd .s3cfg .boto .vault-token .vault_pass* .*_history
    *credentials *credentials.json credentials.toml credentials.*.json secrets.json secrets.toml
    secrets.yml secrets.yaml .secrets client_secret*.json service[-_]account*.json kubeconfig
    secrets.*.json secrets.*.y*ml *.secret auth.json token.json local.settings.json .dockercfg
    .terraformrc .msmtprc mcp.json .mcp.json *mcp[-_]config.json *mcp[-_]settings.json
    claude_desktop_config.json .claude.json ssh_host_*_key deploy[-_]key
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.ppk *.p8 *.p12 *.pfx *.jks *.keystore *.kdbx
    *.tfstate *.tfvars
"""
_SECRET_FILE = re.compile("|".join(map(fnmatch.translate, _SECRET_FILES.split())))
# What editors and people add to the name of a copy.
_COPY_MARKS = re.compile(r"\A#|(?:[~#]|\.(?:bak|backup|old|orig|save|tmp|lock|sw[op]|\d+))+\Z")
_MAX_NAME = 255
_NOT_SECRET = (".example", ".sample", ".template", ".dist", ".pub")
_SECRET_FOLDER = re.compile(
    r"""/(?: \.ssh | \.gnupg | \.aws | \.azure | \.kube | \.password-store | \.secrets | \.mozilla
           | \.docker/config\.json | \.m2/settings\.xml | \.hg/hgrc | huggingface/token
           | \.config/(?: gh | gcloud | git | rclone | op | google-chrome | chromium )
           | \.local/share/keyrings | library/keychains | proc/\d+
         )/""",
    re.VERBOSE,
)

#: The calls that `Permissions` let through in the knowledge that they touch such a file.
consented: weakref.WeakSet[ToolContext] = weakref.WeakSet()


def has_consent(context: ToolContext | None) -> bool:
    """A plain yes from `approve` is not enough, since many callbacks let every read through."""
    return context is not None and (context in consented or context.suspension is not None)


def belongs_to_store(path: Path) -> bool:
    """Whether this real path is a database that may be in use, or one of the files beside it."""
    database = _STORE_SUFFIX.sub("", str(path))
    return is_store_file(path) or (
        any(os.path.isfile(database + suffix) for suffix in ("-lock", "-wal"))
        and os.path.isfile(database)
    )


def looks_secret(path: str) -> bool:
    """Whether programs keep keys or passwords at such an absolute path."""
    folded = path.casefold()
    if _SECRET_FOLDER.search(f"{folded}/"):
        return True
    name = _COPY_MARKS.sub("", folded.rpartition("/")[2][:_MAX_NAME])
    if _SECRET_FILE.match(name) and not name.endswith(_NOT_SECRET):
        return not os.path.isdir(path)  # A virtual environment is often named .env.
    return is_git_settings(path, name)


def is_git_settings(path: str | Path, name: str) -> bool:
    """They are secret because a remote's address may hold a token."""
    return name in ("config", "config.worktree", ".gitconfig") and controls_git(Path(path))


def controls_git(path: Path) -> bool:
    """By name, or else by content, since `.git` can point to a folder of any name."""
    names = map(str.casefold, path.parts)
    return not GIT_NAMES.isdisjoint(names) or any(map(is_git_folder, path.parents))


def is_git_folder(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in ("HEAD", "objects", "refs"))


def is_within(path: str | Path, others: Iterable[Path]) -> bool:
    """Whether an absolute path is one of the others, or lies under one."""
    folded = f"{path}/".casefold()
    return any(folded.startswith(os.path.join(each, "").casefold()) for each in others)
