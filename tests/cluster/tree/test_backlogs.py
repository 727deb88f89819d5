"""With stores, what waits for an absent broker is in the message log, and outlives restarts of both."""

import pytest

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.cluster.tree import backlog_sender
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.volume import Volume
from pubsub_udp.sim.workers import Worker
from pubsub_udp.transport.cursors import CURSOR_LIFETIME
from pubsub_udp.wire.control import EVICT, Code
from pubsub_udp.wire.handshake import ALL_CAPABILITIES, Capability
from tests.broker.storing import told
from tests.cluster.tree.graphs import in_every_model, sent
from tests.traffic import numbered, publish_steadily

GRACE = 8
DAY = 86400
CUT_OFF = ("broker cut off", None)
EDGE_AND_HUB = [("edge", "hub")]
FLEET = [("edge", "hub"), ("other", "hub")]
CHAIN = [("edge", "relay"), ("relay", "hub")]


class Site(Overlay):
    def __init__(self, links=EDGE_AND_HUB, stores=True, **settings):
        limits = {"grace": GRACE, "replay_time": 2, "queue_bytes": 20_000, "rendezvous": "hub"}
        super().__init__(links, stores=stores, **limits | settings)
        self._names = 0
        self.settle()

    def someone(self, at):
        self._names += 1
        return self.client(f"client{self._names}", at)

    def make_durable(self, at, pattern, name="d", **options):
        client = self.someone(at)
        client.subscribe(pattern, durable=name, **options)
        client.close()

    def read(self, at, pattern, name="d", **options):
        client = self.someone(at)
        reader = client.subscribe(pattern, durable=name, **options)
        self.run_for(1)
        client.close()
        return reader

    def send(self, at, topic, payloads, **options):
        client = self.someone(at)
        publish_steadily(self, client, topic, payloads, 0.002, **options)
        self.run_for(0.002 * len(payloads))
        self.run_until(lambda: client.is_flushed)
        client.close()

    def cut(self, one="edge", other="hub"):
        self.partition(one, other)
        self.run_for(4)

    def heal(self, one="edge", other="hub"):
        self.partition(one, other, cut=False)
        self.settle()
        end = self.now + 120
        while any(map(self.backlogs, self.brokers)):
            assert self.now < end
            self.run_for(0.25)
        self.run_for(0.2)

    def restart(self, name, how="kill"):
        (self.stop_broker if how == "stop" else self.kill_broker)(name)
        self.run_for(0.6)
        self.start_broker(name)

    def sleep(self, seconds):
        """Let much time pass, in a few steps."""
        for _ in range(4):
            hosts = list(self.broker_hosts.values())
            for host in hosts:
                host.suspended = True
            self.run_for(seconds / 4)
            for host in hosts:
                host.suspended = False
            self.run_for(3)

    def backlogs(self, at):
        return {row["peer"]: row["messages"] for row in self.status(at)["network"]["backlogs"]}

    def stored(self, at):
        return sum(map(len, self.disks[at].storage.entries.values()))

    def give_up(self, at, peer):
        client = self.someone(at)
        return client.outcome(client.node.command(EVICT, f"$peer/{peer}".encode(), self.now)).code


@in_every_model
@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.parametrize("links", [EDGE_AND_HUB, CHAIN], ids=["pair", "chain"])
def test_days_offline_and_restarts_of_both_ends_lose_nothing_in_either_direction(routing, how, links):
    site, far = Site(links, routing=routing), links[0][1]
    site.make_durable("hub", "up/#")
    site.make_durable("edge", "down")
    site.send("edge", "up/a", numbered(10))
    site.cut("edge", far)
    for day in range(3):
        site.send("edge", "up/a", numbered(30, size=500, start=10 + 30 * day))
        site.send("hub", "down", numbered(5, start=5 * day))
        site.sleep(DAY)
        site.restart(["edge", "hub", "edge"][day], how)
    site.heal("edge", far)
    up, down = site.read("hub", "up/#"), site.read("edge", "down")
    assert (up.payloads, up.gaps) == (numbered(10) + numbered(90, size=500, start=10), [])
    assert (down.payloads, down.gaps) == (numbered(15), [])
    site.run_for(15)
    assert [site.stored(name) for name in site.brokers] == [0] * len(site.brokers)


