"""Topics that were made by use expire or make room, and nothing that was promised goes with them."""

import pytest

from pubsub_udp.broker.idle_topics import IdleTopics
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.world import World
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code
from tests.broker.storing import Storing, numbered
from tests.inspection import topics_of

GRACE = 4
LATER = 2 * GRACE + 4  # a ring or a restart may add a grace period
CHAIN = [("b", "a"), ("c", "b")]
SHAPES = {
    "alone": {"links": []},
    "store": {"links": [], "stores": True},
    "advertise": {"links": CHAIN},
    "flood with stores": {"links": CHAIN, "routing": "flood", "stores": True},
    "rendezvous": {"links": CHAIN, "routing": "rendezvous"},
    "ring": {"links": CHAIN, "routing": "ring"},
}


class Brokers(Overlay):
    def __init__(self, links, **settings):
        super().__init__(links, grace=GRACE, **settings)
        self.is_ring = settings.get("routing") == "ring"
        self.far = "c" if links else "a"
        if not links:
            self.start_broker("a")
        self.settle()

    def tables(self):
        return {name: set(topics_of(broker)) for name, broker in self.brokers.items()}

    def topics(self):
        """Return the topics of a ring, or those on which all brokers of a network agree."""
        tables = list(self.tables().values())
        assert self.is_ring or all(each == tables[0] for each in tables)
        return set().union(*tables)

    def visit(self, client, topic):
        reader = client.subscribe(topic)
        assert reader.subscribed.failure is None
        client.outcome(client.unsubscribe(reader))

    def publish_once(self, topic, payloads=(b"",), broker="a"):
        client = self.client("once", broker)
        client.publish(topic, payloads)
        self.run_until(lambda: client.is_flushed)
        client.node.publisher.reached(client.node.publisher.mark())
        client.close()

    def create(self, client, topic):
        return client.outcome(client.node.create_topic(topic, self.now)).code


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


def test_only_a_topic_that_was_only_subscribed_to_goes_after_the_grace_period(shape):
    world = Brokers(**shape)
    near, far = world.client("near", "a"), world.client("far", world.far)
    everything = far.subscribe("#")
    for topic in ("reply", "published", "created", "stays"):
        world.visit(near, topic)
    world.publish_once("published", broker=world.far)
    assert world.create(far, "created") == Code.ALREADY_EXISTS
    stays = far.subscribe("stays")
    world.run_for(GRACE - 1)
    assert "reply" in world.topics()
    world.run_for(LATER)
    assert world.topics() == {"published", "created", "stays"}
    assert not any("reply" in each.core.log.state.logs.by_topic for each in world.brokers.values())
    far.outcome(far.unsubscribe(stays))
    world.run_for(LATER)
    assert world.topics() == {"published", "created"}
    world.publish_once("reply")
    world.run_for(1)
    assert [each.topic for each in everything.messages] == ["published", "reply"] and not everything.gaps


def test_a_second_subscriber_starts_the_grace_period_again(shape):
    world = Brokers(**shape)
    world.visit(world.client("near", "a"), "t")
    world.run_for(GRACE - 1)
    world.visit(world.client("far", world.far), "t")
    world.run_for(GRACE - 0.5)
    assert world.topics() == {"t"}
    world.run_for(3)
    assert not world.topics()


def test_at_the_limit_idle_topics_make_room_and_the_others_stay(shape):
    world = Brokers(**shape, max_topics=8)
    near, far = world.client("near", "a"), world.client("far", world.far)
    everything, named = far.subscribe("#"), far.subscribe("subscribed")
    assert world.create(far, "created") == Code.OK
    far.outcome(far.node.leave_will("will", b"", world.now))
    far.outcome(
        far.node.requests.submit(
            lambda n, _: control.Advertise(n, "advertised", [""]), ["advertised"], world.now
        )
    )
    for job in range(40):
        world.visit(near, f"reply/{job}")
        world.publish_once(f"result/{job}")
        world.run_for(0.6)
    assert {"subscribed", "created", "will", "advertised"} <= world.topics()
    assert all(len(table) <= 8 for table in world.tables().values())
    assert [each.topic for each in everything.messages] == [f"result/{job}" for job in range(40)]
    assert not everything.gaps and not named.gaps
    assert world.status("a")["limits"]["max_topics"]["met"]


def test_history_keeps_a_topic_until_the_history_has_gone(shape):
    if shape.get("routing") == "ring":
        shape = shape | {"links": []}
    world = Brokers(**shape, max_topics=3, history=1, total_history_bytes=3000)
    for topic in "xyz":
        world.publish_once(topic, [bytes(100)])
    world.run_for(LATER)
    with pytest.raises(Unconfirmed, match="max_topics"):
        world.publish_once("new")
    world.publish_once("z", [bytes(1500)])
    world.publish_once("new")
    world.run_for(1)
    assert world.topics() == {"y", "z", "new"}


