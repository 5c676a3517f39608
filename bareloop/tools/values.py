"""From a model's JSON to Python values.

Each function here makes a `Load`. A load takes only what fits, unless its `Reading` is loose:
then a string that does not fit may be read as the JSON that it quotes.
"""

import decimal
import dis
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from bareloop.conversation.arguments import read_json
from bareloop.support import paced
from bareloop.tools.scalars import Scalar


class Mismatch(ValueError):
    """A value that does not fit. The message is written for the model."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.lstrip('.')}: {problem}" if path else problem)
        self.problem, self.path = problem, path


class Reading(NamedTuple):
    loose: bool
    # What each union has made of each value. Every member of a recursive union reads the same
    # children, which would take exponential time.
    tried: dict[tuple[int, int, bool], tuple[object, object]]


Load = Callable[[Any, Reading], Any]


class Slot(NamedTuple):
    """A field of an object. Its `keys` are what the JSON may call it."""

    name: str
    keys: Sequence[str]
    load: Load
    required: bool
    make_default: Callable[[], object] | None = None


def read(load: Load, data: object) -> Any:
    try:
        return load(data, Reading(True, {}))
    except RecursionError:
        raise Mismatch("it is nested too deeply") from None


def at(step: str, load: Load, data: object, reading: Reading) -> Any:
    try:
        return load(data, reading)
    except Mismatch as exc:
        raise Mismatch(exc.problem, step + exc.path) from None


def unexpected(wanted: str, data: object) -> Mismatch:
    return Mismatch(f"expected {wanted}, got {reprlib.repr(data)}")


def unquoting(load: Load) -> Load:
    def load_or_unquote(data: object, reading: Reading) -> Any:
        try:
            return load(data, reading)
        except Mismatch as problem:
            if not (reading.loose and isinstance(data, str)):
                raise
            try:
                inner = read_json(_respelled(data))
            except ValueError:
                raise problem from None
            if isinstance(inner, float) and _was_rounded(data, inner):
                raise
        return load_or_unquote(inner, reading)

    return load_or_unquote


def _respelled(text: str) -> str:
    """TRUE, +3 and .5, as JSON writes them."""
    if found := re.fullmatch(r"\+?(\d[\d.]*)|(?:\+|(-?))(\.\d+)", text):
        return found[1] or f"{found[2] or ''}0{found[3]}"
    return text.lower() if len(text) <= 5 and text.isupper() else text


def is_left_out(data: object, reading: Reading) -> bool:
    """Providers' strict modes make a model write null for a field that it leaves out."""
    return data is None or (reading.loose and data == "null")


def _was_rounded(text: str, number: float) -> bool:
    """Whether a number only became whole by being made a float."""
    try:
        return number.is_integer() and decimal.Decimal(text) != number
    except ArithmeticError:
        return True


def _is_exact(data: object) -> bool:
    """Whether this is a number as it was written, of which a float keeps 15 digits."""
    return type(data) is int or (type(data) is float and float(f"{data:.15g}") == data)


def either(loads: Sequence[Load]) -> Load:
    """The first that fits as it is. Failing that, the loose reading, if there is only one."""

    def load(data: object, reading: Reading) -> Any:
        key = id(data), id(loads), reading.loose
        if key not in reading.tried:  # The data is kept, so that its id is not used again.
            reading.tried[key] = data, best_fit(loads, data, reading)
        if isinstance(value := reading.tried[key][1], Mismatch):
            raise value.with_traceback(None)
        return value

    return load


def best_fit(loads: Sequence[Load], data: object, reading: Reading) -> object:
    """The value, or the `Mismatch`."""
    for loose in sorted({False, reading.loose}):
        values, problems = [], []
        for load in loads:
            try:
                values.append(load(data, Reading(loose, reading.tried)))
            except Mismatch as exc:
                problems.append(exc)
            if values and not loose:
                return values[0]
    if values:
        rivals = any(value != values[0] for value in values[1:])
        return (
            Mismatch("it can be read in several ways; quote only strings") if rivals else values[0]
        )
    problems = [
        p for p in problems if p.path or not p.problem.startswith("expected null")
    ] or problems
    if len(problems) == 1:
        return problems[0]
    return Mismatch("; or ".join(str(problem)[:200] for problem in problems))


def anything(data: object, reading: Reading) -> object:
    return data


def null(data: object, reading: Reading) -> None:
    if data is not None:
        raise unexpected("null", data)


def boolean(data: object, reading: Reading) -> bool:
    if not isinstance(data, bool):
        raise unexpected("true or false", data)
    return data


