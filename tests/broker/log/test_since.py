"""A subscription can start from a time, with what `keep` has kept."""

from datetime import UTC, datetime, timedelta

import pytest

from pubsub_udp.arguments import parse_duration
from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.config import broker_options
from pubsub_udp.runtime.since import seconds_before_now
from pubsub_udp.sim.workers import Worker
from pubsub_udp.wire.handshake import Capability
from tests.broker.groups.pools import Pool, numbers
from tests.inspection import topics_of


def with_a_past(shape, **settings):
    """Publish the numbers 0 to 39, ten at a time, at 8, 6, 4 and 2 s before the return."""
    pool = Pool(shape, **{"keep": 3600, **settings})
    for _ in range(4):
        pool.send(10, topics=5)
        pool.run_for(2)
    return pool


@pytest.mark.parametrize(
    "shape", ["alone", "store", "routed", "routed stores", "flood", "rendezvous", "ring"]
)
def test_it_gets_what_was_published_from_that_time_and_then_the_live_messages(shape):
    pool = with_a_past(shape)
    reader = pool.client("s", "a").subscribe("t/#", since=5)
    pool.send(10, topics=5)
    pool.run_for(1)
    assert sorted(numbers(reader.messages)) == list(range(20, 50)) and not reader.gaps
    assert numbers(each for each in reader.messages if each.topic == "t/0") == list(range(20, 50, 5))
    assert min(each.time for each in reader.messages) == pytest.approx(pool.now - 5, abs=0.2)


def test_the_time_can_fall_inside_a_batch():
    pool = Pool("store", keep=3600)
    pool.partition("p", "a")
    for number in range(4):
        pool.publisher.node.publisher.publish("t", b"%d" % number, None, pool.now - 40 + 10 * number)
    pool.partition("p", "a", cut=False)
    pool.run_for(1)
    reader = pool.client("s", "a").subscribe("t", since=25)
    pool.run_for(1)
    assert numbers(reader.messages) == [2, 3] and not reader.gaps


@pytest.mark.parametrize(
    ("shape", "restarts"), [("alone", False), ("ring", False), ("store", False), ("store", True)]
)
def test_a_batch_is_kept_until_its_last_message_is_too_old(shape, restarts):
    pool = Pool(shape, keep=60)
    pool.run_for(200)
    for number, age in enumerate([100, 70, 10, 1]):
        pool.publisher.node.publisher.publish("t", b"%d" % number, None, pool.now - age)
    pool.run_for(1)
    if restarts:
        pool.kill_broker("a")
        pool.start_broker("a")
    pool.run_for(15)
    reader = pool.client("s", "a").subscribe("t", since=50)
    pool.run_for(1)
    assert numbers(reader.messages) == [2, 3] and not reader.gaps
    pool.run_for(70)
    assert not pool.brokers["a"].core.log.state.logs.bytes


def test_what_is_kept_outlasts_a_crash():
    pool = with_a_past("store")
    pool.kill_broker("a")
    pool.start_broker("a")
    pool.run_for(1)
    reader = pool.client("s", "a").subscribe("t/1", since=100)
    pool.run_for(1)
    assert numbers(reader.messages) == list(range(1, 40, 5)) and not reader.gaps


@pytest.mark.parametrize("shape", ["store", "ring"])
def test_a_durable_subscription_and_a_group_start_from_the_time_only_once(shape):
    pool = with_a_past(shape)
    for expected in (range(20, 40), ()):
        client = pool.client("s", "a")
        reader = client.subscribe("t/#", since=100 if not expected else 5, durable="d")
        pool.run_for(0.2)
        assert sorted(numbers(reader.messages)) == list(expected)
        client.close()
    workers = [
        Worker(pool, pool.client(name, "a"), "t/#", GroupOptions("g"), 0.01, since=100) for name in "vw"
    ]
    pool.run_for(1)
    assert sorted(numbers([*workers[0].done, *workers[1].done])) == list(range(40))


def test_what_is_older_than_the_time_does_not_come_after_a_crash():
    pool = with_a_past("store")
    first = Worker(pool, pool.client("v", "a"), "t/#", GroupOptions("g"), 100, durable="d", since=3)
    pool.run_for(1)
    first.kill()
    pool.kill_broker("a")
    pool.start_broker("a")
    second = pool.worker(durable="d")
    pool.run_for(1)
    assert sorted(numbers(second.done)) == list(range(30, 40))


@pytest.mark.parametrize("shape", ["store", "ring"])
def test_what_is_older_than_the_time_does_not_come_after_a_crash_just_after_the_start(shape):
    pool = with_a_past(shape)
    pool.run_for(0.5)
    worker = Worker(pool, pool.client("v", "a"), "t/#", GroupOptions("g"), 0.5, since=3.5)
    pool.run_until(lambda: worker.taken)
    pool.run_for(0.05)
    pool.kill_broker("a")
    pool.start_broker("a")
    pool.run_for(20)
    assert set(numbers(worker.done)) == set(range(30, 40))


def test_the_brokers_own_topics_have_no_past_and_so_begin_with_a_gap():
    pool = with_a_past("store")
    reader = pool.client("s", "a").subscribe("t/1", "$clients/#", since=100)
    pool.run_for(1)
    assert [(gap.topic, gap.reason) for gap in reader.gaps] == [("$clients/#", "retention")]


