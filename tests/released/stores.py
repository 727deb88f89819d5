"""Simulated brokers on real store folders, and the story that wrote those in `store_v1`.

Those folders are never written again. A later version gets its own: `python -m tests.released.stores FOLDER`.
"""

import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.store import sqlite
from pubsub_udp.wire.control import DROP_TOPIC
from tests.keys import MASTER

WRITTEN_AT = 1_800_000_000.0
SHAPES = {"lone": {}, "routed": {"routing": "flood"}, "ring": {"routing": "ring"}}


class Brokers(Overlay):
    def client(self, name, broker="a", **settings):
        return super().client(name, broker, secret=MASTER.secret, **settings)

    def send(self, client, topic, *payloads, **options):
        client.publish(topic, payloads, **options)
        self.run_until(lambda: client.is_flushed)


@contextmanager
def brokers_on(folders, shape, date, seed):
    """The store reads the wall clock, which starts at `date` here, so that nothing ages with the calendar."""
    world = Brokers([], seed, keys=Keyring([MASTER]), **SHAPES[shape])
    world.links = [(name, "a") for name in folders if name != "a"]
    clock = SimpleNamespace(time=lambda: date + world.now, monotonic=lambda: world.now)
    with ExitStack() as stack:
        stack.enter_context(patch.object(sqlite, "time", clock))
        for name, folder in folders.items():
            world.disks[name] = SimulatedDisk(Random(seed))
            world.disks[name].shelf = stack.enter_context(closing(sqlite.SqliteShelf(folder)))
            world.start_broker(name)
        world.settle()
        yield world


def play(world, far):
    """Leaves every kind of record at the broker `a`. One publisher is a client of `far`."""

    def enrol(name, *patterns, takes=0, **options):
        client = world.client("reader")
        client.subscribe(*patterns, durable=name, **options).appetite = takes
        return client

    sensor, shop = world.client("sensor", nice=5), world.client("shop", far)
    for topic, history in (("weather", 3), ("größe", 1), ("empty", None)):
        sensor.outcome(sensor.node.create_topic(topic, world.now, history))
    for degrees in range(5):
        world.send(sensor, "weather", b"%d" % degrees, attributes={"degrees": degrees, "dry": True})
    world.send(sensor, "größe", bytes(range(256)) * 8)

    enrol("expired", "weather", expiry=1).close()
    enrol("dropped", "old").close()
    world.send(sensor, "old", b"lost", b"too")
    sensor.outcome(sensor.node.command(DROP_TOPIC, b"old", world.now))

    enrol("large", "orders/new", "orders/paid", where='size = "large"', expiry=86400).close()
    reader = enrol("archive", "orders/#", takes=1)
    world.send(shop, "orders/new", b"taken", b"left", attributes={"size": "small"})
    world.send(shop, "orders/new", b"addressed", to="reader")
    world.run_for(1)
    reader.close()
    world.send(shop, "orders/new", b"stale", ttl=10)
    world.send(shop, "orders/paid", b"fresh", attributes={"size": "large"}, ttl=86400)

    watcher = world.client("watcher")  # is still there when the broker stops
    watcher.subscribe("weather")
    watcher.subscribe("news/#")
    world.run_for(3)


def write(folder):
    for shape in SHAPES:
        with TemporaryDirectory() as other:
            folders = {"a": folder / shape} | ({} if shape == "lone" else {"b": other})
            with brokers_on(folders, shape, WRITTEN_AT, seed=1) as world:
                play(world, list(folders)[-1])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
