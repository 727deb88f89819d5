import pytest

from pubsub_udp.sim.faults import Faults
from tests.cluster.ring.rings import Ring, numbers


def carries_messages(ring, broker, topics=6):
    reader = ring.client(f"s{ring.now}", broker).subscribe("new/#")
    publisher = ring.client(f"p{ring.now}", broker)
    for number in range(topics):
        ring.send(publisher, f"new/{number}", [b"%d" % number])
    ring.run_until(lambda: len(reader.messages) == topics)
    return sorted(reader.payloads) == numbers(topics) and not reader.gaps


def is_calm(ring, duration=10):
    before = [ring.row(name, "epoch") for name in ring.brokers]
    ring.run_for(duration)
    return before == [ring.row(name, "epoch") for name in ring.brokers]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_small_ring_carries_messages_and_keeps_a_copy_on_every_member(size):
    ring = Ring(size)
    assert carries_messages(ring, "b0")
    assert [len(ring.row(name, "owned") + ring.row(name, "backed_up")) for name in ring.brokers] == [6] * size
    assert is_calm(ring)


@pytest.mark.parametrize("seed", range(3))
def test_brokers_started_at_once_with_one_list_of_peers_form_one_ring(seed):
    ring, names = Ring(0, seed, Faults(delay=0.005, loss=0.05)), ["a", "b", "c", "d"]
    for name in names:
        ring.join(name, *names)
    ring.settle(15)
    assert carries_messages(ring, "c")


@pytest.mark.parametrize("away", [0.1, 5, 30])
def test_the_founder_rejoins_without_being_given_a_peer(away):
    ring = Ring(3, grace=10)
    ring.kill_broker("b0")
    ring.run_for(away)
    ring.join("b0")
    ring.settle(10)
    assert carries_messages(ring, "b0")


@pytest.mark.parametrize("stores", [False, True])
def test_a_ring_of_two_waits_for_its_other_half_and_loses_nothing(stores):
    ring = Ring(2, stores=stores)
    topic, publisher = ring.key_of("b1"), ring.client("p", "b0")
    reader = ring.client("s", "b0").subscribe(topic)
    ring.stream(publisher, topic, 40)
    ring.run_for(1)
    ring.kill_broker("b1")
    ring.run_for(4)
    assert "minority" in ring.row("b0", "problem")
    ring.join("b1", "b0")
    ring.expect(reader, numbers(40))


def test_a_ring_that_has_lost_its_majority_for_good_says_so_and_starts_afresh_after_a_restart():
    ring = Ring(3)
    client = ring.client("s", "b0")
    reader = client.subscribe("t")
    for name in ("b1", "b2"):
        ring.kill_broker(name)
        ring.join(name, "b0")
    ring.run_for(5)
    assert "restart" in ring.row("b0", "problem")
    ring.kill_broker("b0")
    ring.join("b0")
    ring.settle(15)
    ring.run_until(lambda: reader.gaps, 10)
    ring.send(client, "t", [b"again"])
    ring.run_until(lambda: reader.payloads == [b"again"])


@pytest.mark.parametrize(
    "cuts",
    [
        ["01"],
        ["01", "10"],
        ["01", "23"],
        ["01", "12", "20"],
        ["01", "02", "03", "04"],
        ["10", "20", "30", "40"],
    ],
    ids="+".join,
)
def test_lasting_partial_cuts_leave_a_calm_ring_that_works(cuts):
    ring = Ring(5)
    for source, destination in cuts:
        ring.link(f"b{source}", f"b{destination}").cut = True
    ring.run_for(8)
    assert is_calm(ring)
    assert carries_messages(ring, "b4")
    for source, destination in cuts:
        ring.link(f"b{source}", f"b{destination}").cut = False
    ring.settle(10)


@pytest.mark.parametrize("victim", ["b0", "b1", "b2", "b3"])
def test_one_death_makes_one_view_however_the_others_differ_in_noticing_it(victim):
    for wait in (0.1, 0.25, 0.4):
        ring = Ring(4)
        ring.send(ring.client("p", "b0"), "t", [b""])
        ring.run_for(wait)
        epoch = ring.row("b0", "epoch")
        ring.kill_broker(victim)
        ring.settle()
        assert {ring.row(name, "epoch") for name in ring.brokers} == {epoch + 1}


