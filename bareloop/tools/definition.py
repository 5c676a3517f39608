"""`Tool` and `@tool`."""

import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    Self,
    TypedDict,
    Unpack,
    overload,
)

from attrs import evolve, field, frozen

from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.messages import ToolCall
from bareloop.conversation.rules import TOOL_NAME
from bareloop.errors import ConfigError
from bareloop.protocols import ToolSpec
from bareloop.support import require_number
from bareloop.tools import raw_schemas, signatures
from bareloop.tools.context import ToolContext
from bareloop.tools.corrections import Mismatch, Schema, same_json
from bareloop.tools.signatures import Signature
from bareloop.tools.state import ValueSource

# A tool is generic in its whole function, so that a list of different tools is still one of tools.
if TYPE_CHECKING:  # With a default, so that a plain `Tool` is a whole annotation.
    from typing_extensions import TypeVar

    F_co = TypeVar("F_co", covariant=True, default=Any)
else:
    F_co = typing.TypeVar("F_co", covariant=True)
P = typing.ParamSpec("P")
R = typing.TypeVar("R")
S = typing.TypeVar("S")

OnCancel = Literal["wait", "abandon", "shield"]
OnCrash = Literal["interrupt", "retry"]
Effect = Literal["read", "write", "command"]


class ToolOptions(TypedDict, total=False):
    """The keywords that every way of making a tool takes. `Tool` says what they mean."""

    timeout: float | None
    on_cancel: OnCancel
    grace: float
    alone: bool
    strict: bool
    on_crash: OnCrash
    defer: bool
    effect: Effect | None
    result_chars: int | None


@frozen(kw_only=True, eq=False)
class Tool(Generic[F_co]):
    """A function that the model may call. Make one with `@tool` or `Tool.from_schema`.

    `timeout` is the seconds that a call may run; by default there is no limit. `on_cancel` says
    what a cancel or that timeout does to a call that is running:

    - "wait": an async tool is cancelled. A sync one cannot be, so the turn waits for its result.
    - "abandon": a sync tool's thread is left to run on, and its result is dropped.
    - "shield": after a cancel the tool gets `grace` more seconds (10 by default), and is then
      cancelled or abandoned.

    `on_crash` says what becomes of a call that a crash or a deploy cut off: "interrupt" gives it
    an `interrupted` result, and "retry" enters it again with the same `context.key`.

    `effect` declares that the tool only reads ("read"), changes something ("write") or runs a
    command ("command"). `result_chars` lowers `Limits.result_chars` for this tool. With
    `defer=True`, its schema stays out of requests until the model finds it with `find_tools`.

    A tool that runs `alone` starts after the calls before it end, and ends before the next start.
    The option `strict=True` has the provider hold the arguments to the schema, where it can.
    """

    spec: ToolSpec
    #: None for a tool that someone else runs.
    function: Callable[..., Any] | None
    timeout: float | None = None
    on_cancel: OnCancel = "wait"
    grace: float = 10
    alone: bool = False
    on_crash: OnCrash = "interrupt"
    defer: bool = False
    effect: Effect | None = None
    result_chars: int | None = None
    #: Makes the inner agent of one call. Only `agent_tool` sets it.
    make_agent: Callable[[], Any] | None = field(default=None, repr=False)
    #: Whether this is a method that was taken from its class, and so cannot be called yet.
    needs_instance: bool = field(default=False, repr=False)
    _is_classmethod: bool = field(default=False, repr=False)
    _signature: Signature = field(factory=Signature, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not TOOL_NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool: pass name= with 1 to 64 of a-z, A-Z, 0-9, _, -"
            )
        require_number("a tool's timeout", self.timeout, least=0.001, optional=True)
        require_number("a tool's grace", self.grace)
        if self.on_cancel not in typing.get_args(OnCancel):
            raise ConfigError(f"on_cancel is 'wait', 'abandon' or 'shield', not {self.on_cancel!r}")
        if self.on_crash not in typing.get_args(OnCrash):
            raise ConfigError(f"on_crash is 'interrupt' or 'retry', not {self.on_crash!r}")
        if self.effect not in (*typing.get_args(Effect), None):
            raise ConfigError(f"effect is 'read', 'write', 'command' or None, not {self.effect!r}")
        if not isinstance(self.defer, bool):
            raise ConfigError(f"defer is True or False, not {self.defer!r}")
        require_number(
            "a tool's result_chars", self.result_chars, least=1, whole=True, optional=True
        )
        if self.on_cancel == "abandon" and self.is_async:
            raise ConfigError(f"{self.name} is async: it can be cancelled, but not abandoned")
        function: Any = self.function
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if yields and inspect.signature(function).return_annotation is inspect.Signature.empty:
            raise ConfigError(
                f"{self.name} is a generator; return its result, or say that its items are the "
                "result with a hint such as `-> Iterator[str]`"
            )

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        function: Callable[..., Any] | None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool whose function takes the arguments as one dict.

        It may also take a `ToolContext`, and `State` and `Provided` parameters. The arguments are
        checked against `parameters`, a JSON schema. One that is invalid, or cannot be checked, is
        a `ConfigError`. With None as its function, the tool is run by someone else: each valid
        call suspends the turn until it is resolved.
        """
        schema = {"type": "object", **raw_schemas.copy_of(parameters, name)}
        if schema["type"] != "object":
            raise ConfigError(f"the schema of {name} needs type 'object'")
        raw_schemas.reader_for(schema, name)
        if function is not None and not callable(function):
            raise ConfigError(f"the function of {name} is {function!r}; give a function, or None")
        signature = Signature()
        if function is not None:
            signature = signatures.of_raw_function(function, name, _names_of_caller()(function))
        return _make(
            cls, name, description, schema, function=function, signature=signature, **options
        )

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def states(self) -> tuple[type, ...]:
        """The classes that it takes as `State[...]`."""
        return self._signature.classes_from(ValueSource.STATE)

    @property
    def provided(self) -> tuple[type, ...]:
        """The classes that it takes as `Provided[...]`."""
        return self._signature.classes_from(ValueSource.PROVIDED)

    @property
    def is_async(self) -> bool:
        function = signatures.innermost(self.function)
        return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def __call__(self: "Tool[Callable[P, R]]", *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself, as a unit test would."""
        return typing.cast(R, (self.function or _run_elsewhere)(*args, **kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Callable[Concatenate[S, P], R]]", instance: S, owner: type | None = None
    ) -> "Tool[Callable[P, R]]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        if self._is_classmethod:
            instance = owner or type(instance)
        if instance is None or self.function is None or not self.needs_instance:
            return self
        return evolve(
            self, function=types.MethodType(self.function, instance), needs_instance=False
        )

    def bind(self, arguments: dict[str, Any], context: ToolContext | None) -> Callable[[], Any]:
        """The function with the model's arguments filled in.

        States and provided objects are fetched from `context` only when the function is called.
        A `ValueError` says what is wrong with them. Any other exception is a bug in a validator.
        """
        reader = self._signature.reader
        values = reader.read(arguments) if reader else {"arguments": self._checked(arguments)}
        function = self.function or _run_elsewhere
        return functools.partial(self._signature.call, function, values, context)

    def as_read(self, call: ToolCall) -> ToolCall:
        """A valid call, with quoted values such as "3" spelled as the tool will get them."""
        given, reader = parse_arguments(call.arguments), self._signature.reader
        try:
            read = reader.corrected(given) if reader else self._checked(given)
        except Mismatch:  # A pattern that was in time for `bind` ran out of it now.
            read = raw_schemas.reader_for(self.spec.parameters, self.name).corrected(given)
        if same_json(read, given):
            return call
        return evolve(call, arguments=json.dumps(read, ensure_ascii=False))

    def _checked(self, arguments: dict[str, Any]) -> Any:
        return raw_schemas.reader_for(self.spec.parameters, self.name).read(arguments)


