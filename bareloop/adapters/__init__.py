"""What a client, a session or another adapter of your own may need beyond `bareloop` itself.

The integrations and the test kit are built on these names, and on nothing more private.
`bareloop.adapters.processes` runs child processes.
"""

from bareloop.clients.wires.errors import error_from_response
from bareloop.compaction.estimate import estimate_text
from bareloop.conversation.arguments import parse_arguments
from bareloop.conversation.history import History
from bareloop.conversation.media import MAX_IMAGE_BYTES, MAX_PDF_BYTES
from bareloop.conversation.rules import unfinished, user_message
from bareloop.conversation.text import MAX_JSON_DEPTH, parse_json, shorten, valid_unicode
from bareloop.plugins import caller_plugins
from bareloop.support import (
    Protected,
    open_plain_nursery,
    require_extra,
    require_number,
    require_trio,
    seconds,
)

__all__ = [
    "MAX_IMAGE_BYTES",
    "MAX_JSON_DEPTH",
    "MAX_PDF_BYTES",
    "History",
    "Protected",
    "caller_plugins",
    "error_from_response",
    "estimate_text",
    "open_plain_nursery",
    "parse_arguments",
    "parse_json",
    "require_extra",
    "require_number",
    "require_trio",
    "seconds",
    "shorten",
    "unfinished",
    "user_message",
    "valid_unicode",
]
