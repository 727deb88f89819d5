"""A capture rotates by size and by time, and keeps only so many files."""

import math
import shutil
from pathlib import Path

import pytest
import trio
from scapy.utils import RawPcapReader

import pubsub_udp
from pubsub_udp.runtime import capture_files
from pubsub_udp.runtime.config import read_config
from pubsub_udp.runtime.recorder import Recorder
from pubsub_udp.runtime.rotation import rotation_of
from pubsub_udp.transport import node
from tests.processes import PATIENCE


def recorder_in(folder, seconds=None, size=None, files=None):
    return Recorder(folder / "run.pcap", rotation_of("run.pcap", seconds, size, files))


def record(recorder, data, segment_size=None, host="127.0.0.1"):
    recorder.record(data, segment_size or len(data), node.Path((host, 2)), (host, 1), None)


def payloads_in(path, headers=28):
    with RawPcapReader(str(path)) as reader:
        return [frame[headers:] for frame, _ in reader]


def contents(folder):
    return [payloads_in(path) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize(("host", "headers"), [("127.0.0.1", 28), ("::1", 48)])
def test_files_fill_up_to_the_size_and_hold_each_datagram_of_a_burst_once(tmp_path, host, headers):
    sent = [bytes([number]) * 300 for number in range(30)]
    size = 24 + 3 * (16 + headers + 300)
    recorder = recorder_in(tmp_path, size=size)
    record(recorder, b"".join(sent), 300, host)
    recorder.close()
    files = sorted(tmp_path.iterdir())
    assert [path.stat().st_size for path in files] == [size] * 10
    assert [payload for path in files for payload in payloads_in(path, headers)] == sent


def test_a_datagram_above_the_size_has_a_file_to_itself(tmp_path):
    recorder = recorder_in(tmp_path, size=1000)
    for data in (bytes(1400), b"a", bytes(1400)):
        record(recorder, data)
    recorder.close()
    assert contents(tmp_path) == [[bytes(1400)], [b"a"], [bytes(1400)]]


def test_a_datagram_after_a_files_time_goes_into_the_next(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(capture_files, "monotonic", lambda: now)
    recorder = recorder_in(tmp_path, seconds=60, size="1M")
    for now in (0, 59, 60, 119, 500):
        record(recorder, str(now).encode())
    now = 1000
    recorder.close()
    assert contents(tmp_path) == [[b"0", b"59"], [b"60", b"119"], [b"500"]]


def test_a_restart_counts_its_earlier_files_and_deletes_no_others(tmp_path):
    time = "20200101T000000.000000Z"
    others = ["run.pcap", f"run-{time}.pcap.gz", f"run-pub-1-{time}.pcap", f"rerun-{time}.pcap"]
    others += [f"run-{time}xpcap", "run-20209999T000000.000000Z.pcap"]
    for name in others:
        (tmp_path / name).touch()
    (tmp_path / f"run-{time}.pcap").mkdir()
    before = set(tmp_path.iterdir())
    for run in range(5):
        recorder = recorder_in(tmp_path, size=1000, files=3)
        record(recorder, bytes([run]))
        recorder.close()
    assert before < set(tmp_path.iterdir())
    assert [payloads_in(path) for path in sorted(set(tmp_path.iterdir()) - before)] == [
        [b"\2"],
        [b"\3"],
        [b"\4"],
    ]


def test_names_keep_their_order_after_the_clock_was_set_back(tmp_path):
    (tmp_path / "run-29990101T000000.999998Z.pcap").touch()
    recorder = recorder_in(tmp_path, size=1000, files=1)
    record(recorder, bytes(1800), 900)
    recorder.close()
    assert [path.name for path in tmp_path.iterdir()] == ["run-29990101T000001.000000Z.pcap"]


def test_a_file_that_someone_else_removed_is_not_missed(tmp_path, caplog):
    recorder = recorder_in(tmp_path, size=1000, files=2)
    record(recorder, bytes(1800), 900)
    min(tmp_path.iterdir()).unlink()
    record(recorder, b"x" * 900)
    recorder.close()
    assert (contents(tmp_path), caplog.text) == ([[bytes(900)], [b"x" * 900]], "")


def test_a_file_that_cannot_be_deleted_is_reported_and_recording_goes_on(tmp_path, caplog):
    recorder = recorder_in(tmp_path, size=1000, files=1)
    (first,) = tmp_path.iterdir()
    first.unlink()
    first.mkdir()
    record(recorder, bytes(1800), 900)
    recorder.close()
    assert caplog.text.count("cannot delete the old capture") == 1
    assert payloads_in(max(tmp_path.iterdir())) == [bytes(900)]


@pytest.mark.parametrize("fault", ["failed open", "full disk"])
async def test_a_fault_at_a_rotation_ends_the_capture_and_not_the_messaging(
    broker, tmp_path, caplog, monkeypatch, fault
):
    if not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    (folder := tmp_path / "run").mkdir()
    async with pubsub_udp.connect(broker.address, pcap=folder / "run.pcap", pcap_size=1000) as client:
        if fault == "failed open":
            shutil.rmtree(folder)
        else:
            real = capture_files.CaptureFile
            monkeypatch.setattr(capture_files, "CaptureFile", lambda path, exclusive: real("/dev/full"))
        for _ in range(3):
            await client.publish("t", bytes(1200))
            await client.flush()
        assert await client.topics() == ["t"]
    assert caplog.text.count("messaging goes on") == 1


async def test_an_idle_client_and_broker_start_new_files(tmp_path):
    async with (
        pubsub_udp.Broker("127.0.0.1:0", pcap=tmp_path / "b.pcap", pcap_seconds=0.02) as broker,
        pubsub_udp.connect(broker.address, keepalive=600, pcap=tmp_path / "c.pcap", pcap_seconds=0.02),
    ):
        with trio.fail_after(PATIENCE):
            while min(len(list(tmp_path.glob(f"{name}-*"))) for name in "bc") < 10:
                await trio.sleep(0.01)
    assert {path.name[0] for path in tmp_path.iterdir() if not payloads_in(path)} == {"b", "c"}


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("5000", 5000),
        ("2k", 2000),
        ("1.5 MB", 1_500_000),
        ("1GiB", 1 << 30),
        (1e9, 1e9),
        (math.inf, math.inf),
    ],
)
def test_a_size_may_have_a_unit(written, size):
    assert rotation_of("run.pcap", None, written, None).size == size


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"pcap": None, "pcap_seconds": 1}, "--pcap-seconds .* needs a capture"),
        ({"pcap_files": 2}, "--pcap-files .* needs --pcap-seconds"),
        ({"pcap_seconds": 0}, "at least 0.01"),
        ({"pcap_seconds": math.nan}, "pcap_seconds must be a number"),
        ({"pcap_seconds": "1"}, "pcap_seconds must be a number"),
        ({"pcap_size": 500}, "500M"),
        ({"pcap_size": "10 parsecs"}, "a size such as"),
        ({"pcap_size": "1M", "pcap_files": 0}, "a whole number"),
        ({"pcap_size": "1M", "pcap_files": 1.5}, "a whole number"),
    ],
)
async def test_a_bad_combination_is_named_before_a_file_is_made(broker, tmp_path, keywords, text):
    keywords = {"pcap": tmp_path / "run.pcap"} | keywords
    with pytest.raises(pubsub_udp.InvalidArgument, match=text):
        pubsub_udp.Broker(**keywords)
    with pytest.raises(pubsub_udp.InvalidArgument, match=text):
        async with pubsub_udp.connect(broker.address, **keywords):
            pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["missing/run.pcap", "folder", "new/"])
def test_a_place_that_cannot_hold_the_files_fails_at_the_start(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(pubsub_udp.CaptureError, match="cannot write the capture"):
        Recorder(f"{tmp_path}/{name}", rotation_of(name, 1, None, None))


def test_a_mistake_in_the_configuration_is_named_with_its_key(tmp_path):
    (tmp_path / "broker.toml").write_text('pcap-size = "big"')
    with pytest.raises(pubsub_udp.ConfigError, match=r"key 'pcap-size'.*a size such as"):
        read_config(tmp_path / "broker.toml")
