"""Tests what a small message costs on a long link between brokers, and that saving bytes loses nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.cluster.tree.neighbour import RECORDS_PER_REPEAT
from pubsub_udp.sim.faults import UDP_AND_IP_HEADERS, Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.coalescing import LONGEST_INTERVAL
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.batch import Contents, DeliveryOptions, encode_batch
from pubsub_udp.wire.compact import decode_compact
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.envelope import Envelope, is_bare_batch, wrap
from pubsub_udp.wire.handshake import ALL_CAPABILITIES, Capability
from pubsub_udp.wire.header import COMPACT, REDUNDANT, Kind
from tests.analysis.without_spark import analysed
from tests.capture.taps import tap
from tests.cluster.tree.graphs import in_every_model

ONE_WAY = 0.3
NOT_LEAN = ALL_CAPABILITIES & ~Capability.LEAN_LINKS
READING = encode_batch(9, 1, 0, b"probe", Contents([bytes(20)]))


class Bridge(Overlay):
    """A publisher's broker and a subscriber's have a long link between them."""

    def __init__(self, loss=0.0, seed=1, links=(("edge", "hub"),), **settings):
        super().__init__(links, seed, Faults(delay=0.0001), stores=True, **settings)
        self.set_link(Faults(delay=ONE_WAY))
        self.settle()
        self.reader = self.client("sub", "hub").subscribe("t")
        self.publisher = self.client("pub", "edge")
        self.publisher.publish("t", [b"first"])
        self.run_for(4)
        self.set_link(Faults(delay=ONE_WAY, loss=loss))
        self.crossed = []
        self.on_send = self._note

    def _note(self, sent):
        if {sent.source[0], sent.destination[0]} == {"edge", "hub"}:
            self.crossed.append(sent.data)

    def set_link(self, faults):
        self.link("edge", "hub").faults = self.link("hub", "edge").faults = faults

    def readings(self, count, interval=0.1):
        """Return the sorted latencies, and the IP bytes for each reading."""
        start, had = self.now, len(self.reader.messages)
        payloads = [number.to_bytes(20) for number in range(count)]
        for payload in payloads:
            self.publisher.publish("t", [payload])
            self.run_for(interval)
        size = sum(len(each) + UDP_AND_IP_HEADERS for each in self.crossed)
        self.run_until(
            lambda: len(self.reader.messages) == had + count and self.brokers["edge"].cluster.outbox.is_empty
        )
        assert self.reader.payloads[had:] == payloads
        arrivals = enumerate(self.reader.arrival_times[had:])
        return sorted(at - start - number * interval for number, at in arrivals), size / count

    def sent_first(self, kind):
        packets = (
            each for data in self.crossed if data[0] & COMPACT for each in decode_compact(data).packets
        )
        return [each for each in packets if each.kind == kind and not each.flags & REDUNDANT]

    def neighbour_of(self, name):
        (neighbour,) = self.brokers[name].cluster.neighbours.by_link.values()
        return neighbour


@given(
    st.binary(max_size=40),
    st.sampled_from([(), [b'{"a":1}']]),
    st.fixed_dictionaries(
        {"ttl_us": st.none() | st.just(5), "qos": st.integers(0, 2), "retain": st.booleans()}
    ),
    st.binary(max_size=8),
)
def test_a_batch_is_bare_only_without_anything_after_it(payload, attributes, handling, marks):
    body = encode_batch(9, 1, 0, b"probe", Contents([payload], attributes), DeliveryOptions(**handling))
    assert is_bare_batch(body)
    assert not is_bare_batch(wrap(body, Envelope(1, 2, 0, 0, marks)))
    assert not any(is_bare_batch(body[:length]) for length in range(len(body)))


def test_other_batches_are_never_bare():
    assert not is_bare_batch(encode_batch(9, 1, 0, b"p", Contents([b"a", b"b"])))
    assert not is_bare_batch(encode_batch(9, 1, 0, b"p", Contents([b"a"]), DeliveryOptions(recipient="c")))
    assert not is_bare_batch(READING + b"a later release's field")


@pytest.mark.parametrize(("link", "most_bytes"), [("default", 125), ("metered", 120)])
def test_the_delay_and_the_bytes_of_a_reading_on_a_lossy_link(link, most_bytes):
    """At its best, a Mosquitto bridge has a p99 of 2.5 s on this link, and takes 128 bytes."""
    latencies, size = Bridge(loss=0.1, link=link).readings(1200)
    assert latencies[1188] <= 2.5 / 2 and size <= most_bytes


@in_every_model
def test_an_envelope_and_a_receipt_are_sent_once_in_many_records(routing):
    bridge = Bridge(routing=routing)
    bridge.readings(2 * RECORDS_PER_REPEAT)
    assert len(bridge.sent_first(Kind.RECEIPT)) == 2
    assert len({each.sequence for each in bridge.sent_first(Kind.PUBLICATION) if len(each.body) > 42}) == 2


@pytest.mark.parametrize("lacking", ["edge", "hub"])
def test_a_broker_without_the_capability_gets_every_envelope_and_receipt(lacking):
    bridge = Bridge(capabilities={lacking: NOT_LEAN})
    bridge.readings(20)
    assert len(bridge.sent_first(Kind.RECEIPT)) == 20
    assert all(len(each.body) > 42 for each in bridge.sent_first(Kind.PUBLICATION))


def test_the_messages_of_two_origins_share_a_channel():
    bridge = Bridge(loss=0.1, links=[("far", "edge"), ("edge", "hub")])
    other, sent = bridge.client("other", "far"), [bytes([number]) for number in range(60)]
    for number, payload in enumerate(sent):
        (other if number % 3 else bridge.publisher).publish("t", [payload])
        bridge.run_for(0.1)
    bridge.run_until(lambda: sorted(bridge.reader.payloads[1:]) == sent)
    bridge.run_until(lambda: all(each.cluster.outbox.is_empty for each in bridge.brokers.values()))


@pytest.mark.parametrize("seed", range(5))
def test_a_confirmation_never_overtakes_a_refusal(seed):
    bridge = Bridge(loss=0.3, seed=seed, repair="off", peer_keepalive=10)
    tree, receipts = bridge.brokers["edge"].cluster.router.tree, []
    expected = [Code.NO_SUCH_CLIENT if index % 25 == 3 else Code.OK for index in range(100)]
    for index, code in enumerate(expected, 1):
        handling = DeliveryOptions(recipient="nobody" if code else None)
        body = encode_batch(9, index, index - 1, b"probe", Contents([b"x"]), handling)
        receipts.append(Receipt(lambda _: None))
        record, envelope = Record(Kind.PUBLICATION, body, bridge.now), Envelope(tree.epoch, tree.own, 1, 0)
        bridge.neighbour_of("edge").forward("u", 0, record, envelope, receipts[-1])
        bridge.run_for(0.1)
    bridge.run_until(lambda: all(each.holds == 1 for each in receipts))
    assert [each.code for each in receipts] == expected


def test_a_first_batch_without_an_envelope_renews_the_link():
    bridge = Bridge()
    neighbour = bridge.neighbour_of("edge")
    neighbour.connection.send_control(Kind.PUBLICATION, READING, bridge.now)
    bridge.run_for(15)
    assert bridge.neighbour_of("edge") is not neighbour
    bridge.readings(3)


def test_a_lone_reading_on_a_metered_link_leaves_at_once_and_costs_two_datagrams():
    bridge = Bridge(link="metered")
    latencies, _ = bridge.readings(10, interval=10)
    assert latencies[-1] < ONE_WAY + 0.05 and len(bridge.crossed) == 20


@pytest.mark.parametrize(("repair", "wait"), [("auto", LONGEST_INTERVAL), ("max", 0)])
def test_steady_readings_on_a_metered_link_wait_for_each_other_unless_only_delay_counts(repair, wait):
    latencies, _ = Bridge(link="metered", repair=repair).readings(50)
    assert ONE_WAY + wait - 0.1 <= latencies[-1] <= ONE_WAY + wait + 0.01


@pytest.mark.parametrize(("loss", "repair", "wait"), [(0, "auto", 0), (0.1, "auto", 0.2), (0.1, "max", 0)])
def test_on_a_default_link_readings_wait_only_where_that_pays_for_their_repair(loss, repair, wait):
    latencies, _ = Bridge(loss=loss, repair=repair).readings(200)
    assert latencies[100] == pytest.approx(ONE_WAY + wait, abs=0.06)


def test_a_message_that_fills_a_datagram_does_not_wait():
    bridge = Bridge(link="metered")
    bridge.publisher.publish("t", [b"small"])
    bridge.run_for(0.05)
    bridge.publisher.publish("t", [bytes(1400)])
    bridge.run_until(lambda: len(bridge.reader.messages) == 3, within=ONE_WAY + 0.1)


def test_a_capture_that_starts_late_shows_a_link_between_brokers_and_every_message(tmp_path):
    bridge = Bridge(loss=0.1)
    addresses = {name: f"10.0.0.{n}" for n, name in enumerate(["edge", "hub", "pub", "sub"], 1)}
    frames = {"hub": tap(bridge, bridge.broker_hosts["hub"], addresses)}
    bridge.readings(2 * RECORDS_PER_REPEAT)
    bridge.run_for(2)
    (hop,) = analysed(tmp_path, frames, ["hub"])["hops"]
    assert hop["messages"] == 2 * RECORDS_PER_REPEAT


def test_a_capture_that_ends_while_the_edge_calls_in_vain_shows_an_open_outage(tmp_path):
    bridge = Bridge()
    addresses = {name: f"10.0.0.{n}" for n, name in enumerate(["edge", "hub", "pub", "sub"], 1)}
    frames = {"edge": tap(bridge, bridge.broker_hosts["edge"], addresses)}
    bridge.readings(2 * RECORDS_PER_REPEAT)
    bridge.partition("edge", "hub"), bridge.publisher.publish("t", [b"x"]), bridge.run_for(30)
    (verdict,) = analysed(tmp_path, frames, ["edge"])["verdicts"]
    assert "is not seen to come back" in verdict["text"]
