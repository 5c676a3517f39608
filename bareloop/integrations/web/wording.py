"""What a browser is told when something fails.

The text of an error may quote a key, a path or a proxy's page, so none of it is passed on.
"""

from bareloop import ApiError, ConfigError, LimitExceeded, Outcome, SessionError, ToolResult
from bareloop.secrets import get_logger

logger = get_logger("bareloop.web")

_SEE_LOG = "The server's log has the details."
_BROKE_OFF = "The model's answer broke off. Try again."
_API_ERRORS = {
    "auth": f"The model's provider did not accept this server's credentials. {_SEE_LOG}",
    "bad_request": f"The model's provider refused the request. {_SEE_LOG}",
    "context_overflow": (
        "This is more than the model can read at once. Send a shorter message, "
        "edit an earlier one, or start a new chat."
    ),
    "quota": "This server's account with the model's provider has run out of credit.",
    "rate_limit": "The model's provider is getting too many requests. Try again in a moment.",
    "server": "The model's provider has a problem. Try again in a moment.",
    "network": "The connection to the model failed. Try again in a moment.",
    "malformed": "The model gave no usable answer. Try again, or reword the message.",
    "timeout": "The model took too long to answer. Try again.",
}


class Refused(Exception):
    """A request that changes nothing, with its status and words that are fit for a browser."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def explain(error: BaseException | None) -> str:
    match error:
        case ApiError(kind=kind, status=status):
            text = _API_ERRORS.get(kind, _BROKE_OFF)
            return f"{text} (HTTP {status})" if status and status >= 400 else text
        case LimitExceeded(limit=limit):
            return f"The agent reached its limit on {limit.replace('_', ' ')} for one message."
        case ConfigError():
            return (
                "The agent could not take this message. The model may not read its attachments, "
                f"or a tool of the page may have a name that is taken. {_SEE_LOG}"
            )
        case SessionError():
            return "The chat is not available just now. Try again in a moment."
    return f"Something went wrong on the server. {_SEE_LOG}"


def failure_of(result: ToolResult, *, verbatim: bool) -> str | None:
    """What to show for a call that gave no output."""
    match result.outcome:
        case Outcome.OK:
            return None
        case Outcome.NOT_STARTED:
            return "The tool was not run."
        case Outcome.DENIED:
            return "The call was denied."
        case Outcome.INTERRUPTED if not verbatim:
            return "The tool was interrupted. It may have had its effect."
    return result.text if verbatim else "The tool failed."
