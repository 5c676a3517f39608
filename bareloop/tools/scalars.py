"""The standard library's values that JSON holds as strings."""

import datetime
import decimal
import functools
import numbers
import pathlib
import re
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple


class Scalar(NamedTuple):
    """`read` takes the class, which may be a subclass, and the text."""

    keywords: dict[str, str]
    read: Callable[[Any, str], object] = lambda cls, text: cls(text)
    write: Callable[[Any], str] = str


_NUMBER = r"(\d+(?:\.\d+)?)"
_DURATION = re.compile(
    rf"(-?)P(?=.)(?:{_NUMBER}W)?(?:{_NUMBER}D)?"
    rf"(?:T(?=.)(?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?)?"
)


def _read_duration(cls: type[datetime.timedelta], text: str) -> datetime.timedelta:
    if not (found := _DURATION.fullmatch(text)):
        raise ValueError(text)
    sign, *amounts = found.groups("0")
    units = (604800, 86400, 3600, 60, 1)
    seconds = sum(decimal.Decimal(n) * unit for n, unit in zip(amounts, units, strict=True))
    return cls(microseconds=round(seconds * (-1_000_000 if sign else 1_000_000)))


def _write_duration(value: datetime.timedelta) -> str:
    size = abs(value)
    seconds = f"{size.seconds % 60}.{size.microseconds:06}".rstrip("0").rstrip(".")
    amounts = (str(size.seconds // 3600), "H"), (str(size.seconds // 60 % 60), "M"), (seconds, "S")
    time = "".join(amount + unit for amount, unit in amounts if amount != "0")
    text = (f"{size.days}D" if size.days else "") + (f"T{time}" if time else "")
    return f"{'-' if value.days < 0 else ''}P{text or 'T0S'}"


def _read_fraction(cls: Any, text: str) -> object:
    if re.search(r"e[-+]?[\d_]{4}", text, re.I):  # It would work out every digit.
        raise ValueError(text)
    return cls(text)


def _iso(keywords: dict[str, str]) -> Scalar:
    return Scalar(keywords, lambda cls, text: cls.fromisoformat(text), lambda x: x.isoformat())


def _like(example: str) -> dict[str, str]:
    return {"description": f"Such as {example}"}


@functools.cache
def _table() -> dict[type, Scalar]:
    import fractions
    import ipaddress
    import zoneinfo

    binary = Scalar(
        {}, lambda cls, text: cls(text.encode()), lambda x: x.decode(errors="backslashreplace")
    )
    return {
        str: Scalar({}, write=str.__str__),
        bytes: binary,
        bytearray: binary,
        pathlib.PurePath: Scalar({}),
        decimal.Decimal: Scalar({}),
        fractions.Fraction: Scalar(_like("3/4"), _read_fraction),
        complex: Scalar(_like("1+2j")),
        uuid.UUID: Scalar({"format": "uuid"}),
        datetime.datetime: _iso({"format": "date-time"}),
        datetime.date: _iso({"format": "date"}),
        # The format "time" would demand an offset.
        datetime.time: _iso(_like("07:30:00")),
        datetime.timedelta: Scalar(
            {"format": "duration", **_like("P1DT2H30M")}, _read_duration, _write_duration
        ),
        datetime.timezone: Scalar(
            _like("+01:00"),
            lambda _, text: datetime.datetime.strptime(text.replace("UTC", "") or "Z", "%z").tzinfo,
            lambda zone: datetime.time(tzinfo=zone).isoformat()[8:],
        ),
        zoneinfo.ZoneInfo: Scalar(_like("Europe/Paris")),
        re.Pattern: Scalar(
            {"description": "A regular expression"},
            lambda _, text: re.compile(text),
            lambda pattern: str(pattern.pattern),
        ),
        ipaddress.IPv4Address: Scalar({"format": "ipv4"}),
        ipaddress.IPv6Address: Scalar({"format": "ipv6"}),
        ipaddress.IPv4Interface: Scalar(_like("192.0.2.1/24")),
        ipaddress.IPv6Interface: Scalar(_like("2001:db8::1/32")),
        ipaddress.IPv4Network: Scalar(_like("192.0.2.0/24")),
        ipaddress.IPv6Network: Scalar(_like("2001:db8::/32")),
    }


def scalar_for(cls: type) -> Scalar | None:
    table = _table()
    return next((table[base] for base in cls.__mro__ if base in table), None)


def parse_scalar(cls: type, text: str) -> object | None:
    """The `cls` that the text spells, or None."""
    scalar = scalar_for(cls)
    try:
        return scalar and scalar.read(cls, text)
    except (NameError, AttributeError):  # A bug in a subclass of the user's.
        raise
    except Exception:  # Each of the standard library's parsers has errors of its own.
        return None


def is_numeric(cls: type | None) -> bool:
    return isinstance(cls, type) and issubclass(cls, numbers.Number)
