"""`State[T]` and `Provided[T]`, and how a state is stored.

A result shows the model a view of a value. A stored state is the value itself: every field is
kept, private and excluded ones too, and validators do not run again when it is loaded. A state is
loaded once before it is stored, and is refused unless it came back exactly as it was.
"""

import base64
import collections
import copy
import datetime
import enum
import functools
import json
import math
import types
from collections import abc
from collections.abc import Callable
from typing import Annotated, Any, ForwardRef, Self, TypeAlias, TypeVar, get_args

from bareloop.errors import ConfigError
from bareloop.tools import from_json, hints, pydantic_types
from bareloop.tools.corrections import Load, Mismatch
from bareloop.tools.from_json import Custom, Slot
from bareloop.tools.hints import Namespace, attributes_of, origin_of
from bareloop.tools.scalars import scalar_for

T = TypeVar("T")

MAX_STATE_BYTES = 1_000_000


class ValueSource(enum.Enum):
    """Where the value of a parameter that the model never sees comes from."""

    STATE = "State"
    PROVIDED = "Provided"


#: A tool's parameter that gets the conversation's `T`. Changes are stored with the call's result.
State: TypeAlias = Annotated[T, ValueSource.STATE]
#: A tool's parameter that gets the object of type `T` in `BareLoop(provide=[...])`.
Provided: TypeAlias = Annotated[T, ValueSource.PROVIDED]


def check_state_class(cls: type) -> None:
    """A state starts as `cls()`, which must therefore work and be fit to store."""
    try:
        first = cls()
    except Exception as exc:
        raise ConfigError(
            f"a state starts as {cls.__name__}(), which failed: {exc}; give every field a default"
        ) from exc
    dump_state(first, cls)


def dump_state(value: object, cls: Any = None) -> Any:
    """The JSON data from which `load_state` makes an equal value, or a `ConfigError`.

    A `TypedDict` needs its `cls`, since the value is a plain dict.
    """
    cls = cls if hints.is_typed_dict(cls) else type(value)
    try:
        text = json.dumps(_write(value), ensure_ascii=False, separators=(",", ":"))
        if (size := len(text.encode())) > MAX_STATE_BYTES:
            raise ConfigError(
                f"the state {cls.__name__} is {size:,} bytes of JSON, and may be at most "
                f"{MAX_STATE_BYTES:,}; keep large data elsewhere, and its name in the state"
            )
        _require_same(value, _load_of(cls)(json.loads(text)), cls.__name__)
    except ConfigError:
        raise
    except Exception as exc:
        raise ConfigError(
            f"the state {cls.__name__} cannot be stored: {_cause(exc)}; give each field a value "
            "that has a JSON form, and a hint that names its exact type"
        ) from exc
    return json.loads(text)


def load_state(cls: type[T], data: object) -> T:
    """A new `cls` from what `dump_state` gave, or a `ConfigError`."""
    hint: Any = cls
    try:
        value: T = _load_of(hint)(copy.deepcopy(data))  # A field of type Any would share it.
        return value
    except Exception as exc:
        raise ConfigError(
            f"the stored state {cls.__name__} does not fit its class: {_cause(exc)}; restore the "
            "field as it was, give a new field a default, or rename the class to start afresh"
        ) from exc


def _cause(error: Exception) -> str:
    return "it holds itself, or nests too deeply" if type(error) is RecursionError else str(error)


