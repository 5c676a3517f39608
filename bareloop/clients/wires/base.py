"""What the four wires share in writing a request.

A message or tool is encoded once and remembered for as long as it lives, so a round's bytes begin
with those of the round before.
"""

import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar
from urllib.parse import urlsplit

from attrs import evolve

from bareloop.clients.limits import ReplyLimits
from bareloop.clients.models import profile_of
from bareloop.clients.presets import Preset
from bareloop.clients.wires.adapting import Orders
from bareloop.clients.wires.attachments import Capacity, attachments, lightened, load_of, replaced
from bareloop.clients.wires.data import Json, dumps, overlay, to_bytes
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_from_response
from bareloop.clients.wires.memory import Encoded, LastRequest, Memo
from bareloop.clients.wires.schemas import parameters_of
from bareloop.clients.wires.settings import Settings
from bareloop.conversation.media import is_text, label, left_out, text_of
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Role,
    StopReason,
    Text,
    ToolCall,
)
from bareloop.conversation.rules import replay
from bareloop.errors import ApiError, ConfigError
from bareloop.protocols import Request, ToolSpec

#: What Gemini takes in place of a signature, on a call that another model made.
SKIP_SIGNATURE = "skip_thought_signature_validator"

_GO_ON = Message(Role.USER, "Go on.")
# These change from one round to the next, so they go after the history.
_LATE_FIELDS = ("tool_choice", "toolConfig", "stream", "stream_options")
# `prepare` pauses after this many bytes, with each part counted as 2,000: about 5 ms.
_STEP = 500_000


