from random import Random

import pytest

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.errors import WrongKey
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import BROKER_ADDRESS, World
from pubsub_udp.transport import noise
from pubsub_udp.wire.control import CLOSE, Close, Code
from pubsub_udp.wire.datagram import PLAIN_HEAD, encode_plain
from pubsub_udp.wire.handshake import CTS, Cts, Verdict
from pubsub_udp.wire.header import FROM_LISTENER, MAX_DATAGRAM, Kind
from tests.inspection import clients_of, topics_of
from tests.keys import MASTER, key
from tests.traffic import Wiretap, numbered, publish_steadily


def sealed_pair(faults=Faults(delay=0.0005), **settings):  # noqa: B008
    world = World(1, faults, Keyring([MASTER]))
    tap = Wiretap(world)
    subscriber, publisher = (
        world.client(name, secret=MASTER.secret, **settings) for name in ("the-reader", "the-writer")
    )
    reader = subscriber.subscribe("the-topic")
    world.run_until(lambda: publisher.node.is_connected)
    return world, tap, publisher, subscriber, reader


def connections(*clients):
    return [client.node.pool.first.connection for client in clients]


@pytest.mark.parametrize("mtu", [512, 1400])
def test_messages_of_all_sizes_cross_a_bad_link_sealed_while_keys_are_renewed(mtu, monkeypatch):
    monkeypatch.setattr(noise, "GENERATION_BITS", 9)
    faults = Faults(delay=0.005, loss=0.1, duplicate=0.05, reorder=0.05)
    world, tap, publisher, _, reader = sealed_pair(faults, mtu=mtu)
    payloads = [
        Random(size).randbytes(size) for size in (0, 1, *range(mtu - 130, mtu - 40), 70_000, 1_000_000)
    ]
    publish_steadily(world, publisher, "the-topic", payloads, 0.05)
    world.run_until(lambda: len(reader.messages) == len(payloads))
    assert reader.payloads == payloads and max(len(sent.data) for sent in tap) == mtu


def test_names_filters_attributes_and_payloads_cannot_be_read():
    world, tap, publisher, subscriber, reader = sealed_pair()
    subscriber.subscribe("the-topic", where="the-field = 1")
    publisher.publish("the-topic", [b"the-payload", b"the-payload" * 9000], attributes={"the-field": 1})
    world.run_until(lambda: len(reader.messages) == 2)
    assert not any(word in sent.data for sent in tap for word in (b"the-", b"broker", b"master"))


def test_replayed_altered_and_unsealed_datagrams_change_nothing():
    world, tap, publisher, subscriber, reader = sealed_pair()
    before, random = connections(publisher, subscriber), Random(0)
    publisher.publish("the-topic", numbered(3, 3000))
    world.run_for(0.1)
    recorded = list(tap)
    for sent in recorded:
        _, _, _, connection, number, _, flags, _ = PLAIN_HEAD.unpack_from(sent.data)
        altered = [bytearray(sent.data) for _ in range(min(len(sent.data), 80) + 1)]
        for position, data in enumerate(altered, -1):
            data[position] ^= 1 << random.randrange(8)
        unsealed = [
            encode_plain(kind, 0, connection, number + 100, flags & FROM_LISTENER, body)
            for kind, body in [
                (Kind.CLOSE, CLOSE.encode(Close(Code.EVICTED))),
                (Kind.RESET, b""),
                (Kind.CTS, CTS.encode(Cts(Verdict.REFUSE, Code.WRONG_KEY))),
                (Kind.RESPONSE, b""),
            ]
        ]
        for data in (sent.data, sent.data[:-1], sent.data + b"\0", *map(bytes, altered), *unsealed):
            world.inject(data, sent.source, sent.destination)
        world.inject(sent.data, ("elsewhere", 1), sent.destination)
        world.run_for(0.001)
    world.run_for(0.1)
    for ours in before:  # each side has taken just what the other really sent
        theirs = world.broker.listener.peers[ours.id].connection
        assert theirs.received.received == theirs.received.largest == ours.recovery.next_number - 1
        assert ours.received.received == ours.received.largest == theirs.recovery.next_number - 1
    publisher.publish("the-topic", [b"after"])
    world.run_for(5)
    assert reader.payloads == [*numbered(3, 3000), b"after"] and not reader.gaps
    assert connections(publisher, subscriber) == before and len(clients_of(world.broker)) == 2


def test_a_sealed_client_follows_a_new_address_and_notices_a_restart():
    world, _, publisher, subscriber, reader = sealed_pair()
    before = connections(publisher, subscriber)
    publish_steadily(world, publisher, "the-topic", numbered(300), 0.01)
    world.move(publisher.host, ("moved", 7))
    world.run_for(1)
    assert connections(publisher, subscriber) == before and len(reader.messages) > 90
    world.kill(world.broker_host)
    world.start_broker()
    world.run_until(lambda: connections(publisher)[0] not in (None, before[0]), within=0.5)
    world.run_for(5)
    assert reader.payloads == numbered(300)


@pytest.mark.parametrize(
    ("keys", "secret", "words"),
    [
        (Keyring([MASTER]), None, "needs a key"),
        (Keyring([MASTER]), key("other").secret, "does not know this key"),
        (None, MASTER.secret, "has no keys"),
    ],
)
def test_a_wrong_or_missing_key_is_named_at_once_and_leaves_no_state(keys, secret, words):
    world = World(keys=keys)
    client = world.client("c", secret=secret)
    world.run_until(lambda: client.node.failure, within=0.1)
    assert isinstance(client.node.failure, WrongKey) and words in str(client.node.failure)
    assert not world.broker.listener.peers and not clients_of(world.broker)


@pytest.mark.parametrize("keys", [None, Keyring([MASTER])])
def test_an_address_that_has_not_proved_itself_costs_nothing_and_gets_no_more_than_it_sent(keys):
    recording, tap, publisher, *_ = sealed_pair()
    publisher.publish("the-topic", numbered(2))
    recording.run_for(1)
    world, random = World(2, keys=keys, classic=False), Random(0)
    replies = Wiretap(world)
    junk = [random.randbytes(random.randrange(MAX_DATAGRAM)) for _ in range(300)]
    for data in [
        *(sent.data[:size] for sent in tap for size in (29, 45, 511, 512, 1400)),
        *junk,
        b"\4\0\0\0\0\0t",
    ]:
        world.inject(data, ("victim", 1), BROKER_ADDRESS)
        world.run_for(0.001)
        assert sum(len(sent.data) for sent in replies) <= len(data)
        replies.clear()
    broker = world.broker
    assert not (
        broker.listener.peers or broker.listener._closed_at or broker.classic.peers or topics_of(broker)
    )