def test_a_connected_publisher_keeps_its_topic_for_the_grace_period_after_its_last_message():
    world = Brokers([], max_topics=2)
    publisher, other = world.client("p", "a"), world.client("other", "a")
    reader = other.subscribe("#")
    publisher.publish("quiet", [b"first"])
    for second in range(GRACE + 2):
        publisher.publish("busy", [b""])
        world.run_for(1)
        if second < GRACE - 1:
            assert world.create(other, "new") == Code.LIMIT
    assert [world.create(other, name) for name in ("new", "newer")] == [Code.OK, Code.LIMIT]
    assert world.topics() == {"busy", "new"}
    other.outcome(other.node.command(control.DROP_TOPIC, b"new", world.now))
    publisher.publish("quiet", [b"second"])
    world.run_for(1)
    assert [each.payload for each in reader.messages if each.topic == "quiet"] == [b"first", b"second"]
    assert not reader.missed and world.create(other, "new") == Code.LIMIT


def test_a_client_at_its_own_limit_loses_only_its_own_idle_topics():
    world = Brokers([], max_client_topics=2)
    client = world.client("c", "a")
    world.visit(world.client("other", "a"), "others")
    client.subscribe("kept")
    for job in range(5):
        world.visit(client, f"reply/{job}")
    assert world.topics() == {"others", "kept", "reply/4"}


def test_the_topics_of_one_subscription_do_not_make_room_for_each_other():
    world = Brokers([], max_topics=2)
    assert "max_topics" in str(world.client("c", "a").subscribe("x", "y", "z").subscribed.failure)
    world.run_for(LATER)
    assert not world.topics()


def test_a_classic_subscriber_keeps_its_topic():
    world = World(grace=GRACE)
    client, classic = world.client("c"), world.client("old", classic=True)
    client.outcome(client.unsubscribe(client.subscribe("t")))
    reader = classic.subscribe("t")
    world.run_for(LATER)
    assert "t" in topics_of(world.broker)
    classic.outcome(classic.unsubscribe(reader))
    world.run_for(LATER)
    assert not topics_of(world.broker)


def test_making_room_looks_at_few_topics(monkeypatch):
    world = World(max_topics=1000, history=1)
    publisher = world.client("p")
    for number in range(999):
        publisher.publish(f"retained/{number}", [b""])
    world.run_until(lambda: publisher.is_flushed)
    publisher.close()
    looks, is_idle, client = [], IdleTopics._is_idle, world.client("c")
    monkeypatch.setattr(IdleTopics, "_is_idle", lambda *args: looks.append(args) or is_idle(*args))
    for job in range(10):
        client.outcome(client.unsubscribe(client.subscribe(f"reply/{job}")))
    world.run_for(10)
    assert len(looks) < 100 and "reply/9" in topics_of(world.broker)


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_a_store_remembers_how_each_topic_was_made(routing):
    world = Storing(grace=GRACE, max_topics=3, routing=routing)
    client = world.client("c", "b")
    for topic in ("created", "published", "subscribed"):
        client.subscribe(topic)
    client.outcome(client.node.create_topic("created", world.now))
    world.send(client, "published", [b""])
    world.kill(client.host)
    world.crash()
    world.run_for(LATER)
    assert set(topics_of(world.brokers["b"])) == {"created", "published"}
    admin = world.client("admin", "b")
    codes = [admin.outcome(admin.node.create_topic(name, world.now)).code for name in "xyz"]
    assert codes == [Code.OK, Code.OK, Code.LIMIT]
    world.crash()
    world.run_for(1)
    assert set(topics_of(world.brokers["b"])) == {"created", "x", "y"}


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_unread_durable_backlog_keeps_a_topic_until_it_is_read(routing):
    world = Storing(grace=GRACE, max_topics=2, routing=routing)
    world.make_durable("named", "jobs/#")
    for job in range(3):
        publisher = world.client("p", "b")
        world.send(publisher, f"jobs/{job}", numbered(0, 3))
        publisher.close()
        world.crash()
        world.run_for(LATER)
        admin = world.client("admin", "b")
        assert admin.outcome(admin.node.create_topic("new", world.now)).code == Code.LIMIT
        admin.close()
        reader = world.resume("named", "jobs/#")
        assert reader.payloads == numbered(0, 3) and not reader.gaps
    assert world.command(world.client("admin", "b"), control.DELETE_DURABLE, "d").code == Code.OK
    world.run_for(LATER)
    assert set(topics_of(world.brokers["b"])) == {"jobs/2"}


def test_a_message_that_is_sent_again_after_a_restart_and_an_eviction_is_not_repeated():
    world = Storing(grace=GRACE, max_topics=1)
    world.make_durable("#")
    publisher = world.client("p", "b")
    world.run_for(1)
    world.link("b", "p").cut = True
    publisher.publish("t", [b"once"])
    world.run_for(0.5)
    world.link("p", "b").cut = True
    world.crash()
    assert world.resume("#").payloads == [b"once"]
    client = world.client("c", "b")
    client.outcome(client.unsubscribe(client.subscribe("other")))
    world.run_for(LATER)
    assert not topics_of(world.brokers["b"])
    world.link("b", "p").cut = world.link("p", "b").cut = False
    world.run_until(lambda: publisher.is_flushed)
    assert not world.resume("#").payloads


