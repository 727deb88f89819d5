from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.analysis.without_spark import events_of
from tests.capture.building import write_pcap
from tests.capture.taps import tap


def test_a_clients_life_is_told_once_from_two_captures(tmp_path):
    world = World(1)
    client = world.client("sub")
    frames = [tap(world, host) for host in (world.broker_host, client.host)]
    client.subscribe("stock")
    world.run_for(2)
    links = world.link("sub", "broker"), world.link("broker", "sub")
    for faults, seconds in ((Faults(loss=1), 20), (Faults(), 5)):
        for link in links:
            link.faults = faults
        world.run_for(seconds)
    client.close()
    world.run_for(1)

    events = events_of(*(write_pcap(tmp_path / f"{place}", each) for place, each in enumerate(frames)))
    kinds = [event.kind for event in events if event.connection == events[-1].connection]
    assert (events[0].kind, kinds) == ("connected", ["reconnected", "closed"])
    assert {event.client for event in events} == {"sub"}
    later = events_of(tmp_path / "0", since=events[0].time_ns + 21 * 10**9)
    assert [event.kind for event in later if event.connection == events[-1].connection] == kinds
    assert events[0].connection not in {event.connection for event in later if event.kind == "connected"}


def test_a_gap_has_its_reason_and_its_count(tmp_path):
    world = World(1)
    frames = tap(world, world.broker_host)
    publisher, subscriber = world.client("pub"), world.client("sub")
    subscriber.subscribe("stock")
    world.run_for(1)
    world.link("pub", "broker").faults = Faults(loss=1)
    publisher.publish("stock", [b"a", b"b", b"c"], ttl=0.1)
    world.run_for(0.5)
    world.link("pub", "broker").faults = Faults()
    world.run_for(2)

    gaps = [event for event in events_of(write_pcap(tmp_path / "a", frames)) if event.kind == "gap"]
    assert [(gap.client, gap.reason, gap.missed) for gap in gaps] == [("sub", "expired", 3)]
