import pytest

from pubsub_udp.analysis.session import spark_session


@pytest.fixture(scope="session")
def spark():
    with spark_session("local[2]", {"spark.sql.shuffle.partitions": "2"}, input_size=0) as session:
        yield session
