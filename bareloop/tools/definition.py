"""`Tool` and `@tool`."""

import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict, Unpack, overload

from attrs import evolve, field, frozen

from bareloop.conversation.rules import TOOL_NAME
from bareloop.errors import ConfigError
from bareloop.protocols import ToolSpec
from bareloop.support import require_number
from bareloop.tools.context import ToolContext
from bareloop.tools.docstrings import parse_docstring
from bareloop.tools.schema import UNIONS, Field, object_schema, unwrap
from bareloop.tools.values import Mismatch, structure_fields

OnCancel = Literal["wait", "abandon", "shield"]


class ToolOptions(TypedDict, total=False):
    timeout: float | None
    on_cancel: OnCancel
    grace: float
    alone: bool
    strict: bool


@frozen(kw_only=True, eq=False)
class Tool:
    """A function that the model may call. Make one with `@tool` or `Tool.from_schema`.

    `on_cancel` says what a cancel does to a call that is running:

    - "wait": an async tool is cancelled. A sync one cannot be, so the turn waits for its result.
    - "abandon": a sync tool's thread is left to run on, and its result is dropped.
    - "shield": the tool gets `grace` more seconds, and is then cancelled or abandoned.

    A tool that runs `alone` starts after the calls before it end, and ends before the next start.
    """

    spec: ToolSpec
    function: Callable[..., Any] | None
    timeout: float | None = None
    on_cancel: OnCancel = "wait"
    grace: float = 10
    alone: bool = False
    # None passes the arguments as one dict.
    _fields: list[Field] | None = field(default=None, repr=False)
    _context_parameter: str | None = field(default=None, repr=False)
    needs_instance: bool = field(default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not TOOL_NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool: pass name= with 1 to 64 of a-z, A-Z, 0-9, _, -"
            )
        require_number("a tool's timeout", self.timeout, least=0.001, optional=True)
        require_number("a tool's grace", self.grace)
        if self.on_cancel not in typing.get_args(OnCancel):
            raise ConfigError(f"on_cancel is 'wait', 'abandon' or 'shield', not {self.on_cancel!r}")
        if self.on_cancel == "abandon" and self.is_async:
            raise ConfigError(f"{self.name} is async: it can be cancelled, but not abandoned")
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigError(f"{self.name} is a generator; a tool must return its result")

    @classmethod
    def from_schema(
        cls,
        name: str,
        description: str,
        parameters: Mapping[str, Any],
        function: Callable[..., Any] | None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool whose function takes the arguments as one dict, and perhaps a `ToolContext`.

        Only `required` is checked here; the rest of the schema is the function's to enforce.
        """
        try:
            schema = {"type": "object", **json.loads(json.dumps({**parameters}, allow_nan=False))}
        except (TypeError, ValueError, RecursionError) as exc:
            raise ConfigError(f"the schema of {name} is not a JSON object: {exc}") from None
        if schema["type"] != "object" or not isinstance(schema.get("required", []), list):
            raise ConfigError(f"the schema of {name} needs type 'object', and a list as 'required'")
        parameters_of = inspect.signature(function).parameters.values() if function else ()
        context = [p.name for p in parameters_of if "ToolContext" in str(p.annotation)]
        return cls(
            spec=ToolSpec(name, description, schema, strict=options.pop("strict", False)),
            function=function,
            context_parameter=context[0] if context else None,
            **options,
        )

    @property
    def _needs_instance(self) -> bool:
        return self.needs_instance

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_async(self) -> bool:
        function = self.function
        return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, as a unit test would."""
        return (self.function or _run_elsewhere)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        if instance is None or self.function is None or not self.needs_instance:
            return self
        return evolve(
            self, function=types.MethodType(self.function, instance), needs_instance=False
        )

    def bind(self, arguments: dict[str, Any], context: ToolContext | None) -> Callable[[], Any]:
        """The function with the model's arguments filled in, or a `ValueError` saying why not."""
        extra = {self._context_parameter: context} if self._context_parameter else {}
        if self._fields is not None:
            values = structure_fields(arguments, self._fields)
            return functools.partial(self.function or _run_elsewhere, **values, **extra)
        if missing := [n for n in self.spec.parameters.get("required", []) if n not in arguments]:
            raise Mismatch(f"required fields are missing: {missing}")
        return functools.partial(self.function or _run_elsewhere, arguments, **extra)


@overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` of a typed function or method. Its hints and docstring give the schema."""
    # A postponed annotation may name a class that is local to the caller.
    caller = sys._getframe(1)
    place, local_names = f"{caller.f_code.co_qualname}.", dict(caller.f_locals)
    strict = options.pop("strict", False)

    def make(function: Callable[..., Any]) -> Tool:
        if not callable(function):
            raise ConfigError(f"@tool goes on a function, not {function!r}; options go by keyword")
        inner = function.func if isinstance(function, functools.partial) else function
        label = name or getattr(inner, "__name__", type(inner).__name__)
        scope = local_names if getattr(inner, "__qualname__", "").startswith(place) else {}
        summary, notes = parse_docstring(inspect.getdoc(inner) or "")
        parameters = list(inspect.signature(function).parameters.values())
        if needs_instance := bool(parameters) and parameters[0].name == "self":
            del parameters[0]
        given = function.keywords if isinstance(function, functools.partial) else ()
        fields, context = [], None
        for parameter in (each for each in parameters if each.name not in given):
            hint = _hint(parameter, inner, scope, label)
            if _is_context(hint):
                context = parameter.name
            else:
                required = parameter.default is parameter.empty
                note = notes.get(parameter.name)
                fields.append(Field(parameter.name, hint, required, note, parameter.default))
        text = summary if description is None else description
        return Tool(
            spec=ToolSpec(label, text, object_schema(fields, label), strict=strict),
            function=function,
            fields=fields,
            context_parameter=context,
            needs_instance=needs_instance,
            **options,
        )

    return make if function is None else make(function)


def _hint(parameter: inspect.Parameter, function: Any, scope: dict[str, Any], label: str) -> Any:
    where = f"{label}.{parameter.name}"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigError(
            f"{where} is {parameter.kind.description}; a tool's parameters need names"
        )
    if parameter.annotation is parameter.empty:
        raise ConfigError(f"{where} has no type hint; add one, such as `{parameter.name}: str`")
    # One at a time, so that a return hint known only to the type checker does no harm.
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    function = inspect.unwrap(function)
    names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    try:
        return typing.get_type_hints(holder, names, scope, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as exc:
        raise ConfigError(
            f"cannot resolve the hint of {where}: {exc}; import it at run time"
        ) from None


def _is_context(hint: Any) -> bool:
    hint = unwrap(hint)
    return ToolContext in (typing.get_args(hint) if typing.get_origin(hint) in UNIONS else [hint])


def _run_elsewhere(*args: object, **kwargs: object) -> None:
    raise ConfigError("this tool has no function: someone else runs it, and resolves the call")
