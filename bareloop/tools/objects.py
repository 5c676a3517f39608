"""The data in objects that are neither records nor ordinary collections."""

import inspect
import json
import os
import re
import types
from collections import UserString, abc
from typing import Any

from bareloop.tools.models import dump_model

_STRING = re.compile(r"'[^']*'|\"[^\"]*\"")


def simplify(value: Any) -> object:
    """The data of a table, an array or a row, which iterating over it would not give whole."""
    cls = type(value)
    if isinstance(value, BaseException):
        return _masked(f"{cls.__name__}: {value}", value.args)
    if isinstance(value, UserString):
        return value.data
    if isinstance(value, os.DirEntry):
        return value.path
    if isinstance(value, re.Match):
        return {"match": value[0], "span": value.span(), "groups": value.groups()}
    if cls.__module__ == "xml.etree.ElementTree" and hasattr(value, "tag"):
        from xml.etree.ElementTree import tostring

        return tostring(value, encoding="unicode")
    if cls.__name__ in ("NAType", "NaTType"):  # What pandas has for a missing value.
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
        return _attributes(value)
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


def is_sequence(value: Any) -> bool:
    """Whether it has a length, and can be iterated over by its `__getitem__`."""
    try:
        iter(value)
    except TypeError:
        return False
    return isinstance(value, abc.Sized)


def content(value: object) -> object:
    """The text that a class gives itself, or else the public attributes."""
    cls: Any = type(value)
    if cls.__str__ is not object.__str__:
        return _masked(str(value), getattr(value, "__dict__", None))
    if isinstance(value, types.SimpleNamespace):
        return _attributes(value)
    if cls.__repr__ is object.__repr__:
        if not (public := _attributes(value)):
            raise no_json(value)
        return public
    # A repr may be there to hide a secret, so attributes replace it only if it shows them all.
    text = repr(value)
    state = _state(value)
    public = {name: each for name, each in state.items() if not name.startswith("_")}
    shown = (public or state).values()
    if shown and all(x is None or repr(x) in text or str(x) in text for x in shown):
        return public if public.keys() == state.keys() else _masked(text, state)
    if text.startswith("<") or "..." in _STRING.sub("", text):  # It is only a sketch.
        raise no_json(value)
    return _masked(text, state)


def _masked(text: str, held: Any, depth: int = 3) -> str:
    """A pydantic model's text shows its excluded fields, so its JSON takes that text's place."""
    if hasattr(type(held), "model_dump_json"):
        for shown in (repr(held), str(held)):
            if shown and shown in text:
                text = text.replace(shown, json.dumps(dump_model(held, str), ensure_ascii=False))
    elif depth and isinstance(held, dict | list | tuple):
        for each in held.values() if isinstance(held, dict) else held:
            text = _masked(text, each, depth - 1)
    return text


def _state(value: object) -> dict[str, object]:
    slots = [name for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor)]
    names = [*getattr(value, "__dict__", ()), *slots]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _attributes(value: object) -> dict[str, object]:
    """The public ones, and the properties that stand for private ones."""
    found = {}
    for name, each in _state(value).items():
        if not name.startswith("_"):
            found[name] = each
        elif isinstance(getattr(type(value), name[1:], None), property):
            found[name[1:]] = getattr(value, name[1:])
    return found


def no_json(value: object) -> ValueError:
    # A sketch such as <Response [201 Created]> tells the model that it need not call again.
    sketch = repr(value)
    shown = "" if " at 0x" in sketch else f", {_masked(sketch, _state(value))[:200]},"
    return ValueError(
        f"the tool ran, but a value of type {type(value).__name__}{shown} has no JSON form; "
        "return its data, or give it a __str__"
    )