def number(cls: type) -> Load:
    whole = issubclass(cls, int)

    def load(data: Any, reading: Reading) -> Any:
        if type(data) not in (int, float) or (whole and data % 1 != 0):
            raise unexpected("an integer" if whole else "a number", data)
        if whole and type(data) is float and abs(data) >= 2**53:
            if not _is_exact(data):
                raise unexpected("an integer, without a point or an exponent", data)
            data = decimal.Decimal(repr(data))
        return construct(cls, int(data) if whole else data)

    return load


def text(cls: type, scalar: Scalar) -> Load:
    is_numeric = cls.__name__ in ("Decimal", "Fraction", "complex")

    def load(data: Any, reading: Reading) -> Any:
        if is_numeric and reading.loose and _is_exact(data):
            data = repr(data)
        if not isinstance(data, str):
            raise unexpected("a string", data)
        try:
            return scalar.read(cls, data)
        except (NameError, AttributeError):  # In a subclass of the user's.
            raise
        except Exception:  # Each parser has errors of its own.
            problem = f"{reprlib.repr(data)} is not a valid {cls.__name__}"
            example = scalar.keywords.get("description")
            raise Mismatch(f"{problem}. {example}" if example else problem) from None

    return load


def same_json(a: Any, b: Any) -> bool:
    """Equality in which true is not 1."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def choice(options: Sequence[tuple[object, object]]) -> Load:
    """Each option is its JSON and its value."""

    def load(data: object, reading: Reading) -> object:
        for written, value in options:
            if same_json(written, data):
                return value
        raise unexpected(f"one of {[written for written, _ in options]}", data)

    return load


def array(make: Callable[[Any], object], loads: Sequence[Load], *, repeat: bool) -> Load:
    def load(data: object, reading: Reading) -> object:
        if not isinstance(data, list):
            raise unexpected("an array", data)
        if not repeat and len(loads) != len(data):
            raise Mismatch(f"expected {len(loads)} items, got {len(data)}")
        numbered = enumerate(paced(data))
        items = [at(f"[{n}]", loads[0 if repeat else n], x, reading) for n, x in numbered]
        try:
            return make(items)
        except TypeError as exc:  # A list among the items of a set[Any].
            raise Mismatch(str(exc)) from None

    return load


def mapping(make: Callable[[Any], object], keys: Load, values: Load) -> Load:
    def load(data: object, reading: Reading) -> object:
        if not isinstance(data, dict):
            raise unexpected("an object", data)
        items = {keys(k, reading): at(f".{k[:80]}", values, v, reading) for k, v in data.items()}
        if len(items) < len(data):
            raise Mismatch("two of its keys mean the same")
        return make(items)

    return load


def record(make: Callable[..., object], slots: Sequence[Slot]) -> Load:
    names = [slot.keys[0] for slot in slots]
    known = {key for slot in slots for key in slot.keys}

    def load(data: object, reading: Reading) -> object:
        if not isinstance(data, dict):
            raise unexpected("an object", data)
        if unknown := [key for key in data if key not in known]:
            raise Mismatch(f"unknown field {reprlib.repr(unknown[0])}; the fields are {names}")
        if missing := [s.keys[0] for s in slots if s.required and data.keys().isdisjoint(s.keys)]:
            raise Mismatch(f"required fields are missing: {missing}")
        values = {}
        for slot in slots:
            if key := next((key for key in slot.keys if key in data), None):
                try:
                    values[slot.name] = at(f".{key}", slot.load, data[key], reading)
                except Mismatch:
                    if slot.required or not is_left_out(data[key], reading):
                        raise
            if slot.make_default and slot.name not in values:
                values[slot.name] = slot.make_default()
        return construct(make, **values)

    return load


def construct(make: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Run the user's validators. Their refusals are for the model, and their bugs are not."""
    try:
        return make(*args, **kwargs)
    except Exception as exc:
        if not _is_refusal(exc, [*args, *kwargs.values()]):
            raise
        message = exc.args[0] if exc.args and not isinstance(exc, OSError) else str(exc)
        raise Mismatch(str(message) or type(exc).__name__) from exc


def _is_refusal(error: BaseException, given: Iterable[object]) -> bool:
    if isinstance(error, NameError | AttributeError | ImportError | NotImplementedError):
        return False
    if isinstance(error, ValueError | OverflowError | decimal.DecimalException):
        return True
    if isinstance(error, KeyError) and any(key in given for key in error.args):
        return True
    # A TypeError, say, is a refusal where a `raise` or an `assert` made it, and else an accident.
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and (
        dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )
