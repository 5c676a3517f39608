"""From JSON data to Python values, with cattrs.

cattrs would make 3 of 3.7, and a list of letters of a string. Our converter takes only data of the
right JSON type, and reports the first problem as a `Mismatch` with its path.

A *target* is what the converter structures data into: a plain hint such as `list[date]`, or a
`Custom` for what needs more than a hint says, such as a record whose fields have been looked up.
A `ValueError` or an `AssertionError` from the user's own code is a validator's refusal. Any other
exception is a bug, and passes through.
"""

import collections
import contextvars
import decimal
import enum
import functools
import numbers
import os
import pathlib
import types
from collections import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, LiteralString, NamedTuple, get_args

import attrs

from bareloop.support import paced
from bareloop.tools.corrections import Load, Mismatch, is_exact, same_json, shown
from bareloop.tools.hints import attributes_of, origin_of
from bareloop.tools.scalars import parse_scalar, scalar_for
from bareloop.tools.to_json import as_plain

if TYPE_CHECKING:
    import cattrs

Hook = Callable[[Any, Any], Any]

#: Hints that are read as another.
SYNONYMS: dict[object, object] = {
    object: Any,
    abc.Hashable: str | int | float | bool | None,
    **dict.fromkeys([numbers.Number, numbers.Real], int | float),
    numbers.Integral: int,
    LiteralString: str,
    os.PathLike: pathlib.Path,
}
#: What is made for each kind of array and of mapping.
ARRAYS: dict[object, Callable[[Any], object]] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys([abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
    abc.Iterator: iter,
}
MAPPINGS: dict[object, Callable[[Any], object]] = {
    **{cls: cls for cls in (collections.OrderedDict, collections.Counter, collections.ChainMap)},
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    collections.defaultdict: functools.partial(collections.defaultdict, None),
}


@attrs.frozen(eq=False, repr=False)
class Custom:
    """A target that brings its own way to load."""

    load: Load


class Slot(NamedTuple):
    """A field of a record. Its `keys` are what the JSON may call it."""

    name: str
    keys: Sequence[str]
    load: Load
    required: bool
    make_default: Callable[[], object] | None = None


def loader(target: Any) -> Load:
    """cattrs is imported, and its hook made, only when the first data comes."""
    if isinstance(target, Custom):
        return target.load
    hook = functools.cache(lambda: _converter().get_structure_hook(target))
    return lambda data: hook()(data, target)


@functools.cache
def _converter() -> "cattrs.BaseConverter":
    import cattrs

    class Converter(cattrs.BaseConverter):
        def get_structure_hook(self, type: Any, cache_result: bool = True) -> Hook:
            # Each tool keeps its own hooks. A cache here would keep every tool alive for ever.
            return super().get_structure_hook(type, cache_result=False)

    converter = Converter()
    for cls in (str, bytes, int, float, type(None), pathlib.Path):  # And their subclasses.
        converter.register_structure_hook(cls, _structure_simple)
    converter.register_structure_hook_func(_is_simple, _structure_simple)
    converter.register_structure_hook_func(
        lambda target: isinstance(target, Custom), lambda data, target: target.load(data)
    )
    converter.register_structure_hook_factory(lambda x: origin_of(x) in ARRAYS, _array_hook)
    converter.register_structure_hook_factory(lambda x: origin_of(x) in MAPPINGS, _mapping_hook)
    return converter


def unexpected(wanted: str, data: object) -> Mismatch:
    return Mismatch(f"expected {wanted}, got {shown(data)}")


def _is_simple(target: Any) -> bool:
    return isinstance(target, type) and scalar_for(target) is not None


def _structure_simple(data: Any, cls: Any) -> object:
    if cls in (bool, type(None)):
        if type(data) is not cls:
            raise unexpected("true or false" if cls is bool else "null", data)
        return data
    if issubclass(cls, int | float):
        return _structure_number(data, cls)
    if not isinstance(data, str):
        raise unexpected("a string", data)
    if cls is str:
        return data
    if (value := parse_scalar(cls, data)) is None:
        example = (scalar := scalar_for(cls)) and scalar.keywords.get("description")
        raise Mismatch(f"{shown(data)} is not a valid {cls.__name__}. {example or ''}".strip())
    return value


def _structure_number(data: Any, cls: type) -> object:
    whole = issubclass(cls, int)
    if type(data) not in (int, float) or (whole and data % 1 != 0):
        raise unexpected("an integer" if whole else "a number", data)
    if whole and type(data) is float and abs(data) >= 2**53:
        if not is_exact(data):
            raise unexpected("an integer, without a point or an exponent", data)
        data = decimal.Decimal(repr(data))
    try:
        return construct(cls, int(data) if whole else data)
    except OverflowError:
        raise Mismatch("it is too large") from None


def is_choice(hint: Any) -> bool:
    return origin_of(hint) is Literal or isinstance(hint, enum.EnumType)


def choices(hint: Any, write: Callable[[Any], Any] = as_plain) -> list[tuple[Any, object]]:
    """The JSON and the value of each member of a `Literal` or an `Enum`."""
    options = list(get_args(hint) or hint)
    if isinstance(hint, type) and issubclass(hint, enum.Flag) and len(options) <= 6:
        for flag in options.copy():
            options += [flag | other for other in options if flag not in other]
        options = list(dict.fromkeys(options))
    return [(write(option), option) for option in options]


def choice(options: list[tuple[Any, object]]) -> Custom:
    def load(data: object) -> object:
        for written, value in options:
            if same_json(written, data):
                return value
        raise unexpected(f"one of {[written for written, _ in options]}", data)

    return Custom(load)


def is_fixed_tuple(hint: Any) -> bool:
    return origin_of(hint) is tuple and ... not in getattr(hint, "__args__", [...])


def _array_hook(hint: Any, converter: "cattrs.BaseConverter") -> Hook:
    from cattrs.cols import list_structure_factory

    args, is_fixed = get_args(hint), is_fixed_tuple(hint)
    # cattrs' hook for a list goes through the items. Those of a tuple each bring their own load.
    loads = [loader(arg) for arg in args] if is_fixed else []
    item = Custom(lambda pair: pair[0](pair[1])) if is_fixed else (*args, Any)[0]
    plain: Any = types.GenericAlias(list, item)
    structure_items = list_structure_factory(plain, converter)

    def structure(data: object, _: object) -> object:
        if not isinstance(data, list):
            raise unexpected("an array", data)
        if is_fixed and len(data) != len(loads):
            raise Mismatch(f"expected {len(loads)} items, got {len(data)}")
        items = _located(structure_items, zip(loads, data, strict=True) if loads else paced(data))
        try:
            return ARRAYS[origin_of(hint)](items)
        except TypeError as exc:  # A list among the items of a set[Any].
            raise Mismatch(str(exc)) from None

    return structure


def key_and_value(mapping: Any) -> tuple[Any, Any]:
    args = get_args(mapping) or (str,)
    if len(args) > 1:
        return args[0], args[1]
    return args[0], int if origin_of(mapping) is collections.Counter else Any


def _mapping_hook(hint: Any, converter: "cattrs.BaseConverter") -> Hook:
    from cattrs.cols import mapping_structure_factory

    plain: Any = types.GenericAlias(dict, key_and_value(hint))
    structure_items: Any = mapping_structure_factory(plain, converter)

    def structure(data: object, _: object) -> object:
        if not isinstance(data, dict):
            raise unexpected("an object", data)
        if len(items := _located(structure_items, data)) < len(data):
            raise Mismatch("two of its keys mean the same")
        return MAPPINGS[origin_of(hint)](items)

    return structure


def _located(hook: Any, data: object) -> Any:
    """cattrs gathers the errors of all items, and notes on each where it arose."""
    try:
        return hook(data)
    except ExceptionGroup as group:
        errors: Any = group.exceptions
    for error in errors:
        if not isinstance(error, Mismatch):
            raise error
    raise errors[0].under(errors[0].__notes__[-1].index)


# What each union has made of each object and array, while the outermost one is at work. Every
# member of a recursive union reads the same children, which would take exponential time.
_tried: contextvars.ContextVar[dict[tuple[int, int], tuple[object, object]] | None]
_tried = contextvars.ContextVar("tried", default=None)


def union(loads: Sequence[Load]) -> Load:
    """The first member that fits."""

    def load(data: object) -> object:
        outer, key = _tried.get(), (id(data), id(loads))
        tried = {} if outer is None else outer
        if key not in tried or not isinstance(data, dict | list):
            token = _tried.set(tried)
            try:
                tried[key] = data, _first_fit(loads, data)  # With the data, so its id stays taken.
            finally:
                _tried.reset(token)
        if isinstance(value := tried[key][1], Mismatch):
            raise value.under()
        return value

    return load


def _first_fit(loads: Sequence[Load], data: object) -> object:
    """The value, or the `Mismatch`."""
    problems = []
    for load in loads:
        try:
            return load(data)
        except Mismatch as problem:
            if problem.path or not problem.problem.startswith("expected null"):
                problems.append(problem)
    if len(problems) == 1:
        return problems[0]
    short = [str(problem) for problem in problems if len(str(problem)) < 500]
    return Mismatch("; or ".join(short) or "it fits none of the choices")


def record(make: Callable[..., object], slots: Sequence[Slot], *, is_open: bool = False) -> Load:
    """An open record also takes fields that have no slot, as they are."""
    names = [slot.keys[0] for slot in slots]
    known = {key for slot in slots for key in slot.keys}

    def load(data: object) -> object:
        if not isinstance(data, dict):
            raise unexpected("an object", data)
        values = {key: value for key, value in data.items() if key not in known}
        if values and not is_open:
            raise Mismatch(f"unknown field {shown(next(iter(values)))}; the fields are {names}")
        if missing := [s.keys[0] for s in slots if s.required and data.keys().isdisjoint(s.keys)]:
            raise Mismatch(f"required fields are missing: {missing}")
        for slot in slots:
            if given := [key for key in slot.keys if key in data]:
                try:
                    values[slot.name] = slot.load(data[given[0]])
                except Mismatch as problem:
                    raise problem.under(given[0]) from None
            elif slot.make_default:
                values[slot.name] = slot.make_default()
        return construct(make, **values)

    return load


def construct(make: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Run the user's validators."""
    try:
        return make(*args, **kwargs)
    except (ValueError, AssertionError) as exc:
        # attrs puts the field and the value after its message.
        message = exc.args[0] if type(exc) is ValueError and exc.args else exc
        raise Mismatch(str(message) or type(exc).__name__) from exc


def assemble(cls: Any, fields: dict[str, object]) -> object:
    """Make an instance with exactly these values, whatever its validators would make of them."""
    if issubclass(cls, tuple | dict):
        return cls(**fields)
    if hasattr(cls, "__pydantic_private__"):
        private = {name: fields.pop(name) for name in cls.__private_attributes__ if name in fields}
        model = cls.model_construct(**fields)
        for name, each in private.items():
            setattr(model, name, each)
        return model
    if list(fields) == attributes_of(cls):
        value = object.__new__(cls)
    elif attrs.has(cls):  # The constructor knows the defaults of the fields that are new.
        given = [x for x in attrs.fields(cls) if x.init and x.name in fields]
        value = cls(**{x.alias: fields[x.name] for x in given})
    else:
        value = cls(**{n: x for n, x in fields.items() if cls.__dataclass_fields__[n].init})
    for name, each in fields.items():
        object.__setattr__(value, name, each)
    return value
