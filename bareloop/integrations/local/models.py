"""From a model's name to a folder with its files. It blocks, so it runs in the worker."""

import json
import re
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from tqdm import tqdm  # type: ignore[import-untyped]

from bareloop import ApiError, ApiErrorKind, ConfigError, LoopError
from bareloop.integrations.local.leftovers import remove_leftovers

DEFAULT = "Qwen/Qwen3-0.6B"
# Those under 1 GB, by their score in benchmarks/tool_tasks.py.
FALLBACKS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")

_HUB_ID = re.compile(r"\w+([.-]\w+)*/\w+([.-]\w+)*")
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")
_INDEX = "model.safetensors.index.json"
_SMALL = (*_SETTINGS, _INDEX, "generation_config.json", "chat_template.jinja")
_WEIGHTS = "model*.safetensors"
_LAYOUT = "a model needs safetensors weights, " + ", ".join(_SETTINGS)

#: Takes `note=`, text for the user's stderr, or `download=`, the folder that is being filled.
Tell = Callable[..., None]


def find(model: str, tell: Tell) -> tuple[str, Path]:
    """The model's full name and its folder."""
    if model in ("", "default"):
        return _default(tell)
    folder = Path(model).expanduser()
    if folder.is_dir():
        if absent := _absent(folder):
            raise ConfigError(f"the folder {model!r} has no {absent}; {_LAYOUT}")
        return model, folder.resolve()
    if not _HUB_ID.fullmatch(model):
        raise ConfigError(
            f"{model!r} is not a folder, nor a Hugging Face id such as {DEFAULT}; "
            "give one of those, or use local:default"
        )
    return model, _cached(model) or _download(model, _listing(model), tell)


def _default(tell: Tell) -> tuple[str, Path]:
    """The best model that is cached or can be downloaded."""
    cached = {model: _cached(model) for model in (DEFAULT, *FALLBACKS)}
    has_spare = any(cached.values())
    failures: list[LoopError] = []
    for model, folder in cached.items():
        refused = all(isinstance(each, ConfigError) for each in failures)
        if not (folder or refused):
            continue  # The network is down.
        try:
            # With another model at hand, a slow hub is not worth waiting for.
            listing = set() if folder else _listing(model, timeout=3 if has_spare else 30)
            if failures:
                why = "the hub refused" if refused else "could not download"
                tell(note=f"bareloop: {why} {DEFAULT}; using the smaller {model}\n")
            return model, folder or _download(model, listing, tell)
        except LoopError as error:
            failures.append(error)
    raise failures[-1]


def _absent(folder: Path) -> str | None:
    """The first file that the folder lacks, as after a download that was cut short."""
    weights = {"model.safetensors"}
    if (folder / _INDEX).is_file():
        weights = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    names = (*_SETTINGS, *sorted(weights))
    return next((name for name in names if not (folder / name).is_file()), None)


def _cached(model: str) -> Path | None:
    config = hub.try_to_load_from_cache(model, "config.json")
    if isinstance(config, str) and not _absent(Path(config).parent):
        return Path(config).parent
    return None


def _listing(model: str, timeout: float = 30) -> set[str]:
    try:
        return {file.rfilename for file in hub.model_info(model, timeout=timeout).siblings or ()}
    except Exception as error:
        raise _explain(model, error) from error


def _download(model: str, listing: set[str], tell: Tell) -> Path:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            ours = {
                "file": SimpleNamespace(write=lambda text: tell(note=text)),
                "disable": hub.constants.HF_HUB_DISABLE_PROGRESS_BARS,
                "desc": options.get("desc", "").rpartition("/")[2],
                "mininterval": 0.5,
                "ncols": 79,
            }
            super().__init__(**options | ours)

    weights = sorted(name for name in listing if fnmatch(name, _WEIGHTS) and "/" not in name)
    if not (weights and listing.issuperset(_SETTINGS)):
        raise ConfigError(f"{model} is not in a format that runs here; {_LAYOUT}")
    repository = Path(hub.constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    remove_leftovers(repository)
    tell(download=str(repository))
    try:
        for name in sorted(listing.intersection(_SMALL)):
            hub.hf_hub_download(model, name)
        # The weights come last, so a folder that has them has everything.
        tell(note=f"bareloop: downloading {model}, once, to {hub.constants.HF_HUB_CACHE}\n")
        paths = [hub.hf_hub_download(model, name, tqdm_class=Bar) for name in weights]
    except Exception as error:
        raise _explain(model, error) from error
    return Path(paths[0]).parent


def _explain(model: str, error: Exception) -> LoopError:
    for cause in (error, error.__cause__):
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status in (401, 403, 404):
            return ConfigError(
                f"{model!r} is not a folder, and the hub refused it (HTTP {status}); check the "
                "spelling, and set HF_TOKEN if the model is private or gated"
            )
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return ApiError(
        f"could not download {model} from {hub.constants.ENDPOINT} ({detail}); the first use "
        "needs a network connection and disk space, or give a model's folder as local:PATH",
        kind=ApiErrorKind.NETWORK,
    )