def test_a_backlog_keeps_its_times_through_reboots_of_the_real_store():
    site = Site(stores=Volume)
    site.make_durable("hub", "t")
    site.cut()
    published_at = site.now
    site.send("edge", "t", [b"old"])
    site.kill_broker("edge")
    site.disks["edge"].boots += 1
    site.sleep(2 * DAY)
    site.start_broker("edge")
    site.heal()
    reader = site.read("hub", "t")
    assert reader.payloads == [b"old"] and not reader.gaps
    assert reader.messages[0].time == pytest.approx(published_at, abs=0.1)
    for volume in site.disks.values():
        volume.close()


@pytest.mark.parametrize("clock_error", [-3600, 0, 3600])
def test_a_wrong_date_after_a_reboot_keeps_no_backlog_from_a_plain_subscription(clock_error):
    site = Site(stores=Volume)
    reader = site.someone("hub").subscribe("t")
    site.cut()
    site.send("edge", "t", [b"owed"])
    site.kill_broker("edge")
    site.disks["edge"].boots += 1
    site.disks["edge"].clock_error = clock_error
    site.run_for(1), site.start_broker("edge"), site.heal()
    assert (reader.payloads, reader.gaps) == ([b"owed"], [])
    for volume in site.disks.values():
        volume.close()


@in_every_model
def test_an_edge_that_has_never_reached_its_hub_keeps_its_messages_for_it(routing):
    site = Site([], routing=routing)
    site.start_broker("hub")
    site.make_durable("hub", "t")
    site.restart("hub")
    site.links.append(("edge", "hub"))
    site.partition("edge", "hub")
    site.start_broker("edge")
    site.send("edge", "t", numbered(20))
    site.sleep(DAY)
    site.restart("edge")
    assert site.backlogs("edge") == {"hub:50003": 20}
    site.heal()
    reader = site.read("hub", "t")
    assert (reader.payloads, reader.gaps) == (numbered(20), [])


@pytest.mark.parametrize("hub_has_store", [True, False])
def test_a_plain_subscription_gets_each_message_once_though_cursors_would_have_expired(hub_has_store):
    site = Site([])
    site.start_broker("edge")
    site._stores = hub_has_store
    site.links.append(("hub", "edge"))
    site.start_broker("hub")
    site.settle()
    reader = site.someone("hub").subscribe("t")
    site.send("edge", "t", numbered(5))
    site.cut()
    site.send("edge", "t", numbered(5, start=5))
    site.brokers["hub"].cluster.review(site.now + 2 * CURSOR_LIFETIME)
    site.send("hub", "other", [b"a new stream makes room"])
    site.run_for(2 * GRACE)
    site.heal()
    assert (reader.payloads, reader.gaps) == (numbered(10), [])


def test_a_hub_tells_a_repeat_after_days_though_the_idle_topic_is_gone():
    site = Site()
    site.make_durable("hub", "#")
    site.send("edge", "t", numbered(5))
    site.cut()
    assert site.read("hub", "#").payloads == numbered(5)
    site.kill_broker("hub")
    site.start_broker("hub", max_topics=1)
    site.run_for(1)
    site.send("hub", "evicts t", [b""])
    assert "t" not in site.brokers["hub"].core.topics.by_name
    site.read("hub", "#")
    site.sleep(DAY)
    site.restart("hub")
    site.heal()
    reader = site.read("hub", "#")
    assert sent(site, "edge", "hub") == 10 and not reader.messages and not reader.gaps


