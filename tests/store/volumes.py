"""Simulated brokers on the real store, with disks, clocks and boots that a test controls."""

from functools import partial

import pytest

from pubsub_udp.sim.volume import SIZE, Volume
from pubsub_udp.store.check import check_store
from pubsub_udp.store.schema import DATABASE
from tests.broker.storing import Storing

DAY = 86400.0


class OnVolumes(Storing):
    def flip(self, needle, offset=0, name=DATABASE, bit=0, host="b"):
        """Flip a bit in every copy of the bytes, since a page that SQLite has left may hold an old one."""
        disk = self.disks[host]
        content, flipped = (disk.folder / name).read_bytes(), 0
        position = content.find(needle)
        while position >= 0:
            disk.flip_bit(name, position + offset, bit)
            position, flipped = content.find(needle, position + 1), flipped + 1
        assert flipped

    def send_each(self, client, topic, payloads):
        """Send each message in a batch of its own."""
        for payload in payloads:
            self.send(client, topic, [payload])

    def check(self, host="b"):
        return check_store(self.disks[host].folder)

    def warnings(self, word):
        return [line for line in self.log.lines if word in line]


@pytest.fixture
def make_world():
    worlds = []

    def make(links=(), size=SIZE, **options):
        worlds.append(OnVolumes(links, stores=partial(Volume, size=size), **options))
        return worlds[-1]

    yield make
    for world in worlds:
        for disk in world.disks.values():
            disk.close()
