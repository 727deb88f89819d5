from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.moved_names import add_former_names
from tests.processes import Commands

add_former_names()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    with ExitStack() as stack:
        yield Commands(stack, tmp_path)
