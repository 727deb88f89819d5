"""Each message goes to one member, and what a member cannot finish goes to the others."""

import pytest

from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.client.inbox import Inbox
from pubsub_udp.errors import NotPermitted, Refused
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.workers import Worker
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Capability
from tests.broker.groups.pools import Pool, everywhere, numbers, with_a_log


@everywhere
def test_each_message_goes_to_one_member_and_all_share_the_work(shape):
    pool = Pool(shape)
    workers = [pool.worker(0.01) for _ in range(3)]
    other_group, plain = pool.worker(group="other"), pool.client("s", "a").subscribe("t/#")
    pool.workers.remove(other_group)
    pool.send(600, topics=4)
    pool.finish()
    assert (
        pool.done == sorted(numbers(other_group.done)) == sorted(numbers(plain.messages)) == list(range(600))
    )
    assert all(150 < len(each.done) < 250 for each in workers) and not pool.gaps
    assert {each.deliveries for worker in workers for each in worker.done} == {1}
    assert {each.id for worker in workers for each in worker.done} == {each.id for each in plain.messages}


@pytest.mark.parametrize("shape", ["alone", "routed", "ring"])
def test_members_that_join_at_the_same_moment_get_nothing_twice(shape):
    pool = Pool(shape)
    workers = [pool.worker(0.01, wait=False) for _ in range(3)]
    pool.run_until(lambda: all(each.is_answered for each in workers))
    pool.send(300)
    pool.finish()
    pool.run_for(10)
    assert pool.done == list(range(300)) and all(each.done for each in workers)
    assert sum("groups" in pool.status(name) for name in pool.names) == (3 if shape == "ring" else 1)


@pytest.mark.parametrize("shape", ["alone", "routed", "ring"])
@pytest.mark.parametrize("ack", ["auto", "manual"])
def test_a_busy_member_gets_less_and_holds_nothing_up(shape, ack):
    pool = Pool(shape)
    slow, quick, start = pool.worker(1.0, ack=ack), pool.worker(0.005, ack=ack), pool.now
    pool.send(400)
    pool.run_until(lambda: len(slow.done) + len(quick.done) == 400)
    assert len(slow.done) <= 4 and pool.now - start < 4.5


def test_a_quick_member_on_a_long_link_is_not_held_to_a_message_for_each_round_trip():
    pool = Pool(faults=Faults(delay=0.15))
    worker = pool.worker(0.001, ack="manual")
    pool.send(3000)
    start = pool.now
    pool.run_until(lambda: len(worker.done) == 3000)
    assert pool.now - start < 7


@everywhere
@pytest.mark.parametrize("victim", [0, 1])
def test_what_a_dead_member_held_goes_to_the_others(shape, victim):
    pool = Pool(shape)
    workers = [pool.worker(0.01, ack="manual") for _ in range(2)]
    workers[victim].finish = lambda message: False
    pool.send(200)
    pool.run_for(0.5)
    workers[victim].kill()
    held, start = {each.id for each in workers[victim].taken}, pool.now
    pool.finish()
    assert held and pool.now - start < 10 and pool.done == list(range(200)) and not pool.gaps
    assert {each.deliveries for each in workers[1 - victim].done if each.id in held} == {2}


@everywhere
def test_a_member_that_leaves_gives_back_what_it_has_not_taken_as_untried(shape):
    pool = Pool(shape)
    staying, leaving = pool.worker(0.002), pool.worker(0.002)
    pool.send(500)
    pool.run_for(0.2)
    leaving.leave()
    pool.finish()
    again = [each for each in staying.done if each.deliveries > 1]
    assert numbers(again) == numbers(leaving.taken[-1:]) and pool.done == list(range(500))


def test_a_plain_group_waits_for_a_lone_member_that_restarts_under_its_name():
    pool = Pool()
    first = pool.worker(10, name="w")
    pool.send(5)
    first.kill()
    pool.worker(name="w")
    pool.finish()


@everywhere
def test_a_plain_group_ends_with_its_last_member_and_leaves_nothing(shape):
    pool = Pool(shape)
    for worker in [pool.worker(), pool.worker()]:
        worker.leave()
    pool.run_for(2)
    for name in pool.names:
        status = pool.status(name)
        assert not (status.get("groups") or status.get("durable") or status["subscriptions"])
        assert {row["client"] for row in status["routes"]} <= {"p"}
    pool.send(3)
    late = pool.worker()
    pool.run_for(1)
    assert not late.taken and not late.gaps


@with_a_log
def test_a_durable_group_keeps_its_place_without_members_and_is_found_from_any_broker(shape):
    pool = Pool(shape)
    first = pool.worker(durable="d")
    pool.send(10)
    pool.finish()
    first.leave()
    pool.send(20)
    pool.kill_broker("a")
    pool.run_for(1)
    pool.start_broker("a")
    pool.settle()
    pool.worker(durable="d")
    pool.finish()
    assert pool.done == list(range(30))
    assert [row["unread"] for row in pool.status("a")["durable"]] == [0]


