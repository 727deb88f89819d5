"""However a broker came to be beyond a partition, what it confirms there arrives or is told as a gap."""

import pytest

from pubsub_udp.broker.log import replay
from pubsub_udp.cluster.tree import incarnations
from pubsub_udp.cluster.tree.neighbour import Neighbour
from pubsub_udp.wire.handshake import ALL_CAPABILITIES, Capability
from pubsub_udp.wire.peering import Incarnation
from tests.cluster.tree.graphs import in_every_model, line
from tests.traffic import numbered, publish_steadily

REPLAY_TIME, GRACE = 6, 12
CUT_OFF = ("broker cut off", None)
with_and_without_stores = pytest.mark.parametrize("stores", [True, False], ids=["stores", "memory"])
# These brokers keep nothing for each other in their stores, as those of earlier releases do.
WITHOUT_BACKLOGS = dict.fromkeys("xacn", ALL_CAPABILITIES & ~Capability.BACKLOGS)


class Partitioned:
    """Runs the brokers x - a - c, or others, with a subscription of each kind at c."""

    def __init__(self, routing="advertise", stores=False, names="xac", **settings):
        settings = {"replay_time": REPLAY_TIME, "grace": GRACE} | settings
        self.overlay = line(names, routing=routing, stores=stores, **settings)
        self.subscriber = self.overlay.client("s", "c")
        self.readers = [
            self.subscriber.subscribe("t/1"),
            self.subscriber.subscribe("t/1", where="odd = 1"),
            self.subscriber.subscribe("t/#"),
        ]
        self.stores = stores
        if stores:
            self.readers.append(self.subscriber.subscribe("t/1", durable="attached"))
            self.subscriber.outcome(
                self.subscriber.unsubscribe(self.subscriber.subscribe("t/+", durable="away"))
            )
        self.overlay.run_for(0.1)

    def cut(self):
        self.overlay.partition("a", "c")

    def heal(self):
        self.overlay.partition("a", "c", cut=False)
        self.overlay.run_for(5)

    def stop(self, name, how="stop"):
        if how == "stop":
            self.overlay.stop_broker(name)
        else:
            self.overlay.kill_broker(name, closes_port=how == "kill")

    def restart(self, name, how="stop", down=0.6):
        self.stop(name, how)
        self.overlay.run_for(down)
        self.overlay.start_broker(name)

    def join(self, name, peer):
        self.overlay.links.append((name, peer))
        self.overlay.start_broker(name)

    def publish(self, at, topic="t/1"):
        publisher = self.overlay.client("p", at)
        publisher.publish(topic, [b"confirmed"], attributes={"odd": 1})
        self.overlay.run_until(lambda: publisher.is_flushed)
        publisher.close()

    def assert_all_have(self, payloads, gaps):
        away = [self.subscriber.subscribe("t/+", durable="away")] if self.stores else []
        self.overlay.run_for(0.2)
        for reader in (*self.readers, *away):
            assert (reader.payloads, [(gap.reason, gap.count) for gap in reader.gaps]) == (payloads, gaps)


@in_every_model
@with_and_without_stores
@pytest.mark.parametrize("outage", [1, REPLAY_TIME + 1])
def test_a_broker_that_restarts_behind_a_cut_link_replays_or_sends_a_gap(routing, stores, outage):
    net = Partitioned(routing, stores, capabilities=WITHOUT_BACKLOGS)
    net.stop("a")
    net.cut()
    net.overlay.start_broker("a")
    net.overlay.run_until(lambda: net.overlay.status("a")["network"]["brokers"] == ["a", "x"])
    net.publish("a")
    net.overlay.run_for(outage)
    net.heal()
    net.assert_all_have(*(([b"confirmed"], []) if outage < REPLAY_TIME else ([], [CUT_OFF])))


@in_every_model
@pytest.mark.parametrize("outage", [1, REPLAY_TIME + 1])
def test_a_broker_that_joins_the_far_side_replays_or_sends_a_gap(routing, outage):
    net = Partitioned(routing, stores=True, grace=60)
    net.cut()
    net.overlay.run_for(REPLAY_TIME + 1)
    net.join("n", "x")
    net.publish("n")
    net.overlay.run_for(outage)
    net.heal()
    net.assert_all_have(*(([b"confirmed"], []) if outage < REPLAY_TIME else ([], [CUT_OFF])))


@in_every_model
@with_and_without_stores
@pytest.mark.parametrize("how", ["stop", "kill", "lose the machine"])
def test_a_broker_that_dies_again_before_it_links_is_told_as_a_gap(routing, stores, how):
    net = Partitioned(routing, stores, "ac", capabilities=WITHOUT_BACKLOGS)
    net.stop("a")
    net.cut()
    net.overlay.run_for(0.6)
    net.overlay.start_broker("a")
    net.publish("a")
    net.restart("a", how)
    net.heal()
    net.assert_all_have([], [CUT_OFF])


