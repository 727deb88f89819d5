from itertools import pairwise
from random import Random

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from tests.cluster.tree.graphs import assert_tables_empty, cycle, in_every_model, line, random_links, settled
from tests.traffic import Wiretap, numbered, publish_steadily


def publish_tagged(overlay, client, count, interval, start=0, size=0):
    for position, payload in enumerate(numbered(count, size, start)):
        attributes = {"odd": (start + position) % 2}
        overlay.at(
            overlay.now + position * interval,
            lambda payload=payload, attributes=attributes: client.publish(
                "t", [payload], attributes=attributes
            ),
        )


@in_every_model
@pytest.mark.parametrize("cut", ["ab", "bc", "cd", "da"])
def test_cutting_a_link_of_a_cycle_under_load_loses_and_repeats_nothing(routing, cut):
    overlay = cycle("abcd", routing=routing, faults=Faults(delay=0.002, loss=0.02))
    everything = [overlay.client(f"s{at}", at).subscribe("t") for at in "ac"]
    odd = overlay.client("odd", "d").subscribe("t", where="odd = 1")
    publish_tagged(overlay, overlay.client("p", "b"), 1500, 0.008)
    overlay.at(overlay.now + 1, lambda: overlay.partition(*cut))
    overlay.at(overlay.now + 8, lambda: overlay.partition(*cut, cut=False))
    overlay.run_for(15)
    assert [reader.payloads for reader in everything] == [numbered(1500)] * 2
    assert odd.payloads == numbered(1500)[1::2]
    for reader in (*everything, odd):
        assert not reader.gaps
        assert max(b - a for a, b in pairwise(reader.arrival_times)) < 5


@in_every_model
def test_the_last_message_before_a_cut_arrives_with_none_behind_it(routing):
    overlay = cycle("abc", routing=routing)
    reader, publisher = overlay.client("s", "b").subscribe("t"), overlay.client("p", "a")
    publisher.publish("t", [b"first"])
    overlay.run_until(lambda: reader.messages)
    overlay.partition("a", "b")
    publisher.publish("t", [b"last"])
    overlay.run_until(lambda: len(reader.messages) == 2 and publisher.is_flushed, within=5)


@in_every_model
@pytest.mark.parametrize("stores", [True, False])
def test_the_network_goes_on_when_its_root_dies_and_when_it_returns(routing, stores):
    overlay = cycle("abcd", routing=routing, rendezvous="c", stores=stores)
    reader = overlay.client("s", "d").subscribe("t")
    publish_steadily(overlay, overlay.client("p", "b"), "t", numbered(1000), 0.01)
    overlay.run_for(1)
    assert overlay.status("a")["network"]["root"] == "c"
    overlay.kill_broker("c")
    overlay.run_for(5)
    assert overlay.status("d")["network"]["root"] == "a" and len(reader.messages) > 590
    overlay.start_broker("c")
    overlay.run_for(6)
    assert overlay.status("a")["network"]["root"] == "c"
    assert reader.payloads == numbered(1000)
    # Only its store can show that it was not cut off and confirming messages in its silence.
    assert [gap.count for gap in reader.gaps] == ([] if stores else [None])
    assert overlay.status("b")["network"]["kept_bytes"] == 0


@in_every_model
def test_a_partition_loses_nothing_that_fits_even_from_a_publisher_that_has_left(routing):
    overlay = line("abc", routing=routing)
    near, far = (overlay.client(f"s{at}", at).subscribe("t") for at in "bc")
    overlay.partition("b", "c")
    publisher = overlay.client("p", "a")
    publish_steadily(overlay, publisher, "t", numbered(100), 0.1)
    overlay.run_for(11)
    assert publisher.is_flushed and overlay.status("a")["network"]["awaited"] == ["c"]
    publisher.close()
    late = [overlay.client(f"late{at}", at).subscribe("t") for at in "bc"]
    overlay.partition("b", "c", cut=False)
    overlay.run_for(3)
    assert near.payloads == far.payloads == numbered(100) and not far.gaps
    assert not any(reader.messages for reader in late)
    assert overlay.status("a")["advertisements"] == []


