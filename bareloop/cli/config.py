"""Where options come from besides the flags: a resumed conversation, and the user's defaults.

A *layer* is the options that one source gives, by their names in argparse. No file is looked for in
the current folder or the workspace, and a source that happens to lie there is `disarmed`.
"""

import argparse
import difflib
import hashlib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import platformdirs

from bareloop import ConfigError, Conversation
from bareloop.cli.options import Parser, add_arguments, add_store_argument
from bareloop.cli.text import warn

Layer = dict[str, Any]

_SWITCHES = ("stream", "guard_mcp", "sandbox")
_LISTS = ("tools", "mcp", "allow_command", "pass_env")
_FOR_ONE_PROVIDER = ("base_url", "api_key_env", "reasoning", "context_window")
_POWERS = ("allow", "allow_command", "sandbox", "pass_env", "tools", "mcp", "api_key_env", "store")
_FILES = ("tools", "mcp")
# What a conversation keeps as it is. Keys and permissions are left out on purpose.
_SAVED = (
    *("model", "system", "max_tokens", "reasoning", "context_window", "max_rounds", "stream"),
    *("sandbox", "command_timeout"),
)
_PASTED = {"\xa0": "a no-break space", "\u201c": "curly quotes", "```": "a Markdown fence"}


def data_folder() -> Path:
    return platformdirs.user_data_path("bareloop", appauthor=False)


def data_file(name: str) -> Path:
    """A path in the data folder, which is made private on first use."""
    (folder := data_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / name


def config_file() -> Path:
    return platformdirs.user_config_path("bareloop", appauthor=False) / "config.toml"


def read_config() -> Layer:
    if not os.path.exists(file := config_file()):
        return {}
    try:
        layer = parse_table(tomllib.loads(text := file.read_text("utf-8-sig")))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not in UTF-8; save it again in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        found = [name for sign, name in _PASTED.items() if sign in text]
        hint = f"; it has {' and '.join(found)}, which may be the cause" if found else ""
        raise ConfigError(f"{file} is not valid TOML: {error}{hint}") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    if "model" not in layer and layer.keys() & {"base_url", "api_key_env"}:
        raise ConfigError(f"{file}: base-url and api-key-env need the model that they are for")
    for name in layer.keys() & _FILES:
        layer[name] = [file.parent / each for each in layer[name]]
    if "store" in layer and "://" not in layer["store"]:
        layer["store"] = str(file.parent / os.path.expanduser(layer["store"]))
    return layer


def parse_table(table: Mapping[str, Any]) -> Layer:
    """A table whose keys are the long flags, checked as the flags are."""
    parser = Parser("bareloop", "")
    parser.exit_on_error = False
    add_arguments(parser)
    add_store_argument(parser)
    known = vars(parser.parse_args([]))
    layer: Layer = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {near[0].replace('_', '-')}?" if near else "see bareloop --help"
            hint = "remove its [heading]" if isinstance(value, dict) else hint
            raise ConfigError(f"there is no option {key!r}; {hint}")
        if name in layer:
            raise ConfigError(f"{key} is given twice")
        if name == "store" and isinstance(value, bool):
            layer["no_store"] = not value
        elif name in _SWITCHES:
            if not isinstance(value, bool):
                raise ConfigError(f"{key} is true or false, without quotes")
            layer[name] = value
        else:
            values = value if name in _LISTS and isinstance(value, list) else [value]
            if not all(type(each) in (str, int) for each in values):
                raise ConfigError(f"{key} takes text in quotes or a whole number, as its flag does")
            flags = [f"--{name.replace('_', '-')}={each}" for each in values]
            try:
                layer[name] = getattr(parser.parse_args(flags), name)
            except argparse.ArgumentError as error:
                raise ConfigError(f"{key}: {error.message}") from None
    return given(layer)


def given(options: Mapping[str, Any]) -> Layer:
    return {name: value for name, value in options.items() if value is not None}


def is_inside(path: Path | str | None, folder: Path | None) -> bool:
    """Whether the path lies in the folder, by its name or by where its links lead."""
    if path is None or folder is None:
        return False
    readings = os.path.abspath, os.path.realpath
    return any(Path(of(path)).is_relative_to(of(folder)) for of in readings)


def digest(file: Path) -> str:
    """Empty for a pipe, which can be read only once, and for a file that cannot be read."""
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""
    except OSError:
        return ""


def disarmed(layer: Layer, source: object) -> Layer:
    """A layer without what grants a permission, runs code or sends a key."""
    powers = _POWERS if layer.get("guard_mcp") else (*_POWERS, "guard_mcp")
    if dropped := [name.replace("_", "-") for name in powers if name in layer]:
        warn(f"ignoring {', '.join(dropped)} in {source}, which is in the workspace; pass flags")
    kept = {name: value for name, value in layer.items() if name not in powers}
    return {**kept, "api_key_env": ""} if "base_url" in layer else kept


def trusted_config(workspace: Path | None, config: Layer) -> Layer:
    """What is left of the user's defaults, given that a model may write in this workspace."""
    if is_inside(config_file(), workspace):
        return disarmed(config, config_file())
    config = dict(config)
    for name in config.keys() & _FILES:
        for each in (exposed := [each for each in config[name] if is_inside(each, workspace)]):
            warn(f"ignoring {each}, which is in the workspace; to use it, pass --{name}")
        config[name] = [each for each in config[name] if each not in exposed]
    return config


def merge(flags: Layer, *defaults: Layer) -> Layer:
    """The first layer to give an option wins, except that no key follows a model elsewhere.

    A layer's address and key are for its own provider, and its key is for its own address.
    """
    model = next((each["model"] for each in (flags, *defaults) if each.get("model")), "")
    layers = [
        {name: value for name, value in each.items() if name not in _FOR_ONE_PROVIDER}
        if provider(each.get("model") or model) != provider(model)
        else each
        for each in defaults
    ]
    merged = {name: value for each in reversed([flags, *layers]) for name, value in each.items()}
    address = public_url(merged.get("base_url"))
    same = [each for each in layers if public_url(each.get("base_url")) == address]
    if same and address:
        merged["base_url"] = same[-1]["base_url"]  # A stored one lacks its password.
    keys = [each["api_key_env"] for each in same if "api_key_env" in each]
    merged["api_key_env"] = max(keys, key=bool, default=None)
    if "base_url" in flags and not merged["api_key_env"]:
        merged["api_key_env"] = None  # The user vouches for the address.
    return {**merged, **flags, "model": model}


def provider(model: str) -> str:
    return model.partition(":")[0].strip()


def public_url(url: str | None) -> str | None:
    """An address without the parts that may hold a secret."""
    if not url:
        return None
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return None
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] == "api-version"])
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()


