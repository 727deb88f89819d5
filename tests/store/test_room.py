"""Room is reserved before a write, and a full store can always be read and emptied."""

import pytest

from pubsub_udp.store.schema import WRITE_AHEAD_LOG
from pubsub_udp.wire.control import DELETE_DURABLE, Code
from tests.broker.storing import numbered

MIB = 1 << 20
RING = [("a", "b"), ("c", "b"), ("c", "a")]


def lowest_free(world):
    """Return a dictionary that keeps the least that each disk has had free after any job."""
    lowest = {}

    def watch(name, disk):
        def run(job, run=disk.run):
            result = run(job)
            lowest[name] = min(lowest.get(name, disk.size), disk.free)
            return result

        disk.run = run

    for name, disk in world.disks.items():
        watch(name, disk)
    return lowest


def fill(world, broker="b", size=100_000, count=100, topic="t"):
    """Publish more than fits, and return the publisher once nothing moves."""
    publisher = world.client(f"p {topic}", broker)
    publisher.publish(topic, numbered(0, count, size))
    world.run_for(12)
    assert not publisher.is_flushed
    return publisher


def drain(world, publisher, count=100, size=100_000):
    reader = world.client("s", "b").subscribe("t", durable="d")
    world.run_until(lambda: publisher.is_flushed and len(reader.messages) == count, 200)
    assert (reader.payloads, reader.gaps) == (numbered(0, count, size), [])


@pytest.mark.parametrize(("size", "count"), [(1000, 8000), (9000, 1000), (100_000, 100), (1_500_000, 6)])
def test_a_lone_store_stops_at_its_reserve_and_reading_makes_room(make_world, size, count):
    world = make_world()
    lowest = lowest_free(world)
    world.make_durable("t")
    publisher = fill(world, size=size, count=count)
    assert "nearly full" in publisher.node.unavailability.reason(world.now)
    assert "nearly full" in world.status("b")["store"]["problem"]
    drain(world, publisher, count, size)
    assert lowest["b"] > 0.9 * world.disk.reserve


def test_a_message_that_can_never_fit_does_not_stop_smaller_ones(make_world):
    world = make_world()
    world.make_durable("#")
    fill(world, size=5 * MIB, count=1)
    world.send(world.client("small", "b"), "other", [b"x"])
    assert world.unread() == {"d": 1}


@pytest.mark.parametrize("size", [8 * MIB, 1024 * MIB])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_disk_that_another_program_has_filled_can_be_read_and_emptied(make_world, restarts, size):
    world = make_world(size=size)
    world.make_durable("t")
    world.make_durable("t", durable="e")
    world.send(world.client("p", "b"), "t", numbered(0, 2000, 1000))
    if restarts:
        world.stop_broker("b")
    world.disk.leave_free(0)
    lowest = lowest_free(world)
    if restarts:
        world.start_broker("b")
    assert world.resume("t").payloads == numbered(0, 2000, 1000)
    assert world.command(world.client("admin", "b"), DELETE_DURABLE, "e").code == Code.OK
    world.run_for(2)
    assert min(lowest["b"], world.disk.lowest_free) >= 0 and world.disk.free > MIB


def test_batches_that_were_taken_before_the_disk_filled_do_not_block_the_deleting(make_world):
    world = make_world()
    world.make_durable("old")
    world.make_durable("t", durable="kept")
    publisher = world.client("p", "b")
    world.send(publisher, "old", numbered(0, 10, 100_000))
    world.send(publisher, "old", numbered(0, 10, 100_000))
    world.run_for(1)
    start_job, world.broker_hosts["b"].after_poll = world.broker_hosts["b"].after_poll, lambda: None
    publisher.publish("t", [bytes(1_000_000)])
    world.run_for(0.2)
    world.disk.leave_free(0)
    lowest, world.broker_hosts["b"].after_poll = lowest_free(world), start_job
    world.run_for(1)
    assert world.status("b")["store"]["problem"] == "the disk is full"
    assert len(world.resume("old").payloads) == 20
    world.run_until(lambda: world.journal.storage.problem is None, 5)
    assert lowest["b"] >= 0 and len(world.resume("t", durable="kept").payloads) == 1


