"""A change of the ring, or a crash, catches requests, wills and announcements half done."""

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire.control import DELETE_DURABLE, DROP_TOPIC, EVICT, Code
from tests.broker.storing import Storing, told
from tests.cluster.ring.rings import Ring, numbers


def command(world, client, name, argument):
    return client.node.command(name, argument.encode(), world.now)


@pytest.mark.parametrize(
    ("removal", "name"), [(DROP_TOPIC, "t"), (DELETE_DURABLE, "d"), (EVICT, "t")], ids=str
)
def test_a_removal_whose_answer_is_lost_succeeds_and_the_next_is_refused(removal, name):
    world = Storing()
    world.make_durable("t")
    world.client("t", "b")
    client = world.client("c", "b")
    world.run_for(0.1)
    world.link("b", "c").cut = True
    pending = command(world, client, removal, name)
    world.run_until(lambda: not client.node.is_connected)
    world.link("b", "c").cut = False
    assert client.outcome(pending).code == Code.OK
    assert client.outcome(command(world, client, removal, name)).code != Code.OK


def test_a_drop_whose_owner_dies_before_it_answers_succeeds():
    ring = Ring(3)
    topic, client = ring.key_of("b1"), ring.client("c", "b0")
    client.outcome(client.node.create_topic(topic, ring.now))
    ring.link("b1", "c").cut = True
    pending = command(ring, client, DROP_TOPIC, topic)
    ring.run_for(0.1)
    ring.kill_broker("b1")
    assert client.outcome(pending).code == Code.OK


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("drops", [False, True])
def test_a_creation_or_drop_that_a_change_overtakes_is_answered_as_without_it(exists, drops):
    ring = Ring(3, copies=2)
    topic, client = ring.key_of("b0", "b1"), ring.client("c", "b0")
    client.outcome(client.node.create_topic(topic if exists else ring.key_of("b2"), ring.now))
    ring.kill_broker("b1")
    if drops:
        pending, refusal = command(ring, client, DROP_TOPIC, topic), Code.NO_SUCH_TOPIC
    else:
        pending, refusal = client.node.create_topic(topic, ring.now), Code.ALREADY_EXISTS
    assert client.outcome(pending).code == (Code.OK if exists == drops else refusal)


@pytest.mark.parametrize("ending", ["dies", "fails"])
def test_a_will_that_comes_due_while_the_ring_stands_still_is_published_afterwards(ending):
    ring = Ring(3, stores=True)
    topic, client = ring.key_of("b0"), ring.client("c", "b0")
    client.outcome(client.node.leave_will(topic, b"gone", ring.now))
    reader = ring.client("s", "b0").subscribe(topic)
    for name in ("b1", "b2"):
        ring.kill_broker(name)
    ring.run_for(3)
    ring.kill(client.host) if ending == "dies" else client.node.close(ring.now, failed=True)
    ring.run_for(5)
    for name in ("b1", "b2"):
        ring.start_broker(name)
    ring.expect(reader, [b"gone"], within=10)


NAME, WATCHER = map(Ring(4).key_of, ("b3", "b0"))  # of clients; the first moves when b3 joins


def watch(ring):
    return ring.client(WATCHER, "b0").subscribe(f"$clients/{NAME}")


def reasons(reader):
    return [message.attributes["reason"] for message in reader.messages]


def test_a_client_whose_name_moves_to_a_new_member_does_not_arrive_again():
    ring = Ring(3)
    reader, client = watch(ring), ring.client(NAME, "b0")
    ring.run_for(1)
    ring.link(NAME, "b3").faults = Faults(delay=0.05)  # so that the watcher is there first
    ring.join("b3", "b0")
    ring.settle()
    ring.run_for(1)
    client.close()
    ring.run_for(5)
    assert (reasons(reader), reader.gaps) == (["connected", "closed"], [])


def test_an_arrival_at_a_new_member_that_its_watcher_has_not_reached_yet_is_a_gap():
    ring = Ring(3)
    reader = watch(ring)
    ring.partition(WATCHER, "b3")
    ring.join("b3", "b0")
    ring.settle()
    ring.client(NAME, "b0")
    ring.run_for(1)
    ring.partition(WATCHER, "b3", cut=False)
    ring.run_for(3)
    assert told(reader) == [("broker cut off", None)]


def test_a_failure_is_a_gap_to_a_watcher_whose_name_moves_to_a_newcomer_in_the_same_change():
    ring = Ring(3)
    reader = ring.client(Ring(4).key_of("b3", "b1"), "b0").subscribe("$clients/#")
    ring.run_for(1)
    epoch = ring.row("b0", "epoch")
    ring.kill_broker("b1")
    ring.join("b3", "b0")
    ring.settle()
    ring.run_for(3)
    assert ring.row("b0", "epoch") == epoch + 1
    assert set(told(reader)) == {("broker cut off", None)}


def test_a_departure_that_a_storing_broker_was_not_there_to_see_is_a_gap():
    world = Storing()
    reader, client = world.client("s", "b").subscribe("$clients/c"), world.client("c", "b")
    world.run_for(1)
    world.kill(client.host)
    world.crash()
    world.run_for(5)
    assert (reasons(reader), told(reader)) == (["connected"], [("broker cut off", None)])