def store_location(args: argparse.Namespace) -> str:
    """What to give `open_store`."""
    location = args.store or os.environ.get("BARELOOP_STORE")
    if not location:
        config = read_config()
        workspace = getattr(args, "workspace", None) or config.get("workspace")
        location = None if is_inside(config_file(), workspace) else config.get("store")
    if location:
        return os.path.expanduser(location)
    try:
        return str(data_file("sessions.db"))
    except OSError as error:
        raise ConfigError(f"cannot make the data folder ({error}); pass --store") from None


def remembered(options: argparse.Namespace, **more: object) -> dict[str, Any]:
    """The metadata from which `restore` brings these options back."""
    files = {name: list(map(os.path.abspath, getattr(options, name) or ())) for name in _FILES}
    kept = {
        **{name: getattr(options, name) for name in _SAVED},
        **{name: paths for name, paths in files.items() if paths},
        "base_url": public_url(options.base_url),
        "workspace": options.workspace and os.path.abspath(options.workspace),
        "guard_mcp": options.guard_mcp or None,
    }
    return {"bareloop": {"folder": os.getcwd(), "options": given(kept), **more}}


def restore(conversation: Conversation, args: argparse.Namespace, location: str) -> Layer:
    """The options that the conversation had, as far as they can still be trusted."""
    kept = conversation.metadata.get("bareloop")
    if kept is None or args.new_setup:
        return {}
    try:
        allowed = (*_SAVED, *_FILES, "base_url", "workspace", "guard_mcp")
        layer = parse_table({k: v for k, v in kept["options"].items() if k in allowed})
        digests = dict(kept["digests"])
        # Earlier releases kept only the folder of the last run.
        folders = {str(each): kept["folder"] for each in layer.get("mcp", ())}
        layer["mcp_folders"] = folders | kept.get("mcp_folders", {})
    except (ConfigError, AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError("this session's setup is unreadable; pass --new-setup") from None

    named = os.environ.get("BARELOOP_MODEL")
    if named and not kept.get("model_is_chosen"):  # One default gives way to another.
        layer = given(merge({"model": named}, layer))
    layer["model_is_chosen"] = bool(kept.get("model_is_chosen"))
    if args.workspace or args.no_workspace:
        layer.pop("workspace", None)
    if args.tools:
        layer.pop("tools", None)
    if args.mcp:
        layer.pop("mcp", None)
        del layer["mcp_folders"]

    workspace = args.workspace or layer.get("workspace")
    if _may_be_planted(location, workspace):
        layer = disarmed(layer, location)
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
    if "://" in location or is_inside(location, data_folder()):
        return False
    return any(is_inside(location, folder) for folder in (workspace, Path.cwd()))


def _leads_into(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _may_run(file: Path, flag: str, workspace: Path | None, digests: dict[str, str]) -> bool:
    if not file.is_file():
        warn(f"going on without {file}, which is gone")
    elif is_inside(file, workspace) and digest(file) != digests.get(str(file)):
        warn(f"going on without {file}, which has changed in the workspace; --{flag} loads it")
    else:
        return True
    return False