@with_a_log
@pytest.mark.parametrize("durable", [None, "d"])
@pytest.mark.parametrize("victim", ["first", "last"])
def test_killing_a_broker_with_a_log_loses_nothing(shape, durable, victim):
    pool = Pool(shape)
    for _ in range(3):
        pool.worker(0.05, durable=durable, ack="manual")
    pool.send(300, topics=6)
    pool.run_for(1)
    name = pool.names[0 if victim == "first" else -1]
    pool.kill_broker(name, closes_port=True)
    pool.run_for(3)
    pool.start_broker(name)
    pool.send(50, topics=6)
    pool.finish()
    assert len(pool.done) < 420 and (shape == "routed stores" or not pool.gaps)


def test_when_a_home_without_a_store_dies_another_broker_takes_over_and_reports_a_gap():
    pool = Pool("routed")
    pool.worker(at="a")
    worker = pool.worker(at="b")
    pool.kill_broker("a", closes_port=True)
    pool.run_for(1)
    pool.send(20)
    pool.finish()
    assert [gap.count for gap in worker.gaps][:1] == [None]


def test_a_member_gets_a_gap_when_another_client_has_quickly_made_a_new_home():
    pool = Pool("routed")
    pool.worker(at="a")
    worker = pool.worker(at="b")
    pool.kill_broker("a", closes_port=True)
    pool.run_for(1.2)
    pool.worker(at="c")
    pool.run_for(5)
    assert [gap.count for gap in worker.gaps] == [None]


def test_the_successor_of_dead_members_may_choose_another_order_and_gets_their_messages():
    pool = Pool()
    first = pool.worker(10)
    pool.send(5)
    first.kill()
    pool.run_for(5)
    pool.worker(order="topic")
    pool.finish()


@pytest.mark.parametrize(("shape", "durable"), [("routed", None), ("routed stores", "d")])
def test_two_homes_from_the_sides_of_a_cut_become_one(shape, durable):
    pool = Pool(shape)
    pool.partition("a", "b")
    pool.run_for(10)
    workers = [pool.worker(0.01, durable=durable, at=name) for name in "ac"]
    pool.send(50)
    pool.partition("a", "b", cut=False)
    pool.settle()
    pool.finish()
    pool.run_for(10)
    assert (
        sum(bool(pool.status(name).get("groups") or pool.status(name).get("durable")) for name in "ac") == 1
    )
    pool.send(100)
    pool.finish()
    assert [each for each in pool.done if each >= 50] == list(range(50, 150))
    assert all(max(numbers(each.done)) >= 50 for each in workers)


@pytest.mark.parametrize("shape", ["alone", "routed", "ring"])
def test_order_by_topic_holds_across_members_and_a_death(shape):
    pool, finished = Pool(shape), []
    workers = [pool.worker(seconds, order="topic") for seconds in (0.003, 0.01, 0.02)]
    for worker in workers:
        worker.finish = lambda message: finished.append(message) is None
    for round_ in range(10):
        pool.send(60, topics=6)
        pool.run_for(0.1)
        if round_ == 5:
            workers[1].kill()
    pool.finish()
    for topic in {each.topic for each in finished}:
        first_times = list(dict.fromkeys(each.index for each in finished if each.topic == topic))
        assert first_times == list(range(1, 101))
    assert all(each.done for each in workers)


def test_a_filter_and_the_share_prefix_make_the_same_group():
    pool = Pool()
    pool.worker(0.01, where="n = 1")
    pool.worker(0.01, pattern="$share/g/t/#", group=None, where="n = 1")
    pool.send(50, attributes={"n": 1})
    pool.publisher.publish("t/0", [b"-1"], attributes={"n": 2})
    pool.finish()
    assert pool.done == list(range(50)) and all(each.done for each in pool.workers)


def test_what_overflows_while_no_member_can_take_it_is_one_members_gap():
    pool = Pool(queue_bytes=20_000, overflow="drop")
    workers = [pool.worker(20) for _ in range(2)]
    for _ in range(100):
        pool.send(1)
    for worker in workers:
        worker.seconds_each = 0
    pool.run_for(25)
    assert {gap.reason for gap in pool.gaps} == {"overflow"}
    assert len(pool.done) + sum(gap.count for gap in pool.gaps) == 100


def test_messages_that_expire_are_gaps_and_do_not_come_again():
    pool = Pool()
    worker = pool.worker(0.4, ack="manual", ack_timeout=2)
    pool.send(10, ttl=1)
    pool.run_for(10)
    assert len(worker.done) == 3 and sum(gap.count for gap in worker.gaps) == 7
    assert pool.status("a")["groups"][0]["members"] == [{"client": "w0", "unacked": 0}]


