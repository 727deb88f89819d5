"""Holds what the tests of the dissector share."""

import shutil
from pathlib import Path

import pytest

from pubsub_udp.wire.datagram import encode_record
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap

OTHER_PORT = 41999
FIELDS = {
    "kind": "kind",
    "topic": "topic",
    "number": "number",
    "age_us": "age_us",
    "ack_largest": "ack.largest",
    "ack_received": "ack.received",
    "ack_duplicated": "ack.duplicated",
    "ack_held_us": "ack.held_us",
    "first_index": "publication.first",
    "previous_index": "publication.previous",
}

needs_tshark = pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")


def capture_of(path, payloads, port=OTHER_PORT, **options):
    ends = ("10.0.0.1", 41998), ("10.0.0.2", port)
    return write_pcap(path, [(EPOCH_NS, ip_packet(*ends, payload)) for payload in payloads], **options)


def record(kind, body):
    return encode_record(kind, 1, 0, 7, 1, 0, 0, body)


def tshark_environment(home):
    """A home of its own keeps out an installed copy of the dissector."""
    return {"HOME": str(home), "PATH": str(Path(shutil.which("tshark")).parent)}