class Wire(ABC):
    _decoder: ClassVar[type[Decoder]]
    _history_field: ClassVar[str] = "messages"
    _capacity = Capacity()

    def __init__(
        self, provider: str, preset: Preset, model: str, settings: Settings, base_url: str | None
    ) -> None:
        self.preset = preset
        self.model = model
        self.settings = settings
        self.profile = profile_of(model, settings.profile)
        self.origin = f"{provider}:{model}"
        if base_url and _place(base_url) != _place(preset.base_url or ""):
            self.origin += f"@{_digest(_place(base_url))}"  # Hashed: a path may hold a secret.
        self._effort = settings.effort_among(self.profile.reasoning)
        self._max_tokens = settings.max_tokens and min(
            settings.max_tokens, self.profile.max_output_tokens or settings.max_tokens
        )
        self._messages: Memo[Encoded] = Memo()
        self._lightened: Memo[tuple[int, Message]] = Memo()
        self._specs: Memo[bytes] = Memo()
        self._conversations: Memo[LastRequest] = Memo()
        self._orders = Orders()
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

    def decoder(self, request: Request, *, limits: ReplyLimits | None = None) -> Decoder:
        id_stem = f"call_{len(request.messages)}"
        return self._decoder(self.origin, id_stem, limits or ReplyLimits(), self._max_tokens)

    def error(self, status: int, headers: Mapping[str, str], text: str) -> ApiError:
        """The error in a response whose status is not a success."""
        if self.preset.silent_overflow and status == 400 and not text.strip():
            text = '{"code": "context_length_exceeded", "message": "no reason given"}'
        return error_from_response(status, headers, text)

    def check(self, message: Message) -> None:
        """Raise a `ConfigError` if this prompt holds something that cannot be sent."""
        for part in attachments(message):
            if refusal := self._refusal(part):
                raise ConfigError(
                    f"cannot send {label(part)} to {self.model}: {refusal}; "
                    f"pass {'its bytes' if part.url else 'its text'}, or use another provider"
                )
        if excess := self._capacity.excess(load_of(message)):
            raise ConfigError(f"the prompt is too much for {self.model}: {excess}; split it")

    def prepare(self, request: Request) -> Iterator[None]:
        """Encode a history that is new to this wire, in short steps, so that `encode` is quick."""
        if len(request.messages) - self._last_request(request.messages).length <= 4:
            return
        calls: tuple[ToolCall, ...] = ()
        taken, work = set[str](), 0
        for message in request.messages:
            encoded = self._remembered(message, calls, taken)
            calls = encoded.calls
            taken.update(call.id for call in calls)
            work += len(encoded.data) + 2000 * len(message.parts)
            if work > _STEP:
                work = 0
                yield

    def encode(self, request: Request) -> bytes:
        """The JSON body."""
        if self.profile.forced_calls == "never":
            request = self._orders.added_to(request)
        request = self._adapt(request)
        fields = overlay(self._fields(request), self._extra)
        late = {name: fields.pop(name) for name in _LATE_FIELDS if name in fields}
        pieces = [to_bytes(fields)[:-1] + b"," if fields else b"{"]
        if tools := [*self._tools(request.tools), *self._extra_tools]:
            pieces += b'"tools":[', b",".join(tools), b"],"
        pieces.append(b'"%s":[' % self._history_field.encode())
        last = self._last_request(request.messages)
        history = last.join(self._history(request, last))
        if system := self._system_message(request):
            pieces += system, b"," if history else b""
        pieces += history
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

    def _refusal(self, part: Image | File) -> str | None:
        """Why this provider cannot take it, if so."""
        return None

    def _document(self, file: File) -> Content:
        """A text document. As plain text, every model can read it."""
        name = f" name={dumps(file.name)}" if file.name else ""
        return Text(f"<document{name}>\n{text_of(file)}\n</document>")

    def _adapt(self, request: Request) -> Request:
        return request

    def _arranged(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages

    def _system_message(self, request: Request) -> bytes:
        """For a wire whose system prompt opens the history, and is not one of the fields."""
        return b""

    def _reasons(self, effort: str | None) -> bool:
        """Whether the model is known to think, when it is sent this effort."""
        given = self._extra.get("reasoning")
        given = given.get("effort") if isinstance(given, dict) else None
        effort = given or self._extra.get("reasoning_effort") or effort
        return effort != "none" if effort else bool(self.profile.reasons_by_default)

    def _temperature(self, effort: str | None) -> float | None:
        when = self.profile.temperature
        refused = when == "never" or (when == "without_reasoning" and self._reasons(effort))
        return None if refused else self.settings.temperature

    # Tools and history

    def _tools(self, specs: Sequence[ToolSpec]) -> list[bytes]:
        known, put = self._specs.values, self._specs.put
        return [known.get(id(spec)) or put(spec, to_bytes(self._tool(spec))) for spec in specs]

    def _last_request(self, messages: Sequence[Message]) -> LastRequest:
        if not messages:
            return LastRequest()
        known, first = self._conversations, messages[0]
        return known.values.get(id(first)) or known.put(first, LastRequest())

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        had_pause = last.has_pause
        messages = self._arranged(
            self._unpaused(request.messages) if had_pause else request.messages
        )
        history = last.encode(messages, self._remembered)
        if last.has_pause and not had_pause:
            return self._history(request, last)
        if last.has_load:
            for index, count in self._capacity.shed([each.load for each in history]).items():
                history[index] = self._lighter(messages[index], count, history[index].answers)
        return history

    def _lighter(self, message: Message, count: int, answers: tuple[ToolCall, ...]) -> Encoded:
        known = self._lightened.values.get(id(message))
        if not known or known[0] != count:
            light = lightened(replaced(message, self._sendable), count)
            known = self._lightened.put(message, (count, light))
        return self._remembered(known[1], answers, set())

    def _sendable(self, part: Image | File) -> Content:
        if refusal := self._refusal(part):
            return Text(left_out(part, refusal))
        return self._document(part) if isinstance(part, File) and is_text(part) else part

    def _unpaused(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Only its origin can go on from a paused reply. Any other must be asked to."""
        pause = StopReason.PAUSE
        for index in reversed([n for n, m in enumerate(messages, 1) if m.stop_reason is pause]):
            answered = index < len(messages) and messages[index].role is not Role.ASSISTANT
            if messages[index - 1].origin != self.origin and not answered:
                messages = [*messages[:index], _GO_ON, *messages[index:]]
        return messages

    def _remembered(
        self, message: Message, answers: tuple[ToolCall, ...], taken: set[str]
    ) -> Encoded:
        known = self._messages.values.get(id(message))
        if known and known.answers == answers and taken.isdisjoint(c.id for c in known.calls):
            return known
        return self._messages.put(message, self._message(message, answers, taken))

    def _message(self, message: Message, answers: tuple[ToolCall, ...], taken: set[str]) -> Encoded:
        if message.role is not Role.ASSISTANT:
            message = replaced(message, self._sendable)
            load = load_of(message)
            if message.role is Role.USER:
                return self._user(message.parts)._replace(load=load)
            if len(message.tool_results) != len(answers):
                raise ConfigError("a tool message must answer each call of the message before it")
            return self._results(message, answers)._replace(answers=answers, load=load)
        own = message.origin == self.origin
        calls: dict[str, ToolCall] = {}
        for part in replay(message, self.origin):
            if isinstance(part, ToolCall):
                hashes = (_digest(f"{n}:{part.id}") for n in itertools.count())
                options = itertools.chain([part.id] if self._takes_id(part.id, own) else [], hashes)
                call_id = next(each for each in options if each not in taken and each not in calls)
                calls[call_id] = part if call_id == part.id else evolve(part, id=call_id)
        encoded = self._assistant(self._replayed(message, calls.values()), own)
        return encoded._replace(calls=tuple(calls.values()))

    def _replayed(self, message: Message, calls: Iterable[ToolCall]) -> Sequence[Part]:
        """What may be sent of an assistant message, with `calls` in place of its own."""
        renamed = iter(calls)
        parts = replay(message, self.origin)
        return without_loose_ends([next(renamed) if isinstance(p, ToolCall) else p for p in parts])


def declaration(spec: ToolSpec, schema_field: str, schema: Json | None = None) -> Json:
    described = {"description": spec.description} if spec.description.strip() else {}
    return {"name": spec.name, **described, schema_field: schema or parameters_of(spec)}


def values(*items: Json, opening: bytes = b"") -> Encoded:
    return Encoded(to_bytes(items)[1:-1], opening)


def without_loose_ends(parts: Sequence[Part]) -> Sequence[Part]:
    """Providers refuse reasoning that leads to nothing."""
    blank = [isinstance(part, Text) and not part.text.strip() for part in parts]
    said = [n for n, part in enumerate(parts) if not blank[n] and not isinstance(part, Reasoning)]
    if not said:
        return []
    return [part for n, part in enumerate(parts) if n < said[-1] or not isinstance(part, Reasoning)]


def _place(base_url: str) -> str:
    """An address without what may change while the server stays the same, such as its port."""
    url = urlsplit(base_url)
    return f"{url.hostname}{url.path.rstrip('/')}"


def _digest(text: str) -> str:
    """Nine letters or digits, which every provider takes as a call id."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
