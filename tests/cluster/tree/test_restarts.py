"""Clients can be back at a restarted broker before its links are."""

import pytest

from pubsub_udp.client.classic import ClassicClient
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.cluster.tree.outbox import SENT_PER_TURN
from pubsub_udp.sim.applications import SimulatedClient
from tests.cluster.tree.graphs import assert_tables_empty, in_every_model, line, sent
from tests.cluster.tree.test_healing import publish_tagged
from tests.traffic import numbered, publish_steadily


def restart_with_late_links(overlay, name, how, late):
    if how == "kill_broker":
        overlay.kill_broker(name, closes_port=True)
        overlay.run_until(lambda: name not in overlay.status("b")["network"]["brokers"], within=2)
    else:
        overlay.stop_broker(name)
    overlay.partition(name, "b")
    overlay.start_broker(name)
    overlay.run_for(late)
    overlay.partition(name, "b", cut=False)
    overlay.run_for(8)


def reasons(reader):
    return [(gap.reason, gap.count) for gap in reader.gaps]


@in_every_model
@pytest.mark.parametrize("how", ["stop_broker", "kill_broker"])
@pytest.mark.parametrize(("name", "gaps"), [("a", []), ("c", [("broker restarted", None)])])
def test_nothing_is_lost_when_the_publishers_or_the_subscribers_broker_restarts(routing, how, name, gaps):
    overlay = line("abc", routing=routing)
    subscriber, publisher = overlay.client("s", "c"), overlay.client("p", "a")
    everything, odd = subscriber.subscribe("t"), subscriber.subscribe("t", where="odd = 1")
    publish_tagged(overlay, publisher, 50, 0.2)
    overlay.run_for(1)
    restart_with_late_links(overlay, name, how, late=4)
    assert everything.payloads == numbered(50) and odd.payloads == numbered(50)[1::2]
    assert reasons(everything) == reasons(odd) == gaps
    subscriber.close()
    publisher.close()
    overlay.settle()
    assert_tables_empty(overlay)


@in_every_model
def test_what_an_unlinked_broker_could_not_keep_is_a_gap_for_those_who_were_subscribed(routing):
    overlay = line("ab", routing=routing, replay_time=2)
    subscriber = overlay.client("s", "b")
    everything, odd = subscriber.subscribe("t"), subscriber.subscribe("t", where="odd = 1")
    publish_tagged(overlay, overlay.client("p", "a"), 60, 0.2)
    overlay.run_for(1)
    late = []
    overlay.at(overlay.now + 7.9, lambda: late.append(subscriber.subscribe("t", wait=False)))
    restart_with_late_links(overlay, "a", "stop_broker", late=8)
    assert everything.missed > 20 and len(everything.messages) + everything.missed == 60
    assert reasons(odd) == [("broker cut off", None)]
    assert late[0].messages and not late[0].gaps


def test_a_new_broker_brings_nobody_what_was_published_before_they_subscribed():
    overlay = line("ab", routing="flood")
    overlay.client("p", "a").publish("t", [b"old"])
    overlay.run_for(1)
    classic = ClassicClient(ClientSettings(name="classic"), [("b", 50003)], overlay.random)
    clients = overlay.client("s", "b"), SimulatedClient(overlay, classic, ("classic", 1))
    readers = [client.subscribe("t") for client in clients]
    overlay.start_broker("c").links.dial([("b", 50003)])
    overlay.run_for(2)
    assert not any(reader.messages or reader.gaps for reader in readers)


def test_nothing_is_sent_again_for_a_broker_that_joins_an_old_network():
    overlay = line("ab", replay_time=2)
    overlay.client("s", "b").subscribe("t")
    overlay.run_for(3)
    overlay.client("p", "a").publish("t", [b"once"])
    overlay.run_for(0.1)
    overlay.start_broker("c").links.dial([("b", 50003)])
    overlay.run_for(1)
    assert sent(overlay, "a", "b") == 1


def test_a_long_backlog_is_sent_in_turns_so_that_links_are_served_meanwhile():
    overlay, count = line("ab"), 2 * SENT_PER_TURN + 1
    reader, publisher = overlay.client("s", "b").subscribe("t"), overlay.client("p", "a")
    overlay.partition("a", "b")
    overlay.run_for(5)
    publish_steadily(overlay, publisher, "t", numbered(count), 0.002)
    overlay.run_for(3)
    totals = set()
    overlay.broker_hosts["a"].before_poll = lambda: totals.add(sent(overlay, "a", "b"))
    overlay.partition("a", "b", cut=False)
    overlay.run_for(3)
    assert reader.payloads == numbered(count)
    assert SENT_PER_TURN in totals


@pytest.mark.parametrize("publishers_broker", ["a", "b"])
def test_a_broker_that_dies_after_it_has_stopped_hearing_its_peer_leaves_a_gap(publishers_broker):
    """The peer still heard it, and finds its port closed, but has not had all that it confirmed."""
    overlay, other = line("ab", stores=True), "ab".replace(publishers_broker, "")
    reader, publisher = overlay.client("s", other).subscribe("t"), overlay.client("p", publishers_broker)
    overlay.client("busy", other).subscribe("other")
    publish_steadily(overlay, publisher, "other", numbered(52), 0.1)
    overlay.run_for(3)
    overlay.link(other, publishers_broker).cut = True
    overlay.run_until(lambda: other not in overlay.status(publishers_broker)["network"]["brokers"], within=5)
    publisher.publish("t", [b"confirmed without the peer"])
    overlay.run_for(0.25)
    overlay.kill_broker(publishers_broker, closes_port=True)
    overlay.link(other, publishers_broker).cut = False
    overlay.run_for(10)
    overlay.start_broker(publishers_broker)
    overlay.run_for(10)
    assert publisher.is_flushed and (reader.messages or ("broker cut off", None) in reasons(reader))