@pytest.mark.parametrize("silent_before", [0, 5])
def test_a_client_that_is_silent_when_its_name_moves_departs_once(silent_before):
    ring = Ring(3, grace=10)
    reader, client = watch(ring), ring.client(NAME, "b0")
    ring.run_for(1)
    ring.kill(client.host)
    ring.run_for(silent_before)
    ring.join("b3", "b0")
    ring.run_for(15)
    assert reasons(reader) == ["connected", "away", "gone"]


@pytest.mark.parametrize("leaves", [False, True])
def test_a_member_that_was_out_announces_nothing_stale_and_its_failure_is_a_gap(leaves):
    ring = Ring(4, grace=10)
    reader, client = watch(ring), ring.client(NAME, "b0")
    ring.run_for(1)
    ring.isolate("b3")
    ring.run_for(6)
    if leaves:
        client.close()
    ring.isolate("b3", cut=False)
    ring.settle()
    ring.run_for(12)
    assert reasons(reader) == ["connected", "closed"][: 1 + leaves]
    assert set(told(reader)) == {("broker cut off", None)}


def test_a_client_that_was_cut_off_with_its_member_is_announced_when_both_are_back():
    ring = Ring(4)
    reader, _ = watch(ring), ring.client(NAME, "b0")
    ring.run_for(1)
    for cut in (True, False):
        ring.isolate("b3", NAME, cut=cut)
        ring.run_for(8)
    assert reasons(reader) == ["connected", "away", "back"]


def with_history(world, broker, topic, size=0):
    publisher = world.client("p", broker)
    publisher.outcome(publisher.node.create_topic(topic, world.now, history=100))
    for payload in numbers(20):
        world.send(publisher, topic, [payload.ljust(size)])
    return publisher


def subscribe_as_applications_do(world, client, pattern, **options):
    """They take nothing before the answer."""
    reader = client.subscribe(pattern, wait=False, **options)
    reader.appetite = 0
    client.host.after_poll = lambda: setattr(reader, "appetite", float("inf") if reader.is_answered else 0)
    return reader


@pytest.mark.parametrize("wildcard", [False, True])
@pytest.mark.parametrize("was_asked", [False, True])
def test_a_subscription_that_is_made_as_the_owner_dies_gets_its_history(wildcard, was_asked):
    ring = Ring(3)
    topic, client = ring.key_of("b1"), ring.client("s", "b0")
    publisher = with_history(ring, "b0", topic)
    client.subscribe("nothing/#")  # so that it is connected to every member
    for name in ("b0", "b2"):
        ring.link("s", name).faults = Faults(delay=0.1)  # the publisher is back first
    ring.link("b1", "s").cut = True
    reader = subscribe_as_applications_do(ring, client, "t/#" if wildcard else topic, history=9)
    ring.run_for(0.1 if was_asked else 0)
    ring.kill_broker("b1")
    ring.send(publisher, topic, [b"20"])
    ring.run_for(2)
    assert reader.payloads == numbers(9, 12) and reader.gaps == []


@pytest.mark.parametrize("is_new", [False, True])
def test_a_durable_subscription_that_is_asked_for_as_the_owner_dies_gets_history_if_it_is_new(is_new):
    ring = Ring(3)
    topic, client = ring.key_of("b1"), ring.client("s", "b0")
    with_history(ring, "b0", topic)
    if not is_new:
        client.outcome(client.unsubscribe(client.subscribe("t/#", durable="d")))
    ring.kill_broker("b1")
    reader = subscribe_as_applications_do(ring, client, "t/#", history=9, durable="d")
    ring.run_for(5)
    assert reader.is_answered and reader.payloads == numbers(9, 11) * is_new


@pytest.mark.parametrize("pattern", ["t", "#"])
@pytest.mark.parametrize("is_answered", [False, True])
def test_history_that_is_under_way_at_a_crash_still_comes(pattern, is_answered):
    world = Storing()
    with_history(world, "b", "t", size=5000)
    client = world.client("s", "b")
    world.run_for(0.1)
    world.link("b", "s").faults = Faults(bandwidth=1e6)
    world.link("b", "s").cut = not is_answered
    reader = client.subscribe(pattern, history=15, wait=is_answered)
    world.run_for(0.1)
    assert len(reader.messages) < 15
    world.crash()
    world.link("b", "s").cut = False
    world.run_for(10)
    assert [each.strip() for each in reader.payloads] == numbers(15, 5) and reader.gaps == []


@pytest.mark.parametrize("durable", [None, "d"])
def test_history_that_is_under_way_when_the_owner_dies_still_comes(durable):
    ring = Ring(3)
    topic = ring.key_of("b1")
    with_history(ring, "b0", topic, size=5000)
    ring.link("b1", "s").faults = Faults(bandwidth=1e6)
    reader = ring.client("s", "b0").subscribe("t/#", history=15, durable=durable)
    assert len(reader.messages) < 15
    ring.kill_broker("b1")
    ring.expect(reader, [each.ljust(5000) for each in numbers(15, 5)], within=10)
