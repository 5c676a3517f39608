"""Credentials, kept out of the error texts that reach a model, a store or a log."""

import logging
import re
import traceback

_HIDDEN = "[hidden]"
_SECRET_NAME = (
    r"(?:api[-_]?key|access[-_]?key|private[-_]?key|account[-_]?key|subscription[-_]?key"
    r"|secret(?:[-_]?key)?|token|password|passwd|pwd|passphrase|credentials?|signature"
    r"|(?-i:_KEY|_PASS))"
)
_QUOTE = r"\\{0,3}['\"]"  # It is escaped where JSON lies inside other text.
_OPENING = rf"b?(?P<quote>{_QUOTE})"
_TO_CLOSING = r"(?:(?!(?P=quote))[^\r\n]){4,4096}"
_KEY_PREFIXES = (
    "sk- sk_live_ sk_test_ rk_live_ rk_test_ whsec_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- "
    "xoxa- xoxb- xoxc- xoxe- xoxp- xoxr- xoxs- hf_ aiza ya29. gsk_ xai- pypi-age"
)

# In each pattern, the group `keep` stays and the rest of the match is hidden. Matching is slow, so
# a pattern is tried only on a text that has one of the words which it is listed under.
_SHAPES = {
    "@": (
        # The password in a URL, which may itself hold an "@", or a token in place of its user.
        r"(?P<keep>://[^\s/:@]{0,256}:)(?!\d{1,5}(?:[/?#\s]|$))[^\s'\"]{1,1024}(?=@)",
        r"(?P<keep>://)[\w.~%-]{16,1024}(?=@)",
        r"(?P<keep>:)[^\s'\":]{1,256}(?=@(?:tcp|unix)\()",
    ),
    "hooks /bot": (
        # Addresses whose path is the secret: those of webhooks and bots.
        r"(?P<keep>hooks\.slack\.com/\w{1,16}/|/api/webhooks/\d{1,24}/|/bot\d{5,16}:)[\w/-]+",
    ),
    "? &": (
        # Query parameters whose names are too common to hide anywhere else.
        r"(?P<keep>[?&](?:key|appid|sig|auth|code|pass|session|jwt)=)[^\s&'\"#]+",
    ),
    "auth cookie bearer": (
        # Headers, also as Python prints a dict or a list of pairs, and as HTTP libraries take them.
        r"(?P<keep>(?:authorization|cookie)['\"]?\s{0,8}[:=,]\s{0,8}b?['\"]?)[^\r\n'\"]+",
        r"(?P<keep>\bbearer\s)(?=[\w.~+/-]{0,64}[\d_-])[\w.~+/-]{8,}=*",
        rf"(?P<keep>auth=\(['\"][^'\"]{{0,256}}['\"],\s?{_OPENING}){_TO_CLOSING}",
    ),
    "key secret token pass pwd credential signature": (
        # A setting with a telling name: quoted, in a pair, bare, in a URL, or in XML.
        rf"(?P<keep>{_SECRET_NAME}(?:{_QUOTE})?\s{{0,8}}[:=]\s{{0,8}}{_OPENING}){_TO_CLOSING}",
        rf"(?P<keep>\(b?['\"]x-[\w-]{{0,64}}{_SECRET_NAME}['\"],\s{_OPENING}){_TO_CLOSING}",
        rf"(?P<keep>{_SECRET_NAME}(?:=|%3D)|--{_SECRET_NAME}(?:\s|', '))[^\s&;,'\"]+",
        rf"(?P<keep>(?:[-_]token|(?!token){_SECRET_NAME})(?::\s?|\s=\s))(?![a-z]{{1,7}}\s)[^\s&;,'\"]+",
        rf"(?P<keep>{_SECRET_NAME}>)[^<>]{{1,4096}}+(?=</)",
    ),
    "password identified curl mysql": (
        # Passwords as SQL and as commands take them.
        rf"(?P<keep>(?:(?-i:PASSWORD)|with password|identified by)\s{_OPENING}){_TO_CLOSING}",
        r"(?P<keep>(?<![\w-])(?:-u|--user)(?:[\s=]|', ')[^\s:'\"]{1,256}:)[^\s'\"]+",
        r"(?P<keep>\bmysql\w{0,8}\b[^\r\n]{0,256}?[\s'](?-i:-p))[^\s'\"]+",
    ),
    # Keys that show what they are by their shape.
    _KEY_PREFIXES: (
        rf"(?P<keep>\b)(?:{'|'.join(map(re.escape, _KEY_PREFIXES.split()))})[\w-]{{16,}}",
    ),
    "akia asia eyj private": (
        r"(?P<keep>\b)(?-i:A[KS]IA[A-Z0-9]{16})\b",
        r"(?P<keep>(?<![\w-]))(?-i:eyJ)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]+",
        r"(?P<keep>PRIVATE KEY-----)(?:[\w+/=\s]|\\[nr]){16,}",
    ),
}


def hide_credentials(text: str) -> str:
    """The text with the passwords, keys and tokens that can be recognized left out."""
    lowered = text.lower()
    for words, patterns in _SHAPES.items():
        if any(word in lowered for word in words.split()):
            for pattern in patterns:
                text = re.sub(pattern, rf"\g<keep>{_HIDDEN}", text, flags=re.IGNORECASE)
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