@pytest.mark.parametrize("routing", ["advertise", "ring"])
def test_topics_expire_although_the_broker_of_their_subscriber_has_died(routing):
    world = Brokers([*CHAIN, ("c", "a")], routing=routing)
    lost, alive = world.client("lost", "c"), world.client("alive", "a")
    lost.subscribe(*(f"reply/{job}" for job in range(10)))
    reader = alive.subscribe(*(f"stays/{job}" for job in range(10)))
    world.run_for(LATER)
    world.kill(lost.host)
    world.kill_broker("c")
    world.run_for(2 * LATER)
    assert world.topics() == set(reader.subscribed.patterns)


def test_a_topic_that_a_partition_brings_back_expires_again():
    world = Brokers(CHAIN)
    client = world.client("c", "a")
    reader = client.subscribe("t")
    world.link("a", "b").cut = world.link("b", "a").cut = True
    world.run_for(2 * LATER)
    assert world.tables() == {"a": {"t"}, "b": set(), "c": set()}
    world.link("a", "b").cut = world.link("b", "a").cut = False
    world.settle()
    world.run_for(LATER)
    assert world.topics() == {"t"}
    client.outcome(client.unsubscribe(reader))
    world.run_for(LATER)
    assert not world.topics()


def test_a_network_whose_topics_are_all_in_use_comes_to_rest():
    world = Brokers(CHAIN, max_topics=5)
    reader = world.client("near", "a").subscribe(*"vwxyz")
    far = world.client("far", "c")
    far.subscribe("more")
    world.run_for(LATER)

    def sent():
        return [peer["control_sent"] for name in "abc" for peer in world.status(name)["peers"]]

    before = sent()
    world.run_for(10 * GRACE)
    assert sent() == before and world.tables()["a"] == set("vwxyz")
    far.publish("v", [b"still delivered"])
    world.run_for(1)
    assert reader.payloads == [b"still delivered"] and not reader.gaps


@pytest.mark.parametrize("uptime", [0, 3 * 3600])
def test_a_message_that_is_sent_again_after_an_eviction_and_a_restart_is_not_repeated(uptime):
    world = Storing(grace=GRACE, max_topics=1)
    world.make_durable("#")
    world.run_for(uptime)
    publisher = world.client("p", "b")
    world.run_for(1)
    world.link("b", "p").cut = True
    publisher.publish("t", [b"once"])
    world.run_for(0.5)
    world.link("p", "b").cut = True
    assert world.resume("#").payloads == [b"once"]
    world.run_for(30)
    client = world.client("c", "b")
    client.outcome(client.unsubscribe(client.subscribe("other")))
    world.run_for(LATER)
    assert not topics_of(world.brokers["b"])
    world.crash()
    world.run_for(LATER)
    world.link("b", "p").cut = world.link("p", "b").cut = False
    world.run_until(lambda: publisher.is_flushed)
    assert not world.resume("#").payloads


def test_the_logs_of_evicted_topics_are_few_and_go_with_their_cursors(monkeypatch):
    monkeypatch.setattr("pubsub_udp.transport.cursors.CURSOR_LIFETIME", 100)
    world = Storing(grace=GRACE, max_topics=10, max_streams=25, retention_age=100)
    publisher = world.client("p", "b")
    for job in range(6):
        for part in range(10):
            world.send(publisher, f"job/{job}/{part}", [b""])
        world.run_for(GRACE + 2)
    assert len(world.journal.logs.by_topic) == 10 + 25 and not world.journal.open_logs.active
    world.run_for(110)
    assert len(world.journal.logs.by_topic) == 10


def test_a_topic_that_is_dropped_while_it_waits_for_its_log_stays_dropped():
    world = Storing(links=[("a", "b")])
    world.settle()
    client = world.client("c", "a")
    world.disk.problem = "disk I/O error"
    world.journal.storage.changes.facts["any"] = b""
    world.run_for(2)
    world.send(client, "t", [b""])
    world.disk.problem = None
    world.run_until(lambda: not world.journal.storage.problem)
    assert "t" in topics_of(world.brokers["b"]) and "t" not in world.journal.open_logs
    world.drop(client, "t")
    world.run_for(LATER)
    world.crash()
    world.run_for(LATER)
    assert not any(topics_of(broker) for broker in world.brokers.values())


def test_a_ring_member_makes_room_as_soon_as_it_has_started():
    world = Brokers([], routing="ring", stores=True, max_topics=3)
    for number in range(3):
        world.publish_once(f"reply/{number}")
    world.run_for(1)
    world.kill_broker("a")
    broker = world.start_broker("a")
    world.run_until(lambda: not broker.core.unavailable_reason(None))
    assert broker.core.topics.use("fresh")[0] == Code.OK
