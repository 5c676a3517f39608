"""Credentials, kept out of the error texts that reach a model, a store or a log."""

import logging
import re
import traceback

_HIDDEN = "[hidden]"
_SECRET_NAME = (
    r"(?:api[-_]?key|access[-_]?key|private[-_]?key|account[-_]?key|subscription[-_]?key"
    r"|secret(?:[-_]?key)?|token|password|passwd|pwd|passphrase|credentials?|signature)"
)
# In each pattern, the group `keep` stays and the rest of the match is hidden.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # The password in a URL, which may itself hold an "@", or a token in place of its user.
        r"(?P<keep>://[^\s/:@]{0,256}:)(?!\d{1,5}(?:[/?#\s]|$))[^\s'\"]{1,1024}(?=@)",
        r"(?P<keep>://)[\w.~%-]{16,1024}(?=@)",
        # Query parameters whose names are too common to hide anywhere else.
        r"(?P<keep>[?&](?:key|sig|auth|code|pass|session|jwt)=)[^\s&'\"#]+",
        # Headers, also as Python prints a dict or a list of pairs.
        r"(?P<keep>(?:authorization|cookie)['\"]?\s{0,8}[:=,]\s{0,8}b?['\"]?)[^\r\n'\"]+",
        r"(?P<keep>\bbearer\s)(?=[\w.~+/-]{0,64}[\d_-])[\w.~+/-]{8,}=*",
        # A setting with a telling name, quoted or not.
        rf"(?P<keep>{_SECRET_NAME}['\"]?\s{{0,8}}[:=]\s{{0,8}}b?(?P<quote>['\"]))"
        r"(?:(?!(?P=quote))[^\r\n]){4,4096}",
        rf"(?P<keep>{_SECRET_NAME}=|--{_SECRET_NAME}(?:\s|', '))[^\s&;,'\"]+",
        rf"(?P<keep>(?:[-_]token|(?!token){_SECRET_NAME})(?::\s?|\s=\s))(?![a-z]{{1,7}}\s)[^\s&;,'\"]+",
        # Keys that show what they are by their shape.
        r"(?P<keep>\b)(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AIza)"
        r"[\w-]{16,}",
        r"(?P<keep>\b)(?-i:A[KS]IA[A-Z0-9]{16})\b",
        r"(?P<keep>(?<![\w-]))(?-i:eyJ)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]+",
        r"(?P<keep>PRIVATE KEY-----)(?:[\w+/=\s]|\\[nr]){16,}",
    )
]


def hide_credentials(text: str) -> str:
    """The text with the passwords, keys and tokens that can be recognized left out."""
    for pattern in _PATTERNS:
        text = pattern.sub(lambda match: match["keep"] + _HIDDEN, text)
    return text


def get_logger(name: str = "bareloop") -> logging.Logger:
    """A logger whose messages and tracebacks pass through `hide_credentials`."""
    logger = logging.getLogger(name)
    logger.addFilter(_hide_in_record)
    return logger


def _hide_in_record(record: logging.LogRecord) -> bool:
    if (hidden := hide_credentials(message := record.getMessage())) != message:
        record.msg, record.args = hidden, None
    if record.exc_info and record.exc_info[1] is not None:
        text = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (hidden := hide_credentials(text)) != text:
            # A handler may format the exception itself, so it must not get it.
            record.exc_info, record.exc_text = None, hidden
    return True
