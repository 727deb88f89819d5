import gzip
import json
import re
import struct

import pytest
from pyarrow import parquet

from pubsub_udp import analysis
from pubsub_udp.analysis.source_options import Registration, SourceOptions
from pubsub_udp.analysis.streaming.reader import PacketStreamReader
from pubsub_udp.errors import CaptureError
from tests.analysis.simulated import run
from tests.analysis.without_spark import packets_of
from tests.capture.building import pcap_bytes, pcapng_bytes
from tests.manual.pages import STREAM_EXAMPLE


class Query:
    """Drives the reader as Spark does, with `committed` as its checkpoint."""

    def __init__(self, folder, passes_start=True, max_frames=None):
        self.folder, self.passes_start, self.max_frames, self.rows = folder, passes_start, max_frames, []
        self.restart()
        self.committed = self.reader.initialOffset()

    def restart(self):
        options = SourceOptions([str(self.folder)], [], 3000, self.max_frames)
        self.reader = PacketStreamReader(options, Registration("/", parallelism=2))

    def latest(self):
        return self.reader.latestOffset(*([self.committed, None] if self.passes_start else []))

    def plan(self, end):
        return self.reader.partitions(self.committed, end)

    def finish(self, end, partitions):
        self.rows += [
            row for each in partitions for batch in self.reader.read(each) for row in batch.to_pylist()
        ]
        self.committed = end

    def trigger(self):
        end = self.latest()
        self.finish(end, self.plan(end))


def contents(rows):
    return sorted(repr(row | {"file": None}) for row in rows)


@pytest.fixture
def frames():
    return run(0.2)[1]["broker"][:120]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "captures").mkdir()
    return tmp_path / "captures"


@pytest.fixture
def packets_in(tmp_path):
    def read(*captures):
        rows = []
        for capture in captures:
            (tmp_path / "whole").write_bytes(capture)
            rows += packets_of(tmp_path / "whole")
        assert rows
        return contents(rows)

    return read


