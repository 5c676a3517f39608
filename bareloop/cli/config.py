"""Where options come from besides the flags, and which of them wins.

A *layer* is the options that one source gives, by their names in argparse. No file is looked for in
the current folder or the workspace, and a source that happens to lie there is `disarmed`.
"""

import argparse
import difflib
import hashlib
import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from bareloop import ConfigError
from bareloop.cli.options import Parser, add_arguments, add_store_argument
from bareloop.cli.text import warn

Layer = dict[str, Any]

_SWITCHES = ("stream", "guard_mcp")
_LISTS = ("tools", "mcp", "allow_command")
_FOR_ONE_PROVIDER = ("base_url", "api_key_env", "reasoning", "context_window")
_POWERS = ("allow", "allow_command", "tools", "mcp", "api_key_env", "store")
_PASTED = {"\xa0": "a no-break space", "\u201c": "curly quotes", "```": "a Markdown fence"}


def data_folder() -> Path:
    """The user's own folder for chats. It does not depend on an extra, as scripts use it too."""
    base = os.environ.get("XDG_DATA_HOME", "")
    if not os.path.isabs(base):
        usual = {"win32": "AppData/Local", "darwin": "Library/Application Support"}
        base = os.path.join(Path.home(), usual.get(sys.platform, ".local/share"))
    return Path(base, "bareloop")


def data_file(name: str) -> Path:
    """A path in the data folder, which is made private on first use."""
    (folder := data_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / name


def config_file() -> Path | None:
    """Where the user's defaults are, or would be. None without the `cli` extra."""
    try:
        import platformdirs
    except ImportError:
        return None
    folder = platformdirs.user_config_path("bareloop", appauthor=False)
    return folder / "config.toml" if folder.is_absolute() else None


def read_config() -> Layer:
    if (file := config_file()) is None or not os.path.exists(file):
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
    for name in layer.keys() & {"tools", "mcp"}:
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
    for name in config.keys() & {"tools", "mcp"}:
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
