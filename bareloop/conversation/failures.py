"""Errors as JSON-ready dicts. Every turn may need this, so it is apart from `serial` and cattrs."""

from collections.abc import Mapping
from typing import Any

from bareloop import errors
from bareloop.errors import ConfigError, LoopError
from bareloop.secrets import hide_credentials

# Most specific first. Any other exception keeps only its message.
ERRORS: dict[str, tuple[type[BaseException], tuple[str, ...]]] = {
    "turn_cancelled": (errors.TurnCancelled, ("reason",)),
    "api_error": (
        errors.ApiError,
        ("kind", "retryable", "status", "code", "request_id", "retry_after", "phase", "earlier"),
    ),
    "limit_exceeded": (errors.LimitExceeded, ("limit",)),
    "session_error": (errors.SessionError, ("kind", "exit_code")),
    "config_error": (ConfigError, ()),
    "error": (BaseException, ()),
}


def storable_error(error: BaseException) -> BaseException:
    """A copy without frames. An exception from users' code may hold anything, so only its name."""
    if isinstance(error, LoopError):
        return error_from_dict(error_to_dict(error))
    return LoopError(f"the turn's code raised {type(error).__name__}")


def error_to_dict(error: BaseException) -> dict[str, Any]:
    tag = next(tag for tag, (cls, _) in ERRORS.items() if isinstance(error, cls))
    data: dict[str, Any] = {"type": tag, "message": hide_credentials(str(error))}
    for name in ERRORS[tag][1]:
        value = getattr(error, name)
        if name == "earlier":
            # Each has an `earlier` of its own, so keeping those would grow exponentially.
            data[name] = [error_to_dict(each) for each in map(_alone, value)]
        else:
            data[name] = value if isinstance(value, int | float | None) else str(value)
    return data


def _alone(error: errors.ApiError) -> errors.ApiError:
    fields = {name: getattr(error, name) for name in ERRORS["api_error"][1] if name != "earlier"}
    return errors.ApiError(str(error), **fields)


def error_from_dict(data: Mapping[str, Any]) -> BaseException:
    cls, names = ERRORS[data["type"]]
    fields = {name: data[name] for name in names if name in data}
    if cls is errors.TurnCancelled:
        return cls(**fields)
    if "earlier" in fields:
        fields["earlier"] = map(error_from_dict, fields["earlier"])
    return (LoopError if cls is BaseException else cls)(data["message"], **fields)
