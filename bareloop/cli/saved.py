"""Saved conversations: which one is meant, and the setup that it had."""

import argparse
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from bareloop import ConfigError, Conversation, open_store
from bareloop.cli import config
from bareloop.cli.config import Layer
from bareloop.cli.setup import Setup
from bareloop.cli.text import literal, one_line, warn

# Keys and permissions are left out on purpose.
_KEPT = ("model", "system", "max_tokens", "reasoning", "context_window", "max_rounds", "stream")
_FILES = ("tools", "mcp")
_CHOICES = 20


def new_session_id() -> str:
    return f"{datetime.now():%Y%m%d-%H%M}-{os.urandom(3).hex()}"


def title_of(conversation: Conversation) -> str:
    title = conversation.metadata.get("title")
    return one_line(title, 60) if isinstance(title, str) else ""


async def find(args: argparse.Namespace, location: str) -> Conversation | None:
    """What --session, --continue or --resume asks for. Only a --session may be new."""
    wanted, after = args.resume or args.session, None
    async with open_store(location) as store:
        if args.resume == "":
            return _choose([each for each in await store.list(limit=_CHOICES) if each.records])
        while page := await store.list(prefix=wanted or "", after=after, limit=200):
            for after in page:
                is_here = after.records and _folder(after) == os.getcwd()
                if is_here if args.latest else after.session_id == wanted:
                    return after
    if args.latest:
        raise ConfigError("no chat was saved in this folder; --resume lists those of all folders")
    if args.resume:
        raise ConfigError(f"there is no session {wanted!r}; `bareloop sessions` lists them")
    return None


def _folder(conversation: Conversation) -> str:
    """Where the command last ran for this conversation."""
    kept = conversation.metadata.get("bareloop")
    return str(kept.get("folder", "")) if isinstance(kept, dict) else ""


def _choose(choices: list[Conversation]) -> Conversation:
    if not choices:
        raise ConfigError("no chat has been saved yet; start one with: bareloop")
    if not (os.isatty(0) and os.isatty(2)):
        raise ConfigError("--resume needs an id or a terminal; `bareloop sessions` lists the ids")
    for number, each in enumerate(choices, 1):
        when, name = each.updated.astimezone(), literal(each.session_id)
        folder = _folder(each)
        about = title_of(each) + (
            f"  ({literal(folder)})" if folder not in ("", os.getcwd()) else ""
        )
        print(f"{number:3}  {when:%Y-%m-%d %H:%M}  {name}  {about}", file=sys.stderr)
    answers = {each.session_id: each for each in choices}
    answers |= {str(number): each for number, each in enumerate(choices, 1)} | {"": choices[0]}
    while True:
        print("Resume which? [1] ", end="", file=sys.stderr, flush=True)
        if not (line := os.read(0, 4096)):
            raise KeyboardInterrupt
        if chosen := answers.get(line.decode(errors="replace").strip()):
            return chosen


def remembered(setup: Setup) -> dict[str, Any]:
    """The metadata from which `restore` brings this setup back."""
    options = setup.options
    files = {name: list(map(os.path.abspath, getattr(options, name) or ())) for name in _FILES}
    kept = {
        **{name: getattr(options, name) for name in _KEPT},
        **{name: paths for name, paths in files.items() if paths},
        "base_url": config.public_url(options.base_url),
        "workspace": options.workspace and os.path.abspath(options.workspace),
        "guard_mcp": options.guard_mcp or None,
    }
    return {
        "bareloop": {
            "folder": os.getcwd(),
            "options": config.given(kept),
            "model_is_chosen": setup.model_is_chosen,
            "digests": setup.digests,
        }
    }


def restore(conversation: Conversation, args: argparse.Namespace, location: str) -> Layer:
    """The options that the conversation had, as far as they can still be trusted."""
    kept = conversation.metadata.get("bareloop")
    if kept is None or args.new_setup:
        return {}
    try:
        allowed = (*_KEPT, *_FILES, "base_url", "workspace", "guard_mcp")
        layer = config.parse_table({k: v for k, v in kept["options"].items() if k in allowed})
        digests = dict(kept["digests"])
    except (ConfigError, AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError("this session's setup is unreadable; pass --new-setup") from None

    named = os.environ.get("BARELOOP_MODEL")
    if named and not kept.get("model_is_chosen"):  # One default gives way to another.
        layer = config.given(config.merge({"model": named}, layer))
    layer["model_is_chosen"] = bool(kept.get("model_is_chosen"))
    if args.workspace or args.no_workspace:
        layer.pop("workspace", None)
    for name in _FILES:
        if getattr(args, name):
            layer.pop(name, None)

    workspace = args.workspace or layer.get("workspace")
    if _may_be_planted(location, workspace):
        layer = config.disarmed(layer, location)
        near = Path.cwd(), Path(location).parent
        if not any(_leads_into(layer.get("workspace", each), each) for each in near):
            warn(f"ignoring the workspace that {location} names; pass --workspace")
            del layer["workspace"]
    if "workspace" in layer and not layer["workspace"].is_dir():
        raise ConfigError(
            f"this session's workspace {layer['workspace']} is gone; "
            "pass --workspace DIR or --no-workspace"
        )
    for name in layer.keys() & _FILES:
        layer[name] = [each for each in layer[name] if _may_run(each, name, workspace, digests)]
    return layer


def _may_be_planted(location: str, workspace: Path | None) -> bool:
    """Whether the store may have come with a project, rather than from this user."""
    if "://" in location or config.is_inside(location, config.data_folder()):
        return False
    return any(config.is_inside(location, folder) for folder in (workspace, Path.cwd()))


def _leads_into(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _may_run(file: Path, flag: str, workspace: Path | None, digests: dict[str, str]) -> bool:
    if not file.is_file():
        warn(f"going on without {file}, which is gone")
    elif config.is_inside(file, workspace) and config.digest(file) != digests.get(str(file)):
        warn(f"going on without {file}, which has changed in the workspace; --{flag} loads it")
    else:
        return True
    return False