class _Decorator(typing.Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[Callable[P, R]]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[Callable[P, R]]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> _Decorator: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | _Decorator:
    """Make a `Tool` of a typed function or method. Its hints and docstring give the schema.

    `name` and `description` replace the function's own. The other options are those of `Tool`.
    A hint that has no JSON form is a `ConfigError`.
    """
    names_for = _names_of_caller()

    def make(function: Any) -> Tool:
        if inspect.ismethod(function) and isinstance(function.__func__, Tool):
            return function.__func__.__get__(function.__self__)  # Under @classmethod, from 3.13.
        is_classmethod = isinstance(function, classmethod)
        if isinstance(function, classmethod | staticmethod):
            function = function.__func__
        if not callable(function):
            raise ConfigError(f"@tool goes on a function, not {function!r}; options go by keyword")
        inner = signatures.innermost(function)
        label = name or getattr(inner, "__name__", type(inner).__name__)
        is_method = is_classmethod or signatures.takes_self(function)
        signature, summary, schema = signatures.of_typed_function(
            function, label, names_for(inner), is_method=is_method
        )
        return _make(
            Tool,
            label,
            summary if description is None else description,
            schema,
            function=function,
            signature=signature,
            needs_instance=is_method,
            is_classmethod=is_classmethod,
            **options,
        )

    return make if function is None else make(function)


def _make(
    cls: type[Tool], name: str, text: str, schema: Schema, *, strict: bool = False, **fields: Any
) -> Tool:
    if not isinstance(strict, bool):
        raise ConfigError(f"strict is True or False, not {strict!r}")
    return cls(spec=ToolSpec(name, text, schema, strict=strict), **fields)


def _names_of_caller() -> Callable[[object], Mapping[str, Any]]:
    """A postponed hint may name a class that is local to where its function was defined."""
    caller = sys._getframe(2)  # noqa: SLF001
    place, names = f"{caller.f_code.co_qualname}.", dict(caller.f_locals)
    return lambda function: names if getattr(function, "__qualname__", "").startswith(place) else {}


def _run_elsewhere(*args: object, **kwargs: object) -> None:
    raise ConfigError("this tool has no function: someone else runs it, and resolves the call")