@in_every_model
@pytest.mark.parametrize("root", ["edge", "hub"])
def test_only_what_the_peer_wants_crosses_the_link(routing, root):
    site = Site(FLEET, routing=routing, rendezvous=root)
    site.make_durable("hub", "t", where="odd = 1")
    site.cut()
    site.send("edge", "unwanted", numbered(50))
    site.send("edge", "t", numbered(50), attributes={"odd": 0})
    site.send("edge", "t", numbered(7), attributes={"odd": 1})
    site.heal()
    assert site.read("hub", "t", where="odd = 1").payloads == numbered(7)
    assert sent(site, "edge", "hub") == 7 and sent(site, "hub", "other") == 0


@in_every_model
@pytest.mark.parametrize("root", ["edge", "hub"])
def test_a_backlog_goes_to_its_peer_alone_and_delays_no_other(routing, root):
    site = Site(FLEET, routing=routing, rendezvous=root, queue_bytes=1 << 20)
    far, near = (site.someone(at).subscribe("t") for at in ("edge", "other"))
    site.cut()
    site.send("hub", "t", numbered(200, size=1000))
    site.link("hub", "edge").faults = Faults(bandwidth=1e6, delay=0.05)
    site.partition("edge", "hub", cut=False)
    site.run_until(lambda: far.messages)
    site.send("hub", "t", [b"fresh"])
    assert near.payloads[-1] == b"fresh" and len(far.messages) < 200
    site.heal()
    assert far.payloads == near.payloads and not far.gaps and sent(site, "hub", "other") == 201


def slow_drain(routing="advertise", **settings):
    """Return a site whose edge has begun to send a long backlog over a slow link."""
    site = Site(routing=routing, queue_bytes=1 << 20, **settings)
    reader = site.someone("hub").subscribe("t/#", durable="d")
    site.cut()
    for topic in "abcd":
        site.send("edge", f"t/{topic}", numbered(100, size=2000))
    site.link("edge", "hub").faults = Faults(bandwidth=400_000, delay=0.05)
    site.partition("edge", "hub", cut=False)
    site.run_until(lambda: reader.messages)
    return site, reader


@in_every_model
def test_a_fresh_alarm_passes_the_backlog_and_publishers_of_its_topics_go_on(routing):
    site, reader = slow_drain(routing)
    client, started = site.someone("edge"), site.now
    client.publish("t/alarm", [b"fire"])
    site.run_until(lambda: b"fire" in reader.payloads)
    client.publish("t/a", [b"new"])
    site.run_until(lambda: client.is_flushed)
    assert site.now - started < 2 and len(reader.messages) < 200
    assert site.backlogs("edge")["hub"] > 200
    site.heal()
    assert [each.payload for each in reader.messages if each.topic == "t/a"] == [*numbered(100, 2000), b"new"]
    assert sent(site, "edge", "hub") == 402 and not reader.gaps


@pytest.mark.parametrize("fault", ["cut", "edge", "hub"])
def test_an_interrupted_backlog_goes_on_where_it_was_within_its_window(fault, monkeypatch):
    monkeypatch.setattr(backlog_sender, "WINDOW", 64 << 10)
    site, reader = slow_drain()
    site.run_until(lambda: len(reader.messages) >= 200)
    before = sent(site, "edge", "hub")
    assert before < 260
    site.cut() if fault == "cut" else site.restart(fault)
    site.heal()
    site.run_for(3)
    for topic in "abcd":
        assert [each.payload for each in reader.messages if each.topic == f"t/{topic}"] == numbered(100, 2000)
    assert not reader.gaps and sent(site, "edge", "hub") + before * (fault == "edge") < 470