@in_every_model
def test_what_a_partition_cannot_keep_is_counted(routing):
    overlay = line("abc", routing=routing, queue_bytes=20_000)
    far, near = (overlay.client(f"s{at}", at).subscribe("t") for at in "cb")
    odd = overlay.client("odd", "c").subscribe("t", where="odd = 1")
    publish_tagged(overlay, overlay.client("p", "a"), 300, 0.04)
    overlay.run_for(1)
    overlay.partition("b", "c")
    overlay.run_for(9)
    overlay.partition("b", "c", cut=False)
    overlay.run_for(5)
    assert far.missed > 100 and len(far.messages) + far.missed == 300
    indices = [0, *(message.index for message in far.messages)]
    assert [message.missed for message in far.messages] == [b - a - 1 for a, b in pairwise(indices)]
    assert [(gap.reason, gap.count) for gap in odd.gaps] == [("broker cut off", None)]
    assert near.payloads == numbered(300) and not near.gaps


@in_every_model
def test_a_partition_that_outlasts_the_grace_period_is_told_as_a_gap(routing):
    overlay = line("ab", routing=routing, grace=10)
    reader, fresh = (overlay.client(name, "b").subscribe(name) for name in "tu")
    publisher = overlay.client("p", "a")
    publisher.publish("t", [b"0"])
    overlay.run_for(1)
    overlay.partition("a", "b")
    publisher.publish("u", [b"0"])
    overlay.run_for(15)
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [("broker cut off", None)]
    assert overlay.status("a")["network"]["kept_bytes"] == 0
    overlay.partition("a", "b", cut=False)
    overlay.run_for(3)
    assert [gap.count for gap in fresh.gaps] == [None] and fresh.payloads == [b"0"]  # from the replay buffer


@in_every_model
def test_clients_move_to_another_broker_without_loss_when_theirs_dies(routing):
    overlay = cycle("abcd", routing=routing)
    reader = overlay.client("s", "c", "d").subscribe("t")
    publisher = overlay.client("p", "a", "b")
    publish_steadily(overlay, publisher, "t", numbered(2000), 0.01)
    overlay.run_for(2)
    overlay.kill_broker("c")
    overlay.run_for(8)
    overlay.kill_broker("a")
    overlay.links.append(("b", "d"))
    overlay.brokers["b"].links.dial([("d", 50003)])
    overlay.run_for(15)
    assert reader.payloads == numbered(2000) and reader.missed == 0


@in_every_model
def test_messages_left_behind_by_a_publisher_that_moved_across_a_partition_are_counted(routing):
    overlay = line("ab", routing=routing)
    odd = overlay.client("s", "b").subscribe("t", where="odd = 1")
    publisher = overlay.client("p", "a", "b")
    publish_tagged(overlay, publisher, 200, 0.1)
    overlay.run_for(1)
    overlay.partition("a", "b")
    overlay.run_for(8)
    overlay.partition("p", "a")
    overlay.run_for(12)
    overlay.partition("a", "b", cut=False)
    overlay.run_for(5)
    assert odd.missed > 30 and len(odd.messages) + odd.missed == 100


def test_brokers_start_in_any_order_and_may_name_each_other_and_themselves():
    overlay = Overlay([("a", "b"), ("b", "a"), ("a", "a"), ("c", "b")])
    overlay.kill_broker("b")
    overlay.run_for(7)
    overlay.start_broker("b")
    overlay.settle(within=2)
    overlay.run_for(2)
    assert [(peer["name"], peer["up"]) for peer in overlay.status("a")["peers"]] == [("b", True)]
    reader = overlay.client("s", "c").subscribe("t")
    overlay.client("p", "a").publish("t", numbered(3))
    overlay.run_for(1)
    assert reader.payloads == numbered(3)


