from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.handshake import Verdict
from tests.analysis.scripted import Script
from tests.analysis.without_spark import deliveries_of, link_from, report_of
from tests.capture.building import EPOCH_NS, write_pcap
from tests.capture.taps import tap


def test_a_message_that_is_sent_again_after_a_restart_has_not_waited_in_the_broker(tmp_path):
    world = World(1)
    before = tap(world, world.broker_host)
    publisher, subscriber = world.client("pub"), world.client("sub")
    reader = subscriber.subscribe("stock")
    publisher.publish("stock", [b"first"])
    world.run_for(10)  # so that ACKs have timed both directions
    to_publisher, to_subscriber = (world.link("broker", name) for name in ("pub", "sub"))
    to_publisher.faults = to_subscriber.faults = Faults(loss=1)
    publisher.publish("stock", [b"taken by both runs"])
    world.run_for(0.5)
    world.start_broker()
    after = tap(world, world.broker_host)
    to_subscriber.faults = Faults()
    world.run_for(6)
    to_publisher.faults = Faults()
    world.run_until(lambda: len(reader.messages) == 2)
    world.run_for(10)

    _, row = deliveries_of(write_pcap(tmp_path / "a", before + after))
    assert row["latency_ns"] > 6e9 and 0 <= row["broker_ns"] < 1e7


def test_attempts_to_connect_before_a_window_are_not_lost_within_it(tmp_path):
    script = Script()
    for attempt in (1, 2, 3, 4):
        script.rts(100 * attempt, attempt)
    script.cts(301, 3, Verdict.RETRY)
    script.cts(401, 4, Verdict.ACCEPT)
    path = script.write(tmp_path / "a")
    for since in (None, EPOCH_NS + 250 * 10**6):
        assert link_from(report_of(path, since=since), script.client_address[0])["lost"] == 0
