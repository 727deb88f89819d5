"""Tests durable subscriptions, and what else a storing broker keeps across a restart."""

import pytest

from pubsub_udp.broker.log.readers import DURABLE_WINDOW, READ_SIZE
from pubsub_udp.wire import control
from pubsub_udp.wire.classic import PUBLISHED
from pubsub_udp.wire.control import Code
from tests.broker.storing import Storing, numbered, told
from tests.inspection import topics_of


def test_nothing_is_confirmed_or_given_to_a_durable_subscriber_before_it_is_on_disk():
    world = Storing()
    reader, publisher = world.client("s", "b").subscribe("t", durable="d"), world.client("p", "b")
    world.disk.latency = 1.0
    publisher.publish("t", [b"x"])
    world.run_until(lambda: publisher.is_flushed or reader.messages)
    assert world.disk.storage.entries["t"]


@pytest.mark.parametrize("pattern", ["a/t", "a/+", "#"])
def test_it_gets_what_was_confirmed_while_it_was_away_and_only_once(pattern):
    world = Storing()
    publisher = world.client("p", "b")
    world.send(publisher, "a/t", [b"before"])
    world.make_durable(pattern)
    world.send(publisher, "a/t", numbered(0, 50))
    world.crash()
    world.send(publisher, "a/t", numbered(50, 100))
    assert world.unread() == {"d": 100}
    reader = world.resume(pattern)
    assert (reader.payloads, reader.gaps) == (numbered(0, 100), [])
    world.crash()
    assert world.resume(pattern).payloads == []
    assert world.stored_bytes == 0


def test_the_next_client_goes_on_in_the_middle_of_a_batch():
    world = Storing()
    first = world.client("s", "b")
    first.subscribe("t", durable="d").appetite = 3
    world.send(world.client("p", "b"), "t", numbered(0, 10))
    world.run_for(1)
    world.kill(first.host)
    assert world.resume("t").payloads == numbered(3, 10)


def test_a_new_client_takes_over_and_the_old_one_is_told():
    world = Storing()
    old = world.client("old", "b").subscribe("t", durable="d")
    new = world.client("new", "b").subscribe("t", durable="d")
    world.send(world.client("p", "b"), "t", [b"x"])
    world.run_for(3)
    assert (old.payloads, new.payloads) == ([], [b"x"])
    assert "in use by 'new'" in str(old.subscribed.failure)


def test_other_terms_are_refused_until_it_is_deleted():
    world = Storing()
    world.make_durable("t")
    client = world.client("p", "b")
    world.send(client, "t", [b"x"])
    assert "is for t" in str(world.resume("u").subscribed.failure)
    assert world.command(client, control.DELETE_DURABLE, "d").code == Code.OK
    world.crash()
    world.run_for(2)
    assert (world.unread(), world.stored_bytes) == ({}, 0)
    assert world.command(client, control.DELETE_DURABLE, "d").code == Code.NOT_SUBSCRIBED
    assert world.resume("u").subscribed.failure is None


def test_a_filter_and_a_recipient_apply_to_the_backlog():
    world = Storing()
    world.make_durable("t", where="n > 1")
    world.client("other", "b").subscribe("t")
    publisher = world.client("p", "b")
    for number in (2, 0, 3, 1):
        world.send(publisher, "t", [b"%d" % number], attributes={"n": number})
    world.send(publisher, "t", [b"private"], attributes={"n": 9}, to="other")
    reader = world.resume("t", where="n > 1")
    assert (reader.payloads, reader.gaps, world.unread()) == ([b"2", b"3"], [], {"d": 0})


def test_what_a_filter_has_passed_over_is_not_unread_after_its_client_leaves():
    world = Storing()
    client = world.client("s", "b")
    client.subscribe("t", durable="d", where="n > 1")
    world.send(world.client("p", "b"), "t", numbered(0, 10), attributes={"n": 0})
    client.close()
    assert world.unread() == {"d": 0}


def test_history_is_given_only_when_it_is_new():
    world = Storing(history=5)
    publisher = world.client("p", "b")
    world.send(publisher, "t", numbered(0, 10))
    assert world.resume("t", history=2).payloads == numbered(8, 10)
    world.send(publisher, "t", numbered(10, 11))
    assert world.resume("t", history=2).payloads == numbered(10, 11)


@pytest.mark.parametrize("pattern", ["t", "#"])
def test_history_that_its_first_client_did_not_take_is_left_for_the_next(pattern):
    world = Storing(history=5)
    world.send(world.client("p", "b"), "t", numbered(0, 10))
    client = world.client("first", "b")
    reader = client.subscribe(pattern, durable="d", history=3, wait=False)
    reader.appetite = 1
    world.run_for(1)
    client.close()
    world.crash()
    assert (reader.payloads, world.resume(pattern).payloads) == (numbered(7, 8), numbered(8, 10))


def test_what_a_filter_has_passed_over_behind_its_history_is_not_unread():
    world = Storing(history=5)
    publisher = world.client("p", "b")
    for number, payload in enumerate(numbered(0, 3)):
        world.send(publisher, "t", [payload], attributes={"n": number})
    assert world.resume("t", history=5, where="n = 1").payloads == numbered(1, 2)
    assert world.unread() == {"d": 0}