@pytest.mark.parametrize("shape", ["store", "routed stores", "ring"])
def test_a_member_that_disagrees_with_its_group_is_refused_with_the_reason(shape):
    pool = Pool(shape)
    pool.worker(durable="d")
    assert "the same --order" in str(
        pool.worker(durable="d", order="topic", at=pool.names[-1]).subscribed.failure
    )
    assert "in use by the group 'g'" in str(pool.worker(durable="d", group="h", at="a").subscribed.failure)
    assert "is for t/#" in str(pool.worker(durable="d", pattern="t/1", at=pool.names[-1]).subscribed.failure)
    assert "in use" in str(pool.client("s", "a").subscribe("t/#", durable="d").subscribed.failure)
    pool.send(5)
    pool.finish()


def test_a_durable_group_that_has_no_members_can_be_deleted_or_read_alone():
    pool = Pool("store")
    for name in ("d", "e"):
        worker = pool.worker(10, durable=name)
        pool.send(2)
        pool.run_for(0.1)
        worker.leave()
    admin = pool.client("admin", "a")
    assert admin.outcome(admin.node.command(control.DELETE_DURABLE, b"e", pool.now)).code == Code.OK
    reader = admin.subscribe("t/#", durable="d")
    pool.run_for(1)
    assert numbers(reader.messages) == [0, 1, 2, 3] and "groups" not in pool.status("a")


def test_rights_are_checked_on_the_pattern_without_its_prefix_and_on_the_dead_letter_topic():
    key = Key(name="k", secret=bytes(32), publish=("t/#",), subscribe=("t/#",))
    pool = Pool(keys=Keyring([key]), secret=key.secret)
    assert pool.worker(pattern="$share/g/t/#", group=None).subscribed.failure is None
    assert isinstance(pool.worker(pattern="$share/g/u", group=None).subscribed.failure, NotPermitted)
    assert "its dead-letter topic" in str(pool.worker(dead_letter="failed").subscribed.failure)


@pytest.mark.parametrize("shape", ["alone", "ring"])
def test_an_older_broker_is_never_asked_to_run_a_group(shape):
    pool = Pool(shape, capabilities={"a": Capability.COMPACT})
    failure = pool.worker(at=pool.names[-1]).subscribed.failure
    assert isinstance(failure, Refused) and "'a' is of an older release, without groups" in str(failure)
    pool.run_for(1)
    assert not any("groups" in pool.status(name) for name in pool.names)


def test_a_ring_with_a_group_keeps_an_older_member_out():
    pool = Pool("ring")
    pool.worker()
    pool.links.append(("d", "a"))
    pool.capabilities["d"] = Capability.COMPACT
    pool.start_broker("d")
    pool.run_for(5)
    assert len(pool.status("a")["ring"]["members"]) == 3
    assert any("which that release lacks" in line for line in pool.log.lines)
    pool.send(20, topics=5)
    pool.finish()


def test_a_group_spans_an_older_broker_between_its_members():
    pool = Pool("routed", capabilities={"b": 0})
    workers = [pool.worker(0.01, at=name) for name in "ac"]
    pool.send(100)
    pool.finish()
    assert pool.done == list(range(100)) and all(each.done for each in workers)


@everywhere
@pytest.mark.parametrize("past", [{"history": 2}, {"since": 60}], ids=["history", "since"])
def test_a_later_member_does_not_bring_the_past_again(shape, past):
    pool = Pool(shape, history=2, keep=3600)
    pool.send(4, topics=2)
    for name in ("w0", "w1"):
        pool.workers.append(Worker(pool, pool.client(name, "a"), "t/#", GroupOptions("g"), **past))
        pool.run_for(1)
        pool.send(8, topics=8)
        pool.finish()
    assert pool.done == list(range(20))


def test_a_client_that_takes_a_shared_pattern_for_a_topic_is_told_to_upgrade():
    pool = Pool()
    client = pool.client("old", "a", capabilities=0)
    request = control.Subscribe(0, 1, ("$share/g/t",), control.Overflow.WAIT)  # as the first release sends it
    subscribed = client.node.subscriber.add(request, None, Inbox(set()), pool.now)
    client.outcome(subscribed.request)
    assert "names a group, which this client cannot join; upgrade it" in str(subscribed.failure)


@pytest.mark.parametrize("stores", [False, True])
def test_members_that_join_a_ring_together_share_all_its_history(stores):
    pool = Pool("ring", history=5, stores=stores)
    pool.send(40, topics=8)
    clients = [pool.client(f"w{number}", name) for number, name in enumerate(pool.names)]
    pool.run_for(1)
    for client in clients:
        pool.workers.append(Worker(pool, client, "t/#", GroupOptions("g"), 0.05, history=5))
    pool.run_for(10)
    assert (len(pool.done), pool.gaps) == (40, [])
