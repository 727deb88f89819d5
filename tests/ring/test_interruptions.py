"""Requests, wills and announcements that a change of the ring, or a crash, catches half done."""

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire.control import DELETE_DURABLE, DROP_TOPIC, EVICT, Code
from tests.broker.storing import Storing, told
from tests.ring.rings import Ring, numbers


def command(world, client, name, argument):
    return client.node.command(name, argument.encode(), world.now)


@pytest.mark.parametrize(
    ("removal", "name"), [(DROP_TOPIC, "t"), (DELETE_DURABLE, "d"), (EVICT, "t")], ids=str
)
def test_a_removal_whose_answer_is_lost_succeeds_and_the_next_is_refused(removal, name):
    world = Storing()
    world.enrol("t")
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
