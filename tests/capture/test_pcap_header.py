import struct

import pytest

from pubsub_udp.capture.pcap import Pcap
from pubsub_udp.capture.storage import open_file
from pubsub_udp.errors import CaptureError


def opened(path, version, link_field):
    path.write_bytes(struct.pack("<IHHiIII", 0xA1B2C3D4, version, 4, -3600, 7, 65535, link_field))
    with open_file(str(path)) as source:
        return Pcap.open(source)


def test_the_reserved_words_and_a_frame_check_sequence_are_ignored(tmp_path):
    assert opened(tmp_path / "a.pcap", 2, 0x2400_0001).link_type == 1


@pytest.mark.parametrize(
    ("version", "link_field", "words"),
    [(3, 1, "version 3"), (2, 0x0001_0001, "reserved"), (2, 0x0800_0001, "reserved")],
)
def test_another_version_and_reserved_bits_are_refused(tmp_path, version, link_field, words):
    with pytest.raises(CaptureError, match=words):
        opened(tmp_path / "a.pcap", version, link_field)