@in_every_model
@with_and_without_stores
@pytest.mark.parametrize("name", ["a", "x"])
def test_what_a_restart_loses_of_the_messages_kept_for_a_cut_link_is_told_promptly(routing, stores, name):
    net = Partitioned(routing, stores, grace=120, capabilities=WITHOUT_BACKLOGS)
    net.cut()
    net.overlay.run_for(5)
    net.publish(name)
    net.restart(name)
    net.heal()
    net.assert_all_have([], [CUT_OFF])


@in_every_model
@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_broker_that_came_and_went_beyond_the_cut_is_reported_by_those_that_met_it(routing, how):
    net = Partitioned(routing, stores=True, grace=120)
    net.cut()
    net.overlay.run_for(5)
    net.join("n", "x")
    net.overlay.run_for(1)
    net.publish("n")
    net.stop("n", how)
    net.overlay.run_for(2)
    net.heal()
    net.assert_all_have([], [CUT_OFF])


def test_the_store_of_a_broker_that_nobody_met_tells_of_its_earlier_run_once():
    net = Partitioned(stores=True, capabilities=WITHOUT_BACKLOGS)
    net.overlay.partition("n", "x")
    net.join("n", "x")
    net.publish("n")
    net.restart("n", "kill")
    net.overlay.partition("n", "x", cut=False)
    net.overlay.run_for(5)
    net.restart("n")
    net.overlay.run_for(5)
    net.assert_all_have([], [CUT_OFF])


@in_every_model
def test_a_broker_that_dies_before_its_replay_is_through_is_told_as_a_gap(routing):
    net = Partitioned(routing, names="ac")
    net.cut()
    net.overlay.run_for(5)
    net.publish("a")
    net.overlay.intercept = lambda sent: b"confirmed" in sent.data
    net.overlay.partition("a", "c", cut=False)
    net.overlay.run_until(lambda: net.overlay.is_settled)
    net.restart("a", "kill", down=0)
    net.overlay.run_for(5)
    net.assert_all_have([], [CUT_OFF])


@in_every_model
def test_after_both_sides_have_restarted_a_new_subscription_is_told(routing):
    net = Partitioned(routing, names="ac")
    net.cut()
    net.restart("a", "kill"), net.restart("c", "kill")
    reader = net.overlay.client("new", "c").subscribe("t/1")
    net.publish("a")
    net.overlay.run_for(REPLAY_TIME + 1)
    net.heal()
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [CUT_OFF]


@in_every_model
@with_and_without_stores
def test_a_resumed_subscription_is_told_when_the_other_side_restarts_after_its_own(routing, stores):
    net = Partitioned(routing, stores, "ac", capabilities=WITHOUT_BACKLOGS)
    net.cut()
    net.restart("c", "kill")
    net.overlay.run_until(lambda: all(reader.gaps for reader in net.readers))
    net.publish("a")
    net.restart("a", "kill")
    net.heal()
    assert [[(gap.reason, gap.count) for gap in each.gaps[1:]] for each in net.readers] == [[CUT_OFF]] * len(
        net.readers
    )


def test_a_durable_subscription_is_told_of_a_restart_before_its_brokers_first_link():
    net = Partitioned(stores=True)
    net.overlay.partition("n", "c")
    net.join("n", "c")
    reader = net.overlay.client("new", "n").subscribe("t/1", durable="d")
    net.publish("a")
    net.restart("n", "kill")
    net.overlay.partition("n", "c", cut=False)
    net.overlay.run_for(5)
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [CUT_OFF]


def test_a_subscription_made_after_the_grace_period_is_told_when_the_successor_comes():
    net = Partitioned(names="ac")
    net.cut()
    net.overlay.run_for(GRACE + 5)
    reader = net.subscriber.subscribe("t/1")
    net.publish("a")
    net.restart("a", "kill")
    net.heal()
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [CUT_OFF]


@in_every_model
@pytest.mark.parametrize("restarts", [False, True])
def test_a_subscription_made_after_the_lost_messages_gets_no_gap(routing, restarts):
    net = Partitioned(routing, stores=True, grace=120, capabilities=WITHOUT_BACKLOGS)
    net.stop("a")
    net.cut()
    net.overlay.start_broker("a")
    net.publish("a")
    if restarts:
        net.restart("a")
    net.overlay.run_for(REPLAY_TIME + 1)
    subscribe = net.subscriber.subscribe
    later = [subscribe("t/1"), subscribe("t/1", durable="later")]
    net.subscriber.outcome(net.subscriber.unsubscribe(subscribe("t/1", durable="later and away")))
    returned = subscribe("t/+", durable="away")
    net.heal()
    later.append(subscribe("t/1", durable="later and away"))
    net.overlay.run_for(0.2)
    assert not any(reader.gaps or reader.messages for reader in later)
    assert [(gap.reason, gap.count) for gap in returned.gaps] == [CUT_OFF]


