from pubsub_udp.node.packet_log import PacketLogger
from pubsub_udp.sim.world import World


def test_each_request_and_ack_is_told_and_idle_heartbeats_are_not():
    world, lines = World(), []
    world.broker_host.node = PacketLogger(world.broker, lines.append)
    world.client("s").subscribe("t", where="p > 1")
    world.run_for(30)
    assert lines[4:] == [
        "<- s #1 SUBSCRIPTION seq 0 request 1: 't' where p > 1",
        "-> s #1 ACK up to #1",
        "-> s #1 MESSAGE seq 0 request 1: ok",
        "<- s #2 ACK up to #1",
    ]