@in_every_model
def test_a_peer_goes_back_to_live_batches_under_steady_traffic(routing):
    site = Site(FLEET, routing=routing, faults=Faults(delay=0.05), queue_bytes=1 << 20)
    reader, publisher = site.someone("hub").subscribe("t"), site.someone("edge")
    publish_steadily(site, publisher, "t", numbered(500), 0.03)
    site.run_for(1)
    site.cut()
    site.run_for(2)
    site.heal()
    assert len(reader.messages) < 450
    site.run_until(lambda: len(reader.messages) == 500)
    assert reader.payloads == numbered(500) and not reader.gaps


def test_a_slow_subscriber_holds_up_the_backlog_of_its_own_topic_only(monkeypatch):
    monkeypatch.setattr(backlog_sender, "WINDOW", 128 << 10)
    site = Site(stall_time=60)
    slow, quick = site.someone("hub").subscribe("slow"), site.someone("hub").subscribe("quick")
    slow.appetite = 0
    site.cut()
    site.send("edge", "slow", numbered(30, size=20_000))
    site.send("edge", "quick", numbered(60, size=20_000))
    site.partition("edge", "hub", cut=False)
    site.run_until(lambda: len(quick.messages) == 60, within=10)
    assert site.backlogs("edge")["hub"] > 10
    slow.appetite = float("inf")
    site.heal()
    assert slow.payloads == numbered(30, size=20_000) and not slow.gaps


def test_a_subscription_made_while_a_backlog_drains_gets_what_follows_it():
    site = Site(queue_bytes=1 << 20)
    odd = site.someone("hub").subscribe("t", where="odd = 1")
    site.cut()
    site.send("edge", "t", numbered(100, size=8000), attributes={"odd": 1})
    site.link("edge", "hub").faults = Faults(bandwidth=1e6)
    site.partition("edge", "hub", cut=False)
    site.run_until(lambda: odd.messages)
    even = site.someone("hub").subscribe("t", where="odd = 0")
    site.send("edge", "t", [b"even"], attributes={"odd": 0})
    assert site.backlogs("edge")
    site.heal()
    assert even.payloads == [b"even"] and not even.gaps


def test_a_message_for_one_recipient_keeps_its_place_behind_the_backlog():
    site = Site(queue_bytes=1 << 20)
    reader, publisher = site.client("s", "hub").subscribe("t"), site.someone("edge")
    site.cut()
    publish_steadily(site, publisher, "t", numbered(100, size=8000), 0.01)
    site.run_for(2)
    site.link("edge", "hub").faults = Faults(bandwidth=2e6)
    site.partition("edge", "hub", cut=False)
    site.run_until(lambda: reader.messages)
    publisher.publish("t", [b"for s"], to="s")
    publisher.publish("t", [b"for all"])
    site.heal()
    site.run_for(1)
    assert reader.payloads == [*numbered(100, size=8000), b"for s", b"for all"] and not reader.gaps


@pytest.mark.parametrize("limit", [{"retention_messages": 10}, {"retention_age": 600}], ids=["count", "age"])
def test_what_retention_removes_is_a_gap_for_those_who_want_the_topic(limit):
    site = Site()
    site.make_durable("hub", "t")
    site.make_durable("hub", "quiet", "q")
    site.cut()
    site.kill_broker("edge")
    site.start_broker("edge", **limit)
    site.send("edge", "t", numbered(30))
    site.sleep(1000)
    site.send("edge", "t", numbered(10, start=30))
    site.heal()
    site.restart("hub")
    site.settle()
    reader = site.read("hub", "t")
    assert (reader.payloads, told(reader)) == (numbered(10, start=30), [("retention", None)])
    assert not site.read("hub", "quiet", "q").gaps


def test_a_gap_that_has_not_reached_its_subscriber_outlives_a_crash():
    site = Site(grace=60)
    client = site.someone("hub")
    client.subscribe("t", durable="d")
    site.cut()
    site.kill_broker("edge")
    site.start_broker("edge", retention_messages=1)
    site.send("edge", "t", numbered(3))
    site.kill(client.host)
    site.heal()
    site.partition("edge", "hub")
    site.restart("hub")
    assert told(site.read("hub", "t")) == [CUT_OFF]


