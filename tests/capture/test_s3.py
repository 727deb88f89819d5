"""S3, against a mock on loopback."""

import gzip

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from pubsub_udp.analysis.source import inspect_files
from tests.capture.building import EPOCH_NS, pcap_bytes, pcapng_bytes, udp
from tests.capture.reading import payloads_of

PAYLOADS = [bytes([number]) * 500 for number in range(20)]
FRAMES = [(EPOCH_NS, udp(payload)) for payload in PAYLOADS]
OBJECTS = {
    "day 1/x.pcap2": pcap_bytes(FRAMES),
    "day 1/x.pcap10": pcapng_bytes(FRAMES),
    "day 2/x.pcap.gz": gzip.compress(pcap_bytes(FRAMES)),
}


@pytest.fixture(scope="module")
def url():
    """Endpoint, region and credentials are all given, so that nothing is looked up anywhere else."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            options = (
                f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
            )
            system, _ = fs.FileSystem.from_uri(
                f"s3://dummy:hush@captures?{options}&allow_bucket_creation=true"
            )
            system.create_dir("captures")
            for name, content in OBJECTS.items():
                with system.open_output_stream(f"captures/{name}", compression=None) as stream:
                    stream.write(content)
            yield lambda path: f"s3://dummy:hush@captures/{path}?{options}"
        finally:
            server.stop()


def test_a_bucket_is_listed_and_its_objects_are_read_by_range(url):
    files = inspect_files(url(""))
    assert [file.location for file in files] == [url(name.replace(" ", "%20")) for name in OBJECTS]
    for file in files:
        assert payloads_of(file.location, split_size=4000) == PAYLOADS


def test_a_pattern_works_and_the_secret_is_not_shown(url):
    (file,) = inspect_files(url("day*/x.pcap[0-9]"))
    assert file.path == url("day%201/x.pcap2").replace("hush", "***")


def test_a_missing_object_has_its_cause(url):
    assert inspect_files(url("absent.pcap"))[0].problem == "no such file"
