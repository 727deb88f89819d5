"""One publisher and one subscriber on a bad virtual network, which knows what it did to them."""

from functools import cache
from random import Random

import numpy as np
import pytest

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from tests.analysis.without_spark import link_from
from tests.capture.taps import ADDRESSES, tap
from tests.keys import MASTER

MESSAGES = 1500
SEALED_MESSAGES = 600
INTERVAL = 0.002
DELAY = 0.01
# The capture's place, and the client.
ENDS = [("broker", "pub"), ("pub", "pub"), ("broker", "sub"), ("sub", "sub")]
in_both_forms = pytest.mark.parametrize("capabilities", [0, ALL_CAPABILITIES], ids=["long", "compact"])


def publish_mixed(world, publisher, count):
    """Small messages and fragmented ones. Returns when each is published."""
    times = world.now + INTERVAL * np.arange(count)
    for index, time in enumerate(times.tolist()):
        payload = bytes(6000 if index % 50 == 0 else 64)
        world.at(time, lambda payload=payload: publisher.publish("stock", [payload]))
    return times


@cache
def run(loss, seed=1, count=MESSAGES, key=None, capabilities=ALL_CAPABILITIES):
    """Returns the world, each host's frames, and each message's true latency in ms."""
    world = World(seed, Faults(loss=loss, duplicate=0.05, reorder=0.02, delay=DELAY), key and Keyring([key]))
    publisher, subscriber = (
        world.client(name, secret=key and key.secret, capabilities=capabilities) for name in ("pub", "sub")
    )
    hosts = {"broker": world.broker_host, "pub": publisher.host, "sub": subscriber.host}
    frames = {name: tap(world, host) for name, host in hosts.items()}
    reader = subscriber.subscribe("stock")
    world.run_for(2)
    times = publish_mixed(world, publisher, count)
    world.run_until(lambda: len(reader.messages) == count and publisher.is_flushed, within=600)
    publisher.close()
    subscriber.close()
    return world, frames, (np.array(reader.arrival_times) - times) * 1000


def sealed_run(loss, capabilities=ALL_CAPABILITIES):
    return run(loss, count=SEALED_MESSAGES, key=MASTER, capabilities=capabilities)


class Scrambler:
    """Stands in for a cipher, so that one run can be shown both ways."""

    def encrypt(self, number, text, readable):
        return Random(number).randbytes(len(text) + 16)

    def decrypt(self, number, text, readable):
        return bytes(len(text) - 16)


def checked_links(world, report, place, client):
    """Yields each direction's figures, the truth and its receiver, after the checks that need no key."""
    for source, destination in [(client, "broker"), ("broker", client)]:
        truth = world.link(source, destination).counts
        link = link_from(report, ADDRESSES[source], ADDRESSES[destination])
        assert link["lost"] == pytest.approx(truth.dropped, abs=4)
        assert link["sent"] == pytest.approx(truth.received, abs=2)
        assert link["duplicated"] == pytest.approx(truth.duplicated, abs=2)
        assert link["lost_after" if place == source else "lost_before"] == link["lost"]
        assert link["missed_by_capture"] == 0
        assert link["rtt_ms"]["p50"] == pytest.approx(2000 * DELAY, rel=0.01)
        yield link, truth, destination