@pytest.mark.parametrize("origin", ["edge", "hub"])
@pytest.mark.parametrize("what_ends", ["broker", "client", "nothing"])
def test_history_that_was_not_sent_to_a_durable_subscriber_is_a_gap(origin, what_ends):
    site = Site(history=100, queue_bytes=1 << 26, total_queue_bytes=1 << 30)
    site.send(origin, "t", numbered(40, size=1 << 20))  # The client takes only a part of this in advance.
    client = site.someone("hub")
    reader = client.subscribe("t", durable="d", history=40, wait=False)
    reader.appetite = float("inf") if what_ends == "nothing" else 0
    site.run_for(5)
    if what_ends == "client":
        client.close()
    else:
        site.kill(client.host)
        site.restart("hub")
    assert told(site.read("hub", "t")) == ([] if what_ends == "nothing" else [CUT_OFF])


@pytest.mark.parametrize(("history", "warnings"), [(40, 1), (0, 0)])
def test_a_durable_subscriber_is_warned_that_its_history_is_not_stored(history, warnings):
    site = Site(history=100)
    site.send("edge", "t", numbered(40))
    reader = site.someone("hub").subscribe("t", durable="d", history=history)
    site.send("edge", "t", [b"live"])
    site.settle()
    assert len(reader.messages) == history + 1
    assert sum("is not in its broker's store" in line for line in site.log.lines) == warnings


