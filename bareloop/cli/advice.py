"""The library's errors advise a programmer. These say the same in the command's terms."""

import re

from bareloop import ApiError, ApiErrorKind, ConfigError, LoopError
from bareloop.cli.text import describe

_NAMES = {
    "Limits.rounds": "--max-rounds",
    "base_url": "--base-url",
    "give the loop a compactor": "pass --context-window N",
    "use a compactor with the real window": "pass the real one as --context-window",
    "or give the Summarizer another client": "or use another --model",
    "rewind()": "/rewind in the chat",
    "turn(None)": "/retry in the chat",
}
# A provider's own message may well hold these, and there they mean its fields.
_ARGUMENTS = {
    "api_key, a function that returns one": "--api-key-env NAME",
    "api_key": "--api-key-env NAME",
    "max_tokens": "--max-tokens",
    "context_window": "--context-window",
}
_NO_FLAG = re.compile(
    r"; [^;]*ReplyLimits\(\w+=\.\.\.\)| or verify="
    r"|, or (?:use a|give the) StreamHandler (?:to do so automatically|a longer timeout)"
)
_WAYS_OUT = {
    ApiErrorKind.AUTH: ("--api-key-env", "NAME sends the key in that environment variable"),
    ApiErrorKind.CONTEXT_OVERFLOW: ("--context-window", "N keeps a conversation within N tokens"),
}


def name_flags(text: str, names: dict[str, str] = _NAMES) -> str:
    pattern = "|".join(map(re.escape, names))
    return re.sub(rf"(?<![^\s(])(?:{pattern})(?![\w/=])", lambda match: names[match[0]], text)


def advise(error: BaseException) -> str:
    """Describe an error in one line."""
    text = describe(error)
    if isinstance(error, LoopError):
        text = _NO_FLAG.sub("", name_flags(text))
    if isinstance(error, ConfigError):
        text = name_flags(text, _ARGUMENTS)
    if isinstance(error, ApiError) and error.kind in _WAYS_OUT:
        flag, effect = _WAYS_OUT[error.kind]
        text += "" if flag in text else f"; {flag} {effect}"
    return text