@pytest.mark.filterwarnings("ignore:.*ends inside its")
@pytest.mark.parametrize("encode", [pcap_bytes, pcapng_bytes])
@pytest.mark.parametrize(("restarts", "passes_start"), [(False, True), (True, True), (True, False)])
def test_a_growing_file_gives_each_packet_once(folder, frames, packets_in, encode, restarts, passes_start):
    whole, query = encode(frames), Query(folder, passes_start)
    for size in (0, 10, 24, 30, 50, *range(70, len(whole), len(whole) // 5), len(whole), len(whole)):
        (folder / "a").write_bytes(whole[:size])
        if restarts:
            query.restart()
        query.trigger()
    assert contents(query.rows) == packets_in(whole)


def test_ip_fragments_join_across_micro_batches(folder, frames, packets_in):
    time_ns, packet = max(frames, key=lambda frame: len(frame[1]))

    def fragment(flags, data):
        return time_ns, packet[:2] + struct.pack(">HHH", 20 + len(data), 7, flags) + packet[8:20] + data

    halves, query = [fragment(0x2000, packet[20:36]), fragment(2, packet[36:])], Query(folder)
    for count in (1, 2):
        (folder / "a").write_bytes(pcap_bytes(halves[:count]))
        query.trigger()
    assert contents(query.rows) == packets_in(pcap_bytes(halves))


def test_a_ring_buffers_reused_name_is_a_new_capture(folder, frames, packets_in):
    laps, query = (
        [pcap_bytes(frames[:30]), pcap_bytes(frames[30:100]), pcap_bytes(frames[100:])],
        Query(folder),
    )
    laps.append(pcap_bytes((time_ns + 10**9, frame) for time_ns, frame in frames[100:]))  # of the same size
    for lap in laps:
        for content in (b"", lap) if lap is laps[1] else (lap,):
            (folder / "ring0").write_bytes(content)
            query.trigger()
    assert contents(query.rows) == packets_in(*laps)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_capture_stays_the_same_when_it_is_compressed(folder, frames, packets_in, restarts):
    whole, query = pcap_bytes(frames), Query(folder)
    for size, stored in ((len(whole) // 3, b""), (len(whole) // 2, gzip.compress(whole)[:400])):
        (folder / "a").write_bytes(whole[:size])
        (folder / "a.gz").write_bytes(stored)
        query.trigger()
    (folder / "a.gz").write_bytes(gzip.compress(whole))
    (folder / "a").unlink()
    if restarts:
        query.restart()
    query.trigger()
    assert contents(query.rows) == packets_in(whole)


def test_a_task_finds_a_capture_that_was_compressed_after_planning(folder, frames, packets_in):
    whole, query = pcap_bytes(frames), Query(folder)
    (folder / "a").write_bytes(whole)
    partitions = query.plan(end := query.latest())
    (folder / "a.gz").write_bytes(gzip.compress(whole))
    (folder / "a").unlink()
    query.finish(end, partitions)
    query.trigger()
    assert contents(query.rows) == packets_in(whole)


def test_a_repeated_micro_batch_has_the_same_rows_although_the_file_grew(folder, frames, packets_in):
    query = Query(folder)
    (folder / "a").write_bytes(pcap_bytes(frames[:50]))
    end = query.latest()
    (folder / "a").write_bytes(pcap_bytes(frames))
    query.restart()
    query.finish(end, query.plan(end))
    assert contents(query.rows) == packets_in(pcap_bytes(frames[:50]))
    query.trigger()
    assert contents(query.rows) == packets_in(pcap_bytes(frames))


def test_frames_that_are_overwritten_unread_fail_the_query_once(folder, frames, packets_in):
    query = Query(folder)
    (folder / "a").write_bytes(pcap_bytes(frames[:50]))
    partitions = query.plan(end := query.latest())
    (folder / "a").write_bytes(pcap_bytes(frames[50:]))
    with pytest.raises(CaptureError, match="a was deleted or overwritten before its frames 1 to"):
        query.finish(end, partitions)
    query.restart()
    with pytest.warns(UserWarning, match="overwritten before its frames 1 to 50 were read"):
        query.finish(end, query.plan(end))
    query.trigger()
    assert contents(query.rows) == packets_in(pcap_bytes(frames[50:]))


def test_a_folder_that_is_out_of_reach_for_a_while_is_not_read_again(folder, frames, packets_in):
    query = Query(folder)
    (folder / "a").write_bytes(pcap_bytes(frames))
    query.trigger()
    away = folder.rename(folder.with_name("away"))
    with pytest.warns(UserWarning, match="no such file"):
        query.trigger()
    away.rename(folder)
    query.trigger()
    assert contents(query.rows) == packets_in(pcap_bytes(frames))


def test_a_missing_folder_is_an_error_and_a_stray_file_a_warning(folder):
    with pytest.raises(CaptureError, match="absent: no such file or folder"):
        Query(folder / "absent").trigger()
    (folder / "notes.txt").write_text("some words")
    with pytest.warns(UserWarning, match=r"notes\.txt: not a packet capture"):
        Query(folder).trigger()


def test_an_offset_is_small_and_forgets_deleted_files(folder, frames):
    query = Query(folder)
    for number, frame in enumerate(frames):
        (folder / f"a{number}").write_bytes(pcap_bytes([frame]))
    query.committed = query.latest()
    assert len(json.dumps(query.committed)) < 30 * len(frames)
    for number in range(1, len(frames)):
        (folder / f"a{number}").unlink()
    assert len(json.dumps(query.latest())) < 100


def test_the_manuals_stream_resumes_from_its_checkpoint(spark, folder, frames, packets_in, monkeypatch):
    monkeypatch.chdir(folder.parent)
    # Java has its own working directory.
    example = re.sub(r'"(checkpoint|packets)"', rf'"{folder.parent}/\1"', STREAM_EXAMPLE)
    first, second, names = pcap_bytes(frames[:80]), pcap_bytes(frames[80:]), {"analysis": analysis}
    for files in ({"a": first[: len(first) // 2]}, {"a": first, "a1": second}):
        for name, content in files.items():
            (folder / name).write_bytes(content)
        exec(example, {"spark": spark}, names)
        try:
            names["query"].processAllAvailable()
        finally:
            names["query"].stop()
    rows = parquet.read_table(folder.parent / "packets").to_pylist()
    assert contents(rows) == packets_in(first, second)


def test_a_limit_on_micro_batches_takes_the_oldest_frames_first_and_loses_none(frames, folder):
    half = len(frames) // 2
    (folder / "b.pcap").write_bytes(pcap_bytes(frames[:half]))
    (folder / "a.pcap").write_bytes(pcap_bytes(frames[half:]))
    query, whole = Query(folder, max_frames=half // 2 + 1), Query(folder)
    whole.trigger()
    query.trigger()
    assert {(row["file"][-6:], row["frame"] <= half // 2 + 1) for row in query.rows} == {("b.pcap", True)}
    for _ in range(4):
        query.restart()
        query.trigger()
    assert contents(query.rows) == contents(whole.rows)