def test_a_long_past_is_read_a_window_at_a_time_while_more_is_published():
    pool, payload = Pool("store", keep=3600), bytes(100_000)
    pool.publisher.publish("t", [payload] * 120)
    pool.run_until(lambda: pool.publisher.is_flushed)
    reader = pool.client("s", "a").subscribe("t", since=60)
    reader.appetite = 0
    pool.publisher.publish("t", [payload] * 40)
    pool.run_for(8)
    assert pool.brokers["a"].counters().queued_bytes < 3 << 20
    reader.appetite = 1000
    pool.run_until(lambda: len(reader.messages) == 160)
    assert [each.index for each in reader.messages] == list(range(1, 161)) and not reader.gaps


def test_messages_go_after_their_time_and_asking_for_them_gives_a_gap():
    pool = with_a_past("store", keep=20, max_topics=5)
    pool.publisher.close()
    client = pool.client("s", "a")
    assert client.subscribe("another").subscribed.failure and len(topics_of(pool.brokers["a"])) == 5
    pool.run_for(40)
    assert pool.status("a")["store"]["bytes"] == 0
    recent, early = client.subscribe("t/1", since=10), client.subscribe("t/1", since=60)
    pool.run_for(1)
    assert not recent.gaps and [(gap.reason, gap.count) for gap in early.gaps] == [("retention", None)]


@pytest.mark.parametrize(
    ("shape", "settings"),
    [("store", {"retention_messages": 3}), ("store", {"keep": 0}), ("routed stores", {"keep": 0})],
)
def test_a_past_that_is_not_whole_begins_with_a_gap(shape, settings):
    pool = with_a_past(shape, **settings)
    reader = pool.client("s", "a").subscribe("t/1", since=100)
    pool.run_for(1)
    assert [(gap.reason, gap.count) for gap in reader.gaps] == [("retention", None)]


@pytest.mark.parametrize("shape", ["alone", "store", "ring"])
def test_a_late_backlog_that_pushes_newer_messages_out_of_the_log_leaves_a_gap(shape):
    pool = Pool(shape, keep=3600, retention_messages=3)
    pool.run_for(200)
    for number, age in enumerate([0, 150, 140, 130]):
        pool.publisher.node.publisher.publish("t", b"%d" % number, None, pool.now - age)
        pool.run_for(1)
    client = pool.client("s", "a")
    before, after = client.subscribe("t", since=50), client.subscribe("t", since=2)
    pool.run_for(1)
    assert [(gap.reason, gap.count) for gap in before.gaps] == [("retention", None)] and not after.gaps


def test_a_broker_that_cannot_do_it_says_why():
    def failure(pool, **options):
        return str(pool.client("s", "a").subscribe("t", **options).subscribed.failure)

    assert "start it with --keep" in failure(Pool(), since=1)
    assert "older release" in failure(Pool("store", capabilities={"a": Capability.COMPACT}), since=1)
    assert "--store" in failure(Pool(keep=60), durable="d")


def test_lengths_of_time_and_dates_are_read_as_people_write_them():
    assert list(map(parse_duration, ["90", "1.5h", "1h30m", " 7D "])) == [90, 5400, 5400, 604_800]
    assert (
        broker_options(None, {"keep": "2m"})
        == broker_options(None, {"keep": timedelta(minutes=2)})
        == {"keep": 120}
    )
    for since in (
        timedelta(hours=1),
        datetime.now() - timedelta(hours=1),
        datetime.now(UTC) - timedelta(hours=1),
    ):
        assert seconds_before_now(since, 0) == pytest.approx(3600, abs=60)
    for text in ("", "h", "-1h", "1h30", "7 days", "1e9"):
        with pytest.raises(InvalidArgument, match="no length of time"):
            parse_duration(text)
    for since, words in ((3600, "must be a datetime"), (timedelta(hours=-1), "in the past")):
        with pytest.raises(InvalidArgument, match=words):
            seconds_before_now(since, 0)


def subscribed_in_a_cut(shape, **settings):
    """The numbers 0 to 9 are published beyond a cut. A subscription asks for their time, and it heals."""
    pool = Pool(shape, **{"keep": 3600, **settings})
    pool.run_for(1)
    pool.partition("a", "b")
    pool.run_for(10)
    for _ in range(10):
        pool.send(1)
    pool.run_for(20)
    reader = pool.client("s", "a").subscribe("t/#", since=25)
    pool.run_for(1)
    pool.partition("a", "b", cut=False)
    pool.run_for(10)
    return reader


@pytest.mark.parametrize("shape", ["routed", "routed stores", "flood", "rendezvous"])
def test_it_gets_messages_of_its_time_that_were_still_beyond_a_cut_when_it_was_made(shape):
    reader = subscribed_in_a_cut(shape)
    assert numbers(reader.messages) == list(range(10)) and not reader.gaps


@pytest.mark.parametrize(
    ("shape", "settings"),
    [("routed", {"queue_bytes": 600}), ("routed stores", {"retention_messages": 3})],
)
def test_it_gets_a_gap_for_those_of_them_that_could_not_be_kept(shape, settings):
    reader = subscribed_in_a_cut(shape, **settings)
    assert 0 < len(reader.messages) < 10 and reader.gaps