def test_a_broker_that_cannot_reach_a_member_names_it():
    ring = Ring(3)
    ring.partition("b3", "b2")
    ring.join("b3", "b0")
    ring.run_for(3)
    assert "b2" in ring.row("b3", "problem")


@pytest.mark.parametrize(("delay", "loss"), [(0.15, 0.02), (0.4, 0), (0.02, 0.15)])
def test_slow_and_lossy_links_make_a_ring_that_survives_a_death(delay, loss):
    ring = Ring(4, faults=Faults(delay=delay, jitter=delay / 10, loss=loss))
    assert is_calm(ring)
    ring.kill_broker("b1")
    ring.settle(30)
    assert carries_messages(ring, "b0", 3)


def test_a_second_broker_with_a_name_in_use_is_told_and_changes_nothing():
    ring = Ring(3)
    ring.links += [("twin", "b0")]
    ring.start_broker("twin", name="b1")
    assert is_calm(ring)
    assert any("'b1' is in use" in line for line in ring.log.lines)
    assert carries_messages(ring, "b0")


@pytest.mark.parametrize("leaving", [2, 4, 5])
def test_members_that_leave_at_once_all_finish_and_lose_nothing(leaving):
    ring = Ring(5, stores=True)
    client = ring.client("s", "b4")
    client.subscribe("#", durable="d")
    client.close()
    publisher = ring.client("p", "b4")
    for number in range(10):
        ring.send(publisher, f"t/{number}", [b"%d" % number])
    names = list(ring.brokers)[:leaving]
    for name in names:
        ring.brokers[name].stop_accepting()
    ring.run_until(lambda: all(ring.brokers[name].is_drained(ring.now) for name in names), 3)
    for name in names:
        ring.stop_broker(name)
    for name in names if leaving == 5 else ():
        ring.start_broker(name)
    ring.settle(10)
    reader = ring.client("s", "b4").subscribe("#", durable="d")
    ring.run_for(1)
    assert (sorted(reader.payloads), reader.gaps) == (numbers(10), [])


def test_a_member_whose_disk_fails_steps_out_until_it_works_again():
    ring = Ring(3, stores=True)
    topic = ring.key_of("b1")
    reader = ring.client("s", "b1").subscribe(topic, durable="d")
    ring.stream(ring.client("p", "b1"), topic, 40)
    ring.run_for(1)
    ring.disks["b1"].problem = "disk full"
    ring.expect(reader, numbers(40), 4)
    assert ring.row("b0", "members") == ["b0", "b2"]
    assert is_calm(ring)
    ring.disks["b1"].problem = None
    ring.settle(5)


def test_a_publisher_is_told_when_failing_disks_leave_no_majority():
    ring = Ring(2, stores=True)
    topic, publisher = ring.key_of("b0"), ring.client("p", "b0")
    reader = ring.client("s", "b0").subscribe(topic)
    ring.disks["b1"].problem = "disk full"
    publisher.publish(topic, [b"x"])
    ring.run_for(4)
    assert not publisher.is_flushed
    assert "b1" in publisher.node.unavailability.reason(ring.now)
    ring.disks["b1"].problem = None
    ring.run_until(lambda: publisher.is_flushed, 5)
    ring.expect(reader, [b"x"])


@pytest.mark.parametrize("copies", [1, 3])
def test_a_minority_confirms_nothing_and_says_why(copies):
    ring = Ring(5, copies=copies)
    topic = ring.key_of(*["b0", "b1"][:copies])  # most of its copies are in the minority
    publisher, reader = ring.client("p", "b0"), ring.client("s", "b4").subscribe(topic)
    ring.send(publisher, topic, [b"before"])
    ring.isolate("b0", "b1", "p")
    publisher.publish(topic, [b"during"])
    ring.run_for(6)
    assert not publisher.is_flushed
    assert "minority" in publisher.node.unavailability.reason(ring.now)
    assert "minority" in ring.row("b1", "problem")
    ring.isolate("b0", "b1", "p", cut=False)
    ring.run_until(lambda: publisher.is_flushed, 10)
    ring.expect(reader, [b"before", b"during"])
