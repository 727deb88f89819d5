"""The real nodes on a virtual network, which knows what it did to them."""

from functools import cache

import numpy as np
import pytest

from pubsub_udp.analysis.steps import (
    bursts,
    evidence,
    messages,
    number_block,
    numbering,
    records,
    round_trips,
    blocks,
)
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.analysis.without_spark import figures, link_from, report_of
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap

ADDRESSES = {"broker": "10.0.0.1", "pub": "10.0.0.2", "sub": "10.0.0.3"}
MESSAGES = 1500
INTERVAL = 0.002
DELAY = 0.01
COUNTS = ("published", "delivered", "undelivered")
ENDS = [
    ("broker", "pub"),
    ("pub", "pub"),
    ("broker", "sub"),
    ("sub", "sub"),
]  # the capture's place, the client


def tap(world, host, addresses=ADDRESSES):
    """The frames that tcpdump would see on the host, offload included."""
    frames = []
    receive, poll = host.node.receive, host.node.poll

    def note(source, destination, data):
        ends = ((addresses[name], port) for name, port in (source, destination))
        frames.append((EPOCH_NS + round(world.now * 1e9), ip_packet(*ends, bytes(data))))

    def tapped_receive(data, segment_size, path, now):
        note(path.remote, host.address, data)
        receive(data, segment_size, path, now)

    def tapped_poll(now):
        transmits = list(poll(now))
        for transmit in transmits:
            note(host.address, transmit.path.remote, transmit.data)
        return transmits

    host.node.receive, host.node.poll = tapped_receive, tapped_poll
    return frames


def publish_mixed(world, publisher, count):
    """Small messages and fragmented ones. Returns when each is published."""
    times = world.now + INTERVAL * np.arange(count)
    for index, time in enumerate(times.tolist()):
        payload = bytes(6000 if index % 50 == 0 else 64)
        world.at(time, lambda payload=payload: publisher.publish("stock", [payload]))
    return times


@cache
def run(loss, seed=1, count=MESSAGES, key=None):
    """Returns the world, each host's frames, and each message's true latency in ms."""
    world = World(seed, Faults(loss=loss, duplicate=0.05, reorder=0.02, delay=DELAY), key and Keyring([key]))
    publisher, subscriber = (world.client(name, secret=key and key.secret) for name in ("pub", "sub"))
    hosts = {"broker": world.broker_host, "pub": publisher.host, "sub": subscriber.host}
    frames = {name: tap(world, host) for name, host in hosts.items()}
    reader = subscriber.subscribe("stock")
    world.run_for(2)
    times = publish_mixed(world, publisher, count)
    world.run_until(lambda: len(reader.messages) == count and publisher.is_flushed, within=600)
    publisher.close()
    subscriber.close()
    return world, frames, (np.array(reader.arrival_times) - times) * 1000


def checked_links(world, report, place, client):
    """Yields each direction's figures, the truth and its receiver, after the checks that need no key."""
    for source, destination in [(client, "broker"), ("broker", client)]:
        truth = world.link(source, destination).counts
        link = link_from(report, ADDRESSES[source], ADDRESSES[destination])
        assert link["lost"] == pytest.approx(truth.dropped, abs=4)
        assert link["sent"] == pytest.approx(truth.received, abs=2)
        assert link["duplicated"] == pytest.approx(truth.duplicated, abs=2)
        assert link["lost_after" if place == source else "lost_before"] == link["lost"]
        assert link["missed_by_capture"] == 0
        assert link["rtt_ms"]["p50"] == pytest.approx(2000 * DELAY, rel=0.01)
        yield link, truth, destination


@pytest.mark.parametrize("loss", [0.05, 0.2])
@pytest.mark.parametrize(("place", "client"), ENDS)
def test_either_end_measures_both_directions(tmp_path, loss, place, client):
    world, frames, _ = run(loss)
    report = report_of(write_pcap(tmp_path / "a", frames[place]))
    for link, truth, destination in checked_links(world, report, place, client):
        assert (place == destination) <= link["reordered"] <= truth.reordered


@pytest.mark.parametrize("loss", [0.05, 0.2])
@pytest.mark.parametrize("places", [["broker"], ["sub"], ["broker", "pub", "sub"]])
def test_latency_is_what_the_subscriber_had(tmp_path, loss, places):
    _, frames, latencies_ms = run(loss)
    (topic,) = report_of(*(write_pcap(tmp_path / place, frames[place]) for place in places))["topics"]
    assert figures(topic, "name", *COUNTS) == ("stock", MESSAGES, MESSAGES, 0)
    for percent in (50, 90, 99):
        assert topic["latency_ms"][f"p{percent}"] == pytest.approx(
            np.percentile(latencies_ms, percent), rel=0.05
        )


def test_the_split_size_changes_nothing(tmp_path):
    path = write_pcap(tmp_path / "a", run(0.2)[1]["broker"])
    assert report_of(path, split_size=20_011) == report_of(path)


@pytest.mark.parametrize("part", [slice(None), slice(900, -500)])
def test_cutting_connections_into_blocks_changes_no_count(tmp_path, monkeypatch, part):
    path = write_pcap(tmp_path / "a", run(0.05)[1]["broker"][part])
    whole = report_of(path)
    for module in (blocks, evidence, numbering, number_block, bursts, round_trips):
        monkeypatch.setattr(module, "BLOCK", 128)
    for module in (blocks, records):
        monkeypatch.setattr(module, "OVERLAP", 64)
    for module in (evidence, records, messages):
        monkeypatch.setattr(module, "INDEX_BLOCK", 100)
    cut = report_of(path)
    timings = {"links": {"rtt_ms": 0.005, "jitter_ms": 0.1}, "topics": {"latency_ms": 0.005}}
    for section, timing in timings.items():
        for entry, expected in zip(cut[section], whole[section], strict=True):
            close = {name: pytest.approx(expected[name], rel=rel) for name, rel in timing.items()}
            for part, ms in (expected.get("latency_parts_ms") or {}).items():
                close.setdefault("latency_parts_ms", {})[part] = pytest.approx(ms, rel=0.005)
            assert entry == expected | close


@pytest.mark.parametrize("damage", ["dropped frames", "snap length"])
def test_a_poor_capture_shows_no_false_loss(tmp_path, damage):
    frames = run(0.05)[1]["broker"]
    whole = report_of(write_pcap(tmp_path / "whole", frames))
    if damage == "snap length":
        poor = report_of(write_pcap(tmp_path / "poor", frames, snap_length=114))
    else:
        kept = [frame for n, frame in enumerate(frames) if n % 37 or not 100 < n < len(frames) - 100]
        poor = report_of(write_pcap(tmp_path / "poor", kept))
    for link, expected in zip(poor["links"], whole["links"], strict=True):
        assert figures(link, "sent", "lost", "duplicated") == figures(expected, "sent", "lost", "duplicated")
    assert sum(link["missed_by_capture"] for link in poor["links"]) > 20
    # Only at a stream's ends is there no neighbour to tell what an unseen batch held.
    assert figures(poor["topics"][0], *COUNTS) == pytest.approx((MESSAGES, MESSAGES, 0), abs=2)
    assert poor["topics"][0]["undelivered"] == 0
