"""What the four wires share in writing a request.

`Wire.encode` takes these steps, and a subclass supplies the shapes of its protocol:

  1. The request is adapted. Tools are fitted to the provider, and what the model cannot be made to
     do is asked for in words.
  2. Each message and tool is encoded once, and remembered for as long as it lives. So a round's
     bytes begin with those of the round before, which is what a provider's cache needs.
  3. Rules that span several messages are applied, and the pieces are joined.

From version 5.1, Claude refuses its own reasoning once anything before it has changed. Where the
server cannot be asked to drop such reasoning, each reply records the digest of the request that
it answered, and its reasoning goes back only after the same bytes. That finds every edit,
whatever made it, also after a restart.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, zip_longest
from typing import ClassVar
from urllib.parse import urlsplit

from attrs import evolve

from bareloop.clients.limits import ReplyLimits
from bareloop.clients.models import claude_version, profile_of
from bareloop.clients.presets import Preset
from bareloop.clients.wires.accumulator import BOUND_TO, UNSENT, Accumulator
from bareloop.clients.wires.attachments import (
    Capacity,
    attachments,
    claude_capacity,
    lightened,
    load_of,
    replaced,
)
from bareloop.clients.wires.data import Json, digest, dumps, overlay, present, to_bytes
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_from_response
from bareloop.clients.wires.memory import Encoded, LastRequest, Memo
from bareloop.clients.wires.schemas import FittedTool, fit_tool, rename_keys
from bareloop.clients.wires.settings import ClientSettings
from bareloop.conversation.media import is_text, label, left_out, text_of
from bareloop.conversation.messages import (
    Content,
    File,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    StopReason,
    Text,
    ToolCall,
    ToolResult,
)
from bareloop.conversation.rules import replay
from bareloop.errors import ApiError, ConfigError
from bareloop.protocols import Request, ToolSpec

#: What Gemini takes in place of a signature, on a call that another model made.
SKIP_SIGNATURE = "skip_thought_signature_validator"

_GO_ON = Message(Role.USER, "Go on.")
_STAND_IN = ToolSpec("no_tools", "No tool is available now.", {"type": "object", "properties": {}})
# These change from one round to the next, so they go after the history.
_LATE_FIELDS = ("tool_choice", "toolConfig", "stream", "stream_options")
# `prepare` pauses after this many bytes, with each part counted as 2,000: about 5 ms.
_STEP = 500_000

#: For each tool that has any, the aliases of its properties.
_Aliases = dict[str, dict[str, str]]


class Wire(ABC):
    """One protocol, for one model and its settings. It may serve many conversations at once."""

    _decoder: ClassVar[type[Decoder]]
    _history_field: ClassVar[str] = "messages"
    _capacity = Capacity()
    #: The ids that it takes for another provider's calls.
    _call_ids = r"[a-zA-Z0-9_-]{1,40}"

    def __init__(
        self,
        provider: str,
        preset: Preset,
        model: str,
        settings: ClientSettings,
        base_url: str | None,
    ) -> None:
        self.preset = preset
        self.model = model
        self.settings = settings
        self.profile = profile_of(model, settings.profile)
        self.origin = f"{provider}:{model}"
        if base_url and _place(base_url) != _place(preset.base_url or ""):
            # The address is hashed, because its path may hold a secret.
            self.origin += f"@{digest(_place(base_url))}"
        self._effort = settings.effort_among(self.profile.reasoning)
        self._max_tokens = settings.max_tokens and min(
            settings.max_tokens, self.profile.max_output_tokens or settings.max_tokens
        )
        self._messages: Memo[Encoded] = Memo()
        self._lightened: Memo[tuple[int, Message]] = Memo()
        self._fitted: Memo[FittedTool] = Memo()
        self._aliased: Memo[tuple[_Aliases, Message | None]] = Memo()
        self._specs: Memo[bytes] = Memo()
        self._conversations: Memo[LastRequest] = Memo()
        self._call_requests = _CallRequests()
        self._extra = dict(settings.extra_body)
        extra_tools = self._extra.pop("tools", None) or []
        if not isinstance(extra_tools, list):
            raise ConfigError("extra_body['tools'] must be a list of the provider's own tools")
        self._extra_tools = [to_bytes(each) for each in extra_tools]
        for name in (self._history_field, "stream"):
            if name in self._extra:
                raise ConfigError(f"extra_body cannot set {name!r}; pass it to BareLoop instead")
        self._is_claude = "claude" in model.lower() or "anthropic" in (
            preset.wire,
            self.profile.wire,
        )
        self._checks_prefix = (claude_version(model) or 0) >= 5.1
        if self._is_claude:
            self._capacity = claude_capacity(self.profile, preset)
        self._configure()

    @abstractmethod
    def path(self, request: Request) -> str:
        """What follows the base URL. It starts with a slash, and may have a query."""

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """The key and the user's headers, whose names are in lower case, with the protocol's."""
        return {"content-type": "application/json", **given}

    def decoder(self, request: Request, *, limits: ReplyLimits | None = None) -> Decoder:
        reply = Accumulator(self.origin, f"call_{len(request.messages)}", limits or ReplyLimits())
        for spec in request.tools:
            reply.tools[spec.name] = {new: old for old, new in self._fit(spec).aliases.items()}
        if self._checks_prefix:
            adapted = self._adapted(request)
            last = self._last_request(adapted.messages)
            self._valid_history(adapted, last)
            reply.bound_to = last.prefix
        return self._decoder(reply, self._max_tokens, self._extra)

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
        request = self._adapted(request)
        fields = overlay(self._fields(request), self._extra)
        late = {name: fields.pop(name) for name in _LATE_FIELDS if name in fields}
        pieces = [to_bytes(fields)[:-1] + b"," if fields else b"{"]
        if tools := [*self._tools(request.tools), *self._extra_tools]:
            pieces += b'"tools":[', b",".join(tools), b"],"
        pieces.append(b'"%s":[' % self._history_field.encode())
        last = self._last_request(request.messages)
        history = last.join(self._finished(request, self._valid_history(request, last)))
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
    def _tool(self, spec: ToolSpec) -> Json:
        """`spec` has been through `fit_tool`."""

    @abstractmethod
    def _user(self, parts: Sequence[Part]) -> Encoded: ...

    @abstractmethod
    def _assistant(self, parts: Sequence[Part], own: bool) -> Encoded:
        """`own` says whether the message came from this origin."""

    @abstractmethod
    def _results(self, message: Message, calls: Sequence[ToolCall]) -> Encoded:
        """`calls` are the ones answered, in order, with their ids on the wire."""

    def _takes_id(self, call_id: str, own: bool) -> bool:
        return own or bool(re.fullmatch(self._call_ids, call_id))

    def _refusal(self, part: Image | File) -> str | None:
        """Why this provider cannot take it, if so."""
        return None

    def _document(self, file: File) -> Content:
        """A text document. As plain text, every model can read it."""
        name = f" name={dumps(file.name)}" if file.name else ""
        return Text(f"<document{name}>\n{text_of(file)}\n</document>")

    def _adapt(self, request: Request) -> Request:
        """Ask in another way for what this provider does not take as it is."""
        return request

    def _finished(self, request: Request, history: list[Encoded]) -> list[Encoded]:
        """Add what is no part of the conversation, such as a cache marker."""
        return history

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

    # Adapting a request, and its tools

    def _adapted(self, request: Request) -> Request:
        fitted = [self._fit(spec) for spec in request.tools]
        messages = self._unpaused(request.messages)
        if aliases := {each.spec.name: each.aliases for each in fitted if each.aliases}:
            messages = tuple([self._with_aliases(each, aliases) for each in messages])
        request = evolve(request, messages=messages, tools=tuple([each.spec for each in fitted]))
        if self.profile.forced_calls == "never":
            request = self._call_requests.added_to(request)
        return self._adapt(request)

    def _fit(self, spec: ToolSpec) -> FittedTool:
        known = self._fitted.values.get(id(spec))
        return known or self._fitted.put(spec, fit_tool(spec, for_claude=self._is_claude))

    def _with_aliases(self, message: Message, aliases: _Aliases) -> Message:
        """The message with its calls' arguments under the names that the model is shown."""
        known = self._aliased.values.get(id(message))
        if not known or known[0] != aliases:
            parts = tuple(
                evolve(part, arguments=rename_keys(part.arguments, aliases[part.name]))
                if isinstance(part, ToolCall) and part.name in aliases
                else part
                for part in message.parts
            )
            # A memo that held the message itself would keep it alive.
            changed = None if parts == message.parts else evolve(message, parts=parts)
            known = self._aliased.put(message, (aliases, changed))
        return known[1] or message

    def _tools(self, specs: Sequence[ToolSpec]) -> list[bytes]:
        known, put = self._specs.values, self._specs.put
        return [known.get(id(spec)) or put(spec, to_bytes(self._tool(spec))) for spec in specs]

    # The history

    def _last_request(self, messages: Sequence[Message]) -> LastRequest:
        if not messages:
            return LastRequest()
        known, first = self._conversations, messages[0]
        return known.values.get(id(first)) or known.put(first, LastRequest())

    def _valid_history(self, request: Request, last: LastRequest) -> list[Encoded]:
        history = self._history(request, last)
        if not self._checks_prefix:
            return history
        setup = [to_bytes(request.system or ""), *self._tools(request.tools), *self._extra_tools]
        return last.without_stale_reasoning(b",".join(setup), history)

    def _history(self, request: Request, last: LastRequest) -> list[Encoded]:
        messages = request.messages
        history = last.encode(messages, self._remembered)
        if last.has_load:
            for index, lost in self._capacity.shed([each.load for each in history]).items():
                history[index] = self._lighter(messages[index], lost, history[index].answers)
        return history

    def _lighter(self, message: Message, lost: int, answers: tuple[ToolCall, ...]) -> Encoded:
        """The message without its first `lost` attachments."""
        known = self._lightened.values.get(id(message))
        if not known or known[0] != lost:
            light = lightened(replaced(message, self._sendable), lost)
            known = self._lightened.put(message, (lost, light))
        return self._remembered(known[1], answers, set())

    def _sendable(self, part: Image | File) -> Content:
        if refusal := self._refusal(part):
            return Text(left_out(part, refusal))
        return self._document(part) if isinstance(part, File) and is_text(part) else part

    def _unpaused(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Only its origin can go on from a paused reply. Any other must be asked to."""
        pause = StopReason.PAUSE
        for index in reversed([n for n, m in enumerate(messages, 1) if m.stop_reason is pause]):
            answered = index < len(messages) and messages[index].role is not Role.ASSISTANT
            if messages[index - 1].origin != self.origin and not answered:
                messages = (*messages[:index], _GO_ON, *messages[index:])
        return messages

    def _remembered(
        self, message: Message, answers: tuple[ToolCall, ...], taken: set[str]
    ) -> Encoded:
        known = self._messages.values.get(id(message))
        if known and known.answers == answers and taken.isdisjoint(c.id for c in known.calls):
            return known
        return self._messages.put(message, self._message(message, answers, taken))

    def _message(self, message: Message, answers: tuple[ToolCall, ...], taken: set[str]) -> Encoded:
        """`answers` are the calls just before it, and `taken` the ids of all earlier calls."""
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
                hashes = (digest(f"{n}:{part.id}") for n in count())
                options = chain([part.id] if self._takes_id(part.id, own) else [], hashes)
                call_id = next(each for each in options if each not in taken and each not in calls)
                calls[call_id] = part if call_id == part.id else evolve(part, id=call_id)
        encoded = self._reply(self._replayed(message, calls.values()), own)
        return encoded._replace(calls=tuple(calls.values()))

    def _reply(self, parts: Sequence[Part], own: bool) -> Encoded:
        """An assistant message, and how to send it if its reasoning turns out to be stale."""
        thought = next((p.native for p in parts if isinstance(p, Reasoning) and p.native), None)
        encoded = self._assistant(list(map(_without_digest, parts)), own)
        if not (thought and self._checks_prefix):
            return encoded
        rest = self._assistant([part for part in parts if not isinstance(part, Reasoning)], own)
        return encoded._replace(bound=(thought.get(BOUND_TO, ""), rest.data))

    def _replayed(self, message: Message, calls: Iterable[ToolCall]) -> Sequence[Part]:
        """What may be sent of an assistant message, with `calls` in place of its own."""
        renamed = iter(calls)
        parts = [part for part in replay(message, self.origin) if not _is_unsent(part)]
        return without_trailing_reasoning(
            [next(renamed) if isinstance(p, ToolCall) else p for p in parts]
        )


def declaration(spec: ToolSpec, schema_field: str, schema: Json | None = None) -> Json:
    described = {"description": spec.description} if spec.description.strip() else {}
    return {"name": spec.name, **described, schema_field: schema or spec.parameters}


def media_of(result: ToolResult) -> tuple[list[Image | File], str]:
    """A result's images and files, and a word for them."""
    media = [part for part in result.parts if not isinstance(part, Text)]
    return media, "files" if any(isinstance(part, File) for part in media) else "images"


def image_note(prompt: object = None) -> Text:
    """What a model is shown in place of an image that it made, where that cannot be sent back."""
    subject = f", from the prompt {dumps(prompt)}" if prompt else ""
    return Text(f"[An image was generated and shown to the user{subject}.]")


def _without_digest(part: Part) -> Part:
    if isinstance(part, Reasoning) and part.native and BOUND_TO in part.native:
        return evolve(part, native=present(part.native, BOUND_TO))
    return part


def _is_unsent(part: Part) -> bool:
    return isinstance(part, Opaque) and UNSENT in part.native


def values(*items: Json, opening: bytes = b"") -> Encoded:
    return Encoded(to_bytes(items)[1:-1], opening)


def without_trailing_reasoning(parts: Sequence[Part]) -> Sequence[Part]:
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


def is_forced(request: Request) -> bool:
    return request.tool_choice not in ("auto", "none")


class _CallRequests:
    """Asks in words for a call that the model cannot be forced to make.

    That message keeps its place in later requests, because both the provider's cache and the
    reasoning that answered it are bound to it.
    """

    def __init__(self) -> None:
        self._after: Memo[Message | None] = Memo()

    def added_to(self, request: Request) -> Request:
        given, choice, known = request.messages, request.tool_choice, self._after.values
        if given and is_forced(request):
            tool = (
                f"the tool {choice.name}" if isinstance(choice, ToolSpec) else "one of your tools"
            )
            self._after.put(given[-1], Message(Role.USER, f"Call {tool} now, before you answer."))
            request = evolve(request, tool_choice="auto")
        elif given and id(given[-1]) in known:
            self._after.put(given[-1], None)
        if known.keys().isdisjoint(map(id, given)):
            return request
        messages = []
        for message, following in zip_longest(given, given[1:]):
            messages.append(message)
            stands = following is None or following.role is Role.ASSISTANT
            if stands and (asked := known.get(id(message))):
                messages.append(asked)
        return evolve(request, messages=tuple(messages))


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
