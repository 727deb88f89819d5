"""A topic's retained message goes to each new subscription that asks for it."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.selector import Selector
from pubsub_udp.broker.session_topics import record_in, session_topic
from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.errors import InvalidArgument, PubSubError, Unconfirmed
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.sensors import Sensor
from pubsub_udp.store.check import check_store
from pubsub_udp.store.rebuild import _restore_logs
from pubsub_udp.store.schema import DATABASE
from pubsub_udp.store.sqlite import SqliteStorage
from pubsub_udp.wire.batch import Contents, DeliveryOptions
from pubsub_udp.wire.control import DROP_TOPIC, LIST_TOPICS, READ_SESSION, Code, Command, SendRetained
from pubsub_udp.wire.handshake import ALL_CAPABILITIES, Capability
from tests.broker.groups.pools import Pool, everywhere, numbers, with_a_log
from tests.keys import MASTER, key

routed = pytest.mark.parametrize("shape", ["routed", "routed stores", "flood", "rendezvous"])
OLDER = ALL_CAPABILITIES & ~Capability.RETAINED
TOPICS = {f"t/{number}": b"%d" % number for number in range(12)}


class Site(Pool):
    readers = 0

    def retain(self, topic, *payloads, by=None, **options):
        client = by or self.publisher
        client.publish(topic, payloads, **{"retain": True, **options})
        self.run_until(lambda: client.is_flushed)
        client.node.publisher.reached(client.node.publisher.mark())

    def retain_all(self):
        for topic, payload in TOPICS.items():
            self.retain(topic, payload)

    def reader(self, pattern="t/#", at="a", **options):
        self.readers += 1
        self.subscriber = self.client(f"s{self.readers}", at, secret=self.secret)
        reader = self.subscriber.subscribe(pattern, retained=True, **options)
        self.run_for(0.5)
        return reader

    def values(self, *arguments, **options):
        reader = self.reader(*arguments, **options)
        self.subscriber.close()
        found = {each.topic: each.payload for each in reader.messages}
        assert len(found) == len(reader.messages) and all(each.retained for each in reader.messages)
        assert not reader.gaps and reader.subscribed.failure is None
        return found

    def restart(self):
        for name in self.names:
            self.kill_broker(name)
        for name in self.names:
            self.start_broker(name)
        self.settle()

    def table(self, name="a"):
        return self.brokers[name].core.log.retained


def ask(site, client, command, argument=b""):
    return client.outcome(client.node.command(command, argument, site.now))


@everywhere
def test_the_last_retained_message_comes_first_and_then_the_live_ones_without_a_gap(shape):
    site = Site(shape)
    site.retain("t/a", b"1", b"2", attributes={"unit": "C"})
    published_at = site.now
    site.retain("t/a", b"3", retain=False)
    site.run_for(5)
    plain = site.client("plain", "a").subscribe("t/#")
    reader = site.reader()
    site.retain("t/a", b"4")
    site.run_for(1)
    assert [(each.payload, each.retained) for each in reader.messages] == [(b"2", True), (b"4", False)]
    copy = reader.messages[0]
    assert (copy.index, copy.publisher, copy.attributes) == (2, "p", {"unit": "C"})
    assert copy.time == pytest.approx(published_at, abs=0.3)
    assert not reader.gaps and not reader.messages[1].missed and plain.payloads == [b"4"]


@everywhere
@pytest.mark.parametrize("seed", range(3))
def test_a_subscription_amid_a_flow_gets_each_message_from_its_copy_on_once(shape, seed):
    site = Site(shape, seed=seed, faults=Faults(loss=0.1, delay=0.02))
    site.retain("t/a", b"0")
    for number in range(1, 200):
        publish = partial(site.publisher.publish, "t/a", [b"%d" % number], retain=True)
        site.at(site.now + number / 100, publish)
    reader = site.reader()
    site.run_for(10)
    got = numbers(reader.messages)
    assert got == list(range(got[0], 200)) and not reader.gaps


@everywhere
def test_an_empty_payload_clears_and_so_does_dropping_the_topic(shape):
    site = Site(shape)
    site.retain_all()
    assert site.values() == TOPICS
    site.retain("t/0", b"")
    ask(site, site.publisher, DROP_TOPIC, b"t/1")
    site.run_for(1)
    assert site.values().keys() == TOPICS.keys() - {"t/0", "t/1"}
    assert not any("t/1" in site.table(name) for name in site.names)


@everywhere
def test_a_filter_is_applied_to_the_newest_message_only(shape):
    site = Site(shape)
    site.retain("t/a", b"old", attributes={"n": 1}, by=site.client("other", "a"))
    site.run_for(1)
    site.retain("t/a", b"new", attributes={"n": 2})
    assert site.values(where="n = 1") == {}
    assert site.values(where="n = 2") == {"t/a": b"new"}


@everywhere
def test_it_ends_with_its_time_to_live_but_not_with_the_retention_age(shape):
    site = Site(shape, retention_age=2)
    site.retain("t/brief", b"older", by=site.client("other", "a"))
    site.run_for(1)
    site.retain("t/brief", b"1", ttl=5)
    site.retain("t/lasting", b"2")
    assert len(site.values()) == 2
    site.run_for(6)
    assert site.values() == {"t/lasting": b"2"}
    assert not any("t/brief" in site.table(name) for name in site.names)


@with_a_log
def test_a_durable_subscription_gets_it_only_when_it_is_first_made(shape):
    site = Site(shape)
    site.retain("t/a", b"1")
    assert site.values(durable="d") == {"t/a": b"1"}
    site.retain("t/a", b"2")
    reader = site.reader(durable="d")
    assert [(each.payload, each.retained) for each in reader.messages] == [(b"2", False)] and not reader.gaps


@everywhere
def test_a_subscription_that_resumes_gets_no_copy(shape):
    site = Site(shape)
    site.retain("t/a", b"1")
    reader = site.reader()
    for cut in (True, False):
        for name in site.names:
            site.partition("s1", name, cut=cut)
        site.run_for(20)
    site.retain("t/a", b"2")
    site.run_for(1)
    assert reader.payloads == [b"1", b"2"] and not reader.gaps


@everywhere
@pytest.mark.parametrize(("when", "times"), [(SendRetained.IF_NEW, 1), (SendRetained.ALWAYS, 3)])
@pytest.mark.plain_only
def test_a_repeated_request_gets_it_again_only_if_it_asks_always(shape, when, times):
    site = Site(shape)
    site.retain_all()
    client, arrived = site.client("s", "a"), []
    site.run_for(1)
    subscribed = client.subscribe("t/#", retained=True, wait=False).subscribed
    put = subscribed.inbox.put_batch
    subscribed.inbox.put_batch = lambda topic, *rest: (arrived.append(topic), put(topic, *rest))

    def repeat(number, now):
        return subscribed.make_request(number, now)._replace(standing_us=0, retained=when)

    pending = [client.node.requests.submit(repeat, subscribed.to, site.now) for _ in range(2)]
    site.run_for(2)
    assert [each.outcome.code for each in pending] == [Code.OK] * 2
    assert sorted(arrived) == sorted([*TOPICS] * times)


@pytest.mark.parametrize("shape", ["store", "routed stores", "ring"])
def test_values_and_clears_outlive_a_restart_of_all_brokers(shape):
    site = Site(shape, stores=True)
    site.retain_all()
    site.retain("t/0", b"")
    for _ in range(2):
        site.restart()
        assert site.values() == {topic: payload for topic, payload in TOPICS.items() if topic != "t/0"}


def test_a_real_store_keeps_them_and_passes_its_check_and_rebuild(tmp_path):
    site = Site("store")
    site.kill_broker("a")

    def start():
        site.disks["a"] = SimulatedDisk(site.new_random())
        storage = site.disks["a"].storage = SqliteStorage(tmp_path)
        site.start_broker("a")
        return storage

    record = session_topic("", "device")
    with closing(start()):
        site.retain("t/a", b"1")
        site.retain("t/a", b"2")
        site.retain("t/gone", b"3")
        site.retain("t/gone", b"")
        site.table().put(record, Batch.of_one(1, 1, "device", Contents([b"record"]), site.now))
        site.run_for(2)
        site.kill_broker("a")
    report = check_store(tmp_path)
    assert not report.problems and not report.lost
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        names = database.execute("SELECT topic FROM entries WHERE topic GLOB '$*' ORDER BY 1").fetchall()
        assert names == [(f"$retained/{record}",), ("$retained/t/a",)]
        assert not _restore_logs(database, from_batches=True)
    with closing(start()):
        assert site.brokers["a"].core.log.read_problem(None)
        assert site.values() == {"t/a": b"2"}
        assert b"record" in site.table().get(record, site.now).body


@routed
def test_the_newest_value_wins_and_a_clear_at_another_broker_holds(shape):
    site = Site(shape)
    other = site.client("other", "a")
    site.retain("t/a", b"1")
    site.run_for(1)
    site.retain("t/a", b"2", by=other)
    assert site.values(at="c") == site.values(at="b") == {"t/a": b"2"}
    site.retain("t/a", b"", by=other)
    assert site.values(at="c") == site.values(at="b") == site.values(at="a") == {}


@routed
def test_a_broker_that_is_cut_off_has_the_last_value_that_it_received(shape):
    site = Site(shape)
    site.retain("t/asked", b"1")
    site.reader()
    site.retain("t/live", b"2")
    site.partition("b", "c")
    site.run_for(20)
    site.retain("t/live", b"3")
    assert site.values() == {"t/asked": b"1", "t/live": b"2"}
    site.partition("b", "c", cut=False)
    site.settle()
    assert site.values() == {"t/asked": b"1", "t/live": b"3"}


def test_tombstones_make_way_at_the_limit():
    site = Site("routed", total_retained_bytes=3000)
    for number in range(20):
        site.retain(f"t/{number}", b"1")
        site.retain(f"t/{number}", b"")
    site.retain("t/a", bytes(2300))
    assert list(site.values()) == ["t/a"] and not site.table("c")._tombstones


def test_in_a_ring_it_outlives_a_failover_and_reaches_members_that_join():
    site = Site("ring")
    site.retain_all()
    site.run_for(15)  # The logs are trimmed, so only the transfers can carry the messages.
    for leaving, joining in ("ad", "be", "cf"):
        site.kill_broker(leaving)
        site.settle()
        assert site.values(at=max(site.brokers)) == TOPICS
        site.links.append((joining, max(site.brokers)))
        site.start_broker(joining)
        site.settle()
    assert site.values(at="d") == TOPICS


def test_a_member_that_was_away_learns_of_a_clear():
    site = Site("ring", stores=True)
    site.retain_all()
    site.kill_broker("a")
    site.settle()
    for topic in TOPICS:
        site.retain(topic, b"")
    site.start_broker("a")
    site.settle()
    assert site.values() == {} and not list(site.table().topics)


def test_a_publication_over_the_limit_is_refused_and_evicts_nothing():
    site = Site(total_retained_bytes=3000)
    site.retain("t/a", bytes(2000))
    with pytest.raises(Unconfirmed, match="total_retained_bytes"):
        site.retain("t/b", bytes(2000))
    site.retain("t/a", b"x" * 2000)
    assert site.values() == {"t/a": b"x" * 2000}
    assert site.status("a")["limits"]["total_retained_bytes"] == {"limit": 3000, "met": 1}
    site.retain("t/a", b"")
    site.retain("t/b", bytes(2000))


def test_its_topic_is_not_evicted_until_it_is_cleared():
    site = Site(max_topics=1, grace=1)
    site.retain("t/a", b"1")
    site.run_for(5)
    with pytest.raises(Unconfirmed, match="max_topics"):
        site.retain("t/b", b"2")
    site.retain("t/a", b"")
    site.run_for(5)
    site.retain("t/b", b"2")


@pytest.mark.parametrize(
    ("handling", "reason"),
    [
        (DeliveryOptions(is_retained_copy=True), "only a broker"),
        (DeliveryOptions(None, "s", retain=True), "recip"),
    ],
)
def test_the_broker_refuses_a_forged_copy_and_a_retained_message_with_a_recipient(
    monkeypatch, handling, reason
):
    monkeypatch.setattr("pubsub_udp.client.publisher.handling_of", lambda *_: handling)
    with pytest.raises(Unconfirmed, match=reason):
        Site().retain("t/a", b"1")


def test_the_client_refuses_what_cannot_go_with_it():
    site = Site()
    with pytest.raises(InvalidArgument, match="recipient"):
        site.publisher.node.publisher.publish("t", b"1", None, site.now, to="s", retain=True)
    for options in ({"history": 1}, {"since": 1}, {"group_options": GroupOptions("g")}):
        with pytest.raises(InvalidArgument, match="retained excludes"):
            site.reader(**options)


def test_an_older_broker_is_refused_with_the_reason():
    site = Site(capabilities={"a": OLDER})
    with pytest.raises(Unconfirmed, match="older release, without retained"):
        site.retain("t/a", b"before it has connected")
    with pytest.raises(PubSubError, match="older release, without retained"):
        site.publisher.node.publisher.publish("t/b", b"1", None, site.now, retain=True)
    assert "older release, without retained" in str(site.reader().subscribed.failure)


def test_a_spool_warns_once_that_an_older_broker_does_not_retain_its_messages(tmp_path):
    site = Site(capabilities={"a": OLDER})
    reader = site.client("s", "a").subscribe("t/#")
    sensor = Sensor(site, tmp_path, partial(site.client, "probe", "a"))
    sensor.start()
    for topic, ttl, retain in (("t/a", None, True), ("t/a", 60, True), ("t/b", None, False)):
        sensor.publish(topic, b"before it has connected", ttl=ttl, retain=retain)
    site.run_until(lambda: len(reader.messages) == 3)
    (warning,) = [line for line in site.log.lines if "older release" in line]
    assert "messages on 't/a' are delivered but not retained" in warning
    sensor.storage.close()


def test_a_spool_keeps_the_flag_and_the_time_to_live(tmp_path):
    site = Site()
    sensor = Sensor(site, tmp_path, partial(site.client, "probe", "a"))
    sensor.start()
    site.partition("probe", "a")
    sensor.client.publish("t/a", [b"1", b"2"], retain=True)
    sensor.client.publish("t/a", [b"3"])
    sensor.client.publish("t/b", [b"4"], retain=True, ttl=30)
    site.run_for(1)
    site.partition("probe", "a", cut=False)
    site.run_for(10)
    assert site.values() == {"t/a": b"2", "t/b": b"4"}
    site.run_for(30)
    assert site.values() == {"t/a": b"2"}
    sensor.storage.close()


DEVICE = key("fleet")


def device_at(site, name, secret=None):
    client = site.client(name, max(site.brokers), secret=secret)
    client.node.publisher.check_topic = lambda topic: None
    return client


@pytest.mark.parametrize("has_keys", [True, False])
@pytest.mark.plain_only
def test_in_a_ring_only_its_client_can_use_a_session_topic(has_keys):
    secret, admin = (DEVICE.secret, MASTER.secret) if has_keys else (None, None)
    site = Site("ring", admin, keys=Keyring([MASTER, DEVICE]) if has_keys else None, strict_topics=True)
    topic, device = session_topic("fleet" if has_keys else "", "device"), device_at(site, "device", secret)
    site.retain(topic, b"record", by=device)
    other = device_at(site, "other", admin)
    with pytest.raises(Unconfirmed, match="MQTT sessions"):
        site.retain(topic, b"forged", by=other)
    for pattern in (topic, "$mqtt/#", "$mqtt/+"):
        assert "MQTT sessions" in str(site.reader(pattern).subscribed.failure)
    assert site.values("#") == site.values("+/+") == {}
    assert b"mqtt" not in ask(site, other, LIST_TOPICS).body
    for name in site.names:
        site.kill_broker(name)
        site.settle()
        read = device.node.requests.submit(lambda number, _: Command(number, READ_SESSION), [topic], site.now)
        site.run_until(lambda read=read: read.outcome)
        assert record_in(read.outcome.body)[0] == b"record"
        site.links = [(name, max(site.brokers))]
        site.start_broker(name)
        site.settle()


def test_a_ring_with_an_older_member_takes_no_session():
    site = Site("ring", capabilities={"a": OLDER})
    topic = session_topic("", "device")
    assert all("older release" in site.brokers[name].core.unavailable_reason(topic) for name in "bc")


def test_outside_a_ring_a_session_record_stays_at_its_broker():
    site, topic = Site("routed"), session_topic("", "device")
    site.table("c").put(topic, Batch.of_one(1, 1, "device", Contents([b"record"]), site.now))
    assert "MQTT sessions" in str(
        device_at(site, "device").subscribe(topic, retained=True).subscribed.failure
    )
    assert not any(
        found for _, found in site.table("c").search(Selector("c", [topic], EVERYTHING), site.now, True)
    )
    site.table("c").put(topic, Batch.of_one(1, 1, "device", Contents([b""]), site.now))
    assert site.table("c").get(topic, site.now) is None and not site.table("c")._tombstones


@routed
def test_a_subscription_that_is_made_during_a_cut_gets_what_it_has_missed_when_the_link_returns(shape):
    site = Site(shape)
    site.retain("t/changed", b"1"), site.retain("t/cleared", b"1"), site.retain("t/same", b"1")
    assert len(site.values()) == 3
    site.run_for(1)
    (
        site.retain("t/changed", b"2"),
        site.retain("t/cleared", b""),
        site.retain("t/new", b"1"),
        site.run_for(40),
    )
    earlier = site.reader("t/same")
    site.partition("a", "b"), site.run_for(10)
    readers = [site.reader(), site.reader()]
    had = len(readers[0].messages)
    site.partition("a", "b", cut=False), site.settle(), site.run_for(2)
    for reader in readers:
        latest = {each.topic: each.payload for each in reader.messages}
        assert latest.pop("t/cleared", b"") == b""
        assert latest == {"t/changed": b"2", "t/same": b"1", "t/new": b"1"}
        assert "t/same" not in [each.topic for each in reader.messages[had:]] and not reader.gaps
    assert earlier.payloads == [b"1"]


def test_a_search_looks_only_at_the_topics_under_a_patterns_first_levels():
    site = Site()
    for topic in ("a", "a/1", "a/1/x", "a0", "ab/1", "/1", *TOPICS):
        site.retain(topic, b"x")

    def search(pattern):
        steps = list(site.table("a").search(Selector("c", [pattern], EVERYTHING), site.now, False))
        return len(steps), sorted(found[0] for _, found in steps if found)

    assert search("a/#") == (4, ["a", "a/1", "a/1/x"]) and search("a/1/+") == (2, ["a/1/x"])
    assert search("/+") == (1, ["/1"]) and search("+/1")[1] == ["/1", "a/1", "ab/1", "t/1"]