@pytest.mark.parametrize("caller", ["new", "old"])
@pytest.mark.parametrize(
    ("settings", "words"), [({"routing": "flood"}, "the same --routing"), ({"name": "a"}, "'a' is in use")]
)
def test_a_peer_with_another_model_or_a_name_in_use_is_refused_with_the_reason(caller, settings, words):
    overlay = line("ab")
    overlay.start_broker("x", **settings)
    source, target = ("x", "b") if caller == "new" else ("b", "x")
    overlay.brokers[source].links.dial([(target, 50003)])
    overlay.run_for(5)
    assert overlay.status("a")["network"]["brokers"] == ["a", "b"]
    assert any(words in (peer["problem"] or "") for peer in overlay.status(source)["peers"])
    assert len([each for each in overlay.log.lines if words in each]) == 2  # once at each end


@in_every_model
@pytest.mark.parametrize("seed", range(8))
def test_links_that_fail_and_return_at_random_lose_nothing(routing, seed):
    random = Random(seed)
    links = random_links(random, random.randint(3, 7), random.randrange(5))
    faults = Faults(delay=0.01, jitter=0.008, loss=random.choice([0, 0.1]), reorder=0.05, duplicate=0.02)
    overlay = settled(links, seed=seed, faults=faults, routing=routing, covering=seed % 2 == 0)
    clients = [overlay.client(f"c{number}", random.choice(list(overlay.brokers))) for number in range(5)]
    readers = [(client.subscribe("#"), client.subscribe("t", where="odd = 1")) for client in clients[:3]]
    for client in clients[2:]:
        publish_tagged(overlay, client, 100, 0.25)
    for _ in range(8):
        link, start = (
            overlay.link(*random.sample(random.choice(links), 2)),
            overlay.now + random.uniform(0, 22),
        )
        overlay.at(start, lambda link=link: setattr(link, "cut", True))
        overlay.at(start + random.uniform(1, 8), lambda link=link: setattr(link, "cut", False))
    overlay.run_for(40)
    for everything, odd in readers:
        for name in ("c2", "c3", "c4"):
            assert [each.payload for each in everything.messages if each.publisher == name] == numbered(100)
            assert [each.payload for each in odd.messages if each.publisher == name] == numbered(100)[1::2]
        assert not everything.gaps and not odd.gaps
    for client in clients:
        client.close()
    overlay.settle()
    assert_tables_empty(overlay)


@in_every_model
@pytest.mark.parametrize("was_cut_off", [True, False])
def test_a_broker_that_was_cut_off_before_it_died_is_told_as_a_gap_on_any_topic(routing, was_cut_off):
    overlay = line("abc", routing=routing)
    reader, publisher = overlay.client("s", "c").subscribe("t", where="odd = 1"), overlay.client("p", "a")
    overlay.run_for(1)
    if was_cut_off:
        overlay.partition("a", "b")
        publish_tagged(overlay, publisher, 2, 0)
        overlay.run_for(5)
        assert publisher.is_flushed
    overlay.kill_broker("a"), overlay.start_broker("a"), overlay.partition("a", "b", cut=False)
    overlay.run_for(6)
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [("broker cut off", None)] * was_cut_off


@in_every_model
def test_a_subscription_on_the_side_that_notices_a_cut_first_gets_what_the_other_still_confirms(routing):
    overlay = line("ab", routing=routing, rendezvous="a")
    publisher, subscriber = overlay.client("p", "a"), overlay.client("s", "b")
    publisher.publish("t", [b"before"])
    overlay.run_for(1)
    overlay.link("a", "b").cut = True
    overlay.run_until(lambda: overlay.status("b")["network"]["awaited"] == ["a"])
    overlay.partition("a", "b")
    reader = subscriber.subscribe("t")
    publisher.publish("t", [b"unnoticed"])
    overlay.run_until(lambda: publisher.is_flushed)
    assert overlay.status("a")["network"]["awaited"] == []
    overlay.run_for(5)
    overlay.partition("a", "b", cut=False)
    overlay.run_for(3)
    assert reader.payloads == [b"unnoticed"] and not reader.gaps


