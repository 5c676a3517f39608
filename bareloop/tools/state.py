"""`State[T]` and `Provided[T]`, and how a state is stored.

A result shows the model a view of a value. A stored state is the value itself: every field is
kept, private and excluded ones too, and validators do not run again when it is loaded. A state is
loaded once before it is stored, and is refused unless it came back exactly as it was.
"""

import base64
import collections
import dataclasses
import enum
import functools
import json
import math
import types
from collections import abc
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, get_args, get_origin

import attrs

from bareloop.errors import ConfigError
from bareloop.tools import hints, models
from bareloop.tools.hints import Namespace
from bareloop.tools.scalars import scalar_for

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")

MAX_STATE_BYTES = 1_000_000


class Source(enum.Enum):
    """Where the value of a parameter that the model never sees comes from."""

    STATE = "State"
    PROVIDED = "Provided"


#: A tool's parameter that gets the conversation's `T`. Changes are stored with the call's result.
State: TypeAlias = Annotated[T, Source.STATE]
#: A tool's parameter that gets the object of type `T` in `BareLoop(provide=[...])`.
Provided: TypeAlias = Annotated[T, Source.PROVIDED]


def check_state_class(cls: type) -> None:
    """A state starts as `cls()`, which must therefore work and be fit to store."""
    try:
        first = cls()
    except Exception as exc:
        raise ConfigError(
            f"a state starts as {cls.__name__}(), which failed: {exc}; give every field a default"
        ) from exc
    dump_state(first)


def dump_state(value: object) -> Any:
    """The JSON data from which `load_state` makes an equal value, or a `ConfigError`."""
    cls = type(value)
    try:
        text = json.dumps(_write(value), ensure_ascii=False, separators=(",", ":"))
        if (size := len(text.encode())) > MAX_STATE_BYTES:
            raise ConfigError(
                f"the state {cls.__name__} is {size:,} bytes of JSON, and may be at most "
                f"{MAX_STATE_BYTES:,}; keep large data elsewhere, and its name in the state"
            )
        _require_same(value, _converter().structure(json.loads(text), cls), cls.__name__)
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
    try:
        return _converter().structure(json.loads(json.dumps(data)), cls)
    except Exception as exc:
        raise ConfigError(
            f"the stored state {cls.__name__} does not fit its class: {_cause(exc)}; restore the "
            "field as it was, give a new field a default, or rename the class to start afresh"
        ) from exc


def _cause(error: Exception) -> str:
    return "it holds itself, or nests too deeply" if type(error) is RecursionError else str(error)


def _field_names(cls: Any) -> list[str] | None:
    """None for a class that does not declare its fields."""
    if hasattr(cls, "__pydantic_private__"):
        return [*cls.model_fields, *cls.__private_attributes__]
    if attrs.has(cls):
        return [each.name for each in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls)]
    return list(cls._fields) if hasattr(cls, "_fields") and issubclass(cls, tuple) else None


def _contents(value: Any) -> dict[str, object] | None:
    cls = type(value)
    if (names := _field_names(cls)) is None:
        return None
    for name in getattr(value, "__dict__", ()):
        is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
        if name not in names and not is_cache and not name.startswith("__"):
            raise ValueError(f"the attribute {cls.__name__}.{name} is not declared as a field")
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def _write(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _write(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if (fields := _contents(value)) is not None:
        return _write(fields)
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


def _load_record(data: Any, hint: Any) -> object:
    cls = get_origin(hint) or hint
    names = _field_names(cls) or []
    is_model = hasattr(cls, "__pydantic_private__")
    if not isinstance(data, dict):
        raise ValueError(f"a {type(data).__name__} is no {cls.__name__}")
    fields = {}
    for name, each in data.items():
        if name not in names and not (is_model and cls.model_config.get("extra") == "allow"):
            raise ValueError(f"{cls.__name__} has no field {name!r}")
        if is_model and name in cls.model_fields:
            inner = cls.model_fields[name].annotation
        else:
            inner = hints.hint_of(hint, name, {}, Namespace.glance) or Any
        try:
            fields[name] = _converter().structure(each, hints.peel(inner)[0])
        except (ValueError, TypeError) as exc:
            raise ValueError(f"{name}: {exc}") from exc
    if issubclass(cls, tuple):
        return cls(**fields)
    if is_model:
        if lacking := [n for n, x in cls.model_fields.items() if x.is_required() and n not in data]:
            raise ValueError(f"{cls.__name__}.{lacking[0]} is not stored, and has no default")
        private = {n: fields.pop(n) for n in cls.__private_attributes__ if n in fields}
        model = cls.model_construct(**fields)
        for name, each in private.items():
            setattr(model, name, each)
        return model
    if len(fields) == len(names):
        value = object.__new__(cls)
    elif attrs.has(cls):  # The constructor knows the defaults of the fields that are new.
        given = [x for x in attrs.fields(cls) if x.init and x.name in fields]
        value = cls(**{x.alias: fields[x.name] for x in given})
    else:
        value = cls(**{n: x for n, x in fields.items() if cls.__dataclass_fields__[n].init})
    for name, each in fields.items():
        object.__setattr__(value, name, each)
    return value


def _load_scalar(data: Any, cls: Any) -> object:
    if cls is float and (type(data) in (int, float) or data in ("NaN", "Infinity", "-Infinity")):
        return float(data) if isinstance(data, str) else data
    if type(data) is cls:
        return data
    if isinstance(data, str) and issubclass(cls, bytes | bytearray):
        return cls(base64.b64decode(data, validate=True))
    if isinstance(data, str) and (scalar := scalar_for(cls)):
        return scalar.read(cls, data)
    raise ValueError(f"a {type(data).__name__} is no {cls.__name__}")


def _load_union(data: object, hint: Any) -> object:
    for member in get_args(hint):
        try:
            return _converter().structure(data, member)
        except Exception:
            continue
    raise ValueError(f"a {type(data).__name__} fits no member of {hint}")


def _load_dict(data: Any, hint: Any) -> object:
    pairs: Any = types.GenericAlias(list, types.GenericAlias(tuple, get_args(hint)))
    return dict(_converter().structure(data.items() if isinstance(data, dict) else data, pairs))


def _is_dict(hint: object) -> bool:
    origin: object = get_origin(hint)
    return origin in (dict, abc.Mapping, abc.MutableMapping)


def _is_union(hint: object) -> bool:
    origin: object = get_origin(hint)
    return origin in hints.UNIONS


def _is_scalar(cls: Any) -> bool:
    if not isinstance(cls, type) or issubclass(cls, enum.Enum) or models.is_pydantic(cls):
        return False
    return cls in (int, float, bool, type(None)) or scalar_for(cls) is not None


@functools.cache
def _converter() -> "cattrs.Converter":
    import cattrs

    converter = cattrs.Converter(detailed_validation=False, forbid_extra_keys=True)
    for cls in (str, bytes, int, float, bool):
        converter.register_structure_hook(cls, _load_scalar)
    converter.register_structure_hook_func(_is_scalar, _load_scalar)
    converter.register_structure_hook_func(_is_union, _load_union)
    converter.register_structure_hook_func(
        lambda x: _field_names(get_origin(x) or x) is not None, _load_record
    )
    converter.register_structure_hook_func(_is_dict, _load_dict)
    return converter
