"""What the four wires share in writing a request.

A message or tool is encoded once and remembered for as long as it lives, so a late round costs
little more than a join, and its bytes begin with those of the round before.
"""

import hashlib
import itertools
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from attrs import evolve

from bareloop.clients.presets import Preset
from bareloop.clients.wires.data import Json, dumps, overlay, to_bytes
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_from_response
from bareloop.clients.wires.settings import Settings
from bareloop.errors import ApiError, ConfigError
from bareloop.history import replay
from bareloop.messages import Message, Part, Reasoning, Role, StopReason, Text, ToolCall
from bareloop.protocols import Request, ToolSpec
from bareloop.text import MAX_JSON_DEPTH

T = TypeVar("T")

#: What Gemini takes in place of a signature, on a call that another model made.
SKIP_SIGNATURE = "skip_thought_signature_validator"

_GO_ON = Message(Role.USER, "Go on.")
_STAND_IN = ToolSpec("no_tools", "No tool is available now.", {"type": "object", "properties": {}})
# These change from one round to the next, so they go after the history.
_LATE_FIELDS = ("tool_choice", "toolConfig", "stream", "stream_options")


class Encoded(NamedTuple):
    """A message on the wire: JSON values with commas between them, or nothing."""

    data: bytes
    #: If the values are blocks, the start of the message that holds them. Neighbours share it.
    opening: bytes = b""
    #: The ids of server-side calls and results whose other half is not in this message.
    unpaired: frozenset[str] = frozenset()


class _Entry(NamedTuple):
    encoded: Encoded
    answers: tuple[ToolCall, ...]  # The calls before it, on which a tool message depends.
    calls: tuple[ToolCall, ...]
    ids: tuple[str, ...]


class _Memo(Generic[T]):
    """Values by the identity of an object, each forgotten when its object dies."""

    def __init__(self) -> None:
        self.values: dict[int, T] = {}
        self._watches: dict[int, weakref.KeyedRef[int, object]] = {}

    def put(self, owner: object, value: T) -> T:
        self._watches[id(owner)] = weakref.KeyedRef(owner, self._forget, id(owner))
        self.values[id(owner)] = value
        return value

    def _forget(self, watch: "weakref.KeyedRef[int, object]") -> None:
        del self._watches[watch.key], self.values[watch.key]


