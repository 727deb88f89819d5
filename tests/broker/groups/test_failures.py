"""A group loses nothing in silence and does not stall, whatever its members and homes do."""

import pytest

from pubsub_udp.broker.groups.names import group_id
from pubsub_udp.broker.membership import MEMBER_WINDOW
from pubsub_udp.client.requests import Members
from pubsub_udp.matching.filters import EVERYTHING
from pubsub_udp.sim.faults import Faults
from pubsub_udp.wire.control import Code, Join, Subscribe
from tests.broker.groups.pools import Pool


def ask(client, join):
    def make(request, now):
        return join._replace(request=request)

    return client.outcome(client.node.requests.submit(make, Members.ALL, 0))


def failing_on(payload):
    def finish(message):
        (message.nak if message.payload == payload else message.ack)()
        return message.payload != payload

    return finish


@pytest.mark.parametrize(
    "change",
    [{"where": "(("}, {"patterns": []}, {"patterns": ["a/#/b"]}, {"patterns": ["u"]}, {"durable": "d"}],
)
def test_a_join_that_is_repeated_with_other_words_is_refused_and_changes_nothing(change):
    pool = Pool("store")
    worker = pool.worker()
    assert ask(worker.client, Join(Subscribe(0, 1, ["t/#"])._replace(**change), "g")).code == Code.INVALID
    pool.send(3)
    pool.finish()


def test_a_plain_groups_own_name_cannot_be_asked_for_as_a_durable_one():
    pool = Pool("store")
    name = group_id(None, Join(Subscribe(0, 1, ["t/#"]), "g"), EVERYTHING)
    assert "gives to a group" in str(pool.worker(pattern="other", durable=name).subscribed.failure)
    assert "is a group's" in str(pool.client("s", "a").subscribe("other", durable=name).subscribed.failure)
    pool.worker()
    pool.send(3)
    pool.finish()


@pytest.mark.parametrize("victim", ["a", "c"])
def test_the_death_of_either_of_two_homes_that_are_merging_gives_a_gap(victim):
    pool = Pool("routed")
    pool.partition("a", "b")
    pool.run_for(10)
    workers = {name: pool.worker(0.2, at=name) for name in "ac"}
    pool.publisher = pool.client("another", "b")
    pool.partition("a", "b", cut=False)
    pool.settle()
    pool.run_for(1)
    pool.send(100)
    pool.kill_broker(victim, closes_port=True)
    workers.pop(victim).kill()
    pool.run_for(10)
    (survivor,) = workers.values()
    assert survivor.gaps


def test_a_plain_group_waits_for_a_member_that_is_cut_off_while_the_other_restarts():
    pool = Pool("routed stores")
    near, _ = (pool.worker(1, at=name, ack="manual") for name in "ab")
    pool.send(50)
    pool.partition("a", "b")
    pool.run_for(10)
    near.leave()
    pool.worker(at="a", ack="manual")
    pool.finish()


@pytest.mark.parametrize("has_taken", [True, False])
def test_a_plain_group_waits_when_its_only_member_ends_with_an_error(has_taken):
    pool = Pool()
    worker = pool.worker(10)
    pool.send(5 * has_taken)
    pool.run_for(0.1)
    worker.client.node.close(pool.now, failed=True)
    pool.run_for(1)
    pool.send(5)
    pool.worker()
    pool.finish()


def test_a_gap_whose_member_dies_is_kept_for_the_next():
    pool = Pool("store", durable_expiry=30, grace=5)
    pool.worker(durable="d").leave()
    pool.send(10)
    pool.run_for(31)
    worker = pool.worker(durable="d", wait=False)
    pool.run_until(lambda: pool.status("a")["durable"])
    worker.kill()
    pool.run_until(lambda: "groups" not in pool.status("a"))
    successor = pool.worker(durable="d")
    pool.run_for(1)
    assert not worker.gaps and successor.gaps


def test_a_dead_letter_waits_for_room_in_the_publishers_window():
    def work():
        own_work()
        while pool.now < until and worker.client.node.publisher.publish(
            "dead", bytes(1 << 20), None, pool.now
        ):
            pass

    pool = Pool(faults=Faults(delay=0.02))
    worker = pool.worker(ack="manual", dead_letter="dead", max_deliveries=1, ack_timeout=2)
    dead = pool.client("s", "a").subscribe("dead", where="dead_letter_deliveries = 1")
    worker.finish, own_work, until = failing_on(b"0"), worker.client.host.before_poll, pool.now + 0.2
    worker.client.host.before_poll = work
    pool.send(1)
    pool.run_for(5)
    pool.send(3)
    pool.run_for(1)
    assert pool.done == [1, 2, 3] and dead.payloads == [b"0"]


