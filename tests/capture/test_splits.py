import contextlib
from random import Random

import pytest

from pubsub_udp.capture import pcap
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.frames import DamagedRecord
from pubsub_udp.capture.splits import plan_splits, read_split, survey
from tests.capture.building import EPOCH_NS, pcap_bytes, write_pcap


def random_frames(seed, count):
    random = Random(seed)
    return [(EPOCH_NS + n * 1000, random.randbytes(random.choice([30, 90, 1400]))) for n in range(count)]


def read_in_splits(path, split_size):
    """Each frame's number and bytes, and how many rounds of surveys it took."""
    rounds = []

    def surveyor(splits):
        rounds.append(splits)
        return [survey(split) for split in splits]

    found = []
    for split in plan_splits([inspect(str(path))], split_size, surveyor):
        own = []
        with contextlib.suppress(DamagedRecord):
            for frames in read_split(split):
                own += [frames.data[s:e].tobytes() for s, e in zip(frames.start, frames.end, strict=True)]
        found += enumerate(own, split.first_frame)
    return found, len(rounds)


def numbered(frames):
    return [(number, frame) for number, (_, frame) in enumerate(frames, 1)]


@pytest.mark.parametrize("split_size", [17, 100, 1416, 5000])
def test_any_split_size_reads_every_frame_once_after_one_survey(tmp_path, split_size):
    frames = random_frames(split_size, 40)
    assert read_in_splits(write_pcap(tmp_path / "a", frames), split_size) == (numbered(frames), 1)


def test_a_file_of_one_split_needs_no_survey(tmp_path):
    frames = random_frames(0, 5)
    assert read_in_splits(write_pcap(tmp_path / "a", frames), 1 << 20) == (numbered(frames), 0)


@pytest.mark.parametrize("split_size", [200, 1000, 7001])
def test_a_payload_that_is_itself_a_pcap_fools_only_the_first_guess(tmp_path, split_size):
    inner = pcap_bytes([(EPOCH_NS, bytes([n]) * 40) for n in range(1, 30)])
    frames = [(EPOCH_NS + n, inner) for n in range(20)]
    found, rounds = read_in_splits(write_pcap(tmp_path / "a", frames), split_size)
    assert found == numbered(frames)
    assert rounds > 1


@pytest.mark.parametrize("split_size", [100, 3000, 1 << 20])
def test_nothing_after_a_damaged_record_is_read_whatever_the_split_size(tmp_path, split_size):
    frames = random_frames(1, 40)
    (tmp_path / "a").write_bytes(pcap_bytes(frames[:20]) + b"\xff" * 16 + pcap_bytes(frames[20:])[24:])
    assert read_in_splits(tmp_path / "a", split_size)[0] == numbered(frames[:20])


def test_a_split_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(pcap, "CHUNK_SIZE", 1000)
    frames = random_frames(2, 40)
    path = write_pcap(tmp_path / "a", frames)
    (split,) = plan_splits([inspect(path)], 1 << 20, lambda splits: [])
    assert len(list(read_split(split))) > 5
    assert read_in_splits(path, 1 << 20)[0] == numbered(frames)
