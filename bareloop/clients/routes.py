"""From a model's name and its settings to the provider and the protocol that serve it."""

from typing import TYPE_CHECKING

from bareloop.clients.presets import PRESETS
from bareloop.errors import ConfigError, advised

if TYPE_CHECKING:
    from bareloop.clients.wires import ClientSettings

# The fields of Chat Completions that Responses refuses.
_CHAT_FIELDS = frozenset(
    (
        *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"),
        *("max_completion_tokens", "max_tokens", "messages", "modalities", "n", "prediction"),
        *("presence_penalty", "reasoning_effort", "response_format", "seed", "stop", "verbosity"),
        "web_search_options",
    )
)
# Both have these fields, but only Chat has these keys inside them.
_CHAT_SHAPES = {
    "tools": {"function", "custom"},
    "tool_choice": {"function", "custom", "allowed_tools"},
    "stream_options": {"include_usage"},
}
# The models that OpenAI serves on Chat alone.
_CHAT_MODELS = ("-search-", "audio")
_LEAST_RESPONSES_TOKENS = 16


def split_model(model: str) -> tuple[str, str]:
    """The provider and the model's name in "provider:model"."""
    _require_line(model)
    provider, colon, name = (part.strip() for part in model.partition(":"))
    if provider == "local":
        return provider, name or "default"
    if provider in PRESETS:
        if not name:
            raise ConfigError(f"{model!r} names no model; write it as '{provider}:MODEL'")
        is_claude = provider == "vertex" and name.startswith("claude")
        return "vertex-anthropic" if is_claude else provider, name

    import difflib

    known = sorted([*PRESETS, "local"])
    problem = f"unknown provider {provider!r}" if colon else f"{model!r} is not 'provider:model'"
    near = " or ".join(map(repr, difflib.get_close_matches(provider.lower(), known, n=2)))
    error = ConfigError(
        f"{problem}{f' (did you mean {near}?)' if near else ''}; the providers are "
        f"{', '.join(known)}"
    )
    raise advised(error, "base_url", "for any other, use openai-chat with a base_url")


def sibling_model(provider: str, model: str) -> str:
    """The name of another model of this provider, given with or without "provider:"."""
    _require_line(model)
    first, colon, _ = model.partition(":")
    is_full = colon and first.strip() in (*PRESETS, "local")
    other, name = split_model(model if is_full else f"{provider}:{model}")
    if other != provider:
        raise ConfigError(
            f"{model!r} is a model of {other}, and this client is connected to {provider}; use "
            f"open_client for it, or write '{provider}:{model}' if that is the model's whole name"
        )
    return name


def needs_chat(model: str, settings: "ClientSettings") -> bool:
    """Whether OpenAI would take these requests on Chat Completions only."""
    if getattr(settings.profile, "wire", None) == "openai-chat":
        return True
    if settings.max_tokens and settings.max_tokens < _LEAST_RESPONSES_TOKENS:
        return True
    extra_body = settings.extra_body
    for name, keys in _CHAT_SHAPES.items():
        value = extra_body.get(name)
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict) and not keys.isdisjoint(item) for item in items):
            return True
    return not _CHAT_FIELDS.isdisjoint(extra_body) or any(each in model for each in _CHAT_MODELS)


def _require_line(model: object) -> None:
    if not (isinstance(model, str) and model.isprintable()):
        raise ConfigError(f"a model is named by one line of text, 'provider:model', not {model!r}")
