"""Where a provider is, and whether the key in its environment variable belongs there."""

import os
import re

import httpx

from bareloop.clients.environment import is_loopback, is_reachable
from bareloop.clients.presets import PRESETS
from bareloop.errors import ConfigError

# What fills in a preset's `url_template`: the variables that the clouds' own SDKs read.
_PARTS = {
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "project": ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
    "location": ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
    "resource": ("ANTHROPIC_FOUNDRY_RESOURCE",),
}
# Any look-alike server may be behind these names, so they do not say whose key it wants.
_PROTOCOL_NAMES = ("openai-chat", "openai-responses")


def address_of(provider: str, base_url: str | None) -> httpx.URL:
    preset = PRESETS[provider]
    if base_url is not None:
        return _parse_url("base_url", base_url)
    if gateway := gateway_of(provider):
        return _parse_url(str(preset.url_variable), gateway)
    if preset.base_url:
        return httpx.URL(preset.base_url)
    if not preset.url_template:
        raise ConfigError(f"{provider} has an address for each account: give it as base_url")
    parts = {name: _part(provider, name) for name in _PARTS if f"{{{name}}}" in preset.url_template}
    url = preset.url_template.format(**parts, vertex_host=_vertex_host(parts.get("location")))
    return _parse_url(f"the address of {provider}", url)


def gateway_of(provider: str) -> str:
    """The address that the environment puts in place of the provider's, if any."""
    variable = PRESETS[provider].url_variable
    return os.environ.get(variable, "").strip() if variable else ""


def _part(provider: str, name: str) -> str:
    variables = _PARTS[name]
    if PRESETS[provider].wire == "anthropic" and name in ("project", "location"):
        variables = variables[::-1]  # Claude may be in another place than Gemini.
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            # All but a project go into the host's name, and so decide who gets the key.
            if not re.fullmatch(r"[\w.:-]+" if name == "project" else r"[\w-]+", value, re.ASCII):
                raise ConfigError(
                    f"{variable} must be the bare name of a {name}, not a URL or path"
                )
            return value
    if name == "location":
        return "global"
    raise ConfigError(f"{provider} needs a {name}: set {variables[0]}, or pass base_url")


def _vertex_host(location: str | None) -> str:
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com".removeprefix("global-")


def _parse_url(source: str, text: object) -> httpx.URL:
    try:
        url = httpx.URL(str(text).strip())
    except (httpx.InvalidURL, ValueError):
        url = None
    if url is None or url.scheme not in ("http", "https") or not is_reachable(url):
        shown = re.sub(r"(?s)(?:(?<=//)|^(?!.*//)).*@|(?<=\?).*", "...", str(text)[:2000])
        raise ConfigError(
            f"{source} must be an http or https URL such as 'http://localhost:8080/v1', "
            f"not {shown[:200]!r}"
        )
    return url


def is_vendors(provider: str, url: httpx.URL) -> bool:
    """Whether this is the provider's own host, or a regional one under it."""
    home = httpx.URL(PRESETS[provider].base_url or "").host
    return url.scheme == "https" and f".{url.host}".endswith(f".{home}")


def may_get_key(provider: str, url: httpx.URL) -> bool:
    """Whether the key in the provider's environment variable may go to a `base_url`."""
    if str(url).rstrip("/") == gateway_of(provider).rstrip("/"):
        return True
    home = httpx.URL(PRESETS[provider].base_url or "").host
    if not home or is_loopback(home):
        # It has no address of its own, so any will do but another provider's.
        taken = (httpx.URL(each.base_url or "").host for each in PRESETS.values())
        return is_loopback(url.host) or url.host not in taken
    if is_loopback(url.host):
        return provider not in _PROTOCOL_NAMES
    return is_vendors(provider, url)
