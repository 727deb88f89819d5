"""Tests what a broker does with records that no broker of ours would send."""

import pytest

from pubsub_udp.wire.control import Code, Creation
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.peering import RemoteSubscription, TopicUpdate
from tests.cluster.tree.graphs import line
from tests.inspection import topics_of


def neighbour_of(overlay, name):
    (neighbour,) = overlay.brokers[name].cluster.neighbours.by_link.values()
    return neighbour


def assert_carries_messages(overlay):
    reader = overlay.client("s", "a").subscribe("fresh")
    overlay.client("p", "b").publish("fresh", [b"through"])
    overlay.run_until(lambda: reader.payloads == [b"through"])


@pytest.mark.parametrize("sender", "ab")
@pytest.mark.parametrize("kind", [Kind.LINE, Kind.SUPPLY, Kind.ROUTE, Kind.TOPIC])
def test_an_update_that_cannot_be_read_renews_the_link(sender, kind):
    overlay = line("ab")
    neighbour = neighbour_of(overlay, sender)
    neighbour.hop.sent += 1
    neighbour.connection.send_control(kind, b"\x01\xff", overlay.now)
    overlay.run_for(3)
    assert neighbour_of(overlay, sender) is not neighbour
    assert_carries_messages(overlay)


def test_a_filter_that_cannot_be_read_is_counted_and_stalls_nothing():
    overlay = line("ab")
    neighbour_of(overlay, "a").hop.update(RemoteSubscription("t", "p >", "x"))
    assert_carries_messages(overlay)
    assert overlay.brokers["b"].listener.drops.malformed == 1


def test_a_topic_at_the_highest_version_can_still_be_given_a_history():
    overlay = line("ab")
    neighbour_of(overlay, "a").hop.update(TopicUpdate("t", (1 << 64) - 1, 1))
    overlay.run_for(1)
    client = overlay.client("c", "b")
    pending = client.node.requests.submit(
        lambda number, _: Creation("t", request=number, history=5), ["t"], overlay.now
    )
    assert client.outcome(pending).code == Code.ALREADY_EXISTS
    assert topics_of(overlay.brokers["a"])["t"]["history"] == 5
