"""From a tool's result to JSON data, with all that it holds or not at all.

A value is written by its own class, whatever its hint says. Records, collections, tables and rows
give their data. Any other object gives its own `str`, or else is an error: its attributes and its
`repr` are never sent, since they may hold a key. pydantic writes what belongs to it, so an
excluded field stays out wherever it is declared.
"""

import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import re
import types
from collections import UserString, abc
from typing import Annotated, Any, get_args

import attrs

from bareloop.conversation.messages import File, Image, Text
from bareloop.secrets import hide_credentials
from bareloop.support import paced
from bareloop.tools import hints, pydantic_types
from bareloop.tools.hints import NO_DEFAULT, origin_of
from bareloop.tools.scalars import scalar_for

_AT_HAND = (list, tuple, abc.KeysView, abc.ValuesView, abc.ItemsView)


@attrs.frozen
class Declared:
    """A value whose hint has pydantic annotations, which may hide or rewrite parts of it."""

    value: object
    hint: Any


class Writer:
    """Writes one value, and collects the images and files in it.

    An iterator may block or never end, so it is not read here. It becomes an empty list, and is
    put with that list in `unread`.
    """

    def __init__(self) -> None:
        self.media: list[Image | File] = []
        self.unread: list[tuple[Any, list[object]]] = []
        #: No more than the length of the JSON so far.
        self.size = 0

    def write(self, value: Any) -> Any:
        cls = type(value)
        self.size += len(value) + 2 if cls is str else 1
        if cls in (str, int, bool, types.NoneType):
            return value
        if cls is float:
            return value if math.isfinite(value) else json.dumps(value)
        if cls is list:
            return [self.write(item) for item in paced(value)]
        if cls is dict:
            return self._pairs(list(value.items()))  # A copy, as this may be in a thread.
        return self._other(value)

    def later(self, iterable: Any) -> list[object]:
        items: list[object] = []
        self.unread.append((iterable, items))
        return items

    def _other(self, value: Any) -> Any:
        cls: Any = type(value)
        if isinstance(value, Image | File):
            self.media.append(value)
            return f"[attachment {len(self.media)}]"
        if isinstance(value, Declared):
            return self.write(self._declared(value.value, value.hint))
        if isinstance(value, Text):
            return self.write(value.text)
        if _is_pydantic(cls) and not isinstance(value, abc.Iterator):
            return self.write(self._by_pydantic(value))
        if isinstance(value, enum.Enum):
            return self.write(value.value)
        if isinstance(value, int | float):
            return self.write(int(value) if isinstance(value, int) else float(value))
        if scalar := scalar_for(cls):
            return self.write(scalar.write(value))
        if hints.is_record(cls):
            return self._pairs(self._fields(value))
        if inspect.isawaitable(value):
            raise no_json(value)
        if isinstance(value, type) or inspect.isroutine(value):
            return self.write(getattr(value, "__qualname__", cls.__name__))
        if (simpler := _data_of(value)) is not value:
            return self.write(simpler)
        if isinstance(value, abc.Mapping):
            return self._pairs(getattr(value, "multi_items", value.items)())
        if isinstance(value, abc.Set) and not isinstance(value, abc.MappingView):
            items = [self.write(item) for item in value]
            return sorted(items) if {type(x) for x in items} in ({str}, {int}) else items
        if isinstance(value, _AT_HAND):
            return [self.write(item) for item in paced(value)]
        if isinstance(value, abc.Iterable | abc.AsyncIterable) or _is_sequence(value):
            return self.later(value)
        if cls.__str__ is object.__str__:
            raise no_json(value)
        return self.write(_without_excluded(str(value), getattr(value, "__dict__", None)))

    def _pairs(self, pairs: abc.Iterable[tuple[Any, Any]]) -> object:
        written = [[self.write(key), self.write(value)] for key, value in pairs]
        if not any(isinstance(key, list | dict) for key, _ in written):
            fields = {k if isinstance(k, str) else json.dumps(k): v for k, v in written}
            if len(fields) == len(written):
                return fields
        return written  # An object would lose or garble some of these keys.

    def _fields(self, record: Any) -> abc.Iterator[tuple[str, object]]:
        cls: Any = type(record)
        for name, key, hint, default in _layout(cls, pydantic_types.in_use()):
            if hasattr(record, name):
                yield from self._field(key, getattr(record, name), hint, default)

    def _field(self, key: str, value: object, hint: Any, default: Any) -> list[tuple[str, object]]:
        if not (pydantic_types.is_field(default) or _has_notes(hint)):
            return [(key, value if hint is Any else Declared(value, hint))]
        adapter = _adapter(hint, default)
        return [(adapter.info.serialization_alias or key, x) for x in adapter.dump(value, as_plain)]

    def _declared(self, value: Any, hint: Any) -> object:
        if _has_notes(hint):
            return next(iter(_adapter(hint, NO_DEFAULT).dump(value, as_plain)), None)
        core, _ = hints.peel(hint)
        core = hints.aliased(core) if hints.is_alias(core) else core
        origin, args = origin_of(core), get_args(core)
        if origin in hints.UNIONS:
            fitting = [arg for arg in args if _could_be(value, arg)]
            return self._declared(value, fitting[0]) if fitting else value
        if not _could_be(value, core):
            return value
        if hints.is_typed_dict(origin):
            typed = {k: hints.hint_of(core, k, {}) or Any for k in value}
            return dict(
                x for k, v in value.items() for x in self._field(k, v, typed[k], NO_DEFAULT)
            )
        if not args or hints.is_record(origin):
            return value
        if isinstance(value, abc.Mapping):
            return {key: Declared(each, args[-1]) for key, each in value.items()}
        if origin is tuple and args[-1] is not ... and len(args) == len(value):
            return list(map(Declared, value, args))
        if isinstance(value, abc.AsyncIterable):
            return (Declared(each, args[0]) async for each in value)
        items = (Declared(each, args[0]) for each in value)
        return list(items) if isinstance(value, _AT_HAND) else items

    def _by_pydantic(self, value: Any) -> object:
        if hasattr(value, "model_dump_json"):
            return pydantic_types.dump_model(value, as_plain)
        if hasattr(value, "__fields__") and hasattr(value, "json"):  # pydantic 1.
            return json.loads(value.json(by_alias=True))
        if pydantic_types.package_of(value).startswith("pydantic"):
            return str(value)  # An address, or a masked secret.
        return _adapter(type(value), NO_DEFAULT).dump(value, as_plain)[0]