def _contents(value: Any) -> dict[str, object] | None:
    cls: Any = type(value)
    if (names := attributes_of(cls)) is None:
        return None
    for name in getattr(value, "__dict__", ()):
        if name in names or name.startswith("__"):
            continue
        if not isinstance(getattr(cls, name, None), functools.cached_property):
            raise ValueError(f"the attribute {cls.__name__}.{name} is not declared as a field")
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def _write(value: Any) -> Any:
    if type(value) in (str, int, bool, types.NoneType):
        return value
    if isinstance(value, enum.Enum):
        return _write(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if (fields := _contents(value)) is not None:
        return {name: _write(each) for name, each in fields.items()}
    if isinstance(value, datetime.datetime) and hasattr(value.tzinfo, "key"):
        return f"{value.isoformat()}[{value.tzinfo}]"  # A ZoneInfo, as RFC 9557 writes it.
    if isinstance(value, collections.deque) and value.maxlen is not None:
        return {"maxlen": value.maxlen, "items": _write(list(value))}
    if pydantic_types.package_of(value).startswith("pydantic"):  # Such as an address.
        return str(value)
    if scalar := scalar_for(type(value)):
        return scalar.write(value)
    if isinstance(value, abc.Mapping):
        pairs = [[_write(key), _write(each)] for key, each in value.items()]
        return dict(pairs) if all(isinstance(key, str) for key, _ in pairs) else pairs
    if isinstance(value, abc.Set):
        return sorted(map(_write, value), key=repr)
    if isinstance(value, list | tuple | collections.deque):
        return [_write(item) for item in value]
    raise ValueError(f"a {type(value).__name__} has no JSON form")


def _require_same(old: Any, new: Any, where: str) -> None:
    if type(old) is not type(new):
        raise ValueError(f"{where} is a {type(old).__name__}, but loads as a {type(new).__name__}")
    if old is new or (type(old) in (str, int) and old == new):
        return
    if isinstance(old, collections.defaultdict) and old.default_factory is not new.default_factory:
        raise ValueError(f"{where} would lose its default_factory")
    if (fields := _contents(old)) is not None:
        old, new = fields, _contents(new)
    if isinstance(old, abc.Mapping) and old.keys() == new.keys():
        for key in old:
            _require_same(old[key], new[key], f"{where}.{key}")
    elif isinstance(old, list | tuple | collections.deque) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            _require_same(*pair, f"{where}[{index}]")
    elif old != new and repr(old) != "nan":
        raise ValueError(f"{where} would load as another value")


def _load(hint: Any, owner: Any = None) -> Load:
    return from_json.loader(_target(hint, owner))


_load_of = functools.lru_cache(128)(_load)


def _target(hint: Any, owner: Any = None) -> Any:
    """What cattrs is to load for a hint in the class `owner`. Annotations are left out."""
    hint, _ = hints.peel(hint)
    cls, args = origin_of(hint), get_args(hint)

    if cls is Self or cls in from_json.SYNONYMS:
        return _target(from_json.SYNONYMS.get(cls, owner))
    if cls in _EXACT:
        return Custom(_EXACT[cls])
    if isinstance(cls, type) and issubclass(cls, enum.Flag):
        return Custom(lambda data: cls(_EXACT[int](data)))
    if hint is Any or hint is ...:
        return hint
    if from_json.is_choice(hint):
        return from_json.choice(from_json.choices(hint, _write))
    if cls in hints.UNIONS:
        return Custom(from_json.union([_load(x, owner) for x in sorted(args, key=_breadth)]))
    # These may hold themselves, so they are looked into only when data reaches them.
    if isinstance(hint, str | ForwardRef):
        return _lazy(lambda: _load(Namespace.of(owner, {}).resolve(hint, "a state's field"), owner))
    if hints.is_alias(hint):
        return _lazy(lambda: _load(hints.aliased(hint), cls))
    if attributes_of(cls) is not None or hints.is_typed_dict(cls):
        return _lazy(lambda: _record(hint))
    if cls in from_json.MAPPINGS:
        return Custom(_mapping(hint, owner))
    if cls in from_json.ARRAYS:
        items = tuple(_target(arg, owner) for arg in args)
        target = types.GenericAlias(cls, items) if args else hint
        return Custom(_deque(target)) if cls is collections.deque else target
    if pydantic_types.is_pydantic(cls):
        return Custom(pydantic_types.Adapter(hint).load)
    return cls


def _breadth(member: Any) -> float:
    """Every field is stored, so of the classes in a union that fit, the narrowest is meant."""
    cls = origin_of(hints.peel(member)[0])
    return math.inf if _is_open(cls) else len(attributes_of(cls) or ())


def _is_open(cls: Any) -> bool:
    return bool(getattr(cls, "model_config", {}).get("extra") == "allow")


def _lazy(make: Callable[[], Load]) -> Custom:
    made = functools.cache(make)
    return Custom(lambda data: made()(data))


def _record(hint: Any) -> Load:
    cls = origin_of(hint)
    slots = []
    for name in cls.__annotations__ if hints.is_typed_dict(cls) else attributes_of(cls) or ():
        declared = getattr(cls, "model_fields", {}).get(name)
        inner = declared.annotation if declared else hints.hint_of(hint, name, {}, cls.__name__)
        required = bool(declared and declared.is_required())
        slots.append(Slot(name, [name], _load(inner or Any, hint), required))
    load_fields = from_json.record(dict, slots, is_open=_is_open(cls))

    def load(data: object) -> object:
        fields = load_fields(data)
        try:
            return from_json.assemble(cls, fields)
        except TypeError as exc:  # A field is missing, so a union should try its next member.
            raise Mismatch(str(exc)) from exc

    return load


def _mapping(hint: Any, owner: Any) -> Load:
    """It is stored as an object if its keys are written as strings, and otherwise as pairs."""
    cls, (key, value) = origin_of(hint), from_json.key_and_value(hint)
    pair = types.GenericAlias(tuple, (key if get_args(hint) else Any, value))
    load = _load(types.GenericAlias(list, pair), owner)
    make = from_json.MAPPINGS[cls]
    if cls is collections.defaultdict:
        make = functools.partial(cls, origin_of(value))
    return lambda data: make(dict(load([*map(list, data.items())] if type(data) is dict else data)))


def _deque(target: Any) -> Load:
    load = from_json.loader(target)
    return lambda data: (
        collections.deque(load(data["items"]), data["maxlen"]) if type(data) is dict else load(data)
    )


def _exact_number(kinds: tuple[type, ...], data: Any) -> object:
    if float in kinds and data in ("NaN", "Infinity", "-Infinity"):
        return float(data)
    if type(data) not in kinds:
        raise from_json.unexpected("a number" if float in kinds else "an integer", data)
    return data


def _exact_datetime(data: Any) -> object:
    import zoneinfo

    text, _, zone = _TEXT(data).removesuffix("]").partition("[")
    if "T" not in text:  # It would take a date for midnight.
        raise from_json.unexpected("a date and time", data)
    value: Any = from_json.construct(datetime.datetime.fromisoformat, text)
    return value.astimezone(zoneinfo.ZoneInfo(zone)) if zone else value


def _exact_bytes(data: Any) -> Any:
    return from_json.construct(base64.b64decode, _TEXT(data), validate=True)


_TEXT = from_json.loader(str)
#: The values that a state stores more exactly than a model would write them.
_EXACT: dict[object, Load] = {
    int: functools.partial(_exact_number, (int,)),
    float: functools.partial(_exact_number, (int, float)),
    bytes: _exact_bytes,
    bytearray: lambda data: bytearray(_exact_bytes(data)),
    datetime.datetime: _exact_datetime,
}
