"""What the user asks of every request that a client makes."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from bareloop.clients.models import LEVELS, ModelProfile
from bareloop.errors import ConfigError
from bareloop.support import require_number

#: The efforts, with the budgets that stand for them where a provider takes only one or the other.
_BUDGETS = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 20480,
    "max": 24576,
}


def _json_object(value: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**(value or {})}, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as exc:
        raise ConfigError(f"extra_body must be a dict of JSON data: {exc}") from None
    return copy


@frozen(kw_only=True)
class ClientSettings:
    """The arguments of `open_client` that shape a request, checked, and in each form it needs."""

    max_tokens: int | None = None
    temperature: float | None = None
    #: An effort, a budget in tokens, or on or off. None leaves it to the provider.
    reasoning: str | int | bool | None = None
    #: Laid over the request: objects are merged, lists are extended, and None removes a field.
    extra_body: dict[str, Any] = field(default=None, converter=_json_object, repr=False)
    #: Whether to send cache markers, where caching must be asked for.
    cache: bool = True
    #: Corrects what is known about the model.
    profile: ModelProfile | None = None

    def __attrs_post_init__(self) -> None:
        require_number("max_tokens", self.max_tokens, least=1, whole=True, optional=True)
        require_number("temperature", self.temperature, optional=True)
        if self.temperature == math.inf:
            raise ConfigError("temperature must be finite")
        reasoning = self.reasoning
        is_budget = isinstance(reasoning, int) and reasoning >= 0
        if not (reasoning is None or is_budget or reasoning in list(_BUDGETS)):
            raise ConfigError(
                f"reasoning is one of {list(_BUDGETS)}, a budget in tokens, True or False, "
                f"not {reasoning!r}"
            )

    @property
    def effort(self) -> str | None:
        if self.reasoning is None or isinstance(self.reasoning, str):
            return self.reasoning
        if self.reasoning is True:
            return "medium"
        # Only the efforts that every reasoning model knows.
        enough = (e for e in ("none", "low", "medium") if self.reasoning <= _BUDGETS[e])
        return next(enough, "high")

    def effort_among(self, levels: Sequence[str] | None) -> str | None:
        """The effort, or the next of a model's `levels` above it, or else the highest."""
        if self.effort is None or levels is None:
            return self.effort
        enough = (each for each in LEVELS[LEVELS.index(self.effort) :] if each in levels)
        return next(enough, levels[-1] if levels else None)

    @property
    def budget(self) -> int:
        return self.exact_budget or _BUDGETS[self.effort or "none"]

    @property
    def exact_budget(self) -> int | None:
        """The budget, if that is what the user gave."""
        return self.reasoning if type(self.reasoning) is int else None
