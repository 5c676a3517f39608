"""What is known about models, by family."""

import re
from typing import Literal, get_args

from attrs import asdict, evolve, frozen

from bareloop.errors import ConfigError
from bareloop.support import require_number

#: The levels of reasoning, from the least.
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_WireName = Literal["openai-chat", "openai-responses", "anthropic", "gemini"]
_When = Literal["always", "without_reasoning", "never"]


@frozen(kw_only=True)
class ModelProfile:
    """What a model can take. A field that is None is not known, so settings go out as given.

    `wire` is the protocol of the model's own vendor. `context_window` and `max_output_tokens`
    count tokens. `reasoning` lists the levels that it accepts, with "none" if it can be kept from
    thinking, and `reasons_by_default` says whether it thinks unasked. `temperature` and
    `forced_calls` say when it accepts those: "always", "without_reasoning" or "never".

    As `open_client(profile=...)`, the fields that you set replace those of `profile_of(model)`.
    """

    wire: _WireName | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None
    reasoning: tuple[str, ...] | None = None
    reasons_by_default: bool | None = None
    temperature: _When | None = None
    forced_calls: _When | None = None

    def __attrs_post_init__(self) -> None:
        for name in ("context_window", "max_output_tokens"):
            require_number(name, getattr(self, name), least=1, whole=True, optional=True)
        for name, kind in (("wire", _WireName), ("temperature", _When), ("forced_calls", _When)):
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise ConfigError(f"a profile's {name} is one of {get_args(kind)}, not {value!r}")
        if (levels := self.reasoning) is not None:
            if not isinstance(levels, tuple | list) or any(each not in LEVELS for each in levels):
                raise ConfigError(f"a profile's reasoning lists some of {LEVELS}, not {levels!r}")
            object.__setattr__(self, "reasoning", tuple(each for each in LEVELS if each in levels))


_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_MAX = (*_LOW_TO_HIGH, "xhigh", "max")
_OFF_TO_MAX = ("none", *_LOW_TO_MAX)

_EARLY_CLAUDE = ModelProfile(
    wire="anthropic",
    context_window=200_000,
    reasons_by_default=False,
    temperature="without_reasoning",
    forced_calls="without_reasoning",
)
_CLAUDE = ModelProfile(
    wire="anthropic",
    context_window=1_000_000,
    max_output_tokens=128_000,
    reasoning=_LOW_TO_MAX,
    reasons_by_default=True,
    temperature="never",
    forced_calls="never",
)
_WILLING_CLAUDE = evolve(_CLAUDE, reasoning=_OFF_TO_MAX, forced_calls="always")
_GPT = ModelProfile(
    wire="openai-responses",
    context_window=1_050_000,
    reasoning=_OFF_TO_MAX,
    reasons_by_default=True,
    temperature="without_reasoning",
)
_EARLY_GPT = evolve(_GPT, reasoning=_OFF_TO_MAX[:-1], reasons_by_default=False)
_PRO_GPT = evolve(_GPT, reasoning=("medium", "high", "xhigh"))
_PLAIN_GPT = ModelProfile(wire="openai-responses", reasoning=(), reasons_by_default=False)
_GEMINI = ModelProfile(wire="gemini", context_window=1_000_000, reasoning=_LOW_TO_HIGH)

