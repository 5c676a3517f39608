"""What a function takes: its schema, and how a model's arguments become a call."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Unpack, get_args, get_origin

from attrs import evolve, frozen

from bareloop.conversation.waits import Suspend
from bareloop.errors import ConfigError
from bareloop.tools import hints, pydantic_types
from bareloop.tools.context import ToolContext
from bareloop.tools.corrections import JsonReader, Load, Schema
from bareloop.tools.docstrings import parse_docstring
from bareloop.tools.hints import Field, Namespace
from bareloop.tools.pydantic_types import Adapter
from bareloop.tools.schema import Builder
from bareloop.tools.state import ValueSource, check_state_class
from bareloop.tools.to_json import Declared, needs_hint


class Hidden(NamedTuple):
    """A parameter that the model never sees. Without a `source`, it takes the `ToolContext`."""

    name: str
    source: ValueSource | None = None
    cls: type = ToolContext

    def fetch(self, context: Any) -> object:
        if self.source is None:
            return context
        return (
            context.state(self.cls)
            if self.source is ValueSource.STATE
            else context.provided(self.cls)
        )


@frozen(kw_only=True)
class Signature:
    """How to call a tool's function. Without a `reader`, it takes the arguments as one dict."""

    reader: JsonReader | None = None
    #: The parameters that go by position, with their defaults.
    positional: tuple[tuple[str, object], ...] = (("arguments", None),)
    hidden: tuple[Hidden, ...] = ()
    #: The return hint, if the result cannot be written without it.
    returns: Any = None

    def classes_from(self, source: ValueSource) -> tuple[type, ...]:
        return tuple(dict.fromkeys(each.cls for each in self.hidden if each.source is source))

    def call(self, function: Callable[..., Any], values: dict[str, Any], context: Any) -> object:
        keywords = values | {each.name: each.fetch(context) for each in self.hidden}
        args = [keywords.pop(name, default) for name, default in self.positional]
        result = function(*args, **keywords)
        return result if self.returns is None else _declare(result, self.returns)


def _declare(value: object, hint: Any) -> object:
    async def when_done(awaitable: Awaitable[object]) -> object:
        return _declare(await awaitable, hint)

    if value is Suspend or isinstance(value, Suspend):  # It is for the loop, and is no result.
        return value
    return when_done(value) if inspect.isawaitable(value) else Declared(value, hint)


