"""A live analysis ends with the batch run's figures, however the packets were cut into micro-batches."""

import json
import signal
import threading
from functools import cache
from itertools import repeat
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from pubsub_udp.analysis.decoding.schema import PACKETS
from pubsub_udp.analysis.following import announcements, compaction, incremental, query
from pubsub_udp.analysis.following.extraction import extract_micro_batch
from pubsub_udp.analysis.following.follower import Follower
from pubsub_udp.analysis.following.state import State
from pubsub_udp.analysis.source import inspect_files, packet_batches
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.splits import plan_splits
from pubsub_udp.errors import CaptureError
from tests.analysis.staged import Stage
from tests.analysis.without_spark import packets_of, report_of, use_small_blocks
from tests.capture.building import write_pcap
from tests.processes import SHORT_LIVED_JAVA, wait_for

pytestmark = pytest.mark.xdist_group("following")

TIMELINE = Timeline(interval_ns=10**9)
COUNTS = {
    "links": (
        "connection",
        "src",
        "sent",
        "lost",
        "lost_after",
        "undecided",
        "retransmitted",
        "repaired",
        "bytes",
    ),
    "topics": ("name", "published", "delivered", "undelivered"),
    "subscribers": ("client", "delivered", "undelivered", "connections"),
    "verdicts": ("cause", "client", "direction", "undelivered"),
    "intervals": ("start_ns", "sent", "lost", "delivered"),
    "events": ("time_ns", "kind", "client"),
}


@cache
def frames():
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.02}, traffic="steady", seconds=16)
    stage.outage("sub", 2, 4)
    stage.loss("sub2", 8, 5, (True,), 0.2)
    return list(stage.play().packets("a"))


def rotated(folder, count, all_frames=None):
    all_frames = all_frames or frames()
    folder.mkdir(exist_ok=True)
    size = -(-len(all_frames) // count)
    return [write_pcap(folder / f"{n:03}.pcap", all_frames[n * size :][:size]) for n in range(count)]


def counts(report):
    return {
        name: [[row[each] for each in columns] for row in report[name]] for name, columns in COUNTS.items()
    }


def micro_batch(path):
    (split,) = plan_splits(inspect_files(path), 1 << 30, None)
    return extract_micro_batch(TIMELINE, (batch.cast(PACKETS) for batch in packet_batches(split, ())))


def follower_at(folder, news):
    state = State(folder / "state", {})
    return state, Follower(
        state, TIMELINE, folder / "out", lambda status, verdict, _: news.append((status, verdict))
    )


@pytest.mark.slow
def test_restarts_and_repeated_micro_batches_change_no_figure(tmp_path):
    paths, news = rotated(tmp_path / "captures", 30), []
    state, follower = follower_at(tmp_path, news)
    for number, path in enumerate(paths):
        follower.add(number, micro_batch(path))
        if number % 11 == 10:
            state.db.close()
            state, follower = follower_at(tmp_path, news)
            follower.add(number, micro_batch(path))
        follower.refresh(now=number * 10)
    follower.refresh(None)
    report, whole = follower.report(), report_of(write_pcap(tmp_path / "whole", frames()), interval=1)
    assert counts(report) == counts(whole) == counts(report_of(*paths, interval=1))
    assert report["topics"] == whole["topics"]
    told = [(status, each["cause"], each["client"]) for status, each in news]
    assert told == [
        (status, *each) for each in (("outage", "sub"), ("loss", "sub2")) for status in ("ongoing", "ended")
    ]
    for event in report["events"]:
        assert any(
            (each["frame"], each["time_ns"]) == (event["frame"], event["time_ns"])
            for each in packets_of(event["file"])
        )
    for name in COUNTS:
        assert len(pq.read_table(tmp_path / "out" / f"{name}.parquet")) == len(report[name])


@pytest.mark.slow
def test_old_traffic_is_forgotten_without_a_false_verdict_or_a_lost_one(tmp_path, monkeypatch):
    use_small_blocks(monkeypatch)
    for module in (announcements, compaction, incremental):
        monkeypatch.setattr(module, "HISTORY_NS", 24 * 10**9)
    stage = Stage({"pub": 0.01, "sub": 0.01}, traffic="steady", seconds=70)
    stage.outage("sub", 2, 4)
    paths, news, kept = rotated(tmp_path / "captures", 14, list(stage.play().packets("a"))), [], []
    state, follower = follower_at(tmp_path, news)
    for number, path in enumerate(paths):
        follower.add(number, micro_batch(path))
        follower.refresh(None)
        query = "SELECT sum(length(data)) FROM cells WHERE name = ?"
        kept += state.db.execute(query, (client_tables.LINK_BINS.name,)).fetchone()
    assert kept[-1] < 1.2 * kept[7]
    assert {(each["cause"], each["client"]) for _, each in news} == {("outage", "sub")}
    assert counts(follower.report()) == counts(report_of(*paths, interval=1))


def test_a_checkpoint_is_refused_with_other_settings(tmp_path):
    State(tmp_path / "state", {"folder": "a"}).db.close()
    with pytest.raises(CaptureError, match="another folder"):
        State(tmp_path / "state", {"folder": "b"})


@pytest.mark.slow
def test_the_command_resumes_after_a_kill_and_ends_with_the_batch_runs_totals(cli, tmp_path):
    paths, live = rotated(tmp_path / "waiting", 4), tmp_path / "live"
    live.mkdir()
    cli.environment |= SHORT_LIVED_JAVA
    command = ("analyze", "--follow", live, "--checkpoint", tmp_path / "state", "--json", "--interval=1")

    def rotate(*numbers):
        for number in numbers:
            (tmp_path / "waiting" / f"{number:03}.pcap").rename(live / f"{number:03}.pcap")

    expected = counts(report_of(*paths, interval=1))
    rotate(0, 1)
    first = cli.start(*command)
    wait_for(lambda: b'"outage"' in first.output, "the first verdict")
    rival = cli.run(*command)
    assert rival.returncode == 1 and b"another process has it" in rival.stderr
    rotate(2)
    first.signal(signal.SIGKILL).wait()
    second = cli.start(*command, "--fail-if", "verdicts > 1")
    second.said("following ")
    rotate(3)
    assert second.signal(signal.SIGTERM).wait() == 3
    *news, report = map(json.loads, second.output.splitlines())
    assert counts(report) == expected
    assert "loss" in [each["cause"] for each in news]


def test_stopping_right_after_a_resumption_waits_for_the_files_that_have_come_since():
    """The query first repeats its unfinished micro-batch, whose number says nothing of its progress."""
    is_done = threading.Event()

    def progress():
        yield None
        yield from [SimpleNamespace(batchId=7, numInputRows=10)] * 3
        is_done.set()
        yield from repeat(SimpleNamespace(batchId=8, numInputRows=10))

    class Query:
        lastProgress = property(lambda _, reports=progress(): next(reports))  # noqa: B008

        def processAllAvailable(self):
            is_done.wait(10)

    query._catch_up(Query())
    assert is_done.is_set()