def test_new_topics_and_subscriptions_take_only_half_of_the_reserve(make_world):
    world = make_world()
    world.disk.leave_free(world.disk.reserve // 4)
    world.run_for(2)
    world.disk.leave_free(world.disk.reserve // 4)
    world.run_for(1)
    client = world.client("c", "b")
    creation = client.node.create_topic("new", world.now, None)
    durable = client.subscribe("#", durable="new", wait=False)
    world.run_for(4)
    assert creation.outcome is None and not durable.is_answered
    assert "nearly full" in client.node.unavailability.reason(world.now)
    world.disk.taken = 0
    world.run_until(lambda: creation.outcome and durable.is_answered, 5)


def routed(make_world, routing="advertise"):
    world = make_world([("a", "b"), ("c", "b")], routing=routing)
    for name in "ac":
        world.disks[name].size *= 100
    world.settle()
    return world


@pytest.mark.parametrize("routing", ["advertise", "flood", "rendezvous"])
def test_a_peers_messages_stop_at_the_reserve_and_come_once_there_is_room(make_world, routing):
    world = routed(make_world, routing)
    lowest = lowest_free(world)
    world.make_durable("t")
    beyond = world.client("beyond", "c").subscribe("t", "other")
    publisher = fill(world, "a")
    world.send(world.client("q", "a"), "other", [b"passes through"])
    drain(world, publisher)
    assert lowest["b"] > 0.9 * world.disk.reserve
    assert [each.payload for each in beyond.messages if each.topic == "t"] == numbered(0, 100, 100_000)


def test_a_peers_messages_that_wait_for_room_outlast_a_change_of_the_network(make_world):
    world = routed(make_world)
    world.make_durable("t")
    publisher = fill(world, "a")
    world.stop_broker("c")
    drain(world, publisher)


def test_the_topics_of_a_peer_are_logged_once_there_is_room(make_world):
    world = routed(make_world)
    for _ in range(2):  # the second time takes what the ballast has left
        world.disk.leave_free(0)
        world.run_for(1)
    client = world.client("c", "a")
    assert client.outcome(client.node.create_topic("new", world.now, 7)).code == Code.OK
    assert "new" not in world.journal.logs.by_topic
    world.disk.taken = 0
    world.run_for(2)
    assert world.journal.logs.by_topic["new"].head.history == 7


def ring(make_world, **sizes):
    world = make_world(RING, routing="ring")
    for name, size in sizes.items():
        world.disks[name].size = size
    world.settle()
    world.make_durable("t")
    return world


@pytest.mark.parametrize("cure", ["read", "delete"])
def test_a_ring_whose_disks_fill_together_stays_whole_and_can_be_emptied(make_world, cure):
    world = ring(make_world)
    lowest, epoch = lowest_free(world), world.status("b")["ring"]["epoch"]
    publisher = fill(world)
    assert "nearly full" in publisher.node.unavailability.reason(world.now)
    if cure == "read":
        drain(world, publisher)
    else:
        assert world.command(world.client("admin", "b"), DELETE_DURABLE, "d").code == Code.OK
        world.run_until(lambda: publisher.is_flushed)
    assert world.status("b")["ring"]["epoch"] == epoch
    assert min(lowest.values()) > 0.9 * world.disk.reserve


def test_a_full_ring_can_be_read_after_a_member_has_died(make_world):
    world = ring(make_world)
    publisher = fill(world)
    world.kill_broker("a")
    drain(world, publisher)


@pytest.mark.parametrize(("size", "cure"), [(10_000, "read"), (100_000, "delete")])
def test_a_backlog_whose_majority_needs_a_copy_on_a_full_disk_can_be_emptied(make_world, size, cure):
    world = make_world([*RING, ("d", "a")], routing="ring", copies=2)
    world.settle()
    owner, backup = (each.name for each in world.brokers["a"].cluster.epoch_state.placement.replicas("t"))
    client = world.client("admin", owner)
    client.outcome(client.unsubscribe(client.subscribe("t", durable="d")))
    for _ in range(20):
        world.send(client, "t", [bytes(size)])
    for disk in world.disks.values():
        disk.leave_free(disk.reserve // 3 if cure == "read" else 0)
    world.run_for(2)
    world.kill_broker(backup)
    world.run_for(5)
    if cure == "read":
        reader = client.subscribe("t", durable="d")
        world.run_until(lambda: len(reader.messages) == 20)
    else:
        assert world.command(client, DELETE_DURABLE, "d").code == Code.OK
        world.run_until(lambda: not world.status(owner)["store"]["bytes"])


def test_a_member_with_a_small_disk_steps_out_and_stays_out_until_its_share_fits(make_world):
    world = ring(make_world, b=200 * MIB, c=200 * MIB)
    lowest, publisher = lowest_free(world), world.client("p", "b")
    world.send(publisher, "t", numbered(0, 100, 100_000))
    epoch = world.status("b")["ring"]["epoch"]
    world.run_for(60)
    assert [world.status("b")["ring"][key] for key in ("members", "epoch")] == [["b", "c"], epoch]
    assert "lacks" in world.status("a")["ring"]["problem"] and len(world.warnings("stays out")) == 1
    world.kill_broker("a")
    world.start_broker("a")
    world.run_for(10)
    assert world.status("b")["ring"]["epoch"] == epoch
    drain(world, publisher)
    world.settle()
    assert lowest["a"] > 0.9 * world.disks["a"].reserve


def test_a_broker_that_started_on_a_full_disk_starts_again_after_a_crash(make_world):
    world = make_world()
    world.make_durable("t")
    world.send(world.client("p", "b"), "t", [b"kept"])
    world.stop_broker("b")
    for _ in range(2):
        world.disk.leave_free(0)
        world.start_broker("b")
        world.run_for(1)
        world.kill_broker("b")
    world.start_broker("b")
    assert world.resume("t").payloads == [b"kept"] and world.disk.lowest_free >= 0


def test_the_logs_room_is_never_given_up_between_a_stop_and_a_start_on_a_full_disk(make_world):
    """Another program would take it at once."""
    world = make_world()
    world.make_durable("t")
    world.send(world.client("p", "b"), "t", [b"kept"])
    world.disk.leave_free(0)
    world.run_for(2)
    world.disk.leave_free(0)
    log = (world.disk.folder / WRITE_AHEAD_LOG).stat().st_ino
    world.kill_broker("b", has_crashed=False)
    assert (world.disk.folder / "ballast").stat().st_ino == log
    world.disk.leave_free(0)
    world.start_broker("b")
    assert (world.disk.folder / WRITE_AHEAD_LOG).stat().st_ino == log
    assert world.resume("t").payloads == [b"kept"] and world.disk.lowest_free >= 0