class Wire(ABC):
    _decoder: ClassVar[type[Decoder]]
    _history_field: ClassVar[str] = "messages"

    def __init__(
        self, provider: str, preset: Preset, model: str, settings: Settings, base_url: str | None
    ) -> None:
        self.preset = preset
        self.model = model
        self.settings = settings
        self.origin = f"{provider}:{model}"
        if base_url and _place(base_url) != _place(preset.base_url or ""):
            self.origin += f"@{_digest(_place(base_url))}"  # Hashed: a path may hold a secret.
        self._messages: _Memo[_Entry] = _Memo()
        # By a conversation's first message: its latest request, and the call ids in that.
        self._latest: _Memo[tuple[list[_Entry], set[str]]] = _Memo()
        self._specs: _Memo[bytes] = _Memo()
        self._extra = dict(settings.extra_body)
        extra_tools = self._extra.pop("tools", None) or []
        if not isinstance(extra_tools, list):
            raise ConfigError("extra_body['tools'] must be a list of the provider's own tools")
        self._extra_tools = [to_bytes(each) for each in extra_tools]
        for name in (self._history_field, "stream"):
            if name in self._extra:
                raise ConfigError(f"extra_body cannot set {name!r}; pass it to BareLoop instead")
        self._configure()

    @abstractmethod
    def path(self, request: Request) -> str:
        """What follows the base URL. It starts with a slash, and may have a query."""

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The key and the user's headers, whose names are in lower case, with the protocol's."""
        return {"content-type": "application/json", **given}

    def decoder(self, request: Request, *, max_depth: int = MAX_JSON_DEPTH) -> Decoder:
        id_stem = f"call_{len(request.messages)}"
        return self._decoder(self.origin, id_stem, max_depth, self.settings.max_tokens)

    def error(self, status: int, headers: Mapping[str, str], text: str) -> ApiError:
        """The error in a response whose status is not a success."""
        if self.preset.silent_overflow and status == 400 and not text.strip():
            text = '{"code": "context_length_exceeded", "message": "no reason given"}'
        return error_from_response(status, headers, text)

    def encode(self, request: Request) -> bytes:
        """The JSON body."""
        request = self._adapt(request)
        fields = overlay(self._fields(request), self._extra)
        late = {name: fields.pop(name) for name in _LATE_FIELDS if name in fields}
        pieces = [to_bytes(fields)[:-1] + b"," if fields else b"{"]
        if tools := [*self._tools(request.tools), *self._extra_tools]:
            pieces += b'"tools":[', b",".join(tools), b"],"
        pieces.append(b'"%s":[' % self._history_field.encode())
        _join(self._history(request), pieces)
        pieces.append(b"]," + to_bytes(late)[1:] if late else b"]}")
        return b"".join(pieces)

    # What each wire supplies

    @abstractmethod
    def _configure(self) -> None:
        """Work out, once, what follows from the model and the settings."""

    @abstractmethod
    def _fields(self, request: Request) -> Json:
        """The body, but for the tools and the history."""

    @abstractmethod
    def _tool(self, spec: ToolSpec) -> Json: ...

    @abstractmethod
    def _user(self, parts: Sequence[Part]) -> Encoded: ...

    @abstractmethod
    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        """`own` says whether the message came from this origin."""

    @abstractmethod
    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        """`calls` are the ones answered, in order, with their ids on the wire."""

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return own or bool(re.fullmatch(r"[a-zA-Z0-9_-]{1,40}", call_id))

    def _adapt(self, request: Request) -> Request:
        return request

    # Tools and history

    def _tools(self, specs: Sequence[ToolSpec]) -> list[bytes]:
        known, put = self._specs.values, self._specs.put
        return [known.get(id(spec)) or put(spec, to_bytes(self._tool(spec))) for spec in specs]

    def _history(self, request: Request) -> list[Encoded]:
        if not (messages := self._arranged(request.messages)):
            return []
        known, first = self._messages.values, messages[0]
        entries, taken = self._latest.values.get(id(first)) or self._latest.put(first, ([], set()))
        if entries != list(map(known.get, map(id, messages[: len(entries)]))):
            entries.clear()
            taken.clear()
        for message in messages[len(entries) :]:
            entry, calls = known.get(id(message)), entries[-1].calls if entries else ()
            if entry is None or entry.answers != calls or not taken.isdisjoint(entry.ids):
                entry = self._messages.put(message, self._entry(message, calls, taken))
            entries.append(entry)
            taken.update(entry.ids)
        return [entry.encoded for entry in entries]

    def _arranged(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Only its origin can go on from a paused reply. Any other must be asked to."""
        pause = StopReason.PAUSE
        for index in reversed([n for n, m in enumerate(messages, 1) if m.stop_reason is pause]):
            answered = index < len(messages) and messages[index].role is not Role.ASSISTANT
            if messages[index - 1].origin != self.origin and not answered:
                messages = [*messages[:index], _GO_ON, *messages[index:]]
        return messages

    def _entry(self, message: Message, answers: tuple[ToolCall, ...], taken: set[str]) -> _Entry:
        if message.role is Role.TOOL:
            if len(message.tool_results) != len(answers):
                raise ConfigError("a tool message must answer each call of the message before it")
            return _Entry(self._results(message, answers), answers, (), ())
        if message.role is Role.USER:
            return _Entry(self._user(message.parts), answers, (), ())
        own = message.origin == self.origin
        calls: dict[str, ToolCall] = {}
        for part in replay(message, self.origin):
            if isinstance(part, ToolCall):
                hashes = (_digest(f"{n}:{part.id}") for n in itertools.count())
                options = itertools.chain([part.id] if self._takes_id(part.id, own) else [], hashes)
                call_id = next(each for each in options if each not in taken and each not in calls)
                calls[call_id] = evolve(part, id=call_id)
        encoded = self._assistant(self._replayed(message, calls.values()), own)
        return _Entry(encoded, answers, tuple(calls.values()), tuple(calls))

    def _replayed(
        self, message: Message, calls: Iterable[ToolCall] | None = None
    ) -> Sequence[Part]:
        """What may be sent of an assistant message, with its calls as they were last encoded."""
        renamed = iter(self._messages.values[id(message)].calls if calls is None else calls)
        parts = replay(message, self.origin)
        return without_loose_ends([next(renamed) if isinstance(p, ToolCall) else p for p in parts])


def declaration(spec: ToolSpec, schema_field: str) -> Json:
    described = {"description": spec.description} if spec.description.strip() else {}
    # OpenAI refuses an object schema without `properties`.
    schema = {"type": "object", "properties": {}, **spec.parameters}
    return {"name": spec.name, **described, schema_field: schema}


def values(*items: Json, opening: bytes = b"") -> Encoded:
    return Encoded(to_bytes(items)[1:-1], opening)


def without_loose_ends(parts: Sequence[Part]) -> Sequence[Part]:
    """Providers refuse reasoning that leads to nothing."""
    blank = [isinstance(part, Text) and not part.text.strip() for part in parts]
    said = [n for n, part in enumerate(parts) if not blank[n] and not isinstance(part, Reasoning)]
    if not said:
        return []
    return [part for n, part in enumerate(parts) if n < said[-1] or not isinstance(part, Reasoning)]


def with_stand_in(request: Request) -> Request:
    """Some hosts of Claude refuse a history with calls in it unless a tool is declared."""
    tool = Role.TOOL
    if request.tools or not any(message.role is tool for message in request.messages):
        return request
    return evolve(request, tools=(_STAND_IN,), tool_choice="none")


def instructed(request: Request) -> str:
    """The system prompt, with the output schema spelt out for a model that is not held to it."""
    instruction = (
        "Give your final answer as one JSON object and nothing else. It must fit this schema:\n"
        + dumps(request.output_schema)
    )
    return f"{request.system}\n\n{instruction}" if request.system else instruction


def _join(history: list[Encoded], pieces: list[bytes]) -> None:
    opened, comma = b"", b""
    for data, opening, _ in history:
        if not data:
            continue
        if opening == opened:
            pieces += comma, data
        else:
            pieces += b"]}," if opened else comma, opening, data
        opened, comma = opening, b","
    if opened:
        pieces.append(b"]}")


def _place(base_url: str) -> str:
    """An address without what may change while the server stays the same, such as its port."""
    url = urlsplit(base_url)
    return f"{url.hostname}{url.path.rstrip('/')}"


def _digest(text: str) -> str:
    """Nine letters or digits, which every provider takes as a call id."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
