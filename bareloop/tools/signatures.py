"""What a function takes: its schema, and how a model's arguments become a call."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Unpack, get_args, get_origin

from attrs import frozen

from bareloop.errors import ConfigError
from bareloop.tools import hints, models
from bareloop.tools.conform import Schema, conforming
from bareloop.tools.context import ToolContext
from bareloop.tools.docstrings import parse_docstring
from bareloop.tools.hints import Field, Namespace
from bareloop.tools.plain import Declared, needs_hint
from bareloop.tools.schema import Builder
from bareloop.tools.state import Source, check_state_class
from bareloop.tools.values import Load, Mismatch


class Supplied(NamedTuple):
    """A `State[cls]` or `Provided[cls]` parameter."""

    name: str
    source: Source
    cls: type


@frozen(kw_only=True)
class Signature:
    """Without a `load`, the function takes the arguments as one dict."""

    load: Load | None = None
    #: The parameters that go by position, with their defaults.
    positional: tuple[tuple[str, object], ...] = (("arguments", None),)
    contexts: tuple[str, ...] = ()
    supplied: tuple[Supplied, ...] = ()
    #: The return hint, if the result cannot be written without it.
    returns: Any = None

    def classes_from(self, source: Source) -> tuple[type, ...]:
        return tuple(dict.fromkeys(each.cls for each in self.supplied if each.source is source))

    def fill(
        self, function: Callable[..., Any], values: dict[str, Any], context: Any
    ) -> Callable[[], Any]:
        def call() -> object:
            keywords = values | dict.fromkeys(self.contexts, context)
            for name, source, cls in self.supplied:
                keywords[name] = (context.state if source is Source.STATE else context.provided)(
                    cls
                )
            args = [keywords.pop(name, default) for name, default in self.positional]
            result = function(*args, **keywords)
            return result if self.returns is None else _declare(result, self.returns)

        return call


def _declare(value: object, hint: Any) -> object:
    async def when_done(awaitable: Awaitable[object]) -> object:
        return Declared(await awaitable, hint)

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


def of_raw_function(function: Callable[..., Any], local_names: Mapping[str, Any]) -> Signature:
    namespace = _namespace(function, local_names)
    try:
        parameters = _parameters(function)
    except ConfigError:  # A builtin.
        return Signature()
    label = getattr(innermost(function), "__name__", "the function")
    given = function.keywords if isinstance(function, functools.partial) else {}
    contexts, supplied, positional = [], [], []
    takes_arguments = False
    for each in parameters:
        where = f"{label}.{each.name}"
        hint = namespace.glance(each.annotation)
        if each.name in given:
            continue
        if _asks_for_context(each.annotation, namespace):
            contexts.append(each.name)
        elif _source_of(hint, where):
            supplied.append(_supplied(each.name, namespace.resolve(each.annotation, where), where))
        elif not takes_arguments:
            takes_arguments = True
            positional.append("arguments")
            continue
        else:
            continue
        if each.kind is each.POSITIONAL_ONLY or not takes_arguments:
            positional.append(each.name)
    if not takes_arguments:
        raise ConfigError(f"{label} needs a parameter for the arguments, which come as one dict")
    return Signature(
        positional=tuple((name, None) for name in positional),
        contexts=tuple(contexts),
        supplied=tuple(supplied),
    )


def of_typed_function(
    function: Callable[..., Any], label: str, local_names: Mapping[str, Any], *, is_method: bool
) -> tuple[Signature, str, Schema]:
    """The signature, the description and the schema."""
    namespace = _namespace(function, local_names)
    given = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [each for each in _parameters(function)[is_method:] if each.name not in given]
    fields: list[Field] = []
    contexts, supplied, starred = [], [], []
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
        elif _is_context(hint := namespace.resolve(each.annotation, where)):
            contexts.append(each.name)
        elif _source_of(hint, where):
            supplied.append(_supplied(each.name, hint, where))
        else:
            fields.append(Field(each.name, hint, each.default is each.empty, each.default))
    if starred and not fields:  # Often a decorator that lacks functools.wraps.
        raise ConfigError(f"{starred[0]}; a tool's parameters need names")

    types = {field.name: repr(field.hint) for field in fields}
    description, notes = parse_docstring(_docstring(innermost(function)), types)
    builder = Builder(namespace)
    described = [field._replace(description=notes.get(field.name)) for field in fields]
    schema, load = builder.record(dict, described, label)
    schema = builder.finish(schema)
    if hasattr(function, "raw_function"):
        load = _for_validate_call(load, fields, schema)
    returns = inspect.signature(function).return_annotation
    returns = namespace.glance(returns) if models.in_use() else None
    signature = Signature(
        load=load,
        positional=tuple((p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY),
        contexts=tuple(contexts),
        supplied=tuple(supplied),
        returns=returns if needs_hint(returns) else None,
    )
    return signature, description, schema


def _for_validate_call(load: Load, fields: list[Field], schema: Schema) -> Load:
    """`pydantic.validate_call` applies aliases and validators again, so it gets what was sent."""
    keys = {
        field.name: models.Adapter(field.hint, field.default, any_class=True).keys(field.name)
        for field in fields
        if models.is_field(field.default) or needs_hint(field.hint)
    }

    def load_as_sent(data: Any, reading: Any) -> object:
        values = {name: x for name, x in load(data, reading).items() if name not in keys}
        with contextlib.suppress(Mismatch):  # A validator may take more than its schema says.
            data = conforming(schema)(data, reading)
        return values | {key: data[key] for each in keys.values() for key in each if key in data}

    return load_as_sent


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (ValueError, TypeError) as exc:
        raise ConfigError(f"{exc}; wrap it in a function with type hints") from None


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


def _source_of(hint: Any, where: str) -> Source | None:
    if sources := [note for note in hints.peel(hint)[1] if isinstance(note, Source)]:
        return sources[0]
    for inner in get_args(hint):
        if source := _source_of(inner, where):  # The model would be asked for it.
            raise ConfigError(f"{source.value}[...] must be the whole hint of {where}")
    return None


def _supplied(name: str, hint: Any, where: str) -> Supplied:
    cls, notes = hints.peel(hint)
    source = next(note for note in notes if isinstance(note, Source))
    if cls is Any or not isinstance(cls, type):
        raise ConfigError(f"{where} needs one class, as in {source.value}[MyClass], not {cls!r}")
    if source is Source.STATE:
        check_state_class(cls)
    return Supplied(name, source, cls)


def _is_context(hint: Any) -> bool:
    return any(ToolContext in getattr(each, "__mro__", ()) for each in hints.members(hint))


def _asks_for_context(annotation: Any, namespace: Namespace) -> bool:
    hint = namespace.glance(annotation)
    # A module that is imported only for type checkers may hand the class on.
    return _is_context(hint) or (hint is Any and str(annotation).endswith(".ToolContext"))