def as_plain(value: object) -> Any:
    """JSON data for a value that is known to be finite."""
    writer = Writer()
    data = writer.write(value)
    while writer.unread:
        iterable, items = writer.unread.pop()
        items += map(writer.write, iterable)
    return data


def needs_hint(hint: Any, within: tuple[Any, ...] = ()) -> bool:
    """Whether a value needs `Declared`, since its own class does not say all."""
    if not pydantic_types.in_use() or hint in within:
        return False
    core, _ = hints.peel(hint)
    inner = [hints.aliased(core)] if hints.is_alias(core) else list(get_args(core))
    if hints.is_typed_dict(cls := origin_of(core)):
        inner = [hints.hint_of(core, key, {}) for key in cls.__annotations__]
    return _has_notes(hint) or any(needs_hint(each, (*within, hint)) for each in inner)


def _has_notes(hint: Any) -> bool:
    return any(map(pydantic_types.is_pydantic, hints.peel(hint)[1]))


def _could_be(value: object, hint: Any) -> bool:
    core, _ = hints.peel(hint)
    cls = origin_of(core)
    if hints.is_typed_dict(cls):
        return isinstance(value, dict) and not value.keys().isdisjoint(cls.__annotations__)
    try:
        return isinstance(value, cls)
    except TypeError:
        return False


_is_pydantic = functools.lru_cache(1024)(pydantic_types.is_pydantic)
_adapters: dict[tuple[int, int], tuple[object, object, pydantic_types.Adapter]] = {}


def _adapter(hint: Any, default: object) -> pydantic_types.Adapter:
    key = id(hint), id(default)  # Not every hint can be hashed.
    if (found := _adapters.get(key)) is None:
        try:
            adapter = pydantic_types.Adapter(hint, default, any_class=True)
        except Exception:  # pydantic refuses the type, as it does typing.TypedDict before 3.12.
            core, notes = hints.peel(hint)
            if needs_hint(core) or pydantic_types.claims(core):
                raise
            adapter = pydantic_types.Adapter(Annotated[Any, "", *notes], default)
        if len(_adapters) > 1024:
            _adapters.clear()
        found = _adapters[key] = hint, default, adapter
    return found[2]


