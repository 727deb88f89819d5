import gzip
from random import Random

import pytest

from pubsub_udp.capture import pcap, pcapng
from tests.capture.building import EPOCH_NS, pcap_bytes, pcapng_bytes, udp
from tests.capture.reading import entry_of, payloads_of

PAYLOADS = [Random(seed).randbytes(1000) for seed in range(400)]
FRAMES = [(EPOCH_NS, udp(payload)) for payload in PAYLOADS]
FORMATS = {"pcap": pcap_bytes(FRAMES), "pcapng": pcapng_bytes(FRAMES)}


@pytest.mark.parametrize("name", FORMATS)
def test_several_members_are_read_as_one_in_chunks_whatever_the_split_size(tmp_path, monkeypatch, name):
    for module in (pcap, pcapng):
        monkeypatch.setattr(module, "CHUNK_SIZE", 30_000)
    content, path = FORMATS[name], tmp_path / "a"
    path.write_bytes(gzip.compress(content[:10]) + gzip.compress(content[10:]) + bytes(9000))
    assert payloads_of(path, split_size=100) == PAYLOADS
    assert (entry_of(path)["format"], entry_of(path)["problem"]) == (name, None)


@pytest.mark.parametrize("name", FORMATS)
def test_all_before_a_cut_is_read(tmp_path, name):
    (tmp_path / "a").write_bytes(gzip.compress(FORMATS[name])[:-1500])
    assert payloads_of(tmp_path / "a") == PAYLOADS[:-2]
    assert entry_of(tmp_path / "a")["problem"].startswith("the gzip stream is cut off: the last record, at ")


def test_a_wrong_checksum_is_told(tmp_path):
    packed = gzip.compress(FORMATS["pcap"])
    (tmp_path / "a").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert entry_of(tmp_path / "a")["problem"].startswith("the gzip stream is damaged (CRC check failed 0x0 ")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gzip.compress(b"some notes", mtime=0), "not a packet capture"),
        (gzip.compress(b"", mtime=0), "the file is empty"),
        (b"\x1f\x8b", "the gzip stream is cut off"),
        (b"\x1f\x8b" + b"?" * 30, "the gzip stream is damaged (Unknown compression method)"),
    ],
)
def test_an_unreadable_one_has_its_cause(tmp_path, content, problem):
    (tmp_path / "a").write_bytes(content)
    assert entry_of(tmp_path / "a")["problem"] == problem
