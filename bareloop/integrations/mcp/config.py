"""The `mcpServers` settings, in the dialects that MCP hosts write. No error quotes a value."""

import itertools
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from attrs import evolve, field, frozen

from bareloop import ConfigError, SessionError, SessionErrorKind
from bareloop.adapters.processes import URL_PASSWORD, is_secret_name
from bareloop.conversation.text import shorten
from bareloop.secrets import hide_credentials

Transport = Literal["stdio", "http", "sse"]

MAX_FILE_BYTES = 16 * 1024 * 1024
MAX_JSON5_CHARS = 500_000  # json5 reads about 80,000 characters a second.

_TRANSPORTS: dict[str, Transport] = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "remote": "http",
    "sse": "sse",
}
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}|\$([A-Z_][A-Z0-9_]*)\b")
_ONLY_A_VARIABLE = re.compile(r"(?:Bearer |--[\w-]+=)?\$\w+")
_COMMENT_KEYS = ("//", "_comment")
# Matches every string and comment. Its group has a string in which a backslash is no JSON escape.
_STRAY_BACKSLASH = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\["\\/bfnrtu\n])*+(?:"|(\\))"""
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET = 6  # Hiding every "1" and "true" would make a message unreadable.


@frozen(kw_only=True, repr=False)
class ServerConfig:
    """One server's settings. It has no repr, since they may hold keys."""

    name: str
    #: Names the server and its file in messages.
    label: str
    #: The command that logs in to it.
    login_command: str
    #: "http" falls back to "sse" if the server refuses it.
    transport: Transport
    command: list[str] = field(factory=list)
    env: dict[str, str] = field(factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(factory=dict)
    oauth: dict[str, str] = field(factory=dict)
    included: list[str] | None = None
    excluded: list[str] = field(factory=list)
    secrets: frozenset[str] = frozenset()

    @property
    def can_log_in(self) -> bool:
        """Whether it is an HTTP server whose settings have no credentials of their own."""
        has_header = "authorization" in map(str.lower, self.headers)
        return bool(self.url) and not has_header and "@" not in urlsplit(self.url).netloc

    def offers(self, tool: str) -> bool:
        return tool not in self.excluded and (self.included is None or tool in self.included)

    def scrub(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "[hidden]")
        return hide_credentials(text)

    def error(self, message: str, exit_code: int | None = None) -> SessionError:
        text = shorten(self.scrub(message), 100_000)
        return SessionError(text, kind=SessionErrorKind.PROCESS, exit_code=exit_code)


def load_servers(
    config: str | os.PathLike[str] | Mapping[str, Any], cwd: Path, variables: bool = True
) -> dict[str, ServerConfig | ConfigError]:
    """Each server that is switched on, or what is wrong with its entry."""
    if isinstance(config, Mapping):
        path, source, project = None, "the MCP settings", cwd
    elif isinstance(config, str | os.PathLike) and not os.fspath(config).lstrip().startswith("{"):
        path = Path(os.path.expanduser(config)).absolute()
        source, project = str(path), path.parent
        if project.name in (".vscode", ".cursor"):
            project = project.parent
    else:
        raise ConfigError("open_mcp takes the path of a JSON file, or its content as a dict")
    try:
        entries = _entries(_read_file(path) if path else config)
    except ConfigError as exc:
        raise ConfigError(f"cannot use {source}: {exc}") from None
    servers: dict[str, ServerConfig | ConfigError] = {}
    for name, entry in entries:
        where = f"the MCP server {name!r} in {source}"
        try:
            reader = _EntryReader(entry, project, cwd, variables)
            if not reader.flag("disabled", False) and reader.flag("enabled", True):
                login = shlex.join(["bareloop", "mcp", "login", str(path or "FILE"), str(name)])
                servers[name] = reader.server(str(name), where, login)
        except ConfigError as exc:
            servers[name] = ConfigError(f"cannot use {where}: {exc}")
    return servers


def _read_file(path: Path) -> Any:
    """JSON as editors save it and people type it. An error says where, and quotes nothing."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as exc:
        raise ConfigError(f"cannot read it ({exc.strerror}); check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it has over {MAX_FILE_BYTES:,} bytes; use a smaller file")
    try:
        return _parse(data.decode(json.detect_encoding(data)))
    except ConfigError as exc:
        problem = str(exc)
    except UnicodeDecodeError as exc:
        line = data.count(b"\n", 0, exc.start) + 1
        problem = f"line {line} is not UTF-8 or UTF-16; save the file as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply; check that it is the right file"
    except ValueError as exc:
        place = re.match(r"<string>:(\d+) .* at column (\d+)", str(exc), re.DOTALL)
        where = f" at line {place[1]}, column {place[2]}" if place else ""
        problem = f"it is not JSON{where}; check the commas, braces and straight double quotes"
    raise ConfigError(problem)  # Raised out here, it has no context that holds the text.


def _parse(text: str) -> Any:
    import json5

    # A Markdown fence comes along when the settings are copied from a web page.
    text = re.sub(r"(?m)^```\w*$", "", re.sub(r"\r+\n?", "\n", text).strip("\ufeff\x1a"))
    if not text.strip():
        raise ConfigError('it is empty; start with {"mcpServers": {}}')
    with suppress(json.JSONDecodeError):  # This is a thousand times as fast.
        return json.loads(text, object_pairs_hook=_without_repeats)
    if len(text) > MAX_JSON5_CHARS:
        raise ConfigError("it is not JSON, and too long to have comments; use a smaller file")
    data = json5.loads(text, object_pairs_hook=_without_repeats)
    for found in _STRAY_BACKSLASH.finditer(text):
        if found[1]:  # json5 would drop it from a Windows path.
            line = text.count("\n", 0, found.end()) + 1
            raise ConfigError(f"line {line} has a lone backslash; write each backslash twice")
    return data


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value and not key.startswith(_COMMENT_KEYS):
            raise ConfigError(f"{key!r} is given twice in one object; remove or rename one")
    return result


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
            return [each for each in entries if not str(each[0]).startswith(_COMMENT_KEYS)]
    raise ConfigError('it lists no servers; write {"mcpServers": {"NAME": {"command": "..."}}}')


class _EntryReader:
    """Reads one server's entry. Keys that it does not know belong to other hosts."""

    def __init__(self, entry: object, project: Path, cwd: Path, variables: bool) -> None:
        if not isinstance(entry, Mapping):
            raise ConfigError("it must be an object with a 'command' or a 'url'")
        self._entry = {_plain(key): value for key, value in entry.items() if value is not None}
        self._known = {"workspaceFolder": str(project), "userHome": os.path.expanduser("~")}
        self._cwd = cwd
        self._variables = variables
        self._expanded: list[str] = []

    def server(self, name: str, label: str, login_command: str) -> ServerConfig:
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
            login_command=login_command,
            transport=transport,
            included=self._allowed_tools(),
            excluded=self._list("excludeTools") + self._list("disabledTools"),
        )
        if transport == "stdio":
            cwd = str(self._cwd / _home(self._text("cwd")))
            config = evolve(config, command=self._command(command), env=self._env(), cwd=cwd)
        else:
            config = evolve(
                config, url=_checked_url(url), headers=self._headers(), oauth=self._oauth()
            )
        maybe = {*self._expanded, *_possible_secrets(config)}
        secrets = (x for x in maybe if len(x) >= _SHORTEST_SECRET and not _is_path(x))
        return evolve(config, secrets=frozenset(secrets))

    def flag(self, key: str, default: bool) -> bool:
        word = str(self._entry.get(key, default)).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ConfigError(f"{key!r} must be true or false")
        return word in ("true", "1")

    def _allowed_tools(self) -> list[str] | None:
        keys = [x for x in ("includeTools", "enabledTools", "tools") if _plain(x) in self._entry]
        lists = [names for names in map(self._list, keys) if "*" not in names]
        return [x for x in lists[0] if all(x in other for other in lists)] if lists else None

    def _oauth(self) -> dict[str, str]:
        table = self._entry.get("oauth")
        given = {}
        for key, value in table.items() if isinstance(table, Mapping) else ():
            if _plain(key) in ("issuer", "clientid", "clientsecret", "redirecturi", "scopes"):
                text = " ".join(map(str, value)) if isinstance(value, list) else value
                given[_plain(key)] = self._string(f"oauth.{key}", text)
        return given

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
        if not self._variables:
            return text
        return _VARIABLE.sub(lambda x: self._bare(x, key) if x[3] else self._expand(x), text)

    def _bare(self, match: re.Match[str], key: str) -> str:
        """`$NAME` may also be part of a password, or be meant for a shell that `args` starts."""
        name, env = match[3], self._entry.get("env")
        is_whole = _ONLY_A_VARIABLE.fullmatch(match.string)
        if key.startswith("args") and not is_whole and isinstance(env, Mapping) and name in env:
            return match[0]
        if name in os.environ:
            self._expanded.append(os.environ[name])
            return os.environ[name]
        if is_whole:
            raise ConfigError(f"the variable {name} is not set; set it, or write ${{{name}:-}}")
        return match[0]

    def _expand(self, match: re.Match[str]) -> str:
        name, default, _ = match.groups()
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
    yield config.oauth.get("clientsecret", "")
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
