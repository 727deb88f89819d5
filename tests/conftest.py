from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from pubsub_udp import compiled
from tests.forms import IS_COMPILED, refuse_patches_of_compiled_code
from tests.moved_names import add_former_names
from tests.processes import Commands

# These test the compiled modules, and what stands directly on them. The others would double the run's time.
IN_BOTH_FORMS = (
    "wire/",
    "released/test_wire.py",
    "released/test_compact_wire.py",
    "matching/",
    "transport/",
    "client/",
    "runtime/",
    "test_blocking.py",
)

add_former_names()
if IS_COMPILED:
    refuse_patches_of_compiled_code()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    if compiled.wanted_form() == compiled.COMPILED and not IS_COMPILED:
        raise pytest.UsageError(f"the core is {compiled.describe()}, or run `make compile`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.relative_to(config.rootpath / "tests").as_posix().startswith(IN_BOTH_FORMS):
            item.add_marker("both_forms")


def pytest_runtest_setup(item):
    if IS_COMPILED and item.get_closest_marker("plain_only"):
        pytest.skip("it patches compiled code; PUBSUB_UDP_FORM=plain runs it")


@pytest.fixture
def cli(tmp_path):
    with ExitStack() as stack:
        yield Commands(stack, tmp_path)