def test_a_subscription_that_a_straggler_has_reached_gets_the_rest_of_its_stream():
    overlay = line("ab", routing="flood")
    publisher, subscriber = overlay.client("p", "a"), overlay.client("s", "b")
    subscriber.subscribe("t")
    publisher.publish("t", [b"0"])
    overlay.run_for(1)
    held = Wiretap(overlay, lambda sent: sent.source[0] == "a" and sent.destination[0] == "b").lost
    publish_steadily(overlay, publisher, "t", [b"straggler", b"older than the subscription"], 0.1)
    overlay.run_for(1)
    late = subscriber.subscribe("t", wait=False)
    overlay.run_for(0.1)
    straggler = next(sent for sent in held if b"straggler" in sent.data)
    overlay.inject(straggler.data, straggler.source, straggler.destination)
    overlay.run_for(6)
    publisher.publish("t", [b"newer"])
    overlay.run_for(0.1)
    overlay.intercept = None
    overlay.run_for(3)
    assert late.payloads == [b"straggler", b"older than the subscription", b"newer"] and not late.gaps


@in_every_model
def test_what_a_moved_publisher_sent_before_a_subscription_is_no_gap_for_it(routing):
    overlay = line("ab", routing=routing)
    publisher = overlay.client("p", "a", "b")
    publisher.publish("t", numbered(10))
    overlay.run_for(1)
    reader = overlay.client("s", "b").subscribe("t")
    overlay.partition("a", "b"), overlay.partition("p", "a")
    overlay.run_for(8)
    publisher.publish("t", [b"new"])
    overlay.run_for(3)
    overlay.partition("a", "b", cut=False)
    overlay.run_for(5)
    assert reader.payloads == [b"new"] and not reader.gaps


def test_a_partition_in_which_nothing_is_published_is_no_gap_even_with_small_queues():
    overlay = line("ab", queue_bytes=20_000)
    publish_steadily(overlay, overlay.client("p", "a"), "t", numbered(100, 500), 0.005)
    overlay.run_for(1)
    reader = overlay.client("s", "b").subscribe("t")
    overlay.partition("a", "b")
    overlay.run_for(8)
    overlay.partition("a", "b", cut=False)
    overlay.run_for(5)
    assert not reader.messages and not reader.gaps


def test_what_the_root_routed_before_it_knew_a_subscription_leaves_no_gap_in_it():
    overlay = line("ab", routing="rendezvous", rendezvous="a", faults=Faults(delay=0.001))
    overlay.client("other", "b").subscribe("t")
    subscriber, publisher = overlay.client("s", "b"), overlay.client("p", "a")
    subscriber.subscribe("t", where="odd = 1")
    overlay.link("a", "b").faults = Faults(delay=0.2)
    publish_tagged(overlay, publisher, 40, 0.02)
    overlay.run_for(0.3)
    reader = subscriber.subscribe("t")
    overlay.run_for(3)
    assert reader.messages[-1].index == 40 and not reader.gaps


@in_every_model
def test_a_busy_topic_does_not_push_out_what_waits_for_a_dead_link(routing):
    overlay = line("ab", routing=routing, rendezvous="a", replay_bytes=5000)
    reader, publisher = overlay.client("s", "b").subscribe("t"), overlay.client("p", "a")
    overlay.run_for(7)
    overlay.partition("a", "b")
    publisher.publish("t", numbered(3))
    publish_steadily(overlay, overlay.client("q", "a"), "busy", numbered(100, 500), 0.02)
    overlay.run_for(8)
    assert publisher.is_flushed
    overlay.partition("a", "b", cut=False)
    overlay.run_for(3)
    assert reader.payloads == numbered(3) and not reader.gaps
