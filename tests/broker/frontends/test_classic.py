from pathlib import Path

import pytest

from pubsub_udp.broker.log.disk_space import Space, footprint
from pubsub_udp.errors import NoSuchTopic
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import BROKER_ADDRESS, World
from tests.broker.storing import Storing
from tests.traffic import Wiretap, numbered

JAVA_CAPTURE = Path(__file__).parents[4] / "shared/captures/classic-java.pcap"
ACK, CREATION, PUBLICATION, SUBSCRIPTION, UNSUBSCRIPTION, MESSAGE = 0, 4, 5, 6, 7, 8


def datagram(kind, text, sequence=0, topic=0):
    return bytes([kind, sequence]) + topic.to_bytes(4) + text


class Raw:
    """A client that sends bytes, as socat would."""

    def __init__(self, world, tap, port, broker=BROKER_ADDRESS):
        self.broker = broker
        self.world, self.tap, self.address = world, tap, ("raw", port)

    def send(self, *fields, **header):
        self.world.inject(datagram(*fields, **header), self.address, self.broker)
        self.world.run_for(0.05)
        return self.got(MESSAGE)[-1][6:]

    def got(self, kind):
        return [sent.data for sent in self.tap if sent.destination == self.address and sent.data[0] == kind]


@pytest.fixture
def world():
    return World()


@pytest.fixture
def raws(world):
    tap = Wiretap(world)
    return Raw(world, tap, 1), Raw(world, tap, 2)


@pytest.mark.skipif(not JAVA_CAPTURE.exists(), reason="the Java programs' capture is not here")
def test_the_java_requests_draw_the_java_answers(world):
    from scapy.layers.inet import UDP
    from scapy.utils import rdpcap

    recorded = [
        (float(f.time), f[UDP].sport, f[UDP].dport, bytes(f[UDP].payload)) for f in rdpcap(str(JAVA_CAPTURE))
    ]

    def acknowledge(sent):
        if sent.data[0] != ACK:
            world.inject(b"\0" + sent.data[1:], sent.destination, BROKER_ADDRESS, 0.001)

    tap = Wiretap(world, acknowledge)
    for time, source, destination, data in recorded:
        if destination == 50003 and data[0] != ACK:
            world.inject(data, ("java", source), BROKER_ADDRESS, time - recorded[0][0])
    world.run_for(20)

    def unnumbered(data):  # we number publications, and the Java broker does not
        return data[:1] + b"\0" + data[2:] if data[0] == PUBLICATION else data

    for port in (50002, 50004):
        expected = [data for _, _, destination, data in recorded if destination == port]
        assert [unnumbered(sent.data) for sent in tap if sent.destination[1] == port] == expected
    assert len(tap) == 19


def test_each_request_gets_its_ack_and_20_ms_later_its_text(world, raws):
    client, _ = raws
    conversation = [
        (SUBSCRIPTION, b"w", b"This topic does not exist."),
        (PUBLICATION, b"x", b"This topic does not exist."),
        (CREATION, b"w", b"Topic creation successful."),
        (CREATION, b"w", b"This is already a topic."),
        (PUBLICATION, b"x", b"Publication successful."),
        (UNSUBSCRIPTION, b"w", b"This topic does not exist."),
        (SUBSCRIPTION, b"w", b"Subscription successful."),
        (UNSUBSCRIPTION, b"w", b"Unsubscription successful."),
        (CREATION, b"\xff", b"This topic does not exist."),
        (PUBLICATION, b"x", b"This topic does not exist."),
    ]
    assert [client.send(kind, text) for kind, text, _ in conversation] == [
        answer for *_, answer in conversation
    ]
    assert client.got(ACK) == [datagram(ACK, text) for _, text, _ in conversation]
    assert all(
        answer.time - ack.time >= 0.0199
        for ack, answer in zip(client.tap[::2], client.tap[1::2], strict=True)
    )


def test_numbers_are_per_sender_and_the_latest_creation_wins(world, raws):
    reader = world.client("s").subscribe("#")
    one, other = raws
    one.send(CREATION, b"a")
    other.send(CREATION, b"C#")
    one.send(PUBLICATION, b"1")
    other.send(PUBLICATION, b"2")
    one.send(CREATION, b"C#")
    one.send(PUBLICATION, b"3")
    assert [(m.topic, m.payload) for m in reader.messages] == [("a", b"1"), ("C#", b"2"), ("C#", b"3")]


def test_a_repeated_sequence_is_answered_again_and_acted_on_once_unless_it_is_zero(world, raws):
    reader = world.client("s").subscribe("#")
    client, _ = raws
    assert [client.send(CREATION, b"t", 1) for _ in range(2)] == [b"Topic creation successful."] * 2
    for sequence, text in ((2, b"once"), (2, b"once"), (0, b"twice"), (0, b"twice")):
        assert client.send(PUBLICATION, text, sequence) == b"Publication successful."
    assert reader.payloads == [b"once", b"twice", b"twice"]