@in_every_model
@with_and_without_stores
def test_quiet_brokers_and_other_topics_cause_no_gap(routing, stores):
    net = Partitioned(routing, stores, grace=120)
    net.cut()
    net.join("quiet", "x"), net.join("busy", "x"), net.join("visitor", "x")
    net.publish("busy", "elsewhere")
    net.overlay.run_for(REPLAY_TIME + 1)
    net.stop("visitor")
    net.heal()
    net.assert_all_have([], [])


@pytest.mark.parametrize("how", ["stop", "kill", "lose the machine"])
def test_a_store_shows_that_a_broker_published_nothing_while_it_was_away(how):
    net = Partitioned(stores=True, grace=120)
    net.publish("x")
    net.restart("x", down=5)
    net.overlay.run_for(5)
    net.cut()
    net.restart("x", how, down=5)
    net.heal()
    net.assert_all_have([b"confirmed"], [])


@in_every_model
def test_what_a_partition_could_not_keep_is_no_gap_for_a_later_subscription(routing):
    net = Partitioned(routing, names="ac", grace=120, queue_bytes=5000)
    net.cut()
    net.overlay.run_for(5)
    publish_steadily(net.overlay, net.overlay.client("p", "a"), "t/1", numbered(50), 0.04)
    net.overlay.run_for(1)
    during = net.subscriber.subscribe("t/1")
    net.overlay.run_for(2)
    after = net.subscriber.subscribe("t/1")
    net.heal()
    assert net.readers[0].missed + len(net.readers[0].messages) == 50
    assert [(gap.reason, gap.count) for gap in during.gaps] == [CUT_OFF] and not after.gaps


def test_a_broker_that_joins_is_told_of_nothing_from_before_its_start():
    net = Partitioned(stores=False)
    net.publish("x")
    net.restart("x", "lose the machine", down=REPLAY_TIME + 1)
    net.publish("a")
    net.overlay.run_for(REPLAY_TIME + 1)
    net.overlay.partition("n", "c")
    net.join("n", "c")
    reader = net.overlay.client("new", "n").subscribe("#")
    net.overlay.partition("n", "c", cut=False)
    net.overlay.run_for(GRACE + 5)
    assert not reader.gaps and not reader.messages


@pytest.mark.plain_only
def test_a_gap_covers_every_topic_when_too_many_have_left_the_replay_buffer(monkeypatch):
    monkeypatch.setattr(replay, "MAX_DROPPED_TOPICS", 2)
    net = Partitioned()
    net.overlay.partition("n", "x")
    net.join("n", "x")
    for topic in ("t/1", "u", "v"):
        net.publish("n", topic)
    net.overlay.run_for(REPLAY_TIME + 1)
    net.overlay.partition("n", "x", cut=False)
    net.overlay.run_for(3)
    net.assert_all_have([], [CUT_OFF])


def test_a_broker_that_keeps_restarting_fills_no_table(monkeypatch):
    monkeypatch.setattr(incarnations, "MAX_DEPARTED", 3)
    net = Partitioned(stores=True)
    for _ in range(6):
        net.restart("x")
        net.overlay.run_for(3)
    assert len(net.overlay.brokers["c"].cluster._incarnations._known) == 3 + 3
    net.assert_all_have([], [])


@in_every_model
@pytest.mark.parametrize("names", ["ab", "xab"], ids=["one cut", "another broker is absent already"])
def test_a_subscription_from_before_a_cut_was_noticed_is_told_of_what_did_not_fit(routing, names):
    limit = {"queue_bytes": 4000} if "x" in names else {"replay_bytes": 2000}
    overlay = line(names, routing=routing, rendezvous="a", **limit)
    if "x" in names:
        overlay.partition("x", "a")
    publisher, subscriber = overlay.client("p", "a"), overlay.client("s", "b")
    publisher.publish("t", [b"before"])
    older = subscriber.subscribe("u")
    overlay.run_for(7)
    overlay.link("a", "b").cut = True
    overlay.run_until(lambda: overlay.status("b")["network"]["awaited"][-1:] == ["a"])
    overlay.partition("a", "b")
    reader = subscriber.subscribe("t")
    publish_steadily(overlay, publisher, "t", numbered(20), 0.01)
    overlay.run_for(5)
    overlay.partition("a", "b", cut=False)
    overlay.run_for(3)
    assert 0 < len(reader.messages) < 20 and [(gap.reason, gap.count) for gap in reader.gaps] == [CUT_OFF]
    assert not older.gaps


def test_brokers_that_do_not_describe_themselves_get_gaps_and_restart_without_one(monkeypatch):
    send = Neighbour.send
    monkeypatch.setattr(
        Neighbour,
        "send",
        lambda self, value, *rest: isinstance(value, Incarnation) or send(self, value, *rest),
    )
    net = Partitioned()
    net.restart("a", down=3)
    net.overlay.run_for(5)
    net.assert_all_have([], [])
    net.stop("a")
    net.cut()
    net.overlay.start_broker("a")
    net.publish("a")
    net.overlay.run_for(REPLAY_TIME + 1)
    net.heal()
    net.assert_all_have([], [CUT_OFF])