def test_expired_messages_of_several_publishers_are_told_once():
    world = Storing()
    world.make_durable("t")
    one, other = world.client("one", "b"), world.client("other", "b")
    for publisher in (one, other, one):
        world.send(publisher, "t", [b"x"], ttl=1)
    world.run_for(2)
    reader = world.resume("t")
    assert (reader.payloads, reader.missed) == ([], 3)
    assert world.resume("t").gaps == []


def test_what_a_dropped_topic_held_for_it_is_counted():
    world = Storing()
    world.make_durable("#")
    publisher = world.client("p", "b")
    world.send(publisher, "t", numbered(0, 7))
    world.drop(publisher, "t")
    world.crash()
    assert world.resume("#").missed == 7
    world.run_for(30)
    assert not world.journal.logs.by_topic
    world.send(publisher, "t", [b"anew"])
    reader = world.resume("#")
    assert (reader.payloads, reader.gaps) == ([b"anew"], [])


def test_a_stalled_one_holds_nobody_back_and_its_backlog_stays_on_disk():
    world = Storing(queue_bytes=1 << 20)
    reader = world.client("s", "b").subscribe("t", durable="d")
    reader.appetite = 0
    payloads, backlog = numbered(0, 200, 100_000), world.brokers["b"].core.subscriptions.backlog
    world.send(world.client("p", "b"), "t", payloads)
    reader.appetite = float("inf")
    held = []
    world.run_until(lambda: held.append(backlog.total) or len(reader.messages) == len(payloads))
    assert max(held) < DURABLE_WINDOW + 2 * READ_SIZE
    assert (reader.payloads, reader.gaps) == (payloads, [])


def test_an_unused_one_expires_and_its_next_client_is_told():
    world = Storing()
    world.make_durable("t", expiry=20)
    world.send(world.client("p", "b"), "t", [b"x"])
    world.run_for(15)
    world.crash()
    world.run_for(7)
    assert (world.unread(), world.stored_bytes) == ({}, 0)
    assert told(world.resume("t")) == [("subscription expired", None)]


def test_one_that_is_in_use_at_a_crash_does_not_expire_by_it():
    world = Storing()
    reader = world.client("s", "b").subscribe("t", durable="d", expiry=10)
    reader.appetite = 0
    world.send(world.client("p", "b"), "t", [b"x"])
    world.run_for(30)
    world.crash(pause=20)
    world.run_for(5)
    assert (reader.gaps, world.unread()) == ([], {"d": 1})


def test_one_that_is_made_anew_stands_though_the_news_of_its_expiry_was_lost():
    world = Storing(grace=2)
    world.make_durable("t", expiry=1)
    world.run_for(3)
    client = world.client("s", "b")
    world.run_until(lambda: client.node.is_connected)
    world.link("b", "s").cut = True
    client.subscribe("t", durable="d", wait=False)
    world.run_for(0.1)
    world.kill(client.host)
    world.run_for(10)
    world.send(world.client("p", "b"), "t", [b"x"])
    world.run_for(10)
    reader = world.resume("t")
    assert (reader.payloads, [gap.count for gap in reader.gaps]) == ([b"x"], [None])


def test_topics_and_history_outlive_a_crash():
    world = Storing()
    client = world.client("p", "b")
    for name in ("kept", "dropped"):
        client.outcome(client.node.create_topic(name, world.now, 3))
        world.send(client, name, numbered(0, 10))
    world.drop(client, "dropped")
    world.crash()
    reader = world.client("s", "b").subscribe("#", history=10)
    world.run_for(1)
    assert reader.payloads == numbered(7, 10)
    assert list(topics_of(world.brokers["b"])) == ["kept"]


def test_a_batch_that_was_written_but_not_confirmed_is_not_taken_twice():
    world = Storing()
    world.make_durable("t")
    publisher = world.client("p", "b")
    publisher.publish("t", [b"x"])
    world.run_until(lambda: world.stored_bytes)
    world.crash()
    assert not publisher.is_flushed
    world.run_until(lambda: publisher.is_flushed)
    assert world.unread() == {"d": 1}


def test_streams_that_nobody_will_resend_are_forgotten():
    world = Storing()
    publisher, mortal = world.client("p", "b"), world.client("m", "b")
    world.send(publisher, "t", [b"x"])
    mortal.outcome(mortal.node.leave_will("t", b"gone", world.now))
    publisher.close()
    world.kill(mortal.host)
    world.run_for(10)
    assert world.journal.logs.by_topic["t"].end == 2
    assert world.disk.storage.load().tables.cursors == {}


def test_a_classic_publisher_is_answered_once_its_message_is_on_disk():
    world = Storing()
    world.make_durable("t")
    world.disk.latency, stored_when_answered = 1.0, []
    world.intercept = lambda sent: PUBLISHED in sent.data and stored_when_answered.append(world.stored_bytes)
    for datagram in (b"\x04\0\0\0\0\0t", b"\x05\0\0\0\0\0hello"):
        world.inject(datagram, ("java", 1), world.broker_hosts["b"].address)
    world.run_for(5)
    assert len(stored_when_answered) == 1 and stored_when_answered[0]
    world.disk.latency = 0.002
    world.crash()
    assert world.resume("t").payloads == [b"hello"]
