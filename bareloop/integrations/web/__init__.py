"""A `Runner`'s conversations for browsers: a chat page, the AI SDK's stream and AG-UI."""

from bareloop.adapters import require_extra

require_extra("web", "starlette", "markdown_it", "linkify_it", "pygments", "charset_normalizer")

from bareloop.integrations.web.app import create_app, serve  # noqa: E402

__all__ = ["create_app", "serve"]
