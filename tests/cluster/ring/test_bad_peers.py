"""A member of a simulated ring sends records that no sound broker would."""

import pytest

from pubsub_udp.wire import copies
from pubsub_udp.wire import ring as wire
from pubsub_udp.wire.batch import Contents, encode_batch
from pubsub_udp.wire.header import Kind
from tests.cluster.ring.rings import Ring, numbers

HUGE = (1 << 64) - 1
HEAD = copies.LogHead(7, True, 0)
BATCH = encode_batch(1, 1, 0, b"p", Contents([b"forged"]))
MEMBER = wire.RingMember("é", HUGE, "::1", 50003, True)
SUBSCRIPTION = copies.SubscriptionRecord(1, "d", "c", ["#"], "", 0)


def report(epoch, topics=(), subscriptions=()):
    return Kind.HOLDINGS, copies.HOLDINGS.encode(
        copies.ReplicaReport(epoch, True, 0, True, topics, subscriptions)
    )


def amendment(epoch, topic, head, version=9):
    return Kind.AMENDMENT, copies.AMENDMENT.encode(copies.Amendment(epoch, version, topic, head))


def ballot(epoch, step, number, view=b""):
    return Kind.BALLOT, wire.BALLOT.encode(wire.Ballot(epoch, step, number, 1, view=view))


def records(view, status, ours, theirs):
    """`ours` is a topic of the receiver, and `theirs` one of the sender."""
    epoch = view.epoch
    return {
        "replica of no log": report(epoch, [copies.ReplicaPosition(ours + "x")]),
        "replica for another owner": report(epoch, [copies.ReplicaPosition(theirs, epoch, 99, 7)]),
        "bad filter": report(epoch, subscriptions=[SUBSCRIPTION._replace(where="=")]),
        "no patterns": report(epoch, subscriptions=[SUBSCRIPTION._replace(patterns=[])]),
        "deletion by another than the owner": amendment(epoch, ours, HEAD._replace(log=0)),
        "offset beyond a store": amendment(epoch, theirs, HEAD._replace(start=HUGE)),
        "state unasked": (
            Kind.STATE,
            copies.STATE.encode(copies.State(epoch, ours, HEAD, 1, 0, 0, [], [], [])),
        ),
        "copy by another than the owner": (
            Kind.COPY,
            copies.COPY.encode(copies.Copy(epoch, 9, 1, 0, ours, BATCH)),
        ),
        "held unasked": (Kind.HELD, copies.PROBE.encode((epoch, HUGE))),
        "vote for no view": ballot(epoch, wire.BallotStep.ACCEPT, 5, b"junk"),
        "last round": ballot(epoch, wire.BallotStep.PREPARE, HUGE),
        "last epoch": (Kind.REDIRECT, wire.REDIRECT.encode(view._replace(epoch=HUGE))),
        "no members": (Kind.REDIRECT, wire.REDIRECT.encode(view._replace(epoch=epoch + 1, members=[]))),
        "another identity": (Kind.STANDING, wire.STANDING.encode(status._replace(member=MEMBER))),
        "cut short": (Kind.STATE, epoch.to_bytes(8)),
    }


@pytest.mark.parametrize(
    "case", records(wire.View(1, 1, 1, [MEMBER]), Ring(1).cluster("b0").membership.status, "", "")
)
def test_a_bad_record_costs_its_link_and_nothing_else(case):
    ring = Ring(3)
    ours, theirs = ring.key_of("b0"), ring.key_of("b1")
    client = ring.client("c", "b2")
    reader = client.subscribe(ours, theirs, durable="d")
    ring.send(client, ours, [b"0"])
    sender = ring.cluster("b1")
    peer = sender.mesh.peers[ring.cluster("b0").membership.own.broker]
    peer.send(*records(sender.membership.view, sender.membership.status, ours, theirs)[case])
    ring.run_for(0.5)
    assert peer.link.connection.closed_by_peer
    ring.settle(10)
    ring.kill_broker("b2")
    ring.send(client, ours, [b"1"])
    ring.expect(reader, numbers(2))
