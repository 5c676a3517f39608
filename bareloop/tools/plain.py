"""From any Python value to JSON data, with all that it holds or not at all."""

import dataclasses
import enum
import functools
import inspect
import json
import math
import types
from collections import abc
from typing import Annotated, Any, get_args, get_origin

import attrs

from bareloop.conversation.messages import File, Image, Text
from bareloop.support import paced
from bareloop.tools import hints, models, objects
from bareloop.tools.hints import NO_DEFAULT, Namespace
from bareloop.tools.scalars import scalar_for

_AT_HAND = (list, tuple, abc.KeysView, abc.ValuesView, abc.ItemsView)


@attrs.frozen
class Declared:
    """A value whose hint has pydantic annotations, which may hide or rewrite parts of it."""

    value: object
    hint: Any


class Writer:
    """An iterator may block or never end, so it is not read here.

    It becomes an empty list, and is put with that list in `unread`.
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
            raise objects.no_json(value)
        if isinstance(value, type) or inspect.isroutine(value):
            return self.write(getattr(value, "__qualname__", cls.__name__))
        if (simpler := objects.simplify(value)) is not value:
            return self.write(simpler)
        if isinstance(value, abc.Mapping):
            return self._pairs(getattr(value, "multi_items", value.items)())
        if isinstance(value, abc.Set) and not isinstance(value, abc.MappingView):
            items = [self.write(item) for item in value]
            return sorted(items) if {type(x) for x in items} in ({str}, {int}) else items
        if isinstance(value, _AT_HAND):
            return [self.write(item) for item in paced(value)]
        if isinstance(value, abc.Iterable | abc.AsyncIterable) or objects.is_sequence(value):
            return self.later(value)
        return self.write(objects.content(value))

    def _pairs(self, pairs: abc.Iterable[tuple[Any, Any]]) -> object:
        written = [[self.write(key), self.write(value)] for key, value in pairs]
        if not any(isinstance(key, list | dict) for key, _ in written):
            fields = {k if isinstance(k, str) else json.dumps(k): v for k, v in written}
            if len(fields) == len(written):
                return fields
        return written  # An object would lose or garble some of these keys.

    def _fields(self, record: Any) -> abc.Iterator[tuple[str, object]]:
        cls: Any = type(record)
        for name, key, hint, default in _layout(cls, models.in_use()):
            if hasattr(record, name):
                yield from self._field(key, getattr(record, name), hint, default)

    def _field(self, key: str, value: object, hint: Any, default: Any) -> list[tuple[str, object]]:
        if not (models.is_field(default) or _has_notes(hint)):
            return [(key, value if hint is Any else Declared(value, hint))]
        adapter = _adapter(hint, default)
        return [(adapter.info.serialization_alias or key, x) for x in adapter.dump(value, as_plain)]

    def _declared(self, value: Any, hint: Any) -> object:
        if _has_notes(hint):
            return next(iter(_adapter(hint, NO_DEFAULT).dump(value, as_plain)), None)
        core, _ = hints.peel(hint)
        core = hints.aliased(core) if hints.is_alias(core) else core
        origin, args = get_origin(core) or core, get_args(core)
        if origin in hints.UNIONS:
            fitting = [arg for arg in args if _could_be(value, arg)]
            return self._declared(value, fitting[0]) if fitting else value
        if not _could_be(value, core):
            return value
        if hints.is_typed_dict(origin):
            typed = {k: hints.hint_of(core, k, {}, Namespace.glance) or Any for k in value}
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
            return models.dump_model(value, as_plain)
        if hasattr(value, "__fields__") and hasattr(value, "json"):  # pydantic 1.
            return json.loads(value.json(by_alias=True))
        if models.package_of(value).startswith("pydantic"):  # An address, or a masked secret.
            return str(value)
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
    if not models.in_use() or hint in within:
        return False
    core, _ = hints.peel(hint)
    inner = [hints.aliased(core)] if hints.is_alias(core) else list(get_args(core))
    if hints.is_typed_dict(cls := get_origin(core) or core):
        inner = [hints.hint_of(core, key, {}, Namespace.glance) for key in cls.__annotations__]
    return _has_notes(hint) or any(needs_hint(each, (*within, hint)) for each in inner)


def _has_notes(hint: Any) -> bool:
    return any(map(models.is_pydantic, hints.peel(hint)[1]))


def _could_be(value: object, hint: Any) -> bool:
    core, _ = hints.peel(hint)
    cls = get_origin(core) or core
    if hints.is_typed_dict(cls):
        return isinstance(value, dict) and not value.keys().isdisjoint(cls.__annotations__)
    try:
        return isinstance(value, cls)
    except TypeError:
        return False


_is_pydantic = functools.lru_cache(1024)(models.is_pydantic)
_adapters: dict[tuple[int, int], tuple[object, object, models.Adapter]] = {}


def _adapter(hint: Any, default: object) -> models.Adapter:
    key = id(hint), id(default)  # Not every hint can be hashed.
    if (found := _adapters.get(key)) is None:
        try:
            adapter = models.Adapter(hint, default, any_class=True)
        except Exception:  # pydantic refuses the type, as it does typing.TypedDict before 3.12.
            core, notes = hints.peel(hint)
            if needs_hint(core) or models.claims(core):
                raise
            adapter = models.Adapter(Annotated[Any, "", *notes], default)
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
        fields = [
            (name, name, getattr(cls, "_field_defaults", {}).get(name)) for name in cls._fields
        ]
    layout = []
    for name, key, default in fields:
        hint = (with_pydantic and hints.hint_of(cls, name, {}, Namespace.glance)) or Any
        if not models.is_field(default):
            hint, default = hint if needs_hint(hint) else Any, NO_DEFAULT
        layout.append((name, key, hint, default))
    return layout
