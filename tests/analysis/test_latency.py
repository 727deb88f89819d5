"""Each message's latency against the simulator's truth. `tools/prove_latency.py` runs many more seeds."""

from functools import cache

import numpy as np
import pytest

from pubsub_udp.analysis.keys import NEVER
from pubsub_udp.analysis.results import LATENCY_PARTS
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.analysis.incidents import CLIENTS, KINDS, errors_of, outside_their_range, run_incident
from tests.analysis.without_spark import deliveries_of, report_of, use_small_blocks
from tests.capture.building import write_pcap
from tests.capture.taps import tap

incident = cache(run_incident)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("kind", KINDS[:-1])
def test_one_capture_gives_the_true_latency_overall_and_in_each_second(tmp_path, kind, client):
    truth = incident(KINDS.index(kind) % 3, kind, client, is_sealed=client == "pub")
    for place in ("broker", "sub"):
        assert errors_of(truth, truth.files(tmp_path, [place])) == []


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("kind", ["queue", "queue of ACKs"])
def test_without_stamps_one_capture_gives_a_range_and_all_of_them_the_truth(tmp_path, kind, client):
    truth = incident(1, kind, client, is_stamped=False, is_sealed=False)
    for place in ("broker", "sub"):
        assert errors_of(truth, truth.files(tmp_path, [place]), is_exact=False) == []
    assert errors_of(truth, truth.files(tmp_path, truth.frames)) == []


@pytest.mark.parametrize("client", CLIENTS)
def test_without_stamps_a_queue_is_estimated_from_the_round_trips(tmp_path, client):
    truth = incident(1, "queue", client, is_stamped=False, is_sealed=False)
    (topic,) = report_of(*truth.files(tmp_path, ["broker"]))["topics"]
    assert topic["latency_ms"]["p99"] == pytest.approx(np.percentile(truth.latencies_ms, 99), rel=0.15)


def test_jitter_does_not_hide_which_records_a_symbol_recovered(tmp_path):
    truth = incident(77, "loss", "sub")  # 500-byte messages, over 150 ms with 20% jitter
    assert errors_of(truth, truth.files(tmp_path, ["sub"])) == []


def test_an_unseen_hop_without_stamps_leaves_no_upper_bound(tmp_path):
    truth = incident(1, "queue", "pub", is_stamped=False, is_sealed=False)
    assert (deliveries_of(*truth.files(tmp_path, ["sub"]))["latency_high_ns"] == NEVER).all()


@pytest.mark.parametrize("is_stamped", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_the_parts_add_up_and_show_the_queue(tmp_path, client, is_stamped):
    paths = incident(1, "queue", client, is_stamped=is_stamped, is_sealed=False).files(tmp_path, ["broker"])
    rows = deliveries_of(*paths)
    parts = sum(rows[f"{name}_ns"] for name in ("publisher", "flight", "queue", "retransmission", "broker"))
    assert np.abs(parts - rows["latency_ns"]).max() <= 250_000
    assert rows["queue_ns"].max() > 2e8 and (rows["last_hop_queue_ns"].max() > 2e8) == (client == "sub")
    (topic,) = report_of(*paths)["topics"]
    mean_ms = np.average(rows["latency_ns"], weights=rows["last"] - rows["first"] + 1) / 1e6
    assert sum(topic["latency_parts_ms"][name]["mean"] for name in LATENCY_PARTS) == pytest.approx(
        mean_ms, rel=0.01
    )
    assert topic["queue_ms"]["max"] == pytest.approx(rows["queue_ns"].max() / 1e6)


def test_a_queue_that_fills_whole_blocks_is_measured_against_the_connections_floor(tmp_path, monkeypatch):
    truth = incident(0, "queue", "sub", is_sealed=False)
    use_small_blocks(monkeypatch)
    assert errors_of(truth, truth.files(tmp_path, ["broker"])) == []


def steady_readings(there, back, count, interval):
    """Return the broker's frames, and the true latencies in ms. The delays are the subscriber's."""
    world = World(0)
    world.link("broker", "sub").faults, world.link("sub", "broker").faults = (
        Faults(delay=there),
        Faults(delay=back),
    )
    publisher, subscriber = (world.client(name, keepalive=60) for name in CLIENTS)
    frames, reader = tap(world, world.broker_host), subscriber.subscribe("t")
    times = world.now + 1 + interval * np.arange(count)
    for time in times.tolist():
        world.at(time, lambda: publisher.publish("t", [b"x"]))
    world.run_for(interval * count + 5)
    return frames, 1000 * (np.array(reader.arrival_times) - times)


@pytest.mark.parametrize(("there", "back"), [(0.2, 0.01), (0.01, 0.2)])
def test_the_split_of_a_lopsided_path_is_given_as_a_range(tmp_path, there, back):
    frames, true_ms = steady_readings(there, back, 50, 0.1)
    rows = deliveries_of(write_pcap(tmp_path / "a", frames))
    assert rows["latency_ns"] / 1e6 == pytest.approx(105.5, abs=0.5)
    assert (rows["latency_low_ns"] / 1e6 <= true_ms.min()).all() and (
        rows["latency_high_ns"] / 1e6 >= true_ms.max()
    ).all()
    assert rows["latency_high_ns"].min() / 1e6 < 215


def test_latency_holds_for_hours_while_the_stamps_wrap_and_the_captures_clock_drifts(tmp_path):
    frames, true_ms = steady_readings(0.02, 0.02, 300, 30)
    drifting = [(time_ns + (time_ns - frames[0][0]) // 10_000, frame) for time_ns, frame in frames]
    rows = deliveries_of(write_pcap(tmp_path / "a", drifting))
    assert len(rows) == 300 and rows["latency_ns"] / 1e6 == pytest.approx(true_ms, abs=0.5)


@pytest.mark.parametrize("place", ["broker", "sub"])
def test_a_message_that_lost_only_its_ack_in_an_outage_counts_once_and_when_it_first_came(tmp_path, place):
    truth = incident(38, "outage", "sub")
    paths = truth.files(tmp_path, [place])
    rows = deliveries_of(*paths)
    assert (rows["last"] - rows["first"] + 1).sum() == len(truth.latencies_ms)
    assert (rows["latency_ns"] / 1e6 - truth.latencies_ms[rows["first"] - 1] > 1000).sum() <= 3
    assert outside_their_range(truth, rows) == []