def innermost(function: Any) -> Any:
    """What holds the name and the docstring."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def takes_self(function: Callable[..., Any]) -> bool:
    first = next(iter(_parameters(function)), None)
    return first is not None and (
        first.name == "self" or (first.name == "cls" and first.annotation is first.empty)
    )


def of_raw_function(function: Any, label: str, local_names: Mapping[str, Any]) -> Signature:
    """The arguments go to the first parameter that is not hidden."""
    namespace = _namespace(function, local_names)
    try:
        parameters = _parameters(function)
    except ConfigError:  # A builtin.
        return Signature()
    hidden, positional = [], []
    for each in parameters:
        is_past_arguments = "arguments" in positional
        where = f"{label}.{each.name}"
        if found := _hidden(each.name, _raw_hint(each.annotation, namespace, where), where):
            hidden.append(found)
            if each.kind is each.POSITIONAL_ONLY or not is_past_arguments:
                positional.append(each.name)
        elif not is_past_arguments:
            positional.append("arguments")
    if "arguments" not in positional:
        raise ConfigError(f"{label} needs a parameter for the arguments, which come as one dict")
    return Signature(positional=tuple((name, None) for name in positional), hidden=tuple(hidden))


def of_typed_function(
    function: Any, label: str, local_names: Mapping[str, Any], *, is_method: bool
) -> tuple[Signature, str, Schema]:
    """The signature, the description and the schema."""
    namespace = _namespace(function, local_names)
    parameters = _parameters(function)[is_method:]
    fields: list[Field] = []
    hidden, starred = [], []
    for each in parameters:
        where = f"{label}.{each.name}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            hint = namespace.glance(each.annotation)
            if get_origin(hint) is Unpack and each.kind is each.VAR_KEYWORD:
                fields += hints.fields_of(get_args(hint)[0], namespace.local_names)
            else:
                starred.append(f"{where} is {each.kind.description}")
        elif each.annotation is each.empty:
            raise ConfigError(f"{where} has no type hint; add one, such as `{each.name}: str`")
        elif found := _hidden(each.name, hint := namespace.resolve(each.annotation, where), where):
            hidden.append(found)
        else:
            fields.append(Field(each.name, hint, each.default is each.empty, each.default))
    if starred and not fields:  # Often a decorator that lacks functools.wraps.
        raise ConfigError(f"{starred[0]}; a tool's parameters need names")

    types = {field.name: repr(field.hint) for field in fields}
    description, notes = parse_docstring(_docstring(innermost(function)), types)
    builder = Builder(namespace)
    described = [field._replace(description=notes.get(field.name)) for field in fields]
    reader = builder.finish(builder.record(dict, described, label))
    if hasattr(function, "raw_function"):
        reader = evolve(reader, load=_for_validate_call(reader.load, fields))
    positional = [each for each in parameters if each.kind is each.POSITIONAL_ONLY]
    if _dispatcher(function):  # It chooses by its first argument, which must go by position.
        positional = positional or parameters[:1]
    returns = inspect.signature(function).return_annotation
    returns = namespace.glance(returns) if pydantic_types.in_use() else None
    signature = Signature(
        reader=reader,
        positional=tuple((each.name, each.default) for each in positional),
        hidden=tuple(hidden),
        returns=returns if needs_hint(returns) else None,
    )
    return signature, description, reader.schema


def _for_validate_call(load: Load, fields: list[Field]) -> Load:
    """`pydantic.validate_call` applies aliases and validators again, so it gets what was sent."""
    keys = {
        field.name: Adapter(field.hint, field.default, any_class=True).keys(field.name)
        for field in fields
        if pydantic_types.is_field(field.default) or needs_hint(field.hint)
    }

    def load_as_sent(data: Any) -> object:
        values = {name: value for name, value in load(data).items() if name not in keys}
        return values | {key: data[key] for each in keys.values() for key in each if key in data}

    return load_as_sent


def _dispatcher(function: Any) -> object:
    """The `register` of a function made with `singledispatch` or `singledispatchmethod`."""
    register = getattr(innermost(function), "register", None)
    return register if getattr(register, "__module__", None) == "functools" else None


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that a caller has yet to give."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (ValueError, TypeError) as exc:
        raise ConfigError(f"{exc}; wrap it in a function with type hints") from None
    if inspect.ismethod(_dispatcher(function)):  # A singledispatchmethod shows its bound `self`.
        parameters = [each for each in parameters if each.name not in ("self", "cls")]
    given = function.keywords if isinstance(function, functools.partial) else {}
    return [each for each in parameters if each.name not in given]


def _namespace(function: Any, local_names: Mapping[str, Any]) -> Namespace:
    inner = innermost(function)
    owner = getattr(inner, "__self__", inner)
    cls = owner if isinstance(owner, type) else type(owner)
    nested = {k: v for base in cls.__mro__ for k, v in vars(base).items() if isinstance(v, type)}
    return Namespace.of(inspect.unwrap(inner), {**nested, **local_names})


def _docstring(function: Any) -> str:
    doc = inspect.getdoc(function) or ""
    if inspect.isfunction(method := type(function).__call__) and not isinstance(function, type):
        return f"{doc}\n\n{inspect.cleandoc(method.__doc__ or '')}"
    return doc


def _hidden(name: str, hint: Any, where: str) -> Hidden | None:
    if any(ToolContext in getattr(each, "__mro__", ()) for each in hints.members(hint)):
        return Hidden(name)
    if (source := _source_in(hint)) is None:
        return None
    cls, notes = hints.peel(hint)
    if not any(note is source for note in notes):  # The model would be asked for it.
        raise ConfigError(f"{source.value}[...] must be the whole hint of {where}")
    if cls is Any or not isinstance(cls, type):
        raise ConfigError(f"{where} needs one class, as in {source.value}[MyClass], not {cls!r}")
    if source is ValueSource.STATE:
        check_state_class(cls)
    return Hidden(name, source, cls)


def _source_in(hint: Any) -> ValueSource | None:
    found = [*hints.peel(hint)[1], *map(_source_in, get_args(hint))]
    return next((each for each in found if isinstance(each, ValueSource)), None)


def _raw_hint(annotation: Any, namespace: Namespace, where: str) -> Any:
    """Such a function's hints need not be resolvable, but for those of its hidden parameters."""
    hint = namespace.glance(annotation)
    if hint is Any and str(annotation).endswith(".ToolContext"):
        return ToolContext  # From a module that is imported only for type checkers.
    return namespace.resolve(annotation, where) if _source_in(hint) else hint