@functools.lru_cache(1024)
def _layout(cls: Any, with_pydantic: bool) -> list[tuple[str, str, Any, object]]:
    """Each field's attribute, key, hint and default."""
    if attrs.has(cls):
        fields = [(each.name, each.alias, each.default) for each in attrs.fields(cls)]
    elif dataclasses.is_dataclass(cls):
        fields = [(each.name, each.name, each.default) for each in dataclasses.fields(cls)]
    else:
        fields = [(x, x, getattr(cls, "_field_defaults", {}).get(x)) for x in cls._fields]
    layout = []
    for name, key, default in fields:
        hint = (with_pydantic and hints.hint_of(cls, name, {})) or Any
        if not pydantic_types.is_field(default):
            hint, default = hint if needs_hint(hint) else Any, NO_DEFAULT
        layout.append((name, key, hint, default))
    return layout


def _data_of(value: Any) -> object:
    """The data of a table, an array or a row, which iterating over it would not give whole."""
    cls = type(value)
    if isinstance(value, BaseException):
        return hide_credentials(_without_excluded(f"{cls.__name__}: {value}", value.args))
    if isinstance(value, UserString):
        return value.data
    if isinstance(value, os.DirEntry):
        return value.path
    if isinstance(value, re.Match):
        return {"match": value[0], "span": value.span(), "groups": value.groups()}
    if cls.__module__ == "xml.etree.ElementTree" and hasattr(value, "tag"):
        from xml.etree.ElementTree import tostring

        return tostring(value, encoding="unicode")
    if cls.__name__ == "NAType":  # What pandas has for a missing value.
        return None
    if hasattr(cls, "iloc") and hasattr(cls, "columns"):  # pandas.
        rows = list(value.itertuples(index=False, name=None))
        return {**_index(value), "columns": value.columns, "data": rows}
    if hasattr(cls, "iloc"):
        return {"name": value.name, **_index(value), "data": value.tolist()}
    if (dtype := getattr(value, "dtype", None)) is not None:  # numpy.
        if names := getattr(dtype, "names", None):
            return {name: value[name] for name in names}
        if getattr(dtype, "kind", "") in ("M", "m") and hasattr(cls, "astype"):
            return value.astype(str).tolist()  # Otherwise, bare counts of nanoseconds.
    for method in ("_asdict", "to_dicts", "to_pylist", "tolist"):
        if hasattr(cls, method):
            simpler = getattr(value, method)()
            return str(value) if type(simpler) is cls else simpler
    if isinstance(value, tuple) and hasattr(cls, "n_fields"):  # Such as os.stat_result.
        fields = inspect.getmembers(cls, inspect.ismemberdescriptor)
        return {name: getattr(value, name) for name, _ in fields}
    is_row = hasattr(cls, "keys") and hasattr(cls, "__getitem__")
    if is_row and not isinstance(value, abc.Mapping):
        if hasattr(cls, "as_string"):  # An email, whose keys are only its headers.
            return value.as_string()
        keys = list(value.keys())
        if len(set(keys)) == len(keys):
            return {key: value[key] for key in keys}
        return list(value.items() if hasattr(cls, "items") else zip(keys, value, strict=True))
    return value


def _index(table: Any) -> dict[str, object]:
    names = list(table.index.names)
    return {"index_names": names, "index": table.index} if any(names) else {"index": table.index}


def _is_sequence(value: Any) -> bool:
    """Whether it has a length, and can be iterated over by its `__getitem__`."""
    try:
        iter(value)
    except TypeError:
        return False
    return isinstance(value, abc.Sized)


def _without_excluded(text: str, held: Any, depth: int = 3) -> str:
    """A pydantic model's text shows its excluded fields, so its JSON takes that text's place."""
    if hasattr(type(held), "model_dump_json"):
        for shown in (repr(held), str(held)):
            if shown and shown in text:
                data = pydantic_types.dump_model(held, str)
                text = text.replace(shown, json.dumps(data, ensure_ascii=False))
    elif depth and isinstance(held, dict | list | tuple):
        for each in held.values() if isinstance(held, dict) else held:
            text = _without_excluded(text, each, depth - 1)
    return text


def no_json(value: object) -> ValueError:
    return ValueError(
        f"the tool ran, but a value of type {type(value).__name__} has no JSON form; "
        "return its data, or give it a __str__"
    )