def test_a_silent_subscriber_gets_one_publication_again_and_again_and_is_forgotten(world, raws):
    client, _ = raws
    client.send(CREATION, b"t")
    client.send(SUBSCRIPTION, b"t", topic=9)
    publisher = world.client("p")
    publisher.publish("t", numbered(50_000))
    world.run_until(lambda: publisher.is_flushed, 1)
    world.run_for(60)
    assert len(set(client.got(PUBLICATION))) == 1
    assert client.got(PUBLICATION)[0][:6] == b"\5\1\0\0\0\x09"
    assert 5 < len(client.got(PUBLICATION)) < 20
    assert not world.broker.counters().patterns
    assert not world.broker.classic.peers


def test_a_message_that_the_dialect_cannot_carry_is_skipped_and_counted(world):
    publisher = world.client("p")
    publisher.outcome(publisher.node.create_topic("t", 0))
    reader = world.client("s", classic=True).subscribe("t")
    publisher.publish("t", [b"x" * 1395, b"x" * 1394, b"a\0b", b""])
    world.run_for(1)
    assert (reader.payloads, world.broker.classic.counts.skipped) == ([b"x" * 1394, b""], 2)


@pytest.mark.parametrize("seed", range(3))
def test_classic_clients_survive_loss_and_share_topics_with_windowed_ones(seed):
    world = World(seed, Faults(delay=0.002, loss=0.15, duplicate=0.1))
    windowed = world.client("w").subscribe("a", "b")
    classic = world.client("s", classic=True).subscribe("a", "b")
    publisher = world.client("p", classic=True)
    for topic in "ab":
        publisher.publish(topic, numbered(150))
    world.run_until(lambda: len(classic.messages) >= 300, 300)
    world.run_for(5)
    for reader in (windowed, classic):
        assert [[m.payload for m in reader.messages if m.topic == topic] for topic in "ab"] == [
            numbered(150)
        ] * 2


def test_a_classic_client_needs_its_topics_to_exist_and_leaves_no_subscription_behind(world):
    client = world.client("c", classic=True)
    assert isinstance(client.subscribe("t").subscribed.failure, NoSuchTopic)
    client.outcome(client.node.create_topic("t", world.now))
    assert client.subscribe("t").subscribed.failure is None
    client.close()
    assert not world.broker.counters().patterns


def test_classic_clients_outlive_a_restart_of_the_broker(world):
    publisher = world.client("p", classic=True)
    publisher.outcome(publisher.node.create_topic("t", 0))
    reader = world.client("s", classic=True).subscribe("t")
    publisher.publish("t", [b"first"])
    world.run_for(1)
    world.start_broker()
    publisher.publish("t", [b"unheard"])
    world.run_for(6)
    publisher.publish("t", [b"last"])
    world.run_for(1)
    assert (reader.payloads, publisher.node.publisher.is_settled) == ([b"first", b"last"], True)


def test_a_classic_name_with_a_wildcard_in_it_is_only_a_name(world, raws):
    publisher, subscriber = raws
    for number, name in enumerate([b"a/#", b"a/b", b"a/c"]):
        publisher.send(CREATION, name, topic=number)
    subscriber.send(SUBSCRIPTION, b"a/#", topic=1)
    subscriber.send(SUBSCRIPTION, b"a/b", topic=2)
    for number, text in enumerate([b"wild", b"b", b"c"]):
        publisher.send(PUBLICATION, text, topic=number)
        for received in subscriber.got(PUBLICATION)[-1:]:
            world.inject(datagram(ACK, received[6:]), subscriber.address, BROKER_ADDRESS)
    world.run_for(1)
    assert [(each[5], each[6:]) for each in subscriber.got(PUBLICATION)] == [(1, b"wild"), (2, b"b")]


@pytest.mark.parametrize("limit", ["queue_bytes", "total_queue_bytes"])
def test_the_limits_of_the_cores_queues_do_not_cost_a_classic_subscriber_messages(limit):
    world = World(**{limit: 64 << 10})
    publisher = world.client("p")
    publisher.outcome(publisher.node.create_topic("t", 0))
    reader = world.client("s", classic=True).subscribe("t")
    publisher.publish("t", [b"%1000d" % number for number in range(500)])
    world.run_for(10)
    assert len(reader.messages) == 500


def test_classic_subscribers_take_no_room_from_the_queues_of_others():
    world = World(total_queue_bytes=4 << 20)
    publisher = world.client("p")
    publisher.outcome(publisher.node.create_topic("t", 0))
    for number in range(20):
        world.client(f"c{number}", classic=True).subscribe("t")
    reader = world.client("s").subscribe("t", overflow="drop")
    publisher.publish("t", [b"x" * 2000] * 1000)
    world.run_for(5)
    assert len(reader.messages) == world.broker.counters().delivered == 1000


@pytest.mark.parametrize("spare", range(0, 2000, 250))
def test_a_classic_message_that_is_answered_as_published_is_delivered_however_full_the_disk_is(spare):
    class NearlyFull(SimulatedDisk):
        def run(self, job):
            return super().run(job)._replace(space=Space(footprint("t", 1400) + spare, 1 << 20, 0))

    world = Storing(stores=lambda network: NearlyFull(network.new_random()))
    reader, publisher = world.client("s", "b").subscribe("t"), Raw(world, Wiretap(world), 1, ("b", 50003))
    publisher.send(CREATION, b"t")
    answer = publisher.send(PUBLICATION, b"x" * 1394)
    assert answer.startswith(b"Not now") != (len(reader.messages) == 1)
