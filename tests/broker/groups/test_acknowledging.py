"""With manual acknowledgement a message comes again until it is acknowledged, or has failed too often."""

import pickle

import pytest

from pubsub_udp.client.message import Message
from pubsub_udp.errors import InvalidArgument, Unconfirmed
from pubsub_udp.sim.faults import Faults
from tests.broker.groups.pools import Pool, numbers

in_each_cluster = pytest.mark.parametrize("shape", ["alone", "routed", "ring"])


def hoarder(pool, **options):
    """Return a worker that takes messages and leaves them to the test."""
    worker = pool.worker(**{"ack": "manual", **options})
    worker.finish = lambda message: False
    return worker


def reject(message):
    message.nak()
    return False


@pytest.mark.parametrize("group", [None, "g"])
def test_no_more_than_the_limit_is_outstanding_and_any_order_makes_room(group):
    pool = Pool()
    worker = hoarder(pool, group=group, max_unacked=10)
    pool.send(30)
    pool.run_for(1)
    assert numbers(worker.taken) == list(range(10))
    for position in (7, 2, 7):
        worker.taken[position].ack()
    pool.run_for(1)
    assert numbers(worker.taken) == list(range(12))


@in_each_cluster
def test_a_message_comes_again_after_its_time_out_with_the_same_id_and_time(shape):
    pool = Pool(shape)
    worker = hoarder(pool, ack_timeout=2)
    pool.send(2)
    pool.run_for(1)
    worker.taken[1].ack()
    pool.run_for(4.2)
    assert [(int(each.payload), each.deliveries) for each in worker.taken] == [(0, 1), (1, 1), (0, 2), (0, 3)]
    assert worker.taken[3].id == worker.taken[0].id != worker.taken[1].id
    assert worker.taken[3].time == pytest.approx(worker.taken[0].time, abs=0.01)


def test_a_late_acknowledgement_counts():
    pool = Pool()
    worker = pool.worker(3, ack="manual", ack_timeout=1)
    pool.send(2)
    pool.run_for(30)
    assert numbers(worker.taken) == [0, 1]


def test_time_in_the_inbox_does_not_use_up_the_time_out():
    pool = Pool()
    worker = pool.worker(1.5, ack="manual", ack_timeout=2)
    pool.send(20)
    pool.finish()
    assert [each.deliveries for each in worker.taken] == [1] * 20


def test_a_message_that_is_soon_acknowledged_costs_one_request():
    pool = Pool(faults=Faults(delay=0.05))
    worker = pool.worker(0.005, ack="manual")
    pool.send(20)
    pool.finish()
    requests = []
    worker.client.node.pool.first.connection.outbound.on_record_acked = lambda record, now: requests.append(
        record
    )
    for _ in range(10):
        pool.send(1)
        pool.run_for(2)
    assert len(requests) == 10


def test_a_stuck_application_loses_its_inbox_to_the_others():
    pool = Pool()
    stuck, other = pool.worker(0.001, ack_timeout=2), pool.worker(0.001, ack_timeout=2)
    pool.send(200)
    pool.finish()
    stuck.seconds_each = 1000
    pool.send(200)
    pool.finish(within=5)
    assert sum(each.deliveries > 1 for each in other.done) == 1


def test_a_message_that_is_always_rejected_comes_ever_more_slowly():
    pool = Pool()
    worker = pool.worker(ack="manual")
    worker.finish = reject
    pool.send(1)
    pool.run_for(0.1)
    assert len(worker.taken) == 2
    pool.run_for(120)
    assert [each.deliveries for each in worker.taken] == list(range(1, len(worker.taken) + 1))
    assert 10 <= len(worker.taken) <= 14


def test_with_order_a_rejected_message_holds_back_only_its_topic():
    pool = Pool()
    worker = pool.worker(ack="manual", order="topic", max_unacked=1)
    worker.finish = lambda message: reject(message) if message.payload == b"0" else message.ack() is None
    pool.send(10, topics=2)
    pool.run_for(5)
    assert numbers(worker.done) == [1, 3, 5, 7, 9]


