"""A publisher whose broker is away for longer than it may resend."""

import pytest

from pubsub_udp.client import publisher as publisher_module
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.sim.overlay import Overlay
from tests.cluster.ring.rings import Ring
from tests.traffic import numbered, publish_steadily

HORIZON = 60.0  # hours of heartbeats between brokers would take seconds to simulate


def lone_broker(**settings):
    network = Overlay([], **settings)
    network.start_broker("b0")
    return network


SHAPES = {
    "one broker": lambda: (lone_broker(), "b0"),
    "a store": lambda: (lone_broker(stores=True), "b0"),
    "a routed network": lambda: (Overlay([("b0", "b1")]), "b1"),
    "a ring": lambda: (Ring(3), "b1"),
}


@pytest.fixture
def short_horizon(monkeypatch):
    monkeypatch.setattr(publisher_module, "RESEND_HORIZON", HORIZON)


def connected_pair(shape="one broker", **settings):
    network, subscribers_broker = SHAPES[shape]()
    network.settle()
    reader = network.client("s", subscribers_broker, keepalive=600).subscribe("t")
    publisher = network.client("p", "b0", **settings)
    publisher.publish("t", [b"before"])
    network.run_until(lambda: publisher.is_flushed and reader.messages)
    return network, publisher, reader


def cut_off(network, cut=True):
    for broker in network.brokers:
        network.partition("p", broker, cut)


def failed_payloads(publisher):
    with pytest.raises(Unconfirmed, match="over an hour") as failure:
        publisher.node.publisher.reached(publisher.node.publisher.mark())
    return [message.payload for message in failure.value.messages]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("has_arrived", [False, True])
def test_only_what_was_sent_before_the_horizon_fails(shape, has_arrived, short_horizon):
    network, publisher, reader = connected_pair(shape)
    cut_off(network)
    for broker in network.brokers:
        network.link("p", broker).cut = not has_arrived  # the data may get through, but no answer does
    readings = numbered(37)
    publish_steadily(network, publisher, "t", readings, 5)
    network.run_for(1)
    cut_off(network)
    network.run_for(3 * HORIZON + 10)
    cut_off(network, cut=False)
    network.run_until(lambda: publisher.is_flushed)
    network.run_for(1)

    assert failed_payloads(publisher) == readings[:1]
    assert reader.payloads == [b"before", *readings[0 if has_arrived else 1 :]]
    # A routed network reports only the loss of messages that a broker has taken.
    assert [gap.count for gap in reader.gaps] == ([] if has_arrived or shape == "a routed network" else [1])


def test_a_batch_within_the_horizon_is_resent_though_an_older_one_fails(short_horizon):
    network, publisher, reader = connected_pair(keepalive=10)
    cut_off(network)
    publisher.publish("t", [b"older"])
    network.run_for(20)
    publisher.publish("t", [b"newer"])
    network.run_for(HORIZON - 19)
    cut_off(network, cut=False)
    network.run_until(lambda: publisher.is_flushed and len(reader.messages) == 2)
    assert failed_payloads(publisher) == [b"older"]
    assert (reader.payloads, reader.missed) == ([b"before", b"newer"], 1)


def test_readings_of_a_three_hour_outage_arrive_with_their_own_times():
    network, publisher, reader = connected_pair()
    cut_off(network)
    publish_steadily(network, publisher, "t", numbered(1080), 10)
    network.run_for(3 * 3600)
    cut_off(network, cut=False)
    network.run_until(lambda: len(reader.messages) == 1080)
    assert failed_payloads(publisher) == [b"0"]
    assert (reader.payloads[1:], reader.missed) == (numbered(1079, start=1), 1)
    assert reader.messages[-1].time - reader.messages[1].time == pytest.approx(10_780, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"to": "s"}])
def test_publish_reports_the_failure_once_and_only_after_the_backlog_is_confirmed(options, short_horizon):
    network, publisher, reader = connected_pair()
    cut_off(network)
    publisher.publish("t", [b"in doubt"])
    network.run_for(HORIZON + 10)
    publisher.publish("t", numbered(100, size=10_000))
    cut_off(network, cut=False)
    network.run_until(lambda: publisher.node.is_connected)

    def publish(payload):
        return publisher.node.publisher.publish("t", payload, None, network.now, **options)

    assert publish(b"during the backlog")
    network.run_until(lambda: publisher.is_flushed)
    with pytest.raises(Unconfirmed) as failure:
        publish(b"refused")
    assert failure.value.messages == [("t", b"in doubt", {})]
    publisher.publish("t", [b"after"], **options)
    network.run_for(1)
    assert reader.payloads == [b"before", *numbered(100, size=10_000), b"during the backlog", b"after"]
    assert publisher.node.publisher.is_settled
