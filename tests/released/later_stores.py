"""This story wrote the folders in `store_v2_sessions` and `spool_v1`, which are never written again.

The stores hold what the first story lacks: retained messages, an MQTT session, a group, messages that are
kept for nobody, a spooled stream, and a backlog for a peer that is cut off.
"""

import shutil
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.sim.disks import SimulatedDisk
from pubsub_udp.sim.mqtt_client import MqttClient, MqttMessage
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.sim.sensors import Sensor
from pubsub_udp.sim.volume import DATE
from pubsub_udp.store.machine import Machine
from pubsub_udp.store.sqlite import SqliteStorage
from pubsub_udp.wire.mqtt.connect import Connect
from pubsub_udp.wire.mqtt.packets import SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import Property

SHAPES = {"lone": {}, "routed": {"routing": "flood"}, "ring": {"routing": "ring"}}
WRITERS = GroupOptions(group="writers", ack="manual")
DISK = (1 << 30, 0, 1 << 30)
SPOOL_SIZE = 70_000
LARGE = bytes(range(256)) * 80


class Site(Overlay):
    def send(self, client, topic, *payloads, **options):
        client.publish(topic, payloads, **options)
        self.run_until(lambda: client.is_flushed)

    def mqtt(self, name):
        client = MqttClient(self, Connect(name, False, 0, {Property.SESSION_EXPIRY: 86400}, None, None, None))
        client.connect("a")
        self.run_until(lambda: client.is_connected)
        return client

    def sensor(self, folder, hours_later=0, **options):
        sensor = Sensor(self, folder, partial(self.client, "probe", "a"), **options)
        sensor.boots, sensor.clock_error = hours_later, hours_later * 3600
        sensor.start()
        return sensor


@contextmanager
def site_on(folder, shape, hours_later=0):
    """Each broker has a store in the folder, under its name."""
    site = Site([], hours_later, mqtt=True, keep=7 * 86400, **SHAPES[shape])
    site.links = [] if shape == "lone" else [("b", "a")]
    clock = SimpleNamespace(time=lambda: DATE + hours_later * 3600 + site.now, monotonic=lambda: site.now)
    machine = Machine(clock, f"boot {hours_later}", lambda _: DISK, can_lose_power=False)
    with ExitStack() as stack:
        for name in "a" if shape == "lone" else "ab":
            disk = site.disks[name] = SimulatedDisk(Random(0))
            disk.storage = stack.enter_context(closing(SqliteStorage(folder / name, machine)))
            site.start_broker(name).core.wall_clock = clock.time
        site.settle()
        yield site


def fill_stores(site, spool):
    """The spool is left as it was before its message was confirmed."""
    shop, far = site.client("shop", "a"), max(site.brokers)
    site.send(shop, "state/door", b"open", b"shut", retain=True, attributes={"floor": 2})
    site.send(shop, "state/lamp", b"on", b"", retain=True)
    site.send(shop, "unread", b"kept")

    service = site.mqtt("service")
    service.subscribe("orders/#", SubscriptionOptions(2), identifier=7)
    site.run_for(1)
    site.send(shop, "orders/new", b"taken")
    site.run_for(1)
    service.acknowledges = False
    site.send(shop, "orders/new", b"in flight")
    site.run_for(1)
    service.socket.reset()
    device = site.mqtt("device")
    device.publish(MqttMessage("orders/new", b"waits", 1, properties={Property.CONTENT_TYPE: "text/plain"}))
    site.run_until(lambda: device.is_flushed)
    device.disconnect()

    worker = site.client("worker", "a")
    jobs = worker.subscribe("jobs/#", durable="writers", group_options=WRITERS)
    site.send(shop, "jobs/a", b"done")
    site.send(shop, "jobs/a", b"held")
    site.run_until(lambda: len(jobs.messages) == 2)
    jobs.messages[0].ack()
    site.run_for(1)
    worker.close()

    archive = site.client("archive", far)
    archive.subscribe("readings", durable="archive")
    archive.close()
    sensor = site.sensor(spool)
    sensor.publish("readings", b"spooled")
    unconfirmed = sensor.files()
    site.run_for(1)
    sensor.stop()
    sensor.restore(unconfirmed)

    if not site.brokers["a"].core.log.is_replicated:
        site.partition("a", "b")
        site.run_for(30)
    site.send(shop, "readings", b"behind the cut")
    site.run_for(3)


def fill_spools(folder):
    """These are two, since a full spool drops first what it has set aside."""
    site = Site([])
    site.start_broker("a")
    sensor = site.sensor(folder / "set_aside")
    sensor.publish("orders", b"for nobody", to="absent")
    site.run_for(1)
    sensor.stop()

    sensor = site.sensor(folder / "waiting", size=SPOOL_SIZE)
    site.run_for(2)
    site.partition("probe", "a")
    site.run_for(30)
    for _ in range(5):
        sensor.publish("images", LARGE)
    sensor.publish("größe", b"\0\xff", {"degrees": 21.5, "dry": True})
    sensor.publish("state", b"open", retain=True, ttl=86400)
    sensor.publish("commands", b"stale", ttl=60)
    sensor.publish("commands", b"addressed", to="reader")
    sensor.reboot(clock_error=-DATE)
    sensor.start()
    sensor.publish("größe", b"without a date")
    sensor.storage.close()


def write(folder):
    with TemporaryDirectory() as scratch:
        for shape in SHAPES:
            stores = Path(scratch, "store_v2_sessions", shape)
            with site_on(stores, shape) as site:
                fill_stores(site, stores / "spool")
        fill_spools(Path(scratch, "spool_v1"))
        only_room = shutil.ignore_patterns("ballast", "reserve", "*-shm")
        shutil.copytree(scratch, folder, ignore=only_room, dirs_exist_ok=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
