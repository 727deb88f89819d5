from pathlib import Path

import pytest

from pubsub_udp.analysis.session import spark_session

pytest.register_assert_rewrite("tests.analysis.simulated")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """One worker gets the tests that share the JVM, and one those that share the cached simulations.

    As a single group they would still be running when the other workers have finished.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("spark" if "spark" in item.fixturenames else "analysis"))


@pytest.fixture(scope="session")
def spark():
    with spark_session("local[2]", {"spark.sql.shuffle.partitions": "2"}, input_size=0) as session:
        yield session