@pytest.mark.parametrize("moves_to", ["hub", "other"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_backlog_that_its_own_publisher_has_overtaken_is_a_gap(moves_to, restarts):
    site = Site(FLEET)
    site.make_durable("hub", "t")
    site.partition("p", moves_to)
    publisher = site.client("p", "edge", moves_to)
    site.cut()
    publisher.publish("t", [b"overtaken"])
    site.run_for(2 * GRACE)
    site.partition("p", "edge")
    site.partition("p", moves_to, cut=False)
    publisher.publish("t", [b"later"])
    site.run_until(lambda: publisher.is_flushed)
    publisher.close()
    site.run_for(1)
    if restarts:
        site.restart("hub")
    site.heal()
    reader = site.read("hub", "t")
    assert (reader.payloads, told(reader)) == ([b"later"], [CUT_OFF])


def test_a_batch_that_comes_again_with_its_publisher_is_not_lost_in_silence():
    site = Site(FLEET)
    site.make_durable("edge", "t")
    near = site.someone("hub").subscribe("t")
    site.partition("p", "hub")
    publisher = site.client("p", "other", "hub")
    publisher.publish("t", [b"first"])
    site.run_until(lambda: publisher.is_flushed)
    site.cut()
    site.disks["other"].latency = 100
    publisher.publish("t", [b"passed on, but never written"])
    site.run_until(lambda: len(near.messages) == 2)
    site.kill_broker("other")
    site.partition("p", "hub", cut=False)
    site.run_until(lambda: publisher.is_flushed)
    site.disks["other"].latency = 0.002
    site.start_broker("other")
    site.heal()
    assert told(site.read("edge", "t")) == [CUT_OFF]


@in_every_model
@pytest.mark.parametrize(("stores", "restarts"), [(False, False), (True, False), (True, True)])
def test_a_batch_that_reaches_the_edge_late_goes_to_the_subscriptions_that_stood_by_then(
    routing, stores, restarts
):
    site = Site(CHAIN, stores, routing=routing, grace=60)
    sensor = site.client("sensor", "edge")
    site.run_until(lambda: sensor.node.is_connected)
    site.partition("sensor", "edge")
    sensor.publish("t", [b"old"])
    site.run_for(2)
    before_the_cut = site.someone("hub").subscribe("t")
    site.cut("edge", "relay")
    during_the_cut = site.someone("hub").subscribe("t")
    site.partition("sensor", "edge", cut=False)
    site.run_until(lambda: sensor.is_flushed)
    if restarts:
        site.restart("edge")
    site.run_for(1)
    later = site.someone("hub").subscribe("t")
    site.heal("edge", "relay")
    assert before_the_cut.payloads == during_the_cut.payloads == [b"old"] and not later.messages
    assert not (before_the_cut.gaps or during_the_cut.gaps or later.gaps)


def test_an_edge_keeps_for_another_edge_only_what_its_durable_subscriptions_want():
    site = Site(FLEET)
    site.make_durable("other", "wanted")
    plain = site.someone("other").subscribe("bulk")
    site.cut("other", "hub")
    site.run_for(GRACE)
    site.send("edge", "wanted", numbered(5))
    site.send("edge", "bulk", numbered(50))
    site.run_for(10)
    assert site.backlogs("edge") == {"other": 5}
    site.heal("other", "hub")
    reader = site.read("other", "wanted")
    assert (reader.payloads, reader.gaps) == (numbered(5), [])
    assert (plain.payloads, told(plain)) == ([], [CUT_OFF])


def test_what_was_never_kept_for_a_new_durable_subscription_is_not_blamed_on_retention():
    site = Site([*FLEET, ("third", "edge")])
    site.cut("other", "hub")
    site.make_durable("other", "t")
    site.run_for(GRACE)
    site.send("edge", "t", numbered(5))
    site.run_for(10)
    site.partition("other", "hub", cut=False)
    site.run_until(lambda: site.brokers["edge"].cluster._backlogs.senders)
    site.stop_broker("third")  # This begins another epoch before the backlog is sent.
    site.run_for(5)
    assert told(site.read("other", "t")) == [CUT_OFF]


def test_giving_up_a_peer_frees_every_store_and_gives_both_sides_a_gap():
    site = Site(FLEET)
    for name in ("edge", "hub"):
        site.make_durable(name, "t")
    site.cut()
    site.send("other", "t", numbered(5))
    site.restart("other")
    site.run_for(4)
    assert site.backlogs("other") == {"edge": 5} and site.status("other")["network"]["awaited"] == ["edge"]
    assert site.give_up("hub", "other") == site.give_up("hub", "nobody") == Code.NO_SUCH_CLIENT
    assert site.give_up("hub", "edge") == Code.OK
    site.run_for(2)
    assert not site.backlogs("other") and not site.status("hub")["network"]["awaited"]
    assert not site.stored("other") and told(site.read("hub", "t")) == [CUT_OFF]
    site.heal()
    assert told(site.read("edge", "t")) == [CUT_OFF]


@pytest.mark.parametrize("change", ["new store", "no store", "never back"])
def test_a_hub_reports_a_gap_once_the_edge_cannot_bring_its_messages(change):
    site = Site(retention_age=DAY)
    site.make_durable("hub", "t")
    site.cut()
    site.send("edge", "t", [b"lost"])
    site.kill_broker("edge")
    site.restart("hub")
    site.run_for(2 * GRACE)
    assert not site.read("hub", "t").gaps
    if change == "never back":
        site.sleep(1.1 * DAY)
    else:
        del site.disks["edge"]
        site._stores = change == "new store"
        site.start_broker("edge")
        site.heal()
    assert told(site.read("hub", "t")) == [CUT_OFF]


@pytest.mark.parametrize("linked_before", [True, False])
def test_a_peer_without_a_store_still_makes_a_restart_a_gap(linked_before):
    site = Site()
    site.make_durable("hub", "t")
    site._stores = False
    site.links.append(("bare", "edge"))
    if linked_before:
        site.start_broker("bare")
        site.settle()
    site.stop_broker("hub")
    if not linked_before:
        site.start_broker("bare")
    site.send("bare", "t", [b"not kept"])
    site.send("edge", "t", [b"kept"])
    site.run_for(2 * GRACE)
    site.start_broker("hub")
    site.heal()
    reader = site.read("hub", "t")
    assert (reader.payloads, told(reader)) == ([b"kept"], [CUT_OFF])


@in_every_model
def test_a_released_broker_on_the_way_leaves_the_messages_or_a_gap(routing):
    site = Site(CHAIN, routing=routing, capabilities={"relay": ALL_CAPABILITIES & ~Capability.BACKLOGS})
    reader = site.someone("hub").subscribe("t", durable="d")
    site.cut("edge", "relay")
    site.send("edge", "t", [b"soon"])
    site.heal("edge", "relay")
    assert (reader.payloads, reader.gaps) == ([b"soon"], [])
    site.cut("edge", "relay")
    site.send("edge", "t", [b"lost"])
    site.restart("edge")
    site.heal("edge", "relay")
    site.run_for(3)
    assert (reader.payloads, told(reader)) == ([b"soon"], [CUT_OFF])


@pytest.mark.parametrize(("how", "payloads", "gaps"), [(None, [b"x"], []), ("kill", [], [CUT_OFF])])
def test_a_released_rendezvous_broker_gives_a_gap_only_for_what_is_not_in_memory(how, payloads, gaps):
    older = {"root": ALL_CAPABILITIES & ~Capability.BACKLOGS}
    links = [*EDGE_AND_HUB, ("hub", "root")]
    site = Site(links, routing="rendezvous", rendezvous="root", capabilities=older)
    reader = site.someone("hub").subscribe("t", durable="d")
    site.cut()
    site.send("edge", "t", [b"x"])
    if how:
        site.restart("edge", how)
    site.heal()
    site.run_for(3)
    assert (reader.payloads, told(reader)) == (payloads, gaps)


@pytest.mark.parametrize(("how", "payloads", "gaps"), [(None, [b"x"], []), ("kill", [], [CUT_OFF])])
def test_a_broker_that_first_meets_the_others_through_a_released_one_gives_no_false_gap(how, payloads, gaps):
    older = {"root": ALL_CAPABILITIES & ~Capability.BACKLOGS}
    site = Site([("hub", "root")], routing="rendezvous", rendezvous="root", capabilities=older, replay_time=8)
    reader = site.someone("hub").subscribe("t", durable="d")
    site.links += EDGE_AND_HUB
    site.partition("edge", "hub")
    site.start_broker("edge")
    site.send("edge", "t", [b"x"])
    if how:
        site.restart("edge", how)
    site.heal()
    site.run_for(3)
    assert (reader.payloads, told(reader)) == (payloads, gaps)


def test_presence_is_in_no_log_and_so_comes_from_memory_or_as_a_gap():
    site = Site()
    watcher = site.someone("hub")
    presence, plain = watcher.subscribe("$clients/probe"), watcher.subscribe("t")
    site.partition("edge", "hub")
    site.client("probe", "edge")
    site.run_for(4)
    site.heal()
    assert len(presence.messages) == 1 and not presence.gaps
    site.cut()
    site.run_for(GRACE)
    assert told(presence) == [CUT_OFF] and not plain.gaps


def test_a_hub_that_keeps_everything_gets_the_backlog_without_a_subscriber():
    site = Site(keep=DAY)
    site.cut()
    site.send("edge", "t", numbered(5))
    site.restart("edge")
    site.heal()
    assert site.brokers["hub"].core.log.state.logs.by_topic.peek("t").end == 5


def test_a_durable_group_gets_the_backlog():
    site = Site()
    workers = [Worker(site, site.someone("hub"), "t", GroupOptions(group="g"), durable="g") for _ in range(2)]
    site.run_until(lambda: all(each.is_answered for each in workers))
    site.cut()
    site.send("edge", "t", numbered(20))
    site.run_for(2 * GRACE)
    site.restart("edge")
    site.heal()
    site.run_for(1)
    assert sorted(each.payload for worker in workers for each in worker.done) == sorted(numbered(20))
    assert not any(worker.gaps for worker in workers)
