"""The tests of every engine, with this folder's fixtures."""

from tests.runner.test_runner import *  # noqa: F403
from tests.runner.test_waiting import *  # noqa: F403