def test_a_failing_message_does_not_hold_its_whole_batch_against_the_limit():
    pool = Pool("store", queue_bytes=200_000)
    pool.worker(ack="manual", durable="d").finish = failing_on(b"bad")
    for _ in range(10):
        pool.publisher.publish("t/0", [b"bad"])
        pool.send(200)
        pool.run_for(1)
    pool.finish(within=5)
    assert pool.status("a")["groups"][0]["pending"] == 10


def test_many_good_messages_on_their_last_try_soon_go_in_batches_again():
    def commit():
        for message in worker.taken[len(worker.done) :]:
            message.ack()
            worker.done.append(message)
        pool.wake(worker.client.host)
        pool.at(pool.now + 0.2, commit)

    pool, options = (
        Pool("store"),
        {"ack": "manual", "durable": "d", "dead_letter": "dead", "max_deliveries": 2},
    )
    first = pool.worker(**options)
    first.finish = lambda message: False
    pool.send(600, topics=20)
    pool.run_for(1)
    first.kill()
    pool.run_for(4)
    worker = pool.worker(**options)
    worker.finish = lambda message: False
    commit()
    pool.finish(within=3)
    assert {each.deliveries for each in worker.done} == {2}


def test_what_a_member_held_goes_on_soon_after_its_broker_dies_between_two_polls():
    pool = Pool("routed")
    pool.worker(0.01, at="a")
    far = pool.worker(0.01, at="b", ack="manual")
    far.finish = lambda message: False
    pool.publisher = pool.client("near", "a")
    pool.partition("b", "a")
    pool.send(10)
    pool.kill_broker("b")
    pool.finish(within=8)


def test_two_groups_of_one_name_that_differ_only_in_being_durable_are_logged():
    pool = Pool("store")
    pool.worker(durable="d")
    pool.worker()
    assert any("there are two groups 'g'" in line for line in pool.log.lines)


def test_a_group_that_is_full_of_failing_messages_says_so():
    pool = Pool("store", queue_bytes=2000)
    pool.worker(ack="manual", durable="d").finish = failing_on(b"bad")
    pool.publisher.publish("t/0", [b"bad"] * 10)
    pool.run_for(2)
    assert any("give it a dead_letter topic" in line for line in pool.log.lines)


def test_durable_groups_of_one_name_with_other_patterns_stay_apart_after_a_cut():
    pool = Pool("routed stores")
    pool.partition("a", "b")
    pool.run_for(10)
    workers = [
        pool.worker(durable="d", at=at, pattern=pattern) for at, pattern in (("a", "t/0"), ("c", "t/1"))
    ]
    pool.partition("a", "b", cut=False)
    pool.settle()
    pool.run_for(10)
    pool.send(20, topics=2)
    pool.finish()
    assert [len(each.done) for each in workers] == [10, 10]


@pytest.mark.parametrize("durable", [None, "d"])
def test_what_a_topics_other_owner_gave_out_is_no_gap_when_the_topic_returns(durable):
    pool = Pool("ring")
    pool.worker(durable=durable)
    pool.send(12, topics=12)
    pool.kill_broker("b", closes_port=True)
    pool.settle()
    pool.send(12, topics=12)
    pool.start_broker("b")  # Its topics go back from the heirs, which have seen their streams.
    pool.settle()
    pool.send(12, topics=12)
    pool.finish()
    pool.kill_broker("b", closes_port=True)
    pool.settle()
    pool.send(12, topics=12)
    pool.finish()
    assert not pool.gaps


@pytest.mark.parametrize("shape", ["alone", "routed"])
@pytest.mark.parametrize("at", [0, -1])
def test_a_member_on_a_slow_link_is_sent_a_window_at_a_time(shape, at):
    pool = Pool(shape)
    broker = pool.names[at]
    worker = pool.worker(at=broker, max_unacked=10_000)
    pool.send(2000)  # Quick work on these makes its client ask for many at once.
    pool.finish()
    pool.link(broker, "w0").faults = Faults(bandwidth=2e6)
    pool.publisher.publish("t/0", [bytes(100_000)] * 80)
    sizes = []

    def is_done():
        queues = pool.brokers[broker].core.subscriptions.backlog.subscriptions
        sizes.extend(each.queued_bytes for each in queues if each.is_member)
        return len(worker.done) == 2080

    pool.run_until(is_done)
    assert MEMBER_WINDOW <= max(sizes) < 2.5 * MEMBER_WINDOW and not pool.gaps
