from itertools import pairwise

import pytest

from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.wire.header import MAX_MESSAGE
from tests.cluster.ring.rings import Ring, numbers


def backlog(ring, topic, payloads):
    client = ring.client("away", "b0")
    client.subscribe(topic, durable="d")
    client.close()
    ring.send(ring.client("filler", "b0"), topic, payloads)


@pytest.mark.parametrize(("seed", "stores"), [(0, False), (1, True), (2, False)])
def test_the_silent_death_of_an_owner_and_then_of_the_next_pauses_for_at_most_3_s(seed, stores):
    ring = Ring(5, seed, stores=stores)
    topic = f"t/{seed}"
    first = ring.owner(topic)  # the only address that the clients have
    reader = ring.client("s", first).subscribe(topic)
    ring.stream(ring.client("p", first), topic, 160)
    for wait in (1 + seed / 7, 3):
        ring.run_for(wait)
        ring.kill_broker(ring.owner(topic))
    ring.expect(reader, numbers(160))
    assert max(later - earlier for earlier, later in pairwise(reader.arrival_times)) <= 3
    assert sum(topic in ring.row(name, "backed_up") for name in ring.brokers) == 2


@pytest.mark.parametrize(("copies", "deaths"), [(2, 1), (5, 2)])
def test_other_numbers_of_copies_survive_what_they_should(copies, deaths):
    ring = Ring(5, copies=copies)
    backlog(ring, "t", numbers(20))
    for name in ring.replicas("t")[:deaths]:
        ring.kill_broker(name)
    ring.expect(ring.client("s", *ring.brokers).subscribe("t", durable="d"), numbers(20), 5)


def test_a_single_copy_is_handed_over_when_its_owner_leaves():
    ring = Ring(3, copies=1)
    backlog(ring, "t", numbers(20))
    ring.stop_broker(ring.owner("t"))
    ring.expect(ring.client("s", *ring.brokers).subscribe("t", durable="d"), numbers(20), 1)


@pytest.mark.parametrize(("copies", "deaths"), [(1, 1), (3, 2)])
def test_losing_most_copies_makes_a_wait_and_then_a_gap_but_spares_other_topics(copies, deaths):
    ring = Ring(5, copies=copies, grace=8)
    victims = ["b0", "b1"][:deaths]
    lost, spared = ring.key_of(*victims), ring.key_of(*["b2", "b3", "b4"][:copies])
    client, publisher = ring.client("s", "b4"), ring.client("p", "b4")
    named, wild, other = client.subscribe(lost), client.subscribe("#"), client.subscribe(spared)
    for name in victims:
        ring.kill_broker(name)
    ring.send(publisher, spared, [b"spared"], within=3)
    publisher.publish(lost, [b"late"])
    ring.run_for(4)
    assert "b0" in publisher.node.unavailability.reason(ring.now)
    ring.run_until(lambda: publisher.is_flushed, 8)
    ring.run_for(1)
    assert {gap.reason for gap in named.gaps} == {gap.reason for gap in wild.gaps} != set()
    assert wild.payloads == [b"spared", b"late"]
    assert named.payloads == [b"late"]
    ring.expect(other, [b"spared"])
    ring.settle()


def test_two_of_five_that_come_back_with_their_stores_make_no_gap():
    ring = Ring(5, stores=True)
    topic = ring.key_of("b0", "b1")
    reader = ring.client("s", "b4").subscribe(topic)
    ring.stream(ring.client("p", "b4"), topic, 60)
    ring.run_for(1)
    ring.kill_broker("b0")
    ring.kill_broker("b1")
    ring.run_for(6)
    ring.join("b1", "b4")
    ring.expect(reader, numbers(60), 5)


def test_a_leaving_owner_of_a_single_copy_hands_it_over_when_its_link_to_the_next_owner_is_back():
    ring = Ring(4, copies=1)
    topic = Ring(4).key_of("b3", "b2")
    backlog(ring, topic, numbers(20))
    ring.partition("b3", "b2")
    ring.brokers["b3"].stop_accepting()
    ring.run_for(3)
    ring.partition("b3", "b2", cut=False)
    ring.stop_broker("b3")
    ring.expect(ring.client("s", "b0").subscribe(topic, durable="d"), numbers(20), 1)