# The first match counts. A name is in lower case, with "-" for ".". A version that is newer than
# any here gets the strictest row of its line.
_FAMILIES = {
    r"claude-([23]|[a-z]+-4(-[01])?(?!-?\d\b))": _EARLY_CLAUDE,
    r"claude-[a-z]+-4-5": evolve(_EARLY_CLAUDE, max_output_tokens=64_000),
    r"claude-[a-z]+-4-6": evolve(
        _WILLING_CLAUDE,
        reasoning=("none", *_LOW_TO_HIGH, "max"),
        reasons_by_default=False,
        temperature="without_reasoning",
    ),
    r"claude-[a-z]+-4-[7-9]": evolve(_WILLING_CLAUDE, reasons_by_default=False),
    r"claude-((opus|sonnet)-5(?!-[1-9]\b)|haiku-5-5)": _WILLING_CLAUDE,
    r"claude-sonnet-5-5": evolve(_CLAUDE, reasoning=_OFF_TO_MAX),
    r"claude-[a-z]+-5(?!-[1-9]\b)": evolve(_CLAUDE, forced_calls="always"),
    r"claude-[a-z]+-[5-9]": _CLAUDE,
    r"gpt-4o": evolve(_PLAIN_GPT, context_window=128_000),
    r"gpt-4-1": evolve(_PLAIN_GPT, context_window=1_000_000),
    r"gpt-5-[23]-pro": evolve(_PRO_GPT, context_window=400_000),
    r"gpt-5-[45]-pro": _PRO_GPT,
    r"gpt-5-[1-5]-chat": evolve(_GPT, context_window=128_000, reasoning=("medium",)),
    r"gpt-5-1": evolve(_EARLY_GPT, context_window=400_000, reasoning=("none", *_LOW_TO_HIGH)),
    r"gpt-5-([23]|4-mini|4-nano)": evolve(_EARLY_GPT, context_window=400_000),
    r"gpt-5-4": _EARLY_GPT,
    r"gpt-5-5": evolve(_EARLY_GPT, reasons_by_default=True),
    r"gpt-(5-6|6-sol|6-luna)": _GPT,
    r"gpt-6-1-terra": evolve(_GPT, max_output_tokens=128_000),
    r"gpt-[6-9]": evolve(_GPT, reasoning=_LOW_TO_MAX, temperature="never"),
    r"gpt-oss": ModelProfile(reasoning=_LOW_TO_HIGH, reasons_by_default=True),
    r"(mistral|magistral)-[a-z]+-2[345]\d\d": ModelProfile(reasoning=()),
    r"(mistral|magistral)-(small|medium)": ModelProfile(reasoning=("none", "high")),
    r"mistral-large-(4|latest)": ModelProfile(reasoning=_LOW_TO_HIGH, reasons_by_default=True),
    r"gemini-.*(image|banana|tts)": ModelProfile(wire="gemini"),
    r"gemini-2": evolve(_GEMINI, reasoning=None),
    r"gemini-3(-[1-6])?-flash": evolve(_GEMINI, reasoning=("minimal", *_LOW_TO_HIGH)),
    r"gemini-4-(hydrogen|neon)": evolve(_GEMINI, reasoning=(*_LOW_TO_HIGH, "xhigh")),
    r"gemini-([3-9]|[a-z-]+-latest)": _GEMINI,
    r"gemma-4": ModelProfile(wire="gemini", reasoning=("minimal", "high")),
    r"deepseek-(flash|v4(p\d)?)": ModelProfile(
        wire="openai-chat",
        context_window=1_000_000,
        reasoning=("none", "low", "high", "max"),
        reasons_by_default=True,
        forced_calls="without_reasoning",
    ),
}


def profile_of(model: str, override: ModelProfile | None = None) -> ModelProfile:
    """What is known about the model of this name, with the fields that `override` sets.

    A provider, cloud or router may come before the name, as in "anthropic/claude-sonnet-5.5", and
    a date after it. For a name that is not known, every field is None.
    """
    if not isinstance(override, ModelProfile | None):
        raise ConfigError(f"profile must be a ModelProfile, not a {type(override).__name__}")
    name = model.lower().replace(".", "-")
    matches = (each for family, each in _FAMILIES.items() if re.search(rf"\b{family}\b", name))
    known = next(matches, ModelProfile())
    if override is None:
        return known
    return evolve(known, **asdict(override, filter=lambda _, value: value is not None))


def claude_version(model: str) -> float | None:
    """The version in the name of a Claude model, such as 4.5."""
    found = re.search(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d))?(?!\d)", model.lower())
    return float(f"{found[1]}.{found[2] or 0}") if found else None
