"""Reading type hints: resolving them, unwrapping them, and finding the fields of a class.

`typing.get_type_hints` resolves all of a class's hints or none, and knows neither local names nor
those imported under `if TYPE_CHECKING:`. So each hint is resolved alone, when it is needed.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import attrs

from bareloop.errors import ConfigError

UNIONS = (typing.Union, types.UnionType)
NO_DEFAULT: Any = inspect.Parameter.empty
# By name, since typing_extensions has its own of each.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class Field(NamedTuple):
    """A parameter of a function, or a field of a class."""

    name: str
    hint: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str | None = None
    validator: object = None


@attrs.frozen
class Namespace:
    """Where the names in a postponed hint are looked up."""

    names: dict[str, Any]
    local_names: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def of(cls, owner: Any, local_names: Mapping[str, Any]) -> "Namespace":
        module = sys.modules.get(getattr(owner, "__module__", ""))
        names = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
        variables = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
        return cls(names, {**local_names, **variables})

    def resolve(self, hint: Any, where: str) -> Any:
        """The hint, importing what it needs from under `if TYPE_CHECKING:`."""
        try:
            return self._evaluate(hint, self._import)
        except Exception as exc:
            raise ConfigError(
                f"cannot resolve the hint of {where}: {exc}; import it at run time, "
                "or define it at module level"
            ) from None

    def glance(self, hint: Any) -> Any:
        """As much of the hint as is known without a new import. The rest is `Any`."""
        try:
            return self._evaluate(hint, lambda name: self._import(name, "bareloop") or Any)
        except Exception:
            return Any

    def _evaluate(self, hint: Any, find: Callable[[str], object]) -> Any:
        holder = type("Holder", (), {"__annotations__": {"hint": hint}})
        local_names = dict(self.local_names)
        while True:
            try:
                return typing.get_type_hints(holder, self.names, local_names, True)["hint"]
            except NameError as exc:
                if not exc.name or exc.name in local_names or (found := find(exc.name)) is None:
                    raise
                local_names[exc.name] = found

    def _import(self, name: str, package: str = "") -> object:
        found = {"__package__": self.names.get("__package__")}
        for statement in self._imports_for_type_checkers():
            for alias in statement.names:
                source = getattr(statement, "module", None) or alias.name
                if (alias.asname or alias.name.split(".")[0]) == name and source.startswith(
                    package
                ):
                    statement.names = [alias]
                    exec(ast.unparse(statement), found)
                    return found[name]
        # These two need no source code, which a notebook or a frozen program may lack.
        ours = sys.modules["bareloop"]
        return {"bareloop": ours, "ToolContext": ours.ToolContext}.get(name)

    def _imports_for_type_checkers(self) -> list[ast.Import | ast.ImportFrom]:
        try:
            tree = ast.parse(inspect.getsource(sys.modules[self.names["__name__"]]))
        except (KeyError, OSError, TypeError, SyntaxError):
            return []
        return [
            statement
            for block in tree.body
            if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")
            for statement in block.body
            if isinstance(statement, ast.Import | ast.ImportFrom)
        ]


def peel(hint: Any, *, aliases: bool = True) -> tuple[Any, list[Any]]:
    """The type inside `Annotated`, `Required`, `NewType` and the like, and its annotations."""
    notes: list[Any] = []
    while True:
        origin = get_origin(hint)
        if origin is Annotated:
            hint, *inner = get_args(hint)
            notes = inner + notes
        elif _qualifier(hint):
            hint = get_args(hint)[0]
        elif isinstance(hint, dataclasses.InitVar):
            hint = hint.type
        elif hint is dataclasses.InitVar or hint is typing.Final:
            hint = Any
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif isinstance(hint, TypeVar):
            either = hint.__constraints__ and typing.Union[hint.__constraints__]  # noqa: UP007
            hint = either or hint.__bound__ or Any
        elif aliases and is_alias(hint) and get_origin(aliased(hint)) is Annotated:
            hint = aliased(hint)
        else:
            return type(None) if hint is None else hint, notes


def origin_of(hint: Any) -> Any:
    """`list` for both `list[int]` and `list`."""
    return get_origin(hint) or hint


def is_alias(hint: Any) -> bool:
    return type(origin_of(hint)).__name__ == "TypeAliasType"


def aliased(hint: Any) -> Any:
    alias = origin_of(hint)
    return _fill(alias.__value__, dict(zip(alias.__type_params__, get_args(hint), strict=False)))


def members(hint: Any) -> list[Any]:
    """The types that a hint allows: those of a union, or itself."""
    hint, _ = peel(hint)
    hint = aliased(hint) if is_alias(hint) else hint
    return [peel(each)[0] for each in get_args(hint)] if get_origin(hint) in UNIONS else [hint]


def is_typed_dict(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__required_keys__")


def is_record(cls: Any) -> bool:
    """Whether this is an attrs class, a dataclass, a TypedDict or a named tuple."""
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or is_typed_dict(cls)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


@functools.lru_cache(1024)
def attributes_of(cls: Any) -> list[str] | None:
    """What an instance holds, whatever its constructor takes. None if the class does not say."""
    if hasattr(cls, "__pydantic_private__"):
        return [*cls.model_fields, *cls.__private_attributes__]
    if attrs.has(cls):
        return [each.name for each in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls)]
    return list(cls._fields) if hasattr(cls, "_fields") and issubclass(cls, tuple) else None


def fields_of(hint: Any, local_names: Mapping[str, Any]) -> list[Field]:
    """What the constructor of a record takes."""
    cls = origin_of(hint)

    def typed(name: str, otherwise: Any = Any) -> Any:
        return hint_of(hint, name, local_names, f"{cls.__name__}.{name}") or otherwise

    if attrs.has(cls):
        return [
            Field(
                each.alias,
                typed(each.name, each.type or Any),
                each.default is attrs.NOTHING,
                NO_DEFAULT if each.default is attrs.NOTHING else each.default,
                validator=each.validator,
            )
            for each in attrs.fields(cls)
            if each.init
        ]
    if is_typed_dict(cls):
        hints = {name: typed(name) for name in cls.__annotations__}
        return [Field(n, x, _is_required(x, n in cls.__required_keys__)) for n, x in hints.items()]
    return [
        Field(name, typed(name), each.default is NO_DEFAULT, each.default)
        for name, each in inspect.signature(cls).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def hint_of(record: Any, name: str, local_names: Mapping[str, Any], where: str = "") -> Any:
    """The hint of a field, own or inherited, with its type variables filled in. Or None.

    With `where`, it is resolved in full. Without, it is only glanced at.
    """
    cls = origin_of(record)
    own = inspect.get_annotations(cls)
    found = None
    if name not in own or is_typed_dict(cls):  # Which copies the annotations of its bases.
        for base in vars(cls).get("__orig_bases__", cls.__bases__):
            if found is None and isinstance(origin_of(base), type):
                found = hint_of(base, name, local_names, where)
    if found is None and name in own:
        nested = {key: each for key, each in vars(cls).items() if isinstance(each, type)}
        outer = local_names if "<locals>" in cls.__qualname__ else {}
        scope = collections.ChainMap({cls.__name__: cls}, nested, dict(outer))
        names = Namespace.of(cls, scope)
        found = names.resolve(own[name], where) if where else names.glance(own[name])
    variables = getattr(cls, "__parameters__", ())
    return _fill(found, dict(zip(variables, get_args(record), strict=False)))


def _fill(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and (get_origin(hint) or hasattr(hint, "__pydantic_generic_metadata__")):
        with contextlib.suppress(AttributeError, TypeError):  # It has no variables.
            return hint[tuple(variables.get(each, each) for each in hint.__parameters__)]
    return hint


def _qualifier(hint: Any) -> str | None:
    origin = get_origin(hint)
    name = None if isinstance(origin, type) else getattr(origin, "__name__", None)
    return name if name in _QUALIFIERS else None


def _is_required(hint: Any, otherwise: bool) -> bool:
    # With postponed annotations, __required_keys__ does not see Required and NotRequired.
    while (name := _qualifier(hint)) or get_origin(hint) is Annotated:
        if name in ("Required", "NotRequired"):
            return name == "Required"
        hint = get_args(hint)[0]
    return otherwise
