"""Captures of the real nodes in the simulator, each with one kind of trouble on the subscriber's link."""

from functools import cache

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from tests.capture.building import write_pcap
from tests.capture.taps import tap
from tests.traffic import numbered, publish_steadily

MESSAGES = 1500
INTERVAL = 0.004
DELAY = 0.005
FIRST_MESSAGE_AT = 1.0
OUTAGE = (3.0, 4.5)
DOWNLINKS = {
    "clean": Faults(delay=DELAY),
    "lossy": Faults(delay=DELAY, loss=0.05),
    "bursty": Faults(delay=DELAY, loss=0.08, burst=5),
    "outage": Faults(delay=DELAY),
}


@cache
def frames_of(scene):
    world = World(1, Faults(delay=DELAY))
    world.link("broker", "sub").faults = DOWNLINKS[scene]
    publisher, subscriber = world.client("pub"), world.client("sub")
    hosts = {"broker": world.broker_host, "pub": publisher.host, "sub": subscriber.host}
    frames = {name: tap(world, host) for name, host in hosts.items()}
    reader = subscriber.subscribe("stock")
    if scene == "outage":
        world.at(OUTAGE[0], lambda: world.partition("broker", "sub"))
        world.at(OUTAGE[1], lambda: world.partition("broker", "sub", cut=False))
    world.run_for(FIRST_MESSAGE_AT - world.now)
    publish_steadily(world, publisher, "stock", numbered(MESSAGES, 64), INTERVAL)
    world.run_until(lambda: len(reader.messages) == MESSAGES and publisher.is_flushed, within=600)
    world.run_for(0.1)
    publisher.close()
    subscriber.close()
    return frames


def capture(folder, scene, place="broker", **options):
    return write_pcap(folder / f"{scene}-{place}.pcap", frames_of(scene)[place], **options)
