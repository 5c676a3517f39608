import os
import re

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from whichever of our modules are imported, and has no setting
# against that. The examples would then change with the choice of tests and with any edit.
providers.is_local_module_file = lambda path: False

_OUTSIDE = re.compile(
    r"API_KEY$|_BASE_URL$|_PROXY$|^(OPENAI|AZURE|ANTHROPIC|GEMINI|GOOGLE|BARELOOP|OTEL|TEMPORAL)_"
    r"|^(AWS|CLOUD_ML)_|^PG[A-Z]+$|^HF_TOKEN$",
    re.I,
)


def pytest_configure(config):
    # xdist would start the files with the fewest tests last, and those are the slowest.
    config.option.loadscopereorder = False


@pytest.fixture(autouse=True, scope="session")
def no_provider_settings(tmp_path_factory):
    """No test may pick up a real key, address or proxy, or the user's settings and chats."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if _OUTSIDE.search(name):
                patch.delenv(name)
        for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("user")))
        yield