@in_each_cluster
def test_a_message_that_keeps_failing_goes_to_the_dead_letter_topic_with_its_origin(shape):
    pool = Pool(shape)
    failed = pool.client("s", "a").subscribe("failed")
    for _ in range(2):
        worker = pool.worker(ack="manual", dead_letter="failed", max_deliveries=3)
        worker.finish = lambda message: reject(message) if message.payload == b"4" else message.ack() is None
    pool.send(10, attributes={"unit": "K"})
    pool.run_for(40)
    tries = [each for worker in pool.workers for each in worker.taken if each.payload == b"4"]
    assert sorted(each.deliveries for each in tries) == [1, 2, 3] and pool.done == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    (letter,) = failed.messages
    assert letter.payload == b"4" and letter.attributes == {
        "unit": "K",
        "dead_letter_topic": "t/0",
        "dead_letter_publisher": "p",
        "dead_letter_id": tries[0].id,
        "dead_letter_deliveries": 3,
    }


@pytest.mark.parametrize("group", [None, "g"])
def test_a_message_that_kills_each_worker_is_set_aside_and_none_that_came_with_it(group):
    def start():
        worker = pool.worker(
            ack="manual", durable="d", group=group, dead_letter="failed", max_deliveries=3, wait=False
        )
        worker.finish = lambda message: crash(worker) if message.payload == b"50" else message.ack() is None

    def crash(worker):
        worker.kill()
        pool.at(pool.now + 0.1, start)
        return False

    pool = Pool("store")
    failed = pool.client("s", "a").subscribe("failed")
    start()
    pool.run_for(1)
    pool.send(100)
    pool.run_for(40)
    assert failed.payloads == [b"50"] and set(pool.done) == set(range(100)) - {50} and len(pool.workers) == 4


def test_a_dead_letter_that_the_broker_refuses_fails_the_subscription_and_stays_unacknowledged():
    pool = Pool("store", strict_topics=True)
    pool.publisher.outcome(pool.publisher.node.create_topic("t/0", pool.now))
    worker = pool.worker(ack="manual", durable="d", dead_letter="failed", max_deliveries=1)
    worker.finish = reject
    pool.send(1)
    pool.run_for(2)
    assert isinstance(worker.subscribed.failure, Unconfirmed) and "'failed'" in str(worker.subscribed.failure)
    assert pool.status("a")["durable"][0]["unread"] == 1


def test_a_crash_of_the_broker_repeats_from_the_oldest_unacknowledged_message():
    pool = Pool("store")
    worker = hoarder(pool, durable="d", group=None)
    pool.send(10)
    pool.run_for(1)
    for message in worker.taken[:4] + worker.taken[5:]:
        message.ack()
    pool.run_for(1)
    pool.kill_broker("a", closes_port=True)
    pool.start_broker("a")
    pool.run_for(5)
    assert numbers(worker.taken[10:]) == [4, 5, 6, 7, 8, 9]


def test_a_new_client_takes_over_a_durable_subscription_without_a_group_with_its_addressed_messages():
    pool = Pool("store")
    old = hoarder(pool, durable="d", group=None)
    pool.send(3)
    pool.run_for(1)
    new = pool.worker(ack="manual", durable="d", group=None)
    pool.send(1, to="w1")
    pool.finish()
    assert [each.deliveries for each in new.done] == [2, 2, 2, 1] and "in use by 'w1'" in str(
        old.subscribed.failure
    )


def test_a_message_cannot_be_addressed_to_a_member_of_a_group():
    pool = Pool()
    pool.worker()
    pool.send(1, to="w0")
    with pytest.raises(Unconfirmed, match="no client named 'w0' is subscribed"):
        pool.publisher.node.publisher.reached(pool.publisher.node.publisher.mark())


def test_a_message_shows_and_pickles_as_a_plain_one_which_cannot_be_acknowledged():
    pool = Pool()
    worker = hoarder(pool)
    pool.send(1)
    pool.run_for(1)
    copy = pickle.loads(pickle.dumps(worker.taken[0]))
    assert type(copy) is Message and repr(copy) == repr(worker.taken[0]) and copy.id == worker.taken[0].id
    with pytest.raises(InvalidArgument, match="ack='manual'"):
        copy.ack()
