import pytest

from pubsub_udp.runtime.key_files import write_key
from tests.keys import MASTER
from tests.runtime.mqtt.certificates import write_certificate


@pytest.fixture
def certificate(tmp_path):
    return write_certificate(tmp_path)


@pytest.fixture
def key_file(tmp_path):
    write_key(path := tmp_path / "master.key", MASTER)
    return str(path)