def test_a_suspended_owner_is_fenced():
    ring = Ring(3)
    reader = ring.client("s", "b0").subscribe("t", durable="d")
    ring.stream(ring.client("p", "b0"), "t", 140)
    ring.run_for(1)
    host = ring.broker_hosts[ring.owner("t")]
    host.suspended = True
    ring.run_for(4)
    host.suspended = False
    ring.expect(reader, numbers(140))
    ring.settle()
    assert sum("t" in ring.row(name, "owned") for name in ring.brokers) == 1


def test_the_largest_message_and_a_backlog_are_handed_over_in_one_view():
    ring = Ring(3)
    payloads = [bytes(MAX_MESSAGE), *numbers(2000)]
    topic = Ring(4).key_of("b3")
    backlog(ring, topic, payloads)
    epoch = ring.row("b0", "epoch")
    ring.join("b3", "b0")
    ring.settle()
    assert topic in ring.row("b3", "owned")
    assert ring.row("b0", "epoch") == epoch + 1
    ring.expect(ring.client("s", "b0").subscribe(topic, durable="d"), payloads)


def test_a_join_moves_only_the_newcomers_share():
    ring = Ring(4)
    publisher = ring.client("p", "b0")
    for number in range(500):
        publisher.publish(f"t/{number}", [b""])
    ring.run_until(lambda: publisher.is_flushed)
    before = {name: set(ring.row(name, "owned")) for name in ring.brokers}
    ring.join("b4", "b2")
    ring.settle()
    ring.run_for(0.5)
    assert all(set(ring.row(name, "owned")) <= owned for name, owned in before.items())
    assert 75 <= len(ring.row("b4", "owned")) <= 125
    assert sum(len(ring.row(name, "owned")) for name in ring.brokers) == 500
    assert sum(len(ring.row(name, "backed_up")) for name in ring.brokers) == 1000


def test_members_that_come_and_go_leave_no_connections_links_or_dials_behind():
    ring = Ring(3, grace=5)
    client = ring.client("s", "b0")
    client.subscribe("#")
    for number in range(3, 8):
        ring.join(f"b{number}", "b0")
        ring.settle()
        ring.kill_broker(f"b{number}") if number % 2 else ring.stop_broker(f"b{number}")
        ring.settle()
    ring.run_for(7)
    assert len(client.node.pool.all) == 3
    for name, broker in ring.brokers.items():
        assert len(broker.links.dials) <= 2
        assert len(broker.links.up) <= 4
        assert len(ring.cluster(name).mesh.peers) == 2


def test_a_client_learns_of_a_minority_though_its_topics_owner_is_dead():
    overlay = Overlay([("b", "a"), ("c", "a")], routing="ring", stores=True)
    overlay.settle()
    overlay.kill_broker("a"), overlay.kill_broker("b"), overlay.kill_broker("c")
    overlay.start_broker("c")
    client = overlay.client("p", "c")
    overlay.run_until(lambda: client.node.is_connected, within=1)
    topic = next(
        name
        for name in map(str, range(99))
        if client.node.pool.broker_for(name) is not client.node.pool.first
    )
    client.publish(topic, [b""])
    overlay.run_for(3)
    assert "a minority confirms nothing" in client.node.unavailability.reason(overlay.now)
    assert overlay.status("c")["ring"]["members"] == ["a", "b", "c"]


def test_a_client_says_which_member_it_lost_and_that_it_goes_on():
    ring = Ring(3)
    owner = ring.owner("t")
    ring.stream(ring.client("p", owner), "t", 100)
    ring.run_for(1)
    ring.kill_broker(owner)
    ring.run_for(5)
    assert f"lost the connection to the ring's member at {owner}:50003" in ring.log.lines
    assert f"going on with {', '.join(sorted(ring.brokers))}" in ring.log.lines
