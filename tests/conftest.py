import gc
import re
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from pubsub_udp import compiled
from tests.forms import IS_COMPILED, refuse_patches_of_compiled_code
from tests.moved_names import add_former_names
from tests.processes import Commands

# `make test` has time to run only these in plain Python too. They stand closest to the compiled modules.
IN_BOTH_FORMS = (
    "wire/",
    "matching/",
    "client/test_",
    "transport/test_connections.py",
    "transport/test_parts.py",
    "runtime/test_sockets.py",
    "runtime/trio/test_cancellation.py",
    "released/test_wire.py",
    "released/test_compact_wire.py",
    "test_call_counts.py",
)
# `make quick` runs the first case of every test in these folders, and of the first test in each other file.
QUICK_IN_DEPTH = ("wire/", "matching/", "client/", "spool/", "broker/")
# `make test` has to end within 15 minutes, so it leaves these to `make test-long`. They start a JVM of their
# own, run a benchmark or a proof, or try thousands of arguments.
LONG = (
    "analysis/test_cluster.py::test_the_manuals_job_on_a_cluster",
    "analysis/test_connect.py::test_spark_connect_gives_the_same_results",
    "analysis/test_broker_networks.py::test_a_spark_session_finds_the_same_hops",
    "manual/test_examples.py::test_a_reader_can_follow_the_page[guides/late-or-missing.md]",
    "test_smoke.py::test_analyze_writes_a_report",
    "test_forms.py::test_an_argument_of_any_type",
    "cli/test_ring_tools.py::test_an_owner_and_its_heir",
    "cli/test_bench.py",
    "cli/test_routing_benchmark.py",
)
# Of these simulations it runs every fifth case, and leaves the others likewise.
SAMPLED = (
    "sim/test_hunt.py::test_every_promise_is_kept",
    "sim/test_field_faults.py::test_any_mix_of_outages",
    "cluster/tree/test_healing.py::test_cutting_a_link_of_a_cycle",
    "cluster/tree/test_healing.py::test_links_that_fail_and_return",
    "cluster/tree/test_random_networks.py::test_deliveries_equal",
    "cluster/ring/test_trials.py::test_crashes_restarts_joins",
)
SLOW_FIXTURES = {"spark", "tshark"}
MARKS = re.compile(r"mark\.(plain_only|both_forms)")

# At the default of 700 new objects, the collector searches a simulation's live objects again and again.
gc.set_threshold(50_000)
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


@cache
def is_among(path, prefixes):
    return path.relative_to(Path(__file__).parent).as_posix().startswith(prefixes)


def pytest_ignore_collect(collection_path, config):
    """Spare the short run in plain Python the imports of the files that it has nothing to do with."""
    if config.option.markexpr == "plain_only or both_forms" and collection_path.match("test_*.py"):
        is_wanted = is_among(collection_path, IN_BOTH_FORMS) or MARKS.search(collection_path.read_text())
        return not is_wanted or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    quick, cases = {}, defaultdict(count)
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(LONG) or (name.startswith(SAMPLED) and next(cases[item.originalname]) % 5):
            item.add_marker("long")
        if is_among(item.path, IN_BOTH_FORMS):
            item.add_marker("both_forms")
        if not item.get_closest_marker("slow") and SLOW_FIXTURES.isdisjoint(item.fixturenames):
            quick.setdefault((item.path, is_among(item.path, QUICK_IN_DEPTH) and item.originalname), item)
    for item in quick.values():
        item.add_marker("quick")


def pytest_collection_finish():
    """The modules and the collected tests live until the end, so searching them for garbage is wasted."""
    gc.freeze()


def pytest_runtest_setup(item):
    if IS_COMPILED and item.get_closest_marker("plain_only"):
        pytest.skip("it patches compiled code; PUBSUB_UDP_FORM=plain runs it")


@pytest.fixture
def cli(tmp_path):
    with ExitStack() as stack:
        yield Commands(stack, tmp_path)
