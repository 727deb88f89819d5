from pathlib import Path

import pytest

from pubsub_udp.analysis.session import spark_session

pytest.register_assert_rewrite("tests.analysis.simulated")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """These tests share one JVM and the cached simulations, so one worker gets them all."""
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("analysis"))


@pytest.fixture(scope="session")
def spark():
    with spark_session("local[2]", {"spark.sql.shuffle.partitions": "2"}, input_size=0) as session:
        yield session
