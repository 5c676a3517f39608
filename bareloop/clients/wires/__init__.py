"""The provider protocols. A wire turns a request into bytes and a body into a reply, without I/O.

A `Wire` lives as long as its client, and makes one `Decoder` for each attempt.
"""

import importlib

from bareloop.clients.presets import Preset
from bareloop.clients.wires.base import Wire
from bareloop.clients.wires.decoder import Decoder
from bareloop.clients.wires.errors import error_from_response
from bareloop.clients.wires.settings import ClientSettings

__all__ = ["ClientSettings", "Decoder", "Wire", "error_from_response", "make_wire"]

_WIRES = {
    "openai-chat": ("chat_request", "ChatWire"),
    "openai-responses": ("responses_request", "ResponsesWire"),
    "anthropic": ("anthropic_request", "AnthropicWire"),
    "gemini": ("gemini_request", "GeminiWire"),
}


def make_wire(
    provider: str,
    preset: Preset,
    model: str,
    settings: ClientSettings,
    *,
    base_url: str | None = None,
) -> Wire:
    """`base_url` is the address in use, if not the preset's. Bad settings are a `ConfigError`."""
    module, name = _WIRES[preset.wire]
    cls: type[Wire] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return cls(provider, preset, model, settings, base_url)
