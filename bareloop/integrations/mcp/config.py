"""The `mcpServers` settings, in the dialects that MCP hosts write. No error quotes a value."""

import itertools
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from attrs import evolve, field, frozen

from bareloop import ConfigError
from bareloop.adapters.processes import URL_PASSWORD, is_secret_name
from bareloop.integrations.mcp.jsonc import read_jsonc

Transport = Literal["stdio", "http", "sse"]

_TRANSPORTS: dict[str, Transport] = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "remote": "http",
    "sse": "sse",
}
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET = 6  # Hiding every "1" and "true" would make a message unreadable.


@frozen(kw_only=True, repr=False)
class ServerConfig:
    name: str
    #: Names the server and its file in messages.
    label: str
    transport: Transport
    command: list[str] = field(factory=list)
    env: dict[str, str] = field(factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(factory=dict)
    included: list[str] | None = None
    excluded: list[str] = field(factory=list)
    secrets: frozenset[str] = frozenset()

    def offers(self, tool: str) -> bool:
        return tool not in self.excluded and (self.included is None or tool in self.included)

    def scrub(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return text


def load_servers(
    config: str | os.PathLike[str] | Mapping[str, Any], variables: bool = True
) -> dict[str, ServerConfig | ConfigError]:
    """Each server that is switched on, or what is wrong with its entry."""
    if isinstance(config, Mapping):
        path, source, project = None, "the MCP settings", Path.cwd()
    elif isinstance(config, str | os.PathLike) and not os.fspath(config).lstrip().startswith("{"):
        path = Path(os.path.expanduser(config)).absolute()
        source, project = str(path), path.parent
        if project.name in (".vscode", ".cursor"):
            project = project.parent
    else:
        raise ConfigError("open_mcp takes the path of a JSON file, or its content as a dict")
    try:
        entries = _entries(read_jsonc(path) if path else config)
    except ConfigError as exc:
        raise ConfigError(f"cannot use {source}: {exc}") from None
    servers: dict[str, ServerConfig | ConfigError] = {}
    for name, entry in entries:
        where = f"the MCP server {name!r} in {source}"
        try:
            reader = _Reader(entry, project, variables)
            if not reader.flag("disabled", False) and reader.flag("enabled", True):
                servers[name] = reader.server(str(name), where)
        except ConfigError as exc:
            servers[name] = ConfigError(f"cannot use {where}: {exc}")
    return servers


def _plain(key: object) -> str:
    """A key without the case and separators that dialects disagree on."""
    return re.sub(r"[-_\s]", "", str(key)).lower()


def _entries(data: object) -> list[tuple[str, Any]]:
    if isinstance(data, Mapping):
        if isinstance(inner := data.get("mcp"), Mapping) and "servers" in inner:
            data = {**inner, "mcpServers": data.get("mcpServers")}
        tables = [data[key] or {} for key in data if _plain(key) in ("mcpservers", "servers")]
        if not tables and all(isinstance(entry, Mapping) for entry in data.values()):
            tables = [data]
        if tables and all(isinstance(table, Mapping) for table in tables):
            entries = [entry for table in tables for entry in table.items()]
            if len(dict(entries)) < len(entries):
                raise ConfigError("a name is under both 'mcpServers' and 'servers'; remove one")
            return [each for each in entries if not str(each[0]).startswith(("//", "_comment"))]
    raise ConfigError('it lists no servers; write {"mcpServers": {"NAME": {"command": "..."}}}')


class _Reader:
    """Reads one server's entry. Keys that it does not know belong to other hosts."""

    def __init__(self, entry: object, project: Path, variables: bool) -> None:
        if not isinstance(entry, Mapping):
            raise ConfigError("it must be an object with a 'command' or a 'url'")
        self._entry = {_plain(key): value for key, value in entry.items() if value is not None}
        self._known = {"workspaceFolder": str(project), "userHome": os.path.expanduser("~")}
        self._variables = variables
        self._expanded: list[str] = []

    def server(self, name: str, label: str) -> ServerConfig:
        command, url = self._text("command"), self._text("url", "serverUrl", "httpUrl")
        stated = self._text("type", "transport", "transportType")
        if stated and _plain(stated) not in _TRANSPORTS:
            raise ConfigError("its 'type' is unknown; use stdio, http or sse")
        if not stated and bool(command) == bool(url):
            raise ConfigError("give either a 'command' to start or a 'url' to connect to")
        transport = _TRANSPORTS[_plain(stated or ("stdio" if command else "http"))]
        config = ServerConfig(
            name=name,
            label=label,
            transport=transport,
            included=self._list("includeTools") if "includetools" in self._entry else None,
            excluded=self._list("excludeTools") + self._list("disabledTools"),
        )
        if transport == "stdio":
            cwd = _home(self._text("cwd")) or None
            config = evolve(config, command=self._command(command), env=self._env(), cwd=cwd)
        else:
            config = evolve(config, url=_checked_url(url), headers=self._headers())
            if not stated and urlsplit(url).path.rstrip("/").endswith("/sse"):
                config = evolve(config, transport="sse")
        maybe = {*self._expanded, *_possible_secrets(config)}
        secrets = (x for x in maybe if len(x) >= _SHORTEST_SECRET and not _is_path(x))
        return evolve(config, secrets=frozenset(secrets))

    def flag(self, key: str, default: bool) -> bool:
        word = str(self._entry.get(key, default)).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ConfigError(f"{key!r} must be true or false")
        return word in ("true", "1")

    def _command(self, command: str) -> list[str]:
        if not command:
            raise ConfigError("a stdio server needs a 'command'")
        words = [command]
        # Some hosts take a whole command line here.
        if " " in command and not _is_path(_home(command)) and not shutil.which(command):
            try:
                words = shlex.split(command)
            except ValueError:
                raise ConfigError("its 'command' has an open quote; use 'args' instead") from None
        return [_home(word) for word in words + self._list("args")]

    def _env(self) -> dict[str, str]:
        if self._entry.get("envfile"):
            raise ConfigError(
                "'envFile' is not read; put the values in 'env', as ${NAME} if secret"
            )
        return {name: _home(value) for name, value in self._table("env").items()}

    def _headers(self) -> dict[str, str]:
        table = self._table("headers")
        headers = {name: value.replace("\xa0", " ").strip() for name, value in table.items()}
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise ConfigError('a header has an invalid name; write {"Name": "value"}')
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(f"the header {name!r} must be one line of ASCII; paste it again")
        return headers

    def _text(self, *keys: str) -> str:
        key = next((key for key in keys if _plain(key) in self._entry), None)
        return self._string(key, self._entry[_plain(key)]).strip() if key else ""

    def _list(self, key: str) -> list[str]:
        values = self._entry.get(_plain(key), [])
        if not isinstance(values, list | tuple):
            raise ConfigError(f'{key!r} must be a list, such as ["one", "two"]')
        return [self._string(f"{key}[{n}]", value) for n, value in enumerate(values)]

    def _table(self, key: str) -> dict[str, str]:
        table = self._entry.get(key) or {}
        if not isinstance(table, Mapping):
            raise ConfigError(f'{key!r} must be an object, such as {{"NAME": "value"}}')
        given = ((str(name).strip(), value) for name, value in table.items() if value is not None)
        return {name: self._string(f"{key}.{name}", value) for name, value in given}

    def _string(self, key: str, value: object) -> str:
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str | os.PathLike) or "\0" in (text := os.fspath(value)):
            raise ConfigError(f"{key!r} must be a string, without NUL characters")
        return _VARIABLE.sub(self._expand, text) if self._variables else text

    def _expand(self, match: re.Match[str]) -> str:
        name, default = match.groups()
        value = self._known.get(name, os.environ.get(name))
        if default is not None:
            value = value or default
        if value is not None:
            self._expanded.append(value)
            return value
        if name.startswith("input:"):
            raise ConfigError(f"only an editor can ask for {match[0]}; use a variable: ${{NAME}}")
        if not name.isidentifier():
            return match[0]
        raise ConfigError(f"the variable {name} is not set; set it, or write ${{{name}:-default}}")


def _home(text: str) -> str:
    return os.path.expanduser(text) if text.partition("/")[0] == "~" else text


def _is_path(text: str) -> bool:
    return "/" in text and os.path.exists(text)


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ConfigError("it needs a 'url' such as https://example.com/mcp")


def _possible_secrets(config: ServerConfig) -> Iterator[str]:
    yield config.url
    yield from config.env.values()
    for value in config.headers.values():
        yield value
        yield value.partition(" ")[2]  # What follows "Bearer".
    for text in config.url, *config.command, *config.env.values():
        for found in URL_PASSWORD.findall(text) + re.findall(r"[?&][^=&?]+=([^&#]+)", text):
            yield from (found, unquote(found))
    yield from re.findall(r"(?<=[^/]/)[^/?#]{16,}", config.url)  # Hosted servers put keys there.
    words = (word for each in config.command for word in re.split("[= ]", each))
    for flag, value in itertools.pairwise(words):
        if flag == "Bearer" or is_secret_name(flag.strip("-:").replace("-", "_")):
            yield value
